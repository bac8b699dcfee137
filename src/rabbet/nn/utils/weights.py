"""What both generations of PyTorch's weight and spectral norm do to a weight."""

from collections.abc import Callable
from typing import Any

from rabbet import arrays as rb
from rabbet.arrays import Array, random
from rabbet.arrays.functions.norms import vector_norm
from rabbet.arrays.handle import read, write_all
from rabbet.base import dtypes
from rabbet.base.arguments import as_axis, as_int
from rabbet.base.errors import StateError, TraceError
from rabbet.graph.builder import thread
from rabbet.nn import derived
from rabbet.nn.functional import normalize
from rabbet.nn.module import Module, checked_module
from rabbet.nn.parameter import Parameter
from rabbet.transforms import stop_gradient


def stored_weight(caller: str, module: Module, name: str) -> Parameter:
    """The Parameter that is to become a derived weight."""
    label = f"{type(checked_module(module)).__name__}.{name}"
    if thread.trace is not None:
        raise TraceError(f"{caller} is called inside {thread.trace.kind}. Call it outside.")
    if derived.find(module, name):
        raise StateError(f"{caller}: {label} is computed from other parameters already")
    weight = getattr(module, name, None)
    if not isinstance(weight, Parameter):
        raise StateError(f"{caller}: {label} is not a Parameter")
    module._require_values({name: weight})
    return weight


def derive(module: Module, name: str, compute: Callable[[Any], Array]) -> None:
    """Put a computation in the place of a Parameter."""
    shape = getattr(module, name).shape
    delattr(module, name)
    module._derived += (derived.Derived(name, shape, compute),)


def restore(module: Module, name: str, weight: Parameter) -> None:
    """Put a Parameter in the place of a computation."""
    module._derived = tuple(each for each in module._derived if each.name != name)
    setattr(module, name, weight)


def norm_axis(weight: Array, axis: Any) -> int | None:
    """As in PyTorch, -1 means what None does: one norm for the whole weight."""
    return None if axis is None or as_int(axis, "axis") == -1 else as_axis(axis, weight.ndim)


def lengths(v: Array, axis: int | None) -> Array:
    """The norm of each slice along `axis`, in a shape that broadcasts against `v`."""
    others = tuple(other for other in range(v.ndim) if other != axis)
    return vector_norm(v, axis=others, keepdims=axis is not None)


def rescaled(g: Array, v: Array, axis: int | None) -> Array:
    return v * (g / lengths(v, axis))


def output_axis(module: Module, weight: Array, axis: Any) -> int:
    """By default that of the outputs, which is the second in a transposed convolution."""
    return as_axis(int(getattr(module, "_transposed", 0)) if axis is None else axis, weight.ndim)


def as_matrix(weight: Array, axis: int) -> Array:
    return rb.moveaxis(weight, axis, 0).reshape(weight.shape[axis], -1)


def random_directions(matrix: Array, eps: float) -> list[Array]:
    """First guesses at the leading left and right singular vectors."""
    draws = [random.standard_normal(size, matrix.dtype) for size in matrix.shape]
    return [rb.asarray(unit(draw, eps), device=matrix.device) for draw in draws]


def unit(vector: Array, eps: float) -> Array:
    return normalize(vector, 2, 0, eps)


def power_iteration(matrix: Array, left: Array, right: Array, steps: int, eps: float) -> None:
    """Move `left` and then `right` towards the leading singular vectors, in place."""
    matrix = stop_gradient(matrix).astype(dtypes.accumulator(matrix.dtype), copy=False)
    u, v = left, right
    for _ in range(steps):
        u = unit(matrix @ v, eps)
        v = unit(u @ matrix, eps)
    write_all([(old, read(new.astype(old.dtype))) for old, new in ((left, u), (right, v))])


def over_spectral_norm(weight: Array, axis: int, u: Array, v: Array) -> Array:
    return weight / rb.vecdot(u, as_matrix(weight, axis) @ v)
