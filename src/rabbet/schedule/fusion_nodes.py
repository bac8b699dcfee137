"""The units that fusion joins: one for each store of a materialised value, and their order."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from rabbet.base import dtypes
from rabbet.base.sizes import Dim, Shape
from rabbet.graph.nodes import Node
from rabbet.graph.values import Var
from rabbet.primitives import shapes
from rabbet.primitives.barrier import barrier
from rabbet.primitives.costs import VIEWS
from rabbet.primitives.indexing import gather
from rabbet.schedule.assignment import Alias, Operand, unreshaped
from rabbet.schedule.buffers import StridedView
from rabbet.schedule.carries import carried
from rabbet.schedule.kinds import Kind, side_results
from rabbet.schedule.materialization import Materialization, StridedRead, strided_reads

# Whether each point reads only the same point of a value, so that one loop can make and read it.
Pointwise = bool


class Window(NamedTuple):
    starts: Shape
    steps: Shape


@dataclass(eq=False)
class FusionNode:
    """Does `node`, or a part of it, along with the `inlined` nodes that lead to its operands."""

    kind: Kind
    node: Node
    targets: tuple[Var, ...] = ()
    copied: Var | None = None  # what a map stores, if not its node's result
    window: Window | None = None  # where in its target, if not all over
    operands: list[Operand] = field(default_factory=list)
    reads: dict[Var, Pointwise] = field(default_factory=dict)
    needs: dict["FusionNode", Pointwise] = field(default_factory=dict)  # those that come first
    inlined: dict[Node, None] = field(default_factory=dict)

    @property
    def value(self) -> Var:
        return self.copied or self.targets[0]


class Overwrite(NamedTuple):
    """`update` changes a result, which `copy` first fills from `source` unless the two alias."""

    source: Var
    copy: FusionNode
    update: FusionNode


def _starts(concat: Node) -> Iterable[Dim]:
    return accumulate((var.shape[concat.params["axis"]] for var in concat.inputs), initial=0)


class FusionGraph:
    """`nodes` are in an order that they can run in."""

    def __init__(self, decided: Materialization) -> None:
        graph, kinds, self._operands = decided.graph, decided.kinds, decided.operands
        self.device, self.buffers = decided.device, decided.buffers
        self.nodes: list[FusionNode] = []
        self.writers: dict[Var, list[FusionNode]] = {}
        self.readers: dict[Var, list[FusionNode]] = {}
        self.tables: dict[Node, Operand] = {}  # what each gather picks from
        self.overwrites: list[Overwrite] = []
        self._housed: set[tuple[Node, int]] = set()  # the parts that are made inside their concat
        for node in reversed(graph.nodes):
            if kinds[node] is Kind.CONCAT:
                self._house_parts(node, graph.outputs)
        effects: list[FusionNode] = []
        for node, kind in kinds.items():
            made = self._lower(node, kind)
            if made and (node.ordered or node.checks):
                made.needs.update(dict.fromkeys(effects[-1:], False))
                effects.append(made)

    def _house_parts(self, concat: Node, outputs: Sequence[Var]) -> None:
        (result,), axis = concat.outputs, concat.params["axis"]
        for number, (var, start) in enumerate(zip(concat.inputs, _starts(concat))):
            part = partial(StridedView.part, axis=axis, start=start, count=var.shape[axis])
            alone = concat.inputs.count(var) == 1 and unreshaped(var) not in outputs
            if alone and self.buffers.can_move(var, part(self.buffers.provisional(result))):
                self.buffers.move(var, Alias(result, part))
                self._housed.add((concat, number))

    def _lower(self, node: Node, kind: Kind) -> FusionNode | None:
        """Add what a graph's node needs, and give the fusion node that has its effect, if any."""
        if kind is Kind.MAP:
            if node.primitive is gather:
                self.tables[node] = self._operand(StridedRead(node.inputs[0], False))
            stored = node.outputs[0] in self.buffers.materialized
            if stored and node.primitive is not shapes.constant:
                self.add(FusionNode(kind, node, node.outputs))
            return None
        if kind is Kind.CONCAT:
            self._concat(node)
            return None
        if kind in (Kind.REDUCE, Kind.CUMULATIVE, Kind.CHECK):
            return self.add(FusionNode(kind, node, node.outputs), node.inputs)
        updates = kind in (Kind.UPDATE, Kind.SCATTER)
        made = FusionNode(kind, node, node.outputs, inlined={node: None})
        for operand, result in ({0: 0} if updates else carried(node)).items():
            copy = self._copy(node, node.inputs[operand], node.outputs[result])
            made.needs[copy] = False
            self.overwrites.append(Overwrite(node.inputs[operand], copy, made))
        if kind is Kind.UPDATE:
            made.kind, made.copied = Kind.MAP, node.inputs[1]
            made.window = Window(node.params["starts"], node.params["steps"])
        made.operands = list(map(self._operand, strided_reads(node, kind, self.device)))
        return self.add(made, node.inputs[1:] if updates else ())

    def _concat(self, node: Node) -> None:
        (result,), axis = node.outputs, node.params["axis"]
        for number, (var, start) in enumerate(zip(node.inputs, _starts(node))):
            if (node, number) in self._housed:
                self.add(FusionNode(Kind.NONE, node, (result,), reads={unreshaped(var): False}))
            else:
                window = Window(shapes.resized((0,) * var.ndim, axis, start), (1,) * var.ndim)
                self.add(FusionNode(Kind.MAP, node, (result,), var, window), (var,))

    def _operand(self, read: StridedRead) -> Operand:
        operand = self._operands[read]
        if operand is None:
            operand = self._operands[read] = Operand(self.duplicate(read.var))
            self.buffers.dense.add(operand.root)
        return operand

    def duplicate(self, var: Var) -> Var:
        """A materialised value of its own that equals `var`."""
        node = Node(shapes.copy, (var,), {}, [var.type], var.node.source if var.node else None)
        self.buffers.materialized.update(node.outputs)
        return self._copy(node, var, node.outputs[0]).targets[0]

    def barrier(self, after: Sequence[FusionNode]) -> FusionNode:
        needs = dict.fromkeys(after, False)
        return self.add(FusionNode(Kind.NONE, Node(barrier, (), {}, []), needs=needs))

    def _copy(self, node: Node, var: Var, result: Var) -> FusionNode:
        if var.dtype not in dtypes.COMPLEX:
            return self.add(FusionNode(Kind.MAP, node, (result,), var), (var,))
        # Loops have no complex numbers, so the host copies them, and does any reshape on the way.
        operand = self.buffers.operand(var, False)
        if operand is None:
            assert var.node
            operand = Operand(self.duplicate(var.node.inputs[0]), (var.node,))
            self.buffers.dense.add(operand.root)
        copy = Node(shapes.copy, (var,), {}, [var.type])
        return self.add(FusionNode(Kind.CALL, copy, (result,), operands=[operand]))

    def add(self, made: FusionNode, computed: Sequence[Var] = ()) -> FusionNode:
        """Append a node that computes these values at each of its points."""
        made.reads.update({operand.root: False for operand in made.operands})
        pending = [(var, made.kind in (Kind.MAP, Kind.REDUCE)) for var in computed]
        if made.kind is Kind.MAP and not made.copied:
            pending = self._inline(made.node, True, made)
        elif made.kind not in (Kind.MAP, Kind.NONE):
            made.inlined[made.node] = None
        seen = set()
        while pending:
            var, pointwise = item = pending.pop()
            if var in self.buffers.materialized:
                made.reads[var] = pointwise and made.reads.get(var, True)
            elif item not in seen and var.node:
                seen.add(item)
                pending += self._inline(var.node, pointwise, made)
        for var, pointwise in made.reads.items():
            self.readers.setdefault(var, []).append(made)
            for writer in self.writers.get(var, ()):
                whole = writer.window is None and len(self.writers[var]) == 1
                whole &= writer.kind is not Kind.PRODUCT or var not in side_results(writer.node)
                made.needs[writer] = pointwise and whole and made.needs.get(writer, True)
        for var in made.targets:
            self.writers.setdefault(var, []).append(made)
        self.nodes.append(made)
        return made

    def _inline(self, node: Node, pointwise: bool, into: FusionNode) -> list[tuple[Var, Pointwise]]:
        """Gives the values that the node reads in turn."""
        into.inlined[node] = None
        if node.primitive is gather:
            into.reads[self.tables[node].root] = False
            return [(index, False) for index in node.inputs[1:]]
        moves = node.primitive in VIEWS and node.primitive is not shapes.reshape
        return [(var, pointwise and not moves) for var in node.inputs]
