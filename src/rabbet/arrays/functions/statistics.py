"""NumPy's statistics: weighted means, quantiles, covariances, counts, and skipping NaNs."""

import math
from collections.abc import Callable
from typing import Any

from rabbet.arrays.convert import as_value, concrete, inexact, promoted
from rabbet.arrays.core import Array, wrap
from rabbet.arrays.functions import elementwise as xp
from rabbet.arrays.functions import reductions
from rabbet.arrays.functions.assembly import atleast_2d
from rabbet.arrays.functions.creation import asarray, full, linspace, together, zeros
from rabbet.arrays.functions.datatypes import result_type
from rabbet.arrays.functions.manipulation import broadcast_to, concat, diff, expand_dims, moveaxis
from rabbet.arrays.functions.sorting import searchsorted, sort
from rabbet.arrays.indexing import take_along_axis
from rabbet.arrays.named import shown
from rabbet.base import dtypes
from rabbet.base.arguments import as_axes, as_int, as_size
from rabbet.base.dtypes import float64, int64
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.graph.interpreter import fold
from rabbet.primitives.checks import require
from rabbet.primitives.pointwise import widened

# Where between two neighbours each method of `quantile` lies, from the exact position.
_METHODS: dict[str, Callable[[Array], Array]] = {
    "linear": lambda position: position,
    "midpoint": lambda position: (xp.floor(position) + xp.ceil(position)) / 2,
    "lower": xp.floor,
    "higher": xp.ceil,
    "nearest": xp.round,
}


def _check(holds: Any, message: str) -> None:
    require(as_value(holds), message=message)


def _real(name: str, x: Any) -> Array:
    given = asarray(x)
    if given.dtype in dtypes.COMPLEX:
        raise DTypeError(f"{name} needs real numbers, not {given.dtype}")
    return given


def _wide(x: Array) -> Array:
    """Integers as float64, and the half types as float32."""
    return wrap(widened(inexact(as_value(x))))


def _narrowed(result: Array, x: Array) -> Array:
    return result.astype(x.dtype) if x.dtype in dtypes.HALF else result


def ptp(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    """The greatest element less the least."""
    return reductions.max(x, axis, keepdims=keepdims) - reductions.min(x, axis, keepdims=keepdims)


def average(
    x: Any,
    /,
    axis: Any = None,
    weights: Any = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    """The weighted mean, and if `returned` the weights' sum too.

    The weights have x's shape, or that of the axes. Weights that sum to zero raise ValueError.
    """
    given = asarray(x)
    axes = as_axes(axis, given.ndim)
    if weights is None:
        mean = given.mean(axes, keepdims=keepdims)
        total = asarray(math.prod(given.shape[place] for place in axes), mean.dtype)
    else:
        given, weights = together(given, weights)
        if as_value(weights).shape != as_value(given).shape:
            weights = _along_axes(weights, given, None if axis is None else axes)
        least = () if given.dtype in dtypes.INEXACT else (float64,)
        dtype = result_type(given, weights, *least)
        given, weights = _wide(given.astype(dtype)), _wide(weights.astype(dtype))
        total = weights.sum(axes, keepdims=keepdims)
        _check(total != 0, "average: the weights sum to zero")
        mean = ((given * weights).sum(axes, keepdims=keepdims) / total).astype(dtype)
    return (mean, broadcast_to(total.astype(mean.dtype), mean.shape)) if returned else mean


def _along_axes(weights: Array, x: Array, axes: tuple[int, ...] | None) -> Array:
    if axes is None or as_value(weights).shape != tuple(as_value(x).shape[a] for a in axes):
        raise ShapeError(
            f"average: weights of shape {weights.shape} fit neither shape {x.shape} "
            f"nor its axis {axes}"
        )
    return moveaxis(expand_dims(weights, range(len(axes), x.ndim)), range(len(axes)), axes)


def _neighbours(
    x: Array, axes: tuple[int, ...], shares: Array, method: str, skip_nans: bool
) -> tuple[Array, Array, Array]:
    """Along a last axis, for each share of the sorted elements: those on either side of it, and
    how far it lies from the first towards the second.
    """
    kept = [size for place, size in enumerate(x.shape) if place not in axes]
    length = math.prod(x.shape[place] for place in axes)
    rows = sort(moveaxis(x, axes, range(len(kept), x.ndim)).reshape([*kept, length]))
    if skip_nans:
        last = xp.maximum((~xp.isnan(rows)).sum(-1, keepdims=True) - 1, 0)
    else:
        last = full([1] * rows.ndim, length - 1)
    position = _METHODS[method](shares * last)
    below = xp.floor(position).astype(int64)
    low, high = (take_along_axis(rows, xp.minimum(below + step, last)) for step in (0, 1))
    if not skip_nans and x.dtype in dtypes.INEXACT:  # A NaN is sorted last.
        low = xp.where(xp.isnan(rows[..., -1:]), rows[..., -1:], low)
    return low, high, position - below


def _median(x: Any, axis: Any, keepdims: bool, skip_nans: bool) -> Array:
    given = asarray(x)
    axes = as_axes(axis, given.ndim)
    if 0 in as_value(given).shape:
        return given.mean(axes, keepdims=keepdims)
    low, high, share = _neighbours(given, axes, asarray([0.5]), "linear", skip_nans)
    low, high = _wide(low), _wide(high)
    middle = _narrowed(xp.where(share == 0, low, (low + high) / 2), given).squeeze(-1)
    return expand_dims(middle, axes) if keepdims else middle


def median(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    """The middle element, or the mean of the middle two; NaN if there is one."""
    return _median(x, axis, keepdims, skip_nans=False)


def nanmedian(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    """`median` of the elements that are not NaN."""
    return _median(x, axis, keepdims, skip_nans=True)


def _quantile(
    name: str, x: Any, q: Any, whole: int, axis: Any, method: str, keepdims: bool
) -> Array:
    if method not in _METHODS:
        raise ValueError(f"{name}: method must be one of {', '.join(_METHODS)}, not {method!r}")
    given, shares = (_real(name, part) for part in together(x, q))
    shares = shares.astype(float64) / whole
    axes = as_axes(axis, given.ndim)
    if 0 in [as_value(given).shape[place] for place in axes]:
        raise ShapeError(f"{name}: shape {given.shape} has no elements along axes {axes}")
    _check((shares >= 0) & (shares <= 1), f"{name}: q must be from 0 to {whole}")
    result, high, share = _neighbours(given, axes, shares.ravel(), method, name.startswith("nan"))
    if method in ("linear", "midpoint"):
        dtype = inexact(promoted(given, q)[0]).dtype
        gap = wrap(inexact(as_value(high))) - result
        low, high, gap, share = (_wide(part.astype(dtype)) for part in (result, high, gap, share))
        # From the nearer end, so that each end is met exactly.
        result = xp.where(share < 0.5, low + gap * share, high - gap * (1 - share)).astype(dtype)
    result = moveaxis(result, -1, 0)
    result = expand_dims(result, [place + 1 for place in axes]) if keepdims else result
    return result.reshape([*shares.shape, *result.shape[1:]])


def quantile(
    x: Any, /, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    """The value below which each share `q` of the elements lies. The axes of `q` come first.

    Between two elements it is "linear", their "midpoint", the "lower", "higher" or "nearest".
    """
    return _quantile("quantile", x, q, 1, axis, method, keepdims)


def percentile(
    x: Any, /, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    """`quantile`, with `q` in hundredths."""
    return _quantile("percentile", x, q, 100, axis, method, keepdims)


def nanquantile(
    x: Any, /, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    """`quantile` of the elements that are not NaN."""
    return _quantile("nanquantile", x, q, 1, axis, method, keepdims)


def nanpercentile(
    x: Any, /, q: Any, axis: Any = None, *, method: str = "linear", keepdims: bool = False
) -> Array:
    """`percentile` of the elements that are not NaN."""
    return _quantile("nanpercentile", x, q, 100, axis, method, keepdims)


def nansum(x: Any, /, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Array:
    """The sum of the elements that are not NaN."""
    return xp.where(xp.isnan(x), False, x).sum(axis, dtype, keepdims=keepdims)


def _known(x: Array, axis: Any, keepdims: bool) -> Array:
    """How many elements are not NaN."""
    return (~xp.isnan(x)).sum(axis, keepdims=keepdims).astype(dtypes.real_part(x.dtype))


def nanmean(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    """The mean of the elements that are not NaN."""
    wide = _wide(given := asarray(x))
    return _narrowed(nansum(wide, axis, keepdims=keepdims) / _known(wide, axis, keepdims), given)


def _variance(x: Array, axis: Any, ddof: Any, keepdims: bool) -> Array:
    gaps = xp.where(xp.isnan(x), 0, x - nanmean(x, axis, keepdims=True))
    squares = wrap(reductions.squared_magnitude(as_value(gaps))).sum(axis, keepdims=keepdims)
    freedom = _known(x, axis, keepdims) - asarray(ddof, squares.dtype)
    return xp.where(freedom > 0, squares / freedom, math.nan)


def nanvar(x: Any, /, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Array:
    """The variance of the elements that are not NaN, with their count less `ddof` as divisor."""
    given = asarray(x)
    return _narrowed(_variance(_wide(given), axis, ddof, keepdims), given)


def nanstd(x: Any, /, axis: Any = None, *, ddof: Any = 0, keepdims: bool = False) -> Array:
    """The square root of `nanvar`."""
    given = asarray(x)
    variance = as_value(_variance(_wide(given), axis, ddof, keepdims))
    return _narrowed(wrap(reductions.root(variance)), given)


def _extreme(function: Any, loser: float, x: Any, axis: Any, keepdims: bool) -> Array:
    given = asarray(x)
    if given.dtype not in dtypes.INEXACT:
        return function(given, axis, keepdims=keepdims)
    missing = xp.isnan(given)
    found = function(xp.where(missing, loser, given), axis, keepdims=keepdims)
    return xp.where(missing.all(axis, keepdims=keepdims), math.nan, found)


def nanmax(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    """The greatest element that is not NaN, or NaN if there is none."""
    return _extreme(reductions.max, -math.inf, x, axis, keepdims)


def nanmin(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    """The least element that is not NaN, or NaN if there is none."""
    return _extreme(reductions.min, math.inf, x, axis, keepdims)


def _variables(x: Any, rowvar: bool) -> Array:
    given = asarray(x)
    if given.ndim > 2:
        raise ShapeError(f"cov and corrcoef need vectors or matrices, not shape {given.shape}")
    return given.T if given.ndim == 2 and not rowvar else atleast_2d(given)


def cov(
    m: Any,
    /,
    y: Any = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: Any = None,
    *,
    dtype: Any = None,
) -> Array:
    """The covariances of the rows of m and y, or of their columns; float64 by default.

    The divisor is the number of observations less `ddof`, which is 1, or with `bias` 0.
    """
    rows = concat([_variables(x, rowvar) for x in together(m, *[y] * (y is not None))])
    rows = rows.astype(result_type(rows, float64) if dtype is None else dtype)
    gaps = _wide(rows) - _wide(rows).mean(1, keepdims=True)
    freedom = xp.maximum(
        rows.shape[1] - (int(not bias) if ddof is None else as_int(ddof, "ddof")), 0
    )
    matrix = _narrowed(gaps @ gaps.conj().T / freedom.astype(gaps.dtype), rows)
    return matrix.reshape(()) if as_value(matrix).shape == (1, 1) else matrix


def corrcoef(x: Any, /, y: Any = None, rowvar: bool = True, *, dtype: Any = None) -> Array:
    """Pearson's correlations of the variables that `cov` takes."""
    matrix = cov(x, y, rowvar, dtype=dtype)
    if not matrix.ndim:
        return matrix / matrix
    spread = xp.sqrt(matrix.diagonal().real)
    matrix = matrix / spread[:, None] / spread
    return xp.clip(matrix, -1, 1) if matrix.dtype in dtypes.FLOAT else matrix


def bincount(x: Any, /, weights: Any = None, minlength: Any = 0) -> Array:
    """How often each of 0, 1, 2 ... occurs in a vector, or the sum of its weights in float64.

    Under `jit` and `vmap` the result has just `minlength` elements, and a number beyond raises.
    """
    labels, length = asarray(x), shown(as_size(minlength, "minlength"))
    if labels.ndim != 1:
        raise ShapeError(f"bincount needs a vector, not shape {labels.shape}")
    if labels.dtype in dtypes.INEXACT and as_value(labels).shape != (0,):
        raise DTypeError(f"bincount needs integers, not {labels.dtype}")
    labels = labels.astype(int64)
    _check(labels >= 0, "bincount: a number is negative")
    if isinstance(length, int) and (not length or fold(as_value(labels)) is not None):
        remedy = "Give the number of bins as `minlength`."
        data = concrete(labels, "bincount: the result's shape depends on the values", remedy)
        length = max(length, int(data.max(initial=-1)) + 1)
    else:
        _check(
            labels < length,
            f"bincount: a number is not below minlength, {length}, which here fixes the shape",
        )
    if weights is None:
        return zeros(length, int64, device=labels.device).at[labels].add(1)
    return (
        zeros(length, device=labels.device)
        .at[labels]
        .add(_real("bincount", _matching("bincount", weights, labels)).astype(float64))
    )


def _matching(name: str, given: Any, x: Array) -> Array:
    weights = together(x, given)[1]
    if as_value(weights).shape != as_value(x).shape:
        raise ShapeError(f"{name}: the weights have shape {weights.shape}, and the data {x.shape}")
    return weights


def _even_edges(x: Array, count: int, ends: Any) -> Array:
    if ends is not None:
        low, high = (asarray(end, float64) for end in ends)
    elif as_value(x).shape == (0,):
        low, high = asarray(0.0), asarray(1.0)
    else:
        low, high = _wide(x.min()), _wide(x.max())
    valid = xp.isfinite(low) & xp.isfinite(high) & (low <= high)
    _check(
        valid, "histogram: the range, or else that of the data, must be finite and must not fall"
    )
    margin = (low == high).astype(low.dtype) / 2
    return linspace(
        low - margin, high + margin, count + 1, dtype=inexact(as_value(x)).dtype, device=x.device
    )


def histogram(
    x: Any, /, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Array, Array]:
    """The count, or the sum of weights, in each bin; and the edges. The last bin has both its own.

    `bins` is the edges, or a number of equal bins over `range`, which by default is the data's.
    """
    given = _real("histogram", x)
    data = given.ravel()
    if isinstance(bins, str) or not as_value(bins).ndim:
        edges = _even_edges(data, as_int(bins, "bins", 1), range)
    else:
        edges = together(given, bins)[1].copy()
    if edges.ndim != 1:
        raise ShapeError(f"histogram: the edges must be a vector, not of shape {edges.shape}")
    _check(edges[:-1] <= edges[1:], "histogram: the edges must not fall")
    # Two more bins take what lies below and beyond.
    places = xp.where(data == edges[-1], edges.size - 1, searchsorted(edges, data, "right"))
    terms = asarray(1) if weights is None else _matching("histogram", weights, given).ravel()
    wide = result_type(terms, float64) if terms.dtype in dtypes.INEXACT else terms.dtype
    sums = zeros(edges.size + 1, wide, device=data.device)
    counts = sums.at[places].add(terms)[1:-1].astype(terms.dtype)
    return (counts / diff(edges).astype(float64) / counts.sum() if density else counts), edges


def digitize(x: Any, /, bins: Any, right: bool = False) -> Array:
    """Each element's bin among rising or falling edges. With `right`, a bin has its upper edge."""
    data, edges = (_real("digitize", part) for part in together(x, bins))
    side = "left" if right else "right"
    upwards, downwards = searchsorted(edges, data, side), searchsorted(edges[::-1], data, side)
    rises, falls = (edges[:-1] <= edges[1:]).all(), (edges[:-1] >= edges[1:]).all()
    _check(rises | falls, "digitize: bins must only rise or only fall")
    return xp.where(rises, upwards, edges.size - downwards)
