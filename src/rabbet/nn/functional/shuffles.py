"""Moving elements between an image's channels and its pixels, or among its channels."""

from typing import Any

from rabbet.arrays.convert import as_value
from rabbet.arrays.core import Array
from rabbet.arrays.fast_path import fast
from rabbet.base.arguments import as_int
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import Shape
from rabbet.graph.values import Value
from rabbet.nn.functional.operands import result
from rabbet.primitives import shapes
from rabbet.primitives.agreement import conformed


def _images(name: str, input: Any, divisors: tuple[int, int, int]) -> Value:
    """The input, whose last three sizes must be multiples of `divisors`."""
    x = as_value(input)
    if x.ndim < 3:
        raise ShapeError(f"{name}: the input must have shape (..., C, H, W), not {x.shape}")
    message = f"{name}: the last three sizes of shape {x.shape} must be multiples of {divisors}"
    return _divisible(x, (1,) * (x.ndim - 3) + divisors, message)


def _divisible(x: Value, divisors: tuple[int, ...], message: str) -> Value:
    shape = tuple(n // divisor * divisor for n, divisor in zip(x.shape, divisors))
    x = conformed(x, shape, lambda: message)
    if x.shape != shape:
        raise ShapeError(message)
    return x


def _rearranged(x: Value, split: Shape, order: tuple[int, ...], joined: Shape) -> Array:
    """The last axes, as many as `joined` has, are split, put in another order and joined."""
    leading = x.shape[: -len(joined)]
    axes = [*range(len(leading)), *(len(leading) + axis for axis in order)]
    moved = shapes.permuted(shapes.reshaped(x, leading + split), axes)
    return result(shapes.reshaped(moved, leading + joined), x.dtype)


def depth_to_space(name: str, input: Any, factor: Any, blocks_first: bool = False) -> Array:
    """With `blocks_first`, a pixel's place in its block is the major part of its channel."""
    r = as_int(factor, f"{name}: the factor", 1)
    x = _images(name, input, (r * r, 1, 1))
    c, (h, w) = x.shape[-3] // (r * r), x.shape[-2:]
    if blocks_first:
        return _rearranged(x, (r, r, c, h, w), (2, 3, 0, 4, 1), (c, h * r, w * r))
    return _rearranged(x, (c, r, r, h, w), (0, 3, 1, 4, 2), (c, h * r, w * r))


def space_to_depth(name: str, input: Any, factor: Any, blocks_first: bool = False) -> Array:
    """The inverse of `depth_to_space`."""
    r = as_int(factor, f"{name}: the factor", 1)
    x = _images(name, input, (1, r, r))
    c, h, w = x.shape[-3], x.shape[-2] // r, x.shape[-1] // r
    order = (2, 4, 0, 1, 3) if blocks_first else (0, 2, 4, 1, 3)
    return _rearranged(x, (c, h, r, w, r), order, (c * r * r, h, w))


@fast()
def pixel_shuffle(input: Any, upscale_factor: Any) -> Array:
    """(..., C r², H, W) as (..., C, H r, W r): r² channels become a block of pixels."""
    return depth_to_space("pixel_shuffle", input, upscale_factor)


@fast()
def pixel_unshuffle(input: Any, downscale_factor: Any) -> Array:
    """The inverse of `pixel_shuffle`."""
    return space_to_depth("pixel_unshuffle", input, downscale_factor)


@fast()
def channel_shuffle(input: Any, groups: Any) -> Array:
    """Split the channels of (N, C, ...) into groups, and take one from each group in turn."""
    x, count = as_value(input), as_int(groups, "channel_shuffle: groups", 1)
    message = f"channel_shuffle: shape {x.shape} is not (N, C, ...) with C a multiple of {count}"
    if x.ndim < 3:
        raise ShapeError(message)
    x = _divisible(x, (1, count, *(1,) * (x.ndim - 2)), message)
    split = (count, x.shape[1] // count, *x.shape[2:])
    return _rearranged(x, split, (1, 0, *range(2, x.ndim)), x.shape[1:])
