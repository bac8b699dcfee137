"""Leaving in each loop only the work that has to wait for the step before."""

from collections.abc import Sequence

from rabbet.graph.builder import bind
from rabbet.graph.interpreter import rebuilt
from rabbet.graph.nodes import Graph, Node
from rabbet.graph.values import Value
from rabbet.passes.hoisting.invariants import while_without_invariants
from rabbet.passes.hoisting.layouts import with_long_rows
from rabbet.passes.hoisting.merging import merge_repeats
from rabbet.passes.hoisting.motion import rearranged
from rabbet.passes.hoisting.pairing import paired
from rabbet.passes.hoisting.pruning import prune
from rabbet.transforms.control_gradients import saves_memory
from rabbet.transforms.control_primitives import CONTROL, Loop, Scan, cond, scan, while_
from rabbet.transforms.subgraphs import has_control, map_graphs


def hoist(graph: Graph) -> Graph:
    """The same function, with repeated scans merged, dead parts of loops and branches gone, and
    work moved out of loops where that pays. Equal work should have been merged before.
    """
    if not has_control(graph):
        return graph
    return paired(_laid_out(prune(_moved(prune(merge_repeats(graph))))))


def _laid_out(graph: Graph) -> Graph:
    def apply(node: Node, operands: tuple[Value, ...]) -> Sequence[Value] | None:
        if node.primitive is not scan:
            return None
        return with_long_rows(Scan.of(Loop.of(**node.params), operands))

    return rebuilt(graph, apply)


def _moved(graph: Graph) -> Graph:
    if not has_control(graph):
        return graph
    # Only a backward loop still shows its checkpoints, so it speaks for the forward one too.
    loops = [node.params for node in graph.nodes if node.primitive is scan]
    frugal = {params["length"] for params in loops if saves_memory(params["body"])}

    def apply(node: Node, operands: tuple[Value, ...]) -> Sequence[Value] | None:
        if node.primitive not in CONTROL:
            return None
        params = map_graphs(node.params, _moved)
        if node.primitive is while_:
            return while_without_invariants(operands, **params)
        if node.primitive is cond:
            return bind(cond, operands, params)
        return rearranged(Scan.of(Loop.of(**params), operands), params["length"] in frugal)

    return rebuilt(graph, apply)
