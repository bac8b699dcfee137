import numpy as np
import pytest
from support.comparing import assert_same
from support.loops import draw

import rabbet as rb
from rabbet import nn
from rabbet.testing import check_grad


def sine(backward):
    f = rb.custom_vjp(rb.sin)
    f.defvjp(lambda x: (rb.sin(x), x), lambda x, g: (backward(x, g),))
    return f


@pytest.mark.parametrize("dtype", [rb.float16, rb.bfloat16, rb.float32, rb.float64, rb.complex64])
def test_a_right_rule_passes_and_one_a_thousandth_out_fails(dtype):
    x = rb.asarray(np.linspace(-1, 2, 12), dtype=dtype)
    check_grad(sine(lambda x, g: g * rb.cos(x)), x, order=2)
    with pytest.raises(AssertionError, match="order 1 for argument 0"):
        check_grad(sine(lambda x, g: g * rb.cos(x) * 1.001), (x,))


def test_one_wrong_element_is_found_and_its_argument_named():
    x, y = draw(0, (3,), (5000,))
    wrong = sine(lambda x, g: (g * rb.cos(x)).at[77].set(0))
    with pytest.raises(AssertionError, match=r"argument 1\['y'\]"):
        check_grad(lambda n, tree: (tree["x"] ** n, wrong(tree["y"])), 2, {"x": x, "y": y})


def test_a_fault_of_second_order_or_a_nan_is_found():
    f = sine(lambda x, g: g * rb.cos(rb.stop_gradient(x)))
    check_grad(f, 1.0)
    with pytest.raises(AssertionError, match="order 2"):
        check_grad(f, 1.0, order=2)
    with pytest.raises(AssertionError, match="nan"):
        check_grad(sine(lambda x, g: g * np.nan), 1.0)


def test_stationary_points_masks_and_narrow_insides_raise_no_false_alarm():
    (x,) = draw(0, (6,), dtype=np.float32)
    check_grad(lambda x: x**3, np.zeros(3))
    check_grad(lambda x: rb.where(rb.arange(6) > 2, x, -rb.inf), x)
    check_grad(lambda x: rb.exp(x.astype(rb.float32)).astype(rb.float64), x)
    check_grad(lambda x: rb.cond(True, lambda: x * x, lambda: rb.ones(6, dtype=rb.float32)), x)
    with pytest.raises(AssertionError):
        check_grad(lambda x: sine(lambda x, g: 1.2 * g * rb.cos(x))(x.astype(rb.float32)), x)


def test_a_module_with_draws_and_statistics_is_checked_and_left_as_it_was():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.BatchNorm1d(4), nn.Dropout(0.5))
    before = rb.tree.map(np.array, dict(model.state_dict())), rb.random.get_state()
    check_grad(lambda m, x: m(x), model, *draw(0, (5, 3)), order=2)
    assert_same(dict(model.state_dict()), before[0], 0)
    assert rb.random.get_state() == before[1]


def test_having_nothing_to_check_is_an_error():
    with pytest.raises(TypeError, match="no argument"):
        check_grad(lambda n: n * 2.0, 3)
