"""Finding the products whose operand comes from weights, for a back end to pack that once."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from rabbet.base import dtypes
from rabbet.base.sizes import names_in
from rabbet.graph.interpreter import build, replay
from rabbet.graph.nodes import Graph, Node, Primitive, map_graphs
from rabbet.graph.prologues import once, split, weights_of
from rabbet.graph.rewriting import rewrite
from rabbet.graph.values import Value, Var
from rabbet.primitives import costs, shapes
from rabbet.primitives.blocks import blocks
from rabbet.primitives.control import CONTROL, cond
from rabbet.primitives.pointwise import Elementwise
from rabbet.primitives.reductions import Reduction, reduce_sum

# No product and no gather: a captured array may be data, or a large table of which little is read.
_LIGHT = costs.VIEWS | {once, shapes.constant, shapes.iota, shapes.concat, shapes.copy}
_MOST_GROWTH = 2  # of a value's elements over those that it is computed from

# (a node, its new operands, its threads) -> its results from a packed second operand, or None.
Packer = Callable[[Node, Sequence[Value], int], Sequence[Value] | None]


def from_weights(graph: Graph, weights: Sequence[int]) -> set[Var]:
    """The values that light work makes from weights and constants, and that are not much larger."""
    distinct = {graph.inputs[n]: costs.elements(graph.inputs[n]) for n in weights}
    for node in graph.nodes:
        if all(var in distinct for var in node.inputs) and _is_light(node):
            count = costs.elements(node.outputs[0])
            sources = sum(distinct[var] for var in node.inputs) if node.inputs else count
            distinct[node.outputs[0]] = min(count, sources)
    return {var for var, count in distinct.items() if costs.elements(var) <= _MOST_GROWTH * count}


def _is_light(node: Node) -> bool:
    if not (node.primitive in _LIGHT or isinstance(node.primitive, Elementwise | Reduction)):
        return False
    (result,) = node.outputs
    named = names_in((result.shape, *node.params.values()))
    return not (named or node.checks or result.dtype in dtypes.COMPLEX)


def prepack(
    graph: Graph, weights: Sequence[int], packers: Mapping[Primitive, Packer], threads: int
) -> Graph:
    """Let a back end's `packers` replace the products whose second operand comes from weights."""
    if not any(node.primitive in packers for node in graph.walk()):
        return graph
    steady = from_weights(graph, weights)

    def visit(node: Node, operands: tuple[Value, ...]) -> Sequence[Value] | None:
        if node.primitive in CONTROL or node.primitive is blocks:
            own = 1 if node.primitive is blocks else threads
            inside = partial(prepack, packers=packers, threads=own)
            return _hoisted(node, operands, steady, inside)
        if _sums_integers(node) and node.outputs[0] in steady:
            return [once(reduce_sum(*operands, **node.params))]
        if node.primitive not in packers or node.inputs[1] not in steady:
            return None
        empty = any(0 in var.shape for var in node.inputs + node.outputs)
        return None if empty else packers[node.primitive](node, operands, threads)

    # Merging makes one copy of a weight that is used twice.
    return rewrite(graph, visit, merge=True)


def _sums_integers(node: Node) -> bool:
    """As a quantised product does of its weights, to allow for the other operand's zero point."""
    return node.primitive is reduce_sum and node.inputs[0].dtype in dtypes.INTEGER


def _hoisted(
    node: Node,
    operands: Sequence[Value],
    steady: set[Var],
    inside: Callable[[Graph, Sequence[int]], Graph],
) -> Sequence[Value] | None:
    """A loop or a branch that takes its bodies' packed operands, in place of the weights."""
    params, first = node.params, int(node.primitive is cond)  # No branch takes the predicate.
    lead, given = operands[:first], operands[first:]
    whole = params.get("operands", (None,) * params.get("consts", len(given)))
    weights = [n for n, rows in enumerate(whole) if not rows and node.inputs[first + n] in steady]
    bodies: dict[Graph, tuple[Graph, list[Value]]] = {}
    for body in node.graphs() if weights else ():
        prologue, rest, kept = split(inside(body, weights))
        made = replay(prologue, [given[n] for n in weights_of(kept)]) if prologue else []
        bodies[body] = rest, list(map(once, made))
    packed = list({value: None for _, own in bodies.values() for value in own})
    if not packed:
        return None
    rests = [rest for rest, _ in bodies.values()]
    unused = {n for n in weights if not any(rest.uses(rest.inputs[n]) for rest in rests)}
    left = [n for n in range(len(given)) if n not in unused]

    def with_packed(body: Graph) -> Graph:
        rest, own = bodies[body]

        def apply(*inputs: Value) -> list[Value]:
            found: dict[Value | int, Any] = dict.fromkeys(unused)
            found |= zip([*packed, *left], inputs)
            return replay(rest, [found[key] for key in (*range(len(given)), *own)])

        return build(apply, [x.type for x in (*packed, *(rest.inputs[n] for n in left))])

    params = map_graphs(params, with_packed)
    if "consts" in params:
        params["consts"] += len(packed) - len(unused)
    if node.primitive is blocks:
        params["operands"] = (*[None] * len(packed), *(whole[n] for n in left))
    return node.primitive.bind(*lead, *packed, *(given[n] for n in left), **params)
