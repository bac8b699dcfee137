"""Limited-memory BFGS (Nocedal, 1980), on all the parameters as one vector."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.convert import is_array
from rabbet.base.arguments import as_int
from rabbet.base.dtypes import accumulator
from rabbet.base.errors import DTypeError, SettingError
from rabbet.graph.builder import level
from rabbet.nn.parameter import converted
from rabbet.optim.algorithms import floats_of
from rabbet.optim.groups import Count, ParamGroup
from rabbet.optim.line_search import Point, branch, repeat, strong_wolfe
from rabbet.optim.optimizer import Optimizer
from rabbet.optim.writes import all_or_none, commit, follow

Closure = Callable[[], tuple[Any, Any]]

_LEAST_CURVATURE = 1e-10  # of a pair that is worth keeping, as in PyTorch


class _Last(NamedTuple):
    """What an iteration leaves for the next, under PyTorch's names."""

    d: Array  # its direction
    t: Array  # its step length
    prev_flat_grad: Array
    prev_loss: Array
    H_diag: Array  # the scale of the first guess at the inverse Hessian
    n_iter: Array
    func_evals: Array


class _History(NamedTuple):
    """Recent moves, and the changes that they made to the gradient, in ring buffers."""

    old_stps: Array
    old_dirs: Array
    ro: Array  # for each pair, the reciprocal of its product
    pairs: Array  # how many have ever been added

    def add(self, move: Array, change: Array, curvature: Array) -> None:
        slot = self.pairs % len(self.ro)
        self.old_stps[slot], self.old_dirs[slot], self.ro[slot] = move, change, 1 / curvature
        self.pairs[...] = self.pairs + 1

    def times_inverse_hessian(self, vector: Array, scale: Array) -> Array:
        """The two-loop recursion."""
        size = len(self.ro)
        oldest, shares = rb.maximum(self.pairs - size, 0), rb.zeros_like(self.ro)

        def back(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            count, q = carry
            slot = (count - 1) % size
            shares[slot] = share = (self.old_stps[slot] * q).sum() * self.ro[slot]
            return count - 1, q - self.old_dirs[slot] * share

        def forth(carry: tuple[Array, Array]) -> tuple[Array, Array]:
            count, r = carry
            slot = count % size
            taken = (self.old_dirs[slot] * r).sum() * self.ro[slot]
            return count + 1, r + self.old_stps[slot] * (shares[slot] - taken)

        _, vector = repeat(lambda carry: carry[0] > oldest, back, (self.pairs, vector))
        return repeat(lambda carry: carry[0] < self.pairs, forth, (oldest, vector * scale))[1]


class _Progress(NamedTuple):
    loss: Array
    gradient: Array
    last: _Last
    done: Array


class LBFGS(Optimizer):
    """L-BFGS. A step makes up to `max_iter` iterations, and evaluates a closure for each.

    >>> lbfgs = optim.LBFGS(model, line_search_fn="strong_wolfe")
    >>> loss = lbfgs.step(lambda: rb.value_and_grad(lambda m: F.mse_loss(m(x), y))(model))

    It keeps 2 `history_size` copies of the parameters, which must be one group. Under `jit`, the
    iterations and the line search are loops of one program.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        max_eval = as_int(max_iter, "max_iter", 1) * 5 // 4 if max_eval is None else max_eval
        counts = {"max_iter": max_iter, "max_eval": max_eval, "history_size": history_size}
        super().__init__(
            params,
            floats_of(lr=lr, tolerance_grad=tolerance_grad, tolerance_change=tolerance_change)
            | {name: Count(as_int(count, name, 1)) for name, count in counts.items()}
            | {"line_search_fn": line_search_fn},
        )
        self._last, self._history = self._empty(self._groups[0]["history_size"])

    def _check(self, group: ParamGroup) -> None:
        if self._groups:
            raise SettingError("LBFGS moves all its parameters as one, so it takes only one group")
        _check_options(group)

    def _empty(self, pairs: int) -> tuple[_Last, _History]:
        parameters = self._roster.parameters
        size, device = sum(p.size for p in parameters), parameters[0].device
        dtype = rb.result_type(*[accumulator(p.dtype) for p in parameters])

        def zeros(*shape: int) -> Array:
            return rb.zeros(shape, dtype, device=device)

        def none() -> Array:
            return rb.zeros((), rb.int64, device=device)

        last = _Last(zeros(size), zeros(), zeros(size), zeros(), zeros() + 1, none(), none())
        return last, _History(zeros(pairs, size), zeros(pairs, size), zeros(pairs), none())

    def _follow_parameters(self) -> None:
        group = self._groups[0]
        group.follow_parameters()
        if group["history_size"] != len(self._history.ro):
            with level(None):
                self._last, self._history = self._restored(self._saved(), group["history_size"])
        dtype = rb.result_type(*[accumulator(p.dtype) for p in group.params])
        for array in (*self._last, *self._history):
            follow(array, array.dtype if array.dtype == rb.int64 else dtype, group.steps.device)

    @all_or_none
    def step(self, closure: Closure) -> Array:  # type: ignore[override]
        """Move the parameters, and return the loss as it was before.

        `closure()` gives the loss and its gradients, as a function from `rb.value_and_grad` does.
        """
        if not callable(closure):
            raise DTypeError(
                f"LBFGS.step takes a closure, not {type(closure).__name__}, since it evaluates the "
                "loss many times. Write step(lambda: rb.value_and_grad(loss)(model))."
            )
        _check_options(self._groups[0])  # which may have been set since
        self._follow_parameters()
        step = _Step(self, closure)
        loss = step.run()
        commit(list(zip((*self._last, *self._history), (*step.last, *step.history))))
        return loss

    def _saved(self) -> dict[str, Any]:
        history, count = self._history, int(self._history.pairs)
        slots = [n % len(history.ro) for n in range(count)[-len(history.ro) :]]
        lists = {name: [rows[n] for n in slots] for name, rows in zip(history._fields, history[:3])}
        return self._last._asdict() | lists

    def _restored(self, saved: Mapping[str, Any], size: int) -> tuple[_Last, _History]:
        last, history = self._empty(size)
        if not saved.get("n_iter"):  # PyTorch's state then has no vectors
            return last, history
        for name, array in last._asdict().items():
            array[...] = converted(name, _plain(saved[name]), array)
        for name, rows in zip(history._fields, history[:3]):
            for slot, row in enumerate(saved[name][-size:]):
                rows[slot] = converted(name, _plain(row), rows[slot])
        history.pairs[...] = min(len(saved["ro"]), size)
        return last, history

    def state_dict(self) -> dict[str, Any]:
        """The state and the settings, laid out as PyTorch's."""
        group = self._groups[0]
        settings = {**group, "params": list(range(len(group.params)))}
        return {"state": {0: self._saved()}, "param_groups": [settings]}

    def _load(self, groups: Any, state: Mapping[Any, Any]) -> None:
        restored = self._restored(next(iter(state.values()), {}), groups[0]["history_size"])
        super()._load(groups, {})
        self._last, self._history = restored


def _plain(value: Any) -> Any:
    """PyTorch's state may have tensors that are not ours to convert."""
    return value if isinstance(value, Array) else np.asarray(value)


def _check_options(group: ParamGroup) -> None:
    for count in ("max_iter", "max_eval", "history_size"):
        as_int(group[count], count, 1)
    if (name := group["line_search_fn"]) not in (None, "strong_wolfe"):
        raise SettingError(f"line_search_fn must be None or 'strong_wolfe', not {name!r}")


class _Step:
    """One call of `step`. It moves the parameters, and keeps all other changes to itself."""

    def __init__(self, optimizer: LBFGS, closure: Closure) -> None:
        self.closure, self.roster = closure, optimizer._roster
        self.group, self.last = optimizer._groups[0], optimizer._last
        self.history = _History(*[array.copy() for array in optimizer._history])
        self.dtype, settings = self.last.d.dtype, self.group.as_arrays()
        self.lr, self.flat, self.least_change = (
            settings[name].astype(self.dtype)
            for name in ("lr", "tolerance_grad", "tolerance_change")
        )
        # The totals at which this step has used up its share.
        self.last_iteration = self.last.n_iter + self.group["max_iter"]
        self.last_evaluation = self.last.func_evals + self.group["max_eval"]

    def run(self) -> Array:
        loss, gradient = self.evaluated()
        last = self.last._replace(func_evals=self.last.func_evals + 1)
        start = _Progress(loss.astype(self.dtype), gradient, last, _largest(gradient) <= self.flat)
        self.last = repeat(lambda progress: ~progress.done, self.iterated, start).last
        return loss

    def evaluated(self) -> tuple[Array, Array]:
        result = self.closure()
        if not (isinstance(result, tuple | list) and len(result) == 2 and is_array(result[0])):
            raise DTypeError(
                "the closure of LBFGS must return (loss, gradients), as a function from "
                f"rb.value_and_grad does, not this {type(result).__name__}"
            )
        grads = self.roster.match(result[1])
        parts = [grads[id(p)][0] if id(p) in grads else rb.zeros_like(p) for p in self.group.params]
        return rb.reshape(result[0], ()), self.joined(parts)

    def joined(self, arrays: Any) -> Array:
        return rb.concat([array.astype(self.dtype).reshape(-1) for array in arrays])

    def move_to(self, position: Array) -> None:
        writes, start = [], 0
        for parameter in self.group.params:
            part, start = position[start : start + parameter.size], start + parameter.size
            if parameter.requires_grad:
                writes.append((parameter, part.reshape(parameter.shape).astype(parameter.dtype)))
        commit(writes)

    def iterated(self, progress: _Progress) -> _Progress:
        loss, gradient, last, _ = progress
        move, change = last.d * last.t, gradient - last.prev_flat_grad
        curvature = (move * change).sum()
        learns = curvature > _LEAST_CURVATURE
        branch(learns, lambda: self.history.add(move, change, curvature), lambda: None)
        scale = rb.where(learns, curvature / (change * change).sum(), last.H_diag)
        direction = self.history.times_inverse_hessian(-gradient, scale)
        cautious = rb.minimum(1 / abs(gradient).sum(), 1) * self.lr
        length = rb.where(last.n_iter == 0, cautious, self.lr)
        last = _Last(direction, length, gradient, loss, scale, last.n_iter + 1, last.func_evals)
        slope = (gradient * direction).sum()
        level_ground = slope > -self.least_change
        stopped = _Progress(loss, gradient, last, level_ground)
        return branch(level_ground, lambda: stopped, lambda: self.moved(last, slope))

    def moved(self, last: _Last, slope: Array) -> _Progress:
        """After a move along `last.d`."""
        start, is_last = self.joined(self.group.params), last.n_iter >= self.last_iteration
        origin = Point(rb.zeros_like(slope), last.prev_loss, slope)

        def objective(length: Array) -> tuple[Point, Array]:
            self.move_to(start + last.d * length)
            loss, gradient = self.evaluated()
            return Point(length, loss.astype(self.dtype), (gradient * last.d).sum()), gradient

        if self.group["line_search_fn"]:
            budget = self.last_evaluation - last.func_evals
            resolution = self.least_change / _largest(last.d)
            found = strong_wolfe(objective, origin, last.prev_flat_grad, last.t, budget, resolution)
            point, gradient, evaluations = found.best, found.gradient, found.evaluations
        else:
            # The next step begins with an evaluation, perhaps on another batch.
            unseen = origin._replace(length=last.t), last.prev_flat_grad
            point, gradient = branch(is_last, lambda: unseen, lambda: objective(last.t))
            evaluations = (~is_last).astype(rb.int64)
        self.move_to(start + last.d * point.length)
        last = last._replace(t=point.length, func_evals=last.func_evals + evaluations)
        done = is_last | (last.func_evals >= self.last_evaluation)
        done |= _largest(gradient) <= self.flat
        done |= _largest(last.d * last.t) <= self.least_change
        done |= abs(point.loss - last.prev_loss) < self.least_change
        return _Progress(point.loss, gradient, last, done)


def _largest(vector: Array) -> Array:
    return abs(vector).max()
