"""A compiled program as bytes, so that a warm start needs neither the passes nor LLVM's compiler.

The format is a line of JSON, then each constant's bytes, then the object file.
"""

import json
from typing import Any

import numpy as np

from rabbet.backends.cpu.runtime.host import Failure
from rabbet.backends.cpu.runtime.program import Image
from rabbet.base import dtypes
from rabbet.base.memory import dense_copy


def storable(image: Image) -> bool:
    """A program that calls back into Python, or whose sizes are named, needs its plan."""
    plain = all(isinstance(handler, Failure) for handler in image.handlers)
    return plain and not image.names and all(isinstance(x, np.ndarray) for x in image.extras)


def as_bytes(image: Image) -> bytes:
    constants: Any = image.extras
    head = [image.handlers, [x.nbytes for x in constants], *image[4:]]
    return b"".join(
        [json.dumps(head).encode(), b"\n", *[x.tobytes() for x in constants], image.code]
    )


def from_bytes(data: bytes) -> Image:
    start = data.index(b"\n") + 1
    failures, lengths, *sizes = json.loads(data[:start])
    constants = []
    for length in lengths:
        constants.append(dense_copy(np.frombuffer(data, np.uint8, length, start), dtypes.uint8))
        start += length
    return Image(data[start:], (), [Failure(*failure) for failure in failures], constants, *sizes)
