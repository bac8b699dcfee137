"""Copies between whole images and a task's scratch memory.

They take care of padding, edges, ragged channels and layout, so that the methods see none of
those, and they do the work that is fused on either side of a convolution.
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from rabbet.backends.cpu.convolution.method import Method, digits, dot, loops
from rabbet.backends.cpu.convolution.pooling import contest, inside_all, within
from rabbet.backends.cpu.kernel import Kernel
from rabbet.base.dtypes import int32, uint8
from rabbet.base.sizes import Dim, Shape, dense_strides, product
from rabbet.kernels.ir import Reg
from rabbet.passes.places import Place

_MOST_UNROLLED = 8  # vectors


class Images(NamedTuple):
    """Channels-last images. With a `choice` they are pooled, over tiles of the shape `pool`."""

    place: Place
    pool: tuple[int, ...]
    choice: Place | None = None
    planar: bool = False  # consecutive in memory along the last spatial axis

    @property
    def space(self) -> Shape:
        """As it is before pooling, less what pooling leaves out."""
        return tuple(n * size for n, size in zip(self.place.shape[1:-1], self.pool))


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
        self, counts: Sequence[int], starts: Sequence[Dim], steps: Sequence[int], limits: Shape
    ) -> Iterator[tuple[list[Dim], list[Any], Reg]]:
        """Loops that give each pixel's index, its position in the images, and if it is in them."""
        k, lattices = self.k, [axis.lattices for axis in self.method.problem.axes]
        with loops(k, counts) as index:
            number = self.origin[0] + index[0]
            image, lattice = number // product(lattices), number % product(lattices)
            offsets = zip(digits(k, lattice, lattices), starts, index[1:], steps)
            position = [image, *(first + start + n * step for first, start, n, step in offsets)]
            inside = inside_all(k, position, limits)
            yield index, [k.name(k.index(n)) for n in position], inside

    def _patch_starts(self) -> list[Dim]:
        return [
            axis.low + first // len(axis.phases) * axis.stride * axis.step
            for axis, first in zip(self.method.problem.axes, self.origin[1:])
        ]

    def _result_grid(self, pool: Sequence[int]) -> tuple[list[Dim], list[int]]:
        steps = [axis.lattices for axis in self.method.problem.axes]
        return [n // size * step for n, size, step in zip(self.origin[1:], pool, steps)], steps

    def load_patch(self, source: Images, span: Span) -> Reg:
        method = self.method
        patch = method.memory(self.k, method.patch_size)
        if method.problem.planar:
            self._load_planes(source.place, span, patch)
        else:
            grid = self._patch_starts(), [axis.step for axis in method.problem.axes]
            self._load(
                source, span, (*method.extents, method.channels), grid, patch, method.strides
            )
        return patch

    def load_results(self, source: Images, span: Span, results: Reg) -> None:
        method, grid = self.method, self._result_grid([1] * len(source.pool))
        self._load(source, span, (*method.box, method.width), grid, results, method.cells)

    def _load(
        self, source: Images, span: Span, shape: Any, grid: Any, target: Reg, strides: Any
    ) -> None:
        k, method, place = self.k, self.method, source.place
        lanes = min(method.lanes, method.pitch(shape[-1]))
        zero, limits = k.literal(0, method.dtype, lanes), (place.shape[0], *source.space)

        def channels() -> Iterator[Dim]:
            if shape[-1] <= _MOST_UNROLLED * lanes:
                yield from range(0, shape[-1], lanes)
            else:
                with k.loop(shape[-1], step=lanes) as channel:
                    yield channel

        with self._pixels(shape[:-1], *grid, limits) as (index, (image, *position), inside):
            cell = method.at(k, target, dot(index, strides))
            pixel = image, *(n // size for n, size in zip(position, source.pool)), span.start
            with k.when(inside):
                taps = [n % size for n, size in zip(position, source.pool)]
                tap = k.index(dot(taps, dense_strides(source.pool))).convert(int32)
                for channel in channels():
                    mask = k.first_lanes(span.length - channel, lanes)
                    value = k.load(k.at(place, *pixel), channel, method.dtype, lanes, mask)
                    if source.choice is not None:
                        chosen = k.load(k.at(source.choice, *pixel), channel, uint8, lanes, mask)
                        value = k.select(chosen.convert(int32).eq(tap), value, 0)
                    k.store(cell, channel, value)
            with k.otherwise():
                for channel in channels():
                    k.store(cell, channel, zero)

    def _load_planes(self, place: Place, span: Span, patch: Reg) -> None:
        """Vectors run along the last spatial axis."""
        k, method, starts = self.k, self.method, self._patch_starts()
        lanes, (*counts, length), (*limits, size, _) = method.lanes, method.extents, place.shape
        with k.loop(method.depth) as channel, k.loop(length, step=lanes) as done:
            mask = within(k, k.lane_numbers(lanes) + k.index(starts[-1] + done), size)
            with self._pixels(counts, starts, [1] * len(starts), limits) as (index, at, inside):
                line = k.at(place, *at, starts[-1] + done, span.start + channel)
                inside = inside & (k.index(channel) < k.index(span.length))
                value = k.load(line, 0, method.dtype, lanes, mask & inside)
                k.store(patch, dot([*index, done, channel], method.strides), value)

    def store_results(
        self, results: Reg, span: Span, target: Images, bias: Place | None, relu: bool
    ) -> None:
        """Store max_pool(relu(results + bias)), or the parts of that which are asked for."""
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
        with self._pixels(counts, *grid, place.shape[:-1]) as (index, at, inside), k.when(inside):
            cell = method.at(k, results, dot([n * m for n, m in zip(index, pool)], method.cells))
            for n, mask in masks.items():
                value = k.load(cell, taps[-1] + n, dtype, lanes)
                choice = k.literal(len(taps) - 1, int32, lanes)
                for tap in reversed(range(len(taps) - 1)):
                    other = k.load(cell, taps[tap] + n, dtype, lanes)
                    value, choice = contest(k, value, choice, other, tap)
                if biases:
                    value = value + biases[n]
                if relu:
                    value, choice = k.select(value <= 0, 0, value), k.select(value <= 0, 0, choice)
                k.store(k.at(place, *at, span.start), n, value, mask)
                if target.choice is not None:
                    k.store(k.at(target.choice, *at, span.start), n, choice.convert(uint8), mask)
