"""Special functions of real numbers, with SciPy's names.

Results have their operands' floating dtype, and integers give float64. Outside a function's domain
the result is NaN.
"""

import math
from collections.abc import Callable
from typing import Any

from rabbet.arrays.convert import inexact, promoted, strong
from rabbet.arrays.core import Array, wrap
from rabbet.arrays.fast_path import fast
from rabbet.arrays.functions.reductions import reduced, sorted_axes
from rabbet.base import dtypes
from rabbet.base.arguments import as_int
from rabbet.base.errors import DTypeError, RangeError
from rabbet.graph.values import Value
from rabbet.primitives import elementwise as ew
from rabbet.primitives import neural, shapes
from rabbet.primitives import special as primitives
from rabbet.primitives.incomplete_gamma import STIRLING_FROM, incomplete_gamma, stirling_rest
from rabbet.primitives.pointwise import astype, chain, where, widened
from rabbet.primitives.reductions import reduce_max, reduce_sum

__all__ = [
    "betaln",
    "digamma",
    "entr",
    "erf",
    "erfc",
    "erfcinv",
    "erfcx",
    "erfinv",
    "expit",
    "gammainc",
    "gammaincc",
    "gammaln",
    "log_expit",
    "log_ndtr",
    "logit",
    "logsumexp",
    "ndtr",
    "ndtri",
    "polygamma",
    "xlog1py",
    "xlogy",
]

_HIGHEST_ORDER = 100


def _real(name: str, *operands: Any) -> list[Value]:
    """In one floating dtype, and of one shape."""
    values = [inexact(strong(x)) for x in promoted(*operands)]
    if values[0].dtype in dtypes.COMPLEX:
        raise DTypeError(f"special.{name} takes real numbers, not {values[0].dtype}")
    shape = shapes.common_shape(name, *[x.shape for x in values])
    return [shapes.broadcast_to(x, shape) for x in values]


def _in_single(name: str, body: Callable[..., Value], *operands: Any) -> Array:
    """Half types are computed in float32, and rounded once."""
    values = _real(name, *operands)
    return wrap(astype(body(*map(widened, values)), values[0].dtype))


def _in_double(name: str, body: Callable[..., Value], *operands: Any) -> Array:
    values = _real(name, *operands)
    return wrap(astype(body(*[astype(x, dtypes.float64) for x in values]), values[0].dtype))


def _of_one(name: str, body: Callable[[Value], Value], doc: str) -> Callable[[Any], Array]:
    def function(x: Any, /) -> Array:
        return _in_single(name, body, x)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return fast(any_size=True)(function)


def _logit(p: Value) -> Value:
    """From the lesser of p and 1 - p, which is exact, so that nothing cancels near 1/2."""
    upper = p > 0.5
    least = where(upper, 1 - p, p)
    size = where(
        least < 2.0**-14, ew.log1p(-least) - ew.log(least), ew.log1p((1 - 2 * least) / least)
    )
    return where(upper, size, 0 - size)


def _times(x: Value, logarithm: Value, y: Value) -> Value:
    return where(ew.isnan(y), y, chain(x, logarithm))


def _entr(x: Value) -> Value:
    return where(x < 0, -math.inf, 0 - chain(x, ew.log(x)))


erf = _of_one("erf", ew.erf, "The error function.")
erfc = _of_one("erfc", primitives.erfc, "`1 - erf(x)`, accurate in the right tail.")
erfcx = _of_one("erfcx", primitives.erfcx, "`exp(x**2) * erfc(x)`, which does not underflow.")
erfinv = _of_one("erfinv", primitives.erfinv, "The inverse of `erf`.")
erfcinv = _of_one("erfcinv", primitives.erfcinv, "The inverse of `erfc`.")
ndtr = _of_one("ndtr", primitives.ndtr, "The chance that a standard normal number is below x.")
log_ndtr = _of_one("log_ndtr", primitives.log_ndtr, "`log(ndtr(x))`, accurate in both tails.")
ndtri = _of_one("ndtri", primitives.ndtri, "The inverse of `ndtr`.")
gammaln = _of_one("gammaln", primitives.gammaln, "The logarithm of the gamma function's magnitude.")
digamma = _of_one("digamma", primitives.digamma, "The derivative of `gammaln`.")
expit = _of_one("expit", ew.sigmoid, "The logistic sigmoid, `1 / (1 + exp(-x))`.")
log_expit = _of_one(
    "log_expit", lambda x: -neural.softplus(-x), "`log(expit(x))`, accurate in both tails."
)
logit = _of_one("logit", _logit, "`log(x / (1 - x))`, the inverse of `expit`.")
entr = _of_one("entr", _entr, "`-x * log(x)`; 0 at 0, and minus infinity below.")


def polygamma(n: Any, x: Any, /) -> Array:
    """The nth derivative of `digamma`, for one integer n from 0 to 100."""
    order = as_int(n, "n", 0)
    if order > _HIGHEST_ORDER:
        raise RangeError(f"polygamma: n is at most {_HIGHEST_ORDER}, not {order}")
    if order < 2:
        return _in_single("polygamma", (primitives.digamma, primitives.trigamma)[order], x)
    return _in_single("polygamma", lambda x: primitives.polygamma(x, n=order), x)


@fast(any_size=True)
def xlogy(x: Any, y: Any, /) -> Array:
    """`x * log(y)`, which is 0 where x is 0 unless y is NaN."""
    return _in_single("xlogy", lambda x, y: _times(x, ew.log(y), y), x, y)


@fast(any_size=True)
def xlog1py(x: Any, y: Any, /) -> Array:
    """`x * log1p(y)`, which is 0 where x is 0 unless y is NaN."""
    return _in_single("xlog1py", lambda x, y: _times(x, ew.log1p(y), y), x, y)


def _betaln(a: Value, b: Value) -> Value:
    """Where one is large, its two Stirling series are subtracted term by term."""
    small, large = where(a < b, a, b), where(a < b, b, a)
    total = small + large
    series = (0.5 - large) * ew.log1p(small / large) + small * (1 - ew.log(total))
    series = series + (stirling_rest(large) - stirling_rest(total))
    plain = primitives.gammaln(large) - primitives.gammaln(total)
    far = (large > STIRLING_FROM) & (small > 0)
    return where(
        far & ew.isinf(large), -math.inf, primitives.gammaln(small) + where(far, series, plain)
    )


@fast(any_size=True)
def betaln(a: Any, b: Any, /) -> Array:
    """`gammaln(a) + gammaln(b) - gammaln(a + b)`, accurate where one is far the greater."""
    return _in_double("betaln", _betaln, a, b)


def gammainc(a: Any, x: Any, /) -> Array:
    """The regularised lower incomplete gamma function. Both operands have gradients."""
    return _in_double("gammainc", lambda a, x: incomplete_gamma(a, x, upper=False), a, x)


def gammaincc(a: Any, x: Any, /) -> Array:
    """`1 - gammainc(a, x)`, accurate in the right tail."""
    return _in_double("gammaincc", lambda a, x: incomplete_gamma(a, x, upper=True), a, x)


def logsumexp(a: Any, axis: Any = None, b: Any = None, keepdims: bool = False) -> Array:
    """`log(sum(b * exp(a)))` without overflow. Where b is 0, a is left out, even if it is NaN."""
    given, *weights = _real("logsumexp", a, *([] if b is None else [b]))
    x, axes = widened(given), sorted_axes(given, axis)
    if any(x.shape[place] == 0 for place in axes):
        return reduced(ew.log(reduce_sum(given, axes=axes)), given, axes, keepdims)
    counted = where(ew.equal(weights[0], 0), -math.inf, x) if weights else x
    peak = reduce_max(shapes.stop_gradient(counted), axes=axes)
    peak = where(ew.isfinite(peak), peak, 0)
    terms = ew.exp(x - shapes.unreduced(peak, axes, x.shape))
    terms = chain(widened(weights[0]), terms) if weights else terms
    result = ew.log(reduce_sum(terms, axes=axes)) + peak
    return reduced(astype(result, given.dtype), given, axes, keepdims)
