"""The complex128 functions that miss 4 ULP in NumPy, in real double-double arithmetic.

Each takes flat arrays: NumPy's result, which it mends in place, and the operands. NumPy's stands
for special values, and far out, where a function is its asymptote and so is easy to get right.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from rabbet.primitives import pairs
from rabbet.primitives.pairs import Pair, square

Parts = tuple[Any, Any]
Formula = Callable[..., Parts]
Mender = Callable[..., None]

_BLOCK = 4096  # elements at a time, so that the many temporaries stay in the cache
_FAR = 2.0**200


def _mend(result: np.ndarray, chosen: np.ndarray, formula: Formula, *parts: np.ndarray) -> None:
    places = np.flatnonzero(chosen)
    for start in range(0, len(places), _BLOCK):
        at = places[start : start + _BLOCK]
        result.real[at], result.imag[at] = formula(*[part[at] for part in parts])


def _mender(domain: Callable[..., Any], formula: Formula, *, turned: bool = False) -> Mender:
    """`turned` gives f(iz) / i, for which an odd function just exchanges the two parts."""
    order = slice(None, None, -1 if turned else 1)

    def mend(result: np.ndarray, z: np.ndarray) -> None:
        parts = (z.real, z.imag)[order]
        _mend(result, np.isfinite(z) & domain(*parts), lambda x, y: formula(x, y)[order], *parts)

    return mend


def _expm1(x: np.ndarray, y: np.ndarray) -> Parts:
    grown, t2 = Pair(np.expm1(x)), square(np.tan(y / 2))
    near = (grown - (grown + 2) * t2) / (t2 + 1)
    real = pairs.where(abs(x) < 1, near, pairs.exp(Pair(x), np.cos(y)) - 1)
    return real.high, pairs.exp(Pair(x), np.sin(y)).high


def _log(x: Pair, y: Pair) -> tuple[Pair, Pair]:
    twos = pairs.nearest_integer(np.log2(np.maximum(abs(x.high), abs(y.high))))
    x, y = pairs.ldexp(x, -twos), pairs.ldexp(y, -twos)
    size = pairs.ldexp(pairs.log(square(x) + square(y)), -1) + pairs.LOG_2 * twos
    return size, pairs.atan2(y, x)


def _log_over(divisor: Pair, x: np.ndarray, y: np.ndarray) -> Parts:
    size, angle = _log(Pair(x), Pair(y))
    return (size / divisor).high, np.copysign((angle / divisor).high, y)


def _log1p(x: np.ndarray, y: np.ndarray) -> Parts:
    size, angle = _log(Pair(x) + 1, Pair(y))
    near = np.log1p(((Pair(x) + 2) * x + square(y)).high) / 2
    return np.where(np.hypot(x, y) < 0.5, near, size.high), np.copysign(angle.high, y)


def _tanh(x: np.ndarray, y: np.ndarray) -> Parts:
    """Kahan's formula, which does not magnify the errors of tan and sinh."""
    t, s = np.tan(y), np.sinh(x)
    secant2, s2 = square(t) + 1, square(s)
    divisor = secant2 * s2 + 1
    return (secant2 * pairs.sqrt(s2 + 1) / divisor * s).high, (t / divisor).high


def _inside(x: np.ndarray, y: np.ndarray) -> Pair:
    """1 - |z|**2."""
    return (1 - Pair(x)) * (1 + Pair(x)) - square(y)


def _atanh(x: np.ndarray, y: np.ndarray) -> Parts:
    ratio = 4 * abs(x) / (square(1 - Pair(abs(x))) + square(y))
    return np.copysign(np.log1p(ratio.high) / 4, x), np.arctan2(2 * y, _inside(x, y).high) / 2


def _arc(x: np.ndarray, y: np.ndarray) -> Parts:
    """cos(u) cosh(v) and |v|, where sin(u + iv) = x + iy.

    cos(u) and sinh|v| have the product |y|, and their squares differ by 1 - |z|**2.
    """
    gap, y2 = _inside(x, y), square(y)
    greater = pairs.sqrt((pairs.sqrt(square(gap) + 4 * y2) + abs(gap)) * 0.5)
    lesser = abs(y) / greater
    cos, sinh = (
        pairs.where(gap.high > 0, greater, lesser),
        pairs.where(gap.high > 0, lesser, greater),
    )
    cosh = pairs.sqrt(square(sinh) + 1)
    return (cos * cosh).high, np.log1p((sinh + square(sinh) / (cosh + 1)).high)


def _asin(x: np.ndarray, y: np.ndarray) -> Parts:
    side, v = _arc(x, y)
    return np.arctan2(x, side), np.copysign(v, y)


def _acos(x: np.ndarray, y: np.ndarray) -> Parts:
    side, v = _arc(x, y)
    return np.arctan2(side, x), np.copysign(v, -y)


def _acosh(x: np.ndarray, y: np.ndarray) -> Parts:
    side, v = _arc(x, y)
    return v, np.copysign(np.arctan2(side, x), y)


def _squares_in_range(x: np.ndarray, y: np.ndarray) -> Any:
    """Neither far out, nor right beside the branch points 1 and -1."""
    distance = np.hypot(abs(x) - 1, y)
    return (distance > 1 / _FAR) & (distance < _FAR)


def _nonzero(x: np.ndarray, y: np.ndarray) -> Any:
    return (x != 0) | (y != 0)


expm1 = _mender(_nonzero, _expm1)
log1p = _mender(lambda x, y: _nonzero(x, y) & _nonzero(x + 1, y), _log1p)
log2 = _mender(_nonzero, functools.partial(_log_over, pairs.LOG_2))
log10 = _mender(_nonzero, functools.partial(_log_over, pairs.LOG_10))
tanh, tan = (_mender(lambda x, y: abs(x) < 100, _tanh, turned=turned) for turned in (False, True))
atanh, atan = (_mender(_squares_in_range, _atanh, turned=turned) for turned in (False, True))
asin, asinh = (_mender(_squares_in_range, _asin, turned=turned) for turned in (False, True))
acos, acosh = _mender(_squares_in_range, _acos), _mender(_squares_in_range, _acosh)


def _product(a: Pair, b: Pair, c: Any, d: Any) -> tuple[Pair, Pair]:
    return a * c - b * d, a * d + b * c


def _whole_power(x: np.ndarray, y: np.ndarray, exponent: np.ndarray) -> Parts:
    """By squaring, so that what is exact stays so: 1j**3 has no real part."""
    n, twos = exponent.astype(np.int32), np.frexp(np.maximum(abs(x), abs(y)))[1]
    x, y, a, b = np.ldexp(x, -twos), np.ldexp(y, -twos), Pair(1.0), Pair(0.0)
    for bit in reversed(range(int(abs(n).max()).bit_length())):
        a, b = _product(a, b, a, b)
        is_set = abs(n) >> bit & 1
        a, b = _product(a, b, np.where(is_set, x, 1), np.where(is_set, y, 0))
    norm = square(a) + square(b)
    a, b = pairs.where(n < 0, a / norm, a), pairs.where(n < 0, -b / norm, b)
    return np.ldexp(a.high, twos * n), np.ldexp(b.high, twos * n)


def _polar_power(x: np.ndarray, y: np.ndarray, c: np.ndarray, d: np.ndarray) -> Parts:
    size, angle = _product(*_log(Pair(x), Pair(y)), c, d)
    cos, sin = np.cos(angle.high), np.sin(angle.high)
    turn = _product(Pair(cos), Pair(sin), np.cos(angle.low), np.sin(angle.low))
    return pairs.exp(size, turn[0]).high, pairs.exp(size, turn[1]).high


def power(result: np.ndarray, z: np.ndarray, w: np.ndarray) -> None:
    """NumPy's stands for the exponents 0, 1 and 2, which take it one product at most."""
    usual = np.isfinite(z) & (z != 0) & (w != 0) & (w != 1) & (w != 2)
    if not usual.any():
        return
    rough, whole = result.copy(), (w == np.rint(w.real)) & (abs(w.real) < 100)
    _mend(result, usual & whole, _whole_power, z.real, z.imag, w.real)
    polar = usual & ~whole & (abs(w * np.log(z)) < _FAR)
    _mend(result, polar, _polar_power, z.real, z.imag, w.real, w.imag)
    for ours, theirs in (result.real, rough.real), (result.imag, rough.imag):
        np.copyto(ours, theirs, where=ours == theirs)  # for the signs of zeros
