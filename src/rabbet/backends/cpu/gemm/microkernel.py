"""The micro-kernel: a tile of sums in registers, to which each step adds a column of A times a row
of B.

It is a function of its own, since inside a whole kernel LLVM may spill the sums. The strides that
are integers are compiled into it and the rest are passed, so calls of one form share their code.
"""

from contextlib import nullcontext
from enum import Enum
from functools import cache
from typing import NamedTuple

from rabbet.backends.cpu.codegen.kernel import Kernel
from rabbet.backends.cpu.dots import Dot
from rabbet.backends.cpu.gemm.prefetch import PERIOD, PrefetchQueue, Stream
from rabbet.backends.cpu.target import Target
from rabbet.base.dtypes import FLOAT, DType, int64
from rabbet.base.sizes import Dim, Size, ceil_div, least
from rabbet.base.trees import map_leaves
from rabbet.kernels.builder import Builder
from rabbet.kernels.ir import Function, Reg

MOST_ROWS = 10  # that each take a general register for their address


class Tile(NamedTuple):
    """The shape of the sums."""

    rows: int
    vectors: int

    @property
    def cycles(self) -> float:
        """One step, in units of one multiply-add: arithmetic, loads or latency may bind."""
        rows, vectors = self
        return max(rows * vectors, 1.1 * (rows + vectors), 8) + 0.2 * rows + 0.6 * vectors


def most_rows(target: Target, vectors: int) -> int:
    """The height of the tallest tile that leaves registers for a row of B and an element of A."""
    return (target.registers - 1 - (target.registers > 16)) // vectors - 1


@cache
def best_tile(target: Target, rows: int, vectors: int, wide: int = 0) -> Tile:
    """The tile that covers so many rows of so many vectors soonest. `wide` fixes its width."""

    def cycles(tile: Tile) -> float:
        whole, rest = divmod(vectors, tile.vectors)
        strip = whole * tile.cycles + (Tile(tile.rows, rest).cycles if rest else 0)
        return ceil_div(rows, tile.rows) * strip

    tiles = [
        Tile(height, width)
        for width in ([wide] if wide else range(1, min(vectors, 8) + 1))
        for height in range(1, min(rows, MOST_ROWS, most_rows(target, width)) + 1)
    ]
    return min(tiles, key=cycles)


class Matrix(NamedTuple):
    """For a row and a step, vector n of the tile takes `lanes` elements from the index
    `row * by_row + step * by_step + n * by_vector`. A single element is broadcast.

    A stride that is a register points to a table of its multiples, which need not be even.
    """

    start: Reg
    by_row: Dim | Reg
    by_step: Dim | Reg
    by_vector: int = 0
    lanes: int = 1

    @staticmethod
    def of_vectors(start: Reg, lanes: int, by_row: Dim | Reg = 0, by_step: Dim = 0) -> "Matrix":
        """The usual B or C, whose vectors lie side by side."""
        return Matrix(start, by_row, by_step, lanes, lanes)


class MicroKernel(NamedTuple):
    """A call that sets C = A B, for whole tiles from row `top` until they reach `bottom`."""

    dtype: DType
    tile: Tile
    a: Matrix
    b: Matrix
    c: Matrix
    steps: Dim
    bottom: Dim | None = None  # None for a single tile
    top: Dim = 0
    adds: Dim = 0  # unless this is 0, C's earlier value is added
    scales: Reg | None = None  # points to a factor for each column of that earlier value
    present_rows: Dim | None = None  # of A. The last stands in for those beyond it.
    present_columns: int | None = None  # of B, if they end within the last vector
    queue: PrefetchQueue | None = None  # to work through meanwhile
    next_b: Stream | None = None
    dot: Dot | None = None  # if each element of A and B stands for a group of narrow ones

    def across(self, k: Kernel, columns: Dim, rest: int, by_column: Dim = 1) -> None:
        """Call it for each panel of B. The last columns may be a `rest` that gets a narrower tile.

        The panel that starts at a column lies `column * by_column` elements into B.
        """
        lanes, size = self.c.lanes, self.dtype.itemsize
        width = self.tile.vectors * lanes

        def panel(column: Dim, count: int) -> None:
            distance, next_b = column * by_column * size, self.next_b
            self._replace(
                tile=Tile(self.tile.rows, ceil_div(count, lanes)),
                b=self.b._replace(start=k.offset(self.b.start, distance)),
                next_b=next_b and next_b._replace(start=k.offset(next_b.start, distance)),
                c=self.c._replace(start=k.offset(self.c.start, column * size)),
                scales=None if self.scales is None else k.offset(self.scales, column * size),
                present_columns=count if count % lanes else None,
            ).call(k)

        whole = columns // width * width if rest else columns
        if whole != 0:
            with k.loop(whole, step=width) as column:
                panel(column, width)
        if rest:
            there = k.index(whole) < k.index(columns)
            with nullcontext() if isinstance(columns, int) else k.when(there):
                panel(whole, rest)

    def call(self, k: Kernel) -> None:
        call, arguments = self._replace(steps=at_run_time(k, self.steps)), list[Reg | Size]()
        if self.bottom is not None:
            call = call._replace(top=at_run_time(k, self.top), bottom=at_run_time(k, self.bottom))
        if stream := self.next_b:
            pace, apart = at_run_time(k, stream.pace), at_run_time(k, stream.apart)
            call = call._replace(next_b=stream._replace(pace=pace, apart=apart))

        def as_slot(leaf: object) -> object:
            if not isinstance(leaf, Reg | Size):
                return leaf
            arguments.append(leaf)
            return _Slot.POINTER if isinstance(leaf, Reg) else _Slot.SIZE

        k.call(_function(k.target, map_leaves(as_slot, call)), *arguments)


def at_run_time(k: Builder, size: Dim) -> Size:
    """A size that is passed even if it is known, so that more calls share a micro-kernel."""
    return k.name(k.index(size))


class _Slot(Enum):
    """What a call's form has in place of an argument."""

    POINTER = 1
    SIZE = 2


def multiply_add(k: Builder, dot: Dot | None, a: Reg, b: Reg, total: Reg) -> Reg:
    """One step for one vector of sums: all the arithmetic that the tile does on A and B.

    A `dot` takes two or four narrow elements into each lane. To all the rest, such a group is one
    element of the sums' size, which `packing` lays down and a step takes.
    """
    if dot:
        return dot.add(k, total, a, b)
    return k.fma(a, b, total) if total.dtype in FLOAT else total + a * b


@cache
def _function(target: Target, form: MicroKernel) -> Function:
    k = Builder("microkernel", frozenset({target.name}))

    def as_parameter(leaf: object) -> object:
        if leaf is _Slot.SIZE:
            return k.name(k.parameter(int64))
        return k.parameter(None) if leaf is _Slot.POINTER else leaf

    call = map_leaves(as_parameter, form)
    bottom = call.tile.rows if call.bottom is None else call.bottom
    with k.loop(bottom, call.top, call.tile.rows, certain=True) as top:
        _Sums(k, call, top).compute()
    return k.function


class _Sums:
    """The tile whose first row is `top`."""

    def __init__(self, k: Builder, call: MicroKernel, top: Dim) -> None:
        self.k, self.call, self.top = k, call, top
        zero, (rows, vectors) = k.literal(0, call.dtype, call.c.lanes), call.tile
        self.rows = [[k.variable(zero) for _ in range(vectors)] for _ in range(rows)]

    def compute(self) -> None:
        k, call = self.k, self.call
        if call.queue is None:
            with k.loop(call.steps) as step:
                self.step(step)
        else:
            with k.loop(call.steps, step=PERIOD) as first:
                call.queue.advance(k)
                with k.loop(least(PERIOD, call.steps - first), certain=True) as done:
                    self.step(first + done)
        # Adding C last makes long sums two-level, and so more accurate.
        if isinstance(call.adds, Size):
            with k.when(k.index(call.adds).ne(0)):
                self.add_c()
        elif call.adds:
            self.add_c()
        for row, sums in enumerate(self.rows):
            pointer, index = self.locate(call.c, row)
            for n, total in enumerate(sums):
                k.store(pointer, index + n * call.c.by_vector, k.get(total))

    def step(self, step: Dim) -> None:
        k, call = self.k, self.call
        if call.next_b:
            strips = (self.top - call.top) // call.tile.rows
            call.next_b.after(k, strips * call.steps).after(k, step).advance(k)
        right = self.load(call.b, 0, self.times(call.b.by_step, step), call.present_columns)
        along = self.times(call.a.by_step, step)
        for row, sums in enumerate(self.rows):
            present = row if call.present_rows is None else least(row, call.present_rows - 1)
            for total, a, b in zip(sums, self.load(call.a, present, along), right):
                k.set(total, multiply_add(k, call.dot, a, b, k.get(total)))

    def add_c(self) -> None:
        k, c, start = self.k, self.call.c, self.call.scales
        scales = [] if start is None else self.load(c._replace(start=start, by_row=0), 0)
        for row, sums in enumerate(self.rows):
            for n, (total, earlier) in enumerate(zip(sums, self.load(c, row))):
                new = k.get(total)
                k.set(total, k.fma(earlier, scales[n], new) if scales else earlier + new)

    def times(self, stride: Dim | Reg, n: Dim) -> Reg:
        """In bytes."""
        k = self.k
        elements = k.load(stride, n, int64, fixed=True) if isinstance(stride, Reg) else n * stride
        return k.index(elements) * self.call.dtype.itemsize

    def locate(self, matrix: Matrix, row: Dim) -> tuple[Reg, int]:
        """A pointer and an index. Rows that lie a known distance apart share their pointer."""
        first, index = self.top + row, 0
        if isinstance(matrix.by_row, int) and isinstance(row, int):
            first, index = self.top, row * matrix.by_row
        return self.k.offset(matrix.start, self.times(matrix.by_row, first)), index

    def load(
        self, matrix: Matrix, row: Dim, along: Reg | int = 0, columns: int | None = None
    ) -> list[Reg]:
        """What each vector of a row of the tile takes, so many bytes along the steps."""
        k, (pointer, index), lanes = self.k, self.locate(matrix, row), matrix.lanes
        pointer, vectors, loaded = k.offset(pointer, along), self.call.tile.vectors, []
        for n in range(vectors if matrix.by_vector else 1):
            mask = None if columns is None else k.first_lanes(columns - n * lanes, lanes)
            at = index + n * matrix.by_vector
            loaded.append(k.load(pointer, at, self.call.dtype, lanes, mask))
        return loaded * (vectors // len(loaded))
