"""Complex functions: NumPy's, mended where it misses 4 ULP or a special value on some system.

NumPy mostly calls the C library, and those differ. The mending uses real functions alone, and
double-double arithmetic. Each function takes flat arrays of one complex dtype.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from rabbet.primitives import pairs
from rabbet.primitives.pairs import Pair, square

Parts = tuple[Any, Any]
Formula = Callable[..., Parts]
Rule = tuple[Callable[..., Any], Formula]  # where it applies and what it gives, from x and y
Function = Callable[[np.ndarray], np.ndarray]

_BLOCK = 4096  # elements at a time, so that the many temporaries stay in the cache
_FAR = 2.0**200


def _mend(result: np.ndarray, chosen: np.ndarray, formula: Formula, *parts: np.ndarray) -> None:
    places = np.flatnonzero(chosen)
    for start in range(0, len(places), _BLOCK):
        at = places[start : start + _BLOCK]
        result.real[at], result.imag[at] = formula(*[part[at].astype(float) for part in parts])


def _function(rough: Function, *edges: Rule, precise: Rule | None = None) -> Function:
    """A function with a `precise` rule needs it for complex128, in which complex64 is computed."""

    def compute(z: np.ndarray) -> np.ndarray:
        result = rough(z.astype(complex, copy=False) if precise else z)
        for domain, formula in (*edges, precise) if precise and z.dtype == complex else edges:
            _mend(result, domain(z.real, z.imag), formula, z.real, z.imag)
        return result.astype(z.dtype, copy=False)

    return compute


def _turned(rule: Rule) -> Rule:
    """The rule for f(iz) / i, which for an odd f just exchanges the two parts."""
    domain, formula = rule
    return lambda x, y: domain(y, x), lambda x, y: formula(y, x)[::-1]


def sqrt(z: np.ndarray) -> np.ndarray:
    """On Windows NumPy's is wrong at both ends of the range, so those are scaled toward 1."""
    result, size, info = np.sqrt(z), np.maximum(abs(z.real), abs(z.imag)), np.finfo(z.dtype)
    for chosen, twos in (size > info.max / 4, -1), (size < info.smallest_normal * 4, info.nmant):
        if chosen.any():
            scaled = np.ldexp(z[chosen].view(info.dtype), 2 * twos).view(z.dtype)
            result[chosen] = np.ldexp(np.sqrt(scaled).view(info.dtype), -twos).view(z.dtype)
    return result


def _overflows(x: np.ndarray, y: np.ndarray) -> Any:
    """Whether exp(x) does, or nearly."""
    return (x > np.log(np.finfo(x.dtype).max) - 1) & np.isfinite(y)


def _times_exp(x: Pair, real: Any, imag: Any) -> Parts:
    return pairs.exp(x, real).high, pairs.exp(x, imag).high


def _far_sinh(x: np.ndarray, y: np.ndarray) -> Parts:
    return _times_exp(abs(x) - pairs.LOG_2, np.sign(x) * np.cos(y), np.sin(y))


def _far_cosh(x: np.ndarray, y: np.ndarray) -> Parts:
    return _times_exp(abs(x) - pairs.LOG_2, np.cos(y), np.sign(x) * np.sin(y))


def _far_tanh(x: np.ndarray, y: np.ndarray) -> Parts:
    return np.sign(x), pairs.exp(Pair(-2 * abs(x)), 4 * np.sin(y) * np.cos(y)).high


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


def _rough_log1p(z: np.ndarray) -> np.ndarray:
    """NumPy forms 1 + z first, and so loses the real part of a small z."""
    result, x, y = np.log1p(z), z.real, z.imag
    np.copyto(result.real, np.log1p(x * (2 + x) + y * y) / 2, where=(abs(z) < 0.5) & (z != 0))
    return result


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
    """Far out, and right beside 1 and -1, a function is its asymptote, and NumPy's is right."""
    distance = np.hypot(abs(x) - 1, y)
    return (distance > 1 / _FAR) & (distance < _FAR)


def _ordinary(x: np.ndarray, y: np.ndarray) -> Any:
    return np.isfinite(x) & np.isfinite(y) & ((x != 0) | (y != 0))


_SINH: Rule = lambda x, y: _overflows(abs(x), y), _far_sinh
_TANH: Rule = lambda x, y: (abs(x) < 40) & np.isfinite(y), _tanh
_TANH_EDGES: list[Rule] = [
    (lambda x, y: (abs(x) >= 40) & np.isfinite(y), _far_tanh),
    (lambda x, y: (x == 0) & ~np.isfinite(y), lambda x, y: (x, np.nan)),
]

exp = _function(np.exp, (_overflows, lambda x, y: _times_exp(Pair(x), np.cos(y), np.sin(y))))
expm1 = _function(np.expm1, precise=(_ordinary, _expm1))
log1p = _function(
    _rough_log1p, precise=(lambda x, y: _ordinary(x, y) & _ordinary(x + 1, y), _log1p)
)
log2 = _function(np.log2, precise=(_ordinary, functools.partial(_log_over, pairs.LOG_2)))
log10 = _function(np.log10, precise=(_ordinary, functools.partial(_log_over, pairs.LOG_10)))
sinh = _function(np.sinh, _SINH)
sin = _function(np.sin, _turned(_SINH))
cosh = _function(np.cosh, (lambda x, y: _overflows(abs(x), y), _far_cosh))
cos = _function(np.cos, (lambda x, y: _overflows(abs(y), x), lambda x, y: _far_cosh(-y, x)))
tanh = _function(np.tanh, *_TANH_EDGES, precise=_TANH)
tan = _function(np.tan, *map(_turned, _TANH_EDGES), precise=_turned(_TANH))
asin = _function(np.arcsin, precise=(_squares_in_range, _asin))
asinh = _function(np.arcsinh, precise=_turned((_squares_in_range, _asin)))
atanh = _function(np.arctanh, precise=(_squares_in_range, _atanh))
atan = _function(np.arctan, precise=_turned((_squares_in_range, _atanh)))
acos = _function(np.arccos, precise=(_squares_in_range, _acos))
acosh = _function(
    np.arccosh,
    (lambda x, y: (x == 0) & np.isnan(y), lambda x, y: (y, np.pi / 2)),
    precise=(_squares_in_range, _acosh),
)


def _product(a: Pair, b: Pair, c: Any, d: Any) -> tuple[Pair, Pair]:
    return a * c - b * d, a * d + b * c


def _whole_power(x: np.ndarray, y: np.ndarray, exponent: np.ndarray) -> Parts:
    """By squaring, so that what is exact stays so: 1j**3 has no real part."""
    n, twos = exponent.astype(np.int32), np.frexp(np.maximum(abs(x), abs(y)))[1]
    x, y = np.ldexp(x, -twos), np.ldexp(y, -twos)
    first, *bits = [abs(n) >> k & 1 for k in reversed(range(int(abs(n).max()).bit_length()))]
    a, b = Pair(np.where(first, x, 1)), Pair(np.where(first, y, 0))
    for bit in bits:
        a, b = square(a) - square(b), pairs.ldexp(a * b, 1)
        if bit.any():
            a, b = _product(a, b, np.where(bit, x, 1), np.where(bit, y, 0))
    if (n < 0).any():
        norm = square(a) + square(b)
        a, b = pairs.where(n < 0, a / norm, a), pairs.where(n < 0, -b / norm, b)
    return np.ldexp(a.high, twos * n), np.ldexp(b.high, twos * n)


def _polar_power(x: np.ndarray, y: np.ndarray, c: np.ndarray, d: np.ndarray) -> Parts:
    size, angle = _product(*_log(Pair(x), Pair(y)), c, d)
    cos, sin = np.cos(angle.high), np.sin(angle.high)
    return _times_exp(size, *_product(Pair(cos), Pair(sin), np.cos(angle.low), np.sin(angle.low)))


def power(z: np.ndarray, w: np.ndarray) -> np.ndarray:
    """NumPy's stands for the exponents 0, 1 and 2, which take it one product at most."""
    result = np.power(z, w, dtype=complex)
    if z.dtype != complex:
        return result.astype(z.dtype)
    usual = np.isfinite(z) & (z != 0) & (w != 0) & (w != 1) & (w != 2)
    if not usual.any():
        return result
    rough, whole = result.copy(), (w == np.rint(w.real)) & (abs(w.real) < 100)
    _mend(result, usual & whole, _whole_power, z.real, z.imag, w.real)
    polar = usual & ~whole & (abs(w * np.log(z)) < _FAR)
    _mend(result, polar, _polar_power, z.real, z.imag, w.real, w.imag)
    for ours, theirs in (result.real, rough.real), (result.imag, rough.imag):
        np.copyto(ours, theirs, where=ours == theirs)  # for the signs of zeros
    return result
