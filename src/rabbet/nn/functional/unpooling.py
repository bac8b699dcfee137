"""Putting the maxima that pooling found back in their places."""

from typing import Any

from rabbet.arrays.convert import as_value
from rabbet.arrays.core import Array, wrap
from rabbet.arrays.fast_path import fast
from rabbet.base.arguments import as_shape
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import Shape, product
from rabbet.nn.functional.convolution import spread
from rabbet.nn.functional.dense import integer_ids
from rabbet.nn.functional.images import check_rank, per_axis
from rabbet.nn.functional.operands import fitting, floating
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives.indexing import check_index, scatter
from rabbet.primitives.pointwise import where
from rabbet.primitives.windows import Window


def unpooled(name: str, input: Any, indices: Any, space: Shape) -> Array:
    """Zeros of this space, with each element at its index in its own flattened image."""
    x, ids = floating(name, input), integer_ids(name, "indices", indices)
    ids = fitting(name, "the array of indices", ids, x.shape, ids.dtype)
    message = f"{name}: index {{index}} is out of range for images of {{size}} positions"
    ids = check_index(ids, size=product(space), wrap=False, message=message)
    leading = x.shape[: -len(space)]
    places = [*(shapes.positions(x.shape, axis) for axis in range(len(leading))), ids]
    axes, values = tuple(range(len(places))), shapes.stop_gradient(x)
    zeros = shapes.full((*leading, product(space)), 0, x.dtype)
    y = scatter(zeros, values, *places, axes=axes, mode="set")
    # As in PyTorch, all the elements that share a place get its gradient. So it goes through zeros
    # that are added, since of those that are set only the last would.
    y = scatter(y, where(ew.isfinite(x), x - values, 0), *places, axes=axes, mode="add")
    return wrap(shapes.reshaped(y, leading + space))


@fast()
def unpool_maxima(rank: int, input: Any, indices: Any, *arguments: Any) -> Array:
    """`max_unpool1d`, `2d` or `3d`, given all of its arguments."""
    kernel_size, stride, padding, output_size = arguments
    name, shape = f"max_unpool{rank}d", as_value(input).shape
    check_rank(name, shape, rank)
    size = per_axis(name, "kernel_size", kernel_size, rank)
    steps = size if stride is None else per_axis(name, "stride", stride, rank)
    widths = per_axis(name, "padding", padding, rank, 0)
    usual = spread(shape[-rank:], Window(size, steps, (1,) * rank, widths, widths))
    space = as_shape(usual if output_size is None else output_size, f"{name}: output_size")
    excess = [n - least for n, least in zip(space[-rank:], usual)]
    too_far = any(isinstance(n, int) and abs(n) >= step for n, step in zip(excess, steps))
    if too_far or len(space) not in (rank, len(shape)):
        raise ShapeError(
            f"{name}: for an input of shape {shape}, output_size must differ from {usual} by less "
            f"than the stride {steps}, not be {space}."
        )
    return unpooled(name, input, indices, space[-rank:])


def max_unpool1d(
    input: Any,
    indices: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    output_size: Any = None,
) -> Array:
    """(N, C, L) zeros, with the input at the indices that `max_pool1d` gave."""
    return unpool_maxima(1, input, indices, kernel_size, stride, padding, output_size)


def max_unpool2d(
    input: Any,
    indices: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    output_size: Any = None,
) -> Array:
    """(N, C, H, W) zeros, with the input at the indices that `max_pool2d` gave."""
    return unpool_maxima(2, input, indices, kernel_size, stride, padding, output_size)


def max_unpool3d(
    input: Any,
    indices: Any,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    output_size: Any = None,
) -> Array:
    """(N, C, D, H, W) zeros, with the input at the indices that `max_pool3d` gave."""
    return unpool_maxima(3, input, indices, kernel_size, stride, padding, output_size)
