"""Which values of a graph are kept in memory, and the units of work that put them there.

Any other value is computed where it is read. Fusion then joins members into kernels, and a kept
value whose readers all end up in its own kernel never reaches memory after all.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from rabbet.base import dtypes
from rabbet.base.sizes import Dim, Shape, estimate
from rabbet.graph.nodes import Graph, Node
from rabbet.graph.values import Var
from rabbet.primitives import shapes
from rabbet.primitives.blocks import blocks
from rabbet.primitives.checks import require
from rabbet.primitives.control import cond, scan, while_
from rabbet.primitives.costs import SOURCES
from rabbet.primitives.indexing import check_index, gather, scatter
from rabbet.primitives.matmul import matmul
from rabbet.primitives.pointwise import Elementwise
from rabbet.primitives.reductions import Cumulative, Reduction
from rabbet.schedule.buffers import VIEWS, Storage, StridedView
from rabbet.schedule.carries import carried

_KINDS = {shapes.concat: "concat", shapes.update_slice: "update", scatter: "scatter"}
_KINDS |= {matmul: "matmul", check_index: "check", require: "check"}
_CHEAP = 2  # additions that are better done again than stored and loaded
_GATHER = 4  # additions that picking one element costs
_ONCE = 1.01  # uses of each element; the shares of slices that tile a value may round past 1
_FEW_READS = 1.25  # for each element: one whole operand, and small ones such as a bias
_DEEPEST = 48  # expressions are built by recursion

_LARGEST_TURNED = 32 << 20  # bytes; past the caches, memory's speed hides a transposition


class Capabilities(NamedTuple):
    """What planning must know about a back end."""

    computes: Callable[[Node], bool]  # whether its loops have this Elementwise node
    # For a node with a kernel of its own: "dense" or "strided", the operands that it takes. Its
    # results are dense. None where the host runs it.
    operands_of: Callable[[Node], str | None]
    spare_bytes: int = 0  # what a program's temporaries may take before they share memory


class Ref(NamedTuple):
    """An operand that is read through strides: views, outermost last, of a kept value."""

    root: Var
    views: tuple[Node, ...]

    def place(self, of_root: StridedView) -> Any:
        place: Any = of_root
        for view in self.views:
            place = place and place.viewed(view)
        return place


@dataclass(eq=False)
class Member:
    """kind: "map", which stores `value`, "reduce", "running", "scatter", "check", "matmul",
    "control", "call", or "none".
    """

    kind: str
    node: Any = None
    targets: tuple[Var, ...] = ()
    value: Any = None
    window: tuple[Shape, Shape] | None = None  # the starts and steps at which a map stores
    operands: list[Ref] = field(default_factory=list)
    # True where each point reads only the same point of the other, so that one loop can do both.
    reads: dict[Var, bool] = field(default_factory=dict)
    # The members that must come first. True, or "soft", in the same case.
    needs: dict["Member", bool] = field(default_factory=dict)
    inlined: dict[Node, None] = field(default_factory=dict)


class Overwrite(NamedTuple):
    """`member` changes `result`, which `copy` first fills from `source` unless they can share."""

    source: Var
    result: Var
    copy: Member
    member: Member


class _Inlined(NamedTuple):
    """What a value takes each time that it is computed where it is read."""

    cost: int  # additions for each element
    reads: int  # elements, from memory
    depth: int


def _uses_per_element(graph: Graph, size: dict[Var, int]) -> dict[Var, float]:
    """How often an element is read on average: more under a broadcast, less under a slice."""
    uses = dict.fromkeys(graph.users, 0.0)
    for var in graph.outputs:
        uses[var] += 1
    for node in reversed(graph.nodes):
        for var in node.inputs:
            if node.primitive in VIEWS:
                uses[var] += uses[node.outputs[0]] * size[node.outputs[0]] / size[var]
            else:
                uses[var] += 1
    return uses


def kind_of(node: Node, device: Capabilities) -> str:
    primitive = node.primitive
    if primitive in (scan, while_, cond, blocks):
        return "control"
    if primitive in SOURCES:
        return "inline"
    if any(var.dtype in dtypes.COMPLEX for var in node.inputs + node.outputs):
        return "inline" if primitive in VIEWS and primitive is not shapes.copy else "call"
    if isinstance(primitive, Elementwise):
        return "inline" if device.computes(node) else "call"
    if primitive in VIEWS or primitive is gather:
        return "inline"
    if isinstance(primitive, Reduction | Cumulative):
        return "reduce" if isinstance(primitive, Reduction) else "running"
    return _KINDS.get(primitive, "call")


class Members:
    """A graph's members, in an order that they can run in."""

    def __init__(
        self, graph: Graph, inputs: Sequence[StridedView], device: Capabilities, fuse: bool
    ) -> None:
        self.graph, self.device = graph, device
        self.fixed: dict[Var, StridedView] = dict(zip(graph.inputs, inputs))
        self.inside: dict[Var, tuple[Var, Callable[[StridedView], Any]]] = {}
        self.contents: dict[Var, list[Var]] = {}
        self.rigid: set[Var] = set()  # values that something needs to be dense
        self.kinds = {node: kind_of(node, device) for node in graph.nodes}
        self.kept: set[Var] = set(graph.inputs)
        self.refs: dict[tuple[Var, bool], Ref | None] = {}
        self.gathered: dict[Node, Ref] = {}
        self.all: list[Member] = []
        self.writers: dict[Var, list[Member]] = {}
        self.readers: dict[Var, list[Member]] = {}
        self.overwrites: list[Overwrite] = []
        self._keep_operands()
        self._keep_shared(fuse)

    def provisional(self, var: Var) -> StridedView:
        """The shape and strides of a kept value, as far as they are decided."""
        if var in self.inside:
            outer, window = self.inside[var]
            return window(self.provisional(outer))
        return self.fixed.get(var) or Storage(var.type, "temporary").whole()

    def family(self, var: Var) -> list[Var]:
        """A value and all that live inside it."""
        family = [var]
        for member in family:
            family += self.contents.get(member, ())
        return family

    def source_of(self, var: Any) -> Any:
        """The value behind any reshapes."""
        while var.node is not None and var.node.primitive is shapes.reshape:
            var = var.node.inputs[0]
        return var

    def can_move(self, var: Var, place: StridedView) -> bool:
        """Whether a value, perhaps reshaped, can be made directly in `place`."""
        source = self.source_of(var)
        if source not in self.kept or source in self.fixed or source in self.inside:
            return False
        return place.dense or (source is var and self.rigid.isdisjoint(self.family(var)))

    def move_inside(
        self, var: Var, outer: Var, window: Callable[[StridedView], StridedView]
    ) -> None:
        source = self.source_of(var)
        if source is not var:
            self.rigid.add(source)
        self.inside[source] = outer, lambda place: window(place).reshaped(source.shape)
        self.contents.setdefault(outer, []).append(source)

    def _strided(self, node: Node) -> list[tuple[Var, bool]]:
        """The operands that a node reads through places, and whether each must be dense."""
        kind = self.kinds[node]
        if node.primitive is gather and kind == "inline":
            return [(node.inputs[0], False)]
        if kind not in ("matmul", "control", "call"):
            return []
        if kind == "control":
            # A loop would pay for a transposition at every step.
            carries = carried(node)
            others = [var for n, var in enumerate(node.inputs) if n not in carries]
            return [(var, node.primitive is not cond and _turned(var)) for var in others]
        dense = kind == "call" and self.device.operands_of(node) == "dense"
        return [(var, dense) for var in node.inputs]

    def _keep_operands(self) -> None:
        for node in self.graph.nodes:
            kind, result = self.kinds[node], node.outputs[:1]
            if node.primitive is shapes.constant:
                storage = Storage(result[0].type, "constant", node.params["value"])
                self.fixed[result[0]] = storage.whole()
                if result[0].shape or result[0].dtype in dtypes.COMPLEX:
                    self.kept.update(result)
            elif kind != "inline":
                self.kept.update(node.outputs)
            if kind == "call" and self.device.operands_of(node):
                self.rigid.update(node.outputs)
            for var, dense in self._strided(node):
                if (var, dense) not in self.refs:
                    self.refs[var, dense] = self._view(var, dense)

    def _view(self, var: Any, dense: bool) -> Ref | None:
        views: list[Node] = []
        while var.node and var.node.primitive in VIEWS and self.kinds.get(var.node) == "inline":
            views.append(var.node)
            var = var.node.inputs[0]
        ref = Ref(var, tuple(reversed(views)))
        place = ref.place(self.provisional(var))
        if place is None or (dense and not place.dense):
            return None
        if dense or any(view.primitive is shapes.reshape for view in views):
            self.rigid.add(var)
        if var not in self.fixed:
            self.kept.add(var)
        return ref

    def _keep_shared(self, fuse: bool) -> None:
        """Materialise what would otherwise be computed more than once, unless that is cheaper."""
        graph = self.graph
        size = {var: max(1, estimate(var.type.size)) for var in graph.users}
        uses, outputs = _uses_per_element(graph, size), set(map(self.source_of, graph.outputs))
        updated = {
            self.source_of(node.inputs[n])
            for node in graph.nodes
            for n in ([0] if self.kinds[node] in ("update", "scatter") else carried(node))
        }
        inlined: dict[Var, _Inlined] = {}
        for node in graph.nodes:
            if self.kinds[node] != "inline" or node.outputs[0] in self.kept:
                continue
            var, primitive = node.outputs[0], node.primitive
            operands = [inlined.get(x, _Inlined(0, size[x], 0)) for x in dict.fromkeys(node.inputs)]
            own_cost = _GATHER if primitive is gather else getattr(primitive, "cost", 0)
            whole = _Inlined(
                cost=own_cost + sum(x.cost for x in operands),
                reads=sum(min(x.reads, size[var]) for x in operands),
                depth=1 + max([x.depth for x in operands], default=0),
            )
            dear = whole.cost > _CHEAP or whole.reads > _FEW_READS * size[var]
            repeated = uses[var] > _ONCE and dear
            worth_storing = own_cost > 0 and (repeated or not fuse or var in outputs)
            # Part of an array that is about to change is read first, so it can change in place.
            read_early = (
                primitive in (gather, shapes.slice_) and self.source_of(node.inputs[0]) in updated
            )
            storable = var.dtype not in dtypes.COMPLEX and node.inputs
            if storable and (worth_storing or read_early or whole.depth > _DEEPEST):
                self.kept.add(var)
            else:
                inlined[var] = whole

    def make(self) -> None:
        """Make the members, once each output that can be is moved to its place."""
        for node in reversed(self.graph.nodes):
            if self.kinds[node] == "concat":
                self._house_parts(node)
        effects: list[Member] = []
        for node in self.graph.nodes:
            if node.primitive is gather and self.kinds[node] == "inline":
                self.gathered[node] = self._operand(node.inputs[0], False)
            member = self._member(node, self.kinds[node])
            if member and (node.ordered or node.checks):
                member.needs.update(dict.fromkeys(effects[-1:], False))
                effects.append(member)

    def _house_parts(self, node: Node) -> None:
        (result,), axis = node.outputs, node.params["axis"]
        start: Dim = 0
        for part in node.inputs:

            def window(
                place: StridedView, start: Dim = start, count: Dim = part.shape[axis]
            ) -> StridedView:
                return place.part(axis, start, count)

            alone = node.inputs.count(part) == 1 and self.source_of(part) not in self.graph.outputs
            if alone and self.can_move(part, window(self.provisional(result))):
                self.move_inside(part, result, window)
            start = start + part.shape[axis]

    def _member(self, node: Node, kind: str) -> Member | None:
        result = node.outputs[0] if node.outputs else None
        if kind == "inline":
            if result in self.kept and node.primitive is not shapes.constant:
                self.add(Member("map", node, node.outputs, result), node.inputs)
            return None
        if kind == "concat":
            self._concat(node)
            return None
        if kind in ("reduce", "running", "check"):
            return self.add(Member(kind, node, node.outputs), node.inputs)
        if kind in ("update", "scatter"):
            copies = {0: self.copy(node.inputs[0], node.outputs[0])}
            member = Member("scatter", node, node.outputs)
            if kind == "update":
                window = node.params["starts"], node.params["steps"]
                member = Member("map", None, node.outputs, node.inputs[1], window)
                member.inlined[node] = None
        else:
            carries = carried(node).items()
            copies = {n: self.copy(node.inputs[n], node.outputs[m]) for n, m in carries}
            operands = [self._operand(var, dense) for var, dense in self._strided(node)]
            member = Member(kind, node, node.outputs, operands=operands)
        for number, copy in copies.items():
            member.needs[copy] = False
            self.overwrites.append(Overwrite(node.inputs[number], copy.targets[0], copy, member))
        return self.add(member, node.inputs[1:] if kind in ("update", "scatter") else ())

    def _concat(self, node: Node) -> None:
        (result,), axis = node.outputs, node.params["axis"]
        housed, ones = set(self.contents.get(result, ())), (1,) * result.ndim
        start: Dim = 0
        for part in node.inputs:
            source = self.source_of(part)
            if source in housed and self._is_at(source, result, axis, start):
                self.add(Member("none", targets=(result,), reads={source: False}))
            else:
                window = shapes.resized((0,) * result.ndim, axis, start), ones
                self.add(Member("map", None, (result,), part, window), (part,))
            start = start + part.shape[axis]

    def _is_at(self, var: Var, outer: Var, axis: int, start: Dim) -> bool:
        whole = self.provisional(outer)
        return self.inside[var][1](whole).offset == whole.part(axis, start, 1).offset

    def _operand(self, var: Var, dense: bool) -> Ref:
        ref = self.refs[var, dense]
        if ref is None:
            ref = self.refs[var, dense] = Ref(self.duplicate(var), ())
            self.rigid.add(ref.root)
        return ref

    def duplicate(self, var: Var) -> Var:
        """A kept value of its own that equals `var`."""
        source = var.node.source if var.node else None
        result = Node(shapes.copy, (var,), {}, [var.type], source).outputs[0]
        self.kept.add(result)
        self.copy(var, result)
        return result

    def copy(self, var: Var, result: Var) -> Member:
        if var.dtype not in dtypes.COMPLEX:
            return self.add(Member("map", None, (result,), var), (var,))
        # Loops have no complex numbers, so the host copies them, and does any reshape on the way.
        ref = self._view(var, False)
        if ref is None:
            view: Any = var.node
            inner = self.duplicate(view.inputs[0])
            self.rigid.add(inner)
            ref = Ref(inner, (view,))
        node = Node(shapes.copy, (var,), {}, [var.type])
        return self.add(Member("call", node, (result,), operands=[ref]))

    def add(self, member: Member, computed: Sequence[Var] = ()) -> Member:
        """Append a member that computes these values at each of its points."""
        for ref in member.operands:
            member.reads[ref.root] = False
        if member.node:
            member.inlined[member.node] = None
        aligned = member.kind in ("map", "reduce")
        if member.kind == "map" and member.node:
            pending = self._through(member.node, aligned, member)
        else:
            pending = [(var, aligned) for var in computed]
        seen = set()
        while pending:
            var, aligned = item = pending.pop()
            if var in self.kept:
                member.reads[var] = aligned and member.reads.get(var, True)
            elif item not in seen:
                seen.add(item)
                pending += self._through(var.node, aligned, member)
        for var, aligned in member.reads.items():
            self.readers.setdefault(var, []).append(member)
            for writer in self.writers.get(var, ()):
                soft = aligned and writer.window is None and len(self.writers[var]) == 1
                member.needs[writer] = soft and member.needs.get(writer, True)
        for var in member.targets:
            self.writers.setdefault(var, []).append(member)
        self.all.append(member)
        return member

    def _through(self, node: Any, aligned: bool, member: Member) -> list[tuple[Var, bool]]:
        member.inlined[node] = None
        if node.primitive is gather:
            member.reads[self.gathered[node].root] = False
            return [(index, False) for index in node.inputs[1:]]
        keeps = node.primitive not in VIEWS or node.primitive in (shapes.reshape, shapes.copy)
        return [(var, aligned and keeps) for var in node.inputs]


def _turned(var: Any) -> bool:
    """Whether a value is a view whose rows are the columns of what it views, and worth a copy."""
    if estimate(var.type.nbytes) > _LARGEST_TURNED:
        return False
    while var.node and var.node.primitive in (shapes.slice_, shapes.reshape):
        var = var.node.inputs[0]
    transposed = var.node is not None and var.node.primitive is shapes.transpose
    return transposed and var.ndim > 1 and var.node.params["axes"][-1] != var.ndim - 1
