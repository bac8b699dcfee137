"""From a traced graph to one of ONNX's operators, by three rewrites."""

from collections.abc import Iterator, Sequence
from functools import cache

from rabbet.arrays.devices import transfer
from rabbet.base import dtypes
from rabbet.graph.nodes import Graph, Node, Primitive
from rabbet.graph.rewriting import Rule, rewrite
from rabbet.graph.values import Value, Var
from rabbet.interop.onnx.exporter import layers
from rabbet.interop.onnx.exporter.operators import table
from rabbet.interop.onnx.exporter.operators.views import VIEWS
from rabbet.passes.simplify.lower import required, unchanged
from rabbet.passes.simplify.rules import optional_rules
from rabbet.primitives import attention, shapes
from rabbet.primitives.barrier import barrier
from rabbet.primitives.calls import custom_call, recomputed
from rabbet.primitives.checks import require
from rabbet.primitives.composite import Composite, inline
from rabbet.primitives.control import CONTROL
from rabbet.primitives.indexing import check_index
from rabbet.primitives.reductions import Cumulative, Reduction

# What a translated graph is made of.
WRITTEN = CONTROL | {table.operator, table.size_vector, table.keep}
WRITTEN |= {shapes.constant, shapes.size_value}

_TRANSPARENT: dict[Primitive, list[Rule]] = {
    **{p: [unchanged] for p in (shapes.identity, shapes.copy, shapes.stop_gradient)},
    **{p: [unchanged] for p in (barrier, transfer)},
    **{p: [inline] for p in (recomputed, custom_call)},
}
table.translates(attention.attention)(attention.plain_attention)
table.translates(attention.attention_backward)(attention.plain_backward)


def translate(graph: Graph) -> Graph:
    """A primitive that has no translation stays as it is, for `untranslated` to find."""
    return _views(_operators(_opened(graph)))


def untranslated(graph: Graph) -> Iterator[tuple[str, Node]]:
    """Each node that cannot be written, after the words for it."""
    for node in graph.walk():
        if any(var.dtype in dtypes.COMPLEX for var in (*node.inputs, *node.outputs)):
            yield "complex numbers", node
        elif node.primitive not in WRITTEN:
            yield node.primitive.name + "".join(f" of {x.dtype}" for x in node.inputs[:1]), node


def _opened(graph: Graph) -> Graph:
    """Without the nodes that matter only to gradients and memory, which would hide layers."""
    return rewrite(graph, rules=lambda primitive: _TRANSPARENT.get(primitive, ()), bodies=_opened)


@cache
def _rules(primitive: Primitive) -> Sequence[Rule]:
    if primitive in _TRANSPARENT:
        return _TRANSPARENT[primitive]
    trivial = required(primitive) if isinstance(primitive, Reduction | Cumulative) else []
    own = [] if primitive in VIEWS else table.RULES.get(primitive, [])
    last = [inline] if isinstance(primitive, Composite) else []
    return [*trivial, *optional_rules(primitive, False), *own, *last]


def _operators(graph: Graph) -> Graph:
    new: dict[Var, Value] = {}

    def visit(node: Node, operands: tuple[Value, ...]) -> Sequence[Value] | None:
        new.update(zip(node.inputs, operands))
        if node.primitive is check_index and not graph.users[node.outputs[0]]:
            # The check is part of computing the indices, and here nothing else may need those.
            indices = check_index(*operands, **node.params)
            require(indices >= 0, message=node.params["message"])
            return [indices]
        return layers.as_layer(node, graph, new)

    return rewrite(graph, visit, _rules, merge=True, bodies=_operators)


def _views(graph: Graph) -> Graph:
    return rewrite(graph, rules=lambda p: table.RULES.get(p, ()), merge=True, bodies=_views)
