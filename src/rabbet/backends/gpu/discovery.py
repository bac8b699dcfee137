"""Finding devices by name. A kind's packages are imported when it is first asked for."""

import functools
import importlib
import threading
from types import ModuleType
from typing import TYPE_CHECKING

from rabbet.base.errors import DeviceError
from rabbet.graph.builder import open_devices

if TYPE_CHECKING:
    from rabbet.backends.gpu.runtime import Runtime

KINDS = ("cuda", "opencl")

_open: dict[str, "Runtime"] = {}
_opening = threading.RLock()


def import_extra(kind: str, module: str) -> ModuleType:
    """A module that needs the packages of the extra `kind`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise DeviceError(
            f"{kind} needs Rabbet's extra {kind!r}, and its packages cannot be imported ({error}). "
            f'Install it from Rabbet\'s folder with: pip install ".[{kind}]" (rabbet[{kind}]).'
        ) from None


def _driver(kind: str) -> ModuleType:
    return import_extra(kind, f"rabbet.backends.{kind}.runtime")


def _name(kind: str, index: int) -> str:
    return f"{kind}:{index}" if index else kind


@functools.cache
def device_names() -> tuple[str, ...]:
    names = []
    for kind in KINDS:
        try:
            names += [_name(kind, index) for index in range(_driver(kind).count_devices())]
        except DeviceError:
            continue
    return tuple(names)


def runtime_for(device: str) -> "Runtime":
    """The runtime of a device such as "cuda" or "cuda:1", or an error that says why it has none."""
    if device in _open:
        return _open[device]
    kind, colon, number = device.partition(":")
    if kind not in KINDS or (colon and not (number.isascii() and number.isdecimal())):
        raise DeviceError(
            f"there is no device {device!r}. A device is 'cpu', 'cuda', 'cuda:1', 'opencl' etc."
        )
    with _opening:
        driver, index = _driver(kind), int(number or 0)
        count, name = driver.count_devices(), _name(kind, index)
        if index >= count:
            names = ", ".join(repr(_name(kind, n)) for n in range(count))
            raise DeviceError(f"there is no device {device!r}. The {kind} devices are {names}.")
        if name not in _open:
            _open[name] = driver.open_device(name, index)
            open_devices.append(name)
        _open[device] = _open[name]
    return _open[device]
