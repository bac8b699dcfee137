import numpy as np
import pytest
from support.modes import assert_matches, compiled, eager, sample

import rabbet as rb
from rabbet.linalg import det, eigvalsh, matrix_norm, pinv, svdvals, vector_norm


@pytest.mark.parametrize("mode", [eager, compiled])
def test_a_singular_matrix_has_its_cofactors_as_the_determinants_gradient(mode):
    stack = np.array([[[1.0, 2], [2, 4]], [[1, 2], [3, 4]], [[0, 0], [0, 0]]])
    expected = np.array([[[4.0, -2], [-2, 1]], [[4, -3], [-2, 1]], [[0, 0], [0, 0]]])
    assert_matches(mode(rb.grad(lambda a: det(a).sum()), stack), expected, ulps=16)


@pytest.mark.parametrize(
    ("function", "factor"),
    [(eigvalsh, 1), (svdvals, 1), (lambda a: rb.linalg.trace(pinv(a)), -1)],
)
def test_repeated_values_leave_gradients_finite(function, factor):
    assert_matches(rb.grad(lambda a: function(a).sum())(rb.eye(3)), factor * np.eye(3), ulps=8)


@pytest.mark.parametrize("order", [1, 2, 3, 0.5, np.inf])
def test_a_norm_has_the_gradient_zero_at_zero(order):
    assert not rb.grad(lambda x: vector_norm(x, ord=order) ** 2)(rb.zeros(3)).any()
    assert not rb.grad(matrix_norm)(rb.zeros((2, 2))).any()


@pytest.mark.parametrize("shape", [(0, 3, 3), (0, 0), (2, 0, 0)])
@pytest.mark.parametrize("name", ["det", "inv", "cholesky", "eigvalsh", "svdvals", "pinv"])
def test_empty_stacks_and_matrices_give_numpys_results(name, shape):
    a = np.zeros(shape, np.float32)
    assert_matches(getattr(rb.linalg, name)(a), getattr(np.linalg, name)(a))


def test_eigenvalues_are_complex_even_when_they_are_real():
    values, vectors = rb.linalg.eig(rb.eye(2, dtype=rb.float32))
    assert values.dtype == vectors.dtype == rb.complex64


def test_a_factorisation_that_fails_leaves_state_as_it_was():
    count = rb.zeros(())

    @rb.jit
    def step(a):
        count[...] += 1
        return rb.linalg.cholesky(a)

    step(rb.eye(2))
    with pytest.raises(rb.linalg.LinAlgError):
        step(-rb.eye(2))
    assert count == 1


def test_half_types_are_factorised_in_float32():
    a = sample((3, 3), "float16")
    assert_matches(rb.linalg.inv(a), np.linalg.inv(a.astype("float32")).astype("float16"))


@pytest.mark.parametrize("n", [1, 4, 7])
def test_frequencies_are_numpys(n):
    assert_matches(rb.fft.fftfreq(np.uint8(n), d=0.1), np.fft.fftfreq(n, 0.1))
    assert_matches(rb.fft.rfftfreq(n, dtype=rb.float32), np.fft.rfftfreq(n).astype("float32"))
