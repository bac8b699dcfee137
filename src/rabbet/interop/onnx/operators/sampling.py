"""Images read at positions that the model computes: grids, deformed windows and regions."""

import functools
import math
from typing import Literal

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.convert import concrete
from rabbet.base.arguments import as_int
from rabbet.interop.arithmetic import cast, check, widened
from rabbet.interop.onnx.operators.convolution import filter_window
from rabbet.interop.onnx.operators.table import Ints, Table
from rabbet.interop.onnx.operators.windows import Sizes
from rabbet.nn.functional.sampling import (
    corner_terms,
    counted_along,
    sampled,
    taps_at,
    transformed_grid,
)
from rabbet.transforms import stop_gradient

table = Table()


@table("GridSample")
def _grid_sample(
    x: Array,
    grid: Array,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "nearest", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Array:
    corners = bool(align_corners)
    return sampled("GridSample", x, grid, mode, padding_mode, corners, rounds_first=True)


@table("AffineGrid")
def _affine_grid(theta: Array, size: Ints, *, align_corners: int = 0) -> Array:
    shape = [*theta.shape[:1], *size[1:]]
    return transformed_grid("AffineGrid", theta, shape, bool(align_corners), lone=-1.0)


@table("DeformConv")
def _deformed_conv(
    x: Array,
    w: Array,
    offset: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    dilations: Sizes = None,
    group: int = 1,
    kernel_shape: Sizes = None,
    offset_group: int = 1,
    pads: Sizes = None,
    strides: Sizes = None,
) -> Array:
    window = filter_window(x, w, kernel_shape, strides, dilations, pads)
    rank, space = x.ndim - 2, window.result(x.shape[2:])
    rows = x.shape[0] * as_int(offset_group, "offset_group", 1)
    shifts = widened(offset).reshape(rows, window.taps, rank, *space)
    numbers, taps = counted_along(window.taps, 1, x.ndim), []
    for axis in range(rank):
        tap = numbers // math.prod(window.size[axis + 1 :]) % window.size[axis]
        start = (
            counted_along(space[axis], 2 + axis, x.ndim) * window.stride[axis] - window.before[axis]
        )
        position = cast(start + tap * window.dilation[axis], shifts.dtype) + shifts[:, :, axis]
        taps.append(taps_at(position, x.shape[2 + axis], "linear", "zeros"))
    images = widened(x).reshape(rows, x.shape[1] // offset_group, *x.shape[2:])
    samples = functools.reduce(rb.add, corner_terms(images, counted_along(rows, 0, x.ndim), taps))
    if mask is not None:
        samples = samples * mask.reshape(rows, window.taps, *space, 1)
    filters = w.reshape(as_int(group, "group", 1), -1, w.shape[1] * window.taps)
    columns = rb.moveaxis(samples, -1, 1).reshape(x.shape[0], group, filters.shape[2], -1)
    y = (filters @ columns).reshape(x.shape[0], w.shape[0], *space)
    return cast(y if bias is None else y + bias.reshape(-1, *[1] * rank), x.dtype)


@table("RoiAlign")
def _roi_align(
    x: Array,
    rois: Array,
    batch_indices: Array,
    *,
    opset: int,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Array:
    """Samples have the axes (region, bin row, bin column, sample row, sample column)."""
    centred = opset >= 16 and coordinate_transformation_mode == "half_pixel"
    boxes = (widened(rois) * spatial_scale - (0.5 if centred else 0))[:, None, None, None, None]
    taps, used = [], rb.asarray(True)
    for axis, bins in enumerate((output_height, output_width)):
        start, size = boxes[..., 1 - axis], x.shape[2 + axis]
        width = boxes[..., 3 - axis] - start
        width = (width if centred else rb.maximum(width, 1)) / as_int(bins, "the output's size", 1)
        count = rb.full_like(width, sampling_ratio) if sampling_ratio > 0 else rb.ceil(width)
        most = sampling_ratio if sampling_ratio > 0 else _most_samples(count)
        samples, steps = (
            cast(counted_along(n, at + axis, 5), width.dtype) for n, at in ((most, 3), (bins, 1))
        )
        position = start + steps * width + (samples + 0.5) * width / rb.maximum(count, 1)
        near, used = (position >= -1) & (position <= size), used & (samples < count)
        nearby = taps_at(rb.clip(position, 0, size - 1), size, "linear", "border")
        taps.append([(place, rb.where(near, weight, 0)) for place, weight in nearby])
    check(batch_indices >= 0, "RoiAlign: a batch index is negative")
    terms, used = (
        corner_terms(widened(x), batch_indices[:, None, None, None, None], taps),
        used[..., None],
    )
    if mode == "max":  # As ONNX has it, of the weighted corners and not of their sums.
        peaks = rb.max(rb.where(used, functools.reduce(rb.maximum, terms), -rb.inf), (3, 4))
        y = rb.where(rb.any(used, (3, 4)), peaks, 0)
    else:
        total = rb.sum(rb.where(used, functools.reduce(rb.add, terms), 0), (3, 4))
        y = total / cast(rb.maximum(rb.sum(used, (3, 4)), 1), total.dtype)
    return cast(rb.moveaxis(y, -1, 1), x.dtype)


def _most_samples(counts: Array) -> int:
    why = "RoiAlign: without a sampling_ratio, the number of samples depends on the regions"
    known = concrete(stop_gradient(counts), why, "Call the model outside jit.")
    return int(known.max(initial=1))
