"""Independent answers for loops: the same body, stepped by Python. And what a loop costs."""

from types import SimpleNamespace

import numpy as np

import rabbet as rb
from rabbet.base.sizes import product
from rabbet.kernels.evaluate import can_evaluate
from rabbet.passes.pipeline import optimize
from rabbet.schedule import steps as kinds
from rabbet.schedule.kinds import Capabilities
from rabbet.schedule.plan import plan


def python_scan(f, init, xs=None, length=None, reverse=False):
    steps = length if xs is None else len(rb.tree.leaves(xs)[0])
    order, carry, rows = -1 if reverse else 1, init, []
    for step in range(steps)[::order]:
        carry, y = f(carry, rb.tree.map(lambda x, step=step: rb.asarray(x)[step].copy(), xs))
        rows.append(y)
    return carry, rb.tree.map(lambda *ys: rb.stack(ys), *rows[::order])


def draw(seed, *shapes, dtype=np.float64):
    rng = np.random.default_rng(seed)
    return [rb.asarray((0.5 * rng.standard_normal(shape)).astype(dtype)) for shape in shapes]


def scalar_of(tree):
    """A loss in which every element of every float leaf counts differently."""
    leaves = [x for x in rb.tree.leaves(tree) if rb.isdtype(x.dtype, "real floating")]
    return sum(rb.sum(rb.sin(x + place)) for place, x in enumerate(leaves))


def _points(step):
    """How many times the innermost loops of a step run."""
    if isinstance(step, kinds.Scan):
        return step.length * sum(map(_points, step.body))
    if isinstance(step, kinds.Cond):
        return max(sum(map(_points, branch)) for branch in step.branches)
    return product(axis.size for axis in step.axes)


def costs(graph):
    """A graph's bytes of memory, runs of innermost loops and nodes, once it is optimised."""
    graph = optimize(graph)
    made = plan(graph, {}, Capabilities(can_evaluate, lambda _: None))
    points = sum(map(_points, made.steps))
    return SimpleNamespace(nbytes=made.nbytes, points=points, nodes=len([*graph.walk()]))
