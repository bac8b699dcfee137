"""The one place where a Python value becomes a C value, with its kind and range checked."""

import math
import numbers
import operator
from typing import Any

import numpy as np

from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.base.errors import DTypeError, RangeError

INT, UNSIGNED = dtypes.int32, dtypes.uint32
SIZE = ADDRESS = dtypes.as_dtype(np.uintp)

_LIMITS = {dtype: (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max)) for dtype in dtypes.INTEGER}
_LIMITS[dtypes.bool_] = (0, 1)


def c_value(value: Any, dtype: DType, name: str) -> np.ndarray:
    """`value` as an array with no axes, whose memory holds the C value for as long as it lives.

    A float is rounded. Nothing else changes silently: an error names `name`.
    """
    if dtype in _LIMITS:
        return np.array(c_integer(value, dtype, name), dtype)
    number = _number(value)
    if not isinstance(number, numbers.Complex if dtype in dtypes.COMPLEX else numbers.Real):
        raise DTypeError(f"{name} must be a number that {dtype} can hold, not {_shown(value)}")
    try:
        wide = np.array(complex(number) if dtype in dtypes.COMPLEX else float(number))  # type: ignore[arg-type]
    except OverflowError:
        raise RangeError(f"{name} is too large for {dtype}") from None
    with np.errstate(all="ignore"):
        result = dtypes.convert(wide, dtype)
    before, after = complex(wide), complex(result)
    for part, rounded in ((before.real, after.real), (before.imag, after.imag)):
        if math.isinf(rounded) and not math.isinf(part):
            raise RangeError(f"{name} is {number}, which is too large for {dtype}")
    return result


def c_integer(value: Any, dtype: DType, name: str) -> int:
    """`value` as a Python int that the C integer type holds."""
    try:
        number = int(operator.index(value if type(value) is int else _number(value)))
    except TypeError:
        raise DTypeError(f"{name} must be an integer, not {_shown(value)}") from None
    low, high = _LIMITS[dtype]
    if not low <= number <= high:
        shown = number if abs(number) < 10**40 else f"an integer of {number.bit_length()} bits"
        raise RangeError(f"{name} is {shown}, outside the range of {dtype}, {low} to {high}")
    return number


def c_array(values: Any, dtype: DType, name: str) -> np.ndarray:
    """A sequence as a dense C array."""
    items = [c_value(value, dtype, f"{name}[{i}]") for i, value in enumerate(values)]
    return np.array(items, dtype)


def _number(value: Any) -> Any:
    """The Python number in a NumPy scalar or an array with no axes; anything else as it is."""
    return value.item() if getattr(value, "shape", None) == () else value


def _shown(value: Any) -> str:
    if getattr(value, "shape", ()):
        return f"an array of shape {value.shape}"
    return f"{type(value).__name__} {value!r}"
