"""Dropping the operands, carries and results of loops and branches that nothing needs."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from rabbet.graph.builder import bind, thread
from rabbet.graph.interpreter import build
from rabbet.graph.nodes import Graph, Node
from rabbet.graph.subgraphs import ancestors, effects
from rabbet.graph.values import Value, Var
from rabbet.primitives.control import PendingScan, ScanBody, cond, has_control, scan, split, while_


class _Smaller(NamedTuple):
    """A node's stand-in, which takes and gives just some of its values."""

    inputs: Sequence[Var]
    outputs: Sequence[Var]
    params: dict[str, object]
    same: dict[Var, Var]  # further results, which equal other results or operands


def prune(graph: Graph) -> Graph:
    """The same function without dead work, be it inside loops and branches."""
    if not has_control(graph):
        return graph.pruned()
    live, kept = set(graph.outputs), []
    for node in reversed(graph.nodes):
        if not live.isdisjoint(node.outputs) or node.ordered or node.checks:
            shrink = _SHRINK.get(node.primitive.name)
            whole = _Smaller(node.inputs, node.outputs, node.params, {})
            smaller = shrink(node, live) if shrink else whole
            live.update(smaller.inputs, smaller.same.values())
            kept.append((node, smaller))

    def function(*inputs: Value) -> list[Value]:
        known, source = dict(zip(graph.inputs, inputs)), thread.source
        try:
            for node, (operands, outputs, params, same) in reversed(kept):
                thread.source = node.source or source
                results = bind(node.primitive, tuple([known[var] for var in operands]), params)
                known.update(zip(outputs, results, strict=True))
                known.update({var: known[other] for var, other in same.items()})
        finally:
            thread.source = source
        return [known[var] for var in graph.outputs]

    return build(function, [var.type for var in graph.inputs])


def _giving(graph: Graph, outputs: Sequence[Var]) -> Graph:
    return prune(Graph(graph.inputs, graph.nodes, tuple(outputs)))


def _used(graph: Graph, place: int) -> bool:
    return bool(graph.users[graph.inputs[place]]) or graph.inputs[place] in graph.outputs


def _taking(graph: Graph, places: Sequence[int]) -> Graph:
    return Graph(tuple(graph.inputs[place] for place in places), graph.nodes, graph.outputs)


def _live_carries(body: Graph, first: int, count: int, wanted: Sequence[Var]) -> list[int]:
    """The carries that the body's effects or the values in `wanted` depend on, in any step."""
    needed = {*wanted, *(var for node in effects(body) for var in node.inputs)}
    while True:
        needed = ancestors(body, needed)
        live = [place for place in range(count) if body.inputs[first + place] in needed]
        if needed.issuperset(updates := [body.outputs[place] for place in live]):
            return live
        needed.update(updates)


def _shrink_scan(node: Node, live: Collection[Var]) -> _Smaller:
    loop = ScanBody.of(**node.params)
    first, count = len(loop.consts), len(loop.carries)
    last, stacks = split(node.outputs, count)
    stack_of: dict[Var, Var] = dict(zip(loop.rows, PendingScan.of(loop, node.inputs).xs))  # type: ignore[arg-type]
    wanted = {stack: y for stack, y in zip(stacks, loop.ys) if stack in live}
    same = {
        stack: stack_of[y]
        for stack, y in wanted.items()
        if stack_of.setdefault(y, stack) is not stack
    }
    ys = {stack: y for stack, y in wanted.items() if stack not in same}
    ends = [old for old, result in zip(loop.carries, last) if result in live]
    carries = _live_carries(loop.body, first, count, [*ends, *ys.values()])
    body = _giving(loop.body, [*(loop.updates[place] for place in carries), *ys.values()])
    consts = [place for place in range(first) if _used(body, place)]
    rows = [place for place in range(first + count, len(node.inputs)) if _used(body, place)]
    places = [*consts, *(first + place for place in carries), *rows]
    return _Smaller(
        [node.inputs[place] for place in places],
        [*(last[place] for place in carries), *ys],
        node.params
        | {"body": _taking(body, places), "consts": len(consts), "carries": len(carries)},
        same,
    )


def _shrink_while(node: Node, live: Collection[Var]) -> _Smaller:
    test, body, first = prune(node.params["test"]), node.params["body"], node.params["consts"]
    wanted = [
        body.inputs[place]
        for place, result in enumerate(node.outputs, first)
        if result in live or _used(test, place)
    ]
    carries = _live_carries(body, first, len(node.outputs), wanted)
    body = _giving(body, [body.outputs[place] for place in carries])
    consts = [place for place in range(first) if _used(body, place) or _used(test, place)]
    places = [*consts, *(first + place for place in carries)]
    return _Smaller(
        [node.inputs[place] for place in places],
        [node.outputs[place] for place in carries],
        {"test": _taking(test, places), "body": _taking(body, places), "consts": len(consts)},
        {},
    )


def _shrink_cond(node: Node, live: Collection[Var]) -> _Smaller:
    predicate, *operands = node.inputs
    results = [place for place, var in enumerate(node.outputs) if var in live]
    branches = [
        _giving(branch, [branch.outputs[place] for place in results])
        for branch in node.params["branches"]
    ]
    places = [at for at in range(len(operands)) if any(_used(branch, at) for branch in branches)]
    return _Smaller(
        [predicate, *(operands[place] for place in places)],
        [node.outputs[place] for place in results],
        {"branches": tuple(_taking(branch, places) for branch in branches)},
        {},
    )


_SHRINK: dict[str, Callable[[Node, Collection[Var]], _Smaller]] = {
    scan.name: _shrink_scan,
    while_.name: _shrink_while,
    cond.name: _shrink_cond,
}
