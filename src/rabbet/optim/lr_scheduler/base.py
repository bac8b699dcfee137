"""The bases of schedules.

A rule is written once, over `xp`: NumPy for Python numbers, and Rabbet under a trace.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rabbet import arrays as rb
from rabbet.arrays.stateful import Stateful
from rabbet.base.arguments import as_int
from rabbet.base.errors import SettingError
from rabbet.graph.builder import thread
from rabbet.optim.optimizer import Optimizer, refuse_trace
from rabbet.optim.writes import all_or_none, commit


def per_group(optimizer: Optimizer, name: str, given: Any) -> tuple[Any, ...]:
    count = len(optimizer.param_groups)
    values = tuple(given) if isinstance(given, list | tuple) else (given,) * count
    if len(values) != count:
        raise SettingError(f"{name} has {len(values)} items for {count} parameter groups")
    return values


def within(name: str, value: float, low: float = 0, high: float = math.inf) -> float:
    if not low <= value <= high:
        raise SettingError(f"{name} must be from {low} to {high}, not {value}")
    return float(value)


class Schedule(Stateful):
    def __init__(self, optimizer: Optimizer) -> None:
        refuse_trace(self)
        if not hasattr(optimizer, "param_groups"):
            raise SettingError(f"a schedule takes an optimizer, not {type(optimizer).__name__}")
        self.optimizer = optimizer

    def get_last_lr(self) -> list[Any]:
        """Each group's learning rate now."""
        return [group["lr"] for group in self.optimizer.param_groups]

    @all_or_none
    def _set(self, rates: Sequence[Any]) -> None:
        for group, rate in zip(self.optimizer.param_groups, rates):
            group["lr"] = rate


class LRScheduler(Schedule):
    """The base of schedules. A subclass defines `factor`, or `get_lr` as in PyTorch.

    A step moves the rate by the ratio of successive factors, so schedules on one optimizer
    multiply, and a rate that is set by hand is scaled from there on.

    With `last_epoch`, the schedule goes on after `last_epoch + 1` steps. An optimizer whose state
    was loaded has the rate for that step already, and a new one is given it.
    """

    eta_min = 0.0  # the rate at a factor of zero
    _absolute = False  # whether the rate depends on the step alone

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        super().__init__(optimizer)
        self._epoch = rb.asarray(as_int(last_epoch, "last_epoch", -1), rb.int64)
        groups = optimizer.param_groups
        loaded = all("initial_lr" in group for group in groups)
        self.base_lrs = tuple(group.setdefault("initial_lr", group["lr"]) for group in groups)
        if self.last_epoch < 0 or self._absolute or type(self).get_lr is not LRScheduler.get_lr:
            self.step()
        else:
            self._epoch += 1
            if not loaded:
                self._catch_up()

    def _catch_up(self) -> None:
        t = np.float64(self.last_epoch)
        self._set([self._from_start(t, index, base) for index, base in enumerate(self.base_lrs)])

    def _from_start(self, t: Any, index: int, rate: Any) -> Any:
        """A group's rate after `t` steps, from its rate before the schedule began."""
        if self._absolute:
            return self._rate(np, t, index, rate)
        return self.eta_min + (rate - self.eta_min) * self.factor(np, t)

    @property
    def last_epoch(self) -> Any:
        """The number of steps so far. Inside a trace it is an array."""
        return int(self._epoch) if thread.trace is None else self._epoch.copy()

    def factor(self, xp: Any, t: Any) -> Any:
        """The share of the initial rate to use after `t` steps, a float of the namespace `xp`.

        `t` is float64, except in a program for a device that has no float64.
        """
        raise NotImplementedError

    def _rate(self, xp: Any, t: Any, index: int, rate: Any) -> Any:
        """A group's rate after `t` steps, from its rate before the last."""
        before = xp.where(t > 0, self.factor(xp, xp.maximum(t - 1, 0)), 1.0)
        whole = xp.where(
            before > 0,
            (rate - self.eta_min) / xp.where(before > 0, before, 1.0),
            self.base_lrs[index] - self.eta_min,
        )
        now = self.factor(xp, t)
        return xp.where(now == before, rate, self.eta_min + whole * now)

    def _clock(self) -> tuple[Any, Any]:
        if thread.trace is None:
            return np, np.float64(self.last_epoch)
        return rb, self._epoch.astype(self.optimizer.param_groups[0]["lr"].dtype)

    def get_lr(self) -> list[Any]:
        """Each group's rate for step `last_epoch`. `step` calls it once."""
        xp, t = self._clock()
        rates = self.get_last_lr()[: len(self.base_lrs)]
        return [self._rate(xp, t, index, rate) for index, rate in enumerate(rates)]

    @all_or_none
    def step(self) -> None:
        """Move on by one step, and set the optimizer's rates."""
        commit([(self._epoch, self._epoch + 1)])
        self._set(self.get_lr())

    def state_dict(self) -> dict[str, Any]:
        """The position in the schedule. The constructor's arguments are not part of it."""
        rates = {"base_lrs": list(self.base_lrs), "_last_lr": self.get_last_lr()}
        return {"last_epoch": self.last_epoch, **rates}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, with the rates that the optimizer had then."""
        epoch = as_int(state_dict["last_epoch"], "last_epoch")
        bases = per_group(self.optimizer, "base_lrs", state_dict["base_lrs"])
        self._set(per_group(self.optimizer, "_last_lr", state_dict["_last_lr"]))
        self.base_lrs = tuple(map(float, bases))
        self._epoch[...] = epoch
