"""ONNX's tensors as NumPy arrays, from the message, from the file, or from a file beside it."""

import math
import os
import stat
import sys
from collections import Counter
from pathlib import Path
from typing import BinaryIO

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from rabbet.base import dtypes
from rabbet.base.arguments import MOST_AXES
from rabbet.base.dtypes import DType
from rabbet.base.errors import FormatError
from rabbet.base.memory import allocate, dense_copy
from rabbet.interop.onnx.errors import Unsupported
from rabbet.interop.onnx.wire import Span

DTYPES: dict[int, DType] = {helper.np_dtype_to_tensor_dtype(dtype): dtype for dtype in dtypes.ALL}
_MOST_SHARING = 8  # times that a file's bytes may be read, since tied weights can share theirs


def dtype_of(number: int) -> DType:
    if number in DTYPES:
        return DTYPES[number]
    if number not in TensorProto.DataType.values() or number == TensorProto.UNDEFINED:
        raise FormatError(f"{number} is not one of ONNX's element types")
    raise Unsupported(f"the type {TensorProto.DataType.Name(number)}")


def nbytes_of(tensor: TensorProto) -> int:
    """What the header claims."""
    dims, width = list(tensor.dims), dtype_of(tensor.data_type).itemsize
    if len(dims) > MOST_AXES or min(dims, default=0) < 0 or math.prod(filter(None, dims)) >= 2**58:
        raise FormatError(f"no array has the shape {dims}")
    if tensor.HasField("segment"):
        raise FormatError("it is one segment of a tensor")
    return math.prod(dims) * width


def from_message(tensor: TensorProto) -> np.ndarray:
    dtype = dtype_of(tensor.data_type)
    nbytes_of(tensor)
    try:
        return _normalized(dense_copy(numpy_helper.to_array(tensor), dtype))
    except ValueError:
        raise FormatError(f"its data do not fit {dtype}{list(tensor.dims)}") from None


def from_file(tensor: TensorProto, file: BinaryIO, span: Span) -> np.ndarray:
    """`span` must be known to lie within the file."""
    dtype, nbytes = dtype_of(tensor.data_type), nbytes_of(tensor)
    if span.length != nbytes:
        raise FormatError(
            f"{dtype}{list(tensor.dims)} takes {nbytes:,} bytes, but it has {span.length:,}"
        )
    data = allocate(tuple(tensor.dims), dtype)
    file.seek(span.offset)
    if file.readinto(data.reshape(-1).view(np.uint8)) != nbytes:  # type: ignore[attr-defined]
        raise FormatError("the file was cut short while it was read")
    return _normalized(data if sys.byteorder == "little" else data.byteswap(inplace=True))


def _normalized(data: np.ndarray) -> np.ndarray:
    """Kernels count on a bool's byte being 0 or 1."""
    return np.asarray(data.view(np.uint8) != 0) if data.dtype == dtypes.bool_ else data


def from_external(tensor: TensorProto, model: Path | None, taken: Counter[Path]) -> np.ndarray:
    """`taken` counts the bytes that have been read from each file."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    offset, length = _count(entries, "offset", 0), _count(entries, "length", nbytes_of(tensor))
    path = _beside(model, location)
    try:
        if not stat.S_ISREG((status := path.stat()).st_mode):
            raise FormatError(f"its data are in {location!r}, which is not a file")
        if offset + length > status.st_size:
            raise FormatError(
                f"its data end at byte {offset + length:,} of {location!r}, which is truncated to "
                f"{status.st_size:,}"
            )
        taken[path] += length
        if taken[path] > _MOST_SHARING * status.st_size:
            raise FormatError(f"the tensors in {location!r} claim its bytes many times over")
        with open(path, "rb") as file:
            return from_file(tensor, file, Span(offset, length))
    except OSError as error:
        raise FormatError(
            f"its data are in {location!r}, which must lie beside the model: {error.strerror}"
        ) from None


def _count(entries: dict[str, str], key: str, default: int) -> int:
    text = entries.get(key, str(default))
    if not (isinstance(text, str) and text.isascii() and text.isdigit() and len(text) < 20):
        raise FormatError(f"the {key} of its external data is {text!r}, which is not a count")
    return int(text)


def _beside(model: Path | None, location: str) -> Path:
    """Where a location leads, links followed. That must be in the model's folder.

    A model that is itself a link, as in a download cache, has its target's folder too.
    """
    if model is None:
        raise FormatError(f"its data are in {location!r}, so the model must be loaded by its path")
    if isinstance(location, str) and "\0" not in location and not os.path.isabs(location):
        path = Path(os.path.realpath(model.parent / location))
        if path.is_relative_to(os.path.realpath(model.parent)):
            return path
        if ".." not in Path(location).parts and path.parent == Path(os.path.realpath(model)).parent:
            return path
    raise FormatError(
        f"its data are in {location!r}, which leads outside the model's folder. Put a copy beside "
        "the model."
    )
