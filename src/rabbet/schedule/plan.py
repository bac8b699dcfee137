"""From a graph to steps over places: what is fused, what changes in place, and in which order."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from rabbet.base import dtypes
from rabbet.base.settings import config
from rabbet.base.sizes import Dim, greatest, named
from rabbet.graph.nodes import Graph, Node
from rabbet.graph.values import Type, Var
from rabbet.primitives.control import FLAG, cond, scan, split, while_
from rabbet.schedule import arena
from rabbet.schedule.aliasing import Sharing
from rabbet.schedule.buffers import Storage, StridedView
from rabbet.schedule.carries import carried
from rabbet.schedule.expressions import loop_of
from rabbet.schedule.fusion import Group
from rabbet.schedule.materialization import Capabilities, Members
from rabbet.schedule.steps import Blocks, Call, Cond, Scan, Step, While


class Plan(NamedTuple):
    """A program. An output that is `reusable` has its input's storage, which is written only after
    the last step that can fail or be interrupted.
    """

    steps: list[Step]
    inputs: list[Storage]
    outputs: list[Storage]
    arena: Storage
    nbytes: Dim


def plan(
    graph: Graph, reusable: Mapping[int, int], device: Capabilities, late: bool = False
) -> Plan:
    """Plan a graph that `pipeline.optimize` has given.

    With `late`, inputs are written only after all heavy work, so that any of it can be abandoned.
    """
    inputs = [Storage(var.type, "input", n) for n, var in enumerate(graph.inputs)]
    outputs = [
        inputs[reusable[n]] if n in reusable else Storage(var.type, "output", n)
        for n, var in enumerate(graph.outputs)
    ]
    memory = _bytes(0, "arena")
    sources, targets = ([storage.whole() for storage in side] for side in (inputs, outputs))
    planner = _Planner(graph, sources, _Scope(device, {}, 0))
    steps, nbytes = planner.run(targets, reusable, memory, late)
    return Plan(steps, inputs, outputs, memory, nbytes)


def _bytes(count: Dim, role: str = "temporary") -> Storage:
    return Storage(Type(dtypes.uint8, (count,)), role)


class _Scope(NamedTuple):
    device: Capabilities
    largest: dict[str, Dim]  # bounds on the names of enclosing blocks
    depth: int


class _Planner:
    """One graph: the program, a body or a branch."""

    def __init__(self, graph: Graph, inputs: Sequence[StridedView], scope: _Scope) -> None:
        self.graph, self.scope = graph, scope
        self.fuses, self.reuses = (name not in config.disabled_passes for name in ("fuse", "reuse"))
        self.members = Members(graph, inputs, scope.device, self.fuses)
        self.places: dict[Var, StridedView] = {}
        self.temporaries: set[Storage] = set()
        self.used: list[Storage] = []  # by the step being made

    def run(
        self,
        outputs: Sequence[StridedView],
        reusable: Mapping[int, int],
        base: Storage,
        late: bool = False,
    ) -> tuple[list[Step], Dim]:
        """The steps, and the bytes of `base` that their temporaries need."""
        members, graph = self.members, self.graph
        fresh = [pair for n, pair in enumerate(zip(graph.outputs, outputs)) if n not in reusable]
        replacements = [(graph.outputs[n], graph.inputs[m]) for n, m in reusable.items()]
        sharing = Sharing(members, replacements, self._make(fresh), self.scope.depth == 0, late)
        self.groups = sharing.groups
        if self.reuses:
            sharing.update_in_place()
        if self.fuses:
            self.groups.fuse()
        sharing.replace_inputs(self.reuses)
        steps, uses = [], []
        rank = {member: n for n, member in enumerate(members.all)}
        for group in self.groups.order.sorted():
            group.members.sort(key=rank.__getitem__)
            self.used = []
            if group.kind != "none":
                steps += self._step(group)
                uses.append([storage for storage in self.used if storage in self.temporaries])
        spare = 0 if self.scope.depth else self.scope.device.spare_bytes
        return steps, arena.assign(uses, base, self.scope.largest, self.reuses, spare)

    def _make(self, outputs: Sequence[tuple[Var, StridedView]]) -> list[Var]:
        """Make the members, and give the values that are made in the outputs' places."""
        members, results, copied = self.members, [], []

        def fix(var: Var, place: Any) -> None:
            members.fixed[var] = place.reshaped(var.shape)
            results.append(var)

        for var, place in outputs:
            if members.can_move(var, place):
                fix(members.source_of(var), place)
            else:
                copied.append((var, place))
        members.make()
        for var, place in copied:
            fix(members.duplicate(var), place)
        return results

    def _temporary(self, type: Type) -> Storage:
        self.used.append(Storage(type, "temporary"))
        self.temporaries.add(self.used[-1])
        return self.used[-1]

    def place(self, var: Var) -> StridedView:
        members, chain = self.members, []
        while var not in self.places and var in members.inside:
            chain.append(var)
            var = members.inside[var][0]
        if var not in self.places:
            self.places[var] = members.fixed.get(var) or self._temporary(var.type).whole()
        place = self.places[var]
        for inner in reversed(chain):
            place = self.places[inner] = members.inside[inner][1](place)
        self.used.append(place.storage)
        return place

    def _step(self, group: Group) -> list[Step]:
        members, first = self.members, group.members[0]

        def stored(var: Var) -> bool:
            placed = var in members.fixed or var in members.inside or len(members.writers[var]) > 1
            return placed or any(
                self.groups.of[m] is not group for m in members.readers.get(var, ())
            )

        step: Step
        if group.kind in ("call", "control"):
            operands = [ref.place(self.place(ref.root)) for ref in first.operands]
            results = [self.place(var) for var in first.targets]
            if group.kind == "control":
                return [self._control(first.node, operands, results)]
            reads, writes = (
                dict(zip(first.node.inputs, operands)),
                list(zip(first.targets, results)),
            )
            return [Call([first.node], reads, writes, first.node, operands, results)]
        step = loop_of(group, members, self.place, stored)
        made = {member.targets[0] for member in group.members}
        step.nodes = list({node: None for member in group.members for node in member.inlined})
        step.reads = {v: self.place(v) for m in group.members for v in m.reads if v not in made}
        if group.kind == "scatter":
            step.reads[first.node.inputs[0]] = step.writes[0][1]
        empty = any(axis.size == 0 and axis.role != "reduced" for axis in step.axes)
        return [] if empty or not step.writes else [step]

    def _control(self, node: Node, operands: list[StridedView], results: list[StridedView]) -> Step:
        params, depth = node.params, self.scope.depth
        frame = self._temporary(Type(dtypes.uint8, (0,)))
        starts = {result: operand for operand, result in carried(node).items()}

        def inner(graph: Graph, inputs: Any, outputs: Any, replaced: Mapping[int, int]) -> Any:
            """`replaced` gives, for some outputs, the input whose place they have."""
            planner = _Planner(graph, inputs, self.scope._replace(depth=depth + 1))
            steps, nbytes = planner.run(outputs, replaced, frame)
            frame.type = Type(dtypes.uint8, (greatest(frame.type.shape[0], nbytes),))
            return steps

        if node.primitive is scan:
            name, length = f"#step{depth}", params["length"]
            consts, count = params["consts"], params["carries"]
            (fixed, xs), (carry, ys) = split(operands, consts), split(results, count)
            xs, ys = ([place.row(named(name, length - 1)) for place in side] for side in (xs, ys))
            body = inner(params["body"], fixed + carry + xs, carry + ys, starts)
            return Scan([node], {}, [], name, length, params["reverse"], body)
        if node.primitive is while_:
            flag = self._temporary(FLAG).whole()
            test = inner(params["test"], operands + results, [flag], {})
            body = inner(params["body"], operands + results, results, starts)
            return While([node], {}, [], test, flag, body)
        if node.primitive is cond:
            inputs, replaced = operands[1:], {m: n - 1 for n, m in sorted(carried(node).items())}
            for result, number in replaced.items():
                inputs.insert(number, results[result])
            branches = [inner(branch, inputs, results, replaced) for branch in params["branches"]]
            return Cond([node], {}, [], operands[0], branches)
        return self._blocks(node, operands, results)

    def _blocks(self, node: Node, operands: list[StridedView], results: list[StridedView]) -> Step:
        size, total, (number, rows) = (node.params[name] for name in ("size", "total", "names"))
        body: Graph = node.params["body"]

        def part(place: StridedView, var: Var, split: tuple[int, int]) -> StridedView:
            axis, unit = split
            return place.part(axis, named(number) * size * unit, var.shape[axis])

        inputs = [
            part(place, var, split) if split else place
            for place, var, split in zip(operands, body.inputs, node.params["operands"])
        ]
        outputs = [
            part(place, var, split) if split else place.row(named(number))
            for place, var, split in zip(results, body.outputs, node.params["results"])
        ]
        scope = _Scope(self.scope.device, {**self.scope.largest, rows: size}, self.scope.depth + 1)
        scratch = _bytes(0, "scratch")
        steps, nbytes = _Planner(body, inputs, scope).run(outputs, {}, scratch)
        return Blocks([node], {}, [], number, rows, size, total, scratch, nbytes, steps)
