"""Questions about parts of a graph, and applying just those parts."""

from collections.abc import Callable, Container, Iterable, Sequence

from rabbet.graph.builder import bind, thread
from rabbet.graph.nodes import Graph, Node, Primitive
from rabbet.graph.values import Value, Var


def behind(var: Var, primitives: Container[Primitive]) -> Var:
    """The first operand of any chain of these primitives that gives `var`."""
    while var.node is not None and var.node.primitive in primitives:
        var = var.node.inputs[0]
    return var


def descendants(
    graph: Graph, roots: Iterable[Var], through: Callable[[Var], bool] | None = None
) -> set[Var]:
    """The roots, and what is computed from them by way of values that `through` accepts."""
    found = set(roots)
    for node in graph.nodes:
        if not found.isdisjoint(node.inputs):
            found.update(filter(through, node.outputs))
    return found


def ancestors(
    graph: Graph, leaves: Iterable[Var], through: Callable[[Var], bool] | None = None
) -> set[Var]:
    """The leaves, and what they are computed from by way of values that `through` accepts."""
    found = set(leaves)
    for node in reversed(graph.nodes):
        if not found.isdisjoint(node.outputs):
            found.update(filter(through, node.inputs))
    return found


def across_steps(
    reach: Callable[[set[Var]], set[Var]], start: Iterable[Var], links: Iterable[tuple[Var, Var]]
) -> set[Var]:
    """All that `reach` finds in any step of a loop, where a link leads on to another step."""
    found, links = reach(set(start)), list(links)
    while more := {second for first, second in links if first in found} - found:
        found = reach(found | more)
    return found


def invariants(body: Graph, varying: Iterable[Var]) -> set[Var]:
    """The values of a loop's body that no effect, and none of the `varying` inputs, reaches."""
    guarded = [var for node in effects(body) for var in node.outputs]
    return body.users.keys() - descendants(body, [*varying, *guarded])


def nodes_for(wanted: Iterable[Var], given: Container[Var]) -> set[Node]:
    """The nodes that compute `wanted` from the values in `given`."""
    pending, found = list(wanted), set()
    while pending:
        var = pending.pop()
        if var not in given and var.node is not None and var.node not in found:
            found.add(var.node)
            pending += var.node.inputs
    return found


def evaluate(
    graph: Graph, known: dict[Var, Value], wanted: Sequence[Var], also: Iterable[Node] = ()
) -> list[Value]:
    """Apply, at this thread's level, the nodes in `also` and those that lead from `known` to
    `wanted`. Their results are added to `known`.
    """
    needed, source = set(also), thread.source
    needed |= nodes_for([*wanted, *(var for node in needed for var in node.inputs)], known)
    try:
        for node in filter(needed.__contains__, graph.nodes if needed else ()):
            thread.source = node.source or source
            results = bind(node.primitive, tuple([known[var] for var in node.inputs]), node.params)
            for var, result in zip(node.outputs, results):
                known.setdefault(var, result)
    finally:
        thread.source = source
    return [known[var] for var in wanted]


def effects(graph: Graph) -> list[Node]:
    """The nodes that must run even if nothing uses their results."""
    return [node for node in graph.nodes if node.ordered or node.checks]
