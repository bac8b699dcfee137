"""Joining members into kernels: a producer with its consumers, and then readers of one value."""

import itertools
from dataclasses import dataclass, field

from rabbet.base.sizes import Dim
from rabbet.schedule.buffers import split_by
from rabbet.schedule.materialization import Member, Members
from rabbet.schedule.order import Order

_MOST_NODES = 256  # beyond this a kernel spills registers and compiles slowly
_FARTHEST = 1000  # steps between two kernels; it keeps fusion linear in the size of the graph
_NEIGHBOURS = 24  # the same for kernels that only share an operand, whose results would wait

Domain = list[tuple[Dim, bool]]  # each axis's size, and whether it is reduced


@dataclass(eq=False)
class Group:
    """Members that one kernel runs. Those in `outer` run once for each reduced result."""

    kind: str
    members: list[Member]
    domain: Domain
    outer: set[Member] = field(default_factory=set)


def _alone(member: Member) -> Group:
    domain: Domain = []
    if member.kind == "map":
        domain = [(size, False) for size in member.value.shape if size != 1]
    elif member.kind == "reduce":
        sizes, axes = member.node.inputs[0].shape, member.node.params["axes"]
        domain = [(size, axis in axes) for axis, size in enumerate(sizes) if size != 1]
    elif member.kind == "matmul":
        domain = [(size, False) for size in member.targets[0].shape]
    empty = any(size == 0 and not reduced for size, reduced in domain)
    return Group("none" if empty else member.kind, [member], domain)


def _refined(domain: Domain, other: Domain, only_free: bool = False) -> Domain | None:
    """`domain` with its axes, or its free ones, split wherever those of `other` end."""
    chosen = [n for n, (_, reduced) in enumerate(domain) if not (only_free and reduced)]
    factors = split_by([domain[n][0] for n in chosen], [size for size, _ in other])
    if factors is None:
        return None
    parts = dict(zip(chosen, factors))
    return [(f, reduced) for n, (size, reduced) in enumerate(domain) for f in parts.get(n, [size])]


class Groups:
    """Every member's group, and the order between the groups."""

    def __init__(self, members: Members) -> None:
        self.members = members
        self.of: dict[Member, Group] = {}
        self.order: Order[Group] = Order()
        self.catch_up()

    def catch_up(self) -> None:
        """Give a group to each member that has been added."""
        for member in self.members.all[len(self.of) :]:
            self.of[member] = _alone(member)
            self.order.append(self.of[member], [self.of[other] for other in member.needs])

    def fuse(self) -> None:
        for member in self.members.all:
            for producer, soft in reversed(member.needs.items()):
                if soft:
                    self._merge(producer, member, _FARTHEST)
        siblings = [
            [member for member in readers if member.reads[var]]
            for var, readers in self.members.readers.items()
        ]
        siblings += self.members.writers.values()
        for members in siblings:
            for n, member in enumerate(members):
                for other in members[max(0, n - 3) : n]:
                    if "matmul" not in (self.of[member].kind, self.of[other].kind):
                        self._merge(other, member, _NEIGHBOURS)
        scalars = [g for g in self.order.sorted() if g.kind == "map" and not g.domain]
        for first, second in itertools.pairwise([group.members[0] for group in scalars]):
            self._merge(first, second, _FARTHEST)

    def _merge(self, first: Member, second: Member, farthest: int) -> None:
        main, other = self.of[first], self.of[second]
        if main.kind == "map":
            main, other = other, main
        kinds = main.kind, other.kind
        if main is other or main.kind not in ("map", "reduce", "matmul"):
            return
        if other.kind != "map" and kinds != ("reduce", "reduce"):
            return
        if abs(self.order.position[main] - self.order.position[other]) > farthest:
            return
        together = main.members + other.members
        if len({node for member in together for node in member.inlined}) > _MOST_NODES:
            return
        domain, outer = _refined(main.domain, other.domain), main.outer | other.outer
        if kinds == ("reduce", "reduce") and domain != _refined(other.domain, main.domain):
            return
        if domain is None and kinds == ("reduce", "map"):
            domain, outer = _refined(main.domain, other.domain, True), outer | set(other.members)
        if domain is None or not _can_share(together, outer):
            return
        if main.kind == "matmul":
            if main.domain[-1][0] != 1 and domain[-1] != main.domain[-1]:
                return  # the columns are what it computes in vectors
            domain = main.domain
        if self.order.merge(main, other):
            main.members, main.domain, main.outer = together, domain, outer
            self.of.update(dict.fromkeys(other.members, main))


def _can_share(members: list[Member], outer: set[Member]) -> bool:
    """Whether each value that passes between the members does so at one point of one loop."""
    among = set(members)
    for member in members:
        for producer, soft in member.needs.items():
            if producer in among:
                late = producer in outer or producer.kind == "reduce"
                if not soft or late != (member in outer):
                    return False
    return True
