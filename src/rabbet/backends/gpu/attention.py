"""Attention by tiles of scores, which are made again wherever they are needed and never stored.

One kernel finds each query's peak and share. The result and the three gradients then all have one
form: a table that follows from the scores, times a matrix.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rabbet.backends.gpu.kernel import Job, Kernel
from rabbet.backends.gpu.tiles import Factor, Tile, add_terms, block_side, patch_for, results
from rabbet.base import dtypes
from rabbet.base.sizes import Dim, Shape, ceil_div, greatest, least, product, unravel
from rabbet.kernels.ir import Reg
from rabbet.kernels.math.exponentials import exp
from rabbet.passes.places import Place
from rabbet.passes.steps import Call
from rabbet.primitives.attention import lowest_peak, noise, split_extras

_PATCH = 2  # the side of a thread's patch of scores
_WIDEST = 4  # and its columns of a result; wider results take more blocks

# (kernel, (*batch, head, query), key, its weight, its dot product of g and v if asked for)
Entry = Callable[..., Reg]


class _Attention:
    def __init__(self, job: Job, call: Call, extras: Sequence[Place]) -> None:
        self.job, (self.q, self.k, self.v) = job, call.operands[:3]
        self.scale, self.causal = call.node.params["scale"], call.node.params["causal"]
        self.mask, self.dropout = split_extras(extras)
        self.dtype, self.side = dtypes.accumulator(self.q.dtype), block_side(job)
        *self.batch, self.queries, self.heads, _ = self.q.shape
        self.keys, self.groups = self.k.shape[-3:-1]
        self.span = self.side * _PATCH

    def matrix(self, place: Place) -> Factor:
        """A batch is a number in (*batch, head), and a head of queries reads its group's keys."""

        def read(k: Kernel, batch: Dim, row: Dim, column: Dim, mask: Reg | None) -> Reg:
            *outer, head = unravel(batch, (*self.batch, self.heads))
            own = head if place.shape[-2] == self.heads else head // (self.heads // self.groups)
            return k.read(place, (*outer, row, own, column), mask)

        return Factor(read, True)

    def dots(self, k: Kernel, a: Place, b: Place, batch: Dim, corner: Shape) -> Tile:
        tile, sizes = Tile(k, self.dtype, _PATCH, _PATCH), (self.queries, self.keys, a.shape[-1])
        add_terms(tile, (self.matrix(a), self.matrix(b)), batch, corner, sizes)
        return tile

    def row(self, batch: Dim, query: Dim) -> Shape:
        return (*unravel(batch, (*self.batch, self.heads)), query)

    def score(self, k: Kernel, row: Shape, key: Dim, dot: Reg) -> Reg:
        score = dot * self.scale
        if self.mask is not None and self.mask.dtype == dtypes.bool_:
            score = k.select(k.read(self.mask, (*row, key)), score, -math.inf)
        elif self.mask is not None:
            score = score + k.read(self.mask, (*row, key)).convert(self.dtype)
        return (
            k.select(k.index(key) <= k.index(row[-1]), score, -math.inf) if self.causal else score
        )

    def kept(self, k: Kernel, row: Shape, key: Dim, value: Reg) -> Reg:
        if self.dropout is None:
            return value
        seed, limit = (k.read(place, row) for place in self.dropout)
        drawn = noise(seed, k.index(key).convert(dtypes.uint32), lambda x, n: x >> n)
        return k.select(drawn < limit, 0, value)

    @contextmanager
    def keys_seen(self, k: Kernel, query: Dim) -> Iterator[Dim]:
        """A loop over the tiles of keys that a tile of queries can see."""
        count = least(self.keys, query + self.span) if self.causal else self.keys
        with k.loop(ceil_div(count, self.span)) as turn:
            yield turn * self.span

    @contextmanager
    def queries_seeing(self, k: Kernel, key: Dim) -> Iterator[Dim]:
        first = key if self.causal else 0
        with k.loop(ceil_div(greatest(self.queries - first, 0), self.span)) as turn:
            yield first + turn * self.span

    def find_peaks(self, peak: Place, share: Place) -> None:
        """Each thread keeps a peak and a sum for its own keys, and they are joined at the end."""
        tiles = (product(self.batch) * self.heads, ceil_div(self.queries, self.span))
        k, dtype, side = (
            self.job.kernel("peaks", product(tiles), self.side**2),
            self.dtype,
            self.side,
        )
        batch, number = unravel(k.number, tiles)
        first, lane = number * self.span, k.thread % side
        peaks, sums = (k.shared(dtype, self.span * side) for _ in range(2))

        def join(slot: Dim, height: Reg, weight: Any) -> None:
            old = k.load(peaks, slot, dtype)
            new = k.select((height > old) | height.ne(height), height, old)
            k.store(
                sums, slot, k.load(sums, slot, dtype) * exp(old - new) + exp(height - new) * weight
            )
            k.store(peaks, slot, new)

        with k.loop(_PATCH) as n:
            slot = (k.thread // side * _PATCH + n) * side + lane
            k.store(peaks, slot, k.literal(lowest_peak(dtype), dtype))
            k.store(sums, slot, k.literal(0, dtype))
        with self.keys_seen(k, first) as start:
            tile = self.dots(k, self.q, self.k, batch, (first, start))
            with (
                results(tile) as (i, j, (dot,)),
                k.below(first + i, self.queries) as query,
                k.below(start + j, self.keys) as key,
            ):
                join(i * side + lane, self.score(k, self.row(batch, query), key, dot), 1)
        k.barrier()
        with (
            k.below(lane, 1),
            k.loop(_PATCH) as n,
            k.below(first + (i := k.thread // side * _PATCH + n), self.queries) as query,
        ):
            with k.loop(side - 1) as other:
                slot = i * side + other + 1
                join(i * side, k.load(peaks, slot, dtype), k.load(sums, slot, dtype))
            total = k.load(sums, i * side, dtype)
            k.write(peak, self.row(batch, query), k.load(peaks, i * side, dtype))
            k.write(share, self.row(batch, query), k.select(total.eq(0), 0, 1 / total))

    def apply_table(
        self,
        result: Place,
        x: Place,
        over_keys: bool,
        statistics: Sequence[Place],
        entry: Entry,
        g: Place | None = None,
    ) -> None:
        """result = table @ x, or with the table transposed where the sum is over queries."""
        *_, length, heads, width = result.shape
        side, span, columns = self.side, self.span, patch_for(width, self.side, _WIDEST)
        tiles = (
            product(self.batch),
            heads,
            ceil_div(length, span),
            ceil_div(width, side * columns),
        )
        k = self.job.kernel("attend", product(tiles), side**2)
        outer, head, down, across = unravel(k.number, tiles)
        first, left, repeats = down * span, across * side * columns, self.heads // heads
        total, table = Tile(k, self.dtype, _PATCH, columns), k.shared(self.dtype, span * span)
        others = self.keys_seen if over_keys else self.queries_seeing
        with k.loop(repeats) as repeat, others(k, first) as start:
            batch = outer * self.heads + head * repeats + repeat
            corner = (first, start) if over_keys else (start, first)
            pairs = [(self.q, self.k)] + ([] if g is None else [(g, self.v)])
            with results(*[self.dots(k, *pair, batch, corner) for pair in pairs]) as (i, j, dots):
                slot = i * span + j if over_keys else j * span + i
                k.store(table, slot, k.literal(0, self.dtype))
                with (
                    k.below(corner[0] + i, self.queries) as query,
                    k.below(corner[1] + j, self.keys) as key,
                ):
                    row = self.row(batch, query)
                    peak, share = (k.read(place, row) for place in statistics)
                    weight = exp(self.score(k, row, key, dots[0]) - peak) * share
                    k.store(table, slot, entry(k, row, key, weight, *dots[1:]))
            k.barrier()
            with k.loop(_PATCH) as turn:

                def of_table(row: Dim, term: Dim) -> Reg:
                    return k.load(table, row * span + turn * side + term, self.dtype)

                def of_x(column: Dim, term: Dim) -> Reg:
                    index = start + turn * side + term, left + column
                    return self.matrix(x).read(
                        k, batch, *index, k.within(index, (x.shape[-3], width))
                    )

                total.add((of_table, of_x), (True, False))
        with (
            results(total) as (i, j, (value,)),
            k.below(first + i, length) as position,
            k.below(left + j, width) as column,
        ):
            k.write(result, (*unravel(outer, self.batch), position, head, column), value)


def forward(job: Job, call: Call) -> None:
    (out, *statistics), work = call.results, _Attention(job, call, call.operands[3:])
    work.find_peaks(*statistics)
    work.apply_table(out, work.v, True, statistics, work.kept)


def backward(job: Job, call: Call) -> None:
    (g, *statistics, delta), (dq, dk, dv) = call.operands[3:7], call.results
    work = _Attention(job, call, call.operands[7:])

    def of_scores(k: Kernel, row: Shape, key: Dim, weight: Reg, dot: Reg) -> Reg:
        return weight * (work.kept(k, row, key, dot) - k.read(delta, row)) * work.scale

    work.apply_table(dq, work.k, True, statistics, of_scores, g)
    work.apply_table(dk, work.q, False, statistics, of_scores, g)
    work.apply_table(dv, g, False, statistics, work.kept)
