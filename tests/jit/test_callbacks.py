import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.modes import MODES

import rabbet as rb


@pytest.mark.parametrize("mode", MODES)
def test_prints_come_in_order_with_pythons_formats(mode, capsys):
    def f(x):
        rb.debug.print("{1} {0}", x, "first")
        rb.debug.print("{{}} {total:.2f}", total=x.sum().astype(rb.bfloat16))
        rb.debug.print("{}", "{last}")

    mode(f, np.array([1.0, 2.0]))
    assert capsys.readouterr().out == "first [1. 2.]\n{} 3.00\n{last}\n"


def test_a_callback_runs_on_every_call_with_copies_and_causes_no_recompiling():
    seen, state = [], rb.zeros(600)

    @rb.jit
    def f():
        rb.debug.callback(lambda tree, tag: seen.append((tag, tree["x"])), {"x": state}, tag="old")
        state[...] = state + 1
        rb.debug.callback(lambda x: seen.append(("new", x)), state)

    f(), f(), f()
    assert [tag for tag, _ in seen] == ["old", "new"] * 3
    assert [x[0] for _, x in seen] == [0, 1, 1, 2, 2, 3]
    assert type(seen[0][1]) is np.ndarray and f.cache_info().misses == 1


def test_functions_that_differ_only_in_their_callbacks_stay_apart():
    logs = [], []
    for log in logs:
        rb.jit(lambda x, log=log: rb.debug.callback(log.append, x))(1.0)
    assert logs == ([1], [1])


def test_only_the_branch_that_is_taken_prints(capsys):
    def say(word):
        return lambda: rb.debug.print(word)

    f = rb.jit(lambda x: rb.cond(x > 0, say("up"), say("down")))
    f(1.0), f(-1.0)
    assert capsys.readouterr().out == "up\ndown\n"


def test_what_a_callback_raises_the_call_raises_with_state_unchanged():
    state = rb.zeros(600)

    def check(x):
        if x[0] > 1:
            raise KeyError("too large")

    @rb.jit
    def f():
        state[...] = state + 1
        rb.debug.callback(check, state)

    f()
    with pytest.raises(KeyError, match="too large"):
        f()
    assert_array_equal(state, np.ones(600))


def test_a_callback_may_call_jitted_functions_even_the_one_that_is_running():
    seen = []

    @rb.jit
    def f(x):
        y = rb.cumulative_sum(x * 2)
        rb.debug.callback(lambda x: seen.append(f(x - 1)[-1].item()) if x[0] > 0 else None, x)
        return y + 1

    assert f(np.full(600, 2.0))[-1] == 2401
    assert seen == [1, 1201]


def test_misuse_is_reported_while_tracing():
    with pytest.raises(KeyError, match="loss"):
        rb.eval_shape(lambda x: rb.debug.print("{loss}", x), 1.0)
    with pytest.raises(rb.DTypeError, match="format first"):
        rb.debug.print(rb.ones(2))
    with pytest.raises(rb.DTypeError, match="function first"):
        rb.debug.callback("text")
