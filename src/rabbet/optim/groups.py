"""A group of parameters with its settings."""

import math
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from rabbet.arrays import Array, asarray, stack, zeros
from rabbet.arrays.devices import CPU
from rabbet.arrays.handle import peek
from rabbet.arrays.stateful import Stateful
from rabbet.base.dtypes import convert, float64, int64
from rabbet.base.errors import SettingError, TraceError
from rabbet.graph.builder import level, thread
from rabbet.nn import Parameter
from rabbet.optim.writes import commit, follow, widest_float

_BELOW_ONE = ("betas",)
_UP_TO_ONE = ("rho", "alpha")
_NOT_NEGATIVE = {"lr", "eps", "weight_decay", "momentum", "lr_decay", "initial_accumulator_value"}
_NOT_NEGATIVE |= {"momentum_decay", "tolerance_grad", "tolerance_change"}


class Count(int):
    """The default of a setting that shapes the program, and so is no run-time value."""


def _is_number(value: Any) -> bool:
    return not isinstance(value, bool) and (isinstance(value, Real) or hasattr(value, "dtype"))


def _width(default: Any) -> int | None:
    """How many floats a setting is: 0 for one on its own, and None if it is not numeric."""
    if isinstance(default, Count):
        return None
    if isinstance(default, tuple | list) and default and all(map(_is_number, default)):
        return len(default)
    return 0 if _is_number(default) else None


def _check(name: str, number: float) -> None:
    if name in _BELOW_ONE and not 0 <= number < 1:
        raise SettingError(f"each of {name} must be at least 0 and below 1, not {number}")
    if name in _UP_TO_ONE and not 0 <= number <= 1:
        raise SettingError(f"{name} must be from 0 to 1, not {number}")
    if name in _NOT_NEGATIVE and not 0 <= number < math.inf:
        raise SettingError(f"{name} must be a finite number, 0 or more, not {number}")


class _Decay:
    """A group's past with weight decay. jit does not watch it, so a trace may change it."""

    def __init__(self, was_set: bool) -> None:
        self.was_set = was_set
        self.was_ruled_out = False  # by a traced step, whose program leaves other rows alone


class ParamGroup(Stateful, MutableMapping[str, Any]):
    """A dict of "params" and their settings, any of which may be set at any time.

    The floats live in one array, which a compiled step reads as it runs. So they are Python floats
    outside a trace, and arrays inside one. On a device without float64 that array is float32.
    """

    _decay = _Decay(was_set=True)  # of a group from an older pickle, which does not say

    def __init__(
        self, params: list[Parameter], defaults: Mapping[str, Any], given: Mapping[str, Any]
    ) -> None:
        self.params = tuple(params)
        places, size = [], 0
        # A schedule sets initial_lr. Its place is kept, so that adding one recompiles nothing.
        for name, default in {**defaults, "initial_lr": 0.0}.items():
            if (width := _width(default)) is not None:
                places.append((name, size, width))
                size += width or 1
        # Tuples, since jit would have to check a mutable container at every call.
        self._places = tuple(places)
        self._options: tuple[tuple[str, Any], ...] = ()
        self.has_momentum = False  # which decides whether there is a buffer for it
        self._decay = _Decay(was_set=False)
        self.numbers, self.steps = asarray(np.full(size, np.nan)), zeros(len(params), int64)
        self._unrounded = self.numbers.copy()  # on the host, for while `numbers` is float32
        self.follow_parameters()
        for name, value in {**defaults, **given}.items():
            self[name] = value

    def follow_parameters(self) -> None:
        """Move the floats and the step counts to where `Module.to` has taken the parameters."""
        with level(None):
            device = self.params[0].device if self.params else CPU
            if self.numbers.device != device:
                self._store(self._floats(), device)
            follow(self.steps, int64, device)

    def _floats(self) -> np.ndarray:
        """As they were given, unless a compiled schedule has changed them since."""
        floats = np.array(self.numbers)
        if floats.dtype == float64:
            return floats
        given = np.asarray(self._unrounded)
        return np.where(convert(given, floats.dtype) == floats, given, floats)

    def _store(self, floats: np.ndarray, device: str) -> None:
        dtype = widest_float(device)
        writes = [(self.numbers, asarray(floats, dtype, device=device))]
        commit(writes if dtype == float64 else [*writes, (self._unrounded, asarray(floats))])

    def _place(self, key: str) -> tuple[int, int] | None:
        return next(((at, width) for name, at, width in self._places if name == key), None)

    def rules_out_decay(self) -> bool:
        """Whether it has never had weight decay. A traced step is traced again once it has."""
        if not self._decay.was_set and thread.trace is not None:
            self._decay.was_ruled_out = True
        return not self._decay.was_set

    def _note_decay(self) -> None:
        if not self._decay.was_ruled_out:
            self._decay.was_set = True
        elif thread.trace is None:
            self._decay = _Decay(was_set=True)  # which jit does see
        else:
            raise TraceError(
                f"weight_decay is first set inside {thread.trace.kind}, after a step that moves "
                "only the rows of a sparse gradient. Start with a weight_decay above 0."
            )

    def is_numeric(self, key: str) -> bool:
        return self._place(key) is not None

    def as_arrays(self) -> dict[str, Any]:
        """The settings, with each float as an array."""
        found = dict(self._options)
        for name, start, width in self._places:
            parts = tuple(self.numbers[start + n] for n in range(width or 1))
            found[name] = parts if width else parts[0]
        return found

    def __getitem__(self, key: str) -> Any:
        place = self._place(key)
        if place is None:
            return list(self.params) if key == "params" else dict(self._options)[key]
        if thread.trace is not None:
            self.follow_parameters()
        numbers = self._floats().tolist() if thread.trace is None else self.numbers
        found = tuple(numbers[place[0] + n] for n in range(place[1] or 1))
        if key == "initial_lr" and (thread.trace is not None or math.isnan(found[0])):
            raise KeyError(key)
        return found if place[1] else found[0]

    def __setitem__(self, key: str, value: Any) -> None:
        if key == "params":
            raise SettingError("a group's params are fixed. Use add_param_group for more.")
        place = self._place(key)
        if place is None:
            value = int(value) if isinstance(value, Count) else value
            self._options = tuple((dict(self._options) | {key: value}).items())
            return
        start, width = place
        several = isinstance(value, Sequence) or getattr(value, "ndim", 0) > 0
        if _width(tuple(value) if width and several else value) != width:
            wanted = f"{width} numbers" if width else "a number"
            raise SettingError(f"{key} must be {wanted}, not {value!r}")
        parts = list(value) if width else [value]
        if thread.trace is not None:
            self.follow_parameters()
        if thread.trace is not None and any(isinstance(part, Array) for part in parts):
            self.has_momentum |= key == "momentum"
            if key == "weight_decay":
                self._note_decay()
            arrays = [asarray(part, self.numbers.dtype) for part in parts]
            self.numbers[start : start + len(parts)] = stack(arrays)
            return
        numbers = [float(part) for part in parts]
        for number in numbers:
            _check(key, number)
        if key == "momentum" and numbers[0] and not self.has_momentum:
            self.has_momentum = True
        if key == "weight_decay" and numbers[0]:
            self._note_decay()
        if thread.trace is None:
            floats = self._floats()
            floats[start : start + len(parts)] = numbers
            self._store(floats, self.numbers.device)
        else:
            self.numbers[start : start + len(parts)] = numbers

    def __delitem__(self, key: str) -> None:
        if key != "initial_lr":
            raise SettingError(f"a group's {key} can be set, but not removed")
        self[key] = math.nan

    def __iter__(self) -> Iterator[str]:
        numeric = [name for name, *_ in self._places if name != "initial_lr" or name in self]
        return iter(["params", *numeric, *dict(self._options)])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __eq__(self, other: object) -> bool:
        return self is other

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return repr({**self, "params": [peek(p).type for p in self.params]})
