"""The elementwise work that the planner fused after a matmul or a convolution."""

from rabbet.backends.gpu.kernel import Job, Kernel
from rabbet.base.sizes import Dim, Shape, product, unravel
from rabbet.kernels import scalars
from rabbet.kernels.ir import Reg
from rabbet.schedule.buffers import StridedView
from rabbet.schedule.steps import Product


def finish(k: Kernel, step: Product, index: Shape, value: Reg, mask: Reg | None = None) -> None:
    """Do what follows the product, whose elements from an index of its axes on are `value`."""
    names = [axis.name for axis in step.axes]
    point = k.at(dict(zip(names, index)), names[-1], value.lanes, mask)
    for expr in step.expressions():
        if expr.kind == "product":
            point.values[expr] = scalars.rounded(value, expr.dtype)
    point.store(step.inner)


def plain_result(job: Job, step: Product) -> StridedView | None:
    """The view of the result, if nothing follows the product and a library may write there."""
    if len(step.inner) > 1 or step.inner[0].value.kind != "product":
        return None
    view = step.writes[0][1].reshaped(step.node.outputs[0].shape)
    return view if view and job.library_may_write(view) else None


def finish_from(job: Job, step: Product, sums: StridedView, terms: Dim = 1) -> None:
    """A kernel for what follows a library's dense `sums`. With no `terms` they count as zeros."""
    shape = step.node.outputs[0].shape
    lanes = job.lanes_for(shape[-1], product(shape))
    with job.each("after_product", product(shape) // lanes) as (k, flat):
        index = unravel(flat * lanes, shape)
        finish(k, step, index, k.read(sums.in_shape(shape), index, k.within((0,), (terms,)), lanes))
