"""What is fused, what shares memory, and what is written in place."""

import re

import numpy as np
import pytest

import rabbet as rb
import rabbet.nn.functional as F

X = np.random.default_rng(0).standard_normal((64, 48)).astype(np.float32)


def kernels(function, *args):
    return len(rb.profile(function, *args))


def arena_bytes(function, *args):
    return int(re.search(r"temporaries: (\d+)", rb.explain(function, *args))[1])


def test_elementwise_work_views_and_sums_are_one_kernel():
    assert kernels(lambda x: (rb.sum(y := rb.tanh(x.T[::2] * 2), axis=1), y.max(axis=1)), X) == 1


def test_a_product_takes_its_bias_and_activation():
    assert kernels(lambda x, b: F.relu(x @ x.T + b), X, X[:, 0].copy()) == 1


def test_a_weight_is_updated_by_the_kernel_that_makes_its_gradient():
    def step(w, x):
        return w - 0.1 * rb.grad(lambda w: rb.sum(rb.tanh(x @ w)))(w)

    step = rb.jit(step, donate_argnums=0)
    assert kernels(step, rb.asarray(X.T), X) == 2
    assert "in place of inputs: 1" in rb.explain(step, rb.asarray(X.T), X)


def test_the_arena_does_not_grow_with_the_length_of_a_chain():
    def chain(length):
        def run(x, w):
            for _ in range(length):
                x = rb.tanh(x @ w)
            return x

        return arena_bytes(run, X, X[:48])

    assert chain(30) == chain(3) < 2.1 * X.nbytes


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: (b, a),
        lambda a, b: (a.T, a),
        lambda a, b: (a[::-1] + b, a * b),
        lambda a, b: (a @ b, b @ a),
        lambda a, b: (a - a.mean(axis=0), b - a[0]),
        lambda a, b: (rb.concat([a[1:], b[:1]]), rb.concat([a[:1], b[:-1]])),
        lambda a, b: (a.at[1:].set(a[:-1]), b + a),
    ],
)
def test_donated_inputs_are_read_before_they_are_overwritten(function):
    a, b = X[:48], X[16:]
    found = rb.jit(function, donate_argnums=(0, 1))(rb.asarray(a), rb.asarray(b))
    for x, y in zip(found, function(rb.asarray(a), rb.asarray(b))):
        np.testing.assert_allclose(x, y, atol=2e-5)


def test_a_long_unrolled_program_runs_in_several_functions():
    def run(x, w, ids):
        for _ in range(120):
            x = rb.tanh(x @ w)
        return x[ids]

    w, compiled = np.eye(48, dtype=np.float32) * 1.1, rb.jit(run)
    ids = np.array([3, 1])
    np.testing.assert_allclose(compiled(X, w, ids), run(rb.asarray(X), w, ids), atol=1e-4)
    with pytest.raises(IndexError):
        compiled(X, w, ids + 62)


def test_a_loop_takes_a_transposed_scalar():
    def total(scale, x):
        turned = scale.T
        return rb.scan(lambda carry, row: (carry + row * turned, None), scale, x)[0]

    with rb.config.override(disabled_passes=["simplify"]):
        assert rb.jit(total)(rb.asarray(2.0), rb.arange(4.0)) == 14
