"""`jvp` through `while_loop`, against PyTorch through a Python loop."""

from functools import partial

import numpy as np
import pytest
import torch
from support.comparing import assert_same
from support.loops import draw
from support.transforms import both_modes

import rabbet as rb

torch_jvp = partial(torch.autograd.functional.jvp, create_graph=True)


class Stepped:
    """Rabbet's control flow as plain Python, over PyTorch's functions."""

    jit = checkpoint = staticmethod(lambda function: function)
    tanh, sin, stack = torch.tanh, torch.sin, torch.stack

    def while_loop(test, step, value):
        while test(value):
            value = step(value)
        return value

    def cond(flag, if_true, if_false):
        return if_true() if flag else if_false()

    def scan(step, carry, rows):
        ys = []
        for row in rows:
            carry, y = step(carry, row)
            ys.append(y)
        return carry, torch.stack(ys)

    def vmap(function):
        return lambda rows: torch.stack([function(row) for row in rows])


def growing(xp, w, x):
    """The data decides the steps. One carry is an integer, and one starts with no tangent."""

    def step(carry):
        h, total, count = carry
        return xp.tanh(w @ h) + x, total + (h * h).sum() + 0.5, count + 1

    return xp.while_loop(lambda carry: carry[1] < 12, step, (x, 0.0, 0))[:2]


def no_steps(xp, w, x):
    return xp.while_loop(lambda h: h.sum() > 100, lambda h: w @ h, x * x)


def nested(xp, w, x):
    def step(carry):
        return xp.sin(growing(xp, w, carry[0])[0]), carry[1] + 1

    return xp.while_loop(lambda carry: carry[1] < 2, step, (x, 0))[0]


def in_scan(xp, w, x):
    return xp.scan(lambda h, row: growing(xp, w, xp.sin(h) * row), x, w)


def around_scan(xp, w, x):
    def step(carry):
        h, ys = xp.scan(lambda h, row: (xp.tanh(h * row), h[0]), carry[0], w)
        return h + ys, carry[1] + 1

    return xp.while_loop(lambda carry: carry[1] < 3, step, (x, 0))[0]


def in_cond(xp, w, x):
    return xp.cond(x.sum() < 100, lambda: growing(xp, w, x)[0], lambda: x)


def in_checkpoint(xp, w, x):
    return xp.checkpoint(lambda x: growing(xp, w, x))(x)


def in_jit(xp, w, x):
    return xp.jit(lambda w, x: growing(xp, w, x))(w, x)


def in_vmap(xp, w, x):
    return xp.vmap(lambda row: growing(xp, w, row * x)[0])(w)


def problem(seed=0):
    return tuple(draw(seed, (3, 3), (3,))), tuple(draw(seed + 1, (3, 3), (3,)))


def expected(function, primals, tangents):
    tensors = rb.tree.map(lambda x: torch.tensor(np.array(x)), (primals, tangents))
    return rb.tree.map(lambda t: t.detach().numpy(), torch_jvp(function, *tensors))


@both_modes
@pytest.mark.parametrize(
    "model",
    [growing, no_steps, nested, in_scan, around_scan, in_cond, in_checkpoint, in_jit, in_vmap],
)
def test_jvp_goes_through_a_while_loop(mode, model):
    found = mode(lambda *both: rb.jvp(lambda *xs: model(rb, *xs), *both))(*problem())
    assert_same(found, expected(lambda *xs: model(Stepped, *xs), *problem()))


@both_modes
def test_jvp_of_a_while_loop_nests_with_jvp_and_vmap(mode):
    (w, x), (_, v) = problem()

    def slope(jvp, xp, w, v):
        return lambda x: jvp(lambda x: growing(xp, w, x)[0], (x,), (v,))[1]

    theirs = slope(torch_jvp, Stepped, *(torch.tensor(np.array(a)) for a in (w, v)))
    twice = mode(lambda x: rb.jvp(slope(rb.jvp, rb, w, v), (x,), (v,)))
    assert_same(twice(x), expected(theirs, (x,), (v,)))
    rows = np.stack([expected(theirs, (row,), (v,))[0] for row in w])
    assert_same(mode(rb.vmap(slope(rb.jvp, rb, w, v)))(w), rows)


@both_modes
def test_the_loop_with_tangents_repeats_no_write_draw_or_callback(mode):
    steps, seen = rb.zeros(()), []

    def step(carry):
        steps[...] += 1
        rb.debug.callback(seen.append, carry[1])
        return carry[0] * rb.random.uniform(1, 2), carry[1] + 1

    def function(x):
        return rb.while_loop(lambda carry: carry[1] < 3, step, (x, 0))[0]

    y, slope = mode(lambda x: rb.jvp(function, (x,), (rb.ones(()),)))(rb.asarray(2.0))
    assert_same(2 * slope, y)
    assert steps == 3 and len(seen) == 3


def test_a_gradient_still_raises_after_jvp_and_inside_it():
    doubled = rb.jit(lambda x: rb.while_loop(lambda x: x < 10, lambda x: 2 * x, x))
    x = rb.asarray(3.0)
    assert rb.jvp(doubled, (x,), (1.0,))[1] == 4
    ruled = rb.custom_vjp(lambda x: x)
    ruled.defvjp(lambda x: (x, x), lambda x, g: (g * rb.grad(doubled)(x),))
    for reverse in (
        rb.grad(doubled),
        rb.grad(lambda x: rb.jvp(doubled, (x,), (x,))[1]),
        lambda x: rb.jvp(ruled, (x,), (1.0,)),
    ):
        with pytest.raises(rb.TraceError, match=r"while_loop.* has no gradient"):
            reverse(x)
