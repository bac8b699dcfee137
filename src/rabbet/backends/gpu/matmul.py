"""A matmul, and the work that is fused after it."""

from rabbet.backends.gpu.kernel import Job, Kernel
from rabbet.backends.gpu.tiles import Factor, multiply
from rabbet.base.dtypes import accumulator
from rabbet.base.sizes import Dim, Shape, product, unravel
from rabbet.kernels import scalars
from rabbet.kernels.ir import Reg
from rabbet.passes.places import Place
from rabbet.passes.steps import Matmul


def stack_shape(step: Matmul) -> Shape:
    """The result's shape as (batch, m, n)."""
    *batch, m, n = [axis.size for axis in step.axes]
    return product(batch), m, n


def finish(k: Kernel, step: Matmul, index: Shape, value: Reg) -> None:
    """Do what follows the product, whose element at an index of `stack_shape` is `value`."""
    whole = (*unravel(index[0], step.a.shape[:-2]), *index[1:])
    point = k.at(dict(zip([axis.name for axis in step.axes], whole)))
    for expr in step.expressions():
        if expr.kind == "product":
            point.values[expr] = scalars.rounded(value, expr.dtype)
    point.store(step.inner)


def _factor(place: Place) -> Factor:
    def read(k: Kernel, batch: Dim, outer: Dim, term: Dim, mask: Reg | None) -> Reg:
        return k.read(place, (*unravel(batch, place.shape[:-2]), outer, term), mask)

    return Factor(read, place.strides[-1] == 1)


def matmul(job: Job, step: Matmul) -> None:
    rank = len(step.b.shape)
    factors = _factor(step.a), _factor(step.b.permuted([*range(rank - 2), rank - 1, rank - 2]))
    multiply(
        job,
        accumulator(step.a.dtype),
        stack_shape(step),
        step.a.shape[-1],
        factors,
        lambda k, index, value: finish(k, step, index, value),
    )
