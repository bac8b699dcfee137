"""One update from the gradients of several batches."""

from collections.abc import Mapping
from typing import Any

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.handle import read, write
from rabbet.arrays.stateful import Stateful
from rabbet.base.arguments import as_int
from rabbet.graph.builder import level
from rabbet.nn import Parameter
from rabbet.nn.module import StateDictError
from rabbet.nn.parameter import converted
from rabbet.optim.clipping import clip_grad_norm
from rabbet.optim.matching import Matched
from rabbet.optim.optimizer import Optimizer, State, pooled, refuse_trace
from rabbet.optim.reach import Reached, as_vector
from rabbet.optim.scaling import GradScaler
from rabbet.optim.writes import all_or_none, commit, follow, widest_float
from rabbet.transforms.autodiff.owners import GradientList, Owners
from rabbet.transforms.autodiff.sparse import SparseGradient, is_sparse


class Accumulator(Stateful):
    """Gathers gradients, and gives the optimizer their mean at every `steps`-th call.

    The mean is unscaled by `scaler` and clipped to `max_norm` first, if they are given. One
    compiled function serves every call. A parameter that no call reached is left as it is.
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
        self._reached = rb.zeros(0, rb.bool)  # for each parameter, since the last update

    def _ready(self) -> str:
        """Fit the state to the optimizer's parameters as they are now, and give their device."""
        parameters = self.optimizer._roster.parameters
        with level(None):
            device = parameters[0].device
            if added := len(parameters) - len(self._reached):
                write(self._reached, read(rb.pad(self._reached, (0, added))))
        follow(self._reached, rb.bool, device)
        follow(self._count, rb.int64, device)
        follow(self._weight, widest_float(device), device)
        return device

    def _sum(self, parameter: Parameter) -> Array:
        return self._sums.ready(parameter, {"sum": 0})["sum"]

    def _lookups(self) -> dict[Parameter, Array]:
        """For a lazy optimizer: in how many of the calls each row of a table was looked up."""
        lazy = self.optimizer._is_lazy
        tables = [p for p in self.optimizer._roster.parameters if lazy and p.requires_grad]
        return {p: self._sums.ready(p, {"lookups": 0}, {"lookups": 1})["lookups"] for p in tables}

    @all_or_none
    def step(self, grads: Any, weight: Any = 1.0) -> Array:
        """Add gradients, and return whether that made an update due.

        `weight` is their share in the mean: give the number of rows if batches differ in size.
        """
        share = rb.asarray(weight, widest_float(self._ready()))
        _, (grads, share) = pooled(self.optimizer, (grads, share))
        return self._settle(self.optimizer._roster.match(grads), 1, share, self.steps)

    @all_or_none
    def flush(self) -> Array:
        """Update from whatever has been gathered, as at an epoch's end. Says if there was any."""
        return self._settle({}, 0, rb.zeros((), widest_float(self._ready())), 1)

    def _settle(self, grads: Matched, more: int, share: Array, needed: int) -> Array:
        optimizer, _ = pooled(self.optimizer, ())
        parameters, device = optimizer._roster.parameters, self._weight.device
        sums = {p: self._sum(p) for p in parameters if p.requires_grad}
        now: list[Reached] = [id(p) in grads and grads[id(p)][1] for p in parameters]
        lookups = self._lookups()
        for parameter, old in sums.items():
            if id(parameter) in grads:
                part = rb.asarray(share, old.dtype, device=old.device)
                grad = optimizer._accepted(grads[id(parameter)][0])
                sums[parameter] = old + grad.astype(old.dtype) * part
                if parameter in lookups and is_sparse(grad):
                    lookups[parameter] = lookups[parameter] + grad.mask()
        reached = self._reached | as_vector(now, device)
        count, weight = self._count + more, self._weight + share.to_device(device)
        due, factor = count >= needed, rb.where(weight > 0, 1 / weight, 0)
        flags = {at: reached[at] for at, flag in enumerate(now) if flag is not True}
        found = {p: total * factor.astype(total.dtype) for p, total in sums.items()}
        found |= {p: SparseGradient(n > 0, found[p], len(n)) for p, n in lookups.items()}
        means = GradientList(map(found.get, parameters))
        means._owners = Owners(dict(enumerate(parameters)), flags.keys(), flags)
        if self.scaler is not None:
            self.scaler.step(optimizer, means, self.max_norm, where=due)
        else:
            means = means if self.max_norm is None else clip_grad_norm(means, self.max_norm)[0]
            optimizer.step(means, where=due)
        writes = [(self._count, count), (self._weight, weight), (self._reached, reached)]
        writes += [(self._sum(parameter), total) for parameter, total in sums.items()]
        writes += zip(self._lookups().values(), lookups.values())
        commit([(array, rb.where(due, False, value)) for array, value in writes])
        return due

    def state_dict(self) -> dict[str, Any]:
        """What has been gathered since the last update. The optimizer has its own."""
        numbered = enumerate(self.optimizer._roster.parameters)
        sums = {index: self._sum(p) for index, p in numbered if p.requires_grad}
        self._ready()
        counts = {"count": int(self._count), "weight": float(self._weight)}
        tables = {"lookups": list(lookups.values())} if (lookups := self._lookups()) else {}
        return counts | tables | {"sums": sums, "reached": self._reached.tolist()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`."""
        own, given = self.state_dict()["sums"], {int(k): v for k, v in state_dict["sums"].items()}
        if own.keys() != given.keys():
            raise StateDictError(f"this state has sums for parameters {[*given]}, not {[*own]}")
        pairs = [(own[index], given[index]) for index in own]
        pairs += [(self._count, state_dict["count"]), (self._weight, state_dict["weight"])]
        pairs += zip(self._lookups().values(), state_dict.get("lookups", ()))
        # Where it is not stored, every step has reached every parameter.
        everywhere = [bool(state_dict["count"])] * len(self._reached)
        pairs.append((self._reached, state_dict.get("reached", everywhere)))
        commit([(array, converted("an accumulated value", value, array)) for array, value in pairs])
