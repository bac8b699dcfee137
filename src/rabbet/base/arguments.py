"""Users' sizes, axes, counts and seeds become Python ints here, on entry."""

import operator
from typing import Any

from rabbet.base.errors import AxisError, DTypeError, RabbetError, RangeError, ShapeError
from rabbet.base.sizes import Dim, Shape, Size

MOST_AXES = 64


def as_int(value: Any, name: str, minimum: int | None = None) -> int:
    """Anything with `__index__` as a Python int, so that arithmetic on it never wraps."""
    try:
        number = int(operator.index(value))
    except TypeError as error:
        if isinstance(error, RabbetError) and not isinstance(error, DTypeError):
            raise
        raise DTypeError(
            f"{name} must be an integer, not {type(value).__name__} {value!r}"
        ) from None
    if minimum is not None and number < minimum:
        raise ShapeError(f"{name} must be at least {minimum}, not {number}")
    return number


def as_sequence(values: Any) -> tuple[Any, ...]:
    """The items of a sequence or one-dimensional array; anything else is the only item."""
    if isinstance(values, tuple | list | range) or getattr(values, "ndim", 0) == 1:
        return tuple(values)
    return (values,)


def as_ints(values: Any, name: str, minimum: int | None = None) -> tuple[int, ...]:
    return tuple(as_int(value, name, minimum) for value in as_sequence(values))


def as_size(value: Any, name: str, minimum: int | None = 0) -> Dim:
    """An int or a named size."""
    size = getattr(value, "_rabbet_size", value)
    if isinstance(size, Size):
        return size
    number = as_int(size, name, minimum)
    if abs(number) >= 2**63:
        raise RangeError(f"{name} is {number}, which does not fit in 64 bits")
    return number


def as_shape(values: Any, name: str = "shape", minimum: int | None = 0) -> Shape:
    items = as_sequence(values)
    if len(items) > MOST_AXES:
        raise ShapeError(f"{name} has {len(items)} axes, and an array has at most {MOST_AXES}")
    return tuple(as_size(item, f"each size in {name}", minimum) for item in items)


def as_axis(value: Any, rank: int, name: str = "axis") -> int:
    axis = as_int(value, name)
    if not -rank <= axis < rank:
        raise AxisError(f"{name} {axis} is out of range for an array with {rank} axes")
    return axis % rank


def as_axes(values: Any, rank: int, name: str = "axis") -> tuple[int, ...]:
    """Distinct axes, in the order given. None means all of them."""
    if values is None:
        return tuple(range(rank))
    axes = tuple(as_axis(value, rank, name) for value in as_sequence(values))
    if len(set(axes)) != len(axes):
        raise ShapeError(f"{name} names an axis twice: {values!r}")
    return axes
