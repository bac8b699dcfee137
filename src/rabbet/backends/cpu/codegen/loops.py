"""Kernels for fused loops: the choice of a vector axis, the order of the others, and the tasks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from rabbet.backends.cpu.codegen.kernel import Job, Kernel, runs
from rabbet.backends.cpu.codegen.rereads import arranged
from rabbet.backends.cpu.codegen.shuffles import across_each, transposed
from rabbet.backends.cpu.codegen.totals import Sums
from rabbet.backends.cpu.codegen.vectorization import LONG_BODY, Vectorization, vectorize
from rabbet.backends.cpu.runtime import frame
from rabbet.base import dtypes
from rabbet.base.sizes import (
    Dim,
    at_most,
    ceil_div,
    dense_strides,
    estimate,
    least,
    named,
    product,
    substitute,
)
from rabbet.kernels.evaluate import Evaluator
from rabbet.kernels.ir import Reg
from rabbet.schedule.steps import Axis, Expr, Loop, Store, stride_along, walk

_TASKS_PER_THREAD = 4  # so that a thread which is held up can have work stolen
_LEAST_TASK = 20_000  # cycles, for any task beyond a thread's first
_WIDEST_STRIP = 2048  # columns whose sums stay in the first-level cache
_BAND, _TALL_BAND = 8, 64  # rows that are summed apart: of a wide strip, and of a narrow one
_AHEAD = 4096  # bytes

Position = dict[str, Dim]


class _Band(NamedTuple):
    """Consecutive points along the reduced axis `name`."""

    first: Position
    name: str
    rows: Dim


def generate_loop(job: Job, loop: Loop, errors: Sequence[int] = ()) -> None:
    """`errors` has the number of each check's handler."""
    for each in arranged(job, loop):
        _generate(job, each, errors)


def _generate(job: Job, loop: Loop, errors: Sequence[int]) -> None:
    simd = vectorize(loop, job.target)
    threads = job.threads_for(simd.cycles)
    wanted = threads * max(1, min(_TASKS_PER_THREAD, int(simd.cycles / threads / _LEAST_TASK)))
    job.flops = job.flops + simd.flops * product(axis.size for axis in loop.axes)
    free = [axis for axis in loop.axes if axis.role == "free"]
    vectors = [axis for axis in (simd.across, simd.along) if axis and axis in free]
    rows = [axis for axis in free if axis is not simd.along]
    # Threads that took a few columns each would all pass over every row.
    narrow = estimate(product(axis.size for axis in rows)) < threads
    if simd.along in free:
        narrow = narrow and estimate(simd.along.size) < 64 * threads * simd.lanes
    long = [a for a in loop.axes if a.role == "reduced" and estimate(a.size) >= 4 * threads]
    if threads > 1 and narrow and long:
        _in_parts(job, loop, simd, long[0], threads)
        return
    nest = _Nest(job.kernel("loop"), loop, simd, errors)
    if threads > 1 and not loop.checks:
        axes = [axis for axis in free if axis not in vectors]
        # Only the axis that is cut keeps runs of points, so a square has just one of its two here.
        axes += [max(vectors, key=lambda axis: estimate(axis.size))] if vectors else []
        nest.share(axes, threads, wanted)
    nest.emit()


def _in_parts(job: Job, loop: Loop, simd: Vectorization, axis: Axis, parts: int) -> None:
    """Reduce each part of an axis as a task, and then reduce the parts."""
    free = [other for other in loop.axes if other.role == "free"]
    sizes = [other.size for other in free]
    flat = sum(named(a.name) * stride for a, stride in zip(free, dense_strides(tuple(sizes))))
    kernel = job.kernel("parts")
    part, stores, merged = kernel.tasks(parts), [], {}
    for total in simd.totals:
        wide = dtypes.accumulator(total.dtype)
        # Parts lie a cache line apart at the least, so that no two threads write to one.
        view = job.shared(wide, parts, ceil_div(product(sizes), 16) * 16)
        written, read = (
            Expr("load", wide, view.storage, (), number * view.strides[0] + flat)
            for number in (part, named("#part"))
        )
        stores.append(Store(written, replace(total, dtype=wide)))
        merged[total] = replace(total, operands=(read,))
    first = replace(loop, outer=stores)
    nest = _Nest(kernel, first, simd._replace(totals=[store.value for store in stores]))
    nest.cut(axis, part, parts)
    nest.emit()
    for expr in walk([e for store in loop.outer for e in store], into_totals=False):
        if expr not in merged:
            merged[expr] = replace(expr, operands=tuple(merged[x] for x in expr.operands))
    outer = [Store(merged[target], merged[value]) for target, value in loop.outer]
    second = replace(loop, axes=[Axis(parts, "reduced", "#part"), *free], inner=[], outer=outer)
    _Nest(job.kernel("merge"), second, vectorize(second, job.target)).emit()


class _Nest:
    def __init__(
        self, k: Kernel, loop: Loop, simd: Vectorization, errors: Sequence[int] = ()
    ) -> None:
        self.k, self.loop, self.simd, self.errors = k, loop, simd, errors
        self.ranges: dict[str, tuple[Dim, Dim]] = {a.name: (0, a.size) for a in loop.axes}
        self.written = {store.target.detail for store in loop.inner + loop.outer}
        self.once = simd.operations > LONG_BODY and (
            k.target.cheap_masks or simd.operations > 8 * LONG_BODY
        )

    def cut(self, axis: Axis, number: Dim, parts: int) -> None:
        """Limit an axis to one of so many nearly equal parts, which may be empty."""
        unit = self.simd.lanes if axis in (self.simd.along, self.simd.across) else 1
        size = ceil_div(ceil_div(axis.size, unit), parts) * unit
        if size * parts == axis.size:
            self.ranges[axis.name] = number * size, size
            return
        k = self.k
        start = k.name(k.index(least(number * size, axis.size)))
        count = k.index(least(size, axis.size - start))
        if axis.size % unit == 0:
            self.ranges[axis.name] = start, k.name(k.op("div", count, unit), size // unit) * unit
        else:
            self.ranges[axis.name] = start, k.name(count, size)

    def share(self, axes: Sequence[Axis], threads: int, wanted: int) -> None:
        """Make a task of each point of the first few axes and each part of the next."""
        count: Dim = 1
        for depth, axis in enumerate(axes):
            unit = {self.simd.along: 4, self.simd.across: 1}.get(axis, 0) * self.simd.lanes or 1
            size, needed = estimate(ceil_div(axis.size, unit)), ceil_div(wanted, estimate(count))
            if size >= needed or axis is axes[-1]:
                even = [n for n in range(needed, 0, -1) if size % n == 0 and n % threads == 0]
                parts = even[0] if even else max(1, min(size, needed))
                task = self.k.tasks(count * parts)
                self.cut(axis, task % parts, parts)
                for outer in reversed(axes[:depth]):
                    self.ranges[outer.name] = task // parts % outer.size, 1
                    parts = parts * outer.size
                return
            count = count * axis.size

    def points(self, axes: Sequence[Axis], position: Position) -> Iterator[Position]:
        if not axes:
            yield position
            return
        start, count = self.ranges[axes[0].name]
        with self.k.loop(count) as done:
            yield from self.points(axes[1:], {**position, axes[0].name: start + done})

    def at(
        self, position: Position, axis: Axis | None, lanes: int, mask: Reg | None = None
    ) -> Evaluator:
        name = axis.name if axis else None
        return Evaluator(self.k, self.k.pointer, self.written, position, name, lanes, mask)

    def vectors(
        self, position: Position, span: tuple[Dim, Dim] | None = None
    ) -> Iterator[Evaluator]:
        """Each run of points along the vector axis, or along the start and count of `span`."""
        along, lanes = self.simd.along, self.simd.lanes
        if along is None:
            yield self.at(position, None, 1)
            return
        start, count = span or self.ranges[along.name]
        for first, mask in runs(self.k, start, count, lanes, self.once):
            yield self.at({**position, along.name: first}, along, lanes, mask)

    def emit(self) -> None:
        along = self.simd.along
        free, others = (
            [a for a in self.loop.axes if (a.role == "free") == side and a is not along]
            for side in (True, False)
        )
        if along and (across := self.simd.across):
            for position in self.points([axis for axis in free if axis is not across], {}):
                self.squares(position, along, across)
        elif not self.simd.totals:
            for position in self.points(others + free, {}):
                for point in self.vectors(position):
                    self.check(point)
                    point.store(self.loop.inner)
        elif along is not None and along.role == "reduced":
            self.rows(free, along, others)
        else:
            for position in self.points(free, {}):
                self.columns(position, others)

    def squares(self, position: Position, along: Axis, across: Axis) -> None:
        k, lanes, loads = self.k, self.simd.lanes, self.simd.transposed
        types = [dtypes.accumulator(load.dtype) for load in loads]
        rooms = [k.local(lanes * lanes * dtype.itemsize) for dtype in types]
        (top, height), (left, width) = self.ranges[across.name], self.ranges[along.name]
        with k.loop(height, step=lanes) as down, k.loop(width, step=lanes) as right:
            rows, columns = (
                lanes if size % lanes == 0 else least(lanes, size - done)
                for size, done in ((height, down), (width, right))
            )
            corner = {**position, across.name: top + down, along.name: left + right}
            lines = [
                self.at(where, across, lanes, k.first_lanes(rows, lanes))
                for n in range(lanes)
                for where in [corner | {along.name: left + right + least(n, columns - 1)}]
            ]
            for load, room in zip(loads, rooms):
                for row, vector in enumerate(transposed(k, [line(load) for line in lines])):
                    k.store(room, row * lanes, vector)
            with k.loop(rows, certain=True) as row:
                where = corner | {across.name: top + down + row}
                point = self.at(where, along, lanes, k.first_lanes(columns, lanes))
                for load, room, dtype in zip(loads, rooms, types):
                    point.values[load] = k.load(room, row * lanes, dtype, lanes)
                point.store(self.loop.inner)

    def check(self, point: Evaluator) -> None:
        k = self.k
        for check, number in zip(self.loop.checks, self.errors):
            with k.when(point(check.fails)):
                value, size = point(check.value), k.index(check.node.params.get("size", 0))
                with k.when(frame.swap_if(k, k.frame, 0, number)):
                    k.store(k.frame, frame.VALUE, value)
                    k.store(k.frame, frame.SIZE, size)
                k.emit("return")

    def sums(self, lanes: int, others: Sequence[Axis]) -> Sums:
        terms = product(axis.size for axis in others)
        running = any(axis.role == "running" for axis in others)
        return Sums(self.k, self.simd.totals, lanes, terms, running)

    def columns(self, position: Position, others: Sequence[Axis]) -> None:
        """Reduce with one result in each lane."""
        k, along, lanes = self.k, self.simd.along, self.simd.lanes
        start, count = self.ranges[along.name] if along else (0, 1)
        if along is None or (isinstance(count, int) and count <= self.simd.unroll * lanes):
            names = [along.name] if along else []
            strips = [
                (dict.fromkeys(names, start + n), k.first_lanes(count - n, lanes))
                for n in range(0, count, lanes)
            ]
            held = [self.sums(lanes, others).in_registers() for _ in strips]
            for band in self.bands(others, position, _TALL_BAND if held[0].long else 1):
                with self.subtotals(held, band) as (inner, parts):
                    for (where, mask), sums in zip(strips, parts):
                        self.accumulate(self.at(inner | where, along, lanes, mask), sums)
            for (where, mask), sums in zip(strips, held):
                self.finish(self.at(position | where, along, lanes, mask), sums.values())
            return
        width = max(1, estimate(count, _WIDEST_STRIP))  # a bound, for a named size
        room = ceil_div(width, ceil_div(width, _WIDEST_STRIP) * lanes) * lanes
        held_in = self.sums(lanes, others).in_memory(room)
        with k.loop(count, step=room) as done:
            span = start + done, least(room, count - done)
            with k.loop(span[1], step=lanes) as column:
                held_in(column).clear()
            for band in self.bands(others, position, _BAND if held_in(0).long else 1):
                for first, mask in runs(k, *span, lanes, self.once):
                    with self.subtotals([held_in(first - span[0])], band) as (inner, (sums,)):
                        point = self.at(inner | {along.name: first}, along, lanes, mask)
                        self.fetch_below(point, band, room // lanes * k.target.vector_bytes)
                        self.accumulate(point, sums)
            for point in self.vectors(position, span):
                self.finish(point, held_in(point.position[along.name] - span[0]).values())

    def bands(self, axes: Sequence[Axis], position: Position, height: int) -> Iterator[_Band]:
        """Loops over reduced axes, `height` points of the last at a time."""
        name = axes[-1].name if axes else ""
        if height == 1:
            yield from (_Band(point, name, 1) for point in self.points(axes, position))
            return
        start, count = self.ranges[name]
        for outer in self.points(axes[:-1], position):
            with self.k.loop(count, step=height) as done:
                rows = height if count % height == 0 else least(height, count - done)
                yield _Band(outer | {name: start + done}, name, rows)

    @contextmanager
    def subtotals(self, held: list[Sums], band: _Band) -> Iterator[tuple[Position, list[Sums]]]:
        """A loop over a band, whose terms meet in registers. So the float64 accumulators of a
        long sum are touched just once.
        """
        first, name, rows = band
        if rows == 1:
            yield first, held
            return
        parts = [Sums(self.k, each.totals, each.lanes, 1, False).in_registers() for each in held]
        with self.k.loop(rows, certain=True) as row:
            yield first | {name: first[name] + row}, parts
        for sums, part in zip(held, parts):
            sums.absorb(part)

    def fetch_below(self, point: Evaluator, band: _Band, row_bytes: int) -> None:
        """Ask for a later band's part of a strip, since the processor cannot foresee the jump."""
        k, along, (first, name, rows) = self.k, self.simd.along, band
        assert along
        height, column = estimate(rows), point.position[along.name]
        later = first[name] + max(height, ceil_div(_AHEAD, row_bytes))
        row = point.position[name] - first[name]
        whole_rows = self.ranges[along.name][1] == along.size and at_most(along.size, _WIDEST_STRIP)
        for load in walk(self.simd.totals):
            if load.kind != "load" or load.operands or stride_along(load.address, along.name) != 1:
                continue
            if (stride := stride_along(load.address, name)) == 0:
                continue
            where = {name: later + row}
            if whole_rows and stride == along.size:
                # The band is one run of memory, which comes faster in order.
                where = {name: later, along.name: column * height + row * point.lanes}
            address = substitute(load.address, {**point.position, **where})
            line = k.pointer(load.detail), k.index(address * load.dtype.itemsize)
            k.emit("prefetch", line, None, 2 if height > 1 else None)  # the cache that has room

    def rows(self, free: Sequence[Axis], along: Axis, others: Sequence[Axis]) -> None:
        """Reduce along the vectors. Several rows' vectors become one vector of results."""
        k, lanes, totals = self.k, self.simd.lanes, self.simd.totals
        if not free or self.simd.rows == 1:
            for position in self.points(free, {}):
                sums = self.row(position, along, others)
                results = [
                    k.across_lanes(x, sums.combiner(t)) for t, x in zip(totals, sums.values())
                ]
                self.finish(self.at(position, None, 1), results)
            return
        last, height = free[-1], self.simd.rows
        start, count = self.ranges[last.name]
        held_in = self.row_sums(along, others).in_memory(height * lanes)
        for row in range(height):
            held_in(row * lanes).clear()
        for position in self.points(free[:-1], {}):
            with k.loop(count, step=height) as done:
                present = height if count % height == 0 else least(height, count - done)
                with k.loop(present, certain=True) as row:
                    sums = self.row({**position, last.name: start + done + row}, along, others)
                    held_in(row * lanes).assign(sums.values())
                stacks = zip(*[held_in(row * lanes).values() for row in range(height)])
                results = [across_each(k, s, sums.combiner(t)) for t, s in zip(totals, stacks)]
                where, mask = {**position, last.name: start + done}, k.first_lanes(present, height)
                self.finish(self.at(where, last, height, mask), results)

    def row_sums(self, along: Axis, others: Sequence[Axis]) -> Sums:
        vectors = ceil_div(self.ranges[along.name][1], self.simd.lanes * self.simd.unroll)
        return self.sums(self.simd.lanes, [*others, along._replace(size=vectors)])

    def row(self, position: Position, along: Axis, others: Sequence[Axis]) -> Sums:
        lanes, unroll = self.simd.lanes, self.simd.unroll
        held = [self.row_sums(along, others).in_registers() for _ in range(unroll)]
        start, count = self.ranges[along.name]
        rest = count % (unroll * lanes) if unroll > 1 else count
        for inner in self.points(others, position):
            if count - rest != 0:
                with self.k.loop(count - rest, step=unroll * lanes) as done:
                    for n, sums in enumerate(held):
                        where = {**inner, along.name: start + done + n * lanes}
                        self.accumulate(self.at(where, along, lanes), sums)
            for point in self.vectors(inner, (start + (count - rest), rest)) if rest != 0 else ():
                self.accumulate(point, held[0], point.mask)
        for other in held[1:]:
            held[0].absorb(other)
        return held[0]

    def accumulate(self, point: Evaluator, sums: Sums, mask: Reg | None = None) -> None:
        sums.add(point, mask)
        if sums.running:
            point.values.update(zip(sums.totals, sums.narrowed(sums.values())))
        point.store(self.loop.inner)

    def finish(self, point: Evaluator, results: Sequence[Reg]) -> None:
        if self.loop.outer:
            point.values.update(zip(self.simd.totals, self.sums(1, ()).narrowed(results)))
            point.store(self.loop.outer)
