"""The error and gamma functions. `kernels/math/` holds their machine forms."""

import math
from collections.abc import Callable

import numpy as np

from rabbet.base.dtypes import FLOAT, float64
from rabbet.graph.values import Value
from rabbet.primitives import elementwise as ew
from rabbet.primitives import special_references as references
from rabbet.primitives.composite import Composite
from rabbet.primitives.pointwise import Elementwise, astype, chain, where, widened
from rabbet.primitives.special_references import BERNOULLI, SHIFT

_ERF_SLOPE = 2 / math.sqrt(math.pi)
_ROOT_TAU = math.sqrt(2 * math.pi)


def _function(name: str, derivative: Callable[[Value, Value], Value]) -> Elementwise:
    def slope(x: Value, y: Value) -> Value:
        return astype(derivative(widened(x), widened(y)), x.dtype)

    return Elementwise(
        name, FLOAT, getattr(references, name), derivative=slope, cost=40, heavy=True
    )


def _erfcx_slope(x: Value, y: Value) -> Value:
    """2 x y - 2 / sqrt(pi), whose terms cancel as x grows. The continued fraction has the gap."""
    start, terms = (6, 16) if x.dtype == float64 else (2, 18)
    fraction = far = ew.maximum(x, start - 1)
    for n in range(terms, 1, -1):
        fraction = far + n / 2 / fraction
    return where(x > start, -y / fraction, 2 * x * y - _ERF_SLOPE)


def _log_ndtr_slope(x: Value, y: Value) -> Value:
    """The density over ndtr. On the left their common exponential is left out of both."""
    left = 2 / _ROOT_TAU / erfcx(x * -math.sqrt(0.5))
    return where(x < 0, left, ew.exp(x * x * -0.5 - y) / _ROOT_TAU)


erfc = _function("erfc", lambda x, y: ew.exp(-(x * x)) * -_ERF_SLOPE)
erfcx: Elementwise = _function("erfcx", _erfcx_slope)
ndtr = _function("ndtr", lambda x, y: ew.exp(x * x * -0.5) / _ROOT_TAU)
log_ndtr = _function("log_ndtr", _log_ndtr_slope)
erfinv = _function("erfinv", lambda x, y: ew.exp(y * y) / _ERF_SLOPE)
erfcinv = _function("erfcinv", lambda x, y: ew.exp(y * y) / -_ERF_SLOPE)
ndtri = _function("ndtri", lambda x, y: ew.exp(y * y * 0.5) * _ROOT_TAU)
gammaln = _function("gammaln", lambda x, y: digamma(x))
digamma: Elementwise = _function("digamma", lambda x, y: trigamma(x))
trigamma: Elementwise = _function("trigamma", lambda x, y: polygamma(x, n=2))


def _factorial_over_power(z: Value, n: int) -> Value:
    """n! / z**(n + 1), of which either part alone may overflow."""
    total = inverse = 1 / z
    for k in range(1, n + 1):
        total = total * (inverse * k)
    return total


def _zeta_sum(z: Value, n: int) -> Value:
    """The sum of n! / (z + k)**(n + 1) over all k, by the Euler-Maclaurin formula."""
    inverse = 1 / (z + SHIFT)
    series = inverse * 0
    for k, b in reversed([*enumerate(BERNOULLI, 1)]):
        series = (series + float(b * math.comb(2 * k + n - 1, 2 * k))) * inverse * inverse
    total = _factorial_over_power(z + SHIFT, n - 1) * (series + inverse * (n / 2) + 1)
    for k in reversed(range(SHIFT)):
        total = total + _factorial_over_power(z + k, n)
    return total


def _polygamma(x: Value, n: int) -> Value:
    """On the left it adds the nth derivative of pi cot(pi x), a polynomial in the cotangent."""
    wide = astype(x, float64)
    right = _zeta_sum(where(wide < 0, 1 - wide, ew.abs_(wide)), n)
    r = where(ew.isinf(wide), 0, wide - ew.round_(wide))
    cotangent = ew.sin((0.5 - ew.abs_(r)) * math.pi) / ew.sin(r * math.pi)
    derivative = np.polynomial.Polynomial([0, math.pi])
    for _ in range(n):
        derivative = derivative.deriv() * np.polynomial.Polynomial([math.pi, 0, math.pi])
    *lower, poles = map(float, derivative.coef)
    for coefficient in reversed(lower):
        poles = poles * cotangent + coefficient
    total = where(wide < 0, poles + (-right if n % 2 else right), right)
    return astype(total if n % 2 else -total, x.dtype)


# The nth derivative of digamma, from the second on, which few programs need.
polygamma: Composite = Composite(
    "polygamma",
    _polygamma,
    lambda step, g: [chain(g, polygamma(*step.inputs, n=step.params["n"] + 1))],
    batch="leading_axis",
)
