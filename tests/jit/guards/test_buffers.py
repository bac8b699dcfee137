"""A captured NumPy array of any size is read afresh, and a large one without a new trace."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn

pytestmark = pytest.mark.filterwarnings("error")
DATA, LABELS = np.zeros((600, 4)), np.zeros(600, np.int64)


class Net(nn.Module):
    table = DATA

    def forward(self, x):
        return x * self.table / len(self.table)


def helper(x, table):
    scaled = x * table
    return scaled + table


def both_ways(x):
    def times(a):
        return a * DATA

    return times(x) + times(2.0)


def both_ways_in_a_loop(x):
    return sum(a * DATA for a in (x, 2.0))


def overwritten(x):
    def flip():
        DATA[...] = -DATA

    first = x * DATA
    flip()
    second = x * DATA
    flip()
    return first + 3 * second


IN_PLACE = {
    "operator": lambda x: DATA @ x,
    "itself": lambda x: rb.asarray(DATA),
    "narrowed": lambda x: rb.asarray(DATA, rb.float32) * DATA.shape[1],
    "labels": lambda x: F.cross_entropy(x * DATA, LABELS),
    "index": lambda x: x[LABELS],
    "helper": lambda x: helper(x, DATA),
    "module": Net(),
    "gradient": rb.grad(lambda x: (rb.tanh(x * DATA)).sum()),
    "loop": lambda x: rb.scan(lambda c, _: (c + (x * DATA).sum(0), None), x, rb.ones(2))[0],
    "map": rb.vmap(lambda x: (x * DATA).sum()),
}
COMPARED = {
    "numpy first": lambda x: x * np.exp(DATA),
    "numpy too": lambda x: x * DATA + DATA.max(),
    "slice": lambda x: x * DATA[:500],
    "value": lambda x: x * float(rb.asarray(DATA).max()),
    "mask": lambda x: (x * DATA)[rb.asarray(LABELS) > 1].sum(),
    "both ways": both_ways,
    "both ways in a loop": both_ways_in_a_loop,
    "overwritten": overwritten,
}


def traces_after_refills(f, count):
    jitted, x, rng = rb.jit(f), rb.arange(1.0, 5.0), np.random.default_rng(0)
    pairs = []
    for _ in range(count):
        DATA[...], LABELS[...] = rng.normal(size=DATA.shape), rng.integers(4, size=600)
        pairs += [(jitted(x), f(x)) for _ in range(2)]
    for got, wanted in pairs:
        assert_allclose(got, wanted, 1e-6)
    return jitted.cache_info().misses


@pytest.mark.parametrize("name", IN_PLACE)
def test_an_array_that_only_rabbet_uses_is_refilled_with_no_new_trace(name):
    assert traces_after_refills(IN_PLACE[name], 8) == 1


@pytest.mark.parametrize("name", COMPARED)
def test_an_array_that_python_looks_at_is_traced_again_when_it_changes(name):
    assert traces_after_refills(COMPARED[name], 3) == 3


def test_the_array_is_never_written_and_no_result_shares_it():
    data = np.ones(1000)

    @rb.jit
    def f():
        same, changed = rb.asarray(data), rb.asarray(data)
        changed[0] = 5
        return same, changed

    same, changed = f()
    assert data[0] == 1
    data[...] = 2
    assert same[0] == changed[1] == 1


def test_a_backward_pass_uses_what_its_forward_pass_read():
    data = np.ones(1000)
    f = rb.jit(lambda x: (x * x * data).sum())
    f(rb.ones(()))
    _, pull = rb.vjp(f, rb.ones(()))
    data[...] = 0
    assert_array_equal(pull(rb.ones(())), [2000])
