"""DLPack's capsules. NumPy makes and reads them, and they are relabelled for what it lacks.

bfloat16 travels as uint16, and a device's memory as an array that nothing ever reads.
"""

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np

from rabbet.base import dtypes
from rabbet.graph.values import Buffer

_UNSIGNED, _BFLOAT = 1, 4  # DLDataTypeCode
_IS_COPIED = 1 << 1


class _Tensor(ctypes.Structure):
    """The start of DLTensor, which is also that of DLManagedTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    """The start of DLManagedTensorVersioned."""

    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


def _contents(capsule: Any) -> tuple[_Tensor, _Versioned | None]:
    named = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointed = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    name = named(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    if name not in (b"dltensor", b"dltensor_versioned"):
        raise BufferError(f"__dlpack__ gave a capsule named {name!r}, not an unused tensor")
    address = pointed(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    if name == b"dltensor":
        return _Tensor.from_address(address), None
    versioned = _Versioned.from_address(address)
    return versioned.tensor, versioned


def exported(
    data: np.ndarray, copied: bool, device: tuple[int, int] | None = None, **options: Any
) -> Any:
    """A capsule of `data`, whose memory is on `device` if that is given."""
    is_bfloat = data.dtype == dtypes.bfloat16
    capsule = (data.view(np.uint16) if is_bfloat else data).__dlpack__(**options)
    tensor, versioned = _contents(capsule)
    if is_bfloat:
        tensor.type_code = _BFLOAT
    if device is not None:
        tensor.device_type, tensor.device_id = device
    if copied and versioned is not None:
        versioned.flags |= _IS_COPIED
    return capsule


class _Borrower:
    __array_interface__: dict[str, Any]


def disguised(buffer: Buffer, lend: Callable[[object], int], writable: bool) -> np.ndarray:
    """A device's memory, for `exported` alone. `lend` gives its address for an object's life."""
    borrower = _Borrower()
    borrower.__array_interface__ = {
        "version": 3,
        "shape": buffer.shape,
        "typestr": f"|V{buffer.dtype.itemsize}",
        "data": (lend(borrower), not writable),
    }
    return np.asarray(borrower).view(buffer.dtype)


class _Relabelled:
    """Another library's array, as NumPy is shown it."""

    def __init__(self, source: Any) -> None:
        self.source, self.is_bfloat = source, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options)
        tensor, _ = _contents(capsule)
        if tensor.type_code == _BFLOAT:
            tensor.type_code, self.is_bfloat = _UNSIGNED, True
        return capsule


def imported(source: Any, **options: Any) -> np.ndarray:
    shown: Any = _Relabelled(source)
    data = np.from_dlpack(shown, **options)
    return data.view(dtypes.bfloat16 if shown.is_bfloat else dtypes.as_dtype(data.dtype))
