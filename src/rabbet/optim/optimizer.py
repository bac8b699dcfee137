"""What all optimizers share: groups, state, and a step that changes everything or nothing."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.stateful import Stateful
from rabbet.base.dtypes import DType, accumulator, int64
from rabbet.base.errors import DTypeError, SettingError, ShapeError, TraceError
from rabbet.base.habits import advice
from rabbet.graph.builder import level, thread
from rabbet.jit.tracked import TrackedDict
from rabbet.nn import Parameter
from rabbet.nn.members import Parameters
from rabbet.nn.module import StateDictError
from rabbet.nn.parameter import converted
from rabbet.optim.groups import ParamGroup
from rabbet.optim.matching import Matched, Roster
from rabbet.optim.reach import as_vector
from rabbet.optim.writes import NewRows, Writes, all_or_none, commit, follow, only_if, rows_at
from rabbet.transforms.autodiff.reachability import is_owner
from rabbet.transforms.autodiff.sparse import is_sparse
from rabbet.transforms.leaves import flatten


class State(Mapping[Parameter, dict[str, Array]]):
    """Arrays kept for each Parameter, float32 or wider, which follow its dtype and device.

    They are made at first use, even under a trace: starting values are the same whenever they
    are made. Each keeps its handle from then on, unless the user puts another in its place.
    """

    def __init__(self) -> None:
        self._arrays: dict[Parameter, dict[str, Array]] = {}

    def __getitem__(self, parameter: Parameter) -> dict[str, Array]:
        return self._arrays[parameter]

    def __iter__(self) -> Iterator[Parameter]:
        return iter(self._arrays)

    def __len__(self) -> int:
        return len(self._arrays)

    def ready(
        self,
        parameter: Parameter,
        first: Mapping[str, float],
        axes: Mapping[str, int] | None = None,
    ) -> dict[str, Array]:
        """The arrays that `first` names, and gives the starting values of.

        `axes` names those that have only some of the parameter's first axes, and says how many.
        """
        arrays = self._arrays.setdefault(parameter, TrackedDict())
        dtype, device = accumulator(parameter.dtype), parameter.device
        with level(None):
            for name, value in first.items():
                if name not in arrays:
                    shape = parameter.shape[: (axes or {}).get(name)]
                    arrays[name] = rb.full(shape, value, dtype, device=device)
                follow(arrays[name], dtype, device)
        return {name: arrays[name] for name in first}


def refuse_trace(thing: Any) -> None:
    if thread.trace is not None:
        raise TraceError(
            f"{type(thing).__name__} keeps state from step to step, so it must be made outside "
            f"{thread.trace.kind}."
        )


def pooled(optimizer: Any, grads: Any) -> tuple[Any, Any]:
    """The optimizer that a DistributedOptimizer wraps, and the mean of all ranks' gradients.

    Scaling and clipping must see that mean. Any other optimizer comes back as it is.
    """
    return optimizer._pooled(grads) if hasattr(optimizer, "_pooled") else (optimizer, grads)


def condition(where: Any) -> Array | None:
    """The `where` of a step as an array, or None if the step is taken whatever happens."""
    if where is None or where is True:
        return None
    chosen = rb.asarray(where)
    if chosen.shape != () or chosen.dtype != rb.bool:
        raise DTypeError(f"where must be one bool, not {chosen.dtype} of shape {chosen.shape}")
    return chosen


class Optimizer(Stateful):
    """The base of optimizers. `params` is Modules, Parameters, or a list of group dicts.

    A setting is an attribute (`opt.lr = 0.1` sets it in every group) and an item of each of
    `param_groups`. Floats and step counts are run-time values, so changing them recompiles nothing.

    To write an optimizer, pass its settings as `defaults` and define `initial_state`, `update`
    and, to compute something once for each parameter, `coefficients`.
    """

    _state_axes: Mapping[str, int] | None = None  # as `State.ready` takes them
    _takes_only_matrices = False
    _is_lazy = False  # whether rows that were not looked up must be left alone

    def __init__(self, params: Any, defaults: Mapping[str, Any]) -> None:
        refuse_trace(self)
        self._defaults = tuple(defaults.items())
        self._roster, self.state = Roster(), State()
        self._groups: tuple[ParamGroup, ...] = ()
        if isinstance(params, Iterator) and not isinstance(params, Parameters):
            params = list(params)
        if isinstance(params, Mapping) and "params" in params:
            params = [params]
        elif not (isinstance(params, list | tuple) and any(map(_is_group, params))):
            params = [{"params": params}]
        for group in params:
            self.add_param_group(group)
        if not self._roster.parameters:
            raise SettingError(f"{type(self).__name__} was given no parameters")

    @property
    def defaults(self) -> dict[str, Any]:
        """The settings that a new group starts from."""
        return dict(self._defaults)

    @property
    def param_groups(self) -> list[ParamGroup]:
        """The live groups: mappings of "params" and their settings."""
        return list(self._groups)

    def add_param_group(self, param_group: Mapping[str, Any]) -> None:
        """Add a dict of "params" and any settings in which they differ from the defaults."""
        if not isinstance(param_group, Mapping) or "params" not in param_group:
            raise SettingError('each parameter group must be a dict with the key "params"')
        given = {name: value for name, value in param_group.items() if name != "params"}
        self._check(ParamGroup([], self.defaults, given))
        parameters = self._roster.add(param_group["params"], self._check_parameter)
        group = ParamGroup(parameters, self.defaults, given)
        self._groups += (group,)

    def _check_parameter(self, label: str, parameter: Parameter) -> None:
        if self._takes_only_matrices and parameter.ndim != 2:
            raise ShapeError(
                f"{type(self).__name__} takes only matrices, but {label} has shape "
                f"{parameter.shape}. Give the others to a second optimizer, such as AdamW: both "
                "can step by the same gradients."
            )

    def _check(self, group: ParamGroup) -> None:
        """Refuse settings that do not go together."""

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name not in dict(vars(self).get("_defaults", ())):
                ours = advice("optimizer", name)
                raise AttributeError(f"{type(self).__name__} has no attribute {name!r}{ours}")
            return self._groups[0][name]

        def __setattr__(self, name, value):
            if name not in dict(vars(self).get("_defaults", ())):
                return super().__setattr__(name, value)
            for group in self._groups:
                group[name] = value

    @classmethod
    def _buffer_names(cls, attributes: Mapping[str, Any]) -> tuple[str, ...]:
        return ()

    def initial_state(self, group: ParamGroup) -> dict[str, float]:
        """The name and starting value of each array that is kept for a parameter."""
        return {}

    def coefficients(self, group: Mapping[str, Any], step: Array) -> dict[str, Any]:
        """Values to add to the settings, from the vector of step numbers (1 at first).

        That and the settings are float64, or float32 on a device that has no float64.
        """
        return {}

    def update(
        self, param: Array, grad: Array, state: dict[str, Array], settings: Mapping[str, Any]
    ) -> Array:
        """The parameter's new value. Put the new values of its arrays into the dict `state`.

        `settings` has the group's settings and the coefficients, with floats in `param`'s dtype.
        """
        raise NotImplementedError

    def _state_of(self, group: ParamGroup, parameter: Parameter) -> dict[str, Array]:
        with level(None):
            first = self.initial_state(group)
        return self.state.ready(parameter, first, self._state_axes)

    def step(self, grads: Any, *, where: Any = None) -> None:
        """Update the parameters, from the gradients that `rb.grad` gave for them.

        Gradients of other parameters are passed over, so optimizers can share one model's. A
        parameter that the loss did not reach is left as it is, and so is its state.
        With `where`, a bool that may be an array, nothing changes if it is false.
        """
        commit(self._writes(self._roster.match(grads), condition(where)))

    def _writes(self, grads: Matched, where: Array | None) -> Writes:
        writes: Writes = []
        for group in self._groups:
            if any(id(parameter) in grads for parameter in group.params):
                writes += self._group_writes(group, grads)
        return writes if where is None else only_if(where, writes)

    def _group_writes(self, group: ParamGroup, grads: Matched) -> Writes:
        group.follow_parameters()
        taken = [id(parameter) in grads and grads[id(parameter)][1] for parameter in group.params]
        every = all(reached is True for reached in taken)
        steps = group.steps + (1 if every else as_vector(taken, group.steps.device))
        writes: Writes = [(group.steps, steps)]
        wide = group.as_arrays()
        wide |= self.coefficients(wide, steps.astype(group.numbers.dtype))
        narrow: dict[DType, dict[str, Any]] = {}
        for index, (parameter, reached) in enumerate(zip(group.params, taken)):
            if reached is False:
                continue
            dtype, kept = accumulator(parameter.dtype), self._state_of(group, parameter)
            if dtype not in narrow:
                narrow[dtype] = {name: _narrowed(value, dtype) for name, value in wide.items()}
            settings = {name: _picked(value, index) for name, value in narrow[dtype].items()}
            own = self._parameter_writes(group, parameter, grads[id(parameter)][0], kept, settings)
            writes += own if reached is True else only_if(reached, own)
        return writes

    def _goes_by_rows(self, group: ParamGroup) -> bool:
        """Whether a step by a sparse gradient needs only the rows that were looked up."""
        return False

    def _accepted(self, grad: Array) -> Array:
        """A gradient in the form that this optimizer needs."""
        return grad

    def _parameter_writes(
        self,
        group: ParamGroup,
        parameter: Parameter,
        grad: Array,
        kept: dict[str, Array],
        settings: Mapping[str, Any],
    ) -> Writes:
        arrays, grad = [parameter, *kept.values()], self._accepted(grad)

        def updated(param: Array, *moments: Array, by: Array) -> list[Array]:
            dtype, state = accumulator(param.dtype), dict(zip(kept, moments))
            by = by.astype(dtype, copy=False)
            by = -by if settings.get("maximize") else by
            new = self.update(param.astype(dtype, copy=False), by, state, settings)
            results = [new, *(state[name] for name in kept)]
            return [x.astype(old.dtype, copy=False) for x, old in zip(results, arrays)]

        if not (is_sparse(grad) and self._goes_by_rows(group)):
            return list(zip(arrays, updated(*arrays, by=grad)))
        if grad.is_masked:
            mask = grad.indices.reshape(-1, *[1] * (grad.ndim - 1))
            pairs = zip(arrays, updated(*arrays, by=grad.values))
            return [(array, rb.where(mask, new, array)) for array, new in pairs]
        rows = updated(*[rows_at(array, grad.indices) for array in arrays], by=grad.totals())
        return [(array, NewRows(grad.indices, new)) for array, new in zip(arrays, rows)]

    def state_dict(self) -> dict[str, Any]:
        """The state and the settings, laid out as PyTorch's. The moments are live arrays."""
        state, groups, first = {}, [], 0
        for group in self._groups:
            for index, (parameter, step) in enumerate(zip(group.params, group.steps), first):
                if parameter.requires_grad or parameter in self.state:
                    state[index] = {"step": step.copy(), **self._state_of(group, parameter)}
            groups.append({**group, "params": list(range(first, first + len(group.params)))})
            first += len(group.params)
        return {"state": state, "param_groups": groups}

    @all_or_none
    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Take the state and the settings from `state_dict`, ours or PyTorch's: all, or nothing."""
        try:
            self._load(state_dict["param_groups"], state_dict["state"])
        except (KeyError, TypeError, ValueError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise StateDictError(
                f"cannot load this state into {type(self).__name__}: {cause}"
            ) from None

    def _load(self, groups: Any, state: Mapping[Any, Any]) -> None:
        own = [len(group.params) for group in self._groups]
        if (sizes := [len(group["params"]) for group in groups]) != own:
            raise ValueError(f"its groups have {sizes} parameters, and these have {own}")
        by_number = {int(key): value for key, value in state.items()}
        writes: Writes = []
        for group, saved in zip(self._groups, groups):
            names = [name for name in self.defaults if name in saved or group.is_numeric(name)]
            for name in names:
                if isinstance(self.defaults[name], bool) and saved[name] not in (False, True):
                    raise ValueError(f"its {name} is neither True nor False")
            trial = ParamGroup([], self.defaults, {name: saved[name] for name in names})
            steps = []
            for parameter, number in zip(group.params, saved["params"]):
                found = by_number.get(int(number), {})
                steps.append(int(np.asarray(found.get("step", 1 if found else 0))))
                if found or parameter in self.state:
                    first = self.initial_state(trial)
                    for name, array in self.state.ready(parameter, first, self._state_axes).items():
                        value = found[name] if found else rb.full_like(array, first[name])
                        writes.append((array, converted(f"{name} {number}", value, array)))
            writes.append((group.steps, rb.asarray(steps, int64, device=group.steps.device)))
        commit(writes)
        for group, saved in zip(self._groups, groups):
            group.update(
                {name: saved[name] for name in saved if name in group and name != "params"}
            )
            group["initial_lr"] = saved.get("initial_lr", np.nan)

    def __repr__(self) -> str:
        groups = [
            ", ".join(
                [f"{len(group.params)} parameters"]
                + [f"{name}={value!r}" for name, value in group.items() if name != "params"]
            )
            for group in self._groups
        ]
        return f"{type(self).__name__}({'; '.join(groups)})"


def _is_group(item: Any) -> bool:
    """Whether it is meant as a group, and is not just a dict of Parameters or Modules."""
    return isinstance(item, Mapping) and (
        "params" in item or not all(map(is_owner, flatten(dict(item))[0]))
    )


def _narrowed(setting: Any, dtype: DType) -> Any:
    if isinstance(setting, tuple):
        return tuple(_narrowed(part, dtype) for part in setting)
    floating = isinstance(setting, Array) and setting.dtype == rb.float64
    return setting.astype(dtype) if floating else setting


def _picked(setting: Any, index: int) -> Any:
    return setting[index] if isinstance(setting, Array) and setting.ndim else setting
