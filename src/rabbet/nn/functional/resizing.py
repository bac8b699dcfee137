"""Resizing images by interpolation."""

import math
from typing import Any

import numpy as np

from rabbet.arrays.core import Array
from rabbet.arrays.fast_path import fast
from rabbet.base.arguments import as_sequence
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import Shape
from rabbet.graph.values import Const, Value
from rabbet.nn.functional.images import channels_last, image_result, per_axis
from rabbet.nn.functional.operands import check_option, floating
from rabbet.primitives.indexing import gather
from rabbet.primitives.neural import mean_over
from rabbet.primitives.pointwise import where, widened
from rabbet.primitives.pooling import sum_pool, unpool
from rabbet.primitives.shapes import move_axis, reshaped
from rabbet.primitives.windows import Window

_RANKS = {"linear": 1, "bilinear": 2, "bicubic": 2, "trilinear": 3}
CUBIC = -0.75  # the slope of the cubic kernel at 1, as PyTorch has it


def fixed_space(name: str, space: Shape) -> tuple[int, ...]:
    sizes = tuple(n for n in space if isinstance(n, int))
    if sizes != space:
        raise ShapeError(f"{name}: these arguments need images of a fixed size, not {space}")
    return sizes


def taken(x: Value, axis: int, places: np.ndarray) -> Value:
    return move_axis(gather(x, Const(places.astype(np.int64)), axes=(axis,)), 0, axis)


def mixed(x: Value, axis: int, places: np.ndarray, weights: np.ndarray) -> Value:
    """Weighted sums along an axis. `places` and `weights` are (taps, results)."""
    terms = []
    for tap, shares in zip(places, weights):
        share = Const(shares.astype(x.dtype).reshape(-1, *(1,) * (x.ndim - axis - 1)))
        term = taken(x, axis, tap) * share
        terms.append(term if shares.all() else where(Const(share.data != 0), term, 0))
    return sum(terms[1:], terms[0])


def bins(n: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The (taps, count) positions of adaptive windows, and which are not repeats of the last."""
    starts, stops = np.arange(count) * n // count, -(-np.arange(1, count + 1) * n // count)
    places = starts + np.arange((stops - starts).max())[:, None]
    return np.minimum(places, stops - 1), places < stops


def even_window(space: tuple[int, ...], target: tuple[int, ...]) -> Window | None:
    if any(n % count for n, count in zip(space, target)):
        return None
    return Window.tiling(tuple(n // count for n, count in zip(space, target)))


def bin_means(name: str, y: Value, target: tuple[int, ...]) -> Value:
    """Channels-last images averaged over the adaptive windows that give this size."""
    if max(target) == 1:
        means = mean_over(y, tuple(range(1, y.ndim - 1)))
        return reshaped(means, (y.shape[0], *target, y.shape[-1]))
    space = fixed_space(name, y.shape[1:-1])
    if window := even_window(space, target):
        return sum_pool(y, window=window) / window.taps
    for axis, (n, count) in enumerate(zip(space, target), 1):
        places, inside = bins(n, count)
        y = mixed(y, axis, places, inside / inside.sum(0))
    return y


def _blend(mode: str, n: int, sources: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The places and weights that interpolate at fractional positions."""
    cubic = mode == "bicubic"
    sources = sources if cubic else sources.clip(0)
    places = np.floor(sources) + np.arange(-cubic, 2 + cubic)[:, None]
    far = np.abs(places - sources)
    weights = 1 - far
    if cubic:
        near = ((CUBIC + 2) * far - (CUBIC + 3)) * far * far + 1
        weights = np.where(far <= 1, near, CUBIC * (((far - 5) * far + 8) * far - 4))
    return places.clip(0, n - 1), weights


def _factors(scale_factor: Any, rank: int) -> tuple[float, ...]:
    factors = tuple(map(float, as_sequence(scale_factor)))
    if len(factors) not in (1, rank) or not all(0 < factor < math.inf for factor in factors):
        raise ShapeError(
            f"interpolate: scale_factor must be one positive number or {rank}, not {scale_factor}"
        )
    return factors * (rank // len(factors))


def _repeats(mode: str, factors: tuple[float, ...]) -> bool:
    return mode not in _RANKS and all(factor.is_integer() for factor in factors)


def _repeated(name: str, images: Value, factors: tuple[float, ...]) -> Value:
    counts = per_axis(name, "scale_factor", [int(factor) for factor in factors], len(factors))
    space = tuple(n * count for n, count in zip(images.shape[1:-1], counts))
    return unpool(images, window=Window.tiling(counts), space=space)


@fast()
def interpolate(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
) -> Array:
    """Resize (N, C, *space) images to `size`, or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear" or "area",
    which is adaptive average pooling.
    """
    name = "interpolate"
    x = floating(name, input)
    rank = x.ndim - 2
    check_option(name, "mode", mode, "nearest", "nearest-exact", "area", *_RANKS)
    if rank not in (1, 2, 3) or _RANKS.get(mode, rank) != rank:
        raise ShapeError(
            f"{name}: mode {mode!r} needs an input of shape (N, C) and then "
            f"{_RANKS.get(mode, '1 to 3')} more axes, not {x.shape}"
        )
    if (size is None) == (scale_factor is None):
        raise ShapeError(f"{name}: give either size or scale_factor")
    if align_corners is not None and mode not in _RANKS:
        raise ShapeError(f"{name}: align_corners has no meaning for mode {mode!r}")
    y = channels_last(name, x, rank)
    factors = None if scale_factor is None else _factors(scale_factor, rank)
    if factors and _repeats(mode, factors):
        return image_result(_repeated(name, y, factors), x)
    space = fixed_space(name, x.shape[2:])
    if factors:
        size = [math.floor(n * factor) for n, factor in zip(space, factors)]
    size = per_axis(name, "the size of the result", size, rank)
    if mode == "area":
        return image_result(bin_means(name, widened(y), size), x)
    if not factors or recompute_scale_factor:
        factors = tuple(count / n for n, count in zip(space, size))
    if _repeats(mode, factors):
        return image_result(_repeated(name, y, factors), x)
    y = widened(y)
    for axis, (n, count, factor) in enumerate(zip(space, size, factors), 1):
        steps = np.arange(count)
        if mode not in _RANKS:
            # PyTorch finds these in float32, and a tie must fall on the same side.
            centres = (steps + 0.5 * (mode != "nearest")).astype(np.float32)
            y = taken(y, axis, np.minimum(np.floor(centres * np.float32(1 / factor)), n - 1))
        elif align_corners:
            y = mixed(y, axis, *_blend(mode, n, steps * ((n - 1) / max(count - 1, 1))))
        else:
            y = mixed(y, axis, *_blend(mode, n, (steps + 0.5) / factor - 0.5))
    return image_result(y, x)


def upsample_nearest(input: Any, size: Any = None, scale_factor: Any = None) -> Array:
    """`interpolate` with the mode "nearest", under PyTorch's older name."""
    return interpolate(input, size, scale_factor)


def upsample_bilinear(input: Any, size: Any = None, scale_factor: Any = None) -> Array:
    """`interpolate` with the mode "bilinear" and aligned corners, under PyTorch's older name."""
    return interpolate(input, size, scale_factor, "bilinear", True)
