"""The transcendental functions, and the activations that are primitives.

Those that ONNX lacks, or that ONNX Runtime has for float32 alone, are written in the others.
"""

import functools
import math

import numpy as np

from rabbet.base import dtypes
from rabbet.graph.values import Const, Value
from rabbet.interop.onnx.exporter.operators.table import (
    FLOATS,
    FLOATS_OR_HALF,
    SINGLE_OR_HALF,
    op,
    pointwise,
    translates,
)
from rabbet.primitives import elementwise as ew
from rabbet.primitives import neural
from rabbet.primitives.pairs import Pair, square
from rabbet.primitives.pointwise import astype, where
from rabbet.primitives.reductions import reduce_sum
from rabbet.primitives.shapes import reshaped

_DOUBLE = frozenset({dtypes.float64})
_HUGE = 2.0**28  # beside whose square, 1 is lost

for _primitive, _name, _runs in [
    (ew.exp, "Exp", FLOATS_OR_HALF),
    (ew.log, "Log", FLOATS_OR_HALF),
    (ew.power, "Pow", FLOATS),
    (ew.sin, "Sin", FLOATS),
    (ew.cos, "Cos", FLOATS),
    (ew.tanh, "Tanh", FLOATS_OR_HALF),
    (ew.sigmoid, "Sigmoid", FLOATS_OR_HALF),
    (ew.tan, "Tan", SINGLE_OR_HALF),
    (ew.asin, "Asin", SINGLE_OR_HALF),
    (ew.acos, "Acos", SINGLE_OR_HALF),
    (ew.atan, "Atan", SINGLE_OR_HALF),
    (ew.sinh, "Sinh", SINGLE_OR_HALF),
    (ew.cosh, "Cosh", SINGLE_OR_HALF),
    (ew.asinh, "Asinh", SINGLE_OR_HALF),
    (ew.acosh, "Acosh", SINGLE_OR_HALF),
    (ew.atanh, "Atanh", SINGLE_OR_HALF),
    (ew.erf, "Erf", SINGLE_OR_HALF),
    (neural.softplus, "Softplus", SINGLE_OR_HALF),
    (neural.softplus_slope, "Sigmoid", FLOATS),
    (neural.gelu, "Gelu", SINGLE_OR_HALF),
]:
    translates(_primitive, runs=_runs)(functools.partial(pointwise, _name))

translates(neural.gelu_tanh, runs=SINGLE_OR_HALF)(lambda x: op("Gelu", x, approximate="tanh"))
translates(neural.softmax)(lambda x, axis: op("Softmax", x, axis=axis))
translates(neural.log_softmax, runs=SINGLE_OR_HALF)(lambda x, axis: op("LogSoftmax", x, axis=axis))

translates(ew.log2)(lambda x: ew.log(x) / math.log(2))
translates(ew.log10)(lambda x: ew.log(x) / math.log(10))


@translates(ew.log1p)
def _log1p(x: Value) -> Value:
    """The quotient undoes the rounding of 1 + x."""
    near = 1 + x
    return where(ew.equal(near, 1) | ew.equal(x, math.inf), x, ew.log(near) * (x / (near - 1)))


@translates(ew.expm1)
def _expm1(x: Value) -> Value:
    """The quotient undoes the rounding of exp(x), which matters only near 1."""
    near = ew.exp(x)
    small = where(ew.equal(near, 1), x, (near - 1) * (x / ew.log(near)))
    return where(ew.abs_(x) < 1, small, near - 1)


@translates(ew.logaddexp)
def _logaddexp(a: Value, b: Value) -> Value:
    gap = where(ew.equal(a, b), 0, ew.abs_(a - b))
    return ew.maximum(a, b) + ew.log1p(ew.exp(-gap))


@translates(ew.hypot)
def _hypot(a: Value, b: Value) -> Value:
    a, b = ew.abs_(a), ew.abs_(b)
    large = ew.maximum(a, b)
    ratio = where(ew.equal(large, 0), 0, ew.minimum(a, b) / large)
    return where(ew.isinf(a) | ew.isinf(b), math.inf, large * ew.sqrt(1 + ratio * ratio))


@translates(ew.atan2)
def _atan2(y: Value, x: Value) -> Value:
    slope = where(ew.isinf(y) & ew.isinf(x), 1, ew.abs_(y / x))
    angle = ew.atan(where(ew.equal(y, 0) & ew.equal(x, 0), 0, slope))
    return ew.copysign(where(ew.signbit(x), math.pi - angle, angle), y)


translates(ew.tan, runs=_DOUBLE)(lambda x: ew.sin(x) / ew.cos(x))
translates(ew.asin, runs=_DOUBLE)(lambda x: ew.atan(x / ew.sqrt((1 - x) * (1 + x))))
translates(ew.acos, runs=_DOUBLE)(lambda x: 2 * ew.atan(ew.sqrt((1 - x) / (1 + x))))


@translates(ew.atan, runs=_DOUBLE)
def _atan(x: Value) -> Value:
    """float32's answer, and the tangent of what it misses by, which is as good as that angle."""
    x = ew.minimum(ew.maximum(x, -1e30), 1e30)
    guess = astype(ew.atan(astype(x, dtypes.float32)), x.dtype)
    sine, cosine = ew.sin(guess), ew.cos(guess)
    return guess + (x * cosine - sine) / (cosine + x * sine)


@translates(ew.cosh, runs=_DOUBLE)
def _cosh(x: Value) -> Value:
    root = ew.exp(ew.abs_(x) * 0.5)  # whose square may overflow where half of it does not
    return root * 0.5 * root + 0.5 / root / root


translates(ew.sinh, runs=_DOUBLE)(lambda x: ew.tanh(x) * ew.cosh(x))


@translates(ew.asinh, runs=_DOUBLE)
def _asinh(x: Value) -> Value:
    size = ew.abs_(x)
    usual = ew.log1p(size + x * x / (1 + ew.sqrt(1 + x * x)))
    return ew.copysign(where(size > _HUGE, ew.log(size) + math.log(2), usual), x)


@translates(ew.acosh, runs=_DOUBLE)
def _acosh(x: Value) -> Value:
    usual = ew.log1p(x - 1 + ew.sqrt(x - 1) * ew.sqrt(x + 1))
    return where(x > _HUGE, ew.log(x) + math.log(2), usual)


translates(ew.atanh, runs=_DOUBLE)(lambda x: (ew.log1p(x) - ew.log1p(-x)) * 0.5)


@translates(ew.erf, runs=_DOUBLE)
def _erf(x: Value) -> Value:
    """The defining integral, by Gauss-Legendre quadrature. Beyond 6 it is 1 to the last bit."""
    points = np.polynomial.legendre.leggauss(48)[0][24:]
    # NumPy's own weights lack the last four bits.
    before, legendre = Pair(1.0), Pair(points)
    for n in range(2, 49):
        before, legendre = legendre, (legendre * points * (2 * n - 1) - before * (n - 1)) / n
    weights = (2 * (1 - square(points)) / square(48 * (before - legendre * points))).high
    held = ew.minimum(ew.maximum(x, -6), 6)
    heights = ew.exp(reshaped(held * held, (*x.shape, 1)) * Const(-(points**2)))
    area = held * reduce_sum(heights * Const(weights * (2 / math.sqrt(math.pi))), axes=(x.ndim,))
    return where(ew.abs_(x) >= 6, ew.sign(x), area)
