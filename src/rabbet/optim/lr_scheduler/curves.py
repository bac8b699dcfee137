"""Schedules that are a function of the step."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rabbet import arrays as rb
from rabbet.base.arguments import as_int, as_ints
from rabbet.base.errors import SettingError
from rabbet.optim.lr_scheduler.base import LRScheduler, per_group, within
from rabbet.optim.optimizer import Optimizer
from rabbet.optim.writes import all_or_none


class StepLR(LRScheduler):
    """Multiply the rate by `gamma` every `step_size` steps."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size, self.gamma = as_int(step_size, "step_size", 1), within("gamma", gamma)
        super().__init__(optimizer, last_epoch)

    def factor(self, xp: Any, t: Any) -> Any:
        return self.gamma ** (t // self.step_size)


class MultiStepLR(LRScheduler):
    """Multiply the rate by `gamma` at each of the steps in `milestones`."""

    def __init__(
        self, optimizer: Optimizer, milestones: Any, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.milestones, self.gamma = as_ints(milestones, "milestones", 0), within("gamma", gamma)
        super().__init__(optimizer, last_epoch)

    def factor(self, xp: Any, t: Any) -> Any:
        one = t**0  # of t's own kind and dtype
        return math.prod((xp.where(t >= at, self.gamma, one) for at in self.milestones), start=one)


class ExponentialLR(LRScheduler):
    """Multiply the rate by `gamma` at every step."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        self.gamma = within("gamma", gamma)
        super().__init__(optimizer, last_epoch)

    def factor(self, xp: Any, t: Any) -> Any:
        return self.gamma**t


class ConstantLR(LRScheduler):
    """Scale the rate by `factor` for the first `total_iters` steps."""

    def __init__(
        self,
        optimizer: Optimizer,
        factor: float = 1 / 3,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self.start_factor = within("factor", factor, 0, 1)
        self.total_iters = as_int(total_iters, "total_iters", 0)
        super().__init__(optimizer, last_epoch)

    def factor(self, xp: Any, t: Any) -> Any:
        return xp.where(t < self.total_iters, self.start_factor, t**0)


class LinearLR(LRScheduler):
    """Scale the rate by a factor that goes from `start_factor` to `end_factor` in a line."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self.start_factor = within("start_factor", start_factor, 0, 1)
        self.end_factor = within("end_factor", end_factor, 0, 1)
        self.total_iters = as_int(total_iters, "total_iters", 1)
        super().__init__(optimizer, last_epoch)

    def factor(self, xp: Any, t: Any) -> Any:
        done = xp.minimum(t / self.total_iters, 1.0)
        return self.start_factor * (1 - done) + self.end_factor * done


class PolynomialLR(LRScheduler):
    """Scale the rate by (1 - t / total_iters) ** power."""

    def __init__(
        self, optimizer: Optimizer, total_iters: int = 5, power: float = 1.0, last_epoch: int = -1
    ) -> None:
        self.total_iters, self.power = as_int(total_iters, "total_iters", 1), within("power", power)
        super().__init__(optimizer, last_epoch)

    def factor(self, xp: Any, t: Any) -> Any:
        return (1 - xp.minimum(t / self.total_iters, 1.0)) ** self.power


class WarmupLR(LRScheduler):
    """Raise the rate in a line: the nth update uses n / warmup_steps of it, up to the whole."""

    def __init__(self, optimizer: Optimizer, warmup_steps: int, last_epoch: int = -1) -> None:
        self.warmup_steps = as_int(warmup_steps, "warmup_steps", 0)
        super().__init__(optimizer, last_epoch)

    def factor(self, xp: Any, t: Any) -> Any:
        return xp.minimum((t + 1) / max(self.warmup_steps, 1), 1.0)


class _Absolute(LRScheduler):
    """The rate depends on the step alone."""

    _absolute = True

    def _rate(self, xp: Any, t: Any, index: int, rate: Any) -> Any:
        return self.eta_min + (self.base_lrs[index] - self.eta_min) * self.factor(xp, t)


def _cosine(xp: Any, done: Any) -> Any:
    return (1 + xp.cos(done * math.pi)) / 2


class CosineAnnealingLR(LRScheduler):
    """Lower the rate to `eta_min` along half a cosine of `T_max` steps. After that it rises."""

    def __init__(
        self, optimizer: Optimizer, T_max: int, eta_min: float = 0.0, last_epoch: int = -1
    ) -> None:
        self.T_max, self.eta_min = as_int(T_max, "T_max", 1), within("eta_min", eta_min)
        super().__init__(optimizer, last_epoch)

    def factor(self, xp: Any, t: Any) -> Any:
        # As a squared sine it is exactly zero at T_max, and keeps its precision near there.
        return xp.sin((t % (2 * self.T_max) - self.T_max) * (math.pi / 2 / self.T_max)) ** 2

    def _rate(self, xp: Any, t: Any, index: int, rate: Any) -> Any:
        return xp.where(t > 0, super()._rate(xp, t, index, rate), rate)


class WarmupCosineLR(_Absolute):
    """WarmupLR, then half a cosine that reaches `eta_min` at `total_steps` and stays there."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_steps: int,
        total_steps: int,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        self.warmup_steps = as_int(warmup_steps, "warmup_steps", 0)
        self.total_steps = as_int(total_steps, "total_steps", self.warmup_steps)
        self.eta_min = within("eta_min", eta_min)
        super().__init__(optimizer, last_epoch)

    def factor(self, xp: Any, t: Any) -> Any:
        done = (t - self.warmup_steps) / max(self.total_steps - self.warmup_steps, 1)
        return _cosine(xp, xp.minimum(done, 1.0))

    def _rate(self, xp: Any, t: Any, index: int, rate: Any) -> Any:
        rising = self.base_lrs[index] * (t + 1) / max(self.warmup_steps, 1)
        return xp.where(t < self.warmup_steps, rising, super()._rate(xp, t, index, rate))


class CosineAnnealingWarmRestarts(_Absolute):
    """Half cosines one after another: the first of `T_0` steps, each next `T_mult` times longer."""

    def __init__(
        self,
        optimizer: Optimizer,
        T_0: int,
        T_mult: int = 1,
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        self.T_0, self.T_mult = as_int(T_0, "T_0", 1), as_int(T_mult, "T_mult", 1)
        self.eta_min = within("eta_min", eta_min)
        super().__init__(optimizer, last_epoch)

    def factor(self, xp: Any, t: Any) -> Any:
        if self.T_mult == 1:
            return _cosine(xp, t % self.T_0 / self.T_0)
        # Half a step keeps the logarithm clear of whole numbers at the restarts.
        growth = xp.log((t + 0.5) / self.T_0 * (self.T_mult - 1) + 1) / math.log(self.T_mult)
        length = xp.round(self.T_0 * float(self.T_mult) ** xp.floor(growth))
        return _cosine(xp, (t - (length - self.T_0) / (self.T_mult - 1)) / length)


class LambdaLR(_Absolute):
    """Scale the initial rate by `lr_lambda(steps)`, one function or one for each group.

    The function gets an int, or an array if `step` is called inside a jitted function.
    """

    def __init__(self, optimizer: Optimizer, lr_lambda: Any, last_epoch: int = -1) -> None:
        self.lr_lambdas: tuple[Callable[[Any], Any], ...]
        self.lr_lambdas = per_group(optimizer, "lr_lambda", lr_lambda)
        super().__init__(optimizer, last_epoch)

    def _rate(self, xp: Any, t: Any, index: int, rate: Any) -> Any:
        # Arithmetic on an integer array gives float64, which the device may lack.
        steps = int(t) if xp is np else t.astype(rb.int64) if t.dtype == rb.float64 else t
        return self.base_lrs[index] * self.lr_lambdas[index](steps)


class OneCycleLR(_Absolute):
    """Raise the rate to `max_lr` and lower it far below its start, with momentum the other way.

    Past `total_steps`, which may be given as `epochs` and `steps_per_epoch`, both stay put.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        max_lr: Any,
        total_steps: int | None = None,
        epochs: int | None = None,
        steps_per_epoch: int | None = None,
        pct_start: float = 0.3,
        anneal_strategy: str = "cos",
        cycle_momentum: bool = True,
        base_momentum: Any = 0.85,
        max_momentum: Any = 0.95,
        div_factor: float = 25.0,
        final_div_factor: float = 1e4,
        three_phase: bool = False,
        last_epoch: int = -1,
    ) -> None:
        if total_steps is None:
            total_steps = as_int(epochs, "epochs", 1) * as_int(
                steps_per_epoch, "steps_per_epoch", 1
            )
        if anneal_strategy not in ("cos", "linear"):
            raise SettingError(
                f"anneal_strategy must be 'cos' or 'linear', not {anneal_strategy!r}"
            )
        if cycle_momentum and not optimizer.defaults.keys() & {"momentum", "betas"}:
            raise SettingError("this optimizer has no momentum, so give cycle_momentum=False")
        self.total_steps = as_int(total_steps, "total_steps", 1)
        self.anneal_strategy, self.cycle_momentum = anneal_strategy, cycle_momentum
        peak = within("pct_start", pct_start, 0, 1) * self.total_steps - 1
        self._times = (0, peak, *[2 * peak] * three_phase, self.total_steps - 1)
        self._rates = tuple(
            (
                top / div_factor,
                top,
                *[top / div_factor] * three_phase,
                top / div_factor / final_div_factor,
            )
            for top in per_group(optimizer, "max_lr", max_lr)
        )
        lows = per_group(optimizer, "base_momentum", base_momentum)
        highs = per_group(optimizer, "max_momentum", max_momentum)
        self._momenta = tuple((high, low, high, high) for low, high in zip(lows, highs))
        for group, rates in zip(optimizer.param_groups, self._rates):
            group["initial_lr"] = rates[0]
        super().__init__(optimizer, last_epoch)

    def _along(self, xp: Any, t: Any, points: Sequence[float]) -> Any:
        value = points[0]
        for start, end, first, last in zip(self._times, self._times[1:], points, points[1:]):
            done = xp.minimum((t - start) / (end - start), 1.0) if end > start else t**0
            left = _cosine(xp, done) if self.anneal_strategy == "cos" else 1 - done
            value = xp.where(t > start, last + (first - last) * left, value)
        return value

    def _rate(self, xp: Any, t: Any, index: int, rate: Any) -> Any:
        return self._along(xp, t, self._rates[index])

    def _cycle(self) -> None:
        if not self.cycle_momentum:
            return
        for group, points in zip(self.optimizer.param_groups, self._momenta):
            momentum = self._along(*self._clock(), points)
            if "betas" in group:
                group["betas"] = (momentum, group["betas"][1])
            else:
                group["momentum"] = momentum

    @all_or_none
    def step(self) -> None:
        super().step()
        self._cycle()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._cycle()
