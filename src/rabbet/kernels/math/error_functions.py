"""erfc, the normal distribution, and their inverses. erf itself is with the exponentials.

A tail is exp(-x**2) times erfcx(x), which is smooth enough for one polynomial in x / (x + 3)
(after Shepherd and Laframboise, 1981). An inverse is a polynomial in log(1 - x**2) (Giles, 2012).
"""

import math

from rabbet.kernels.ir import Reg
from rabbet.kernels.math.coefficients import ERFCX, ERFINV, ERFINV_TAIL
from rabbet.kernels.math.exponentials import expm1_near_zero, reduced
from rabbet.kernels.math.floats import (
    at_most,
    by_width,
    copysign,
    fabs,
    fma,
    pieces,
    polynomial,
    scale,
    seldom,
    select,
    sqrt,
)
from rabbet.kernels.math.logarithms import log, log1p

_ROOT_2 = "1.41421356237309504880168872420969807856967188"


def _erfcx(size: Reg, low: Reg | float = 0.0) -> tuple[Reg, Reg]:
    """erfcx(size + low) as a sum of two floats, for a finite size that is not negative."""
    s = size / (size + 3)
    excess = s * polynomial(fma(s, 2, -1), ERFCX)
    inverse = 1 / (size + 0.5)
    y = (excess + 0.5) * inverse
    # The remainder of that division, in which neither sum has been rounded.
    remainder = fma(-y, size, 0.5) + fma(y, -0.5, excess)
    return y, fma(-y, low, remainder) * inverse


def _exp_of_product(a: Reg, b: Reg) -> tuple[Reg, Reg]:
    """(m, n) with exp(a b) = (1 + m) 2**n. Rounding a b first would cost a b ULP."""
    product = a * b
    n, r = reduced(product)
    return expm1_near_zero(r + fma(a, b, -product)), n


def _times_exp(factor: tuple[Reg, Reg], m: Reg, n: Reg) -> Reg:
    high, low = factor
    return scale(high + fma(high, m, fma(low, m, low)), n)


def _finite(size: Reg) -> Reg:
    return at_most(size, by_width(size, 3.4028234e38, 1.7976931348623157e308))


def _held(size: Reg) -> Reg:
    """Beyond this, exp(size**2) has overflowed and its inverse has rounded to zero."""
    return at_most(size, by_width(size, 10.5, 27.5))


def erfc(x: Reg) -> Reg:
    size = _held(fabs(x))
    tail = _times_exp(_erfcx(size), *_exp_of_product(size, -size))
    return select(x < 0, 2 - tail, tail)


def erfcx(x: Reg) -> Reg:
    high, low = _erfcx(_finite(fabs(x)))
    size = _held(fabs(x))
    m, n = _exp_of_product(size, size)
    whole = scale(m + 1, n + 1)
    lost = scale(m - (m + 1 - 1), at_most(n, 30) + 1)
    return select(x < 0, whole - (high + (low - lost)), select(x.eq(math.inf), 0, high + low))


def _normal_erfcx(size: Reg) -> tuple[Reg, Reg]:
    """erfcx(size / sqrt(2))."""
    root, root_low = (piece / 2 for piece in pieces(_ROOT_2, size.dtype))
    z = size * root
    return _erfcx(z, fma(size, root_low, fma(size, root, -z)))


def _normal_tail(size: Reg, factor: tuple[Reg, Reg]) -> Reg:
    size = at_most(size, by_width(size, 14.5, 39.0))
    m, n = _exp_of_product(size, size * -0.5)
    return _times_exp(factor, m, n - 1)


def ndtr(x: Reg) -> Reg:
    size = at_most(fabs(x), 39)
    tail = _normal_tail(size, _normal_erfcx(size))
    return select(x > 0, 1 - tail, tail)


def log_ndtr(x: Reg) -> Reg:
    size = _finite(fabs(x))
    high, low = factor = _normal_erfcx(size)
    left = fma(x * -0.5, x, log((high + low) * 0.5))
    return select(x > 0, log1p(-_normal_tail(size, factor)), left)


def _inverse(x: Reg, tail: Reg, gap: Reg, square: int = 1) -> Reg:
    """sqrt(square) erfinv(t), from x = sqrt(square) t, tail = 1 - |t| and gap = 1 - t**2."""
    w = -log(gap)

    def far() -> Reg:
        depth = -log(tail)
        rest = polynomial(1 / sqrt(sqrt(depth)) - 0.5, ERFINV_TAIL)
        return copysign(fma(rest, math.sqrt(square), sqrt(depth * square)), x)

    return seldom(w > 5, far, select(x.eq(0), x, fma(x, polynomial(w - 2, ERFINV), x)))


def erfinv(x: Reg) -> Reg:
    return _inverse(x, 1 - fabs(x), fma(-x, x, 1))


def _tail_and_gap(y: Reg) -> tuple[Reg, Reg]:
    tail = select(y > 1, 2 - y, y)
    return tail, fma(-tail, tail, tail + tail)


def erfcinv(y: Reg) -> Reg:
    return _inverse(1 - y, *_tail_and_gap(y))


def ndtri(p: Reg) -> Reg:
    y, (root, root_low) = p + p, pieces(_ROOT_2, p.dtype)
    t = y - 1
    lost = y - (t + 1)
    return _inverse(fma(t, root, fma(t, root_low, lost * root)), *_tail_and_gap(y), square=2)
