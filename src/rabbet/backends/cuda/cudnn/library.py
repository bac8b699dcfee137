"""Loading cuDNN, and calling it with each argument converted as its prototype says."""

import ctypes
import functools
from typing import Any

import numpy as np

from rabbet.backends.cuda.cudnn.errors import error_for
from rabbet.backends.cuda.cudnn.prototypes import FUNCTIONS, PLAIN_FUNCTIONS
from rabbet.backends.gpu.discovery import import_extra
from rabbet.base import dtypes, native
from rabbet.base.dtypes import DType
from rabbet.base.errors import DeviceError

_RESULTS = {"Status": ctypes.c_int, "size_t": ctypes.c_size_t, "char*": ctypes.c_char_p}


def dtype_for(declared: str) -> DType:
    """How a C type is passed. Whatever is not named here is an int or an enumeration."""
    if declared.endswith(("*", "Descriptor", "Handle", "Stream")):
        return native.ADDRESS
    return {"size_t": native.SIZE, "double": dtypes.float64}.get(declared, native.INT)


@functools.cache
def shared_library() -> Any:
    pathfinder = import_extra("cuda", "cuda.pathfinder")
    try:
        library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cudnn").abs_path)
    except (RuntimeError, OSError) as error:
        cause = str(error).partition("\n")[0]
        raise DeviceError(f"cuDNN 9 cannot be loaded; install the extra 'cuda': {cause}") from None
    for name, (result, parameters) in _prototypes().items():
        function = getattr(library, f"cudnn{name}", None)
        if function is None:
            raise DeviceError(f"this cuDNN has no cudnn{name}. Rabbet needs cuDNN 9.")
        function.restype = _RESULTS.get(result)
        function.argtypes = [np.ctypeslib.as_ctypes_type(dtype_for(c)) for c, _ in parameters]
    return library


@functools.cache
def _prototypes() -> dict[str, tuple[str, list[list[str]]]]:
    declared = {name: ("Status", text) for name, text in FUNCTIONS.items()} | PLAIN_FUNCTIONS
    return {
        name: (result, [parameter.split() for parameter in text.split(", ") if parameter])
        for name, (result, text) in declared.items()
    }


def call(name: str, *arguments: Any) -> Any:
    """Call cudnn<name>. A pointer is an address, a NumPy array or something with a `handle`."""
    result, parameters = _prototypes()[name]
    values = []
    for (declared, label), argument in zip(parameters, arguments, strict=True):
        if isinstance(argument, np.ndarray):
            pointee = declared.removesuffix("*")
            assert pointee in ("void", "char") or pointee.endswith("Perf") or (
                argument.dtype == dtype_for(pointee)
            ), f"cudnn{name} takes {declared} for {label}"  # fmt: skip
            argument = argument.ctypes.data
        argument = getattr(argument, "handle", argument)
        values.append(native.c_value(argument, dtype_for(declared), f"cudnn{name}: {label}").item())
    returned = getattr(shared_library(), f"cudnn{name}")(*values)
    if result == "Status" and returned:
        detail = np.zeros(1024, np.uint8)
        call("GetLastErrorString", detail, detail.size)
        reason = detail.tobytes().partition(b"\0")[0].decode(errors="replace").strip()
        status = call("GetErrorString", returned).decode()
        raise error_for(returned, f"cudnn{name} failed with {status}. {reason}".strip())
    return returned


def create(name: str) -> int:
    """The handle that a function such as CreateTensorDescriptor makes."""
    handle = np.zeros((), native.ADDRESS)
    call(name, handle)
    return int(handle)


def version() -> tuple[int, int, int]:
    """cuDNN's major, minor and patch version. It needs no GPU."""
    number = call("GetVersion")
    return number // 10000, number // 100 % 100, number % 100
