"""What the standard lets a consumer ask about the namespace."""

from typing import Any

from rabbet.arrays.devices import CPU, as_device, devices
from rabbet.arrays.functions.datatypes import isdtype
from rabbet.arrays.interchange import API_VERSIONS
from rabbet.base import dtypes
from rabbet.base.arguments import MOST_AXES
from rabbet.base.dtypes import DType

__array_api_version__ = API_VERSIONS[-1]


class NamespaceInfo:
    """Rabbet's capabilities, devices and dtypes. Every device has every dtype."""

    def capabilities(self) -> dict[str, Any]:
        """What works eagerly; under `jit` no shape may depend on data."""
        return {
            "boolean indexing": True,
            "data-dependent shapes": True,
            "max dimensions": MOST_AXES,
        }

    def default_device(self) -> str:
        return CPU

    def devices(self) -> tuple[str, ...]:
        return devices()

    def default_dtypes(self, *, device: Any = None) -> dict[str, DType]:
        as_device(device)
        return {
            "real floating": dtypes.float64,
            "complex floating": dtypes.complex128,
            "integral": dtypes.int64,
            "indexing": dtypes.int64,
        }

    def dtypes(self, *, device: Any = None, kind: Any = None) -> dict[str, DType]:
        """The standard's dtypes by name. It forbids listing float16 and bfloat16."""
        as_device(device)
        standard = sorted(dtypes.ALL - dtypes.HALF, key=lambda dtype: (dtype.kind, dtype.itemsize))
        return {dtype.name: dtype for dtype in standard if kind is None or isdtype(dtype, kind)}


def __array_namespace_info__() -> NamespaceInfo:
    """The standard's inspection namespace."""
    return NamespaceInfo()
