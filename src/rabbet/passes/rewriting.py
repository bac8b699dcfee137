"""Rebuilding a graph through rules, with equal nodes made once."""

from collections.abc import Callable, Sequence
from typing import Any

from rabbet.graph.builder import thread, user_line
from rabbet.graph.interpreter import rebuilt
from rabbet.graph.nodes import Graph, Node, Primitive
from rabbet.graph.values import Value, Var

# (primitive, *operands, **params) -> a value or a list of them to use in its place, or None.
# What a rule applies goes through the rules in turn.
Rule = Callable[..., Any]
Rules = Callable[[Primitive], Sequence[Rule]]


def made_by(var: Value, primitive: Primitive) -> Any:
    """The node behind a value, if it applies that primitive."""
    node = var.node if isinstance(var, Var) else None
    return node if node is not None and node.primitive is primitive else None


def rewritten(
    graph: Graph,
    rules: Rules,
    merge: bool = True,
    apply: Callable[[Node, tuple[Any, ...]], Sequence[Any] | None] | None = None,
) -> Graph:
    """`apply` sees each old node before the rules do, as in `replay`."""
    made: dict[Any, tuple[Var, ...]] = {}

    def rewrite(primitive: Primitive, operands: tuple[Var, ...], params: dict[str, Any]) -> Any:
        key = (primitive, operands, *params.items())
        if key in made:
            return made[key]
        trace: Any = thread.trace
        for rule in rules(primitive):
            found = rule(primitive, *operands, **params)
            if found is not None:
                values = found if isinstance(found, list | tuple) else [found]
                outputs, reusable = tuple(map(trace.lift, values)), False
                break
        else:
            node = primitive.node(operands, params, user_line())
            outputs, reusable = trace.append(node), not node.ordered
        if merge and reusable:
            made[key] = outputs
        return outputs

    return rebuilt(graph, apply, rewrite)
