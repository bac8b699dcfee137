"""Tracing a function of arrays into a graph, along with the state that it reads and writes."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from rabbet.arrays.bindings import assign, made_in, take_bindings
from rabbet.arrays.handle import Handle, read, write
from rabbet.graph.builder import Binding, Trace, level, thread
from rabbet.graph.nodes import Graph
from rabbet.graph.values import Type, Value, Var
from rabbet.primitives.shapes import identity


@dataclass(frozen=True)
class Traced:
    """A graph from (*arguments, *captured) to (*results, *kept, *new values of written)."""

    graph: Graph
    captured: tuple[Handle | Var, ...]
    written: tuple[Handle, ...]  # each is among the captured too
    bindings: list[Binding]  # the attributes that the function assigned
    kept: list[Handle]  # the arrays that it made and left in those, or in its arguments

    def read_captured(self) -> list[Value]:
        """The graph's trailing operands, at the caller's level."""
        return [read(thing) if isinstance(thing, Handle) else thing for thing in self.captured]

    def write_back(self, outputs: Sequence[Value]) -> Sequence[Value]:
        """Do at the caller's level what the function did to state, and return its results."""
        count = len(outputs) - len(self.kept) - len(self.written)
        for handle, value in zip(self.kept, outputs[count:]):
            handle._value = identity(value, weak=value.type.weak)
        for handle, value in zip(self.written, outputs[count + len(self.kept) :]):
            write(handle, value)
        assign(self.bindings)
        return outputs[:count]


def trace(
    kind: str, function: Callable[..., Iterable[Value]], types: Iterable[Type], arguments: Any = ()
) -> Traced:
    """Trace a function of values, whose body may use any array. Nothing outside changes.

    `arguments` has the caller's containers, if the function can put arrays into any.
    """
    builder = Trace(kind)
    inputs = [builder.input(type) for type in types]
    with level(builder):
        outputs = [builder.lift(value) for value in function(*inputs)]
        bindings = take_bindings(builder)
        kept = made_in(builder, [arguments, *(binding.value for binding in bindings)])
        outputs += [handle._value for handle in kept]
    captures: list[Any] = list(builder.captures.values())
    writes: list[Any] = list(builder.writes.values())
    graph = Graph(
        (*inputs, *(var for _, var in captures)),
        tuple(builder.nodes),
        (*outputs, *(var for _, var in writes)),
    )
    # A leaked Var still refers to its trace, and must not keep the captured data alive.
    builder.nodes, builder.captures, builder.writes, builder.outside = [], {}, {}, {}
    builder.stand_in = None
    captured, written = (tuple(thing for thing, _ in pairs) for pairs in (captures, writes))
    return Traced(graph.pruned(), captured, written, bindings, kept)


def trace_call(
    kind: str, function: Callable[..., Iterable[Value]], types: Iterable[Type], arguments: Any = ()
) -> Traced:
    """Trace a function whose graph will run once, at once. Eagerly it can see captured data."""

    def body(*inputs: Value) -> Iterable[Value]:
        assert thread.trace is not None
        thread.trace.immediate = thread.trace.parent is None
        return function(*inputs)

    return trace(kind, body, types, arguments)
