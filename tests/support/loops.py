"""Independent answers for loops: the same body, stepped by Python."""

import numpy as np

import rabbet as rb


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
