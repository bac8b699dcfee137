"""Weight and spectral norm with the keys of PyTorch's first form, which most checkpoints have."""

from dataclasses import dataclass
from typing import Any, TypeVar

from rabbet.arrays import Array
from rabbet.base.arguments import as_int
from rabbet.base.errors import StateError
from rabbet.nn import derived
from rabbet.nn.module import Module
from rabbet.nn.parameter import Parameter
from rabbet.nn.spellings import also_dim
from rabbet.nn.utils import weights

Layer = TypeVar("Layer", bound=Module)
Kind = TypeVar("Kind")


@dataclass(frozen=True)
class _WeightNorm:
    name: str
    axis: int | None

    def __call__(self, module: Module) -> Array:
        g, v = (getattr(module, f"{self.name}_{part}") for part in "gv")
        return weights.rescaled(g, v, self.axis)


@dataclass(frozen=True)
class _SpectralNorm:
    name: str
    axis: int
    steps: int
    eps: float

    def _parts(self, module: Module) -> list[Array]:
        return [getattr(module, f"{self.name}_{part}") for part in ("orig", "u", "v")]

    def __call__(self, module: Module) -> Array:
        weight, u, v = self._parts(module)
        return weights.over_spectral_norm(weight, self.axis, u, v)

    def advance(self, module: Module, _: object) -> None:
        if module.training:
            weight, u, v = self._parts(module)
            matrix = weights.as_matrix(weight, self.axis)
            weights.power_iteration(matrix.T, v, u, self.steps, self.eps)


@also_dim
def weight_norm(module: Layer, name: str = "weight", axis: Any = 0) -> Layer:
    """Learn a weight as a length `weight_g` times the direction of `weight_v`.

    There is one length for each place along `axis`, or with None one in all.
    """
    weight = weights.stored_weight("weight_norm", module, name)
    axis = weights.norm_axis(weight, axis)
    for part, value in {"g": weights.lengths(weight, axis), "v": weight}.items():
        module.register_parameter(f"{name}_{part}", Parameter(value, weight.requires_grad))
    weights.derive(module, name, _WeightNorm(name, axis))
    return module


@also_dim
def spectral_norm(
    module: Layer,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    axis: Any = None,
) -> Layer:
    """Divide a weight, now `weight_orig`, by its largest singular value.

    In training, each call of the Module refines the estimate in `weight_u` and `weight_v`. `axis`
    gives the matrix's rows, and is by default that of the layer's outputs.
    """
    weight = weights.stored_weight("spectral_norm", module, name)
    steps = as_int(n_power_iterations, "spectral_norm: n_power_iterations", 1)
    norm = _SpectralNorm(name, weights.output_axis(module, weight, axis), steps, eps)
    module.register_parameter(f"{name}_orig", weight)
    directions = weights.random_directions(weights.as_matrix(weight, norm.axis), eps)
    for part, direction in zip("uv", directions):
        module.register_buffer(f"{name}_{part}", direction)
    weights.derive(module, name, norm)
    module.register_forward_pre_hook(norm.advance)
    return module


def _remove(module: Module, name: str, kind: type[Kind], what: str, *parts: str) -> Kind:
    found = derived.find(module, name)
    if found is None or not isinstance(norm := found.compute, kind):
        raise StateError(f"{type(module).__name__}.{name} has no {what} to remove")
    names = [f"{name}_{part}" for part in parts]
    weight = Parameter(getattr(module, name), getattr(module, names[0]).requires_grad)
    for each in names:
        delattr(module, each)
    module._buffers = tuple(each for each in module._buffers if each not in names)
    weights.restore(module, name, weight)
    return norm


def remove_weight_norm(module: Layer, name: str = "weight") -> Layer:
    """Undo `weight_norm`. The weight is a new Parameter with its present value."""
    _remove(module, name, _WeightNorm, "weight_norm", "v", "g")
    return module


def remove_spectral_norm(module: Layer, name: str = "weight") -> Layer:
    """Undo `spectral_norm`. The weight is a new Parameter with its present value."""
    norm = _remove(module, name, _SpectralNorm, "spectral_norm", "orig", "u", "v")
    module._hooks = tuple(hook for hook in module._hooks if hook.function != norm.advance)
    return module
