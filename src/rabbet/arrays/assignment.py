"""Changing arrays: item assignment, in-place operators, `copyto` and `.at[]`."""

from typing import Any

import numpy as np

from rabbet.arrays.claims import exclusively, overwrite
from rabbet.arrays.convert import as_value, as_value_of, fits, host_data, kind_of, operand, strong
from rabbet.arrays.core import Array, wrap, wrap_from
from rabbet.arrays.devices import created, device_of, placed
from rabbet.arrays.fast_path import REFUSALS, blame
from rabbet.arrays.functions.datatypes import can_cast
from rabbet.arrays.handle import Absent, peek, read, write
from rabbet.arrays.indexing import numpy_key
from rabbet.arrays.lost_writes import check_aliases, check_held, check_target
from rabbet.arrays.selection import (
    Selection,
    axes_taken,
    check_mask,
    entries_of,
    is_mask,
    select,
    spare_axes,
)
from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.base.sizes import Shape, may_agree
from rabbet.graph.builder import thread
from rabbet.graph.values import Const, Value
from rabbet.primitives import pointwise, shapes
from rabbet.primitives.indexing import COMBINE, scatter, scatter_in_place


def _check_cast(name: str, source: DType, target: DType, casting: str) -> None:
    if not can_cast(source, target, casting):
        raise DTypeError(
            f"{name}: cannot cast {source} to {target} by the rule {casting!r}. Use astype."
        )


def _cast(name: str, source: Any, dtype: DType, casting: str) -> Value:
    """`source` in a dtype, if NumPy's rule allows; a Python number takes any width of its kind."""
    item = operand(source)
    given, weak = kind_of(item)
    adapts = weak and given != dtypes.bool_ and casting != "equiv"
    if not adapts or dtypes.kind_rank(given) > dtypes.kind_rank(dtype):
        _check_cast(name, given, dtype, casting)
    return as_value_of(item, dtype)


def _stretched(update: Value, shape: Shape) -> Value:
    """An update broadcast to its target; as in NumPy, it may have further leading axes of 1."""
    sizes = update.shape
    while len(sizes) > len(shape) and sizes[0] == 1:
        sizes = sizes[1:]
    pairs = zip(sizes[::-1], shape[::-1])
    if len(sizes) > len(shape) or not all(may_agree(a, b) or shapes.stretches(a) for a, b in pairs):
        raise ShapeError(
            f"cannot assign a value of shape {update.shape} to a part of shape {shape}"
        )
    return shapes.broadcast_to(shapes.reshaped(update, sizes), shape)


def _masked(x: Value, entries: list[Any], update: Value, mode: str) -> Value | None:
    """x updated by `where`, if the key is one mask and the update is the same all along it."""
    masks = [entry for entry in entries if is_mask(entry)]
    plain = [e for e in entries if e is ... or (isinstance(e, slice) and e == slice(None))]
    if len(masks) != 1 or len(plain) + 1 != len(entries):
        return None
    (mask,), spare = masks, spare_axes(entries, x.shape)
    before = entries[: [entry is mask for entry in entries].index(True)]
    axis = sum(spare if entry is ... else axes_taken(entry) for entry in before)
    check_mask(mask, x.shape, axis)
    after = x.shape[axis + mask.ndim :]
    varies = update.ndim > len(after) and update.shape[-len(after) - 1] != 1
    if varies or mask.shape != x.shape[axis : axis + mask.ndim]:
        return None
    update = _stretched(update, (*x.shape[:axis], 1, *after))
    update = shapes.reshaped(update, (*x.shape[:axis], *(1,) * mask.ndim, *after))
    chosen = shapes.reshaped(mask, (*mask.shape, *(1,) * len(after)))
    return pointwise.where(chosen, update if mode == "set" else COMBINE[mode](x, update), x)


def _written(x: Value, selection: Selection, update: Value, mode: str) -> Value:
    update = selection.arranged(_stretched(update, selection.shape))
    if selection.axes:
        update = scatter(
            selection.window(x), update, *selection.indices, axes=selection.axes, mode=mode
        )
    elif mode != "set":
        update = COMBINE[mode](selection.window(x), update)
    if not selection.is_whole:
        whole = shapes.reshaped(x, selection.source)
        update = shapes.update_slice(whole, update, starts=selection.starts, steps=selection.steps)
    elif mode == "set" and not selection.axes:
        # The update alone may be a broadcast, or a view of borrowed memory.
        update = created(update, device_of(x))
    return shapes.reshaped(update, x.shape)


def _updated(x: Value, entries: list[Any], update: Value, mode: str) -> Value:
    update = placed(update, device_of(x))
    result = _masked(x, entries, update, mode)
    result = result or _written(x, select(x.shape, entries), update, mode)
    return shapes.identity(result) if result is update else result


def _set_in_place(data: np.ndarray, entries: list[Any], update: Const) -> bool:
    if any(
        isinstance(e, Value) and (is_mask(e) or device_of(e) != device_of(update)) for e in entries
    ):
        return False
    selection = select(data.shape, entries)
    new = _data(selection.arranged(_stretched(update, selection.shape)))
    window = _data(selection.window(Const(data)))
    if selection.axes:
        indices = map(_data, selection.indices)
        scatter_in_place(window, new, *indices, axes=selection.axes, mode="set")
    else:
        window[...] = new
    return True


def _data(value: Any) -> np.ndarray:
    return value.data


def _assign_selected(x: Array, key: Any, value: Any) -> None:
    update, entries = as_value_of(value, x.dtype), entries_of(key)
    on_host = isinstance(update, Const) and isinstance(update.data, np.ndarray)
    if not (on_host and overwrite(x, _set_in_place, entries, update)):
        check_aliases(x)
        exclusively([x], lambda: write(x, _updated(read(x), entries, update, "set")))


def _stored_in_place(data: np.ndarray, key: Any, update: Any) -> bool:
    """Hand NumPy an update that needs no cast. It checks the key and the shape before it writes."""
    if type(update) is np.ndarray:
        ready = data.dtype is update.dtype
    elif data.dtype.kind == "f":
        ready = abs(update) < 6e4
    else:
        ready = data.dtype.kind in "iu" and type(update) is int and fits(update, data.dtype)
    if not ready or (found := numpy_key(data, key)) is None:
        return False
    index, is_view = found
    # With arrays for a key, NumPy promises no order of writes, and may leave some unchecked.
    if not is_view and (len(index) > 1 or type(update) is np.ndarray):
        return False
    data[index] = update
    return True


def set_item(x: Array, key: Any, value: Any) -> None:
    update = value if type(value) in (int, float) else host_data(value)
    if update is None:
        value = as_value_of(value, x.dtype)
        update = value.data if type(value) is Const and type(value.data) is np.ndarray else None
    try:
        if update is not None and overwrite(x, _stored_in_place, key, update):
            return
    except REFUSALS as error:
        blame(error, _assign_selected, x, key, value)
    _assign_selected(x, key, value)


def copyto(dst: Array, src: Any, casting: str = "same_kind", where: Any = True) -> None:
    """Give `dst` the elements of `src`, broadcast and cast as by NumPy, in the places `where`.

    The result is the same for every layout, byte order, device and overlap. A Python number takes
    any width of its kind under every rule but "equiv", as in NumPy 2.4.
    """
    if not isinstance(dst, Array):
        raise DTypeError(f"copyto: dst must be a Rabbet array, not {type(dst).__name__}")
    first = check_target(dst)
    if casting == "no" and isinstance(src, np.ndarray) and not src.dtype.isnative:
        raise DTypeError(f"copyto: cannot cast {src.dtype} to {dst.dtype} by the rule 'no'")
    if type(dst._value) is Absent and dst._value.plan is not None and where is True:
        plan = dst._value.plan
        return plan.assign(dst, wrap(_cast("copyto", src, plan.dtype, casting)))
    can_cast(dst, dst.dtype, casting)
    update = _cast("copyto", src, dst.dtype, casting)
    if where is True:
        set_item(dst, ..., update)
    else:
        _assign_where(dst, _cast("copyto's where", where, dtypes.bool_, "safe"), update)
    if first:
        check_held(dst)


def _assign_where(x: Array, chosen: Value, update: Value) -> None:
    shape = peek(x).shape
    chosen, update = _stretched(chosen, shape), _stretched(placed(update, x.device), shape)
    exclusively([x], lambda: set_item(x, ..., pointwise.where(chosen, update, read(x))))


def combined_in_place(data: np.ndarray, ufunc: np.ufunc, right: Any) -> bool:
    """`data += right` or its like, unless NumPy would promote a half type by other rules."""
    dtype = data.dtype
    if type(right) is not np.ndarray:
        if dtype in dtypes.HALF:
            return False
    elif right.dtype is not dtype and (dtype in dtypes.HALF or right.dtype in dtypes.HALF):
        return False
    thread.quietly(ufunc, data, right, data)
    return True


def store(x: Array, result: Any, name: str) -> Array:
    """Finish an in-place operator. A weak array is a Python number, and so is only rebound."""
    if result is NotImplemented or peek(x).type.weak:
        return result
    value, shape = read(result), peek(x).shape
    _check_cast(f"in-place {name}", value.dtype, x.dtype, "same_kind")
    if value.shape != shape:
        raise ShapeError(
            f"in-place {name}: the result has shape {value.shape}, and the array has {shape}"
        )
    check_aliases(x)
    write(x, pointwise.astype(value, x.dtype))
    return x


class At:
    """`x.at`, waiting for its index."""

    def __init__(self, array: Array) -> None:
        self._array = array

    def __getitem__(self, key: Any) -> "Places":
        return Places(self._array, key)


class Places:
    """`x.at[key]`. Each method gives an updated copy of x; repeated indices apply in turn."""

    def __init__(self, array: Array, key: Any) -> None:
        self._array, self._key = array, key

    def _with(self, values: Any, mode: str) -> Array:
        x = strong(as_value(self._array))
        if mode == "set" or (isinstance(values, list | tuple) and x.dtype in dtypes.UNSIGNED):
            update = as_value_of(values, x.dtype)
        else:
            update = _cast(f"at[].{mode}", values, x.dtype, "same_kind")
        return wrap_from(x, _updated(x, entries_of(self._key), update, mode))

    def get(self) -> Array:
        """The elements themselves."""
        return wrap(shapes.identity(read(self._array[self._key])))

    def set(self, values: Any) -> Array:
        """The elements replaced. Of repeated indices the last wins."""
        return self._with(values, "set")

    def add(self, values: Any) -> Array:
        """The values added to the elements."""
        return self._with(values, "add")

    def multiply(self, values: Any) -> Array:
        """The elements multiplied by the values."""
        return self._with(values, "multiply")

    def min(self, values: Any) -> Array:
        """The lesser of each element and its values."""
        return self._with(values, "min")

    def max(self, values: Any) -> Array:
        """The greater of each element and its values."""
        return self._with(values, "max")
