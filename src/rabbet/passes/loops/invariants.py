"""Work that is the same at every step: done once before the loop, unless it is free."""

from collections.abc import Sequence
from typing import Any

from rabbet.base.sizes import at_most
from rabbet.graph.interpreter import replay
from rabbet.graph.nodes import Graph, Node
from rabbet.graph.rewriting import made_by
from rabbet.graph.subgraphs import behind, effects, evaluate
from rabbet.graph.values import Value, Var
from rabbet.primitives import shapes
from rabbet.primitives.barrier import barrier
from rabbet.primitives.control import PendingScan, loop_while, split, while_
from rabbet.primitives.costs import SOURCES, VIEWS


class _Recipes:
    """How to make some values again inside a body, from the fewest and smallest operands.

    Repeating an element or counting costs a kernel nothing, whereas an operand must be read.
    """

    def __init__(self, values: Sequence[Value]) -> None:
        self.values, self.nodes = values, dict[Node, None]()
        self.operands = list(dict.fromkeys(leaf for x in values for leaf in self._leaves(x)))

    def _leaves(self, value: Value) -> list[Value]:
        if not _is_free(value):
            return [value]
        node: Node = value.node  # type: ignore[attr-defined]
        leaves = [leaf for operand in node.inputs for leaf in self._leaves(operand)]
        self.nodes[node] = None
        return leaves

    def inside(self, operands: Sequence[Value]) -> list[Value]:
        parts: Any = tuple(self.operands), tuple(self.nodes), tuple(self.values)
        return replay(Graph(*parts), operands)


def _is_free(value: Value) -> bool:
    node = behind(value, VIEWS - {shapes.broadcast}).node if isinstance(value, Var) else None
    if node is not None and node.primitive is shapes.constant:
        return node.params["value"].data.size == 1
    return node is not None and (node.primitive in SOURCES or node.primitive is shapes.broadcast)


class _Lifted:
    """A body whose invariant work has been applied at the caller's level.

    runs: whether the body is sure to run, so that what may raise can go first too.
    """

    def __init__(self, body: Graph, fixed: dict[Var, Value], runs: bool) -> None:
        self.body, moved = body, dict[Node, None]()
        known, ordered = dict(fixed), body.ordered
        for node in body.nodes:
            if node.primitive is barrier:
                # Weights need no recomputing, and what is made from them should be made once.
                passed = {new: old for new, old in zip(node.outputs, node.inputs) if old in known}
                known.update({new: known[old] for new, old in passed.items()})
            elif all(var in known for var in node.inputs) and _may_move(node, runs and not ordered):
                evaluate(Graph((), (node,), ()), known, node.outputs, [node])
                moved[node] = None
        self.effects = [node for node in effects(body) if node not in moved]
        read = [var for node in body.nodes if node not in moved for var in node.inputs]
        self.needed = [var for var in dict.fromkeys([*read, *body.outputs]) if var in known]
        self.values = [known[var] for var in self.needed]

    def run(self, invariants: Sequence[Value], varying: dict[Var, Value]) -> list[Value]:
        known = varying | dict(zip(self.needed, invariants, strict=True))
        return evaluate(self.body, known, self.body.outputs, self.effects)


def _may_move(node: Node, even_checks: bool) -> bool:
    endless = node.primitive is while_ or any(
        inner.primitive is while_ for body in node.graphs() for inner in body.walk()
    )
    return not node.ordered and (even_checks or not (node.checks or endless))


def _same_rows(xs: Value) -> Value | None:
    """The row of an array that repeats one along its first axis."""
    if not (node := made_by(xs, shapes.broadcast)):
        return None
    (x,) = node.inputs
    if x.ndim == xs.ndim and x.shape[0] != 1:
        return None
    return shapes.broadcast_to(shapes.reshaped(x, x.shape[x.ndim == xs.ndim :]), xs.shape[1:])


def scan_without_invariants(given: PendingScan) -> PendingScan:
    """The scan with its invariant work done first. Carries and rows that never change count."""
    loop = given.loop
    fixed = dict(zip(loop.consts, given.consts))
    fixed |= {old: x for old, new, x in zip(loop.carries, loop.updates, given.start) if old is new}
    fixed |= {row: x for row, xs in zip(loop.rows, given.xs) if (x := _same_rows(xs))}
    lifted = _Lifted(loop.body, fixed, at_most(1, loop.length))
    recipes = _Recipes(lifted.values)
    stacks = list(dict.fromkeys(xs for row, xs in zip(loop.rows, given.xs) if row not in fixed))

    def step(consts: list[Value], carry: list[Value], rows: list[Value]) -> list[Value]:
        row_of = dict(zip(stacks, rows))
        varying = {row: row_of[xs] for row, xs in zip(loop.rows, given.xs) if row not in fixed}
        results = lifted.run(recipes.inside(consts), varying | dict(zip(loop.carries, carry)))
        steady = [old is new for old, new in zip(loop.carries, loop.updates)]
        updates = [old if same else new for old, new, same in zip(carry, results, steady)]
        return updates + results[len(carry) :]

    return given.with_step(step, recipes.operands, stacks)


def while_without_invariants(
    operands: Sequence[Value], test: Graph, body: Graph, consts: int
) -> list[Value]:
    """The results of a while loop whose invariant work is done first."""
    fixed, start = split(operands, consts)
    parts = [_Lifted(graph, dict(zip(graph.inputs, fixed)), False) for graph in (test, body)]
    recipes = _Recipes(parts[0].values + parts[1].values)

    def run(which: int, consts: list[Value], carry: list[Value]) -> list[Value]:
        invariants = split(recipes.inside(consts), len(parts[0].values))[which]
        return parts[which].run(
            invariants, dict(zip(parts[which].body.inputs[len(fixed) :], carry))
        )

    return loop_while(
        lambda *both: run(0, *both)[0], lambda *both: run(1, *both), recipes.operands, start
    )
