"""NumPy's everyday spellings of what the standard, or a method of arrays, has under another."""

from collections.abc import Iterable
from typing import Any

from rabbet.arrays.convert import as_value
from rabbet.arrays.core import Array
from rabbet.arrays.functions import elementwise, reductions
from rabbet.arrays.functions.creation import asarray, eye, together
from rabbet.arrays.functions.manipulation import concat, flip, permute_dims
from rabbet.arrays.named import shown
from rabbet.base.arguments import as_axes, as_int
from rabbet.base.sizes import product

absolute, conjugate, invert = elementwise.abs, elementwise.conj, elementwise.bitwise_invert
arccos, arcsin, arctan = elementwise.acos, elementwise.asin, elementwise.atan
arccosh, arcsinh, arctanh = elementwise.acosh, elementwise.asinh, elementwise.atanh
arctan2, mod, power = elementwise.atan2, elementwise.remainder, elementwise.pow
left_shift, right_shift = elementwise.bitwise_left_shift, elementwise.bitwise_right_shift
amax, amin, around = reductions.max, reductions.min, elementwise.round


def array(
    obj: Any, /, dtype: Any = None, *, copy: bool | None = True, ndmin: Any = 0, device: Any = None
) -> Array:
    """`asarray`, but a copy by default, and with leading axes of size 1 up to `ndmin` axes."""
    made = asarray(obj, dtype, device=device, copy=copy)
    missing = as_int(ndmin, "ndmin") - made.ndim
    return made.reshape(*[1] * missing, *made.shape) if missing > 0 else made


def copy(x: Any, /) -> Array:
    """The same elements in an array of their own."""
    return array(x)


def identity(n: Any, /, dtype: Any = None, *, device: Any = None) -> Array:
    """The identity matrix, float64 by default."""
    return eye(n, dtype=dtype, device=device)


def shape(x: Any, /) -> tuple[Any, ...]:
    """The size of each axis of an array, or of whatever `asarray` takes."""
    return tuple(map(shown, as_value(x).shape))


def ndim(x: Any, /) -> int:
    """The number of axes."""
    return as_value(x).ndim


def size(x: Any, /, axis: Any = None) -> Any:
    """The number of elements, in all or along some axes."""
    sizes = as_value(x).shape
    return shown(product(sizes[place] for place in as_axes(axis, len(sizes))))


def concatenate(arrays: Iterable[Any], /, axis: Any = 0, *, dtype: Any = None) -> Array:
    """`concat`, of the arrays converted to `dtype` if one is given."""
    return concat(arrays if dtype is None else [x.astype(dtype) for x in together(*arrays)], axis)


def transpose(x: Any, /, axes: Any = None) -> Array:
    """The array with all its axes in the order given, or else reversed."""
    return asarray(x).T if axes is None else permute_dims(x, axes)


def swapaxes(x: Any, /, axis1: Any, axis2: Any) -> Array:
    """The array with two axes exchanged."""
    return asarray(x).swapaxes(axis1, axis2)


def ravel(x: Any, /) -> Array:
    """The elements along one axis, in row-major order."""
    return asarray(x).ravel()


def flipud(x: Any, /) -> Array:
    """The array reversed along its first axis."""
    return flip(x, 0)


def fliplr(x: Any, /) -> Array:
    """The array reversed along its second axis."""
    return flip(x, 1)


def cumsum(x: Any, /, axis: Any = None, dtype: Any = None) -> Array:
    """`cumulative_sum`, of the flattened array if no axis is given."""
    return asarray(x).cumsum(axis, dtype)


def cumprod(x: Any, /, axis: Any = None, dtype: Any = None) -> Array:
    """`cumulative_prod`, of the flattened array if no axis is given."""
    return asarray(x).cumprod(axis, dtype)


def dot(x1: Any, x2: Any, /) -> Array:
    """The sum of products over x1's last axis and x2's last but one; of scalars, the product."""
    a, b = together(x1, x2)
    return a.dot(b)


def diagonal(x: Any, /, offset: Any = 0, axis1: Any = 0, axis2: Any = 1) -> Array:
    """The diagonals of the matrices that two axes make, along a new last axis.

    By default those are the first two. `linalg.diagonal` takes the last two.
    """
    return asarray(x).diagonal(offset, axis1, axis2)


def trace(x: Any, /, offset: Any = 0, axis1: Any = 0, axis2: Any = 1, dtype: Any = None) -> Array:
    """The sum of each `diagonal`."""
    return asarray(x).trace(offset, axis1, axis2, dtype)
