"""Which values of a graph are materialised. Any other is computed wherever it is read.

A materialised value whose readers are all fused into its own kernel never reaches memory after all.
"""

from collections.abc import Mapping
from typing import NamedTuple

from rabbet.base import dtypes, machine
from rabbet.graph.nodes import Graph, Node
from rabbet.graph.subgraphs import behind
from rabbet.graph.values import Var
from rabbet.primitives import costs, shapes
from rabbet.primitives.control import cond
from rabbet.primitives.indexing import gather
from rabbet.schedule.assignment import Assignment, Operand, unreshaped
from rabbet.schedule.buffers import Storage
from rabbet.schedule.carries import carried
from rabbet.schedule.kinds import Capabilities, Kind, kind_of, side_results

_CHEAP = 2  # additions that are better done again than stored and loaded
_CHEAP_IF_LARGE = 4  # the same for a value that would not stay in a core's own caches
_LARGE = 1 << 18  # bytes
_ONCE = 1.01  # uses of each element; the shares of slices that tile a value may round past 1
_FEW_READS = 1.25  # for each element: one whole operand, and small ones such as a bias
_DEEPEST = 48  # expressions are built by recursion


class StridedRead(NamedTuple):
    """A kernel reads `var` from memory, as opposed to computing it at each of its points."""

    var: Var
    dense: bool


class _Inlined(NamedTuple):
    """What a value takes each time that it is computed where it is read."""

    additions: int  # for each element
    reads: int  # elements, from memory
    depth: int


class Materialization:
    """Fills `buffers.materialized`. `operands` has None for a strided read that needs a copy."""

    def __init__(self, graph: Graph, device: Capabilities, buffers: Assignment, fuse: bool) -> None:
        self.graph, self.device, self.buffers = graph, device, buffers
        self.kinds = {node: kind_of(node, device) for node in graph.nodes}
        self.operands: dict[StridedRead, Operand | None] = {}
        for node, kind in self.kinds.items():
            if node.primitive is shapes.constant:
                (var,) = node.outputs
                buffers.fixed[var] = Storage(var.type, "constant", node.params["value"]).whole()
                if var.shape or var.dtype in dtypes.COMPLEX:
                    buffers.materialized.add(var)
            elif kind is not Kind.MAP:
                buffers.materialized.update(node.outputs)
            if kind is Kind.CALL and device.operands_of(node):
                buffers.dense.update(node.outputs)
            elif kind is Kind.PRODUCT:
                buffers.dense.update(side_results(node))
            for read in strided_reads(node, kind, device):
                if read not in self.operands:
                    self.operands[read] = buffers.operand(*read)
        _materialize_maps(graph, self.kinds, buffers.materialized, fuse)


def strided_reads(node: Node, kind: Kind, device: Capabilities) -> list[StridedRead]:
    if kind is Kind.MAP and node.primitive is gather:
        return [StridedRead(node.inputs[0], False)]
    if kind is Kind.CONTROL:
        # A loop would pay for a transposition at every step.
        carries, loops = carried(node), node.primitive is not cond
        others = [var for n, var in enumerate(node.inputs) if n not in carries]
        return [StridedRead(var, loops and _is_small_transpose(var)) for var in others]
    if kind not in (Kind.PRODUCT, Kind.CALL):
        return []
    return [StridedRead(var, device.operands_of(node) == "dense") for var in node.inputs]


def _is_small_transpose(var: Var) -> bool:
    """Past the caches, memory's speed hides a transposition."""
    node = behind(var, (shapes.slice_, shapes.reshape)).node
    axes = node.params["axes"] if node and node.primitive is shapes.transpose else []
    return len(axes) > 1 and axes[-1] != len(axes) - 1 and costs.nbytes(var) <= machine.LAST_CACHE


def _materialize_maps(
    graph: Graph, kinds: Mapping[Node, Kind], materialized: set[Var], fuse: bool
) -> None:
    """Add what would otherwise be computed more than once, unless that is cheaper."""
    size = {var: max(1, costs.elements(var)) for var in graph.users}
    uses, outputs = _uses_per_element(graph, size), set(map(unreshaped, graph.outputs))
    updated = {
        unreshaped(node.inputs[n])
        for node, kind in kinds.items()
        for n in ([0] if kind in (Kind.UPDATE, Kind.SCATTER) else carried(node))
    }
    inlined: dict[Var, _Inlined] = {}
    for node, kind in kinds.items():
        if kind is not Kind.MAP or (var := node.outputs[0]) in materialized:
            continue
        operands = [inlined.get(x, _Inlined(0, size[x], 0)) for x in dict.fromkeys(node.inputs)]
        own_cost = node.primitive.cost.each
        whole = _Inlined(
            additions=own_cost + sum(x.additions for x in operands),
            reads=sum(min(x.reads, size[var]) for x in operands),
            depth=1 + max([x.depth for x in operands], default=0),
        )
        cheap = _CHEAP_IF_LARGE if costs.nbytes(var) > _LARGE else _CHEAP
        dear = whole.additions > cheap or whole.reads > _FEW_READS * size[var]
        repeated = uses[var] > _ONCE and dear
        worth_storing = own_cost > 0 and (repeated or not fuse or var in outputs)
        # Part of an array that is about to change is read first, so it can change in place.
        picks = node.primitive in (gather, shapes.slice_)
        read_early = picks and unreshaped(node.inputs[0]) in updated
        storable = var.dtype not in dtypes.COMPLEX and node.inputs
        if storable and (worth_storing or read_early or whole.depth > _DEEPEST):
            materialized.add(var)
        else:
            inlined[var] = whole


def _uses_per_element(graph: Graph, size: dict[Var, int]) -> dict[Var, float]:
    """How often an element is read on average: more under a broadcast, less under a slice."""
    uses = dict.fromkeys(graph.users, 0.0)
    for var in graph.outputs:
        uses[var] += 1
    for node in reversed(graph.nodes):
        view = node.outputs[0] if node.primitive in costs.VIEWS else None
        for var in node.inputs:
            uses[var] += uses[view] * size[view] / size[var] if view else 1
    return uses
