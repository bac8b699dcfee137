"""The elementwise functions. Operands broadcast, and take the dtypes that NumPy gives them.

Whatever this file defines without a leading underscore is public, as `rb.NAME`.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from rabbet.arrays import operations as op
from rabbet.arrays.convert import as_value, fits, inexact, promoted
from rabbet.arrays.core import Array, wrap, wrap_from
from rabbet.arrays.devices import alongside
from rabbet.arrays.fast_path import fast
from rabbet.arrays.operations import Operation
from rabbet.base import dtypes
from rabbet.base.arguments import as_int
from rabbet.graph.values import Value
from rabbet.primitives import elementwise as ew
from rabbet.primitives import pointwise, shapes
from rabbet.primitives.linalg import conjugated


def _named(function: Any, operation: Operation, doc: str) -> Any:
    function.__name__ = function.__qualname__ = operation.name
    function.__doc__, function.__module__ = doc, __name__
    return fast(any_size=True, operands=operation.operands)(function)


def _unary(operation: Operation, doc: str) -> Callable[[Any], Array]:
    def function(x: Any, /) -> Array:
        return wrap(operation(x))

    return _named(function, operation, doc)


def _binary(operation: Operation, doc: str) -> Callable[[Any, Any], Array]:
    def function(x1: Any, x2: Any, /) -> Array:
        return wrap(operation(x1, x2))

    return _named(function, operation, doc)


def _of_one(name: str, doc: str, body: Any = None) -> Callable[[Any], Array]:
    return _unary(Operation(name, getattr(np, name), body or getattr(ew, name)), doc)


def _of_two(name: str, doc: str, body: Any = None) -> Callable[[Any, Any], Array]:
    return _binary(Operation(name, getattr(np, name), body or getattr(ew, name)), doc)


def _rounding(primitive: Any) -> Callable[[Value], Value]:
    return lambda x: primitive(x) if x.dtype in dtypes.INEXACT else x


def _classifying(primitive: Any, of_integers: bool) -> Callable[[Value], Value]:
    def body(x: Value) -> Value:
        if x.dtype in dtypes.INEXACT:
            return primitive(x)
        return shapes.full(x.shape, of_integers, dtypes.bool_)

    return body


def _logical(primitive: Any) -> Callable[..., Value]:
    return lambda *values: primitive(*[pointwise.astype(x, dtypes.bool_) for x in values])


def _reciprocal(x: Value) -> Value:
    return 1 / x if x.dtype in dtypes.INEXACT else pointwise.where(ew.equal(ew.abs_(x), 1), x, 0)


abs = _unary(op.absolute, "The magnitude; real for complex numbers.")
acos = _of_one("acos", "The inverse cosine, in radians.")
acosh = _of_one("acosh", "The inverse hyperbolic cosine.")
add = _binary(op.add, "`x1 + x2`.")
asin = _of_one("asin", "The inverse sine, in radians.")
asinh = _of_one("asinh", "The inverse hyperbolic sine.")
atan = _of_one("atan", "The inverse tangent, in radians.")
atan2 = _of_two("atan2", "The angle of the point (x2, x1), from -pi to pi.")
atanh = _of_one("atanh", "The inverse hyperbolic tangent.")
bitwise_and = _binary(op.bitwise_and, "`x1 & x2`.")
bitwise_invert = _unary(op.invert, "`~x`.")
bitwise_left_shift = _binary(op.left_shift, "`x1 << x2`; 0 once every bit is shifted out.")
bitwise_or = _binary(op.bitwise_or, "`x1 | x2`.")
bitwise_right_shift = _binary(op.right_shift, "`x1 >> x2`, keeping the sign.")
bitwise_xor = _binary(op.bitwise_xor, "`x1 ^ x2`.")
ceil = _of_one("ceil", "The least whole number not below x, in x's dtype.", _rounding(ew.ceil))
conj = _of_one("conj", "The complex conjugate.", conjugated)
copysign = _of_two("copysign", "The magnitude of x1 with the sign of x2.")
cos = _of_one("cos", "The cosine of radians.")
cosh = _of_one("cosh", "The hyperbolic cosine.")
divide = _binary(op.divide, "`x1 / x2`; float64 for integers.")
equal = _binary(op.equal, "`x1 == x2`.")
exp = _of_one("exp", "e to the power x.")
expm1 = _of_one("expm1", "`exp(x) - 1`, accurate near 0.")
floor = _of_one(
    "floor", "The greatest whole number not above x, in x's dtype.", _rounding(ew.floor)
)
floor_divide = _binary(op.floor_divide, "`x1 // x2`; an integer divided by 0 gives 0.")
greater = _binary(op.greater, "`x1 > x2`.")
greater_equal = _binary(op.greater_equal, "`x1 >= x2`.")
hypot = _of_two("hypot", "`sqrt(x1**2 + x2**2)` without overflow.")
isfinite = _of_one("isfinite", "Neither infinite nor NaN.", _classifying(ew.isfinite, True))
isinf = _of_one("isinf", "Whether x is infinite.", _classifying(ew.isinf, False))
isnan = _of_one("isnan", "Whether x is NaN.", _classifying(ew.isnan, False))
less = _binary(op.less, "`x1 < x2`.")
less_equal = _binary(op.less_equal, "`x1 <= x2`.")
log = _of_one("log", "The natural logarithm.")
log10 = _of_one("log10", "The logarithm to base 10.")
log1p = _of_one("log1p", "`log(1 + x)`, accurate near 0.")
log2 = _of_one("log2", "The logarithm to base 2.")
logaddexp = _of_two("logaddexp", "`log(exp(x1) + exp(x2))` without overflow.")
logical_and = _of_two("logical_and", "Whether both are nonzero.", _logical(ew.bitwise_and))
logical_not = _of_one("logical_not", "Whether x is zero.", _logical(ew.bitwise_invert))
logical_or = _of_two("logical_or", "Whether either is nonzero.", _logical(ew.bitwise_or))
logical_xor = _of_two("logical_xor", "Whether just one is nonzero.", _logical(ew.bitwise_xor))
maximum = _of_two("maximum", "The greater of the two; NaN if either is.")
minimum = _of_two("minimum", "The lesser of the two; NaN if either is.")
multiply = _binary(op.multiply, "`x1 * x2`.")
negative = _unary(op.negative, "`-x`.")
nextafter = _of_two("nextafter", "The float next to x1 in the direction of x2.")
not_equal = _binary(op.not_equal, "`x1 != x2`.")
positive = _unary(op.positive, "`+x`.")
pow = _binary(op.power, "`x1 ** x2`.")
reciprocal = _of_one("reciprocal", "`1 / x`, in x's dtype.", _reciprocal)
remainder = _binary(op.remainder, "`x1 % x2`, with the sign of x2.")
sign = _of_one("sign", "-1, 0 or 1; `x / abs(x)` for complex numbers.")
signbit = _of_one("signbit", "Whether the sign bit is set, as it is in -0.0.")
sin = _of_one("sin", "The sine of radians.")
sinh = _of_one("sinh", "The hyperbolic sine.")
sqrt = _of_one("sqrt", "The square root.")
square = _of_one("square", "`x * x`.", lambda x: x * x)
subtract = _binary(op.subtract, "`x1 - x2`.")
tan = _of_one("tan", "The tangent of radians.")
tanh = _of_one("tanh", "The hyperbolic tangent.")
trunc = _of_one("trunc", "x without its fraction, in x's dtype.", _rounding(ew.trunc))


@fast(any_size=True)
def real(x: Any, /) -> Array:
    """The real part."""
    value = as_value(x)
    return wrap_from(value, ew.real(value) if value.dtype in dtypes.COMPLEX else value)


def imag(x: Any, /) -> Array:
    """The imaginary part; zeros for a real array."""
    value = as_value(x)
    if value.dtype in dtypes.COMPLEX:
        return wrap(ew.imag(value))
    return wrap(alongside(shapes.full_like(value, 0), value))


@fast(any_size=True)
def round(x: Any, /, decimals: int = 0) -> Array:
    """The nearest number with so many decimals; a tie goes to the even one."""
    value = as_value(x)
    return wrap_from(value, _rounded(value, as_int(decimals, "decimals")))


def _rounded(x: Value, decimals: int) -> Value:
    if x.dtype in dtypes.INTEGER:
        return x if decimals >= 0 else pointwise.astype(_rounded(inexact(x), decimals), x.dtype)
    if decimals == 0:
        return ew.round_(pointwise.astype(x, dtypes.float16) if x.dtype == dtypes.bool_ else x)
    if x.dtype in dtypes.COMPLEX:
        return ew.make_complex(_rounded(ew.real(x), decimals), _rounded(ew.imag(x), decimals))
    scale = float(f"1e{max(decimals, -decimals)}")
    return ew.round_(x * scale) / scale if decimals > 0 else ew.round_(x / scale) * scale


@fast(any_size=True, operands=("min", "max"))
def clip(x: Any, /, min: Any = None, max: Any = None) -> Array:
    """x limited to the range from `min` to `max`, either of which may be None. NaN stays NaN."""
    value = as_value(x)
    if value.dtype in dtypes.INTEGER:
        # A bound beyond the dtype's range limits nothing.
        min = None if type(min) is int and min < 0 and not fits(min, value.dtype) else min
        max = None if type(max) is int and max > 0 and not fits(max, value.dtype) else max
    limits = [
        (f, bound) for f, bound in ((ew.maximum, min), (ew.minimum, max)) if bound is not None
    ]
    result, *bounds = promoted(value, *[bound for _, bound in limits])
    for (limit, _), bound in zip(limits, bounds):
        result = limit(result, bound)
    return wrap_from(value, result)


@fast(any_size=True, operands=("condition", "x1", "x2"))
def where(condition: Any, x1: Any, x2: Any, /) -> Array:
    """x1 where the condition is true and x2 elsewhere. Only the one chosen gets a gradient."""
    chosen = pointwise.astype(as_value(condition), dtypes.bool_)
    return wrap(pointwise.where(chosen, *promoted(x1, x2)))


if not TYPE_CHECKING:  # A type checker cannot read this list, and finds the names without it.
    __all__ = [
        name
        for name, thing in globals().items()
        if not name.startswith("_") and getattr(thing, "__module__", None) == __name__
    ]
