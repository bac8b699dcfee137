"""Cache lines that a product will need soon, fetched a few at a time while its tiles are computed.

Asked for all at once they would stall the core. The driver lists their addresses, and the tile's
loop works through the lists. A queue is four words: a cursor and a rate for reads, then for writes.
"""

from functools import cache

from rabbet.backends.cpu.codegen.kernel import Kernel
from rabbet.base.dtypes import int64
from rabbet.base.sizes import Dim, ceil_div, estimate, least
from rabbet.kernels.builder import Builder
from rabbet.kernels.ir import Function, Reg

PERIOD = 16  # steps of a tile between two fetches
LINE = 64
_FASTEST = 16  # lines at a time


def fetch_some(k: Builder, queue: Reg) -> None:
    for word, intent in ((0, 2), (2, "write")):
        cursor, rate = k.load(queue, word, None), k.name(k.load(queue, word + 1, int64))
        with k.loop(rate) as number:
            k.emit("prefetch", (k.load(cursor, number, None), k.index(0)), None, intent)
        k.store(queue, word, k.offset(cursor, rate * 8))


@cache
def _lister() -> Function:
    """(list, start, stride, rows, length): the lines of rows of bytes, whatever their alignment."""
    k = Builder("lines")
    listed, start, stride = k.parameter(None), k.parameter(int64), k.parameter(int64)
    rows, length = k.name(k.parameter(int64)), k.name(k.parameter(int64))
    lines, lanes = _lines(length), 8
    with k.loop(rows) as row:
        first = start + k.index(row) * stride
        with k.loop(lines, step=lanes, certain=True) as line:
            offsets, last = (k.lane_numbers(lanes) << 6) + k.index(line * LINE), k.index(length - 1)
            k.store(listed, row * lines + line, first + k.select(offsets < last, offsets, last))
    return k.function


def _lines(length: Dim) -> Dim:
    return ceil_div(length, LINE) + 1


class Wants:
    """What is to be fetched during one strip of tiles."""

    def __init__(self, k: Kernel) -> None:
        self.k = k
        self.regions: dict[bool, list[tuple[Reg, Dim, Dim, Dim]]] = {False: [], True: []}

    def add(self, start: Reg, stride: Dim, rows: Dim, length: Dim, writes: bool = False) -> None:
        """So many rows of bytes. They need not exist: fetching never faults."""
        self.regions[writes].append((start, stride, rows, length))

    def queue(self, periods: Dim) -> Reg:
        """The lists, spread over this many periods."""
        k = self.k
        queue = k.scratch(32)
        for word, regions in zip((0, 2), self.regions.values()):
            room = sum(estimate(rows) * estimate(_lines(length)) for *_, rows, length in regions)
            listed = k.scratch(8 * (room + estimate(periods) + 8))
            count: Dim = 0
            for region in regions:
                k.call(_lister(), k.offset(listed, 8 * count), *region)
                count = k.name(k.index(count + region[2] * _lines(region[3])))
            k.store(queue, word, listed)
            k.store(queue, word + 1, k.index(least(ceil_div(count, periods), _FASTEST)))
        return queue
