"""log, power, and the functions that are written in log1p."""

import math

from rabbet.kernels.ir import Reg
from rabbet.kernels.math import exponentials
from rabbet.kernels.math.coefficients import LOG, LOG_RATIO
from rabbet.kernels.math.floats import (
    by_width,
    copysign,
    fabs,
    fma,
    like,
    pieces,
    polynomial,
    scale,
    select,
    signbit,
    split,
    sqrt,
    unary,
)

_LOG2_E = "1.44269504088896340735992468100189213742664595"
_LOG10_E = "0.434294481903251827651128918916605082294397006"


def log(x: Reg) -> Reg:
    m, e = split(x)
    f = m - 1
    return fma(e, math.log(2), fma(f * f, polynomial(f, LOG), f))


def _log1p(x: Reg, doublings: Reg | None = None) -> Reg:
    """log((1 + x) * 2**doublings), but for the sign of a zero."""
    total = x + 1
    m, e = split(total)
    f = m - 1
    lost = (x - (total - 1)) / total
    lost = select(lost < 1, lost, 1)  # NaN beside an infinite result, which any number leaves so
    e = e if doublings is None else e + doublings
    return fma(e, math.log(2), fma(f * f, polynomial(f, LOG), lost) + f)


def log1p(x: Reg) -> Reg:
    return copysign(_log1p(x), x)


def logaddexp(a: Reg, b: Reg) -> Reg:
    gap = select(a.eq(b), 0, fabs(a - b))  # equal infinities have no difference
    return select(a > b, a, b) + _log1p(exponentials.exp(-gap))


def _log1p_or_log_of_double(moderate: Reg, x: Reg) -> Reg:
    large = x > 2.0**30
    return _log1p(select(large, x - 1, moderate), select(large, like(x, 1), 0))


def asinh(x: Reg) -> Reg:
    size = fabs(x)
    moderate = fma(size, size / (sqrt(fma(size, size, 1)) + 1), size)
    return copysign(_log1p_or_log_of_double(moderate, size), x)


def acosh(x: Reg) -> Reg:
    over = x - 1
    result = _log1p_or_log_of_double(over + sqrt(fma(over, over, over + over)), x)
    return select(x < 1, math.nan, result)


def atanh(x: Reg) -> Reg:
    size = fabs(x)
    return copysign(_log1p((size + size) / (1 - size)) * 0.5, x)


def _long_log(x: Reg) -> tuple[Reg, Reg]:
    """log x as a sum of two floats, with about 11 more bits than one has.

    The second is NaN where the first is not finite.
    """
    m, e = split(x)
    f = m - 1
    # log m = w + w^3 / 12 + ..., where w = 2 f / (2 + f). Each `_low` is a rounding's error.
    inverse = 1 / fma(m, 0.5, 0.5)
    w = f * inverse
    w_low = fma(w * -0.5, f, f - w) * inverse
    square = w * w
    cube = square * w
    cube_low = fma(fma(w, w, -square), w, fma(square, w, -cube))
    twelfth, twelfth_low = pieces("1/12", x.dtype)
    rest = fma(w_low, fma(square, fma(square, 1 / 16, 1 / 4), 1), cube_low * twelfth)
    ln2, ln2_low = pieces(exponentials.LN2, x.dtype)
    # Cut short, so that its product with e is exact.
    short = math.floor(ln2 * by_width(x, 2**15, 2**41)) / by_width(x, 2**15, 2**41)
    rest = fma(e, ln2 - short + ln2_low, rest)
    rest = fma(cube, fma(square, polynomial(square, LOG_RATIO), twelfth_low), rest)
    whole = e * short
    first = whole + w
    second = fma(cube, twelfth, first)
    rest = rest + ((whole - first + w) + fma(cube, twelfth, first - second))
    high = second + rest
    return select(high.eq(high), high, e), second - high + rest


def _log_times(x: Reg, factor: str) -> Reg:
    """Precise enough that a power of the base gives a whole number."""
    (high, low), (ratio, ratio_low) = _long_log(x), pieces(factor, x.dtype)
    result = fma(high, ratio, fma(low, ratio, high * ratio_low))
    return select(low.eq(low), result, high)


def log2(x: Reg) -> Reg:
    return _log_times(x, _LOG2_E)


def log10(x: Reg) -> Reg:
    return _log_times(x, _LOG10_E)


def power(x: Reg, y: Reg) -> Reg:
    if y.number in (2, 3):
        return x * x if y.number == 2 else x * x * x
    size = fabs(x)
    high, low = _long_log(size)
    product = y * high
    bounded = exponentials.clamped(product)
    n, r = exponentials.reduced(bounded)
    r = r + select(bounded.eq(product), fma(y, low, fma(y, high, -product)), 0)
    result = select(y.eq(0) | size.eq(1), 1, scale(exponentials.expm1_near_zero(r) + 1, n))

    whole, half = unary("trunc", y).eq(y), y * 0.5
    odd = whole & unary("trunc", half).ne(half)
    result = select(signbit(x) & odd, -result, result)
    return select((x < 0) & (x > -math.inf) & ~whole, math.nan, result)
