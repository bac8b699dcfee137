"""Copies between whole images and a task's scratch memory.

They take care of padding, edges, ragged channels and layout, so that the methods see none of
those, and of the pooling that is fused on either side of a convolution.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from rabbet.backends.cpu.codegen.kernel import Kernel, digits, unrolled
from rabbet.backends.cpu.convolution.method import Method, dot, loops
from rabbet.backends.cpu.convolution.pooling import contest, inside_all, within
from rabbet.backends.cpu.gemm.epilogue import Epilogue
from rabbet.backends.cpu.gemm.packing import (
    Panels,
    converted,
    interleaved,
    load_run,
    pack_transposed,
)
from rabbet.base.dtypes import int32, uint8
from rabbet.base.sizes import Dim, Shape, ceil_div, dense_strides, greatest, least, product
from rabbet.kernels import scalars
from rabbet.kernels.ir import Reg
from rabbet.schedule.buffers import StridedView


class Grid(NamedTuple):
    """Evenly spaced positions along each spatial axis."""

    starts: list[Dim]
    steps: list[int]

    def moved(self, corner: Sequence[Dim], index: Sequence[Dim]) -> list[Dim]:
        return [at + n * step for at, n, step in zip(corner, index, self.steps)]


class Images(NamedTuple):
    """Images of a channels-last `shape`, which are pooled over tiles of the shape `pool`."""

    shape: Shape
    pool: tuple[int, ...]
    planar: bool  # consecutive in memory along the last spatial axis
    views: Sequence[StridedView] = ()  # of those that are read: the values, and any choice

    @property
    def space(self) -> Shape:
        """As it is before pooling, less what pooling leaves out."""
        return tuple(n * size for n, size in zip(self.shape[1:-1], self.pool))


class Span(NamedTuple):
    """Channels."""

    start: Dim
    length: Dim


def _if_present(k: Kernel, present: Reg | None, length: Dim) -> Dim:
    return length if present is None else k.name(k.select(present, k.index(length), 0), length)


class Box(NamedTuple):
    """Results from `origin`, which counts lattices as images."""

    k: Kernel
    method: Method
    origin: Sequence[Dim]

    def _corner(self, number: Dim, grid: Grid) -> list[Dim]:
        """The position in the images of the first pixel of one of the box's lattices."""
        lattices = [axis.lattices for axis in self.method.problem.axes]
        number, count = self.origin[0] + number, product(lattices)
        firsts = digits(self.k, number % count, lattices)
        return [number // count, *(first + start for first, start in zip(firsts, grid.starts))]

    @contextmanager
    def _pixels(
        self, counts: Sequence[int], grid: Grid, limits: Sequence[Dim]
    ) -> Iterator[tuple[list[Dim], list[Dim], Reg]]:
        """Loops that give each pixel's index, its position in the images, and if it is in them.

        Images that share a lane count as one.
        """
        k, limits = self.k, [ceil_div(limits[0], self.method.problem.lane_images), *limits[1:]]
        with loops(k, counts) as index:
            image, *corner = self._corner(index[0], grid)
            position = [image, *grid.moved(corner, index[1:])]
            inside = inside_all(k, position, limits)
            yield index, [k.name(k.index(n)) for n in position], inside

    @contextmanager
    def _results(
        self, counts: Sequence[int], grid: Grid, limits: Sequence[Dim]
    ) -> Iterator[tuple[list[Dim], list[Dim]]]:
        """Loops that give the index and the position of each result that is in the images."""
        k, lattices = self.k, product(axis.lattices for axis in self.method.problem.axes)
        with k.loop(least(counts[0], limits[0] * lattices - self.origin[0])) as number:
            image, *corner = self._corner(number, grid)
            sides = zip(counts[1:], limits[1:], corner, grid.steps)
            present = [least(n, ceil_div(end - at, step)) for n, end, at, step in sides]
            with loops(k, present) as index:
                yield [number, *index], [image, *grid.moved(corner, index)]

    def _result_grid(self, pool: Sequence[int]) -> Grid:
        steps = [axis.lattices for axis in self.method.problem.axes]
        starts = [n // size * step for n, size, step in zip(self.origin[1:], pool, steps)]
        return Grid(starts, steps)

    def load_patch(self, source: Images, span: Span) -> Reg:
        method, axes = self.method, self.method.problem.axes
        firsts = zip(axes, self.origin[1:])
        starts = [a.low + first // len(a.phases) * a.stride * a.step for a, first in firsts]
        grid = Grid(starts, [axis.step for axis in axes])
        shape = *method.extents, method.channels
        if method.problem.planar:
            return self._planes(source.views[0], span, shape, grid)
        return self._load(source, span, shape, grid, method.strides)

    def load_results(self, source: Images, span: Span) -> Reg:
        method, grid = self.method, self._result_grid([1] * len(source.pool))
        return self._load(source, span, (*method.box, method.width), grid, method.cells)

    def _load(
        self, source: Images, span: Span, shape: Sequence[int], grid: Grid, strides: Sequence[int]
    ) -> Reg:
        """A channels-last copy, with zeros for the pixels that are not in the images."""
        k, method = self.k, self.method
        pixels, pitch = product(shape[:-1]), strides[len(shape) - 2]
        lanes, target = min(method.lanes, pitch), method.memory(k, (pixels + method.lanes) * pitch)
        terms = method.problem.lane_channels
        if source.planar:
            with k.loop(shape[-1], step=lanes) as done:
                run = Span(span.start + done * terms, greatest(0, span.length - done * terms))
                planes = self._planes(source.views[0], run, (*shape[:-1], lanes), grid)
                panel = Panels(method.at(k, target, done), pitch)
                pack_transposed(k, method.dtype, planes, pixels, (pixels, lanes), panel)
            return target
        zero, limits = k.literal(0, method.dtype, lanes), (source.shape[0], *source.space)

        with self._pixels(shape[:-1], grid, limits) as (index, (image, *position), inside):
            cell = method.at(k, target, dot(index, strides))
            pixel = *(n // size for n, size in zip(position, source.pool)), span.start
            # Addresses that are made outside a branch can leave the loops.
            lines = [
                (
                    [k.at(view, n, *pixel) for view in source.views],
                    _if_present(k, present, span.length),
                )
                for n, present in self._lane_images(image, source.shape[0])
            ]
            taps = [n % size for n, size in zip(position, source.pool)]
            tap, dtype = dot(taps, dense_strides(source.pool)), source.views[0].dtype
            number = k.index(tap).convert(int32) if source.views[1:] else 0
            with k.when(inside):
                for channel in unrolled(k, shape[-1], lanes):
                    first, count, rows = channel * terms, lanes * terms, []
                    for (values, *choices), length in lines:
                        value = load_run(k, k.target, values, first, dtype, count, length - first)
                        for pointer in choices:
                            mask = k.first_lanes(length - first, count)
                            chosen = k.load(pointer, first, uint8, count, mask)
                            value = k.select(chosen.convert(int32).eq(number), value, 0)
                        rows.append(converted(value, dtype, method.problem.format.a))
                    k.store(cell, first, interleaved(rows))
            with k.otherwise():
                for channel in unrolled(k, shape[-1], lanes):
                    k.store(cell, channel, zero)
        return target

    def _lane_images(self, number: Dim, images: Dim) -> Iterator[tuple[Dim, Reg | None]]:
        """Those that share a lane, and unless the first vouches for it, whether each exists."""
        k, count = self.k, self.method.problem.lane_images
        for n in range(count):
            certain = n == 0 or images % count == 0
            yield (
                number * count + n,
                None if certain else k.index(number * count + n) < k.index(images),
            )

    def _planes(self, view: StridedView, span: Span, shape: Sequence[int], grid: Grid) -> Reg:
        """A dense copy that has its channels first. Vectors run along the last spatial axis."""
        k, method, lanes, first = self.k, self.method, self.method.lanes, grid.starts[-1]
        (*counts, length, channels), (*limits, size, _) = shape, view.shape
        strides = dense_strides((channels, *counts, length))
        planes = method.memory(k, product(shape) + lanes)
        with k.loop(channels) as channel, self._pixels(counts, grid, limits) as (index, at, inside):
            stop, terms = greatest(0, least(size, first + length)), method.problem.lane_channels
            lines = [
                (
                    image,
                    n,
                    inside_all(k, [n], [span.length])
                    & (inside if present is None else inside & present),
                )
                for image, present in self._lane_images(at[0], limits[0])
                for n in (channel * terms + term for term in range(terms))
            ]
            for done in unrolled(k, length, lanes):
                mask, rows = within(k, k.lane_numbers(lanes) + k.index(first + done), stop), []
                for image, n, exists in lines:
                    line = k.at(view, image, *at[1:], first + done, span.start + n)
                    value = k.load(line, 0, scalars.stored_as(view.dtype), lanes, mask & exists)
                    rows.append(converted(value, view.dtype, method.problem.format.a))
                k.store(planes, dot([channel, *index, done], strides), interleaved(rows))
        return planes

    def store_planes(self, results: Reg, span: Span, target: Images, epilogue: Epilogue) -> None:
        """Transpose the results, and pass each line of a plane through the epilogue."""
        k, method, grid = self.k, self.method, self._result_grid(target.pool)
        lanes, plane, first = method.lanes, method.pitch(method.pixels), grid.starts[-1]
        (*counts, length), (*limits, size, _) = method.box, target.shape
        planes, strides = method.memory(k, (plane + 1) * lanes), dense_strides(method.box)
        with k.loop(span.length, step=lanes) as done:
            source, shape = method.at(k, results, done), (lanes, method.pixels)
            pack_transposed(k, method.dtype, source, method.width, shape, Panels(planes, plane))
            with (
                k.loop(least(lanes, span.length - done)) as channel,
                self._results(counts, grid, limits) as (index, (image, *position)),
            ):
                line = method.at(k, planes, channel * plane + dot(index, strides))
                epilogue.row(
                    [image, span.start + done + channel, *position, first],
                    length if size % length == 0 else least(length, size - first),
                    lambda n: [k.load(line, n, method.dtype, epilogue.lanes)],
                )

    def store_pixels(self, results: Reg, span: Span, target: Images, epilogue: Epilogue) -> None:
        """Pass each pixel's channels through the epilogue: a tile's maxima and their choice."""
        k, method, pool, lanes = self.k, self.method, (1, *target.pool), epilogue.lanes
        taps = [dot(tap, method.cells) for tap in itertools.product(*map(range, pool))]
        counts, grid = [n // size for n, size in zip(method.box, pool)], self._result_grid(pool[1:])

        def pooled(cell: Reg, n: Dim) -> list[Reg]:
            value = k.load(cell, taps[-1] + n, method.dtype, lanes)
            choice = k.literal(len(taps) - 1, int32, lanes)
            for tap in reversed(range(len(taps) - 1)):
                other = k.load(cell, taps[tap] + n, method.dtype, lanes)
                value, choice = contest(k, value, choice, other, tap)
            return [value, choice.convert(uint8)]

        with self._results(counts, grid, target.shape[:-1]) as (index, position):
            cell = method.at(k, results, dot([n * m for n, m in zip(index, pool)], method.cells))
            epilogue.row([*position, span.start], span.length, partial(pooled, cell))
