"""Images read at positions that the model computes."""

import functools
import itertools
import math
from typing import Any

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.arrays.named import shown
from rabbet.base import dtypes
from rabbet.base.arguments import as_shape
from rabbet.base.errors import ShapeError
from rabbet.nn.functional.operands import check_option, fitting, floating
from rabbet.nn.functional.resizing import CUBIC
from rabbet.primitives.pointwise import chain, widened

Tap = tuple[Array, Array]  # places along one axis, all inside the image, and their weights


def interpolation_weights(distance: Array, cubic: float | None) -> Array:
    """The triangle, or Keys's cubic kernel, whose slope at 1 is `cubic`."""
    far = abs(distance)
    if cubic is None:
        return rb.maximum(1 - far, 0)
    near = ((cubic + 2) * far - (cubic + 3)) * far * far + 1
    return rb.where(
        far <= 1, near, rb.where(far >= 2, 0, cubic * (((far - 5) * far + 8) * far - 4))
    )


def taps_at(position: Array, size: Any, mode: str, padding: str, corners: int = 0) -> list[Tap]:
    """What interpolation reads along an axis of `size` pixels, at positions counted in pixels."""
    if mode == "nearest":
        nearby = [(rb.where(rb.isnan(position), -1, rb.round(position)), rb.ones_like(position))]
    else:
        low = rb.floor(position)
        nearby = [(low, 1 - (position - low)), (low + 1, position - low)]
        if mode.endswith("cubic"):
            nearby = [
                (low + step, interpolation_weights(step - (position - low), CUBIC))
                for step in range(-1, 3)
            ]
    taps = []
    for place, weight in nearby:
        index = place.astype(dtypes.int64)
        if padding == "zeros":
            weight = rb.where((place < 0) | (place >= size), 0, weight)
        elif padding == "reflection":
            period = 2 * (size - 1) if corners else 2 * size
            index = index % rb.maximum(period, 1)
            index = rb.minimum(index, period - index - (0 if corners else 1))
        taps.append((rb.clip(index, 0, size - 1), weight))
    return taps


def corner_terms(x: Array, rows: Array, taps: list[list[Tap]]) -> list[Array]:
    """For each corner, its weight times the channels there, which become the last axis."""
    pixels, terms = rb.moveaxis(x, 1, -1), []
    for corner in itertools.product(*taps):
        places, weights = zip(*corner)
        weight = math.prod(weights[1:], start=weights[0])[..., None]
        values = pixels[(rows, *places)]
        # A corner outside the image adds zero, even if the pixel that stands for it is infinite.
        terms.append(wrap(chain(as_value(weight.astype(values.dtype)), as_value(values))))
    return terms


def counted_along(size: Any, axis: int, ndim: int) -> Array:
    return rb.arange(size).reshape(size, *[1] * (ndim - 1 - axis))


def _inside(position: Array, size: Any, padding: str, corners: bool) -> Array:
    """A position brought into the image. As in PyTorch, on the border it has no gradient."""
    last = rb.asarray(size - 1).astype(position.dtype)
    if padding == "reflection":
        start, span = (0.0, rb.maximum(last, 1)) if corners else (-0.5, last + 1)
        phase = abs(position - start) % (2 * span)
        position = rb.where(phase < span, phase, 2 * span - phase) + start
    return rb.where(position <= 0, 0, rb.where(position >= last, last, position))


def sampled(
    name: str, input: Any, grid: Any, mode: str, padding: str, corners: bool, rounds_first: bool
) -> Array:
    """`grid_sample` of any rank. ONNX finds the nearest pixel before it reflects, PyTorch after."""
    x, units = as_value(input), widened(floating(name, grid))
    if x.ndim < 3 or units.ndim != x.ndim or units.shape[-1] != x.ndim - 2 or 0 in x.shape[2:]:
        raise ShapeError(
            f"{name}: a grid of shape {units.shape} does not fit images of shape {x.shape}. For "
            "images (N, C, H, W) that are not empty, it has shape (N, height, width, 2)."
        )
    units = fitting(name, "the grid", units, (x.shape[0], *units.shape[1:]), units.dtype)
    images, taps = wrap(widened(floating(name, x))), []
    for size, unit in zip(images.shape[2:], reversed(rb.unstack(wrap(units), axis=-1))):
        position = (unit + 1) / 2 * (size - 1) if corners else ((unit + 1) * size - 1) / 2
        if padding == "zeros" or mode.endswith("cubic") or (rounds_first and mode == "nearest"):
            taps.append(taps_at(position, size, mode, padding, corners))
        else:
            taps.append(taps_at(_inside(position, size, padding, corners), size, mode, "border"))
    terms = corner_terms(images, counted_along(images.shape[0], 0, x.ndim - 1), taps)
    return rb.moveaxis(functools.reduce(rb.add, terms), -1, 1).astype(x.dtype)


def grid_sample(
    input: Any,
    grid: Any,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Array:
    """Read (N, C, H, W) images at the (x, y) of a grid (N, height, width, 2), or volumes likewise.

    -1 and 1 are the image's edges, or with `align_corners` the centres of its outer pixels. `mode`
    is "bilinear", "nearest" or "bicubic", and `padding_mode` is "zeros", "border" or "reflection".
    """
    name = "grid_sample"
    check_option(name, "mode", mode, "bilinear", "nearest", "bicubic")
    check_option(name, "padding_mode", padding_mode, "zeros", "border", "reflection")
    x = floating(name, input)
    return sampled(name, x, grid, mode, padding_mode, bool(align_corners), rounds_first=False)


def transformed_grid(name: str, theta: Any, size: Any, corners: bool, lone: float) -> Array:
    """`affine_grid`. With aligned corners, the only pixel along an axis lies at `lone`."""
    given, shape = floating(name, theta), as_shape(size, f"{name}: size")
    rank = len(shape) - 2
    if rank not in (2, 3):
        raise ShapeError(f"{name}: size must be (N, C, H, W) or (N, C, D, H, W), not {shape}")
    matrices = wrap(widened(fitting(name, "theta", given, (shape[0], rank, rank + 1), given.dtype)))
    *columns, grid = rb.unstack(matrices[(slice(None), *[None] * rank)], axis=-1)
    for axis, (n, column) in enumerate(zip(map(shown, shape[2:]), reversed(columns))):
        steps = 2.0 * counted_along(n, axis, rank + 1)
        units = rb.where(n > 1, steps / (n - 1) - 1, lone) if corners else (steps + 1) / n - 1
        grid = grid + column * units.astype(matrices.dtype)
    return grid.astype(given.dtype)


def affine_grid(theta: Any, size: Any, align_corners: bool | None = None) -> Array:
    """The grid for `grid_sample` that (N, 2, 3) or (N, 3, 4) matrices make of a result's `size`."""
    return transformed_grid("affine_grid", theta, size, bool(align_corners), lone=0.0)
