"""The idx format, in which MNIST and its relatives come."""

import os
import struct
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rabbet.data.errors import DataError
from rabbet.data.streams import opened, read_array

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def starts_like_idx(start: bytes) -> bool:
    """Whether `start` is two zero bytes, a known type code and a rank."""
    return len(start) >= 4 and start[:2] == b"\0\0" and start[2] in _DTYPES and start[3] > 0


def read_idx(path: str | os.PathLike[str]) -> NDArray[Any]:
    """The array in an idx file, plain or gzipped."""
    with opened(Path(path)) as (stream, room):
        start = stream.read(4)
        if not starts_like_idx(start):
            cause = f"it starts with the bytes {start.hex(' ')}" if start else "it is empty"
            raise DataError(f"{path}: is not an idx file: {cause}.")
        rank = start[3]
        sizes = stream.read(4 * rank)
        if len(sizes) < 4 * rank:
            raise DataError(f"{path}: the file is truncated within its header.")
        shape = struct.unpack(f">{rank}I", sizes)
        return read_array(stream, shape, np.dtype(_DTYPES[start[2]]), room, path)
