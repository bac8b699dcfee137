"""Rough costs, in additions of one vector lane, for trading work against memory in loops."""

from rabbet.base.sizes import estimate
from rabbet.graph.nodes import Node
from rabbet.graph.values import Value, Var
from rabbet.primitives import shapes
from rabbet.primitives.composite import Composite
from rabbet.primitives.indexing import gather
from rabbet.primitives.matmul import matmul
from rabbet.primitives.pointwise import Elementwise

# Index arithmetic, which a kernel does as it reads.
VIEWS = frozenset(
    {
        shapes.broadcast,
        shapes.identity,
        shapes.reshape,
        shapes.slice_,
        shapes.stop_gradient,
        shapes.transpose,
    }
)
SOURCES = frozenset({shapes.constant, shapes.iota, shapes.size_value})
LANES = 16  # elements in a vector
SMALL_BYTES = 32 << 10  # stacks of rows up to this size tend to stay in cache
_OVERHEAD = 64  # of one more stack, or of one more operation on a few elements
_TRANSCENDENTAL = 24


def behind_views(var: Var) -> Var:
    while var.node is not None and var.node.primitive in VIEWS:
        var = var.node.inputs[0]
    return var


def elements(value: Value) -> int:
    return estimate(value.type.size)


def row_bytes(value: Value) -> int:
    return elements(value) * value.dtype.itemsize


def stacking(value: Value) -> int:
    """Of writing a value at each step and reading it back later."""
    size = row_bytes(value)
    return _OVERHEAD + 3 * size + 3 * max(size - SMALL_BYTES, 0)


def work(node: Node) -> int:
    """Of running a node once."""
    primitive = node.primitive
    if primitive in VIEWS or primitive in SOURCES:
        return 0
    largest = max(map(elements, (*node.inputs, *node.outputs)), default=0)
    if bodies := list(node.graphs()):
        once = sum(work(inner) for body in bodies for inner in body.nodes)
        return _OVERHEAD + once * estimate(node.params.get("length", 1))
    if isinstance(primitive, Elementwise):
        return largest * primitive.cost
    if primitive is gather:
        return _OVERHEAD + 4 * elements(node.outputs[0])
    if primitive is matmul:
        products = elements(node.outputs[0]) * estimate(node.inputs[0].shape[-1])
        return _OVERHEAD + products + largest
    if isinstance(primitive, Composite):
        return _OVERHEAD + largest * _TRANSCENDENTAL
    return _OVERHEAD + largest * (16 * _TRANSCENDENTAL if primitive.heavy else 2)
