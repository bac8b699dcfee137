"""What long loops cost, counted in bytes, elements and calls, and one program for every size."""

import sys

import numpy as np
import pytest
from support.comparing import assert_same
from support.graphs import graph_of, trained
from support.loop_models import BATCH, MODELS, STEPS, cases
from support.loops import costs, draw, python_scan

import rabbet as rb
from rabbet.passes.pipeline import optimize


def assigned(history, t, h):
    history[t] = h
    return history


def sometimes(history, t, h):
    return rb.cond(t % 3 > 0, lambda: history.at[t].set(h), lambda: history)


WRITES = {
    "set": lambda history, t, h: history.at[t].set(h),
    "add": lambda history, t, h: history.at[t, np.arange(4)].add(h),
    "assigned": assigned,
    "sometimes": sometimes,
}


def with_history(write, scan=rb.scan):
    def function(xs, w):
        def step(history, inputs):
            x, t = inputs
            h = rb.tanh(history[t * rb.arange(4) // 4, rb.arange(4)] @ w + x)
            history = write(history, t + 1, h)
            return history, history[t // 2] * h

        return scan(step, rb.zeros((len(xs) + 1, 4, 8), xs.dtype), (xs, rb.arange(len(xs))))

    return trained(function)


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_ten_times_the_steps_of_a_history_cost_ten_times_as_much_and_no_more_code(write):
    short, long = (costs(graph_of(with_history(write), (n, 4, 8), (8, 8))) for n in (300, 3000))
    assert long.nbytes <= 10.1 * short.nbytes
    assert long.points <= 10.1 * short.points
    assert long.nodes == short.nodes
    args = draw(0, (7, 4, 8), (8, 8))
    assert_same(rb.jit(with_history(write))(*args), with_history(write, python_scan)(*args))


def test_a_branch_that_updates_an_array_leaves_its_other_readers_the_old_values():
    def function(x, flag):
        y = x + 1
        a, b = rb.cond(flag, lambda: (y.at[0].set(y[1]), y), lambda: (y, y.at[1].add(y[0])))
        return a, b, y, rb.cond(flag, lambda: x.at[1:].set(x[:-1]), lambda: x), x * 2

    for flag in map(rb.asarray, (False, True)):
        x = rb.arange(40.0)
        assert_same(rb.jit(function, donate_argnums=0)(x.copy(), flag), function(x, flag), 0)


FIXED = ("history", "derived_weights", "no_xs")


@pytest.mark.parametrize("name", cases("concatenated", "memory", "running_loss", without=FIXED))
def test_one_program_gives_the_gradients_for_every_length_and_batch(name):
    model, shapes = MODELS[name]

    def resized(length, batch):
        lead = (length, batch) if len(shapes[0]) > 2 else (length,)
        rest = [(batch, *shape[1:]) if shape[:1] == (BATCH,) else shape for shape in shapes[1:]]
        assert shapes[0][0] == STEPS
        return [(*lead, *shapes[0][len(lead) :]), *rest]

    specs = [rb.Spec(shape, rb.float64) for shape in resized("steps", "n")]
    compiled = rb.jit(trained(lambda *args: model(rb.scan, *args))).compile(*specs)
    for sizes in (1, 1), (6, 19):
        args = draw(0, *resized(*sizes))
        assert_same(compiled(*args), trained(lambda *args: model(python_scan, *args))(*args), 1e-7)


def calls_in(function, *args):
    count = 0

    def counted(*_):
        nonlocal count
        count += 1

    before = sys.gettrace()
    sys.settrace(counted)
    try:
        function(*args)
    finally:
        sys.settrace(before)
    return count


@pytest.mark.parametrize("nodes", [2000, pytest.param(100_000, marks=pytest.mark.full)])
def test_an_unrolled_loop_is_traced_differentiated_and_simplified_in_linear_time(nodes):
    def optimized(nodes):
        def unrolled(h, w):
            for _ in range(nodes // 2):
                h = rb.sin(h * w)
            return h

        assert len(optimize(graph_of(trained(unrolled), (3,), (3,))).nodes) > 2 * nodes

    assert calls_in(optimized, nodes) < 10.5 * calls_in(optimized, nodes // 10)
