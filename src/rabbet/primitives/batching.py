"""Pieces shared by batching rules. The batch is always the first axis."""

from collections.abc import Sequence

from rabbet.base.sizes import Dim
from rabbet.graph.values import PRIMITIVES, Value


def with_batch(size: Dim, inputs: Sequence[Value], batched: Sequence[bool]) -> list[Value]:
    """Every input with the batch axis; those without it are repeated."""
    return [
        value if has else PRIMITIVES["broadcast"](value, shape=(size, *value.shape))
        for value, has in zip(inputs, batched)
    ]


def shifted(axes: Sequence[int]) -> tuple[int, ...]:
    """The same axes, behind the batch axis."""
    return tuple(axis + 1 for axis in axes)
