"""Dynamic loss scaling, which keeps float16 gradients from rounding to zero."""

import functools
import math
from collections.abc import Mapping
from typing import Any

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.stateful import Stateful
from rabbet.base import trees
from rabbet.base.arguments import as_int
from rabbet.base.errors import SettingError
from rabbet.graph.builder import thread
from rabbet.optim.clipping import clip_grad_norm, widened
from rabbet.optim.optimizer import condition, pooled, refuse_trace
from rabbet.optim.reach import containers, entries, map_reached
from rabbet.optim.writes import all_or_none, commit, only_if


def _beside(scale: Array, array: Array) -> Array:
    return rb.asarray(scale, array.dtype, device=array.device)


def _divided(tree: Any, scale: Array) -> Any:
    def unscaled(leaf: Any) -> Array:
        wide = widened(leaf)
        return wide * (1 / _beside(scale, wide))

    return map_reached(unscaled, tree)


class GradScaler(Stateful):
    """Multiplies the loss by a scale that is as large as the gradients allow.

    >>> grads = rb.grad(lambda m: scaler.scale(F.cross_entropy(m(x), y)))(model)
    >>> scaler.step(optimizer, grads)

    A step with a gradient that is not finite is skipped, and the scale shrinks by
    `backoff_factor`. After `growth_interval` good steps in a row it grows by `growth_factor`.
    """

    def __init__(
        self,
        init_scale: float = 65536.0,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        refuse_trace(self)
        if not (0 < init_scale < math.inf and growth_factor > 1 and 0 < backoff_factor < 1):
            raise SettingError(
                "GradScaler needs init_scale > 0, growth_factor > 1 and 0 < backoff_factor < 1, "
                f"not {init_scale}, {growth_factor} and {backoff_factor}"
            )
        self.growth_factor, self.backoff_factor = float(growth_factor), float(backoff_factor)
        self.growth_interval, self.enabled = as_int(growth_interval, "growth_interval", 1), enabled
        self._scale, self._good_steps = rb.asarray(init_scale, rb.float32), rb.zeros((), rb.int64)

    def get_scale(self) -> float:
        """The scale now."""
        return float(self._scale) if self.enabled else 1.0

    def scale(self, loss: Any) -> Array:
        """The loss times the scale, in float32 or wider."""
        wide = widened(loss)
        return wide * _beside(self._scale, wide) if self.enabled else wide

    def unscale(self, tree: Any) -> Any:
        """Gradients, or a scaled loss, divided by the scale. `step` does this itself."""
        return _divided(tree, self._scale) if self.enabled else tree

    @all_or_none
    def step(self, optimizer: Any, grads: Any, max_norm: Any = None, *, where: Any = None) -> Array:
        """Unscale the gradients, clip them to `max_norm`, step if they are finite, and adjust
        the scale. Returns whether the step was taken. If `where` is false, nothing changes.

        Where optimizers share one model's gradients, only the first one's step adjusts the scale.
        """
        condition(where)
        scale, is_first = self._scale_of(grads, optimizer)
        vote = None if where is None else rb.asarray(where, rb.float32)
        optimizer, (grads, votes) = pooled(optimizer, (grads, vote))
        wanted = condition(None if votes is None else votes == 1)
        grads = _divided(grads, scale) if self.enabled else grads
        checks = [rb.isfinite(entries(leaf)).all() for leaf in trees.leaves(grads) if self.enabled]
        finite = functools.reduce(rb.logical_and, checks) if checks else rb.asarray(True)
        if max_norm is not None:
            grads, _ = clip_grad_norm(grads, max_norm)
        taken = finite if wanted is None else finite & wanted
        optimizer.step(grads, where=taken if self.enabled else wanted)
        if self.enabled and is_first:
            self._adjust(finite.to_device(self._scale.device), wanted)
        return taken

    def _scale_of(self, grads: Any, optimizer: Any) -> tuple[Array, bool]:
        """The scale that gradients were made at, and whether this is the first step by them."""
        container = next(containers(grads), None)
        notes = {} if container is None else vars(container).setdefault("_first_steps", {})
        first, scale = notes.get((self, thread.trace), (optimizer, None))
        if first is not optimizer:
            return scale, False
        notes[self, thread.trace] = optimizer, (scale := self._scale.copy())
        return scale, True

    def _adjust(self, finite: Array, wanted: Array | None) -> None:
        good, larger = rb.where(finite, self._good_steps + 1, 0), self._scale * self.growth_factor
        due = good >= self.growth_interval
        grown = rb.where(due & rb.isfinite(larger), larger, self._scale)
        # A scale that reached zero could never grow again.
        shrunk = rb.maximum(self._scale * self.backoff_factor, 2.0**-64)
        writes = [
            (self._scale, rb.where(finite, grown, shrunk)),
            (self._good_steps, rb.where(due, 0, good)),
        ]
        commit(writes if wanted is None else only_if(wanted.to_device(self._scale.device), writes))

    def update(self, new_scale: Any = None) -> None:
        """Set the scale. With no argument it does nothing, since `step` has adjusted it."""
        if new_scale is not None:
            rb.copyto(self._scale, new_scale)

    def state_dict(self) -> dict[str, Any]:
        """The scale, the count of good steps and the settings, under PyTorch's keys."""
        settings = ("growth_factor", "backoff_factor", "growth_interval")
        state = {"scale": float(self._scale), "_growth_tracker": int(self._good_steps)}
        return state | {name: getattr(self, name) for name in settings}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a `state_dict`."""
        names = ("scale", "growth_factor", "backoff_factor", "growth_interval")
        new, good = GradScaler(*[state_dict[name] for name in names]), state_dict["_growth_tracker"]
        commit([(self._scale, new._scale), (self._good_steps, rb.asarray(good, rb.int64))])
        for name in names[1:]:
            setattr(self, name, getattr(new, name))
