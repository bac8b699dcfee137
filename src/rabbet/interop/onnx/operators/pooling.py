"""Maxima, means and norms over windows, or over whole images."""

import math
from typing import Literal

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.arrays.functions.norms import vector_norm
from rabbet.base import dtypes
from rabbet.base.arguments import as_int
from rabbet.base.errors import ShapeError
from rabbet.interop.arithmetic import cast, check, widened
from rabbet.interop.onnx.operators.table import Ints, Table, refuse_unless
from rabbet.interop.onnx.operators.windows import AutoPad, Sizes, Sliding, sliding, window_of
from rabbet.nn.functional.convolution import spread
from rabbet.nn.functional.images import channels_first, image_result
from rabbet.nn.functional.pooling import adaptive_means, chosen_positions
from rabbet.primitives.pooling import max_pool, sum_pool

table = Table()


def _rounded_up(slide: Sliding, ceil_mode: int, auto_pad: str) -> Sliding:
    """With a last window that hangs over the edge, unless it would start beyond the image."""
    if not ceil_mode or auto_pad.startswith("SAME"):
        return slide
    axes = zip(slide.window.after, slide.window.stride, slide.window.reach)
    after = tuple(min(width + step - 1, reach - 1) for width, step, reach in axes)
    return Sliding(slide.window._replace(after=after))


def _sums(name: str, x: Array, slide: Sliding) -> Array:
    return image_result(sum_pool(slide.images(name, x), window=slide.window), as_value(x))


@table("MaxPool")
def _max_pool(
    x: Array,
    *,
    outputs: int,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    storage_order: Literal[0, 1] = 0,
    strides: Sizes = None,
) -> Array | tuple[Array, Array]:
    window = window_of(x.ndim - 2, kernel_shape, strides, dilations, pads)
    slide = _rounded_up(sliding(x, window, auto_pad), ceil_mode, auto_pad)
    real = x if x.dtype in dtypes.FLOAT else cast(x, dtypes.float32)  # of 8 bits, so it is exact
    images = slide.images("MaxPool", real, -math.inf)
    maxima, choice = max_pool.bind(images, window=slide.window)
    y = image_result(maxima, as_value(x))
    if outputs == 1:
        return y
    refuse_unless(not slide.margins, "indices, with SAME padding that depends on a named size")
    places = chosen_positions(choice, slide.window, images.shape[1:-1])
    return y, _flat_indices(wrap(channels_first(places, as_value(x))), x, storage_order)


def _flat_indices(places: Array, x: Array, column_major: int) -> Array:
    """From places in each image to places in the whole array."""
    if column_major:
        rest, places = places, rb.zeros_like(places)
        for n in reversed(x.shape[2:]):
            rest, places = rest // n, places * n + rest % n
    images = rb.arange(x.shape[0] * x.shape[1]).reshape(*x.shape[:2], *[1] * (x.ndim - 2))
    return images * math.prod(x.shape[2:]) + places


@table("AveragePool")
def _average_pool(
    x: Array,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Array:
    padded = sliding(x, window_of(x.ndim - 2, kernel_shape, strides, dilations, pads), auto_pad)
    slide = _rounded_up(padded, ceil_mode, auto_pad)
    sums = _sums("AveragePool", widened(x), slide)
    inside = not (slide.margins or any(slide.window.before + slide.window.after))
    if inside or (count_include_pad and slide == padded):
        return cast(sums / slide.window.taps, x.dtype)
    space = x.shape[2:]
    if count_include_pad:  # What hangs over the padding does not count, as in PyTorch.
        # PyTorch has no dilated means, and ONNX's reference and ONNX Runtime differ on them.
        refuse_unless(
            max(slide.window.dilation) == 1, "dilations with ceil_mode and count_include_pad"
        )
        before, after = padded.window.before, padded.window.after
        space = tuple(n + low + high for n, low, high in zip(space, before, after))
        overhang = tuple(reached - high for reached, high in zip(slide.window.after, after))
        slide = Sliding(slide.window._replace(before=(0,) * len(space), after=overhang))
    return cast(sums / _sums("AveragePool", rb.ones((1, 1, *space), sums.dtype), slide), x.dtype)


@table("LpPool")
def _lp_pool(
    x: Array,
    *,
    kernel_shape: list[int],
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = None,
    p: int = 2,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Array:
    window = window_of(x.ndim - 2, kernel_shape, strides, dilations, pads)
    slide = _rounded_up(sliding(x, window, auto_pad), ceil_mode, auto_pad)
    sums = _sums("LpPool", abs(widened(x)) ** as_int(p, "p", 1), slide)
    return cast(rb.where(sums == 0, 0, sums ** (1 / p)), x.dtype)  # whose gradient at zero is zero


@table("GlobalAveragePool")
def _global_mean(x: Array) -> Array:
    if 3 <= x.ndim <= 5:
        return adaptive_means(x.ndim - 2, x, 1)
    return rb.mean(x, tuple(range(2, x.ndim)), keepdims=True)


@table("GlobalMaxPool")
def _global_max(x: Array) -> Array:
    return rb.max(x, tuple(range(2, x.ndim)), keepdims=True)


@table("GlobalLpPool")
def _global_norm(x: Array, *, p: int = 2) -> Array:
    wide = cast(x, dtypes.float64)  # in which high powers are slow to overflow
    return cast(vector_norm(wide, axis=tuple(range(2, x.ndim)), keepdims=True, ord=p), x.dtype)


@table("MaxUnpool")
def _max_unpool(
    x: Array,
    indices: Array,
    output_shape: Ints | None = None,
    *,
    kernel_shape: list[int],
    pads: Sizes = None,
    strides: Sizes = None,
) -> Array:
    window = window_of(x.ndim - 2, kernel_shape, strides, None, pads)
    shape = output_shape or (*x.shape[:2], *spread(x.shape[2:], window))
    if len(shape) != x.ndim:
        raise ShapeError(f"output_shape is {shape}, but the input has shape {x.shape}")
    check(indices >= 0, "MaxUnpool: an index is negative")
    return rb.zeros(math.prod(shape), x.dtype).at[indices].set(x).reshape(shape)
