"""A matmul whose B is a weight, and was packed once, ahead of the calls."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NoReturn

from rabbet.backends.cpu.codegen.kernel import Job, generator
from rabbet.backends.cpu.gemm.formats import Format
from rabbet.backends.cpu.gemm.matmul import MatmulDriver
from rabbet.backends.cpu.gemm.microkernel import best_tile
from rabbet.backends.cpu.gemm.packing import Panels, layout, packer
from rabbet.backends.cpu.target import Target
from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.base.sizes import ceil_div, estimate, least, product
from rabbet.graph.nodes import Node, Primitive
from rabbet.graph.prologues import once
from rabbet.graph.values import Type, Value
from rabbet.primitives.matmul import matmul
from rabbet.schedule.steps import Call, Product

# Panels are as wide as suits so many rows, whatever A has, so that all batch sizes share them.
_USUAL_ROWS = 72
_RUN = 2048  # bytes of each row that a task packs, where rows are consecutive
_PACKING = 8  # cycles for a vector


def without_reference(*_: object, **__: object) -> NoReturn:
    """Packed operands are a matter between two kernels. Debug mode does without them."""
    raise NotImplementedError("only compiled code can make or read a packed operand")


def _panels(b: Type, width: int, depth: int, element: DType, dtype: DType) -> Type:
    return Type(dtype, (ceil_div(b.shape[1], width), depth, width))


def _product(a: Type, _: Type, columns: int, source: DType, dtype: DType) -> Type:
    return Type(dtype, (a.shape[0], columns))


# A matrix as (panels, depth, width), whose lanes have a `dtype` and hold the `element` type.
pack_panels = Primitive("pack_panels", _panels, without_reference)
# (a, panels of a B whose dtype was `source`)
packed_matmul = Primitive("packed_matmul", _product, without_reference, cost=matmul.cost)


def with_packed_b(
    target: Target, node: Node, operands: Sequence[Value], _: int
) -> list[Value] | None:
    """A `Packer` for matmuls."""
    (a, b), dtype = operands, node.outputs[0].dtype
    if b.ndim != 2 or b.dtype in dtypes.COMPLEX:
        return None
    held = Format.best(target, a.dtype, b.dtype, dtype)
    (inner, columns), lanes = map(estimate, b.shape), target.lanes(held.sums)
    if 2 * min(inner, columns) < lanes:  # The panels would be mostly padding.
        return None
    width = best_tile(held.for_tiles(target), _USUAL_ROWS, ceil_div(columns, lanes)).vectors * lanes
    depth = ceil_div(inner, lanes * held.terms) * lanes
    panels = pack_panels(b, width=width, depth=depth, element=held.b, dtype=held.sums)
    return [packed_matmul(a, once(panels), columns=columns, source=b.dtype, dtype=dtype)]


@generator(pack_panels, operands="strided")
def _pack(job: Job, call: Call) -> None:
    (b,), (panels,) = call.operands, call.results
    sizes: Any = panels.shape
    (count, depth, width), k = sizes, job.kernel("pack_panels")
    taken = ceil_div(_RUN, width * b.dtype.itemsize) if layout(b) == "rows" else 1
    threads = job.threads_for(_PACKING * product(sizes) / job.target.lanes(panels.dtype))
    taken = taken if threads > 1 else count
    k.tasks(ceil_div(count, taken))
    rows, columns, span, width, depth, *strides = k.from_table(
        *b.shape, taken * width, width, depth, *b.strides
    )
    left, form = k.name(k.task) * span, layout(b)
    source = k.at(b._replace(strides=tuple(strides)), 0, left)
    into = Panels(
        k.offset(k.at(panels), left * depth * panels.dtype.itemsize), width, depth * width
    )
    function = packer(k.target, b.dtype, form, call.node.params["element"])
    k.call(function, source, *strides, rows, least(span, columns - left), *into)


@generator(packed_matmul, operands="strided", epilogue=True)
def _multiply(job: Job, step: Product) -> None:
    a, panels = step.operands
    _, depth, width = panels.shape
    # These strides hold for the first column of each panel, which is where blocks start.
    b = panels._replace(shape=(a.shape[1], step.node.params["columns"]), strides=(width, depth))
    vectors = estimate(width) // job.target.lanes(panels.dtype)
    MatmulDriver(job, replace(step, operands=[a, b]), vectors, step.node.params["source"]).emit()
