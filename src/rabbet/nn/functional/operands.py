"""What the functions of this package do to their arguments on entry."""

from collections.abc import Callable
from typing import Any

from rabbet.arrays.convert import as_value
from rabbet.arrays.core import Array, wrap
from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.base.sizes import Shape
from rabbet.graph.values import Value
from rabbet.primitives.agreement import conformed
from rabbet.primitives.pointwise import astype, widened
from rabbet.primitives.shapes import identity


def floating(name: str, x: Any) -> Value:
    """The argument as a real floating value. Integers become what NumPy's `exp` makes of them."""
    value = as_value(x)
    if value.dtype in dtypes.COMPLEX:
        raise DTypeError(f"{name} is not defined for {value.dtype}")
    if value.dtype in dtypes.FLOAT:
        return value
    return astype(value, dtypes.promote_pair(value.dtype, dtypes.float16))


def beside(x: Value, other: Any) -> Value:
    """A further argument, number or array, in the dtype that is being computed in."""
    return astype(as_value(other), x.dtype)


def fitting(name: str, role: str, other: Any, shape: Shape, dtype: DType) -> Value:
    """A further argument that must have `shape`."""
    value = conformed(as_value(other), shape, lambda: f"{name}: {role} needs shape {shape}")
    if value.shape != shape:
        raise ShapeError(f"{name}: {role} has shape {value.shape}, but the input needs {shape}.")
    return astype(value, dtype)


def result(value: Value, dtype: DType) -> Array:
    """An array of its own, even where nothing had to be computed."""
    return wrap(identity(value) if value.dtype == dtype else astype(value, dtype))


def computed(name: str, x: Any, function: Callable[[Value], Value]) -> Array:
    """`function` of a floating argument, at float32 or wider, in the argument's dtype."""
    value = floating(name, x)
    return wrap(astype(function(widened(value)), value.dtype))


def check_option(name: str, argument: str, given: Any, *options: str) -> None:
    if not isinstance(given, str) or given not in options:
        listed = ", ".join(map(repr, options))
        raise ShapeError(f"{name}: {argument} must be one of {listed}, not {given!r}")


def check_fraction(name: str, argument: str, given: Any) -> None:
    """A number must be from 0 to 1. An array's value may not be known, and is taken on trust."""
    if not isinstance(given, Array) and not 0 <= given <= 1:
        raise ShapeError(f"{name}: {argument} must be from 0 to 1, not {given!r}")


def is_zero(number: Any) -> bool:
    """Whether a setting is a constant zero, so that its term can be left out."""
    return not isinstance(number, Array) and bool(number == 0)
