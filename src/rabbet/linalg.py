"""Linear algebra on stacks of matrices: the Array API standard's `linalg` extension.

Integers are factorised as float64, and float16 and bfloat16 in float32. A matrix that is singular
where it must not be, or not positive definite, raises `LinAlgError`, which is NumPy's.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from numpy.linalg import LinAlgError

from rabbet.arrays.convert import as_value, as_value_of, inexact, promoted
from rabbet.arrays.core import Array, wrap, wrap_from
from rabbet.arrays.devices import alongside
from rabbet.arrays.functions import elementwise, reductions
from rabbet.arrays.functions.creation import together
from rabbet.arrays.functions.datatypes import finfo
from rabbet.arrays.functions.norms import matrix_norm, norm, vector_norm
from rabbet.arrays.functions.products import (
    diagonals,
    matmul,
    matrix_transpose,
    multiplied,
    tensordot,
    vecdot,
    vectors_last,
)
from rabbet.base import dtypes
from rabbet.base.arguments import as_axis, as_int
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import greatest, least
from rabbet.graph.nodes import Primitive
from rabbet.graph.values import Value
from rabbet.primitives import linalg as primitives
from rabbet.primitives import shapes
from rabbet.primitives.elementwise import equal
from rabbet.primitives.pointwise import astype, where, widened

__all__ = [
    "LinAlgError",
    "cholesky",
    "cholesky_solve",
    "cond",
    "cross",
    "det",
    "diagonal",
    "eig",
    "eigh",
    "eigvals",
    "eigvalsh",
    "inv",
    "lstsq",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "norm",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "solve_triangular",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def _matrices(name: str, x: Any, square: bool = False) -> Value:
    value = as_value(x)
    if value.ndim < 2 or (square and value.shape[-1] != value.shape[-2]):
        raise ShapeError(f"{name} needs {'square ' * square}matrices, not shape {value.shape}")
    return value


def _apply(primitive: Primitive, x: Any, *others: Value, **params: Any) -> list[Array]:
    a = inexact(as_value(x))
    results = primitive.bind(*map(widened, (a, *others)), **params)
    narrow = a.dtype in dtypes.HALF
    return [wrap(astype(y, a.dtype) if narrow and y.dtype in dtypes.FLOAT else y) for y in results]


def cholesky(x: Any, /, *, upper: bool = False) -> Array:
    """The lower triangular L with `L @ L^H == x`, or L^H. Only that triangle of x is read."""
    if upper:
        return matrix_transpose(cholesky(matrix_transpose(_matrices("cholesky", x))))
    return _apply(primitives.cholesky, x)[0]


def det(x: Any, /) -> Array:
    """The determinant."""
    return _apply(primitives.det, x)[0]


def slogdet(x: Any, /) -> SlogdetResult:
    """The determinant's sign, and the logarithm of its magnitude."""
    return SlogdetResult(*_apply(primitives.slogdet, x))


def eig(x: Any, /) -> EigResult:
    """The eigenvalues, and the eigenvectors as columns of unit length. Both are always complex."""
    return EigResult(*_apply(primitives.eig, x))


def eigvals(x: Any, /) -> Array:
    """The eigenvalues, which are always complex."""
    return eig(x).eigenvalues


def eigh(x: Any, /) -> EigResult:
    """A Hermitian matrix's rising eigenvalues, and its eigenvectors, from its lower triangle."""
    return EigResult(*_apply(primitives.eigh, x))


def eigvalsh(x: Any, /) -> Array:
    """A Hermitian matrix's rising eigenvalues, from its lower triangle."""
    return _apply(primitives.eigvalsh, x)[0]


def qr(x: Any, /, mode: str = "reduced") -> QRResult:
    """Orthonormal columns Q and an upper triangular R. With mode "complete", Q is square."""
    if mode not in ("reduced", "complete"):
        raise ValueError(f'qr: mode must be "reduced" or "complete", not {mode!r}')
    return QRResult(*_apply(primitives.qr, x, full=mode == "complete"))


def svd(x: Any, /, full_matrices: bool = True) -> SVDResult:
    """U, the falling singular values S, and Vh. With `full_matrices`, U and Vh are square."""
    return SVDResult(*_apply(primitives.svd, x, full=bool(full_matrices)))


def svdvals(x: Any, /) -> Array:
    """The singular values, greatest first."""
    return _apply(primitives.svdvals, x)[0]


def inv(x: Any, /) -> Array:
    """The inverse."""
    a = inexact(_matrices("inv", x, square=True))
    return _apply(primitives.solve, a, primitives.identity_like(a))[0]


def _solved(solver: primitives.Solver, a: Value, b: Value, **params: Any) -> Value:
    """The stacks broadcast. Leading axes that only `b` has cost no further factorisation."""
    stack = shapes.common_shape(f"{solver} (the stacks of matrices)", a.shape[:-2], b.shape[:-2])
    own = a.shape[:-2]
    while own and own[0] == 1:
        own = own[1:]
    a = shapes.reshaped(a, own + a.shape[-2:])
    a = shapes.broadcast_to(a, stack[len(stack) - len(own) :] + a.shape[-2:])
    return solver.for_each(a, shapes.broadcast_to(b, stack + b.shape[-2:]), **params)


def _system(
    name: str, names: tuple[str, str], x1: Any, x2: Any, method: Callable[[Value, Value], Value]
) -> Array:
    """Solve by `method`, for a right-hand side that is one vector or a stack of matrices."""
    a, given = map(inexact, promoted(_matrices(name, x1, square=True), x2))
    b = shapes.reshaped(given, (*given.shape, 1)) if given.ndim == 1 else given
    if b.ndim < 2 or b.shape[-2] != a.shape[-1]:
        raise ShapeError(
            f"{name}: {names[0]} has shape {a.shape}, so {names[1]} needs {a.shape[-1]} rows, not "
            f"shape {given.shape}. For a stack of vectors, pass `{names[1]}[..., None]`."
        )
    x = astype(method(widened(a), widened(b)), a.dtype)
    return wrap(shapes.reshaped(x, x.shape[:-1]) if given.ndim == 1 else x)


def solve(x1: Any, x2: Any, /) -> Array:
    """The x with `x1 @ x == x2`, where x2 is one vector or a stack of matrices."""
    return _system("solve", ("x1", "x2"), x1, x2, partial(_solved, primitives.solve))


def solve_triangular(a: Any, b: Any, /, *, upper: bool, unit_diagonal: bool = False) -> Array:
    """As `solve`, reading only the upper or the lower triangle of `a`.

    With `unit_diagonal`, the diagonal is not read either, and counts as ones.
    """

    def substitute(a: Value, b: Value) -> Value:
        if unit_diagonal:
            a = where(equal(primitives.above_diagonal(*a.shape[-2:]), 0), 1, a)
        return _solved(primitives.solve_triangular, a, b, upper=bool(upper))

    return _system("solve_triangular", ("a", "b"), a, b, substitute)


def cholesky_solve(factor: Any, b: Any, /, *, upper: bool = False) -> Array:
    """`solve(a, b)`, from `factor = cholesky(a, upper=upper)`. Only that triangle is read."""

    def substitute_twice(factor: Value, b: Value) -> Value:
        lower = primitives.adjoint(factor) if upper else factor
        half = _solved(primitives.solve_triangular, lower, b, upper=False)
        return _solved(primitives.solve_triangular, primitives.adjoint(lower), half, upper=True)

    return _system("cholesky_solve", ("factor", "b"), factor, b, substitute_twice)


def _tolerance(a: Value, rtol: Any) -> Value:
    """Each matrix's relative tolerance; by default its longer side times the dtype's epsilon."""
    dtype = dtypes.real_part(dtypes.accumulator(a.dtype))
    if rtol is None:
        return as_value_of(greatest(*a.shape[-2:]), dtype) * finfo(dtype).eps
    return as_value_of(rtol, dtype)


def pinv(x: Any, /, *, rtol: Any = None) -> Array:
    """The pseudo-inverse. Singular values up to `rtol` times the greatest count as zero."""
    a = inexact(_matrices("pinv", x))
    return _apply(primitives.pinv, a, shapes.broadcast_to(_tolerance(a, rtol), a.shape[:-2]))[0]


def matrix_rank(x: Any, /, *, rtol: Any = None) -> Array:
    """How many singular values are above `rtol` times the greatest."""
    a = widened(inexact(as_value(x)))
    if a.ndim < 2:
        return reductions.any(a).astype(dtypes.int64)
    s, tolerance = primitives.svdvals(a), _tolerance(a, rtol)
    if s.shape[-1] == 0:
        return reductions.count_nonzero(s, -1)
    largest = shapes.slice_axis(s, s.ndim - 1, 0, least(1, s.shape[-1]))
    return reductions.sum(s > largest * shapes.reshaped(tolerance, (*tolerance.shape, 1)), -1)


def lstsq(a: Any, b: Any, /, rcond: Any = None) -> tuple[Array, Array, Array, Array]:
    """The least x that minimises `norm(a @ x - b)`; the sums of squared residuals; the rank; and
    the singular values, of which those up to `rcond` times the greatest count as zero.

    A negative `rcond` means the dtype's epsilon. There are residuals if `a` has more rows than
    columns, and unlike NumPy's whatever its rank.
    """
    matrix, given = (wrap(inexact(x)) for x in promoted(*together(a, b)))
    if matrix.ndim != 2 or given.ndim not in (1, 2):
        raise ShapeError(
            f"lstsq needs a matrix, and a vector or a matrix, not shapes {matrix.shape} "
            f"and {given.shape}"
        )
    rows, columns = as_value(matrix).shape
    if rcond is not None:
        rcond = elementwise.where(rcond < 0, finfo(dtypes.accumulator(matrix.dtype)).eps, rcond)
    x = pinv(matrix, rtol=rcond) @ given
    misses = wrap(reductions.squared_magnitude(as_value(matrix @ x - given)))
    residuals = misses.sum(0).ravel()
    count = as_value(residuals).shape[0] * least(1, greatest(rows - columns, 0))
    rank = matrix_rank(matrix, rtol=rcond).astype(dtypes.int32)
    return x, wrap(shapes.slice_axis(as_value(residuals), 0, 0, count)), rank, svdvals(matrix)


def cond(x: Any, /, p: Any = None) -> Array:
    """Each matrix's condition number, in the `matrix_norm` of order p, by default 2.

    Orders other than 2 and -2 need the inverse, and so raise `LinAlgError` for a singular matrix.
    """
    if p not in (None, 2, -2):
        return matrix_norm(x, ord=p) * matrix_norm(inv(x), ord=p)
    s = svdvals(x)
    first, last = s[..., 0], s[..., -1]
    return elementwise.where(first == 0, math.inf, last / first if p == -2 else first / last)


def matrix_power(x: Any, n: Any, /) -> Array:
    """The matrix multiplied by itself `n` times; its inverse, for a negative `n`."""
    value, n = _matrices("matrix_power", x, square=True), as_int(n, "n")
    square, result = as_value(inv(value)) if n < 0 else value, None
    for place, bit in enumerate(bin(abs(n))[:1:-1]):
        square = multiplied(square, square) if place else square
        if bit == "1":
            result = square if result is None else multiplied(result, square)
    return wrap_from(value, result or alongside(primitives.identity_like(value), value))


def diagonal(x: Any, /, *, offset: Any = 0) -> Array:
    """Each matrix's diagonal; a positive `offset` is above the main one."""
    return wrap(diagonals(_matrices("diagonal", x), offset, -2, -1))


def trace(x: Any, /, *, offset: Any = 0, dtype: Any = None) -> Array:
    """The sum of each matrix's diagonal."""
    return reductions.sum(diagonals(_matrices("trace", x), offset, -2, -1), -1, dtype=dtype)


def outer(x1: Any, x2: Any, /) -> Array:
    """The matrix of all products of two vectors' elements."""
    a, b = promoted(x1, x2)
    if a.ndim != 1 or b.ndim != 1:
        raise ShapeError(f"outer needs two vectors, not shapes {a.shape} and {b.shape}")
    return wrap(shapes.reshape(a, shape=(*a.shape, 1)) * b)


def cross(x1: Any, x2: Any, /, *, axis: Any = -1) -> Array:
    """The cross products of the vectors of three elements along an axis."""
    vectors = [vectors_last(x, axis) for x in promoted(x1, x2)]
    if any(x.shape[-1] != 3 for x in vectors):
        sizes = " and ".join(str(x.shape[-1]) for x in vectors)
        raise ShapeError(f"cross: the vectors must have 3 elements, not {sizes}")
    a, b = ([shapes.slice_axis(x, x.ndim - 1, i, 1) for i in range(3)] for x in vectors)
    parts = [a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))]
    last = parts[0].ndim - 1
    return wrap(shapes.move_axis(shapes.concat(*parts, axis=last), last, as_axis(axis, last + 1)))
