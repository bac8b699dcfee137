from functools import partial

import numpy as np
import pytest
from support.comparing import assert_close
from support.transforms import Counting, both_modes

import rabbet as rb


@rb.custom_vjp
def scaled(x, y=2.0):
    """Its rule claims ten times the true gradient for x, and none for y."""
    return rb.sin(x) * y


scaled.defvjp(lambda x, y: (scaled(x, y), rb.cos(x) * y), lambda saved, g: (10 * g * saved, None))


@rb.custom_vjp
def opaque_exp(x):
    return rb.exp(rb.stop_gradient(x))


opaque_exp.defvjp(lambda x: (opaque_exp(x),) * 2, lambda y, g: (g * y,))

INSIDE = {
    "itself": lambda f: f,
    "jit": rb.jit,
    "checkpoint": rb.checkpoint,
    "vmap": lambda f: lambda x: rb.vmap(f)(x[None])[0],
    "scan": lambda f: lambda x: rb.scan(lambda c, _: (f(c), None), x, None, length=1)[0],
    "cond": lambda f: lambda x: rb.vmap(lambda x: rb.cond(x > 0, f, rb.negative, x))(x[None])[0],
}


@both_modes
@pytest.mark.parametrize("inside", INSIDE.values(), ids=INSIDE)
def test_the_rule_survives_every_transform_and_order(mode, inside):
    x = rb.asarray(0.5)
    assert_close(mode(inside(scaled))(x), 2 * np.sin(0.5))
    assert_close(mode(rb.grad(inside(scaled)))(x), 20 * np.cos(0.5))
    assert_close(mode(lambda x: rb.jvp(inside(scaled), (x,), (1.0,))[1])(x), 20 * np.cos(0.5))
    assert_close(mode(rb.grad(rb.grad(rb.grad(inside(opaque_exp)))))(x), np.exp(0.5))


@both_modes
def test_keywords_become_positions_and_none_is_zero(mode):
    grads = mode(rb.grad(lambda x, y: scaled(y=y, x=x), (0, 1)))(0.0, 3.0)
    assert list(map(float, grads)) == [30, 0]


@both_modes
def test_an_argument_that_the_rows_share_gets_the_sum_of_their_gradients(mode):
    found = rb.grad(lambda x: rb.vmap(scaled, (None, 0))(x, np.array([1.0, 2.0])).sum())
    assert float(mode(found)(0.0)) == 30


@both_modes
@pytest.mark.parametrize("inside", [INSIDE["itself"], INSIDE["vmap"]])
def test_nondiff_arguments_come_first_and_trees_work(mode, inside):
    @partial(rb.custom_vjp, nondiff_argnums=(1,))
    def f(tree, name):
        return {"y": tree["a"] * tree["b"], "unused": tree["a"], "count": rb.asarray(1)}

    def backward(name, saved, g):
        assert (name, saved) == ("label", "text")
        return ({"b": g["y"] * 5 + g["unused"], "a": g["y"] * 2},)

    f.defvjp(lambda tree, name: (f(tree, name), "text"), backward)
    found = rb.grad(inside(lambda x: f({"a": x, "b": x}, "label")["y"]))
    assert float(mode(found)(rb.asarray(1.0))) == 7


def test_eager_rules_may_use_numpy_and_run_only_under_differentiation():
    calls = []
    f = rb.custom_vjp(lambda x: calls.append("f") or np.sin(np.asarray(x)))
    f.defvjp(
        lambda x: calls.append("fwd") or (np.sin(np.asarray(x)), np.cos(np.asarray(x))),
        lambda slope, g: (np.asarray(g) * slope,),
    )
    f(rb.asarray(1.0))
    assert_close(rb.grad(f)(1.0), np.cos(1))
    assert calls == ["f", "fwd"]
    with pytest.raises(rb.TraceError, match="inside jvp"):
        rb.jvp(f, (1.0,), (1.0,))


@both_modes
@pytest.mark.parametrize("inside", [INSIDE["itself"], INSIDE["checkpoint"], INSIDE["scan"]])
def test_closures_are_differentiated_as_usual_and_writes_happen_once(mode, inside):
    model = Counting()
    f = rb.custom_vjp(lambda x: model(x))
    f.defvjp(lambda x: (f(x), None), lambda _, g: (-g,))
    by_model, by_x = mode(rb.grad(lambda m, x: inside(f)(x), (0, 1)))(model, rb.asarray(2.0))
    assert (by_model["weight"].tolist(), float(by_x), float(model.calls)) == ([2, 2, 2], -1, 1)


@both_modes
@pytest.mark.parametrize("inside", [INSIDE["itself"], INSIDE["checkpoint"]])
def test_a_module_argument_gets_the_rules_mapping(mode, inside):
    f = rb.custom_vjp(lambda m: m(1.0))
    f.defvjp(lambda m: (f(m), m.weight), lambda w, g: ({"weight": g * w},))
    assert_close(mode(rb.grad(inside(f)))(Counting())["weight"], [1, 2, 3])


@pytest.mark.parametrize("inside", [INSIDE["itself"], INSIDE["vmap"]])
@pytest.mark.parametrize(
    ("rules", "message"),
    [
        (None, r"\.defvjp\(fwd, bwd\)"),
        ((lambda x: x, lambda _, g: (g,)), "fwd must return a pair"),
        ((lambda x: (x, None), lambda _, g: g), "bwd must return a tuple of 1"),
        ((lambda x: (x, None), lambda _, g: (rb.ones(2),)), r"argument 0 has shape \(2,\)"),
    ],
)
def test_a_faulty_rule_is_named_once_a_gradient_is_wanted(inside, rules, message):
    f = rb.custom_vjp(lambda x: x)
    if rules:
        f.defvjp(*rules)
    assert float(inside(f)(rb.asarray(1.0))) == 1
    with pytest.raises(rb.RabbetError, match=message):
        rb.grad(inside(f))(rb.asarray(1.0))


@both_modes
def test_an_argument_that_fwd_returns_as_it_is_gets_only_the_rules_gradient(mode):
    clipped = rb.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, g: (rb.clip(g, -1, 1),))
    assert float(mode(rb.grad(lambda x: clipped(x) * 5))(rb.asarray(2.0))) == 1
