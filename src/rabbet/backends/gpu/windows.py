"""Convolution, as a product whose factors are read through a window, and pooling."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rabbet.backends.gpu import epilogue
from rabbet.backends.gpu.kernel import Job, Kernel, both
from rabbet.backends.gpu.products import multiply
from rabbet.backends.gpu.tiles import Factor
from rabbet.base.dtypes import accumulator
from rabbet.base.sizes import Dim, Shape, product, unravel
from rabbet.kernels.ir import Reg
from rabbet.primitives.convolution import conv_input
from rabbet.primitives.pooling import unpool
from rabbet.primitives.windows import Window
from rabbet.schedule.buffers import StridedView
from rabbet.schedule.steps import Call, Product

# (kernel, window, a pixel as (image, *position), a tap, the other side's space)
# -> the other side's pixel, and the mask that tells whether there is one
Link = Callable[[Kernel, Window, Shape, Dim, Shape], tuple[Shape, Reg | None]]


def _read_by(k: Kernel, window: Window, result: Shape, tap: Dim, space: Shape) -> Any:
    """The image's pixel that a tap of a result reads."""
    axes = zip(result[1:], unravel(tap, window.size), window.stride, window.dilation, window.before)
    position = [i * step + t * gap - before for i, t, step, gap, before in axes]
    return (result[0], *position), k.within(position, space)


def _reader_of(k: Kernel, window: Window, pixel: Shape, tap: Dim, space: Shape) -> Any:
    """The result whose tap reads an image's pixel."""
    axes = zip(pixel[1:], unravel(tap, window.size), window.dilation, window.before)
    starts = [i + before - t * gap for i, t, gap, before in axes]
    position = [start // step for start, step in zip(starts, window.stride)]
    rests = [start % step for start, step in zip(starts, window.stride)]
    return (pixel[0], *position), both(k.within(position, space), k.within(rests, [1] * len(rests)))


def _patches(
    images: StridedView, pixels: Shape, channels: Dim, window: Window, link: Link
) -> Factor:
    """Images as a matrix for each group: a row for each of `pixels`, of (tap, channel) terms."""

    def locate(k: Kernel, group: Dim, pixel: Dim, term: Dim) -> tuple[Dim, Reg | None]:
        tap, channel = unravel(term, (window.taps, channels))
        index, inside = link(k, window, unravel(pixel, pixels), tap, images.shape[1:-1])
        return images.address((*index, group * channels + channel)), inside

    return Factor(images.storage, locate, True, channels)


def channels_last(w: StridedView) -> StridedView:
    return w.permuted([0, *range(2, len(w.shape)), 1])


def copy_weights(job: Job, target: StridedView, source: StridedView) -> None:
    with job.each("weights", product(target.shape)) as (k, flat):
        index = unravel(flat, target.shape)
        k.write(target, index, k.read(source, index))


def convolve(job: Job, call: Call | Product) -> None:
    """`conv` with the work that follows it, or its transpose `conv_input`."""
    (x, w), (y,), params = call.operands, call.node.outputs, call.node.params
    window, groups = params["window"], params["groups"]
    transposed = call.node.primitive is conv_input
    pixels, taken, made = y.shape[:-1], x.shape[-1] // groups, y.shape[-1] // groups
    if not (w := channels_last(w)).dense:
        copy_weights(job, reordered := job.scratch(w.dtype, *w.shape), w)
        w = reordered

    def weight(k: Kernel, group: Dim, column: Dim, term: Dim) -> tuple[Dim, None]:
        tap, channel = unravel(term, (window.taps, taken))
        filter, depth = (
            (group * taken + channel, column) if transposed else (group * made + column, channel)
        )
        return w.address((filter, *unravel(tap, window.size), depth)), None

    def finish(k: Kernel, index: Shape, value: Reg, mask: Reg | None) -> None:
        group, pixel, column = index
        position = (*unravel(pixel, pixels), group * made + column)
        if isinstance(call, Product):
            epilogue.finish(k, call, position, value, mask)
        else:
            k.write(call.results[0], position, value, mask)

    patches = _patches(x, pixels, taken, window, _reader_of if transposed else _read_by)
    factors = patches, Factor(w.storage, weight, not transposed, w.shape[-1])
    shape = (groups, product(pixels), made)
    multiply(job, accumulator(x.dtype), shape, window.taps * taken, factors, finish)


def weight_gradient(job: Job, call: Call) -> None:
    (x, g), (w,), params = call.operands, call.results, call.node.params
    window, groups = params["window"], params["groups"]
    pixels, filters, channels = g.shape[:-1], w.shape[0] // groups, w.shape[1]
    patches = _patches(x, pixels, channels, window, _read_by)

    def result(k: Kernel, group: Dim, filter: Dim, pixel: Dim) -> tuple[Dim, None]:
        return g.address((*unravel(pixel, pixels), group * filters + filter)), None

    def patch(k: Kernel, group: Dim, column: Dim, pixel: Dim) -> tuple[Dim, Reg | None]:
        return patches.locate(k, group, pixel, column)

    def finish(k: Kernel, index: Shape, value: Reg, _: Reg | None) -> None:
        group, filter, column = index
        *tap, channel = unravel(column, (*window.size, channels))
        k.write(w, (group * filters + filter, channel, *tap), value)

    factors = Factor(g.storage, result, False, filters), Factor(x.storage, patch, False, channels)
    shape = (groups, filters, window.taps * channels)
    multiply(job, accumulator(x.dtype), shape, product(pixels), factors, finish, vectors=False)


@contextmanager
def _each_pixel(job: Job, call: Call) -> Iterator[tuple[Kernel, Shape, int]]:
    """A thread for each index of the result, and the channels that it takes from there on."""
    shape = call.results[0].shape
    dense = all(view.strides[-1] == 1 for view in call.operands)
    lanes = job.lanes_for(shape[-1], product(shape)) if dense else 1
    with job.each(call.node.primitive.name, product(shape) // lanes) as (k, flat):
        yield k, unravel(flat * lanes, shape), lanes


def max_pool(job: Job, call: Call) -> None:
    (x,), (y, choices), window = call.operands, call.results, call.node.params["window"]
    with _each_pixel(job, call) as (k, index, lanes):
        best = k.variable(k.literal(-math.inf, accumulator(x.dtype), lanes))
        choice = k.variable(k.literal(0, choices.dtype, lanes))
        with k.loop(window.taps) as turn:
            tap = window.taps - 1 - turn  # backwards, so that of equals the first is kept
            pixel, inside = _read_by(k, window, index[:-1], tap, x.shape[1:-1])
            with k.provided(inside):
                value = k.read(x, (*pixel, index[-1]), None, lanes)
                wins = (value >= k.get(best)) | value.ne(value)
                k.set(best, k.select(wins, value, k.get(best)))
                k.set(choice, k.select(wins, k.index(tap).convert(choices.dtype), k.get(choice)))
        k.write(y, index, k.get(best))
        k.write(choices, index, k.get(choice))


def sum_windows(job: Job, call: Call) -> None:
    """`sum_pool`, or its transpose `unpool`."""
    (x, *choices), (y,), window = call.operands, call.results, call.node.params["window"]
    transposed = call.node.primitive is unpool
    with _each_pixel(job, call) as (k, index, lanes):
        total = k.variable(k.literal(0, accumulator(x.dtype), lanes))
        with k.loop(window.taps) as tap:
            link = _reader_of if transposed else _read_by
            pixel, mask = link(k, window, index[:-1], tap, x.shape[1:-1])
            other = (*pixel, index[-1])
            value = k.read(x, other, mask, lanes)
            for view in choices:
                choice = k.read(view, other if transposed else index, mask, lanes)
                value = k.select(choice.eq(k.index(tap).convert(view.dtype)), value, 0)
            k.set(total, k.get(total) + value)
        k.write(y, index, k.get(total))
