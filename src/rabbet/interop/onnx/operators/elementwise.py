"""Arithmetic, comparisons, logic and casts. Operands have one dtype, and broadcast as NumPy's."""

import functools
import math
from collections.abc import Callable
from typing import Literal

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.base.errors import DTypeError
from rabbet.graph.builder import thread
from rabbet.graph.interpreter import fold
from rabbet.interop import arithmetic
from rabbet.interop.arithmetic import cast, check, truncated_divide, widened
from rabbet.interop.onnx.operators.table import Buffer, Table, refuse_unless
from rabbet.primitives.pointwise import bitcast
from rabbet.primitives.tape import Tape

table = Table()


def _unary(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    def apply(x: Array) -> Array:
        return function(x)

    return apply


def _binary(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    def apply(a: Array, b: Array) -> Array:
        return function(a, b)

    return apply


def _variadic(function: Callable[[Array, Array], Array]) -> Callable[..., Array]:
    def apply(*inputs: Array) -> Array:
        return cast(functools.reduce(function, map(widened, inputs)), inputs[0].dtype)

    return apply


_NAMESAKES = "Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Exp Expm1 Floor IsNaN Log Log1p "
_NAMESAKES += "Reciprocal Round Sign Sin Sinh Sqrt Tan Tanh"
_UNARY: dict[str, Callable[[Array], Array]] = {
    **{name: getattr(rb, name.lower()) for name in _NAMESAKES.split()},
    "Neg": rb.negative,
    "Not": rb.logical_not,
    "BitwiseNot": rb.bitwise_invert,
}
_BINARY: dict[str, Callable[[Array, Array], Array]] = {
    "Add": rb.add,
    "Sub": rb.subtract,
    "Mul": rb.multiply,
    "And BitwiseAnd": rb.bitwise_and,
    "Or BitwiseOr": rb.bitwise_or,
    "Xor BitwiseXor": rb.bitwise_xor,
    "Equal": rb.equal,
    "Less": rb.less,
    "LessOrEqual": rb.less_equal,
    "Greater": rb.greater,
    "GreaterOrEqual": rb.greater_equal,
}
for _names, _of_one in _UNARY.items():
    table(_names)(_unary(_of_one))
for _names, _of_two in _BINARY.items():
    table(_names)(_binary(_of_two))
table("Max")(_variadic(rb.maximum))
table("Min")(_variadic(rb.minimum))
table("Sum")(_variadic(rb.add))


@table("Mean")
def _mean(*inputs: Array) -> Array:
    return cast(functools.reduce(rb.add, map(widened, inputs)) / len(inputs), inputs[0].dtype)


def _divisor(b: Array) -> Array:
    if b.dtype in dtypes.INTEGER:
        check(b != 0, "an integer is divided by zero")
    return b


@table("Div")
def _div(a: Array, b: Array) -> Array:
    return truncated_divide(a, _divisor(b)) if a.dtype in dtypes.INTEGER else a / b


@table("Mod")
def _mod(a: Array, b: Array, *, fmod: Literal[0, 1] = 0) -> Array:
    return arithmetic.fmod(a, _divisor(b)) if fmod else a % _divisor(b)


@table("Pow")
def _pow(x: Array, exponent: Buffer) -> Array:
    """The result has the base's dtype, whatever the exponent's."""
    if x.dtype in dtypes.INTEGER and exponent.dtype in dtypes.INTEGER:
        return cast(_integer_power(cast(x, dtypes.int64), cast(exponent, dtypes.int64)), x.dtype)
    value = as_value(exponent)
    learnt = any(isinstance(tape, Tape) and value in tape.tracked for tape in thread.tapes)
    known = None if value.ndim or learnt else fold(value)
    if known is not None and known.item() in (1, 2, 3, 4):
        return cast(math.prod([widened(x)] * (int(known.item()) - 1), start=widened(x)), x.dtype)
    dtype = dtypes.promote_pair(widened(x).dtype, exponent.dtype)
    return cast(rb.pow(cast(x, dtype), cast(exponent, dtype)), x.dtype)


def _integer_power(x: Array, exponent: Array) -> Array:
    """A negative power is truncated, which leaves only those of 1 and -1."""
    power = rb.pow(x, rb.where(exponent < 0, exponent & 1, exponent))
    return rb.where((exponent < 0) & (abs(x) != 1), 0, power)


@table("Erf")
def _erf(x: Array) -> Array:
    real = cast(x, dtypes.float64) if x.dtype in dtypes.INTEGER else widened(x)
    return cast(arithmetic.erf(real), x.dtype)


@table("BitShift")
def _shift(x: Array, count: Array, *, direction: Literal["LEFT", "RIGHT"]) -> Array:
    return x << count if direction == "LEFT" else x >> count


@table("IsInf")
def _is_inf(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return rb.isinf(x) & rb.where(x < 0, bool(detect_negative), bool(detect_positive))


@table("Clip")
def _clip(x: Array, min: Buffer | None = None, max: Buffer | None = None) -> Array:
    bounds = [None if end is None else cast(end, x.dtype).reshape(()) for end in (min, max)]
    return rb.clip(x, *bounds)


@table("Where")
def _where(condition: Array, a: Array, b: Array) -> Array:
    return rb.where(condition, a, b)


# `saturate` and `round_mode` concern only the 8-bit floats, which loading refuses.
@table("Cast")
def _cast(x: Array, *, to: DType, saturate: int = 1, round_mode: str = "up") -> Array:
    return cast(x, to)


@table("CastLike")
def _cast_like(x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return cast(x, like.dtype)


@table("BitCast")
def _bit_cast(x: Array, *, to: DType) -> Array:
    if to.itemsize != x.itemsize:
        raise DTypeError(f"{x.dtype} and {to} differ in width. To convert the values, use Cast.")
    if to == x.dtype or dtypes.bool_ in (x.dtype, to):
        return cast(x, to)
    refuse_unless(dtypes.COMPLEX.isdisjoint((x.dtype, to)), "complex numbers")
    return wrap(bitcast(as_value(x), dtype=to))
