"""Host memory for arrays."""

import ctypes
import itertools
import math
from typing import cast

import numpy as np

from rabbet.base.dtypes import DType
from rabbet.base.errors import AllocationError
from rabbet.base.ownership import COUNTS_TRUSTED, first_unseen

ALIGNMENT = 64
WORTH_ALIGNING = 2048
WORTH_RECYCLING = range(1 << 17, 1 << 24)
_RECYCLED_BYTES = 48 << 20


def too_large(shape: tuple[int, ...], dtype: DType) -> AllocationError:
    size = math.prod(shape) * dtype.itemsize
    return AllocationError(f"cannot allocate {size:,} bytes for a {dtype} array of shape {shape}")


def allocate(shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    """An uninitialised dense array; a large one starts on a cache line."""
    size = math.prod(shape) * dtype.itemsize
    try:
        if size < WORTH_ALIGNING:
            return np.empty(shape, dtype)
        raw = _Block((size + ALIGNMENT,), np.uint8)
    except (MemoryError, ValueError):
        raise too_large(shape, dtype) from None
    # A view refers to the last array in its chain of bases. A base of another class ends that chain
    # at the result, whose reference count therefore tells whether anything else can see it.
    return np.ndarray(shape, dtype, raw, _to_aligned(raw))


class _Block(np.ndarray):
    """The memory behind an aligned array, which only that array refers to."""


def _to_aligned(raw: _Block) -> int:
    """The bytes before its first cache line. `raw.ctypes.data` would cost more than allocating."""
    return -ctypes.addressof(ctypes.c_char.from_buffer(raw.data)) % ALIGNMENT


_recent: list[_Block] = []


def recycled(shape: tuple[int, ...], dtype: DType) -> np.ndarray:
    """As `allocate`, but in the memory of a recent result that has been dropped, if there is one.

    The C library would give such a block back to the system, and each page would fault again.
    """
    global _recent
    size, blocks = math.prod(shape) * dtype.itemsize + ALIGNMENT, _recent
    if (raw := first_unseen(blocks, lambda block: block.size == size)) is not None:
        return np.ndarray(shape, dtype, raw, _to_aligned(raw))
    result = allocate(shape, dtype)
    if not COUNTS_TRUSTED:
        return result
    blocks = [cast(_Block, result.base), *blocks[:63]]
    totals = itertools.accumulate(block.size for block in blocks)
    _recent = [block for block, total in zip(blocks, totals) if total <= _RECYCLED_BYTES]
    return result


def owns_memory(data: np.ndarray) -> bool:
    """Whether every other way to this array's memory leads through the array itself."""
    return data.flags.owndata or type(data.base) is _Block


def dense_copy(data: np.ndarray, dtype: DType) -> np.ndarray:
    """A dense copy in native byte order. `dtype` differs from the data's by byte order at most."""
    if data.nbytes < WORTH_ALIGNING:
        return data.astype(dtype, "C")
    result = allocate(data.shape, dtype)
    result[...] = data
    return result
