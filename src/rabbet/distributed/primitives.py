"""Collectives as ordered primitives. A compiled program runs each as a call to the host.

The gradients are those of the sum of what every rank differentiates, so they are collectives too.
"""

from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from rabbet.base import dtypes
from rabbet.distributed.world import rank, size, world
from rabbet.graph.nodes import Primitive, Step
from rabbet.graph.values import Type, Value
from rabbet.primitives import shapes
from rabbet.primitives.pointwise import astype


def _exchange(name: str, x: np.ndarray) -> AbstractContextManager[Any]:
    return world().exchange(f"calls {name} with {x.size:,} values of {x.dtype.type.__name__}")


def _flat(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x).reshape(-1)


def _sum(x: np.ndarray) -> np.ndarray:
    total = np.empty(x.shape, x.dtype)
    with _exchange("all_reduce", x) as link:
        link.Allreduce(_flat(x), _flat(total))
    return total


def _gather(x: np.ndarray, ranks: int) -> np.ndarray:
    parts = np.empty((ranks, *x.shape), x.dtype)
    with _exchange("all_gather", x) as link:
        link.Allgather(_flat(x).view(np.uint8), _flat(parts).view(np.uint8))
    return parts


def _broadcast(x: np.ndarray, root: int) -> np.ndarray:
    copy = np.array(x, order="C")
    with _exchange(f"broadcast from rank {root}", x) as link:
        link.Bcast(_flat(copy).view(np.uint8), root)
    return copy


def summed(x: Value) -> Value:
    """The sum over ranks. Half types, which not every MPI can add, travel and add as float32."""
    wide = astype(x, dtypes.float32) if x.dtype in dtypes.HALF else x
    return astype(_rank_sum(wide), x.dtype) if size() > 1 else x


def gathered(x: Value) -> Value:
    """Every rank's value, along a new first axis."""
    return _rank_gather(x, ranks=size()) if size() > 1 else shapes.reshaped(x, (1, *x.shape))


def sent(x: Value, root: int) -> Value:
    """The value that `root` has."""
    return _rank_broadcast(x, root=root) if size() > 1 else x


def _gather_gradient(step: Step, g: Value) -> list[Value]:
    return [shapes.reshaped(shapes.slice_axis(summed(g), 0, rank(), 1), g.shape[1:])]


def _gather_rows(rows: Any, inputs: Any, _: Any, ranks: int) -> Value:
    parts = gathered(*inputs)
    return shapes.permuted(parts, [1, 0, *range(2, parts.ndim)])


def _broadcast_gradient(step: Step, g: Value) -> list[Value]:
    total = summed(g)
    return [total if rank() == step.params["root"] else shapes.full_like(total, 0)]


_rank_sum = Primitive(
    "all_reduce",
    shapes.like_first,
    _sum,
    lambda step, g: [summed(g)],
    lambda rows, inputs, _: summed(*inputs),
    ordered=True,
)
_rank_gather = Primitive(
    "all_gather",
    lambda x, ranks: Type(x.dtype, (ranks, *x.shape)),
    _gather,
    _gather_gradient,
    _gather_rows,
    ordered=True,
)
_rank_broadcast = Primitive(
    "broadcast_ranks",
    shapes.like_first,
    _broadcast,
    _broadcast_gradient,
    lambda rows, inputs, _, root: sent(inputs[0], root),
    ordered=True,
)
