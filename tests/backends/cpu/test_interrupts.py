"""Ctrl-C in generated code: it acts soon, state stays whole, and looking for it changes no bit."""

import numpy as np
import pytest
from support.children import in_child, result_of, start
from support.modes import assert_matches, sample
from support.programs.machines import machine
from support.programs.shrinking import assert_compiles_rightly

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn, optim
from rabbet.backends.cpu import compiler
from rabbet.backends.cpu.codegen import polling
from rabbet.backends.cpu.runtime import native

full = pytest.mark.full


@pytest.mark.unix
def test_ctrl_c_stops_any_loop_within_a_second_of_work_and_changes_nothing():
    def child():
        import signal
        import time

        state, w = rb.zeros(1000), rb.eye(300, dtype=rb.float32)

        def endless(body, x):
            return rb.while_loop(lambda x: x.sum() > -1, body, x)

        def long(body, x, length=10**12):
            return rb.scan(lambda x, _: (body(x), None), x, None, length=length)[0]

        def counting(x):
            state[...] = state + 1
            return rb.sin(x)

        loops = {
            "while": lambda x: endless(counting, x[0, 0]),
            "scan": lambda x: long(counting, x[0, 0]),
            "heavy body": lambda x: long(lambda x: rb.tanh(x @ w), x),
            "nested": lambda x: long(lambda x: long(lambda x: long(rb.sin, x, 999), x, 999), x[0]),
            "rows": rb.vmap(lambda row: endless(rb.sin, row)),
            "host": lambda x: long(rb.linalg.inv, x[:2, :2] + w[:2, :2]),
        }
        signal.signal(signal.SIGPROF, lambda *_: signal.raise_signal(signal.SIGINT))
        signal.signal(signal.SIGINT, signal.default_int_handler)
        late, x = {}, rb.ones((300, 300), dtype=rb.float32)
        for name, loop in loops.items():
            f = rb.jit(lambda x, loop=loop: (counting(x), loop(x)), donate_argnums=0).compile(x)
            begun = time.process_time()
            signal.setitimer(signal.ITIMER_PROF, 0.05)
            try:
                f(x)
            except KeyboardInterrupt:
                late[name] = time.process_time() - begun > 1
        return late, bool(state.any()), float(rb.jit(rb.matmul)(x, x).mean())

    late, changed, product = in_child(child, RABBET_THREADS=2)
    assert list(late.values()) == [False] * 6, late
    assert not changed and product == 300


@pytest.mark.parametrize("count", [300, pytest.param(20_000, marks=full)])
@pytest.mark.unix
def test_ctrl_c_at_any_moment_leaves_state_as_before_a_call_or_as_after_it(count):
    def child(count):
        import random
        import signal

        arrays, argument = [rb.zeros(size) for size in (1, 100, 100_000)], rb.zeros(3)

        @rb.jit
        def advance(argument):
            for array in (*arrays, argument):
                array += 1

        advance(argument)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        rng = random.Random(0)
        for _ in range(count):
            snapshot = rng.choice(arrays).copy()  # The next call must copy this one first.
            try:
                signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 3e-4))
                while True:
                    advance(argument)
            except KeyboardInterrupt:
                values = np.concatenate([*arrays, argument])
            if values.min() != values.max() or snapshot[0] > values[0]:
                return False
        return bool(values[0] > 1)

    assert in_child(child, count)


@pytest.mark.parametrize("threads", [2, pytest.param(1, marks=full)])
@pytest.mark.unix
def test_ctrl_c_stops_long_work_outside_loops_within_a_second_and_changes_nothing(threads):
    def child():
        import signal
        import time

        import rabbet.nn.functional as F

        count, total = rb.zeros(()), rb.zeros((500, 500), dtype=rb.float32)

        def square(x):
            deep = rb.broadcast_to(x[:500, None], (500, 10**7))
            return deep @ deep.T

        def pairs(x):
            return abs(x[:, None] - x).max(axis=0)

        def chain(x):
            for _ in range(100):
                x = rb.sin(rb.cumulative_sum(x))
            return x

        def attend(x):
            return F.scaled_dot_product_attention(*[x.reshape(1, 1, -1, 8)] * 3)

        def convolve(x):
            return F.conv1d(x.reshape(1, 16, -1), x[: 2**20].reshape(16, 16, -1))

        def learn(x):
            filters = rb.zeros((64, 64, 31, 31), dtype=x.dtype)
            images = rb.broadcast_to(x.reshape(1, 64, 256, 256), (4, 64, 256, 256))
            return rb.grad(lambda w: (F.conv2d(images, w) * images[..., 30:, 30:]).sum())(filters)

        cases = {
            "update": lambda x: rb.copyto(total, total + square(x)),
            "sum": lambda x: rb.sin(x[0] * rb.arange(10**12)).sum(),
            "long step": lambda x: rb.scan(lambda x, _: (pairs(x), None), x, None, length=2)[0],
            "named": pairs,
            "attention": attend,
            "convolution": convolve,
            "filters' gradient": learn,
            "chain": chain,
        }
        signal.signal(signal.SIGPROF, signal.default_int_handler)
        late, x = {}, rb.ones(2**22, dtype=rb.float32)
        for name, work in cases.items():
            f = rb.jit(lambda x, work=work: (rb.copyto(count, count + 1), work(x)))
            f.compile(rb.Spec(("n",), rb.float32) if name == "named" else x)
            begun = time.process_time()
            wait = 0.8 if work is learn else 0.05  # until its images are copied
            signal.setitimer(signal.ITIMER_PROF, wait)
            try:
                f(x)
            except KeyboardInterrupt:
                late[name] = time.process_time() - begun > wait + 1
        return late, bool(count or total.any()), float(rb.jit(pairs)(rb.arange(999.0)).sum())

    late, changed, afterwards = in_child(child, RABBET_THREADS=threads)
    assert list(late.values()) == [False] * 8, late
    assert not changed and afterwards == sum(max(n, 998 - n) for n in range(999))


def test_ctrl_c_that_arrives_on_another_thread_stops_a_loop_as_on_windows():
    def child():
        import signal
        import threading

        state, w = rb.zeros(()), rb.eye(300, dtype=rb.float32)

        @rb.jit
        def endless(x):
            state[...] = 1
            return rb.while_loop(lambda x: x.sum() > -1, lambda x: rb.tanh(x @ w), x)

        endless.compile(w)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            threading.Timer(0.2, signal.raise_signal, [signal.SIGINT]).start()
            endless(w)
        except KeyboardInterrupt:
            return float(state)

    assert result_of(start(child, RABBET_THREADS=2), timeout=60) == 0


def test_a_short_program_has_no_polls(monkeypatch):
    texts, assemble = [], native.assemble
    rb.jit(rb.exp)(1.0)  # The code that all programs share has some.
    monkeypatch.setattr(native, "assemble", lambda *args: texts.append(args[0]) or assemble(*args))
    with rb.config.override(cache_size=0):
        for size in (300, 5000):
            rb.jit(lambda x: rb.tanh(x @ x).sum()).compile(rb.Spec((size, size), rb.float32))
    assert ["rabbet_poll" in text for text in texts] == [False, True]


@pytest.fixture
def make_all_work_long(monkeypatch):
    def make():
        monkeypatch.setattr(polling, "LONG", 0)
        monkeypatch.setattr(polling, "_STRIP", 40)
        monkeypatch.setattr(compiler, "_LONGEST_COMMIT", -1)

    with rb.config.override(cache_size=0):
        yield make


@pytest.mark.parametrize("count", [4, pytest.param(300, marks=full)])
def test_random_programs_are_right_when_their_loops_run_in_strips(count, make_all_work_long):
    make_all_work_long()
    for seed in range(count):
        with machine(seed):
            assert_compiles_rightly(seed)


def test_training_gives_the_same_bits_when_its_state_is_written_late(make_all_work_long):
    def trained():
        rb.random.seed(0)
        layers = nn.Conv1d(3, 8, 3), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(20, 5)
        model, x = nn.Sequential(*layers), sample((6, 3, 22), np.float32)
        adam = optim.Adam(model)
        step = rb.jit(lambda: adam.step(rb.grad(lambda m: F.softplus(m(x)).sum())(model)))
        step(), step()
        return dict(model.state_dict())

    expected = trained()
    make_all_work_long()
    assert_matches(trained(), expected)
