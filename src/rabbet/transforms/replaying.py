"""Graphs that stand for one call of a function: making them, and running them a second time."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rabbet.arrays.tracing import Traced, trace
from rabbet.graph.builder import thread
from rabbet.graph.interpreter import build, replay
from rabbet.graph.nodes import Graph, Node
from rabbet.graph.values import Type, Value


def trace_call(
    kind: str, function: Callable[..., Iterable[Value]], types: Iterable[Type], arguments: Any = ()
) -> Traced:
    """Trace a function whose graph will run once, at once. Eagerly it can see captured data."""

    def body(*inputs: Value) -> Iterable[Value]:
        assert thread.trace is not None
        thread.trace.immediate = thread.trace.parent is None
        return function(*inputs)

    return trace(kind, body, types, arguments)


def replay_quietly(graph: Graph, inputs: Sequence[Value]) -> list[Value]:
    """A graph's results again, without the prints and callbacks that have already happened."""
    return replay(graph, inputs, _apply_quietly if graph.ordered else None)


def without_effects(graph: Graph) -> Graph:
    """The graph that `replay_quietly` applies."""
    return build(lambda *inputs: replay_quietly(graph, inputs), [var.type for var in graph.inputs])


def _apply_quietly(node: Node, operands: tuple[Value, ...]) -> Sequence[Value] | None:
    if not node.ordered:
        return None
    if not node.outputs:
        return []
    params = {name: _quiet(param) for name, param in node.params.items()}
    return node.primitive.bind(*operands, **params)


def _quiet(param: Any) -> Any:
    if type(param) is tuple:
        return tuple(map(_quiet, param))
    return without_effects(param) if isinstance(param, Graph) else param


def output_types(*_: Type, graph: Graph, **__: Any) -> list[Type]:
    """The type rule of a primitive that calls `graph`."""
    return [var.type for var in graph.outputs]


def call_graph(*inputs: Value, graph: Graph, **_: Any) -> list[Value]:
    """The body of a primitive that calls `graph`."""
    return replay(graph, inputs)
