"""The backward pass, which computes each block of weights again."""

from collections.abc import Sequence

from rabbet.backends.cpu.attention.blocks import Queries, Walk
from rabbet.backends.cpu.attention.operands import Problem, decayed, head_of, kept, read, write
from rabbet.backends.cpu.attention.panels import SPARE, Panel
from rabbet.backends.cpu.codegen.kernel import Job, runs
from rabbet.base.sizes import Dim, ceil_div, estimate, least, product
from rabbet.kernels.math.floats import at_most
from rabbet.schedule.buffers import StridedView
from rabbet.schedule.steps import Call

_RUN = 4096  # elements that one task adds up


def backward(job: Job, call: Call) -> None:
    p = Problem(job, call, 7, (3, 2))
    k, (g, *statistics) = job.kernel("attention_backward", p.flops), call.operands[3:7]
    walk, (dq, *totals) = Walk(k, p, backward=True), call.results
    split = walk.parts > 1
    partial = [job.shared(p.dtype, walk.parts, *x.shape) if split else x for x in totals]
    depth, value_depth, usual = p.depth, p.value_depth, walk.usual_keys
    q_rows, g_rows = (walk.operand(walk.width, columns, 0) for columns in (depth, value_depth))
    g_columns, of_queries = walk.operand(value_depth, walk.width, 0), walk.panel(depth)
    keys = walk.operand(p.reach, depth, 0) if walk.dot else walk.keys
    dq_rows = walk.panel(walk.width, depth) if walk.dot else q_rows
    of_keys, of_values = walk.panel(p.keys, depth), walk.panel(p.keys, value_depth)
    of_scores = walk.panel(walk.height)
    with walk.tasks() as (batch, group, part):
        if walk.dot:
            keys.fill(head_of(p.k, batch, group).part(0, 0, p.reach))
        of_keys.clear(p.keys)
        of_values.clear(p.keys)
        with walk.query_blocks(batch, group, part) as queries:
            size = queries.size
            q_rows.fill(queries.matrix(p.q))
            g_rows.fill(queries.matrix(g))
            if walk.dot:
                g_columns.fill(queries.matrix(g).permuted((1, 0)))
            else:
                g_columns.fill_transposed(g_rows, size, value_depth)
            of_queries.clear(depth)
            with walk.key_blocks(queries) as (first, count):
                of_scores.multiply(walk.values.as_left(first), g_columns, count, value_depth, usual)
                _through_softmax(walk, of_scores, statistics, queries, first, count)
                for sums, table, rows in (
                    (of_values, walk.scores, g_rows),
                    (of_keys, of_scores, q_rows),
                ):
                    table = walk.as_operand(table, count, queries, 1)
                    table.clear(SPARE, count)  # the last tile overshoots, into other keys' sums
                    sums.below(first).multiply(table.as_left(), rows, count, size, usual, adds=True)
                left, table = (
                    keys.as_left_transposed(first),
                    walk.as_operand(of_scores, count, queries, 0),
                )
                of_queries.multiply(left, table, depth, count, estimate(depth), adds=True)
            dq_rows.fill_transposed(of_queries, depth, size)
            dq_rows.drain(queries.matrix(dq), p.scale)
        dk, dv = (head_of(x.row(part) if split else x, batch, group) for x in partial)
        of_keys.drain(dk, p.scale)
        of_values.drain(dv, 1)
    for parts, total in zip(partial, totals) if split else ():
        _add_up(job, parts, total)


def _through_softmax(
    walk: Walk,
    table: Panel,
    statistics: Sequence[StridedView],
    queries: Queries,
    first: Dim,
    count: Dim,
) -> None:
    """Turn the scores into weights, and `table` from the weights' cotangent into the scores'."""
    k, scores = walk.k, walk.scores
    with k.loop(walk.width, step=walk.p.lanes) as column:
        peak, share, delta = (walk.lanes_of(place, queries, column) for place in statistics)
        dropout = walk.dropout(queries, column)
        with k.loop(count) as key:
            # The forward pass may have summed a score in another order.
            weight = decayed(at_most(scores.get(key, column) - peak, 0)) * share
            excess = kept(k, table.get(key, column), dropout, first + key) - delta
            table.put(key, column, weight * excess)
            scores.put(key, column, kept(k, weight, dropout, first + key))


def _add_up(job: Job, parts: StridedView, total: StridedView) -> None:
    k, size = job.kernel("attention_parts"), product(total.shape)
    lanes = job.target.lanes(parts.dtype)
    lines, line = parts.in_shape((parts.shape[0], size)), total.in_shape((size,))
    first = k.tasks(ceil_div(size, _RUN)) * _RUN
    for start, mask in runs(k, first, least(_RUN, size - first), lanes):
        value = k.variable(k.literal(0, parts.dtype, lanes))
        with k.loop(parts.shape[0]) as part:
            k.set(value, k.get(value) + read(k, lines.row(part), start, lanes, mask))
        write(k, line, start, k.get(value), mask)
