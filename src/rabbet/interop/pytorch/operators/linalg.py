"""Cholesky factors, and the solves that use them."""

from rabbet import arrays as rb
from rabbet import linalg
from rabbet.arrays import Array
from rabbet.base import dtypes
from rabbet.interop.pytorch.operators.table import Like, Table, refuse_unless
from rabbet.transforms import custom_vjp, stop_gradient

table = Table()


def _with_gradient_of(x: Array, other: Array) -> Array:
    """The values of x, whose cotangent goes to `other`."""
    finite = rb.where(rb.isfinite(other), other, 0)
    return stop_gradient(x) + (finite - stop_gradient(finite))


def _never_singular(x: Array) -> Array:
    """At a zero on the diagonal PyTorch does not raise, and gives numbers that are not finite."""
    return rb.where(rb.eye(x.shape[-1], dtype=rb.bool) & (x == 0), rb.nan, x)


@table("linalg_cholesky.default cholesky.default")
def _cholesky(x: Array, upper: bool) -> Array:
    """PyTorch reads one triangle too, but shares the gradient between both."""
    return linalg.cholesky(_with_gradient_of(x, (x + rb.conj(x.mT)) / 2), upper=upper)


@table("linalg_solve_triangular.default")
def _solve_triangular(x: Array, B: Array, upper: bool, left: bool, unitriangular: bool) -> Array:
    a = _never_singular(x)
    if left:
        return linalg.solve_triangular(a, B, upper=upper, unit_diagonal=unitriangular)
    return linalg.solve_triangular(a.mT, B.mT, upper=not upper, unit_diagonal=unitriangular).mT


@custom_vjp
def _solved(lower: Array, b: Array) -> Array:
    """For equal stacks. PyTorch's gradient fills both triangles, though only one is read."""
    return linalg.cholesky_solve(_never_singular(lower), b)


def _solved_forward(lower: Array, b: Array) -> tuple[Array, tuple[Array, Array]]:
    x = _solved(lower, b)
    return x, (lower, x)


def _solved_backward(saved: tuple[Array, Array], g: Array) -> tuple[Array, Array]:
    lower, x = saved
    of_b = _solved(lower, g)
    return -(of_b @ (x.mT @ lower) + x @ (of_b.mT @ lower)), of_b


_solved.defvjp(_solved_forward, _solved_backward)


@table("cholesky_solve.default")
def _cholesky_solve(x: Array, input2: Array, upper: bool, like: Like) -> Array:
    refuse_unless(like.dtype in dtypes.FLOAT, "complex numbers")
    lower = input2.mT if upper else input2
    return _solved(*[rb.broadcast_to(m, like.shape[:-2] + m.shape[-2:]) for m in (lower, x)])
