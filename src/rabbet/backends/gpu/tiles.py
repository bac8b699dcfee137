"""Products of matrices by tiles: a square block of threads, each with a patch in registers."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from rabbet.backends.gpu.kernel import BUSY, Job, Kernel, guess, power_of_two
from rabbet.backends.gpu.reductions import Total, reduce
from rabbet.base.dtypes import DType
from rabbet.base.sizes import Dim, Shape, ceil_div, least, product, unravel
from rabbet.kernels.ir import Reg

_PATCH = 4  # the longest side of a thread's patch
_PADDING = 4  # elements, which keep a column of shared memory from lying in one bank
_DEEP = 512  # terms that are worth a block of their own
_NARROW = 2  # rows or columns that would leave most of a tile empty


class Factor(NamedTuple):
    """One matrix of a product, indexed by (its row or column of the result, the term).

    `read(k, batch, outer, term, mask)` gives zero where the mask is false.
    """

    read: Callable[[Kernel, Dim, Dim, Dim, Reg | None], Reg]
    dense_terms: bool  # neighbouring terms are neighbours in memory


def block_side(job: Job) -> int:
    return 1 << (job.threads.bit_length() - 1) // 2


def patch_for(size: Dim, side: int, most: int = _PATCH) -> int:
    return power_of_two(ceil_div(guess(size), side), most)


class Tile:
    """Sums for `rows` × `columns` results in each thread of a kernel whose block is a square."""

    def __init__(self, k: Kernel, dtype: DType, rows: int, columns: int) -> None:
        self.k, self.dtype, self.patch = k, dtype, (rows, columns)
        self.side = side = math.isqrt(k.threads)
        self.shape = (side * rows, side * columns)
        self.seat = (k.thread // side, k.thread % side)
        self.sums = [k.variable(k.literal(0, dtype)) for _ in range(rows * columns)]
        self.slabs = [k.shared(dtype, side * (size + _PADDING)) for size in self.shape]

    def add(self, factors: Sequence[Callable[[Dim, Dim], Reg]], dense: Sequence[bool]) -> None:
        """Take in `side` terms. A factor maps (its row or column here, a term) to a value."""
        k, side = self.k, self.side
        pitches = [size + _PADDING for size in self.shape]
        for factor, slab, pitch, count, along in zip(
            factors, self.slabs, pitches, self.patch, dense
        ):
            outer, term = self.seat if along else reversed(self.seat)
            with k.loop(count) as n:
                k.store(slab, term * pitch + n * side + outer, factor(n * side + outer, term))
        k.barrier()
        with k.loop(side) as term:
            left, right = (
                [k.load(slab, term * pitch + seat * count + n, self.dtype) for n in range(count)]
                for slab, pitch, seat, count in zip(self.slabs, pitches, self.seat, self.patch)
            )
            for variable, (a, b) in zip(self.sums, [(a, b) for a in left for b in right]):
                k.set(variable, k.fma(a, b, k.get(variable)))
        k.barrier()


@contextmanager
def results(*tiles: Tile) -> Iterator[tuple[Dim, Dim, list[Reg]]]:
    """A loop over a thread's patch of equal tiles: the row, the column, and each tile's sum."""
    first = tiles[0]
    k, (rows, columns), dtype = first.k, first.patch, first.dtype
    rooms = [k.local(rows * columns * dtype.itemsize) for _ in tiles]
    for room, tile in zip(rooms, tiles):
        for n, variable in enumerate(tile.sums):
            k.store(room, n, k.get(variable))
    with k.loop(rows) as row, k.loop(columns) as column:
        sums = [k.load(room, row * columns + column, dtype) for room in rooms]
        yield first.seat[0] * rows + row, first.seat[1] * columns + column, sums


def add_terms(
    tile: Tile,
    factors: Sequence[Factor],
    batch: Dim,
    corner: Shape,
    sizes: Shape,
    part: Dim = 0,
    parts: Dim = 1,
) -> None:
    """Take in one part of the terms of a product of `sizes` (m, n, terms), from `corner` on."""
    k, depth = tile.k, sizes[2]
    with k.loop(ceil_div(depth, parts * tile.side)) as turn:
        start = (turn * parts + part) * tile.side

        def reader(n: int) -> Callable[[Dim, Dim], Reg]:
            def read(outer: Dim, term: Dim) -> Reg:
                index = corner[n] + outer, start + term
                return factors[n].read(k, batch, *index, k.within(index, (sizes[n], depth)))

            return read

        tile.add([reader(0), reader(1)], [factor.dense_terms for factor in factors])


def multiply(
    job: Job,
    dtype: DType,
    shape: Shape,
    depth: Dim,
    factors: Sequence[Factor],
    finish: Callable[[Kernel, Shape, Reg], None],
) -> None:
    """`finish` each sum of `depth` products at its index in `shape`, which is (batch, m, n)."""
    (batches, m, n), side = shape, block_side(job)

    def summed(count: Dim, term: Callable[[Kernel, Shape, Dim], Reg], across: bool) -> None:
        reduce(
            job,
            product(shape),
            count,
            [Total("add", dtype, 0)],
            lambda k, flat, position: [term(k, unravel(flat, shape), position)],
            lambda k, flat, totals: finish(k, unravel(flat, shape), totals[0]),
            across,
        )

    def one_product(k: Kernel, index: Shape, term: Dim) -> Reg:
        a, b = (f.read(k, index[0], outer, term, None) for f, outer in zip(factors, index[1:]))
        return a * b

    if min(guess(m), guess(n)) <= _NARROW:
        summed(depth, one_product, not factors[guess(n) > guess(m)].dense_terms)
        return
    rows, columns = patch_for(m, side), patch_for(n, side)
    tiles = (batches, ceil_div(m, side * rows), ceil_div(n, side * columns))
    spare = BUSY // max(1, side * side * guess(product(tiles)))
    parts = least(spare, ceil_div(depth, _DEEP)) if min(spare, guess(depth) // _DEEP) > 1 else 1
    partials = None if parts == 1 else job.scratch(dtype, parts, *shape)
    k = job.kernel("product", parts * product(tiles), side * side)
    part, batch, down, across = unravel(k.number, (parts, *tiles))
    tile = Tile(k, dtype, rows, columns)
    corner = down * tile.shape[0], across * tile.shape[1]
    add_terms(tile, factors, batch, corner, (m, n, depth), part, parts)
    with (
        results(tile) as (row, column, (value,)),
        k.below(corner[0] + row, m) as i,
        k.below(corner[1] + column, n) as j,
    ):
        if partials is None:
            finish(k, (batch, i, j), value)
        else:
            k.write(partials, (part, batch, i, j), value)
    if partials is not None:
        summed(parts, lambda k, index, part: k.read(partials, (part, *index)), True)
