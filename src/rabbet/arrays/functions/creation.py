"""Making arrays."""

import math
from typing import Any

import numpy as np

from rabbet.arrays import capsules
from rabbet.arrays.convert import (
    as_value,
    as_value_of,
    concrete,
    default_dtype,
    dtype_of,
    fits,
    inexact,
    is_named,
    promoted,
    strong,
)
from rabbet.arrays.core import Array, wrap, wrap_from
from rabbet.arrays.devices import CPU, as_device, created, device_of, placed
from rabbet.arrays.fast_path import fast
from rabbet.arrays.interchange import DLPACK_CPU
from rabbet.arrays.selection import counting
from rabbet.base import dtypes
from rabbet.base.arguments import as_int, as_shape, as_size
from rabbet.base.dtypes import OF_PYTHON, DType
from rabbet.base.errors import DTypeError, RangeError, ShapeError
from rabbet.base.memory import too_large
from rabbet.base.sizes import Shape, greatest, steps_in
from rabbet.graph.builder import thread
from rabbet.graph.values import Const, Value
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives.linalg import above_diagonal
from rabbet.primitives.pointwise import astype, where


def asarray(
    obj: Any, /, dtype: Any = None, *, device: Any = None, copy: bool | None = None
) -> Array:
    """An array from numbers, nested lists or another array.

    Another library's data is copied unless `copy=False`, which borrows it and never writes to it.
    A Rabbet array that needs no conversion is returned as it is, unless `copy=True`.
    """
    dtype = None if dtype is None else dtypes.as_dtype(dtype)
    if isinstance(obj, Array):
        value = as_value(obj)
        moves = device is not None and as_device(device) != device_of(value)
        if not moves and (dtype is None or dtype == value.dtype):
            return obj.copy() if copy or (value.type.weak and copy is None) else obj
    if copy is False:
        return wrap(_borrowed(obj, dtype, device))
    if dtype is None and type(obj) in OF_PYTHON:
        dtype = default_dtype(obj)
    value = strong(as_value(obj)) if dtype is None else as_value_of(obj, dtype)
    return wrap(value if device is None else placed(value, device))


def from_dlpack(x: Any, /, *, device: Any = None, copy: bool | None = None) -> Array:
    """An array that borrows another library's memory, and never writes to it."""
    if isinstance(x, Array):
        return asarray(x, device=device, copy=copy)
    if not hasattr(x, "__dlpack__"):
        raise AttributeError(f"from_dlpack: a {type(x).__name__} has no __dlpack__ method")
    on_host = tuple(x.__dlpack_device__()) == DLPACK_CPU
    data = capsules.imported(x) if on_host else capsules.imported(x, device="cpu", copy=copy)
    if copy is None and device in (None, CPU):
        return wrap(Const(data)) if data.flags.aligned else asarray(data)
    return asarray(data, device=device, copy=copy)


def together(*operands: Any) -> list[Array]:
    """`asarray` of each. What is no Rabbet array yet goes to the device of those that are."""
    devices = [x.device for x in operands if isinstance(x, Array) and x.device != CPU]
    device = devices[0] if devices else None
    return [asarray(x, device=None if isinstance(x, Array) else device) for x in operands]


def _borrowed(obj: Any, dtype: DType | None, device: Any) -> Value:
    if not isinstance(obj, Array) and as_device(device) == CPU:
        data = np.asarray(obj, copy=False)
        if data.dtype == (dtype_of(data) if dtype is None else dtype) and data.flags.aligned:
            # A view does not own its memory, so nothing will ever write to it.
            return Const(data.view(dtype_of(data)))
    raise ValueError(
        "asarray: copy=False, but this dtype, byte order, alignment or device needs a copy"
    )


def _dtype(dtype: Any, default: DType = dtypes.float64) -> DType:
    return default if dtype is None else dtypes.as_dtype(dtype)


def _filled(shape: Shape, fill: Any, dtype: Any, device: Any) -> Array:
    value = strong(as_value(fill) if dtype is None else as_value_of(fill, dtypes.as_dtype(dtype)))
    made = wrap(created(shapes.broadcast(value, shape=shape), device))
    made._is_slice = False  # No write to it was meant for another array.
    return made


@fast()
def full(shape: Any, fill_value: Any, dtype: Any = None, *, device: Any = None) -> Array:
    """An array of one value, by default in that value's dtype."""
    return _filled(as_shape(shape), fill_value, dtype, device)


@fast()
def zeros(shape: Any, dtype: Any = None, *, device: Any = None) -> Array:
    """An array of zeros, float64 by default."""
    return _filled(as_shape(shape), 0, _dtype(dtype), device)


@fast()
def ones(shape: Any, dtype: Any = None, *, device: Any = None) -> Array:
    """An array of ones, float64 by default."""
    return _filled(as_shape(shape), 1, _dtype(dtype), device)


def empty(shape: Any, dtype: Any = None, *, device: Any = None) -> Array:
    """An array to be assigned to. It holds zeros, so that every run gives the same bits."""
    return zeros(shape, dtype, device=device)


def full_like(x: Any, /, fill_value: Any, dtype: Any = None, *, device: Any = None) -> Array:
    """An array of one value, with the shape of x and by default its dtype and device."""
    like = as_value(x)
    device = device_of(like) if device is None else device
    return _filled(like.shape, fill_value, _dtype(dtype, like.dtype), device)


@fast()
def zeros_like(x: Any, /, dtype: Any = None, *, device: Any = None) -> Array:
    """Zeros with the shape of x, and by default its dtype and device."""
    return full_like(x, 0, dtype, device=device)


@fast()
def ones_like(x: Any, /, dtype: Any = None, *, device: Any = None) -> Array:
    """Ones with the shape of x, and by default its dtype and device."""
    return full_like(x, 1, dtype, device=device)


def empty_like(x: Any, /, dtype: Any = None, *, device: Any = None) -> Array:
    """`empty` with the shape of x, and by default its dtype and device."""
    return full_like(x, 0, dtype, device=device)


def _bound(number: Any, name: str) -> Any:
    """An argument of `arange` as a Python number or a named size."""
    if is_named(number):
        return as_size(number, name)
    if type(number) not in OF_PYTHON:
        remedy = "Count with Python numbers, as in `start + rb.arange(count)`."
        data = concrete(number, f"arange: the result's shape depends on {name}", remedy)
        number = data.item() if data.ndim == 0 else data
    if not isinstance(number, int | float):
        raise DTypeError(f"arange: {name} must be a real number, not {number!r}")
    return number


@fast()
def arange(
    start: Any, /, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: Any = None
) -> Array:
    """Numbers from `start` up to, but without, `stop`. With one argument, from 0 up to it."""
    start, stop = (0, start) if stop is None else (start, stop)
    start, stop, step = bounds = _bound(start, "start"), _bound(stop, "stop"), _bound(step, "step")
    if step == 0:
        raise ShapeError("arange: step must not be 0")
    if any(isinstance(n, float) for n in bounds):
        dtype = _dtype(dtype)
    elif all(is_named(n) or fits(n, dtypes.int64) for n in bounds):
        step, dtype = as_int(step, "step"), _dtype(dtype, dtypes.int64)
        count = steps_in(greatest(stop - start if step > 0 else start - stop, 0), abs(step))
        if count != 0 and dtype in dtypes.INTEGER and not is_named(start):
            as_value_of(start, dtype)  # it must fit, as in NumPy
        numbers = counting(start if is_named(start) else int(start), count, step)
        return wrap(placed(astype(numbers, dtype), device))
    else:
        dtype = _dtype(dtype, np.result_type(*map(np.asarray, bounds)))
    if any(map(is_named, bounds)) or not math.isfinite((stop - start) / step):
        raise ShapeError(f"arange: cannot count from {start} to {stop} by {step}")
    counted = dtypes.float64 if dtype == dtypes.bfloat16 else dtype
    try:
        data = thread.quietly(lambda: np.arange(start, stop, step, dtype=counted))
    except (MemoryError, ValueError):
        raise too_large((math.ceil((stop - start) / step),), dtype) from None
    except OverflowError:
        raise RangeError(f"arange: {start} to {stop} by {step} does not fit in {dtype}") from None
    return wrap(placed(astype(Const(data), dtype), device))


@fast()
def linspace(
    start: Any,
    stop: Any,
    /,
    num: Any = 50,
    *,
    dtype: Any = None,
    device: Any = None,
    endpoint: bool = True,
) -> Array:
    """`num` evenly spaced numbers from `start` to `stop`, which `endpoint=False` leaves out."""
    count = as_size(num, "num")
    first, last = map(inexact, promoted(start, stop, 0.0)[:2])
    shape = (count, *shapes.common_shape("linspace", first.shape, last.shape))
    places = shapes.positions(shape, 0)
    gaps = as_value_of(greatest(count - 1 if endpoint else count, 1), first.dtype)
    index, span = astype(places, first.dtype), last - first
    # A step that underflows to zero would lose a span of subnormals.
    result = where(ew.equal(span / gaps, 0), index / gaps * span, index * (span / gaps)) + first
    if endpoint:
        result = where(ew.equal(places, as_value(greatest(count - 1, 1))), last, result)
    dtype = _dtype(dtype, result.dtype)
    return wrap(
        placed(astype(ew.floor(result) if dtype in dtypes.INTEGER else result, dtype), device)
    )


def _offset(k: Any) -> Value:
    return as_value(as_size(k, "k", None))


@fast()
def eye(
    n_rows: Any, n_cols: Any = None, /, k: Any = 0, dtype: Any = None, *, device: Any = None
) -> Array:
    """A matrix with ones on diagonal `k` and zeros elsewhere, float64 by default."""
    rows = as_size(n_rows, "n_rows")
    columns = rows if n_cols is None else as_size(n_cols, "n_cols")
    wanted = shapes.reshaped(shapes.iota(size=rows) + _offset(k), (rows, 1))
    return wrap(placed(astype(ew.equal(wanted, shapes.iota(size=columns)), _dtype(dtype)), device))


def _triangle(name: str, x: Any, k: Any, lower: bool) -> Array:
    value = as_value(x)
    if value.ndim < 2:
        raise ShapeError(f"{name} needs at least two axes, not shape {value.shape}")
    height = above_diagonal(*value.shape[-2:])
    return wrap(where(height <= _offset(k) if lower else height >= _offset(k), value, 0))


@fast()
def tril(x: Any, /, k: Any = 0) -> Array:
    """Each matrix with zeros above diagonal `k`."""
    return _triangle("tril", x, k, lower=True)


@fast()
def triu(x: Any, /, k: Any = 0) -> Array:
    """Each matrix with zeros below diagonal `k`."""
    return _triangle("triu", x, k, lower=False)


def meshgrid(*arrays: Any, indexing: str = "xy") -> tuple[Array, ...]:
    """A grid of each vector's coordinates. "xy" exchanges the first two axes of "ij"."""
    if indexing not in ("xy", "ij"):
        raise ValueError(f'meshgrid: indexing must be "xy" or "ij", not {indexing!r}')
    values = [as_value(x) for x in arrays]
    axes = list(range(len(values)))
    if indexing == "xy":
        axes[:2] = axes[:2][::-1]
    shape = tuple(values[axis].type.size for axis in axes)
    return tuple(
        wrap_from(value, shapes.unreduced(value, [a for a in axes if a != axis], shape))
        for value, axis in zip(values, axes)
    )
