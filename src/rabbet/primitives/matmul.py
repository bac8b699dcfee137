"""The matrix product."""

import numpy as np

from rabbet.base import dtypes
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import Dim, product
from rabbet.graph.nodes import Application, Cost, Primitive
from rabbet.graph.values import Type, Value
from rabbet.primitives.shapes import addressable, matrix_transpose, one_dtype, reshaped, with_batch

_BLAS = dtypes.INEXACT - dtypes.HALF
_MANY_TERMS = 1 << 16  # fewer take NumPy's integer loop less time than two casts


def _infer(a: Type, b: Type) -> Type:
    if min(len(a.shape), len(b.shape)) < 2 or a.shape[:-2] != b.shape[:-2]:
        raise ShapeError(f"matmul: {a.shape} and {b.shape} are not equal stacks of matrices")
    if a.shape[-1] != b.shape[-2]:
        raise ShapeError(
            f"matmul: the first operand has {a.shape[-1]} columns (shape {a.shape}) but the "
            f"second has {b.shape[-2]} rows (shape {b.shape})."
        )
    return addressable(one_dtype("matmul", a, b), (*a.shape[:-1], b.shape[-1]))


def _fits_float64(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether a large product of integers, for which NumPy has no BLAS, is exact in floats."""
    if a.size * b.shape[-1] < _MANY_TERMS:
        return False
    left, right = (max(-int(x.min()), int(x.max())) for x in (a, b))
    return left * right * a.shape[-1] <= 2**53


def _compute(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    # `dot` has half the overhead, but scales by a single term in a way that loses 0 * NaN.
    if a.dtype in _BLAS and a.ndim == 2 and len(b) > 1:
        return a.dot(b)
    if a.dtype in dtypes.INTEGER and _fits_float64(a, b):
        return (a.astype(np.float64) @ b.astype(np.float64)).astype(np.int64).astype(a.dtype)
    return dtypes.convert(dtypes.widened(a) @ dtypes.widened(b), a.dtype)


def _gradient(step: Application, g: Value) -> list[Value | None]:
    a, b = step.inputs
    return [
        matmul(g, matrix_transpose(b)) if step.needs[0] else None,
        matmul(matrix_transpose(a), g) if step.needs[1] else None,
    ]


def _batch(size: Dim, inputs: tuple[Value, Value], batched: tuple[bool, bool]) -> Value:
    a, b = inputs
    if b.ndim == 2 and not batched[1]:
        return stacked_times_matrix(a, b)
    if a.ndim == 2 and not batched[0]:
        return matrix_transpose(stacked_times_matrix(matrix_transpose(b), matrix_transpose(a)))
    return matmul(*with_batch(size, inputs, batched))


def stacked_times_matrix(a: Value, b: Value) -> Value:
    """All rows of `a` times one matrix, as one product, so that the matrix's gradient is one."""
    rows = reshaped(a, (product(a.shape[:-1]), a.shape[-1]))
    return reshaped(matmul(rows, b), (*a.shape[:-1], b.shape[-1]))


_COST = Cost(1, multiply_adds=lambda a, b, y: product(y) * a[-1])
# (..., m, k) times (..., k, n). Half types accumulate in float32.
matmul = Primitive("matmul", _infer, _compute, _gradient, _batch, cost=_COST)
