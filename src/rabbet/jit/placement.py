"""Which device a call runs on, and how its operands get there."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from rabbet.backends import backend_for
from rabbet.base.errors import DeviceError
from rabbet.base.memory import dense_copy
from rabbet.graph.values import on_host


def device_of(data: Any) -> str:
    return "cpu" if isinstance(data, np.ndarray) else data.device


def call_device(operands: Iterable[tuple[str, bool]], what: str) -> str:
    """The device of a call, from each operand's device and whether it may follow the others."""
    operands = list(operands)
    devices = {device for device, follows in operands if device != "cpu" or not follows}
    if len(devices) > 1:
        raise DeviceError(
            f"{what}: the arrays are on {' and '.join(sorted(devices))}. Bring them together "
            "with x.to_device() or model.to()."
        )
    return devices.pop() if devices else "cpu"


def send(data: np.ndarray, device: str) -> Any:
    """Dense host data as a new Buffer on a device."""
    return backend_for(device).upload(data)  # type: ignore[attr-defined]


def move(data: Any, device: str) -> Any:
    """Dense data on another device than its own."""
    host = on_host(data)
    return dense_copy(host, host.dtype) if device == "cpu" else send(host, device)


def duplicate(data: Any) -> Any:
    """The same elements, dense, in memory of their own on the same device."""
    if isinstance(data, np.ndarray):
        return dense_copy(data, data.dtype)
    return data.copy()
