"""Moving work that needs no carry before a scan, and work that no carry needs after it.

Whatever crosses the loop's edge is stacked in memory, so each move is a minimum cut between that
traffic and the gain of doing the work for all steps at once.
"""

from collections.abc import Collection, Sequence
from functools import partial

from rabbet.base.min_cut import SINK, SOURCE, UNCUT, Network
from rabbet.graph.nodes import Graph, Node
from rabbet.graph.rewriting import rewrite
from rabbet.graph.subgraphs import (
    across_steps,
    ancestors,
    behind,
    descendants,
    effects,
    evaluate,
    nodes_for,
)
from rabbet.graph.values import Value, Var
from rabbet.passes.loops.budget import Budget, stacking
from rabbet.passes.loops.invariants import scan_without_invariants, while_without_invariants
from rabbet.passes.loops.products import split_products
from rabbet.primitives import costs
from rabbet.primitives.batching import all_rows
from rabbet.primitives.calls import saves_memory
from rabbet.primitives.control import (
    PendingScan,
    ScanBody,
    has_control,
    loop_over,
    scan,
    split,
    while_,
)


def move_out_of_loops(graph: Graph) -> Graph:
    """Loop-invariant code motion, and more for scans. Equal work should have been merged before."""
    if not has_control(graph):
        return graph
    # Only a backward loop still shows its checkpoints, so it speaks for the forward one too.
    loops = [node.params for node in graph.nodes if node.primitive is scan]
    frugal = {params["length"] for params in loops if saves_memory(params["body"])}

    def visit(node: Node, operands: tuple[Value, ...]) -> Sequence[Value] | None:
        if node.primitive is while_:
            return while_without_invariants(operands, **node.params)
        if node.primitive is not scan:
            return None
        return _rearranged(PendingScan.of(node, operands), node.params["length"] in frugal)

    return rewrite(graph, visit, bodies=move_out_of_loops, bodies_first=True)


def _rearranged(given: PendingScan, frugal: bool) -> list[Value]:
    """The results of a scan, from a loop that does as little as it pays to leave in it."""
    given = scan_without_invariants(given)
    budget = Budget(given, frugal)
    if (parted := split_products(given, budget)) is not given:
        given = scan_without_invariants(parted)
        budget = Budget(given, frugal)
    given, ready = _lift(given, budget)
    results = iter(_run_apart(scan_without_invariants(given), frugal))
    return [value or next(results) for value in ready]


def _for_all_steps(
    given: PendingScan, stacks: dict[Var, Value], wanted: Sequence[Var], also: Collection[Node] = ()
) -> list[Value]:
    """The stacks of `wanted`, from the scan's consts and other stacks."""
    loop = given.loop
    inputs = dict(zip(loop.consts, given.consts)) | stacks
    needed = {*also, *nodes_for([*wanted, *(x for node in also for x in node.inputs)], inputs)}
    part = Graph(tuple(inputs), tuple(filter(needed.__contains__, loop.body.nodes)), tuple(wanted))
    return all_rows(part, loop.length, list(inputs.values()), [var in stacks for var in inputs])


def _lift(given: PendingScan, budget: Budget) -> tuple[PendingScan, list[Value | None]]:
    """The scan that is left, and its results, with None for those that it still gives."""
    loop, body = given.loop, given.loop.body
    early, movable, ys = {*budget.invariant, *loop.rows}, set(), set(loop.ys)
    # On the source's side are the nodes that stay, and the values that they read.
    network = Network()
    for var in loop.updates:
        network.add(SOURCE, var)
    for node in body.nodes:
        if node.outputs and budget.invariant.issuperset(node.outputs):
            continue
        for var in node.inputs:
            network.add(node, var)
        varies = not budget.invariant.issuperset(node.inputs)
        if not (varies and early.issuperset(node.inputs) and budget.can_batch(node)):
            network.add(SOURCE, node)
            continue
        early.update(node.outputs)
        movable.add(node)
        network.add(node, SINK, budget.gain(node))
        for var in node.outputs:
            network.add(var, node, stacking(var) + 2 * (node.primitive in costs.VIEWS))
            network.add(node, SINK, stacking(var) if var in ys else 0)
        if budget.weight_of(node) is not None:
            made = [
                x for x in node.inputs if x not in budget.invariant and behind(x, costs.VIEWS).node
            ]
            network.add(SOURCE, node, sum(map(stacking, made)))
    inside = network.cut()
    moved = {node for node in movable if node not in inside}
    done = [y for y in loop.ys if y in budget.invariant or y.node in moved]
    stacked = [x for node in body.nodes if node in moved for x in node.outputs if x in inside]
    checks = [node for node in moved if node.checks]
    stacks = _for_all_steps(given, dict(zip(loop.rows, given.xs)), stacked + done, checks)
    left = loop.updates + [y for y in loop.ys if y not in done]
    staying = [node for node in effects(body) if node not in moved]

    def step(consts: list[Value], carry: list[Value], rows: list[Value]) -> list[Value]:
        known = dict(zip([*body.inputs, *stacked], consts + carry + rows, strict=True))
        return evaluate(body, known, left, staying)

    ready = dict(zip(done, stacks[len(stacked) :]))
    rest = given.with_step(step, given.consts, given.xs + stacks[: len(stacked)])
    return rest, [*(None for _ in loop.carries), *map(ready.get, loop.ys)]


def _run_apart(given: PendingScan, frugal: bool) -> list[Value]:
    """Scalars that only keep count of the batch, such as a running loss, get a loop of their own
    afterwards, so that the sums over the batch which feed them can leave this one.
    """
    loop, body = given.loop, given.loop.body
    budget = Budget(given, frugal)
    trailing = _trailing(loop)
    tail = descendants(body, trailing)
    after = [var for var in body.outputs if var in tail]
    after += [new for old, new in zip(loop.carries, loop.updates) if old in trailing]
    read = [
        *after,
        *(x for node in body.nodes if tail.issuperset(node.outputs) for x in node.inputs),
    ]
    passed = [x for x in dict.fromkeys(read) if x not in tail and x not in budget.invariant]
    worthwhile = any(
        map(budget.mixes_rows, nodes_for(passed, ancestors(body, _others(loop, trailing))))
    )
    if not trailing or not worthwhile or any(var.ndim for var in passed):
        return _sink(given, budget)
    main = [n for n, var in enumerate(loop.carries) if var not in trailing]
    others = [n for n, var in enumerate(loop.carries) if var in trailing]
    own_ys = [y for y in loop.ys if y not in tail]
    late_ys = [y for y in loop.ys if y in tail]

    def first(consts: list[Value], carry: list[Value], rows: list[Value]) -> list[Value]:
        inputs = loop.consts + [loop.carries[n] for n in main] + loop.rows
        wanted = [loop.updates[n] for n in main] + own_ys + passed
        return evaluate(body, dict(zip(inputs, consts + carry + rows)), wanted, effects(body))

    def second(consts: list[Value], carry: list[Value], rows: list[Value]) -> list[Value]:
        known = dict(zip(loop.consts + trailing + passed, consts + carry + rows))
        return evaluate(body, known, [loop.updates[n] for n in others] + late_ys)

    ahead = given._replace(start=[given.start[n] for n in main])
    ahead = ahead.with_step(first, given.consts, given.xs)
    last, stacks, fed = split(_sink(ahead, Budget(ahead, frugal)), len(main), len(own_ys))
    start = [given.start[n] for n in others]
    totals, late = loop_over(second, given.consts, start, fed, loop.length, loop.reverse)
    carry = dict(zip(main + others, last + totals))
    stack_of = dict(zip(own_ys + late_ys, stacks + late))
    return [carry[n] for n in sorted(carry)] + [stack_of[y] for y in loop.ys]


def _others(loop: ScanBody, trailing: Collection[Var]) -> list[Var]:
    """The updates of the carries that do not trail."""
    return [new for old, new in zip(loop.carries, loop.updates) if old not in trailing]


def _trailing(loop: ScanBody) -> list[Var]:
    """The scalar carries that no larger carry and no effect depends on."""
    scalars = [var for var in loop.carries if not var.ndim]
    roots = [var for node in effects(loop.body) for var in node.inputs] + _others(loop, scalars)
    needed = across_steps(partial(ancestors, loop.body), roots, zip(loop.carries, loop.updates))
    return [var for var in scalars if var not in needed]


def _sink(given: PendingScan, budget: Budget) -> list[Value]:
    """The scan's results, with the work that only its ys need done afterwards where that pays."""
    loop, body = given.loop, given.loop.body
    core, ys = ancestors(body, loop.updates), set(loop.ys)
    free = {*budget.invariant, *loop.rows, *ys}
    # On the source's side are the nodes that leave, and the values that they read.
    network = Network()

    def cost(var: Var) -> int:
        return 0 if var in free else stacking(var) if budget.affords(var) else UNCUT

    for var in loop.carries:
        network.add(var, SINK, cost(var))
    for node in body.nodes:
        if node.outputs and budget.invariant.issuperset(node.outputs):
            continue
        for var in node.outputs:
            network.add(var, node, cost(var) + 2 * (node.primitive in costs.VIEWS))
            for user in body.users[var]:
                network.add(node, user)
        if node.checks or not core.isdisjoint(node.outputs) or not budget.can_batch(node):
            network.add(node, SINK)
            continue
        network.add(SOURCE, node, budget.gain(node))
        if budget.weight_of(node) is not None:
            network.add(node, SINK, cost(node.outputs[0]))
        for var in node.inputs:
            network.add(node, var)
    outside = network.cut()
    moved = [node for node in body.nodes if node in outside]
    read = [*(var for node in moved for var in node.inputs), *loop.ys]
    crossing = [
        x for x in dict.fromkeys(read) if x.node not in outside and x not in budget.invariant
    ]
    emitted = [var for var in crossing if var not in loop.rows]

    def step(consts: list[Value], carry: list[Value], rows: list[Value]) -> list[Value]:
        known = dict(zip(body.inputs, consts + carry + rows))
        return evaluate(body, known, loop.updates + emitted, effects(body))

    last, stacks = loop_over(step, *given[1:], loop.length, loop.reverse)
    last = [
        x if old is new else end
        for old, new, x, end in zip(loop.carries, loop.updates, given.start, last)
    ]
    return last + _for_all_steps(given, dict(zip(loop.rows + emitted, given.xs + stacks)), loop.ys)
