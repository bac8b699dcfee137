"""From a graph to steps over strided views: materialisation, aliasing, fusion, then memory."""

from collections.abc import Mapping
from typing import NamedTuple

from rabbet.base import dtypes
from rabbet.base.settings import config
from rabbet.base.sizes import Dim, greatest, named
from rabbet.graph.nodes import Graph, Node
from rabbet.graph.values import Type, Var
from rabbet.primitives.control import FLAG, cond, scan, split, while_
from rabbet.schedule import arena
from rabbet.schedule.aliasing import Aliasing, Replacement
from rabbet.schedule.assignment import Assignment, unreshaped
from rabbet.schedule.buffers import Storage, StridedView
from rabbet.schedule.carries import carried
from rabbet.schedule.expressions import loop_of
from rabbet.schedule.fusion import Group, Groups
from rabbet.schedule.fusion_nodes import FusionGraph
from rabbet.schedule.kinds import Capabilities, Kind
from rabbet.schedule.materialization import Materialization
from rabbet.schedule.steps import Blocks, Call, Cond, Scan, Step, While

Views = list[StridedView]
Reuse = Mapping[int, int]  # for some outputs, the input whose memory they have
_UNSIZED = Type(dtypes.uint8, (0,))  # memory for temporaries, before they are counted


class Plan(NamedTuple):
    """A program. An output that is `reusable` has its input's storage, which is written only after
    the last step that can fail or be interrupted.
    """

    steps: list[Step]
    inputs: list[Storage]
    outputs: list[Storage]
    arena: Storage
    nbytes: Dim


def plan(graph: Graph, reusable: Reuse, device: Capabilities, late: bool = False) -> Plan:
    """Plan a graph that `pipeline.optimize` has given.

    With `late`, inputs are written only after all heavy work, so that any of it can be abandoned.
    """
    inputs = [Storage(var.type, "input", n) for n, var in enumerate(graph.inputs)]
    outputs = [
        inputs[reusable[n]] if n in reusable else Storage(var.type, "output", n)
        for n, var in enumerate(graph.outputs)
    ]
    memory = Storage(_UNSIZED, "arena")
    sources, targets = ([storage.whole() for storage in side] for side in (inputs, outputs))
    steps, nbytes = _Scope(device, {}, 0, late).plan(graph, sources, targets, reusable, memory)
    return Plan(steps, inputs, outputs, memory, nbytes)


class _Scope(NamedTuple):
    """Where a graph is: it is the program, or a body or branch `depth` levels within it."""

    device: Capabilities
    largest: dict[str, Dim]  # bounds on the names of enclosing blocks
    depth: int
    late: bool = False

    def plan(
        self, graph: Graph, inputs: Views, outputs: Views, reusable: Reuse, base: Storage
    ) -> tuple[list[Step], Dim]:
        """The steps, and the bytes of `base` that their temporaries need."""
        fuses, reuses = (name not in config.disabled_passes for name in ("fuse", "reuse"))
        buffers = Assignment(dict(zip(graph.inputs, inputs)))
        decided = Materialization(graph, self.device, buffers, fuses)

        # A new result is made in its output if it can be, and otherwise copied there.
        results, copied = [], []
        for n, (var, view) in enumerate(zip(graph.outputs, outputs)):
            if n not in reusable and buffers.can_move(var, view):
                results.append(buffers.fix(unreshaped(var), view))
            elif n not in reusable:
                copied.append((var, view))
        nodes = FusionGraph(decided)
        results += [buffers.fix(nodes.duplicate(var), view) for var, view in copied]

        replacements = [Replacement(graph.outputs[n], graph.inputs[m]) for n, m in reusable.items()]
        aliasing = Aliasing(nodes, replacements, results)
        if self.depth == 0:
            aliasing.add_commit_point(self.late)
        if reuses:
            aliasing.update_in_place()
        if fuses:
            aliasing.groups.fuse()
        aliasing.replace_inputs(reuses)

        made = _Steps(aliasing.groups, self)
        spare = 0 if self.depth else self.device.spare_bytes
        return made.steps, arena.assign(made.uses, base, self.largest, reuses, spare)


class _Steps:
    """The step for each group, in order, and the temporaries that each group `uses`."""

    def __init__(self, groups: Groups, scope: _Scope) -> None:
        self.groups, self.buffers, self.scope = groups, groups.graph.buffers, scope
        self.views: dict[Var, StridedView] = {}
        self.temporaries: set[Storage] = set()
        self.steps: list[Step] = []
        self.uses: list[list[Storage]] = []
        rank = {node: n for n, node in enumerate(groups.graph.nodes)}
        for group in groups.order.sorted():
            if group.kind is not Kind.NONE:
                group.nodes.sort(key=rank.__getitem__)
                self.uses.append([])
                self.steps += self._step(group)

    def _temporary(self, type: Type) -> Storage:
        self.temporaries.add(storage := Storage(type, "temporary"))
        self.uses[-1].append(storage)
        return storage

    def _locate(self, var: Var) -> StridedView:
        aliases, chain = self.buffers.aliases, []
        while var not in self.views and var in aliases:
            chain.append(var)
            var = aliases[var].outer
        if var not in self.views:
            self.views[var] = self.buffers.fixed.get(var) or self._temporary(var.type).whole()
        view = self.views[var]
        for inner in reversed(chain):
            view = self.views[inner] = aliases[inner].part(view)
        if view.storage in self.temporaries:
            self.uses[-1].append(view.storage)
        return view

    def _escapes(self, var: Var, group: Group) -> bool:
        graph, buffers = self.groups.graph, self.buffers
        if var in buffers.fixed or var in buffers.aliases or len(graph.writers[var]) > 1:
            return True
        return any(self.groups.of[reader] is not group for reader in graph.readers.get(var, ()))

    def _step(self, group: Group) -> list[Step]:
        first, node = group.nodes[0], group.nodes[0].node
        if group.kind in (Kind.CALL, Kind.CONTROL):
            operands = [operand.located(self._locate) for operand in first.operands]
            results = list(map(self._locate, first.targets))
            if group.kind is Kind.CONTROL:
                return [self._control(node, operands, results)]
            reads, writes = dict(zip(node.inputs, operands)), list(zip(first.targets, results))
            return [Call(node, operands, results, nodes=[node], reads=reads, writes=writes)]
        made = {var for each in group.nodes for var in each.targets}
        stored = {var for var in made if self._escapes(var, group)}
        step = loop_of(group, self.groups.graph, self._locate, stored)
        step.nodes = list({inner: None for each in group.nodes for inner in each.inlined})
        step.reads = {v: self._locate(v) for n in group.nodes for v in n.reads if v not in made}
        if group.kind is Kind.SCATTER:
            step.reads[node.inputs[0]] = step.writes[0][1]
        empty = any(axis.size == 0 and axis.role != "reduced" for axis in step.axes)
        return [] if empty or not step.writes else [step]

    def _control(self, node: Node, operands: Views, results: Views) -> Step:
        params, depth = node.params, self.scope.depth
        frame = self._temporary(_UNSIZED)
        starts = {result: operand for operand, result in carried(node).items()}

        def inner(graph: Graph, inputs: Views, outputs: Views, reusable: Reuse) -> list[Step]:
            scope = self.scope._replace(depth=depth + 1)
            steps, nbytes = scope.plan(graph, inputs, outputs, reusable, frame)
            frame.type = Type(dtypes.uint8, (greatest(frame.type.shape[0], nbytes),))
            return steps

        if node.primitive is scan:
            name, length = f"#step{depth}", params["length"]
            consts, count = params["consts"], params["carries"]
            (fixed, xs), (carry, ys) = split(operands, consts), split(results, count)
            xs, ys = ([view.row(named(name, length - 1)) for view in side] for side in (xs, ys))
            body = inner(params["body"], fixed + carry + xs, carry + ys, starts)
            return Scan(name, length, params["reverse"], body, nodes=[node])
        if node.primitive is while_:
            flag = self._temporary(FLAG).whole()
            test = inner(params["test"], operands + results, [flag], {})
            body = inner(params["body"], operands + results, results, starts)
            return While(test, flag, body, nodes=[node])
        if node.primitive is cond:
            inputs, replaced = operands[1:], {m: n - 1 for n, m in sorted(carried(node).items())}
            for result, number in replaced.items():
                inputs.insert(number, results[result])
            branches = [inner(branch, inputs, results, replaced) for branch in params["branches"]]
            return Cond(operands[0], branches, nodes=[node])
        return self._blocks(node, operands, results)

    def _blocks(self, node: Node, operands: Views, results: Views) -> Step:
        size, total, (number, rows) = (node.params[name] for name in ("size", "total", "names"))
        body: Graph = node.params["body"]

        def part(view: StridedView, var: Var, split: tuple[int, int]) -> StridedView:
            axis, unit = split
            return view.part(axis, named(number) * size * unit, var.shape[axis])

        inputs = [
            part(view, var, split) if split else view
            for view, var, split in zip(operands, body.inputs, node.params["operands"])
        ]
        outputs = [
            part(view, var, split) if split else view.row(named(number))
            for view, var, split in zip(results, body.outputs, node.params["results"])
        ]
        scope = _Scope(self.scope.device, {**self.scope.largest, rows: size}, self.scope.depth + 1)
        scratch = Storage(_UNSIZED, "scratch")
        steps, nbytes = scope.plan(body, inputs, outputs, {}, scratch)
        return Blocks(number, rows, size, total, scratch, nbytes, steps, nodes=[node])
