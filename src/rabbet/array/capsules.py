"""DLPack for bfloat16, which NumPy lacks: it travels as uint16, and the capsule is relabelled."""

import ctypes
from typing import Any

import numpy as np

from rabbet.base import dtypes

_UNSIGNED, _BFLOAT = 1, 4  # DLDataTypeCode
# Where DLTensor.dtype.code lies in DLManagedTensor and in DLManagedTensorVersioned.
_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}


def _type_code(capsule: Any) -> ctypes.c_uint8:
    named = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    pointed = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    name = named(("PyCapsule_GetName", ctypes.pythonapi))(capsule)
    if name not in _CODE_OFFSETS:
        raise BufferError(f"__dlpack__ gave a capsule named {name!r}, not an unused tensor")
    address = pointed(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, name)
    return ctypes.c_uint8.from_address(address + _CODE_OFFSETS[name])


def exported(data: np.ndarray, **options: Any) -> Any:
    if data.dtype != dtypes.bfloat16:
        return data.__dlpack__(**options)
    capsule = data.view(np.uint16).__dlpack__(**options)
    _type_code(capsule).value = _BFLOAT
    return capsule


class _Relabelled:
    """Another library's array, as NumPy is shown it."""

    def __init__(self, source: Any) -> None:
        self.source, self.is_bfloat = source, False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options)
        code = _type_code(capsule)
        if code.value == _BFLOAT:
            code.value, self.is_bfloat = _UNSIGNED, True
        return capsule


def imported(source: Any, **options: Any) -> np.ndarray:
    shown: Any = _Relabelled(source)
    data = np.from_dlpack(shown, **options)
    return data.view(dtypes.bfloat16 if shown.is_bfloat else dtypes.as_dtype(data.dtype))
