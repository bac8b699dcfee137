import numpy as np
import pytest
import torch
from support.comparing import assert_close, assert_same
from support.loops import draw
from support.transforms import Counting, both_modes

import rabbet as rb


def pair(xp):
    return lambda w, x: (xp.tanh(w @ x)[1:] * x[0], (w**2).sum())


def tensors(arrays):
    return tuple(torch.tensor(np.array(x)) for x in arrays)


def as_numpy(tree):
    return rb.tree.map(lambda t: t.numpy(), tree)


@both_modes
def test_jvp_jacobian_and_hessian_give_pytorchs_values(mode):
    primals, tangents = tuple(draw(0, (3, 2), (2,))), tuple(draw(1, (3, 2), (2,)))
    theirs, given = torch.autograd.functional, tensors(primals)
    found = mode(lambda p, t: rb.jvp(pair(rb), p, t))(primals, tangents)
    assert_same(found, as_numpy(theirs.jvp(pair(torch), given, tensors(tangents))))
    found = mode(rb.jacobian(pair(rb), (0, 1)))(*primals)
    assert_same(found, as_numpy(theirs.jacobian(pair(torch), given)))
    found = mode(rb.hessian(lambda *a: pair(rb)(*a)[0].sum(), (0, 1)))(*primals)
    assert_same(found, as_numpy(theirs.hessian(lambda *a: pair(torch)(*a)[0].sum(), given)))


@both_modes
def test_forward_and_reverse_modes_nest_in_any_order(mode):
    def forward(f):
        return lambda x: rb.jvp(f, (x,), (1.0,))[1]

    for outer in (forward, rb.grad, rb.jacobian):
        for inner in (forward, rb.grad, rb.jacobian):
            second = outer(inner(lambda x: x * rb.sin(x)))
            x = np.array([0.5, 2.0])
            assert_close(mode(rb.vmap(second))(x), 2 * np.cos(x) - x * np.sin(x))
            assert_close(mode(second)(0.5), 2 * np.cos(0.5) - 0.5 * np.sin(0.5))


@both_modes
def test_jvp_handles_complex_integer_and_constant_results(mode):
    def f(z, n):
        return (z**n, rb.abs(z), rb.real(z) > 0, rb.ones(2)), z

    _, tangents, aux = mode(lambda z: rb.jvp(f, (z, 2), (1j, None), has_aux=True))(3 + 4j)
    for found, expected in zip(tangents, [2j * (3 + 4j), 0.8, False, [0, 0]], strict=True):
        assert_close(found, expected)
    assert complex(aux) == 3 + 4j


@both_modes
def test_a_branch_that_where_did_not_select_adds_nothing(mode):
    def f(x):
        return rb.where(x > 0, rb.sqrt(x), 2 * x)

    x = np.array([-9.0, 4.0])
    assert_close(mode(lambda x: rb.jvp(f, (x,), (np.ones(2),))[1])(x), [2, 0.25])
    assert_close(mode(rb.jacobian(f))(x), np.diag([2, 0.25]))
    assert_close(mode(rb.hessian(lambda x: f(x).sum()))(x), np.diag([0, -1 / 32]))


@both_modes
def test_a_module_is_run_once_and_gets_mappings(mode):
    model, x = Counting(), np.array([1.0, 0.0, 2.0])
    found, aux = mode(rb.hessian(lambda m: (m(x) ** 2, 7.0), has_aux=True))(model)
    assert_close(found["weight"]["weight"], 2 * np.outer(x, x))
    _, slope = mode(lambda m: rb.jvp(lambda m: m(x), (m,), ({"weight": np.ones(3)},)))(model)
    assert (float(slope), float(aux), float(model.calls)) == (3, 7, 2)


def test_python_branches_work_eagerly():
    def f(x):
        return x**3 if x > 0 else -x

    assert float(rb.hessian(f)(2.0)) == 12
    assert float(rb.jvp(f, (-2.0,), (5.0,))[1]) == -5


def test_a_jacobian_has_its_arguments_dtype_and_takes_named_sizes():
    found = rb.eval_shape(rb.jacobian(lambda x: x[:, 0].astype(rb.float64)), rb.Spec(("n", 2)))
    assert found == rb.Spec(("n", "n", 2), rb.float32)


def test_tangents_must_match_their_primals():
    with pytest.raises(TypeError, match=r"such as \(x,\)"):
        rb.jvp(rb.sin, rb.ones(2), rb.ones(2))
    with pytest.raises(ValueError, match=r"tangent of argument 0 has shape \(3,\)"):
        rb.jvp(rb.sin, (rb.ones(2),), (rb.ones(3),))
    with pytest.raises(ValueError, match="is expected"):
        rb.jvp(rb.add, (1.0, 1.0), (1.0,))
