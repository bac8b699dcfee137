"""Fused loops as kernels: a thread for each point, reductions, running totals and checks."""

import math
from collections.abc import Sequence
from typing import Any

from rabbet.backends.gpu.kernel import Job, Kernel
from rabbet.backends.gpu.reductions import Accumulators, Total, reduce
from rabbet.base.dtypes import accumulator, int64
from rabbet.base.sizes import Dim, ceil_div, estimate, product, unravel
from rabbet.kernels import scalars
from rabbet.kernels.evaluate import Evaluator
from rabbet.kernels.ir import Reg
from rabbet.schedule.steps import Axis, Expr, Loop, stride_along

_NOWHERE = 2**63 - 1
_SHORT = 64  # a running total that one thread does faster than three kernels would


def count_of(axes: Sequence[Axis]) -> Dim:
    return product(axis.size for axis in axes)


def position_of(axes: Sequence[Axis], flat: Dim) -> dict[str, Dim]:
    return dict(zip([axis.name for axis in axes], unravel(flat, [axis.size for axis in axes])))


def split_axes(loop: Loop) -> tuple[list[Axis], list[Axis]]:
    """The free axes, and the others."""
    free = [axis for axis in loop.axes if axis.role == "free"]
    return free, [axis for axis in loop.axes if axis.role != "free"]


def _totals(loop: Loop) -> list[Expr]:
    return [expr for expr in loop.expressions() if expr.kind == "total"]


def _total(expr: Expr) -> Total:
    wide = accumulator(expr.dtype)
    return Total(expr.detail.combine.name, wide, expr.detail.neutral(wide))


def _give(point: Evaluator, totals: Sequence[Expr], values: Sequence[Reg]) -> None:
    for total, value in zip(totals, values):
        point.values[total] = scalars.rounded(value, total.dtype)


def _vectors(job: Job, loop: Loop, axes: Sequence[Axis]) -> tuple[str | None, int]:
    """The name of the last of some axes, and the points along it that a thread takes at once."""
    if not axes:
        return None, 1
    return axes[-1].name, job.lanes_for(axes[-1].size, count_of(loop.axes))


def pointwise(job: Job, loop: Loop) -> None:
    along, lanes = _vectors(job, loop, loop.axes)
    with job.each("map", count_of(loop.axes) // lanes) as (k, flat):
        k.at(position_of(loop.axes, flat * lanes), along, lanes).store(loop.inner + loop.outer)


def reduced(job: Job, loop: Loop) -> None:
    (free, others), totals = split_axes(loop), _totals(loop)
    kinds = list(map(_total, totals))
    across = bool(free and others) and _dense_along(loop, free[-1]) > _dense_along(loop, others[-1])
    along, lanes = _vectors(job, loop, free if across else others)
    wide, deep = (lanes, 1) if across else (1, lanes)

    def terms(k: Kernel, output: Dim, flat: Dim) -> list[Reg]:
        position = position_of(free, output * wide) | position_of(others, flat * deep)
        point = k.at(position, along, lanes)
        values = [k.splat(point(total.operands[0]), lanes) for total in totals]
        point.store(loop.inner)
        if across:
            return [lane for value in values for lane in k.unpack(value)]
        return [k.across_lanes(value, kind.of) for value, kind in zip(values, kinds)]

    def finish(k: Kernel, output: Dim, values: Sequence[Reg]) -> None:
        point = k.at(position_of(free, output * wide), along, wide)
        _give(point, totals, [k.pack(values[n : n + wide]) for n in range(0, len(values), wide)])
        point.store(loop.outer)

    each_lane = [kind for kind in kinds for _ in range(wide)]
    reduce(job, count_of(free) // wide, count_of(others) // deep, each_lane, terms, finish, across)


def _dense_along(loop: Loop, axis: Axis) -> int:
    """How many of the accesses at each point of a reduction move one element along an axis."""
    names = [other.name for other in split_axes(loop)[1]]
    addresses = [expr.address for expr in loop.expressions() if expr.kind == "load"]
    inner = [a for a in addresses if any(stride_along(a, name) != 0 for name in names)]
    return sum(stride_along(address, axis.name) == 1 for address in inner)


def running(job: Job, loop: Loop) -> None:
    """A long axis is cut into pieces, each of which starts from the totals of those before it."""
    (free, others), (expr,) = split_axes(loop), _totals(loop)
    rows, length, name = count_of(free), count_of(others), expr.detail.combine.name
    # The first element is the operand's own, even where that is -0.0.
    total = Total(name, accumulator(expr.dtype), -0.0 if name == "add" else 1)

    def run(k: Kernel, row: Dim, start: Dim, count: Dim, first: Any, stores: bool) -> Reg:
        sums = Accumulators(k, [total])
        if first is not None:
            sums.add([first])
        with k.loop(count) as step, k.below(start + step, length) as flat:
            point = k.at(position_of(free, row) | position_of(others, flat))
            sums.add([point(expr.operands[0])])
            if stores:
                _give(point, [expr], sums.values())
                point.store(loop.inner)
        return sums.values()[0]

    if estimate(length) <= _SHORT or estimate(rows) >= job.busy // 4:
        with job.each("running", rows) as (k, row):
            run(k, row, 0, length, None, True)
        return
    size = math.isqrt(estimate(length)) if isinstance(length, int) else estimate(length)
    pieces = ceil_div(length, size)
    starts = job.scratch(total.dtype, pieces, rows)
    with job.each("pieces", pieces * rows) as (k, flat):
        piece, row = unravel(flat, starts.shape)
        k.write(starts, (piece, row), run(k, row, piece * size, size, None, False))
    with job.each("starts", rows) as (k, row):
        sums = Accumulators(k, [total])
        with k.loop(pieces) as piece:
            own = k.read(starts, (piece, row))
            k.write(starts, (piece, row), sums.values()[0])
            sums.add([own])
    with job.each("running", pieces * rows) as (k, flat):
        piece, row = unravel(flat, starts.shape)
        run(k, row, piece * size, size, k.read(starts, (piece, row)), True)


def checked(job: Job, loop: Loop, code: int) -> None:
    """Where the check fails, the status word gets `code` and the first value at fault."""
    (check,), status = loop.checks, job.status
    assert status is not None
    job.written.add(status.storage)

    def terms(k: Kernel, _: Dim, flat: Dim) -> list[Reg]:
        point = k.at(position_of(loop.axes, flat))
        fails = point(check.fails)
        point.store(loop.inner)
        return [k.select(fails, k.index(flat), _NOWHERE)]

    def finish(k: Kernel, _: Dim, first: Sequence[Reg]) -> None:
        with k.when(first[0].ne(_NOWHERE)):
            k.write(status, (1,), k.at(position_of(loop.axes, k.name(first[0])))(check.value))
            k.write(status, (0,), k.literal(code, int64))

    reduce(job, 1, count_of(loop.axes), [Total("minimum", int64, _NOWHERE)], terms, finish)
