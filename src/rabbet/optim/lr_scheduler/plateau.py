"""The schedule that follows a metric."""

import math
from collections.abc import Mapping
from typing import Any

from rabbet.base.arguments import as_int
from rabbet.base.errors import SettingError, TraceError
from rabbet.graph.builder import thread
from rabbet.optim.lr_scheduler.base import Schedule, per_group, within
from rabbet.optim.optimizer import Optimizer

_SAVED = ("best", "num_bad_epochs", "cooldown_counter", "last_epoch")


class ReduceLROnPlateau(Schedule):
    """Multiply the rate by `factor` once a metric has not improved for over `patience` steps.

    Its `step` takes the metric, and is called outside jitted functions.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        mode: str = "min",
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        threshold_mode: str = "rel",
        cooldown: int = 0,
        min_lr: Any = 0,
        eps: float = 1e-8,
    ) -> None:
        super().__init__(optimizer)
        if mode not in ("min", "max") or threshold_mode not in ("rel", "abs"):
            raise SettingError("mode must be 'min' or 'max', and threshold_mode 'rel' or 'abs'")
        self.mode, self.threshold, self.threshold_mode = mode, threshold, threshold_mode
        self.factor, self.patience = within("factor", factor, 0, 1), as_int(patience, "patience", 0)
        self.cooldown, self.eps = as_int(cooldown, "cooldown", 0), eps
        self.min_lrs = per_group(optimizer, "min_lr", min_lr)
        self.best = math.inf if mode == "min" else -math.inf
        self.num_bad_epochs = self.cooldown_counter = self.last_epoch = 0

    def step(self, metrics: Any) -> None:
        """Note the metric's newest value, and lower the rates if it is time."""
        if thread.trace is not None:
            raise TraceError(f"call ReduceLROnPlateau.step outside {thread.trace.kind}")
        value, margin = float(metrics), -self.threshold if self.mode == "min" else self.threshold
        bar = self.best * (1 + margin) if self.threshold_mode == "rel" else self.best + margin
        self.last_epoch += 1
        self.num_bad_epochs += 1
        if value < bar if self.mode == "min" else value > bar:
            self.best, self.num_bad_epochs = value, 0
        if self.cooldown_counter:
            self.cooldown_counter, self.num_bad_epochs = self.cooldown_counter - 1, 0
        if self.num_bad_epochs > self.patience:
            rates = self.get_last_lr()
            lower = [max(rate * self.factor, least) for rate, least in zip(rates, self.min_lrs)]
            self._set([new if old - new > self.eps else old for old, new in zip(rates, lower)])
            self.cooldown_counter, self.num_bad_epochs = self.cooldown, 0

    def state_dict(self) -> dict[str, Any]:
        """The best value, the counts and the rates."""
        return {name: getattr(self, name) for name in _SAVED} | {"_last_lr": self.get_last_lr()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`, with the rates that the optimizer had then."""
        values = {name: state_dict[name] for name in _SAVED}
        self._set(per_group(self.optimizer, "_last_lr", state_dict["_last_lr"]))
        for name, value in values.items():
            setattr(self, name, value)
