"""Operands that a fused loop reads more than once, as a small product does.

The loop's largest array is gone through in the order of its memory, and once. What is read again
and again is first copied into that order, if the count of cycles says that this pays.
"""

from dataclasses import replace

from rabbet.backends.cpu.codegen.kernel import Job
from rabbet.backends.cpu.codegen.vectorization import vectorize
from rabbet.backends.cpu.target import Target
from rabbet.base import machine
from rabbet.base.sizes import estimate, least, named, names_in, product
from rabbet.schedule.expressions import collapsed
from rabbet.schedule.steps import Axis, Expr, Loop, Store, stride_along


def arranged(job: Job, loop: Loop) -> list[Loop]:
    """Any copies, and then the loop that reads them."""
    arrays = [e for e in loop.expressions() if e.kind == "load" and not e.operands]
    plain = all(axis.role in ("free", "reduced") for axis in loop.axes)
    if len(loop.axes) < 2 or not arrays or not plain or loop.checks:
        return [loop]
    largest = max(arrays, key=lambda array: _points(_axes_of(array, loop.axes)))
    order = sorted(_axes_of(largest, loop.axes), key=lambda axis: -_distance(largest, axis))
    order = [axis for axis in loop.axes if axis not in order] + order
    written = {store.target.detail for store in loop.inner + loop.outer}
    apart = [
        array
        for array in arrays
        if array.detail not in written
        if stride_along(array.address, order[-1].name) not in (0, 1)
        if (count := _points(_axes_of(array, order))) < _points(order)
        if count * array.dtype.itemsize <= machine.LAST_CACHE
    ]
    loop = _one_pass(loop, largest, job.target)
    if apart:
        # A trial takes none of the job's memory.
        trial = _with_copies(Job(job.target, 1, job.base, job.end), loop, apart, order)
        if _cycles(trial, job.target) < _cycles([loop], job.target):
            return _with_copies(job, loop, apart, order)
    return [loop]


def _axes_of(array: Expr, axes: list[Axis]) -> list[Axis]:
    names = names_in(array.address)
    return [axis for axis in axes if axis.name in names]


def _points(axes: list[Axis]) -> int:
    return product(max(1, estimate(axis.size)) for axis in axes)


def _distance(array: Expr, axis: Axis) -> float:
    stride = stride_along(array.address, axis.name)
    return abs(stride) if isinstance(stride, int) else float("inf")


def _cycles(loops: list[Loop], target: Target) -> float:
    return sum(machine.STARTING + vectorize(loop, target).cycles for loop in loops)


def _one_pass(loop: Loop, largest: Expr, target: Target) -> Loop:
    """Move inwards each free axis of which every step would go through more than is cached."""
    own = _axes_of(largest, loop.axes)

    def starts_again(axis: Axis) -> bool:
        later = loop.axes[loop.axes.index(axis) :]
        within = [other for other in own if other.role == "reduced" or other in later]
        far = _points(within) * largest.dtype.itemsize > target.cache_bytes // 2
        return axis.role == "free" and axis not in own and far

    return replace(loop, axes=sorted(loop.axes, key=starts_again))


def _with_copies(job: Job, loop: Loop, arrays: list[Expr], order: list[Axis]) -> list[Loop]:
    copies, new = [], dict[Expr, Expr]()
    for array in arrays:
        axes = [axis._replace(role="free") for axis in _axes_of(array, order)]
        view = job.shared(array.dtype, *(axis.size for axis in axes))
        address = view.address([named(axis.name) for axis in axes])
        new[array] = Expr("load", array.dtype, view.storage, (), address)
        # A loop that turns out to have no points must read nothing.
        wanted = least(1, product(axis.size for axis in order if not _axes_of(array, [axis])))
        axes[0] = axes[0]._replace(size=axes[0].size * wanted)
        store = Store(replace(new[array]), replace(array))
        copies.append(collapsed(Loop(axes, [store])))
    for expr in loop.expressions():
        if expr not in new:
            new[expr] = replace(expr, operands=tuple(new[x] for x in expr.operands))
    inner, outer = ([Store(new[a], new[b]) for a, b in side] for side in (loop.inner, loop.outer))
    return [*copies, collapsed(replace(loop, inner=inner, outer=outer))]
