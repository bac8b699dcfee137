"""Building a graph from a function of values, and running one."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rabbet.base.sizes import Dim, names_in, substitute
from rabbet.graph.borrowed import Borrowed
from rabbet.graph.builder import Trace, bind, level, run_reference, thread
from rabbet.graph.nodes import Graph, Node, map_graphs
from rabbet.graph.values import Const, Type, Value, Var, on_host


def build(
    function: Callable[..., Iterable[Value]],
    types: Iterable[Type],
    rewrite: Callable[..., Any] | None = None,
) -> Graph:
    """The graph of a function of values that takes nothing from outside but constants."""
    trace = Trace("graph")
    trace.parent, trace.rewrite = None, rewrite
    inputs = tuple(trace.input(type) for type in types)
    with level(trace):
        outputs = tuple(trace.lift(value) for value in function(*inputs))
    return Graph(inputs, tuple(trace.nodes), outputs).pruned()


def replay(
    graph: Graph,
    inputs: Sequence[Value],
    apply: Callable[[Node, tuple[Any, ...]], Sequence[Any] | None] | None = None,
) -> list[Any]:
    """Apply a graph's nodes at this thread's level: to data, under a tape, or into a trace.

    `apply(node, operands)` may give a node's outputs itself, or None for the usual ones.
    """
    values: dict[Var, Any] = dict(zip(graph.inputs, inputs, strict=True))
    frees = thread.trace is None  # A trace's values hold no data.
    last_use = {var: node for node in graph.nodes for var in node.inputs} if frees else {}
    kept, source = set(graph.outputs), thread.source
    try:
        for node in graph.nodes:
            thread.source = node.source or source
            operands = tuple(map(values.__getitem__, node.inputs))
            outputs = apply(node, operands) if apply else None
            if outputs is None:
                outputs = bind(node.primitive, operands, node.params)
            values.update(zip(node.outputs, outputs, strict=True))
            for var in node.inputs if frees else ():
                if last_use[var] is node and var not in kept:
                    values.pop(var, None)
    finally:
        thread.source = source
    return [values[var] for var in graph.outputs]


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
    return node.primitive.bind(*operands, **map_graphs(node.params, without_effects))


def interpret(graph: Graph, arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Run a graph on NumPy arrays through the references alone."""

    def apply(node: Node, operands: tuple[Any, ...]) -> list[np.ndarray]:
        types = [var.type for var in node.outputs]
        return run_reference(node.primitive, operands, node.params, types)

    return replay(graph, arrays, apply)  # type: ignore[arg-type]


def specialize(graph: Graph, sizes: Mapping[str, Dim]) -> Graph:
    """The graph with values in place of named sizes."""
    if not sizes:
        return graph

    def apply(node: Node, operands: tuple[Value, ...]) -> tuple[Value, ...]:
        return bind(node.primitive, operands, specialize_params(node.params, sizes))

    types = [var.type._replace(shape=substitute(var.shape, sizes)) for var in graph.inputs]
    return build(lambda *inputs: replay(graph, inputs, apply), types)


def specialize_params(params: dict[str, Any], sizes: Mapping[str, Dim]) -> dict[str, Any]:
    return map_graphs(params, lambda body: specialize(body, sizes), lambda x: substitute(x, sizes))


def fold(value: Value) -> np.ndarray | None:
    """A value's data, if it has any or depends on constants alone."""
    if isinstance(value, Borrowed):
        value.looked_at = True
    if isinstance(value, Const):
        return on_host(value.data)
    known: dict[Value, np.ndarray] = {}
    pending: list[Any] = [value]
    while pending:
        var = pending[-1]
        node = var.node
        if var in known:
            pending.pop()
        elif node is None:
            outside = var.trace.outside.get(var) if var.trace else None
            settled = isinstance(outside, Var | Borrowed) or (var.trace and var.trace.immediate)
            data = fold(outside) if outside is not None and settled else None
            if data is None:
                return None
            var.trace.assumed.add(var)
            known[var] = data
        elif node.ordered or names_in((var.shape, *node.params.values())):
            return None
        elif missing := [operand for operand in node.inputs if operand not in known]:
            pending += missing
        else:
            arrays, types = [known[v] for v in node.inputs], [v.type for v in node.outputs]
            results = run_reference(node.primitive, arrays, node.params, types)
            known.update(zip(node.outputs, results))
    return known[value]


def size_names(graph: Graph) -> tuple[str, ...]:
    """The names that a caller must give values for, sorted."""
    found = names_in(tuple(var.shape for var in graph.inputs))
    for node in graph.walk():
        found |= names_in(tuple(node.params.values()))
    return tuple(sorted(found))
