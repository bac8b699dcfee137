"""State on the host that a device's program advances: a generator's key, a schedule's step.

To read its new value back, a call would wait for the device. So the host computes that as well.
"""

from typing import NamedTuple

from rabbet.base import dtypes
from rabbet.graph.interpreter import size_names
from rabbet.graph.nodes import Graph, Node
from rabbet.jit.programs import Shared, compiled
from rabbet.jit.staging import Staged
from rabbet.primitives import shapes
from rabbet.primitives.costs import VIEWS
from rabbet.primitives.pointwise import Elementwise


class HostUpdate(NamedTuple):
    """A program for the CPU, from some inputs of a staged function to one of its outputs."""

    shared: Shared
    inputs: list[int]


def _is_exact(node: Node) -> bool:
    """Floats may round differently on the host, and then disagree with what the device used."""
    primitive = node.primitive
    simple = isinstance(primitive, Elementwise) or primitive in (*VIEWS, shapes.constant)
    return simple and all(var.dtype not in dtypes.INEXACT for var in node.inputs)


def host_updates(staged: Staged) -> dict[int, HostUpdate]:
    """By output, for the host's state that follows from what the host has."""
    graph, updates = staged.graph, {}
    for output, written in staged.writes.items():
        if staged.device == "cpu" or staged.slots[written].device != "cpu":
            continue
        needed = graph.pruned([graph.outputs[output]], effects=False)
        used = {*needed.outputs, *(var for node in needed.nodes for var in node.inputs)}
        inputs = [n for n, var in enumerate(graph.inputs) if var in used]
        own = Graph(tuple(graph.inputs[n] for n in inputs), needed.nodes, needed.outputs)
        at_hand = all(staged.slots[n].device == "cpu" for n in inputs)
        if at_hand and all(map(_is_exact, own.nodes)) and not size_names(own):
            updates[output] = HostUpdate(compiled(own, {}, "cpu", "the host's state"), inputs)
    return updates
