"""The header of NumPy's .npy format, read without trusting it."""

import io
import tokenize
import warnings
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy_format

_MOST_HEADER = 10_000


def read_header(stream: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    """The shape, whether the data is in Fortran's order, and the dtype; or ValueError."""
    try:
        first = npy_format.read_magic(stream) == (1, 0)
        # NumPy would make room for as long a header as the file claims.
        length = stream.read(2 if first else 4)
        text = stream.read(min(int.from_bytes(length, "little"), _MOST_HEADER))
        parse = npy_format.read_array_header_1_0 if first else npy_format.read_array_header_2_0
        with warnings.catch_warnings(action="ignore"):  # Of files that Python 2 wrote.
            return parse(io.BytesIO(length + text))
    except (ValueError, TypeError, SyntaxError, IndexError, RecursionError, tokenize.TokenError):
        raise ValueError("is not a NumPy array, or its header is damaged") from None
