"""Max pooling over windows at random steps, which shrinks an image by any ratio (Graham, 2014)."""

from typing import Any

from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.base import dtypes
from rabbet.base.arguments import as_sequence
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import product
from rabbet.graph.values import Value
from rabbet.nn.functional.images import check_rank, per_axis
from rabbet.nn.functional.noise import uniform_like
from rabbet.nn.functional.operands import fitting, floating
from rabbet.nn.functional.resizing import fixed_space
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives.indexing import check_index, picked_along
from rabbet.primitives.pointwise import astype, where, widened
from rabbet.primitives.reductions import argmax


def _counts(name: str, space: tuple[int, ...], size: Any, ratio: Any) -> tuple[int, ...]:
    if (size is None) == (ratio is None):
        raise ShapeError(f"{name}: give either output_size or output_ratio")
    if size is None:
        ratios = as_sequence(ratio)
        if len(ratios) not in (1, len(space)):
            raise ShapeError(
                f"{name}: output_ratio must be one number or {len(space)}, not {ratio}"
            )
        size = [int(n * each) for n, each in zip(space, ratios * len(space))]
    return per_axis(name, "the size of the result", size, len(space))


def _starts(draws: Value, last: int, count: int) -> Value:
    """`count` starts from 0 to `last` for each draw, in steps that differ by at most one."""
    steps, pace = shapes.iota(size=count), last / max(count - 1, 1)
    starts = ew.trunc((astype(steps, draws.dtype) + draws) * pace) - ew.trunc(draws * pace)
    return where(steps < count - 1, astype(starts, dtypes.int64), last)


def fractional_maxima(rank: int, input: Any, *arguments: Any) -> Any:
    """`fractional_max_pool2d` or `3d`, given all of its arguments."""
    kernel_size, output_size, output_ratio, return_indices, samples = arguments
    name = f"fractional_max_pool{rank}d"
    x = floating(name, input)
    check_rank(name, x.shape, rank)
    leading, space = x.shape[:-rank], fixed_space(name, x.shape[-rank:])
    size = per_axis(name, "kernel_size", kernel_size, rank)
    counts = _counts(name, space, output_size, output_ratio)
    if any(count + taps - 1 > n for count, taps, n in zip(counts, size, space)):
        raise ShapeError(f"{name}: {counts} windows of {size} do not fit shape {x.shape}")
    shape = (*(1, *leading)[-2:], rank)
    draws = uniform_like(x, shape) if samples is None else as_value(samples)
    draws = widened(fitting(name, "_random_samples", draws, shape, widened(x).dtype))
    draws, windows = shapes.reshaped(draws, (*leading, rank)), (*leading, *counts, *size)
    places = shapes.full(windows, 0, dtypes.int64)
    for axis, n in enumerate(space):
        # PyTorch's draws go (W, H) for images, but (D, H, W) for volumes.
        draw = shapes.slice_axis(draws, len(leading), 1 - axis if rank == 2 else axis, 1)
        others = [len(leading) + each for each in range(2 * rank) if each != axis]
        starts = shapes.unreduced(_starts(draw, n - size[axis], counts[axis]), others, windows)
        places = places * n + starts + shapes.positions(windows, len(leading) + rank + axis)
    message = f"{name}: _random_samples must be from 0 to below 1"
    places = check_index(places, size=product(space), wrap=False, message=message)
    places = shapes.reshaped(places, (*leading, product(counts), product(size)))
    pixels, last = shapes.reshaped(x, (*leading, 1, product(space))), places.ndim - 1
    best = argmax(picked_along(pixels, places, last), axis=last)
    places = picked_along(places, shapes.reshaped(best, (*best.shape, 1)), last)
    maxima, indices = (
        wrap(shapes.reshaped(each, leading + counts))
        for each in (picked_along(pixels, places, last), places)
    )
    return (maxima, indices) if return_indices else maxima


def fractional_max_pool2d(
    input: Any,
    kernel_size: Any,
    output_size: Any = None,
    output_ratio: Any = None,
    return_indices: bool = False,
    _random_samples: Any = None,
) -> Any:
    """Maxima of (N, C, H, W) input over randomly spaced windows, to a size or by a ratio."""
    settings = kernel_size, output_size, output_ratio, return_indices, _random_samples
    return fractional_maxima(2, input, *settings)


def fractional_max_pool3d(
    input: Any,
    kernel_size: Any,
    output_size: Any = None,
    output_ratio: Any = None,
    return_indices: bool = False,
    _random_samples: Any = None,
) -> Any:
    """Maxima of (N, C, D, H, W) input over randomly spaced windows, to a size or by a ratio."""
    settings = kernel_size, output_size, output_ratio, return_indices, _random_samples
    return fractional_maxima(3, input, *settings)
