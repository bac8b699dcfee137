"""Sorting, searching and sets. NaN sorts last, and equals nothing."""

from collections.abc import Callable
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from rabbet.arrays.convert import as_value, concrete, fits, host_data, promoted
from rabbet.arrays.core import Array, held, wrap
from rabbet.arrays.devices import device_of, placed
from rabbet.arrays.fast_path import fast
from rabbet.arrays.functions.manipulation import along, flat, stack, taken
from rabbet.arrays.indexing import take
from rabbet.base import dtypes
from rabbet.base.arguments import as_int, as_size
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import Dim, least, may_agree
from rabbet.graph.values import Const, Value
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives import sorting as primitives
from rabbet.primitives.agreement import conformed
from rabbet.primitives.indexing import picked_along
from rabbet.primitives.pointwise import astype

_WORTH_COMPILING = 4096  # elements of an eager `top_k`; NumPy takes about 0.1 ms for so many


def _ordered(primitive: Any, x: Any, axis: Any, descending: bool) -> Array:
    value, axis = along(as_value(x), axis)
    last = value.ndim - 1
    result = primitive(shapes.move_axis(value, axis, last), descending=bool(descending))
    return wrap(shapes.move_axis(result, last, axis))


@fast(any_size=True)
def sort(x: Any, /, axis: Any = -1, *, descending: bool = False, stable: bool = True) -> Array:
    """The elements in order along an axis. Equal ones keep their order, whatever `stable` is."""
    return _ordered(primitives.sort, x, axis, descending)


@fast(any_size=True)
def argsort(x: Any, /, axis: Any = -1, *, descending: bool = False, stable: bool = True) -> Array:
    """The indices that `sort` takes the elements from."""
    return _ordered(primitives.argsort, x, axis, descending)


class TopKResult(NamedTuple):
    values: Array
    indices: Array


def top_k(x: Any, k: Any, /, axis: Any = -1, *, mode: str = "largest") -> TopKResult:
    """The `k` largest elements along an axis, largest first, and their indices; or the "smallest".

    They are the first `k` of a sort: NaN is the largest, and equal elements keep their order.
    """
    if mode not in ("largest", "smallest"):
        raise ValueError(f'top_k: mode must be "largest" or "smallest", not {mode!r}')
    x = x if isinstance(x, Array) else wrap(as_value(x))
    data = host_data(x)
    is_large = data is not None and data.size >= _WORTH_COMPILING
    indices = (_top_by_kernel if is_large else _top_indices)(x, k, axis, mode == "largest")
    return TopKResult(_picked(x, indices, axis), indices)


def _from_top(x: Any, k: Any, axis: Any, find: Callable[[Value, Dim], Value]) -> Array:
    """The indices that `find` gives for rows and a count that they have."""
    (value, axis), count = along(as_value(x), axis), as_size(k, "k")
    last = value.ndim - 1

    def too_short() -> str:
        return f"top_k: k is {count}, but axis {axis} of shape {value.shape} is shorter"

    # Where only a call can tell, no more are taken than there are, and then the sizes must agree.
    available = least(count, value.shape[axis])
    if not may_agree(available, count):
        raise ShapeError(too_short())
    order = find(shapes.move_axis(value, axis, last), available)
    order = conformed(order, (*order.shape[:-1], count), too_short)
    return wrap(shapes.move_axis(order, last, axis))


@fast()
def _top_indices(x: Any, k: Any, axis: Any, descending: bool) -> Array:
    return _from_top(
        x, k, axis, lambda rows, k: primitives.arg_top_k(rows, k=k, descending=descending)
    )


def _top_by_kernel(x: Any, k: Any, axis: Any, descending: bool) -> Array:
    def find(rows: Value, count: Dim) -> Value:
        places = held(np.empty(as_int(count, "k"), bool))
        return as_value(_for_each_place(wrap(rows), places, descending))

    return _from_top(x, k, axis, find)


@fast(compiled=True)
def _for_each_place(rows: Array, places: Array, descending: bool) -> Array:
    """k comes as the size of `places`, so that one program serves every k."""
    (k,) = as_value(places).shape
    return wrap(primitives.arg_top_k(as_value(rows), k=k, descending=descending))


@fast()
def _picked(x: Any, indices: Array, axis: Any) -> Array:
    value, axis = along(as_value(x), axis)
    return wrap(picked_along(value, as_value(indices), axis))


def _unbounded(x: Any, other: Any) -> Any:
    """A Python int beyond the other operand's integer dtype as a number of its own width."""
    dtype = getattr(other, "dtype", None)
    if type(x) is int and dtype in dtypes.INTEGER and not fits(x, dtype):
        return np.asarray(x if -(2**63) <= x < 2**64 else float(x))
    return x


def searchsorted(x1: Any, x2: Any, /, side: str = "left", sorter: Any = None) -> Array:
    """Where each of x2 belongs in the sorted vector x1: before its equals, or after for "right"."""
    if side not in ("left", "right"):
        raise ValueError(f'searchsorted: side must be "left" or "right", not {side!r}')
    table, keys = promoted(x1, _unbounded(x2, x1))
    if table.ndim != 1:
        raise ShapeError(f"searchsorted: x1 must have one axis, not shape {table.shape}")
    if sorter is not None:
        if (shape := as_value(sorter).shape) != table.shape:
            raise ShapeError(f"searchsorted: x1 has shape {table.shape}, but sorter has {shape}")
        table = as_value(take(table, sorter))
    return wrap(primitives.searchsorted(table, keys, side=side))


def _among(keys: Value, table: Value) -> Value:
    table = primitives.sort(flat(table), descending=False)
    places = primitives.searchsorted(table, keys, side="left")
    # A key beyond the last lands on one more element, which also serves an empty table.
    padded = shapes.concat(table, shapes.full((1,), 0, table.dtype), axis=0)
    return ew.equal(taken(padded, places, 0), keys) & (places < as_value(table.shape[0]))


def isin(x1: Any, x2: Any, /, *, invert: bool = False) -> Array:
    """Whether each element of x1 equals some element of x2."""
    x1, x2 = _unbounded(x1, x2), _unbounded(x2, x1)
    keys, table = promoted(x1, x2)
    if keys.dtype == dtypes.float64 and {as_value(x).dtype for x in (x1, x2)} <= dtypes.INTEGER:
        # Signed integers and uint64 can be equal only below 2**63, where their bits agree.
        keys, table = (astype(as_value(x), dtypes.int64) for x in (x1, x2))
        found = _among(keys, table) & (keys >= 0)
    else:
        found = _among(keys, table)
    return wrap(~found if invert else found)


def _beside(x: Value, indices: np.ndarray) -> Array:
    return wrap(placed(Const(indices.astype(np.int64)), device_of(x)))


def nonzero(x: Any, /) -> tuple[Array, ...]:
    """For each axis, the indices of the nonzero elements. Under `jit` the shape is unknown."""
    value = as_value(x)
    if not value.ndim:
        raise ShapeError("nonzero needs at least one axis. Reshape the array to (1,).")
    remedy = (
        "Keep the shape with rb.where(mask, x, 0), count with rb.count_nonzero, or take a fixed "
        "number k of indices with `rb.argsort(x == 0)[:k]`."
    )
    mask = astype(value, dtypes.bool_)
    data = concrete(mask, "nonzero: the result's shape depends on the values", remedy)
    return tuple(_beside(value, indices) for indices in np.nonzero(data))


def flatnonzero(x: Any, /) -> Array:
    """`nonzero` of the flattened array."""
    return nonzero(flat(as_value(x)))[0]


def argwhere(x: Any, /) -> Array:
    """A row of indices for each nonzero element. Under `jit` the shape is unknown."""
    value = as_value(x)
    return stack(nonzero(value), 1) if value.ndim else flatnonzero(value)[:, None][:, :0].copy()


class UniqueAllResult(NamedTuple):
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCountsResult(NamedTuple):
    values: Array
    counts: Array


class UniqueInverseResult(NamedTuple):
    values: Array
    inverse_indices: Array


def _values_for(name: str, value: Value) -> np.ndarray:
    remedy = (
        "Keep the shape: take `s = rb.sort(x)`, mark new values with `s[1:] != s[:-1]` and choose "
        "with rb.where, or count labels with `rb.zeros(k).at[x].add(1)`."
    )
    return concrete(value, f"{name}: the result's shape depends on the values", remedy)


def _unique(name: str, x: Any) -> UniqueAllResult:
    value = as_value(x)
    data = _values_for(name, value)
    _, first, inverse, counts = np.unique_all(dtypes.widened(data))
    indices = [_beside(value, part) for part in (first, inverse.reshape(data.shape), counts)]
    return UniqueAllResult(wrap(taken(flat(value), as_value(indices[0]), 0)), *indices)


def unique_all(x: Any, /) -> UniqueAllResult:
    """The distinct values in order, where each is first, which each element is, and the counts."""
    return _unique("unique_all", x)


def unique_counts(x: Any, /) -> UniqueCountsResult:
    """The distinct values in order, and how often each occurs."""
    found = _unique("unique_counts", x)
    return UniqueCountsResult(found.values, found.counts)


def unique_inverse(x: Any, /) -> UniqueInverseResult:
    """The distinct values in order, and which of them each element is."""
    found = _unique("unique_inverse", x)
    return UniqueInverseResult(found.values, found.inverse_indices)


def unique_values(x: Any, /) -> Array:
    """The distinct values in order. Under `jit` the shape is unknown, as for all of `unique_*`."""
    return _unique("unique_values", x).values


def unique(
    x: Any,
    /,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
) -> Any:
    """NumPy's: the distinct values, or slices along an axis, and then the parts of `unique_all`
    that are asked for. All NaNs count as one unless `equal_nan` is false.
    """
    value = as_value(x)
    source, place = along(value, axis)
    data = dtypes.widened(_values_for("unique", value))
    _, *parts = np.unique(
        data, True, True, True, None if axis is None else place, equal_nan=equal_nan
    )
    indices = [_beside(value, part) for part in parts]
    distinct = wrap(taken(source, as_value(indices[0]), place))
    asked = list(compress(indices, (return_index, return_inverse, return_counts)))
    return (distinct, *asked) if asked else distinct
