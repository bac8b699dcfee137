"""Tracing a function of arrays into a graph, along with the state that it reads and writes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rabbet.array.handle import Handle, read, write
from rabbet.graph.builder import Trace, level
from rabbet.graph.nodes import Graph
from rabbet.graph.values import Type, Value, Var


@dataclass(frozen=True)
class Traced:
    """A graph from (*arguments, *captured) to (*results, *new values of written)."""

    graph: Graph
    captured: tuple[Handle | Var, ...]
    written: tuple[Handle, ...]  # each is among the captured too

    def read_captured(self) -> list[Value]:
        """The graph's trailing operands, at the caller's level."""
        return [read(thing) if isinstance(thing, Handle) else thing for thing in self.captured]

    def write_back(self, outputs: Sequence[Value]) -> Sequence[Value]:
        """Give the written handles their new values, and return the results before them."""
        count = len(outputs) - len(self.written)
        for handle, value in zip(self.written, outputs[count:]):
            write(handle, value)
        return outputs[:count]


def trace(kind: str, function: Callable[..., Iterable[Value]], types: Iterable[Type]) -> Traced:
    """Trace a function of values, whose body may use any array. Nothing outside changes."""
    builder = Trace(kind)
    inputs = [builder.input(type) for type in types]
    with level(builder):
        outputs = [builder.lift(value) for value in function(*inputs)]
    captures: list[Any] = list(builder.captures.values())
    writes: list[Any] = list(builder.writes.values())
    graph = Graph(
        (*inputs, *(var for _, var in captures)),
        tuple(builder.nodes),
        (*outputs, *(var for _, var in writes)),
    )
    # A leaked Var still refers to its trace, and must not keep the captured data alive.
    builder.nodes, builder.captures, builder.writes, builder.outside = [], {}, {}, {}
    captured, written = (tuple(thing for thing, _ in pairs) for pairs in (captures, writes))
    return Traced(graph.pruned(), captured, written)
