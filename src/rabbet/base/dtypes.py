"""The dtypes, their families, and promotion. Rabbet's dtypes are NumPy's dtype objects."""

from collections.abc import Iterable
from functools import cache
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from rabbet.base.errors import DTypeError

DType: TypeAlias = np.dtype[Any]

bool_: DType = np.dtype(np.bool_)
int8: DType = np.dtype(np.int8)
int16: DType = np.dtype(np.int16)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
uint8: DType = np.dtype(np.uint8)
uint16: DType = np.dtype(np.uint16)
uint32: DType = np.dtype(np.uint32)
uint64: DType = np.dtype(np.uint64)
float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype(np.float32)
float64: DType = np.dtype(np.float64)
complex64: DType = np.dtype(np.complex64)
complex128: DType = np.dtype(np.complex128)

BOOL = frozenset({bool_})
SIGNED = frozenset({int8, int16, int32, int64})
UNSIGNED = frozenset({uint8, uint16, uint32, uint64})
INTEGER = SIGNED | UNSIGNED
HALF = frozenset({float16, bfloat16})
FLOAT = HALF | {float32, float64}
COMPLEX = frozenset({complex64, complex128})
INEXACT = FLOAT | COMPLEX
REAL = INTEGER | FLOAT
NUMERIC = INTEGER | INEXACT
ALL = BOOL | NUMERIC

BY_NAME: dict[str, DType] = {dtype.name: dtype for dtype in ALL}
OF_PYTHON: dict[type, DType] = {bool: bool_, int: int64, float: float64, complex: complex128}
_CANONICAL = {dtype: dtype for dtype in ALL}


def as_dtype(spec: Any) -> DType:
    """The one native-order object for whatever NumPy accepts as a dtype."""
    try:
        dtype = BY_NAME[spec] if isinstance(spec, str) and spec in BY_NAME else np.dtype(spec)
        return _CANONICAL[dtype if dtype.isnative else dtype.newbyteorder("=")]
    except (TypeError, ValueError, KeyError):
        raise DTypeError(
            f"{spec!r} is not a dtype that Rabbet has. Use one of: {', '.join(sorted(BY_NAME))}."
        ) from None


def kind_rank(dtype: DType) -> int:
    """0 for bool, 1 for integers, 2 for floats and 3 for complex numbers."""
    return 0 if dtype in BOOL else 1 if dtype in INTEGER else 2 if dtype in FLOAT else 3


@cache
def promote_pair(a: DType, b: DType) -> DType:
    """NumPy's promotion; bfloat16 promotes as float16 does, and the two give float32."""
    if bfloat16 not in (a, b):
        return as_dtype(np.promote_types(a, b))
    other = b if a == bfloat16 else a
    if other in HALF:
        return bfloat16 if other == bfloat16 else float32
    result = promote_pair(float16, other)
    return bfloat16 if result == float16 else result


def promote(operands: Iterable[tuple[DType, bool]]) -> DType:
    """The result dtype of (dtype, weak) operands. A weak one brings its kind and no width."""
    strong: DType | None = None
    weak: DType | None = None
    # Highest kind first, as NumPy does: (int8, uint8, float16) gives float16 in any order.
    for dtype, is_weak in sorted(operands, key=lambda operand: -kind_rank(operand[0])):
        if not is_weak:
            strong = dtype if strong is None else promote_pair(strong, dtype)
        elif weak is None:
            weak = dtype
    if strong is None or weak is None:
        result = weak if strong is None else strong
        if result is None:
            raise DTypeError("at least one array or dtype is needed")
        return result
    if kind_rank(weak) <= kind_rank(strong):
        return strong
    return promote_pair(strong, complex64) if strong in FLOAT else weak


def accumulator(dtype: DType) -> DType:
    """The dtype that sums and matmuls of `dtype` are carried out in."""
    return float32 if dtype in HALF else dtype


def real_part(dtype: DType) -> DType:
    """The dtype of one component of a complex dtype; any other dtype is its own."""
    return {complex64: float32, complex128: float64}.get(dtype, dtype)


def unsigned_like(dtype: DType) -> DType:
    """The unsigned integer dtype with as many bits."""
    return BY_NAME[f"uint{8 * dtype.itemsize}"]


def signed_like(dtype: DType) -> DType:
    """The signed integer dtype with as many bits."""
    return BY_NAME[f"int{8 * dtype.itemsize}"]


def convert(data: np.ndarray, dtype: DType) -> np.ndarray:
    """A cast by Rabbet's rules: float to integer truncates, saturates and takes NaN to 0."""
    source = data.dtype
    if source == dtype:
        return data
    if source in COMPLEX and dtype in REAL:
        return convert(data.real, dtype)
    if source in HALF:
        return convert(data.astype(float32), dtype)
    if source in FLOAT and dtype in INTEGER:
        if dtype in SIGNED and data.size and abs(data).max() < 2.0 ** (8 * dtype.itemsize - 1):
            return np.array(data, dtype)
        limits = np.iinfo(dtype)
        # Both bounds are powers of two, so the comparisons are exact.
        high, low = data >= float(limits.max + 1), data <= float(limits.min)
        result = np.where(high | low | np.isnan(data), 0, data).astype(dtype)
        result[high], result[low] = limits.max, limits.min
        return result
    if dtype == bfloat16 and source.itemsize >= 4 and source != float32:
        data = _rounded_to_odd(data)
    return data.astype(dtype)


def widened(data: np.ndarray) -> np.ndarray:
    """Half types as float32, in which NumPy sums them well and sorts bfloat16's NaNs properly."""
    return data.astype(float32) if data.dtype in HALF else data


def _rounded_to_odd(data: np.ndarray) -> np.ndarray:
    """A float32 that rounds to the same bfloat16 as the data, which ml_dtypes 0.6 rounds twice.

    An inexact number is truncated and given a last bit of 1, so it is never taken for a tie.
    """
    if data.dtype in (int64, uint64):
        short = (data >> 11 | (data & 0x7FF != 0)) << 11
        data = np.where(np.abs(data.astype(float64)) >= 2.0**53, short, data)
    wide = data.astype(float64)
    narrow = wide.astype(float32)
    bits = narrow.view(uint32) - (np.abs(narrow) > np.abs(wide)) | (narrow != wide)
    return np.asarray(bits).view(float32)
