"""What PyTorch and ONNX both compute, as C does, and the Array API has no function for."""

from typing import Any

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.primitives import elementwise as ew
from rabbet.primitives.checks import require


def cast(x: Any, dtype: DType) -> Array:
    """An array, number or named size in this dtype, with no copy where it has it already."""
    array = x if isinstance(x, Array) else rb.asarray(x)
    return array if array.dtype == dtype else array.astype(dtype)


def widened(x: Array) -> Array:
    """Half types in float32, so that a result of several steps is rounded to them once."""
    return cast(x, dtypes.float32) if x.dtype in dtypes.HALF else x


def check(holds: Array, message: str) -> None:
    """Raise ValueError unless every element is true, in a compiled program too."""
    require(as_value(holds), message=message)


def erf(x: Array) -> Array:
    return wrap(ew.erf(as_value(x)))


def truncated_divide(x: Array, divisor: Array) -> Array:
    """The quotient, rounded towards zero."""
    if x.dtype in dtypes.FLOAT:
        return rb.trunc(x / divisor)
    return x // divisor + ((x % divisor != 0) & ((x < 0) != (divisor < 0)))


def fmod(x: Array, divisor: Array) -> Array:
    """The remainder that has the dividend's sign."""
    if x.dtype in dtypes.FLOAT:
        return rb.where(rb.signbit(x), -(-x % abs(divisor)), x % abs(divisor))
    return x - truncated_divide(x, divisor) * divisor
