"""Computing a weight from other parameters by a Module of your own."""

from dataclasses import dataclass
from typing import Any, TypeVar

from rabbet.arrays import Array, copyto
from rabbet.base.errors import ShapeError, StateError
from rabbet.nn.layers.containers import ModuleDict, ModuleList
from rabbet.nn.module import Module, checked_module
from rabbet.nn.parameter import Parameter
from rabbet.nn.utils import weights

__all__ = ["is_parametrized", "register_parametrization", "remove_parametrizations"]

Layer = TypeVar("Layer", bound=Module)


class ParametrizationList(ModuleList):
    """Modules that are applied in turn to `original`, or to `original0`, `original1` and so on."""

    def forward(self) -> Array:
        first, *others = self
        value: Array = first(*self.parameters(recurse=False))
        for each in others:
            value = each(value)
        return value


@dataclass(frozen=True)
class _Parametrized:
    name: str

    def __call__(self, module: Any) -> Array:
        return module.parametrizations[self.name]()


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether `register_parametrization` has been applied to this weight, or to any."""
    names = [each.name for each in module._derived if isinstance(each.compute, _Parametrized)]
    return bool(names) if tensor_name is None else tensor_name in names


def _check_result(name: str, value: Array, weight: Array) -> None:
    if (value.shape, value.dtype) != (weight.shape, weight.dtype):
        raise ShapeError(
            f"{name} has shape {weight.shape} and dtype {weight.dtype}, but its parametrization "
            f"gives {value.shape} and {value.dtype}. If that is meant, pass unsafe=True."
        )


def register_parametrization(
    module: Layer, tensor_name: str, parametrization: Module, *, unsafe: bool = False
) -> Layer:
    """Compute a weight as `parametrization(original)` whenever it is read.

    If that has a method `right_inverse`, it gives the first value of the original, or of several,
    from the weight's. Without `unsafe`, the weight must keep its shape and dtype.
    """
    checked_module(parametrization).train(checked_module(module).training)
    holder: Any = module
    if is_parametrized(module, tensor_name):
        if not unsafe:
            present = getattr(module, tensor_name)
            _check_result(tensor_name, parametrization(present), present)
        holder.parametrizations[tensor_name].append(parametrization)
        return module
    weight = weights.stored_weight("register_parametrization", module, tensor_name)
    inverse = getattr(parametrization, "right_inverse", None)
    first = weight if inverse is None else inverse(weight)
    several = isinstance(first, tuple | list)
    if not unsafe:
        _check_result(tensor_name, parametrization(*first if several else [first]), weight)
    chain = ParametrizationList([parametrization]).train(module.training)
    if several or first.shape != weight.shape:
        for place, part in enumerate(first if several else [first]):
            name = f"original{place}" if several else "original"
            chain.register_parameter(name, Parameter(part, weight.requires_grad))
    else:  # The Parameter lives on, for its ties and its optimizer.
        copyto(weight, first)
        chain.register_parameter("original", weight)
    if not is_parametrized(module):
        holder.parametrizations = ModuleDict().train(module.training)
    holder.parametrizations[tensor_name] = chain
    weights.derive(module, tensor_name, _Parametrized(tensor_name))
    return module


def remove_parametrizations(
    module: Layer, tensor_name: str, leave_parametrized: bool = True
) -> Layer:
    """Make a weight a Parameter again, with its present value or else with its original's."""
    label, holder = f"{type(module).__name__}.{tensor_name}", vars(module).get("parametrizations")
    if holder is None or not is_parametrized(module, tensor_name):
        raise StateError(f"{label} has no parametrization to remove")
    weight, *others = holder[tensor_name].parameters(recurse=False)
    if leave_parametrized:
        value = getattr(module, tensor_name)
        if others or value.shape != weight.shape:
            weight = Parameter(value, weight.requires_grad)
        else:
            copyto(weight, value)
    elif others:
        raise StateError(f"{label} has several originals, so leave_parametrized must be True")
    del holder[tensor_name]
    if not holder:
        delattr(module, "parametrizations")
    weights.restore(module, tensor_name, weight)
    return module
