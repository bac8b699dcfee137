"""Solving and factorising stacks of matrices, by LAPACK.

The rules here are for conjugated cotangents G, with which a loss changes by Re tr(G^H dX): the
form that the literature gives them in. `Factorisation` conjugates on the way in and out.
Where a factor is unique only up to signs, phases or a basis, the loss must not depend on those.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from rabbet.base import dtypes
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.base.sizes import Dim, ceil_div, least, product
from rabbet.graph.nodes import Application, Primitive
from rabbet.graph.values import Type, Value
from rabbet.primitives import elementwise as ew
from rabbet.primitives import lapack, shapes
from rabbet.primitives.matmul import matmul
from rabbet.primitives.pointwise import astype, chain, where
from rabbet.primitives.reductions import reduce_sum
from rabbet.primitives.shapes import as_column, with_batch
from rabbet.primitives.tape import or_zeros

# Narrower strips skip more of a triangle's zeros, and each is another kernel to compile.
_LEAST_STRIP, _MOST_STRIPS = 96, 5


class Factorisation(Primitive):
    """An operation on each matrix of equal stacks.

    shapes_of(rows, columns, *other operands' types, **params): each result's last sizes, and its
        dtype as "same", "real" or "complex".
    rule(*operands, *results, *cotangents, **params): the cotangents of the leading operands.
    """

    def __init__(
        self,
        name: str,
        shapes_of: Callable[..., Sequence[tuple[Any, ...]]],
        function: Callable[..., Any],
        rule: Callable[..., Any],
        square: bool = True,
    ) -> None:
        super().__init__(
            name, self._infer, self._compute, self._gradient, batch="leading_axis", checks=True
        )
        self.shapes_of, self.function, self.rule, self.square = shapes_of, function, rule, square

    def _infer(self, a: Type, *others: Type, **params: Any) -> list[Type]:
        if a.dtype not in dtypes.INEXACT - dtypes.HALF:
            raise DTypeError(f"{self.name} is not defined for {a.dtype}")
        if len(a.shape) < 2 or (self.square and a.shape[-1] != a.shape[-2]):
            raise ShapeError(
                f"{self.name} needs {'square ' * self.square}matrices, not shape {a.shape}"
            )
        kinds = {
            "same": a.dtype,
            "real": dtypes.real_part(a.dtype),
            "complex": dtypes.promote_pair(a.dtype, dtypes.complex64),
        }
        results = self.shapes_of(*a.shape[-2:], *others, **params)
        return [shapes.addressable(kinds[kind], (*a.shape[:-2], *last)) for *last, kind in results]

    def _compute(self, *arrays: np.ndarray, **params: Any) -> list[np.ndarray]:
        try:
            results = self.function(*arrays, **params)
        except np.linalg.LinAlgError as error:
            raise type(error)(f"{self.name}: {error} (shape {arrays[0].shape})") from None
        types = self._infer(*[Type(x.dtype, x.shape) for x in arrays], **params)
        results = results if isinstance(results, tuple) else [results]
        return [np.asarray(x, type.dtype) for x, type in zip(results, types, strict=True)]

    def _gradient(self, step: Application, *cotangents: Value | None) -> list[Value | None]:
        given = [g and conjugated(g) for g in cotangents]
        found = self.rule(*step.inputs, *step.outputs, *given, **step.params)
        found = found if isinstance(found, list) else [found]
        return [g and astype(conjugated(g), x.dtype) for g, x in zip(found, step.inputs)]


class Solver(Factorisation):
    """The x with `a @ x == b`. Under `vmap`, a matrix that the rows share is used once."""

    def __init__(self, name: str, function: Callable[..., Any], rule: Callable[..., Any]) -> None:
        super().__init__(name, lambda m, n, b, **_: [(n, b.shape[-1], "same")], function, rule)
        self.batch = self._batch

    def _batch(self, size: Dim, inputs: Sequence[Value], batched: Any, **params: Any) -> Value:
        if batched[0]:
            return self(*with_batch(size, inputs, batched), **params)
        return self.for_each(*inputs, **params)

    def for_each(self, a: Value, b: Value, **params: Any) -> Value:
        """Solve for a `b` with more leading axes than `a`, as further columns."""
        extra = b.ndim - a.ndim
        order = (*range(extra, b.ndim - 1), *range(extra), b.ndim - 1)
        beside = shapes.permuted(b, order)
        wide = shapes.reshaped(beside, (*a.shape[:-1], product(beside.shape[a.ndim - 1 :])))
        x = shapes.reshaped(self(a, wide, **params), beside.shape)
        return shapes.permuted(x, shapes.inverse_order(order))


def conjugated(x: Value) -> Value:
    return ew.conj(x) if x.dtype in dtypes.COMPLEX else x


def adjoint(x: Value) -> Value:
    return conjugated(shapes.matrix_transpose(x))


def above_diagonal(rows: Dim, columns: Dim) -> Value:
    """How far each place of a matrix lies above the main diagonal."""
    return shapes.positions((rows, columns), 1) - shapes.positions((rows, columns), 0)


def identity_like(x: Value) -> Value:
    return shapes.broadcast_to(astype(_on_diagonal(x), x.dtype), x.shape)


def inverse(a: Value) -> Value:
    return solve(a, identity_like(a))


def _on_diagonal(x: Value) -> Value:
    return ew.equal(above_diagonal(*x.shape[-2:]), 0)


def _product(*factors: Value) -> Value:
    return matmul(_product(*factors[:-1]), factors[-1]) if len(factors) > 1 else factors[0]


def _row(x: Value) -> Value:
    """Vectors as matrices of one row, which scale the columns of what they multiply."""
    return shapes.reshaped(x, (*x.shape[:-1], 1, x.shape[-1]))


def _each(x: Value) -> Value:
    """One number for each matrix of a stack."""
    return shapes.reshaped(x, (*x.shape, 1, 1))


def _columns(x: Value, start: Dim, stop: Dim) -> Value:
    return shapes.slice_axis(x, x.ndim - 1, start, stop - start)


def _lower_half(x: Value) -> Value:
    """The lower triangle, with half of the diagonal."""
    return where(above_diagonal(*x.shape[-2:]) < 0, x, where(_on_diagonal(x), x * 0.5, 0))


def _read_from_lower(g: Value) -> Value:
    """The cotangent of a Hermitian matrix, moved to the lower triangle, which alone is read."""
    return _lower_half(g + adjoint(g))


def _over_gaps(x: Value, values: Value) -> Value:
    """x[i, j] / (values[j] - values[i]) off the diagonal. A zero stays zero at equal values."""
    gaps = astype(_row(values) - as_column(values), x.dtype)
    idle = _on_diagonal(x) | (ew.equal(x, 0) & ew.equal(gaps, 0))
    return where(idle, 0, x / where(idle, 1, gaps))


def _diagonal_matrix(g: Value | None, like: Value) -> Value:
    if g is None:
        return shapes.full_like(like, 0)
    return where(_on_diagonal(like), astype(_row(g), like.dtype), 0)


def _reduced_basis(q: Value, g: Value | None, count: Dim) -> tuple[Value, Value]:
    """A full basis's first columns, and their cotangent: the others turn as these do."""
    first, g = _columns(q, 0, count), or_zeros(g, q)
    if q.shape[-1] == count:
        return q, g
    rest, of_rest = (_columns(x, count, q.shape[-1]) for x in (q, g))
    return first, _columns(g, 0, count) - matmul(rest, matmul(adjoint(of_rest), first))


def _solve_rule(a: Value, b: Value, x: Value, g: Value) -> list[Value]:
    of_b = solve(adjoint(a), g)
    return [-matmul(of_b, adjoint(x)), of_b]


def _triangular_rule(a: Value, b: Value, x: Value, g: Value, upper: bool) -> list[Value]:
    of_b, above = solve_triangular(adjoint(a), g, upper=not upper), above_diagonal(*a.shape[-2:])
    return [where(above >= 0 if upper else above <= 0, -matmul(of_b, adjoint(x)), 0), of_b]


def _strips(size: int) -> Iterator[tuple[int, int]]:
    return pairwise([*range(0, size, max(_LEAST_STRIP, ceil_div(size, _MOST_STRIPS))), size])


def _block(x: Value, rows: tuple[int, int], columns: tuple[int, int]) -> Value:
    return shapes.slice_axis(_columns(x, *columns), x.ndim - 2, rows[0], rows[1] - rows[0])


def _lower_of_upper_times(lower: Value, x: Value, size: int) -> Value:
    """`adjoint(lower) @ x`, right only in the lower triangle, which needs only x's."""
    result = shapes.full_like(x, 0)
    for start, stop in _strips(size):
        left, right = (
            _block(lower, (start, size), (start, stop)),
            _block(x, (start, size), (0, stop)),
        )
        result = _placed(result, matmul(adjoint(left), right), start, 0)
    return result


def _lower_of_times_lower(x: Value, lower: Value, size: int) -> Value:
    """`x @ lower`, right only in the lower triangle."""
    result = shapes.full_like(x, 0)
    for start, stop in _strips(size):
        rest = start, size
        strip = matmul(_block(x, rest, rest), _block(lower, rest, (start, stop)))
        result = _placed(result, strip, start, start)
    return result


def _inverse_of_lower(lower: Value, size: int) -> Value:
    """Forward substitution, a strip of rows at a time."""
    result = shapes.full_like(lower, 0)
    for start, stop in _strips(size):
        own, before = (start, stop), (0, start)
        corner = _block(lower, own, own)
        corner = solve_triangular(corner, identity_like(corner), upper=False)
        known = matmul(_block(lower, own, before), _block(result, before, before))
        result = _placed(_placed(result, -matmul(corner, known), start, 0), corner, start, start)
    return result


def _placed(x: Value, block: Value, row: int, column: int) -> Value:
    starts = (*[0] * (x.ndim - 2), row, column)
    return shapes.update_slice(x, block, starts=starts, steps=(1,) * x.ndim)


def _cholesky_rule(a: Value, lower: Value, g: Value) -> Value:
    """The lower half of L^-H (P + P^H) L^-1, where P is that of L^H G.

    For a large matrix, products that skip the triangles' zeros take half the work of two solves,
    and are as accurate. Going back through a factorisation by blocks would take less still, but
    loses several digits where the matrix is ill-conditioned.
    """
    size, upper = a.shape[-1], adjoint(lower)
    if not isinstance(size, int) or size <= _LEAST_STRIP:
        left = solve_triangular(upper, _lower_half(matmul(upper, g)), upper=True)
        return _read_from_lower(solve_triangular(upper, adjoint(left), upper=True))
    half, inverted = (
        _lower_half(_lower_of_upper_times(lower, g, size)),
        _inverse_of_lower(lower, size),
    )
    right = _lower_of_times_lower(half + adjoint(half), inverted, size)
    both = _lower_of_upper_times(inverted, right, size)
    return _lower_half(both)


def _cofactors(a: np.ndarray) -> np.ndarray:
    determinant = np.asarray(np.linalg.det(a))
    singular = (determinant == 0) & np.isfinite(a).all((-2, -1))
    regular = np.where((determinant == 0)[..., None, None], np.eye(a.shape[-1], dtype=a.dtype), a)
    result = determinant[..., None, None] * np.linalg.inv(regular).mT
    if singular.any():
        u, s, vh = np.linalg.svd(a[singular])
        others = np.where(np.eye(a.shape[-1], dtype=bool), 1, s[:, None, :]).prod(-1)
        turn = np.linalg.det(u) * np.linalg.det(vh)
        result[singular] = turn[:, None, None] * ((u * others[:, None, :]) @ vh).conj()
    return result


def _cofactors_rule(a: Value, c: Value, g: Value) -> Value:
    c, transposed = conjugated(c), adjoint(inverse(a))
    total = reduce_sum(g * c, axes=(a.ndim - 2, a.ndim - 1))
    return _each(total) * transposed - _product(c, shapes.matrix_transpose(g), transposed)


def _slogdet_rule(
    a: Value, sign: Value, size: Value, of_sign: Value | None, of_size: Value | None
) -> Value:
    g = astype(or_zeros(of_size, size), a.dtype)
    if of_sign is not None and a.dtype in dtypes.COMPLEX:
        turn = of_sign * ew.conj(sign)
        g = g + (turn - ew.conj(turn)) * 0.5
    singular = _each(ew.equal(sign, 0))
    transposed = adjoint(inverse(where(singular, identity_like(a), a)))
    return chain(_each(g), where(singular, np.nan, transposed))


def _eigh_rule(a: Value, w: Value, v: Value, of_w: Value | None, of_v: Value | None) -> Value:
    inner = _diagonal_matrix(of_w, v)
    if of_v is not None:
        turn = matmul(adjoint(v), of_v)
        inner = inner + _over_gaps((turn - adjoint(turn)) * 0.5, w)
    return _read_from_lower(_product(v, inner, adjoint(v)))


def _eig_rule(a: Value, w: Value, v: Value, of_w: Value | None, of_v: Value | None) -> Value:
    inner = _diagonal_matrix(of_w, v)
    if of_v is not None:
        # The vectors keep unit length, so the cotangent along each of them counts for nothing.
        along = ew.real(reduce_sum(ew.conj(v) * of_v, axes=(v.ndim - 2,)))
        across = of_v - v * astype(_row(along), v.dtype)
        inner = inner + _over_gaps(matmul(adjoint(v), across), ew.conj(w))
    return solve(adjoint(v), matmul(inner, adjoint(v)))


def _svd_rule(a: Value, u: Value, s: Value, vh: Value, *cotangents: Any, full: bool) -> Value:
    of_u, of_s, of_vh = cotangents
    (u, gu), count = _reduced_basis(u, of_u, s.shape[-1]), s.shape[-1]
    v, gv = _reduced_basis(adjoint(vh), of_vh and adjoint(of_vh), count)
    if of_u is None and of_vh is None:
        return matmul(u * astype(_row(of_s), a.dtype), adjoint(v))
    left, right = matmul(adjoint(u), gu), matmul(adjoint(v), gv)
    turn_u, turn_v = left - adjoint(left), right - adjoint(right)
    row, column = astype(_row(s), a.dtype), astype(as_column(s), a.dtype)
    inner = _over_gaps(turn_u * row + column * turn_v, s * s) + _diagonal_matrix(of_s, left)
    if a.dtype in dtypes.COMPLEX:
        inner = inner + chain(where(_on_diagonal(left), turn_u, 0), 0.5 / row)
    result = _product(u, inner, adjoint(v))
    if a.shape[-2] != count:
        result = result + matmul(chain(gu - matmul(u, left), 1 / row), adjoint(v))
    if a.shape[-1] != count:
        result = result + matmul(u, adjoint(chain(gv - matmul(v, right), 1 / row)))
    return result


def _qr_rule(a: Value, q: Value, r: Value, of_q: Any, of_r: Any, full: bool) -> Value:
    count, columns = least(*a.shape[-2:]), a.shape[-1]
    q, gq = _reduced_basis(q, of_q, count)
    r, gr = (shapes.slice_axis(x, a.ndim - 2, 0, count) for x in (r, or_zeros(of_r, r)))
    # The columns beyond a square only take their coordinates from q.
    beyond = _columns(gr, count, columns)
    gq = gq + matmul(_columns(a, count, columns), adjoint(beyond))
    r, gr = _columns(r, 0, count), _columns(gr, 0, count)
    half = _lower_half(matmul(r, adjoint(gr)) - matmul(adjoint(gq), q))
    turned = adjoint(gq + matmul(q, half + adjoint(half)))
    square = adjoint(solve_triangular(r, turned, upper=True))
    return shapes.concat(square, matmul(q, beyond), axis=a.ndim - 1)


def _pinv_rule(a: Value, rtol: Value, p: Value, g: Value) -> list[Value | None]:
    """It holds while the rank stays the same, and needs no distinct singular values."""
    ph, gh = adjoint(p), adjoint(g)
    left, right = _product(gh, p, ph), _product(ph, p, gh)
    return [left - _product(a, p, left) + right - _product(right, p, a) - _product(ph, g, ph), None]


def _svd_shapes(m: Dim, n: Dim, full: bool) -> list[tuple[Any, ...]]:
    k = least(m, n)
    return [(m, m if full else k, "same"), (k, "real"), (n if full else k, n, "same")]


def _qr_shapes(m: Dim, n: Dim, full: bool) -> list[tuple[Any, ...]]:
    k = m if full else least(m, n)
    return [(m, k, "same"), (k, n, "same")]


solve: Solver = Solver("solve", np.linalg.solve, _solve_rule)
solve_triangular: Solver = Solver("solve_triangular", lapack.solve_triangular, _triangular_rule)
cholesky = Factorisation("cholesky", lambda m, n: [(n, n, "same")], lapack.cholesky, _cholesky_rule)
# The derivative of the determinant, which a singular matrix has too.
cofactors = Factorisation("cofactors", lambda m, n: [(n, n, "same")], _cofactors, _cofactors_rule)
det = Factorisation(
    "det",
    lambda m, n: [("same",)],
    np.linalg.det,
    lambda a, y, g: chain(_each(g), conjugated(cofactors(a))),
)
slogdet = Factorisation(
    "slogdet", lambda m, n: [("same",), ("real",)], np.linalg.slogdet, _slogdet_rule
)
eigh = Factorisation("eigh", lambda m, n: [(n, "real"), (n, n, "same")], np.linalg.eigh, _eigh_rule)
eigvalsh = Factorisation(
    "eigvalsh",
    lambda m, n: [(n, "real")],
    np.linalg.eigvalsh,
    lambda a, w, g: _eigh_rule(a, w, eigh.bind(a)[1], g, None),
)
eig = Factorisation(
    "eig", lambda m, n: [(n, "complex"), (n, n, "complex")], np.linalg.eig, _eig_rule
)
svd = Factorisation(
    "svd", _svd_shapes, lambda a, full: np.linalg.svd(a, full), _svd_rule, square=False
)
svdvals = Factorisation(
    "svdvals",
    lambda m, n: [(least(m, n), "real")],
    np.linalg.svdvals,
    lambda a, s, g: _svd_rule(a, *svd.bind(a, full=False), *(None, g, None), full=False),
    square=False,
)
qr = Factorisation(
    "qr",
    _qr_shapes,
    lambda a, full: np.linalg.qr(a, "complete" if full else "reduced"),
    _qr_rule,
    square=False,
)
# The second operand has each matrix's relative tolerance.
pinv = Factorisation(
    "pinv", lambda m, n, rtol: [(n, m, "same")], np.linalg.pinv, _pinv_rule, square=False
)
