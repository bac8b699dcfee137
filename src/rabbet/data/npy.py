"""NumPy's .npy and .npz files, read without pickle and without trusting their headers."""

import os
import zipfile
from pathlib import Path
from typing import IO, Any

from numpy.typing import NDArray

from rabbet.base.npy import read_header
from rabbet.data.errors import DataError, quoted
from rabbet.data.streams import naming, opened, read_array


def read_npy(path: str | os.PathLike[str]) -> NDArray[Any]:
    """The array in a .npy file."""
    with opened(Path(path)) as (stream, room):
        return _read(stream, room, str(path))


def read_npz(path: str | os.PathLike[str]) -> dict[str, NDArray[Any]]:
    """The arrays in a .npz file, by name."""
    arrays = {}
    try:
        with naming(path), zipfile.ZipFile(path) as archive:
            for member in archive.infolist():
                if member.filename.endswith(".npy"):
                    key = member.filename.removesuffix(".npy")
                    with archive.open(member) as stream:
                        arrays[key] = _read(
                            stream, member.file_size, f"{path}, array {quoted(key)}"
                        )
    except (RuntimeError, UnicodeDecodeError) as error:
        # zipfile's words for a password, an unknown compression and a mangled name.
        raise DataError(f"{path}: cannot be unpacked ({error}).") from None
    if not arrays:
        raise DataError(f"{path}: holds no NumPy arrays. If it is an archive of files, unpack it.")
    return arrays


def _read(stream: IO[bytes], room: int, name: str) -> NDArray[Any]:
    try:
        shape, fortran_order, dtype = read_header(stream)
    except ValueError as error:
        raise DataError(f"{name}: {error}.") from None
    if dtype.hasobject:
        raise DataError(
            f"{name}: holds pickled Python objects, which can run code and are never loaded. "
            "Save it with a numeric or string dtype."
        )
    if dtype.kind not in "biufcSU":
        raise DataError(f"{name}: has the dtype {dtype}. Save a table as CSV instead.")
    if fortran_order:
        return read_array(stream, shape[::-1], dtype, room, name).T
    return read_array(stream, shape, dtype, room, name)
