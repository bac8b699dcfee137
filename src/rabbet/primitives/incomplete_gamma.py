"""The regularised incomplete gamma function, and how its inverse moves with the shape.

With t = x e**s, the tail beyond x is x**a e**-x / Gamma(a) times the integral of
exp(a s - x expm1(s)), from 0 upwards or downwards. Gauss-Legendre quadrature takes the side on
which that falls. Unlike the usual series and continued fraction, it takes the same steps for every
a. Everything here is float64.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from rabbet.graph.values import Const, Value
from rabbet.primitives import elementwise as ew
from rabbet.primitives.pointwise import where
from rabbet.primitives.reductions import reduce_sum
from rabbet.primitives.shapes import as_column, stop_gradient
from rabbet.primitives.special import digamma, gammaln

STIRLING_FROM = 50
_POINTS = 32
_DEPTH = 38  # The integral ends where the integrand is exp(-_DEPTH).
_TERMS = 8  # of the lower tail's series, after which the integrand falls briskly for a small a too


class _Tail(NamedTuple):
    """The integral, and that of s times the integrand, over the lower tail or the upper."""

    lower: Value
    area: Value
    moment: Value


@cache
def _rule() -> tuple[np.ndarray, np.ndarray]:
    points, weights = np.polynomial.legendre.leggauss(_POINTS)
    return (points + 1) / 2, weights / 2


def _end(a: Value, x: Value, lower: Value) -> Value:
    """The root of the convex x expm1(s) - a s - _DEPTH, by Newton's method from a parabola's."""
    gap = ew.abs_(x - a)
    reach = 2 * _DEPTH / (gap + ew.hypot(gap, ew.sqrt(x) * (2 * _DEPTH) ** 0.5))
    s = where(lower, -reach, ew.log1p((_DEPTH + a * reach) / x))
    for _ in range(2):
        grown = x * ew.expm1(s)
        s = s - (grown - a * s - _DEPTH) / (grown + (x - a))
    return s


def _tail(a: Value, x: Value) -> _Tail:
    lower = x < a + 1
    shifted = where(lower, a + _TERMS, a)
    end = _end(stop_gradient(shifted), stop_gradient(x), lower)
    points, weights = map(Const, _rule())
    along, scale, shape = map(as_column, (end, x, shifted))
    s = along * points
    heights = ew.exp(shape * s - scale * ew.expm1(s)) * weights
    area, moment = (reduce_sum(h, axes=(x.ndim,)) * ew.abs_(end) for h in (heights, heights * s))
    # I(a) = (1 + x I(a + 1)) / a, whose derivative by a is the moment. The last step is left out.
    for k in range(_TERMS - 1, 0, -1):
        area = where(lower, (1 + x * area) / (a + k), area)
        moment = where(lower, (x * moment - area) / (a + k), moment)
    return _Tail(lower, area, moment)


def stirling_rest(x: Value) -> Value:
    """log(x!) less Stirling's formula, for an x above STIRLING_FROM."""
    s = 1 / (x * x)
    return (1 / 12 - s * (1 / 360 - s * (1 / 1260 - s / 1680))) / x


def log_poisson(k: Value, rate: Value) -> Value:
    """log(rate**k exp(-rate) / k!). Near a large k, the terms that cancel are left out."""
    gap = rate - k
    near = k * ew.log1p(gap / k) - gap - ew.log(k * (2 * math.pi)) / 2 - stirling_rest(k)
    plain = k * ew.log(rate) - rate - gammaln(k + 1)
    return where((k > STIRLING_FROM) & (ew.abs_(gap) < k / 2), near, plain)


def incomplete_gamma(a: Value, x: Value, upper: bool) -> Value:
    """P(a, x), or Q(a, x) = 1 - P(a, x). The operands have one shape."""
    lower, area, _ = _tail(a, x)
    front = ew.exp(log_poisson(a, x))
    tail = ew.minimum(front * where(lower, 1 + x * area, a * area), 1)
    tail = where(ew.equal(x, 0), ew.power(x, a), tail)  # which has the right slope too
    tail = where(ew.isinf(a) ^ ew.isinf(x), 0, tail)
    lower = lower & (a > 0)
    tail = where(ew.equal(a, 0), 0, tail)
    result = where(lower, 1 - tail, tail) if upper else where(lower, tail, 1 - tail)
    return where((a >= 0) & (x >= 0) & (a + x > 0), result, np.nan)


def log_quantile_slope(a: Value, log_x: Value) -> Value:
    """The derivative of log(x) by a, while P(a, x) stays as it is."""
    x = ew.exp(log_x)
    lower, area, moment = _tail(a, x)
    beyond = log_x - digamma(where(lower, a + 1, a))
    return where(lower, (beyond * (1 + x * area) + x * moment) / -a, beyond * area + moment)
