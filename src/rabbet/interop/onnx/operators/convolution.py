"""Convolution and its transpose. ONNX may pad the two ends unequally, as the primitives can."""

from typing import Any

from rabbet.arrays import Array
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.base.arguments import as_int, as_shape
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import Shape
from rabbet.graph.values import Value
from rabbet.interop.onnx.operators.table import Ints, Table, refuse_unless
from rabbet.interop.onnx.operators.windows import AutoPad, Sizes, halves, sliding, window_of
from rabbet.nn.functional.blocks import columns_as_images
from rabbet.nn.functional.convolution import biased, checked_images, checked_operands, spread
from rabbet.nn.functional.images import per_axis
from rabbet.primitives.convolution import conv, conv_input
from rabbet.primitives.windows import Window

table = Table()


def filter_window(x: Array, w: Array, kernel_shape: Sizes, *settings: Sizes) -> Window:
    if w.ndim != x.ndim or kernel_shape not in (None, list(w.shape[2:])):
        raise ShapeError(
            f"the weight has shape {w.shape}, which does not fit an input of shape {x.shape}"
            + (f" and the kernel_shape {kernel_shape}" if kernel_shape else "")
        )
    refuse_unless(x.ndim <= 5, f"images of {x.ndim - 2} axes")
    return window_of(x.ndim - 2, list(w.shape[2:]), *settings)


def _operands(name: str, x: Array, w: Array, bias: Array | None, group: int) -> list[Value]:
    return checked_operands(name, x.ndim - 2, as_int(group, "group", 1), x, w, bias)


@table("Conv")
def convolve(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Array:
    slide = sliding(x, filter_window(x, w, kernel_shape, strides, dilations, pads), auto_pad)
    source, filters, *offset = _operands("Conv", x, w, bias, group)
    checked_images("Conv", source, filters, filters.shape[1] * group)
    y = conv(slide.images("Conv", wrap(source)), filters, window=slide.window, groups=group)
    return biased("Conv", y, offset, source)


@table("ConvTranspose")
def _convolve_transposed(
    x: Array,
    w: Array,
    bias: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    output_padding: Sizes = None,
    output_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Array:
    name = "ConvTranspose"
    window = filter_window(x, w, kernel_shape, strides, dilations, pads)
    source, filters, *offset = _operands(name, x, w, bias, group)
    extra = per_axis(name, "output_padding", output_padding or 0, x.ndim - 2, 0)
    window = _cropping(window, source.shape[2:], extra, output_shape, auto_pad)
    images = checked_images(name, source, filters, filters.shape[0])
    space = spread(source.shape[2:], window)
    if any(isinstance(n, int) and n < 1 for n in space):
        raise ShapeError(f"the pads leave nothing of the result for an input of shape {x.shape}")
    y = conv_input(images, filters, window=window, groups=group, space=space)
    return biased(name, y, offset, source)


def _cropping(
    window: Window, space: Shape, extra: tuple[int, ...], wanted: Sizes, auto_pad: str
) -> Window:
    """The window whose padding cuts a transposed convolution's result to its size."""
    if wanted is None and auto_pad == "NOTSET":
        return window._replace(after=tuple(high - n for high, n in zip(window.after, extra)))
    none = (0,) * len(space)
    whole = spread(space, window._replace(before=none, after=none))
    if wanted is not None:
        sizes: Shape = per_axis("ConvTranspose", "output_shape", wanted[-len(space) :], len(space))
    elif auto_pad == "VALID":
        sizes = tuple(n + more for n, more in zip(whole, extra))
    else:
        sizes = tuple(n * step for n, step in zip(space, window.stride))
    cuts = [n - size for n, size in zip(whole, sizes)]
    refuse_unless(all(isinstance(cut, int) for cut in cuts), "output_shape with named image sizes")
    before: Any = tuple(halves(max(cut + more, 0), auto_pad)[0] for cut, more in zip(cuts, extra))
    return window._replace(before=before, after=tuple(cut - n for cut, n in zip(cuts, before)))


@table("Col2Im")
def _fold(
    x: Array,
    image_shape: Ints,
    block_shape: Ints,
    *,
    dilations: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Array:
    window = window_of(len(image_shape), block_shape, strides, dilations, pads)
    return columns_as_images("Col2Im", as_value(x), window, as_shape(image_shape, "image_shape"))
