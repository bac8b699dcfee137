"""Images read at positions that the model computes: grids, deformed windows and regions."""

import functools
import itertools
import math
from typing import Any, Literal

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.convert import concrete
from rabbet.base import dtypes
from rabbet.base.arguments import as_int
from rabbet.base.errors import ShapeError
from rabbet.interop.arithmetic import cast, check, widened
from rabbet.interop.onnx.operators.convolution import filter_window
from rabbet.interop.onnx.operators.resizing import interpolation_weights
from rabbet.interop.onnx.operators.table import Ints, Table
from rabbet.interop.onnx.operators.windows import Sizes
from rabbet.transforms import stop_gradient

table = Table()
Tap = tuple[Array, Array]  # places along one axis, all inside the image, and their weights
_CUBIC = -0.75


def _taps(position: Array, size: Any, mode: str, padding: str, corners: int = 0) -> list[Tap]:
    if mode == "nearest":
        nearby = [(rb.round(position), rb.ones_like(position))]
    else:
        low = rb.floor(position)
        nearby = [(low, 1 - (position - low)), (low + 1, position - low)]
        if mode.endswith("cubic"):
            places = [low + step for step in range(-1, 3)]
            nearby = [(place, interpolation_weights(place - position, _CUBIC)) for place in places]
    taps = []
    for place, weight in nearby:
        index = cast(place, dtypes.int64)
        if padding == "zeros":
            weight = rb.where((index >= 0) & (index < size), weight, 0)
        elif padding == "reflection":
            period = 2 * (size - 1) if corners else 2 * size
            index = index % rb.maximum(period, 1)
            index = rb.minimum(index, period - index - (0 if corners else 1))
        taps.append((rb.clip(index, 0, size - 1), weight))
    return taps


def _terms(x: Array, rows: Array, taps: list[list[Tap]]) -> list[Array]:
    """For each corner, its weight times the channels there, which become the last axis."""
    pixels, terms = rb.moveaxis(x, 1, -1), []
    for corner in itertools.product(*taps):
        places, weights = zip(*corner)
        weight = math.prod(weights[1:], start=weights[0])[..., None]
        terms.append(pixels[(rows, *places)] * weight)
    return terms


def _counting(size: Any, axis: int, ndim: int) -> Array:
    return rb.arange(size).reshape(size, *[1] * (ndim - 1 - axis))


@table("GridSample")
def _grid_sample(
    x: Array,
    grid: Array,
    *,
    align_corners: int = 0,
    mode: Literal["linear", "nearest", "cubic", "bilinear", "bicubic"] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
) -> Array:
    if grid.ndim != x.ndim or grid.shape[-1] != x.ndim - 2:
        raise ShapeError(f"a grid of shape {grid.shape} does not fit images of shape {x.shape}")
    taps = []
    for size, unit in zip(x.shape[2:], reversed(rb.unstack(widened(grid), axis=-1))):
        position = (unit + 1) / 2 * (size - 1) if align_corners else ((unit + 1) * size - 1) / 2
        taps.append(_taps(position, size, mode, padding_mode, align_corners))
    terms = _terms(widened(x), _counting(x.shape[0], 0, x.ndim - 1), taps)
    return cast(rb.moveaxis(functools.reduce(rb.add, terms), -1, 1), x.dtype)


@table("AffineGrid")
def _affine_grid(theta: Array, size: Ints, *, align_corners: int = 0) -> Array:
    space, matrices = size[2:], widened(theta)
    if theta.shape[1:] != (len(space), len(space) + 1):
        raise ShapeError(f"theta has shape {theta.shape}, which does not fit the size {size}")
    *columns, grid = rb.unstack(matrices[(slice(None), *[None] * len(space))], axis=-1)
    for axis, (n, column) in enumerate(zip(space, reversed(columns))):
        steps = 2.0 * _counting(n, axis, len(space) + 1)
        units = steps / rb.maximum(n - 1, 1) - 1 if align_corners else (steps + 1) / n - 1
        grid = grid + column * cast(units, matrices.dtype)
    return cast(grid, theta.dtype)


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
    numbers, taps = _counting(window.taps, 1, x.ndim), []
    for axis in range(rank):
        tap = numbers // math.prod(window.size[axis + 1 :]) % window.size[axis]
        start = _counting(space[axis], 2 + axis, x.ndim) * window.stride[axis] - window.before[axis]
        position = cast(start + tap * window.dilation[axis], shifts.dtype) + shifts[:, :, axis]
        taps.append(_taps(position, x.shape[2 + axis], "linear", "zeros"))
    images = widened(x).reshape(rows, x.shape[1] // offset_group, *x.shape[2:])
    samples = functools.reduce(rb.add, _terms(images, _counting(rows, 0, x.ndim), taps))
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
            cast(_counting(n, at + axis, 5), width.dtype) for n, at in ((most, 3), (bins, 1))
        )
        position = start + steps * width + (samples + 0.5) * width / rb.maximum(count, 1)
        near, used = (position >= -1) & (position <= size), used & (samples < count)
        nearby = _taps(rb.clip(position, 0, size - 1), size, "linear", "border")
        taps.append([(place, rb.where(near, weight, 0)) for place, weight in nearby])
    check(batch_indices >= 0, "RoiAlign: a batch index is negative")
    terms, used = (
        _terms(widened(x), batch_indices[:, None, None, None, None], taps),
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
