"""Merging a scan into an earlier one that takes the same steps, as the scan in a gradient does."""

from collections.abc import Hashable, Sequence

from rabbet.graph.builder import bind
from rabbet.graph.interpreter import replay
from rabbet.graph.nodes import Graph, Node, map_graphs
from rabbet.graph.printer import digest
from rabbet.graph.rewriting import rewrite
from rabbet.graph.values import Value, Var
from rabbet.primitives.control import PendingScan, has_control, loop_over, scan, split
from rabbet.primitives.shapes import identity

_Table = dict[Hashable, int]


def merge_repeats(graph: Graph) -> Graph:
    """The graph in which one scan gives the results of all that repeat it, at every depth."""
    repeats = _find_repeats(graph)
    ready: dict[Node, Sequence[Value]] = {}

    def visit(node: Node, operands: tuple[Value, ...]) -> Sequence[Value] | None:
        if repeats.get(node):
            ready.update(_run_together(node, repeats[node], operands))
        return ready.pop(node, None)

    merged = rewrite(graph, visit) if any(repeats.values()) else graph
    # Bodies come last, since two that are joined may repeat each other's scans.
    nested = any(has_control(body) for node in merged.nodes for body in node.graphs())
    return rewrite(merged, bodies=merge_repeats) if nested else merged


def _find_repeats(graph: Graph) -> dict[Node, dict[Node, list[int]]]:
    """For each scan, those that repeat it, with the position in it of each of their carries."""
    repeats: dict[Node, dict[Node, list[int]]] = {}
    for node in graph.nodes:
        if node.primitive is not scan:
            continue
        rarest = min(node.inputs, key=lambda var: len(graph.users[var]), default=None)
        for earlier in dict.fromkeys(graph.users[rarest] if rarest else ()):
            if earlier in repeats and (positions := _same_carries(earlier, node)) is not None:
                repeats[earlier][node] = positions
                break
        else:
            repeats[node] = {}
    return repeats


def _same_carries(first: Node, second: Node) -> list[int] | None:
    """For each carry of the second scan, one of the first that equals it at every step."""
    a, b = scans = [PendingScan.of(node, node.inputs) for node in (first, second)]
    alike = a.loop.length == b.loop.length and a.loop.reverse == b.loop.reverse
    if second.ordered or not alike or not {*b.consts} <= {*a.consts} or not {*b.xs} <= {*a.xs}:
        return None
    # Suppose that carries which start equal stay so, and split them until the bodies agree.
    classes = _numbered([*a.start, *b.start])
    while True:
        table: _Table = {}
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


def _value_numbers(body: Graph, inputs: Sequence[Hashable], table: _Table) -> list[Hashable]:
    """Labels for a body's outputs, which are equal for common subexpressions."""
    labels: dict[Var, Hashable] = dict(zip(body.inputs, inputs, strict=True))
    for node in body.nodes:
        if node.primitive is identity:
            labels[node.outputs[0]] = labels[node.inputs[0]]
            continue
        number = table.setdefault(_key(node, [labels[var] for var in node.inputs]), len(table))
        labels.update({var: (number, n) for n, var in enumerate(node.outputs)})
    return [labels[var] for var in body.outputs]


def _run_together(
    first: Node, others: dict[Node, list[int]], operands: Sequence[Value]
) -> dict[Node, list[Value]]:
    outer, given = PendingScan.of(first, first.inputs), PendingScan.of(first, operands)
    loop, scans = given.loop, {first: list(range(len(given.start))), **others}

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
        for node, positions in scans.items():
            own = PendingScan.of(node, node.inputs)
            inputs = [const_of[x] for x in own.consts] + [carry[n] for n in positions]
            results = replay(own.loop.body, inputs + [row_of[x] for x in own.xs], once)
            outputs += results if node is first else results[len(positions) :]
        return outputs

    last, ys = loop_over(step, *given[1:], loop.length, loop.reverse)
    counts = [len(node.outputs) - len(positions) for node, positions in scans.items()]
    return {
        node: [last[n] for n in positions] + own
        for (node, positions), own in zip(scans.items(), split(ys, *counts))
    }
