"""Normalisation. Statistics are float32 or wider, and never narrower than the input."""

import math
from collections.abc import Iterable, Sequence
from typing import Literal

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.arrays.functions.norms import vector_norm
from rabbet.base import dtypes
from rabbet.base.arguments import as_axis, as_int
from rabbet.base.dtypes import DType
from rabbet.interop.arithmetic import cast, widened
from rabbet.interop.onnx.operators.table import Buffer, Table
from rabbet.nn import functional as F
from rabbet.primitives.normalization import standardize

table = Table()


def _stashed(x: Array, stash_type: DType) -> Array:
    return cast(x, dtypes.promote_pair(widened(x).dtype, stash_type))


def _standardized(x: Array, axes: Iterable[int], eps: float, center: bool = True) -> list[Array]:
    """The result, the mean and the variance."""
    value = as_value(widened(x))
    return list(map(wrap, standardize.bind(value, axes=tuple(axes), eps=eps, center=center)))


def _affine(y: Array, scale: Array, bias: Array | None) -> Array:
    y = y * rb.broadcast_to(cast(scale, y.dtype), y.shape)
    return y if bias is None else y + rb.broadcast_to(cast(bias, y.dtype), y.shape)


def _by_channel(y: Array, scale: Array, bias: Array) -> Array:
    shape = (y.shape[1], *[1] * (y.ndim - 2))
    return _affine(y, scale.reshape(shape), bias.reshape(shape))


@table("LayerNormalization")
def _layer_norm(
    x: Array,
    scale: Array,
    bias: Array | None = None,
    *,
    outputs: int,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DType = dtypes.float32,
) -> Array | tuple[Array, ...]:
    first = as_axis(axis, x.ndim)
    y, mean, variance = _standardized(_stashed(x, stash_type), range(first, x.ndim), epsilon)
    y = cast(_affine(y, scale, bias), x.dtype)
    if outputs == 1:
        return y
    shape = (*x.shape[:first], *[1] * (x.ndim - first))
    return y, *(cast(z, stash_type).reshape(shape) for z in (mean, 1 / rb.sqrt(variance + epsilon)))


@table("RMSNormalization")
def _rms_norm(
    x: Array,
    scale: Array,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DType = dtypes.float32,
) -> Array:
    axes = range(as_axis(axis, x.ndim), x.ndim)
    y = _standardized(_stashed(x, stash_type), axes, epsilon, center=False)[0]
    return cast(_affine(y, scale, None), scale.dtype)


@table("BatchNormalization")
def _batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Buffer,
    var: Buffer,
    *,
    outputs: int,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> Array | tuple[Array, ...]:
    """Before opset 14, a node trains if it asks for the statistics."""
    rows = x if spatial and x.ndim > 1 else x.reshape(x.shape[0], math.prod(x.shape[1:]))
    if not training_mode and outputs == 1:
        mean, var, scale, bias = (z.ravel() for z in (mean, var, scale, bias))
        return F.batch_norm(rows, mean, var, scale, bias, eps=epsilon).reshape(x.shape)
    y, *seen = _standardized(rows, (0, *range(2, rows.ndim)), epsilon)
    moved = (
        cast(widened(old) * momentum + new.reshape(old.shape) * (1 - momentum), old.dtype)
        for old, new in zip((mean, var), seen)
    )
    return cast(_by_channel(y, scale, bias), x.dtype).reshape(x.shape), *moved


@table("InstanceNormalization")
def _instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    return cast(_by_channel(_standardized(x, range(2, x.ndim), epsilon)[0], scale, bias), x.dtype)


@table("GroupNormalization")
def _group_norm(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    opset: int,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: DType = dtypes.float32,
) -> Array:
    if opset < 21:  # There was one scale and bias for each group.
        width = x.shape[1] // as_int(num_groups, "num_groups", 1)
        scale, bias = rb.repeat(scale, width), rb.repeat(bias, width)
    return cast(F.group_norm(_stashed(x, stash_type), num_groups, scale, bias, epsilon), x.dtype)


@table("MeanVarianceNormalization")
def _mean_variance_norm(
    x: Array, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> Array:
    y, chosen = widened(x), tuple(axes) or None
    deviation = rb.std(y, chosen, keepdims=True)
    return cast((y - rb.mean(y, chosen, keepdims=True)) / (deviation + epsilon), x.dtype)


@table("LpNormalization")
def _lp_norm(x: Array, *, axis: int = -1, p: Literal[1, 2] = 2) -> Array:
    norm = vector_norm(widened(x), axis=axis, keepdims=True, ord=p)
    return cast(rb.where(norm == 0, 0, x / norm), x.dtype)


@table("LRN")
def _local_response_norm(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    if size % 2:
        return F.local_response_norm(x, size, alpha, beta, bias)
    # ONNX has the longer half of an even window after the channel, and PyTorch before it.
    return rb.flip(F.local_response_norm(rb.flip(x, 1), size, alpha, beta, bias), 1)
