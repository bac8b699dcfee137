"""Fusion: which fusion nodes share a kernel."""

import itertools
from dataclasses import dataclass, field

from rabbet.schedule.buffers import split_by
from rabbet.schedule.fusion_nodes import FusionGraph, FusionNode
from rabbet.schedule.kinds import Kind
from rabbet.schedule.order import Order
from rabbet.schedule.steps import Axis

_MOST_NODES = 256  # beyond this a kernel spills registers and compiles slowly
_FARTHEST = 1000  # steps between two kernels; it keeps fusion linear in the size of the graph
_NEIGHBOURS = 24  # the same for kernels that only share an operand, whose results would wait
_SIBLINGS = 3  # earlier readers of a value that each reader tries to join


@dataclass(eq=False)
class Group:
    """The nodes of one kernel. Those in `outer` run once for each reduced result."""

    kind: Kind
    nodes: list[FusionNode]
    domain: list[Axis]  # of its loop
    outer: set[FusionNode] = field(default_factory=set)


class Groups:
    """Every fusion node's group, and the order between the groups."""

    def __init__(self, graph: FusionGraph) -> None:
        self.graph = graph
        self.of: dict[FusionNode, Group] = {}
        self.order: Order[Group] = Order()
        self.catch_up()

    def catch_up(self) -> None:
        """Give a group to each node that has been added."""
        for node in self.graph.nodes[len(self.of) :]:
            self.of[node] = _alone(node)
            self.order.append(self.of[node], [self.of[other] for other in node.needs])

    def fuse(self) -> None:
        # Vertically: a consumer with each producer that it reads point by point.
        for node in self.graph.nodes:
            for producer, pointwise in reversed(node.needs.items()):
                if pointwise:
                    self._merge(producer, node, _FARTHEST)
        # Horizontally: the readers of one value, and then its writers.
        readers = [[n for n in nodes if n.reads[var]] for var, nodes in self.graph.readers.items()]
        for siblings in [*readers, *self.graph.writers.values()]:
            for n, node in enumerate(siblings):
                for other in siblings[max(0, n - _SIBLINGS) : n]:
                    if Kind.PRODUCT not in (self.of[node].kind, self.of[other].kind):
                        self._merge(other, node, _NEIGHBOURS)
        # Scalars, whether or not they are related.
        scalars = [g.nodes[0] for g in self.order.sorted() if g.kind is Kind.MAP and not g.domain]
        for first, second in itertools.pairwise(scalars):
            self._merge(first, second, _FARTHEST)

    def _merge(self, first: FusionNode, second: FusionNode, farthest: int) -> None:
        main, other = self.of[first], self.of[second]
        if main.kind is Kind.MAP:
            main, other = other, main
        near = abs(self.order.position[main] - self.order.position[other]) <= farthest
        fused = _fused(main, other) if near and main is not other else None
        if fused and self.order.merge(main, other):
            main.nodes, main.domain, main.outer = fused.nodes, fused.domain, fused.outer
            self.of.update(dict.fromkeys(other.nodes, main))


def _alone(made: FusionNode) -> Group:
    domain = []
    if made.kind is Kind.REDUCE:
        sizes, axes = made.node.inputs[0].shape, made.node.params["axes"]
        domain = [Axis(size, "reduced" if n in axes else "free") for n, size in enumerate(sizes)]
    elif made.kind in (Kind.MAP, Kind.PRODUCT):
        domain = [Axis(size) for size in made.value.shape]
    domain = [axis for axis in domain if axis.size != 1 or made.kind is Kind.PRODUCT]
    return Group(Kind.NONE if Axis(0) in domain else made.kind, [made], domain)


def _fused(main: Group, other: Group) -> Group | None:
    """A map joins a map, a reduction or a product. A reduction joins one over the same axes."""
    nodes, outer = main.nodes + other.nodes, main.outer | other.outer
    if other.kind is Kind.MAP and main.kind in (Kind.MAP, Kind.REDUCE, Kind.PRODUCT):
        domain = _refined(main.domain, other.domain)
        if domain is None and main.kind is Kind.REDUCE:
            domain, outer = _refined(main.domain, other.domain, True), outer | set(other.nodes)
    elif main.kind is other.kind is Kind.REDUCE:
        domain = _refined(main.domain, other.domain)
        if domain != _refined(other.domain, main.domain):
            return None
    else:
        return None
    if domain is None or len({each for node in nodes for each in node.inlined}) > _MOST_NODES:
        return None
    if main.kind is Kind.PRODUCT:
        if main.domain[-1].size != 1 and domain[-1] != main.domain[-1]:
            return None  # the columns are what it computes in vectors
        domain = main.domain
    return Group(main.kind, nodes, domain, outer) if _meet_pointwise(nodes, outer) else None


def _refined(domain: list[Axis], other: list[Axis], only_free: bool = False) -> list[Axis] | None:
    """`domain` with its axes, or its free ones, split wherever those of `other` end."""
    chosen = [n for n, axis in enumerate(domain) if axis.role == "free" or not only_free]
    factors = split_by([domain[n].size for n in chosen], [axis.size for axis in other])
    if factors is None:
        return None
    parts = dict(zip(chosen, factors))
    return [Axis(f, a.role) for n, a in enumerate(domain) for f in parts.get(n, [a.size])]


def _meet_pointwise(nodes: list[FusionNode], outer: set[FusionNode]) -> bool:
    """Whether each value that passes between the nodes does so at one point of one loop."""
    among = set(nodes)
    return all(
        pointwise and (producer in outer or producer.kind is Kind.REDUCE) == (node in outer)
        for node in nodes
        for producer, pointwise in node.needs.items()
        if producer in among
    )
