"""The cost model: the work of a node and the traffic of a value, in additions of one lane.

It reads each primitive's `cost`, the constants in `base/machine.py`, and `estimate`'s guess at a
named size. `schedule/costs.py` extends it to fused steps. The weights in the primitives' records,
and the thresholds that stand beside each decision, are chosen, not measured.
"""

from rabbet.base import machine
from rabbet.base.sizes import USUAL_SIZE, Dim, estimate
from rabbet.graph.nodes import Node
from rabbet.graph.values import Value
from rabbet.primitives import shapes

# Index arithmetic, which a kernel does as it reads.
VIEWS = frozenset({shapes.broadcast, shapes.reshape, shapes.slice_, shapes.transpose})
VIEWS |= {shapes.identity, shapes.stop_gradient}
SOURCES = frozenset({shapes.constant, shapes.iota, shapes.size_value})


def elements(value: Value) -> int:
    return estimate(value.type.size)


def nbytes(value: Value) -> int:
    return elements(value) * value.dtype.itemsize


def stacking(value: Value, each_name: int = USUAL_SIZE) -> int:
    """Of writing a value at each step of a loop and reading it back later."""
    size = estimate(value.type.nbytes, each_name)
    return machine.STARTING + machine.STACKED_BYTE * (size + max(size - machine.FIRST_CACHE, 0))


def multiply_adds(node: Node) -> Dim:
    count = node.primitive.cost.multiply_adds
    return count(*[var.shape for var in node.inputs + node.outputs]) if count else 0


def points(node: Node) -> int:
    """The elements that a node works on."""
    cost = node.primitive.cost
    arrays = node.outputs if cost.inline else node.inputs + node.outputs
    return max(map(elements, arrays), default=0) if cost.each else 0


def arithmetic(node: Node) -> int:
    """A node's own, without that of its bodies. A multiply-add counts as one addition."""
    return node.primitive.cost.each * points(node) + estimate(multiply_adds(node))


def work(node: Node) -> int:
    """Of running a node once."""
    if bodies := node.graphs():
        once = sum(work(inner) for body in bodies for inner in body.nodes)
        return machine.STARTING + once * estimate(node.params.get("length", 1))
    return arithmetic(node) + (0 if node.primitive.cost.inline else machine.STARTING)
