"""exp, and the functions that are written in it. Each reduces x to n ln 2 + r, with |r| < 0.35."""

import math

from rabbet.kernels.ir import Reg
from rabbet.kernels.math.coefficients import ERF, EXP, EXPM1
from rabbet.kernels.math.floats import (
    at_least,
    at_most,
    bits_of,
    by_width,
    copysign,
    fabs,
    fma,
    fraction_bits,
    nearest_multiple,
    pieces,
    polynomial,
    scale,
    select,
)

LN2 = "0.693147180559945309417232121458176568075500134"


def saturation(x: Reg) -> float:
    """Beyond this, exp has overflowed or has rounded to zero."""
    return by_width(x, 105.0, 746.0)


def clamped(x: Reg) -> Reg:
    return at_most(at_least(x, -saturation(x)), saturation(x))


def reduced(x: Reg) -> tuple[Reg, Reg]:
    """(n, r) for a clamped x."""
    high, low = pieces(LN2, x.dtype)
    n, _ = nearest_multiple(x, math.log(2))
    return n, fma(n, -low, fma(n, -high, x))


def expm1_near_zero(r: Reg) -> Reg:
    return fma(r * r, polynomial(r, EXPM1), r)


def _exp_parts(x: Reg) -> tuple[Reg, Reg]:
    """(m, n) with exp(x) = m * 2**n, for a clamped x."""
    n, r = reduced(x)
    return fma(polynomial(r, EXP), r, 1), n


def exp(x: Reg) -> Reg:
    m, n = _exp_parts(clamped(x))
    # A masked softmax has many zeros, and underflowing to them is 12 times as slow on Ice Lake.
    return scale(select(x < -saturation(x), 0, m), n)


def sigmoid(x: Reg) -> Reg:
    # Not 1 / (1 + exp(-x)), which overflows while the result is still a subnormal.
    small = scale(*_exp_parts(at_least(-fabs(x), -saturation(x))))
    return select(x < 0, small, 1) / (small + 1)


def expm1(x: Reg) -> Reg:
    bounded = at_most(at_least(x, -40), by_width(x, 89.0, 710.0))
    _, r = reduced(bounded)
    # Halved and doubled, since 2**n overflows a little before the result does.
    _, whole = nearest_multiple(bounded, math.log(2))
    half = (bits_of(whole) - (1 << fraction_bits(x))).bitcast(x.dtype)
    result = fma(half, expm1_near_zero(r), half - 0.5) * 2
    return select(fabs(x) < 2.0**-60, x, result)


def _damped_expm1(x: Reg) -> Reg:
    """expm1 of a moderate x, for results that feel its error less the further x is from 0."""
    n, whole = nearest_multiple(x, math.log(2))
    return fma(whole, expm1_near_zero(fma(n, -math.log(2), x)), whole - 1)


def tanh(x: Reg) -> Reg:
    size = at_most(fabs(x), by_width(x, 10.0, 20.0))
    grown = _damped_expm1(size + size)
    return copysign(grown / (grown + 2), x)


def erf(x: Reg) -> Reg:
    size = at_most(fabs(x), by_width(x, 4.0, 6.0))
    return copysign(_damped_expm1(fma(size, polynomial(size, ERF), -size)), x)


def _half_exp(size: Reg) -> Reg:
    n, r = reduced(at_most(size, saturation(size)))
    return scale(expm1_near_zero(r) + 1, n - 1)


def cosh(x: Reg) -> Reg:
    half = _half_exp(fabs(x))
    return half + 0.25 / half


def sinh(x: Reg) -> Reg:
    size = fabs(x)
    bounded = at_most(size, saturation(x))
    (_, r), (_, whole) = reduced(bounded), nearest_multiple(bounded, math.log(2))
    grown = fma(whole, expm1_near_zero(r), whole - 1)
    moderate = (grown + grown / (grown + 1)) * 0.5
    return copysign(select(size < 20, moderate, _half_exp(size)), x)
