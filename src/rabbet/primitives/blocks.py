"""The primitive that runs a graph on blocks of rows which do not depend on each other."""

from typing import Any

import numpy as np

from rabbet.base.sizes import Dim, ceil_div, greatest
from rabbet.graph.interpreter import interpret, specialize
from rabbet.graph.nodes import Graph, Primitive
from rabbet.graph.values import Type
from rabbet.primitives.shapes import resized

# An axis, and how many of its elements make a row. None for an operand that each block reads
# whole, or for a result that each block has its own of, stacked along a new first axis.
Split = tuple[int, int] | None


def block_count(total: Dim, size: Dim) -> Any:
    """Even no rows make a block, since it also computes whatever does not depend on them."""
    return greatest(ceil_div(total, size), 1)


def _infer(
    *_: Type, body: Graph, size: Dim, total: Dim, results: tuple[Split, ...], **__: Any
) -> list[Type]:
    return [
        Type(var.dtype, resized(var.shape, split[0], total * split[1]))
        if split
        else Type(var.dtype, (block_count(total, size), *var.shape))
        for var, split in zip(body.outputs, results)
    ]


def _run(
    *arrays: np.ndarray,
    body: Graph,
    size: int,
    total: int,
    names: tuple[str, str],
    operands: tuple[Split, ...],
    results: tuple[Split, ...],
) -> list[np.ndarray]:
    types: Any = _infer(body=body, size=size, total=total, results=results)
    wholes = [np.empty(type.shape, type.dtype) for type in types]
    for number, start in enumerate(range(0, max(total, 1), size)):
        rows = min(size, total - start)

        def window(split: Any, start: int = start, stop: int = start + rows) -> tuple[slice, ...]:
            return (*[slice(None)] * split[0], slice(start * split[1], stop * split[1]))

        parts = [x[window(split)] if split else x for x, split in zip(arrays, operands)]
        made = interpret(specialize(body, dict(zip(names, (number, rows)))), parts)
        for whole, part, split in zip(wholes, made, results):
            whole[window(split) if split else number] = part
    return wholes


# `body` on each block of `size` rows out of `total`, the last of which may be short. Its sizes may
# use `names`: the block's number, and its count of rows.
blocks = Primitive("blocks", _infer, _run)
