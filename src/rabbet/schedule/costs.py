"""The cost model of `primitives/costs.py`, for the steps of a plan."""

from collections.abc import Iterable

from rabbet.base import dtypes, machine
from rabbet.base.sizes import Dim, product
from rabbet.primitives.blocks import block_count
from rabbet.primitives.costs import multiply_adds
from rabbet.schedule.steps import Blocks, Call, Expr, Loop, Matmul, Product, Scan, Step


def additions(exprs: Iterable[Expr]) -> int:
    """At one point of a loop. A load, a store, an index or a total counts as one."""
    free = ("number", "product")
    return sum(e.detail.cost.each if e.kind == "apply" else e.kind not in free for e in exprs)


def flops_per_point(exprs: Iterable[Expr]) -> int:
    return sum(e.kind in ("apply", "total") and e.dtype in dtypes.FLOAT for e in exprs)


def flops(step: Step) -> Dim:
    """The floating-point operations that a step stands for, however its kernels go about it."""
    if isinstance(step, Scan | Blocks):
        repeats = step.length if isinstance(step, Scan) else block_count(step.total, step.size)
        return repeats * sum(map(flops, step.body))
    if isinstance(step, Call | Product):
        return 2 * multiply_adds(step.node)
    assert isinstance(step, Loop)
    points = product(axis.size for axis in step.axes)
    return points * flops_per_point(step.expressions())


def slow_cycles(step: Loop | Call, own_flops: Dim = 0) -> Dim:
    """One core's, erring high: each node of a fused loop takes a cycle or more at each point.

    A node's own kernels may know their `own_flops` better than its primitive does.
    """
    if isinstance(step, Matmul):
        return flops(step) // (2 * machine.LANES)  # a vector of multiply-adds a cycle, and no loads
    if isinstance(step, Call | Product):
        moved = sum(product(var.shape) for var in step.node.inputs + step.node.outputs)
        return own_flops // (4 * machine.LANES) + moved  # two vectors a cycle
    each = sum(max(1, node.primitive.cost.each // machine.FEWEST_LANES) for node in step.nodes)
    return product(axis.size for axis in step.axes) * max(1, each)
