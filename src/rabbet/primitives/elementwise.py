"""The table of elementwise operations. `kernels/scalars.py` holds each one's machine form.

Complex gradients are plain transposes, with no conjugate, as in JAX.
"""

import math
from typing import Any

import numpy as np

from rabbet.base import dtypes
from rabbet.base.dtypes import ALL, BOOL, COMPLEX, FLOAT, INEXACT, INTEGER, NUMERIC, REAL, DType
from rabbet.graph.values import Value
from rabbet.primitives import complex_functions, references
from rabbet.primitives.pointwise import Elementwise as E
from rabbet.primitives.pointwise import astype, chain, where
from rabbet.primitives.shapes import full_like


class Refined(E):
    """A function whose complex form is not NumPy's, but its namesake in `complex_functions`."""

    def is_plain(self, dtype: DType) -> bool:
        return dtype not in COMPLEX and super().is_plain(dtype)

    def _compute(self, *arrays: np.ndarray, **params: Any) -> Any:
        if arrays[0].dtype not in COMPLEX:
            return super()._compute(*arrays)
        operands = np.broadcast_arrays(*arrays) if len(arrays) > 1 else arrays
        result = getattr(complex_functions, self.name)(*[z.ravel() for z in operands])
        return result.reshape(operands[0].shape)


class _Power(Refined):
    def is_plain(self, dtype: DType) -> bool:
        return False

    def _compute(self, *arrays: np.ndarray, **params: Any) -> Any:
        (x, y), result = arrays, np.asarray(super()._compute(*arrays))
        if x.dtype in FLOAT and np.count_nonzero(roots := y == 0.5):
            # For some layouts NumPy takes a square root, which differs from pow at -0 and -inf.
            np.copyto(result, np.abs(x), where=roots & ((x == 0) | np.isinf(x)))
        return result


def _test(name: str, accepted: frozenset[DType], reference: Any) -> E:
    return E(name, accepted, reference, result=lambda _: dtypes.bool_)


def _function(name: str, reference: Any, *derivatives: Any, accepted: Any = INEXACT) -> E:
    return E(name, accepted, reference, derivative=derivatives, cost=16)


def _refined(name: str, reference: Any, derivative: Any) -> E:
    return Refined(name, INEXACT, reference, derivative=derivative, cost=16)


def _through(g: Value, *_: Value) -> Value:
    return g


def _abs_gradient(g: Value, x: Value, y: Value) -> Value:
    return chain(astype(g, x.dtype), conj(sign(x)) if x.dtype in COMPLEX else sign(x))


def _sign_gradient(g: Value, x: Value, y: Value) -> Value | None:
    if x.dtype not in COMPLEX:
        return None
    turn = g * y
    return where(equal(x, 0), 0, chain((turn - conj(turn)) * 0.5, 1 / x))


def _if_chosen(g: Value, x: Value, other: Value, y: Value) -> Value:
    """The gradient of a maximum or minimum, which a tie shares equally."""
    return where(equal(x, y), where(equal(x, other), g * 0.5, g), 0)


def _power_base(a: Value, b: Value, y: Value) -> Value:
    # At b = 0 the power is constant, though 0 * a ** -1 is not finite at a = 0.
    # The base goes in unchanged, so that this power shares its logarithm with the forward one.
    return where(equal(b, 0) & equal(a, 0), 0, b * power(a, b - 1))


def _share(part: Value, whole: Value) -> Value:
    return where(equal(whole, 0), 0, part / whole)


def _first_weight(a: Value, b: Value) -> Value:
    """exp(a) / (exp(a) + exp(b)). Equal infinities, which have no difference, share equally."""
    return sigmoid(where(equal(a, b) & isinf(a), 0, a - b))


add = E("add", ALL, np.add, gradient=(_through, _through))
subtract = E("subtract", NUMERIC, np.subtract, gradient=(_through, lambda g, *_: -g))
multiply = E("multiply", ALL, np.multiply, derivative=(lambda a, b, y: b, lambda a, b, y: a))
divide = E(
    "divide", INEXACT, np.divide, derivative=(lambda a, b, y: 1 / b, lambda a, b, y: -y / b), cost=4
)
floor_divide = E("floor_divide", REAL, np.floor_divide, cost=32)
remainder = E(
    "remainder",
    REAL,
    np.remainder,
    gradient=(_through, lambda g, a, b, y: chain(g, -floor_divide(a, b))),
    cost=32,
)
negative = E("negative", NUMERIC, np.negative, gradient=lambda g, x, y: -g)
abs_ = E("abs", ALL, np.abs, gradient=_abs_gradient, result=dtypes.real_part)
sign = E("sign", NUMERIC, np.sign, gradient=_sign_gradient)
_CHOICE = (_if_chosen, lambda g, a, b, y: _if_chosen(g, b, a, y))
maximum = E("maximum", ALL, np.maximum, gradient=_CHOICE, widen=False)
minimum = E("minimum", ALL, np.minimum, gradient=_CHOICE, widen=False)
# Its gradient reads the result, so the operand need not be kept.
relu = E("relu", REAL, references.relu, gradient=lambda g, x, y: where(y <= 0, 0, g))
copysign = E(
    "copysign",
    FLOAT,
    np.copysign,
    gradient=(lambda g, a, b, y: where(equal(signbit(a), signbit(b)), g, -g), None),
)


def _nextafter(x: np.ndarray, toward: np.ndarray) -> np.ndarray:
    """Of two zeros it is the second. Before 2.5, NumPy gives the first for float16."""
    return np.where(x == toward, toward, np.nextafter(x, toward))


nextafter = E("nextafter", FLOAT, _nextafter, gradient=(_through, None), widen=False)
floor = E("floor", FLOAT, np.floor)
ceil = E("ceil", FLOAT, np.ceil)
trunc = E("trunc", FLOAT, np.trunc)
round_ = E("round", INEXACT, np.rint)

equal: E = _test("equal", ALL, np.equal)
not_equal = _test("not_equal", ALL, np.not_equal)
less = _test("less", ALL, np.less)
less_equal = _test("less_equal", ALL, np.less_equal)
isnan = _test("isnan", INEXACT, np.isnan)
isinf = _test("isinf", INEXACT, np.isinf)
isfinite = _test("isfinite", INEXACT, np.isfinite)
signbit: E = _test("signbit", FLOAT, np.signbit)

bitwise_and = E("bitwise_and", INTEGER | BOOL, np.bitwise_and)
bitwise_or = E("bitwise_or", INTEGER | BOOL, np.bitwise_or)
bitwise_xor = E("bitwise_xor", INTEGER | BOOL, np.bitwise_xor)
bitwise_invert = E("bitwise_invert", INTEGER | BOOL, np.invert)
left_shift = E("left_shift", INTEGER, np.left_shift)
right_shift = E("right_shift", INTEGER, np.right_shift)

real = E(
    "real", COMPLEX, np.real, gradient=lambda g, x, y: astype(g, x.dtype), result=dtypes.real_part
)
imag = E(
    "imag",
    COMPLEX,
    np.imag,
    gradient=lambda g, x, y: make_complex(full_like(g, 0), -g),
    result=dtypes.real_part,
)
conj: E = E("conj", COMPLEX, np.conj, gradient=lambda g, x, y: conj(g))
make_complex: E = E(
    "make_complex",
    frozenset({dtypes.float32, dtypes.float64}),
    references.make_complex,
    gradient=(lambda g, *_: real(g), lambda g, *_: -imag(g)),
    result=lambda dtype: dtypes.promote_pair(dtype, dtypes.complex64),
)

sqrt = Refined("sqrt", INEXACT, np.sqrt, derivative=lambda x, y: 0.5 / y, cost=6)
power: E = _Power(
    "power",
    NUMERIC,
    np.power,
    derivative=(_power_base, lambda a, b, y: y * log(where(equal(a, 0), 1, a))),
    cost=48,
)
exp: E = _refined("exp", np.exp, lambda x, y: y)
expm1 = _refined("expm1", np.expm1, lambda x, y: exp(x))
log: E = _function("log", np.log, lambda x, y: 1 / x)
log1p = _refined("log1p", np.log1p, lambda x, y: 1 / (1 + x))
log2 = _refined("log2", np.log2, lambda x, y: (1 / math.log(2)) / x)
log10 = _refined("log10", np.log10, lambda x, y: (1 / math.log(10)) / x)
sin: E = _refined("sin", np.sin, lambda x, y: cos(x))
cos: E = _refined("cos", np.cos, lambda x, y: -sin(x))
tan = _refined("tan", np.tan, lambda x, y: 1 + y * y)
asin = _refined("asin", np.arcsin, lambda x, y: 1 / sqrt((1 - x) * (1 + x)))
acos = _refined("acos", np.arccos, lambda x, y: -1 / sqrt((1 - x) * (1 + x)))
atan = _refined("atan", np.arctan, lambda x, y: 1 / (1 + x * x))
sinh: E = _refined("sinh", np.sinh, lambda x, y: cosh(x))
cosh: E = _refined("cosh", np.cosh, lambda x, y: sinh(x))
tanh = _refined("tanh", np.tanh, lambda x, y: 1 - y * y)
asinh = _refined("asinh", np.arcsinh, lambda x, y: 1 / cosh(y))
acosh = _refined("acosh", np.arccosh, lambda x, y: 1 / (sqrt(x - 1) * sqrt(x + 1)))
atanh = _refined("atanh", np.arctanh, lambda x, y: 1 / ((1 - x) * (1 + x)))
sigmoid: E = _function("sigmoid", references.sigmoid, lambda x, y: y * (1 - y), accepted=FLOAT)
hypot: E = _function(
    "hypot", np.hypot, lambda a, b, y: _share(a, y), lambda a, b, y: _share(b, y), accepted=FLOAT
)
atan2 = _function(
    "atan2",
    np.arctan2,
    lambda a, b, y: b / hypot(a, b) / hypot(a, b),
    lambda a, b, y: -a / hypot(a, b) / hypot(a, b),
    accepted=FLOAT,
)
logaddexp = _function(
    "logaddexp",
    np.logaddexp,
    lambda a, b, y: _first_weight(a, b),
    lambda a, b, y: _first_weight(b, a),
    accepted=FLOAT,
)
erf = E(
    "erf",
    FLOAT,
    references.erf,
    derivative=lambda x, y: exp(-(x * x)) * (2 / math.sqrt(math.pi)),
    cost=16,
    heavy=True,
)
