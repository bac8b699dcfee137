"""Collectives as ordered primitives. A compiled program runs each as a call to the host.

The gradients are those of the sum of what every rank differentiates, so they are collectives too.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from rabbet.base import dtypes
from rabbet.distributed.world import rank, size, world
from rabbet.graph.nodes import Application, Direct, Primitive, Region
from rabbet.graph.values import Type, Value
from rabbet.primitives import shapes
from rabbet.primitives.pointwise import astype, where


def _exchange(name: str, x: Region) -> AbstractContextManager[Any]:
    return world().exchange(f"calls {name} with {x.length:,} values of {x.dtype.type.__name__}")


def _bytes(x: Region) -> Any:
    return world().mpi.buffer.fromaddress(x.address, x.length * x.dtype.itemsize)


def _sum(x: Region, total: Region) -> None:
    with _exchange("all_reduce", x) as link:
        link.Allreduce([_bytes(x), x.dtype.char], [_bytes(total), x.dtype.char])


def _gather(x: Region, parts: Region, ranks: int) -> None:
    with _exchange("all_gather", x) as link:
        link.Allgather(_bytes(x), _bytes(parts))


def _broadcast(x: Region, copy: Region, root: int) -> None:
    with _exchange(f"broadcast from rank {root}", x) as link:
        if link.rank == root:  # MPI makes this copy too, since the memory may be a device's.
            link.Sendrecv(_bytes(x), root, recvbuf=_bytes(copy), source=root)
        link.Bcast(_bytes(copy), root)


def _collective(
    name: str, infer: Callable[..., Type], run: Callable[..., None], *rules: Callable[..., Any]
) -> Primitive:
    def reference(x: np.ndarray, **params: Any) -> np.ndarray:
        shape: Any = infer(Type(x.dtype, x.shape), **params).shape
        arrays = np.ascontiguousarray(x), np.empty(shape, x.dtype)
        run(*[Region(array.ctypes.data, array.dtype, array.size) for array in arrays], **params)
        return arrays[1]

    direct = Direct(run, lambda device: device.startswith("cuda") and world().takes_cuda)
    return Primitive(name, infer, reference, *rules, ordered=True, direct=direct)


def summed(x: Value) -> Value:
    """The sum over ranks. Half types, which not every MPI can add, travel and add as float32."""
    wide = astype(x, dtypes.float32) if x.dtype in dtypes.HALF else x
    return astype(_rank_sum(wide), x.dtype) if size() > 1 else x


def on_any_rank(flag: bool) -> bool:
    return bool(_rank_sum.reference(np.array(flag, np.int32)))


def gathered(x: Value) -> Value:
    """Every rank's value, along a new first axis."""
    return _rank_gather(x, ranks=size()) if size() > 1 else shapes.reshaped(x, (1, *x.shape))


def sent(x: Value, root: int) -> Value:
    """The value that `root` has."""
    return _rank_broadcast(x, root=root) if size() > 1 else x


def _gather_gradient(step: Application, g: Value) -> list[Value]:
    return [shapes.reshaped(shapes.slice_axis(summed(g), 0, rank(), 1), g.shape[1:])]


def _gather_rows(rows: Any, inputs: Any, _: Any, ranks: int) -> Value:
    parts = gathered(*inputs)
    return shapes.permuted(parts, [1, 0, *range(2, parts.ndim)])


def _broadcast_gradient(step: Application, g: Value) -> list[Value]:
    # The zeros still depend on the sum, so that every rank differentiates it in turn.
    is_root = shapes.full(g.shape, rank() == step.params["root"], dtypes.bool_)
    return [where(is_root, summed(g), 0)]


_rank_sum = _collective(
    "all_reduce",
    shapes.like_first,
    _sum,
    lambda step, g: [summed(g)],
    lambda rows, inputs, _: summed(*inputs),
)
_rank_gather = _collective(
    "all_gather",
    lambda x, ranks: Type(x.dtype, (ranks, *x.shape)),
    _gather,
    _gather_gradient,
    _gather_rows,
)
_rank_broadcast = _collective(
    "broadcast_ranks",
    shapes.like_first,
    _broadcast,
    _broadcast_gradient,
    lambda rows, inputs, _, root: sent(inputs[0], root),
)
