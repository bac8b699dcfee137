"""Which operands of a loop or a branch its results start from, and so may be changed in place."""

from rabbet.graph.nodes import Node
from rabbet.graph.values import Var
from rabbet.primitives.control import cond, scan, while_
from rabbet.primitives.indexing import scatter
from rabbet.primitives.shapes import update_slice


def carried(node: Node) -> dict[int, int]:
    """For each such operand's position, its result's.

    A branch carries an operand that each side gives back with at most some parts changed.
    """
    if node.primitive in (scan, while_):
        first = node.params["consts"]
        return {first + n: n for n in range(node.params.get("carries", len(node.outputs)))}
    if node.primitive is not cond:
        return {}
    sides = []
    for branch in node.params["branches"]:
        positions = {var: n for n, var in enumerate(branch.inputs, 1)}
        sides.append([positions.get(_before_updates(var)) for var in branch.outputs])
    return {a: n for n, (a, b) in enumerate(zip(*sides)) if a is not None and a == b}


def _before_updates(var: Var) -> Var:
    while (node := var.node) is not None:
        updates = {0: 0} if node.primitive in (scatter, update_slice) else carried(node)
        starts = [node.inputs[n] for n, m in updates.items() if node.outputs[m] is var]
        if not starts:
            break
        (var,) = starts
    return var
