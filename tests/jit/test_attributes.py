"""A program reads and assigns a Module's plain arrays by their place, at each call."""

import collections
import gc
import threading
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rabbet as rb
from rabbet import nn


class Cell(nn.Module):
    def __init__(self, size=2):
        super().__init__()
        self.h = rb.zeros(size)

    def forward(self, x):
        self.h = self.h + x
        self.weights = x * 2
        return self.h


def test_assigned_attributes_cost_no_further_trace_whoever_assigns_them():
    m = Cell()
    step, look = rb.jit(m), rb.jit(lambda: m.h * 1)
    history = []
    for n in range(8):
        if n == 4:
            m.h = rb.ones(2)
        step(rb.ones(2))
        history += [m.h, look()]
    assert [float(h[0]) for h in history] == [1, 1, 2, 2, 3, 3, 4, 4, 2, 2, 3, 3, 4, 4, 5, 5]
    assert step.cache_info().misses == look.cache_info().misses == 1


def test_a_kept_result_may_change_its_shape():
    m = nn.Module()
    keep = rb.jit(lambda x: setattr(m, "weights", x * 2))
    any_size = keep.compile(rb.Spec(("n",), rb.float64))
    for n in (1, 3, 2, 3, 1):
        for f in (keep, any_size):
            m.weights = None if n == 2 else getattr(m, "weights", 0.0)
            f(rb.arange(float(n)))
            assert_array_equal(m.weights, np.arange(n) * 2)
    assert keep.cache_info().misses == 4
    assert not m.state_dict()


def test_a_result_kept_in_a_loop_of_named_length_may_change_its_shape():
    m = Cell()

    def f(xs):
        return rb.scan(lambda c, x: (c, setattr(m, "weights", xs * x)), None, xs)[0]

    any_size = rb.jit(f).compile(rb.Spec(("n",), rb.float64))
    for n in (2, 4, 3):
        any_size(rb.arange(float(n)))
        assert_array_equal(m.weights, np.arange(n) * (n - 1))
    assert any_size.cache_info().misses == 1


def test_state_may_start_as_none_and_be_reset_to_it():
    m = nn.Module()
    m.h = None

    @rb.jit
    def step(x):
        m.h = x if m.h is None else m.h + x
        return m.h

    reset, x = rb.jit(lambda: setattr(m, "h", None)), rb.ones(())
    for _ in range(3):
        assert [float(step(x)) for _ in range(3)] == [1, 2, 3]
        reset()
    assert x == 1
    assert step.cache_info().misses == 2


def test_lists_and_dicts_of_arrays_are_read_at_each_call_too():
    m = nn.Module()
    m.cache = {"layers": [(rb.zeros(()), rb.ones(()))]}

    @rb.jit
    def step(x):
        m.cache = {"layers": [(k + x, v * 2) for k, v in m.cache["layers"]]}
        return sum(rb.tree.leaves(m.cache))

    assert [float(step(1.0)) for _ in range(3)] == [3, 6, 11]
    m.cache["layers"][0] = rb.zeros(()), rb.zeros(())
    assert step(1.0) == 1
    assert step.cache_info().misses == 1
    m.cache["layers"].append((rb.ones(()), rb.ones(())))
    assert step(1.0) == 6
    with pytest.raises(rb.TraceError, match=r"Module\.cache is changed inside jit"):
        rb.jit(lambda: m.cache["layers"].pop())()
    assert len(m.cache["layers"]) == 2


def test_state_may_be_a_named_tuple():
    m, pair = nn.Module(), collections.namedtuple("Pair", "a b")
    m.state = pair(rb.zeros(()), rb.ones(()))
    step = rb.jit(lambda: setattr(m, "state", pair(m.state.b, m.state.a + m.state.b)))
    for _ in range(6):
        step()
    assert (m.state.b, step.cache_info().misses) == (13, 1)


def test_buffers_that_began_as_one_array_go_their_own_ways():
    m, zeros = nn.Module(), rb.zeros(())
    m.register_buffer("a", zeros)
    m.register_buffer("b", zeros)
    step = rb.jit(lambda: setattr(m, "a", m.a + m.b + 1))
    step(), step(), step()
    assert (m.a, m.b) == (3, 0)


def test_a_buffer_that_was_none_becomes_live_state():
    m = nn.Module()
    m.register_buffer("mean", None)
    step = rb.jit(lambda x: setattr(m, "mean", x * 2))
    step(1.0)
    live = m.state_dict()["mean"]
    step(2.0), step(3.0)
    assert live is m.mean
    assert live == 6


def test_the_shape_of_an_attribute_is_checked_where_its_value_is_unused():
    m = Cell()
    size = rb.jit(lambda x: x * len(m.h))
    assert size(1.0) == 2
    m.h = rb.zeros(5)
    assert size(1.0) == 5


def test_an_old_array_that_nothing_else_holds_gives_its_memory_to_the_new():
    m = Cell(1000)
    step = rb.jit(lambda i: setattr(m, "h", m.h.at[i].add(1)))
    addresses = set()
    for i in range(5):
        step(rb.asarray(i))
        addresses.add(np.asarray(m.h).ctypes.data)
    assert len(addresses) == 1
    for keep in (lambda: m.h, lambda: m.h[:9], lambda: np.asarray(m.h)):
        kept, before = keep(), float(m.h[7])
        step(rb.asarray(7))
        assert kept[7] == before == m.h[7] - 1


def test_arrays_with_several_names_act_as_they_do_eagerly():
    def run(wrap):
        m, outside, seen = Cell(), rb.ones(2), []

        @wrap
        def mix(x):
            m.h += 1
            outside[...] *= 2
            x -= 3
            y = m.h + 10 * m.g + 100 * outside + 1000 * x
            m.h, m.g = m.g, m.h * 1
            return y

        for picks in ["abc", "aab", "aba", "baa", "oab", "aob", "abo", "ooo", "abc"]:
            arrays = {name: rb.full(2, float(ord(name))) for name in "abc"} | {"o": outside}
            m.h, m.g, x = map(arrays.get, picks)
            seen += [mix(x), m.h is arrays[picks[1]], m.g, *(a.copy() for a in arrays.values())]
        return seen

    for got, wanted in zip(run(rb.jit), run(lambda f: f), strict=True):
        assert_array_equal(got, wanted)


def test_an_assigned_array_is_the_very_one_that_was_assigned():
    m, outside, x = Cell(), rb.ones(2), rb.ones(2)
    first = m.h

    @rb.jit
    def assign(x, data):
        m.before, m.given, m.captured, m.data = m.h, x, outside, data
        m.h = m.again = x + 1

    assign(x, data := np.ones(2))
    data[0] = 5
    assert m.before is first
    assert m.given is x
    assert m.captured is outside
    assert m.h is m.again
    assert m.data.tolist() == [1, 1]


def test_a_call_that_raises_assigns_nothing():
    m = Cell()
    step = rb.jit(lambda x, i: m(x)[i])
    step(rb.ones(2), rb.asarray(0))
    weights = m.weights
    with pytest.raises(IndexError):
        step(rb.full(2, 5.0), rb.asarray(9))
    assert m.weights is weights
    assert_array_equal(m.h, [1, 1])


def test_a_parameter_or_layer_cannot_be_made_or_dropped_inside():
    m = nn.Linear(2, 2)
    m.inner = nn.ReLU()
    changes = {"extra": lambda: nn.Parameter([1.0]), "bias": lambda: None}
    changes |= {"inner": lambda: rb.ones(2), "more": nn.ReLU, "many": lambda: [nn.Parameter([1.0])]}
    for name, make in changes.items():
        with pytest.raises(rb.TraceError, match=rf"Linear\.{name} is"):
            rb.jit(lambda name=name, make=make: setattr(m, name, make()))()


def test_threads_take_turns_with_an_attribute():
    m = Cell(50_000)
    step = rb.jit(m)
    threads = [
        threading.Thread(target=lambda: [step(1.0) for _ in range(200)][-1]) for _ in range(3)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_allclose(m.h, 600)


def test_a_program_keeps_neither_an_old_array_nor_its_argument_alive():
    step, m = rb.jit(lambda m, x: m(x)), Cell()
    first = weakref.ref(m.h)
    step(m, 1.0)
    gc.collect()
    assert first() is None
    del m
    gc.collect()
    assert step.cache_info().currsize == 0
