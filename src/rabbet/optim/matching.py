"""Which parameters an optimizer was given, and which gradient belongs to which."""

from collections.abc import Iterable, Mapping
from typing import Any

from rabbet.array import Array, asarray
from rabbet.array.convert import is_array
from rabbet.base.dtypes import COMPLEX
from rabbet.base.errors import DTypeError, RabbetError, StateError
from rabbet.nn import Module, Parameter
from rabbet.nn.members import Parameters
from rabbet.transforms.owners import Gradients


class GradientError(RabbetError, ValueError, RuntimeError):
    """Gradients that are not those of an optimizer's parameters."""


class Roster:
    """An optimizer's parameters in order, with the names that they had where they came from."""

    def __init__(self) -> None:
        self.parameters: list[Parameter] = []
        self._sources: list[tuple[Module | None, dict[str, Parameter]]] = []

    def add(self, given: Any) -> list[Parameter]:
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
        self.parameters += found
        self._sources += sources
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

    def match(self, grads: Any) -> dict[int, Array]:
        """The gradient of each parameter that is to be updated, by the parameter's id."""
        self._check_still_there()
        own, found = set(map(id, self.parameters)), dict[int, Array]()
        for label, parameter, given in self._paired(grads):
            if parameter is None or id(parameter) not in own:
                raise GradientError(
                    f"the gradient {label} is not that of one of this optimizer's parameters. "
                    "Differentiate only the Modules that it was given, or freeze the others with "
                    "requires_grad_(False). After replacing a layer, make a new optimizer."
                )
            if given is None or not parameter.requires_grad:
                continue
            gradient = asarray(given)
            if gradient.shape != parameter.shape:
                raise GradientError(
                    f"the gradient {label} has shape {gradient.shape}, but its parameter has "
                    f"{parameter.shape}"
                )
            # Two Modules that share a weight each report its whole gradient.
            found[id(parameter)] = gradient
        return found

    def _paired(self, grads: Any) -> list[tuple[str, Parameter | None, Any]]:
        if isinstance(grads, Gradients) and all(name in grads._owners for name in grads):
            return [(repr(name), grads._owners[name], g) for name, g in grads.items()]
        parts = list(grads.values()) if isinstance(grads, Mapping) else grads
        if is_array(parts):
            parts = [parts]
        if not isinstance(parts, list | tuple):
            raise DTypeError(
                f"step takes the gradients that rb.grad gave, not {type(grads).__name__}"
            )
        if any(isinstance(part, Gradients | list | tuple) for part in parts):
            return [pair for part in parts if part is not None for pair in self._paired(part)]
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

    def _by_name(self, grads: Mapping[str, Any], sources: Any) -> list[Any]:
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
        return [(repr(name), named.get(name), g) for name, g in grads.items()]

    def _by_position(self, grads: Any) -> list[Any]:
        parameters = self.parameters
        if len(grads) != len(parameters):
            parameters = [parameter for parameter in parameters if parameter.requires_grad]
        if len(grads) != len(parameters):
            raise GradientError(
                f"there are {len(grads)} gradients for {len(parameters)} parameters"
            )
        return [(f"at position {n}", *pair) for n, pair in enumerate(zip(parameters, grads))]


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
        if isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str):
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
