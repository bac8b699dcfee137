"""The direct method: a matrix product whose left operand is read from the patch through tables.

Element (pixel, tap and channel) lies at the sum of two tables' entries, so any rank, stride,
dilation and layout is one flat loop. The filters' gradient is the same product, transposed.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rabbet.backends.cpu.convolution.geometry import Problem
from rabbet.backends.cpu.convolution.method import Load, Method, Store, dot, most_rows
from rabbet.backends.cpu.kernel import Kernel, lanes_for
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

    @functools.cache
    def entry(index: Dim) -> Dim:
        if isinstance(index, int):
            return int(data[index])
        return k.name(k.load(k.pointer(storage), index, int64, fixed=True))

    return entry


def _grid(counts: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    return functools.reduce(np.add.outer, [np.arange(n) * s for n, s in zip(counts, strides)])


class Direct(Method):
    def __init__(self, problem: Problem, box: tuple[int, ...], depth: int, vectors: int) -> None:
        super().__init__(problem, box, depth, vectors)
        self.points, self.rows = problem.taps, min(_MOST_ROWS, most_rows(problem.target, vectors))
        self.phases = (1, *(len(axis.phases) for axis in problem.axes))
        self.counts = [n // phases for n, phases in zip(box, self.phases)]

    def pitch(self, count: int) -> int:
        narrow = count < self.lanes and not self.problem.depthwise
        return lanes_for(count, self.lanes) if narrow else super().pitch(count)

    def cycles(self, gradient: bool) -> tuple[float, float, float, int]:
        steps, phases = self.points * self.depth, product(self.phases)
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
        terms = np.add.outer(offsets, np.arange(self.depth) * self.strides[-1])
        return _table(k, pixels), _table(k, terms)

    def _element(self, k: Kernel, patch: Reg, row: Dim, step: Dim) -> list[Reg]:
        start, lanes = self.at(k, patch, row), self.lanes
        if self.problem.depthwise:
            return [k.load(start, step + n, self.dtype, lanes) for n in range(0, self.width, lanes)]
        return [k.load(start, step, self.dtype)] * self.vectors

    def prepare(self, k: Kernel, patch: Reg) -> Reg:
        return patch

    def apply(self, k: Kernel, source: Reg, filters: Reg, results: Reg, far: bool) -> None:
        pixels, terms = self._tables(k)
        lengths = [len(phase) * self.depth for phase in self._taps()]
        bounds = _table(k, np.cumsum([0, *lengths]))
        corners = _table(k, _grid(self.phases, self.cells))
        cells = _table(k, _grid(self.counts, np.multiply(self.cells, self.phases).tolist()))
        # So many steps' filters stay in the cache while all pixels pass over them.
        room = self.problem.target.cache_bytes // 8 // (self.width * self.itemsize)
        parts = ceil_div(max(lengths), room)
        most = ceil_div(max(lengths), parts)
        with k.loop(len(lengths)) as phase, k.loop(parts) as part:
            start = bounds(phase) + part * most
            left = bounds(phase + 1) - start
            steps = most if {*lengths} == {parts * most} else least(most, left)

            def cell(row: Dim) -> Reg:
                place = corners(phase) + cells(row) if len(lengths) > 1 else row * self.width
                return self.at(k, results, place)

            self.multiply(
                k,
                (product(self.counts), steps),
                lambda row, step: self._element(k, source, pixels(row), terms(start + step)),
                self.at(k, filters, start * self.width),
                cell,
                k.index(part) > 0 if parts > 1 else None,
                most * self.width * far,
            )

    def accumulate(self, k: Kernel, source: Reg, results: Reg, sums: Reg, adds: Reg | None) -> None:
        pixels, terms = self._tables(k)
        self.multiply(
            k,
            (self.points * self.depth, self.pixels),
            lambda row, step: self._element(k, source, terms(row), pixels(step)),
            results,
            lambda row: self.at(k, sums, row * self.width),
            adds,
        )

    def to_points(self, k: Kernel, load: Load, store: Store) -> None:
        order = _table(k, [tap for phase in self._taps() for tap, _ in phase])
        with k.loop(self.points) as point:
            store(point, load(order(point)))

    def to_taps(self, k: Kernel, load: Load, store: Store) -> None:
        with k.loop(self.points) as point:
            store(point, load(point))
