"""Matrix products: a driver over the register tile, with the fused work as its epilogue.

A task takes a block of the result. It packs its columns of B, to stay in the second-level cache,
and passes strips of A over them. Each finished strip goes through the epilogue while it is hot.
"""

from collections.abc import Iterator
from typing import Any, cast

from rabbet.backends.cpu.codegen.kernel import Job, digits, runs
from rabbet.backends.cpu.codegen.vectorization import LONG_BODY, UNKNOWN, operations, widest_lanes
from rabbet.backends.cpu.gemm.blocking import Problem, blocking
from rabbet.backends.cpu.gemm.packing import layout, packer
from rabbet.backends.cpu.gemm.prefetch import LINE, PERIOD, Wants
from rabbet.backends.cpu.gemm.tiles import micro_kernel
from rabbet.base import dtypes
from rabbet.base.sizes import (
    Dim,
    at_most,
    ceil_div,
    estimate,
    greatest,
    least,
    product,
    substitute,
    unravel,
)
from rabbet.kernels import scalars
from rabbet.kernels.evaluate import Evaluator
from rabbet.kernels.ir import Reg
from rabbet.schedule.buffers import StridedView
from rabbet.schedule.steps import Matmul, stride_along, walk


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
        self.exprs, size = step.expressions(), self.wide.itemsize
        self.written = {store.target.detail for store in step.inner}
        down, across = step.axes[-2:]
        self.streams = [
            expr
            for expr in self.exprs
            if expr.kind == "load" and not expr.operands
            if stride_along(expr.address, across.name) == 1
            if stride_along(expr.address, down.name) not in (0, None)
        ]
        read = set(walk(store.value for store in step.inner)).intersection(self.streams)
        batch, m, inner, n = [max(1, estimate(size, UNKNOWN)) for size in sizes]
        # Steps that lie far apart crowd into a few sets of the cache, and into many pages.
        apart = estimate(a.strides[-1]) * size >= 4 * LINE and inner > 32 and n > 4 * self.lanes
        packs_a = apart or a.dtype != self.wide
        direct = layout(b) == "rows" and b.dtype == self.wide and isinstance(self.n, int)
        self.problem = Problem(size, batch, m, inner, n, packs_a, not direct, len(read))
        self.plan = blocking(self.target, job.threads, self.problem)
        self.width = self.plan.vectors * self.lanes
        moved = batch * (m * inner + inner * n + m * n * len(self.streams)) * size
        near = self.target.cache_bytes // (8 if self.plan.shared else 1)
        self.fetches = moved > near and inner >= PERIOD and m > 2 * self.plan.rows

    def emit(self) -> None:
        k, plan = self.k, self.plan
        # With a named size the blocks keep their size, and it is their number that varies.
        sides = (self.m, plan.rows, plan.row_blocks), (self.n, self.width, plan.column_blocks)
        longest = [ceil_div(ceil_div(estimate(s, UNKNOWN), u), n) * u for s, u, n in sides]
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
        matrix, down, across = unravel(task, (product(self.batch), *counts))
        index = digits(k, matrix, self.batch)
        self.position = {axis.name: n for axis, n in zip(step.axes, index)}
        top, height = self.span(down, counts[0], self.m, plan.rows, self.tallest)
        self.left, self.columns = self.span(across, counts[1], self.n, self.width, self.widest)
        deep = not at_most(self.inner, plan.depth)
        size, self.stride = self.wide.itemsize, self.widest + self.lanes
        sums = k.scratch((self.tallest if deep else plan.rows) * self.stride * size)
        with k.loop(greatest(self.inner, 1), step=plan.depth) as start:
            steps = least(plan.depth, self.inner - start)
            b = self.panels(k.at(step.b, *index, start, self.left), steps)
            for row, a, wants in self.strips(k.at(step.a, *index, top, start), height, steps):
                present = plan.rows if height % plan.rows == 0 else least(plan.rows, height - row)
                strip = k.offset(sums, row * self.stride * size) if deep else sums
                queue = []
                if self.fetches:
                    self.want_next_block(wants, index, start, row)
                    self.want_streams(wants, top + row, start)
                    panels = ceil_div(self.columns, self.width)
                    queue.append(wants.queue(panels * ceil_div(steps, PERIOD)))
                self.multiply((*a, present), b, steps, (strip, self.stride, start, *queue))
                if deep:
                    with k.when(k.index(start + plan.depth) >= k.index(self.inner)):
                        self.epilogue(strip, top + row, present)
                else:
                    self.epilogue(strip, top + row, present)

    def pack(self, source: Reg, place: StridedView, rows: Dim, columns: Dim, *panels: Any) -> None:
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

    def strips(self, source: Reg, height: Dim, steps: Dim) -> Iterator[tuple[Dim, Any, Wants]]:
        """Each strip's first row; where it starts, with its strides by row and by step; and the
        part of A to fetch meanwhile.
        """
        k, a, rows, size = self.k, self.step.a, self.plan.rows, self.wide.itemsize
        (by_row, by_step), item, wants = a.strides[-2:], a.dtype.itemsize, Wants(self.k)
        if not self.problem.packs_a:
            with k.loop(height, step=rows) as row:
                if by_step == 1:
                    following = k.offset(source, (row + rows) * by_row * item)
                    wants.add(following, by_row * item, rows, steps * item)
                yield row, (k.offset(source, row * by_row * size), by_row, by_step), wants
            return
        width = 3 * LINE // size
        group, turned = width // rows * rows, a.permuted([*range(len(self.batch)), -1, -2])
        packed = k.scratch(ceil_div(self.plan.depth, self.lanes) * self.lanes * width * size)
        with k.loop(height, step=group) as first:
            count = least(group, height - first)
            self.pack(
                k.offset(source, first * by_row * item), turned, steps, count, packed, width, 0
            )
            with k.loop(count, step=rows, certain=True) as row:
                if by_row == 1:
                    share = ceil_div(self.plan.depth, group // rows)
                    following = first + group + row // rows * share * by_step
                    wants.add(
                        k.offset(source, following * item), by_step * item, share, group * item
                    )
                yield first + row, (k.offset(packed, row * size), 1, width), wants

    def want_next_block(self, wants: Wants, index: list[Dim], start: Dim, row: Dim) -> None:
        """This strip's share of the next block of B: the one below this, or else beside it."""
        k, b, plan = self.k, self.step.b, self.plan
        if not plan.packs or layout(b) == "neither":
            return
        if plan.column_blocks == 1 and at_most(self.inner, plan.depth):
            return
        more = k.index(start + plan.depth) < k.index(self.inner)
        top = k.name(k.select(more, k.index(start + plan.depth), 0))
        left = k.name(k.select(more, k.index(self.left), k.index(self.left + self.columns)))
        sides = [
            (top, plan.depth, self.inner, b.strides[-2]),
            (left, self.widest, self.n, b.strides[-1]),
        ]
        (first, count, end, stride), (_, length, _, _) = sides[:: 1 if layout(b) == "rows" else -1]
        share, item = ceil_div(count, self.tallest // plan.rows), b.dtype.itemsize
        done = row // plan.rows * share
        present = k.select(
            k.index(left) < k.index(self.n),
            k.index(greatest(least(share, end - first - done), 0)),
            0,
        )
        where = k.offset(k.at(b, *index, top, left), done * stride * item)
        wants.add(where, stride * item, k.name(present, share), length * item)

    def want_streams(self, wants: Wants, top: Dim, start: Dim) -> None:
        """What the epilogue will read and write of a strip."""
        k, (down, across), rows = self.k, self.step.axes[-2:], self.plan.rows
        where = {**self.position, down.name: top, across.name: self.left}
        last = k.index(start + self.plan.depth) >= k.index(self.inner)
        count = k.name(k.select(last, k.index(rows), 0), rows)
        for expr in self.streams:
            item, stride = expr.dtype.itemsize, cast(Dim, stride_along(expr.address, down.name))
            line = k.offset(k.pointer(expr.detail), substitute(expr.address, where) * item)
            wants.add(line, stride * item, count, self.columns * item, expr.detail in self.written)

    def multiply(self, a: Any, b: Any, steps: Dim, c: Any) -> None:
        k, plan, size = self.k, self.plan, self.wide.itemsize

        def tile(column: Dim, columns: int) -> None:
            masked = not plan.packs and columns % self.lanes != 0
            vectors = ceil_div(columns, self.lanes)
            function = micro_kernel(
                self.target, self.wide, plan.rows, vectors, masked, self.fetches
            )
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

    def epilogue(self, strip: Reg, top: Dim, present: Dim) -> None:
        k, (down, across) = self.k, self.step.axes[-2:]
        lanes = min(self.lanes, widest_lanes(self.exprs, self.target))
        once = self.target.cheap_masks and operations(self.exprs) > LONG_BODY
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
