"""Dropping the operands, carries and results of loops and branches that nothing needs."""

from collections.abc import Collection, Sequence
from functools import partial
from typing import NamedTuple

from rabbet.graph.nodes import Graph, Node
from rabbet.graph.rewriting import rewrite
from rabbet.graph.subgraphs import across_steps, ancestors, effects
from rabbet.graph.values import Value, Var
from rabbet.primitives.control import ScanBody, cond, has_control, scan, split, while_


class _Smaller(NamedTuple):
    """A node's stand-in, which takes and gives just some of its values."""

    inputs: Sequence[Var]
    outputs: Sequence[Var]
    params: dict[str, object]
    same: dict[Var, Var]  # further results, which equal other results or operands


def prune(graph: Graph) -> Graph:
    """Dead code elimination. Liveness runs backward into each body, and prunes it on the way."""
    if not has_control(graph):
        return graph.pruned()
    live, needed = set(graph.outputs), dict[Node, _Smaller]()
    for node in reversed(graph.nodes):
        if not live.isdisjoint(node.outputs) or node.ordered or node.checks:
            needed[node] = smaller = _SHRINK.get(node.primitive, _whole)(node, live)
            live.update(smaller.inputs, smaller.same.values())

    def visit(node: Node, operands: tuple[Value, ...]) -> Sequence[Value]:
        known = dict(zip(node.inputs, operands))
        if smaller := needed.get(node):
            results = node.primitive.bind(*[known[x] for x in smaller.inputs], **smaller.params)
            known.update(zip(smaller.outputs, results, strict=True))
            known.update({var: known[other] for var, other in smaller.same.items()})
        return [known.get(var, var) for var in node.outputs]  # nothing reads a dead one

    return rewrite(graph, visit)


def _whole(node: Node, live: Collection[Var]) -> _Smaller:
    return _Smaller(node.inputs, node.outputs, node.params, {})


def _giving(graph: Graph, outputs: Sequence[Var]) -> Graph:
    return prune(Graph(graph.inputs, graph.nodes, tuple(outputs)))


def _used(graph: Graph, n: int) -> bool:
    return graph.uses(graph.inputs[n]) > 0


def _taking(graph: Graph, positions: Sequence[int]) -> Graph:
    return Graph(tuple(graph.inputs[n] for n in positions), graph.nodes, graph.outputs)


def _live_carries(body: Graph, first: int, count: int, wanted: Sequence[Var]) -> list[int]:
    """The carries that the body's effects or the values in `wanted` depend on, in any step."""
    carries = body.inputs[first : first + count]
    guarded = [var for node in effects(body) for var in node.inputs]
    needed = across_steps(partial(ancestors, body), [*wanted, *guarded], zip(carries, body.outputs))
    return [n for n, var in enumerate(carries) if var in needed]


def _shrink_scan(node: Node, live: Collection[Var]) -> _Smaller:
    loop = ScanBody.of(**node.params)
    first, count = len(loop.consts), len(loop.carries)
    last, stacks = split(node.outputs, count)
    stack_of = dict(zip(loop.rows, node.inputs[first + count :]))
    wanted = {stack: y for stack, y in zip(stacks, loop.ys) if stack in live}
    same = {
        stack: stack_of[y]
        for stack, y in wanted.items()
        if stack_of.setdefault(y, stack) is not stack
    }
    ys = {stack: y for stack, y in wanted.items() if stack not in same}
    ends = [old for old, result in zip(loop.carries, last) if result in live]
    carries = _live_carries(loop.body, first, count, [*ends, *ys.values()])
    body = _giving(loop.body, [*(loop.updates[n] for n in carries), *ys.values()])
    consts = [n for n in range(first) if _used(body, n)]
    rows = [n for n in range(first + count, len(node.inputs)) if _used(body, n)]
    positions = [*consts, *(first + n for n in carries), *rows]
    return _Smaller(
        [node.inputs[n] for n in positions],
        [*(last[n] for n in carries), *ys],
        node.params
        | {"body": _taking(body, positions), "consts": len(consts), "carries": len(carries)},
        same,
    )


def _shrink_while(node: Node, live: Collection[Var]) -> _Smaller:
    test, body, first = prune(node.params["test"]), node.params["body"], node.params["consts"]
    wanted = [
        body.inputs[n]
        for n, result in enumerate(node.outputs, first)
        if result in live or _used(test, n)
    ]
    carries = _live_carries(body, first, len(node.outputs), wanted)
    body = _giving(body, [body.outputs[n] for n in carries])
    consts = [n for n in range(first) if _used(body, n) or _used(test, n)]
    positions = [*consts, *(first + n for n in carries)]
    return _Smaller(
        [node.inputs[n] for n in positions],
        [node.outputs[n] for n in carries],
        {"test": _taking(test, positions), "body": _taking(body, positions), "consts": len(consts)},
        {},
    )


def _shrink_cond(node: Node, live: Collection[Var]) -> _Smaller:
    predicate, *operands = node.inputs
    results = [n for n, var in enumerate(node.outputs) if var in live]
    branches = [
        _giving(branch, [branch.outputs[n] for n in results]) for branch in node.params["branches"]
    ]
    positions = [at for at in range(len(operands)) if any(_used(branch, at) for branch in branches)]
    return _Smaller(
        [predicate, *(operands[n] for n in positions)],
        [node.outputs[n] for n in results],
        {"branches": tuple(_taking(branch, positions) for branch in branches)},
        {},
    )


_SHRINK = {scan: _shrink_scan, while_: _shrink_while, cond: _shrink_cond}
