"""The norms of vectors and matrices. Each has the gradient zero at zero."""

import math
from typing import Any

from rabbet.arrays.convert import as_value, concrete, inexact
from rabbet.arrays.core import Array
from rabbet.arrays.fast_path import fast
from rabbet.arrays.functions.manipulation import moveaxis
from rabbet.arrays.functions.reductions import reduced, root, sorted_axes, squared_magnitude
from rabbet.base import dtypes
from rabbet.base.arguments import as_axes
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import product
from rabbet.graph.values import Value
from rabbet.primitives import elementwise as ew
from rabbet.primitives.linalg import svdvals
from rabbet.primitives.pointwise import astype, where, widened
from rabbet.primitives.reductions import reduce_max, reduce_min, reduce_sum


def _order(name: str, ord: Any) -> float:
    number = concrete(ord, f"{name}: the kind of norm depends on ord", "Make it a static argument.")
    if number.ndim or number.dtype not in dtypes.REAL:
        raise ValueError(f"{name}: ord must be a real number, not {ord!r}")
    return float(number)


def _extreme(x: Value, axes: tuple[int, ...], greatest: bool) -> Value:
    if not greatest:
        return reduce_min(x, axes=axes)
    # Of no magnitudes at all the greatest is 0, as their sum is.
    return (reduce_sum if product(x.shape[axis] for axis in axes) == 0 else reduce_max)(
        x, axes=axes
    )


def _norm(x: Value, axes: tuple[int, ...], order: float) -> Value:
    if order == 2:
        return root(reduce_sum(squared_magnitude(x), axes=axes))
    sizes = ew.abs_(x)
    if math.isinf(order):
        return _extreme(sizes, axes, order > 0)
    if order in (0, 1):
        terms = sizes if order else astype(ew.not_equal(sizes, 0), sizes.dtype)
        return reduce_sum(terms, axes=axes)
    return _power(reduce_sum(_power(sizes, order), axes=axes), 1 / order)


def _power(x: Value, exponent: float) -> Value:
    return where(ew.equal(x, 0), 0 if exponent > 0 else math.inf, ew.power(x, exponent))


@fast()
def vector_norm(x: Any, /, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Array:
    """`sum(abs(x) ** ord) ** (1 / ord)` over axes. 0 counts nonzeros; ±inf gives an extreme."""
    value = inexact(as_value(x))
    axes = sorted_axes(value, axis)
    result = _norm(widened(value), axes, _order("vector_norm", 2 if ord is None else ord))
    return reduced(astype(result, dtypes.real_part(value.dtype)), value, axes, keepdims)


def matrix_norm(x: Any, /, *, keepdims: bool = False, ord: Any = "fro") -> Array:
    """Each matrix's norm: "fro", "nuc", or by ±1, ±inf and ±2 an extreme of the columns' sums of
    magnitudes, of the rows' sums, and of the singular values.
    """
    value = inexact(as_value(x))
    if value.ndim < 2:
        raise ShapeError(f"matrix_norm needs matrices, not shape {value.shape}")
    a, (rows, columns) = widened(value), (value.ndim - 2, value.ndim - 1)
    order = "fro" if ord is None else ord if isinstance(ord, str) else _order("matrix_norm", ord)
    if order == "fro":
        result = _norm(a, (rows, columns), 2)
    elif order == "nuc":
        result = reduce_sum(svdvals(a), axes=(rows,))
    elif isinstance(order, str) or abs(order) not in (1, 2, math.inf):
        raise ValueError(f'matrix_norm: ord must be "fro", "nuc", ±1, ±2 or ±inf, not {ord!r}')
    elif abs(order) == 2:
        result = _extreme(svdvals(a), (rows,), order > 0)
    else:
        result = _extreme(_norm(a, (rows if abs(order) == 1 else columns,), 1), (rows,), order > 0)
    return reduced(astype(result, dtypes.real_part(value.dtype)), value, (rows, columns), keepdims)


def norm(x: Any, /, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    """NumPy's: `vector_norm` along one axis, and `matrix_norm` over two.

    With no axis it is over all that x has. With no `ord` either, those may be any number.
    """
    value = as_value(x)
    axes = as_axes(axis, value.ndim)
    if len(axes) == 1 or (ord is None and axis is None):
        if isinstance(ord, str):
            raise ValueError(f"norm: ord {ord!r} is for matrices, and needs two axes")
        return vector_norm(x, axis=axes, keepdims=keepdims, ord=ord)
    if len(axes) != 2:
        raise ShapeError(
            f"norm is over one axis or two, not over axes {axes} of shape {value.shape}"
        )
    result = matrix_norm(moveaxis(x, axes, (-2, -1)), ord=ord)
    return reduced(as_value(result), value, axes, keepdims)
