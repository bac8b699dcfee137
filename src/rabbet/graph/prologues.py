"""Splitting off the work on weights that need not be done at every call.

Weights are inputs that the caller expects to stay as they are. A pass wraps a value that depends
on them alone in `once`. `split` then gives a prologue, which computes those values, and a graph
that takes them as further inputs.
"""

from collections.abc import Sequence
from typing import NamedTuple

from rabbet.graph.nodes import FREE, Graph, Primitive
from rabbet.graph.printer import digest
from rabbet.graph.rewriting import made_by, rewrite
from rabbet.graph.subgraphs import nodes_for
from rabbet.graph.values import Type, Var

# An identity, whose result is kept between calls.
once = Primitive("once", lambda x: x, lambda x: x, cost=FREE)


class Kept(NamedTuple):
    """A result of a prologue. Equal recipes give equal results from the same weights."""

    type: Type
    recipe: str
    weights: tuple[int, ...]  # the inputs of the whole graph that it is made from


def split(graph: Graph) -> tuple[Graph | None, Graph, list[Kept]]:
    """The prologue, the rest, and what passes between them.

    The prologue takes the inputs that `weights_of` lists.
    """
    if not any(node.primitive is once for node in graph.nodes):
        return None, graph, []
    rest = tuple([node for node in graph.nodes if node.primitive is not once])
    main = Graph(graph.inputs, rest, graph.outputs).pruned()
    read = dict.fromkeys([*(var for node in main.nodes for var in node.inputs), *main.outputs])
    values = tuple([var for var in read if made_by(var, once)])
    order = {node: n for n, node in enumerate(graph.nodes)}
    numbers = {var: n for n, var in enumerate(graph.inputs)}

    def described(value: Var) -> Kept:
        nodes = tuple(sorted(nodes_for([value], ()), key=order.__getitem__))
        inputs = tuple({var: None for node in nodes for var in node.inputs if var in numbers})
        recipe = digest(Graph(inputs, nodes, (value,)))
        return Kept(value.type, recipe, tuple([numbers[var] for var in inputs]))

    kept = list(map(described, values))
    inputs = tuple([graph.inputs[n] for n in weights_of(kept)])
    prologue = Graph(inputs, graph.nodes, values).pruned(effects=False)
    prologue = rewrite(
        prologue, lambda node, operands: operands if node.primitive is once else None
    )
    return prologue, rewrite(Graph(graph.inputs + values, main.nodes, main.outputs)), kept


def weights_of(kept: Sequence[Kept]) -> list[int]:
    return sorted({n for each in kept for n in each.weights})
