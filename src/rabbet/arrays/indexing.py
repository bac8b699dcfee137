"""Reading parts of arrays."""

from typing import Any

from rabbet.arrays import shortcuts
from rabbet.arrays.convert import as_value, host_data
from rabbet.arrays.core import Array, wrap, wrap_from
from rabbet.arrays.functions.manipulation import along, taken
from rabbet.arrays.selection import checked, entries_of, select
from rabbet.arrays.shortcuts import held, tried
from rabbet.base import dtypes
from rabbet.base.errors import BoundsError, ShapeError
from rabbet.graph.values import Value
from rabbet.primitives.indexing import picked_along

_BASIC = frozenset({int, slice, type(None), type(...)})


def basic_view(data: Any, key: Any) -> Any:
    """NumPy's view for a key without arrays, or None. The long way words any error."""
    try:
        if type(key) is not tuple:
            return data[key if key is ... else (key, ...)] if type(key) in _BASIC else None
        if _BASIC.issuperset(map(type, key)):
            return data[key if ... in key else (*key, ...)]
        return None
    except (IndexError, TypeError, ValueError):
        return None


def _advanced_key(data: Any, key: Any) -> Any:
    """NumPy's form of a key with arrays in it, or None."""
    if type(key) is not tuple:
        return shortcuts.indices(data, key)
    parts = list(key)
    for place, part in enumerate(key):
        if type(part) not in _BASIC:
            parts[place] = shortcuts.indices(data, part)
            if parts[place] is None:
                return None
    return None if _BASIC.issuperset(map(type, key)) else tuple(parts)


def _picked(data: Any, key: Any) -> Any:
    index = _advanced_key(data, key)
    try:
        picked = None if index is None else data[index]
    except (IndexError, TypeError, ValueError, MemoryError):
        return None
    # NumPy checks no index where the result is empty.
    return picked if picked is not None and picked.size else None


def get_item(x: Array, key: Any) -> Array:
    data = host_data(x)
    if data is not None and (view := basic_view(data, key)) is not None:
        # A view would keep the whole array from being updated in place, or freed.
        result = held(view.copy() if 4 * view.size <= data.size else view)
    elif data is not None and (picked := _picked(data, key)) is not None:
        return held(picked)
    else:
        value = as_value(x)
        selection = select(value.shape, entries_of(key))
        result = wrap_from(value, selection.read(value))
        if not selection.is_slice:
            return result
    result._is_slice = True
    return result


def _integers(name: str, indices: Any) -> Value:
    value = as_value(entries_of((indices,))[0])
    if value.dtype not in dtypes.INTEGER:
        raise BoundsError(f"{name}: indices must be integers, not {value.dtype}")
    return value


@tried(shortcuts.taken)
def take(x: Any, indices: Any, /, axis: Any = None) -> Array:
    """The elements at some indices along an axis, or of the flattened array."""
    value, axis = along(as_value(x), axis)
    return wrap(taken(value, checked(_integers("take", indices), value.shape[axis], axis), axis))


@tried(shortcuts.taken_along)
def take_along_axis(x: Any, indices: Any, /, axis: Any = -1) -> Array:
    """From each row along an axis, the elements at that row's own indices."""
    (value, axis), index = along(as_value(x), axis), _integers("take_along_axis", indices)
    if index.ndim != value.ndim:
        raise ShapeError(
            f"take_along_axis: the array has shape {value.shape}, so the indices need "
            f"{value.ndim} axes, not shape {index.shape}"
        )
    return wrap(picked_along(value, checked(index, value.shape[axis], axis), axis))
