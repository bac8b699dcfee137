"""Ranges and filled tensors."""

import math
from typing import Any

import numpy as np

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.base.errors import ShapeError
from rabbet.interop.onnx.operators.table import Ints, Table, refuse_unless
from rabbet.interop.onnx.values import as_array, numbers

table = Table()


@table("ConstantOfShape")
def _constant_of_shape(shape: Ints, *, value: np.ndarray | None = None) -> Array:
    fill = np.zeros((), np.float32) if value is None else value
    return rb.broadcast_to(rb.reshape(as_array(fill), ()), shape)


@table("Range")
def _range(start: Any, limit: Any, delta: Any, *, stash_type: int = 1) -> Array:
    dtype = start.dtype
    (first,), (end,), (step,) = map(numbers, (start, limit, delta), ("start", "limit", "delta"))
    if type(step) in (int, float) and step == 0:
        raise ShapeError("its delta is 0")
    if not all(type(number) in (int, float) for number in (first, end, step)):
        floats = [number for number in (first, end, step) if type(number) is float]
        refuse_unless(all(map(float.is_integer, floats)), "fractional steps to a named size")
        first, end, step = (int(n) if type(n) is float else n for n in (first, end, step))
        return rb.arange(first, end, step, dtype)
    if dtype in dtypes.INTEGER:
        return rb.arange(first, end, step, dtype)
    wide = dtypes.accumulator(dtype)
    count = max(math.ceil((wide.type(end) - wide.type(first)) / wide.type(step)), 0)
    return (rb.arange(count, dtype=wide) * step + first).astype(dtype)


@table("EyeLike")
def _eye_like(x: Array, *, dtype: DType | None = None, k: int = 0) -> Array:
    rows, columns = x.shape
    return rb.eye(rows, columns, k, x.dtype if dtype is None else dtype)
