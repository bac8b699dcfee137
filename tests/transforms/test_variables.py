"""Loops whose bodies keep their state in Python variables."""

import re
from types import SimpleNamespace

import pytest

import rabbet as rb

pytestmark = pytest.mark.filterwarnings("error::rabbet.RabbetWarning")
LOOPS = pytest.mark.parametrize(
    "loop",
    [
        lambda f: rb.scan(lambda c, _: (c, f()), None, length=3),
        lambda f: rb.while_loop(lambda i: i < 3, lambda i: f() or i + 1, rb.asarray(0)),
    ],
    ids=["scan", "while_loop"],
)


def body(source):
    names = {"h": rb.ones(1), "total": 0.0, "items": [rb.ones(1)], "table": {"h": rb.ones(1)}}
    names |= {"state": SimpleNamespace(h=rb.ones(1)), "calls": 0, "x": rb.ones(1)}
    exec(f"def f(): global h, total, calls; {source}", names)
    return names["f"]


@LOOPS
@pytest.mark.parametrize(
    ("source", "place"),
    [
        ("h = h + 1", "h"),
        ("total += x", "total"),
        ("state.h = state.h + 1", "state.h"),
        ("table['h'] = table['h'] + 1", "table['h']"),
        ("items.append(items[-1] + 1)", "items[-1]"),
    ],
)
def test_state_that_a_loop_cannot_carry_is_named(loop, source, place):
    with pytest.warns(rb.RabbetWarning, match=re.escape(f"a new array in {place},")) as notes:
        loop(body(source))
    assert [note.filename for note in notes] == [__file__]


def test_a_variable_that_a_jitted_function_made_is_named_too():
    def program(h):
        def step(carry, x):
            nonlocal h
            h = h + x
            return carry, h

        return rb.scan(step, None, rb.ones(3))[1]

    with pytest.warns(rb.RabbetWarning, match="a new array in h,"):
        rb.jit(program)(0.0)


@LOOPS
@pytest.mark.parametrize(
    "source", ["h += 1", "calls += 1; h[...] += 1", "items.append(x + 1); h += 1"]
)
def test_writes_in_place_counts_and_logs_are_quiet(loop, source):
    loop(f := body(source))
    assert f.__globals__["h"] == 4
