"""One model on every rank, each of which learns from its share of a batch."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self, TypeVar

from rabbet import arrays as rb
from rabbet import nn
from rabbet.arrays import Array, random
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.arrays.shard import rows_from, shard
from rabbet.arrays.stateful import Stateful
from rabbet.base import trees
from rabbet.base.arguments import as_int
from rabbet.base.errors import DTypeError
from rabbet.distributed.collectives import all_reduce, broadcast
from rabbet.distributed.world import rank, size
from rabbet.graph.values import Value
from rabbet.nn.members import generators
from rabbet.optim import clip_grad_norm
from rabbet.optim.optimizer import refuse_trace
from rabbet.optim.writes import commit

M = TypeVar("M", bound=nn.Module)


def _sum_over_ranks(tree: Any) -> Any:
    """A rank whose shard is empty adds nothing, even if it works on a row that stands in."""
    if (rows := shard.get()) and not rows.length:
        tree = trees.map_leaves(lambda leaf: rb.where(False, leaf, 0), tree)
    return all_reduce(tree)


class Shard:
    """This rank's share of a batch of `total` rows. Shares differ by one row at most.

    `rows` is its slice of the batch. Within `with`, random draws whose first axis is the batch,
    such as dropout's, give what these rows would get in the whole batch, and `cross_entropy` and
    `nll_loss` weigh each label as they would there. Under jit, enter it inside the function.
    """

    def __init__(self, total: int) -> None:
        self._total = as_int(total, "the number of rows", 0)
        each, spare = divmod(self._total, size())
        first, self._count = rank() * each + min(rank(), spare), each + (rank() < spare)
        self.rows = slice(first, first + self._count)

    def __enter__(self) -> Self:
        self._scope = rows_from(self.rows.start, self._count, self._pooled if size() > 1 else None)
        self._scope.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._scope.__exit__(*error)

    def _pooled(self, divisor: Value) -> Value:
        share = self._count / self._total if self._count else 1
        return as_value(_sum_over_ranks(wrap(divisor)) * share)

    def weighted(self, loss: Any) -> Array:
        """A mean over these rows, scaled so that its mean over ranks is that of the whole batch."""
        if self._count == 0:
            # The mean of no rows is NaN, yet the backward pass must still make its exchanges.
            return rb.where(False, loss, 0)
        return rb.asarray(loss) * (self._count * size() / self._total)


def _from_first(arrays: Iterable[Array]) -> None:
    handles = list(arrays)
    commit(list(zip(handles, broadcast(handles))))


def synchronize(model: M) -> M:
    """Give every rank rank 0's parameters and buffers, and its place in the random streams."""
    streams = [random.shared, *generators(model).values()]
    _from_first([*model._arrays().values(), *(stream._state for stream in streams)])
    return model


def share_batch_norm(model: M) -> M:
    """Make the model's batch norms use, in training, the statistics of all ranks' rows.

    The running statistics of instance norms are shared too.
    """
    for module in model.modules():
        if size() > 1 and hasattr(module, "_sum_over_ranks"):
            module._sum_over_ranks = _sum_over_ranks
    return model


class DistributedOptimizer(Stateful):
    """Any optimizer, stepping by the mean of all ranks' gradients.

    Making it gives every rank rank 0's parameters. Other attributes are those of `optimizer`.
    """

    optimizer: Any

    def __init__(self, optimizer: Any) -> None:
        refuse_trace(self)
        if not hasattr(optimizer, "step") or not hasattr(optimizer, "param_groups"):
            raise DTypeError(f"an optimizer is needed here, not {type(optimizer).__name__}")
        self.optimizer = optimizer
        _from_first(p for group in optimizer.param_groups for p in group["params"])

    def _pooled(self, grads: Any) -> tuple[Any, Any]:
        return self.optimizer, all_reduce(grads, "mean")

    def step(self, grads: Any, max_norm: Any = None, *, where: Any = None) -> None:
        """Update from the gradients' mean, clipped to `max_norm` if that is given.

        Nothing changes if `where` is false on any rank.
        """
        optimizer, grads = self._pooled(grads)
        grads = grads if max_norm is None else clip_grad_norm(grads, max_norm)[0]
        optimizer.step(grads, **{} if where is None else {"where": all_reduce(where, "min")})

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name == "optimizer" or name.startswith("__"):
                raise AttributeError(name)
            return getattr(self.optimizer, name)

        def __setattr__(self, name, value):
            if name == "optimizer":
                return super().__setattr__(name, value)
            return setattr(self.optimizer, name, value)
