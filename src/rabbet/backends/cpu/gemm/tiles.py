"""The register tile that every product is made of: rows of A, broadcast, times vectors of B."""

from collections.abc import Callable, Sequence
from functools import cache

from rabbet.backends.cpu.gemm.prefetch import PERIOD, fetch_some
from rabbet.backends.cpu.target import Target
from rabbet.base.dtypes import DType, int64
from rabbet.base.sizes import Dim, ceil_div, least
from rabbet.kernels.builder import Builder
from rabbet.kernels.ir import Function, Reg

_MOST_ROWS = 10  # each takes a general register for its address


class Tile:
    """Sums held in registers, for a kernel that writes its own loops around `add`."""

    def __init__(self, builder: Builder, dtype: DType, rows: int, vectors: int, lanes: int) -> None:
        self.builder, zero = builder, builder.literal(0, dtype, lanes)
        self.sums = [[builder.variable(zero) for _ in range(vectors)] for _ in range(rows)]

    def add(self, a: Callable[[int], Reg], b: Sequence[Reg]) -> None:
        """One step of the product: `a(row)` loads that row's element."""
        builder = self.builder
        for row, sums in enumerate(self.sums):
            element = a(row)
            for total, vector in zip(sums, b):
                builder.set(total, builder.fma(element, vector, builder.get(total)))

    def values(self) -> list[list[Reg]]:
        return [[self.builder.get(total) for total in sums] for sums in self.sums]


def step_cycles(rows: int, vectors: int) -> float:
    """One step of a tile, in units of one multiply-add: arithmetic, loads or latency may bind."""
    return max(rows * vectors, 1.1 * (rows + vectors), 8) + 0.2 * rows + 0.6 * vectors


@cache
def tile_shape(target: Target, m: int, vectors: int) -> tuple[int, int]:
    """The rows and vectors of the tile that covers m rows of so many vectors soonest."""

    def cycles(shape: tuple[int, int]) -> float:
        rows, width = shape
        whole, rest = divmod(vectors, width)
        strip = whole * step_cycles(rows, width) + (step_cycles(rows, rest) if rest else 0)
        return ceil_div(m, rows) * strip

    shapes = [
        (rows, width)
        for width in range(1, min(vectors, 8) + 1)
        for rows in range(1, min(m, _MOST_ROWS) + 1)
        if (rows + 1) * width + 2 <= target.registers + (target.registers <= 16)
    ]
    return min(shapes, key=cycles)


@cache
def micro_kernel(
    target: Target, dtype: DType, rows: int, vectors: int, masked: bool, fetches: bool = False
) -> Function:
    """C = A B, or C += A B, as a function that all products of one tile shape share:

    (a, a_row, a_step, present, b, b_step, columns, steps, c, c_row, adds[, queue])

    Strides are in elements. Only `present` rows of A are read, and with `masked` only `columns` of
    B, of which the last vector must hold at least one. The whole tile of C is written. With
    `fetches` it works through a queue of lines to fetch.
    """
    k, lanes = Builder("tile", frozenset({target.name})), target.lanes(dtype)

    def size() -> Dim:
        return k.name(k.parameter(int64))

    a, a_row, a_step, present = k.parameter(None), size(), size(), size()
    b, b_step, columns, steps = k.parameter(None), size(), size(), size()
    c, c_row, adds = k.parameter(None), size(), k.parameter(int64)
    starts = [k.offset(a, least(row, present - 1) * a_row * dtype.itemsize) for row in range(rows)]
    masks: list[Reg | None] = [None] * vectors
    if masked:
        masks[-1] = k.first_lanes(columns - (vectors - 1) * lanes, lanes)
    tile = Tile(k, dtype, rows, vectors, lanes)
    cells = [
        (row * c_row + n * lanes, tile.sums[row][n]) for row in range(rows) for n in range(vectors)
    ]
    with k.when(adds.ne(0)):
        for index, total in cells:
            k.set(total, k.load(c, index, dtype, lanes))
    queue, period = (k.parameter(None), PERIOD) if fetches else (None, None)
    with k.loop(steps if period else 1, step=period or 1) as first:
        if queue is not None:
            fetch_some(k, queue)
        with k.loop(
            least(first + period, steps) if period else steps, first, certain=fetches
        ) as step:
            loaded = [
                k.load(b, step * b_step + n * lanes, dtype, lanes, masks[n]) for n in range(vectors)
            ]
            tile.add(lambda row: k.load(starts[row], step * a_step, dtype), loaded)
    for index, total in cells:
        k.store(c, index, k.get(total))
    return k.function


def transposed(builder: Builder, vectors: Sequence[Reg]) -> list[Reg]:
    """A square of vectors with rows and columns exchanged."""
    rows, lanes = list(vectors), len(vectors)
    distance = 1
    while distance < lanes:
        low = [n if not n & distance else lanes + n - distance for n in range(lanes)]
        high = [n + distance for n in low]
        for n in range(lanes):
            if not n & distance:
                pair = rows[n], rows[n + distance]
                rows[n], rows[n + distance] = (builder.shuffle(*pair, side) for side in (low, high))
        distance *= 2
    return rows


def across_each(
    builder: Builder, vectors: Sequence[Reg], combine: Callable[[Reg, Reg], Reg]
) -> Reg:
    """One vector whose lane n combines all lanes of vector n. The count is a power of two."""
    level = list(vectors)
    while len(level) > 1 or level[0].lanes > len(vectors):
        pairs = list(zip(level[::2], level[1::2] or level))
        span = level[0].lanes * min(2, len(level))
        level = [
            combine(*(builder.shuffle(a, b, range(first, span, 2)) for first in (0, 1)))
            for a, b in pairs
        ]
    return level[0]
