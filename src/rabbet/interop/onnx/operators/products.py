"""Matrix products and the determinant."""

from rabbet import arrays as rb
from rabbet import linalg
from rabbet.arrays import Array
from rabbet.interop.arithmetic import cast, widened
from rabbet.interop.onnx.operators.table import Table

table = Table()


@table("MatMul")
def _matmul(a: Array, b: Array) -> Array:
    return a @ b


@table("Gemm")
def _gemm(
    a: Array,
    b: Array,
    c: Array | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    """With beta = 0, not even a NaN of c reaches the result."""
    y = widened((a.mT if transA and a.ndim > 1 else a) @ (b.mT if transB else b))
    y = y if alpha == 1 else y * alpha
    if c is not None and beta != 0:
        y = y + rb.broadcast_to(c if beta == 1 else widened(c) * beta, y.shape)
    return cast(y, a.dtype)


@table("Einsum")
def _einsum(*inputs: Array, equation: str) -> Array:
    return cast(rb.einsum(equation.replace(" ", ""), *inputs), inputs[0].dtype)


@table("Det")
def _det(x: Array) -> Array:
    return cast(linalg.det(widened(x)), x.dtype)
