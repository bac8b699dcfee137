"""`rb.save` and `rb.load`: trees of arrays as safetensors files.

Each array is a tensor named by its dotted path. The metadata holds the format's version, the tree
around the arrays, as JSON, and a checksum, which a reader does without if it is absent. The
safetensors library checks every file that is read; the bytes go straight between the file and the
arrays, so neither direction needs a second copy of a model.
"""

import json
import math
import os
import warnings
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np

from rabbet.arrays.claims import at_standstill
from rabbet.arrays.convert import concrete, is_array
from rabbet.arrays.core import Array, wrap
from rabbet.arrays.devices import placed
from rabbet.arrays.handle import Handle
from rabbet.arrays.sparse.formats import FORMATS, SparseArray
from rabbet.base import dtypes
from rabbet.base.errors import DTypeError, FormatError, RabbetError, RabbetWarning, TraceError
from rabbet.base.files import atomic_write
from rabbet.base.forks import import_whole
from rabbet.base.memory import allocate
from rabbet.base.trees import DEEPEST
from rabbet.graph.builder import thread
from rabbet.graph.values import Const

FORMAT_VERSION = 1
_LONGEST_HEADER = 100_000_000  # the format's own limit
_VERSION_KEY, _TREE_KEY, _CHECKSUM_KEY = "rabbet.format_version", "rabbet.tree", "rabbet.crc32"
_CODES = {dtype: f"{dtype.kind.upper()}{8 * dtype.itemsize}" for dtype in dtypes.REAL}
_CODES |= {dtypes.bool_: "BOOL", dtypes.bfloat16: "BF16"}
_DTYPES = {code: dtype for dtype, code in _CODES.items()} | {"C64": dtypes.complex64}
# These are read as bfloat16, which holds each of their values exactly.
_BYTE_FLOATS = {
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
Path = str | os.PathLike[str]


def save(path: Path, state: Any) -> None:
    """Write a safetensors file, which takes the place of `path` only once it is whole.

    `state` is a Module, whose `state_dict` is saved, or any nest of dicts, lists and tuples that
    holds dense and sparse arrays, numbers, strings and None. The same state gives the same bytes.
    """
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"save takes the path first and then the state, not {type(path).__name__}")
    if thread.trace is not None:
        raise TraceError(f"rb.save is called inside {thread.trace.kind}. Call it outside.")
    tensors: dict[str, np.ndarray] = {}
    # Holding the data keeps other threads from overwriting it afterwards.
    tree = at_standstill(lambda: _described(state, (), tensors))
    metadata = {_VERSION_KEY: str(FORMAT_VERSION), _TREE_KEY: json.dumps(tree)}
    metadata[_CHECKSUM_KEY] = _checksum(metadata, tensors)
    # Widest first, so that every tensor is aligned.
    names = sorted(tensors, key=lambda name: -tensors[name].itemsize)
    header: dict[str, Any] = {"__metadata__": metadata}
    end = 0
    for name in names:
        data, start = tensors[name], end
        end += data.nbytes
        code = _CODES[dtypes.as_dtype(data.dtype)]
        header[name] = {"dtype": code, "shape": data.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > _LONGEST_HEADER:
        raise FormatError(
            f"{path}: the state has too much outside arrays. Put long lists in arrays."
        )
    with atomic_write(path) as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(_bytes(tensors[name]))


def _bytes(data: np.ndarray) -> memoryview:
    flat = np.ascontiguousarray(data, dtypes.as_dtype(data.dtype)).reshape(-1).view(np.uint8)
    return (np.minimum(flat, 1) if data.dtype == dtypes.bool_ else flat).data


def _checksum(metadata: Mapping[str, str], tensors: Mapping[str, np.ndarray]) -> str:
    """Of the contents, so that it survives a program that only lays the file out anew."""
    total = zlib.crc32(json.dumps(metadata.get(_TREE_KEY)).encode())
    for name, data in sorted(tensors.items()):
        total = zlib.crc32(json.dumps([name, data.dtype.name, data.shape]).encode(), total)
        total = zlib.crc32(_bytes(data), total)
    return f"{total:08x}"


def _described(state: Any, path: tuple[Any, ...], tensors: dict[str, np.ndarray]) -> Any:
    """`state` as JSON, with its arrays moved to `tensors`."""
    name = ".".join(map(str, path)) or "array"
    if len(path) > DEEPEST:
        raise DTypeError(f"cannot save a state more than {DEEPEST} deep. Does it contain itself?")
    if is_array(state):
        data = concrete(state) if isinstance(state, Handle) else np.asarray(state)
        name = name.encode(errors="replace").decode()
        while name in tensors or name == "__metadata__":
            name += "_"
        complex_ = dtypes.as_dtype(data.dtype) in dtypes.COMPLEX
        tensors[name] = np.stack([data.real, data.imag], -1) if complex_ else data
        return {"complex" if complex_ else "array": name}
    if isinstance(state, SparseArray):
        names, arrays, form = state._settled("save")._tree_flatten()
        parts = [_described(x, (*path, part), tensors) for part, x in zip(names, arrays)]
        return {"sparse": [state.format, form.shape, parts]}
    if state is None or isinstance(state, bool | int | float | str):
        return state
    if hasattr(state, "state_dict"):
        return _described(state.state_dict(), path, tensors)
    if isinstance(state, list | tuple):
        items = [_described(item, (*path, n), tensors) for n, item in enumerate(state)]
        return items if isinstance(state, list) else {"tuple": items}
    if isinstance(state, Mapping) and all(isinstance(key, str | int) for key in state):
        return {"dict": [[k, _described(item, (*path, k), tensors)] for k, item in state.items()]}
    raise DTypeError(
        f"cannot save the {type(state).__name__}{f' at {name!r}' if path else ''}. A state holds "
        "arrays, numbers, strings and None, in lists, tuples and dicts with string or integer keys."
    )


def load(path: Path, device: Any = None) -> Any:
    """The state that `save` wrote, or for anyone else's safetensors file a dict of its arrays.

    Loading never runs code. A file that is damaged or of another kind raises FormatError. Plain
    weights that fail their checksum only warn, since another program may have edited them.
    """
    with open(path, "rb") as file:
        header = _checked_header(file, path)
        metadata = header.pop("__metadata__", None) or {}
        version = metadata.get(_VERSION_KEY, str(FORMAT_VERSION))
        if version != str(FORMAT_VERSION):
            raise FormatError(
                f"{path} has format version {version}, and this Rabbet reads version "
                f"{FORMAT_VERSION}. Upgrade Rabbet."
            )
        start = file.tell()
        tensors = {name: _tensor(file, start, path, name, header[name]) for name in header}
    try:
        tree = json.loads(metadata[_TREE_KEY]) if _TREE_KEY in metadata else None
        names = _flat_names(tree)
        if _CHECKSUM_KEY in metadata and metadata[_CHECKSUM_KEY] != _checksum(metadata, tensors):
            message = f"{path} is damaged, or another program has edited it: its checksum is wrong."
            if names is None:
                raise FormatError(f"{message} safetensors.numpy.load_file reads it unchecked.")
            warnings.warn(message, RabbetWarning, stacklevel=2)
        # Another program may have changed the tensors of a flat dict, and kept our metadata.
        if _TREE_KEY not in metadata or names not in (None, tensors.keys()):
            return {name: _array(data, device) for name, data in tensors.items()}
        return _restored(tree, tensors, device)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        if isinstance(error, RabbetError):
            raise
        raise FormatError(f"{path}: the description of its state is damaged ({error!r})") from None


def _flat_names(tree: Any) -> set[str] | None:
    """The keys of a dict that holds only arrays, as a Module's weights do."""
    pairs = tree.get("dict") if isinstance(tree, dict) else None
    flat = pairs is not None and all(item == {"array": key} for key, item in pairs)
    return {key for key, _ in pairs or ()} if flat else None


def _checked_header(file: BinaryIO, path: Path) -> dict[str, Any]:
    safetensors = import_whole("safetensors")  # Here, to keep `import rabbet` quick.
    first, size = file.read(9), os.fstat(file.fileno()).st_size
    try:
        with safetensors.safe_open(path, "numpy"):
            file.seek(8)
            return json.loads(file.read(int.from_bytes(first[:8], "little")))
    except (safetensors.SafetensorError, ValueError) as error:
        if first[8:] == b"{":
            cause = f"it is damaged or cut short at {size:,} bytes ({error})"
        elif first.startswith((b"PK", b"\x80")):
            cause = (
                "it is a zip archive or a pickle, such as .npz or PyTorch's .pt. Convert it with "
                "safetensors.torch.save_file, or for Chainer's .npz use nn.load_chainer"
            )
        elif first.startswith(b"version h"):
            cause = "it is a Git LFS pointer. Fetch the file itself with `git lfs pull`"
        else:
            cause = "it does not begin with a safetensors header" if size else "it is empty"
        raise FormatError(f"{path} cannot be read as a safetensors file: {cause}.") from None


def _tensor(file: BinaryIO, start: int, path: Path, name: str, entry: Any) -> np.ndarray:
    code, shape = entry["dtype"], tuple(entry["shape"])
    if code not in _DTYPES and code not in _BYTE_FLOATS:
        raise FormatError(f"{path}: {name!r} has the dtype {code}, which Rabbet cannot read")
    if len(shape) > 64 or math.prod(filter(None, shape)) >= 2**59:
        raise FormatError(f"{path}: {name!r} has the shape {shape[:65]}, which no array can have")
    data = allocate(shape, _DTYPES.get(code, dtypes.uint8))
    file.seek(start + entry["data_offsets"][0])
    if file.readinto(data.reshape(-1).view(np.uint8).data) != data.nbytes:  # type: ignore[attr-defined]
        raise FormatError(f"{path} is cut short, in {name!r}")
    if code in _BYTE_FLOATS:
        narrow = data.view(getattr(ml_dtypes, _BYTE_FLOATS[code]))
        return narrow.astype(np.float32).astype(dtypes.bfloat16)
    # Compiled code takes a bool to be exactly 0 or 1.
    return np.asarray(data.view(np.uint8) != 0) if code == "BOOL" else data


def _array(data: np.ndarray, device: Any) -> Array:
    return wrap(placed(Const(data), device))


def _restored(tree: Any, tensors: dict[str, np.ndarray], device: Any) -> Any:
    if isinstance(tree, list):
        return [_restored(item, tensors, device) for item in tree]
    if not isinstance(tree, dict):
        return tree
    ((kind, content),) = tree.items()
    if kind == "array":
        return _array(tensors.pop(content), device)
    if kind == "complex":
        parts = tensors.pop(content)
        dtype = {dtypes.float32: dtypes.complex64, dtypes.float64: dtypes.complex128}[parts.dtype]
        return _array(parts.view(dtype).reshape(parts.shape[:-1]).copy(), device)
    if kind == "sparse":
        format, shape, parts = content
        data, minor, major = _restored(list(parts), tensors, device)
        given = (data, (major, minor)) if format == "coo" else (data, minor, major)
        return FORMATS[format](given, shape)
    if kind == "tuple":
        return tuple(_restored(list(content), tensors, device))
    return {key: _restored(item, tensors, device) for key, item in tree["dict"]}
