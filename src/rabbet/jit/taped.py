"""A jitted function under an eager tape: one compiled call forward, and one backward."""

import weakref
from collections.abc import Sequence
from typing import Any

from rabbet.base.settings import config
from rabbet.graph.builder import thread
from rabbet.graph.interpreter import build, interpret, replay, replay_quietly, specialize
from rabbet.graph.nodes import Application, Graph, Primitive
from rabbet.graph.values import Value
from rabbet.jit import nan_guard
from rabbet.primitives.calls import output_types
from rabbet.primitives.tape import only_transposed, or_zeros, pullback

_backwards: weakref.WeakKeyDictionary[Graph, dict[Any, Graph]] = weakref.WeakKeyDictionary()


def apply_graph(graph: Graph, inputs: Sequence[Any], sizes: dict[str, int]) -> Sequence[Value]:
    """Run a graph so that the tapes see one operation. A trace gets its nodes instead."""
    graph = specialize(graph, sizes)
    if thread.trace is not None:
        return replay(graph, inputs)
    outputs: Any = jitted_call.bind(*inputs, graph=graph)
    if config.nan_guard:
        nan_guard.check(graph, [x.data for x in inputs], [y.data for y in outputs], {})
    return outputs


def _gradient(step: Application, *cotangents: Value | None) -> list[Value | None]:
    """Computes the forward pass again, without its effects, so that nothing need be saved."""
    graph, count = step.params["graph"], len(step.inputs)
    given = [cotangent for cotangent in cotangents if cotangent is not None]

    def backward(*values: Value) -> list[Value]:
        inputs, rest = values[:count], iter(values[count:])
        _, pull = pullback(lambda *xs: replay_quietly(graph, xs), inputs, step.needs)
        found = pull([cotangent and next(rest) for cotangent in cotangents])
        return [or_zeros(g, x) for g, x, needed in zip(found, inputs, step.needs) if needed]

    known = _backwards.setdefault(graph, {})
    types = tuple([cotangent and cotangent.type for cotangent in cotangents])
    key = (step.needs, types, only_transposed.get())
    if key not in known:
        known[key] = build(backward, [value.type for value in (*step.inputs, *given)])
    results = iter(apply_graph(known[key], (*step.inputs, *given), {}))
    return [next(results) if needed else None for needed in step.needs]


# Only ever applied eagerly, where the executor compiles its graph.
jitted_call = Primitive(
    "jitted_call",
    output_types,
    lambda *arrays, graph: interpret(graph, arrays),
    _gradient,
    heavy=True,
)
