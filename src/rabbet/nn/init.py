"""Initializers. Each fills an array in place, in its dtype and on its device, and returns it.

Given a lazy Parameter, an initializer waits and runs when the sizes are known. Random ones draw
from `generator`, or else from the stream that `rb.random.seed` sets.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rabbet import arrays as rb
from rabbet.arrays import Array, random
from rabbet.base import dtypes
from rabbet.base.arguments import as_int
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.nn import lazy

__all__ = [
    "calculate_gain",
    "constant_",
    "dirac_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

Generator = random.Generator | None
_LINEAR = ("linear", "sigmoid", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in "123"))
_GAINS = dict.fromkeys(_LINEAR, 1.0) | {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 0.75}


def _filled(tensor: Array, make: Callable[..., Any], *arguments: Any) -> Array:
    """Fill with `make(tensor, *arguments)`, now or when the array gets its sizes."""
    if not isinstance(tensor, Array):
        raise DTypeError(f"an initializer fills a Rabbet array, not {type(tensor).__name__}")
    if not lazy.defer(tensor, functools.partial(_fill, make, arguments)):
        _fill(make, arguments, tensor)
    return tensor


def _fill(make: Callable[..., Any], arguments: tuple[Any, ...], tensor: Array) -> None:
    rb.copyto(tensor, make(tensor, *arguments), casting="unsafe")


def _wide(tensor: Array) -> Any:
    return dtypes.accumulator(tensor.dtype)


def _uniform(tensor: Array, low: float, high: float, generator: Generator) -> Array:
    return (generator or random.shared).uniform(low, high, tensor.shape, _wide(tensor))


def _normal(tensor: Array, mean: float, std: float, generator: Generator) -> Array:
    return (generator or random.shared).normal(mean, std, tensor.shape, _wide(tensor))


def _given(tensor: Array, value: Any) -> Any:
    return value


def constant_(tensor: Array, val: Any) -> Array:
    """A number, or an array of any dtype and layout that broadcasts."""
    value = val if type(val) in dtypes.OF_PYTHON else rb.asarray(val, copy=True)
    return _filled(tensor, _given, value)


def zeros_(tensor: Array) -> Array:
    """Zeros."""
    return constant_(tensor, 0)


def ones_(tensor: Array) -> Array:
    """Ones."""
    return constant_(tensor, 1)


def uniform_(tensor: Array, a: float = 0.0, b: float = 1.0, generator: Generator = None) -> Array:
    """Uniform numbers between `a` and `b`."""
    return _filled(tensor, _uniform, a, b, generator)


def normal_(
    tensor: Array, mean: float = 0.0, std: float = 1.0, generator: Generator = None
) -> Array:
    """Normal numbers."""
    return _filled(tensor, _normal, mean, std, generator)


def _truncated(tensor: Array, mean: float, std: float, a: float, b: float, rng: Generator) -> Any:
    """Rejection sampling, with a proposal that suits the interval (Robert, 1995)."""
    rng = rng or random.shared
    low, high = (a - mean) / std, (b - mean) / std
    sign, low, high = (-1, -high, -low) if high < 0 else (1, low, high)
    kept, peak = np.empty(0), max(low, 0.0)
    while count := tensor.size - kept.size:
        if (high - low) * max(peak, 1) < 2:
            z = np.asarray(rng.uniform(low, high, count))
            z = z[np.asarray(rng.random(count)) < np.exp((peak * peak - z * z) / 2)]
        elif low > 0:
            rate = (low + math.hypot(low, 2)) / 2
            z = low + np.asarray(rng.exponential(1 / rate, count))
            z = z[np.asarray(rng.random(count)) < np.exp(-((z - rate) ** 2) / 2)]
        else:
            z = np.asarray(rng.standard_normal(count))
        kept = np.concatenate([kept, z[(z >= low) & (z <= high)]])
    return (mean + sign * std * kept).reshape(tensor.shape)


def trunc_normal_(
    tensor: Array,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator = None,
) -> Array:
    """Normal numbers, given that they lie between `a` and `b`."""
    if not (a < b and 0 < std < math.inf and math.isfinite(mean)):
        raise ShapeError(f"trunc_normal_ needs a < b and std > 0, not {a=}, {b=}, {mean=}, {std=}")
    return _filled(tensor, _truncated, mean, std, a, b, generator)


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on the weights' scale that suits an activation. `param` is leaky_relu's slope."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ShapeError(f"no gain for {nonlinearity!r}. Use leaky_relu, {', '.join(_GAINS)}.")
    return _GAINS[nonlinearity]


def _needs_axes(name: str, tensor: Array, least: int, most: int = 64) -> None:
    shape = (lazy.plan_of(tensor) or tensor).shape
    if not least <= len(shape) <= most:
        wanted = f"at least {least}" if len(shape) < least else f"at most {most}"
        raise ShapeError(f"{name} needs a weight with {wanted} axes, not shape {shape}")


def _scaled(tensor: Array, gain: float, mode: str, normal: bool, generator: Generator) -> Array:
    outputs, inputs, *window = tensor.shape
    fan = {"fan_in": inputs, "fan_out": outputs, "both": (inputs + outputs) / 2}[mode]
    std = gain / math.sqrt(fan * math.prod(window) or 1)
    if normal:
        return _normal(tensor, 0.0, std, generator)
    return _uniform(tensor, -math.sqrt(3) * std, math.sqrt(3) * std, generator)


def xavier_uniform_(tensor: Array, gain: float = 1.0, generator: Generator = None) -> Array:
    """Uniform numbers with variance 2 gain² / (fan_in + fan_out), after Glorot and Bengio."""
    _needs_axes("xavier_uniform_", tensor, 2)
    return _filled(tensor, _scaled, gain, "both", False, generator)


def xavier_normal_(tensor: Array, gain: float = 1.0, generator: Generator = None) -> Array:
    """Normal numbers with variance 2 gain² / (fan_in + fan_out), after Glorot and Bengio."""
    _needs_axes("xavier_normal_", tensor, 2)
    return _filled(tensor, _scaled, gain, "both", True, generator)


def _kaiming(tensor: Array, gain: float, mode: str, normal: bool, generator: Generator) -> Array:
    _needs_axes("kaiming_normal_" if normal else "kaiming_uniform_", tensor, 2)
    if mode not in ("fan_in", "fan_out"):
        raise ShapeError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}")
    return _filled(tensor, _scaled, gain, mode, normal, generator)


def kaiming_uniform_(
    tensor: Array,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator = None,
) -> Array:
    """Uniform numbers with variance gain² / fan, after He and others. `a` is the leaky slope."""
    return _kaiming(tensor, calculate_gain(nonlinearity, a), mode, False, generator)


def kaiming_normal_(
    tensor: Array,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator = None,
) -> Array:
    """Normal numbers with variance gain² / fan, after He and others. `a` is the leaky slope."""
    return _kaiming(tensor, calculate_gain(nonlinearity, a), mode, True, generator)


def _orthogonal(tensor: Array, gain: float, generator: Generator) -> Any:
    rows, columns = tensor.shape[0], math.prod(tensor.shape[1:])
    tall = (generator or random.shared).standard_normal((max(rows, columns), min(rows, columns)))
    q, r = np.linalg.qr(np.asarray(tall))
    # With these signs, every orthogonal matrix is as likely as any other.
    q = q * np.sign(np.diagonal(r)) * gain
    return (q if rows >= columns else q.T).reshape(tensor.shape)


def orthogonal_(tensor: Array, gain: float = 1, generator: Generator = None) -> Array:
    """A random matrix with orthonormal rows or columns, times `gain`. Later axes count as one."""
    _needs_axes("orthogonal_", tensor, 2)
    return _filled(tensor, _orthogonal, gain, generator)


def _identity(tensor: Array, groups: int) -> Any:
    outputs, inputs, *window = tensor.shape
    if outputs % groups:
        raise ShapeError(f"dirac_: {outputs} output channels do not divide into {groups} groups")
    value = np.zeros(tensor.shape, bool)
    centre = tuple(size // 2 for size in window)
    value[(..., *centre)] = np.tile(np.eye(outputs // groups, inputs, dtype=bool), (groups, 1))
    return value


def eye_(tensor: Array) -> Array:
    """The identity matrix."""
    _needs_axes("eye_", tensor, 2, 2)
    return _filled(tensor, _identity, 1)


def dirac_(tensor: Array, groups: int = 1) -> Array:
    """The convolution weight that passes its input through."""
    _needs_axes("dirac_", tensor, 3, 5)
    return _filled(tensor, _identity, as_int(groups, "groups", 1))


def fan_in_uniform(fan_in: int) -> Callable[[Array], Array]:
    """PyTorch's default for the weights and biases of dense and convolution layers."""
    bound = fan_in**-0.5 if fan_in else 0.0
    return functools.partial(uniform_, a=-bound, b=bound)
