"""Splitting a loop's products with a weight, so that the parts that need no carry can move."""

from collections.abc import Sequence
from itertools import accumulate

from rabbet.base.dtypes import HALF
from rabbet.base.machine import WEIGHT_FETCH
from rabbet.base.sizes import estimate
from rabbet.graph.interpreter import replay
from rabbet.graph.nodes import Graph, Node
from rabbet.graph.subgraphs import ancestors, behind, descendants
from rabbet.graph.values import Value, Var
from rabbet.passes.loops.budget import Budget, stacking
from rabbet.primitives import shapes
from rabbet.primitives.control import PendingScan
from rabbet.primitives.matmul import matmul

_NARROWEST = 16  # columns that are worth taking out of a product


def split_products(given: PendingScan, budget: Budget) -> PendingScan:
    """`concat(x, h) @ w` as a sum of two products, and `(g @ w)[:, part]` as `g @ w[:, part]`."""
    loop, body = given.loop, given.loop.body
    late, core = descendants(body, loop.carries), ancestors(body, loop.updates)
    sums: dict[Node, Node] = {}  # a product, and the concat that it is of
    windows: dict[Node, tuple[Node, tuple[int, int]]] = {}  # a slice, its product and its columns
    for node in body.nodes:
        if budget.weight_of(node) is None:
            continue
        if (joined := _concat_in(node, late, budget)) is not None:
            sums[node] = joined
        elif node.inputs[1] in budget.invariant:
            windows |= {user: (node, span) for user, span in _spans(body, node, core).items()}
    if not sums and not windows:
        return given

    def step(consts: list[Value], carry: list[Value], rows: list[Value]) -> list[Value]:
        seen: dict[Node, tuple[Value, ...]] = {}
        narrow: dict[tuple[Node, tuple[int, int]], Value] = {}

        def apply(node: Node, operands: tuple[Value, ...]) -> list[Value] | None:
            seen[node] = operands
            if node in sums:
                is_late = [var in late for var in sums[node].inputs]
                on_left = node.inputs[0] in budget.invariant
                weight = shapes.matrix_transpose(operands[0]) if on_left else operands[1]
                total = _by_parts(seen[sums[node]], is_late, weight)
                return [shapes.reshaped(total, node.outputs[0].shape)]
            if node not in windows:
                return None
            product, (start, stop) = key = windows[node]
            if key not in narrow:
                a, weight = seen[product]
                narrow[key] = matmul(a, shapes.slice_axis(weight, 1, start, stop - start))
            shape, offset = node.outputs[0].shape, node.params["starts"][-1] - start
            return [shapes.reshaped(shapes.slice_axis(narrow[key], 1, offset, shape[-1]), shape)]

        return replay(body, consts + carry + rows, apply)

    return given.with_step(step, given.consts, given.xs)


def _concat_in(product: Node, late: set[Var], budget: Budget) -> Node | None:
    """The concat along a product's inner axis, if enough of it is known ahead of the loop."""
    (a, b), (result,) = product.inputs, product.outputs
    on_left = a in budget.invariant
    # Each part would be rounded to a half type, and so would their sum.
    if result.dtype in HALF or not budget.affords(result) or (on_left and b.shape[1] != 1):
        return None
    node = behind(b if on_left else a, (shapes.reshape,)).node
    if node is None or node.primitive is not shapes.concat:
        return None
    (whole,) = node.outputs
    if node.params["axis"] != whole.ndim - 1 or whole.shape[-1] != a.shape[1] or whole not in late:
        return None
    early = sum(estimate(var.shape[-1]) for var in node.inputs if var not in late)
    gain = WEIGHT_FETCH * early * estimate(result.shape[0 if on_left else 1])
    return node if early >= _NARROWEST and gain > stacking(result) else None


def _by_parts(parts: Sequence[Value], is_late: list[bool], weight: Value) -> Value:
    starts = [0, *accumulate(part.shape[-1] for part in parts)]

    def product(late: bool) -> Value:
        positions = [n for n, flag in enumerate(is_late) if flag == late]
        columns = _joined([parts[n] for n in positions], parts[0].ndim - 1)
        if positions[-1] - positions[0] < len(positions):
            rows = shapes.slice_axis(weight, 0, starts[positions[0]], columns.shape[-1])
        else:
            runs = [
                shapes.slice_axis(weight, 0, starts[at], parts[at].shape[-1]) for at in positions
            ]
            rows = _joined(runs, 0)
        count = columns.type.size // columns.shape[-1] if columns.shape[-1] != 0 else 0
        return matmul(shapes.reshaped(columns, (count, columns.shape[-1])), rows)

    return product(True) + product(False)


def _joined(parts: list[Value], axis: int) -> Value:
    return parts[0] if len(parts) == 1 else shapes.concat(*parts, axis=axis)


def _spans(body: Graph, product: Node, core: set[Var]) -> dict[Node, tuple[int, int]]:
    """If a product is only read in runs of columns, of which the carries need just some: for
    each such slice, the columns to compute for it.
    """
    (result,) = product.outputs
    width, users = result.shape[1], body.users[result]
    if len(users) == 1 and users[0].primitive is shapes.reshape and result not in body.outputs:
        (result,) = users[0].outputs
    if not isinstance(width, int) or result.shape[-1:] != (width,) or result in body.outputs:
        return {}
    spans = {}
    for user in body.users[result]:
        if user.primitive is not shapes.slice_ or set(user.params["steps"]) != {1}:
            return {}
        start, shape = user.params["starts"][-1], user.params["shape"]
        if shape[:-1] != result.shape[:-1] or not isinstance(start + shape[-1], int):
            return {}
        spans[user] = (start, start + shape[-1])
    needed = {user: span for user, span in spans.items() if user.outputs[0] in core} or spans
    if not needed:
        return {}
    hull = min(start for start, _ in needed.values()), max(stop for _, stop in needed.values())
    if width - (hull[1] - hull[0]) < _NARROWEST:
        return {}
    return {
        user: hull if hull[0] <= a and b <= hull[1] else (a, b) for user, (a, b) in spans.items()
    }
