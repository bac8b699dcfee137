import tracemalloc

import numpy as np
import pytest
from support.comparing import assert_close, assert_same
from support.graphs import operations
from support.loops import draw
from support.transforms import Counting, both_modes

import rabbet as rb
from rabbet import nn

OUTSIDE = {
    "grad": lambda f: rb.grad(f, (0, 1)),
    "hessian": lambda f: rb.hessian(f, (0, 1)),
    "jvp": lambda f: lambda *args: rb.jvp(f, args, args),
    "grad of vmap": lambda f: rb.grad(lambda w, x: rb.vmap(f, (None, 0))(w, x).sum(), (0, 1)),
    "vmap of grad": lambda f: rb.vmap(rb.grad(f), (None, 0)),
}


@both_modes
@pytest.mark.parametrize("outside", OUTSIDE.values(), ids=OUTSIDE)
def test_it_changes_no_derivative(mode, outside):
    def loss(wrapper):
        def f(w, x):
            inner = wrapper(lambda h, times: {"h": rb.tanh(h @ w) * times, "at": h.argmax()})
            return wrapper(lambda h: inner(inner(h, 2)["h"], times=3)["h"])(x).sum()

        return outside(f)

    args = draw(0, (2, 2), (3, 2))
    assert_same(mode(loss(rb.checkpoint))(*args), loss(lambda f: f)(*args))


@both_modes
def test_it_replays_the_same_draws_and_writes_once(mode):
    def run(wrapper, mode):
        rb.random.seed(0)
        model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout(0.5), Counting())
        model.to(rb.float64)
        step = mode(rb.value_and_grad(lambda m, x: wrapper(m)(x) ** 2))
        results = [step(model, x) for x in draw(0, (8, 3), (8, 3))]
        return results, model.state_dict(), rb.random.random(2)

    assert_same(run(rb.checkpoint, mode), run(lambda f: f, lambda f: f))


@both_modes
def test_callbacks_run_once(mode):
    seen = []

    def f(x):
        rb.debug.callback(lambda value: seen.append(float(value)), x)
        return rb.sin(x)

    assert_close(mode(rb.grad(rb.checkpoint(f)))(1.0), np.cos(1))
    assert seen == [1]


@both_modes
def test_gradients_flow_through_what_it_writes(mode):
    def f(x):
        total = rb.zeros(())
        rb.checkpoint(lambda: total.fill(x * x))()
        return total

    assert float(mode(rb.grad(f))(3.0)) == 6


def test_python_branches_work_eagerly():
    f = rb.checkpoint(lambda x: x * x if x > 0 else -x)
    assert [float(rb.grad(f)(x)) for x in (3.0, -3.0)] == [6, -1]


def test_the_recomputation_reads_its_inputs_through_a_barrier():
    names = operations(rb.grad(rb.checkpoint(rb.tanh)), rb.Spec(()))
    assert names.index("barrier") < names.index("tanh")


def test_it_saves_memory_eagerly():
    def block(h):
        for _ in range(10):
            h = rb.sin(h)
        return h

    def peak(block):
        tracemalloc.start()
        rb.grad(lambda h: [h := block(h) for _ in range(10)][-1].sum())(rb.ones(20_000))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(rb.checkpoint(block)) < peak(block) / 3
