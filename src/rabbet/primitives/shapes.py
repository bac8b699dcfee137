"""Constants, and the operations that move elements without changing them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.base.memory import dense_copy, too_large
from rabbet.base.sizes import Dim, Shape, at_most, least, may_agree, product
from rabbet.graph.nodes import FREE, Application, Primitive
from rabbet.graph.nodes import constant as constant
from rabbet.graph.values import Type, Value, Var, scalar
from rabbet.primitives.agreement import common_size, conformed
from rabbet.primitives.checks import require


def addressable(dtype: DType, shape: Any) -> Type:
    """The type, unless its bytes overflow an address."""
    size = dtype.itemsize
    for n in shape:
        if isinstance(n, int) and n:
            size *= n
    if size >= 2**63:
        raise too_large(tuple(n for n in shape if isinstance(n, int)), dtype)
    return Type(dtype, shape)


def with_batch(size: Dim, inputs: Sequence[Value], batched: Sequence[bool]) -> list[Value]:
    """Every input with the batch axis; those without it are repeated."""
    return [
        value if has else broadcast(value, shape=(size, *value.shape))
        for value, has in zip(inputs, batched)
    ]


def shifted(axes: Sequence[int]) -> tuple[int, ...]:
    """The same axes, behind the batch axis."""
    return tuple(axis + 1 for axis in axes)


def one_dtype(name: str, *types: Type) -> DType:
    dtype = types[0].dtype
    for type in types:
        if type.dtype != dtype:
            raise DTypeError(f"{name}: the operands are {dtype} and {type.dtype}, not one dtype")
    return dtype


def like_first(x: Type, *_: Type, **__: Any) -> Type:
    """The type rule of a result with the first operand's dtype and shape."""
    return Type(x.dtype, x.shape)


iota = Primitive(
    "iota",
    lambda size: addressable(dtypes.int64, (size,)),
    lambda size: np.arange(size, dtype=np.int64),
    cost=FREE,
)
size_value = Primitive(
    "size_value", lambda size: Type(dtypes.int64, (), True), lambda size: np.int64(size), cost=FREE
)
# The same elements as a value of its own, weak or not. It costs nothing in any mode.
identity: Primitive = Primitive(
    "identity",
    lambda x, weak=False: Type(x.dtype, x.shape, weak),
    lambda x, weak=False: x,
    lambda step, g: [g],
    lambda size, inputs, batched, weak=False: identity(*inputs),
    cost=FREE,
)
# Eagerly, the same elements in memory of their own.
copy = Primitive(
    "copy", like_first, lambda x: dense_copy(x, x.dtype), lambda step, g: [g], batch="leading_axis"
)
stop_gradient = Primitive(
    "stop_gradient",
    lambda x: x,
    lambda x: x,
    lambda step, g: [None],
    batch="leading_axis",
    cost=FREE,
)


def stretches(size: Dim) -> bool:
    """Whether an axis broadcasts: its size is 1, or like min(1, n) is named and never more."""
    return size == 1 or (not isinstance(size, int) and at_most(size, 1))


def common_shape(name: str, *shapes: Shape) -> Shape:
    """The shape that all of `shapes` broadcast to, if named sizes agree when it comes to a call."""
    distinct = set(shapes) - {()}
    if len(distinct) < 2:
        return distinct.pop() if distinct else ()
    rank = max(map(len, shapes))
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            if result[axis] == 1:
                result[axis] = size
            elif size != result[axis] and not stretches(size):
                if stretches(result[axis]):
                    result[axis] = size
                elif may_agree(size, result[axis]):
                    result[axis] = common_size((result[axis], size))
                else:
                    raise ShapeError(
                        f"{name}: the shapes {' and '.join(map(str, shapes))} do not broadcast: "
                        f"axis {axis - rank} has sizes {result[axis]} and {size}."
                    )
    return tuple(result)


def _infer_broadcast(x: Type, shape: Shape) -> Type:
    if x.shape and (
        len(x.shape) > len(shape)
        or any(a not in (1, b) for a, b in zip(x.shape[::-1], shape[::-1]))
    ):
        raise ShapeError(f"cannot broadcast an array of shape {x.shape} to shape {shape}")
    return addressable(x.dtype, shape)


def _broadcast_gradient(step: Application, g: Value) -> list[Value]:
    from rabbet.primitives.reductions import reduce_sum  # whose own gradient is a broadcast

    shape = step.inputs[0].shape
    padded = (1,) * (g.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(g.shape) if size != padded[axis])
    return [reshaped(reduce_sum(g, axes=axes) if axes else g, shape)]


def _batch_broadcast(size: Dim, inputs: Sequence[Value], _: Any, shape: Shape) -> Value:
    (x,) = inputs
    padded = (size, *(1,) * (len(shape) + 1 - x.ndim), *x.shape[1:])
    return broadcast(reshaped(x, padded), shape=(size, *shape))


def _repeating(x: np.ndarray, shape: Any) -> np.ndarray:
    """`np.broadcast_to`, at a fifth of its cost for a dense array."""
    if not (x.size and x.flags.c_contiguous):
        return np.broadcast_to(x, shape)
    strides = [0] * (len(shape) - x.ndim) + [s * (n > 1) for n, s in zip(x.shape, x.strides)]
    view = np.ndarray(shape, x.dtype, x, 0, strides)
    view.setflags(write=False)
    return view


broadcast = Primitive(
    "broadcast", _infer_broadcast, _repeating, _broadcast_gradient, _batch_broadcast, cost=FREE
)


def _infer_reshape(x: Type, shape: Shape) -> Type:
    if x.size != product(shape):
        raise ShapeError(
            f"reshape: an array of shape {x.shape} has {x.size} elements, but shape {shape} "
            f"holds {product(shape)}."
        )
    return addressable(x.dtype, shape)


reshape: Primitive = Primitive(
    "reshape",
    _infer_reshape,
    lambda x, shape: x.reshape(shape),
    lambda step, g: [reshape(g, shape=step.inputs[0].shape)],
    lambda size, inputs, batched, shape: reshape(*inputs, shape=(size, *shape)),
    cost=FREE,
)


def _infer_transpose(x: Type, axes: tuple[int, ...]) -> Type:
    if sorted(axes) != list(range(len(x.shape))):
        raise ShapeError(f"{axes} is not an order of the axes of an array of shape {x.shape}")
    return Type(x.dtype, tuple(x.shape[axis] for axis in axes))


def inverse_order(axes: Sequence[int]) -> tuple[int, ...]:
    return tuple(sorted(range(len(axes)), key=axes.__getitem__))


transpose: Primitive = Primitive(
    "transpose",
    _infer_transpose,
    lambda x, axes: x.transpose(axes),
    lambda step, g: [transpose(g, axes=inverse_order(step.params["axes"]))],
    lambda size, inputs, batched, axes: transpose(*inputs, axes=(0, *shifted(axes))),
    cost=FREE,
)


def _check_window(outer: Shape, starts: Shape, steps: tuple[int, ...], shape: Shape) -> None:
    for size, start, step, count in zip(outer, starts, steps, shape, strict=True):
        ends = (start, start + step * (count - 1))
        known = isinstance(size, int) and isinstance(count, int) and count
        if known and any(isinstance(end, int) and not 0 <= end < size for end in ends):
            raise ShapeError(f"a window of shape {shape} at {starts} leaves shape {outer}")


def window(starts: Any, steps: Any, shape: Any) -> tuple[Any, ...]:
    stops = [start + step * count for start, step, count in zip(starts, steps, shape)]
    parts = (
        slice(start, stop if stop >= 0 else None, step) if count else slice(0, 0)
        for start, stop, step, count in zip(starts, stops, steps, shape)
    )
    return (*parts, ...)


def _infer_slice(x: Type, starts: Shape, steps: tuple[int, ...], shape: Shape) -> Type:
    _check_window(x.shape, starts, steps, shape)
    return Type(x.dtype, shape)


# Element i of the result is x[starts + steps * i]. A step may be negative.
# Its gradient is no rule, but a `Part` that `cotangents.py` adds into the operand's total.
slice_: Primitive = Primitive(
    "slice",
    _infer_slice,
    lambda x, starts, steps, shape: x[window(starts, steps, shape)],
    batch=lambda size, inputs, batched, starts, steps, shape: slice_(
        *inputs, starts=(0, *starts), steps=(1, *steps), shape=(size, *shape)
    ),
    cost=FREE,
)


def _infer_update(x: Type, update: Type, starts: Shape, steps: tuple[int, ...]) -> Type:
    _check_window(x.shape, starts, steps, update.shape)
    return Type(one_dtype("update_slice", x, update), x.shape)


def update_slice_in_place(x: np.ndarray, update: np.ndarray, starts: Any, steps: Any) -> np.ndarray:
    x[window(starts, steps, update.shape)] = update
    return x


def _update_gradient(step: Application, g: Value) -> list[Value | None]:
    update = step.inputs[1]
    return [
        update_slice(g, full_like(update, 0), **step.params) if step.needs[0] else None,
        slice_(g, **step.params, shape=update.shape) if step.needs[1] else None,
    ]


# x with the window that `slice` would read replaced by `update`.
update_slice: Primitive = Primitive(
    "update_slice",
    _infer_update,
    lambda x, update, **window: update_slice_in_place(dense_copy(x, x.dtype), update, **window),
    _update_gradient,
    lambda size, inputs, batched, starts, steps: update_slice(
        *with_batch(size, inputs, batched), starts=(0, *starts), steps=(1, *steps)
    ),
)


def _infer_concat(*parts: Type, axis: int) -> Type:
    first = parts[0].shape
    for part in parts:
        if len(part.shape) != len(first) or resized(part.shape, axis, first[axis]) != first:
            raise ShapeError(
                f"concat: the shapes {first} and {part.shape} must agree on every axis but {axis}."
            )
    total = sum(part.shape[axis] for part in parts)
    return addressable(one_dtype("concat", *parts), resized(first, axis, total))


def _concat_gradient(step: Application, g: Value) -> list[Value | None]:
    axis = step.params["axis"]
    start: Dim = 0
    parts = []
    for part, needed in zip(step.inputs, step.needs):
        parts.append(slice_axis(g, axis, start, part.shape[axis]) if needed else None)
        start = start + part.shape[axis]
    return parts


concat = Primitive(
    "concat",
    _infer_concat,
    lambda *parts, axis: np.concatenate(parts, axis),
    _concat_gradient,
    batch="leading_axis",
)


def resized(shape: Shape, axis: int, size: Dim) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def without(shape: Shape, axes: Sequence[int]) -> Shape:
    return tuple(size for axis, size in enumerate(shape) if axis not in axes)


def reshaped(x: Value, shape: Shape) -> Value:
    return x if x.shape == shape else reshape(x, shape=shape)


def as_column(x: Value) -> Value:
    """With a new last axis of size 1."""
    return reshaped(x, (*x.shape, 1))


def broadcast_to(x: Value, shape: Shape) -> Value:
    if x.shape == shape:
        return x
    return broadcast(_stretchable(x, shape) if type(x) is Var and x.shape else x, shape=shape)


def _stretchable(x: Value, shape: Shape) -> Value:
    """x with the size 1 along each axis of a named size that stretches to `shape`, and with the
    size in `shape` along each that may agree with it.

    Where that size is 0 the axis is padded, and a check sees to it that nothing reads the padding.
    """
    given, fitted = x.shape, list(x.shape)
    for axis, size, wanted in zip(range(x.ndim)[::-1], given[::-1], shape[::-1]):
        if size in (1, wanted):
            continue
        fitted[axis] = 1 if stretches(size) else wanted
        if stretches(size):
            if size != least(1, wanted):
                message = _cannot_broadcast(given, shape)
                require(size_value(size=wanted * (1 - size)) <= 0, message=message, of_sizes=True)
            x = concat(x, full(resized(x.shape, axis, 1 - size), 0, x.dtype), axis=axis)
    return conformed(x, tuple(fitted), lambda: _cannot_broadcast(given, shape))


def _cannot_broadcast(given: Shape, shape: Shape) -> str:
    return f"at this call's sizes, shape {given} does not broadcast to shape {shape}"


def permuted(x: Value, axes: Sequence[int]) -> Value:
    return x if list(axes) == sorted(axes) else transpose(x, axes=tuple(axes))


def move_axis(x: Value, source: int, destination: int) -> Value:
    axes = [axis for axis in range(x.ndim) if axis != source]
    return permuted(x, [*axes[:destination], source, *axes[destination:]])


def matrix_transpose(x: Value) -> Value:
    return move_axis(x, x.ndim - 1, x.ndim - 2)


def slice_axis(x: Value, axis: int, start: Dim, count: Dim, step: int = 1) -> Value:
    starts, steps = resized((0,) * x.ndim, axis, start), resized((1,) * x.ndim, axis, step)
    return slice_(x, starts=starts, steps=steps, shape=resized(x.shape, axis, count))


def full(shape: Shape, number: Any, dtype: DType) -> Value:
    return broadcast_to(scalar(number, dtype), shape)


def full_like(x: Value, number: Any) -> Value:
    return full(x.shape, number, x.dtype)


def positions(shape: Shape, axis: int) -> Value:
    """Each element's index along `axis`."""
    column = reshaped(iota(size=shape[axis]), (shape[axis], *(1,) * (len(shape) - axis - 1)))
    return broadcast_to(column, shape)


def unreduced(x: Value, axes: Sequence[int], shape: Shape) -> Value:
    """The result of a reduction over `axes`, repeated to the `shape` that was reduced."""
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return broadcast_to(reshaped(x, kept), shape)
