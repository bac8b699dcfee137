"""The logarithm of the gamma function, and its first two derivatives.

Each is computed at 1 + u, for a u that is exact: x - 1, or x itself where that is small, or -x for
the reflection formula. Up to 5 that is a polynomial in a ratio that takes the nearest pole far
away, times the function's zeros; beyond, an asymptotic series.
"""

import math

from rabbet.kernels.ir import Reg
from rabbet.kernels.math import coefficients as fitted
from rabbet.kernels.math.floats import (
    at_most,
    fabs,
    fma,
    pieces,
    polynomial,
    seldom,
    select,
    split,
    unary,
)
from rabbet.kernels.math.logarithms import log

_DIGAMMA_ROOT_LESS_1 = "0.461632144968362341262659542325721328468196204"
_STIRLING = (math.log(2 * math.pi) + 1) / 2


def _less_one(x: Reg, least: float) -> Reg:
    return select(x < least, fabs(x), x - 1)


def _past_whole(x: Reg) -> Reg:
    """From the nearest whole number: exact, and 0 for an infinity."""
    return select(fabs(x) < math.inf, x - unary("rint", x), 0)


def _pi_cot_pi(r: Reg) -> Reg:
    return fma(r, polynomial(r * r, fitted.COTPI), 1 / r)


def gammaln(x: Reg) -> Reg:
    u = _less_one(x, 0.5)
    near = fma(u, u, -u) * polynomial((u - 1) / (u + 3), fitted.LOG_FACTORIAL)
    # One logarithm serves a small x, and Stirling's series, which needs it less 1.
    m, e = split(u)
    f = m - 1
    log_m = fma(f * f, polynomial(f, fitted.LOG), f)
    less_1, inverse = fma(e, math.log(2), -1) + log_m, 1 / u
    rest = fma(inverse, polynomial(inverse * inverse, fitted.STIRLING), fma(less_1, 0.5, _STIRLING))
    log_factorial = select(u > 5, fma(u, less_1, rest), near)

    def reflected() -> Reg:
        r = fabs(_past_whole(x))
        sine = fma(r, r * r * polynomial(r * r, fitted.SINPI), r)
        return select(r.eq(0), math.inf, -log(sine) - log_factorial)

    small = log_factorial - fma(e, math.log(2), log_m)
    return seldom(x < 0, reflected, select(x < 0.5, small, log_factorial))


def digamma(x: Reg) -> Reg:
    u = _less_one(x, 1)
    root, root_low = pieces(_DIGAMMA_ROOT_LESS_1, x.dtype)
    factor = polynomial((u - 1.5) / (u + 3.5), fitted.DIGAMMA)
    near = fma(u - root, factor, factor * -root_low)
    inverse = 1 / u
    series = fma(inverse, polynomial(inverse * inverse, fitted.DIGAMMA_TAIL), 0.5)
    above = select(u > 5, fma(inverse, series, log(u)), near)

    def reflected() -> Reg:
        r = _past_whole(x)
        return select(r.eq(0) & (x < 0), math.nan, above - _pi_cot_pi(select(x < 0, r, x)))

    return seldom(x <= 0, reflected, select(x < 1, above - inverse, above))


def trigamma(x: Reg) -> Reg:
    u = _less_one(x, 1)
    bounded, inverse = at_most(u, 2.0**60), 1 / (u + 0.5)
    above = fma(polynomial((bounded - 3) / (bounded + 3), fitted.TRIGAMMA), inverse, inverse)

    def reflected() -> Reg:
        r = _past_whole(x)
        return _with_inverse_square(r, _cosecant_excess(r) - above)

    return seldom(x < 0, reflected, select(x < 1, _with_inverse_square(x, above), above))


def _cosecant_excess(r: Reg) -> Reg:
    """(pi / sin(pi r))**2 - 1 / r**2, which is pi**2 + (pi cot(pi r))**2 less that pole."""
    p = polynomial(r * r, fitted.COTPI)
    return fma(r * p, r * p, fma(p, 2, math.pi**2))


def _with_inverse_square(x: Reg, rest: Reg) -> Reg:
    inverse = 1 / x
    return fma(inverse, inverse, rest)
