"""Rules that move broadcasts and transpositions after the work, where they cost nothing."""

from typing import Any

from rabbet.base.sizes import Dim, Shape, at_most
from rabbet.graph.nodes import Primitive
from rabbet.graph.rewriting import Rule, made_by
from rabbet.graph.values import Value
from rabbet.primitives.shapes import (
    broadcast,
    broadcast_to,
    common_shape,
    concat,
    inverse_order,
    permuted,
    reshape,
    reshaped,
    resized,
    slice_,
    transpose,
    update_slice,
)


def distinct(x: Value) -> Value:
    """The operand of a broadcast, which has its rank, or else the value itself."""
    node = made_by(x, broadcast)
    return node.inputs[0] if node else x


def _long(shape: Shape) -> list[Dim]:
    return [size for size in shape if size != 1]


def _broadcast(_: Primitive, x: Value, shape: Shape) -> Value | None:
    if x.shape == shape:
        return x
    if x.ndim < len(shape):
        return broadcast_to(reshaped(x, (1,) * (len(shape) - x.ndim) + x.shape), shape)
    return broadcast(distinct(x), shape=shape) if made_by(x, broadcast) else None


def _reshape(_: Primitive, x: Value, shape: Shape) -> Value | None:
    if x.shape == shape:
        return x
    if node := made_by(x, reshape):
        return reshaped(node.inputs[0], shape)
    small = distinct(x)
    if small is not x and not _long(small.shape):
        return broadcast_to(reshaped(small, (1,) * len(shape)), shape)
    if small is not x and _long(x.shape) == _long(shape):
        sizes = iter([own for own, size in zip(small.shape, x.shape) if size != 1])
        return broadcast_to(
            reshaped(small, tuple(1 if n == 1 else next(sizes) for n in shape)), shape
        )
    return None


def _transpose(_: Primitive, x: Value, axes: tuple[int, ...]) -> Value | None:
    shape = tuple(x.shape[axis] for axis in axes)
    moved = [axis for axis in axes if x.shape[axis] != 1]
    if moved == sorted(moved):
        return reshaped(x, shape)
    if node := made_by(x, transpose):
        return permuted(node.inputs[0], [node.params["axes"][axis] for axis in axes])
    return broadcast_to(permuted(distinct(x), axes), shape) if made_by(x, broadcast) else None


def _slice(_: Primitive, x: Value, starts: Shape, steps: Shape, shape: Shape) -> Value | None:
    if shape == x.shape and all(step == 1 for step in steps):
        return x
    if 0 in shape:
        return None
    if node := made_by(x, slice_):
        outer = node.params
        starts = tuple(a + step * b for a, step, b in zip(outer["starts"], outer["steps"], starts))
        steps = tuple(a * b for a, b in zip(outer["steps"], steps))
        return slice_(node.inputs[0], starts=starts, steps=steps, shape=shape)
    if made_by(x, broadcast):
        windows = zip(distinct(x).shape, starts, steps, shape)
        starts, steps, sizes = zip(*[(0, 1, 1) if n == 1 else rest for n, *rest in windows])
        return broadcast_to(slice_(distinct(x), starts=starts, steps=steps, shape=sizes), shape)
    if node := made_by(x, concat):
        axis = node.params["axis"]
        start = starts[axis]
        for part in node.inputs:
            ends = (start, start + steps[axis] * (shape[axis] - 1))
            if all(at_most(0, end) and at_most(end + 1, part.shape[axis]) for end in ends):
                return slice_(part, starts=resized(starts, axis, start), steps=steps, shape=shape)
            start = start - part.shape[axis]
    return None


def _update(_: Primitive, x: Value, update: Value, starts: Shape, steps: Shape) -> Value | None:
    if 0 in update.shape:
        return x
    return update if update.shape == x.shape and all(step == 1 for step in steps) else None


def _concat(_: Primitive, *parts: Value, axis: int) -> Value | None:
    filled = [part for part in parts if part.shape[axis] != 0] or parts[:1]
    if len(filled) == 1:
        return filled[0]
    if len(filled) < len(parts):
        return concat(*filled, axis=axis)
    if axes := _common_order(parts):
        plain = [permuted(part, inverse_order(axes)) for part in parts]
        return permuted(concat(*plain, axis=axes[axis]), axes)
    return None


def _common_order(operands: tuple[Value, ...]) -> tuple[int, ...] | None:
    """The transposition that all operands but broadcasts share, if there is one."""
    nodes = [made_by(x, transpose) for x in operands if not made_by(x, broadcast)]
    orders = {node and node.params["axes"] for node in nodes}
    return orders.pop() if len(orders) == 1 else None


def before_views(primitive: Primitive, *operands: Value, **params: Any) -> Value | None:
    """An elementwise operation on its operands as they were before a broadcast or transposition."""
    shape = operands[0].shape
    if all(made_by(x, broadcast) for x in operands) and not (primitive.checks and 0 in shape):
        small = common_shape(primitive.name, *[distinct(x).shape for x in operands])
        if small != shape and not (primitive.checks and not all(isinstance(n, int) for n in shape)):
            inner = [broadcast_to(distinct(x), small) for x in operands]
            return broadcast_to(primitive(*inner, **params), shape)
    if not primitive.checks and (axes := _common_order(operands)):
        plain = [permuted(x, inverse_order(axes)) for x in operands]
        return permuted(primitive(*plain, **params), axes)
    return None


def reduce_in_place(primitive: Primitive, x: Value, axes: tuple[int, ...]) -> Value | None:
    """A reduction of a transposition as a transposition of a reduction."""
    node = made_by(x, transpose)
    if node is None:
        return None
    order = node.params["axes"]
    result = primitive(node.inputs[0], axes=tuple(sorted(order[axis] for axis in axes)))
    left = [source for axis, source in enumerate(order) if axis not in axes]
    return permuted(result, [sorted(left).index(source) for source in left])


_OF_AXES: dict[Primitive, Rule] = {broadcast: _broadcast, reshape: _reshape, transpose: _transpose}
_RULES: dict[Primitive, Rule] = {**_OF_AXES, slice_: _slice, update_slice: _update, concat: _concat}


def rules(primitive: Primitive) -> list[Rule]:
    return [_RULES[primitive]] if primitive in _RULES else []


def of_axes(primitive: Primitive) -> list[Rule]:
    """The rules for the views that only reorder, regroup or repeat whole axes."""
    return rules(primitive) if primitive in _OF_AXES else []
