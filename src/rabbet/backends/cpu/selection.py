"""The first k of each row's sorted order, by a heap behind a vector filter.

The heap holds the best k so far, with the worst of them at its root. A vector of the row is
compared with that one at once. Of n elements in a random order only about k log(n / k) get past it,
so a long row costs little more than reading it. Heapsort then puts the k in order. No order of the
elements costs more than n log k steps.
"""

import math
from typing import NamedTuple

from rabbet.backends.cpu.codegen.kernel import Job, Kernel, generator, runs
from rabbet.base import dtypes
from rabbet.base.dtypes import int64
from rabbet.base.sizes import LARGE_SIZE, Dim, estimate, product
from rabbet.kernels.ir import Reg
from rabbet.kernels.ordering import ordinal
from rabbet.kernels.scalars import after_load, stored_as
from rabbet.primitives.sorting import arg_top_k
from rabbet.schedule.steps import Call

_LEVEL = 10  # cycles for which an entry waits at each level of the heap. Chosen, not measured.
_TASKS_PER_THREAD = 8


class _Entry(NamedTuple):
    key: Reg  # the lesser comes first in the result, and of equal ones the lesser position
    position: Reg

    def follows(self, other: "_Entry") -> Reg:
        return (self.key > other.key) | (self.key.eq(other.key) & (self.position > other.position))


class _Heap:
    """Entries from place 1 on, each of which follows those at twice its place and one more."""

    def __init__(self, k: Kernel, capacity: Dim) -> None:
        self.k = k
        self.keys, self.positions = (k.scratch((capacity + 2) * 8) for _ in range(2))

    def __getitem__(self, place: Dim | Reg) -> _Entry:
        return _Entry(*[self.k.load(part, place, int64) for part in (self.keys, self.positions)])

    def __setitem__(self, place: Dim | Reg, entry: _Entry) -> None:
        self.k.store(self.keys, place, entry.key)
        self.k.store(self.positions, place, entry.position)

    def end_after(self, size: Dim) -> None:
        """A sentinel that follows nothing, so that the last parent has two children to compare."""
        self[size + 1] = _Entry(self.k.index(-(2**63)), self.k.index(-1))

    def sift_down(self, entry: _Entry, start: Dim, size: Dim) -> None:
        """Put an entry in place of the one at `start`, and let it sink to where it belongs."""
        k, hole = self.k, self.k.variable(self.k.index(start))
        with k.repeat():
            left = k.get(hole) << 1
            k.leave_unless(left <= k.index(size))
            place = left + self[left + 1].follows(self[left]).convert(int64)
            child = self[place]
            k.leave_unless(child.follows(entry))
            self[k.get(hole)] = child
            k.set(hole, place)
        self[k.get(hole)] = entry


class _Row(NamedTuple):
    k: Kernel
    start: Reg
    dtype: dtypes.DType
    descending: bool

    def keys(self, position: Dim | Reg, lanes: int = 1, mask: Reg | None = None) -> Reg:
        stored = self.k.load(self.start, position, stored_as(self.dtype), lanes, mask)
        return ordinal(after_load(stored, self.dtype), self.descending)

    def entry(self, position: Dim | Reg) -> _Entry:
        return _Entry(self.keys(position).convert(int64), self.k.index(position))


def _fill(heap: _Heap, row: _Row, count: Dim) -> None:
    """Floyd's construction, from the leaves up."""
    heap.end_after(count)
    with heap.k.loop(count) as done:
        heap.sift_down(row.entry(count - 1 - done), count - done, count)


def _improve(heap: _Heap, row: _Row, count: Dim, length: Dim) -> None:
    """Offer the rest of the row to the heap. A later element that only ties never displaces one."""
    k, lanes = heap.k, heap.k.target.lanes(row.dtype)
    passed, waiting = k.local(lanes), k.local(8 * lanes)
    for start, mask in runs(k, count, length - count, lanes):
        keys = row.keys(start, lanes, mask)
        better = keys < k.load(heap.keys, 1, int64).convert(keys.dtype)
        better = better if mask is None else better & mask
        with k.when(k.any(better)):
            # Listing the lanes first spares a branch for each, which could not be predicted.
            k.store(passed, 0, better)
            found = k.index(0)
            for lane in range(lanes):
                k.store(waiting, found, k.index(lane))
                found = found + k.load(passed, lane, dtypes.uint8).convert(int64)
            with k.loop(k.name(found, lanes), certain=True) as turn:
                entry = row.entry(k.index(start) + k.load(waiting, turn, int64))
                with k.when(entry.key < k.load(heap.keys, 1, int64)):
                    heap.sift_down(entry, 1, count)


def _empty(heap: _Heap, count: Dim, result: Reg) -> None:
    with heap.k.loop(count) as done:
        rest = count - 1 - done
        heap.k.store(result, rest, heap[1].position)
        last = heap[rest + 1]
        heap.end_after(rest)
        heap.sift_down(last, 1, rest)


@generator(arg_top_k)
def generate_top_k(job: Job, call: Call) -> None:
    (x,), (y,) = call.operands, call.results
    rows, length, count = product(x.shape[:-1]), x.shape[-1], y.shape[-1]
    if rows == 0 or count == 0:
        return
    sifts = estimate(count) * math.log2(estimate(count) + 1) * _LEVEL
    cycles = estimate(rows, LARGE_SIZE) * (estimate(length, LARGE_SIZE) / 4 + sifts)
    k = job.kernel("top_k", flops=rows * length)
    heap, item = _Heap(k, count), x.dtype.itemsize
    with (
        k.each_in_runs([rows], job.threads_for(cycles), _TASKS_PER_THREAD) as (number,),
        k.when(k.index(count) > 0),
    ):
        start = k.offset(k.at(x), number * length * item)
        row = _Row(k, start, x.dtype, call.node.params["descending"])
        _fill(heap, row, count)
        _improve(heap, row, count, length)
        _empty(heap, count, k.offset(k.at(y), number * count * 8))
