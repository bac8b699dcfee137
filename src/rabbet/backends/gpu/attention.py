"""Attention by tiles of scores, which are made again wherever they are needed and never stored.

The result and the three gradients all have one form: a table that follows from the scores, times
a matrix. The forward pass uses the online softmax. Half types run on tensor cores, where there are
any, and their tables are then rounded to the half type.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from rabbet.backends.gpu.kernel import VECTOR, Job, Kernel, both, power_of_two
from rabbet.backends.gpu.reductions import Total, across_threads
from rabbet.backends.gpu.tiles import WARP_TILE, Factor, PatchTile, Slab, Tile, WarpTile
from rabbet.base import dtypes
from rabbet.base.sizes import Dim, Shape, ceil_div, estimate, greatest, least, product, unravel
from rabbet.kernels import scalars
from rabbet.kernels.ir import Reg
from rabbet.kernels.math.exponentials import exp
from rabbet.primitives.attention import lowest_peak, noise, split_extras
from rabbet.schedule.buffers import StridedView
from rabbet.schedule.steps import Call

_WARPS = 4  # of a block that uses tensor cores


class _Tiling(NamedTuple):
    threads: int
    rows: int  # of a tile: queries, or keys where the sum is over queries
    span: int  # its columns of scores
    widths: range  # the columns that it may have of a result; wider results take more blocks
    side: int | None  # the threads along a row, or None on tensor cores


def _tiling(job: Job, q: StridedView) -> _Tiling:
    if q.dtype in dtypes.HALF and job.traits.tensor_cores and job.threads >= 32 * _WARPS:
        return _Tiling(32 * _WARPS, WARP_TILE * _WARPS, 64, range(WARP_TILE, 129), None)
    side = 1 << (job.threads.bit_length() - 1) // 2
    few = estimate(product(q.shape[:-1])) < 2 * job.traits.units * VECTOR * side
    seats = max(1, side // 2) if few else side
    span = side * (VECTOR if q.dtype.itemsize <= 4 else VECTOR // 2)
    return _Tiling(seats * side, VECTOR * seats, span, range(side, VECTOR * side + 1), side)


class _Entries(NamedTuple):
    """One row of a thread's scores. Either the query or the key differs from lane to lane."""

    row: Shape  # (*batch, head, query)
    key: Dim
    has_query: Reg | None
    exists: Reg | None


class _Block:
    """A kernel whose block works on a tile of rows of `results`, from `first` and `left` on."""

    def __init__(
        self,
        k: Kernel,
        cut: _Tiling,
        call: Call,
        extras: Sequence[StridedView],
        tiles: Shape,
        width: int,
    ) -> None:
        self.k, self.cut, self.width = k, cut, width
        self.scale, self.causal = call.node.params["scale"], call.node.params["causal"]
        self.mask, self.dropout = split_extras(extras)
        q, keys = call.operands[:2]
        self.stored, self.dtype = q.dtype, dtypes.accumulator(q.dtype)
        *self.batch, self.queries, self.heads, _ = q.shape
        self.keys, self.groups = keys.shape[-3:-1]
        self.outer, self.head, down, self.across = unravel(k.number, tiles)
        self.first, self.left = down * cut.rows, self.across * width

    def tile(self, columns: int, dense_terms: bool) -> Tile:
        shape, side = (self.cut.rows, columns), self.cut.side
        if side is None:
            return WarpTile(self.k, self.stored, shape)
        return PatchTile(self.k, self.dtype, shape, (VECTOR, columns // side), (True, dense_terms))

    def matrix(self, view: StridedView, dense_terms: bool) -> Factor:
        """Its batch is a head of queries, which reads its group's keys."""

        def locate(k: Kernel, head: Dim, outer: Dim, term: Dim) -> tuple[Dim, None]:
            own = head if view.shape[-2] == self.heads else head // (self.heads // self.groups)
            row, column = (outer, term) if dense_terms else (term, outer)
            return view.address((*unravel(self.outer, self.batch), row, own, column)), None

        run = view.shape[-1] if view.strides[-1] == 1 else 1
        return Factor(view.storage, locate, dense_terms, run)

    def dots(self, a: StridedView, b: StridedView, head: Dim, start: Dim) -> Tile:
        """The dot products of the block's rows of `a` with those of `b` from `start` on."""
        tile, depth = self.tile(self.cut.span, True), a.shape[-1]
        factors, sizes = (self.matrix(a, True), self.matrix(b, True)), (a.shape[-3], b.shape[-3])
        if self.cut.side is None:
            chunk = max(WARP_TILE, power_of_two(depth, self.cut.span))
        else:
            chunk = power_of_two(depth, max(VECTOR, self.cut.span // 2))
        tile.add_terms(factors, head, (self.first, start), (*sizes, depth), chunk)
        return tile

    @contextmanager
    def keys_seen(self) -> Iterator[Dim]:
        """A loop over the tiles of keys that the block's queries can see."""
        count = least(self.keys, self.first + self.cut.rows) if self.causal else self.keys
        with self.k.loop(ceil_div(count, self.cut.span)) as turn:
            yield turn * self.cut.span

    @contextmanager
    def queries_seeing(self) -> Iterator[Dim]:
        first = self.first if self.causal else 0
        with self.k.loop(ceil_div(greatest(self.queries - first, 0), self.cut.span)) as turn:
            yield first + turn * self.cut.span

    def entries(self, tile: Tile, head: Dim, start: Dim, by_query: bool) -> list[_Entries]:
        k, found = self.k, []
        columns = k.pack([k.index(column) for column in tile.columns])
        others = start + k.name(columns, tile.shape[1] - 1)
        for row in tile.rows:
            query, key = (self.first + row, others) if by_query else (others, self.first + row)
            has_query = k.within((query,), (self.queries,))
            exists = both(has_query, k.within((key,), (self.keys,)))
            found.append(
                _Entries((*unravel(self.outer, self.batch), head, query), key, has_query, exists)
            )
        return found

    def score(self, at: _Entries, dot: Reg) -> Reg:
        k, score, seen = self.k, dot * self.scale, at.exists
        if self.mask is not None:
            given = k.gather(self.mask, (*at.row, at.key), at.exists)
            if self.mask.dtype == dtypes.bool_:
                seen = given
            else:
                score = score + given.convert(self.dtype)
        if self.causal:
            seen = both(seen, k.index(at.key) <= k.index(at.row[-1]))
        return score if seen is None else k.select(seen, score, -math.inf)

    def kept(self, at: _Entries, value: Reg) -> Reg:
        if self.dropout is None:
            return value
        k = self.k
        seed, limit = (k.gather(view, at.row, at.has_query) for view in self.dropout)
        drawn = noise(seed, k.index(at.key).convert(dtypes.uint32), lambda x, n: x >> n)
        return k.select(drawn < limit, 0, value)

    def weight(self, at: _Entries, dot: Reg, peak: StridedView, share: StridedView) -> Reg:
        peaks, shares = (self.k.gather(view, at.row, at.has_query) for view in (peak, share))
        return exp(self.score(at, dot) - peaks) * shares

    def add_table(
        self, total: Tile, like: Tile, table: Sequence[Reg], x: StridedView, head: Dim, start: Dim
    ) -> None:
        """total += table @ x, for a table that lies in the threads as the sums of `like` do."""
        k, dtype, span = self.k, total.operand_dtype, self.cut.span
        with k.sharing():
            left, right = (
                Slab(k, dtype, self.cut.rows, span, True),
                Slab(k, dtype, self.width, span, False),
            )
            sizes = x.shape[-1], x.shape[-3]
            shares = right.fetch(self.matrix(x, False), head, (self.left, start), sizes)
            for row, values in zip(like.rows, table):
                for column, bits in zip(
                    like.columns, k.unpack(scalars.before_store(values, dtype))
                ):
                    k.store(left.room, left.address(row, column), bits)
            right.fill(shares)
            k.barrier()
            total.add(left, right)
            k.barrier()

    def write(self, result: StridedView, tile: Tile) -> None:
        k, (length, _, width) = self.k, result.shape[-3:]
        for row, variable in zip(tile.rows, tile.sums):
            with k.below(self.first + row, length) as position:
                for column, value in zip(tile.columns, k.unpack(k.get(variable))):
                    index = (position, self.head, self.left + column)
                    inside = k.within(index[2:], (width,))
                    k.write(result, (*unravel(self.outer, self.batch), *index), value, inside)


@contextmanager
def _block(
    job: Job, call: Call, extras: Sequence[StridedView], *results: StridedView
) -> Iterator[_Block]:
    cut, (*batch, length, heads, _) = _tiling(job, call.operands[0]), results[0].shape
    widest = greatest(greatest(results[0].shape[-1], results[-1].shape[-1]), 1)
    width = max(cut.widths[0], power_of_two(widest, cut.widths[-1]))
    tiles = (product(batch), heads, ceil_div(length, cut.rows), ceil_div(widest, width))
    with job.kernel("attend", product(tiles), cut.threads) as k:
        yield _Block(k, cut, call, extras, tiles, width)


def forward(job: Job, call: Call) -> None:
    (q, keys, v, *extras), (out, peak, share) = call.operands, call.results
    with _block(job, call, extras, out) as block:
        k, dtype, head = block.k, block.dtype, block.head
        total = block.tile(block.width, False)
        highest, plus = Total("maximum", dtype, lowest_peak(dtype)), Total("add", dtype, 0)
        peaks, sums = (
            [k.variable(k.literal(t.neutral, dtype)) for _ in total.rows] for t in (highest, plus)
        )
        with block.keys_seen() as start:
            tile = block.dots(q, keys, head, start)
            entries = block.entries(tile, head, start, True)
            scores = [block.score(at, k.get(dot)) for at, dot in zip(entries, tile.sums)]
            tops = [k.across_lanes(score, highest.of) for score in scores]
            tops, table = across_threads(k, [highest] * len(tops), tops, tile.lanes), []
            for n, (at, score, top) in enumerate(zip(entries, scores, tops)):
                old = k.get(peaks[n])
                new = highest.of(old, top)
                fade, weights = exp(old - new), exp(score - new)
                k.set(peaks[n], new)
                k.set(sums[n], k.get(sums[n]) * fade + k.across_lanes(weights, plus.of))
                k.set(total.sums[n], k.get(total.sums[n]) * fade)
                table.append(block.kept(at, weights))
            block.add_table(total, tile, table, v, head, start)
        wholes = across_threads(k, [plus] * len(sums), list(map(k.get, sums)), total.lanes)
        leads = k.within((k.thread % total.lanes, block.across), (1, 1))
        for row, variable, height, whole in zip(total.rows, total.sums, peaks, wholes):
            portion = k.select(whole.eq(0), 0, 1 / whole)
            k.set(variable, k.get(variable) * portion)
            with k.provided(leads), k.below(block.first + row, block.queries) as query:
                index = (*unravel(block.outer, block.batch), head, query)
                k.write(peak, index, k.get(height))
                k.write(share, index, portion)
        block.write(out, total)


def backward(job: Job, call: Call) -> None:
    (q, keys, v, g, peak, share, delta, *extras), (dq, dk, dv) = call.operands, call.results

    def tables(
        block: _Block, head: Dim, start: Dim, by_query: bool
    ) -> tuple[Tile, list[Reg], list[Reg]]:
        """A tile, and in its shape the weights that were kept and the scores' gradients."""
        pairs = ((q, keys), (g, v)) if by_query else ((keys, q), (v, g))
        k, (scores, pulls) = block.k, [block.dots(a, b, head, start) for a, b in pairs]
        weights, slopes = [], []
        for n, at in enumerate(block.entries(scores, head, start, by_query)):
            weight = block.weight(at, k.get(scores.sums[n]), peak, share)
            pull = block.kept(at, k.get(pulls.sums[n])) - k.gather(delta, at.row, at.has_query)
            slope = weight * pull * block.scale
            weights.append(block.kept(at, weight))
            # Past the last query or key, a NaN or infinity of the other side must add nothing.
            slopes.append(slope if at.exists is None else k.select(at.exists, slope, 0))
        return scores, weights, slopes

    with _block(job, call, extras, dq) as block:
        total = block.tile(block.width, False)
        with block.keys_seen() as start:
            tile, _, slopes = tables(block, block.head, start, True)
            block.add_table(total, tile, slopes, keys, block.head, start)
        block.write(dq, total)
    with _block(job, call, extras, dk, dv) as block:
        of_keys, of_values = (block.tile(block.width, False) for _ in range(2))
        repeats = block.heads // block.groups
        with block.k.loop(repeats) as repeat, block.queries_seeing() as start:
            head = block.head * repeats + repeat
            tile, weights, slopes = tables(block, head, start, False)
            block.add_table(of_values, tile, weights, g, head, start)
            block.add_table(of_keys, tile, slopes, q, head, start)
        block.write(dk, of_keys)
        block.write(dv, of_values)
