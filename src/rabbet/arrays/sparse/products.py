"""Stored values and their pattern, against dense arrays."""

from rabbet.arrays.sparse.pattern import Pattern, taken
from rabbet.base import dtypes
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import Dim, product
from rabbet.graph.values import Value
from rabbet.primitives import shapes
from rabbet.primitives import sparse as primitives
from rabbet.primitives.agreement import conformed
from rabbet.primitives.indexing import check_index, gather, scatter
from rabbet.primitives.pointwise import astype, widened


def _fitted(x: Value, axis: int, size: Dim, fault: str) -> Value:
    x = conformed(x, shapes.resized(x.shape, axis, size), lambda: fault)
    if x.shape[axis] != size:
        raise ShapeError(fault)
    return x


def multiplied(data: Value, pattern: Pattern, x: Value, on_left: bool) -> Value:
    """`A @ x`, or `x @ A` if x is `on_left`. A stack of matrices makes one product."""
    shape, compressed, major = pattern.form
    if not x.ndim:
        raise ShapeError("matmul takes no scalars. Use `*`.")
    inner, kept = (shape[0], 1) if on_left else (shape[1], 0)
    axis = x.ndim - 1 if on_left else max(x.ndim - 2, 0)
    if x.shape[axis] != inner:
        first, second = (x.shape, shape) if on_left else (shape, x.shape)
        x = _fitted(x, axis, inner, f"matmul: the shapes {first} and {second} do not fit")
    x = shapes.move_axis(x, axis, 0) if axis else x
    others = x.shape[1:]
    y = primitives.sparse_matmul(
        data,
        shapes.reshaped(x, (inner, product(others))),
        *pattern.values(),
        compressed=compressed,
        transposed=kept != major,
        size=shape[kept],
    )
    y = shapes.reshaped(y, (shape[kept], *others))
    return shapes.move_axis(y, 0, axis) if axis else y


def sampled(pattern: Pattern, a: Value, b: Value) -> Value:
    """`a @ b` at each place of a pattern that is no selection."""
    shape, compressed, major = pattern.form
    fault = f"sampled_matmul: {a.shape} @ {b.shape} does not have the sparse array's shape, {shape}"
    if a.ndim != 2 or b.ndim != 2:
        raise ShapeError(fault)
    a = _fitted(a, 0, shape[0], fault)
    b = _fitted(_fitted(b, 1, shape[1], fault), 0, a.shape[1], fault)
    sides = [a, shapes.matrix_transpose(b)]
    return primitives.sampled_matmul(
        sides[major], sides[1 - major], *pattern.values(), compressed=compressed
    )


def at_places(pattern: Pattern, x: Value) -> Value:
    """What a dense array that broadcasts to the matrix has at each stored place."""
    shape = pattern.form.shape
    fault = f"shape {x.shape} does not broadcast to the sparse array's, {shape}"
    if x.ndim > 2:
        raise ShapeError(fault)
    x = shapes.reshaped(x, (1,) * (2 - x.ndim) + x.shape)
    axes = tuple(axis for axis in (0, 1) if x.shape[axis] != 1)
    if not axes:
        return shapes.reshaped(x, ())
    for axis in axes:
        x = _fitted(x, axis, shape[axis], fault)
    places = pattern.places()
    return shapes.reshaped(gather(x, *[places[axis] for axis in axes], axes=axes), places[0].shape)


def added_at(data: Value, places: list[Value], shape: tuple[Dim, ...]) -> Value:
    """Zeros of a shape, with the values added at checked places."""
    zeros, axes = shapes.full(shape, 0, dtypes.accumulator(data.dtype)), tuple(range(len(shape)))
    return astype(scatter(zeros, widened(data), *places, axes=axes, mode="add"), data.dtype)


def densified(data: Value, pattern: Pattern) -> Value:
    if not pattern.is_selection:
        return added_at(data, pattern.places(), pattern.form.shape)
    (minor, major, chosen), (shape, _, axis) = pattern.values(), pattern.form
    lines = major.shape[0] - 1
    form = pattern.form._replace(shape=(lines, shape[1 - axis]), axis=0)
    whole = densified(data, Pattern.trusted(form, [minor, major]))
    message = "the index {index} is out of range for {size} lines of a sparse array"
    picked = taken(whole, check_index(chosen, size=lines, wrap=False, message=message))
    return shapes.matrix_transpose(picked) if axis else picked
