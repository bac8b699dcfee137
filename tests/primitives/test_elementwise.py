"""The references of elementwise functions, and the corners of their gradients."""

import mpmath
import numpy as np
import pytest
from support import oracles
from support.edges import identical, ulps

import rabbet as rb
from rabbet.base import dtypes
from rabbet.graph.nodes import PRIMITIVES
from rabbet.graph.values import Const

COMPLEX_FUNCTIONS = ["sqrt", "exp", "expm1", "log", "log1p", "log10", "power"]
COMPLEX_FUNCTIONS += [
    a + f + h for f in ("sin", "cos", "tan") for a in ("", "a") for h in ("", "h")
]


def _long(number):
    return np.longdouble(str(number.real)) + 1j * np.longdouble(str(number.imag))


@pytest.mark.parametrize("dtype", [dtypes.complex64, dtypes.complex128], ids=str)
@pytest.mark.parametrize("name", COMPLEX_FUNCTIONS)
def test_a_complex_function_is_within_4_ulp_of_its_modulus(name, dtype):
    rng = np.random.default_rng(0)
    parts = rng.normal(size=(oracles.arity(name), 60, 2)) * 10 ** rng.uniform(-9, 1, (60, 1))
    operands = parts.view(complex)[..., 0].astype(dtype)
    result = np.asarray(getattr(rb, "pow" if name == "power" else name)(*map(rb.asarray, operands)))
    with mpmath.workdps(40):
        truth = np.array([_long(getattr(mpmath, name)(*row)) for row in operands.T.tolist()])
    assert ulps(result, truth).max() <= 4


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
