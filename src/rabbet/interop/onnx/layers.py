"""The layers that `patterns.py` puts in place of small operators.

They are called as the table's functions are. Each gives None for operands at which it would not
mean what those operators mean, and the operators then run as they stand.
"""

import enum
import math
from typing import Any

import numpy as np

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.convert import as_value
from rabbet.base import dtypes
from rabbet.interop.attention import attend_as_written, blind_rows
from rabbet.interop.onnx.operators import activations
from rabbet.interop.onnx.operators.shapes import reshape
from rabbet.interop.onnx.operators.table import Ints
from rabbet.interop.onnx.values import as_array, folded
from rabbet.interop.onnx.weights import is_mask
from rabbet.nn import functional as F
from rabbet.nn.functional.operands import computed
from rabbet.primitives.normalization import standardize
from rabbet.primitives.shapes import common_shape


class Masking(enum.Enum):
    ADDED = enum.auto()
    SEEN_WHERE_TRUE = enum.auto()
    SEEN_WHERE_FALSE = enum.auto()


def norm(x: Array, *, axes: tuple[int, ...], eps: float, center: bool) -> Array | None:
    if x.dtype not in dtypes.FLOAT or not all(-x.ndim <= axis < x.ndim for axis in axes):
        return None
    params = {"axes": tuple(sorted({axis % x.ndim for axis in axes})), "eps": eps, "center": center}
    return computed("norm", x, lambda wide: standardize.bind(wide, **params)[0])


def gelu(x: Array, *, approximate: str) -> Array | None:
    return F.gelu(x, approximate) if x.dtype in dtypes.FLOAT else None


def log_softmax(x: Array, *, axis: int) -> Array | None:
    return activations.log_softmax(x, axis) if -x.ndim <= axis < x.ndim else None


def transposed(x: Array, flat: Ints, shape: Ints, *, allowzero: tuple[int, int]) -> Array | None:
    """A stack of matrices transposed between two reshapes, which would have to move its data."""
    stack = reshape(x, flat, allowzero=allowzero[0])
    if x.ndim < 2 or stack.ndim != 3 or as_value(stack).shape[1:] != as_value(x).shape[-2:]:
        return None
    return reshape(x.mT, shape, allowzero=allowzero[1]) if 0 not in _fixed(shape) else None


def _fixed(sizes: Any) -> list[int]:
    return [size for size in sizes if type(size) is int]


def attention(
    query: Array,
    keys: Array,
    value: Array,
    mask: Any,
    bias: Any,
    *factors: Any,
    powers: tuple[int, ...],
    axis: int,
    masking: Masking,
    fill: float,
    zeros_for_nan: bool,
    is_static: bool,
) -> Array | None:
    """softmax(query @ keys * scale, masked) @ value, where the scale is a product of powers.

    `fill` is what a bool mask puts in place of a score. A mask that `is_static` needs no gradient.
    """
    shapes = [as_value(x).shape for x in (query, keys, value)]
    rank, scale = query.ndim, _scale(factors, powers, query.ndim)
    if scale is None or rank < 3 or axis not in (-1, rank - 1):
        return None
    if query.dtype not in dtypes.FLOAT or not query.dtype == keys.dtype == value.dtype:
        return None
    if any(len(shape) != rank or 0 in shape for shape in shapes):
        return None
    key = keys.mT
    if mask is None:
        return F.scaled_dot_product_attention(query, key, value, scale=scale)
    table = (*common_shape("MatMul", shapes[0][:-2], shapes[1][:-2]), shapes[0][-2], shapes[1][-1])
    mask = as_array(mask) if bias is None else as_array(bias) + as_array(mask)
    sizes = as_value(mask).shape
    if len(sizes) > rank or any(n == 1 and m != 1 for n, m in zip(table[::-1], sizes[::-1])):
        return None
    mask = ~mask if masking is Masking.SEEN_WHERE_FALSE else mask
    if is_static and (seen := _seen(folded(mask), table)) is not None:
        causal = not seen.all()
        if not causal or (seen == np.tri(seen.shape[-2], seen.shape[-1], dtype=np.bool_)).all():
            return F.scaled_dot_product_attention(query, key, value, None, 0.0, causal, scale)
    if fill == -math.inf and not zeros_for_nan:
        return attend_as_written(query, key, value, mask, 0.0, scale)[0]
    out = F.scaled_dot_product_attention(query, key, value, mask, scale=scale)
    if fill == -math.inf:
        return out
    # Where a finite number fills a whole row, its softmax is even.
    return rb.where(blind_rows(mask), value.mean(-2, keepdims=True), out)


def _scale(factors: tuple[Any, ...], powers: tuple[int, ...], rank: int) -> float | None:
    scale = 1.0
    for factor, power in zip(factors, powers):
        if len(factor.shape) > rank or _fixed(factor.shape) != [1] * len(factor.shape):
            return None
        if (data := folded(factor)) is None or not 0 < float(data.item()) < math.inf:
            return None
        scale *= float(data.item()) ** power
    return scale


def _seen(mask: np.ndarray | None, table: tuple[Any, ...]) -> np.ndarray | None:
    """The keys that each query sees, if a mask of the scores' size does no more than hide some."""
    if mask is None or mask.shape[-2:] != table[-2:]:
        return None
    if mask.dtype == dtypes.bool_:
        return mask
    return mask == 0 if is_mask(mask) or not mask.any() else None
