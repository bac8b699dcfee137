"""The operations that only move elements.

They are translated last, since until then they cancel, and fold into the operators that read them.
"""

import numpy as np

from rabbet.base import dtypes
from rabbet.base.sizes import Dim, Shape, names_in, product
from rabbet.graph.interpreter import fold
from rabbet.graph.values import Const, Value
from rabbet.interop.onnx.exporter.operators.table import (
    ANY,
    integers,
    number,
    op,
    translates,
    unbroadcast,
)
from rabbet.primitives import shapes

VIEWS = frozenset(
    {shapes.iota, shapes.broadcast, shapes.reshape, shapes.transpose, shapes.slice_, shapes.concat}
)
_BEFORE_ALL = -(2**63)  # where a backward slice ends, since -1 would count from the end
_MOST_LISTED = 4096  # elements of a view of a constant that is stored as a constant of its own


def _listed(x: Value, shape: Shape) -> np.ndarray | None:
    """A constant's data, if a view of this shape is small."""
    node = getattr(x, "node", None)
    small = not names_in(shape) and product(shape) <= _MOST_LISTED
    return fold(x) if small and node and node.primitive is shapes.constant else None


@translates(shapes.iota)
def _iota(size: Dim) -> Value:
    return op("Range", number(0), number(size), number(1), shape=(size,))


@translates(shapes.broadcast, runs=ANY - {dtypes.bfloat16})
def _broadcast(x: Value, shape: Shape) -> Value:
    if 0 in shape and not names_in(shape):  # ONNX Runtime would drop the Expand as doing nothing.
        return Const(np.empty(shape, x.dtype))
    if (data := _listed(x, shape)) is not None:
        return Const(shapes.broadcast.reference(data, shape))
    return op("Expand", unbroadcast(x), integers(shape), shape=shape)


def _added_axes(short: Shape, long: Shape) -> list[int] | None:
    """Where axes of size 1 make one shape into the other, if they do."""
    added: list[int] = []
    for axis, size in enumerate(long):
        if short[axis - len(added) :][:1] != (size,):
            added.append(axis)
    fits = len(long) - len(added) == len(short) and all(long[axis] == 1 for axis in added)
    return added if fits else None


@translates(shapes.reshape, runs=ANY)
def _reshape(x: Value, shape: Shape) -> Value:
    """With a constant for the shape wherever one says it, since runtimes plan better for that."""
    if (data := _listed(x, shape)) is not None:
        return Const(shapes.reshape.reference(data, shape))
    if axes := _added_axes(x.shape, shape):
        return op("Unsqueeze", x, integers(axes), shape=shape)
    if axes := _added_axes(shape, x.shape):
        return op("Squeeze", x, integers(axes), shape=shape)
    named = [axis for axis, size in enumerate(shape) if not isinstance(size, int)]
    copied = all(x.shape[axis : axis + 1] == (shape[axis],) for axis in named)
    if 0 in shape or not (copied or len(named) == 1):
        return op("Reshape", x, integers(shape), shape=shape, allowzero=1)
    sizes = [size if isinstance(size, int) else 0 if copied else -1 for size in shape]
    return op("Reshape", x, integers(sizes), shape=shape)


@translates(shapes.transpose, runs=ANY)
def _transpose(x: Value, axes: tuple[int, ...]) -> Value:
    return op("Transpose", x, shape=tuple(x.shape[axis] for axis in axes), perm=axes)


def _cut(x: Value, cuts: list[tuple[Dim, Dim, int, int]], shape: Shape) -> Value:
    """Each cut is a start, an end, an axis and a step."""
    return op("Slice", x, *map(integers, zip(*cuts)), shape=shape) if cuts else x


@translates(shapes.slice_, runs=ANY)
def _slice(x: Value, starts: Shape, steps: tuple[int, ...], shape: Shape) -> Value:
    """Forward and then reversed, since a named end might turn out negative."""
    forward: list[tuple[Dim, Dim, int, int]] = []
    backward: list[tuple[Dim, Dim, int, int]] = []
    for axis, (start, step, count) in enumerate(zip(starts, steps, shape)):
        if step < 0:
            start, step = start + step * (count - 1), -step
            backward.append((-1, _BEFORE_ALL, axis, -1))
        if (step, count) != (1, x.shape[axis]):
            forward.append((start, start + step * count, axis, step))
    return _cut(_cut(x, forward, shape), backward, shape)


@translates(shapes.concat, runs=ANY)
def _concat(*parts: Value, axis: int) -> Value:
    total = sum(part.shape[axis] for part in parts)
    return op("Concat", *parts, shape=shapes.resized(parts[0].shape, axis, total), axis=axis)
