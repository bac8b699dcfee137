"""A matmul's operands as the factors of a tiled product."""

from rabbet.backends.gpu.epilogue import finish
from rabbet.backends.gpu.kernel import Job, Kernel
from rabbet.backends.gpu.products import multiply
from rabbet.backends.gpu.tiles import Factor
from rabbet.base.dtypes import accumulator
from rabbet.base.sizes import Dim, Shape, product, unravel
from rabbet.kernels.ir import Reg
from rabbet.schedule.buffers import StridedView
from rabbet.schedule.steps import Matmul


def stack_shape(step: Matmul) -> Shape:
    """The result's shape as (batch, m, n)."""
    *batch, m, n = [axis.size for axis in step.axes]
    return product(batch), m, n


def _factor(view: StridedView) -> Factor:
    def locate(k: Kernel, batch: Dim, outer: Dim, term: Dim) -> tuple[Dim, None]:
        return view.address((*unravel(batch, view.shape[:-2]), outer, term)), None

    dense_terms = view.strides[-1] == 1 and view.shape[-1] != 1
    axis = -1 if dense_terms else -2
    run = view.shape[axis] if view.strides[axis] == 1 else 1
    return Factor(view.storage, locate, dense_terms, run)


def matmul(job: Job, step: Matmul) -> None:
    rank = len(step.b.shape)
    factors = _factor(step.a), _factor(step.b.permuted([*range(rank - 2), rank - 1, rank - 2]))

    def deliver(k: Kernel, index: Shape, value: Reg, mask: Reg | None) -> None:
        finish(k, step, (*unravel(index[0], step.a.shape[:-2]), *index[1:]), value, mask)

    multiply(job, accumulator(step.a.dtype), stack_shape(step), step.a.shape[-1], factors, deliver)
