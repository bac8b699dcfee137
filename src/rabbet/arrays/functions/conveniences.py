"""NumPy's elementwise functions beyond the standard's, and its comparisons of whole arrays."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rabbet.arrays.convert import as_value, inexact, promoted
from rabbet.arrays.core import Array, wrap
from rabbet.arrays.fast_path import fast
from rabbet.arrays.functions import elementwise as xp
from rabbet.arrays.functions.creation import asarray, together
from rabbet.arrays.functions.datatypes import finfo
from rabbet.arrays.named import shown
from rabbet.arrays.operations import Operation
from rabbet.base import dtypes
from rabbet.base.dtypes import OF_PYTHON
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.base.sizes import least
from rabbet.graph.values import Value
from rabbet.primitives import elementwise as ew
from rabbet.primitives.pointwise import astype, where, widened
from rabbet.primitives.shapes import stop_gradient


def _scaled(ufunc: np.ufunc, factor: float) -> Operation:
    return Operation(ufunc.__name__, ufunc, lambda x: astype(widened(x) * factor, x.dtype))


_TO_RADIANS, _TO_DEGREES = _scaled(np.deg2rad, math.pi / 180), _scaled(np.rad2deg, 180 / math.pi)
_RINT = Operation("rint", np.rint, ew.round_)
_EXP2 = Operation("exp2", np.exp2, lambda x: ew.power(2, x))


@fast(any_size=True, operands=("x",))
def deg2rad(x: Any, /) -> Array:
    """Degrees as radians."""
    return wrap(_TO_RADIANS(x))


@fast(any_size=True, operands=("x",))
def rad2deg(x: Any, /) -> Array:
    """Radians as degrees."""
    return wrap(_TO_DEGREES(x))


radians, degrees = deg2rad, rad2deg


@fast(any_size=True, operands=("x",))
def rint(x: Any, /) -> Array:
    """The nearest whole number, as a float; a tie goes to the even one."""
    return wrap(_RINT(x))


@fast(any_size=True, operands=("x",))
def exp2(x: Any, /) -> Array:
    """2 to the power x."""
    return wrap(_EXP2(x))


def sinc(x: Any, /) -> Array:
    """`sin(pi x) / (pi x)`, and 1 at 0."""
    turn = asarray(x) * math.pi
    # The series is exact there, and the quotient's derivative would cancel.
    is_small = abs(turn) < float(finfo(turn.dtype).eps) ** 0.25
    return xp.where(is_small, 1 - turn * turn / 6, xp.sin(turn) / turn)


def angle(x: Any, /, deg: bool = False) -> Array:
    """A complex number's argument, in radians or with `deg` degrees. At 0 its gradient is 0."""
    z = asarray(x)
    found = xp.atan2(z.imag if z.dtype in dtypes.COMPLEX else 0, z.real)
    found = xp.where(z == 0, stop_gradient(as_value(found)), found)
    return rad2deg(found) if deg else found


def _alike(*operands: Any) -> list[Value]:
    """In one dtype and on one device."""
    pairs = zip(operands, together(*operands))
    return promoted(*[given if type(given) in OF_PYTHON else x for given, x in pairs])


def _passing_over_nans(function: Callable[[Any, Any], Array], x1: Any, x2: Any) -> Array:
    a, b = _alike(x1, x2)
    return xp.where(xp.isnan(a), b, xp.where(xp.isnan(b), a, function(a, b)))


def fmax(x1: Any, x2: Any, /) -> Array:
    """The greater of the two, or if one is NaN the other."""
    return _passing_over_nans(xp.maximum, x1, x2)


def fmin(x1: Any, x2: Any, /) -> Array:
    """The lesser of the two, or if one is NaN the other."""
    return _passing_over_nans(xp.minimum, x1, x2)


def isposinf(x: Any, /) -> Array:
    """Whether x is +inf."""
    return xp.isinf(x) & ~xp.signbit(x)


def isneginf(x: Any, /) -> Array:
    """Whether x is -inf."""
    return xp.isinf(x) & xp.signbit(x)


def nan_to_num(x: Any, /, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Array:
    """x with `nan` for each NaN, and for infinities by default its dtype's extreme numbers."""
    given = asarray(x)
    if given.dtype not in dtypes.INEXACT:
        return given.copy()
    most = float(finfo(given.dtype).max)
    numbers = nan, most if posinf is None else posinf, -most if neginf is None else neginf

    def replaced(part: Array) -> Array:
        result = part
        for test, number in zip((xp.isnan, isposinf, isneginf), numbers):
            result = xp.where(test(part), asarray(number, part.dtype), result)
        return result

    if given.dtype in dtypes.FLOAT:
        return replaced(given)
    return wrap(ew.make_complex(as_value(replaced(given.real)), as_value(replaced(given.imag))))


def select(condlist: Sequence[Any], choicelist: Sequence[Any], /, default: Any = 0) -> Array:
    """For each element, the choice of the first condition that holds, or else the default."""
    if len(condlist) != len(choicelist) or not len(condlist):
        raise ShapeError(
            "select needs at least one condition, and a choice for each, not "
            f"{len(condlist)} conditions and {len(choicelist)} choices"
        )
    *choices, result = promoted(*choicelist, default)
    for condition, choice in reversed(list(zip(map(as_value, condlist), choices))):
        if condition.dtype != dtypes.bool_:
            raise DTypeError(f"select: each condition must be bool, not {condition.dtype}")
        result = where(condition, choice, result)
    return wrap(result)


def isclose(
    a: Any, b: Any, /, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False
) -> Array:
    """Whether `abs(a - b) <= atol + rtol * abs(b)`. An infinity is close only to itself."""
    a, b = (wrap(inexact(x)) for x in _alike(a, b))
    close = ((abs(a - b) <= atol + rtol * abs(b)) & xp.isfinite(b)) | (a == b)
    return close | (xp.isnan(a) & xp.isnan(b)) if equal_nan else close


def allclose(
    a: Any, b: Any, /, rtol: Any = 1e-05, atol: Any = 1e-08, equal_nan: bool = False
) -> Array:
    """Whether `isclose` holds everywhere, as a bool array with no axes."""
    return isclose(a, b, rtol, atol, equal_nan).all()


def array_equal(x1: Any, x2: Any, /, equal_nan: bool = False) -> Array:
    """Whether the shapes and all the elements are equal, as a bool array with no axes."""
    a, b = map(as_value, together(x1, x2))
    pairs = list(zip(a.shape, b.shape))
    if a.ndim != b.ndim or any(isinstance(m - n, int) and m != n for m, n in pairs):
        return asarray(False)
    # Named sizes may differ at some calls only, so the part that both have is compared.
    same_shape, window = asarray(True), tuple([slice(shown(least(m, n))) for m, n in pairs])
    for m, n in pairs:
        same_shape = same_shape & (asarray(shown(m - n)) == 0)
    left, right = asarray(a)[window], asarray(b)[window]
    equal = left == right
    return same_shape & (equal | (xp.isnan(left) & xp.isnan(right)) if equal_nan else equal).all()
