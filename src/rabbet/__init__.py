"""Rabbet: a small, fast tensor compiler and deep-learning library with exact types."""

from rabbet import array as _array
from rabbet import debug, fft, linalg, tree
from rabbet import jit as _jit
from rabbet import transforms as _transforms
from rabbet.array import *
from rabbet.base.errors import (
    AllocationError,
    AxisError,
    BoundsError,
    DeviceError,
    DTypeError,
    FormatError,
    NanError,
    RabbetError,
    RabbetWarning,
    RangeError,
    SettingError,
    ShapeError,
    StateError,
    TraceError,
)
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
    "tree",
]
__all__ += _array.__all__
__all__ += _transforms.__all__
__all__ += _jit.__all__
