"""Sums, means, extremes and their like. `axis` is one axis, several, or None for all."""

from typing import Any

from rabbet.arrays.convert import as_value, as_value_of, inexact
from rabbet.arrays.core import Array, wrap, wrap_from
from rabbet.arrays.fast_path import fast
from rabbet.arrays.functions.manipulation import along
from rabbet.base import dtypes
from rabbet.base.arguments import as_axes, as_axis
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import product
from rabbet.graph.values import Value
from rabbet.primitives import elementwise as ew
from rabbet.primitives import reductions as primitives
from rabbet.primitives import shapes
from rabbet.primitives.checks import require
from rabbet.primitives.pointwise import astype, where, widened


def sorted_axes(x: Value, axis: Any) -> tuple[int, ...]:
    return tuple(sorted(as_axes(axis, x.ndim)))


def reduced(result: Value, x: Value, axes: tuple[int, ...], keepdims: bool) -> Array:
    """A reduction's result, with the reduced axes back at size 1 if `keepdims`."""
    if keepdims:
        result = shapes.reshaped(
            result, tuple(1 if a in axes else n for a, n in enumerate(x.shape))
        )
    return wrap_from(x, result)


def _reduce(primitive: Any, x: Value, axis: Any, keepdims: bool) -> Array:
    axes = sorted_axes(x, axis)
    return reduced(primitive(x, axes=axes), x, axes, keepdims)


def _inhabited(name: str, x: Value, axis: Any) -> Value:
    """x, with a check at each call that no named size leaves these axes without elements."""
    axes = sorted_axes(x, axis)
    if not isinstance(count := product(x.shape[place] for place in axes), int):
        message = f"{name}: at this call's sizes, shape {x.shape} has no elements along axes {axes}"
        require(as_value(count) > 0, message=message, of_sizes=True)
    return x


def _summable(x: Any, dtype: Any) -> Value:
    value = as_value(x)
    if dtype is not None:
        return astype(value, dtypes.as_dtype(dtype))
    if value.dtype in dtypes.INEXACT:
        return value
    return astype(value, dtypes.uint64 if value.dtype in dtypes.UNSIGNED else dtypes.int64)


def _truth(x: Any) -> Value:
    return astype(as_value(x), dtypes.bool_)


def squared_magnitude(x: Value) -> Value:
    if x.dtype in dtypes.COMPLEX:
        return squared_magnitude(ew.real(x)) + squared_magnitude(ew.imag(x))
    return x * x


def root(x: Value) -> Value:
    """The square root of a sum of squares, with the subgradient 0 where that is 0."""
    return where(ew.equal(x, 0), 0, ew.sqrt(x))


@fast(any_size=True)
def sum(x: Any, /, axis: Any = None, *, dtype: Any = None, keepdims: bool = False) -> Array:
    """The sum. Narrow integers and bools give 64-bit integers unless a dtype is given."""
    return _reduce(primitives.reduce_sum, _summable(x, dtype), axis, keepdims)


@fast(any_size=True)
def prod(x: Any, /, axis: Any = None, *, dtype: Any = None, keepdims: bool = False) -> Array:
    """The product. Narrow integers and bools give 64-bit integers unless a dtype is given."""
    return _reduce(primitives.reduce_prod, _summable(x, dtype), axis, keepdims)


@fast(any_size=True)
def max(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    """The greatest element, or NaN if there is one. Ties share the gradient."""
    return _reduce(primitives.reduce_max, _inhabited("max", as_value(x), axis), axis, keepdims)


@fast(any_size=True)
def min(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    """The least element, or NaN if there is one. Ties share the gradient."""
    return _reduce(primitives.reduce_min, _inhabited("min", as_value(x), axis), axis, keepdims)


@fast(any_size=True)
def all(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    """Whether every element is nonzero."""
    return _reduce(primitives.reduce_prod, _truth(x), axis, keepdims)


@fast(any_size=True)
def any(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    """Whether some element is nonzero."""
    return _reduce(primitives.reduce_sum, _truth(x), axis, keepdims)


@fast(any_size=True)
def count_nonzero(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    """How many elements are nonzero."""
    return sum(_truth(x), axis, keepdims=keepdims)


def _count(x: Value, axes: tuple[int, ...], dtype: dtypes.DType) -> Value:
    return as_value_of(product(x.shape[axis] for axis in axes), dtype)


def _mean(x: Value, axes: tuple[int, ...]) -> Value:
    total = inexact(primitives.reduce_sum(x, axes=axes))
    return total / _count(x, axes, total.dtype)


@fast(any_size=True)
def mean(x: Any, /, axis: Any = None, *, dtype: Any = None, keepdims: bool = False) -> Array:
    """The mean; float64 for integers and bools."""
    value = inexact(as_value(x)) if dtype is None else _summable(x, dtype)
    axes = sorted_axes(value, axis)
    return reduced(astype(_mean(widened(value), axes), value.dtype), value, axes, keepdims)


def _correction(correction: Any, ddof: Any) -> Any:
    if ddof is not None and correction != 0:
        raise ValueError("ddof is another name for correction. Give only one of them.")
    return correction if ddof is None else ddof


def _spread(x: Any, axis: Any, correction: Any, keepdims: bool, finish: Any) -> Array:
    value = inexact(as_value(x))
    axes, data = sorted_axes(value, axis), widened(value)
    squares = squared_magnitude(data - shapes.unreduced(_mean(data, axes), axes, data.shape))
    freedom = _count(data, axes, dtypes.float64) - as_value_of(correction, dtypes.float64)
    divisor = astype(ew.maximum(freedom, 0), squares.dtype)
    result = finish(primitives.reduce_sum(squares, axes=axes) / divisor)
    return reduced(astype(result, dtypes.real_part(value.dtype)), value, axes, keepdims)


@fast(any_size=True)
def var(
    x: Any, /, axis: Any = None, *, correction: Any = 0.0, keepdims: bool = False, ddof: Any = None
) -> Array:
    """The variance, with the count less `correction`, or NumPy's `ddof`, as the divisor."""
    return _spread(x, axis, _correction(correction, ddof), keepdims, lambda variance: variance)


@fast(any_size=True)
def std(
    x: Any, /, axis: Any = None, *, correction: Any = 0.0, keepdims: bool = False, ddof: Any = None
) -> Array:
    """The standard deviation: the square root of `var`."""
    return _spread(x, axis, _correction(correction, ddof), keepdims, root)


def _position(primitive: Any, x: Any, axis: Any, keepdims: bool) -> Array:
    value = _inhabited(primitive.name, as_value(x), axis)
    searched, place = along(value, axis)
    return reduced(primitive(searched, axis=place), value, sorted_axes(value, axis), keepdims)


@fast(any_size=True)
def argmax(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    """The position of the first greatest element, or of the first NaN."""
    return _position(primitives.argmax, x, axis, keepdims)


@fast(any_size=True)
def argmin(x: Any, /, axis: Any = None, *, keepdims: bool = False) -> Array:
    """The position of the first least element, or of the first NaN."""
    return _position(primitives.argmin, x, axis, keepdims)


def _running(primitive: Any, x: Value, axis: Any, initial: int | None) -> Array:
    if axis is None and x.ndim > 1:
        raise ShapeError(f"{primitive} needs an axis for an array of shape {x.shape}")
    x = shapes.reshaped(x, x.shape or (1,))
    axis = 0 if axis is None else as_axis(axis, x.ndim)
    result = primitive(x, axis=axis, reverse=False)
    if initial is not None:
        first = shapes.full(shapes.resized(x.shape, axis, 1), initial, x.dtype)
        result = shapes.concat(first, result, axis=axis)
    return wrap(result)


@fast(any_size=True)
def cumulative_sum(
    x: Any, /, axis: Any = None, *, dtype: Any = None, include_initial: bool = False
) -> Array:
    """The running sum along an axis, after a 0 if `include_initial`."""
    initial = 0 if include_initial else None
    return _running(primitives.cumulative_sum, _summable(x, dtype), axis, initial)


def cumulative_prod(
    x: Any, /, axis: Any = None, *, dtype: Any = None, include_initial: bool = False
) -> Array:
    """The running product along an axis, after a 1 if `include_initial`."""
    initial = 1 if include_initial else None
    return _running(primitives.cumulative_prod, _summable(x, dtype), axis, initial)
