"""A jitted function under an eager `grad`."""

import numpy as np
import pytest
from support.modes import sample

import rabbet as rb
from rabbet.jit import executor

X, W = sample((64, 64), np.float64), sample((64, 64), np.float64, 1) / 8


@pytest.fixture
def graphs(monkeypatch):
    """Each graph that is run."""
    found, execute = [], executor.execute

    def spy(primitive, inputs, params):
        found.extend([params["graph"]] if primitive.name == "jitted_call" else [])
        return execute(primitive, inputs, params)

    monkeypatch.setattr(executor, "execute", spy)
    return found


def count(graphs, name):
    return [sum(node.primitive.name == name for node in graph.walk()) for graph in graphs]


def test_the_forward_pass_runs_once(graphs):
    layer = rb.jit(lambda w: rb.tanh(X @ w))
    gradient = rb.grad(lambda w: layer(w).sum())(W)
    np.testing.assert_allclose(gradient, X.T @ (1 - np.tanh(X @ W) ** 2), atol=1e-12)
    assert count(graphs, "matmul") == [1, 1]


def test_so_does_a_loop(graphs):
    def run(w):
        return rb.scan(lambda h, _: (rb.tanh(h @ w), None), X, length=5)[0]

    jitted = rb.jit(run)
    gradient = rb.grad(lambda w: jitted(w).sum())(W)
    assert count(graphs, "scan") == [1, 1]
    np.testing.assert_allclose(gradient, rb.grad(lambda w: run(w).sum())(W), atol=1e-10)


def test_a_checkpoint_is_still_computed_again(graphs):
    block = rb.jit(rb.checkpoint(lambda w: rb.tanh(rb.tanh(X @ w) @ w).sum()))
    rb.grad(block)(W)
    assert [var.shape for var in graphs[0].outputs] == [()]


def test_an_output_that_is_not_used_adds_nothing():
    both = rb.jit(lambda w: (w * 2, (w * np.inf) @ w))
    np.testing.assert_array_equal(rb.grad(lambda w: both(w)[0].sum())(W), np.full_like(W, 2))


def test_second_derivatives():
    cube = rb.jit(lambda x: x**3)
    assert float(rb.grad(rb.grad(cube))(2.0)) == 12
    _, pull = rb.vjp(cube, 2.0)
    assert float(rb.grad(lambda g: pull(g)[0])(1.0)) == 12
