"""The primitives that call a graph once: `checkpoint` and `custom_vjp`."""

from collections.abc import Sequence
from typing import Any

from rabbet.base.errors import TraceError
from rabbet.base.sizes import Dim
from rabbet.graph.interpreter import build, replay, replay_quietly
from rabbet.graph.nodes import Application, Graph
from rabbet.graph.values import Type, Value
from rabbet.primitives.barrier import barrier
from rabbet.primitives.batching import Flagged, batch_graph
from rabbet.primitives.composite import Composite
from rabbet.primitives.reductions import reduce_sum
from rabbet.primitives.tape import or_zeros, pullback


def output_types(*_: Type, graph: Graph, **__: Any) -> list[Type]:
    """The type rule of a primitive that calls `graph`."""
    return [var.type for var in graph.outputs]


def call_graph(*inputs: Value, graph: Graph, **_: Any) -> list[Value]:
    """The body of a primitive that calls `graph`."""
    return replay(graph, inputs)


def _checkpoint_gradient(step: Application, *cotangents: Value | None) -> list[Value | None]:
    # With the cotangents behind the barrier too, the recomputation cannot be moved earlier.
    held = barrier.bind(*step.inputs, *filter(None, cotangents))
    inputs, rest = held[: len(step.inputs)], iter(held[len(step.inputs) :])
    graph = step.params["graph"]
    wanted = [var for var, cotangent in zip(graph.outputs, cotangents) if cotangent]
    graph = graph.pruned(wanted, effects=False)
    _, pull = pullback(lambda *values: replay_quietly(graph, values), inputs, step.needs)
    return pull(list(rest))


def _batch_checkpoint(
    size: Dim, inputs: Sequence[Value], batched: Sequence[bool], graph: Graph
) -> list[Flagged]:
    graph, flags = batch_graph(graph, size, batched)
    return list(zip(recomputed.bind(*inputs, graph=graph), flags))


# The results of `graph`. Random state is among the operands, so a second run draws the same.
recomputed = Composite(
    "checkpoint", call_graph, _checkpoint_gradient, _batch_checkpoint, output_types
)


def saves_memory(body: Graph) -> bool:
    """Whether the user has put `checkpoint` in a body, so that its values must not be stacked."""
    return any(node.primitive in (recomputed, barrier) for node in body.walk())


def _plus(a: Value | None, b: Value | None) -> Value | None:
    return a + b if a and b else a or b


def _custom_gradient(step: Application, *cotangents: Value | None) -> list[Value | None]:
    graph, rule, ruled, results = (step.params[k] for k in ("graph", "rule", "ruled", "results"))

    def usual(given: Sequence[Value | None], needs: list[bool]) -> list[Value | None]:
        if not (any(given) and any(needs)):
            return [None] * len(needs)
        return pullback(lambda *xs: replay_quietly(graph, xs), step.inputs, needs)[1](given)

    # The rule says nothing of what the function takes from a closure, or of what it writes.
    captured = [needed and at not in ruled for at, needed in enumerate(step.needs)]
    totals = usual([*cotangents[:results], *[None] * len(cotangents[results:])], captured)
    of_writes = usual([*[None] * results, *cotangents[results:]], list(step.needs))
    totals = list(map(_plus, totals, of_writes))
    if any(cotangents[:results]) and any(step.needs[at] for at in ruled):
        if isinstance(rule, str):
            raise TraceError(rule)
        given = map(or_zeros, cotangents[:results], step.outputs)
        for at, cotangent in zip(ruled, replay(rule, [*given, *step.inputs])):
            totals[at] = _plus(totals[at], cotangent)
    return totals


def _batch_custom(
    size: Dim,
    inputs: Sequence[Value],
    batched: Sequence[bool],
    graph: Graph,
    rule: Graph | str,
    ruled: tuple[int, ...],
    results: int,
) -> list[Flagged]:
    graph, flags = batch_graph(graph, size, batched, [True] * len(graph.outputs))
    if isinstance(rule, Graph):
        rows, _ = batch_graph(rule, size, [True] * results + list(batched), [True] * len(ruled))

        def summed(*values: Value) -> list[Value]:
            pairs = zip(ruled, replay(rows, values))
            return [g if batched[at] else reduce_sum(g, axes=(0,)) for at, g in pairs]

        rule = build(summed, [var.type for var in rows.inputs])
    outputs = custom_call.bind(*inputs, graph=graph, rule=rule, ruled=ruled, results=results)
    return list(zip(outputs, flags))


# The outputs of `graph`, of which the first `results` are the function's and the rest are writes.
# `rule` goes from (*their cotangents, *operands) to the cotangents of the operands at `ruled`, or
# is the reason that it could not be traced.
custom_call = Composite("custom_vjp", call_graph, _custom_gradient, _batch_custom, output_types)
