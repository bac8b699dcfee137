"""Totals that many threads work on, in an order that depends on the sizes alone."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rabbet.backends.gpu.kernel import BUSY, Job, Kernel, guess, power_of_two
from rabbet.base.dtypes import DType, int64
from rabbet.base.sizes import Dim, ceil_div, least
from rabbet.kernels import scalars
from rabbet.kernels.ir import Reg, Variable

_SHORT_RUN, _LONG_RUN = 16, 256  # the terms that a thread takes on an idle device, and a busy one
_MOST_PARTS = 4096
_FAN = 16  # the threads' totals that one of them gathers
_SHARED_AT_ONCE = 8  # totals; 8 doubles for each of 256 threads are half of what OpenCL promises

Terms = Callable[[Kernel, Dim, Dim], Sequence[Reg]]  # (kernel, output, position)
Finish = Callable[[Kernel, Dim, Sequence[Reg]], None]  # (kernel, output, totals)


class Total(NamedTuple):
    combine: str  # an elementwise primitive's name
    dtype: DType  # of its register
    neutral: Any

    def __call__(self, a: Reg, b: Reg) -> Reg:
        return scalars.apply(self.combine, (a, b), (self.dtype, self.dtype), self.dtype)


class Accumulators:
    """One thread's running value of each total."""

    def __init__(self, k: Kernel, totals: Sequence[Total]) -> None:
        self.k, self.totals = k, totals
        self.variables: list[Variable] = [k.variable(k.literal(t.neutral, t.dtype)) for t in totals]

    def add(self, terms: Sequence[Reg]) -> None:
        for total, variable, term in zip(self.totals, self.variables, terms, strict=True):
            self.k.set(variable, total(self.k.get(variable), term))

    def values(self) -> list[Reg]:
        return list(map(self.k.get, self.variables))


def reduce(
    job: Job,
    outputs: Dim,
    count: Dim,
    totals: Sequence[Total],
    terms: Terms,
    finish: Finish,
    across: bool = False,
) -> None:
    """For each output, `finish` the totals of `count` positions' terms.

    With `across`, neighbouring outputs have neighbouring terms in memory; without, neighbouring
    positions do. Where blocks share an output, a second kernel joins their parts.
    """
    lanes = _lanes(job, outputs, count, across)
    run = _LONG_RUN if guess(outputs) * lanes >= BUSY else _SHORT_RUN
    parts = least(_MOST_PARTS, ceil_div(count, lanes * run))
    if isinstance(parts, int) and parts <= 2:
        _pass(job, outputs, count, 1, totals, terms, lambda k, i, _, xs: finish(k, i, xs), across)
        return
    partials = [job.scratch(total.dtype, outputs, parts) for total in totals]

    def keep(k: Kernel, output: Dim, part: Dim, values: Sequence[Reg]) -> None:
        for place, value in zip(partials, values):
            k.write(place, (output, part), value)

    def kept(k: Kernel, output: Dim, part: Dim) -> list[Reg]:
        return [k.read(place, (output, part)) for place in partials]

    _pass(job, outputs, count, parts, totals, terms, keep, across)
    _pass(job, outputs, parts, 1, totals, kept, lambda k, i, _, xs: finish(k, i, xs), False)


def _lanes(job: Job, outputs: Dim, count: Dim, across: bool) -> int:
    """How many of a block's threads work on one output."""
    room = job.threads // power_of_two(outputs, min(32, job.threads)) if across else job.threads
    return power_of_two(ceil_div(guess(count), 4), room)


def _pass(
    job: Job,
    outputs: Dim,
    count: Dim,
    parts: Dim,
    totals: Sequence[Total],
    terms: Terms,
    finish: Callable[[Kernel, Dim, Dim, Sequence[Reg]], None],
    across: bool,
) -> None:
    lanes = _lanes(job, outputs, count, across)
    rows = power_of_two(outputs, job.threads // lanes)
    k = job.kernel("reduce", ceil_div(outputs, rows) * parts, rows * lanes)
    row, lane = (
        (k.thread % rows, k.thread // rows) if across else (k.thread // lanes, k.thread % lanes)
    )
    output, part = k.number // parts * rows + row, k.number % parts
    sums = Accumulators(k, totals)
    with (
        k.below(output, outputs) as i,
        k.loop(ceil_div(count, parts * lanes)) as turn,
        k.below((turn * parts + part) * lanes + lane, count) as position,
    ):
        sums.add(terms(k, i, position))
    _gather_lanes(k, sums, lane, lanes, rows if across else 1)
    with k.provided(k.within((lane,), (1,))), k.below(output, outputs) as i:
        finish(k, i, part, sums.values())


def _gather_lanes(k: Kernel, sums: Accumulators, lane: Dim, lanes: int, apart: int) -> None:
    """Leave in lane 0 the totals of all lanes, whose threads' numbers are `apart`."""
    if lanes == 1:
        return
    rooms = [k.shared(int64, k.threads) for _ in sums.totals[:_SHARED_AT_ONCE]]
    for first in range(0, len(sums.totals), _SHARED_AT_ONCE):
        some = list(zip(rooms, sums.totals[first:], sums.variables[first:]))
        left = lanes
        while left > 1:
            fan = min(_FAN, left)
            if first or left < lanes:
                k.barrier()
            for room, _, variable in some:
                k.store(room, k.thread, k.get(variable))
            k.barrier()
            left //= fan
            with k.below(lane, left), k.loop(fan, 1) as n:
                for room, total, variable in some:
                    other = k.load(room, k.thread + n * left * apart, total.dtype)
                    k.set(variable, total(k.get(variable), other))
