"""Rearranging, joining and repeating arrays."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from rabbet.arrays.convert import as_value, concrete, host_data, is_named, promoted, strong
from rabbet.arrays.core import Array, held, wrap, wrap_from
from rabbet.arrays.fast_path import fast
from rabbet.arrays.named import shown
from rabbet.base import dtypes
from rabbet.base.arguments import as_axes, as_axis, as_sequence, as_shape, as_size
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.base.memory import allocate
from rabbet.base.sizes import Dim, at_most, canonical, least, may_agree, product
from rabbet.graph.builder import thread, warn
from rabbet.graph.values import Const, Value
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives.agreement import agreeing, conformed
from rabbet.primitives.checks import require
from rabbet.primitives.indexing import gather


def flat(x: Value) -> Value:
    return shapes.reshaped(x, (x.type.size,))


def along(x: Value, axis: Any) -> tuple[Value, int]:
    """An array and one of its axes; None means the flattened array's."""
    return (flat(x), 0) if axis is None else (x, as_axis(axis, x.ndim))


def taken(x: Value, indices: Value, axis: int) -> Value:
    """x at checked indices along an axis, whose place the indices' axes take."""
    picked, rank = gather(x, indices, axes=(axis,)), indices.ndim
    order = [*range(rank, rank + axis), *range(rank), *range(rank + axis, picked.ndim)]
    return shapes.permuted(picked, order)


@fast()
def reshape(x: Any, /, shape: Any, *, copy: bool | None = None) -> Array:
    """The same elements, in row-major order, in another shape. One size may be -1."""
    value, sizes = as_value(x), as_shape(shape, minimum=-1)
    if -1 in sizes:
        known = product(size for size in sizes if size != -1)
        total = value.type.size
        if sizes.count(-1) > 1 or known == 0 or not may_agree(total // known * known, total):
            raise ShapeError(f"reshape: an array of shape {value.shape} cannot take shape {sizes}")
        sizes = shapes.resized(sizes, sizes.index(-1), total // known)
    wanted, total, given = product(sizes), value.type.size, value.shape
    if wanted != total and may_agree(wanted, total):
        message = f"reshape: at this call's sizes, shape {given} cannot take shape {sizes}"
        value = conformed(flat(value), (wanted,), lambda: message)
    result = wrap(shapes.reshape(value, shape=sizes))
    return result.copy() if copy else result


@fast(any_size=True)
def permute_dims(x: Any, /, axes: Any) -> Array:
    """The array with its axes in another order."""
    value = as_value(x)
    return wrap(shapes.transpose(value, axes=as_axes(axes, value.ndim, "axes")))


def check_not_swap(rank: int, first: Any, second: Any) -> None:
    """`x.transpose(a, b)` exchanges two axes in PyTorch. Here, as in NumPy, it orders them all."""
    advice = (
        "transpose takes the new order of all the axes, as in NumPy. To exchange two, as PyTorch "
        f"does, use x.swapaxes({first}, {second}), or x.mT for the last two."
    )
    if rank > 2:
        raise ShapeError(f"this array has {rank} axes, and {advice}")
    if as_axes((first, second), rank, "axes") == (0, 1):
        warn(f"transpose({first}, {second}) leaves a matrix as it is: {advice}")


@fast(any_size=True)
def moveaxis(x: Any, source: Any, destination: Any, /) -> Array:
    """The array with some axes moved, and the others in their order."""
    value = as_value(x)
    sources = as_axes(source, value.ndim, "source")
    destinations = as_axes(destination, value.ndim, "destination")
    if len(sources) != len(destinations):
        raise ShapeError(f"moveaxis: {source!r} and {destination!r} differ in length")
    order = [axis for axis in range(value.ndim) if axis not in sources]
    for place, axis in sorted(zip(destinations, sources)):
        order.insert(place, axis)
    return wrap_from(value, shapes.permuted(value, order))


@fast(any_size=True)
def expand_dims(x: Any, /, axis: Any = 0) -> Array:
    """The array with new axes of size 1, at these positions of the result."""
    value = as_value(x)
    rank = value.ndim + len(as_sequence(axis))
    new, sizes = as_axes(axis, rank), iter(value.shape)
    return reshape(value, [1 if place in new else next(sizes) for place in range(rank)])


@fast()
def squeeze(x: Any, /, axis: Any = None) -> Array:
    """The array without these axes of size 1, or without all such axes."""
    value = as_value(x)
    # A named size that is at most 1, as in `x[:1]`, is checked to be 1.
    ones = [place for place, size in enumerate(value.shape) if size == 1 or shapes.stretches(size)]
    axes = ones if axis is None else as_axes(axis, value.ndim)
    if not set(axes) <= set(ones):
        raise ShapeError(f"squeeze: axis {axis!r} of shape {value.shape} does not have size 1")
    sizes = [1 if place in axes else size for place, size in enumerate(value.shape)]
    value = shapes.broadcast_to(value, tuple(sizes))
    for size in value.shape if axis is None else ():
        if not isinstance(size, int) and not at_most(2, size):
            message = (
                f"squeeze: at this call's sizes, the size {size} in shape {value.shape} is 1, but "
                "the program was compiled to keep that axis. Name the axes to remove."
            )
            require(ew.not_equal(as_value(size), 1), message=message, of_sizes=True)
    return reshape(value, [size for place, size in enumerate(value.shape) if place not in axes])


def broadcast_shapes(*shapes_: Any) -> tuple[Any, ...]:
    """The shape that all these shapes broadcast to."""
    return tuple(map(shown, shapes.common_shape("broadcast_shapes", *map(as_shape, shapes_))))


def broadcast_to(x: Any, /, shape: Any) -> Array:
    """The array repeated to a shape. It takes no memory until it is assigned to."""
    value = as_value(x)
    return wrap_from(value, strong(shapes.broadcast_to(value, as_shape(shape))))


def broadcast_arrays(*arrays: Any) -> tuple[Array, ...]:
    """The arrays, each repeated to the shape that all of them broadcast to."""
    values = [as_value(x) for x in arrays]
    shape = shapes.common_shape("broadcast_arrays", *[value.shape for value in values])
    return tuple(broadcast_to(value, shape) for value in values)


def _parts(name: str, arrays: Iterable[Any]) -> list[Value]:
    parts = list(arrays)
    if not parts:
        raise ShapeError(f"{name} needs at least one array")
    return promoted(*parts)


def _alike(name: str, parts: list[Value], but: int | None = None) -> list[Value]:
    """The parts with the same named sizes along every axis, or all but one."""
    if len({part.ndim for part in parts}) == 1:
        for axis in range(parts[0].ndim):
            parts = parts if axis == but else agreeing(name, *[(x, axis) for x in parts])
    return parts


@fast(any_size=True)
def concat(arrays: Iterable[Any], /, axis: Any = 0) -> Array:
    """The arrays joined along an axis, or flattened and joined if it is None."""
    parts = _parts("concat", arrays)
    if axis is None:
        return wrap(shapes.concat(*map(flat, parts), axis=0))
    axis = as_axis(axis, parts[0].ndim)
    return wrap(shapes.concat(*_alike("concat", parts, axis), axis=axis))


@fast(any_size=True)
def stack(arrays: Iterable[Any], /, axis: Any = 0) -> Array:
    """Arrays of one shape joined along a new axis."""
    parts = _alike("stack", _parts("stack", arrays))
    shape, axis = parts[0].shape, as_axis(axis, parts[0].ndim + 1)
    for part in parts:
        if part.shape != shape:
            raise ShapeError(f"stack: the shapes {shape} and {part.shape} differ")
    if thread.trace is None and axis < len(shape):  # which spares an operation for each part
        joined = shapes.concat(*parts, axis=axis)
        return wrap(shapes.reshape(joined, shape=(*shape[:axis], len(parts), *shape[axis:])))
    shape = (*shape[:axis], 1, *shape[axis:])
    return wrap(shapes.concat(*[shapes.reshape(part, shape=shape) for part in parts], axis=axis))


def unstack(x: Any, /, axis: Any = 0) -> tuple[Array, ...]:
    """The arrays along an axis."""
    value = as_value(x)
    axis = as_axis(axis, value.ndim)
    count = value.shape[axis].__index__()
    if host_data(x) is not None:
        rows = concrete(shapes.move_axis(value, axis, 0))
        return tuple([held(rows[i, ...]) for i in range(count)])
    return tuple(squeeze(shapes.slice_axis(value, axis, i, 1), axis) for i in range(count))


def flipped(x: Value, axis: int) -> Value:
    return shapes.slice_axis(x, axis, x.shape[axis] - 1, x.shape[axis], -1)


@fast()
def flip(x: Any, /, axis: Any = None) -> Array:
    """The array reversed along these axes, or along all."""
    result = value = as_value(x)
    for place in as_axes(axis, value.ndim):
        result = flipped(result, place)
    return wrap_from(value, result)


@fast()
def roll(x: Any, /, shift: Any, axis: Any = None) -> Array:
    """The elements moved along axes, or the flattened array; those that leave come round again."""
    value = as_value(x)
    result = flat(value) if axis is None else value
    axes = [as_axis(place, result.ndim) for place in as_sequence(0 if axis is None else axis)]
    shifts = list(as_sequence(shift))
    axes *= len(shifts) if len(axes) == 1 else 1
    shifts *= len(axes) if len(shifts) == 1 else 1
    if len(shifts) != len(axes):
        raise ShapeError(f"roll: shift {shift!r} and axis {axis!r} differ in length")
    for place, distance in zip(axes, shifts):
        result = _rolled(result, place, distance)
    return wrap_from(value, shapes.reshaped(result, value.shape))


def _rolled(x: Value, axis: int, shift: Any) -> Value:
    size = x.shape[axis]
    if size == 0:
        return x
    if isinstance(shift, Array) and shift.dtype in dtypes.INTEGER and shift.ndim == 0:
        # The shift may be known only as the program runs.
        places = shapes.iota(size=size) - as_value(shift.astype(dtypes.int64))
        return taken(x, ew.remainder(places, as_value(size)), axis)
    last = as_size(shift, "shift", None) % size
    if last == 0:
        return x
    tail = shapes.slice_axis(x, axis, size - last, last)
    return shapes.concat(tail, shapes.slice_axis(x, axis, 0, size - last), axis=axis)


def _repeated(x: Value, axis: int, count: Dim, whole: bool) -> Value:
    """Each element along an axis repeated, or with `whole` the whole run of them."""
    if count == 1:
        return x
    place = axis if whole else axis + 1
    spread = shapes.unreduced(x, (place,), (*x.shape[:place], count, *x.shape[place:]))
    return shapes.reshape(spread, shape=shapes.resized(x.shape, axis, x.shape[axis] * count))


def tile(x: Any, repetitions: Any, /) -> Array:
    """The whole array repeated so many times along each axis."""
    value, counts = as_value(x), as_shape(repetitions, "repetitions")
    result = shapes.reshaped(value, (1,) * (len(counts) - value.ndim) + value.shape)
    for axis, count in enumerate(counts, result.ndim - len(counts)):
        result = _repeated(result, axis, count, whole=True)
    return wrap_from(value, result)


@fast()
def repeat(x: Any, repeats: Any, /, axis: Any = None) -> Array:
    """Each element along an axis repeated: all as often, or each by its own count."""
    source = as_value(x)
    value, axis = along(source, axis)
    if not is_named(repeats):
        remedy = "Give the counts as Python ints or a NumPy array."
        counts = concrete(repeats, "repeat: the result's shape depends on `repeats`", remedy)
        if counts.size and counts.dtype not in dtypes.INTEGER | dtypes.BOOL:
            raise DTypeError(f"repeat: repeats must be integers, not {counts.dtype}")
        if counts.shape not in ((), (1,), (value.shape[axis],)) or (counts < 0).any():
            raise ShapeError(
                f"repeat: repeats must be one count or {value.shape[axis]}, none negative, but "
                f"has shape {counts.shape} and least value {counts.min(initial=0)}"
            )
        if counts.size != 1:
            places = allocate((sum(counts.tolist()),), dtypes.int64)
            places[:] = np.repeat(np.arange(counts.size), counts.astype(np.int64))
            return wrap(taken(value, Const(places), axis))
        repeats = int(counts.item())
    return wrap_from(source, _repeated(value, axis, as_size(repeats, "repeats"), whole=False))


def diff(x: Any, /, n: Any = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Array:
    """The differences of neighbours along an axis, taken `n` times; for bools, `!=`."""
    result = value = as_value(x)
    axis, order = as_axis(axis, value.ndim), as_size(n, "n").__index__()
    if order and (prepend is not None or append is not None):
        parts = promoted(*[as_value(p) for p in (prepend, value, append) if p is not None])
        edge = shapes.resized(value.shape, axis, 1)
        parts = [part if part.ndim else shapes.broadcast_to(part, edge) for part in parts]
        result = shapes.concat(*parts, axis=axis)
    size = result.shape[axis]
    for done in range(1, order + 1):
        count = canonical(size - least(done, size))
        later = shapes.slice_axis(result, axis, result.shape[axis] - count, count)
        earlier = shapes.slice_axis(result, axis, 0, count)
        result = ew.not_equal(later, earlier) if result.dtype == dtypes.bool_ else later - earlier
    return wrap_from(value, result)
