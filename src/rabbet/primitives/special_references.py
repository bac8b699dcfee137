"""References for the error and gamma functions: their defining series, in long double.

They share nothing with the kernels' polynomials. Eager calls are compiled, so they may be slow.
"""

import functools
from collections.abc import Callable
from fractions import Fraction

import numpy as np

Function = Callable[[np.ndarray], np.ndarray]

_LONG = np.longdouble
_PI, _ROOT_2 = 4 * np.arctan(_LONG(1)), np.sqrt(_LONG(2))
_ROOT_PI = np.sqrt(_PI)
# B(2), B(4) and so on, for the Euler-Maclaurin formula, which is applied from SHIFT on.
BERNOULLI = [
    Fraction(*pair)
    for pair in zip(
        (1, -1, 1, -1, 5, -691, 7, -3617, 43867, -174611),
        (6, 30, 42, 30, 66, 2730, 6, 510, 798, 330),
    )
]
SHIFT = 12
_SERIES = [(2 * k, _LONG(b.numerator) / b.denominator) for k, b in enumerate(BERNOULLI, 1)]
DIGAMMA_ROOT = 1.4616321449683622, 9.549995429965697e-17  # their sum


def _in_long_double(function: Function) -> Function:
    return functools.wraps(function)(lambda x: np.asarray(function(x.astype(_LONG)), x.dtype))


def _scaled_erf(x: np.ndarray) -> np.ndarray:
    """exp(x**2) erf(x), for |x| up to 1.5."""
    total = np.ones_like(x)
    for odd in range(65, 1, -2):
        total = 1 + total * (2 * x * x / odd)
    return total * x * 2 / _ROOT_PI


def _erfcx(size: np.ndarray) -> np.ndarray:
    """From 1.5 on, by Laplace's continued fraction."""
    fraction = size
    for n in range(130, 0, -1):
        fraction = size + n / 2 / fraction
    return np.where(size < 1.5, np.exp(size * size) - _scaled_erf(size), 1 / _ROOT_PI / fraction)


def _erfc(x: np.ndarray) -> np.ndarray:
    tail = _erfcx(abs(x)) * np.exp(-x * x)
    return np.where(x < 0, 2 - tail, tail)


erfc = _in_long_double(_erfc)
ndtr = _in_long_double(lambda x: _erfc(-x / _ROOT_2) / 2)


@_in_long_double
def erfcx(x: np.ndarray) -> np.ndarray:
    right = _erfcx(abs(x))
    return np.where(x < 0, 2 * np.exp(x * x) - right, right)


@_in_long_double
def log_ndtr(x: np.ndarray) -> np.ndarray:
    half, exponent = _erfcx(abs(x) / _ROOT_2) / 2, x * x / -2
    return np.where(x < 0, np.log(half) + exponent, np.log1p(-half * np.exp(exponent)))


def _erfinv(x: np.ndarray, tail: np.ndarray) -> np.ndarray:
    """From x and tail = 1 - |x|, of which the lesser is exact, by Newton's method."""
    # Each way is kept to its own range, since a long double NaN is very slow on x86.
    small, share = np.where(tail > 0.5, x, 0), np.where(tail > 0, tail, 0.5)
    near, far = small, np.sqrt(-np.log(share))
    for _ in range(6):
        near = near - (_scaled_erf(near) - small * np.exp(near * near)) * _ROOT_PI / 2
        scaled = _erfcx(far)
        far = far + (np.log(scaled / share) - far * far) * scaled * _ROOT_PI / 2
    return np.copysign(np.select([tail > 0.5, tail > 0, tail == 0], [near, far, np.inf], np.nan), x)


erfinv = _in_long_double(lambda x: _erfinv(x, 1 - abs(x)))
erfcinv = _in_long_double(lambda y: _erfinv(1 - y, np.minimum(y, 2 - y)))
ndtri = _in_long_double(lambda p: _erfinv(2 * p - 1, 2 * np.minimum(p, 1 - p)) * _ROOT_2)


def _log_factorial(u: np.ndarray) -> np.ndarray:
    """Stirling's series at SHIFT + u less that at SHIFT, so each term vanishes where u does."""
    growth = np.log1p(u / SHIFT)
    total = (SHIFT - 0.5) * growth + u * (np.log(SHIFT + u) - 1)
    for n, b in _SERIES:
        total += b / (n * (n - 1)) * _LONG(SHIFT) ** (1 - n) * np.expm1((1 - n) * growth)
    return total - sum(np.log1p(u / k) for k in range(1, SHIFT))


@_in_long_double
def gammaln(x: np.ndarray) -> np.ndarray:
    u = np.select([x < 0.5, x < 1.5], [abs(x), x - 1], x - 2)
    core, sine = _log_factorial(u), abs(np.sin(_PI * (x - np.rint(x)))) / _PI
    return np.select(
        [np.isinf(x), x < 0, x < 0.5, x < 1.5],
        [abs(x), -np.log(sine) - core, core - np.log(u), core + 0],
        core + np.log1p(u),
    )


@_in_long_double
def digamma(x: np.ndarray) -> np.ndarray:
    """As its difference from its value at the root, so each term vanishes there."""
    z, r = np.where(x < 0, 1 - x, x), x - np.rint(x)
    high, low = map(_LONG, DIGAMMA_ROOT)
    gap, root = z - high - low, high + low
    growth = np.log1p(gap / (root + SHIFT))
    total = growth + sum(gap / (z + k) / (root + k) for k in range(SHIFT))
    for n, b in [(1, _LONG(0.5)), *_SERIES]:
        total -= b / n * (root + SHIFT) ** -n * np.expm1(-n * growth)
    reflected = np.where(r == 0, np.nan, total - _PI / np.tan(_PI * r))
    return np.select([x == np.inf, x == 0, x < 0], [x, -1 / x, reflected], total)


@_in_long_double
def trigamma(x: np.ndarray) -> np.ndarray:
    z = np.where(x < 0, 1 - x, x)
    inverse = 1 / (z + SHIFT)
    total = inverse * (1 + inverse / 2 + sum(b * inverse**n for n, b in _SERIES))
    total += sum(1 / (z + k) ** 2 for k in range(SHIFT))
    r = np.where(np.isinf(x), 0, x - np.rint(x))
    return np.where(x < 0, (_PI / np.sin(_PI * r)) ** 2 - total, total)
