import inspect

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import rabbet as rb


@pytest.fixture(autouse=True)
def guard():
    with rb.config.override(nan_guard=True):
        yield


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return f"test_nan_guard.py:{first + next(n for n, line in enumerate(lines) if text in line)},"


def test_the_line_that_made_the_nan_is_named_and_nothing_changes():
    state, x = rb.ones(600), rb.full(600, -1.0)

    def f(x):
        harmless = rb.where(x > 0, rb.sqrt(x), 0)
        harmful = rb.log(x)
        state[...] = state + (harmless + harmful).sum()

    with pytest.raises(rb.NanError, match=f"log made a NaN at .*{line_of(f, 'rb.log')}"):
        rb.jit(f, donate_argnums=0)(x)
    assert (state == 1).all() and (x == -1).all()


def test_a_nan_in_the_backward_pass_names_the_forward_line():
    def f(x):
        return rb.sqrt(x * x)

    with pytest.raises(rb.NanError, match=f"the gradient of .*{line_of(f, 'sqrt')}"):
        rb.jit(rb.grad(f))(0.0)


def test_the_call_is_named_where_the_whole_function_is_rabbets():
    def f():
        rb.jit(rb.log)(-1.0)

    with pytest.raises(rb.NanError, match=f"log made a NaN at .*{line_of(f, 'rb.log')}"):
        f()


def test_a_nan_in_a_loop_is_found_and_callbacks_do_not_run_again():
    seen = []

    def body(total, x):
        rb.debug.callback(seen.append, x)
        return total + x / x, None

    with pytest.raises(rb.NanError, match=f"divide .*{line_of(body, 'x / x')}"):
        rb.jit(lambda xs: rb.scan(body, 0.0, xs)[0])(np.array([1.0, 0.0, 2.0]))
    assert seen == [1, 0, 2]


def test_it_works_with_named_sizes_and_under_eager_grad():
    f = rb.jit(lambda x: rb.log(x).sum())
    for call in (f.compile(rb.Spec(("n",), rb.float64)), rb.grad(f)):
        with pytest.raises(rb.NanError, match="log"):
            call(rb.asarray([1.0, -1.0]))


def test_a_nan_that_came_in_is_let_through_but_hides_no_other():
    f = rb.jit(rb.sqrt)
    assert_array_equal(f(np.array([np.nan, 4])), [np.nan, 2])
    with pytest.raises(rb.NanError):
        f(np.array([np.nan, -4]))


def test_switching_it_off_takes_effect_on_a_function_already_compiled():
    f = rb.jit(rb.log)
    with pytest.raises(rb.NanError):
        f(-1.0)
    with rb.config.override(nan_guard=False):
        assert rb.isnan(f(-1.0))
