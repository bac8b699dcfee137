"""Merging a scan into an earlier one that takes the same steps, as the scan in a gradient does."""

from collections.abc import Hashable, Sequence
from typing import Any

from rabbet.graph.builder import bind
from rabbet.graph.interpreter import build, replay
from rabbet.graph.nodes import Graph, Node
from rabbet.graph.printer import digest
from rabbet.graph.rewriting import map_graphs, rewrite
from rabbet.graph.values import Value, Var
from rabbet.primitives.control import PendingScan, ScanBody, has_control, loop_over, scan, split
from rabbet.primitives.shapes import identity


def merge_repeats(graph: Graph) -> Graph:
    """The graph in which one scan gives the results of all that repeat it, at every depth."""
    if not has_control(graph):
        return graph
    repeats = _find_repeats(graph)
    ready: dict[Node, Sequence[Value]] = {}

    def visit(node: Node, operands: tuple[Value, ...]) -> Sequence[Value] | None:
        if node in ready:
            return ready.pop(node)
        if repeats.get(node):
            ready.update(_run_together(node, repeats[node], operands))
            return ready.pop(node)
        return None

    return rewrite(graph, visit, bodies=merge_repeats)


def _find_repeats(graph: Graph) -> dict[Node, dict[Node, list[int]]]:
    """For each scan, those that repeat it, with the place in it of each of their carries."""
    repeats: dict[Node, dict[Node, list[int]]] = {}
    for node in graph.nodes:
        if node.primitive is not scan:
            continue
        rarest = min(node.inputs, key=lambda var: len(graph.users[var]), default=None)
        for earlier in dict.fromkeys(graph.users[rarest] if rarest else ()):
            if earlier in repeats and (places := _same_carries(earlier, node)) is not None:
                repeats[earlier][node] = places
                break
        else:
            repeats[node] = {}
    return repeats


def _same_carries(first: Node, second: Node) -> list[int] | None:
    """For each carry of the second scan, one of the first that equals it at every step."""
    a, b = scans = [
        PendingScan.of(ScanBody.of(**node.params), node.inputs) for node in (first, second)
    ]
    alike = a.loop.length == b.loop.length and a.loop.reverse == b.loop.reverse
    if second.ordered or not alike or not {*b.consts} <= {*a.consts} or not {*b.xs} <= {*a.xs}:
        return None
    # Suppose that carries which start equal stay so, and split them until the bodies agree.
    classes = _numbered([*a.start, *b.start])
    while True:
        table: dict[Hashable, int] = {}
        updates = []
        for each, own in zip(scans, split(classes, len(a.start))):
            inputs = [*each.consts, *own, *((x,) for x in each.xs)]
            updates += _value_numbers(each.loop.body, inputs, table)[: len(own)]
        finer = _numbered(list(zip(classes, updates)))
        if finer == classes:
            break
        classes = finer
    own, others = split(classes, len(a.start))
    return [own.index(number) for number in others] if {*others} <= {*own} else None


def _numbered(items: Sequence[Hashable]) -> list[int]:
    """Equal numbers for equal items."""
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(item, len(numbers)) for item in items]


def _key(node: Node, operands: Sequence[Hashable]) -> Hashable:
    if node.ordered:
        return node
    # A constant's text leaves its dtype and shape to its type.
    types = tuple(var.type for var in node.outputs)
    return node.primitive, tuple(operands), types, repr(map_graphs(node.params, digest))


def _value_numbers(body: Graph, inputs: Sequence[Any], table: dict[Hashable, int]) -> list[Any]:
    """Labels for a body's outputs, which are equal if the same work on equal inputs gives them."""
    labels: dict[Var, Hashable] = dict(zip(body.inputs, inputs, strict=True))
    for node in body.nodes:
        if node.primitive is identity:
            labels[node.outputs[0]] = labels[node.inputs[0]]
            continue
        number = table.setdefault(_key(node, [labels[var] for var in node.inputs]), len(table))
        labels.update({var: (number, place) for place, var in enumerate(node.outputs)})
    return [labels[var] for var in body.outputs]


def _run_together(
    first: Node, others: dict[Node, list[int]], operands: Sequence[Value]
) -> dict[Node, list[Value]]:
    loop = ScanBody.of(**first.params)
    outer, given = PendingScan.of(loop, first.inputs), PendingScan.of(loop, operands)
    members = {first: list(range(len(loop.carries))), **others}

    def step(consts: list[Value], carry: list[Value], rows: list[Value]) -> list[Value]:
        const_of, row_of = dict(zip(outer.consts, consts)), dict(zip(outer.xs, rows))
        done: dict[Hashable, Sequence[Value]] = {}

        def once(node: Node, operands: tuple[Value, ...]) -> Sequence[Value]:
            if node.primitive is identity:
                return operands
            if (key := _key(node, operands)) not in done:
                done[key] = bind(node.primitive, operands, node.params)
            return done[key]

        outputs: list[Value] = []
        for node, places in members.items():
            own = PendingScan.of(ScanBody.of(**node.params), node.inputs)
            inputs = [const_of[x] for x in own.consts] + [carry[place] for place in places]
            results = replay(own.loop.body, inputs + [row_of[x] for x in own.xs], once)
            outputs += results if node is first else results[len(places) :]
        return outputs

    def merged_within(*parts: list[Value]) -> list[Value]:
        values = [value for part in parts for value in part]
        body = build(lambda *xs: step(*split(xs, *map(len, parts[:2]))), [x.type for x in values])
        return replay(merge_repeats(body), values)

    last, ys = loop_over(merged_within, *given[1:], loop.length, loop.reverse)
    counts = [len(node.outputs) - len(places) for node, places in members.items()]
    return {
        node: [last[place] for place in places] + own
        for (node, places), own in zip(members.items(), split(ys, *counts))
    }
