"""Matrices in a task's scratch, and their products.

A panel has spare rows and columns, so no product has an edge. What they hold is never used.
"""

import copy
from collections.abc import Callable, Iterator
from typing import NamedTuple

from rabbet.backends.cpu.attention.operands import write
from rabbet.backends.cpu.codegen.kernel import Kernel, runs
from rabbet.backends.cpu.gemm.packing import layout, packer
from rabbet.backends.cpu.gemm.tiles import Tile, tile_shape
from rabbet.base.dtypes import DType
from rabbet.base.sizes import Dim, ceil_div
from rabbet.kernels.ir import Reg
from rabbet.schedule.buffers import StridedView

SPARE = 16  # rows: no tile has more, and no vector has more lanes


class Strided(NamedTuple):
    """The left operand of a product, whose elements are read one by one."""

    pointer: Reg
    row: Dim
    step: Dim


class Panel:
    def __init__(
        self, k: Kernel, dtype: DType, rows: Dim, columns: Dim, spare: int = SPARE
    ) -> None:
        self.k, self.dtype, self.lanes = k, dtype, k.target.lanes(dtype)
        unit = self.lanes * (1 if isinstance(columns, int) else 2)
        self.width: Dim = ceil_div(columns, unit) * unit
        self.pointer = k.scratch((rows + spare) * self.width * dtype.itemsize)

    def get(self, row: Dim, column: Dim, lanes: int = 0) -> Reg:
        return self.k.load(self.pointer, row * self.width + column, self.dtype, lanes or self.lanes)

    def put(self, row: Dim, column: Dim, value: Reg) -> None:
        self.k.store(self.pointer, row * self.width + column, value)

    def below(self, first: Dim) -> "Panel":
        """The same memory, from a row on."""
        part = copy.copy(self)
        part.pointer = self.rows(first).pointer
        return part

    def rows(self, first: Dim = 0) -> Strided:
        start = self.k.offset(self.pointer, first * self.width * self.dtype.itemsize)
        return Strided(start, self.width, 1)

    def columns(self, first_row: Dim = 0) -> Strided:
        return Strided(self.rows(first_row).pointer, 1, self.width)

    def vectors(self) -> Iterator[Dim]:
        """The first column of each vector of a row: unrolled, if there are few."""
        if isinstance(self.width, int) and self.width <= 8 * self.lanes:
            yield from range(0, self.width, self.lanes)
        else:
            with self.k.loop(self.width, step=self.lanes) as column:
                yield column

    def clear(self, count: Dim, first: Dim = 0) -> None:
        with self.k.loop(count) as row:
            for column in self.vectors():
                self.put(first + row, column, self.k.literal(0, self.dtype, self.lanes))

    def fill(self, source: StridedView) -> None:
        """Copy a matrix of any strides, and widen it."""
        function = packer(self.k.target, source.dtype, layout(source))
        sizes = (*source.strides, *source.shape)
        self.k.call(function, self.k.at(source), *sizes, self.pointer, self.width, 0)

    def fill_turned(self, source: "Panel", rows: Dim, columns: Dim) -> None:
        """Become the transpose of so many rows and columns of another."""
        function = packer(self.k.target, self.dtype, "columns")
        sizes = (1, source.width, columns, rows)
        self.k.call(function, source.pointer, *sizes, self.pointer, self.width, 0)

    def drain(self, target: StridedView, factor: Callable[[Dim], Reg | float]) -> None:
        """Write out each row, times `factor(row)`."""
        with self.k.loop(target.shape[0]) as row:
            scale = factor(row)
            for column, mask in runs(self.k, 0, target.shape[1], self.lanes):
                write(self.k, target.row(row), column, self.get(row, column) * scale, mask)

    def multiply(
        self,
        a: Strided,
        b: "Panel",
        rows: Dim,
        steps: Dim,
        usual: int,
        start: Callable[[Dim, Dim], Reg] | None = None,
        first: Dim = 0,
    ) -> None:
        """Set `rows` rows, from `first` on, to a b + start(row, column).

        The tile is chosen for a multiple of `usual` rows, and the last one overshoots.
        """
        k, lanes = self.k, self.lanes
        vectors = self.width // lanes if isinstance(self.width, int) else 2
        height, most = tile_shape(k.target, usual, vectors)

        def tile(top: Dim, left: Dim, count: int) -> None:
            sums, columns = (
                Tile(k, self.dtype, height, count, lanes),
                range(0, count * lanes, lanes),
            )
            cells = [
                (first + top + row, left + column, total)
                for row, totals in enumerate(sums.sums)
                for column, total in zip(columns, totals)
            ]
            for row, column, total in cells if start else ():
                k.set(total, start(row, column))  # type: ignore[misc]
            corner = k.offset(a.pointer, top * a.row * self.dtype.itemsize)
            with k.loop(steps) as step:
                loaded = [b.get(step, left + column) for column in columns]
                sums.add(
                    lambda row: k.load(corner, row * a.row + step * a.step, self.dtype), loaded
                )
            for row, column, total in cells:
                self.put(row, column, k.get(total))

        rest = vectors % most
        with k.loop(rows, step=height) as top:
            with k.loop(self.width - rest * lanes, step=most * lanes) as left:
                tile(top, left, most)
            if rest:
                tile(top, self.width - rest * lanes, rest)
