"""Doing less: folded constants, merged nodes, cheaper forms. No rule changes a bit of + - * /."""

import math
from functools import cache
from typing import Any

import numpy as np

from rabbet.base import dtypes
from rabbet.base.errors import RabbetError
from rabbet.base.settings import config
from rabbet.base.sizes import Dim, at_most, estimate, names_in
from rabbet.graph.builder import run_reference
from rabbet.graph.nodes import Graph, Node, Primitive
from rabbet.graph.rewriting import Rule, made_by, rewrite
from rabbet.graph.subgraphs import behind
from rabbet.graph.values import Const, Literal, Value, Var
from rabbet.passes.simplify import views
from rabbet.passes.simplify.lower import required, sum_of_products, unchanged
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives.barrier import barrier
from rabbet.primitives.indexing import check_index
from rabbet.primitives.matmul import matmul
from rabbet.primitives.pointwise import Elementwise, chain, where
from rabbet.primitives.reductions import Reduction
from rabbet.primitives.shapes import broadcast_to, matrix_transpose, reshaped

_MOST_FOLDED = 4096  # elements
_LARGE = 1 << 16  # elements
_SHORT = 4  # a side of a matrix that is too short for the matmul kernel to gain from
_NARROW = 128  # columns: too few for that kernel's threads, where a sum's threads share the rows


def simplify(graph: Graph, last: bool = True) -> Graph:
    """Before the `last` run barriers stay, so that what a checkpoint recomputes is not merged."""
    optional = "simplify" not in config.disabled_passes

    def visit(node: Node, operands: tuple[Value, ...]) -> list[Value] | None:
        if optional and node.primitive is shapes.transpose:
            return _transposed_product(node, operands[0], graph)
        return None

    @cache
    def rules(primitive: Primitive) -> list[Rule]:
        return required(primitive) + (optional_rules(primitive, last) if optional else [])

    result = rewrite(graph, visit, rules, merge=optional, bodies=lambda body: simplify(body, last))
    if last and any(node.primitive is barrier for node in result.nodes):
        return rewrite(result, rules=lambda primitive: [unchanged] * (primitive is barrier))
    return result


@cache
def optional_rules(primitive: Primitive, last: bool) -> list[Rule]:
    rules = views.rules(primitive)
    if isinstance(primitive, Elementwise) or primitive is check_index:
        rules += [views.before_views, _fold, *_ARITHMETIC.get(primitive, ())]
    elif isinstance(primitive, Reduction):
        rules += [views.reduce_in_place, _fold]
    elif primitive is shapes.constant:
        rules.append(_uniform)
    elif primitive is matmul and last:
        rules.append(_thin_matmul)
    return rules


def _data(x: Any) -> np.ndarray | None:
    """The elements of a constant, or of a small view of one."""
    node = x.node
    if node is None or node.primitive is shapes.constant:
        return node and node.params["value"].data
    small = not names_in(x.shape) and x.type.size <= _MOST_FOLDED
    if small and node.primitive in (shapes.broadcast, shapes.reshape):
        inner = _data(node.inputs[0])
        return None if inner is None else node.primitive.reference(inner, **node.params)
    return None


def repeated_number(x: Value) -> Any:
    """The one real number that a value repeats, or None."""
    x = views.distinct(x)
    data = _data(x) if x.type.size == 1 and x.dtype not in dtypes.COMPLEX else None
    return None if data is None else dtypes.widened(data).item()


def _uniform(_: Primitive, value: Literal, weak: bool) -> Value | None:
    data = value.data
    if data.ndim and data.size > 0 and data.flat[0].tobytes() * data.size == data.tobytes():
        return broadcast_to(reshaped(Const(np.array(data.flat[0])), (1,) * data.ndim), data.shape)
    return Const(data) if weak else None


def _fold(primitive: Primitive, *operands: Value, **params: Any) -> Value | None:
    arrays: list[Any] = []
    for x in operands:
        arrays.append(_data(x))
        if arrays[-1] is None or arrays[-1].size > _MOST_FOLDED:
            return None
    if not isinstance(params.get("size", 0), int):
        return None
    try:
        return Const(run_reference(primitive, arrays, params, primitive.types(operands, params))[0])
    except (RabbetError, ValueError):
        return None  # it is the running program's to raise


def _times_one(_: Primitive, a: Value, b: Value) -> Value | None:
    return a if repeated_number(b) == 1 else b if repeated_number(a) == 1 else None


def _by_power_of_two(_: Primitive, a: Value, b: Value) -> Value | None:
    number = repeated_number(b)
    if number and math.frexp(number)[0] == 0.5 and 2**-14 <= number <= 2**14:
        return a * (1 / number)
    return None


def _plain_product(_: Primitive, g: Value, slope: Value) -> Value | None:
    number = repeated_number(slope)
    return g * slope if repeated_number(g) or 0 < (number or 0) < math.inf else None


def _known_choice(_: Primitive, condition: Value, a: Value, b: Value) -> Value | None:
    return a if a is b else {True: a, False: b, None: None}[repeated_number(condition)]


def _counted_indices(_: Primitive, index: Var, size: Dim, **__: Any) -> Value | None:
    source = behind(index, (shapes.broadcast, shapes.reshape))
    return index if made_by(source, shapes.iota) and at_most(source.shape[0], size) else None


_ARITHMETIC: dict[Primitive, list[Rule]] = {
    ew.multiply: [_times_one],
    ew.divide: [_by_power_of_two],
    chain: [_plain_product],
    where: [_known_choice],
    check_index: [_counted_indices],
}


def _transposed_product(node: Node, x: Value, graph: Graph) -> list[Value] | None:
    """(ab)' is b'a', whose kernel can go on to do the work that follows."""
    (old,), axes, product = node.inputs, node.params["axes"], made_by(x, matmul)
    swap = (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)
    if product is None or axes != swap or graph.uses(old) > 1:
        return None
    return [matmul(*map(matrix_transpose, reversed(product.inputs)))]


def _thin_matmul(_: Primitive, a: Value, b: Value) -> Value | None:
    if a.dtype in dtypes.COMPLEX:
        return None
    m, k, n = (estimate(size) for size in (*a.shape[-2:], b.shape[-1]))
    if isinstance(a.shape[-1], int) and k <= _SHORT and a.dtype not in dtypes.HALF:
        shape = (*a.shape[:-1], b.shape[-1])
        terms = [
            broadcast_to(shapes.slice_axis(a, a.ndim - 1, i, 1), shape)
            * broadcast_to(shapes.slice_axis(b, a.ndim - 2, i, 1), shape)
            for i in range(k)
        ]
        return sum(terms[1:], terms[0] + 0)
    a_transposed, b_transposed = (made_by(x, shapes.transpose) is not None for x in (a, b))
    if k * max(m, n) > _LARGE:
        # The matmul kernel is the faster way down the columns of a large matrix.
        if n == 1 < m and a_transposed:
            return matrix_transpose(matmul(matrix_transpose(b), matrix_transpose(a)))
        if m == 1 and n > _NARROW and not b_transposed:
            return None
    return sum_of_products(a, b) if 1 in (m, n) or (b_transposed and m <= _SHORT) else None
