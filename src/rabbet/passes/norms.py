"""Folding a batch norm that uses its running statistics into the convolution before it."""

from collections.abc import Sequence
from typing import NamedTuple

from rabbet.base import dtypes
from rabbet.graph.nodes import Graph, Node, Primitive
from rabbet.graph.prologues import once
from rabbet.graph.rewriting import made_by, rewrite
from rabbet.graph.values import Value, Var
from rabbet.passes.prepacking import from_weights
from rabbet.passes.simplify.views import distinct
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives.convolution import conv
from rabbet.primitives.normalization import running_norm


class _Chain(NamedTuple):
    convolution: Node
    steps: list[Node]  # in order; each takes a vector of channels as its second operand


def fold_norms(graph: Graph, weights: Sequence[int]) -> Graph:
    """The graph must be as it was traced, since simplifying drops the mark of a norm."""
    norms = [node for node in graph.nodes if node.primitive is running_norm]
    steady = from_weights(graph, weights) if norms else set()
    chains = {norm: chain for norm in norms if (chain := _chain(graph, norm, steady))}
    new: dict[Var, Value] = {}

    def visit(node: Node, operands: tuple[Value, ...]) -> list[Value] | None:
        new.update(zip(node.inputs, operands))
        return [_folded(chains[node], new)] if node in chains else None

    return rewrite(graph, visit) if chains else graph


def _chain(graph: Graph, norm: Node, steady: set[Var]) -> _Chain | None:
    var, passed = norm.inputs[0], list[Node]()

    def back(primitive: Primitive) -> Node | None:
        """Step over the node behind `var`, if nothing else needs its result."""
        nonlocal var
        node = made_by(var, primitive)
        if not node or graph.uses(var) > 1:
            return None
        var = node.inputs[0]
        passed.insert(0, node)
        return node

    for primitive in (ew.add, ew.multiply, ew.multiply):
        back(primitive)
    if not back(ew.subtract):
        return None
    while back(shapes.identity):
        pass
    moved = back(shapes.transpose)
    if not moved or moved.params["axes"] != (0, var.ndim - 1, *range(1, var.ndim - 1)):
        return None
    bias, convolution = back(ew.add), back(conv)
    if not convolution or convolution.inputs[1] not in steady or var.dtype in dtypes.HALF:
        return None
    channels = convolution.outputs[0].shape[-1]
    if bias and distinct(bias.inputs[1]).shape[-1:] != (channels,):
        return None
    steps = [node for node in passed if node.primitive in (ew.add, ew.subtract, ew.multiply)]
    vectors = [distinct(step.inputs[1]) for step in steps]
    fits = all(vector in steady and vector.type.size == channels for vector in vectors)
    return _Chain(convolution, steps) if fits else None


def _folded(chain: _Chain, new: dict[Var, Value]) -> Value:
    x, w = (new[var] for var in chain.convolution.inputs)
    scale, shift = (shapes.full(w.shape[:1], number, w.dtype) for number in (1, 0))
    for step in chain.steps:
        vector = shapes.reshaped(distinct(new[step.inputs[1]]), w.shape[:1])
        shift = step.primitive(shift, vector)
        if step.primitive is ew.multiply:
            scale = scale * vector
    filters = once(w * shapes.unreduced(scale, tuple(range(1, w.ndim)), w.shape))
    y = conv(x, filters, **chain.convolution.params) + once(shift)
    return shapes.move_axis(y, y.ndim - 1, 1)
