"""What each elementwise primitive does to registers, on every device.

A half type's value is held in a float32 register, already rounded to the half type.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.kernels.ir import Reg
from rabbet.kernels.math import (
    casts,
    division,
    error_functions,
    exponentials,
    floats,
    gamma_functions,
    integers,
    logarithms,
    trigonometry,
)
from rabbet.kernels.math.floats import fabs, select, unary


def stored_as(dtype: DType) -> DType:
    """The register dtype that loads and stores of `dtype` use."""
    return dtypes.uint16 if dtype in dtypes.HALF else dtype


def after_load(x: Reg, dtype: DType) -> Reg:
    if dtype == dtypes.float16:
        return x.builder.op("from_half", x, dtype=dtypes.float32)
    if dtype == dtypes.bfloat16:
        return (x.convert(dtypes.uint32) << 16).bitcast(dtypes.float32)
    return x


def before_store(x: Reg, dtype: DType) -> Reg:
    """The bits of `x` rounded to `dtype`."""
    if dtype == dtypes.float16:
        return x.builder.op("to_half", x, dtype=dtypes.uint16)
    if dtype == dtypes.bfloat16:
        bits = x.bitcast(dtypes.uint32)
        rounded = bits + 0x7FFF + ((bits >> 16) & 1)
        return (x.builder.select(x.ne(x), bits | 0x400000, rounded) >> 16).convert(dtypes.uint16)
    return x


def as_stored(x: Reg, dtype: DType) -> Reg:
    """The bits of a value that is one of `dtype` already."""
    if dtype == dtypes.bfloat16:
        return (x.bitcast(dtypes.uint32) >> 16).convert(dtypes.uint16)
    return before_store(x, dtype)


def rounded(x: Reg, dtype: DType) -> Reg:
    return after_load(before_store(x, dtype), dtype)


class Rule(NamedTuple):
    """A primitive's machine form: a function of registers for each kind of dtype that it takes.

    exact: the result is a value of the operands' dtype already, so a half type needs no rounding.
    typed: the functions take the last operand's dtype and the result's before the registers.
    """

    floating: Callable[..., Reg] | None = None
    integer: Callable[..., Reg] | None = None
    boolean: Callable[..., Reg] | None = None
    exact: bool = False
    typed: bool = False

    def form(self, dtype: DType) -> Callable[..., Reg] | None:
        return (self.boolean, self.integer, self.floating, None)[dtypes.kind_rank(dtype)]


def _any_kind(function: Callable[..., Reg], typed: bool = False) -> Rule:
    return Rule(function, function, function, exact=True, typed=typed)


def _whole(code: str) -> Rule:
    return Rule(lambda x: unary(code, x), exact=True)


_Binary = Callable[[Reg, Reg], Reg]


def _extreme(wins: _Binary, ties_or_wins: _Binary, boolean: _Binary) -> Rule:
    def floating(dtype: DType, _: DType, a: Reg, b: Reg) -> Reg:
        # Of two zeros NumPy takes the second, but in float16 the first.
        a, b = (b, a) if dtype == dtypes.float16 else (a, b)
        if b.number is not None and not math.isnan(b.number):
            # A NaN fails either test, and stays. On x86 the strict form is a single instruction.
            return select(wins(b, a) if b.number else ties_or_wins(b, a), b, a)
        return select(a.ne(a), a, select(wins(a, b), a, b))

    return Rule(
        floating,
        lambda _, __, a, b: select(wins(a, b), a, b),
        lambda _, __, a, b: boolean(a, b),
        exact=True,
        typed=True,
    )


def _sign(x: Reg) -> Reg:
    return select(x > 0, 1, select(x < 0, -1, select(x.eq(0), 0, x)))


def _nextafter(dtype: DType, _: DType, x: Reg, toward: Reg) -> Reg:
    bits, goal = (floats.bits_of(before_store(y, dtype)) for y in (x, toward))
    moved = select((x < toward) ^ (x < 0), bits + 1, bits - 1)
    moved = select(x.eq(0), goal & floats.sign_mask(bits) | 1, moved)
    result = after_load(moved.bitcast(stored_as(dtype)), dtype)
    result = select(x.eq(toward), toward, result)
    return select(x.ne(x) | toward.ne(toward), math.nan, result)


def _chain(g: Reg, derivative: Reg) -> Reg:
    return select(g.eq(0), g, g * derivative)


def _cast(source: DType, target: DType, x: Reg) -> Reg:
    if target == dtypes.bool_:
        return x.ne(0)
    if target in dtypes.HALF:
        return rounded(casts.rounded_to_odd(x), target)
    if source in dtypes.FLOAT and target in dtypes.INTEGER:
        return casts.saturated(x, target)
    return x.convert(target)


def _bitcast(source: DType, target: DType, x: Reg) -> Reg:
    return after_load(before_store(x, source).bitcast(stored_as(target)), target)


RULES: dict[str, Rule] = {
    "add": Rule(operator.add, operator.add, operator.or_),
    "subtract": Rule(operator.sub, operator.sub),
    "multiply": Rule(operator.mul, operator.mul, operator.and_),
    "divide": Rule(operator.truediv),
    "floor_divide": Rule(division.floor_divide, lambda a, b: integers.floor_divmod(a, b)[0]),
    "remainder": Rule(division.remainder, lambda a, b: integers.floor_divmod(a, b)[1]),
    "negative": Rule(operator.neg, operator.neg, exact=True),
    "abs": Rule(fabs, integers.absolute, lambda x: x, exact=True),
    "sign": Rule(_sign, _sign, exact=True),
    "maximum": _extreme(operator.gt, operator.ge, operator.or_),
    "minimum": _extreme(operator.lt, operator.le, operator.and_),
    "relu": _any_kind(lambda x: select(x <= 0, 0, x)),
    "copysign": Rule(floats.copysign, exact=True),
    "nextafter": Rule(_nextafter, exact=True, typed=True),
    "floor": _whole("floor"),
    "ceil": _whole("ceil"),
    "trunc": _whole("trunc"),
    "round": _whole("rint"),
    "equal": _any_kind(Reg.eq),
    "not_equal": _any_kind(Reg.ne),
    "less": Rule(operator.lt, operator.lt, lambda a, b: ~a & b),
    "less_equal": Rule(operator.le, operator.le, lambda a, b: ~a | b),
    "isnan": Rule(lambda x: x.ne(x)),
    "isinf": Rule(lambda x: fabs(x).eq(math.inf)),
    "isfinite": Rule(lambda x: fabs(x) < math.inf),
    "signbit": Rule(floats.signbit),
    "bitwise_and": _any_kind(operator.and_),
    "bitwise_or": _any_kind(operator.or_),
    "bitwise_xor": _any_kind(operator.xor),
    "bitwise_invert": _any_kind(operator.invert),
    "left_shift": Rule(integer=integers.left_shift),
    "right_shift": Rule(integer=integers.right_shift),
    "threefry": Rule(integer=integers.threefry),
    "where": _any_kind(select),
    "cast": _any_kind(_cast, typed=True),
    "bitcast": _any_kind(_bitcast, typed=True),
    "chain": Rule(_chain),
    "sqrt": Rule(floats.sqrt),
    "power": Rule(logarithms.power, integers.power),
    "exp": Rule(exponentials.exp),
    "expm1": Rule(exponentials.expm1),
    "sinh": Rule(exponentials.sinh),
    "cosh": Rule(exponentials.cosh),
    "tanh": Rule(exponentials.tanh),
    "sigmoid": Rule(exponentials.sigmoid),
    "erf": Rule(exponentials.erf),
    "erfc": Rule(error_functions.erfc),
    "erfcx": Rule(error_functions.erfcx),
    "ndtr": Rule(error_functions.ndtr),
    "log_ndtr": Rule(error_functions.log_ndtr),
    "erfinv": Rule(error_functions.erfinv),
    "erfcinv": Rule(error_functions.erfcinv),
    "ndtri": Rule(error_functions.ndtri),
    "gammaln": Rule(gamma_functions.gammaln),
    "digamma": Rule(gamma_functions.digamma),
    "trigamma": Rule(gamma_functions.trigamma),
    "log": Rule(logarithms.log),
    "log1p": Rule(logarithms.log1p),
    "log2": Rule(logarithms.log2),
    "log10": Rule(logarithms.log10),
    "logaddexp": Rule(logarithms.logaddexp),
    "asinh": Rule(logarithms.asinh),
    "acosh": Rule(logarithms.acosh),
    "atanh": Rule(logarithms.atanh),
    "sin": Rule(trigonometry.sin),
    "cos": Rule(trigonometry.cos),
    "tan": Rule(trigonometry.tan),
    "asin": Rule(trigonometry.asin),
    "acos": Rule(trigonometry.acos),
    "atan": Rule(trigonometry.atan),
    "atan2": Rule(trigonometry.atan2),
    "hypot": Rule(trigonometry.hypot),
}


def binary(name: str) -> _Binary:
    """The primitive `name` on two registers of one dtype, which is the result's too."""
    return lambda a, b: apply(name, (a, b), (a.dtype, a.dtype), a.dtype)


def has_kernel(name: str, operands: Sequence[DType], result: DType) -> bool:
    """Whether `apply` takes this case. A program calls the reference for any other."""
    if name not in RULES or result in dtypes.COMPLEX:
        return False
    return RULES[name].form(operands[-1]) is not None


def apply(name: str, regs: Sequence[Reg], operands: Sequence[DType], result: DType) -> Reg:
    """The primitive `name` on registers, some of which may have one lane and others many."""
    rule = RULES[name]
    form = rule.form(operands[-1])
    assert form is not None, f"{name} has no kernel for {operands[-1]}"
    value = form(operands[-1], result, *regs) if rule.typed else form(*regs)
    return value if rule.exact else rounded(value, result)
