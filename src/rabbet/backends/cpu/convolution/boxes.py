"""Copies between whole images and a task's scratch memory.

They take care of padding, edges, ragged channels and layout, so that the methods see none of
those, and they do the work that is fused on either side of a convolution.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from rabbet.backends.cpu.codegen.kernel import Kernel, digits
from rabbet.backends.cpu.convolution.method import Method, dot, loops
from rabbet.backends.cpu.convolution.pooling import contest, inside_all, within
from rabbet.base.dtypes import int32, uint8
from rabbet.base.sizes import Dim, Shape, dense_strides, greatest, least, product
from rabbet.kernels.ir import Reg
from rabbet.schedule.buffers import StridedView

_MOST_UNROLLED = 8  # vectors
Grid = tuple[list[Dim], list[int]]  # along each spatial axis, the first position and the step


def _runs(k: Kernel, count: int, lanes: int) -> Iterator[Dim]:
    if count <= _MOST_UNROLLED * lanes:
        yield from range(0, count, lanes)
    else:
        with k.loop(count, step=lanes) as done:
            yield done


class Images(NamedTuple):
    """Channels-last images. With a `choice` they are pooled, over tiles of the shape `pool`."""

    place: StridedView
    pool: tuple[int, ...]
    choice: StridedView | None = None
    planar: bool = False  # consecutive in memory along the last spatial axis

    @property
    def space(self) -> Shape:
        """As it is before pooling, less what pooling leaves out."""
        return tuple(n * size for n, size in zip(self.place.shape[1:-1], self.pool))

    def pointers(self, k: Kernel, index: Sequence[Dim]) -> tuple[Reg, list[Reg]]:
        """To an element, and to its choice if it has one."""
        return k.at(self.place, *index), [k.at(self.choice, *index)] if self.choice else []


class Span(NamedTuple):
    """Channels."""

    start: Dim
    length: Dim


class Box(NamedTuple):
    """Results from `origin`, which counts lattices as images."""

    k: Kernel
    method: Method
    origin: Sequence[Dim]

    @contextmanager
    def _pixels(
        self, counts: Sequence[int], grid: Grid, limits: Sequence[Dim]
    ) -> Iterator[tuple[list[Dim], list[Any], Reg]]:
        """Loops that give each pixel's index, its position in the images, and if it is in them."""
        k, lattices = self.k, [axis.lattices for axis in self.method.problem.axes]
        with loops(k, counts) as index:
            number = self.origin[0] + index[0]
            image, lattice = number // product(lattices), number % product(lattices)
            offsets = zip(digits(k, lattice, lattices), *grid, index[1:])
            position = [image, *(first + start + n * step for first, start, step, n in offsets)]
            inside = inside_all(k, position, limits)
            yield index, [k.name(k.index(n)) for n in position], inside

    def _patch_starts(self) -> list[Dim]:
        return [
            axis.low + first // len(axis.phases) * axis.stride * axis.step
            for axis, first in zip(self.method.problem.axes, self.origin[1:])
        ]

    def _result_grid(self, pool: Sequence[int]) -> Grid:
        steps = [axis.lattices for axis in self.method.problem.axes]
        return [n // size * step for n, size, step in zip(self.origin[1:], pool, steps)], steps

    def load_patch(self, source: Images, span: Span) -> Reg:
        method = self.method
        grid = self._patch_starts(), [axis.step for axis in method.problem.axes]
        shape = *method.extents, method.channels
        if method.problem.planar:
            return self._planes(source.place, span, shape, grid)
        return self._load(source, span, shape, grid, method.strides)

    def load_results(self, source: Images, span: Span) -> Reg:
        method, grid = self.method, self._result_grid([1] * len(source.pool))
        return self._load(source, span, (*method.box, method.width), grid, method.cells)

    def _load(self, source: Images, span: Span, shape: Any, grid: Grid, strides: Any) -> Reg:
        """A channels-last copy, with zeros for the pixels that are not in the images."""
        k, method, place = self.k, self.method, source.place
        pixels, pitch = product(shape[:-1]), strides[len(shape) - 2]
        lanes, target = min(method.lanes, pitch), method.memory(k, (pixels + method.lanes) * pitch)
        if source.planar:
            with k.loop(shape[-1], step=lanes) as done:
                run = Span(span.start + done, greatest(0, span.length - done))
                planes = self._planes(place, run, (*shape[:-1], lanes), grid)
                method.transpose(
                    k, planes, pixels, (pixels, lanes), method.at(k, target, done), pitch
                )
            return target
        zero, limits = k.literal(0, method.dtype, lanes), (place.shape[0], *source.space)

        with self._pixels(shape[:-1], grid, limits) as (index, (image, *position), inside):
            cell = method.at(k, target, dot(index, strides))
            pixel = image, *(n // size for n, size in zip(position, source.pool)), span.start
            # Addresses that are made outside a branch can leave the loops.
            values, choices = source.pointers(k, pixel)
            taps = [n % size for n, size in zip(position, source.pool)]
            tap = k.index(dot(taps, dense_strides(source.pool))).convert(int32) if choices else 0
            with k.when(inside):
                for channel in _runs(k, shape[-1], lanes):
                    mask = k.first_lanes(span.length - channel, lanes)
                    value = k.load(values, channel, method.dtype, lanes, mask)
                    for pointer in choices:
                        chosen = k.load(pointer, channel, uint8, lanes, mask)
                        value = k.select(chosen.convert(int32).eq(tap), value, 0)
                    k.store(cell, channel, value)
            with k.otherwise():
                for channel in _runs(k, shape[-1], lanes):
                    k.store(cell, channel, zero)
        return target

    def _lines(
        self, place: StridedView, span: Span, shape: Any, grid: Grid
    ) -> Iterator[tuple[Dim, Dim, Reg, Reg]]:
        """Loops over vectors along the last spatial axis. They give the channel, the index in a
        dense copy that has its channels first, a pointer into the images, and the lanes in them.
        """
        k, lanes, starts = self.k, self.method.lanes, grid[0]
        (*counts, length, channels), (*limits, size, _) = shape, place.shape
        strides = dense_strides((channels, *counts, length))
        with (
            k.loop(channels) as channel,
            self._pixels(counts, grid, limits) as (index, at, inside),
        ):
            inside = inside & inside_all(k, [channel], [span.length])
            stop = greatest(0, least(size, starts[-1] + length))
            for done in _runs(k, length, lanes):
                columns = k.lane_numbers(lanes) + k.index(starts[-1] + done)
                line = k.at(place, *at, starts[-1] + done, span.start + channel)
                yield (
                    channel,
                    dot([channel, *index, done], strides),
                    line,
                    within(k, columns, stop) & inside,
                )

    def _planes(self, place: StridedView, span: Span, shape: Any, grid: Grid) -> Reg:
        k, method = self.k, self.method
        planes = method.memory(k, product(shape) + method.lanes)
        for _, index, line, mask in self._lines(place, span, shape, grid):
            k.store(planes, index, k.load(line, 0, method.dtype, method.lanes, mask))
        return planes

    def _store_planes(
        self, results: Reg, span: Span, place: StridedView, bias: StridedView | None, relu: bool
    ) -> None:
        k, method, grid = self.k, self.method, self._result_grid([1] * len(self.origin))
        lanes, plane = method.lanes, method.pitch(method.pixels)
        planes = method.memory(k, (plane + 1) * lanes)
        with k.loop(span.length, step=lanes) as done:
            run = Span(span.start + done, least(lanes, span.length - done))
            source = method.at(k, results, done)
            method.transpose(k, source, method.width, (lanes, method.pixels), planes, plane)
            for channel, index, line, mask in self._lines(
                place, run, (*method.box, run.length), grid
            ):
                value = k.load(
                    planes, index + channel * (plane - method.pixels), method.dtype, lanes
                )
                if bias is not None:
                    value = value + k.load(k.at(bias, run.start), channel, method.dtype, fixed=True)
                k.store(line, 0, k.select(value <= 0, 0, value) if relu else value, mask)

    def store_results(
        self, results: Reg, span: Span, target: Images, bias: StridedView | None, relu: bool
    ) -> None:
        """Store max_pool(relu(results + bias)), or the parts of that which are asked for."""
        if target.planar:
            self._store_planes(results, span, target.place, bias, relu)
            return
        k, method, pool, place = self.k, self.method, (1, *target.pool), target.place
        dtype, lanes = method.dtype, method.lanes
        masks = {n: k.first_lanes(span.length - n, lanes) for n in range(0, method.width, lanes)}
        biases = {
            n: k.load(k.at(bias, span.start), n, dtype, lanes, mask)
            for n, mask in masks.items()
            if bias is not None
        }
        taps = [dot(tap, method.cells) for tap in itertools.product(*map(range, pool))]
        counts, grid = [n // size for n, size in zip(method.box, pool)], self._result_grid(pool[1:])

        def finished(cell: Reg, n: int) -> tuple[Reg, Reg]:
            value = k.load(cell, taps[-1] + n, dtype, lanes)
            choice = k.literal(len(taps) - 1, int32, lanes)
            for tap in reversed(range(len(taps) - 1)):
                other = k.load(cell, taps[tap] + n, dtype, lanes)
                value, choice = contest(k, value, choice, other, tap)
            if biases:
                value = value + biases[n]
            if relu:
                return k.select(value <= 0, 0, value), k.select(value <= 0, 0, choice)
            return value, choice

        with self._pixels(counts, grid, place.shape[:-1]) as (index, at, inside):
            cell = method.at(k, results, dot([n * m for n, m in zip(index, pool)], method.cells))
            values, choices = target.pointers(k, [*at, span.start])
            with k.when(inside):
                for n, mask in masks.items():
                    value, choice = finished(cell, n)
                    k.store(values, n, value, mask)
                    for pointer in choices:
                        k.store(pointer, n, choice.convert(uint8), mask)
