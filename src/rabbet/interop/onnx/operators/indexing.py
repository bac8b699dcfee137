"""Reading and writing by tensors of indices. One that is out of range raises IndexError."""

from typing import Any, Literal

import numpy as np

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.base import dtypes
from rabbet.base.arguments import as_axis
from rabbet.base.errors import ShapeError
from rabbet.interop.onnx.operators.table import Int, Known, Table
from rabbet.interop.onnx.values import Symbolic, as_array, known, numbers

table = Table()
Reduction = Literal["none", "add", "mul", "min", "max", "mean"]


def _positions(shape: tuple[Any, ...], axis: int) -> Array:
    """Each element's index along an axis, in a shape that broadcasts to `shape`."""
    return rb.reshape(rb.arange(shape[axis]), (shape[axis], *[1] * (len(shape) - axis - 1)))


@table("Gather")
def _gather(x: Array, indices: Any, *, axis: int = 0) -> Array:
    axis = as_axis(axis, x.ndim)
    if isinstance(indices, np.ndarray | Symbolic) and not indices.shape:  # which is just a view
        return x[(slice(None),) * axis + (numbers(indices, "indices")[0],)]
    return rb.take(x, as_array(indices), axis=axis)


def _elements(x: Array, indices: Array, axis: int) -> tuple[Array, ...]:
    """The key with `indices` along one axis, and each element's own position along the others."""
    if indices.ndim != x.ndim:
        raise ShapeError(f"indices of shape {indices.shape} do not fit data of shape {x.shape}")
    key = [_positions(indices.shape, place) for place in range(x.ndim)]
    key[as_axis(axis, x.ndim)] = indices
    return tuple(key)


@table("GatherElements")
def _gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return x[_elements(x, indices, axis)]


@table("GatherND")
def _gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    batch = [_positions(indices.shape[:-1], axis) for axis in range(batch_dims)]
    return x[(*batch, *rb.unstack(indices, axis=-1))]


def _scattered(x: Array, key: tuple[Any, ...], updates: Array, reduction: str) -> Array:
    if reduction == "mean":
        counts = rb.ones(x.shape, dtypes.int64).at[key].add(1)
        if x.dtype in dtypes.FLOAT:
            return (x.astype(dtypes.float64).at[key].add(updates) / counts).astype(x.dtype)
        # Quotients and remainders are summed apart, so that no sum overflows.
        wide = dtypes.uint64 if x.dtype == dtypes.uint64 else dtypes.int64
        counts = counts.astype(wide)
        own, new = divmod(x.astype(wide), counts), divmod(updates.astype(wide), counts[key])
        whole, rest = (a.at[key].add(b) for a, b in zip(own, new))
        return (whole + rest // counts).astype(x.dtype)
    method = {"none": "set", "mul": "multiply"}.get(reduction, reduction)
    return getattr(x.at[key], method)(updates)


@table("Scatter ScatterElements")
def _scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: Reduction = "none"
) -> Array:
    return _scattered(x, _elements(x, indices, axis), updates, reduction)


@table("ScatterND")
def _scatter_nd(
    x: Array, indices: Array, updates: Array, *, reduction: Reduction = "none"
) -> Array:
    return _scattered(x, rb.unstack(indices, axis=-1), updates, reduction)


@table("TensorScatter")
def _tensor_scatter(
    cache: Array,
    update: Array,
    starts: Array | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Array:
    axis = as_axis(axis, cache.ndim)
    places = rb.arange(update.shape[axis]) + (0 if starts is None else starts[:, None])
    places = places % cache.shape[axis] if mode == "circular" else places
    rows = rb.moveaxis(cache, axis, 1).at[rb.arange(cache.shape[0])[:, None], places]
    return rb.moveaxis(rows.set(rb.moveaxis(update, axis, 1)), 1, axis)


@table("Compress")
def _compress(x: Array, condition: Known, *, axis: int | None = None) -> Array:
    return rb.take(x, np.flatnonzero(condition), axis=axis)


@table("NonZero")
def _non_zero(x: Known) -> Array:
    return rb.asarray(np.argwhere(x).T, dtypes.int64)


@table("OneHot")
def _one_hot(indices: Array, depth: Int, values: Array, *, axis: int = -1, opset: int) -> Array:
    depth = int(depth) if isinstance(depth, float) else depth
    axis = as_axis(axis, indices.ndim + 1)
    places = rb.expand_dims(indices.astype(dtypes.int64), axis)
    if opset >= 11:
        places = rb.where(places < 0, places + depth, places)
    classes = _positions((depth, *indices.shape[axis:]), 0)
    return rb.where(places == classes, values[1], values[0])


@table("ReverseSequence")
def _reverse_sequence(
    x: Array, lengths: Array, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0
) -> Array:
    if batch_axis == time_axis:
        raise ShapeError(f"batch_axis and time_axis are both {time_axis}")
    x = x.swapaxes(0, batch_axis)
    steps, lengths = rb.arange(x.shape[1]), lengths[:, None]
    places = rb.where(steps < lengths, lengths - 1 - steps, steps)
    return x[rb.arange(x.shape[0])[:, None], places].swapaxes(0, batch_axis)


@table("Unique")
def _unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    data = known(x, "X")
    data = data.astype(np.float32) if data.dtype in dtypes.HALF else data
    _, first, inverse, counts = np.unique(data, True, True, True, axis)
    order = np.arange(first.size) if sorted else np.argsort(first)
    found = first[order], np.argsort(order)[inverse.ravel()], counts[order]
    return rb.take(x, found[0], axis=axis), *(rb.asarray(each, dtypes.int64) for each in found)
