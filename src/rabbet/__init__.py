"""Rabbet: a small, fast tensor compiler and deep-learning library with exact types."""

from types import ModuleType as _ModuleType

from rabbet import arrays as _array
from rabbet import debug, fft, linalg, random, sparse, testing, tree
from rabbet import jit as _jit
from rabbet import transforms as _transforms
from rabbet._moved import keep_former_names as _keep_former_names
from rabbet.arrays import *
from rabbet.arrays.functions.elementwise import *  # type checkers cannot add up __all__
from rabbet.arrays.storage import load, save
from rabbet.backends.gpu.user_kernel import Kernel
from rabbet.base.errors import (
    AllocationError,
    AxisError,
    BoundsError,
    DeviceError,
    DTypeError,
    FormatError,
    KernelError,
    NanError,
    RabbetError,
    RabbetWarning,
    RangeError,
    SettingError,
    ShapeError,
    StateError,
    TraceError,
)
from rabbet.base.forks import import_whole as _import_whole
from rabbet.base.habits import advice as _advice
from rabbet.base.settings import config
from rabbet.base.version import __version__
from rabbet.jit import *
from rabbet.transforms import *

__all__ = [
    "AllocationError",
    "AxisError",
    "BoundsError",
    "DTypeError",
    "DeviceError",
    "FormatError",
    "Kernel",
    "KernelError",
    "NanError",
    "RabbetError",
    "RabbetWarning",
    "RangeError",
    "SettingError",
    "ShapeError",
    "StateError",
    "TraceError",
    "__version__",
    "config",
    "debug",
    "fft",
    "linalg",
    "load",
    "random",
    "save",
    "sparse",
    "testing",
    "tree",
]
__all__ += _array.__all__
__all__ += _transforms.__all__
__all__ += _jit.__all__

_keep_former_names()


def __getattr__(name: str) -> _ModuleType:
    """The libraries above the compiler are imported on first use, to keep importing quick."""
    if name in (
        "cudnn",
        "data",
        "distributed",
        "distributions",
        "nn",
        "onnx",
        "optim",
        "special",
        "train",
    ):
        return _import_whole(f"rabbet.{name}")
    raise AttributeError(f"module 'rabbet' has no attribute {name!r}" + _advice("torch", name))
