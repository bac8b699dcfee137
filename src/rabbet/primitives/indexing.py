"""Reading and writing at indices that are data.

Each index array picks along one of `axes`. They are int64, have one shape, and are in range:
whatever a user gave has been through `check_index`. The elements picked have that shape followed
by the operand's other axes.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rabbet.base import dtypes
from rabbet.base.errors import BoundsError, DTypeError, ShapeError
from rabbet.base.memory import dense_copy
from rabbet.base.sizes import Dim, estimate, product
from rabbet.graph.nodes import Application, Cost, Primitive
from rabbet.graph.subgraphs import behind
from rabbet.graph.values import Type, Value, Var
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives.pointwise import astype, chain, where
from rabbet.primitives.reductions import reduce_sum
from rabbet.primitives.shapes import (
    addressable,
    broadcast_to,
    common_shape,
    full,
    full_like,
    iota,
    one_dtype,
    positions,
    reshaped,
    resized,
    shifted,
    unreduced,
    with_batch,
)

COMBINE = {"add": ew.add, "multiply": ew.multiply, "min": ew.minimum, "max": ew.maximum}
_FEW = 512  # elements, for which working out their places costs what it saves
_PLACES_AT_ONCE = 2**13  # so that they stay in the cache


def out_of_range(index: int, size: int, message: str) -> BoundsError:
    return BoundsError(message.format(index=index, size=size))


def _infer_check(index: Type, size: Dim, wrap: bool, message: str) -> Type:
    if index.dtype not in dtypes.INTEGER:
        raise DTypeError(f"indices must be integers, not {index.dtype}")
    return Type(dtypes.int64, index.shape)


def _check(index: np.ndarray, size: int, wrap: bool, message: str) -> np.ndarray:
    if index.size and index.item(index.argmin()) >= 0 and index.item(index.argmax()) < size:
        return index.astype(np.int64, copy=False)
    bad = (index >= size) | (index < (-size if wrap else 0))
    if bad.any():
        raise out_of_range(int(index[bad].flat[0]), size, message)
    index = index.astype(np.int64)
    return np.where(index < 0, index + size, index)


# Indices as int64 from 0 to size - 1. With `wrap`, negative ones count from the end. Any other
# raises `message`, in which {index} and {size} are filled in.
check_index = Primitive("check_index", _infer_check, _check, batch="leading_axis", checks=True)


def _infer_gather(x: Type, *indices: Type, axes: tuple[int, ...]) -> Type:
    shape = indices[0].shape
    if len(indices) != len(axes) or any(i[:2] != (dtypes.int64, shape) for i in indices):
        raise ShapeError("gather and scatter need an int64 index of one shape for each axis")
    return addressable(x.dtype, shape + shapes.without(x.shape, axes))


def _leading(x: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    return x.transpose(*axes, *[axis for axis in range(x.ndim) if axis not in axes])


def _gather(x: np.ndarray, *indices: np.ndarray, axes: tuple[int, ...]) -> np.ndarray:
    if axes == (0,) and x.flags.c_contiguous and x.flags.aligned:  # or `take` would copy all of x
        return x.take(indices[0], 0)
    key: tuple[Any, ...] = (*indices, ...)
    return _leading(x, axes)[key]


def _batch_gather(size: Dim, inputs: Sequence[Value], batched: Any, axes: tuple[int, ...]) -> Value:
    indices = with_batch(size, inputs[1:], batched[1:])
    if not batched[0]:
        return gather(inputs[0], *indices, axes=axes)
    return gather(inputs[0], positions(indices[0].shape, 0), *indices, axes=(0, *shifted(axes)))


# Its gradient is no rule, but a `Part` that `cotangents.py` scatters into the operand's total.
gather = Primitive("gather", _infer_gather, _gather, batch=_batch_gather, cost=Cost(4, inline=True))


def _infer_scatter(x: Type, update: Type, *indices: Type, axes: tuple[int, ...], mode: str) -> Type:
    expected = _infer_gather(x, *indices, axes=axes).shape
    if update.shape != expected:
        raise ShapeError(f"the indices pick shape {expected} but the update has {update.shape}")
    return Type(one_dtype("scatter", x, update), x.shape)


def scatter_in_place(
    x: np.ndarray, update: np.ndarray, *indices: np.ndarray, axes: tuple[int, ...], mode: str
) -> np.ndarray:
    target = _leading(x, axes)
    # NumPy walks dense one-dimensional indices in order, which other layouts do not promise.
    count = math.prod(indices[0].shape)
    flat = tuple(np.ascontiguousarray(index).reshape(count) for index in indices)
    rows = np.ascontiguousarray(update).reshape(count, *target.shape[len(axes) :])
    if mode == "set":
        target[flat] = rows
    elif mode == "add" and axes == (0,) and x.flags.c_contiguous and rows.size > _FEW + count:
        _add_rows(x.reshape(-1), flat[0], rows.reshape(count, -1))
    else:
        ufunc: Any = COMBINE[mode].function
        ufunc.at(target, flat, rows)
    return x


def _add_rows(elements: np.ndarray, index: np.ndarray, rows: np.ndarray) -> None:
    """`add.at` is several times faster when it is given each element's place than each row's."""
    columns, run = np.arange(rows.shape[1]), max(1, _PLACES_AT_ONCE // rows.shape[1])
    for start in range(0, len(index), run):
        places = index[start : start + run, None] * len(columns) + columns
        np.add.at(elements, places.ravel(), rows[start : start + run].ravel())


def surely_distinct(indices: Sequence[Value]) -> bool:
    """Whether each axis of the indices is counted along by one of them, as `arange` does."""
    shape = indices[0].shape
    counted = set(map(counted_axis, indices))
    return all(size == 1 or axis in counted for axis, size in enumerate(shape))


def counted_axis(index: Value) -> int | None:
    """The axis along which an index is an `arange`, if its graph shows that."""
    if not isinstance(index, Var):
        return None
    small = behind(index, (shapes.broadcast, shapes.identity))
    node = behind(small, (shapes.reshape, shapes.identity)).node
    long = [axis for axis, size in enumerate(small.shape, index.ndim - small.ndim) if size != 1]
    return long[0] if node is not None and node.primitive is iota and len(long) == 1 else None


def _last_writes(x: Value, indices: Sequence[Value], axes: tuple[int, ...]) -> Value:
    """Which of the indices are the last to name their place."""
    shape = indices[0].shape
    count = product(shape)
    order = reshaped(iota(size=count), shape)
    places, leading = tuple(x.shape[axis] for axis in axes), tuple(range(len(axes)))
    if isinstance(count, int) and count**2 < 4 * estimate(product(places)):
        # A loop that writes a few places of a long history must not pay for all of it each step.
        beaten = iota(size=count) > reshaped(order, (count, 1))
        for index in indices:
            beaten &= ew.equal(reshaped(index, (count,)), reshaped(index, (count, 1)))
        rivals = reduce_sum(astype(beaten, dtypes.int32), axes=(1,))
        return reshaped(ew.equal(rivals, 0), shape)
    last = scatter(full(places, -1, dtypes.int64), order, *indices, axes=leading, mode="set")
    return ew.equal(gather(last, *indices, axes=leading), order)


def _scatter_gradient(step: Application, g: Value) -> list[Value | None]:
    x, update, *indices = step.inputs
    (y,), axes, mode = step.outputs, step.params["axes"], step.params["mode"]

    def read(values: Value) -> Value:
        return gather(values, *indices, axes=axes)

    def write(values: Value, updates: Value, mode: str) -> Value:
        return scatter(values, updates, *indices, axes=axes, mode=mode)

    if mode == "add":
        of_x, of_update = g, read(g)
    elif mode == "set":
        of_x, of_update = write(g, full_like(update, 0), "set"), read(g)
        if step.needs[1] and not surely_distinct(indices):
            trailing = range(indices[0].ndim, update.ndim)
            wins = unreduced(_last_writes(x, indices, axes), trailing, update.shape)
            of_update = where(wins, of_update, 0)
    elif mode == "multiply":
        # An update's factor is the product of the others at its place, with zeros counted apart.
        zero = ew.equal(update, 0)
        nonzero, count = where(zero, 1, update), astype(zero, dtypes.int64)
        other_zeros = read(write(full(x.shape, 0, dtypes.int64), count, "add")) - count
        others = read(write(x, nonzero, mode)) / nonzero
        # A lone zero stays in the product as a variable, for the second gradient's sake.
        zeros = where(zero, update, 0)
        lone = where(other_zeros > 1, 0, read(write(full_like(x, 0), zeros, "add")) - zeros)
        others = where(other_zeros > 0, chain(lone, others), others)
        of_x, of_update = chain(g, write(full_like(x, 1), update, mode)), chain(read(g), others)
    else:
        kept, taken = ew.equal(x, y), ew.equal(update, read(y))
        share = g / ew.maximum(write(astype(kept, x.dtype), astype(taken, x.dtype), "add"), 1)
        of_x, of_update = where(kept, share, 0), where(taken, read(share), 0)
    return [of_x, of_update, *[None] * len(indices)]


def _batch_scatter(
    size: Dim, inputs: Sequence[Value], batched: Any, axes: tuple[int, ...], mode: str
) -> Value:
    x, update, *indices = with_batch(size, inputs, batched)
    rows = positions(indices[0].shape, 0)
    return scatter(x, update, rows, *indices, axes=(0, *shifted(axes)), mode=mode)


# x with each update applied in row-major order. `mode` is "set" or a key of COMBINE.
scatter = Primitive(
    "scatter",
    _infer_scatter,
    lambda x, *rest, **params: scatter_in_place(dense_copy(x, x.dtype), *rest, **params),
    _scatter_gradient,
    _batch_scatter,
)


def picked_along(x: Value, indices: Value, axis: int) -> Value:
    """`take_along_axis` for checked indices."""
    others = resized(x.shape, axis, 1)
    shape = common_shape("take_along_axis", others, indices.shape)
    x = broadcast_to(x, resized(shape, axis, x.shape[axis]))
    places = [
        broadcast_to(indices, shape) if place == axis else positions(shape, place)
        for place in range(x.ndim)
    ]
    return gather(x, *places, axes=tuple(range(x.ndim)))
