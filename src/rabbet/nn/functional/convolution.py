"""Convolution and transposed convolution in one, two and three dimensions."""

from typing import Any

from rabbet.arrays.convert import promoted
from rabbet.arrays.core import Array
from rabbet.arrays.fast_path import fast
from rabbet.base import dtypes
from rabbet.base.arguments import as_int
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.base.sizes import Dim
from rabbet.graph.values import Value
from rabbet.nn.functional.images import (
    channels_last,
    check_fit,
    image_result,
    layout,
    per_axis,
    strides,
)
from rabbet.nn.functional.operands import check_option
from rabbet.primitives.convolution import conv, conv_input
from rabbet.primitives.windows import Window


def sliding(
    name: str, size: tuple[int, ...], stride: Any, padding: Any, dilation: Any, shape: Any = None
) -> Window:
    """The window that a convolution's arguments describe. The input's shape is for errors."""
    rank = len(size)
    window = Window.tiling(size)._replace(
        stride=strides(name, stride, size, shape),
        dilation=per_axis(name, "dilation", dilation, rank),
    )
    if not isinstance(padding, str):
        widths = per_axis(name, "padding", padding, rank, 0)
        return window._replace(before=widths, after=widths)
    check_option(name, "padding", padding, "valid", "same")
    if padding == "valid":
        return window
    if max(window.stride) > 1:
        raise ShapeError(f"{name}: padding='same' needs a stride of 1, not {window.stride}")
    before = tuple((n - 1) // 2 for n in window.reach)
    return window._replace(before=before, after=tuple(n // 2 for n in window.reach))


def checked_operands(name: str, rank: int, groups: int, *given: Any) -> list[Value]:
    """The input, the weight and any bias, in one dtype."""
    x, w, *bias = promoted(*(given[:2] if given[2] is None else given))
    if x.dtype not in dtypes.FLOAT and x.dtype != dtypes.int32:
        raise DTypeError(f"{name} is not defined for {x.dtype}. Convert with rb.astype.")
    if w.ndim != rank + 2 or not all(isinstance(n, int) and n for n in w.shape[2:]):
        raise ShapeError(
            f"{name}: the weight must have two axes of channels and {rank} of a window that is "
            f"not empty, not shape {w.shape}."
        )
    if w.shape[0] % groups != 0:
        raise ShapeError(
            f"{name}: the first axis of the weight (shape {w.shape}) does not divide into "
            f"{groups} groups."
        )
    return [x, w, *bias]


def checked_images(name: str, x: Value, w: Value, expected: Dim) -> Value:
    images = channels_last(name, x, w.ndim - 2)
    if images.shape[-1] != expected:
        remedy = "Give None as the layer's in_channels, and it takes the input's."
        if x.shape[-1] == expected:
            remedy = f"If the images are channels-last, permute them to {layout(w.ndim - 2)}."
        raise ShapeError(
            f"{name}: the input has {images.shape[-1]} channels (shape {x.shape}) but the weight "
            f"expects {expected} (shape {w.shape}). {remedy}"
        )
    return images


def biased(name: str, y: Value, bias: list[Value], like: Value) -> Array:
    if bias and bias[0].shape != y.shape[-1:]:
        raise ShapeError(
            f"{name}: the bias has shape {bias[0].shape}, but there are {y.shape[-1]} output "
            "channels."
        )
    return image_result(y + bias[0] if bias else y, like)


@fast()
def convolve(rank: int, *arguments: Any) -> Array:
    """`conv1d`, `conv2d` or `conv3d`, given all of its arguments."""
    *given, stride, padding, dilation, groups = arguments
    name = f"conv{rank}d"
    groups = as_int(groups, f"{name}: groups", 1)
    x, w, *bias = checked_operands(name, rank, groups, *given)
    size: Any = w.shape[2:]
    window = sliding(name, size, stride, padding, dilation, x.shape)
    images = checked_images(name, x, w, w.shape[1] * groups)
    check_fit(name, x, window)
    return biased(name, conv(images, w, window=window, groups=groups), bias, x)


def spread(space: Any, window: Window) -> tuple[Any, ...]:
    """The smallest space over which a window has this many positions."""
    axes = zip(space, window.stride, window.reach, window.before, window.after)
    return tuple((n - 1) * step + reach - low - high for n, step, reach, low, high in axes)


@fast()
def convolve_transposed(rank: int, *arguments: Any) -> Array:
    """`conv_transpose1d`, `2d` or `3d`, given all of its arguments."""
    *given, stride, padding, output_padding, groups, dilation = arguments
    name = f"conv_transpose{rank}d"
    groups = as_int(groups, f"{name}: groups", 1)
    x, w, *bias = checked_operands(name, rank, groups, *given)
    size: Any = w.shape[2:]
    padding = per_axis(name, "padding", padding, rank, 0)
    window = sliding(name, size, stride, padding, dilation, x.shape)
    extra = per_axis(name, "output_padding", output_padding, rank, 0)
    if any(n >= max(limits) for n, *limits in zip(extra, window.stride, window.dilation)):
        raise ShapeError(
            f"{name}: output_padding {extra} must be less than the stride {window.stride} or the "
            f"dilation {window.dilation}."
        )
    window = window._replace(after=tuple(high - n for high, n in zip(window.after, extra)))
    images = checked_images(name, x, w, w.shape[0])
    space = spread(images.shape[1:-1], window)
    if any(isinstance(n, int) and n < 1 for n in space):
        raise ShapeError(
            f"{name}: padding {window.before} leaves nothing of the result for an input of shape "
            f"{x.shape} and a weight of shape {w.shape}. Use less padding."
        )
    y = conv_input(images, w, window=window, groups=groups, space=space)
    return biased(name, y, bias, x)


def conv1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Array:
    """`conv2d` for input of shape (N, C, L)."""
    return convolve(1, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Array:
    """Slide an (out_channels, C / groups, kH, kW) weight over (N, C, H, W) input.

    `padding` is a width of zeros, "valid" or "same".
    """
    return convolve(2, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: Any = 1,
) -> Array:
    """`conv2d` for input of shape (N, C, D, H, W)."""
    return convolve(3, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Array:
    """The transpose of `conv1d`, for a weight of shape (C, out_channels / groups, kL)."""
    settings = stride, padding, output_padding, groups, dilation
    return convolve_transposed(1, input, weight, bias, *settings)


def conv_transpose2d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Array:
    """The transpose of `conv2d`, for a weight of shape (C, out_channels / groups, kH, kW)."""
    settings = stride, padding, output_padding, groups, dilation
    return convolve_transposed(2, input, weight, bias, *settings)


def conv_transpose3d(
    input: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Array:
    """The transpose of `conv3d`, for a weight of shape (C, out_channels / groups, kD, kH, kW)."""
    settings = stride, padding, output_padding, groups, dilation
    return convolve_transposed(3, input, weight, bias, *settings)
