"""Totals that many threads work on, in an order that depends on the sizes alone."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rabbet.backends.gpu.kernel import Job, Kernel, power_of_two
from rabbet.base.dtypes import DType
from rabbet.base.sizes import Dim, ceil_div, estimate, least, unravel
from rabbet.kernels import scalars
from rabbet.kernels.ir import Reg

_SHORT_RUN, _LONG_RUN = 16, 256  # the terms that a thread takes on an idle device, and a busy one
_MOST_PARTS = 4096
_FAN = 16  # the threads' totals that one of them gathers
_NEIGHBOURS = 8  # threads that read a whole line of the cache between them
_SHARED_AT_ONCE = 2048  # values; as doubles, half of the shared memory that OpenCL promises

Terms = Callable[[Kernel, Dim, Dim], Sequence[Reg]]  # (kernel, output, position)
Finish = Callable[[Kernel, Dim, Sequence[Reg]], None]  # (kernel, output, totals)


class Total(NamedTuple):
    combine: str  # an elementwise primitive's name
    dtype: DType  # of its register
    neutral: Any

    def of(self, a: Reg, b: Reg) -> Reg:
        return scalars.apply(self.combine, (a, b), (self.dtype, self.dtype), self.dtype)


class Accumulators:
    """One thread's running value of each total."""

    def __init__(self, k: Kernel, totals: Sequence[Total], first: Sequence[Reg] = ()) -> None:
        self.k, self.totals = k, totals
        starts = first or [k.literal(total.neutral, total.dtype) for total in totals]
        self.variables = list(map(k.variable, starts))

    def add(self, terms: Sequence[Reg]) -> None:
        for total, variable, term in zip(self.totals, self.variables, terms, strict=True):
            self.k.set(variable, total.of(self.k.get(variable), term))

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
    run = _LONG_RUN if estimate(outputs) * lanes >= job.busy else _SHORT_RUN
    parts = 1 if job.one_block else least(_MOST_PARTS, ceil_div(count, lanes * run))
    if isinstance(parts, int) and parts <= 2:
        _pass(job, outputs, count, 1, totals, terms, lambda k, i, _, xs: finish(k, i, xs), across)
        return
    partials = [job.scratch(total.dtype, outputs, parts) for total in totals]

    def keep(k: Kernel, output: Dim, part: Dim, values: Sequence[Reg]) -> None:
        for view, value in zip(partials, values):
            k.write(view, (output, part), value)

    def kept(k: Kernel, output: Dim, part: Dim) -> list[Reg]:
        return [k.read(view, (output, part)) for view in partials]

    _pass(job, outputs, count, parts, totals, terms, keep, across)
    _pass(job, outputs, parts, 1, totals, kept, lambda k, i, _, xs: finish(k, i, xs), False)


def _lanes(job: Job, outputs: Dim, count: Dim, across: bool) -> int:
    """How many of a block's threads work on one output."""
    if job.one_block:
        spare = job.threads // power_of_two(outputs, job.threads)
        return power_of_two(count, spare if across else min(max(spare, _NEIGHBOURS), job.threads))
    room = job.threads // power_of_two(outputs, min(32, job.threads)) if across else job.threads
    idle = estimate(outputs * count) <= job.busy
    lanes = power_of_two(count if idle else ceil_div(estimate(count), 4), room)
    warp = job.traits.warp  # within which no barrier is needed
    return min(lanes, warp) if warp > 1 and not across and estimate(count) <= 4 * warp else lanes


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
    rows = job.block_size(estimate(outputs) * lanes) // lanes
    with job.kernel("reduce", ceil_div(outputs, rows) * parts, rows * lanes) as k:
        row, lane = (
            unravel(k.thread, (lanes, rows))[::-1] if across else unravel(k.thread, (rows, lanes))
        )
        output, part = k.number // parts * rows + row, k.number % parts
        sums = Accumulators(k, totals)
        with (
            k.below(output, outputs) as i,
            k.loop(ceil_div(count, parts * lanes)) as turn,
            k.below((turn * parts + part) * lanes + lane, count) as position,
        ):
            sums.add(terms(k, i, position))
        values = across_threads(k, totals, sums.values(), lanes, rows if across else 1)
        with k.provided(k.within((lane,), (1,))), k.below(output, outputs) as i:
            finish(k, i, part, values)


def across_threads(
    k: Kernel, totals: Sequence[Total], values: Sequence[Reg], lanes: int, apart: int = 1
) -> list[Reg]:
    """The totals of the values of `lanes` threads, whose numbers are `apart`, for each of them.

    Every thread of the block must come here.
    """
    values = list(values)
    while lanes > 1 and apart < k.job.traits.warp:
        others = [k.emit("exchange", (x,), (x.dtype, 1), apart) for x in values]
        values = [total.of(x, other) for total, x, other in zip(totals, values, others)]
        lanes, apart = lanes // 2, apart * 2
    while lanes > 1:
        fan, count = min(_FAN, lanes), max(1, _SHARED_AT_ONCE // k.threads)
        for first in range(0, len(values), count):
            some = slice(first, first + count)
            values[some] = _through_shared_memory(k, totals[some], values[some], fan, apart)
        lanes, apart = lanes // fan, apart * fan
    return values


def _through_shared_memory(
    k: Kernel, totals: Sequence[Total], values: Sequence[Reg], fan: int, apart: int
) -> list[Reg]:
    with k.sharing():
        rooms = [k.shared(total.dtype, k.threads) for total in totals]
        for room, value in zip(rooms, values):
            k.store(room, k.thread, value)
        k.barrier()
        first = k.thread // (fan * apart) * (fan * apart) + k.thread % apart
        sums = Accumulators(k, totals, [k.load(r, first, t.dtype) for r, t in zip(rooms, totals)])
        with k.loop(fan, 1) as n:
            sums.add([k.load(r, first + n * apart, t.dtype) for r, t in zip(rooms, totals)])
        k.barrier()
    return sums.values()
