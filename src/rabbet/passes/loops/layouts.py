"""Holding a loop's carried matrices with their longer axis last, where vectors run along it."""

from collections.abc import Collection, Sequence

from rabbet.base.machine import LANES
from rabbet.base.sizes import Dim, Shape, ceil_div
from rabbet.graph.interpreter import replay
from rabbet.graph.nodes import Graph, Node
from rabbet.graph.rewriting import rewrite
from rabbet.graph.values import Value
from rabbet.primitives import shapes
from rabbet.primitives.control import PendingScan, loop_over, scan
from rabbet.primitives.costs import VIEWS
from rabbet.primitives.matmul import matmul
from rabbet.primitives.pointwise import Elementwise
from rabbet.primitives.reductions import Reduction
from rabbet.primitives.shapes import matrix_transpose

_WORTHWHILE = 0.8  # of the vectors that the matrix takes as it is


def lay_out_carries(graph: Graph) -> Graph:
    def visit(node: Node, operands: tuple[Value, ...]) -> Sequence[Value] | None:
        if node.primitive is not scan:
            return None
        return _with_long_rows(PendingScan.of(node, operands))

    return rewrite(graph, visit)


def _with_long_rows(given: PendingScan) -> list[Value] | None:
    """The results of a scan in which some stacks of matrices are transposed, if that pays.

    The choice goes by shape, so a gradient's two loops agree, and what passes between them is
    never transposed back.
    """
    loop = given.loop
    matrices = {var.shape[-2:] for var in loop.carries if var.ndim > 2}
    chosen = {shape for shape in matrices if _better_transposed(*shape)}
    for node in loop.body.nodes:
        if not _takes_any_layout(node):
            chosen -= {var.shape[-2:] for var in node.inputs + node.outputs}
    if not chosen:
        return None

    def transposed(values: Sequence[Value], like: Sequence[Value]) -> list[Value]:
        return [
            matrix_transpose(x) if _among(var, chosen) else x
            for x, var in zip(values, like, strict=True)
        ]

    def apply(node: Node, operands: tuple[Value, ...]) -> list[Value] | None:
        if not any(_among(var, chosen) for var in node.outputs):
            return None
        if node.primitive is matmul:
            return [matrix_transpose(matmul(*map(matrix_transpose, reversed(operands))))]
        params = node.params
        if node.primitive is shapes.update_slice:
            params = {name: (*each[:-2], each[-1], each[-2]) for name, each in params.items()}
        elif not isinstance(node.primitive, Elementwise):
            return None
        return [matrix_transpose(node.primitive(*map(matrix_transpose, operands), **params))]

    def step(consts: list[Value], carry: list[Value], rows: list[Value]) -> list[Value]:
        inputs = transposed(consts + carry + rows, loop.body.inputs)
        return transposed(replay(loop.body, inputs, apply), loop.body.outputs)

    consts, carry, rows = map(transposed, given[1:], (loop.consts, loop.carries, loop.rows))
    last, ys = loop_over(step, consts, carry, rows, loop.length, loop.reverse)
    return transposed(last + ys, loop.body.outputs)


def _among(value: Value, chosen: Collection[Shape]) -> bool:
    return value.ndim > 2 and value.shape[-2:] in chosen


def _better_transposed(rows: Dim, columns: Dim) -> bool:
    """Each row costs a vector more than it fills, for starting its loop or ending its sum."""
    if not isinstance(rows, int) or not isinstance(columns, int):
        return False
    as_it_is = rows * (ceil_div(columns, LANES) + 1)
    return columns * (ceil_div(rows, LANES) + 1) < _WORTHWHILE * as_it_is


def _takes_any_layout(node: Node) -> bool:
    if node.primitive is shapes.reshape:
        before, after = ([n for n in x.shape if n != 1] for x in (*node.inputs, *node.outputs))
        return before == after
    plain = node.primitive in (*VIEWS, shapes.update_slice, matmul)
    return plain or isinstance(node.primitive, Elementwise | Reduction)
