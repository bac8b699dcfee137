"""Matrix products: a driver over the register tile, with the fused work as its epilogue.

A task takes a block of the result. It packs its columns of B, to stay in the second-level cache,
and passes strips of A over them. Each finished strip goes through the epilogue while it is hot.
"""

import itertools
from functools import cache
from typing import Any, NamedTuple

from rabbet.backends.cpu.kernel import WORTH_SHARING, Job, runs
from rabbet.backends.cpu.packing import layout, packer
from rabbet.backends.cpu.schedule import operations, widest_lanes
from rabbet.backends.cpu.target import Target
from rabbet.backends.cpu.tiles import micro_kernel, step_cycles, tile_shape
from rabbet.base import dtypes
from rabbet.base.sizes import Dim, at_most, ceil_div, estimate, greatest, least, product, substitute
from rabbet.kernels import scalars
from rabbet.kernels.evaluate import Evaluator
from rabbet.kernels.ir import Reg
from rabbet.passes.places import Place
from rabbet.passes.steps import Matmul, stride_along

_UNKNOWN = 256  # the guess at a named size
_DEEPEST = 4096  # bytes of one row of A that are taken at a time
_PACKING = 6  # what copying a vector costs, in multiply-adds
_LINE = 64


class Blocking(NamedTuple):
    rows: int  # of the tile
    vectors: int
    row_blocks: int  # tasks for each matrix
    column_blocks: int
    depth: int  # steps of the inner dimension taken at a time
    packs: bool  # B
    shared: bool  # between threads


@cache
def _blocking(
    target: Target, threads: int, itemsize: int, batch: int, m: int, k: int, n: int, direct: bool
) -> Blocking:
    """`direct` says that B can be read where it is."""
    lanes = target.vector_bytes // itemsize
    vectors = ceil_div(n, lanes)
    depth = ceil_div(k, ceil_div(k, _DEEPEST // itemsize // (2 if k * itemsize > _DEEPEST else 1)))
    room = target.cache_bytes * 3 // 8
    least_columns = ceil_div(vectors * target.vector_bytes * depth, room)
    options = []
    factors = sorted({1, 2, 3, 4, threads, *[f for f in range(1, threads) if threads % f == 0]})
    for row_blocks, times, extra in itertools.product(
        factors, factors, range(threads.bit_length())
    ):
        column_blocks = min(vectors, max(times, least_columns + extra))
        rows, width = tile_shape(target, ceil_div(m, row_blocks), ceil_div(vectors, column_blocks))
        panels, tiles = ceil_div(vectors, width), ceil_div(m, rows)
        column_blocks = min(column_blocks, panels)
        block = min(vectors, ceil_div(panels, column_blocks) * width)
        if depth < k:  # the block's sums wait in the cache too
            row_blocks *= ceil_div(m * block * target.vector_bytes, room * row_blocks)
        row_blocks = min(row_blocks, tiles)
        strips = ceil_div(tiles, row_blocks)
        small = k * n * itemsize <= (room if n % lanes == 0 else room // 12)
        packs = not (direct and (strips <= 2 or (small and strips <= 8) or n <= width * lanes))
        work = strips * (step_cycles(rows, width) * block / width + rows / lanes * _PACKING)
        task = k * (work + block * (_PACKING if packs else 1)) + 200
        count = batch * row_blocks * column_blocks
        choice = rows, width, row_blocks, column_blocks, depth, packs
        options.append((count * task, Blocking(*choice, False)))
        if threads > 1:
            options.append(
                (ceil_div(count, threads) * task + WORTH_SHARING, Blocking(*choice, True))
            )
    return min(options)[1]


def generate_matmul(job: Job, step: Matmul) -> None:
    _Product(job, step).emit()


class _Product:
    def __init__(self, job: Job, step: Matmul) -> None:
        self.step, self.target, a, b = step, job.target, step.a, step.b
        *self.batch, self.m, self.inner = a.shape
        self.n, self.wide = b.shape[-1], dtypes.accumulator(a.dtype)
        self.lanes = self.target.lanes(self.wide)
        sizes = [product(self.batch), self.m, self.inner, self.n]
        self.k = job.kernel("matmul", 2 * product(sizes))
        direct = layout(b) == "rows" and b.dtype == self.wide and isinstance(self.n, int)
        guesses = [max(1, estimate(size, _UNKNOWN)) for size in sizes]
        self.plan = _blocking(self.target, job.threads, self.wide.itemsize, *guesses, direct)
        self.width = self.plan.vectors * self.lanes
        self.exprs = step.expressions()
        self.written = {store.target.detail for store in step.inner}

    def emit(self) -> None:
        k, plan = self.k, self.plan
        # With a named size the blocks keep their size, and it is their number that varies.
        sides = (self.m, plan.rows, plan.row_blocks), (self.n, self.width, plan.column_blocks)
        longest = [ceil_div(ceil_div(estimate(s, _UNKNOWN), u), n) * u for s, u, n in sides]
        counts = [
            n if isinstance(size, int) else ceil_div(size, most)
            for (size, _, n), most in zip(sides, longest)
        ]
        self.tallest, self.widest = longest
        total = product(self.batch) * counts[0] * counts[1]
        if plan.shared:
            self.block(k.tasks(total), counts)
        else:
            with k.loop(total) as task:
                self.block(task, counts)

    def span(self, number: Dim, count: Dim, size: Dim, unit: int, most: int) -> tuple[Dim, Dim]:
        """The start and length of one of `count` blocks, each a whole number of units."""
        if count == 1:
            return 0, size
        if most * count == size:
            return number * most, most
        k, units = self.k, ceil_div(size, unit)
        ends = [
            n * units // count * unit if isinstance(size, int) else n * most
            for n in (number, number + 1)
        ]
        start = k.name(k.index(ends[0]))
        return start, k.name(k.index(least(ends[1], size) - start), most)

    def block(self, task: Dim, counts: list[Dim]) -> None:
        k, plan, step = self.k, self.plan, self.step
        # Consecutive tasks, which go to one thread, share their rows.
        task, across = task // counts[1], task % counts[1]
        task, down = task // counts[0], task % counts[0]
        index: list[Dim] = []
        for size in reversed(self.batch):
            index.insert(0, k.name(k.index(task % size)) if size != 1 else 0)
            task = task // size
        self.position = {axis.name: n for axis, n in zip(step.axes, index)}
        top, height = self.span(down, counts[0], self.m, plan.rows, self.tallest)
        self.left, self.columns = self.span(across, counts[1], self.n, self.width, self.widest)
        deep = not at_most(self.inner, plan.depth)
        size, self.stride = self.wide.itemsize, self.widest + self.lanes
        sums = k.scratch((self.tallest if deep else plan.rows) * self.stride * size)
        with k.loop(greatest(self.inner, 1), step=plan.depth) as start:
            steps = least(plan.depth, self.inner - start)
            b = self.panels(k.at(step.b, *index, start, self.left), steps)
            for row, a in self.strips(k.at(step.a, *index, top, start), height, steps):
                present = plan.rows if height % plan.rows == 0 else least(plan.rows, height - row)
                strip = k.offset(sums, row * self.stride * size) if deep else sums
                self.multiply((*a, present), b, steps, (strip, self.stride, start), top + row)
                if deep:
                    with k.when(k.index(start + plan.depth) >= k.index(self.inner)):
                        self.epilogue(strip, top + row, present)
                else:
                    self.epilogue(strip, top + row, present)

    def pack(self, source: Reg, place: Place, rows: Dim, columns: Dim, *panels: Any) -> None:
        function = packer(self.target, place.dtype, layout(place))
        self.k.call(function, source, *place.strides[-2:], rows, columns, *panels)

    def panels(self, source: Reg, steps: Dim) -> tuple[Reg, Dim, Dim]:
        """B's block: where it starts, and the distances from row to row and column to column."""
        if not self.plan.packs:
            return source, self.step.b.strides[-2], 1
        depth = ceil_div(self.plan.depth, self.lanes) * self.lanes
        packed = self.k.scratch(depth * self.widest * self.wide.itemsize)
        self.pack(source, self.step.b, steps, self.columns, packed, self.width, depth * self.width)
        return packed, self.width, depth

    def strips(self, source: Reg, height: Dim, steps: Dim) -> Any:
        """Each strip's first row, with where it starts, and its strides by row and by step."""
        k, a, rows, size = self.k, self.step.a, self.plan.rows, self.wide.itemsize
        by_row, by_step = a.strides[-2:]
        # Steps that lie far apart crowd into a few sets of the cache, and into many pages.
        apart = estimate(by_step) * size >= 4 * _LINE and self.plan.depth > 32
        if a.dtype == self.wide and not (apart and self.widest > self.width):
            with k.loop(height, step=rows) as row:
                yield row, (k.offset(source, row * by_row * size), by_row, by_step)
            return
        width = 3 * _LINE // size
        group, turned = width // rows * rows, a.permuted([*range(len(self.batch)), -1, -2])
        packed = k.scratch(ceil_div(self.plan.depth, self.lanes) * self.lanes * width * size)
        with k.loop(height, step=group) as first:
            count = least(group, height - first)
            start = k.offset(source, first * by_row * a.dtype.itemsize)
            self.pack(start, turned, steps, count, packed, width, 0)
            with k.loop(count, step=rows, certain=True) as row:
                yield first + row, (k.offset(packed, row * size), 1, width)

    def multiply(self, a: Any, b: Any, steps: Dim, c: Any, row: Dim) -> None:
        k, plan, size = self.k, self.plan, self.wide.itemsize

        def tile(column: Dim, columns: int) -> None:
            masked = not plan.packs and columns % self.lanes != 0
            vectors = ceil_div(columns, self.lanes)
            function = micro_kernel(self.target, self.wide, plan.rows, vectors, masked)
            self.prefetch(row, self.left + column, columns)
            panel, sums = k.offset(b[0], column * b[2] * size), k.offset(c[0], column * size)
            k.call(function, *a, panel, b[1], columns, steps, sums, *c[1:])

        tail = self.n % self.width if isinstance(self.n, int) else 0
        if (tail and not plan.packs) or 0 < tail <= self.width - self.lanes:
            whole = self.columns // self.width * self.width
        else:
            whole, tail = self.columns, 0
        if whole != 0 and not (tail and self.n == tail):
            with k.loop(whole, step=self.width) as column:
                tile(column, self.width)
        if tail and isinstance(self.columns, int):
            tile(whole, tail)
        elif tail:
            with k.when(k.index(whole) < k.index(self.columns)):
                tile(whole, tail)

    def prefetch(self, row: Dim, column: Dim, columns: int) -> None:
        """Ask for what the epilogue will read and write of a tile, if it cannot all be cached."""
        k, (down, across) = self.k, self.step.axes[-2:]
        streams = [
            expr
            for expr in self.exprs
            if expr.kind == "load" and not expr.operands
            if stride_along(expr.address, across.name) == 1
            if stride_along(expr.address, down.name) != 0
        ]
        moved = estimate(self.m * self.n, _UNKNOWN) * sum(expr.dtype.itemsize for expr in streams)
        if moved > self.target.cache_bytes:
            with k.loop(self.plan.rows) as n:
                where = {**self.position, down.name: row + n, across.name: column}
                for expr in streams:
                    start = substitute(expr.address, where) * expr.dtype.itemsize
                    line = k.offset(k.pointer(expr.detail), start)
                    for offset in range(0, columns * expr.dtype.itemsize, _LINE):
                        k.emit("prefetch", (line, k.index(offset)), None, 2)

    def epilogue(self, strip: Reg, top: Dim, present: Dim) -> None:
        k, (down, across) = self.k, self.step.axes[-2:]
        lanes = min(self.lanes, widest_lanes(self.exprs, self.target))
        once = self.target.cheap_masks and operations(self.exprs) > 24
        whole = self.n % lanes == 0 and not isinstance(self.columns, int)
        count = self.columns // lanes * lanes if whole else self.columns
        with k.loop(present, certain=True) as row:
            for column, mask in runs(k, 0, count, lanes, once):
                where = {**self.position, down.name: top + row, across.name: self.left + column}
                point = Evaluator(k, k.pointer, self.written, where, across.name, lanes, mask)
                value = k.load(strip, row * self.stride + column, self.wide, lanes)
                for expr in self.exprs:
                    if expr.kind == "product":
                        point.values[expr] = scalars.rounded(value, expr.dtype)
                point.store(self.step.inner)
