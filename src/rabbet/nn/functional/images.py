"""What convolution, pooling and resizing do to their arguments on entry.

Users' images are (N, C, *space) or (C, *space). The primitives take them channels-last, and the
compiler cancels the transpositions between one operation and the next.
"""

from typing import Any

from rabbet.arrays.core import Array
from rabbet.base.arguments import as_ints
from rabbet.base.errors import RangeError, ShapeError
from rabbet.graph.values import Value
from rabbet.nn.functional.operands import result
from rabbet.primitives.shapes import move_axis, reshaped
from rabbet.primitives.windows import Window

_SPACES = {1: "L", 2: "H, W", 3: "D, H, W"}


def layout(rank: int) -> str:
    return f"(N, C, {_SPACES[rank]})"


def per_axis(name: str, argument: str, given: Any, rank: int, minimum: int = 1) -> tuple[int, ...]:
    """One integer for all of the spatial axes, or one for each."""
    values = as_ints(given, f"{name}: {argument}", minimum)
    if len(values) not in (1, rank):
        raise ShapeError(f"{name}: {argument} must be one integer or {rank}, not {values}")
    if max(values) >= 2**31:
        raise RangeError(f"{name}: {argument} is {max(values)}, which does not fit in 32 bits")
    return values * (rank // len(values))


def strides(name: str, given: Any, size: tuple[int, ...], shape: Any) -> tuple[int, ...]:
    """For a window of this size, over an input whose shape may not be known yet."""
    if 0 in as_ints(given, f"{name}: stride"):
        over = "" if shape is None else f" over the input (shape {shape})"
        raise ShapeError(
            f"{name}: stride must be at least 1, not {given}, or the window {size} would never "
            f"move{over}. Use a stride of 1 to visit every position."
        )
    return per_axis(name, "stride", given, len(size))


def check_rank(name: str, shape: tuple[Any, ...], rank: int) -> None:
    if len(shape) - rank not in (1, 2):
        raise ShapeError(
            f"{name}: the input must have shape {layout(rank)}, or (C, {_SPACES[rank]}) without a "
            f"batch, not {shape}."
        )


def channels_last(name: str, x: Value, rank: int) -> Value:
    check_rank(name, x.shape, rank)
    if 0 in x.shape[-rank:]:
        raise ShapeError(f"{name}: the input's images are empty (shape {x.shape}).")
    return move_axis(reshaped(x, (1,) * (rank + 2 - x.ndim) + x.shape), 1, rank + 1)


def channels_first(y: Value, like: Value) -> Value:
    """A result in the layout of the user's input."""
    y = move_axis(y, y.ndim - 1, 1)
    return reshaped(y, y.shape[y.ndim - like.ndim :])


def image_result(y: Value, like: Value) -> Array:
    return result(channels_first(y, like), like.dtype)


def check_fit(name: str, x: Value, window: Window) -> None:
    space = x.shape[-len(window.size) :]
    if any(isinstance(n, int) and n < 1 for n in window.result(space)):
        padded = tuple(n + low + high for n, low, high in zip(space, window.before, window.after))
        raise ShapeError(
            f"{name}: the window covers {window.reach} positions, but the input (shape {x.shape}) "
            f"has only {padded} with its padding. Use a smaller kernel_size or dilation, more "
            "padding, or larger images."
        )
