"""Reading and writing at indices, and the checks that a program makes as it runs."""

from collections.abc import Sequence
from typing import Any

from rabbet.base import dtypes
from rabbet.base.sizes import Dim, Shape, product
from rabbet.graph.values import Value
from rabbet.interop.onnx.exporter.operators.table import (
    ANY,
    integers,
    keep,
    number,
    op,
    translates,
)
from rabbet.passes.simplify.rules import repeated_number
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives.agreement import conform
from rabbet.primitives.checks import require
from rabbet.primitives.indexing import check_index, gather, scatter, surely_distinct
from rabbet.primitives.pointwise import astype, where
from rabbet.primitives.reductions import reduce_sum
from rabbet.primitives.shapes import permuted, reshaped, resized, slice_axis

_REDUCTIONS = {"add": "add", "multiply": "mul", "min": "min", "max": "max"}


def _zero_unless(faults: Value, message: str) -> Value:
    """ONNX has no assertion, but a Gather out of range must fail, and runtimes name the node."""
    count = astype(faults, dtypes.int64)
    count = reduce_sum(count, axes=tuple(range(count.ndim))) if count.ndim else count
    return op("Gather", integers([0]), count, shape=(), label=message)


@translates(require, runs=ANY)
def _require(holds: Value, message: str, of_sizes: bool = False) -> Value:
    if not repeated_number(holds):
        keep.bind(_zero_unless(~holds, message))
    return holds


@translates(conform, runs=ANY)
def _conform(x: Value, shape: Shape, message: str, **_: Any) -> Value:
    for size, wanted in zip(x.shape, shape):
        require(ew.equal(number(size - wanted), 0), message=message)
    return op("Identity", x, shape=shape)


def signed(index: Value) -> Value:
    """As int64, in which an index that was too large stays so."""
    return astype(ew.minimum(index, 2**62) if index.dtype == dtypes.uint64 else index, dtypes.int64)


@translates(check_index, runs=ANY)
def _check_index(index: Value, size: Dim, wrap: bool, message: str) -> Value:
    index = signed(index)
    if wrap:
        index = where(index < 0, index + number(size), index)
    faults = (index < 0) | (index >= number(size))
    return index + _zero_unless(faults, message.format(index="?", size=size))


def taken(x: Value, index: Value, axis: int) -> Value:
    """ONNX's Gather, with the index's axes brought to the front as `gather` has them."""
    shape = (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    y, end = op("Gather", x, index, shape=shape, axis=axis), axis + index.ndim
    return permuted(y, [*range(axis, end), *range(axis), *range(end, y.ndim)])


def _leading_order(x: Value, axes: tuple[int, ...]) -> list[int]:
    return [*axes, *(axis for axis in range(x.ndim) if axis not in axes)]


def _as_rows(x: Value, indices: Sequence[Value], axes: tuple[int, ...]) -> tuple[Value, Value]:
    """x with the indexed axes as its first one, and the indices along that."""
    x, place = permuted(x, _leading_order(x, axes)), indices[0]
    for size, index in zip(x.shape[1:], indices[1:]):
        place = place * number(size) + index
    return reshaped(x, (product(x.shape[: len(axes)]), *x.shape[len(axes) :])), place


@translates(gather, runs=ANY)
def _gather(x: Value, *indices: Value, axes: tuple[int, ...]) -> Value:
    if len(axes) == 1:
        return taken(x, indices[0], axes[0])
    return taken(*_as_rows(x, indices, axes), 0)


def _scattered(rows: Value, update: Value, places: Value, mode: str) -> Value:
    """Not ScatterND, whose threads race in ONNX Runtime where places repeat."""
    places = shapes.unreduced(places, range(1, update.ndim), update.shape)
    result = op("ScatterElements", rows, places, update, axis=0, reduction=_REDUCTIONS[mode])
    if mode in ("min", "max") and rows.dtype in dtypes.FLOAT:
        nans = [where(ew.isnan(x), x, 0) for x in (rows, update)]
        return result + op("ScatterElements", nans[0], places, nans[1], axis=0, reduction="add")
    return result


def _set(rows: Value, update: Value, places: Value, may_repeat: bool) -> Value:
    if may_repeat:
        # ONNX does not say which update of a place wins, so all are made the same as the last.
        nobody = shapes.full(rows.shape[:1], 0, dtypes.int64)
        last = _scattered(nobody, shapes.iota(size=places.shape[0]), places, "max")
        update = taken(update, taken(last, places, 0), 0)
    return op("ScatterND", rows, reshaped(places, (*places.shape, 1)), update)


def _scatter(x: Value, update: Value, *indices: Value, axes: tuple[int, ...], mode: str) -> Value:
    rows, places = _as_rows(x, indices, axes)
    count = places.type.size
    update, places = reshaped(update, (count, *rows.shape[1:])), reshaped(places, (count,))
    if mode == "set":
        rows = _set(rows, update, places, not surely_distinct(indices))
    else:
        rows = _scattered(rows, update, places, mode)
    order = _leading_order(x, axes)
    return permuted(reshaped(rows, tuple(x.shape[n] for n in order)), shapes.inverse_order(order))


@translates(scatter, runs=ANY)
def _assign(*operands: Value, axes: tuple[int, ...], mode: str) -> Value | None:
    return _scatter(*operands, axes=axes, mode=mode) if mode == "set" else None


translates(scatter)(_scatter)


@translates(shapes.update_slice, runs=ANY)
def _update_slice(x: Value, update: Value, starts: Shape, steps: Any) -> Value:
    """One axis at a time, of those that the window does not simply cover."""
    windows = enumerate(zip(starts, steps, update.shape))
    partial = [(axis, each) for axis, each in windows if each[1:] != (1, x.shape[axis])]
    if not partial:
        return update
    axis, (start, step, count) = partial[0]
    part = slice_axis(x, axis, start, count, step)
    part = _update_slice(part, update, resized(starts, axis, 0), resized(steps, axis, 1))
    if step == 1:
        after = slice_axis(x, axis, start + count, x.shape[axis] - start - count)
        return shapes.concat(slice_axis(x, axis, 0, start), part, after, axis=axis)
    places = shapes.iota(size=count) * step + number(start)
    rows = _set(shapes.move_axis(x, axis, 0), shapes.move_axis(part, axis, 0), places, False)
    return shapes.move_axis(rows, 0, axis)
