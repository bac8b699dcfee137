"""Matrix products. Under autocast PyTorch has chosen the dtype, and `like` has it."""

from typing import Any

import torch

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.interop.pytorch.operators.table import Like, Scalar, Table, cast
from rabbet.nn import functional as F

table = Table()


@table("matmul")
def _matmul(x: Array, other: Array, like: Like) -> Array:
    return cast(x, like.dtype) @ cast(other, like.dtype)


@table("mm bmm")
def _mm(x: Array, mat2: Array) -> Array:
    return x @ mat2


@table("mv")
def _mv(x: Array, vec: Array) -> Array:
    return x @ vec


@table("dot")
def _dot(x: Array, tensor: Array) -> Array:
    return x @ tensor


def added(x: Array, product: Array, beta: Scalar, alpha: Scalar) -> Array:
    """With beta = 0, not even a NaN of x reaches the result."""
    product = product if alpha == 1 else product * cast(alpha, x.dtype)
    if beta == 0:
        return product
    return product + (x if beta == 1 else x * cast(beta, x.dtype))


@table("addmm")
def _addmm(x: Array, mat1: Array, mat2: Array, beta: Scalar, alpha: Scalar) -> Array:
    return added(x, mat1 @ mat2, beta, alpha)


@table("baddbmm")
def _baddbmm(x: Array, batch1: Array, batch2: Array, beta: Scalar, alpha: Scalar) -> Array:
    return added(x, batch1 @ batch2, beta, alpha)


def _fake_linear(arguments: dict[str, Any]) -> Any:
    """The input's strides choose PyTorch's method, but the result is contiguous with each."""
    x, weight, bias = arguments.values()
    return torch.ops.aten.linear.default.decompose(x.new_empty(x.shape), weight, bias)


@table("linear", fake=_fake_linear)
def _linear(x: Array, weight: Array, bias: Array | None) -> Array:
    return F.linear(x, weight, bias)


@table("einsum")
def _einsum(equation: str, tensors: list[Array], path: list[int] | None, like: Like) -> Array:
    return rb.einsum(equation, *(cast(x, like.dtype) for x in tensors))


@table("bilinear")
def _bilinear(input1: Array, input2: Array, weight: Array, bias: Array | None) -> Array:
    product = rb.einsum("...i,oij,...j->...o", input1, weight, input2)
    return product if bias is None else product + bias
