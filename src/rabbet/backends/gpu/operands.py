"""Users' arrays as the operands of native code that Rabbet did not write."""

from typing import Any

import numpy as np

from rabbet.arrays.convert import as_value
from rabbet.arrays.core import Array
from rabbet.arrays.devices import device_of
from rabbet.arrays.handle import peek, write
from rabbet.backends.gpu.memory import DeviceBuffer
from rabbet.backends.gpu.runtime import Runtime
from rabbet.base.errors import DeviceError, DTypeError, StateError, TraceError
from rabbet.base.ownership import holds_alone
from rabbet.graph.builder import thread
from rabbet.graph.values import Const


def refuse_transforms(name: str) -> None:
    if thread.trace is not None or thread.tapes:
        raise TraceError(
            f"{name} writes to device memory at once, which jit, grad, vmap and loops cannot "
            "follow. Call it outside them."
        )


def check_operand(x: Any, device: str, name: str, written: bool) -> None:
    """Raise unless `x` is an array that code on the device may read, or write."""
    if isinstance(x, np.ndarray) and not written:
        return
    if not isinstance(x, Array):
        wanted = "is written, so it needs a Rabbet array" if written else "needs an array"
        raise DTypeError(f"{name} {wanted} on {device}, not a {type(x).__name__}")
    if (place := device_of(as_value(x))) != device:
        raise DeviceError(
            f"{name} needs an array on {device}, and this one is on {place}. Use x.to_device()."
        )
    if written and getattr(x, "_is_slice", False):
        raise StateError(
            f"{name} is written, and this array is a slice, which is a snapshot: the array that "
            "it came from would not change. Pass a .copy() of it, or make the parameter const."
        )


def unshare(x: Array) -> None:
    """Give the array memory that nothing else can see, so that it may be written in place."""
    alone = holds_alone(x, "_value")
    value: Any = peek(x)
    data = value.data if alone and value.holds_data_alone() else value.data.copy()
    # A new Const either way, since others may have made notes on the old one's contents.
    write(x, Const(data, value.weak))


def buffer_of(x: Any, runtime: Runtime) -> DeviceBuffer:
    """The memory of an operand that has been checked. A NumPy array's is a copy."""
    value: Any = as_value(x)
    return value.data if isinstance(x, Array) else runtime.upload(value.data)
