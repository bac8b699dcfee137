"""Running a file that is quantised by pairs of QuantizeLinear and DequantizeLinear on its integers.

A product of two dequantised operands is a product of integers, scaled afterwards. Values that are
dequantised only to be moved about and quantised again are moved as they are.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.base import dtypes
from rabbet.base.sizes import product
from rabbet.interop.arithmetic import cast
from rabbet.interop.onnx.graphs import Edge, Graph, Node
from rabbet.interop.onnx.operators.quantized import along, conv_integer, matmul_integer
from rabbet.interop.onnx.operators.table import Buffer
from rabbet.interop.onnx.patterns import Match, Matcher

_BYTES = (dtypes.int8, dtypes.uint8)
_MOST_TERMS = 2**31 // 255**2  # so many products of 8-bit differences cannot overflow int32
_MOVES = ("Flatten", "Gather", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")


def recognize_quantized(graph: Graph) -> None:
    matcher, nodes = Matcher(graph, set()), []
    for node in graph.nodes:
        for inner in node.graphs():
            recognize_quantized(inner)
        if node.operator in _PRODUCTS and (match := _product(matcher, node)):
            nodes.append(matcher.replacement(node, match))
        elif node.operator == "QuantizeLinear" and (move := _moved_integers(matcher, node)):
            nodes.append(move)
        else:
            nodes.append(node)
    graph.nodes = nodes


def _source(matcher: Matcher, edge: Edge | None) -> Node | None:
    """The node that dequantises 8-bit integers to this float32 value, if not by blocks."""
    node = matcher.made_by(edge, "DequantizeLinear")
    if node is None or edge is None or node.attributes.get("block_size"):
        return None
    integers, scale = node.inputs[:2]
    assert integers is not None and scale is not None
    fits = integers.dtype in _BYTES and scale.dtype == edge.dtype == dtypes.float32
    return node if fits else None


def _moved_integers(matcher: Matcher, root: Node) -> Node | None:
    move = matcher.made_by(root.inputs[0], *_MOVES)
    source = move and _source(matcher, move.inputs[0])
    if move is None or source is None:
        return None
    given: list[Any] = [edge and edge.data for edge in (*source.inputs[1:], *root.inputs[1:])]
    if any(data is None or data.ndim for data in given) or "precision" in root.attributes:
        return None
    same = all(a == b and a.dtype == b.dtype for a, b in zip(given, given[2:]))
    # The steps come back exactly unless their multiples of the scale underflow or overflow.
    limits = np.finfo(np.float32)
    if not same or not limits.tiny <= given[0] <= limits.max / 256:
        return None
    inputs = [source.inputs[0], *move.inputs[1:]]
    return Node(move.operator, move.opset, move.label, inputs, root.outputs, move.attributes)


def _product(matcher: Matcher, root: Node) -> Match | None:
    left, right = (_source(matcher, edge) for edge in root.inputs[:2])
    if left is None or right is None:
        return None
    settings = {"window": root.attributes} if root.operator == "Conv" else root.attributes
    settings = settings | {"axis": right.attributes.get("axis", 1)}
    inputs = [*left.inputs, *right.inputs, *root.inputs[2:]]
    return Match(f"Quantized{root.operator}", _PRODUCTS[root.operator], inputs, settings)


def _is_exact(terms: Any, a_scale: Array, b_scale: Array, axis: int, own: int, rank: int) -> bool:
    """Whether the sums fit, and only the second operand's `own` axis has several scales."""
    scaled_after = a_scale.size == 1 and (b_scale.size == 1 or axis in (own, own - rank))
    return scaled_after and isinstance(terms, int) and terms <= _MOST_TERMS


def _matmul(
    a: Array,
    a_scale: Buffer,
    p: Array | None,
    b: Array,
    b_scale: Buffer,
    q: Array | None,
    *,
    axis: int,
) -> Array | None:
    if b.ndim < 2 or not _is_exact(b.shape[-2], a_scale, b_scale, axis, b.ndim - 1, b.ndim):
        return None
    sums = cast(matmul_integer(a, b, p, q), dtypes.float32)
    return sums * (a_scale.reshape(()) * along(b_scale, sums, -1))


def _gemm(
    a: Array,
    a_scale: Buffer,
    p: Array | None,
    b: Array,
    b_scale: Buffer,
    q: Array | None,
    c: Array | None = None,
    *,
    axis: int,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array | None:
    if (a.ndim, b.ndim, alpha, beta) != (2, 2, 1, 1):
        return None
    a, (b, axis) = a.mT if transA else a, (b.mT, 1 - axis % 2) if transB else (b, axis)
    y = _matmul(a, a_scale, p, b, b_scale, q, axis=axis)
    return y if y is None or c is None else y + rb.broadcast_to(c, y.shape)


def _conv(
    x: Array,
    x_scale: Buffer,
    p: Array | None,
    w: Array,
    w_scale: Buffer,
    q: Array | None,
    bias: Array | None = None,
    *,
    axis: int,
    window: dict[str, Any],
) -> Array | None:
    if not _is_exact(product(w.shape[1:]), x_scale, w_scale, axis, 0, w.ndim):
        return None
    sums = cast(conv_integer(x, w, p, q, **window), dtypes.float32)
    y = sums * (x_scale.reshape(()) * along(w_scale, sums, 1))
    return y if bias is None else y + along(bias, y, 1)


_PRODUCTS: dict[str, Callable[..., Array | None]] = {
    "MatMul": _matmul,
    "Gemm": _gemm,
    "Conv": _conv,
}
