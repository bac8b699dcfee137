"""Both passes for too few queries to fill a vector, as when text is generated.

Each query reads keys and values where they lie, and passes over runs of them that it does not see.
"""

import math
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
from rabbet.base.sizes import Dim, ceil_div, estimate, least
from rabbet.kernels.ir import Reg
from rabbet.kernels.math.floats import at_least, at_most
from rabbet.primitives.attention import lowest_peak
from rabbet.schedule.buffers import StridedView
from rabbet.schedule.steps import Call, Product


def has_few_queries(job: Job, call: Call | Product) -> bool:
    q = call.operands[0]
    return sizes.at_most(q.shape[-3], max(1, job.target.lanes(q.dtype) // 4))


def decode(job: Job, step: Product) -> None:
    p = Problem(job, step, 3, (1, 1))
    k, (peaks, shares) = job.kernel("attention_decode", p.flops), step.side_results
    scores = Panel(k, p.dtype, 1, p.keys, spare=0)
    with p.tasks(k, p.heads, p.queries) as (batch, (head, query)):
        group, row = head // (p.heads // p.groups), (*batch, head, query)
        count = least(p.keys, query + 1) if p.causal else p.keys
        keys, values = (head_of(x, batch, group).part(0, 0, count) for x in (p.k, p.v))
        mask = p.mask and p.mask.row(*row)
        peak = _score(k, p, scores, head_of(p.q, batch, head).row(query), p.scale, keys, mask)
        dropout = [k.load(k.at(x, *row), 0, x.dtype) for x in p.dropout or ()]
        share = _weigh(k, scores, count, peak, dropout)
        k.store(k.at(peaks, *row), 0, peak)
        k.store(k.at(shares, *row), 0, share)
        index = [*batch, query, head, 0]
        _mix(k, scores, values).finish(0, p.value_depth, share, Epilogue(k, step), index)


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


def _weigh(k: Kernel, scores: Panel, count: Dim, peak: Reg, dropout: list[Reg]) -> Reg:
    """Turn the scores into weights that lack their share, and give that."""
    total = k.variable(k.literal(0, scores.dtype, scores.lanes))
    with k.loop(count, step=scores.lanes) as first:
        weight = decayed(scores.get(0, first) - peak)
        k.set(total, k.get(total) + weight)
        scores.put(0, first, kept(k, weight, dropout, first, scores.lanes))
    return share_of(k.across_lanes(k.get(total), Reg.__add__))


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
