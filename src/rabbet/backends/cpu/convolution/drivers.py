"""The kernels of a convolution and of its gradients: loops over boxes and panels."""

import math
from collections.abc import Sequence
from typing import Any

from rabbet.backends.cpu.codegen.kernel import Job, Kernel, digits, generator
from rabbet.backends.cpu.convolution import depthwise
from rabbet.backends.cpu.convolution.boxes import Box, Images, Span
from rabbet.backends.cpu.convolution.filters import RUN, Filters, as_one_group, pack_all, part
from rabbet.backends.cpu.convolution.fused import fused_conv, fused_conv_input, fused_conv_weight
from rabbet.backends.cpu.convolution.geometry import (
    Axis,
    Problem,
    compact,
    forward_axes,
    transposed_axes,
)
from rabbet.backends.cpu.convolution.method import Operands
from rabbet.backends.cpu.convolution.planning import best_plan
from rabbet.backends.cpu.gemm.epilogue import Epilogue
from rabbet.backends.cpu.gemm.formats import Format, sums_of
from rabbet.backends.cpu.gemm.prefetch import PrefetchQueue, Region
from rabbet.base.settings import config
from rabbet.base.sizes import Dim, Shape, ceil_div, estimate, greatest, least, product
from rabbet.graph.nodes import Node
from rabbet.kernels.ir import Reg
from rabbet.primitives.windows import Window
from rabbet.schedule.buffers import StridedView
from rabbet.schedule.steps import Call, Product

# A low bound on a named size, since a box larger than the image wastes work. With the usual guess,
# two 3x3 layers on 32x32 images trained in twice the time (one thread of AMD Zen 3, best of 12).
_LOW_BOUND = 32


class _Driver:
    """`source` and `results` are images, and `weights` (groups, outputs, inputs, taps)."""

    gradient = False

    def __init__(
        self,
        job: Job,
        axes: tuple[Axis, ...],
        source: Images,
        weights: StridedView,
        results: Images,
        prepacked: bool = False,
    ) -> None:
        self.job, self.source, self.results = job, source, results
        groups, outputs, inputs, _ = weights.shape
        small = [n for n in (1, 2, 4) if n < job.target.lanes(weights.dtype)]
        depthwise = groups != 1 and outputs == inputs and inputs in small
        self.weights = as_one_group(job, weights) if depthwise and not prepacked else weights
        sizes: Any = (1, groups * outputs, *weights.shape[2:]) if depthwise else weights.shape
        self.groups, self.outputs, self.inputs, _ = sizes
        lattices = [
            min(axis.lattices, n) if isinstance(n, int) else axis.lattices
            for axis, n in zip(axes, results.space)
        ]
        axes = tuple(axis._replace(lattices=n) for axis, n in zip(axes, lattices))
        shape = results.shape[0] * product(lattices), *map(ceil_div, results.space, lattices)
        pooled = (1,) * len(axes) if self.gradient else results.pool
        problem = Problem(
            job.target,
            Format.plain(sums_of(weights.dtype)),
            axes,
            tuple(max(1, estimate(size, _LOW_BOUND)) for size in shape),
            tuple(math.lcm(size, len(axis.phases)) for size, axis in zip(pooled, axes)),
            self.groups,
            self.inputs,
            self.outputs,
            depthwise,
            source.planar,
            results.planar,
            prepacked,
        )
        winograd = "winograd" not in config.disabled_passes
        second = results.views[0] if self.gradient else weights
        dot = None if depthwise else job.target.dot(source.views[0].dtype, second.dtype)
        self.plan = best_plan(problem, job.threads, self.gradient, winograd, dot and Format.of(dot))
        self.method, self.problem = self.plan.method, self.plan.method.problem
        images = ceil_div(results.shape[0], self.problem.lane_images)
        shape = images * product(lattices), *shape[1:]
        self.counts = list(map(ceil_div, shape, self.method.box))
        self.boxes, self.panels = product(self.counts), ceil_div(self.outputs, self.method.width)
        phases = product(len(axis.phases) for axis in axes)
        pixels = results.shape[0] * product(results.space)
        self.flops = 2 * product(sizes) * pixels // phases

    def box(self, k: Kernel, number: Dim) -> Box:
        # With named sizes there may be more splits than boxes. The rest lie beyond the images.
        spare = 0 if isinstance(self.boxes, int) else self.plan.splits
        index = digits(k, number, [self.counts[0] + spare, *self.counts[1:]])
        return Box(k, self.method, [n * size for n, size in zip(index, self.method.box)])

    def queue(self, k: Kernel, number: Dim, results: Sequence[Region]) -> PrefetchQueue | None:
        """Boxes go through channels-last images in the order of memory, a band at a time.

        So a box prefetches its share of the source and of the `results`, some bands ahead.
        """
        if self.groups > 1 or self.problem.depthwise:
            return None
        method, cache, regions = self.method, self.job.target.cache_bytes, []
        for images, arrays, whole, bands in (
            (self.source, _arrays(k, self.source), method.depth >= self.inputs, 1.5),
            (self.results, results, self.plan.panels == self.panels, 1),
        ):
            for start, length, rows, *_ in arrays if whole and not images.planar else ():
                nbytes = length * rows
                if isinstance(nbytes, int) and nbytes > cache:
                    share = ceil_div(nbytes, self.boxes)
                    ahead = int(bands * product(self.counts[2:]) * share)
                    if share < cache // 4:
                        regions.append(Region(k.offset(start, number * share + ahead), share))
        periods = self.plan.panels * method.periods(method.work(self.gradient))
        return PrefetchQueue.of(k, regions, periods) if regions else None

    def columns(self, panel: Dim) -> Span:
        return part(panel, self.method.width, self.outputs)

    def channels(self, group: Dim, panel: Dim) -> Span:
        """A panel's channels in the results."""
        start, length = self.columns(panel)
        return Span(group * self.outputs + start, length)

    def patch(self, box: Box, group: Dim, inputs: Span, panel: Dim) -> Reg:
        span = Span(group * self.inputs + inputs.start, inputs.length)
        patch = box.load_patch(self.source, self.columns(panel) if self.problem.depthwise else span)
        return self.method.prepare(box.k, patch)


class _Results(_Driver):
    def emit(self, step: Product, packed: StridedView | None = None) -> None:
        job, method, taken = self.job, self.method, self.plan.panels
        packed = packed or (None if self.boxes == 1 else self.pack())
        k = job.kernel("conv", self.flops)
        epilogue, pixels = Epilogue(k, step), product(self.results.shape[:-1])
        streams = list(epilogue.regions([0] * len(step.axes), pixels, self.results.shape[-1]))
        far = self.panels * method.filter_size * method.itemsize > job.target.cache_bytes // 4
        grid = self.boxes, self.groups, ceil_div(self.panels, taken)
        with k.each_task(grid, self.plan.shared) as (number, group, block):
            results = method.memory(k, method.pixels * method.width)
            box, (first, count) = self.box(k, number), part(block, taken, self.panels)
            source = self.patch(box, group, Span(0, self.inputs), first)
            queue = self.queue(k, number, streams)
            with k.loop(count) as offset:
                panel = first + offset
                if packed is None:
                    filters = method.memory(k, method.filter_size)
                    with k.loop(ceil_div(self.inputs, RUN)) as run:
                        spans = self.columns(panel), part(run, RUN, self.inputs)
                        Filters(k, method, self.weights).pack(group, *spans, filters)
                else:
                    filters = k.at(packed, group, panel)
                method.apply(k, Operands(source, filters, results, queue), far)
                store = box.store_planes if self.results.planar else box.store_pixels
                store(results, self.channels(group, panel), self.results, epilogue)

    def pack(self) -> StridedView:
        method, k = self.method, self.job.kernel("pack_filters")
        packed = self.job.shared(method.dtype, self.groups, self.panels, method.filter_size)
        pack_all(k, method, self.weights, packed, self.plan.shared)
        return packed


class _WeightGradient(_Driver):
    gradient = True

    def emit(self) -> None:
        job, method, (_, taken, splits, shared) = self.job, self.method, self.plan
        k, chunks = job.kernel("conv_weight", self.flops), ceil_div(self.inputs, method.depth)
        shape = splits, self.groups, chunks, self.panels, method.filter_size
        partial = job.shared(method.dtype, *shape) if splits > 1 else None
        runs = ceil_div(method.depth, RUN)
        grid = splits, self.groups, chunks, ceil_div(self.panels, taken)
        with k.each_task(grid, shared) as (split, group, chunk, block):
            first, count = part(block, taken, self.panels)
            if partial is None:
                sums = method.memory(k, taken * method.filter_size)
            else:
                sums = k.at(partial, split, group, chunk, first)
            # Each split has a box, if only an empty one, so that its sums are written.
            boxes = greatest(self.boxes, splits)
            start, stop = (n * boxes // splits for n in (split, split + 1))
            with k.loop(stop - start, certain=True) as done:
                box = self.box(k, start + done)
                source = self.patch(box, group, part(chunk, method.depth, self.inputs), first)
                queue = self.queue(k, start + done, _arrays(k, self.results))
                with k.loop(count) as n:
                    results = box.load_results(self.results, self.channels(group, first + n))
                    adds = 0 if boxes == splits else done
                    panel = method.at(k, sums, n * method.filter_size)
                    method.accumulate(k, Operands(source, panel, results, queue), adds)
            if partial is None:
                with k.loop(count) as n, k.loop(runs) as run:
                    panel = method.at(k, sums, n * method.filter_size)
                    self.unpack(k, (group, chunk, first + n, run), panel, range(0))
                return
        k, apart = job.kernel("sum_filters"), product(shape[1:])
        with k.each_task((*shape[1:-1], runs), shared) as task:
            self.unpack(k, task, k.at(partial, 0, *task[:-1]), range(apart, splits * apart, apart))

    def unpack(self, k: Kernel, task: Sequence[Dim], sums: Reg, others: range) -> None:
        (group, chunk, panel, run), method = task, self.method
        start, length = part(run, RUN, method.depth)
        sums, start = method.at(k, sums, start * method.width), chunk * method.depth + start
        if self.inputs % method.depth:
            length = k.name(k.index(greatest(0, least(length, self.inputs - start))), RUN)
        filters = Filters(k, method, self.weights)
        filters.unpack(group, self.columns(panel), Span(start, length), sums, others)


def grouped(weights: StridedView, groups: int, transposed: bool = False) -> StridedView:
    outputs, inputs, *size = weights.shape
    view = weights.in_shape((groups, outputs // groups, inputs, product(size)))
    return view.permuted((0, 2, 1, 3)) if transposed else view


def _images(shape: Shape, planar: bool, pool: tuple[int, ...] | None = None) -> Images:
    """`shape` is as they lie in memory."""
    shape = (shape[0], *shape[2:], shape[1]) if planar else shape
    return Images(shape, pool or (1,) * (len(shape) - 2), planar)


def _read(
    views: Sequence[StridedView], planar: bool, pool: tuple[int, ...] | None = None
) -> Images:
    shape = views[0].shape
    views = [view.permuted([0, *range(2, len(shape)), 1]) if planar else view for view in views]
    return _images(shape, planar, pool)._replace(views=views)


def _arrays(k: Kernel, images: Images) -> list[Region]:
    return [Region(k.at(view), product(view.shape) * view.dtype.itemsize) for view in images.views]


def _axes(window: Window, source: Images) -> tuple[Axis, ...]:
    """Planes are read in whole runs."""
    skips = [gap == 1 or not compact(source.shape[-1], window) for gap in window.dilation]
    return forward_axes(window, [*skips[:-1], skips[-1] and not source.planar])


def results_driver(
    job: Job, node: Node, operands: Sequence[StridedView], transposed: bool, prepacked: bool = False
) -> _Results:
    """For a convolution or, `transposed`, its images' gradient."""
    (x, w, *choice), params, shape = operands, node.params, node.outputs[0].shape
    if transposed:
        source = _read([x, *choice], params["planar_results"], params["pool"])
        results = _images(shape, params["planar_images"])
        axes = transposed_axes(params["window"], params["space"])
    else:
        source = _read([x], params["planar_images"])
        results = _images(shape, params["planar_results"], params["pool"])
        axes = _axes(params["window"], source)
    return _Results(job, axes, source, grouped(w, params["groups"], transposed), results, prepacked)


@generator(fused_conv, epilogue=True)
@generator(fused_conv_input, epilogue=True)
def _results(job: Job, step: Product) -> None:
    transposed = step.node.primitive is fused_conv_input
    if depthwise.suits(job, step, step.node.outputs[0].shape):
        return depthwise.results(job, step, transposed)
    results_driver(job, step.node, step.operands, transposed).emit(step)


@generator(fused_conv_weight)
def _weight_gradient(job: Job, call: Call) -> None:
    if depthwise.suits(job, call, call.operands[1].shape):
        return depthwise.filter_gradient(job, call)
    (x, g, *choice), params = call.operands, call.node.params
    source = _read([x], params["planar_images"])
    results = _read([g, *choice], params["planar_results"], params["pool"])
    axes = _axes(params["window"], source)
    _WeightGradient(job, axes, source, grouped(call.results[0], params["groups"]), results).emit()
