"""Trading memory for time: a function whose intermediate values the backward pass recomputes."""

from collections.abc import Callable, Sequence
from typing import Any

from rabbet.arrays.claims import exclusively
from rabbet.arrays.handle import Handle, read
from rabbet.base import trees
from rabbet.base.arguments import as_ints
from rabbet.base.sizes import Dim
from rabbet.graph.builder import thread
from rabbet.graph.nodes import Application, Graph
from rabbet.graph.values import Value
from rabbet.primitives.barrier import barrier
from rabbet.primitives.batched_graphs import Flagged, batch_graph
from rabbet.primitives.composite import Composite
from rabbet.transforms.autodiff.tape import pullback
from rabbet.transforms.leaves import check_callable, flatten_whole, fresh, named_like
from rabbet.transforms.replaying import call_graph, output_types, replay_quietly, trace_call


def _gradient(step: Application, *cotangents: Value | None) -> list[Value | None]:
    # With the cotangents behind the barrier too, the recomputation cannot be moved earlier.
    held = barrier.bind(*step.inputs, *filter(None, cotangents))
    inputs, rest = held[: len(step.inputs)], iter(held[len(step.inputs) :])
    graph = step.params["graph"]
    wanted = [var for var, cotangent in zip(graph.outputs, cotangents) if cotangent]
    graph = graph.pruned(wanted, effects=False)
    _, pull = pullback(lambda *values: replay_quietly(graph, values), inputs, step.needs)
    return pull(list(rest))


def _batch(
    size: Dim, inputs: Sequence[Value], batched: Sequence[bool], graph: Graph
) -> list[Flagged]:
    graph, flags = batch_graph(graph, size, batched)
    return list(zip(recomputed.bind(*inputs, graph=graph), flags))


# The results of `graph`. Random state is among the operands, so a second run draws the same.
recomputed = Composite("checkpoint", call_graph, _gradient, _batch, output_types)


def checkpoint(fun: Callable[..., Any], *, static_argnums: Any = ()) -> Callable[..., Any]:
    """The same function, whose gradient runs it again in place of keeping its intermediate values.

    The second run gets the same random draws, and does not repeat writes or prints. Whatever is
    not a Rabbet array reaches `fun` as it is, so `static_argnums` is never needed.

    >>> block = rb.checkpoint(lambda h: rb.tanh(h @ w))
    """
    check_callable("checkpoint", fun)
    as_ints(static_argnums, "static_argnums")

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        if thread.trace is None and not thread.tapes:
            return fun(*args, **kwargs)
        found: list[Any] = []

        def body() -> list[Value]:
            found.extend(flatten_whole(fun(*args, **kwargs)))
            return [read(leaf) for leaf in found[0] if isinstance(leaf, Handle)]

        traced = trace_call("checkpoint", body, [], (args, kwargs))

        def run() -> Sequence[Value]:
            return traced.write_back(recomputed.bind(*traced.read_captured(), graph=traced.graph))

        results = map(fresh, exclusively(traced.written, run))
        leaves = [next(results) if isinstance(leaf, Handle) else leaf for leaf in found[0]]
        return trees.unflatten(found[1], leaves)

    return named_like(fun, checkpointed)
