"""NumPy's ways to split arrays, to put them together, and to make matrices and their indices."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from rabbet.arrays.convert import as_value, concrete
from rabbet.arrays.core import Array, wrap
from rabbet.arrays.functions.creation import arange, asarray, ones, together, tril
from rabbet.arrays.functions.elementwise import where
from rabbet.arrays.functions.manipulation import along, concat, expand_dims, flip
from rabbet.arrays.functions.padding import pad
from rabbet.arrays.functions.products import tensordot, vecdot
from rabbet.arrays.indexing import take
from rabbet.arrays.named import shown
from rabbet.base import dtypes
from rabbet.base.arguments import as_axes, as_axis, as_int, as_shape
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.base.sizes import least, may_agree, product
from rabbet.primitives.agreement import conformed
from rabbet.primitives.checks import require
from rabbet.primitives.shapes import resized


def _is_count(cuts: Any) -> bool:
    return not isinstance(cuts, Sequence) and not getattr(cuts, "ndim", 0)


def array_split(x: Any, /, indices_or_sections: Any, axis: Any = 0) -> list[Array]:
    """The slices between some indices, or a number of slices, of which the first may be longer."""
    whole, cuts = asarray(x), indices_or_sections
    axis = as_axis(axis, whole.ndim)
    if _is_count(cuts):
        count, length = as_int(cuts, "the number of sections", 1), as_value(whole).shape[axis]
        cuts = [shown(length // count * n + least(n, length % count)) for n in range(1, count)]
    before = (slice(None),) * axis
    return [whole[*before, start:stop] for start, stop in pairwise([None, *cuts, None])]


def split(x: Any, /, indices_or_sections: Any, axis: Any = 0) -> list[Array]:
    """The slices between some indices, or a number of slices of equal size."""
    if not _is_count(indices_or_sections):
        return array_split(x, indices_or_sections, axis)
    value, count = as_value(x), as_int(indices_or_sections, "the number of sections", 1)
    axis = as_axis(axis, value.ndim)
    each = value.shape[axis] // count

    def uneven() -> str:
        return (
            f"split: axis {axis} of shape {value.shape} does not divide into {count} equal "
            "sections. rb.array_split makes unequal ones."
        )

    if not may_agree(each * count, value.shape[axis]):
        raise ShapeError(uneven())
    whole = wrap(conformed(value, resized(value.shape, axis, each * count), uneven))
    return array_split(whole, [shown(each * n) for n in range(1, count)], axis)


def hsplit(x: Any, /, indices_or_sections: Any) -> list[Array]:
    """`split` along the second axis, or a vector's only one."""
    return split(x, indices_or_sections, int(as_value(x).ndim > 1))


def vsplit(x: Any, /, indices_or_sections: Any) -> list[Array]:
    """`split` along the first axis."""
    return split(x, indices_or_sections)


def _with_axes(arrays: Iterable[Any], *new_axes: tuple[int, ...]) -> list[Array]:
    """Each array with the new axes that are listed for its rank."""
    parts = together(*arrays)
    return [expand_dims(x, new_axes[x.ndim]) if x.ndim < len(new_axes) else x for x in parts]


_VECTOR, _MATRIX, _COLUMN = [(0,)], [(0, 1), (0,)], [(0, 1), (1,)]
_CUBE = [(0, 1, 2), (0, 2), (2,)]


def _one_or_all(arrays: list[Array]) -> Any:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def atleast_1d(*arrays: Any) -> Any:
    """The array, or a tuple of several, with at least one axis."""
    return _one_or_all(_with_axes(arrays, *_VECTOR))


def atleast_2d(*arrays: Any) -> Any:
    """The array, or a tuple of several, with at least two axes. A vector becomes a row."""
    return _one_or_all(_with_axes(arrays, *_MATRIX))


def atleast_3d(*arrays: Any) -> Any:
    """The array, or a tuple of several, with at least three axes: (1, n, 1) or (m, n, 1)."""
    return _one_or_all(_with_axes(arrays, *_CUBE))


def hstack(arrays: Iterable[Any], /) -> Array:
    """The arrays joined along their second axis, or vectors end to end."""
    parts = _with_axes(arrays, *_VECTOR)
    return concat(parts, int(any(part.ndim > 1 for part in parts)))


def vstack(arrays: Iterable[Any], /) -> Array:
    """The arrays joined along their first axis, with vectors as rows."""
    return concat(_with_axes(arrays, *_MATRIX))


def dstack(arrays: Iterable[Any], /) -> Array:
    """The arrays joined along their third axis, which `atleast_3d` gives them."""
    return concat(_with_axes(arrays, *_CUBE), 2)


def column_stack(arrays: Iterable[Any], /) -> Array:
    """The arrays joined along their second axis, with vectors as columns."""
    return concat(_with_axes(arrays, *_COLUMN), 1)


def append(x: Any, /, values: Any, axis: Any = None) -> Array:
    """A new array of x and then the values along an axis, or of both flattened."""
    return concat(together(x, values), axis)


def delete(x: Any, /, obj: Any, axis: Any = None) -> Array:
    """A new array without what an index, a slice, indices or a mask select along an axis."""
    value, axis = along(as_value(x), axis)
    if not isinstance(obj, slice):
        remedy = "Give it as Python ints or a NumPy array."
        data = concrete(obj, "delete: the result's shape depends on `obj`", remedy)
        obj = data if data.size else slice(0)
    return take(value, np.delete(np.arange(as_int(value.shape[axis], "the size")), obj), axis)


def rot90(x: Any, /, k: Any = 1, axes: Any = (0, 1)) -> Array:
    """The array turned by `k` quarters, from the first of two axes towards the second."""
    whole, k = asarray(x), as_int(k, "k") % 4
    plane = as_axes(axes, whole.ndim, "axes")
    if len(plane) != 2:
        raise ShapeError(f"rot90 needs two axes, not {axes!r}")
    flipped = flip(whole, [(), plane[1], plane, plane[0]][k])
    return flipped.swapaxes(*plane) if k % 2 else flipped


def diag(x: Any, /, k: Any = 0) -> Array:
    """A matrix's diagonal `k`, or for a vector the square matrix that has it there."""
    given, k = asarray(x), as_int(k, "k")
    if given.ndim == 2:
        return given.diagonal(k)
    if given.ndim != 1:
        raise ShapeError(f"diag needs a vector or a matrix, not shape {given.shape}")
    row = pad(given, (max(k, 0), max(-k, 0)))
    places = arange(row.size, device=row.device)
    return where(places[:, None] + k == places, row, False)


def tri(N: Any, /, M: Any = None, k: Any = 0, dtype: Any = None, *, device: Any = None) -> Array:
    """A matrix of ones up to diagonal `k` and zeros above it, float64 by default."""
    return tril(ones((N, N if M is None else M), dtype, device=device), k)


def _triangle_indices(function: Any, n: Any, k: Any, m: Any, device: Any) -> tuple[Array, ...]:
    columns = None if m is None else as_int(m, "m", 0)
    parts = function(as_int(n, "n", 0), as_int(k, "k"), columns)
    return tuple(asarray(part, device=device) for part in parts)


def tril_indices(n: Any, /, k: Any = 0, m: Any = None, *, device: Any = None) -> tuple[Array, ...]:
    """The rows and the columns of an n by m matrix's elements up to diagonal `k`."""
    return _triangle_indices(np.tril_indices, n, k, m, device)


def triu_indices(n: Any, /, k: Any = 0, m: Any = None, *, device: Any = None) -> tuple[Array, ...]:
    """The rows and the columns of an n by m matrix's elements from diagonal `k` on."""
    return _triangle_indices(np.triu_indices, n, k, m, device)


def unravel_index(indices: Any, /, shape: Any) -> tuple[Array, ...]:
    """For each axis of a shape, where along it these positions of the flattened array lie."""
    rest, sizes = asarray(indices), as_shape(shape)
    if rest.dtype not in dtypes.INTEGER:
        raise DTypeError(f"unravel_index: indices must be integers, not {rest.dtype}")
    rest, found = rest.astype(dtypes.int64), []
    inside = (rest >= 0) & (rest < shown(product(sizes)))
    require(as_value(inside), message=f"unravel_index: an index is out of range for shape {sizes}")
    for size in reversed(sizes):
        rest, place = divmod(rest, shown(size))
        found.append(place)
    return tuple(reversed(found))


def outer(x1: Any, x2: Any, /) -> Array:
    """The matrix of all products of two flattened arrays' elements."""
    a, b = together(x1, x2)
    return a.ravel()[:, None] * b.ravel()


def inner(x1: Any, x2: Any, /) -> Array:
    """The sum of products over the last axis of each; of scalars, the product."""
    a, b = together(x1, x2)
    return tensordot(a, b, ((-1,), (-1,))) if a.ndim and b.ndim else a * b


def vdot(x1: Any, x2: Any, /) -> Array:
    """The dot product of two flattened arrays, with x1 conjugated."""
    return vecdot(*[x.ravel() for x in together(x1, x2)])


def kron(x1: Any, x2: Any, /) -> Array:
    """The Kronecker product: a block that is x2 scaled, for each element of x1."""
    a, b = together(x1, x2)
    rank = max(a.ndim, b.ndim)
    a, b = (expand_dims(x, range(rank - x.ndim)) for x in (a, b))
    blocks = expand_dims(a, range(1, 2 * rank, 2)) * expand_dims(b, range(0, 2 * rank, 2))
    return blocks.reshape([m * n for m, n in zip(a.shape, b.shape)])
