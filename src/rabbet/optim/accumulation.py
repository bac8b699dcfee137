"""One update from the gradients of several batches."""

from collections.abc import Mapping
from typing import Any

from rabbet import array as rb
from rabbet.array import Array
from rabbet.array.stateful import Stateful
from rabbet.base.arguments import as_int
from rabbet.nn import Parameter
from rabbet.nn.module import StateDictError
from rabbet.nn.parameter import converted
from rabbet.optim.clipping import clip_grad_norm
from rabbet.optim.optimizer import Optimizer, State, commit, follow, pooled, refuse_trace
from rabbet.optim.scaling import GradScaler


class Accumulator(Stateful):
    """Gathers gradients, and gives the optimizer their mean at every `steps`-th call.

    The mean is unscaled by `scaler` and clipped to `max_norm` first, if they are given. One
    compiled function serves every call.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        steps: int,
        max_norm: float | None = None,
        scaler: GradScaler | None = None,
    ) -> None:
        refuse_trace(self)
        self.optimizer, self.steps = optimizer, as_int(steps, "steps", 1)
        self.max_norm, self.scaler = max_norm, scaler
        self._sums = State()
        self._count, self._weight = rb.zeros((), rb.int64), rb.zeros((), rb.float64)

    def _sum(self, parameter: Parameter) -> Array:
        return self._sums.ready(parameter, {"sum": 0})["sum"]

    def step(self, grads: Any, weight: Any = 1.0) -> Array:
        """Add gradients, and return whether that made an update due.

        `weight` is their share in the mean: give the number of rows if batches differ in size.
        """
        _, (grads, share) = pooled(self.optimizer, (grads, rb.asarray(weight, rb.float64)))
        roster = self.optimizer._roster
        matched, sums = roster.match(grads), {}
        for parameter in roster.parameters:
            if id(parameter) in matched:
                old = self._sum(parameter)
                part = rb.asarray(share, old.dtype, device=old.device)
                sums[parameter] = old + matched[id(parameter)].astype(old.dtype) * part
        return self._settle(sums, 1, share, self.steps)

    def flush(self) -> Array:
        """Update from whatever has been gathered, as at an epoch's end. Says if there was any."""
        sums = {p: self._sum(p) for p in list(self._sums) if p.requires_grad}
        return self._settle(sums, 0, rb.zeros((), rb.float64), 1)

    def _settle(self, sums: dict[Parameter, Array], more: int, share: Array, needed: int) -> Array:
        optimizer, _ = pooled(self.optimizer, ())
        parameters = optimizer._roster.parameters
        device = parameters[0].device
        follow(self._count, rb.int64, device)
        follow(self._weight, rb.float64, device)
        count, weight = self._count + more, self._weight + share.to_device(device)
        due, factor = count >= needed, rb.where(weight > 0, 1 / weight, 0)
        means = [sums[p] * factor.astype(sums[p].dtype) if p in sums else None for p in parameters]
        if self.scaler is not None:
            self.scaler.step(optimizer, means, self.max_norm, where=due)
        else:
            means = means if self.max_norm is None else clip_grad_norm(means, self.max_norm)[0]
            optimizer.step(means, where=due)
        writes = [(self._count, count), (self._weight, weight)]
        writes += [(self._sum(parameter), total) for parameter, total in sums.items()]
        commit([(array, rb.where(due, 0, value)) for array, value in writes])
        return due

    def state_dict(self) -> dict[str, Any]:
        """What has been gathered since the last update. The optimizer has its own."""
        numbered = enumerate(self.optimizer._roster.parameters)
        sums = {index: self._sum(p) for index, p in numbered if p.requires_grad}
        return {"count": int(self._count), "weight": float(self._weight), "sums": sums}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`."""
        own, given = self.state_dict()["sums"], {int(k): v for k, v in state_dict["sums"].items()}
        if own.keys() != given.keys():
            raise StateDictError(f"this state has sums for parameters {[*given]}, not {[*own]}")
        pairs = [(own[index], given[index]) for index in own]
        pairs += [(self._count, state_dict["count"]), (self._weight, state_dict["weight"])]
        commit([(array, converted("an accumulated value", value, array)) for array, value in pairs])
