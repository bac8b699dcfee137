"""Reading parts of arrays."""

from typing import Any

import numpy as np

from rabbet.arrays.convert import as_value, host_data
from rabbet.arrays.core import Array, held, wrap, wrap_from
from rabbet.arrays.fast_path import REFUSALS, blame, fast
from rabbet.arrays.functions.manipulation import along, taken
from rabbet.arrays.selection import checked, entries_of, select
from rabbet.base import dtypes
from rabbet.base.errors import BoundsError, ShapeError
from rabbet.graph.values import Value
from rabbet.primitives.indexing import picked_along

_BASIC = frozenset({int, slice, type(None), type(...)})


def numpy_key(data: np.ndarray, key: Any) -> tuple[Any, bool] | None:
    """A key that means to NumPy what it means here, and whether it gives a view; or None.

    Keys change from call to call, and NumPy reads one for less than it costs to look up a recipe.
    """
    if type(key) is not tuple:
        if type(key) in _BASIC:
            return key if key is ... else (key, ...), True
        key = (key,)
    elif _BASIC.issuperset(map(type, key)):
        return key if ... in key else (*key, ...), True
    parts = list(key)
    for place, part in enumerate(key):
        if type(part) not in _BASIC:
            index = part if type(part) is np.ndarray else host_data(part)
            if index is None and type(part) is list and set(map(type, part)) == {int}:
                index = np.array(part)
            # NumPy would wrap a uint64 round to a negative index.
            if index is None or not index.ndim or not index.size or index.dtype.kind not in "ib":
                return None
            parts[place] = index
    return (tuple(parts), False) if data.size else None


def get_item(x: Array, key: Any) -> Array:
    data = host_data(x)
    if data is None or (found := numpy_key(data, key)) is None:
        return _selected(x, key)
    try:
        picked = data[found[0]]
    except REFUSALS as error:
        blame(error, _selected, x, key)
    if not found[1]:
        # NumPy checks no index where the result is empty.
        return held(picked) if picked.size else _selected(x, key)
    # A view would keep the whole array from being updated in place, or freed.
    result = held(picked.copy() if 4 * picked.size <= data.size else picked)
    result._is_slice = True
    return result


def _selected(x: Array, key: Any) -> Array:
    value = as_value(x)
    selection = select(value.shape, entries_of(key))
    result = wrap_from(value, selection.read(value))
    if selection.is_slice:
        result._is_slice = True
    return result


def _integers(name: str, indices: Any) -> Value:
    value = as_value(entries_of((indices,))[0])
    if value.dtype not in dtypes.INTEGER:
        raise BoundsError(f"{name}: indices must be integers, not {value.dtype}")
    return value


@fast(operands=("indices",))
def take(x: Any, indices: Any, /, axis: Any = None) -> Array:
    """The elements at some indices along an axis, or of the flattened array."""
    value, axis = along(as_value(x), axis)
    return wrap(taken(value, checked(_integers("take", indices), value.shape[axis], axis), axis))


@fast(operands=("indices",))
def take_along_axis(x: Any, indices: Any, /, axis: Any = -1) -> Array:
    """From each row along an axis, the elements at that row's own indices."""
    (value, axis), index = along(as_value(x), axis), _integers("take_along_axis", indices)
    if index.ndim != value.ndim:
        raise ShapeError(
            f"take_along_axis: the array has shape {value.shape}, so the indices need "
            f"{value.ndim} axes, not shape {index.shape}"
        )
    return wrap(picked_along(value, checked(index, value.shape[axis], axis), axis))
