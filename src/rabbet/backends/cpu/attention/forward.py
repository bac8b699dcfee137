"""The forward pass, by the online softmax: what is summed so far fades as the peaks rise."""

from rabbet.backends.cpu.attention.blocks import Queries, Walk
from rabbet.backends.cpu.attention.operands import Problem, decayed, kept, share_of, write
from rabbet.backends.cpu.attention.panels import Panel
from rabbet.backends.cpu.codegen.kernel import Job
from rabbet.backends.cpu.gemm.epilogue import Epilogue
from rabbet.base.sizes import Dim, estimate
from rabbet.kernels.math.floats import at_least
from rabbet.primitives.attention import lowest_peak
from rabbet.schedule.steps import Product

_PEAK, _TOTAL, _FADING = range(3)  # the rows of the softmax's state


def forward(job: Job, step: Product) -> None:
    p = Problem(job, step, 3, (1, 1))
    k, (peaks, shares) = job.kernel("attention", p.flops), step.side_results
    walk, epilogue, depth = Walk(k, p, backward=False), Epilogue(k, step), p.value_depth
    state, sums, rows = walk.panel(3), walk.panel(depth), walk.panel(walk.width, depth)
    with walk.tasks() as task, walk.query_blocks(*task) as queries:
        sums.clear(depth)
        for column in state.vectors():
            state.put(_PEAK, column, k.literal(lowest_peak(p.dtype), p.dtype, p.lanes))
            state.put(_TOTAL, column, k.literal(0, p.dtype, p.lanes))
        with walk.key_blocks(queries) as (first, count):
            _raise_peaks(walk, state, count)
            _weigh(walk, state, queries, first, count)
            values, fading = walk.values.as_left_transposed(first), state.at(_FADING)
            weights = walk.as_operand(walk.scores, count, queries, 0)
            sums.multiply(values, weights, depth, count, estimate(depth), True, fading)
        with k.loop(queries.size, step=p.lanes) as column:
            share = share_of(state.get(_TOTAL, column))
            mask = k.first_lanes(queries.size - column, p.lanes)
            state.put(_TOTAL, column, share)
            write(k, queries.rows(peaks), column, state.get(_PEAK, column), mask)
            write(k, queries.rows(shares), column, share, mask)
        rows.fill_transposed(sums, depth, queries.size)
        with k.loop(queries.size) as row:
            index = [*queries.batch, queries.first + row, queries.head, 0]
            rows.finish(row, depth, state.get(_TOTAL, row, 1), epilogue, index)


def _raise_peaks(walk: Walk, state: Panel, count: Dim) -> None:
    k, columns = walk.k, range(0, walk.width, walk.p.lanes)
    peaks = [k.variable(state.get(_PEAK, column)) for column in columns]
    with k.loop(count) as key:
        for column, peak in zip(columns, peaks):
            k.set(peak, at_least(k.get(peak), walk.scores.get(key, column)))
    for column, peak in zip(columns, peaks):
        state.put(_FADING, column, state.get(_PEAK, column) - k.get(peak))
        state.put(_PEAK, column, k.get(peak))


def _weigh(walk: Walk, state: Panel, queries: Queries, first: Dim, count: Dim) -> None:
    """Turn the scores into weights that lack their share."""
    k, scores = walk.k, walk.scores
    with k.loop(walk.width, step=walk.p.lanes) as column:
        peak, fading = state.get(_PEAK, column), decayed(state.get(_FADING, column))
        total = k.variable(k.literal(0, peak.dtype, peak.lanes))
        dropout = walk.dropout(queries, column)
        with k.loop(count) as key:
            weight = decayed(scores.get(key, column) - peak)
            k.set(total, k.get(total) + weight)
            scores.put(key, column, kept(k, weight, dropout, first + key))
        state.put(_FADING, column, fading)
        state.put(_TOTAL, column, k.fma(state.get(_TOTAL, column), fading, k.get(total)))
