"""The error and gamma functions according to mpmath."""

import functools
import math

import mpmath
import numpy as np
from scipy import special

import rabbet.special  # noqa: F401  It defines their primitives.


def _erfcx(x):
    if abs(x) > 1e10:  # where mpmath's erfc overflows
        return (1 - 1 / (2 * x * x)) / (x * mpmath.sqrt(mpmath.pi)) if x > 0 else mpmath.inf
    with mpmath.extraprec(70):
        return mpmath.erfc(x) * mpmath.exp(x * x)


def _erfc(x):
    return mpmath.erfc(x) if abs(x) < 50 else mpmath.mpf(2 * (x < 0))


def _log_ndtr(x):
    z = x / mpmath.sqrt(2)
    if x > 0:
        return mpmath.log1p(-_erfc(z) / 2) or -0.0
    return mpmath.log(_erfcx(-z) / 2) - z * z if x > -math.inf else x


def _erfcinv(y):
    """SciPy's answer, after Newton's method."""
    if not 0 < y < 2 or y == 1:
        return {0: math.inf, 1: 0.0, 2: -math.inf}.get(y, math.nan)
    if y > 1:
        return -_erfcinv(2 - y)
    x = mpmath.mpf(special.erfcinv(max(float(y), 1e-320)))
    with mpmath.extraprec(60):
        for _ in range(1 if y > 1e-300 else 5):
            scaled = _erfcx(x)
            x += (mpmath.log(scaled / y) - x * x) * scaled * mpmath.sqrt(mpmath.pi) / 2
    return x


def _erfinv(x):
    if abs(x) < 1e-12:
        return x * mpmath.sqrt(mpmath.pi) / 2
    return _erfcinv(mpmath.fsub(1, x, exact=True))


def _is_pole(x):
    return x <= 0 and x == mpmath.floor(x)


def polygamma(n, x):
    if _is_pole(x) or x == math.inf:
        return (-1) ** (n + 1) * (math.inf if x <= 0 else 0.0)
    if x > 0:
        return mpmath.psi(n, x)
    near = x - mpmath.nint(x)  # mpmath would count up from x
    return mpmath.psi(n, near) + (-1) ** n * (mpmath.psi(n, 1 - x) - mpmath.psi(n, 1 - near))


TRUTHS = {
    "erfc": _erfc,
    "erfcx": _erfcx,
    "ndtr": lambda x: _erfc(-x / mpmath.sqrt(2)) / 2,
    "log_ndtr": _log_ndtr,
    "erfinv": _erfinv,
    "erfcinv": _erfcinv,
    "ndtri": lambda p: -_erfcinv(2 * p) * mpmath.sqrt(2),
    "gammaln": lambda x: math.inf if _is_pole(x) else mpmath.loggamma(x).real,
    "digamma": lambda x: math.nan if _is_pole(x) else mpmath.extraprec(60)(mpmath.digamma)(x),
    "trigamma": functools.partial(polygamma, 1),
}
_OTHERS = {"tetragamma": functools.partial(polygamma, 2)}
# mpmath has no signed zero.
_AT_ZERO = {
    "erfinv": lambda x: x,
    "digamma": lambda x: math.copysign(math.inf, -math.copysign(1, x)),
}


@functools.cache
def _true_value(name, text):
    x = float.fromhex(text)
    if math.isnan(x) or (x == 0 and name in _AT_ZERO):
        return _AT_ZERO[name](x) if x == 0 else x
    with mpmath.workdps(25):
        return (TRUTHS | _OTHERS)[name](mpmath.mpf(x))


def oracle(name):
    return lambda x: np.array(
        [_true_value(name, n.hex()) for n in x.astype(float).tolist()], object
    )
