from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import scipy.linalg
from support.modes import assert_matches, compiled, eager, sample
from threadpoolctl import threadpool_info, threadpool_limits

import rabbet as rb
from rabbet.linalg import cholesky, cholesky_solve, solve_triangular
from rabbet.primitives import linalg as primitives
from rabbet.primitives.blas_threads import threads_for
from rabbet.testing import check_grad

# Of a and b. The last two are stacks that are solved a row at a time.
SHAPES = [
    ((4, 4), (4,)),
    ((4, 4), (4, 3)),
    ((4, 4), (2, 5, 4, 3)),
    ((1, 2, 4, 4), (3, 1, 4, 2)),
    ((0, 0), (0, 2)),
    ((4, 4), (4, 0)),
    ((40, 3, 3), (3,)),
    ((40, 3, 3), (40, 3, 2)),
]


def dominant(shape, dtype):
    return sample(shape, dtype) + 6 * np.eye(shape[-1], dtype=dtype)


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "complex128"])
@pytest.mark.parametrize(("of_a", "of_b"), SHAPES, ids=str)
def test_only_one_triangle_is_read_in_either_layout(of_a, of_b, dtype, upper):
    a, b = dominant(of_a, dtype), sample(of_b, dtype, 1)
    read = (np.triu if upper else np.tril)(np.ones(of_a, bool))
    expected = np.linalg.solve(a * read, b)
    spoilt = np.where(read, a, np.nan)
    assert_matches(solve_triangular(spoilt, b, upper=upper), expected, ulps=16)
    by_columns = rb.asarray(spoilt.mT.copy()).mT
    assert_matches(solve_triangular(by_columns, b, upper=upper), expected, ulps=16)


@pytest.mark.parametrize("mode", [eager, compiled])
def test_solves_give_scipys_results(mode):
    x, b = sample((5, 5), "complex128"), sample((5, 2), "float32", 1)
    a = x @ x.conj().T + np.eye(5)

    def solves(x, a, b):
        twice = [cholesky_solve(cholesky(a, upper=u), b, upper=u) for u in (False, True)]
        return solve_triangular(x, b, upper=True, unit_diagonal=True), *twice

    whole = scipy.linalg.cho_solve(scipy.linalg.cho_factor(a), b)
    expected = scipy.linalg.solve_triangular(x, b, unit_diagonal=True), whole, whole
    assert_matches(mode(solves, x, a, b), expected, ulps=64)


@pytest.mark.parametrize(("dtype", "result"), [("int8", "float64"), ("float16", "float16")])
def test_integers_are_solved_in_float64_and_half_types_in_float32(dtype, result):
    a, b = np.array([[2, 0], [1, 4]], dtype), np.array([2, 3], dtype)
    assert_matches(solve_triangular(a, b, upper=False), np.array([1, 0.5], result))


@pytest.mark.parametrize("upper", [False, True])
@pytest.mark.parametrize("solver", [solve_triangular, cholesky_solve])
def test_gradients_match_finite_differences(solver, upper):
    a, b = rb.asarray(dominant((3, 3), "complex128")), rb.asarray(sample((2, 3, 2), "complex128"))
    check_grad(lambda a, b: (abs(solver(a, b, upper=upper)) ** 2).sum(), a, b, order=2)


@pytest.mark.parametrize("axes", [(0, 0), (0, None), (None, 0)], ids=str)
def test_vmap_gives_what_broadcasting_gives(axes):
    a, b = np.tril(dominant((3, 2, 4, 4), "float64")), sample((3, 2, 4, 5), "float64", 1)
    a, b = (x if axis == 0 else x[0] for x, axis in zip((a, b), axes))
    mapped = rb.vmap(lambda a, b: solve_triangular(a, b, upper=False), axes)
    assert_matches(eager(mapped, a, b), np.linalg.solve(a, b), ulps=16)


@pytest.mark.parametrize("mode", [eager, compiled])
def test_bad_systems_are_refused_with_the_cause(mode):
    def solve(a, b):
        return solve_triangular(a, b, upper=False)

    with pytest.raises(rb.linalg.LinAlgError, match="zero on its diagonal"):
        mode(solve, np.diag([1.0, 0.0]), np.ones(2))
    with pytest.raises(rb.ShapeError, match=r"b needs 2 rows.*b\[\.\.\., None\]"):
        mode(solve, np.eye(2), np.ones((3, 2)))


@pytest.mark.parametrize("mode", [eager, pytest.param(compiled, marks=pytest.mark.full)])
def test_a_large_factors_gradient_by_strips_matches_finite_differences(mode, monkeypatch):
    monkeypatch.setattr(primitives, "_LEAST_STRIP", 3)
    a, weights = dominant((2, 8, 8), "complex128") + 9 * np.eye(8), sample((8, 8), "complex128", 1)
    loss = partial(mode, lambda a: rb.real(cholesky(a) * weights).sum())
    check_grad(loss, rb.asarray(a), order=2)


def test_an_ill_conditioned_factors_gradient_keeps_its_digits_in_float32():
    points = np.sort(sample((300, 1), "float64"), 0)
    a = (np.exp(-((points - points.T) ** 2) / 2) + 1e-4 * np.eye(300)).astype("float32")
    slope = np.asarray(rb.grad(lambda a: rb.log(cholesky(a).diagonal()).sum())(a))
    inverse = np.linalg.inv(a.astype("float64"))
    expected = np.tril(inverse) - np.diag(inverse.diagonal()) / 2
    assert np.linalg.norm(slope - expected) < 5e-5 * np.linalg.norm(expected)


def test_blas_has_one_thread_for_short_calls_and_its_own_again_after_overlapping_ones():
    def counts():
        return {x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"}

    def short():
        return threads_for("scipy.linalg", 10_000, 10**6)

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as other:
        with threads_for("scipy.linalg", 10**8, 10**12):
            assert counts() == {2}
        with short():
            other.submit((overlapping := short()).__enter__).result()
            assert 1 in counts()
        other.submit(overlapping.__exit__, None, None, None).result()
        assert counts() == {2}
