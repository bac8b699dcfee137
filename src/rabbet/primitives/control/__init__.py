"""The primitives that hold graphs: `scan`, `while` and `cond`.

No result is weak, and an operand's weak flag is ignored.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from rabbet.base import dtypes
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import Dim
from rabbet.graph.interpreter import build, interpret
from rabbet.graph.nodes import Graph, Node, Primitive
from rabbet.graph.values import Type, Value, Var
from rabbet.primitives.shapes import addressable

T = TypeVar("T")
FLAG = Type(dtypes.bool_, ())


def split(items: Sequence[T], *counts: int) -> list[list[T]]:
    """Consecutive groups with these counts, and then the rest."""
    groups, start = [], 0
    for count in counts:
        groups.append(list(items[start : start + count]))
        start += count
    return [*groups, list(items[start:])]


def strong_types(values: Sequence[Value]) -> list[Type]:
    return [Type(value.dtype, value.shape) for value in values]


def _expect(what: str, given: Sequence[Type], expected: Sequence[Type]) -> None:
    if [type[:2] for type in given] != [type[:2] for type in expected]:
        shown = [", ".join(map(str, types)) for types in (given, expected)]
        raise ShapeError(f"{what} are ({shown[0]}) where ({shown[1]}) are expected")


def _infer_scan(
    *operands: Type, body: Graph, length: Dim, reverse: bool, consts: int, carries: int
) -> list[Type]:
    fixed, carry, x_rows = split(strong_types(body.inputs), consts, carries)
    updated, y_rows = split(strong_types(body.outputs), carries)
    xs, ys = ([addressable(t.dtype, (length, *t.shape)) for t in rows] for rows in (x_rows, y_rows))
    _expect("scan: the operands", operands, fixed + carry + xs)
    _expect("scan: the new carries", updated, carry)
    return carry + ys


def _run_scan(
    *operands: np.ndarray, body: Graph, length: int, reverse: bool, consts: int, carries: int
) -> list[np.ndarray]:
    fixed, carry, xs = split(operands, consts, carries)
    rows: Any = body.outputs[carries:]
    ys = [np.empty((length, *row.shape), row.dtype) for row in rows]
    for step in range(length)[:: -1 if reverse else 1]:
        results = interpret(body, [*fixed, *carry, *(x[step, ...] for x in xs)])
        carry = results[:carries]
        for y, row in zip(ys, results[carries:]):
            y[step] = row
    return carry + ys


# (*consts, *carry, *xs) -> (*carry, *ys), through a body from (*consts, *carry, *rows of xs) to
# (*carry, *rows of ys). With `reverse` the last rows come first; row i of ys is still of row i.
scan: Primitive = Primitive(
    "scan",
    _infer_scan,
    _run_scan,
    lambda *args: gradients.of_scan(*args),
    lambda *args, **params: batching.of_scan(*args, **params),
    heavy=True,
)


def _infer_while(*operands: Type, test: Graph, body: Graph, consts: int) -> list[Type]:
    carry = strong_types(body.inputs[consts:])
    for graph in (test, body):
        _expect("while: the operands", operands, strong_types(graph.inputs))
    _expect("while: the test's results", strong_types(test.outputs), [FLAG])
    _expect("while: the new carries", strong_types(body.outputs), carry)
    return carry


def _run_while(*operands: np.ndarray, test: Graph, body: Graph, consts: int) -> list[np.ndarray]:
    fixed, carry = split(operands, consts)
    while interpret(test, fixed + carry)[0]:
        carry = interpret(body, fixed + carry)
    return carry


# (*consts, *carry) -> carry. Both graphs take the operands; `test` gives one bool.
while_: Primitive = Primitive(
    "while",
    _infer_while,
    _run_while,
    lambda *args: gradients.of_while(*args),
    lambda *args, **params: batching.of_while(*args, **params),
    heavy=True,
)


def _infer_cond(*operands: Type, branches: tuple[Graph, Graph]) -> list[Type]:
    results = strong_types(branches[0].outputs)
    for branch in branches:
        _expect("cond: the operands", operands, [FLAG, *strong_types(branch.inputs)])
        _expect("cond: a branch's results", strong_types(branch.outputs), results)
    return results


# (predicate, *operands) -> the results of branches[predicate].
cond: Primitive = Primitive(
    "cond",
    _infer_cond,
    lambda predicate, *operands, branches: interpret(branches[bool(predicate)], operands),
    lambda *args: gradients.of_cond(*args),
    lambda *args, **params: batching.of_cond(*args, **params),
    heavy=True,
)
CONTROL = frozenset({scan, while_, cond})


def has_control(graph: Graph) -> bool:
    return any(node.primitive in CONTROL for node in graph.nodes)


# (consts, carry, rows of xs) -> (*carry, *rows of ys)
StepFunction = Callable[[list[Value], list[Value], list[Value]], Sequence[Value]]


@dataclass(frozen=True)
class ScanBody:
    """The parts of a scan's body."""

    body: Graph
    length: Dim
    reverse: bool
    consts: list[Var]
    carries: list[Var]
    rows: list[Var]
    updates: list[Var]
    ys: list[Var]

    @staticmethod
    def of(body: Graph, length: Dim, reverse: bool, consts: int, carries: int) -> "ScanBody":
        """From a scan's parameters."""
        parts = split(body.inputs, consts, carries) + split(body.outputs, carries)
        return ScanBody(body, length, reverse, *parts)

    @property
    def batch(self) -> Dim:
        """The likeliest size of a batch: the first axis of the plainest matrices that vary."""
        shapes = [var.shape for var in self.carries + self.rows if var.ndim > 1] or [(1,)]
        rank = min(map(len, shapes))
        sizes = [shape[0] for shape in shapes]
        return max((shape[0] for shape in shapes if len(shape) == rank), key=sizes.count)


class PendingScan(NamedTuple):
    """A scan that is yet to be applied: its loop, and its operands."""

    loop: ScanBody
    consts: list[Value]
    start: list[Value]
    xs: list[Value]

    @staticmethod
    def of(node: Node, operands: Sequence[Value]) -> "PendingScan":
        loop = ScanBody.of(**node.params)
        return PendingScan(loop, *split(operands, len(loop.consts), len(loop.carries)))

    def with_step(self, step: StepFunction, consts: list[Value], xs: list[Value]) -> "PendingScan":
        """A scan of the same steps from the same start, with another body."""
        params = _scan_params(step, consts, self.start, xs, self.loop.length, self.loop.reverse)
        return PendingScan(ScanBody.of(**params), consts, self.start, xs)


def _scan_params(
    step: StepFunction,
    consts: Sequence[Value],
    carry: Sequence[Value],
    xs: Sequence[Value],
    length: Dim,
    reverse: bool,
) -> dict[str, Any]:
    types = strong_types([*consts, *carry]) + [Type(x.dtype, x.shape[1:]) for x in xs]
    body = build(lambda *values: step(*split(values, len(consts), len(carry))), types)
    counts = {"consts": len(consts), "carries": len(carry)}
    return {"body": body, "length": length, "reverse": reverse, **counts}


def loop_over(
    step: StepFunction,
    consts: Sequence[Value],
    carry: Sequence[Value],
    xs: Sequence[Value],
    length: Dim,
    reverse: bool = False,
) -> list[list[Value]]:
    """The last carry and the ys of a scan."""
    params = _scan_params(step, consts, carry, xs, length, reverse)
    return split(scan.bind(*consts, *carry, *xs, **params), len(carry))


def loop_while(
    test: Callable[[list[Value], list[Value]], Value],
    step: Callable[[list[Value], list[Value]], Sequence[Value]],
    consts: Sequence[Value],
    carry: Sequence[Value],
) -> list[Value]:
    """The last carry of a loop whose functions take (consts, carry)."""
    types, count = strong_types([*consts, *carry]), len(consts)
    graphs = {
        "test": build(lambda *values: [test(*split(values, count))], types),
        "body": build(lambda *values: step(*split(values, count)), types),
    }
    return list(while_.bind(*consts, *carry, **graphs, consts=count))


def choose(
    predicate: Value,
    if_false: Callable[..., Sequence[Value]],
    if_true: Callable[..., Sequence[Value]],
    operands: Sequence[Value],
) -> list[Value]:
    """The results of one of two functions of the operands."""
    branches = tuple(build(branch, strong_types(operands)) for branch in (if_false, if_true))
    return list(cond.bind(predicate, *operands, branches=branches))


# The rules are written in these same primitives, so they can be imported only now.
from rabbet.primitives.control import batching, gradients  # noqa: E402
