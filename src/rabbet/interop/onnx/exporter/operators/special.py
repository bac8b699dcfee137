"""The error and gamma functions, which ONNX lacks, in float64 with the kernels' polynomials.

`kernels/math/` explains the formulas. With no FMA here, float64 results lose a few more bits.
"""

import math
from collections.abc import Callable

from rabbet.base import dtypes
from rabbet.graph.nodes import Primitive
from rabbet.graph.values import Value
from rabbet.interop.onnx.exporter.operators.table import FLOATS, translates
from rabbet.kernels.math import coefficients as fitted
from rabbet.primitives import elementwise as ew
from rabbet.primitives import special
from rabbet.primitives.pointwise import astype, where
from rabbet.primitives.special_references import DIGAMMA_ROOT

Function = Callable[[Value], Value]


def _in_double(primitive: Primitive) -> Callable[[Function], Function]:
    def enter(function: Function) -> Function:
        rule = translates(primitive, runs=FLOATS)
        rule(lambda x: astype(function(astype(x, dtypes.float64)), x.dtype))
        return function

    return enter


def _polynomial(x: Value, table: fitted.Polynomial) -> Value:
    *lower, second, highest = table[8]
    total = x * highest + second
    for coefficient in reversed(lower):
        total = total * x + coefficient
    return total


def _right_erfcx(size: Value) -> Value:
    s = 1 / (1 + 3 / size)
    return (s * _polynomial(s * 2 - 1, fitted.ERFCX) + 0.5) / (size + 0.5)


def _exp_of_square(size: Value, factor: float) -> Value:
    """exp(factor size**2), from a head whose square is exact and the rest."""
    size = ew.minimum(size, 40)
    head = ew.floor(size * 2**16) / 2**16
    return ew.exp(head * head * factor) * ew.exp((size - head) * (size + head) * factor)


@_in_double(special.erfc)
def _erfc(x: Value) -> Value:
    tail = _right_erfcx(ew.abs_(x)) * _exp_of_square(ew.abs_(x), -1)
    return where(x < 0, 2 - tail, tail)


@_in_double(special.erfcx)
def _erfcx(x: Value) -> Value:
    right = _right_erfcx(ew.abs_(x))
    return where(x < 0, _exp_of_square(ew.abs_(x), 1) * 2 - right, right)


def _half_erfcx(x: Value) -> Value:
    return _right_erfcx(ew.abs_(x) * math.sqrt(0.5)) * 0.5


@_in_double(special.ndtr)
def _ndtr(x: Value) -> Value:
    tail = _half_erfcx(x) * _exp_of_square(ew.abs_(x), -0.5)
    return where(x > 0, 1 - tail, tail)


@_in_double(special.log_ndtr)
def _log_ndtr(x: Value) -> Value:
    half = _half_erfcx(x)
    return where(x > 0, ew.log1p(-half * _exp_of_square(x, -0.5)), ew.log(half) - x * 0.5 * x)


def _inverse(x: Value, tail: Value) -> Value:
    w, depth = -ew.log(tail * (2 - tail)), -ew.log(tail)
    far = ew.sqrt(depth) + _polynomial(1 / ew.sqrt(ew.sqrt(depth)) - 0.5, fitted.ERFINV_TAIL)
    return where(w > 5, far * ew.sign(x), x + x * _polynomial(w - 2, fitted.ERFINV))


_in_double(special.erfinv)(lambda x: _inverse(x, 1 - ew.abs_(x)))
_erfcinv = _in_double(special.erfcinv)(lambda y: _inverse(1 - y, ew.minimum(y, 2 - y)))
_in_double(special.ndtri)(lambda p: _erfcinv(p * 2) * -math.sqrt(2))


def _past_whole(x: Value) -> Value:
    return where(ew.isinf(x), 0, x - ew.round_(x))


@_in_double(special.gammaln)
def _gammaln(x: Value) -> Value:
    u, r = where(x < 0.5, ew.abs_(x), x - 1), ew.abs_(_past_whole(x))
    near = u * (u - 1) * _polynomial((u - 1) / (u + 3), fitted.LOG_FACTORIAL)
    rest = _polynomial(1 / (u * u), fitted.STIRLING) / u + (math.log(2 * math.pi) + 1) / 2
    core = where(u > 5, (u + 0.5) * (ew.log(u) - 1) + rest, near)
    sine = r + r * r * r * _polynomial(r * r, fitted.SINPI)
    left = where(ew.equal(r, 0), math.inf, -ew.log(sine) - core)
    return where(x < 0, left, where(x < 0.5, core - ew.log(u), core))


@_in_double(special.digamma)
def _digamma(x: Value) -> Value:
    u, r, (root, root_low) = where(x < 1, ew.abs_(x), x - 1), _past_whole(x), DIGAMMA_ROOT
    near = (u - (root - 1) - root_low) * _polynomial((u - 1.5) / (u + 3.5), fitted.DIGAMMA)
    far = ew.log(u) + (0.5 + _polynomial(1 / (u * u), fitted.DIGAMMA_TAIL) / u) / u
    above = where(u > 5, far, near)
    left = where(ew.equal(r, 0), math.nan, above - (1 / r + r * _polynomial(r * r, fitted.COTPI)))
    return where(x < 0, left, where(x < 1, above - 1 / x, above))


@_in_double(special.trigamma)
def _trigamma(x: Value) -> Value:
    u, r = where(x < 1, ew.abs_(x), x - 1), _past_whole(x)
    above = (1 + _polynomial(1 - 6 / (u + 3), fitted.TRIGAMMA)) / (u + 0.5)
    cotangent = 1 / r + r * _polynomial(r * r, fitted.COTPI)
    left = cotangent * cotangent + math.pi**2 - above
    return where(x < 0, left, where(x < 1, above + 1 / x / x, above))
