"""Reads bytes from files that may be compressed, cut short, or untruthful about their size."""

import contextlib
import gzip
import lzma
import math
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, cast

import numpy as np
from numpy.typing import NDArray

from rabbet.data.errors import DataError

# Deflate cannot pack more bytes than this into one.
MOST_INFLATION = 1032
MOST_AXES = 32
_PIECE = 1 << 20
_GZIP = b"\x1f\x8b"


@contextlib.contextmanager
def naming(name: object) -> Iterator[None]:
    """Turn the faults of the file system and the decompressors into an error that names `name`."""
    try:
        yield
    except FileNotFoundError:
        raise DataError(f"{name}: there is no such file or folder.") from None
    except EOFError:
        raise DataError(f"{name}: the file is truncated. Copy or download it again.") from None
    except (gzip.BadGzipFile, zipfile.BadZipFile, zlib.error, lzma.LZMAError) as error:
        raise DataError(f"{name}: the compressed data is damaged or truncated ({error}).") from None
    except OSError as error:
        raise DataError(f"{name}: cannot be read ({error.strerror or error}).") from None


@contextlib.contextmanager
def opened(path: Path) -> Iterator[tuple[IO[bytes], int]]:
    """The contents of a plain or gzipped file, and the most bytes that they can come to."""
    with naming(path), path.open("rb") as file:
        size = path.stat().st_size
        # Browsers unpack downloads and keep the name, so the suffix proves nothing.
        if file.peek(2)[:2] == _GZIP:
            with gzip.GzipFile(fileobj=file) as stream:
                yield cast(IO[bytes], stream), size * MOST_INFLATION
        else:
            yield file, size


def unpacked(contents: bytes, name: object) -> bytes:
    """What `opened` would give for a file with these contents."""
    with naming(name):
        return gzip.decompress(contents) if contents.startswith(_GZIP) else contents


def read_array(
    stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype[Any], room: int, name: object
) -> NDArray[Any]:
    """The rest of `stream` as an array in native byte order.

    Memory is taken as bytes arrive, never on the word of the header that gave `shape`.
    """
    if len(shape) > MOST_AXES or any(not 0 <= size < 2**62 for size in shape):
        raise DataError(f"{name}: the header is damaged: it gives the shape {shape}.")
    needed = math.prod(shape) * dtype.itemsize
    if needed == 0:
        raise DataError(f"{name}: holds no values (shape {shape}).")
    buffer = bytearray()
    while len(buffer) < needed <= room and (
        piece := stream.read(min(_PIECE, needed - len(buffer)))
    ):
        buffer += piece
    if len(buffer) < needed:
        raise DataError(
            f"{name}: the file is truncated: its header claims {needed:,} bytes (shape {shape}, "
            f"{dtype.name}), more than it holds."
        )
    # Reading to the end also makes a decompressor verify its checksum.
    if stream.read(1):
        raise DataError(f"{name}: holds more data than its header says (shape {shape}).")
    return np.frombuffer(buffer, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)
