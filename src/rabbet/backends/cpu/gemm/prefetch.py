"""Cache lines that a product will need soon, prefetched a few at a time by the micro-kernel.

Asked for all at once they would stall the core. So the outer loops list their addresses in a queue.
"""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from rabbet.backends.cpu.codegen.kernel import Kernel
from rabbet.base.dtypes import int64
from rabbet.base.sizes import Dim, ceil_div, estimate, least
from rabbet.kernels.builder import Builder
from rabbet.kernels.ir import Function, Reg

LINE = 64  # bytes
PERIOD = 16  # steps of the micro-kernel from one turn at the queue to the next
_FASTEST = 16  # lines at a time
_FASTEST_RUN = 32  # bytes at each step. Two runs came a quarter sooner than one, on Ice Lake.
_NEXT, _END, _RATE, _WORDS = range(4)
_AT_ONCE = 8  # addresses that are listed by one store


class Region(NamedTuple):
    """Rows of `length` bytes, `stride` apart. They need not exist: a prefetch never faults."""

    start: Reg
    length: Dim
    rows: Dim = 1
    stride: Dim = 0
    written: bool = False


def prefetch(k: Builder, pointer: Reg, nbytes: Dim = 0, written: bool = False) -> None:
    """One line. What is only read goes no nearer than the second-level cache."""
    k.emit("prefetch", (pointer, k.index(nbytes)), None, "write" if written else 2)


class Stream(NamedTuple):
    """The next panel of B, of which the micro-kernel prefetches a little at each step.

    It is gone through in some `runs` at once, since the processor fetches ahead on each.
    """

    start: Reg
    runs: int
    pace: Dim  # bytes that a step moves on in each run
    apart: Dim  # bytes from one run to the next

    @staticmethod
    def of(start: Reg, row_bytes: int, steps: Dim, strips: int) -> "Stream":
        """A panel of so many steps, spread over the tiles of so many strips of A."""
        runs = ceil_div(row_bytes, strips * _FASTEST_RUN)
        pace = ceil_div(row_bytes, strips * runs)
        return Stream(start, runs, pace, pace * steps * strips)

    def after(self, k: Builder, steps: Dim) -> "Stream":
        return self._replace(start=k.offset(self.start, steps * self.pace))

    def advance(self, k: Builder) -> None:
        for run in range(self.runs):
            prefetch(k, self.start, run * self.apart)


class PrefetchQueue(NamedTuple):
    """A list of lines to be read and, with `writes`, one of lines to be written.

    Its memory starts with three words for each: the index of the next entry, the index of the
    list's end, and how many entries are taken at a time.
    """

    start: Reg
    writes: bool

    @staticmethod
    def of(k: Kernel, regions: Sequence[Region], periods: Dim) -> "PrefetchQueue":
        """The regions' lines, spread over about so many periods."""
        room = sum(estimate(region.rows) * estimate(_lines(region.length)) for region in regions)
        memory = k.scratch(8 * (2 * _WORDS + room + _AT_ONCE))
        queue = PrefetchQueue(memory, any(region.written for region in regions))
        end: Dim = 2 * _WORDS
        for written in (False, True)[: 1 + queue.writes]:
            first = end
            for start, length, rows, stride, _ in (r for r in regions if r.written == written):
                k.call(_lister(), k.offset(memory, 8 * end), start, stride, rows, length)
                end = k.name(k.index(end + rows * _lines(length)))
            rate = least(ceil_div(end - first, periods), _FASTEST)
            for word, value in ((_NEXT, first), (_END, end), (_RATE, rate)):
                k.store(memory, written * _WORDS + word, k.index(value))
        return queue

    def advance(self, k: Builder) -> None:
        """Prefetch one period's lines."""
        for written in (False, True)[: 1 + self.writes]:
            words = written * _WORDS
            first, end, rate = (k.name(k.load(self.start, words + n, int64)) for n in range(_WORDS))
            stop = least(first + rate, end)
            with k.loop(stop, first) as entry:
                prefetch(k, k.load(self.start, entry, None), written=written)
            k.store(self.start, words + _NEXT, k.index(stop))


def _lines(length: Dim) -> Dim:
    """That so many bytes may touch, whatever their alignment."""
    return ceil_div(length, LINE) + 1


@cache
def _lister() -> Function:
    """(entries, start, stride, rows, length): writes the address of each line of a region."""
    k = Builder("lines")
    entries, start, stride = k.parameter(None), k.parameter(int64), k.parameter(int64)
    rows, length = k.name(k.parameter(int64)), k.name(k.parameter(int64))
    lines, last = _lines(length), k.index(length - 1)
    with k.loop(rows) as row, k.loop(lines, step=_AT_ONCE, certain=True) as line:
        offsets = (k.lane_numbers(_AT_ONCE) << 6) + k.index(line * LINE)
        first = start + k.index(row) * stride
        k.store(entries, row * lines + line, first + k.select(offsets < last, offsets, last))
    return k.function
