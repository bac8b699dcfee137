"""A carried history costs the gradient only the rows touched, wherever the step touches them."""

import numpy as np
import pytest
from support.comparing import assert_same
from support.graphs import graph_of, trained
from support.loops import costs, draw, python_scan

import rabbet as rb

ROWS = np.arange(4)


def read(history, t, x, w):
    return rb.tanh(history[t * ROWS // 4, ROWS] @ w + x)


def then_written(reader):
    def step(history, t, x, w):
        h = reader(history, t, x, w)
        return history.at[t + 1].set(h), h

    return step


def in_a_branch(history, t, x, w):
    return rb.cond(t % 3 > 0, lambda: read(history, t, x, w), lambda: x * history[t])


def in_a_loop(history, t, x, w):
    return rb.scan(lambda h, n: (read(history, t // n, h, w), None), x, rb.arange(1, 3))[0]


plain = then_written(read)


def sometimes(history, t, x, w):
    return rb.cond(t % 3 > 0, lambda: plain(history, t, x, w), lambda: (history, x))


def twice(history, t, x, w):
    return rb.scan(lambda history, n: plain(history, t // n, x, w), history, rb.arange(1, 3))


def written_first(history, t, x, w):
    history = history.at[rb.stack([t, t // 2, t])].add(rb.sin(x))
    return history, in_a_branch(history, t, x, w)


STEPS = {
    "read in a branch": then_written(in_a_branch),
    "read in a checkpoint": then_written(rb.checkpoint(read)),
    "read in a loop": then_written(in_a_loop),
    "all in a branch": sometimes,
    "all in a checkpoint": rb.checkpoint(plain),
    "all in a loop": twice,
    "written first": written_first,
}


def looped(step, scan=rb.scan):
    def function(xs, w):
        start = rb.concat([xs[:1], xs])
        inputs = rb.arange(xs.shape[0]), xs
        return scan(lambda history, each: step(history, *each, w), start, inputs)

    return function


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_ten_times_the_steps_cost_ten_times_as_much(step):
    graphs = [graph_of(trained(looped(step)), (n, 4, 8), (8, 8)) for n in (300, 3000)]
    short, long = map(costs, graphs)
    assert long.nbytes <= 10.1 * short.nbytes
    if step is not twice:  # the inner loop runs again, on a copy
        assert long.points <= 10.1 * short.points


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_the_gradient_is_that_of_the_python_loop(step):
    args = draw(0, (26, 4, 8), (8, 8))
    assert_same(rb.jit(trained(looped(step)))(*args), trained(looped(step, python_scan))(*args))


def test_a_cache_that_is_read_whole_takes_linear_memory_and_differentiates_twice():
    def step(cache, t, x, w):
        cache = cache.at[t].set(x @ w)
        return cache, rb.tanh((cache * cache).mean(axis=0) * x)

    graphs = [graph_of(trained(looped(step)), (n, 4, 8), (8, 8)) for n in (300, 3000)]
    assert costs(graphs[1]).nbytes <= 10.1 * costs(graphs[0]).nbytes
    args = draw(1, (9, 4, 8), (8, 8))
    ours, expected = (trained(trained(looped(step, scan))) for scan in (rb.scan, python_scan))
    assert_same(rb.jit(ours)(*args), expected(*args))


def test_one_program_restores_a_history_of_any_length():
    function = trained(looped(sometimes))
    compiled = rb.jit(function).compile(rb.Spec(("steps", 4, 8), rb.float64), *draw(0, (8, 8)))
    for steps in (0, 1, 5):
        args = draw(2, (steps, 4, 8), (8, 8))
        assert_same(compiled(*args), function(*args))
