"""The references of elementwise functions, and the corners of their gradients."""

import numpy as np
import pytest
from support import oracles
from support.edges import identical, ulps

import rabbet as rb
from rabbet.graph.nodes import PRIMITIVES
from rabbet.graph.values import Const


def test_the_eager_sigmoid_is_within_4_ulp():
    x = np.random.default_rng(1).uniform(-104, 20, 100_000).astype(np.float32)
    assert ulps(PRIMITIVES["sigmoid"](Const(x)).data, oracles.true_values("sigmoid", x)).max() <= 4


def test_a_power_of_one_half_does_not_depend_on_the_exponents_layout():
    base = Const(np.array([-np.inf, -0.0, 4]))
    for exponent in (np.full(3, 0.5), np.broadcast_to(0.5, 3)):
        result = PRIMITIVES["power"](base, Const(exponent)).data
        assert identical(result, np.array([np.inf, 0, 2])).all()


@pytest.mark.parametrize("mode", [lambda f: f, rb.jit], ids=["eager", "compiled"])
class TestGradients:
    def test_the_zeroth_power_has_no_slope_even_at_zero(self, mode):
        slope = rb.grad(lambda x, y: (x**y).sum())
        x, y = rb.asarray([0.0, 2.0, 0.0]), rb.asarray([0.0, 0.0, 1.0])
        assert mode(slope)(x, y).tolist() == [0, 0, 1]
        assert mode(rb.grad(lambda x: slope(x, y).sum()))(x).tolist() == [0, 0, 0]

    def test_equal_infinities_share_the_gradient_of_logaddexp(self, mode):
        x = rb.asarray([-np.inf, 1.0, np.inf])
        assert mode(rb.grad(lambda a, b: rb.logaddexp(a, b).sum()))(x, x).tolist() == [0.5] * 3

    def test_logaddexp_curves_where_its_operands_are_equal(self, mode):
        assert float(mode(rb.grad(rb.grad(rb.logaddexp)))(1.0, 1.0)) == 0.25
