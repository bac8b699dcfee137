"""The pass that lets a sparse matrix's product with a vector check the columns that it reads.

Such a product does little but stream its operands, so reading the indices twice would add half.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rabbet.base import dtypes
from rabbet.base.sizes import Dim
from rabbet.graph.nodes import Graph, Node, Primitive
from rabbet.graph.rewriting import made_by, rewrite
from rabbet.graph.values import Type, Value
from rabbet.passes.simplify.rules import repeated_number
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives.indexing import check_index
from rabbet.primitives.pointwise import astype, cast
from rabbet.primitives.reductions import reduce_sum
from rabbet.primitives.sparse import sparse_matmul


def _infer(*operands: Type, **params: Any) -> list[Type]:
    return [sparse_matmul.infer(*operands, **params), Type(dtypes.int64, ())]


def _reference(*operands: np.ndarray, **params: Any) -> list[np.ndarray]:
    _, x, minor, _ = operands
    outside = ((minor < 0) | (minor >= len(x))).any()
    return [sparse_matmul.reference(*operands, **params), np.array(outside, np.int64)]


# `sparse_matmul` of compressed rows and a vector; and 1 if a column is out of range, or else 0.
checked_matvec = Primitive("checked_matvec", _infer, _reference, cost=sparse_matmul.cost)


def is_matvec(node: Node) -> bool:
    """Whether a product is of all the compressed rows of a matrix, and one column."""
    by_rows = node.params["compressed"] and not node.params["transposed"]
    return by_rows and len(node.inputs) == 4 and node.inputs[1].shape[1] == 1


def fuse_sparse_checks(graph: Graph) -> Graph:
    """Loops' bodies are left alone, since their checks have been moved out."""
    products = {
        (_unwidened(node.inputs[2]), node.inputs[1].shape[0]): node
        for node in reversed(graph.nodes)
        if node.primitive is sparse_matmul and is_matvec(node)
        if node.outputs[0].dtype not in dtypes.COMPLEX
    }
    if not products or graph.ordered:  # A check must not move past an effect.
        return graph
    checks = {products[key]: x for x in graph.nodes if (key := _range(x, graph)) in products}

    def visit(node: Node, operands: tuple[Value, ...]) -> Sequence[Value] | None:
        if node in checks:
            y, outside = checked_matvec.bind(*operands, **node.params)
            check_index(outside, **checks[node].params)
            return [y]
        return [astype(operands[0], dtypes.int64)] if node in checks.values() else None

    return rewrite(graph, visit).pruned() if checks else graph


def _range(node: Node, graph: Graph) -> Any:
    """The indices and their axis' size, if it is the check that `check_range` traces."""
    if node.primitive is not check_index or node.params["size"] != 1:
        return None
    total = made_by(node.inputs[0], reduce_sum)
    flags = total and made_by(total.inputs[0], cast)
    either = flags and made_by(flags.inputs[0], ew.bitwise_or)
    if not either or graph.uses(node.outputs[0]):
        return None
    low, high = map(made_by, either.inputs, (ew.less, ew.less_equal))
    if low and high and low.inputs[0] is high.inputs[1] and repeated_number(low.inputs[1]) == 0:
        return _unwidened(low.inputs[0]), _size(high.inputs[0])
    return None


def _unwidened(index: Value) -> Value:
    node = made_by(index, cast)
    is_wider = node and (node.inputs[0].dtype, index.dtype) == (dtypes.int32, dtypes.int64)
    return node.inputs[0] if is_wider else index


def _size(x: Any) -> Dim | None:
    while x.node and x.node.primitive in (shapes.broadcast, shapes.reshape, cast):
        x = x.node.inputs[0]
    return x.node.params["size"] if made_by(x, shapes.size_value) else None
