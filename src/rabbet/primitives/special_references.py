"""References for the error and gamma functions: their defining series, in double-double.

They share nothing with the kernels' polynomials. Eager calls are compiled, so they may be slow.
Terms too small for their rounding to show are left in float64.
"""

import functools
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from rabbet.primitives.pairs import PI, Pair, exp, log, log1p, sin, sqrt, square, where

_ROOT_2, _ROOT_PI = sqrt(Pair(2.0)), sqrt(PI)
# B(2), B(4) and so on, for the Euler-Maclaurin formula, which is applied from SHIFT on.
BERNOULLI = [
    Fraction(*pair)
    for pair in zip(
        (1, -1, 1, -1, 5, -691, 7, -3617, 43867, -174611),
        (6, 30, 42, 30, 66, 2730, 6, 510, 798, 330),
    )
]
SHIFT = 12
_SERIES = [(2 * k, float(b)) for k, b in enumerate(BERNOULLI, 1)]
DIGAMMA_ROOT = 1.4616321449683622, 9.549995429965697e-17  # their sum


def _rounded(function: Callable[[np.ndarray], Pair]) -> Callable[[np.ndarray], np.ndarray]:
    return functools.wraps(function)(lambda x: np.asarray(function(x.astype(float)).high, x.dtype))


def _scaled_erf(x: Pair) -> Pair:
    """exp(x**2) erf(x), for |x| up to 1.5."""
    ratio = 2 * square(x)
    total: Any = 1.0
    for odd in range(65, 1, -2):
        total = 1 + total * (ratio.high if odd > 25 else ratio) / odd
    return 2 / _ROOT_PI * total * x


def _erfcx(size: Pair) -> Pair:
    """From 1.5 on, by Laplace's continued fraction."""
    fraction = size.high
    for n in range(130, 0, -1):
        fraction = (size.high if n > 8 else size) + n / 2 / fraction
    return where(size.high < 1.5, exp(square(size)) - _scaled_erf(size), 1 / _ROOT_PI / fraction)


def _erfc(x: Pair, times: float = 1.0) -> Pair:
    tail = exp(-square(x), _erfcx(abs(x)) * times)
    return where(x.high < 0, 2 * times - tail, tail)


erfc = _rounded(lambda x: _erfc(Pair(x)))
ndtr = _rounded(lambda x: _erfc(-x / _ROOT_2, 0.5))


@_rounded
def erfcx(x: np.ndarray) -> Pair:
    right = _erfcx(Pair(abs(x)))
    return where(x < 0, exp(square(x), 2.0) - right, right)


@_rounded
def log_ndtr(x: np.ndarray) -> Pair:
    half, exponent = _erfcx(abs(x) / _ROOT_2) / 2, Pair(x / -2) * x
    return where(x < 0, log(half) + exponent, log1p(-exp(exponent, half)))


def _erfinv(x: np.ndarray, tail: np.ndarray) -> Pair:
    """From x and tail = 1 - |x|, of which the lesser is exact, by Newton's method."""
    goal = log(Pair(tail))
    near, far = Pair(abs(x)), sqrt(-goal)
    for _ in range(6):
        near -= (_scaled_erf(near) - exp(square(near), abs(x))) * (_ROOT_PI / 2)
        scaled = _erfcx(far)
        far += (log(scaled) - goal - square(far)) * scaled * (_ROOT_PI / 2)
    size = where(tail > 0.5, near, where(tail == 0, np.inf, far))
    return where(np.signbit(x), -size, size)


erfinv = _rounded(lambda x: _erfinv(x, 1 - abs(x)))
erfcinv = _rounded(lambda y: _erfinv(1 - y, np.minimum(y, 2 - y)))
ndtri = _rounded(lambda p: _erfinv(2 * p - 1, 2 * np.minimum(p, 1 - p)) * _ROOT_2)


def _log_factorial(u: Pair) -> Pair:
    """Stirling's series at SHIFT + u less that at SHIFT, so each term vanishes where u does."""
    growth = log1p(u / SHIFT)
    total = (SHIFT - 0.5) * growth + u * (log(SHIFT + u) - 1)
    total += sum(
        b / (n * (n - 1)) * SHIFT ** (1 - n) * np.expm1((1 - n) * growth.high) for n, b in _SERIES
    )
    return total - sum(log1p(u / k) for k in range(1, SHIFT))


@_rounded
def gammaln(x: np.ndarray) -> Pair:
    u = where(x < 0.5, abs(x), Pair(x) - np.where(x < 1.5, 1, 2))
    core, sine = _log_factorial(u), sin(PI * abs(x - np.rint(x))) / PI
    right = where(x < 0.5, core - log(u), core + where(x < 1.5, 0.0, log1p(u)))
    left = where(x == np.rint(x), np.inf, -log(sine) - core)
    return where(x == np.inf, x, where(x < 0, left, right))


@_rounded
def digamma(x: np.ndarray) -> Pair:
    """As its difference from its value at the root, so each term vanishes there."""
    z, r, root = where(x < 0, 1 - Pair(x), x), x - np.rint(x), Pair(*DIGAMMA_ROOT)
    gap = z - root
    growth = log1p(gap / (root + SHIFT))
    total = growth + sum(gap / (root + k) / (z + k) for k in range(SHIFT))
    total -= sum(
        b / n * (root.high + SHIFT) ** -n * np.expm1(-n * growth.high)
        for n, b in [(1, 0.5), *_SERIES]
    )
    reflected = where(r == 0, np.nan, total - PI * sin(PI * (0.5 - Pair(abs(r)))) / sin(PI * r))
    return where(x == np.inf, x, where(x == 0, -1 / x, where(x < 0, reflected, total)))


@_rounded
def trigamma(x: np.ndarray) -> Pair:
    z = where(x < 0, 1 - Pair(x), x)
    inverse = 1 / (z + SHIFT)
    total = inverse * (1 + inverse / 2 + sum(b * inverse.high**n for n, b in _SERIES))
    total += sum(square(1 / (z + k)) for k in range(SHIFT))
    r = np.where(np.isinf(x), 0, x - np.rint(x))
    return where(x < 0, square(PI / sin(PI * r)) - total, total)
