"""Indexed updates without atomics: all updates of an element are made by one thread, in order."""

from rabbet.backends.gpu.kernel import Job, Kernel
from rabbet.backends.gpu.loops import count_of, pointwise, position_of, split_axes
from rabbet.backends.gpu.sorting import count_before, sort_rows
from rabbet.base.dtypes import int64
from rabbet.base.sizes import Dim, at_most, names_in, unravel
from rabbet.kernels.ir import Reg
from rabbet.schedule.steps import Axis, Expr, Loop, stride_along

_FEW = 16  # indices that are quicker to go through than to sort


def scatter(job: Job, loop: Loop) -> None:
    (free, ordered), ((target, _),) = split_axes(loop), loop.inner
    if all(any(_counts(index, axis, loop) for index in target.operands) for axis in ordered):
        pointwise(job, loop)
    elif at_most(count_of(ordered), _FEW):
        with job.each("scatter", count_of(free)) as (k, flat), k.loop(count_of(ordered)) as turn:
            k.at(position_of(free, flat) | position_of(ordered, turn)).store(loop.inner)
    else:
        _by_sorting(job, loop)


def _counts(index: Expr, axis: Axis, loop: Loop) -> bool:
    """Whether an index differs wherever the position along an axis does, as `arange` does."""
    others = {other.name for other in loop.axes if other is not axis}
    if index.kind != "index" or names_in(index.address) & others:
        return False
    stride = stride_along(index.address, axis.name)
    return isinstance(stride, int) and stride != 0


def _by_sorting(job: Job, loop: Loop) -> None:
    (free, ordered), ((target, value),) = split_axes(loop), loop.inner
    count, width = count_of(ordered), count_of(free)

    def element(k: Kernel, _: Dim, turn: Dim) -> Reg:
        point, key = k.at(position_of(ordered, turn)), k.literal(0, int64)
        for index, stride in zip(target.operands, target.strides):
            key = key + point(index) * k.index(stride)
        return key

    keys, order = sort_rows(job, 1, count, element)
    with job.each("scatter", count * width) as (k, flat):
        slot, column = unravel(flat, (count, width))
        key, later = k.read(keys, (0, slot)), k.index(slot) > 0

        def point_of(slot: Dim) -> dict[str, Dim]:
            turn = k.name(k.read(order, (0, slot)))
            return position_of(free, column) | position_of(ordered, turn)

        # The first of those with one key does the work of all.
        with k.when(~later | k.read(keys, (0, slot - 1), later).ne(key)):
            same = count_before(k, count - slot, lambda n: k.read(keys, (0, slot + n)).eq(key))
            first = k.at(point_of(slot))
            held = k.variable(first(target))
            with k.loop(k.name(same)) as n:
                point = k.at(point_of(slot + n))
                point.values[target] = k.get(held)
                k.set(held, point(value))
            first.values[value] = k.get(held)
            first.store(loop.inner)
