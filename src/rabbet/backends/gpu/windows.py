"""Convolution, as a product whose factors are read through a window, and pooling."""

import math
from collections.abc import Callable
from typing import Any

from rabbet.backends.gpu.kernel import Job, Kernel, both
from rabbet.backends.gpu.tiles import Factor, multiply
from rabbet.base.dtypes import accumulator
from rabbet.base.sizes import Dim, Shape, product, unravel
from rabbet.kernels.ir import Reg
from rabbet.passes.places import Place
from rabbet.passes.steps import Call
from rabbet.primitives.convolution import conv_input
from rabbet.primitives.pooling import unpool
from rabbet.primitives.windows import Window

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


def _patches(images: Place, pixels: Shape, channels: Dim, window: Window, link: Link) -> Factor:
    """Images as a matrix for each group: a row for each of `pixels`, of (tap, channel) terms."""

    def read(k: Kernel, group: Dim, pixel: Dim, term: Dim, mask: Reg | None) -> Reg:
        tap, channel = unravel(term, (window.taps, channels))
        index, inside = link(k, window, unravel(pixel, pixels), tap, images.shape[1:-1])
        return k.read(images, (*index, group * channels + channel), both(mask, inside))

    return Factor(read, True)


def convolve(job: Job, call: Call) -> None:
    """`conv`, or its transpose `conv_input`."""
    (x, w), (y,), params = call.operands, call.results, call.node.params
    window, groups, transposed = (
        params["window"],
        params["groups"],
        call.node.primitive is conv_input,
    )
    pixels, taken, made = y.shape[:-1], x.shape[-1] // groups, y.shape[-1] // groups

    def weight(k: Kernel, group: Dim, column: Dim, term: Dim, mask: Reg | None) -> Reg:
        tap, channel = unravel(term, (window.taps, taken))
        index = (
            (group * taken + channel, column) if transposed else (group * made + column, channel)
        )
        return k.read(w, (*index, *unravel(tap, window.size)), mask)

    def finish(k: Kernel, index: Shape, value: Reg) -> None:
        group, pixel, column = index
        k.write(y, (*unravel(pixel, pixels), group * made + column), value)

    patches = _patches(x, pixels, taken, window, _reader_of if transposed else _read_by)
    shape, factors = (groups, product(pixels), made), (patches, Factor(weight, not transposed))
    multiply(job, accumulator(x.dtype), shape, window.taps * taken, factors, finish)


def weight_gradient(job: Job, call: Call) -> None:
    (x, g), (w,), params = call.operands, call.results, call.node.params
    window, groups = params["window"], params["groups"]
    pixels, filters, channels = g.shape[:-1], w.shape[0] // groups, w.shape[1]
    patches = _patches(x, pixels, channels, window, _read_by).read

    def result(k: Kernel, group: Dim, filter: Dim, pixel: Dim, mask: Reg | None) -> Reg:
        return k.read(g, (*unravel(pixel, pixels), group * filters + filter), mask)

    def patch(k: Kernel, group: Dim, column: Dim, pixel: Dim, mask: Reg | None) -> Reg:
        return patches(k, group, pixel, column, mask)

    def finish(k: Kernel, index: Shape, value: Reg) -> None:
        group, filter, column = index
        *tap, channel = unravel(column, (*window.size, channels))
        k.write(w, (group * filters + filter, channel, *tap), value)

    shape, factors = (groups, filters, window.taps * channels), (result, patch)
    sides = [Factor(read, False) for read in factors]
    multiply(job, accumulator(x.dtype), shape, product(pixels), sides, finish)


def max_pool(job: Job, call: Call) -> None:
    (x,), (y, choices), window = call.operands, call.results, call.node.params["window"]
    with job.each("max_pool", product(y.shape)) as (k, flat):
        index = unravel(flat, y.shape)
        best = k.variable(k.literal(-math.inf, accumulator(x.dtype)))
        choice = k.variable(k.literal(0, choices.dtype))
        with k.loop(window.taps) as turn:
            tap = window.taps - 1 - turn  # backwards, so that of equals the first is kept
            pixel, inside = _read_by(k, window, index[:-1], tap, x.shape[1:-1])
            with k.provided(inside):
                value = k.read(x, (*pixel, index[-1]))
                with k.when((value >= k.get(best)) | value.ne(value)):
                    k.set(best, value)
                    k.set(choice, k.index(tap).convert(choices.dtype))
        k.write(y, index, k.get(best))
        k.write(choices, index, k.get(choice))


def sum_windows(job: Job, call: Call) -> None:
    """`sum_pool`, or its transpose `unpool`."""
    (x, *choices), (y,), window = call.operands, call.results, call.node.params["window"]
    transposed = call.node.primitive is unpool
    with job.each(call.node.primitive.name, product(y.shape)) as (k, flat):
        index = unravel(flat, y.shape)
        total = k.variable(k.literal(0, accumulator(x.dtype)))
        with k.loop(window.taps) as tap:
            link = _reader_of if transposed else _read_by
            pixel, mask = link(k, window, index[:-1], tap, x.shape[1:-1])
            other = (*pixel, index[-1])
            for place in choices:
                choice = k.read(place, other if transposed else index, mask)
                mask = both(mask, choice.eq(k.index(tap).convert(place.dtype)))
            k.set(total, k.get(total) + k.read(x, other, mask))
        k.write(y, index, k.get(total))
