"""Writing a model and its weights, so that a reader finds the old model or the new one."""

import glob
import hashlib
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from rabbet.base.files import atomic_write
from rabbet.interop.onnx.exporter.protos import element_type

LARGEST_MESSAGE = 2**31 - 1  # bytes, in Protocol Buffers
_TENSOR_HEADER = 1024  # bytes, at most, beside its name
_SMALL = 1024  # bytes. Such tensors stay in the model, where shape inference can read them.
_DIGITS = 16  # of the digest in the second file's name
_ALIGNMENT = 65536  # so that any system can map a large tensor


def _bytes_of(data: np.ndarray) -> memoryview:
    return np.ascontiguousarray(data).reshape(-1).view(np.uint8).data


def save(
    model: onnx.ModelProto,
    initializers: Mapping[str, np.ndarray],
    kinds: Mapping[str, str],
    path: Path,
) -> None:
    """Weights that do not fit go in a second file, whose name tells them from any others.

    So the model that is being replaced keeps its own weights until it is gone. Each tensor's
    description is its kind, by which `load` tells what to train.
    """
    sizes = [data.nbytes + len(name) + _TENSOR_HEADER for name, data in initializers.items()]
    fits = model.ByteSize() + sum(sizes) <= LARGEST_MESSAGE
    apart = {} if fits else {name: x for name, x in initializers.items() if x.nbytes > _SMALL}
    pattern = f"{glob.escape(path.name)}.{'[0-9a-f]' * _DIGITS}.data"
    earlier = {file.name for file in path.parent.glob(pattern)}
    location, offsets = _save_apart(apart, path) if apart else ("", {})
    for name, data in initializers.items():
        tensor = model.graph.initializer.add(
            name=name, dims=data.shape, data_type=element_type(data.dtype)
        )
        tensor.doc_string = kinds.get(name, "CONSTANT")
        if name in apart:
            tensor.data_location = onnx.TensorProto.EXTERNAL
            place = {"location": location, "offset": offsets[name], "length": data.nbytes}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
        else:
            tensor.raw_data = data.tobytes()
    try:
        with atomic_write(path) as file:
            file.write(model.SerializeToString())
    except OSError:
        if location and location not in earlier:
            path.with_name(location).unlink()
        raise
    for name in earlier - {location}:
        path.with_name(name).unlink(missing_ok=True)


def _save_apart(arrays: Mapping[str, np.ndarray], path: Path) -> tuple[str, dict[str, int]]:
    digest, offsets = hashlib.sha256(), {}
    for data in arrays.values():
        digest.update(b"%d:" % data.nbytes)
        digest.update(_bytes_of(data))
    location = f"{path.name}.{digest.hexdigest()[:_DIGITS]}.data"
    with atomic_write(path.with_name(location)) as file:
        for name, data in arrays.items():
            file.write(bytes(-file.tell() % (_ALIGNMENT if data.nbytes > _ALIGNMENT else 64)))
            offsets[name] = file.tell()
            file.write(_bytes_of(data))
    return location, offsets
