"""NumPy's functions for sampled curves: interpolation, integrals, filters and polynomials."""

from typing import Any

from rabbet.arrays.convert import as_value, promoted
from rabbet.arrays.core import Array, wrap
from rabbet.arrays.fast_path import fast
from rabbet.arrays.functions import elementwise as ew
from rabbet.arrays.functions.creation import asarray, linspace, together, zeros_like
from rabbet.arrays.functions.datatypes import result_type
from rabbet.arrays.functions.manipulation import concat, diff, moveaxis, taken
from rabbet.arrays.functions.sorting import argsort, searchsorted
from rabbet.base import dtypes
from rabbet.base.arguments import as_axis
from rabbet.base.dtypes import float64
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.base.sizes import at_most, greatest, least
from rabbet.primitives.checks import require
from rabbet.primitives.linalg import conjugated
from rabbet.primitives.pointwise import astype, where, widened
from rabbet.primitives.reductions import reduce_sum
from rabbet.primitives.shapes import positions


def logspace(
    start: Any,
    stop: Any,
    /,
    num: Any = 50,
    endpoint: bool = True,
    base: Any = 10.0,
    dtype: Any = None,
    *,
    device: Any = None,
) -> Array:
    """`base` to the powers that `linspace` gives."""
    powers = ew.pow(base, linspace(start, stop, num, endpoint=endpoint, device=device))
    return powers if dtype is None else powers.astype(dtype)


def _position(x: Any) -> Array:
    given = asarray(x)
    if given.dtype in dtypes.COMPLEX:
        raise DTypeError(f"interp: x and xp must be real, not {given.dtype}")
    return given.astype(float64)


def interp(
    x: Any, /, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Array:
    """At each x, the line through the points (xp, fp), in float64. xp must not fall.

    Outside them it is `left` and `right`, by default fp's ends. With a `period` it repeats.
    """
    x, knots, values = together(x, xp, fp)
    x, knots, values = _position(x), _position(knots), values.astype(result_type(values, float64))
    if (
        knots.ndim != 1
        or as_value(knots).shape in [(0,)]
        or as_value(knots).shape != as_value(values).shape
    ):
        raise ShapeError(
            f"interp: xp and fp must be vectors of one length, and not empty, but have shapes "
            f"{knots.shape} and {values.shape}"
        )
    if period is not None:
        period = abs(_position(period))
        require(as_value(period != 0), message="interp: period must not be zero")
        order = argsort(knots % period)
        x, knots, values = x % period, knots[order] % period, values[order]
        knots = concat([knots[-1:] - period, knots, knots[:1] + period])
        values = concat([values[-1:], values, values[:1]])
    require(
        as_value(~(knots[1:] < knots[:-1])), message="interp: xp must not fall. Sort the points."
    )
    after = searchsorted(knots, x, "right")
    first, second = ew.maximum(after - 1, 0), ew.minimum(after, knots.size - 1)
    (x0, x1), (y0, y1) = ((part[first], part[second]) for part in (knots, values))
    slope = (y1 - y0) / ew.where(x1 == x0, 1, x1 - x0)
    # Beside an infinite value the slope gives NaN from one end, or from both.
    result = slope * (x - x0) + y0
    result = ew.where(ew.isnan(result), slope * (x - x1) + y1, result)
    result = ew.where(ew.isnan(result) & ~ew.isnan(x) & ((x == x0) | (y0 == y1)), y0, result)
    result = ew.where(x < knots[0], values[0] if left is None else left, result)
    return ew.where(x > knots[-1], values[-1] if right is None else right, result)


def trapezoid(y: Any, /, x: Any = None, dx: Any = 1.0, axis: Any = -1) -> Array:
    """The integral along an axis by the trapezoidal rule, at the points x or at steps of dx."""
    values = asarray(y)
    if x is not None:
        values, points = together(values, x)
        dx = diff(
            points
            if points.ndim == 1
            else moveaxis(points, as_axis(axis, values.ndim) - values.ndim, -1)
        )
    heights = moveaxis(values, axis, -1)
    return (dx * (heights[..., 1:] + heights[..., :-1]) / 2.0).sum(-1)


def _vectors(name: str, a: Any, v: Any, mode: str) -> tuple[Array, Array]:
    if mode not in ("full", "same", "valid"):
        raise ValueError(f'{name}: mode must be "full", "same" or "valid", not {mode!r}')
    values = promoted(*together(a, v))
    if any(x.ndim > 1 or x.shape == (0,) for x in values):
        shapes = " and ".join(str(x.shape) for x in values)
        raise ShapeError(f"{name} needs two vectors that are not empty, not shapes {shapes}")
    return wrap(values[0]).ravel(), wrap(values[1]).ravel()


@fast(compiled=True)  # which keeps the products out of memory
def _convolved(signal: Array, taps: Array, mode: str, later: bool) -> Array:
    """Where "same" has no middle, it takes the `later` part if `taps` is the longer."""
    a, v = as_value(signal), as_value(taps)
    (n,), (m,) = a.shape, v.shape
    shorter, longer = least(n, m), greatest(n, m)
    start, count = {
        "full": (0, n + m - 1),
        "same": ((shorter - 1 + later * least(1, longer - n)) // 2, longer),
        "valid": (shorter - 1, longer - shorter + 1),
    }[mode]
    # The sum runs over the shorter, where that is known.
    (a, v), (n, m) = ((v, a), (m, n)) if at_most(n + 1, m) else ((a, v), (n, m))
    places = positions((count, m), 0) - positions((count, m), 1) + as_value(start)
    inside = (places >= 0) & (places < as_value(n))
    terms = widened(taken(a, where(inside, places, 0), 0)) * widened(v)
    return wrap(astype(reduce_sum(where(inside, terms, 0), axes=(1,)), a.dtype))


def convolve(a: Any, v: Any, /, mode: str = "full") -> Array:
    """The convolution of two vectors: at every overlap, the "same" length as the longer, or only
    where the shorter is "valid", wholly within it.
    """
    return _convolved(*_vectors("convolve", a, v, mode), mode, False)


def correlate(a: Any, v: Any, /, mode: str = "valid") -> Array:
    """The sums of `a[n + k] * conj(v[n])`, for the lags k that `convolve`'s modes keep."""
    signal, taps = _vectors("correlate", a, v, mode)
    return _convolved(signal, wrap(conjugated(as_value(taps[::-1]))), mode, True)


def polyval(p: Any, x: Any, /) -> Array:
    """The polynomial with coefficients p, of the highest power first, at x."""
    coefficients, points = together(p, x)
    result = zeros_like(points, result_type(coefficients, points))
    for coefficient in coefficients:
        result = result * points + coefficient
    return result
