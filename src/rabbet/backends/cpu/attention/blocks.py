"""The walk over a head's scores that the forward and backward passes share.

A block of scores has a row for each key and a lane for each query. So a softmax needs no work
across lanes, and keys and values are never transposed.

With a bfloat16 dot product, the operands stay narrow, and tables of weights are rounded for it.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

from rabbet.backends.cpu.attention.operands import Problem, bias_of, biased, head_of, read
from rabbet.backends.cpu.attention.panels import Pairs, Panel
from rabbet.backends.cpu.codegen.kernel import Kernel, runs
from rabbet.backends.cpu.gemm.packing import layout
from rabbet.base import dtypes
from rabbet.base.sizes import LARGE_SIZE, Dim, Shape, ceil_div, estimate, greatest, least
from rabbet.kernels.ir import Reg
from rabbet.schedule.buffers import StridedView

_BLOCK_BYTES = 24 << 10  # of the scores that are in the first-level cache at once
_KEY_UNIT = 48  # a multiple of every vector's lanes, and of the usual tiles' rows
_EACH_BLOCK = 0.5  # the cost of a block's pass over keys and values, in vectors of queries


class Queries(NamedTuple):
    """A run of one head's queries."""

    batch: Shape
    head: Dim
    first: Dim
    size: Dim

    def matrix(self, place: StridedView) -> StridedView:
        """Their part of an array like q."""
        return head_of(place, self.batch, self.head).part(0, self.first, self.size)

    def rows(self, place: StridedView) -> StridedView:
        """Their part of an array whose axes start with heads and queries."""
        return place.row(*self.batch, self.head).part(0, self.first, self.size)


def _width(p: Problem) -> int:
    """Queries in a block. A wide one wastes work past the last, and along a causal diagonal."""
    queries = estimate(p.queries)
    most = max(2, (128 if p.causal and queries < 512 else 256) // p.dtype.itemsize // p.lanes)
    vectors = ceil_div(queries, p.lanes)
    # Narrower blocks give each thread one, where there are few heads.
    most = max(1, min(most, estimate(math.prod((*p.batch, p.heads))) * vectors // p.threads))
    costs = {
        width: ceil_div(vectors, width) * (width + _EACH_BLOCK) for width in range(most, 0, -1)
    }
    return min(costs, key=costs.__getitem__) * p.lanes


def _parts(p: Problem, blocks: int) -> int:
    """Into how many tasks a group of heads is cut, so that few threads are left idle."""
    groups = estimate(math.prod((*p.batch, p.groups)), 1)  # the fewest, to leave no thread idle
    for parts in range(1, blocks):
        if groups * parts >= 0.8 * ceil_div(groups * parts, p.threads) * p.threads:
            return parts
    return blocks


class Walk:
    """`values` is for a sum over keys, or in the `backward` pass for one over their depth."""

    def __init__(self, k: Kernel, p: Problem, backward: bool) -> None:
        self.k, self.p, self.width = k, p, _width(p)
        self.dot = p.dot if layout(p.k) == layout(p.v) == "rows" else None
        tables = 1 + backward  # panels of the scores' size that are worked on at once
        fitting = _BLOCK_BYTES // (tables * self.width * p.dtype.itemsize * _KEY_UNIT)
        self.height = _KEY_UNIT * (1 if p.mask else max(1, fitting))
        self.usual_keys = self.width if p.causal else min(self.height, estimate(p.keys))
        self.blocks: Dim = ceil_div(p.queries, self.width)
        self.units = p.heads // p.groups * self.blocks
        self.parts = _parts(p, estimate(self.units, LARGE_SIZE))  # only an upper limit
        self.keys = self.operand(p.reach, p.depth, 1)
        self.values = self.operand(p.reach, p.value_depth, int(backward))
        self.queries, self.scores = self.operand(p.depth, self.width, 0), self.panel(self.height)

    def panel(self, rows: Dim, columns: Dim | None = None) -> Panel:
        """By default with a column for each query."""
        return Panel(self.k, self.p.dtype, rows, self.width if columns is None else columns)

    def operand(self, rows: Dim, columns: Dim, axis: int) -> Panel:
        """A panel for a product that sums over this axis of it."""
        return (
            Pairs(self.k, self.dot, rows, columns, axis) if self.dot else self.panel(rows, columns)
        )

    def as_operand(self, table: Panel, keys: Dim, queries: Queries, axis: int) -> Panel:
        """A table that is like the scores, as such a panel."""
        if not self.dot:
            return table
        pairs = Pairs(self.k, self.dot, self.height, self.width, axis)
        pairs.fill_rounded(table, keys, queries.size)
        return pairs

    def _scale(self, panel: Panel, rows: Dim) -> None:
        with self.k.loop(rows) as row:
            for column in panel.vectors():
                panel.put(row, column, panel.get(row, column) * self.p.scale)

    @contextmanager
    def tasks(self) -> Iterator[tuple[Shape, Dim, Dim]]:
        """A batch index, a group of heads and a part of its queries; it copies keys and values."""
        p = self.p
        with p.tasks(self.k, p.groups, self.parts) as (batch, (group, part)):
            for panel, place in ((self.keys, p.k), (self.values, p.v)):
                panel.fill(head_of(place, batch, group).part(0, 0, p.reach))
            yield batch, group, part

    @contextmanager
    def query_blocks(self, batch: Shape, group: Dim, part: Dim) -> Iterator[Queries]:
        """Parts take blocks in turn, since later ones are more work under a causal mask."""
        k, p = self.k, self.p
        with k.loop(self.units, part, self.parts) as unit:
            head, first = unit // self.blocks, unit % self.blocks * self.width
            size = (
                self.width if p.queries % self.width == 0 else least(self.width, p.queries - first)
            )
            queries = Queries(batch, group * (p.heads // p.groups) + head, first, size)
            self.queries.fill(queries.matrix(p.q).permuted((1, 0)))
            if not self.dot:
                self._scale(self.queries, p.depth)
            yield queries

    @contextmanager
    def key_blocks(self, queries: Queries) -> Iterator[tuple[Dim, Dim]]:
        """The first key and the count of each block that a query sees, with `scores` set."""
        k, p = self.k, self.p
        end = least(p.reach, queries.first + queries.size) if p.causal else p.keys
        with k.loop(end, step=self.height) as first, ExitStack() as stack:
            count, bias = least(self.height, end - first), None
            if p.mask:
                mask = queries.rows(p.mask).part(1, first, count)
                bias, seen = self._bias(mask)
                stack.enter_context(k.when(seen))
            self.scores.multiply(
                self.keys.as_left(first), self.queries, count, p.depth, self.usual_keys
            )
            if self.dot:  # Scaled queries would have to be rounded again.
                self._scale(self.scores, count)
            if bias:
                self._add_bias(bias, mask)
            if p.causal:
                self._hide_later(queries.first - first, count)
            yield first, count

    def _bias(self, mask: StridedView) -> tuple[Panel, Reg]:
        """A block of the mask, with its rows as they are, and whether it shows any key."""
        k, p, bias = self.k, self.p, self.panel(self.width, self.height)
        seen = k.variable(k.literal(0, dtypes.bool_, p.lanes))
        with k.loop(1 if mask.strides[0] == 0 else mask.shape[0]) as row:
            for column, lanes in runs(k, 0, mask.shape[1], p.lanes):
                value = bias_of(k, mask.row(row), column, p.lanes, lanes, p.dtype)
                bias.put(row, column, value)
                k.set(seen, k.get(seen) | value.ne(-math.inf))
        return bias, k.any(k.get(seen))

    def _add_bias(self, bias: Panel, mask: StridedView) -> None:
        transposed = None if mask.strides[0] == 0 else self.panel(self.height)
        if transposed:
            transposed.fill_transposed(bias, *mask.shape)
        with self.k.loop(mask.shape[1]) as key:
            for column in self.scores.vectors():
                value = transposed.get(key, column) if transposed else bias.get(0, key, 1)
                self.scores.put(key, column, biased(self.scores.get(key, column), value, mask))

    def _hide_later(self, diagonal: Dim, count: Dim) -> None:
        """Row `diagonal` is the key of the first query's own position."""
        k, whole = self.k, dtypes.signed_like(self.p.dtype)
        with k.loop(count, greatest(0, diagonal + 1)) as key:
            lead = k.index(key - diagonal).convert(whole)
            for column in self.scores.vectors():
                query = k.lane_numbers(self.p.lanes, whole) + k.index(column).convert(whole)
                score = self.scores.get(key, column)
                self.scores.put(key, column, k.select(query < lead, -math.inf, score))

    def lanes_of(self, place: StridedView, queries: Queries, column: Dim) -> Reg:
        """A vector of an array that has one number for each query; zeros past the last."""
        mask = self.k.first_lanes(queries.size - column, self.p.lanes)
        return read(self.k, queries.rows(place), column, self.p.lanes, mask)

    def dropout(self, queries: Queries, column: Dim) -> list[Reg]:
        return [self.lanes_of(place, queries, column) for place in self.p.dropout or ()]
