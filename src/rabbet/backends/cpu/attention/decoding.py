"""Both passes for too few queries to fill a vector, as when text is generated.

Each query reads keys and values where they lie, and passes over runs of them that it does not see.
With fewer queries in all than threads, the keys are cut into parts ("flash decoding").
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext

from rabbet.backends.cpu.attention.operands import (
    Problem,
    bias_of,
    biased,
    decayed,
    head_of,
    kept,
    read,
    share_of,
    write,
)
from rabbet.backends.cpu.attention.panels import Panel
from rabbet.backends.cpu.codegen.kernel import Job, Kernel, runs
from rabbet.backends.cpu.codegen.shuffles import across_each
from rabbet.backends.cpu.gemm.epilogue import Epilogue
from rabbet.base import sizes
from rabbet.base.sizes import LARGE_SIZE, Dim, ceil_div, estimate, greatest, least, product
from rabbet.kernels.ir import Reg
from rabbet.kernels.math.floats import at_least, at_most
from rabbet.primitives.attention import lowest_peak
from rabbet.schedule.buffers import StridedView
from rabbet.schedule.steps import Call, Product

_FEWEST_KEYS = 256  # of a part: at a usual depth, about the work that is worth sharing
_PEAK, _TOTAL, _VALUES = range(3)  # where a part leaves its results


def has_few_queries(job: Job, call: Call | Product) -> bool:
    q = call.operands[0]
    return sizes.at_most(q.shape[-3], max(1, job.target.lanes(q.dtype) // 4))


def decode(job: Job, step: Product) -> None:
    p = Problem(job, step, 3, (1, 1))
    rows = (*p.batch, p.heads, p.queries)
    wanted = ceil_div(p.threads, max(1, estimate(product(rows), 1)))
    parts = max(1, min(wanted, estimate(p.reach, LARGE_SIZE) // _FEWEST_KEYS))
    k, length = job.kernel("attention_decode", p.flops), ceil_div(p.keys, parts)
    scores = Panel(k, p.dtype, 1, length, spare=0)
    with p.tasks(k, p.heads, p.queries, parts) as (batch, (head, query, part)):
        group, row = head // (p.heads // p.groups), (*batch, head, query)
        first, count = part * length, least(p.keys, query + 1) if p.causal else p.keys
        if parts > 1:
            count = k.name(k.index(greatest(0, least(length, count - first))))
        keys, values = (head_of(x, batch, group).part(0, first, count) for x in (p.k, p.v))
        mask = p.mask and p.mask.row(*row).part(0, first, count)
        peak = _score(k, p, scores, head_of(p.q, batch, head).row(query), p.scale, keys, mask)
        dropout = [k.load(k.at(x, *row), 0, x.dtype) for x in p.dropout or ()]
        total, mixed = _weigh(k, scores, first, count, peak, dropout), _mix(k, scores, values)
        if parts == 1:
            return _finish(step, row, peak, total, mixed)
        partial = job.shared(p.dtype, *rows, parts, _VALUES + p.value_depth)
        k.store(k.at(partial, *row, part), _PEAK, peak)
        k.store(k.at(partial, *row, part), _TOTAL, total)
        mixed.drain(partial.row(*row).part(0, part, 1).part(1, _VALUES, p.value_depth), 1)
    _merge(job.kernel("attention_parts"), step, partial)


def _merge(k: Kernel, step: Product, partial: StridedView) -> None:
    """Join the parts of each query's keys, as the online softmax joins blocks."""
    (*rows, parts, width), dtype = partial.shape, partial.dtype
    mixed = Panel(k, dtype, 1, width - _VALUES)
    with k.each_task(rows, shared=False) as row:
        peak, total = (k.variable(k.literal(n, dtype)) for n in (lowest_peak(dtype), 0))
        with k.loop(parts) as part:
            k.set(peak, at_least(k.get(peak), k.load(k.at(partial, *row, part), _PEAK, dtype)))
        mixed.clear(1)
        with k.loop(parts) as part:
            own = k.at(partial, *row, part)
            fading = decayed(k.load(own, _PEAK, dtype) - k.get(peak))
            k.set(total, k.fma(k.load(own, _TOTAL, dtype), fading, k.get(total)))
            for column, mask in runs(k, 0, width - _VALUES, mixed.lanes):
                value = k.load(own, _VALUES + column, dtype, mixed.lanes, mask)
                mixed.put(0, column, k.fma(value, fading, mixed.get(0, column)))
        _finish(step, row, k.get(peak), k.get(total), mixed)


def _finish(step: Product, row: Sequence[Dim], peak: Reg, total: Reg, mixed: Panel) -> None:
    k, (*batch, head, query), share = mixed.k, row, share_of(total)
    for place, value in zip(step.side_results, (peak, share)):
        k.store(k.at(place, *row), 0, value)
    mixed.finish(0, step.axes[-1].size, share, Epilogue(k, step), [*batch, query, head, 0])


def decode_backward(job: Job, call: Call) -> None:
    """A task keeps a row of weights, and of their scores' cotangents, for each query of a group."""
    p = Problem(job, call, 7, (3, 2))
    k, (g, *statistics) = job.kernel("attention_decode_backward", p.flops), call.operands[3:7]
    (dq, dk, dv), repeats = call.results, p.heads // p.groups
    all_weights, all_slopes = (Panel(k, p.dtype, repeats * p.queries, p.keys, 0) for _ in range(2))
    with p.tasks(k, p.groups) as (batch, (group,)):
        keys, values = (head_of(x, batch, group) for x in (p.k, p.v))
        for table in (all_weights, all_slopes) if p.causal else ():
            table.clear(repeats * p.queries)
        with k.loop(repeats) as turn, k.loop(p.queries) as query:
            head, count = group * repeats + turn, least(p.keys, query + 1) if p.causal else p.keys
            weights, slopes = (x.below(turn * p.queries + query) for x in (all_weights, all_slopes))
            q, cotangent = (head_of(x, batch, head).row(query) for x in (p.q, g))
            row, seen = (*batch, head, query), keys.part(0, 0, count)
            _score(k, p, weights, q, p.scale, seen, p.mask and p.mask.row(*row))
            _score(k, p, slopes, cotangent, 1, values.part(0, 0, count), None)
            peak, share, delta, *dropout = (
                k.load(k.at(x, *row), 0, x.dtype) for x in (*statistics, *(p.dropout or ()))
            )
            with k.loop(count, step=p.lanes) as first:
                weight = decayed(at_most(weights.get(0, first) - peak, 0)) * share
                excess = kept(k, slopes.get(0, first), dropout, first, p.lanes) - delta
                slopes.put(0, first, k.select(weight.eq(0), 0, weight * excess * p.scale))
                weights.put(0, first, kept(k, weight, dropout, first, p.lanes))
            _mix(k, slopes, seen).drain(head_of(dq, batch, head).part(0, query, 1), 1)
        for table, source, target in ((all_slopes, p.q, dk), (all_weights, g, dv)):
            rows = source.row(*batch).part(1, group * repeats, repeats)
            _spread(k, table, rows, head_of(target, batch, group))


def _spread(k: Kernel, table: Panel, rows: StridedView, out: StridedView) -> None:
    """Give each key the sum of `rows`, by query and head, weighted by its column of `table`."""
    (queries, heads, depth), lanes = rows.shape, table.lanes
    with k.loop(out.shape[0]) as key:
        for start, mask in runs(k, 0, depth, lanes):
            total = k.variable(k.literal(0, table.dtype, lanes))
            with k.loop(heads) as head, k.loop(queries) as query:
                part = read(k, rows.row(query, head), start, lanes, mask)
                k.set(total, k.fma(table.get(head * queries + query, key, 1), part, k.get(total)))
            write(k, out.row(key), start, k.get(total), mask)


def _score(
    k: Kernel,
    p: Problem,
    scores: Panel,
    q: StridedView,
    scale: float,
    keys: StridedView,
    mask: StridedView | None,
) -> Reg:
    """Set the scores, and give their peak."""
    lanes, count = p.lanes, keys.shape[0]
    peak = k.variable(k.literal(lowest_peak(p.dtype), p.dtype, lanes))
    with k.loop(count, step=lanes) as first:
        present = k.first_lanes(count - first, lanes)
        bias = mask and bias_of(k, mask, first, lanes, present, p.dtype)
        scores.put(0, first, k.literal(-math.inf, p.dtype, lanes))
        with nullcontext() if bias is None else k.when(k.any(bias.ne(-math.inf))):
            sums = [k.variable(k.literal(0, p.dtype, lanes)) for _ in range(lanes)]
            for start, tail in runs(k, 0, q.shape[0], lanes):
                part = read(k, q, start, lanes, tail) * scale
                for n, total in enumerate(sums):
                    key = keys.row(least(first + n, count - 1))
                    k.set(total, k.fma(part, read(k, key, start, lanes, tail), k.get(total)))
            score = across_each(k, list(map(k.get, sums)), Reg.__add__)
            if mask and bias is not None:
                score = biased(score, bias, mask)
            if present is not None:
                score = k.select(present, score, -math.inf)
            scores.put(0, first, score)
            k.set(peak, at_least(k.get(peak), score))
    return k.across_lanes(k.get(peak), at_least)


def _weigh(k: Kernel, scores: Panel, key: Dim, count: Dim, peak: Reg, dropout: list[Reg]) -> Reg:
    """Turn the scores, from this key's on, into weights without a share. Gives their total."""
    total = k.variable(k.literal(0, scores.dtype, scores.lanes))
    with k.loop(count, step=scores.lanes) as first:
        weight = decayed(scores.get(0, first) - peak)
        k.set(total, k.get(total) + weight)
        scores.put(0, first, kept(k, weight, dropout, key + first, scores.lanes))
    return k.across_lanes(k.get(total), Reg.__add__)


def _mix(k: Kernel, weights: Panel, values: StridedView) -> Panel:
    """A row with the weighted sum of the values."""
    lanes, (count, depth) = weights.lanes, values.shape
    mixed = Panel(k, weights.dtype, 1, depth)
    vectors = ceil_div(estimate(depth), lanes)
    width = ceil_div(vectors, ceil_div(vectors, 8)) * lanes
    with k.loop(depth, step=width) as left:
        sums = [
            (
                start,
                k.first_lanes(depth - start, lanes),
                k.variable(k.literal(0, weights.dtype, lanes)),
            )
            for start in (left + offset for offset in range(0, width, lanes))
        ]
        with (
            k.loop(count, step=lanes) as first,
            k.when(k.any(weights.get(0, first).ne(0))),
            k.loop(least(lanes, count - first)) as n,
        ):
            weight = weights.get(0, first + n, 1)
            for start, mask, total in sums:
                value = read(k, values.row(first + n), start, lanes, mask)
                k.set(total, k.fma(weight, value, k.get(total)))
        for start, _, total in sums:
            mixed.put(0, start, k.get(total))
    return mixed
