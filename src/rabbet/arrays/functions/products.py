"""Matrix, vector and tensor products."""

from collections.abc import Sequence
from typing import Any

from rabbet.arrays.convert import as_value, promoted
from rabbet.arrays.core import Array, wrap
from rabbet.arrays.fast_path import fast
from rabbet.base.arguments import as_axes, as_axis, as_int
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import canonical, least, product
from rabbet.graph.values import Value
from rabbet.primitives import matmul as primitives
from rabbet.primitives import shapes
from rabbet.primitives.agreement import agreeing
from rabbet.primitives.indexing import gather
from rabbet.primitives.linalg import conjugated
from rabbet.primitives.pointwise import astype, widened
from rabbet.primitives.reductions import reduce_sum


@fast(any_size=True)
def matmul(x1: Any, x2: Any, /) -> Array:
    """`x1 @ x2`: products of matrices, whose stacks broadcast. A vector acts as a row or column."""
    return wrap(multiplied(*promoted(x1, x2)))


def multiplied(a: Value, b: Value) -> Value:
    """`a @ b` for values of one dtype."""
    if not a.ndim or not b.ndim:
        raise ShapeError(f"matmul takes no scalars (shapes {a.shape} and {b.shape}). Use `*`.")
    a, b = agreeing("matmul", (a, -1), (b, -2 if b.ndim > 1 else 0))
    inner = b.shape[-2 if b.ndim > 1 else 0]
    if a.shape[-1] != inner:
        raise ShapeError(
            f"matmul: the first operand has {a.shape[-1]} columns (shape {a.shape}) but the "
            f"second has {inner} rows (shape {b.shape})."
        )
    if b.ndim == 1:
        column = shapes.reshape(b, shape=(inner, 1))
        return shapes.reshaped(primitives.stacked_times_matrix(a, column), a.shape[:-1])
    if b.ndim == 2:
        return primitives.stacked_times_matrix(a, b)
    if a.ndim <= 2:
        # One product with the matrix on the right, so that its gradient is one product too.
        transposed = multiplied(shapes.matrix_transpose(b), shapes.permuted(a, range(a.ndim)[::-1]))
        return transposed if a.ndim == 1 else shapes.matrix_transpose(transposed)
    stack = shapes.common_shape("matmul (the stacks of matrices)", a.shape[:-2], b.shape[:-2])
    return primitives.matmul(*[shapes.broadcast_to(x, (*stack, *x.shape[-2:])) for x in (a, b)])


@fast(any_size=True)
def matrix_transpose(x: Any, /) -> Array:
    """The array with its last two axes exchanged."""
    value = as_value(x)
    if value.ndim < 2:
        raise ShapeError(f"matrix_transpose needs at least two axes, not shape {value.shape}")
    return wrap(shapes.matrix_transpose(value))


def contracted(
    a: Value, b: Value, summed: Sequence[Sequence[int]], shared: Sequence[Sequence[int]] = ((), ())
) -> Value:
    """The product over the `summed` axes. It has the `shared` axes, a's others, then b's."""
    free = [
        [axis for axis in range(x.ndim) if axis not in (*summed[side], *shared[side])]
        for side, x in enumerate((a, b))
    ]
    stack = tuple(a.shape[axis] for axis in shared[0])

    def matrices(
        x: Value, first: Sequence[int], rows: Sequence[int], columns: Sequence[int]
    ) -> Value:
        sizes = (product(x.shape[axis] for axis in axes) for axes in (rows, columns))
        return shapes.reshaped(shapes.permuted(x, [*first, *rows, *columns]), (*stack, *sizes))

    result = primitives.matmul(
        matrices(a, shared[0], free[0], summed[0]), matrices(b, shared[1], summed[1], free[1])
    )
    kept = (x.shape[axis] for x, axes in zip((a, b), free) for axis in axes)
    return shapes.reshaped(result, (*stack, *kept))


@fast()
def tensordot(x1: Any, x2: Any, /, axes: Any = 2) -> Array:
    """The sum of products over x1's last and x2's first `axes` axes, or over two lists of axes."""
    a, b = promoted(x1, x2)
    if not isinstance(axes, tuple | list) and not getattr(axes, "ndim", 0):
        count = as_int(axes, "axes", 0)
        axes = (range(-count, 0), range(count))
    first, second = (as_axes(given, x.ndim, "axes") for given, x in zip(axes, (a, b), strict=True))
    for left, right in zip(first, second):
        a, b = agreeing("tensordot", (a, left), (b, right))
    if [a.shape[axis] for axis in first] != [b.shape[axis] for axis in second]:
        raise ShapeError(
            f"tensordot: axes {first} of shape {a.shape} do not match axes {second} of {b.shape}"
        )
    return wrap(contracted(a, b, (first, second)))


def vectors_last(x: Value, axis: Any) -> Value:
    return shapes.move_axis(x, as_axis(axis, x.ndim), x.ndim - 1)


@fast()
def vecdot(x1: Any, x2: Any, /, *, axis: Any = -1) -> Array:
    """The dot products of the vectors along an axis, with x1's conjugated."""
    a, b = agreeing("vecdot", *[(vectors_last(x, axis), -1) for x in promoted(x1, x2)])
    if a.shape[-1] != b.shape[-1]:
        raise ShapeError(f"vecdot: the vectors have {a.shape[-1]} and {b.shape[-1]} elements")
    terms = conjugated(widened(a)) * widened(b)
    return wrap(astype(reduce_sum(terms, axes=(terms.ndim - 1,)), a.dtype))


def diagonals(x: Value, offset: Any, axis1: Any, axis2: Any) -> Value:
    """The diagonals of the matrices that two axes make, along a new last axis."""
    axes, offset = as_axes((axis1, axis2), x.ndim, "the diagonal's axes"), as_int(offset, "offset")
    starts = [least(max(skip, 0), x.shape[axis]) for skip, axis in zip((-offset, offset), axes)]
    length = least(*[x.shape[axis] - start for axis, start in zip(axes, starts)])
    places = shapes.iota(size=canonical(length))
    indices = {a: places if n == 0 else places + as_value(n) for a, n in zip(axes, starts)}
    picked = gather(x, *[indices[axis] for axis in sorted(axes)], axes=tuple(sorted(axes)))
    return shapes.move_axis(picked, 0, picked.ndim - 1)
