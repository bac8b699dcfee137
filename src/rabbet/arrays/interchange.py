"""Arrays leaving Rabbet: NumPy, DLPack, the standard's namespace, and text."""

import functools
import sys
from typing import Any

import numpy as np

from rabbet.arrays import capsules
from rabbet.arrays.convert import as_value, concrete
from rabbet.arrays.devices import CPU, device_of
from rabbet.arrays.handle import Handle, peek
from rabbet.base import dtypes, upward
from rabbet.base.errors import StateError
from rabbet.base.memory import dense_copy
from rabbet.base.versions import note_loan, watched
from rabbet.graph.builder import thread, warn
from rabbet.graph.values import Const

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12", "2025.12")
DLPACK_CPU = (1, 0)
_DEFAULT_STREAM = 1  # as DLPack numbers CUDA's


def namespace(api_version: str | None) -> Any:
    if api_version is not None and api_version not in API_VERSIONS:
        raise ValueError(f"api_version must be one of {API_VERSIONS}, not {api_version!r}")
    return sys.modules["rabbet"]


def _warn_if_tracked(x: Handle) -> None:
    if any(x._value in getattr(tape, "tracked", ()) for tape in thread.tapes):
        warn(
            "no gradient flows through an array that leaves Rabbet. Use Rabbet's functions on it, "
            "or say that this is meant with rb.stop_gradient."
        )


def to_numpy(x: Handle, dtype: Any, copy: bool | None) -> np.ndarray:
    """A read-only view, which keeps Rabbet from reusing the memory, or a copy."""
    if copy is False and (device := device_of(peek(x))) != CPU:
        raise ValueError(f"an array on {device} needs a copy to reach the host")
    data = concrete(x, "NumPy needs this array's value", "Use Rabbet's functions on it.")
    _warn_if_tracked(x)
    if dtype is not None and np.dtype(dtype) != data.dtype:
        if copy is False:
            raise ValueError(f"converting {data.dtype} to {np.dtype(dtype)} needs a copy")
        if np.dtype(dtype) in dtypes.ALL:
            return thread.quietly(dtypes.convert, data, np.dtype(dtype)).copy()
        return data.astype(dtype)
    if copy:
        return dense_copy(data, data.dtype)
    if watched:
        note_loan(data)
    view = data.view()
    view.flags.writeable = False
    return view


def dlpack_device(x: Handle) -> tuple[int, int]:
    """Where DLPack offers the array: on its own device, if that can lend memory."""
    device = device_of(peek(x))
    return (device != CPU and upward.discovery.runtime_for(device).dlpack_device) or DLPACK_CPU


def to_dlpack(x: Handle, stream: Any, max_version: Any, dl_device: Any, copy: bool | None) -> Any:
    """A copy unless `copy=False`: PyTorch, for one, ignores DLPack's read-only flag."""
    if copy is False and (max_version is None or max_version < (1, 0)):
        raise BufferError("this consumer's DLPack cannot mark memory read-only, so it needs a copy")
    copied, home = copy is not False, dlpack_device(x)
    # A consumer that can use a GPU's memory names its stream or the device. NumPy names neither.
    stays = stream is not None if dl_device is None else tuple(dl_device) == home
    if home != DLPACK_CPU and stays and thread.trace is None:
        data = _lent(x, _DEFAULT_STREAM if stream is None else stream, copied)
        return capsules.exported(data, copied, home, max_version=max_version)
    if not copied and (device := device_of(peek(x))) != CPU:
        raise BufferError(f"an array on {device} reaches this consumer through a copy on the host")
    data = to_numpy(x, None, copied)
    if min(data.strides, default=0) < 0:
        raise BufferError("not every consumer takes a reversed array, so this one needs a copy")
    # A GPU's stream has nothing to wait for: the copy on the host is complete.
    stream = stream if home == DLPACK_CPU else None
    options = {"stream": stream, "max_version": max_version, "dl_device": dl_device}
    return capsules.exported(data, copied, **options)


def _lent(x: Handle, stream: int, copied: bool) -> np.ndarray:
    _warn_if_tracked(x)
    value = as_value(x)
    assert isinstance(value, Const) and not isinstance(value.data, np.ndarray)
    buffer = value.data.copy() if copied else value.data
    lend = functools.partial(upward.discovery.runtime_for(buffer.device).lend, buffer, stream)
    return capsules.disguised(buffer, lend, writable=copied)


def text_of(x: Handle, name: str | None) -> str:
    """The elements as NumPy prints them; with a class's `name`, the dtype and device too."""
    try:
        value = peek(x)
    except StateError as error:
        return f"{type(x).__name__}(<{error}>)"
    if not isinstance(value, Const) or thread.trace is not None:
        return f"{type(x).__name__}(<traced {value.type}>)"
    data = concrete(value)
    if data.dtype == dtypes.bfloat16:
        data = data.astype(np.float32)
    if name is None:
        return str(data)
    notes = [np.array2string(data, separator=", ", prefix=f"{name}(")]
    notes += [f"shape={data.shape}"] * (data.size == 0 and data.ndim > 1)
    notes += [f"dtype={value.dtype}"]
    notes += [f"device={device_of(value)!r}"] * (device_of(value) != CPU)
    return f"{name}({', '.join(notes)})"
