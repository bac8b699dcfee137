"""How a matrix product is cut into tiles, cache blocks and tasks, from a rough count of cycles."""

import math
from functools import cache
from typing import NamedTuple

from rabbet.backends.cpu.gemm.microkernel import Tile, best_tile
from rabbet.backends.cpu.target import Target
from rabbet.base.machine import EACH_THREAD, WORTH_SHARING
from rabbet.base.sizes import ceil_div

# Costs are in multiply-adds of one vector.
_PACKING = 8  # a vector that is copied
_STREAMING = 28  # one that comes from memory, at the 13 GB/s of an Ice Lake core
_CROSSING = 16  # one that passes between cores: there, rows are best shared out from about 100 on
_STARTING = 200  # a task
_LEAST_TASK = 40_000
_MOST_STOLEN = 4  # tasks that a share is cut into only so that others can help
_STRIPS_PER_PACKING = 24  # beside which packing B once more is cheap
_DEEPEST = 4096  # bytes of one row of A that are taken at a time
# For a B that comes in panels, from memory. It is the best of a few on Ice Lake.
_AWAITED = 4096  # bytes of a block, for each strip that reads it


class Problem(NamedTuple):
    itemsize: int  # of what is computed in
    batch: int
    m: int
    k: int
    n: int
    packs_a: bool  # it is slow to read where it is
    packs_b: bool  # it cannot be read where it is
    streams: int  # arrays of the result's shape that the epilogue reads
    prepacked: int = 0  # the width in vectors of B's panels, if it comes in panels


class Blocking(NamedTuple):
    tile: Tile
    row_blocks: int  # tasks for each matrix
    column_blocks: int
    depth: int  # steps of the inner dimension taken at a time
    packs: bool  # B
    shared: bool  # between threads


class _Grid(NamedTuple):
    """The threads along each axis of the result."""

    batch: int
    rows: int
    columns: int

    @property
    def threads(self) -> int:
        return self.batch * self.rows * self.columns


class _Share(NamedTuple):
    """One thread's part of a matrix: strips of A, a tile high, by panels of B, a tile wide."""

    tile: Tile
    strips: int
    panels: int
    matrices: int

    def panel_cost(self, k: int) -> float:
        return self.strips * self.tile.cycles * k


class _Tasks(NamedTuple):
    """How a thread's share is cut, so that what a task works on stays in the cache."""

    depth: int
    row_blocks: int
    column_blocks: int
    packs_b: bool
    a_is_cached: bool


@cache
def blocking(target: Target, threads: int, problem: Problem) -> Blocking:
    """The best of all ways to lay some of the threads over the batch, the rows and the columns."""
    counts = {threads, *(1 << power for power in range(threads.bit_length()))}
    options = [
        _on_grid(target, problem, _Grid(count // (rows * columns), rows, columns))
        for count in sorted(counts)
        for rows in _factors(count)
        for columns in _factors(count // rows)
    ]
    return min(options)[1]


def _factors(number: int) -> list[int]:
    return [factor for factor in range(1, number + 1) if number % factor == 0]


def _on_grid(target: Target, p: Problem, grid: _Grid) -> tuple[float, Blocking]:
    vectors = ceil_div(p.n, target.vector_bytes // p.itemsize)
    tile = best_tile(target, ceil_div(p.m, grid.rows), ceil_div(vectors, grid.columns), p.prepacked)
    strips, panels = ceil_div(p.m, tile.rows), ceil_div(vectors, tile.vectors)
    share = _Share(
        tile, *map(ceil_div, (strips, panels, p.batch), (grid.rows, grid.columns, grid.batch))
    )
    shared = grid.threads > 1
    tasks = _tasks(target, p, share, _packs_b(target, p, share, panels), shared)
    cost = _cost(target, p, share, tasks, min(vectors, share.panels * share.tile.vectors))
    if p.prepacked and grid.columns > 1:
        # A model's other kernels share out rows, so A and the results pass between cores.
        row = p.k * p.itemsize / target.vector_bytes + share.panels * tile.vectors
        cost += share.strips * tile.rows * row * _CROSSING
    blocks = (
        min(strips, grid.rows * tasks.row_blocks),
        min(panels, grid.columns * tasks.column_blocks),
    )
    return (
        cost * share.matrices + shared * (WORTH_SHARING + 2 * EACH_THREAD * grid.threads),
        Blocking(tile, *blocks, tasks.depth, tasks.packs_b, shared),
    )


def _room(target: Target) -> int:
    """The bytes of the second-level cache for each of A, B and the sums."""
    return target.cache_bytes // 3


def prepacked_bytes(target: Target) -> int:
    """Of a panel that are taken at a time, to stay in the first-level cache."""
    return target.first_cache * 3 // 4  # the best of a few shares on Ice Lake


def _packs_b(target: Target, p: Problem, share: _Share, panels: int) -> bool:
    """Packing pays once enough strips read the copy, and later for a B that is cached as it is."""
    aligned = p.n % (target.vector_bytes // p.itemsize) == 0  # else loads straddle cache lines
    cached = p.k * p.n * p.itemsize <= (_room(target) if aligned else _room(target) // 10)
    few_reads = share.strips <= 2 or (cached and (share.strips <= 8 or panels == 1))
    return p.packs_b or bool(p.prepacked) or not few_reads


def _tasks(target: Target, p: Problem, share: _Share, packs_b: bool, shared: bool) -> _Tasks:
    room, rows = _room(target), share.strips * share.tile.rows
    # A that stays in the cache can pass over B a little at a time. Any other is best read once.
    a_is_cached = rows * p.k * p.itemsize <= 1.5 * room and not p.packs_a
    # Shallow blocks of B can be wider, and A is packed again for each.
    deepest = _DEEPEST // p.itemsize // (2 if p.packs_a else 1)
    whole = p.k <= (deepest if a_is_cached else deepest // 2)
    depth = p.k if whole else ceil_div(p.k, ceil_div(p.k, deepest // 4))
    panel_bytes, panel_cost = share.tile.vectors * target.vector_bytes, share.panel_cost(p.k)
    if p.prepacked and a_is_cached:
        depth = ceil_div(p.k, ceil_div(p.k * panel_bytes, prepacked_bytes(target)))

    most_panels = max(1, room // (depth * panel_bytes))
    if p.prepacked:
        # Nothing prefetches a thread's first block, so that is small unless many strips read it.
        most_panels = min(most_panels, max(1, share.strips * _AWAITED // (depth * panel_bytes)))
    elif a_is_cached and packs_b and not p.streams:
        most_panels = min(most_panels, ceil_div(_LEAST_TASK, int(panel_cost)))
    column_blocks = ceil_div(share.panels, most_panels)

    sums_bytes = rows * ceil_div(share.panels, column_blocks) * panel_bytes
    row_blocks = ceil_div(sums_bytes, room) if depth < p.k else 1  # sums wait in the cache too
    if shared and column_blocks * share.matrices == 1:
        # More tasks let a thread that is ahead steal one, for the price of packing B again.
        affordable = share.strips // (_STRIPS_PER_PACKING if packs_b else 2)
        worthwhile = int(panel_cost * share.panels // _LEAST_TASK)
        row_blocks = max(row_blocks, min(_MOST_STOLEN, affordable, worthwhile))
    return _Tasks(depth, row_blocks, column_blocks, packs_b, a_is_cached)


def _cost(target: Target, p: Problem, share: _Share, tasks: _Tasks, vectors: int) -> float:
    """Of one thread's share of one matrix, which is `vectors` wide."""
    vectors_of_a = share.strips * share.tile.rows / (target.vector_bytes // p.itemsize)
    moving_a = vectors_of_a * (
        _PACKING / 2 if tasks.a_is_cached else tasks.column_blocks * _PACKING
    )
    arithmetic = share.panel_cost(p.k) * vectors / share.tile.vectors
    starts = _STARTING * tasks.column_blocks * tasks.row_blocks
    if p.prepacked:  # A model's other weights have pushed it out, but it is prefetched.
        return math.hypot(arithmetic, p.k * vectors * _STREAMING) + p.k * moving_a + starts
    b_from_memory = p.k * p.n * p.itemsize > target.cache_bytes  # each thread pays for that again
    reading_b = tasks.row_blocks * _PACKING if tasks.packs_b else 1
    moving_b = vectors * (reading_b + b_from_memory * 2 * _PACKING)
    return arithmetic + p.k * (moving_a + moving_b) + starts
