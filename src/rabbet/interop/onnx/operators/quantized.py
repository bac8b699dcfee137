"""Quantisation, and products of 8-bit integers."""

from typing import Any

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.base import dtypes
from rabbet.base.arguments import as_axis, as_int
from rabbet.base.dtypes import DType
from rabbet.interop.arithmetic import cast, widened
from rabbet.interop.onnx.integer_products import integer_conv, integer_matmul
from rabbet.interop.onnx.operators.convolution import filter_window
from rabbet.interop.onnx.operators.table import Buffer, Table
from rabbet.interop.onnx.operators.windows import AutoPad, Sizes, sliding

table = Table()


def along(setting: Array, x: Array, axis: int, block_size: int = 0) -> Array:
    """A scale or zero point, for all of x, each slice along `axis`, or each block along it."""
    if isinstance(setting.size, int) and setting.size == 1:
        return setting.reshape(())
    axis = as_axis(axis, x.ndim)
    if block_size:
        blocks = rb.arange(x.shape[axis]) // as_int(block_size, "block_size", 1)
        return rb.take(setting, blocks, axis)
    return setting.reshape(x.shape[axis], *[1] * (x.ndim - 1 - axis))


def _quantized(steps: Array, zero_point: Array | int, dtype: DType) -> Array:
    """Ties go to the even step before the zero point is added. The cast saturates."""
    rounded = rb.round(widened(steps))
    return cast(rounded + cast(zero_point, rounded.dtype), dtype)


@table("QuantizeLinear")
def _quantize(
    x: Array,
    scale: Buffer,
    zero_point: Buffer | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    precision: DType | None = None,
    saturate: int = 1,  # which concerns only the 8-bit floats
) -> Array:
    working = scale.dtype if precision is None else precision
    working = working if working in dtypes.FLOAT else dtypes.float64
    steps = cast(x, working) / cast(along(scale, x, axis, block_size), working)
    if zero_point is None:
        return _quantized(steps, 0, dtypes.uint8 if output_dtype is None else output_dtype)
    return _quantized(steps, along(zero_point, x, axis, block_size), zero_point.dtype)


@table("DequantizeLinear")
def _dequantize(
    x: Array,
    scale: Buffer,
    zero_point: Buffer | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
) -> Array:
    steps = cast(x, dtypes.float32)
    if zero_point is not None:
        steps = steps - cast(along(zero_point, x, axis, block_size), dtypes.float32)
    y = steps * along(scale, x, axis, block_size)
    return cast(y, scale.dtype if output_dtype is None else output_dtype)


@table("DynamicQuantizeLinear")
def _quantize_dynamically(x: Array) -> tuple[Array, Array, Array]:
    low, high = rb.minimum(rb.min(x), 0), rb.maximum(rb.max(x), 0)
    scale = rb.where(high == low, 1, (high - low) / 255)
    zero_point = _quantized(-low / scale, 0, dtypes.uint8)
    return _quantized(x / scale, zero_point, dtypes.uint8), scale, zero_point


def _by_row(setting: Array, a: Array) -> Array:
    return along(setting, a, -2) if setting.ndim == 1 else setting


def _by_column(setting: Array, b: Array) -> Array:
    return along(setting, b, -1) if setting.ndim == 1 else setting


@table("MatMulInteger")
def matmul_integer(
    a: Array, b: Array, a_zero_point: Array | None = None, b_zero_point: Array | None = None
) -> Array:
    p = None if a_zero_point is None else _by_row(a_zero_point, a)
    q = None if b_zero_point is None else _by_column(b_zero_point, b)
    return integer_matmul(a, p, b, q)


@table("QLinearMatMul")
def _quantized_matmul(
    a: Array,
    a_scale: Buffer,
    a_zero_point: Array,
    b: Array,
    b_scale: Buffer,
    b_zero_point: Array,
    y_scale: Buffer,
    y_zero_point: Array,
) -> Array:
    sums = cast(matmul_integer(a, b, a_zero_point, b_zero_point), dtypes.float32)
    factor = widened(_by_row(a_scale, a)) * _by_column(b_scale, b) / _by_row(y_scale, sums)
    return _quantized(sums * factor, _by_row(y_zero_point, sums), y_zero_point.dtype)


@table("ConvInteger")
def conv_integer(
    x: Array,
    w: Array,
    x_zero_point: Array | None = None,
    w_zero_point: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Array:
    slide = sliding(x, filter_window(x, w, kernel_shape, strides, dilations, pads), auto_pad)
    p = None if x_zero_point is None else x_zero_point.reshape(())
    q = None if w_zero_point is None else w_zero_point.reshape(-1)
    return integer_conv(x, p, w, q, slide, as_int(group, "group", 1))


@table("QLinearConv")
def _quantized_conv(
    x: Array,
    x_scale: Buffer,
    x_zero_point: Array,
    w: Array,
    w_scale: Buffer,
    w_zero_point: Array,
    y_scale: Buffer,
    y_zero_point: Array,
    bias: Array | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Array:
    window: Any = {"auto_pad": auto_pad, "kernel_shape": kernel_shape, "pads": pads}
    window |= {"dilations": dilations, "group": group, "strides": strides}
    sums = conv_integer(x, w, x_zero_point, w_zero_point, **window)
    sums = sums if bias is None else sums + along(bias, sums, 1)
    factor = x_scale.reshape(()) * along(w_scale, sums, 1) / y_scale.reshape(())
    steps = cast(sums, dtypes.float32) * factor
    return _quantized(steps, y_zero_point.reshape(()), y_zero_point.dtype)
