"""The kernels of pooling. Vectors run along the channels, and each task takes rows of pixels."""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from rabbet.backends.cpu.codegen.kernel import Job, Kernel, generator, lanes_for, runs
from rabbet.backends.cpu.convolution.method import dot, loops
from rabbet.base.dtypes import accumulator, bool_, int32, uint64
from rabbet.base.sizes import Dim, at_most, ceil_div, dense_strides, estimate, product
from rabbet.kernels import scalars
from rabbet.kernels.ir import Reg, Variable
from rabbet.primitives.pooling import max_pool, sum_pool, unpool
from rabbet.primitives.windows import Window
from rabbet.schedule.buffers import StridedView
from rabbet.schedule.steps import Call

_MOST_UNROLLED = 9  # taps
_TASKS = 8  # for each thread


def within(k: Kernel, position: Reg, size: Dim | Reg) -> Reg:
    """Whether 0 <= position < size."""
    return position.bitcast(uint64) < k.index(size).bitcast(uint64)


def inside_all(k: Kernel, position: Sequence[Dim], sizes: Sequence[Dim]) -> Reg:
    doubts = [
        within(k, k.index(n), size)
        for n, size in zip(position, sizes)
        if not (at_most(0, n) and at_most(n + 1, size))
    ]
    return functools.reduce(operator.and_, doubts) if doubts else k.literal(True, bool_)


def contest(k: Kernel, best: Reg, choice: Reg, value: Reg, tap: Reg | int) -> tuple[Reg, Reg]:
    """The maximum and its choice, after an earlier tap has been seen."""
    wins = (value >= best) | value.ne(value)
    return k.select(wins, value, best), k.select(wins, tap, choice)


class _Vectors:
    """The vector at hand, in a loop over all of a result's."""

    def __init__(self, job: Job, call: Call, taps: int) -> None:
        self.result = call.results[0]
        self.wide, size = accumulator(self.result.dtype), product(self.result.shape)
        self.lanes = lanes_for(self.result.shape[-1], job.target.lanes(self.wide))
        self.k = job.kernel(call.node.primitive.name, size * taps)
        self.threads = job.threads_for(estimate(size) * (taps + 1) / self.lanes)

    def pixels(self) -> Iterator[list[Dim]]:
        """Loops over the vectors. They give each one's pixel, and set its `channel` and `mask`."""
        k, (*outer, last, channels) = self.k, self.result.shape
        # The few rows of one image, or the one row of a sound, are cut into strips.
        strips = ceil_div(self.threads, max(1, estimate(product(outer), 1)))
        with k.each_in_runs([*outer, strips], self.threads, _TASKS) as (*row, strip):
            first = strip * last // strips
            with k.loop((strip + 1) * last // strips - first) as column:
                for run in runs(k, 0, channels, self.lanes):
                    self.channel, self.mask = run
                    yield [*row, first + column]

    def taps(self, counts: Sequence[int]) -> Iterator[Sequence[Any]]:
        if product(counts) <= _MOST_UNROLLED:
            yield from itertools.product(*map(range, counts))
        else:
            with loops(self.k, counts) as index:
                yield index

    def load(self, place: StridedView, start: Reg) -> Reg:
        k, stored = self.k, scalars.stored_as(place.dtype)
        value = k.load(start, self.channel, stored, self.lanes, self.mask)
        return scalars.after_load(value, place.dtype)

    def store(self, place: StridedView, pixel: Sequence[Dim], value: Reg) -> None:
        stored = scalars.before_store(value, place.dtype)
        self.k.store(self.k.at(place, *pixel), self.channel, stored, self.mask)

    def number(self, tap: Sequence[Dim], window: Window) -> Reg:
        return self.k.index(dot(tap, dense_strides(window.size))).convert(int32)

    def add(self, total: Variable, call: Call, pixels: Any, tap: Any, inside: Reg) -> None:
        """Add the first operand's vector, where any second one chooses this tap. Each is read at
        its own pixel.
        """
        k, number = self.k, self.number(tap, call.node.params["window"])
        # Addresses that are made outside a branch can leave the loops.
        starts = [k.at(place, *pixel) for place, pixel in zip(call.operands, pixels)]
        with k.when(inside):
            value, *choice = map(self.load, call.operands, starts)
            if choice:
                value = k.select(choice[0].convert(int32).eq(number), value, 0)
            k.set(total, k.get(total) + value)


def _read_by(pixel: Sequence[Dim], tap: Sequence[Dim], window: Window) -> list[Dim]:
    axes = zip(pixel[1:], tap, window.stride, window.dilation, window.before)
    return [pixel[0], *(n * stride + t * gap - before for n, t, stride, gap, before in axes)]


@generator(max_pool)
def _max_pool(job: Job, call: Call) -> None:
    (x,), (y, choices), window = call.operands, call.results, call.node.params["window"]
    each = _Vectors(job, call, window.taps)
    k = each.k
    for pixel in each.pixels():
        best = k.variable(k.literal(float("-inf"), each.wide, each.lanes))
        choice = k.variable(k.literal(0, int32, each.lanes))
        for back in each.taps(window.size):
            tap = [size - 1 - n for size, n in zip(window.size, back)]
            source = _read_by(pixel, tap, window)
            start, number = k.at(x, *source), each.number(tap, window)
            with k.when(inside_all(k, source, x.shape)):
                value = each.load(x, start)
                value, number = contest(k, k.get(best), k.get(choice), value, number)
                k.set(best, value)
                k.set(choice, number)
        each.store(y, pixel, k.get(best))
        each.store(choices, pixel, k.get(choice).convert(choices.dtype))


@generator(sum_pool)
def _sum_pool(job: Job, call: Call) -> None:
    x, window = call.operands[0], call.node.params["window"]
    each = _Vectors(job, call, window.taps)
    k = each.k
    for pixel in each.pixels():
        total = k.variable(k.literal(0, each.wide, each.lanes))
        for tap in each.taps(window.size):
            source = _read_by(pixel, tap, window)
            each.add(total, call, (source, pixel), tap, inside_all(k, source, x.shape))
        each.store(each.result, pixel, k.get(total))


@generator(unpool)
def _unpool(job: Job, call: Call) -> None:
    """Each pixel gathers from the windows that reach it, so no two tasks write to one place."""
    g, window = call.operands[0], call.node.params["window"]
    counts = list(map(ceil_div, window.reach, window.stride))
    each = _Vectors(job, call, product(counts))
    k, strides, gaps = each.k, window.stride, window.dilation
    for pixel in each.pixels():
        padded = [n + before for n, before in zip(pixel[1:], window.before)]
        total = k.variable(k.literal(0, each.wide, each.lanes))
        for back in each.taps(counts):
            source = [pixel[0], *(n // s - b for n, s, b in zip(padded, strides, back))]
            offsets = [n % s + b * s for n, s, b in zip(padded, strides, back)]
            tap, between = zip(*[(n // gap, n % gap) for n, gap in zip(offsets, gaps)])
            limits = [*g.shape[:-1], *window.size, *[1] * len(tap)]
            inside = inside_all(k, [*source, *tap, *between], limits)
            each.add(total, call, (source, source), tap, inside)
        each.store(each.result, pixel, k.get(total))
