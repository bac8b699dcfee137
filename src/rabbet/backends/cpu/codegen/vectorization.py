"""Which axis of a fused loop runs in vectors, from a rough count of cycles."""

from collections.abc import Iterable
from typing import NamedTuple

from rabbet.backends.cpu.codegen.kernel import lanes_for
from rabbet.backends.cpu.target import Target
from rabbet.base import dtypes, machine
from rabbet.base.sizes import ceil_div, estimate, product
from rabbet.schedule import costs
from rabbet.schedule.steps import Axis, Expr, Loop, stride_along, walk

_MOST_TRANSPOSED = 4  # each adds a square of shuffles to the code
LONG_BODY = 24  # operations; past this a second copy for the tail costs more than masks do
_SHORT_BODY = 12  # operations; a longer one hides the latency of its sums without unrolling


class Vectorization(NamedTuple):
    along: Axis | None
    lanes: int
    unroll: int  # vectors in flight, each with accumulators of its own
    rows: int  # of a reduction along the vectors, whose results are finished together
    totals: list[Expr]
    cycles: float
    operations: int  # in the body
    flops: int  # at each point
    across: Axis | None  # a second axis, along which the loads in `transposed` are consecutive
    transposed: list[Expr]


def widest_lanes(exprs: Iterable[Expr], target: Target) -> int:
    """Lanes for the widest float. Indices and random bits may take two registers."""
    # There are none in the epilogue of an attention of which only the statistics are used.
    types = {expr.dtype for expr in exprs} or {dtypes.float32}
    return min(map(target.lanes, types & dtypes.FLOAT or types))


def _transposed(
    loop: Loop, loads: list[Expr], along: Axis, lanes: int
) -> tuple[Axis | None, list[Expr]]:
    """The loads that are best read along another axis, a square at a time, and transposed."""
    if lanes < 4 or any(axis.role != "free" for axis in loop.axes):
        return None, []
    apart = [e for e in loads if stride_along(e.address, along.name) not in (0, 1, None)]
    options = [
        (axis, [e for e in apart if stride_along(e.address, axis.name) == 1])
        for axis in loop.axes
        if axis is not along and estimate(axis.size) > max(2, lanes // 4)
    ]
    across, transposed = max(options, key=lambda option: len(option[1]), default=(None, []))
    return (across, transposed) if 0 < len(transposed) <= _MOST_TRANSPOSED else (None, [])


def _step_cycles(
    body: list[Expr], stored: set[Expr], along: Axis | None, lanes: int, transposed: list[Expr]
) -> float:
    """One run of the body. What does not change along the axis moves out of its loop."""
    cycles = 1.0 + len(transposed) * lanes * machine.TRANSPOSED_LANE
    varying: set[Expr] = set()
    for expr in body:
        stride = stride_along(expr.address, along.name) if along else 1
        picked = not varying.isdisjoint(expr.operands)
        if picked or (stride != 0 and expr.kind in ("load", "index")):
            varying.add(expr)
            lane = machine.SCATTERED_LANE if expr in stored else machine.GATHERED_LANE
            apart = expr.kind == "load" and (picked or stride != 1) and expr not in transposed
            whole = costs.additions([expr]) * machine.VECTOR_OPERATION
            cycles += lanes * lane if along and apart else whole
        elif expr.kind == "total":
            cycles += 1
    return cycles


def vectorize(loop: Loop, target: Target) -> Vectorization:
    exprs = loop.expressions()
    totals = [expr for expr in exprs if expr.kind == "total"]
    body = list(walk([*(e for store in loop.inner for e in store), *totals]))
    stored = {store.target for store in loop.inner}
    plain = [e for e in body if e.kind == "load" and not e.operands and e not in stored]
    loads = [expr for expr in plain if expr.dtype != dtypes.bool_]
    sizes = {axis: max(1, estimate(axis.size)) for axis in loop.axes}
    points, most = product(sizes.values()), widest_lanes(exprs, target)

    def cycles(along: Axis | None) -> float:
        if along is None:
            return points * _step_cycles(body, stored, None, 1, [])
        lanes = lanes_for(along.size, most)
        transposed = _transposed(loop, loads, along, lanes)[1]
        run = ceil_div(sizes[along], lanes) * _step_cycles(body, stored, along, lanes, transposed)
        rest = points // sizes[along] * run
        ends = product(size for axis, size in sizes.items() if axis.role == "free")
        return rest + ends * machine.ACROSS_LANES * (along.role == "reduced")

    choices = [axis for axis in reversed(loop.axes) if axis.role in ("free", "reduced")]
    along = min([*choices, None], key=cycles)
    lanes, length = lanes_for(along.size, most) if along else 1, costs.additions(body)
    unroll = max(1, min(4, 4 * _SHORT_BODY // max(1, length)))
    rows = 1
    if along and along.role == "reduced":
        unroll = unroll if sizes[along] >= 16 * lanes else 1
        free = [axis for axis in loop.axes if axis.role == "free"]
        rows = lanes_for(free[-1].size, lanes) if free and sizes[free[-1]] > 2 else 1
    flops = costs.flops_per_point(body)
    moved = sum(e.dtype.itemsize for e in body if e.kind == "load" and e.address != 0) * points
    each_byte = machine.CACHED_BYTE if moved < target.cache_bytes else machine.UNCACHED_BYTE
    total = max(cycles(along), moved * each_byte)
    squares = _transposed(loop, loads, along, lanes) if along else (None, [])
    return Vectorization(along, lanes, unroll, rows, totals, total, length, flops, *squares)
