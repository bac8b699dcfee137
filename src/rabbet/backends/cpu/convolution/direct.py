"""The direct method: a matrix product whose left operand is read from the patch through tables.

Element (pixel, tap and channel) lies at the sum of two tables' entries, so any rank, stride,
dilation and layout is one flat loop. The filters' gradient is the same product, transposed.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rabbet.backends.cpu.convolution.geometry import Problem
from rabbet.backends.cpu.convolution.method import Load, Method, Store, dot
from rabbet.backends.cpu.kernel import Kernel, lanes_for
from rabbet.backends.cpu.tiles import across_each
from rabbet.base.dtypes import int64
from rabbet.base.sizes import Dim, ceil_div, dense_strides, least, product
from rabbet.graph.values import Literal, Type
from rabbet.kernels.ir import Reg
from rabbet.passes.places import Storage

_MOST_ROWS = 10  # each takes a general register for its address


def _table(k: Kernel, numbers: Any) -> Callable[[Dim], Dim]:
    """Look-up in a constant list of numbers, none of them negative."""
    data = np.asarray(numbers, int64).ravel()
    storage = Storage(Type(int64, data.shape), "constant", Literal(data))

    def entry(index: Dim) -> Dim:
        if isinstance(index, int):
            return int(data[index])
        return k.name(k.load(k.pointer(storage), index, int64, fixed=True))

    return entry


def _grid(counts: Sequence[int], strides: Sequence[Any]) -> np.ndarray:
    return functools.reduce(np.add.outer, [np.arange(n) * s for n, s in zip(counts, strides)])


class Direct(Method):
    run = 1  # input channels in a step

    def __init__(self, problem: Problem, box: tuple[int, ...], depth: int, vectors: int) -> None:
        super().__init__(problem, box, depth, vectors)
        self.points = problem.taps
        self.phases = (1, *(len(axis.phases) for axis in problem.axes))
        self.counts = [n // phases for n, phases in zip(box, self.phases)]

    @property
    def rows(self) -> int:
        return min(_MOST_ROWS, super().rows)

    def pitch(self, count: int) -> int:
        narrow = count < self.lanes and not self.problem.depthwise
        return lanes_for(count, self.lanes) if narrow else super().pitch(count)

    def cycles(self, gradient: bool) -> tuple[float, float, float, int]:
        steps, phases = self.points * self.depth // self.run, product(self.phases)
        if gradient:
            return 0, self.product_cycles(steps, self.pixels), 0, 0
        return 0, phases * self.product_cycles(self.pixels // phases, steps / phases), 0, 0

    def _taps(self) -> list[list[tuple[int, int]]]:
        """For each phase, its taps' numbers and their offsets in the patch."""
        axes = self.problem.axes
        strides = dense_strides(tuple(axis.size for axis in axes)), self.strides[1:]
        return [
            [tuple(map(dot, zip(*tap), strides)) for tap in itertools.product(*phase)]
            for phase in itertools.product(*(axis.phases for axis in axes))
        ]

    def _tables(self, k: Kernel) -> tuple[Callable[[Dim], Dim], ...]:
        """Where each pixel's window starts, and where in a window each tap's channels are."""
        moves = [1, *(axis.stride for axis in self.problem.axes)]
        pixels = _grid(self.counts, [move * stride for move, stride in zip(moves, self.strides)])
        offsets = [offset for phase in self._taps() for _, offset in phase]
        terms = np.add.outer(offsets, np.arange(0, self.depth, self.run) * self.strides[-1])
        return _table(k, pixels), _table(k, terms)

    def _element(self, k: Kernel, patch: Reg, row: Dim, step: Dim) -> list[Reg]:
        start = self.at(k, patch, row)
        if self.problem.depthwise:
            return self.vectors_at(k, start, step)
        return [k.load(start, step, self.dtype, self.run)] * self.columns

    def _gradients(self, k: Kernel, results: Reg, pixel: Dim) -> list[Reg]:
        return self.vectors_at(k, results, pixel * self.width)

    def prepare(self, k: Kernel, patch: Reg) -> Reg:
        return patch

    def apply(self, k: Kernel, source: Reg, filters: Reg, results: Reg, far: bool) -> None:
        pixels, terms = self._tables(k)
        lengths = [len(phase) * self.depth // self.run for phase in self._taps()]
        bounds = _table(k, np.cumsum([0, *lengths]))
        length, spacing = self.run * self.width, self.columns * self.lanes
        strides = dense_strides((*self.box, spacing))[:-1]
        corners = _table(k, _grid(self.phases, strides))
        cells = _table(k, _grid(self.counts, [n * m for n, m in zip(strides, self.phases)]))
        # So many steps' filters stay in the cache while all pixels pass over them.
        room = self.problem.target.cache_bytes // 8 // (spacing * self.itemsize)
        parts = ceil_div(max(lengths), room)
        most = ceil_div(max(lengths), parts)
        with k.loop(len(lengths)) as phase, k.loop(parts) as part:
            start = bounds(phase) + part * most
            left = bounds(phase + 1) - start
            steps = most if {*lengths} == {parts * most} else least(most, left)

            def cell(row: Dim) -> Reg:
                place = corners(phase) + cells(row) if len(lengths) > 1 else row * spacing
                return self.at(k, results, place)

            self.multiply(
                k,
                (product(self.counts), steps),
                lambda row, step: self._element(k, source, pixels(row), terms(start + step)),
                lambda step: self.vectors_at(k, filters, (start + step) * length),
                cell,
                k.index(part) > 0 if parts > 1 else None,
                self.at(k, filters, (start + most) * length) if far else None,
            )

    def accumulate(self, k: Kernel, source: Reg, results: Reg, sums: Reg, adds: Reg | None) -> None:
        pixels, terms = self._tables(k)
        self.multiply(
            k,
            (self.points * self.depth // self.run, self.pixels),
            lambda row, step: self._element(k, source, terms(row), pixels(step)),
            lambda step: self._gradients(k, results, step),
            lambda row: self.at(k, sums, row * self.run * self.width),
            adds,
        )

    def to_points(self, k: Kernel, load: Load, store: Store) -> None:
        order = _table(k, [tap for phase in self._taps() for tap, _ in phase])
        with k.loop(self.points) as point:
            store(point, load(order(point)))

    def to_taps(self, k: Kernel, load: Load, store: Store) -> None:
        with k.loop(self.points) as point:
            store(point, load(point))


class Narrow(Direct):
    """For few output channels. Vectors run along the input channels, and are summed at the end.

    The filters are in squares of (output, input) channels, with a vector's lanes to a side.
    """

    def __init__(self, problem: Problem, box: tuple[int, ...], depth: int, vectors: int) -> None:
        super().__init__(problem, box, depth, vectors)
        self.run, self.columns = self.lanes, problem.outputs

    @staticmethod
    def suits(problem: Problem) -> bool:
        few = 2 * problem.outputs <= problem.lanes and not (problem.depthwise or problem.planar)
        return few and problem.inputs % problem.lanes == 0

    def cycles(self, gradient: bool) -> tuple[float, float, float, int]:
        moved = self.pixels * self.columns * (not gradient)
        return 0, super().cycles(gradient)[1], 2 * moved, moved * self.lanes

    def filter_index(self, k: Kernel, point: Dim, channel: Dim, column: Dim) -> Dim | Reg:
        square, lane = channel // self.lanes * self.lanes * self.width, channel % self.lanes
        return k.index(point * self.plane + square + lane) + k.lane_numbers(self.lanes) * self.lanes

    def _gradients(self, k: Kernel, results: Reg, pixel: Dim) -> list[Reg]:
        return [k.load(results, pixel * self.width + n, self.dtype) for n in range(self.columns)]

    def apply(self, k: Kernel, source: Reg, filters: Reg, results: Reg, far: bool) -> None:
        spacing = self.columns * self.lanes
        sums = self.memory(k, self.pixels * spacing)
        super().apply(k, source, filters, sums, False)
        with k.loop(self.pixels) as pixel:
            vectors = self.vectors_at(k, sums, pixel * spacing)
            vectors += vectors[-1:] * ((1 << (self.columns - 1).bit_length()) - self.columns)
            totals = across_each(k, vectors, operator.add)
            k.store(results, pixel * self.width, totals)
