"""Gradients that pay only for the rows of a long array that a step touches.

A carry that each step changes in a few places is not saved. What the step overwrote is, and the
backward loop puts that back. And a branch hands on the cotangents of the rows that it read, without
the zeros around them.
"""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple

from rabbet.base.dtypes import int64
from rabbet.base.sizes import Dim, at_most, names_in
from rabbet.graph.interpreter import build, replay, without_effects
from rabbet.graph.nodes import Graph, Node
from rabbet.graph.rewriting import rewrite
from rabbet.graph.subgraphs import evaluate
from rabbet.graph.values import Value, Var
from rabbet.primitives import elementwise as ew
from rabbet.primitives.calls import recomputed
from rabbet.primitives.control import (
    PendingScan,
    ScanBody,
    choose,
    cond,
    loop_over,
    scan,
    split,
    strong_types,
)
from rabbet.primitives.costs import elements, nbytes
from rabbet.primitives.cotangents import parts_of
from rabbet.primitives.indexing import check_index, gather, scatter
from rabbet.primitives.neural import counted
from rabbet.primitives.pointwise import astype, where
from rabbet.primitives.shapes import full_like, identity

Axes = tuple[int, ...]
_LEAST_BYTES = 2048  # a smaller array is copied as quickly as its rows are looked up


class History(NamedTuple):
    """`log` takes a step's inputs, and gives the old elements and the indices of each write."""

    log: Graph
    axes: list[Axes]

    def before(self, after: Value, logged: Sequence[Value]) -> Value:
        """The carry as it entered the step. All that is logged is of then, so any order does."""
        for axes, write in zip(self.axes, split(logged, *(1 + len(axes) for axes in self.axes))):
            after = scatter(after, *write, axes=axes, mode="set")
        return after


def history(loop: ScanBody, place: int) -> History | None:
    """The way back through the values of a carry, if each step changes little of it."""
    carry, own = loop.carries[place], len(loop.consts) + place
    if _origin(loop.body, place) != own:
        return None
    body = without_effects(loop.body)
    graph, axes = _places(body, place)

    def log(*inputs: Value) -> list[Value]:
        writes = zip(axes, split(replay(graph, inputs), *map(len, axes)))
        return [x for on, at in writes for x in (gather(inputs[own], *at, axes=on), *at)]

    found = build(log, strong_types(body.inputs)).pruned(effects=False)
    writes = split(found.outputs, *(1 + len(on) for on in axes))
    pays = _pays(carry, [(on, write[0]) for on, write in zip(axes, writes)], loop.length)
    return History(found, axes) if pays else None


def chosen_cotangents(
    predicate: Value, branches: Sequence[Graph], operands: Sequence[Value]
) -> list[Value]:
    """The results of one of two graphs. Where both add a few rows to zeros, that is done outside,
    so that the rows can be added to a total instead.
    """
    sparse: dict[int, Any] = {}
    for n, pair in enumerate(zip(*(branch.outputs for branch in branches))):
        sides: Any = [parts_of(var) for var in pair]
        rows = [(part.params["axes"], part.cotangent) for side in sides for part in side or ()]
        if None not in sides and rows and _pays(pair[0], rows):
            sparse[n] = sides
    graphs, count = [], len(branches[0].outputs)
    for side, branch in enumerate(branches):
        outputs = [var for n, var in enumerate(branch.outputs) if n not in sparse]
        for part in (part for sides in sparse.values() for part in sides[side]):
            outputs += [part.cotangent, *part.indices]
        graphs.append(branch.pruned(outputs))
    values = iter(_either(predicate, graphs, operands, count - len(sparse)))
    results = [
        full_like(var, 0) if n in sparse else next(values)
        for n, var in enumerate(branches[0].outputs)
    ]
    for side in (0, 1):
        for n, part in ((n, part) for n, sides in sparse.items() for part in sides[side]):
            added = islice(values, 1 + len(part.indices))
            results[n] = scatter(results[n], *added, axes=part.params["axes"], mode="add")
    return results


def _pays(whole: Value, picks: Sequence[tuple[Axes, Value]], steps: Dim = 1) -> bool:
    """Whether some rows are far less than a large array. Index 0 must be safe to use too, since it
    stands for the rows of a branch that was not taken.
    """
    safe = all(
        at_most(1, size) or at_most(steps, size) or size in rows.shape
        for axes, rows in picks
        for size in (whole.shape[axis] for axis in axes)
    )
    large = nbytes(whole) >= _LEAST_BYTES or bool(names_in(whole.shape))
    return safe and large and 8 * sum(elements(rows) for _, rows in picks) <= elements(whole)


def _either(
    predicate: Value, branches: Sequence[Graph], operands: Sequence[Value], shared: int = 0
) -> list[Value]:
    """The first results of the chosen graph, and then the others of each: zeros if not chosen."""

    def results(chosen: int, values: Sequence[Value]) -> list[Value]:
        first, rest = split(replay(branches[chosen], values), shared)
        zeros = [full_like(var, 0) for var in branches[1 - chosen].outputs[shared:]]
        return first + (zeros + rest if chosen else rest + zeros)

    return choose(predicate, lambda *xs: results(0, xs), lambda *xs: results(1, xs), operands)


def _updates(var: Var) -> tuple[Var, list[tuple[Node, int]]]:
    """What a value is an indexed update of, and the nodes on the way, each with its result."""
    way = []
    while (node := var.node) is not None:
        result = node.outputs.index(var)
        if (operand := _updated_operand(node, result)) is None:
            break
        way.append((node, result))
        var = node.inputs[operand]
    return var, way


def _origin(graph: Graph, result: int) -> int | None:
    """The place of the input that a result is an indexed update of."""
    var = _updates(graph.outputs[result])[0]
    return graph.inputs.index(var) if var.node is None else None


def _updated_operand(node: Node, result: int) -> int | None:
    if node.primitive in (scatter, identity):
        return 0
    if node.primitive not in (recomputed, cond, scan):
        return None
    origin, *others = {_origin(graph, result) for graph in node.graphs()}
    if origin is None or others:
        return None
    if node.primitive is scan:
        carried = result < node.params["carries"] and origin == node.params["consts"] + result
        return origin if carried else None
    return origin + (node.primitive is cond)


def _places(graph: Graph, result: int) -> tuple[Graph, list[Axes]]:
    """A graph from the same inputs to the indices of each write to a result, and their axes."""
    axes: list[Axes] = []

    def function(*inputs: Value) -> list[Value]:
        known, indices = dict(zip(graph.inputs, inputs)), []
        for node, place in _updates(graph.outputs[result])[1]:
            if node.primitive is scatter:
                axes.append(node.params["axes"])
                indices += evaluate(graph, known, node.inputs[2:])
            elif inner := [_places(each, place) for each in node.graphs()]:
                axes.extend(on for _, own in inner for on in own)
                operands = evaluate(graph, known, node.inputs)
                indices += _inner_places(node, [each for each, _ in inner], operands)
        return indices

    return build(function, strong_types(graph.inputs)).pruned(effects=False), axes


def _inner_places(node: Node, graphs: list[Graph], operands: list[Value]) -> list[Value]:
    """The results of graphs that stand in for a node's own."""
    if node.primitive is cond:
        return _either(operands[0], [rewrite(graph, _clamped) for graph in graphs], operands[1:])
    if node.primitive is recomputed:
        return replay(graphs[0], operands)
    loop, consts, start, xs = PendingScan.of(node, operands)
    advance = loop.body.pruned(loop.updates, effects=False)

    def step(*parts: list[Value]) -> list[Value]:
        inputs = [value for part in parts for value in part]
        return replay(advance, inputs) + replay(graphs[0], inputs)

    return loop_over(step, consts, start, xs, loop.length, loop.reverse)[1]


def _clamped(node: Node, operands: tuple[Value, ...]) -> list[Value] | None:
    """In place of a check that the real branch makes. Checks keep their order, so this one would
    come after the write, and the old elements could be read only from a copy.
    """
    if node.primitive is not check_index or not at_most(1, node.params["size"]):
        return None
    index, size = astype(operands[0], int64), counted(node.params["size"], int64)
    return [ew.minimum(ew.maximum(where(index < 0, index + size, index), 0), size - 1)]
