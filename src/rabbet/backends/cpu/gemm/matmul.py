"""The outer loops of a matmul.

A task takes a block of the result. It packs its columns of B, to stay in the second-level cache,
and passes strips of A over them. Each finished strip goes through the epilogue while it is hot.
"""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

from rabbet.backends.cpu.codegen.kernel import Job, generator
from rabbet.backends.cpu.gemm.blocking import Problem, blocking
from rabbet.backends.cpu.gemm.epilogue import Epilogue
from rabbet.backends.cpu.gemm.formats import Format
from rabbet.backends.cpu.gemm.microkernel import Matrix, MicroKernel, at_run_time
from rabbet.backends.cpu.gemm.packing import Panels, layout, pack, row_copier
from rabbet.backends.cpu.gemm.prefetch import LINE, PERIOD, PrefetchQueue, Region, Stream
from rabbet.base.dtypes import DType
from rabbet.base.sizes import Dim, at_most, ceil_div, estimate, greatest, least, product
from rabbet.kernels.ir import Reg
from rabbet.primitives.matmul import matmul
from rabbet.schedule.steps import Product


@generator(matmul, operands="strided", epilogue=True)
def generate_matmul(job: Job, step: Product) -> None:
    MatmulDriver(job, step).emit()


class _Strip(NamedTuple):
    """Rows of A, a tile high."""

    row: Dim  # the first, within the task's block
    start: Reg
    by_row: Dim
    by_step: Dim
    following: list[Region]  # the part of A to prefetch meanwhile


class MatmulDriver:
    """If B comes in panels, `prepacked` is their width in vectors, and `source` what B was.

    The inner dimension is counted in the micro-kernel's steps, of which each takes some `terms`.
    """

    def __init__(
        self, job: Job, step: Product, prepacked: int = 0, source: DType | None = None
    ) -> None:
        self.a, self.b = a, b = step.operands
        self.prepacked = prepacked
        stored = a.dtype, b.dtype if source is None else source
        self.format = Format.best(job.target, *stored, step.node.outputs[0].dtype)
        self.terms, self.wide = self.format.terms, self.format.sums
        *self.batch, self.m, self.length = a.shape
        self.inner, self.n = ceil_div(self.length, self.terms), b.shape[-1]
        self.lanes, size = job.target.lanes(self.wide), self.wide.itemsize
        sizes = [product(self.batch), self.m, self.inner, self.n]
        self.k = job.kernel("matmul", 2 * product([*self.batch, self.m, self.length, self.n]))
        self.epilogue = Epilogue(self.k, step)
        batch, m, inner, n = [max(1, estimate(size)) for size in sizes]
        # Steps that lie far apart crowd into a few sets of the cache, and into many pages.
        apart = estimate(a.strides[-1]) * size >= 4 * LINE and inner > 32 and n > 4 * self.lanes
        whole = a.strides[-1] == 1 and self.length % self.terms == a.strides[-2] % self.terms == 0
        self.packs_a = apart or a.dtype != self.format.a or (self.terms > 1 and not whole)
        plain = b.dtype == self.format.b and self.terms == 1
        direct = layout(b) == "rows" and plain and isinstance(self.n, int)
        read = self.epilogue.streams_read
        problem = Problem(size, batch, m, inner, n, self.packs_a, not direct, read, prepacked)
        self.plan = blocking(self.format.for_tiles(job.target), job.threads, problem)
        self.rows, self.width = self.plan.tile.rows, self.plan.tile.vectors * self.lanes
        # Columns for a narrower tile. Packed panels are padded, so that it needs no mask.
        unit = self.lanes if self.plan.packs else 1
        self.rest = ceil_div(self.n, unit) * unit % self.width if isinstance(self.n, int) else 0
        of_b = 0 if prepacked else inner * n  # which then needs no queue
        moved = batch * (m * inner + of_b + m * n * len(self.epilogue.streams)) * size
        near = job.target.cache_bytes // (8 if self.plan.shared and not prepacked else 1)
        self.prefetches = moved > near and inner >= PERIOD and m > 2 * self.rows

    def emit(self) -> None:
        k, plan = self.k, self.plan
        # With a named size the blocks keep their size, and it is their number that varies.
        sides = (self.m, self.rows, plan.row_blocks), (self.n, self.width, plan.column_blocks)
        longest = [ceil_div(ceil_div(estimate(s), u), n) * u for s, u, n in sides]
        counts = [
            n if isinstance(size, int) else ceil_div(size, most)
            for (size, _, n), most in zip(sides, longest)
        ]
        self.tallest, self.widest = longest
        # Consecutive tasks, which go to one thread, share their rows.
        with k.each_task([*self.batch, *counts], plan.shared) as (*index, down, across):
            self.left, self.columns = self.span(across, counts[1], self.n, self.width, self.widest)
            self.block(index, *self.span(down, counts[0], self.m, self.rows, self.tallest))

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

    def block(self, index: list[Dim], top: Dim, height: Dim) -> None:
        k, plan = self.k, self.plan
        deep, passed = not at_most(self.inner, plan.depth), partial(at_run_time, k)
        size, self.stride = self.wide.itemsize, self.widest + self.lanes
        sums = k.scratch((self.tallest if deep else self.rows) * self.stride * size)
        with k.loop(greatest(self.inner, 1), step=plan.depth) as start:
            steps = least(plan.depth, self.inner - start)
            last = k.index(start + plan.depth) >= k.index(self.inner)
            length = least(plan.depth * self.terms, self.length - start * self.terms)
            b = self.block_of_b(self.b_at(index, start, self.left), length)
            for a in self.strips(k.at(self.a, *index, top, start * self.terms), height, length):
                present = self.rows if height % self.rows == 0 else least(self.rows, height - a.row)
                c = k.offset(sums, a.row * self.stride * size) if deep else sums
                corner, queue = [*index, top + a.row, self.left], None
                if self.prefetches:
                    regions = a.following + self.next_block_of_b(index, start, a.row)
                    finished = k.name(k.select(last, k.index(self.rows), 0), self.rows)
                    regions += self.epilogue.regions(corner, finished, self.columns)
                    periods = ceil_div(self.columns, self.width) * ceil_div(steps, PERIOD)
                    queue = PrefetchQueue.of(k, regions, periods)
                # Strides are passed, so that all matmuls with one tile share a micro-kernel.
                MicroKernel(
                    self.wide,
                    plan.tile,
                    Matrix(a.start, passed(a.by_row), passed(a.by_step)),
                    Matrix.of_vectors(b.start, self.lanes, by_step=passed(b.width)),
                    Matrix.of_vectors(c, self.lanes, by_row=passed(self.stride)),
                    steps,
                    adds=passed(start),
                    present_rows=passed(present),
                    queue=queue,
                    next_b=self.next_panels(start, steps, a.row),
                    dot=self.format.dot,
                ).across(
                    k, self.columns, self.rest, by_column=b.stride // b.width if plan.packs else 1
                )
                with k.when(last) if deep else nullcontext():
                    self.finish(c, corner, present)

    def b_at(self, index: list[Dim], step: Dim, column: Dim) -> Reg:
        return self.k.at(self.b, *index, step * (1 if self.prepacked else self.terms), column)

    def block_of_b(self, source: Reg, length: Dim) -> Panels:
        if self.prepacked:
            return Panels(source, self.width, self.b.strides[1] * self.width)
        if not self.plan.packs:
            return Panels(source, self.b.strides[-2])
        depth = ceil_div(self.plan.depth, self.lanes) * self.lanes
        packed = self.k.scratch(depth * self.widest * self.wide.itemsize)
        panels = Panels(packed, self.width, depth * self.width)
        pack(self.k, self.b, source, (length, self.columns), panels, self.format.b)
        return panels

    def strips(self, source: Reg, height: Dim, length: Dim) -> Iterator[_Strip]:
        k, a, rows, size = self.k, self.a, self.rows, self.wide.itemsize
        (by_row, by_step), item = a.strides[-2:], a.dtype.itemsize
        depth = ceil_div(self.plan.depth, self.lanes) * self.lanes
        if by_step == 1 or not self.packs_a:
            pitch = depth + LINE // size
            with k.loop(height, step=rows) as row:
                start, below = (k.offset(source, n * by_row * item) for n in (row, row + rows))
                following = Region(below, length * item, rows, by_row * item)
                if self.packs_a:
                    copy, count = k.scratch(rows * pitch * size), least(rows, height - row)
                    copier = row_copier(k.target, a.dtype, self.format.a)
                    k.call(copier, start, by_row, count, length, copy, pitch)
                    yield _Strip(row, copy, pitch, 1, [following])
                else:
                    ahead = [following] if by_step == 1 else []
                    yield _Strip(row, start, by_row // self.terms, by_step, ahead)
            return
        width = 6 * LINE // size
        group, transposed = width // rows * rows, a.permuted([*range(len(self.batch)), -1, -2])
        # A strip with a panel to itself stays in the first-level cache.
        narrow = by_row == 1 and rows <= self.lanes
        apart = depth * rows + LINE // size
        packed = k.scratch((group // rows * apart if narrow else depth * width) * size)
        with k.loop(height, step=group) as first:
            count, start = least(group, height - first), k.offset(source, first * by_row * item)
            pack(
                k,
                transposed,
                start,
                (length, count),
                Panels(packed, rows, apart) if narrow else Panels(packed, width),
                self.format.a,
            )
            with k.loop(count, step=rows, certain=True) as row:
                share = ceil_div(self.plan.depth * self.terms, group // rows)
                beside = k.offset(source, (first + group + row // rows * share * by_step) * item)
                following = Region(beside, group * item, share, by_step * item)
                start = k.offset(packed, (row // rows * apart if narrow else row) * size)
                yield _Strip(
                    first + row,
                    start,
                    1,
                    rows if narrow else width,
                    [following] if by_row == 1 else [],
                )

    def next_corner(self, start: Dim) -> tuple[Dim, Dim] | None:
        """Of the next block of B, if it has several: the one below this, or else beside it."""
        k, plan = self.k, self.plan
        if plan.column_blocks == 1 and at_most(self.inner, plan.depth):
            return None
        more = k.index(start + plan.depth) < k.index(self.inner)
        top = k.name(k.select(more, k.index(start + plan.depth), 0))
        return top, k.name(k.select(more, k.index(self.left), k.index(self.left + self.columns)))

    def next_panels(self, start: Dim, steps: Dim, row: Dim) -> Stream | None:
        """This strip's share of the next block of a B that comes in panels."""
        if not (self.prepacked and (corner := self.next_corner(start))):
            return None
        first, row_bytes = self.k.at(self.b, *corner), self.width * self.wide.itemsize
        whole = Stream.of(first, row_bytes, steps, self.tallest // self.rows)
        return whole.after(self.k, row // self.rows * steps)

    def next_block_of_b(self, index: list[Dim], start: Dim, row: Dim) -> list[Region]:
        """This strip's share of the next block of a B that is packed here."""
        k, b, plan = self.k, self.b, self.plan
        packed_here = plan.packs and not self.prepacked and layout(b) != "neither"
        if not (packed_here and (corner := self.next_corner(start))):
            return []
        top, left = corner
        sides = [
            (top * self.terms, plan.depth * self.terms, self.length, b.strides[-2]),
            (left, self.widest, self.n, b.strides[-1]),
        ]
        (first, count, end, stride), (_, length, _, _) = sides[:: 1 if layout(b) == "rows" else -1]
        share, item = ceil_div(count, self.tallest // self.rows), b.dtype.itemsize
        done = row // self.rows * share
        present = k.select(
            k.index(left) < k.index(self.n),
            k.index(greatest(least(share, end - first - done), 0)),
            0,
        )
        where = k.offset(self.b_at(index, top, left), done * stride * item)
        return [Region(where, length * item, k.name(present, share), stride * item)]

    def finish(self, sums: Reg, corner: list[Dim], rows: Dim) -> None:
        k, lanes, (*index, top, left) = self.k, self.epilogue.lanes, corner
        whole = self.n % lanes == 0 and not isinstance(self.columns, int)
        with k.loop(rows, certain=True) as row:
            self.epilogue.row(
                [*index, top + row, left],
                self.columns // lanes * lanes if whole else self.columns,
                lambda column: [k.load(sums, row * self.stride + column, self.wide, lanes)],
            )
