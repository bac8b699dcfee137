"""Matrices in a task's scratch, and their products.

A panel has spare rows and columns, so no product has an edge. What they hold is never used.
"""

import copy
from collections.abc import Iterator, Sequence

from rabbet.backends.cpu.attention.operands import write
from rabbet.backends.cpu.codegen.kernel import Kernel, runs
from rabbet.backends.cpu.gemm.epilogue import Epilogue
from rabbet.backends.cpu.gemm.microkernel import Matrix, MicroKernel, Tile, at_run_time, best_tile
from rabbet.backends.cpu.gemm.packing import Panels, pack, pack_transposed
from rabbet.base.dtypes import DType
from rabbet.base.sizes import Dim, ceil_div
from rabbet.kernels.ir import Reg
from rabbet.schedule.buffers import StridedView

SPARE = 16  # rows: no tile has more, and no vector has more lanes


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
        part.pointer = self.at(first)
        return part

    def at(self, row: Dim, column: Dim = 0) -> Reg:
        return self.k.offset(self.pointer, (row * self.width + column) * self.dtype.itemsize)

    def as_left(self, first_row: Dim = 0) -> Matrix:
        """As the A of a product, from a row on."""
        return Matrix(self.at(first_row), self.width, 1)

    def as_left_transposed(self, first_row: Dim) -> Matrix:
        return Matrix(self.at(first_row), 1, self.width)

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
        pack(self.k, source, self.k.at(source), source.shape, Panels(self.pointer, self.width))

    def fill_transposed(self, source: "Panel", rows: Dim, columns: Dim) -> None:
        """Become the transpose of so many rows and columns of another."""
        panels = Panels(self.pointer, self.width)
        pack_transposed(self.k, self.dtype, source.pointer, source.width, (columns, rows), panels)

    def drain(self, target: StridedView, scale: float) -> None:
        """Write out each row, scaled."""
        with self.k.loop(target.shape[0]) as row:
            for column, mask in runs(self.k, 0, target.shape[1], self.lanes):
                write(self.k, target.row(row), column, self.get(row, column) * scale, mask)

    def finish(
        self, row: Dim, count: Dim, scale: Reg, epilogue: Epilogue, index: Sequence[Dim]
    ) -> None:
        """Pass a row, scaled, through the epilogue as the results from `index` on."""
        epilogue.row(index, count, lambda column: [self.get(row, column, epilogue.lanes) * scale])

    def multiply(
        self,
        a: Matrix,
        b: "Panel",
        rows: Dim,
        steps: Dim,
        usual: int,
        adds: bool = False,
        scales: "Panel | None" = None,
    ) -> None:
        """Set the first `rows` rows to a b. With `adds` they keep what they held, times any first
        row of `scales`. The tile is chosen for a multiple of `usual` rows; the last overshoots.
        """
        k, lanes = self.k, self.lanes
        vectors = self.width // lanes if isinstance(self.width, int) else 2
        tile = best_tile(k.target, usual, vectors)

        def column_of(tile: Tile, left: Dim) -> None:
            MicroKernel(
                self.dtype,
                tile,
                a,
                Matrix.of_vectors(b.at(0, left), lanes, by_step=b.width),
                Matrix.of_vectors(self.at(0, left), lanes, by_row=self.width),
                at_run_time(k, steps),
                at_run_time(k, rows),
                adds=adds,
                scales=scales.at(0, left) if scales else None,
            ).call(k)

        rest = vectors % tile.vectors
        with k.loop(self.width - rest * lanes, step=tile.vectors * lanes) as left:
            column_of(tile, left)
        if rest:
            column_of(Tile(tile.rows, rest), self.width - rest * lanes)
