"""Winograd's method: a tile of m results of r taps takes m + r - 1 products on each axis.

Data and filters are evaluated at that many points, multiplied point by point, as one matrix
product for each, and interpolated. The filters' gradient is the transpose of the same steps.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from rabbet.backends.cpu.codegen.kernel import Kernel
from rabbet.backends.cpu.convolution.geometry import Problem
from rabbet.backends.cpu.convolution.method import Load, Method, Operands, Store, Work, dot, loops
from rabbet.backends.cpu.gemm.microkernel import Matrix, MicroKernel, Tile, most_rows
from rabbet.backends.cpu.gemm.prefetch import LINE
from rabbet.backends.cpu.target import Target
from rabbet.base.dtypes import DType
from rabbet.base.sizes import Dim, dense_strides, product
from rabbet.kernels.builder import Builder
from rabbet.kernels.ir import Function, Reg
from rabbet.kernels.math.floats import fabs

# These, their negatives and infinity, and zero if the count is even. They round less than 1 and 2.
POINTS = {4: (1.0,), 5: (0.5, 1.25), 6: (0.625, 1.5)}
# A gradient below this many epsilons of the terms that it is summed from is taken for zero.
_NOISE = 4
Factors = Sequence[Sequence[float]]


class Matrices(NamedTuple):
    """A row for each point: infinity, any zero, then pairs whose odd columns differ in sign."""

    data: Factors
    filters: Factors
    results: Factors


@cache
def matrices(results: int, taps: int) -> Matrices:
    if taps == 1:
        return Matrices(*[((1.0,),)] * 3)
    count = results + taps - 1
    finite = [0.0] * (1 - count % 2) + [sign * p for p in POINTS[count] for sign in (1, -1)]
    data = [np.poly(finite)[::-1].tolist()]
    filters, powers = ([[0.0] * (length - 1) + [1.0]] for length in (taps, results))
    for p in finite:
        others = [q for q in finite if q != p]
        sign = -1 if p < 0 and count % 2 else 1
        data.append([*(sign * np.poly(others)[::-1]).tolist(), 0.0])
        filters.append([sign * p**n / math.prod(p - q for q in others) for n in range(taps)])
        powers.append([p**n for n in range(results)])
    return Matrices(*(tuple(map(tuple, rows)) for rows in (data, filters, powers)))


def _unpaired(matrix: Factors) -> int:
    return 2 - len(matrix) % 2


def _sum(k: Builder, factors: Sequence[float], values: Sequence[Reg]) -> Reg:
    terms = sorted((t for t in zip(factors, values) if t[0]), key=lambda term: term[0] != 1)
    total = terms[0][1] if terms[0][0] == 1 else terms[0][1] * terms[0][0]
    for factor, value in terms[1:]:
        total = total + value if factor == 1 else k.fma(value, factor, total)
    return total


def _evaluate(k: Builder, matrix: Factors, values: Sequence[Reg]) -> list[Reg]:
    """The matrix times the values."""
    results = [_sum(k, row, values) for row in matrix[: _unpaired(matrix)]]
    for row in matrix[len(results) :: 2]:
        lead = [factor for factor in row[1::2] if factor][-1]
        even = _sum(k, row[::2], values[::2])
        odd = _sum(k, [factor / lead for factor in row[1::2]], values[1::2])
        results += [k.fma(odd, lead, even), k.fma(odd, -lead, even)]
    return results


def _interpolate(k: Builder, matrix: Factors, values: Sequence[Reg]) -> list[Reg]:
    """The matrix's transpose times the values."""
    first = _unpaired(matrix)
    alone, pairs = values[:first], list(zip(values[first::2], values[first + 1 :: 2]))
    sides = [*alone, *(a + b for a, b in pairs)], [*alone, *(a - b for a, b in pairs)]
    rows = [*matrix[:first], *matrix[first::2]]
    return [_sum(k, column, sides[n % 2]) for n, column in enumerate(zip(*rows))]


def _magnitudes(k: Builder, matrix: Factors, values: Sequence[Reg]) -> list[Reg]:
    """`_interpolate` with every factor positive."""
    first = _unpaired(matrix)
    sizes = [*values[:first], *(a + b for a, b in zip(values[first::2], values[first + 1 :: 2]))]
    rows = [*matrix[:first], *matrix[first::2]]
    return [_sum(k, list(map(abs, column)), sizes) for column in zip(*rows)]


def _transform(
    k: Builder, apply: Any, each: Sequence[Factors], load: Callable[[tuple[int, ...]], Reg]
) -> Iterator[tuple[tuple[int, ...], Reg]]:
    """Apply a matrix along each axis. Values come as late, and go as soon, as they can."""
    matrix, *others = each
    count = len(matrix[0]) if apply is _evaluate else len(matrix)
    parts: list[dict[tuple[int, ...], Reg]] = [
        dict(_transform(k, apply, others, lambda rest, n=n: load((n, *rest))))  # type: ignore[misc]
        if others
        else {(): load((n,))}
        for n in range(count)
    ]
    for rest in parts[0]:
        for n, value in enumerate(apply(k, matrix, [part[rest] for part in parts])):
            yield (n, *rest), value


class _Tiles(NamedTuple):
    """Strides from tile to tile, and within one."""

    between: Any
    within: Any


@cache
def _transformer(
    target: Target,
    dtype: DType,
    each: tuple[Factors, ...],
    counts: tuple[int, ...],
    reads: _Tiles,
    writes: _Tiles,
    apply: Any,
) -> Function:
    """(source, result): `_transform` for tiles and channels of these `counts`."""
    k, lanes = Builder("transform", frozenset({target.name})), target.lanes(dtype)
    pointers = k.parameter(None), k.parameter(None)
    with loops(k, counts[:-1]) as tile, k.loop(counts[-1], step=lanes) as channel:
        source, result = (
            k.offset(pointer, (dot(tile, side.between) + channel) * dtype.itemsize)
            for pointer, side in zip(pointers, (reads, writes))
        )
        values = _transform(
            k, apply, each, lambda i: k.load(source, dot(i, reads.within), dtype, lanes)
        )
        for index, value in values:
            k.store(result, dot(index, writes.within), value)
    return k.function


class Winograd(Method):
    """Once transformed, data is (points, tiles, depth) and results are (points, tiles, width)."""

    def __init__(
        self,
        tile: tuple[int, ...],
        problem: Problem,
        box: tuple[int, ...],
        depth: int,
        vectors: int,
    ) -> None:
        super().__init__(problem, box, depth, vectors)
        self.tile_shape, self.counts = (1, *tile), [n // m for n, m in zip(box, (1, *tile))]
        self.shape = tuple(m + axis.size - 1 for m, axis in zip(tile, problem.axes))
        self.points, self.tiles = product(self.shape), product(self.counts)
        self.tile = Tile(most_rows(problem.target, vectors), vectors)
        # An odd number of lines from one point to the next spreads a tile over the cache's sets.
        line, self.row = LINE // self.itemsize, self.pitch(depth)
        self.plane = (-(-self.plane // line) | 1) * line
        self.data_plane = (-(-self.tiles * self.row // line) | 1) * line
        self.result_plane = (-(-self.tiles * self.width // line) | 1) * line

    def work(self, gradient: bool) -> Work:
        rows, steps = (self.depth, self.tiles) if gradient else (self.tiles, self.depth)
        moved = 1.5 * self.points * self.tiles
        return Work(
            self.points,
            rows,
            steps,
            prepared=moved * self.whole(self.depth) / self.lanes,
            moved=moved * self.vectors,
            memory=self.points * (self.data_plane + self.result_plane),
        )

    def _matrices(self, which: str) -> tuple[Factors, ...]:
        pairs = zip(self.tile_shape[1:], self.problem.axes)
        return tuple(getattr(matrices(m, axis.size), which) for m, axis in pairs)

    def _tiles(self, k: Kernel, which: str, source: Reg, target: Reg, back: bool = False) -> None:
        """Transform each tile of the "data" or of the "results", from pixels or `back` to them."""
        strides, count, row, plane = self.cells, self.width, self.width, self.result_plane
        if which == "data":
            strides, count, row, plane = self.strides[:-1], self.depth, self.row, self.data_plane
        corners = tuple(m * stride for m, stride in zip(self.tile_shape, strides))
        pixels = _Tiles(corners, strides[1:])
        points = _Tiles(
            dense_strides((*self.counts, row))[:-1], dense_strides((*self.shape, plane))
        )
        sides = (points, pixels, _interpolate) if back else (pixels, points, _evaluate)
        counts = (*self.counts, count)
        k.call(
            _transformer(k.target, self.dtype, self._matrices(which), counts, *sides),
            source,
            target,
        )

    def prepare(self, k: Kernel, patch: Reg) -> Reg:
        data = self.memory(k, self.points * self.data_plane)
        self._tiles(k, "data", patch, data)
        return data

    def apply(self, k: Kernel, operands: Operands, far: bool) -> None:
        source, filters, results, queue = operands
        products = self.memory(k, self.points * self.result_plane)
        lanes, width = self.lanes, self.width
        with k.loop(self.points) as point:
            a = Matrix(self.at(k, source, point * self.data_plane), self.row, 1)
            b = Matrix.of_vectors(self.at(k, filters, point * self.plane), lanes, by_step=width)
            c = Matrix.of_vectors(self.at(k, products, point * self.result_plane), lanes, width)
            next_b = self.at(k, filters, (point + 1) * self.plane) if far else None
            call = MicroKernel(self.dtype, self.tile, a, b, c, self.depth, queue=queue)
            self.multiply(k, self.tiles, call, next_b)
        self._tiles(k, "results", products, results, back=True)

    def accumulate(self, k: Kernel, operands: Operands, adds: Dim) -> None:
        source, sums, results, queue = operands
        products = self.memory(k, self.points * self.result_plane)
        lanes, width = self.lanes, self.width
        self._tiles(k, "results", results, products)
        with k.loop(self.points) as point:
            a = Matrix(self.at(k, source, point * self.data_plane), 1, self.row)
            b = Matrix.of_vectors(self.at(k, products, point * self.result_plane), lanes, 0, width)
            c = Matrix.of_vectors(self.at(k, sums, point * self.plane), lanes, by_row=width)
            call = MicroKernel(self.dtype, self.tile, a, b, c, self.tiles, adds=adds, queue=queue)
            self.multiply(k, self.depth, call)

    def _tap(self, index: tuple[int, ...]) -> Dim:
        """The number of the tap at an offset."""
        axes = self.problem.axes
        taps = [axis.phases[0][offset][0] for axis, offset in zip(axes, index)]
        return dot(taps, dense_strides(tuple(axis.size for axis in axes)))

    def to_points(self, k: Kernel, load: Load, store: Store) -> None:
        each, strides = self._matrices("filters"), dense_strides(self.shape)
        for index, value in _transform(k, _evaluate, each, lambda i: load(self._tap(i))):
            store(dot(index, strides), value)

    def to_taps(self, k: Kernel, load: Load, store: Store) -> None:
        each, strides = self._matrices("filters"), dense_strides(self.shape)
        sizes = dict(_transform(k, _magnitudes, each, lambda i: fabs(load(dot(i, strides)))))
        noise = _NOISE * float(np.finfo(self.dtype.name).eps)
        for index, value in _transform(k, _interpolate, each, lambda i: load(dot(i, strides))):
            # ReLU leaves many taps a gradient of exactly zero. Here they come out as the rounding
            # error of terms that cancel, which Adam would scale up to a step of nearly full size.
            store(self._tap(index), k.select(fabs(value) < sizes[index] * noise, 0.0, value))


def tile_shapes(problem: Problem) -> list[tuple[int, ...]]:
    """The tiles of results that the method can use. More axes would not fit the registers."""
    axes = problem.axes
    if problem.depthwise or problem.planar or len(axes) > 2 or problem.taps == 1:
        return []
    each = [
        [1] if axis.size == 1 else [n - axis.size + 1 for n in POINTS if n > axis.size]
        for axis in axes
    ]
    return list(itertools.product(*each)) if all(axis.plain for axis in axes) else []
