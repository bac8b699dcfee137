"""Weights into the panels that a method reads, and a method's sums into the weights' gradient."""

from functools import partial
from typing import NamedTuple

from rabbet.backends.cpu.codegen.kernel import Job, Kernel, runs
from rabbet.backends.cpu.convolution.boxes import Span
from rabbet.backends.cpu.convolution.method import Method, loops
from rabbet.backends.cpu.gemm.packing import Panels, converted, interleaved, pack_transposed
from rabbet.base.sizes import Dim, ceil_div, estimate, least
from rabbet.kernels import scalars
from rabbet.kernels.ir import Reg
from rabbet.schedule.buffers import StridedView

RUN = 16  # input channels that are transposed at a time


def part(number: Dim, length: int, total: int) -> Span:
    """One of the runs of `length` that cover `total` channels."""
    start = number * length
    return Span(start, length if total % length == 0 else least(length, total - start))


def as_one_group(job: Job, weights: StridedView) -> StridedView:
    """All groups' outputs along one axis, in a copy if strides cannot express that."""
    groups, outputs, inputs, taps = weights.shape
    shape = 1, groups * outputs, inputs, taps
    if view := weights.reshaped(shape):
        return view
    k, copy = job.kernel("regroup_filters"), job.shared(weights.dtype, *shape)
    lanes, stored = job.target.lanes(weights.dtype), scalars.stored_as(weights.dtype)
    with loops(k, (groups, outputs, inputs)) as (group, row, column):
        for tap, mask in runs(k, 0, taps, lanes):
            value = k.load(k.at(weights, group, row, column), tap, stored, lanes, mask)
            k.store(k.at(copy, 0, group * outputs + row, column), tap, value, mask)
    return copy


def pack_all(
    k: Kernel, method: Method, weights: StridedView, packed: StridedView, shared: bool
) -> None:
    """Fill `packed`, which is (groups, panels, a panel's filters)."""
    outputs, inputs = method.problem.outputs, estimate(weights.shape[2])
    with k.each_task([*packed.shape[:2], ceil_div(inputs, RUN)], shared) as (group, panel, run):
        spans = part(panel, method.width, outputs), part(run, RUN, inputs)
        Filters(k, method, weights).pack(group, *spans, k.at(packed, group, panel))


class Filters(NamedTuple):
    """`weights` is viewed as (groups, outputs, inputs, taps)."""

    k: Kernel
    method: Method
    weights: StridedView

    def pack(self, group: Dim, outputs: Span, inputs: Span, panel: Reg) -> None:
        """Fill a panel's rows for a run of input channels."""
        k, method, weights = self
        taps, width, lanes = method.problem.taps, method.width, method.lanes
        transposed = method.memory(k, (RUN * taps + lanes) * width)
        together = weights.strides[2] == taps

        def transpose(first: Dim, count: Dim) -> None:
            source = k.at(weights, group, outputs.start, inputs.start + first)
            panel = Panels(method.at(k, transposed, first * taps * width), width)
            shape = count * taps, outputs.length
            pack_transposed(k, weights.dtype, source, weights.strides[1], shape, panel)

        if together:
            transpose(0, inputs.length)
        else:
            with k.loop(inputs.length) as channel:
                transpose(channel, 1)
        terms, element = method.problem.lane_channels, method.problem.format.b

        def load(channel: Dim, column: Dim, mask: Reg | None, tap: Dim) -> Reg:
            """The channels that share a lane."""
            source, rows = method.at(k, transposed, channel * taps * width + column), []
            for n in range(terms):
                x = k.load(source, (n * taps + tap) * width, method.dtype, lanes, mask)
                if n and inputs.length % terms != 0:
                    x = k.select(k.index(channel + n) < k.index(inputs.length), x, 0)
                rows.append(converted(x, method.dtype, element))
            return interleaved(rows)

        with k.loop(ceil_div(inputs.length, terms)) as n, k.loop(width, step=lanes) as column:
            row = inputs.start // terms + n
            mask = (
                None if outputs.length == width else k.first_lanes(outputs.length - column, lanes)
            )
            method.to_points(
                k,
                partial(load, n * terms, column, mask),
                lambda point, value: k.store(
                    panel, method.filter_index(k, point, row, column), value
                ),
            )

    def unpack(self, group: Dim, outputs: Span, inputs: Span, sums: Reg, others: range) -> None:
        """Store the gradient for a run of input channels, whose rows of a panel start at `sums`.

        Further sums lie at the distances `others`.
        """
        k, method, weights = self
        taps, width, lanes, dtype = method.problem.taps, method.width, method.lanes, method.dtype
        plane, length = method.plane, method.whole(RUN * taps)
        transposed, rows = method.memory(k, RUN * taps * width), method.memory(k, width * length)
        if others:
            with (
                k.loop(others.stop, others.start, others.step) as other,
                k.loop(method.points) as point,
                k.loop(inputs.length * width, step=lanes) as column,
            ):
                index = point * plane + column
                total = k.load(sums, index, dtype, lanes) + k.load(
                    sums, other + index, dtype, lanes
                )
                k.store(sums, index, total)
        with k.loop(inputs.length) as channel, k.loop(width, step=lanes) as column:
            target = method.at(k, transposed, channel * taps * width + column)
            method.to_taps(
                k,
                lambda point: k.load(
                    sums, method.filter_index(k, point, channel, column), dtype, lanes
                ),
                lambda tap, value: k.store(target, tap * width, value),
            )
        shape = outputs.length, inputs.length * taps
        pack_transposed(k, dtype, transposed, width, shape, Panels(rows, length))
        with k.loop(outputs.length) as row:
            target = k.at(weights, group, outputs.start + row, inputs.start)
            for column, mask in runs(k, 0, inputs.length * taps, lanes):
                k.store(target, column, k.load(rows, row * length + column, dtype, lanes), mask)
