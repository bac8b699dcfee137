"""Host memory for arrays."""

import math

import numpy as np

from rabbet.base.dtypes import DType
from rabbet.base.errors import AllocationError

ALIGNMENT = 64
_WORTH_ALIGNING = 2048


def too_large(shape: tuple[int, ...], dtype: DType) -> AllocationError:
    size = math.prod(shape) * dtype.itemsize
    return AllocationError(f"cannot allocate {size:,} bytes for a {dtype} array of shape {shape}")


def allocate(shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    """An uninitialised dense array; a large one starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    try:
        if size < _WORTH_ALIGNING:
            return np.empty(shape, dtype)
        raw = _Block((size + ALIGNMENT,), np.uint8)
    except (MemoryError, ValueError):
        raise too_large(shape, dtype) from None
    # A view refers to the last array in its chain of bases. A base of another class ends that chain
    # at the result, whose reference count therefore tells whether anything else can see it.
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % ALIGNMENT)


class _Block(np.ndarray):
    """The memory behind an aligned array, which only that array refers to."""


def owns_memory(data: np.ndarray) -> bool:
    """Whether every other way to this array's memory leads through the array itself."""
    return data.flags.owndata or type(data.base) is _Block


def dense_copy(data: np.ndarray, dtype: DType) -> np.ndarray:
    """A dense copy in native byte order. `dtype` differs from the data's by byte order at most."""
    result = allocate(data.shape, dtype)
    result[...] = data
    return result
