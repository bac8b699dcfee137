"""Where arrays live: every `device=`, `x.device` and `to_device` comes through here."""

from typing import Any

from rabbet.base.errors import DeviceError
from rabbet.graph.builder import thread
from rabbet.graph.values import Value
from rabbet.primitives import shapes

CPU = "cpu"


def devices() -> tuple[str, ...]:
    """The names of the devices that arrays can live on."""
    return (CPU,)


def as_device(device: Any) -> str:
    """The full name of a device that a user gave; None is the CPU."""
    if device is None:
        return CPU
    if device not in devices():
        raise DeviceError(f"there is no device {device!r}. The devices are {devices()}.")
    return str(device)


def device_of(value: Value) -> str:
    return CPU


def placed(value: Value, device: Any) -> Value:
    """The value on a device, or where it is for None. It may be the value itself."""
    as_device(device)
    return value


def created(value: Value, device: Any) -> Value:
    """A new array's value, which may be a mere broadcast: eagerly it gets memory of its own."""
    return placed(value if thread.trace is not None else shapes.copy(value), device)
