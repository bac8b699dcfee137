"""The parts of float32 and float64 registers, and the steps that every function is made of.

`scale` and `split` are exact, so their AVX-512 forms give the same bits as the general ones.
"""

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import cache
from typing import Any, TypeVar

from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.kernels.ir import Reg

T = TypeVar("T")


def by_width(x: Reg, single: T, double: T) -> T:
    return single if x.dtype == dtypes.float32 else double


def fraction_bits(x: Reg) -> int:
    return by_width(x, 23, 52)


def bias(x: Reg) -> int:
    return by_width(x, 127, 1023)


def like(x: Reg, number: Any) -> Reg:
    return x.builder.literal(number, x.dtype, x.lanes)


def _builder(*operands: Any) -> Any:
    return next(x for x in operands if isinstance(x, Reg)).builder


def fma(a: Any, b: Any, c: Any) -> Reg:
    return _builder(a, b, c).fma(a, b, c)


def select(condition: Reg, a: Any, b: Any) -> Reg:
    return condition.builder.select(condition, a, b)


def seldom(condition: Reg, rare: Callable[[], Reg], usual: Reg) -> Reg:
    """`select`, with a first choice that is computed only where some lane takes it."""
    b = condition.builder
    result = b.variable(usual)
    with b.when(b.any(condition)):
        b.set(result, select(condition, rare(), usual))
    return b.get(result)


def unary(code: str, x: Reg) -> Reg:
    return x.builder.op(code, x)


def fabs(x: Reg) -> Reg:
    return unary("abs", x)


def sqrt(x: Reg) -> Reg:
    return unary("sqrt", x)


def at_most(x: Reg, limit: Any) -> Reg:
    """A NaN stays NaN. This form of the comparison is one instruction on x86."""
    return select(x > limit, limit, x)


def at_least(x: Reg, limit: Any) -> Reg:
    return select(x < limit, limit, x)


def bits_of(x: Reg) -> Reg:
    return x.bitcast(dtypes.unsigned_like(x.dtype))


def sign_mask(x: Reg) -> int:
    return 1 << 8 * x.dtype.itemsize - 1


def signbit(x: Reg) -> Reg:
    return x.bitcast(dtypes.signed_like(x.dtype)) < 0


def copysign(x: Reg, source: Reg) -> Reg:
    mask = sign_mask(x)
    return ((bits_of(x) & mask - 1) | (bits_of(source) & mask)).bitcast(x.dtype)


def polynomial(x: Reg, table: dict[int, tuple[float, ...]]) -> Reg:
    *lower, highest = table[x.dtype.itemsize]
    total = like(x, highest)
    for coefficient in reversed(lower):
        total = fma(total, x, coefficient)
    return total


@cache
def pieces(digits: str, dtype: DType, count: int = 2) -> Sequence[float]:
    """Floats of `dtype`, largest first, whose sum is the number that `digits` spells."""
    rest, parts = Fraction(digits), []
    for _ in range(count):
        parts.append(float(dtype.type(float(rest))))
        rest -= Fraction(parts[-1])
    return parts


def shifter(x: Reg) -> float:
    """Adding this rounds a small float to an integer, and leaves that in the low bits."""
    return 1.5 * 2.0 ** fraction_bits(x)


def nearest_multiple(x: Reg, step: float) -> tuple[Reg, Reg]:
    """n = round(x / step), and 2**n, which is right only where it is a normal number."""
    offset = shifter(x) + bias(x)
    shifted = fma(x, 1 / step, offset)
    return shifted - offset, (bits_of(shifted) << fraction_bits(x)).bitcast(x.dtype)


def _has_instructions(x: Reg) -> bool:
    return "avx512" in x.builder.features and x.lanes * x.dtype.itemsize in (16, 32, 64)


def scale(x: Reg, n: Reg) -> Reg:
    """x * 2**n, rounded once, for x near 1 and a whole n of at most 1.5 times the bias."""
    if _has_instructions(x):
        return x.builder.op("scale", x, n)
    # In two steps, since 2**n may be no normal number.
    both = bits_of(n + (shifter(x) + 2 * bias(x)))
    first = (both >> 1) << fraction_bits(x)
    second = (both << fraction_bits(x)) - first
    return x * first.bitcast(x.dtype) * second.bitcast(x.dtype)


def split(x: Reg) -> tuple[Reg, Reg]:
    """(m, e) with x = m * 2**e and m in [0.75, 1.5).

    For 0, infinity, NaN and negative numbers, e is the logarithm; m is in range unless that is NaN.
    """
    if _has_instructions(x):
        m = x.builder.op("mantissa", x)
        return m, unary("exponent", x) - unary("exponent", m)
    width = fraction_bits(x)
    tiny = x < 2.0 ** (1 - bias(x))
    bits = bits_of(select(tiny, x * 2.0**width, x))
    lowest = (2 * bias(x) - 1) << width - 1  # the bits of 0.75
    m = (((bits - lowest) & (1 << width) - 1) + lowest).bitcast(x.dtype)
    # Through the low bits of a float, since AVX2 cannot convert 64-bit integers.
    biased = (bits + (1 << width - 1)) >> width
    e = (biased | (bias(x) + width) << width).bitcast(x.dtype)
    e = e - select(tiny, like(x, 2.0**width + bias(x) + width), 2.0**width + bias(x))
    e = select(x < math.inf, e, x)
    return m, select(x <= 0, select(x < 0, like(x, math.nan), -math.inf), e)
