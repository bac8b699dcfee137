"""A convolution, or a transposed one, whose filters were packed once, ahead of the calls."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from rabbet.backends.cpu.codegen.kernel import Job, generator
from rabbet.backends.cpu.convolution import depthwise
from rabbet.backends.cpu.convolution.drivers import grouped, results_driver
from rabbet.backends.cpu.convolution.filters import as_one_group, pack_all
from rabbet.backends.cpu.convolution.fused import fused_conv_input
from rabbet.backends.cpu.convolution.method import Method
from rabbet.backends.cpu.gemm.formats import sums_of
from rabbet.backends.cpu.gemm.prepacked import without_reference
from rabbet.backends.cpu.target import Target
from rabbet.base.sizes import Shape, ceil_div, product
from rabbet.graph.nodes import Node, Primitive
from rabbet.graph.prologues import once
from rabbet.graph.values import Type, Value
from rabbet.schedule.buffers import Storage
from rabbet.schedule.steps import Call, Product

_PACKING = 8  # cycles for a vector


@dataclass(frozen=True)
class _Layout:
    """It leaves out the images' sizes, so that batch sizes which get one method share filters."""

    name: str
    shape: Shape
    method: Method | None = field(default=None, compare=False, repr=False)  # None if depthwise

    @staticmethod
    def of(method: Method) -> "_Layout":
        p = method.problem
        shape = p.groups, ceil_div(p.outputs, method.width), method.filter_size
        taps = [[[tap for tap, _ in phase] for phase in axis.phases] for axis in p.axes]
        tile = getattr(method, "tile_shape", "")
        name = f"{type(method).__name__}{tile} {p.lanes}x{method.vectors} {p.format.b} {taps}"
        return _Layout(name, shape, method)


def _filters(w: Type, layout: _Layout, **_: Any) -> Type:
    return Type(sums_of(w.dtype), layout.shape)


def _results(*_: Type, results: tuple[Type, ...], **__: Any) -> list[Type]:
    return list(results)


pack_filters = Primitive("pack_filters", _filters, without_reference)
# `fused_conv` or, if `transposed`, `fused_conv_input`, with packed filters for the weights.
packed_conv = Primitive("packed_conv", _results, without_reference)


def with_packed_filters(
    target: Target, node: Node, operands: Sequence[Value], threads: int
) -> Sequence[Value] | None:
    """A `Packer` for fused convolutions. It plans as the kernel's generator will."""
    (x, w, *choice), transposed = operands, node.primitive is fused_conv_input
    views = [Storage(var.type, "temporary").whole() for var in node.inputs]
    job, call = Job(target, threads, views[0].storage, 0), Call(node, views, [])
    if depthwise.suits(job, call, node.outputs[0].shape):
        lanes = target.lanes(w.dtype)
        layout = _Layout("depthwise", (ceil_div(w.shape[0], lanes), product(w.shape[1:]), lanes))
    else:
        layout = _Layout.of(results_driver(job, node, views, transposed, prepacked=True).method)
    common = {"layout": layout, "transposed": transposed, "groups": node.params["groups"]}
    results = tuple([var.type for var in node.outputs])
    params = node.params | common | {"weights": w.type, "results": results}
    return packed_conv.bind(x, once(pack_filters(w, **common)), *choice, **params)


@generator(pack_filters)
def _pack(job: Job, call: Call) -> None:
    (w,), (packed,), params = call.operands, call.results, call.node.params
    if (method := params["layout"].method) is None:
        k = job.kernel("pack_filters")
        shape = *k.from_table(w.shape[0]), *w.shape[1:]
        return depthwise.pack_filters(k, w._replace(shape=shape), packed)
    weights = grouped(w, params["groups"], params["transposed"])
    weights = as_one_group(job, weights) if method.problem.depthwise else weights
    threads = job.threads_for(_PACKING * product(packed.shape) / method.lanes)
    pack_all(job.kernel("pack_filters"), method, weights, packed, threads > 1)


@generator(packed_conv, epilogue=True)
def _convolve(job: Job, step: Product) -> None:
    (x, packed, *choice), params = step.operands, step.node.params
    if params["layout"].method is None:
        return depthwise.results(job, step, params["transposed"], packed)
    w = Storage(params["weights"], "temporary").whole()  # only its shape is used
    driver = results_driver(job, step.node, [x, w, *choice], params["transposed"], prepacked=True)
    assert _Layout.of(driver.method) == params["layout"], "planning is deterministic"
    driver.emit(step, packed)
