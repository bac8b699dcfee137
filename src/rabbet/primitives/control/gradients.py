"""The gradient rules of `scan`, `while` and `cond`."""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

from rabbet.base.dtypes import INEXACT
from rabbet.base.errors import TraceError
from rabbet.graph.builder import thread
from rabbet.graph.interpreter import build, replay, replay_quietly, without_effects
from rabbet.graph.nodes import Application, Graph
from rabbet.graph.subgraphs import (
    across_steps,
    ancestors,
    descendants,
    effects,
    evaluate,
    invariants,
    nodes_for,
)
from rabbet.graph.values import Type, Value, Var
from rabbet.primitives.calls import custom_call, saves_memory
from rabbet.primitives.control import (
    ScanBody,
    loop_over,
    loop_while,
    split,
    strong_types,
)
from rabbet.primitives.control.histories import History, chosen_cotangents, history
from rabbet.primitives.control.residuals import to_save
from rabbet.primitives.control.step_sums import StepSums
from rabbet.primitives.shapes import full, full_like, stop_gradient
from rabbet.primitives.tape import only_transposed, or_zeros, pullback, transposing

Cotangent = Value | None


def _passes_gradient(var: Var) -> bool:
    return var.dtype in INEXACT and not (var.node and var.node.primitive is stop_gradient)


def _active(body: Graph, consts: int, carries: int, needs: Any, cotangents: Any) -> list[bool]:
    """Which of a loop body's inputs lie on a path from one in `needs` to a cotangent."""
    links = list(zip(body.inputs[consts : consts + carries], body.outputs))
    later, earlier = (partial(f, body, through=_passes_gradient) for f in (descendants, ancestors))
    varied = across_steps(later, compress(body.inputs, needs), [(new, old) for old, new in links])
    useful = across_steps(earlier, compress(body.outputs, cotangents), links)
    # A carry's last value has a cotangent even if no step reads the one before.
    useful.update(old for old, new in links if new in useful)
    return [var in varied and var in useful for var in body.inputs]


def _spread(values: Sequence[Any], places: Sequence[Any]) -> list[Any]:
    """The values at the true places, and None at the others."""
    remaining = iter(values)
    return [next(remaining) if place else None for place in places]


def of_while(step: Application, *cotangents: Cotangent) -> list[Cotangent]:
    """No loop gives these cotangents, but one gives their transpose, which is all `jvp` needs."""
    body, consts = step.params["body"], step.params["consts"]
    active = _active(body, consts, len(body.outputs), step.needs, cotangents)
    if not any(active):
        return [None] * len(active)
    if not only_transposed.get():
        place = f" (at {thread.source.file}:{thread.source.line})" if thread.source else ""
        raise TraceError(
            f"while_loop{place} has no gradient, since nothing bounds the number of steps to "
            "save. Use rb.scan over the most steps that there can be, with rb.cond or rb.where "
            "to stop early, or rb.jvp, or pass the loop's operands through rb.stop_gradient."
        )
    varying = list(compress(step.inputs, active))
    given = compress(map(or_zeros, cotangents, step.outputs), active[consts:])
    operands = [*step.inputs, *given]

    def transpose(*values: Value) -> list[Value]:
        tangents, inputs, _ = split(values, len(varying), len(active))
        return _last_tangents(inputs, tangents, active, **step.params)

    zeros = custom_call.bind(
        *operands,
        graph=build(lambda *_: [full_like(x, 0) for x in varying], strong_types(operands)),
        rule=build(transpose, strong_types(varying + operands)),
        ruled=tuple(range(len(active), len(operands))),
        results=len(varying),
    )
    return _spread(zeros, active)


def _last_tangents(
    operands: list[Value],
    tangents: list[Value],
    active: list[bool],
    test: Graph,
    body: Graph,
    consts: int,
) -> list[Value]:
    """A `while` run again, with a tangent beside each active operand: those of its carry."""
    fixed, start = split(operands, consts)
    of_fixed, of_start = split(tangents, sum(active[:consts]))
    joint = _there_and_back(body, active, active[consts:])

    def goes_on(outer: list[Value], carry: list[Value]) -> Value:
        return replay_quietly(test, outer[:consts] + carry[: len(start)])[0]

    def advance(outer: list[Value], carry: list[Value]) -> list[Value]:
        inputs = outer[:consts] + carry[: len(start)]
        zeros = [full_like(x, 0) for x in compress(inputs[consts:], active[consts:])]
        # The backward pass is linear, so its own gradient, taken anywhere, is the tangent.
        outputs, push = pullback(lambda *seeds: replay_quietly(joint, [*inputs, *seeds]), zeros)
        found = push([*[None] * len(start), *outer[consts:], *carry[len(start) :]])
        return [*outputs[: len(start)], *map(or_zeros, found, zeros)]

    with transposing(False):
        return loop_while(goes_on, advance, fixed + of_fixed, start + of_start)[len(start) :]


def of_cond(step: Application, *cotangents: Cotangent) -> list[Cotangent]:
    """The chosen branch runs again, so the other leaves nothing to save."""
    (predicate, *operands), needs = step.inputs, step.needs[1:]

    def backward(branch: Graph) -> Graph:
        joint = _there_and_back(without_effects(branch), list(needs), list(map(bool, cotangents)))
        return joint.pruned(joint.outputs[len(branch.outputs) :])

    given = [*operands, *filter(None, cotangents)]
    branches = list(map(backward, step.params["branches"]))
    return [None, *_spread(chosen_cotangents(predicate, branches, given), needs)]


def of_scan(step: Application, *cotangents: Cotangent) -> list[Cotangent]:
    params = step.params
    active = _active(params["body"], params["consts"], params["carries"], step.needs, cotangents)
    if not any(active):
        return [None] * len(active)
    return _spread(_Reversal(step, cotangents, active).cotangents(), active)


class _Reversal:
    """A scan's gradient, as a scan that saves values and one that runs the other way.

    The first repeats the scan being differentiated, and the passes merge the two.
    """

    def __init__(
        self, step: Application, cotangents: Sequence[Cotangent], active: list[bool]
    ) -> None:
        self.loop = loop = ScanBody.of(**step.params)
        counts = len(loop.consts), len(loop.carries)
        self.consts, self.start, self.xs = split(step.inputs, *counts)
        of_consts, of_carries, _ = split(active, *counts)
        self.last, ys = split(step.outputs, counts[1])
        to_last, to_ys = split(cotangents, counts[1])
        self.to_last = list(compress(map(or_zeros, to_last, self.last), of_carries))
        seeded = of_carries + [cotangent is not None for cotangent in to_ys]
        # One step forward and backward, from the body's inputs and its outputs' cotangents.
        self.joint = joint = _there_and_back(loop.body, active, seeded)
        self.fixed, self.carries, self.rows, self.carried, to_rows = split(
            joint.inputs, *counts, len(loop.rows), sum(of_carries)
        )
        self.updates, y_rows, self.of_consts, self.of_carries, self.of_rows = split(
            joint.outputs, counts[1], len(loop.ys), sum(of_consts), sum(of_carries)
        )
        forward = nodes_for(self.updates + y_rows, ())
        self.forward = [node for node in joint.nodes if node in forward]
        # What a gradient rule prints or checks; the forward pass has done the rest already.
        late = descendants(joint, self.carried + to_rows)
        self.effects = [node for node in effects(joint) if not late.isdisjoint(node.inputs)]
        self.invariant = invariants(joint, joint.inputs[counts[0] :])
        # Values of the step, and the arrays that have a row of each for every step.
        given = zip([*y_rows, *self.rows, *to_rows], [*ys, *self.xs, *filter(None, to_ys)])
        self.stacks = {var: stack for var, stack in given if var not in self.invariant}
        # By place, the carries that the backward loop restores, and the stacks of their logs.
        self.histories: dict[int, History] = {}
        self.logs: list[Value] = []

    def cotangents(self) -> list[Value]:
        """Of the active operands."""
        loop, outer = self.loop, dict(zip(self.fixed, self.consts))
        sums = StepSums(
            loop.length,
            loop.batch,
            self.invariant,
            lambda var: evaluate(self.joint, outer, [var])[0],
            saves_memory(loop.body),
        )
        totals = sums.of(self.of_consts)
        early = {*self.carries, *(var for node in self.forward for var in node.outputs)}
        missing = [
            var for var in dict.fromkeys([*sums.stacks, *self.of_rows]) if var not in self.stacks
        ]
        kept = [var for var in missing if var in early]
        emitted = [var for var in missing if var not in early]
        wanted = [*self.of_carries, *emitted, *(x for a in sums.accumulators for x in a.operands)]
        wanted += [var for node in self.effects for var in node.inputs]
        needed = [*wanted, *(x for node in nodes_for(wanted, early) for x in node.inputs)]
        free = {*self.stacks, *kept, *self.invariant}
        self._save(kept + self._worth_saving(needed, free))
        to_first = self._run_backward(sums, wanted, emitted)
        sums.stacks = self.stacks
        return [*(total() for total in totals), *to_first, *(self.stacks[x] for x in self.of_rows)]

    def _worth_saving(self, needed: list[Var], free: set[Var]) -> list[Var]:
        """This also finds the histories, among the carries that would be saved whole."""
        saved = to_save(self.forward, self.carries, needed, free)
        types = set(strong_types(saved))
        for place, type in enumerate(strong_types(self.carries)):
            if type in types and (found := history(self.loop, place)):
                self.histories[place] = found
        if not self.histories:
            return saved
        return to_save(self.forward, self.carries, needed, free | self._restored())

    def _restored(self) -> set[Var]:
        return {side[place] for place in self.histories for side in (self.carries, self.updates)}

    def _save(self, saved: list[Var]) -> None:
        if not saved and not self.histories:
            return
        loop, inputs = self.loop, tuple(self.fixed + self.carries + self.rows)
        body = Graph(inputs, tuple(self.forward), tuple(self.updates + saved)).pruned(effects=False)

        def step(consts: list[Value], carry: list[Value], rows: list[Value]) -> list[Value]:
            inputs = consts + carry + rows
            logged = [x for each in self.histories.values() for x in replay(each.log, inputs)]
            return replay_quietly(body, inputs) + logged

        _, stacks = loop_over(step, self.consts, self.start, self.xs, loop.length, loop.reverse)
        self.stacks.update(zip(saved, stacks))
        self.logs = stacks[len(saved) :]

    def _run_backward(self, sums: StepSums, wanted: list[Var], emitted: list[Var]) -> list[Value]:
        """Stack `emitted`, fill in the sums' totals, and give the first carry's cotangents."""
        at_hand = {*self.stacks, *self._restored()}
        used = {*wanted, *(x for node in nodes_for(wanted, at_hand) for x in node.inputs)}
        given = [var for var in self.stacks if var in used]
        counts = len(self.carried), len(self.histories)
        entries = [len(each.log.outputs) for each in self.histories.values()]

        def step(consts: list[Value], carry: list[Value], rows: list[Value]) -> list[Value]:
            carried, later, so_far = split(carry, *counts)
            rows, *logs = split(rows, len(given), *entries)
            known = dict(zip(self.fixed + self.carried + given, consts + carried + rows))
            for (place, each), after, log in zip(self.histories.items(), later, logs):
                known[self.updates[place]] = after
                known[self.carries[place]] = each.before(after, log)
            evaluate(self.joint, known, wanted, self.effects)
            totals = [
                accumulator.update(total, *[known[var] for var in accumulator.operands])
                for accumulator, total in zip(sums.accumulators, so_far)
            ]
            carries = [*self.of_carries, *(self.carries[place] for place in self.histories)]
            return [*(known[x] for x in carries), *totals, *(known[x] for x in emitted)]

        zeros = [full(type.shape, 0, type.dtype) for type, _, _ in sums.accumulators]
        start = self.to_last + [self.last[place] for place in self.histories] + zeros
        xs, loop = [self.stacks[var] for var in given] + self.logs, self.loop
        carry, stacks = loop_over(step, self.consts, start, xs, loop.length, not loop.reverse)
        self.stacks.update(zip(emitted, stacks))
        to_first, _, sums.totals = split(carry, *counts)
        return to_first


def _there_and_back(body: Graph, active: list[bool], seeded: list[bool]) -> Graph:
    """(*inputs, *cotangents of seeded outputs) -> (*outputs, *cotangents of active inputs)."""

    def function(*values: Value) -> list[Value]:
        inputs, given = split(values, len(body.inputs))
        outputs, pull = pullback(lambda *xs: replay(body, xs), inputs, active)
        found = compress(pull(_spread(given, seeded)), active)
        return [*outputs, *map(or_zeros, found, compress(inputs, active))]

    types: list[Type] = strong_types([*body.inputs, *compress(body.outputs, seeded)])
    return build(function, types)
