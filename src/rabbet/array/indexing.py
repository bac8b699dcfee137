"""Reading parts of arrays."""

from typing import Any

from rabbet.array.convert import as_value, host_data
from rabbet.array.core import Array, wrap, wrap_from
from rabbet.array.manipulation import along, taken
from rabbet.array.selection import checked, entries_of, select
from rabbet.base import dtypes
from rabbet.base.errors import BoundsError, ShapeError
from rabbet.graph.values import Const, Value
from rabbet.primitives.indexing import picked_along

_BASIC = frozenset({int, slice, type(None), type(...)})


def basic_view(data: Any, key: Any) -> Any:
    """NumPy's view for a key without arrays, or None. The long way words any error."""
    parts = key if type(key) is tuple else (key,)
    if not _BASIC.issuperset(map(type, parts)):
        return None
    try:
        return data[parts if ... in parts else (*parts, ...)]
    except (IndexError, TypeError, ValueError):
        return None


def get_item(x: Array, key: Any) -> Array:
    data = host_data(x)
    view = None if data is None else basic_view(data, key)
    if view is not None:
        # A view would keep the whole array from being updated in place, or freed.
        result = wrap(Const(view.copy() if 4 * view.size <= data.size else view))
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


def take(x: Any, indices: Any, /, axis: Any = None) -> Array:
    """The elements at some indices along an axis, or of the flattened array."""
    value, axis = along(as_value(x), axis)
    return wrap(taken(value, checked(_integers("take", indices), value.shape[axis], axis), axis))


def take_along_axis(x: Any, indices: Any, /, axis: Any = -1) -> Array:
    """From each row along an axis, the elements at that row's own indices."""
    (value, axis), index = along(as_value(x), axis), _integers("take_along_axis", indices)
    if index.ndim != value.ndim:
        raise ShapeError(
            f"take_along_axis: the array has shape {value.shape}, so the indices need "
            f"{value.ndim} axes, not shape {index.shape}"
        )
    return wrap(picked_along(value, checked(index, value.shape[axis], axis), axis))
