"""Casting, and questions about dtypes."""

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from rabbet.arrays.convert import as_value, dtype_of, is_array, is_named, kind_of, operand
from rabbet.arrays.core import Array, wrap_from
from rabbet.arrays.devices import placed
from rabbet.arrays.fast_path import fast
from rabbet.base import dtypes
from rabbet.base.dtypes import OF_PYTHON, DType
from rabbet.base.errors import DTypeError
from rabbet.primitives import pointwise

KINDS = {
    "bool": dtypes.BOOL,
    "signed integer": dtypes.SIGNED,
    "unsigned integer": dtypes.UNSIGNED,
    "integral": dtypes.INTEGER,
    "real floating": dtypes.FLOAT,
    "complex floating": dtypes.COMPLEX,
    "numeric": dtypes.NUMERIC,
}
_CASTINGS = ("no", "equiv", "safe", "same_kind", "unsafe")


@fast(any_size=True)
def astype(x: Any, dtype: Any, /, *, copy: bool = True, device: Any = None) -> Array:
    """x in another dtype. Float to integer truncates, saturates, and takes NaN to 0."""
    value = as_value(x)
    result = placed(pointwise.astype(value, dtypes.as_dtype(dtype)), device)
    if result is value and isinstance(x, Array):
        return x.copy() if copy or value.type.weak else x
    return wrap_from(value, result)


def can_cast(from_: Any, to: Any, /, casting: str = "safe") -> bool:
    """Whether NumPy's `casting` rule allows the cast; by default, whether promotion makes it."""
    if casting not in _CASTINGS:
        raise ValueError(f"casting must be one of {_CASTINGS}, not {casting!r}")
    source, target = dtype_of(from_), dtypes.as_dtype(to)
    if {source, target} == dtypes.HALF:
        return casting in ("same_kind", "unsafe")
    source, target = (dtypes.float16 if d == dtypes.bfloat16 else d for d in (source, target))
    return bool(np.can_cast(source, target, casting))  # type: ignore[arg-type]


def result_type(*arrays_and_dtypes: Any) -> DType:
    """The dtype that arrays, dtypes and Python numbers promote to."""
    return dtypes.promote(
        kind_of(operand(x))
        if type(x) in OF_PYTHON or isinstance(x, Array) or is_named(x)
        else (dtype_of(x), False)
        for x in arrays_and_dtypes
    )


def isdtype(dtype: Any, kind: Any) -> bool:
    """Whether a dtype is a given dtype, of a kind such as "real floating", or of any in a tuple."""
    if is_array(dtype):
        raise DTypeError("isdtype takes a dtype, not an array")
    if isinstance(kind, tuple):
        return any(isdtype(dtype, one) for one in kind)
    if not isinstance(kind, str):
        return dtypes.as_dtype(dtype) == dtypes.as_dtype(kind)
    if kind not in KINDS:
        raise ValueError(f"a kind of dtype is one of {tuple(KINDS)}, not {kind!r}")
    return dtypes.as_dtype(dtype) in KINDS[kind]


@dataclass(frozen=True)
class FloatLimits:
    bits: int
    eps: float
    max: float
    min: float
    smallest_normal: float
    smallest_subnormal: float
    dtype: DType

    @property
    def tiny(self) -> float:
        return self.smallest_normal


@dataclass(frozen=True)
class IntegerLimits:
    bits: int
    max: int
    min: int
    dtype: DType


def finfo(type: Any, /) -> FloatLimits:
    """The limits of a floating dtype, or of a complex one's parts, as Python numbers."""
    dtype = dtypes.real_part(dtype_of(type))
    if dtype not in dtypes.FLOAT:
        raise ValueError(f"finfo needs a floating dtype, not {dtype}. Use iinfo for integers.")
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    eps, high, low = float(info.eps), float(info.max), float(info.min)
    normal, subnormal = float(info.smallest_normal), float(info.smallest_subnormal)
    return FloatLimits(info.bits, eps, high, low, normal, subnormal, dtype)


def iinfo(type: Any, /) -> IntegerLimits:
    """The limits of an integer dtype, as Python numbers."""
    dtype = dtype_of(type)
    if dtype not in dtypes.INTEGER:
        raise ValueError(f"iinfo needs an integer dtype, not {dtype}. Use finfo for floats.")
    info = np.iinfo(dtype)
    return IntegerLimits(info.bits, int(info.max), int(info.min), dtype)
