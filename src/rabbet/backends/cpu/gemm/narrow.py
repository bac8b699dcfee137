"""Matmuls that read their operands as they were before a cast.

Bytes that were widened to int32 stay bytes, for the dot-product instructions. A float32 weight
that was rounded to bfloat16 is rounded as it is packed.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rabbet.backends.cpu.codegen.kernel import generator
from rabbet.backends.cpu.dots import BYTES
from rabbet.backends.cpu.gemm.matmul import generate_matmul
from rabbet.backends.cpu.target import Target
from rabbet.base import dtypes
from rabbet.base.dtypes import DType, bfloat16, float32, int8, int32, uint8
from rabbet.base.sizes import estimate
from rabbet.graph.nodes import Graph, Node, Primitive
from rabbet.graph.rewriting import made_by, rewrite
from rabbet.graph.subgraphs import behind
from rabbet.graph.values import Type, Value, Var
from rabbet.passes.prepacking import from_weights
from rabbet.primitives.costs import VIEWS
from rabbet.primitives.matmul import matmul
from rabbet.primitives.pointwise import astype, cast
from rabbet.primitives.reductions import reduce_sum
from rabbet.primitives.shapes import unreduced

_SHORT = 4  # terms or columns, for which a fused loop does as well as tiles
_FEW_ROWS = 2  # which do not pay for packing B


def _infer(a: Type, b: Type, dtype: DType) -> Type:
    return matmul.infer(Type(dtype, a.shape), Type(dtype, b.shape))


def _compute(a: np.ndarray, b: np.ndarray, dtype: DType) -> Any:
    return matmul.reference(dtypes.convert(a, dtype), dtypes.convert(b, dtype))


# The matmul of both operands cast to `dtype`.
cast_matmul = Primitive("cast_matmul", _infer, _compute, cost=matmul.cost)
generator(cast_matmul, operands="strided", epilogue=True)(generate_matmul)


def _cast_from(x: Var) -> Var | None:
    """The operand of the cast of which `x` is a view."""
    node = made_by(behind(x, VIEWS), cast)
    return node.inputs[0] if node else None


def _uncast(x: Var) -> Value:
    """The same view of that operand."""
    node: Any = x.node
    if node.primitive is cast:
        return node.inputs[0]
    return node.primitive(_uncast(node.inputs[0]), **node.params)


def as_bytes(operands: Sequence[Var]) -> list[Value] | None:
    """A product's int32 operands as they were, if both were widened from 8 bits."""
    sources = list(map(_cast_from, operands))
    widened = operands[0].dtype == int32 and all(
        x is not None and x.dtype in BYTES for x in sources
    )
    return list(map(_uncast, operands)) if widened else None


def sign_shift(target: Target, a: DType, b: DType) -> int:
    """What to add to A's bytes, so that they have the sign which an instruction takes beside B's.

    The product then exceeds the true one by that, times the sum of B's terms.
    """
    if a not in BYTES or not any(dot.b == b for dot in target.dots):
        return 0
    if any((dot.a, dot.b) == (a, b) for dot in target.dots):
        return 0
    return 128 if a == int8 else -128


def shifted(a: Value, shift: int) -> Value:
    return astype(astype(a, int32) + shift, uint8 if shift > 0 else int8)


def keep_bytes(graph: Graph, target: Target, weights: Sequence[int] | None) -> Graph:
    """The pass for int32 matmuls. `weights` are the inputs that will be prepacked, if known."""
    if not any(n.primitive is matmul and n.inputs[0].dtype == int32 for n in graph.walk()):
        return graph
    steady = graph.users.keys() if weights is None else from_weights(graph, weights)

    def visit(node: Node, operands: tuple[Var, ...]) -> list[Value] | None:
        if node.primitive is not matmul or any(0 in x.shape for x in operands):
            return None
        m, inner, n = map(estimate, (*operands[0].shape[-2:], operands[1].shape[-1]))
        thin = min(inner, n) < _SHORT or (m <= _FEW_ROWS and node.inputs[1] not in steady)
        if thin or not (found := as_bytes(operands)):
            return None
        a, b = found
        if not (shift := sign_shift(target, a.dtype, b.dtype)):
            return [cast_matmul(a, b, dtype=int32)]
        y = cast_matmul(shifted(a, shift), b, dtype=int32)
        axes = (b.ndim - 2,)
        return [y - unreduced(reduce_sum(astype(b, int32), axes=axes) * shift, axes, y.shape)]

    return rewrite(graph, visit, bodies=lambda body: keep_bytes(body, target, None))


def round_in_packing(graph: Graph, target: Target) -> Graph:
    """The pass for bfloat16 matmuls of a float32 input, which then need no rounded copy of it.

    Any other value is better rounded by the kernel that makes it.
    """
    if target.dot(bfloat16, bfloat16) is None:
        return graph

    def fuses(x: Var) -> bool:
        source = _cast_from(x)
        return source is not None and source.dtype == float32 and not behind(source, VIEWS).node

    def visit(node: Node, operands: tuple[Var, ...]) -> list[Value] | None:
        if node.primitive is matmul and operands[0].dtype == bfloat16 and fuses(operands[1]):
            return [cast_matmul(operands[0], _uncast(operands[1]), dtype=bfloat16)]
        return None

    return rewrite(graph, visit) if any(var.dtype == bfloat16 for var in graph.users) else graph
