"""The direct method: a matrix product whose left operand is read from the patch through tables.

Element (pixel, tap and channel) lies at the sum of two tables' entries, so any rank, stride,
dilation and layout is one flat loop. The filters' gradient is the same product, transposed.
"""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from rabbet.backends.cpu.codegen.kernel import Kernel, lanes_for
from rabbet.backends.cpu.codegen.shuffles import across_each
from rabbet.backends.cpu.convolution.geometry import Problem
from rabbet.backends.cpu.convolution.method import Load, Method, Operands, Store, Work, dot
from rabbet.backends.cpu.gemm.blocking import prepacked_bytes
from rabbet.backends.cpu.gemm.microkernel import MOST_ROWS, Matrix, MicroKernel, Tile, most_rows
from rabbet.base.dtypes import int64
from rabbet.base.sizes import Dim, ceil_div, dense_strides, least, product
from rabbet.kernels.ir import Reg


def _entry(k: Kernel, numbers: Sequence[Any], index: Dim) -> Dim:
    """One of some numbers, none of them negative."""
    if isinstance(index, int):
        return int(numbers[index])
    return k.name(k.load(k.constants(numbers), index, int64, fixed=True))


def _grid(counts: Sequence[int], strides: Sequence[Any]) -> np.ndarray:
    return functools.reduce(np.add.outer, [np.arange(n) * s for n, s in zip(counts, strides)])


class Direct(Method):
    def __init__(self, problem: Problem, box: tuple[int, ...], depth: int, vectors: int) -> None:
        super().__init__(problem, box, depth, vectors)
        self.run, self.columns = self._step_shape()
        rows = min(MOST_ROWS, most_rows(problem.target, self.columns))
        self.points, self.tile = problem.taps, Tile(rows, self.columns)
        self.copies = depth if problem.depthwise and depth > 1 else 0
        self.phases = (1, *(len(axis.phases) for axis in problem.axes))
        self.counts = [n // phases for n, phases in zip(box, self.phases)]

    def _step_shape(self) -> tuple[int, int]:
        """The input channels that a step takes, and the columns of the register tile."""
        return 1, self.vectors

    def pitch(self, count: int) -> int:
        narrow = count < self.lanes and not self.problem.depthwise
        return lanes_for(count, self.lanes) if narrow else super().pitch(count)

    def work(self, gradient: bool) -> Work:
        steps, phases = self.points * self.depth // self.run, product(self.phases)
        rows, depth = (steps, self.pixels) if gradient else (self.pixels // phases, steps / phases)
        copied = self.copies * self.patch_size
        return Work(phases, rows, depth, prepared=copied / self.lanes, moved=0, memory=copied)

    def _taps(self) -> list[list[tuple[int, int]]]:
        """For each phase, its taps' numbers and their offsets in the patch."""
        axes = self.problem.axes
        strides = dense_strides(tuple(axis.size for axis in axes)), self.strides[1:]
        return [
            [tuple(map(dot, zip(*tap), strides)) for tap in itertools.product(*phase)]
            for phase in itertools.product(*(axis.phases for axis in axes))
        ]

    def _offsets(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each pixel's window starts, and where in a window each tap's channels are."""
        moves = [1, *(axis.stride for axis in self.problem.axes)]
        pixels = _grid(self.counts, [move * stride for move, stride in zip(moves, self.strides)])
        offsets = [offset for phase in self._taps() for _, offset in phase]
        apart = self.pitch(self.patch_size) if self.problem.depthwise else self.strides[-1]
        return pixels, np.add.outer(offsets, np.arange(0, self.depth, self.run) * apart)

    def _patch(self, start: Reg, rows: Reg, steps: Reg) -> Matrix:
        if self.problem.depthwise:
            return Matrix(start, rows, steps, by_vector=self.lanes, lanes=self.lanes)
        return Matrix(start, rows, steps, lanes=self.run)

    def _gradients(self, results: Reg) -> Matrix:
        return Matrix.of_vectors(results, self.lanes, by_step=self.width)

    def prepare(self, k: Kernel, patch: Reg) -> Reg:
        """Small groups get a copy for each of their inputs, which fills that group's lanes."""
        if not self.copies:
            return patch
        lanes, apart = self.lanes, self.pitch(self.patch_size)
        copies = self.memory(k, self.copies * apart)
        with k.loop(self.patch_size, step=lanes) as index:
            vector = k.load(patch, index, self.dtype, lanes)
            for n in range(self.copies):
                picks = [lane - lane % self.copies + n for lane in range(lanes)]
                k.store(copies, index + n * apart, k.shuffle(vector, vector, picks))
        return copies

    def apply(self, k: Kernel, operands: Operands, far: bool) -> None:
        source, filters, results, queue = operands
        pixels, terms = self._offsets()
        lengths = [len(phase) * self.depth // self.run for phase in self._taps()]
        length, spacing = self.run * self.width, self.columns * self.lanes
        strides = dense_strides((*self.box, spacing))[:-1]
        cells = _grid(self.counts, [n * m for n, m in zip(strides, self.phases)])
        # So many steps' filters stay in the cache while all pixels pass over them.
        target = self.problem.target
        nbytes = prepacked_bytes(target) if self.problem.prepacked else target.cache_bytes // 8
        room = nbytes // (spacing * self.itemsize)
        parts = ceil_div(max(lengths), room)
        most, bounds = ceil_div(max(lengths), parts), [0, *itertools.accumulate(lengths)]
        with k.loop(len(lengths)) as phase, k.loop(parts) as part:
            start = _entry(k, bounds, phase) + part * most
            corner = self.at(k, results, _entry(k, list(_grid(self.phases, strides).flat), phase))
            a = self._patch(source, k.constants(pixels), k.constants(terms, start))
            b = Matrix.of_vectors(self.at(k, filters, start * length), self.lanes, by_step=length)
            by_row = k.constants(cells) if lengths[1:] else spacing
            c = Matrix.of_vectors(corner, self.lanes, by_row)
            steps = least(most, _entry(k, bounds, phase + 1) - start)
            call = MicroKernel(self.dtype, self.tile, a, b, c, steps, adds=part, queue=queue)
            next_b = self.at(k, filters, (start + most) * length) if far else None
            self.multiply(k, pixels.size, call, next_b)

    def accumulate(self, k: Kernel, operands: Operands, adds: Dim) -> None:
        source, sums, results, queue = operands
        pixels, terms = self._offsets()
        a = self._patch(source, k.constants(terms), k.constants(pixels))
        b = self._gradients(results)
        c = Matrix.of_vectors(sums, self.lanes, by_row=self.run * self.width)
        call = MicroKernel(self.dtype, self.tile, a, b, c, self.pixels, adds=adds, queue=queue)
        self.multiply(k, terms.size, call)

    def to_points(self, k: Kernel, load: Load, store: Store) -> None:
        order = [tap for phase in self._taps() for tap, _ in phase]
        with k.loop(self.points) as point:
            store(point, load(_entry(k, order, point)))

    def to_taps(self, k: Kernel, load: Load, store: Store) -> None:
        with k.loop(self.points) as point:
            store(point, load(point))


class Narrow(Direct):
    """For few output channels. Vectors run along the input channels, and are summed at the end.

    The filters are in squares of (output, input) channels, with a vector's lanes to a side.
    """

    def _step_shape(self) -> tuple[int, int]:
        return self.lanes, self.problem.outputs

    @staticmethod
    def suits(problem: Problem) -> bool:
        few = 2 * problem.outputs <= problem.lanes and not (problem.depthwise or problem.planar)
        return few and problem.inputs % problem.lanes == 0

    def work(self, gradient: bool) -> Work:
        moved = self.pixels * self.columns * (not gradient)
        return super().work(gradient)._replace(moved=2 * moved, memory=moved * self.lanes)

    def filter_index(self, k: Kernel, point: Dim, channel: Dim, column: Dim) -> Dim | Reg:
        square, lane = channel // self.lanes * self.lanes * self.width, channel % self.lanes
        return k.index(point * self.plane + square + lane) + k.lane_numbers(self.lanes) * self.lanes

    def _gradients(self, results: Reg) -> Matrix:
        return Matrix.of_vectors(results, 1, by_step=self.width)

    def apply(self, k: Kernel, operands: Operands, far: bool) -> None:
        spacing = self.columns * self.lanes
        sums = self.memory(k, self.pixels * spacing)
        super().apply(k, operands._replace(results=sums), far=False)
        with k.loop(self.pixels) as pixel:
            starts = range(0, spacing, self.lanes)
            vectors = [k.load(sums, pixel * spacing + n, self.dtype, self.lanes) for n in starts]
            vectors += vectors[-1:] * ((1 << (self.columns - 1).bit_length()) - self.columns)
            totals = across_each(k, vectors, operator.add)
            k.store(operands.results, pixel * self.width, totals)
