"""Max, average and adaptive pooling in one, two and three dimensions."""

import functools
from typing import Any

import numpy as np

from rabbet.arrays.core import Array, wrap
from rabbet.arrays.fast_path import fast
from rabbet.base import dtypes
from rabbet.base.arguments import as_int, as_sequence
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import Shape, names_in, product
from rabbet.graph.values import Const, Value
from rabbet.nn.functional.images import (
    channels_first,
    channels_last,
    check_fit,
    image_result,
    per_axis,
    strides,
)
from rabbet.nn.functional.operands import floating
from rabbet.nn.functional.resizing import bin_means, bins, even_window, fixed_space, taken
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives.indexing import check_index, picked_along
from rabbet.primitives.pointwise import astype, where, widened
from rabbet.primitives.pooling import max_pool, sum_pool
from rabbet.primitives.reductions import argmax
from rabbet.primitives.windows import Window


def _window(name: str, rank: int, x: Value, *settings: Any) -> Window:
    size, stride, padding, dilation = settings
    size, padding = (
        per_axis(name, "kernel_size", size, rank),
        per_axis(name, "padding", padding, rank, 0),
    )
    stride = strides(
        name, size if stride is None or not as_sequence(stride) else stride, size, x.shape
    )
    window = Window(size, stride, per_axis(name, "dilation", dilation, rank), padding, padding)
    if any(2 * width > reach for width, reach in zip(padding, window.reach)):
        raise ShapeError(
            f"{name}: padding {padding} must be at most half the window {window.reach}"
        )
    return window


def _rounded_up(name: str, window: Window, space: Shape) -> Window:
    """With a last window that hangs over the edge, unless it would start beyond the image."""
    after = []
    for n, step, reach, width in zip(
        fixed_space(name, space), window.stride, window.reach, window.before
    ):
        last = min(-((reach - n - 2 * width) // step), (n + width - 1) // step)
        after.append(max(width, last * step + reach - n - width) if last >= 0 else width)
    return window._replace(after=tuple(after))


def chosen_positions(choice: Value, window: Window, space: Shape) -> Value:
    """Each chosen tap's place in its flattened image."""
    taps, total = astype(choice, dtypes.int64), shapes.full(choice.shape, 0, dtypes.int64)
    for axis, size in enumerate(window.size):
        tap = ew.remainder(ew.floor_divide(taps, product(window.size[axis + 1 :])), size)
        start = shapes.positions(choice.shape, axis + 1) * window.stride[axis] - window.before[axis]
        total = total * shapes.size_value(size=space[axis]) + start + tap * window.dilation[axis]
    return total


def _maxima(x: Value, images: Value, window: Window, return_indices: bool) -> Any:
    y, choice = max_pool.bind(images, window=window)
    if not return_indices:
        return image_result(y, x)
    places = chosen_positions(choice, window, images.shape[1:-1])
    return image_result(y, x), wrap(channels_first(places, x))


@fast()
def pool_maxima(rank: int, input: Any, *arguments: Any) -> Any:
    """`max_pool1d`, `2d` or `3d`, given all of its arguments."""
    *settings, ceil_mode, return_indices = arguments
    name = f"max_pool{rank}d"
    x = floating(name, input)
    window = _window(name, rank, x, *settings)
    images = channels_last(name, x, rank)
    window = _rounded_up(name, window, images.shape[1:-1]) if ceil_mode else window
    check_fit(name, x, window)
    return _maxima(x, images, window, return_indices)


def _counts(name: str, space: Shape, window: Window, padded: bool) -> np.ndarray:
    """How many taps of each window lie in the image, or if `padded` in it and its padding."""
    counts = []
    for axis, n in enumerate(fixed_space(name, space)):
        margin = window.before[axis] * padded
        count: Any = window.result(space)[axis]
        starts = np.arange(count) * window.stride[axis] - window.before[axis]
        counts.append(np.minimum(starts + window.size[axis], n + margin) - starts.clip(-margin))
    return functools.reduce(np.multiply.outer, counts)[..., None]


@fast()
def pool_means(rank: int, input: Any, *arguments: Any) -> Array:
    """`avg_pool1d`, `2d` or `3d`, given all of its arguments."""
    size, stride, padding, ceil_mode, count_include_pad, divisor = arguments
    name = f"avg_pool{rank}d"
    x = floating(name, input)
    window = _window(name, rank, x, size, stride, padding, 1)
    images = widened(channels_last(name, x, rank))
    space = images.shape[1:-1]
    window = _rounded_up(name, window, space) if ceil_mode else window
    check_fit(name, x, window)
    if divisor is not None:
        divisor = as_int(divisor, f"{name}: divisor_override")
        if not divisor:
            raise ShapeError(f"{name}: divisor_override must not be 0")
    elif window.before == window.after and (count_include_pad or not any(window.before)):
        divisor = window.taps
    else:
        divisor = Const(_counts(name, space, window, bool(count_include_pad)).astype(images.dtype))
    return image_result(sum_pool(images, window=window) / divisor, x)


def _target(name: str, output_size: Any, space: Shape) -> tuple[int, ...]:
    """The size of the result, where None keeps the input's."""
    sizes = as_sequence(output_size)
    if len(sizes) == len(space):
        sizes = tuple(n if size is None else size for n, size in zip(space, sizes))
    return per_axis(name, "output_size", sizes, len(space))


@fast()
def adaptive_means(rank: int, input: Any, output_size: Any) -> Array:
    """`adaptive_avg_pool1d`, `2d` or `3d`."""
    name = f"adaptive_avg_pool{rank}d"
    x = floating(name, input)
    y = widened(channels_last(name, x, rank))
    target = _target(name, output_size, y.shape[1:-1])
    return image_result(bin_means(name, y, target), x)


def _global_maxima(x: Value, images: Value, ones: Shape, return_indices: bool) -> Any:
    """Over images of a named size, which no window can describe."""
    rows, *space, channels = images.shape
    pixels = shapes.reshaped(images, (rows, product(space), channels))
    message = "adaptive max pooling: the input's images are empty"
    places = check_index(argmax(pixels, axis=1), size=product(space), wrap=False, message=message)
    places = shapes.reshaped(places, (rows, 1, channels))
    maxima, places = (
        shapes.reshaped(each, (rows, *ones, channels))
        for each in (picked_along(pixels, places, 1), places)
    )
    result = image_result(maxima, x)
    return (result, wrap(channels_first(places, x))) if return_indices else result


@fast()
def adaptive_maxima(rank: int, input: Any, output_size: Any, return_indices: bool) -> Any:
    """`adaptive_max_pool1d`, `2d` or `3d`."""
    name = f"adaptive_max_pool{rank}d"
    x = floating(name, input)
    y = channels_last(name, x, rank)
    target = _target(name, output_size, y.shape[1:-1])
    if max(target) == 1 and names_in(y.shape[1:-1]):
        return _global_maxima(x, y, target, return_indices)
    space = fixed_space(name, y.shape[1:-1])
    if window := even_window(space, target):
        return _maxima(x, y, window, return_indices)
    places = Const(np.arange(product(space), dtype=np.int64).reshape(1, *space, 1))
    found = shapes.broadcast_to(places, y.shape)
    # The last axis goes first, so that of equal maxima the first in row-major order wins.
    for axis in range(rank, 0, -1):
        taps = bins(space[axis - 1], target[axis - 1])[0]
        (y, found), *others = [(taken(y, axis, tap), taken(found, axis, tap)) for tap in taps]
        for value, place in others:
            wins = (value > y) | ew.isnan(value)
            y, found = where(wins, value, y), where(wins, place, found)
    maxima = image_result(y, x)
    return (maxima, wrap(channels_first(found, x))) if return_indices else maxima


def max_pool1d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Each window's maximum in (N, C, L) input, and if asked its flat index in the image."""
    return pool_maxima(1, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool2d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Each window's maximum in (N, C, H, W) input, and if asked its flat index in the image."""
    return pool_maxima(2, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def max_pool3d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Each window's maximum in (N, C, D, H, W) input, and if asked its flat index in the image."""
    return pool_maxima(3, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices)


def avg_pool1d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Array:
    """Each window's mean in (N, C, L) input."""
    settings = kernel_size, stride, padding, ceil_mode, count_include_pad
    return pool_means(1, input, *settings, None)


def avg_pool2d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Array:
    """Each window's mean in (N, C, H, W) input."""
    settings = kernel_size, stride, padding, ceil_mode, count_include_pad
    return pool_means(2, input, *settings, divisor_override)


def avg_pool3d(
    input: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Array:
    """Each window's mean in (N, C, D, H, W) input."""
    settings = kernel_size, stride, padding, ceil_mode, count_include_pad
    return pool_means(3, input, *settings, divisor_override)


def adaptive_avg_pool1d(input: Any, output_size: Any) -> Array:
    """Means of (N, C, L) input over the windows that give `output_size`."""
    return adaptive_means(1, input, output_size)


def adaptive_avg_pool2d(input: Any, output_size: Any) -> Array:
    """Means of (N, C, H, W) input over the windows that give `output_size`."""
    return adaptive_means(2, input, output_size)


def adaptive_avg_pool3d(input: Any, output_size: Any) -> Array:
    """Means of (N, C, D, H, W) input over the windows that give `output_size`."""
    return adaptive_means(3, input, output_size)


def adaptive_max_pool1d(input: Any, output_size: Any, return_indices: bool = False) -> Any:
    """Maxima of (N, C, L) input over the windows that give `output_size`."""
    return adaptive_maxima(1, input, output_size, return_indices)


def adaptive_max_pool2d(input: Any, output_size: Any, return_indices: bool = False) -> Any:
    """Maxima of (N, C, H, W) input over the windows that give `output_size`."""
    return adaptive_maxima(2, input, output_size, return_indices)


def adaptive_max_pool3d(input: Any, output_size: Any, return_indices: bool = False) -> Any:
    """Maxima of (N, C, D, H, W) input over the windows that give `output_size`."""
    return adaptive_maxima(3, input, output_size, return_indices)
