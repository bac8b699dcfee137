"""Weight and spectral norm with the keys of PyTorch's present form.

`parametrize.remove_parametrizations` undoes them.
"""

from typing import Any, TypeVar

from rabbet.arrays import Array
from rabbet.base.arguments import as_int
from rabbet.nn.module import Module
from rabbet.nn.spellings import also_dim
from rabbet.nn.utils import weights
from rabbet.nn.utils.parametrize import is_parametrized, register_parametrization

__all__ = ["spectral_norm", "weight_norm"]

Layer = TypeVar("Layer", bound=Module)
_FIRST_STEPS = 15  # of power iteration, as in PyTorch


class _WeightNorm(Module):
    def __init__(self, axis: int | None) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, g: Array, v: Array) -> Array:
        return weights.rescaled(g, v, self.axis)

    def right_inverse(self, weight: Array) -> tuple[Array, Array]:
        return weights.lengths(weight, self.axis), weight


class _SpectralNorm(Module):
    _u: Array
    _v: Array

    def __init__(self, weight: Array, axis: int, steps: int, eps: float) -> None:
        super().__init__()
        self.axis, self.n_power_iterations, self.eps = axis, steps, eps
        if weight.ndim > 1:
            matrix = weights.as_matrix(weight, axis)
            for name, direction in zip(("_u", "_v"), weights.random_directions(matrix, eps)):
                self.register_buffer(name, direction)
            weights.power_iteration(matrix, self._u, self._v, _FIRST_STEPS, eps)

    def forward(self, weight: Array) -> Array:
        if weight.ndim == 1:
            return weights.unit(weight, self.eps)
        if self.training:
            matrix = weights.as_matrix(weight, self.axis)
            weights.power_iteration(matrix, self._u, self._v, self.n_power_iterations, self.eps)
        return weights.over_spectral_norm(weight, self.axis, self._u, self._v)


@also_dim
def weight_norm(module: Layer, name: str = "weight", axis: Any = 0) -> Layer:
    """`nn.utils.weight_norm`, as `parametrizations.weight.original0` and `original1`."""
    weight = weights.stored_weight("weight_norm", module, name)
    return register_parametrization(module, name, _WeightNorm(weights.norm_axis(weight, axis)))


@also_dim
def spectral_norm(
    module: Layer,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    axis: Any = None,
) -> Layer:
    """`nn.utils.spectral_norm`, as `parametrizations.weight.original`.

    In training, each reading of the weight refines the estimate.
    """
    if is_parametrized(module, name):
        weight = getattr(module, name)
    else:
        weight = weights.stored_weight("spectral_norm", module, name)
    steps = as_int(n_power_iterations, "spectral_norm: n_power_iterations", 1)
    norm = _SpectralNorm(weight, weights.output_axis(module, weight, axis), steps, eps)
    return register_parametrization(module, name, norm)
