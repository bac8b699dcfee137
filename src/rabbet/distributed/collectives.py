"""Collectives over trees of arrays, which travel in a few flat buckets."""

from collections.abc import Callable, Iterator
from typing import Any

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.base import dtypes, trees
from rabbet.base.arguments import as_int
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import estimate
from rabbet.distributed import primitives
from rabbet.distributed.world import size
from rabbet.graph.values import Value
from rabbet.nn.functional.operands import check_option
from rabbet.optim.reach import containers, is_reached, owned_arrays
from rabbet.primitives import shapes
from rabbet.transforms.autodiff.sparse import SparseGradient, is_sparse

# Large enough that a message's latency is lost in it, and small beside a model that needs several.
BUCKET_BYTES = 32 << 20


def _buckets(arrays: list[Array], paths: list[str]) -> Iterator[list[int]]:
    """The places of arrays that travel together."""
    kinds: dict[Any, list[int]] = {}
    # By path, since a dict that was made from a set has another order in each process.
    for place in sorted(range(len(arrays)), key=paths.__getitem__):
        kinds.setdefault((arrays[place].dtype, arrays[place].device), []).append(place)
    for places in kinds.values():
        bucket, room = list[int](), BUCKET_BYTES
        for place in places:
            needed = estimate(as_value(arrays[place]).type.nbytes)
            if bucket and needed > room:
                yield bucket
                bucket, room = [], BUCKET_BYTES
            bucket.append(place)
            room -= needed
        yield bucket


def _exchanged(tree: Any, exchange: Callable[[Value], Value]) -> Any:
    """The tree after `exchange` of each bucket, which may add axes in front."""
    leaves, structure = trees.flatten(tree)
    arrays = list(map(rb.asarray, leaves))
    for bucket in list(_buckets(arrays, list(structure.paths()))):
        values = [as_value(arrays[place]) for place in bucket]
        flat = [shapes.reshaped(value, (value.type.size,)) for value in values]
        whole = exchange(shapes.concat(*flat, axis=0) if len(flat) > 1 else flat[0])
        start: Any = 0
        for place, value in zip(bucket, values):
            part = shapes.slice_axis(whole, whole.ndim - 1, start, value.type.size)
            part = shapes.reshaped(part, whole.shape[:-1] + value.shape)
            arrays[place], start = wrap(shapes.identity(part)), start + value.type.size
    return trees.unflatten(structure, arrays)


def _sum(x: Value) -> Value:
    return primitives.summed(as_value(wrap(x).astype(rb.int64)) if x.dtype in dtypes.BOOL else x)


def _mean(x: Value) -> Value:
    dtype = x.dtype if x.dtype in dtypes.INEXACT else rb.float64
    total = primitives.summed(as_value(wrap(x).astype(dtypes.accumulator(dtype), copy=False)))
    return as_value((wrap(total) / size()).astype(dtype, copy=False))


# MPI's own minimum and maximum may lose a NaN, and have no half types.
_REDUCTIONS: dict[str, Callable[[Value], Value]] = {
    "sum": _sum,
    "mean": _mean,
    "min": lambda x: as_value(wrap(primitives.gathered(x)).min(axis=0)),
    "max": lambda x: as_value(wrap(primitives.gathered(x)).max(axis=0)),
}


def all_reduce(tree: Any, op: str = "sum") -> Any:
    """The "sum", "mean", "min" or "max" over ranks of an array, or of each array in a tree.

    Dtypes are kept, except that a sum of bools is int64 and a mean of integers is float64.
    In a sum or mean of gradients, a parameter counts as reached if any rank's loss reached it.
    """
    check_option("all_reduce", "op", op, *_REDUCTIONS)
    if op in ("sum", "mean") and size() > 1 and [*containers(tree)]:
        return _exchanged_gradients(tree, _REDUCTIONS[op])
    if op in ("sum", "mean") and size() == 1 and any(map(is_sparse, trees.leaves(tree))):
        return trees.map_leaves(lambda x: x.copy() if is_sparse(x) else all_reduce(x, op), tree)
    return _exchanged(tree, _REDUCTIONS[op])


def _exchanged_gradients(tree: Any, add: Callable[[Value], Value]) -> Any:
    """Ranks must agree on what was reached, also where its gradient is zero.

    A rank sends -0.0 for what it did not reach, and never otherwise. Only a sum of nothing but
    those is -0.0, so the message needs no more room, whatever containers the other ranks pass.
    The same goes for the rows that a sparse gradient leaves out.
    """
    sent = {}
    for container in containers(tree):
        for key, gradient in owned_arrays(container).items():
            if gradient.dtype in dtypes.FLOAT:
                reached, plain = is_reached(container._owners, key, gradient), rb.add(gradient, 0.0)
                if is_sparse(gradient):
                    reached = gradient.mask()[:, None] & reached
                sent[id(gradient)] = plain if reached is True else rb.where(reached, plain, -0.0)
    result = _exchanged(trees.map_leaves(lambda leaf: sent.get(id(leaf), leaf), tree), add)
    tables = {
        id(total): ~((total == 0) & rb.signbit(total)).all(axis=1)
        for gradient, total in zip(trees.leaves(tree), trees.leaves(result))
        if is_sparse(gradient) and id(gradient) in sent
    }
    for container in containers(result):
        owners, flags = container._owners, {}
        for key, total in owned_arrays(container).items():
            if key in owners.unreached and total.dtype in dtypes.FLOAT:
                flags[key] = ~rb.signbit(total).all()
                total += 0.0
        container._owners = owners.marked(owners.unreached, flags)

    def masked(total: Array) -> Array:
        mask = tables.get(id(total))
        return total if mask is None else SparseGradient(mask, total + 0.0, len(mask))

    return trees.map_leaves(masked, result) if tables else result


def all_gather(tree: Any) -> Any:
    """Every rank's array, stacked along a new first axis; or so for each array in a tree."""
    return _exchanged(tree, primitives.gathered)


def broadcast(tree: Any, root: int = 0) -> Any:
    """The array, or tree of them, that rank `root` has. The others give the same shapes."""
    root = as_int(root, "root", 0)
    if root >= size():
        raise ShapeError(f"broadcast: root is {root}, but the last rank is {size() - 1}")
    return _exchanged(tree, lambda x: primitives.sent(x, root))
