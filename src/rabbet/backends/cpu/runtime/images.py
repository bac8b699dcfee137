"""A compiled program as bytes, so that a warm start needs neither the passes nor LLVM's compiler.

The format is a line of JSON, then each constant's bytes, then any prologue, then the object file.
"""

import json
from typing import Any

import numpy as np

from rabbet.backends.cpu.runtime.host import Failure
from rabbet.backends.cpu.runtime.program import Image
from rabbet.base import dtypes
from rabbet.base.memory import dense_copy
from rabbet.graph.prologues import Kept
from rabbet.graph.values import Type


def storable(image: Image) -> bool:
    """A program that calls back into Python, or whose sizes are named, needs its plan."""
    plain = all(isinstance(handler, Failure) for handler in image.handlers)
    plain &= image.prologue is None or storable(image.prologue)
    return plain and not image.names and all(isinstance(x, np.ndarray) for x in image.extras)


def as_bytes(image: Image) -> bytes:
    constants: Any = image.extras
    prologue = as_bytes(image.prologue) if image.prologue else b""
    kept = [(type.dtype.name, type.shape, recipe, weights) for type, recipe, weights in image.kept]
    sizes = image.nbytes, image.scratch_bytes, image.unlocks
    head = [image.handlers, [x.nbytes for x in constants], sizes, len(prologue), kept]
    return b"".join(
        [json.dumps(head).encode(), b"\n", *[x.tobytes() for x in constants], prologue, image.code]
    )


def from_bytes(data: bytes) -> Image:
    start = data.index(b"\n") + 1
    failures, lengths, sizes, prologue_bytes, kept = json.loads(data[:start])
    constants = []
    for length in lengths:
        constants.append(dense_copy(np.frombuffer(data, np.uint8, length, start), dtypes.uint8))
        start += length
    end, handlers = start + prologue_bytes, [Failure(*failure) for failure in failures]
    return Image(data[end:], (), handlers, constants, *sizes)._replace(
        prologue=from_bytes(data[start:end]) if prologue_bytes else None,
        kept=[
            Kept(Type(dtypes.BY_NAME[dtype], tuple(shape)), recipe, tuple(weights))
            for dtype, shape, recipe, weights in kept
        ],
    )
