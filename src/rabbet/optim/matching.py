"""Which parameters an optimizer was given, and which gradient belongs to which."""

import dataclasses
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from rabbet.arrays import Array, asarray
from rabbet.arrays.convert import is_array
from rabbet.base.dtypes import COMPLEX
from rabbet.base.errors import DTypeError, RabbetError, RabbetWarning, StateError
from rabbet.graph.builder import user_line
from rabbet.nn import Module, Parameter
from rabbet.nn.members import Parameters
from rabbet.optim.reach import Reached, containers, is_reached
from rabbet.transforms.autodiff.owners import Gradients, Owned
from rabbet.transforms.autodiff.sparse import is_sparse

# By a parameter's id: its gradient, and whether the loss reached it, which is never plain False.
Matched = dict[int, tuple[Array, Reached]]
_warned: WeakKeyDictionary["Roster", set[str]] = WeakKeyDictionary()


class _Pair(NamedTuple):
    label: str
    parameter: Parameter | None
    gradient: Any
    container: Owned | None = None  # if that is what named the parameter
    key: Any = None


class GradientError(RabbetError, ValueError, RuntimeError):
    """Gradients that are not those of an optimizer's parameters."""


class Roster:
    """An optimizer's parameters in order, with the names that they had where they came from."""

    def __init__(self) -> None:
        self.parameters: list[Parameter] = []
        self._sources: list[tuple[Module | None, dict[str, Parameter]]] = []
        self._bystanders: list[Parameter] = []  # those that its Modules had, but it was not given

    def add(self, given: Any, check: Callable[[str, Parameter], None]) -> list[Parameter]:
        """Take Modules, Parameters, or any nest of them. Returns the Parameters, each once."""
        sources: list[tuple[Module | None, dict[str, Parameter]]] = []
        found = list({id(p): p for p in _collected(given, sources)}.values())
        known = set(map(id, self.parameters))
        names = {id(p): f" {name!r}" for _, named in sources for name, p in named.items()}
        for parameter in found:
            label = f"the parameter{names.get(id(parameter), '')}"
            if parameter.is_lazy:
                raise StateError(
                    f"{label} has no value yet, since a size was given as None. Call "
                    "model.init(input_shape) or load_state_dict before making the optimizer."
                )
            if id(parameter) in known:
                raise GradientError(f"{label} of shape {parameter.shape} is in two groups")
            if parameter.dtype in COMPLEX:
                raise DTypeError(f"{label} is {parameter.dtype}, and optimizers take real ones")
            check(label, parameter)
        self.parameters += found
        self._sources += sources
        for module, named in sources:
            if module is not None:
                self._bystanders += [p for n, p in module.named_parameters() if n not in named]
        return found

    def _check_still_there(self) -> None:
        for module, named in self._sources:
            present = set(map(id, module.parameters())) if module is not None else None
            for name, parameter in named.items():
                if present is not None and id(parameter) not in present:
                    raise StateError(
                        f"the parameter {name!r} of {type(module).__name__} was replaced or "
                        "removed after the optimizer was made. Make a new optimizer."
                    )

    def match(self, grads: Any) -> Matched:
        """The gradient of each parameter that is to be updated. Others' are passed over."""
        self._check_still_there()
        own = set(map(id, self.parameters))
        pairs, found = self._paired(grads, self._goes_by_identity(grads, own)), Matched()
        ours = [pair for pair in pairs if id(pair.parameter) in own]
        if len(ours) < len(pairs):
            self._check_others([pair for pair in pairs if id(pair.parameter) not in own], ours)
        for label, parameter, given, container, key in ours:
            if given is None or parameter is None or not parameter.requires_grad:
                continue
            gradient = given if is_sparse(given) else asarray(given)
            if gradient.shape != parameter.shape:
                raise GradientError(
                    f"the gradient {label} has shape {gradient.shape}, but its parameter has "
                    f"{parameter.shape}"
                )
            reached = container is None or is_reached(container._owners, key, gradient)
            if reached is not False:
                # Two Modules that share a weight each report its whole gradient.
                found[id(parameter)] = gradient, reached
        if len(found) < len(own):
            self._check_left_out({id(pair.parameter) for pair in ours})
        return found

    def _goes_by_identity(self, grads: Any, own: set[int]) -> bool:
        """A list or dict may be the gradient of copies of the parameters, in a narrower dtype."""
        if type(grads) is Gradients:
            return True
        every = [p for each in containers(grads) for p in each._owners.parameters()]
        if not every or not own.isdisjoint(map(id, every)):
            return True
        if any(type(each) is Gradients for each in containers(grads)):
            return True
        self._warn(
            "copies",
            "these gradients are of other Parameters than the optimizer's, so they are matched by "
            "name or position. If that is meant, pass them as dict(grads) or list(grads).",
        )
        return False

    def _check_others(self, others: list[_Pair], ours: list[_Pair]) -> None:
        """Gradients that are not this optimizer's may be another's share of the same model."""
        modules = [module for module, _ in self._sources if module is not None]
        added = {id(p) for m in modules for p in m.parameters()} - set(map(id, self._bystanders))
        for pair in others:
            if not ours or pair.parameter is None or id(pair.parameter) in added:
                raise GradientError(
                    f"the gradient {pair.label} is not that of one of this optimizer's parameters. "
                    "Differentiate the Modules that it was given. After adding or replacing a "
                    "layer, make a new optimizer, or call add_param_group."
                )

    def _check_left_out(self, given: set[int]) -> None:
        trainable = {id(p): p for p in self.parameters if p.requires_grad}
        absent = trainable.keys() - given
        if not absent or "left out" in _warned.get(self, ()):
            return
        advice = (
            "so this step leaves it as it is. To train it, differentiate it too, as in "
            "rb.grad(loss)((encoder, decoder)). If this is meant, give it an optimizer of its own, "
            "or freeze it with requires_grad_(False)."
        )
        loose = set(absent)
        for source, _ in self._sources:
            for path, module in source.named_modules() if source is not None else ():
                inside = trainable.keys() & map(id, module.parameters())
                loose -= inside
                if inside and inside <= absent:
                    name = type(module).__name__ + (f" {path!r}" if path else "")
                    return self._warn("left out", f"there is no gradient for the {name}, {advice}")
        # Parameters that came in a list or dict: their Modules are not known.
        if shape := [p.shape for key, p in trainable.items() if key in loose][:1]:
            message = f"there is no gradient for a parameter of shape {shape[0]}, {advice}"
            self._warn("left out", message)

    def _warn(self, kind: str, message: str) -> None:
        if kind not in (said := _warned.setdefault(self, set())):
            file, line, _ = user_line() or ("<unknown>", 0, False)
            warnings.warn_explicit(message, RabbetWarning, file, line)
            said.add(kind)

    def _paired(self, grads: Any, by_identity: bool) -> list[_Pair]:
        if by_identity and isinstance(grads, Owned):
            keys, children, owners = grads._tree_flatten()
            items = list(zip(keys, children))
            if all(key in owners or not is_array(child) for key, child in items):
                pairs = [_Pair(repr(k), owners[k], g, grads, k) for k, g in items if k in owners]
                below = [child for k, child in items if k not in owners and child is not None]
                return pairs + [pair for child in below for pair in self._paired(child, True)]
        if dataclasses.is_dataclass(grads):
            return self._paired(_fields_of(grads), by_identity)
        parts = list(grads.values()) if isinstance(grads, Mapping) else grads
        if is_array(parts):
            parts = [parts]
        if not isinstance(parts, list | tuple):
            raise DTypeError(
                f"step takes the gradients that rb.grad gave, not {type(grads).__name__}"
            )
        nested = [part for part in parts if part is not None and not is_array(part)]
        if any(isinstance(x, list | tuple) or (by_identity and [*containers(x)]) for x in nested):
            present = [part for part in parts if part is not None]
            return [pair for part in present for pair in self._paired(part, by_identity)]
        if isinstance(grads, Mapping):
            return self._by_name(grads, self._sources)
        if parts and all(isinstance(part, Mapping) for part in parts):
            if len(parts) != len(self._sources):
                raise GradientError(
                    f"there are {len(parts)} dicts of gradients for {len(self._sources)} Modules"
                )
            both = zip(parts, self._sources)
            return [pair for part, source in both for pair in self._by_name(part, [source])]
        return self._by_position(parts)

    def _by_name(self, grads: Mapping[str, Any], sources: Any) -> list[_Pair]:
        named: dict[str, Parameter] = {}
        for _, source in sources:
            for name, parameter in source.items():
                if named.setdefault(name, parameter) is not parameter:
                    raise GradientError(
                        f"two of this optimizer's parameters are named {name!r}, so a plain dict "
                        "cannot tell them apart. Change gradients with rb.tree.map, which keeps "
                        "track of whose they are."
                    )
        if not named:
            raise GradientError(
                "this optimizer was given parameters without names, so it cannot match a plain "
                "dict. Give it the Module, or change gradients with rb.tree.map."
            )
        absent = [name for name, p in named.items() if p.requires_grad and name not in grads]
        if absent and grads.keys() <= named.keys():
            raise GradientError(f"there is no gradient for {absent[0]!r}. Give None to skip it.")
        return [_Pair(repr(name), named.get(name), g) for name, g in grads.items()]

    def _by_position(self, grads: Any) -> list[_Pair]:
        parameters = self.parameters
        if len(grads) != len(parameters):
            parameters = [parameter for parameter in parameters if parameter.requires_grad]
        if len(grads) != len(parameters):
            raise GradientError(
                f"there are {len(grads)} gradients for {len(parameters)} parameters"
            )
        return [_Pair(f"at position {n}", *pair) for n, pair in enumerate(zip(parameters, grads))]


def _fields_of(grads: Any) -> list[Any]:
    fields = {field.name: getattr(grads, field.name) for field in dataclasses.fields(grads)}
    if loose := [name for name, value in fields.items() if is_array(value)]:
        raise DTypeError(
            f"step cannot tell whose gradient {type(grads).__name__}.{loose[0]} is. Keep the "
            "Parameters in a Module, a dict or a named tuple, and differentiate that."
        )
    return list(fields.values())


def _collected(given: Any, sources: list[Any]) -> list[Parameter]:
    if isinstance(given, Parameter):
        return [given]
    if isinstance(given, Module):
        given = given.parameters()
    if (
        is_array(given)
        or isinstance(given, str | set | frozenset)
        or not isinstance(given, Iterable)
    ):
        raise DTypeError(
            f"an optimizer takes Modules, Parameters, or a list of them, not "
            f"{type(given).__name__}. To learn an array, wrap it in nn.Parameter."
        )
    items = list(given.items() if isinstance(given, Mapping) else given)
    found, named = [], {}
    for item in items:
        if isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str | int):
            name, item = item
            if isinstance(item, Parameter):
                named[name] = item
        found += _collected(item, sources)
    if isinstance(given, Parameters):
        ids = set(map(id, found))
        every = given.module.named_parameters()
        sources.append((given.module, {name: p for name, p in every if id(p) in ids}))
    elif named:
        sources.append((None, named))
    return found
