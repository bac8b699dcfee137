"""How a matrix product is cut into tiles, cache blocks and tasks, from a rough count of cycles."""

from functools import cache
from typing import NamedTuple

from rabbet.backends.cpu.kernel import EACH_THREAD, WORTH_SHARING
from rabbet.backends.cpu.target import Target
from rabbet.backends.cpu.tiles import step_cycles, tile_shape
from rabbet.base.sizes import ceil_div

# Costs are in multiply-adds of one vector.
_PACKING = 8  # a vector that is copied
_LEAST_TASK = 40_000
_DEEPEST = 4096  # bytes of one row of A that are taken at a time


class Problem(NamedTuple):
    itemsize: int  # of what is computed in
    batch: int
    m: int
    k: int
    n: int
    packs_a: bool  # it is slow to read where it is
    packs_b: bool  # it cannot be read where it is
    streams: int  # arrays of the result's shape that the epilogue reads


class Blocking(NamedTuple):
    rows: int  # of the tile
    vectors: int
    row_blocks: int  # tasks for each matrix
    column_blocks: int
    depth: int  # steps of the inner dimension taken at a time
    packs: bool  # B
    shared: bool  # between threads


@cache
def blocking(target: Target, threads: int, problem: Problem) -> Blocking:
    """The best of all ways to lay some of the threads over the batch, the rows and the columns."""
    counts = {threads, *(1 << power for power in range(threads.bit_length()))}
    options = [
        _on_grid(target, problem, count // (down * across), down, across)
        for count in sorted(counts)
        for down in _factors(count)
        for across in _factors(count // down)
    ]
    return min(options)[1]


def _factors(number: int) -> list[int]:
    return [factor for factor in range(1, number + 1) if number % factor == 0]


def _on_grid(
    target: Target, p: Problem, deep: int, down: int, across: int
) -> tuple[float, Blocking]:
    lanes, room = target.vector_bytes // p.itemsize, target.cache_bytes // 3
    vectors, shared = ceil_div(p.n, lanes), deep * down * across > 1
    rows, width = tile_shape(target, ceil_div(p.m, down), ceil_div(vectors, across))
    tiles, panels = ceil_div(p.m, rows), ceil_div(vectors, width)
    strips, own = ceil_div(tiles, down), ceil_div(panels, across)  # one thread's
    wide = min(vectors, own * width)
    small = p.k * p.n * p.itemsize <= (room if p.n % lanes == 0 else room // 10)
    packs = p.packs_b or not (strips <= 2 or (small and (strips <= 8 or panels == 1)))
    # A that stays in the cache can pass over B a little at a time. Any other is best read once.
    stays = strips * rows * p.k * p.itemsize <= 1.5 * room and not p.packs_a
    most = _DEEPEST // p.itemsize
    depth = (
        p.k if p.k <= (most if stays else most // 2) else ceil_div(p.k, ceil_div(p.k, most // 4))
    )
    block = max(1, room // (depth * width * target.vector_bytes))
    panel_cost = strips * step_cycles(rows, width) * p.k
    if stays and packs and not p.streams:
        block = min(block, ceil_div(_LEAST_TASK, int(panel_cost)))
    columns = ceil_div(own, block)
    block, slices = ceil_div(own, columns), 1
    if depth < p.k:  # the block's sums wait in the cache too
        slices = ceil_div(strips * rows * block * width * target.vector_bytes, room)
    if shared and columns * ceil_div(p.batch, deep) == 1:
        # A second task lets a thread that is ahead help, for the price of packing B again.
        cheap = min(4, strips // (24 if packs else 2), int(panel_cost * own // _LEAST_TASK))
        slices = max(slices, cheap)
    of_a = strips * rows / lanes * (columns * _PACKING if not stays else _PACKING / 2)
    far = p.k * p.n * p.itemsize > target.cache_bytes  # each thread that reads it pays again
    of_b = wide * ((slices * _PACKING if packs else 1) + far * 2 * _PACKING)
    cost = panel_cost * wide / width + p.k * (of_a + of_b) + 200 * columns * slices
    counts = min(tiles, down * slices), min(panels, across * columns)
    cost = cost * ceil_div(p.batch, deep) + shared * (
        WORTH_SHARING + 2 * EACH_THREAD * deep * down * across
    )
    return cost, Blocking(rows, width, *counts, depth, packs, shared)
