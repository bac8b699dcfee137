"""Putting a loop, its gradient's loop and the work between them into one scan of one step.

A back end that takes a scan's rows a block at a time then runs a block forward and at once
backward, so that what is saved for the gradient is one block's, and stays in the cache.
"""

from collections.abc import Sequence
from typing import Any

from rabbet.graph.interpreter import build, replay
from rabbet.graph.nodes import Graph, Node
from rabbet.graph.rewriting import rewrite
from rabbet.graph.subgraphs import ancestors, behind, descendants, effects, evaluate, nodes_for
from rabbet.graph.values import Value, Var
from rabbet.passes.loops.rows import Classes
from rabbet.passes.simplify import views
from rabbet.primitives import costs, shapes
from rabbet.primitives.control import ScanBody, loop_over, scan
from rabbet.primitives.matmul import matmul

_LEAST_SAVED = 4 << 20  # bytes; less stays in the caches anyway
_LEAST_RATIO = 2  # of those to the bytes that leave the two loops in any case


def paired(graph: Graph) -> Graph:
    """The same function. Equal work should have been merged before."""
    pairs = [] if graph.ordered else _pairs(graph)
    if not pairs:
        return graph
    apart = _with_steps_apart(graph, pairs)
    joined = next(filter(None, (_joined(apart, *pair) for pair in _pairs(apart))), None)
    return paired(joined) if joined else graph


def _pairs(graph: Graph) -> list[tuple[Node, Node]]:
    """Scans that pass each other much more than they give to anything else."""
    pairs = []
    for second in (node for node in graph.nodes if node.primitive is scan):
        sources = dict.fromkeys(behind(var, costs.VIEWS).node for var in second.inputs)
        for first in (node for node in sources if node and node.primitive is scan):
            private = [var for var in first.outputs if _readers(graph, var) == {second}]
            others = [x for x in first.outputs + second.outputs if x not in private]
            saved, given = (sum(map(costs.nbytes, side)) for side in (private, others))
            if saved >= max(_LEAST_SAVED, _LEAST_RATIO * given):
                pairs.append((first, second))
    return pairs


def _readers(graph: Graph, var: Var) -> set[Node | None]:
    """The nodes that read a value or views of it, and None if it is a result."""
    found: set[Node | None] = {None} if var in graph.outputs else set()
    for node in graph.users[var]:
        found |= _readers(graph, node.outputs[0]) if node.primitive in costs.VIEWS else {node}
    return found


def _between(graph: Graph, first: Node, second: Node) -> set[Node]:
    values = descendants(graph, first.outputs) & ancestors(graph, second.inputs)
    return {second, *(var.node for var in values if var.node)}


def _joined(graph: Graph, first: Node, second: Node) -> Graph | None:
    """The graph with two scans inside one, unless they or the work between them mix rows."""
    inside = _between(graph, first, second)
    nodes = [node for node in graph.nodes if node in inside]
    inputs = list(dict.fromkeys(x for node in nodes for x in node.inputs if x.node not in inside))
    made = [var for node in nodes if node.primitive not in costs.VIEWS for var in node.outputs]
    results = [var for var in made if not _readers(graph, var) <= inside]
    part = Graph(tuple(inputs), tuple(nodes), tuple(results))
    once: list[Any] = []

    def function(*values: Value) -> list[Value]:
        known: dict[Var, Value] = dict(zip(graph.inputs, values))
        early = nodes_for(inputs, known)
        consts = evaluate(graph, known, inputs)
        stacks = loop_over(lambda consts, *_: replay(part, consts), consts, [], [], 1)[1]
        once.extend(stacks)
        known |= {var: shapes.reshaped(x, var.shape) for var, x in zip(results, stacks)}
        checks = [node for node in effects(graph) if node not in inside and node not in early]
        return evaluate(graph, known, graph.outputs, checks)

    joined = build(function, [var.type for var in graph.inputs])
    batch = ScanBody.of(**first.params).batch
    sound = Classes(once[0].node).sound() if once and batch != 1 else []
    splits = any(all(x in axes and x.shape[axes[x]] == batch for x in once) for axes in sound)
    return joined if splits else None


def _with_steps_apart(graph: Graph, pairs: list[tuple[Node, Node]]) -> Graph:
    """A product for all steps at once has steps and rows on one axis, which no block can split."""
    loops = {
        node: ScanBody.of(**pair[0].params) for pair in pairs for node in _between(graph, *pair)
    }

    def visit(node: Node, operands: tuple[Value, ...]) -> Sequence[Value] | None:
        if node not in loops or node.primitive is not matmul:
            return None
        (a, b), loop = operands, loops[node]
        if a.shape[:-1] != (loop.length * loop.batch,):
            return None
        rows = shapes.reshaped(a, (loop.length, loop.batch, a.shape[-1]))
        product = matmul(rows, shapes.broadcast_to(b, (loop.length, *b.shape)))
        return [shapes.reshaped(product, node.outputs[0].shape)]

    return rewrite(graph, visit, views.rules, merge=True)
