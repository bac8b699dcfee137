"""Schedules made of others."""

from collections.abc import Sequence
from typing import Any

from rabbet.base.arguments import as_ints
from rabbet.base.errors import SettingError
from rabbet.optim.lr_scheduler.base import LRScheduler
from rabbet.optim.optimizer import Optimizer


def _parts(optimizer: Optimizer, schedulers: Sequence[LRScheduler]) -> tuple[LRScheduler, ...]:
    """The parts of a joint schedule. Each set the rates when it was made, which is undone."""
    for part in schedulers:
        if not isinstance(part, LRScheduler) or type(part).get_lr is not LRScheduler.get_lr:
            raise SettingError(f"{type(part).__name__} cannot be a part of another schedule")
        if part.optimizer is not optimizer:
            raise SettingError("the parts of a schedule must all be on its optimizer")
    if not schedulers:
        raise SettingError("at least one scheduler is needed")
    for group in optimizer.param_groups:
        group["lr"] = group["initial_lr"]
    return tuple(schedulers)


class SequentialLR(LRScheduler):
    """Schedules in turn. At each of `milestones` the next starts, from the initial rate."""

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Any,
        last_epoch: int = -1,
    ) -> None:
        self.milestones = as_ints(milestones, "milestones", 0)
        if len(self.milestones) != len(schedulers) - 1:
            raise SettingError(f"{len(schedulers)} schedulers need one milestone between each two")
        self.schedulers = _parts(optimizer, schedulers)
        super().__init__(optimizer, last_epoch)
        if self.last_epoch:  # Making the parts has put the rates back to the start.
            self._catch_up()

    def _from_start(self, t: Any, index: int, rate: Any) -> Any:
        turns = zip((0, *self.milestones), self.schedulers)
        start, part = [(start, part) for start, part in turns if t >= start][-1]
        return part._from_start(t - start, index, rate)

    def _rate(self, xp: Any, t: Any, index: int, rate: Any) -> Any:
        result = rate
        for start, part in zip((0, *self.milestones), self.schedulers):
            before = xp.where(t == start, self.base_lrs[index], rate)
            own = part._rate(xp, xp.maximum(t - start, 0), index, before)
            result = xp.where(t >= start, own, result)
        return result


class ChainedScheduler(LRScheduler):
    """Schedules at once: each step applies one after another."""

    def __init__(
        self, schedulers: Sequence[LRScheduler], optimizer: Optimizer | None = None
    ) -> None:
        if not schedulers:
            raise SettingError("at least one scheduler is needed")
        optimizer = optimizer or schedulers[0].optimizer
        self.schedulers = _parts(optimizer, schedulers)
        super().__init__(optimizer)

    def _from_start(self, t: Any, index: int, rate: Any) -> Any:
        for part in self.schedulers:
            rate = part._from_start(t, index, rate)
        return rate

    def _rate(self, xp: Any, t: Any, index: int, rate: Any) -> Any:
        for part in self.schedulers:
            rate = part._rate(xp, t, index, rate)
        return rate
