"""Matrices in a task's scratch, and their products.

A panel has spare rows and columns, so no product has an edge. What they hold is never used.
"""

import copy
from collections.abc import Iterator, Sequence

from rabbet.backends.cpu.attention.operands import write
from rabbet.backends.cpu.codegen.kernel import Kernel, runs, unrolled
from rabbet.backends.cpu.dots import Dot
from rabbet.backends.cpu.gemm.epilogue import Epilogue
from rabbet.backends.cpu.gemm.microkernel import Matrix, MicroKernel, best_tile
from rabbet.backends.cpu.gemm.packing import Panels, pack, pack_transposed, packer, row_copier
from rabbet.base.dtypes import DType
from rabbet.base.sizes import Dim, ceil_div
from rabbet.kernels.ir import Reg
from rabbet.schedule.buffers import StridedView

SPARE = 16  # rows: no tile has more, and no vector has more lanes


class Panel:
    dot: Dot | None = None  # for the products that it is an operand of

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

    def at(self, row: Dim) -> Reg:
        return self.k.offset(self.pointer, row * self.width * self.dtype.itemsize)

    def as_left(self, first_row: Dim = 0) -> Matrix:
        """As the A of a product, from a row on."""
        return Matrix(self.at(first_row), self.width, 1)

    def as_left_transposed(self, first_row: Dim) -> Matrix:
        return Matrix(self.at(first_row), 1, self.width)

    def vectors(self) -> Iterator[Dim]:
        return unrolled(self.k, self.width, self.lanes)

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
        scales: Reg | None = None,
    ) -> None:
        """Set the first `rows` rows to a b. With `adds` they keep what they held, times any
        `scales`. The tile is chosen for a multiple of `usual` rows; the last overshoots.
        """
        lanes = self.lanes
        vectors = self.width // lanes if isinstance(self.width, int) else 2
        tile = best_tile(self.k.target, usual, vectors)
        right = Matrix.of_vectors(b.pointer, lanes, by_step=b.width)
        sums = Matrix.of_vectors(self.pointer, lanes, by_row=self.width)
        steps = ceil_div(steps, 2) if b.dot else steps
        call = MicroKernel(self.dtype, tile, a, right, sums, steps, rows, adds=adds, scales=scales)
        call._replace(dot=b.dot).across(self.k, self.width, vectors % tile.vectors * lanes)


class Pairs(Panel):
    """A bfloat16 operand. Neighbours along the `axis` that its product sums over share a lane."""

    dot: Dot

    def __init__(self, k: Kernel, dot: Dot, rows: Dim, columns: Dim, axis: int) -> None:
        shape = (rows, ceil_div(columns, 2)) if axis else (ceil_div(rows, 2), columns)
        super().__init__(k, dot.sums, *shape)
        self.dot, self.axis = dot, axis

    def at(self, row: Dim) -> Reg:
        return super().at(row if self.axis else row // 2)

    def fill(self, source: StridedView) -> None:
        """If `axis` is 1, the source's rows must be consecutive."""
        if self.axis:
            return self._copy(source.dtype, self.k.at(source), source.strides[0], *source.shape)
        panels = Panels(self.pointer, self.width)
        pack(self.k, source, self.k.at(source), source.shape, panels, self.dot.a)

    def fill_rounded(self, source: Panel, rows: Dim, columns: Dim) -> None:
        if self.axis:
            return self._copy(source.dtype, source.pointer, source.width, rows, columns)
        function = packer(self.k.target, source.dtype, "rows", self.dot.a)
        panels = Panels(self.pointer, self.width)
        self.k.call(function, source.pointer, source.width, 1, rows, columns, *panels)

    def _copy(self, dtype: DType, start: Reg, stride: Dim, rows: Dim, columns: Dim) -> None:
        function = row_copier(self.k.target, dtype, self.dot.a)
        self.k.call(function, start, stride, rows, columns, self.pointer, self.width)
