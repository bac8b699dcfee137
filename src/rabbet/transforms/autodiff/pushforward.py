"""Forward mode, as the transpose of the backward pass, which is linear."""

from collections.abc import Sequence

from rabbet.arrays.tracing import trace_call
from rabbet.base.dtypes import INEXACT
from rabbet.base.errors import TraceError
from rabbet.graph.interpreter import replay_quietly
from rabbet.graph.nodes import Graph
from rabbet.graph.values import Type, Value
from rabbet.primitives.shapes import full_like
from rabbet.primitives.tape import Tape, or_zeros, pullback, transposing


def backward_graph(
    name: str, tape: Tape, outputs: Sequence[Value], inputs: Sequence[Value]
) -> tuple[Graph, list[Value]]:
    """A graph from (*the outputs' cotangents, *saved) to the inputs' cotangents, and `saved`."""

    def body(*cotangents: Value) -> list[Value]:
        return list(map(or_zeros, tape.backward(outputs, cotangents, keep=True), inputs))

    traced = trace_call(name, body, [Type(y.dtype, y.shape) for y in outputs])
    if traced.written or traced.bindings:
        raise TraceError(
            f"{name}: a custom_vjp's backward rule writes to an array or draws numbers"
        )
    return traced.graph, traced.read_captured()


def pushforward(
    tape: Tape, outputs: Sequence[Value], inputs: Sequence[Value], tangents: Sequence[Value | None]
) -> list[Value | None]:
    """The outputs' tangents, from one for each of the tape's sources. None stands for zero."""
    varying = [y for y in outputs if y.dtype in INEXACT]
    with transposing(True):
        graph, saved = backward_graph("jvp", tape, varying, inputs)
    # A linear map has one derivative everywhere, so zeros will do.
    zeros = [full_like(y, 0) for y in varying]
    with transposing(False):
        _, push = pullback(lambda *cotangents: replay_quietly(graph, [*cotangents, *saved]), zeros)
        found = iter(push(tangents))
    return [next(found) if y.dtype in INEXACT else None for y in outputs]
