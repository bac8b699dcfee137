"""Trading memory for time: a function whose intermediate values the backward pass recomputes."""

from collections.abc import Callable, Sequence
from typing import Any

from rabbet.arrays.claims import exclusively
from rabbet.arrays.handle import Handle, read
from rabbet.arrays.tracing import trace_call
from rabbet.base import trees
from rabbet.base.arguments import as_ints
from rabbet.graph.builder import thread
from rabbet.graph.values import Value
from rabbet.primitives.calls import recomputed
from rabbet.transforms.leaves import check_callable, flatten_whole, fresh, named_like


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
