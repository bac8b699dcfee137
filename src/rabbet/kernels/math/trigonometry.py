"""The circular functions and their inverses."""

import math
from functools import cache
from itertools import pairwise

from rabbet.base.dtypes import int64, uint64
from rabbet.kernels.ir import Reg
from rabbet.kernels.math.coefficients import ASIN, ATAN, SIN, TAN, Polynomial
from rabbet.kernels.math.floats import (
    bias,
    bits_of,
    by_width,
    copysign,
    fabs,
    fma,
    fraction_bits,
    like,
    pieces,
    polynomial,
    select,
    shifter,
    sign_mask,
    signbit,
    sqrt,
)

_HALF_PI = "1.5707963267948966192313216916397514420985846996875529104874722961539"
_TURN_BITS = 1280


def _arctan_of_inverse(n: int, one: int) -> int:
    terms = range(1, one.bit_length() // 2, 2)
    return sum((-1) ** (k // 2) * (one // n**k // k) for k in terms)


@cache
def _turns_per_radian() -> int:
    """2**_TURN_BITS / (2 pi), by Machin's formula."""
    one = 1 << _TURN_BITS + 64
    pi = 16 * _arctan_of_inverse(5, one) - 4 * _arctan_of_inverse(239, one)
    return (one << _TURN_BITS) // (2 * pi)


def _high_product(a: Reg, b: Reg) -> Reg:
    """The upper 64 bits of a * b."""
    a_low, a_high, b_low, b_high = a & 0xFFFFFFFF, a >> 32, b & 0xFFFFFFFF, b >> 32
    first = a_high * b_low + (a_low * b_low >> 32)
    second = a_low * b_high + (first & 0xFFFFFFFF)
    return a_high * b_high + (first >> 32) + (second >> 32)


def _part_of_turn(size: Reg) -> tuple[Reg, Reg]:
    """The fraction of size / (2 pi) as two 64-bit words, for a size of at least 1.

    This is Payne and Hanek's reduction: with size = m * 2**e, the bits of 1 / (2 pi) before the
    e-th make only whole turns.
    """
    width, bits = fraction_bits(size), bits_of(size).convert(uint64)
    m = bits & (1 << width) - 1 | 1 << width
    start = (bits >> width) - (bias(size) + width - 64)  # counted from a leading word of zeros
    needed, last = by_width(size, 2, 3), (bias(size) - width + 64) // 64
    turns = _turns_per_radian()
    words = [like(m, turns >> _TURN_BITS - 64 * k) for k in range(last + needed + 1)]
    for step in [1 << k for k in reversed(range(last.bit_length()))]:
        moved = (start & 64 * step).ne(0)
        words = [
            select(moved, words[k + step], words[k]) if k + step < len(words) else words[k]
            for k in range(step + needed)
        ]
    shift = start & 63
    window = [a << shift | b >> 1 >> (shift ^ 63) for a, b in pairwise(words)]
    low = middle = m * window[1]
    high = m * window[0] + _high_product(m, window[1])
    if needed == 3:
        low = middle + _high_product(m, window[2])
        high = high + (low < middle).convert(uint64)
    return high, low


def _reduced_from_afar(size: Reg, quarters: int, ahead: int) -> tuple[Reg, Reg]:
    high, low = _part_of_turn(size)
    high = high + (ahead << 62) + (low >> 63)  # the low word is read as signed from here on
    step = 61 + quarters
    count = high + (1 << step - 1) >> step
    near = (high - (count << step)).bitcast(int64)
    head = near.convert(size.dtype)
    tail = (near - head.convert(int64)).convert(size.dtype)
    tail = fma(low.bitcast(int64).convert(size.dtype), 2.0**-64, tail)
    unit, unit_low = pieces(_HALF_PI, size.dtype)
    r = fma(head, unit, fma(head, unit_low, tail * unit))
    # An infinite size makes the zero a NaN.
    return count.convert(bits_of(size).dtype), fma(r, 2.0**-62, size * 0)


def _reduced(size: Reg, quarters: int, ahead: int = 0) -> tuple[Reg, Reg]:
    """(n, r) such that size + ahead * pi / 2 = n * quarters * pi / 2 + r, with the least |r|.

    Only the lowest bit of n is meaningful. The long way is taken only where a lane needs it.
    """
    b, per_radian = size.builder, 2 / math.pi / quarters
    if ahead:
        shifted = fma(size, per_radian, ahead / quarters) + shifter(size)
        taken = shifted - shifter(size) - ahead / quarters
    else:
        shifted = fma(size, per_radian, shifter(size))
        taken = shifted - shifter(size)
    r = size
    for piece in pieces(_HALF_PI, size.dtype, 3):
        r = fma(taken, -piece * quarters, r)
    near = bits_of(shifted), r
    results = [b.variable(reg) for reg in near]
    far = size > by_width(size, 2.0**16, 2.0**30)
    with b.when(b.any(far)):
        for result, new, old in zip(results, _reduced_from_afar(size, quarters, ahead), near):
            b.set(result, select(far, new, old))
    return b.get(results[0]), b.get(results[1])


def _odd_series(x: Reg, table: Polynomial, square: Reg | None = None) -> Reg:
    square = x * x if square is None else square
    return fma(x, square * polynomial(square, table), x)


def _flipped(x: Reg, sign: Reg) -> Reg:
    return (bits_of(x) ^ sign).bitcast(x.dtype)


def _sine(size: Reg, ahead: int) -> Reg:
    n, r = _reduced(size, 2, ahead)
    result = _odd_series(r, SIN)
    # The polynomial may overshoot, and asin(sin(x)) must not be NaN.
    result = select(result > 1, 1, select(result < -1, -1, result))
    return _flipped(result, n << 8 * size.dtype.itemsize - 1)


def sin(x: Reg) -> Reg:
    return _flipped(_sine(fabs(x), 0), bits_of(x) & sign_mask(x))


def cos(x: Reg) -> Reg:
    return _sine(fabs(x), 1)


def tan(x: Reg) -> Reg:
    n, r = _reduced(fabs(x), 1)
    near = _odd_series(r, TAN)
    return _flipped(select((n & 1).ne(0), -1 / near, near), bits_of(x) & sign_mask(x))


def _less_than_quarters(quarters: int, angle: Reg) -> Reg:
    """quarters * pi / 2 - angle."""
    high, low = pieces(_HALF_PI, angle.dtype)
    return quarters * high - (angle - quarters * low)


def _small_arcsine(x: Reg) -> tuple[Reg, Reg]:
    """Whether |x| > 0.5; and there half of acos |x|, elsewhere asin |x|."""
    size = fabs(x)
    steep = size > 0.5
    square = select(steep, fma(size, -0.5, 0.5), size * size)
    return steep, _odd_series(select(steep, sqrt(square), size), ASIN, square)


def asin(x: Reg) -> Reg:
    steep, angle = _small_arcsine(x)
    return copysign(select(steep, _less_than_quarters(1, angle + angle), angle), x)


def acos(x: Reg) -> Reg:
    steep, angle = _small_arcsine(x)
    outer = select(x < 0, _less_than_quarters(2, angle + angle), angle + angle)
    return select(steep, outer, _less_than_quarters(1, copysign(angle, x)))


def _first_quadrant(rise: Reg, run: Reg) -> Reg:
    steep = rise > run
    slope = select(steep, run, rise) / select(steep, rise, run)
    slope = select(rise.eq(run), select(rise.eq(0), like(slope, 0), 1), slope)
    angle = _odd_series(slope, ATAN)
    return select(steep, _less_than_quarters(1, angle), angle)


def atan(x: Reg) -> Reg:
    return copysign(_first_quadrant(fabs(x), like(x, 1)), x)


def atan2(y: Reg, x: Reg) -> Reg:
    angle = _first_quadrant(fabs(y), fabs(x))
    return copysign(select(signbit(x), _less_than_quarters(2, angle), angle), y)


def hypot(a: Reg, b: Reg) -> Reg:
    a, b = fabs(a), fabs(b)
    total, bound = a + b, by_width(a, 2.0**50, 2.0**450)
    shift = by_width(a, 2.0**90, 2.0**600)
    # A power of two that keeps the squares from overflowing and underflowing.
    factor = select(total > bound, 1 / shift, select(total < 1 / bound, like(total, shift), 1))
    x, y = a * factor, b * factor
    return select(a.eq(math.inf) | b.eq(math.inf), math.inf, sqrt(fma(x, x, y * y)) / factor)
