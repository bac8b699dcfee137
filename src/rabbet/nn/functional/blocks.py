"""Sliding blocks of an image or a signal: copied out side by side, and added back together."""

import itertools
from typing import Any

from rabbet.arrays.convert import as_value
from rabbet.arrays.core import Array, wrap
from rabbet.arrays.fast_path import fast
from rabbet.arrays.functions.manipulation import taken
from rabbet.arrays.functions.padding import pad
from rabbet.base import dtypes
from rabbet.base.arguments import as_shape
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import Shape, product
from rabbet.graph.values import Value
from rabbet.nn.functional.images import check_fit, check_rank, per_axis
from rabbet.nn.functional.operands import fitting, result
from rabbet.primitives import shapes
from rabbet.primitives.checks import require
from rabbet.primitives.indexing import scatter
from rabbet.primitives.pointwise import astype, widened
from rabbet.primitives.windows import Window

# Chosen: adding each tap as a slice runs in vectors, unlike a scatter, but is a kernel of its own.
_MOST_SLICES = 27


def _counts(name: str, window: Window, space: Shape) -> Shape:
    """How many blocks there are along each axis."""
    counts = window.result(space)
    for count in counts:
        if not isinstance(count, int):
            message = f"{name}: at this call's sizes the window {window.reach} does not fit {space}"
            require(as_value(count) > 0, message=message, of_sizes=True)
    return counts


def _padded(window: Window, space: Shape) -> Shape:
    return tuple(n + low + high for n, low, high in zip(space, window.before, window.after))


def _flat_places(name: str, window: Window, space: Shape) -> Value:
    """The (taps, blocks) places that a window reads in the flattened, padded space."""
    counts = _counts(name, window, space)
    shape, rank = window.size + counts, len(space)
    places = shapes.full(shape, 0, dtypes.int64)
    for axis, size in enumerate(_padded(window, space)):
        tap, block = shapes.positions(shape, axis), shapes.positions(shape, rank + axis)
        places = places * as_value(size) + tap * window.dilation[axis] + block * window.stride[axis]
    return shapes.reshaped(places, (window.taps, product(counts)))


def unfolded(name: str, x: Value, window: Window) -> Value:
    """(..., *space) as (..., taps, blocks)."""
    check_fit(name, x, window)
    leading = x.ndim - len(window.size)
    places = _flat_places(name, window, x.shape[leading:])
    x = as_value(pad(wrap(x), [(0, 0)] * leading + list(zip(window.before, window.after))))
    flat = shapes.reshaped(x, (*x.shape[:leading], product(x.shape[leading:])))
    return taken(flat, places, leading)


def _added_by_tap(total: Value, blocks: Value, window: Window, counts: Shape) -> Value:
    rank = blocks.ndim - 2
    shape, steps = total.shape[:rank] + counts, (1,) * rank + window.stride
    for number, tap in enumerate(itertools.product(*map(range, window.size))):
        starts = (0,) * rank + tuple(place * gap for place, gap in zip(tap, window.dilation))
        part = shapes.reshaped(shapes.slice_axis(blocks, rank, number, 1), shape)
        part = shapes.slice_(total, starts=starts, steps=steps, shape=shape) + part
        total = shapes.update_slice(total, part, starts=starts, steps=steps)
    return total


def folded(name: str, blocks: Value, window: Window, space: Shape) -> Value:
    """The transpose of `unfolded`: (..., taps, blocks) summed into (..., *space)."""
    leading, wide = blocks.shape[:-2], widened(blocks)
    rank, total = len(leading), shapes.full(leading + _padded(window, space), 0, wide.dtype)
    if window.taps <= _MOST_SLICES:
        total = _added_by_tap(total, wide, window, _counts(name, window, space))
    else:
        flat = shapes.reshaped(total, (*leading, product(total.shape[rank:])))
        rows = shapes.permuted(wide, (rank, rank + 1, *range(rank)))
        flat = scatter(flat, rows, _flat_places(name, window, space), axes=(rank,), mode="add")
        total = shapes.reshaped(flat, total.shape)
    for axis, (start, size) in enumerate(zip(window.before, space), rank):
        total = shapes.slice_axis(total, axis, start, size)
    return astype(total, blocks.dtype)


def columns_as_images(name: str, x: Value, window: Window, space: Shape) -> Array:
    """`fold`, for a window of any rank."""
    counts = window.result(space)
    if any(isinstance(n, int) and n < 1 for n in counts):
        raise ShapeError(f"{name}: a window of {window.reach} does not fit an output of {space}")
    if x.ndim not in (2, 3):
        raise ShapeError(f"{name}: the input must have shape (N, C × taps, blocks), not {x.shape}")
    rows, channels = x.shape[:-2], x.shape[-2] // window.taps
    role = f"with {window.taps} taps in each of {counts} blocks, the array of columns"
    x = fitting(name, role, x, (*rows, channels * window.taps, product(counts)), x.dtype)
    blocks = shapes.reshaped(x, (*rows, channels, window.taps, x.shape[-1]))
    return result(folded(name, blocks, window, space), x.dtype)


def _window(name: str, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> Window:
    given = {"kernel_size": kernel_size, "stride": stride, "dilation": dilation}
    size, steps, gaps = (per_axis(name, argument, value, 2) for argument, value in given.items())
    widths = per_axis(name, "padding", padding, 2, 0)
    return Window(size, steps, gaps, widths, widths)


@fast()
def unfold(
    input: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Array:
    """Each sliding block of (N, C, H, W) images as a column of (N, C × taps, blocks): im2col."""
    x = as_value(input)
    check_rank("unfold", x.shape, 2)
    y = unfolded("unfold", x, _window("unfold", kernel_size, dilation, padding, stride))
    return wrap(shapes.reshaped(y, (*y.shape[:-3], product(y.shape[-3:-1]), y.shape[-1])))


@fast()
def fold(
    input: Any,
    output_size: Any,
    kernel_size: Any,
    dilation: Any = 1,
    padding: Any = 0,
    stride: Any = 1,
) -> Array:
    """Put the columns that `unfold` gives back into images, adding where they overlap: col2im."""
    space = as_shape(output_size, "fold: output_size", 1)
    if len(space) not in (1, 2):
        raise ShapeError(f"fold: output_size must be one integer or 2, not {space}")
    window = _window("fold", kernel_size, dilation, padding, stride)
    return columns_as_images("fold", as_value(input), window, space * (2 // len(space)))
