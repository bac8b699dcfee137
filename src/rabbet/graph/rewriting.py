"""The one way to rewrite a graph: each node is made again in a new graph, unless it is replaced."""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any

from rabbet.graph.builder import thread, user_line
from rabbet.graph.interpreter import build, replay
from rabbet.graph.nodes import Graph, Node, Primitive, map_graphs
from rabbet.graph.values import Value, Var

# (a node of the old graph, its operands in the new one) -> the values to use for it, or None.
Visit = Callable[[Node, tuple[Any, ...]], Sequence[Value] | None]
# (primitive, *operands, **params) -> a value or a list of them to use in its place, or None.
Rule = Callable[..., Any]
Rules = Callable[[Primitive], Sequence[Rule]]

_type_of = operator.attrgetter("type")


def rewrite(
    graph: Graph,
    visit: Visit | None = None,
    rules: Rules | None = None,
    *,
    merge: bool = False,
    bodies: Callable[[Graph], Graph] | None = None,
    bodies_first: bool = False,
) -> Graph:
    """A graph over inputs of the same types.

    `visit` sees each old node, so it can use what is known of the old graph. `rules` see each node
    that is about to be made, be it by another rule, so they apply until none does. With `merge`,
    common subexpressions are made once.

    `bodies`, which is usually the calling pass, rewrites the bodies and branches of the nodes that
    `visit` leaves and that rules make. With `bodies_first`, `visit` sees them rewritten instead.
    """
    made: dict[Any, tuple[Var, ...]] = {}
    visiting = False

    def old_node(node: Node, operands: tuple[Value, ...]) -> Sequence[Value] | None:
        nonlocal visiting
        if bodies and bodies_first and node.graphs():
            node = copy.copy(node)
            node.params = map_graphs(node.params, bodies)
        visiting = True
        found = visit(node, operands) if visit else None
        visiting = False
        if found is not None:
            return found
        trace: Any = thread.trace
        return new_node(node.primitive, trace.lifted(operands), node.params, node)

    def new_node(
        primitive: Primitive,
        operands: tuple[Var, ...],
        params: dict[str, Any],
        old: Node | None = None,
    ) -> tuple[Var, ...]:
        key = (primitive, operands, *params.items())
        if merge and (outputs := made.get(key)) is not None:
            return outputs
        trace: Any = thread.trace
        for rule in rules(primitive) if rules else ():
            found = rule(primitive, *operands, **params)
            if found is not None:
                return trace.lifted(found if isinstance(found, list | tuple) else [found])
        if old and list(map(_type_of, operands)) == list(map(_type_of, old.inputs)):
            node = Node(primitive, operands, params, list(map(_type_of, old.outputs)), user_line())
        else:
            node = primitive.node(operands, params, user_line())
        if bodies and not (visiting or bodies_first) and node.graphs():
            node = primitive.node(operands, map_graphs(params, bodies), node.source)
        outputs = trace.append(node)
        if merge and not node.ordered:
            made[key] = outputs
        return outputs

    types = [var.type for var in graph.inputs]
    return build(lambda *inputs: replay(graph, inputs, old_node), types, new_node)


def made_by(var: Value, primitive: Primitive) -> Any:
    """The node behind a value, if it applies that primitive."""
    node = var.node if isinstance(var, Var) else None
    return node if node is not None and node.primitive is primitive else None
