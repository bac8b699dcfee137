"""The matrix product that every method comes down to.

Each height of tile is a function of its own. Inside a whole kernel, LLVM may spill the sums.
"""

from functools import cache
from typing import Any, NamedTuple

from rabbet.backends.cpu.convolution.geometry import Problem
from rabbet.backends.cpu.convolution.streams import LINE, Streams
from rabbet.backends.cpu.gemm.tiles import Tile, step_cycles
from rabbet.backends.cpu.target import Target
from rabbet.base.dtypes import DType, int64
from rabbet.base.sizes import Dim, ceil_div, estimate, least
from rabbet.kernels.builder import Builder
from rabbet.kernels.ir import Function, Reg

_BURST = 24 * LINE  # of streams, fetched at once
_LONGEST_CALL = 1 << 22  # rows times steps, since Ctrl-C is seen only between calls


class Matrix(NamedTuple):
    """For a row and a step, column n of the tile has `lanes` elements from the index
    `row * by_row + step * by_step + n * apart`. A stride may instead point to a table of its
    multiples, which then need not be even.
    """

    start: Any
    by_row: Any
    by_step: Any
    lanes: int
    apart: int


def most_rows(target: Target, columns: int) -> int:
    return (target.registers - 1 - (target.registers > 16)) // columns - 1


@cache
def _strips(count: int, most: int) -> tuple[tuple[int, int], ...]:
    """The fewest strips, nearly equal, that cover `count` rows: (how many, their height)."""
    number = ceil_div(count, most)
    height, taller = divmod(count, number)
    return tuple(pair for pair in ((taller, height + 1), (number - taller, height)) if pair[0])


@cache
def _kernel(
    target: Target, dtype: DType, height: int, columns: int, forms: Any, adds: bool, lines: int
) -> Function:
    """`forms` are A, B and C, with None for each pointer, which is then a parameter."""
    k = Builder("strips", frozenset({target.name}))
    a, b, c = (Matrix._make(k.parameter(None) if x is None else x for x in form) for form in forms)
    top, bottom, steps = (k.name(k.parameter(int64)) for _ in range(3))
    adding, coming = k.parameter(int64) if adds else None, k.parameter(None) if lines else None

    def times(stride: int | Reg, n: Dim) -> Dim:
        return (
            n * stride if isinstance(stride, int) else k.name(k.load(stride, n, int64, fixed=True))
        )

    def cells(matrix: Matrix, row: int, step: Dim) -> list[tuple[Reg, Dim]]:
        shift = row * matrix.by_row if isinstance(matrix.by_row, int) else 0
        start = times(matrix.by_row, first if isinstance(matrix.by_row, int) else first + row)
        pointer, index = k.offset(matrix.start, start * dtype.itemsize), times(matrix.by_step, step)
        return [(pointer, index + shift + n * matrix.apart) for n in range(columns)]

    def load(matrix: Matrix, row: int, step: Dim) -> list[Reg]:
        places = cells(matrix, row, step)[: columns if matrix.apart else 1]
        return [k.load(*place, dtype, matrix.lanes) for place in places] * (columns // len(places))

    with k.loop(bottom, top, height, certain=True) as first:
        tile = Tile(k, dtype, height, columns, c.lanes)
        with k.loop(steps) as step:
            if coming is not None:
                strip = k.offset(coming, first // height * steps * lines * LINE)
                for line in range(lines):
                    k.emit("prefetch", (strip, k.index((step * lines + line) * LINE)), None, 2)
            right = load(b, 0, step)
            for row, sums in enumerate(tile.sums):
                for total, x, y in zip(sums, load(a, row, step), right):
                    k.set(total, k.fma(x, y, k.get(total)))
        if adding is not None:
            # Adding last makes long sums two-level, and so more accurate.
            with k.when(adding.ne(0)):
                for row, sums in enumerate(tile.sums):
                    for total, earlier in zip(sums, load(c, row, 0)):
                        k.set(total, k.get(total) + earlier)
        for row, values in enumerate(tile.values()):
            for place, value in zip(cells(c, row, 0), values):
                k.store(*place, value)
    return k.function


class Multiplier(NamedTuple):
    problem: Problem
    height: int  # of the register tile, at most
    columns: int

    def cycles(self, rows: int, steps: float) -> float:
        return sum(
            count * (steps * step_cycles(height, self.columns) / 2 + height * self.columns + 10)
            for count, height in _strips(rows, self.height)
        )

    def emit(
        self,
        k: Builder,
        shape: tuple[int, Dim],
        *matrices: Matrix,
        streams: Streams,
        adds: Dim | None = None,
        coming: Reg | None = None,
    ) -> None:
        """C = A B, or C += A B where `adds` is not 0, for an A of this shape.

        Meanwhile the streams are fetched, and as much memory as B takes from `coming` on.
        """
        (rows, steps), top, (target, dtype) = shape, 0, self.problem[:2]
        forms = tuple(tuple(None if isinstance(x, Reg) else x for x in m) for m in matrices)
        pointers = [x for matrix in matrices for x in matrix if isinstance(x, Reg)]
        extras = [x for x in (adds, coming) if x is not None]
        lines = ceil_div(self.columns * target.vector_bytes, LINE * ceil_div(rows, self.height))
        bursts = max(1, sum(nbytes for _, nbytes in streams.runs) // _BURST)
        bursts = max(bursts, rows * estimate(steps) // _LONGEST_CALL)
        options = adds is not None, 0 if coming is None else lines
        for count, height in _strips(rows, self.height):
            function = _kernel(target, dtype, height, self.columns, forms, *options)
            bottom, length = top + count * height, max(1, rows // bursts // height) * height
            with k.loop(bottom, top, length) as first:
                streams.part(k, first, rows, min(length, bottom - top)).fetch(k)
                k.call(function, *pointers, first, least(first + length, bottom), steps, *extras)
            top = bottom
