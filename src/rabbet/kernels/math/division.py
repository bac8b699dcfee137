"""Floored division of floats, with NumPy's results bit for bit."""

import math

from rabbet.kernels.ir import Reg
from rabbet.kernels.math.floats import (
    at_least,
    bits_of,
    copysign,
    fabs,
    fma,
    fraction_bits,
    like,
    select,
    split,
    unary,
)


def _fmod(x: Reg, y: Reg) -> Reg:
    """C's fmod, by exact long division. One pass is enough for quotients up to a million."""
    b, width = x.builder, fraction_bits(x)
    defined = (fabs(x) < math.inf) & (fabs(y) > 0)
    divisor = select(fabs(y) > 0, fabs(y), 1)
    remaining = b.variable(select(defined, fabs(x), 0))
    with b.repeat():
        rest = b.get(remaining)
        unfinished = rest >= divisor
        b.leave_unless(b.any(unfinished))
        # The divisor times a power of two, such that the quotient's whole part fits a float.
        leading = (bits_of(rest) & -1 << width).bitcast(x.dtype)
        step = at_least(leading * 2.0 ** (2 - width) * split(divisor)[0], divisor)
        less = fma(-unary("trunc", rest / step), step, rest)
        b.set(remaining, select(unfinished, select(less < 0, less + step, less), rest))
    return select(defined, copysign(b.get(remaining), x), math.nan)


def _overshoots(rest: Reg, y: Reg) -> Reg:
    return rest.ne(0) & ((rest < 0) ^ (y < 0))


def remainder(x: Reg, y: Reg) -> Reg:
    rest = _fmod(x, y)
    return copysign(select(_overshoots(rest, y), rest + y, rest), y)


def floor_divide(x: Reg, y: Reg) -> Reg:
    rest = _fmod(x, y)
    quotient = (x - rest) / y
    quotient = select(_overshoots(rest, y), quotient - 1, quotient)
    whole = unary("floor", quotient)
    whole = select(quotient - whole > 0.5, whole + 1, whole)
    return select(y.eq(0), x / y, select(quotient.eq(0), copysign(like(x, 0), x / y), whole))
