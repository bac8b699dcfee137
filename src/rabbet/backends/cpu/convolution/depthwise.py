"""Depthwise convolution of channels-last images, which it reads where they are.

Its few multiplications for each element would not pay for the copies that `boxes` makes. Results
are taken in the order of memory, a tile of a row at a time, with a vector of channels in registers.
Taps that fall on padding are left out: along the last spatial axis by code for each kind of tile,
and along the others by a list of the source's rows that each row of results reads.

Filters, and the sums that become their gradient, are (vectors of channels, taps, lanes).
"""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

from rabbet.backends.cpu.codegen.kernel import Job, Kernel, digits, runs
from rabbet.backends.cpu.convolution.method import dot, loops
from rabbet.backends.cpu.convolution.pooling import inside_all
from rabbet.backends.cpu.gemm.epilogue import Epilogue
from rabbet.backends.cpu.gemm.formats import sums_of
from rabbet.backends.cpu.gemm.microkernel import multiply_add
from rabbet.backends.cpu.gemm.packing import load_wide
from rabbet.backends.cpu.gemm.prefetch import LINE, Region, prefetch
from rabbet.base.dtypes import int64
from rabbet.base.sizes import Dim, Shape, ceil_div, dense_strides, estimate, least, product
from rabbet.kernels.ir import Reg
from rabbet.primitives.windows import Window
from rabbet.schedule.buffers import StridedView
from rabbet.schedule.steps import Call, Product

# Along the last spatial axis:
_WIDEST = 7  # taps, each of which takes a register
_FARTHEST = 16  # padding and reach, which the kinds of tile grow with
_LONGEST_STRIDE = 4
_LONGEST_TILE = 12
_LONGEST_ROW = 4096  # a task has whole rows

_MOST_TERMS = 1024  # tiles that are added to a filter's sum one after another
_TASKS = 4  # for each thread
_AHEAD = 4096  # bytes of prefetching, at the least


_Channels = tuple[Dim, Reg | None]  # a vector's first, and its mask


class _Term(NamedTuple):
    """A product in a tile. Pixels count from the tile's first."""

    source: int
    result: int
    tap: int


class _Tile(NamedTuple):
    row: list[Dim]  # the image, and the position on all spatial axes but the last
    number: Dim
    table: Reg  # for each row of taps that is not on padding, the offsets of its source and filters
    entries: Dim


class _Vector(NamedTuple):
    """Channels of a tile."""

    channel: Dim
    mask: Reg | None
    terms: tuple[_Term, ...]


def suits(job: Job, step: Product | Call, results: Shape) -> bool:
    """Whether these kernels take a fused convolution or gradient, whose rows are `results`."""
    params, source = step.node.params, step.operands[0].shape
    window: Window = params["window"]
    if params["pool"] or params["planar_images"] or params["planar_results"]:
        return False
    if not (isinstance(source[-2], int) and isinstance(results[-2], int)):
        return False
    depthwise = params["groups"] == source[-1] == results[-1] != 1
    small = window.size[-1] <= _WIDEST and window.stride[-1] <= _LONGEST_STRIDE
    near = max(window.reach[-1], window.before[-1], window.after[-1]) <= _FARTHEST
    shared = estimate(product(results[:-2])) >= job.threads and results[-2] <= _LONGEST_ROW
    return depthwise and small and near and shared


class _Depthwise:
    """The loops of all three kernels. With `transposed`, the results are the window's images."""

    def __init__(self, job: Job, step: Product | Call, results: Shape, transposed: bool) -> None:
        self.job, self.source, self.transposed = job, step.operands[0], transposed
        self.window: Window = step.node.params["window"]
        *self.rows, width, channels = results
        assert isinstance(width, int) and isinstance(channels, int)
        self.width, self.channels, self.dtype = width, channels, sums_of(self.source.dtype)
        self.source_size = self.source.dtype.itemsize
        self.lanes, self.itemsize = job.target.lanes(self.dtype), self.dtype.itemsize
        self.vectors = ceil_div(channels, self.lanes)
        self.filter_size = self.vectors * self.window.taps * self.lanes
        stride = self.window.stride[-1]
        period = stride if transposed else 1  # of the taps that results read
        longest = min(_LONGEST_TILE, job.target.registers - self.window.size[-1] - 1)
        self.tiles = ceil_div(width, longest // period * period)
        self.length = ceil_div(width, self.tiles * period) * period
        self.advance = self.length // stride if transposed else self.length * stride
        self.flops = 2 * self.window.taps * product(self.source.shape if transposed else results)
        moved = product(self.source.shape) + product(results)
        self.threads = job.threads_for(estimate(self.flops // 4 + 2 * moved) / self.lanes)

    @contextmanager
    def tiles_of(self, k: Kernel, task: Dim, tasks: int) -> Iterator[_Tile]:
        count, table = product(self.rows), k.local(16 * product(self.window.size[:-1]))
        first = task * count // tasks
        with k.loop((task + 1) * count // tasks - first) as done:
            row = digits(k, first + done, self.rows)
            entries = self._list_rows(k, row[1:], table)
            with k.loop(self.tiles) as number:
                yield _Tile(row, number, table, entries)

    def _list_rows(self, k: Kernel, row: Sequence[Dim], table: Reg) -> Dim:
        window, count = self.window, k.variable(k.index(0))
        with loops(k, window.size[:-1]) as taps:
            shifts = [
                tap * gap - low for tap, gap, low in zip(taps, window.dilation, window.before)
            ]
            axes = list(zip(row, shifts, window.stride))
            if self.transposed:
                read = [(n - shift) // stride for n, shift, stride in axes]
                between = [(n - shift) % stride for n, shift, stride in axes]
            else:
                read, between = [n * stride + shift for n, shift, stride in axes], []
            entry = k.get(count)
            filters = dot(taps, dense_strides(window.size)) * self.lanes * self.itemsize
            source = dot(read, self.source.strides[1:]) * self.source_size
            for word, offset in enumerate((source, filters)):
                k.store(table, entry * 2 + word, k.index(offset))
            inside = inside_all(k, read + between, [*self.source.shape[1:-2], *[1] * len(between)])
            k.set(count, k.select(inside, entry + 1, entry))
        return k.name(k.get(count), product(window.size[:-1]))

    def _terms(self, tile: int) -> tuple[_Term, ...]:
        size, stride, dilation, before, _ = (each[-1] for each in self.window)
        length, terms = min(self.length, self.width - tile * self.length), []
        for result, tap in itertools.product(range(length), range(size)):
            if self.transposed:
                source, between = divmod(result + before - tap * dilation, stride)
            else:
                source, between = result * stride + tap * dilation - before, 0
            if not between and 0 <= tile * self.advance + source < estimate(self.source.shape[-2]):
                terms.append(_Term(source, result, tap))
        return tuple(sorted(terms))

    def channels_of(self, k: Kernel, tile: _Tile, streams: list[Region]) -> Iterator[_Channels]:
        """A loop over vectors, each of which prefetches its share of a later tile."""
        streams = self._fresh_rows(k, tile) + streams
        for channel, mask in runs(k, 0, self.channels, self.lanes, once=True):
            for start, length, *_, written in streams:
                nbytes = estimate(length)
                share = ceil_div(nbytes, self.vectors)
                later = k.offset(start, channel // self.lanes * share)
                for line in range(0, share, LINE):
                    prefetch(k, later, max(nbytes, _AHEAD) + line, written)
            yield channel, mask

    def kinds_of(self, k: Kernel, tile: _Tile, channels: _Channels) -> Iterator[_Vector]:
        """A branch for each run of tiles with the same terms."""
        for terms, run in itertools.groupby(range(self.tiles), self._terms):
            numbers = list(run)
            with k.when(inside_all(k, [tile.number - numbers[0]], [len(numbers)])):
                yield _Vector(*channels, terms)

    def _fresh_rows(self, k: Kernel, tile: _Tile) -> list[Region]:
        """Those of the source that no earlier row of results has read."""
        window, (image, *row) = self.window, tile.row
        axes = zip(row, window.stride, window.reach, window.before)
        if self.transposed:
            last = [(n + before) // stride for n, stride, _, before in axes]
        else:
            last = [n * stride + reach - 1 - before for n, stride, reach, before in axes]
        start = k.at(self.source, image, *last, tile.number * self.advance)
        count = 1 if self.transposed or not row else min(window.stride[-2], window.size[-2])
        apart = self.source.strides[-3] * self.source_size
        nbytes = self.advance * self.channels * self.source_size
        return [Region(k.offset(start, -n * apart), nbytes) for n in range(count)]

    @contextmanager
    def row_of_taps(
        self, k: Kernel, tile: _Tile, vector: _Vector, filters: Reg
    ) -> Iterator[tuple[Reg, Iterator[tuple[Reg, _Term]]]]:
        """A loop over the listed rows. It gives their filters, and each term with its source."""
        first = tile.number * self.advance * self.channels + vector.channel
        source = k.offset(k.at(self.source, tile.row[0]), first * self.source_size)
        filters = k.offset(filters, vector.channel * self.window.taps * self.itemsize)

        def terms(row: Reg) -> Iterator[tuple[Reg, _Term]]:
            for pixel, readers in itertools.groupby(vector.terms, lambda term: term.source):
                x = load_wide(
                    k, row, pixel * self.channels, self.source.dtype, self.lanes, vector.mask
                )
                yield from ((x, term) for term in readers)

        with k.loop(tile.entries) as entry:
            row, taps = (k.load(tile.table, 2 * entry + word, int64) for word in range(2))
            yield k.offset(filters, taps), terms(k.offset(source, row))


def _each_vector(k: Kernel, weights: StridedView) -> Iterator[tuple[Dim, Reg, Reg | None]]:
    """Loops over the filters' vectors. They give its index, its weights' indices and a mask."""
    taps, lanes = product(weights.shape[1:]), k.target.lanes(weights.dtype)
    for channel, mask in runs(k, 0, weights.shape[0], lanes, once=True):
        with k.loop(taps) as tap:
            first = channel * taps
            yield first + tap * lanes, k.index(first + tap) + k.lane_numbers(lanes) * taps, mask


def pack_filters(k: Kernel, weights: StridedView, filters: StridedView) -> None:
    lanes = k.target.lanes(weights.dtype)
    for index, each, mask in _each_vector(k, weights):
        k.store(k.at(filters), index, load_wide(k, k.at(weights), each, weights.dtype, lanes, mask))


def results(job: Job, step: Product, transposed: bool, filters: StridedView | None = None) -> None:
    """The convolution or, `transposed`, its images' gradient."""
    plan = _Depthwise(job, step, step.node.outputs[0].shape, transposed)
    dtype, lanes, length = plan.dtype, plan.lanes, plan.length
    if filters is None:
        filters = job.shared(dtype, plan.filter_size)
        pack_filters(job.kernel("pack_filters"), step.operands[1], filters)

    k, tasks = job.kernel("depthwise", plan.flops), plan.threads * _TASKS if plan.threads > 1 else 1
    epilogue, sums = Epilogue(k, step), k.scratch(length * lanes * plan.itemsize)

    def summed(pixel: Dim, lane: Dim) -> list[Reg]:
        return [k.load(sums, pixel * lanes + lane, dtype, epilogue.lanes)]

    with plan.tiles_of(k, k.tasks(tasks), tasks) as tile:
        first = tile.number * length
        streams = list(epilogue.regions([*tile.row, first, 0], 1, length * plan.channels))
        present = least(length, plan.width - first) if plan.width % length else length
        for channel, mask in plan.channels_of(k, tile, streams):
            for vector in plan.kinds_of(k, tile, (channel, mask)):
                totals = [k.variable(k.literal(0, dtype, lanes)) for _ in range(length)]
                with plan.row_of_taps(k, tile, vector, k.at(filters)) as (taps, terms):
                    used = sorted({term.tap for term in vector.terms})
                    w = {tap: k.load(taps, tap * lanes, dtype, lanes) for tap in used}
                    for x, (_, n, tap) in terms:
                        k.set(totals[n], multiply_add(k, None, x, w[tap], k.get(totals[n])))
                for n, total in enumerate(totals):
                    k.store(sums, n * lanes, k.get(total))
            count = lanes if mask is None else least(lanes, plan.channels - channel)
            with k.loop(present, certain=True) as n:
                epilogue.row([*tile.row, first + n, channel], count, partial(summed, n))


def filter_gradient(job: Job, call: Call) -> None:
    g = call.operands[1]
    plan = _Depthwise(job, call, g.shape, transposed=False)
    dtype, lanes, channels = plan.dtype, plan.lanes, plan.channels
    tiles = max(1, estimate(product(plan.rows))) * plan.tiles
    tasks = plan.threads * ceil_div(tiles, plan.threads * _MOST_TERMS)
    k = job.kernel("depthwise_weight", plan.flops)
    task, parts = k.tasks(tasks), job.shared(dtype, tasks, plan.filter_size)
    with k.loop(plan.filter_size, step=lanes) as index:
        k.store(k.at(parts, task), index, k.literal(0, dtype, lanes))
    with plan.tiles_of(k, task, tasks) as tile:
        start = k.at(g, *tile.row, tile.number * plan.length)
        stream = Region(start, plan.length * channels * g.dtype.itemsize)
        each = plan.channels_of(k, tile, [stream])
        for vector in (v for vectors in each for v in plan.kinds_of(k, tile, vectors)):
            gs = {
                n: load_wide(k, start, n * channels + vector.channel, g.dtype, lanes, vector.mask)
                for n in sorted({term.result for term in vector.terms})
            }
            with plan.row_of_taps(k, tile, vector, k.at(parts, task)) as (taps, terms):
                sums: dict[int, Reg] = {}
                for x, (_, n, tap) in terms:
                    sums[tap] = k.fma(x, gs[n], sums[tap]) if tap in sums else x * gs[n]
                for tap, value in sums.items():
                    k.store(taps, tap * lanes, k.load(taps, tap * lanes, dtype, lanes) + value)

    k = job.kernel("sum_filters")
    for index, weights, mask in _each_vector(k, call.results[0]):
        total = k.variable(k.literal(0, dtype, lanes))
        with k.loop(tasks) as task:
            k.set(total, k.get(total) + k.load(k.at(parts, task), index, dtype, lanes))
        k.store(k.at(call.results[0]), weights, k.get(total), mask)
