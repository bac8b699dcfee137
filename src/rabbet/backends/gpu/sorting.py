"""A stable merge sort, in which each element finds its own place by counting those before it."""

from collections.abc import Callable
from typing import Any

from rabbet.backends.gpu.kernel import Job, Kernel
from rabbet.base.dtypes import int64
from rabbet.base.sizes import Dim, at_most, ceil_div, least, product, unravel
from rabbet.kernels.ir import Reg
from rabbet.kernels.ordering import ordinal
from rabbet.primitives import sorting
from rabbet.schedule.buffers import StridedView
from rabbet.schedule.steps import Call

_FIRST_RUN = 256  # the keys that are ranked by comparing each with all the others
_WAYS = 32  # the sorted runs that one pass merges
_LONGEST = 2**33  # that the passes for a named size are made for


def count_before(k: Kernel, count: Dim, is_before: Callable[[Dim], Reg]) -> Reg:
    """How many positions pass a test, where all that do come before all that do not."""
    low, high = k.variable(k.literal(0, int64)), k.variable(k.index(count))
    with k.repeat():
        start, end = k.get(low), k.get(high)
        k.leave_unless(start < end)
        middle = (start + end) >> 1
        passes = is_before(k.name(middle))
        k.set(low, k.select(passes, middle + 1, start))
        k.set(high, k.select(passes, end, middle))
    return k.get(low)


def sort_rows(
    job: Job, rows: Dim, length: Dim, key_of: Callable[[Kernel, Dim, Dim], Reg]
) -> tuple[StridedView, StridedView]:
    """Each row's int64 keys in rising order, and the position that each came from."""
    shape = (rows, length)
    source, target = ((job.scratch(int64, *shape), job.scratch(int64, *shape)) for _ in range(2))
    with job.each("keys", rows * length) as (k, flat):
        index = unravel(flat, shape)
        k.write(source[0], index, key_of(k, *index))
        k.write(source[1], index, k.index(index[1]))
    width = 1
    while not at_most(length, width) and width < _LONGEST:
        ways = _FIRST_RUN if width == 1 else _WAYS
        _merge(job, source, target, width, ways)
        source, target, width = target, source, width * ways
    return source


def _merge(job: Job, source: Any, target: Any, width: int, ways: int) -> None:
    """Merge each `ways` sorted runs of `width` keys."""
    keys, (rows, length) = source[0], source[0].shape
    with job.each("merge", rows * length) as (k, flat):
        row, own = index = unravel(flat, keys.shape)
        key, first = k.read(keys, index), own // (width * ways) * (width * ways)

        def precedes(other: Dim) -> Reg:
            rival = k.read(keys, (row, other))
            return (rival < key) | (rival.eq(key) & (k.index(other) < k.index(own)))

        rank = k.variable(k.index(first))
        with k.loop(least(ways, ceil_div(length - first, width))) as way:
            start = first + way * width
            if width == 1:
                before = precedes(start).convert(int64)
            else:
                size = least(width, length - start)
                before = count_before(k, size, lambda n: precedes(start + n))
            k.set(rank, k.get(rank) + before)
        target_index = (row, k.name(k.get(rank)))
        k.write(target[0], target_index, key)
        k.write(target[1], target_index, k.read(source[1], index))


def _as_rows(view: StridedView, leading: int) -> Any:
    return view.reshaped((product(view.shape[:leading]), product(view.shape[leading:])))


def sort(job: Job, call: Call) -> None:
    """The values or their positions, of which the result may take only the first."""
    x, y = (_as_rows(view, -1) for view in call.operands + call.results)

    def key_of(k: Kernel, row: Dim, column: Dim) -> Reg:
        return ordinal(k.read(x, (row, column)), call.node.params["descending"]).convert(int64)

    _, order = sort_rows(job, x.shape[0], x.shape[1], key_of)
    with job.each("sorted", product(y.shape)) as (k, flat):
        index = unravel(flat, y.shape)
        origin = k.read(order, index)
        of_values = call.node.primitive is sorting.sort
        k.write(y, index, k.read(x, (index[0], k.name(origin))) if of_values else origin)


def first_occurrence(job: Job, call: Call) -> None:
    """The sort is stable, so a run of equal keys starts with the one that came first."""
    x, y = (_as_rows(view, -1) for view in call.operands + call.results)
    keys, order = sort_rows(job, x.shape[0], x.shape[1], lambda k, *index: k.read(x, index))
    with job.each("firsts", product(y.shape)) as (k, flat):
        row, slot = index = unravel(flat, y.shape)
        key = k.read(keys, index)
        first = k.name(count_before(k, slot, lambda n: k.read(keys, (row, n)) < key))
        k.write(y, (row, k.name(k.read(order, index))), k.read(order, (row, first)))


def search(job: Job, call: Call) -> None:
    leading = len(call.operands[0].shape) - 1
    table, keys, positions = (_as_rows(view, leading) for view in call.operands + call.results)
    with job.each("search", product(keys.shape)) as (k, flat):
        index = unravel(flat, keys.shape)
        key = ordinal(k.read(keys, index))

        def is_before(position: Dim) -> Reg:
            entry = ordinal(k.read(table, (index[0], position)))
            return entry < key if call.node.params["side"] == "left" else entry <= key

        k.write(positions, index, count_before(k, table.shape[1], is_before))
