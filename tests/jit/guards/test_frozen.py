"""State that a program cannot follow gets one warning, and harmless habits get none."""

import collections
import functools
import importlib
import io
import itertools
import json
import logging
import queue
import random
import secrets
import sys
import threading
import time
import warnings
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from support.watching import assert_quietly_as_eager, cases, results, warnings_of

import rabbet as rb
from rabbet import nn

HABITS, habit = cases()
SETTLING, settling = cases()
FROZEN, frozen = cases()
LOGGER = logging.getLogger(__name__)
TRACES = 0


@habit
def counting_in_a_global():
    def f(x):
        global TRACES
        TRACES += 1
        print(f"trace {TRACES}", "of {}".format(TRACES), x.shape)  # noqa: UP032
        return x * 2

    return f


@habit
def counting_beside_a_setting():
    stats, counts, box = {"calls": 0, "scale": 2.0}, collections.Counter(), [0, 3.0]

    def f(x):
        mine = stats
        mine["calls"] = mine.get("calls", 0) + 1
        counts[x.shape] += 1
        counts[x.ndim] = counts.get(x.ndim, 0) + 1
        box[0] += 1
        if "traces" not in stats:
            stats["traces"] = 0
        stats["traces"] += 1
        return x * mine["scale"] * box[1]

    return f


@habit
def counting_in_an_object():
    class Meter:
        calls = 0

        def tick(self):
            self.calls += 1
            if self.calls % 100 == 1:
                message = f"trace {self.calls}"
                LOGGER.info(message)

    class Schedule:
        calls = 5

        def __call__(self):
            return self.calls

    meter, schedule = Meter(), Schedule()
    return lambda x: (meter.tick(), x * schedule())[1]


@habit
def counting_in_a_decorator():
    def counted(function):
        @functools.wraps(function)
        def wrapper(*args):
            wrapper.calls += 1
            return function(*args)

        wrapper.calls = 0
        return wrapper

    return counted(lambda x: x * 2)


@habit
def appending_to_a_log():
    log, calls = [], 0

    def record(to, entry):
        to.append(entry)

    def f(x):
        nonlocal calls, log
        calls += 1
        log += [dict(number=calls)]  # noqa: C408
        log.append((calls, x.shape, time.time()))
        record(log, x)
        print(len(log), log[-1])
        return log.append(1) or x * 2

    return f


@habit
def a_helper_that_returns_its_count():
    calls = 0

    def count():
        nonlocal calls
        calls += 1
        return calls

    def f(x):
        count()
        print(count())
        return x * 2

    return f


@habit
def a_log_in_a_dict():
    logs, out = {}, io.StringIO()

    def f(x):
        logs.setdefault("shapes", []).append(str(x.shape))
        print(", ".join(sorted(set(logs["shapes"]))))
        json.dump(logs, out)
        return x * 2

    return f


@habit
def asserting_on_a_count():
    log = []

    def f(x):
        log.append(x.shape)
        assert len(log) and len(log) < 100, f"traced for {log}"
        return x * 2

    return f


@habit
def asserting_without_pytest():
    source = "def f(x):\n log.append(1)\n assert not log or len(log) < 100, log\n return x * 2"
    exec(source, namespace := {"log": []})
    return namespace["f"]


@habit
def counting_in_an_object_that_is_passed_on():
    class Trainer:
        calls, scale = 0, 2.0

        def __call__(self, x):
            self.calls += 1
            return rb.grad(lambda x, trainer: x * trainer.scale)(x, self)

    return Trainer()


@habit
def generators_with_seeds():
    def draw(rng=None):
        return (rng or np.random.default_rng()).random()

    def f(x):
        print(secrets.token_hex())
        makers = np.random.default_rng(0), np.random.RandomState(1), random.Random(2)
        return x * sum(map(draw, makers))

    return f


@habit
def logging_and_warning():
    lock = threading.Lock()

    def f(x):
        with lock:
            LOGGER.warning("tracing %s", x.shape)
        if LOGGER.isEnabledFor(logging.DEBUG):
            logging.debug("more")
        warnings.warn("mine", stacklevel=1)
        return x * 2

    return f


@habit
def printing_once():
    seen = set()

    def f(x):
        if x.shape not in seen:
            print("new shape")
        seen.add(x.shape)
        return x * 2

    return f


@habit
def constant_tables():
    table, words = np.arange(100_000.0), {str(n): n for n in range(5000)}
    rows, key = [[1.0, 2.0] for _ in range(1500)], "7"
    return lambda x: (x * table).sum() + words["5"] + words[key] + rb.asarray(rows).sum()


@habit
def a_cached_table():
    table = functools.lru_cache(lambda n: np.arange(n))
    return lambda x: (x * table(4)).sum()


@habit
def scratch_space():
    kept, losses, context = {}, [], SimpleNamespace(size=0)

    def f(x):
        losses.clear()
        context.size = x.size
        kept["h"] = context.h = x * 2
        losses.append(x * context.size)
        return kept["h"] + context.h + sum(losses)

    return f


@habit
def state_made_and_used_inside():
    class Sum:
        def __init__(self):
            self.total, self.steps = 0, iter(range(5))

        def add(self, x):
            self.total += x * next(self.steps)

    def f(x):
        calls, total = 0, Sum()

        def add():
            nonlocal calls
            calls += 1
            total.add(x * calls)

        add(), add()
        return total.total + random.Random(0).random()

    return f


@pytest.mark.filterwarnings("ignore:mine")
@pytest.mark.parametrize("name", HABITS)
def test_a_harmless_habit_is_quiet_and_traced_once(name):
    assert_quietly_as_eager(HABITS[name], most_traces=1)


@settling
def a_table_filled_at_first_use():
    tables = {}

    def f(x):
        if x.shape not in tables:
            tables[x.shape] = rb.arange(3.0), np.ones(3)
        return (x * tables[x.shape][0] + tables[x.shape][1]).sum()

    return f


@settling
def a_large_table_converted_at_first_use():
    tables, data = {}, np.ones(1000)

    def f(x):
        if not tables:
            tables["data"] = rb.asarray(data)
        return (x * tables["data"]).sum()

    return f


@settling
def a_cached_property():
    class Config:
        @functools.cached_property
        def scale(self):
            return 2.0

    config = Config()
    return lambda x: x * config.scale


@settling
def a_rabbet_array_in_an_lru_cache():
    table = functools.lru_cache(lambda n: rb.arange(n) * 2.0)
    return lambda x: (x * table(4)).sum()


@settling
def an_lru_cache_that_every_call_adds_to():
    table = functools.lru_cache(lambda key: [2.0])
    return lambda x: x * table(object())[0]


@settling
def a_default_in_place_of_none():
    state = SimpleNamespace(scale=None)

    def f(x):
        scale = state.scale
        if scale is None:
            scale = 2.0
        state.scale = scale
        return x * scale

    return f


@settling
def a_flag_for_the_first_call():
    state, mean = SimpleNamespace(ready=False), rb.zeros(())

    def f(x):
        if not state.ready:
            mean[...] += x * 5
            state.ready = True
        return x + mean

    return f


@settling
def an_array_that_starts_from_constants():
    state = {}

    def f(x):
        state.setdefault("t", rb.zeros(()))
        state["t"] += 1
        return x * state["t"]

    return f


@pytest.mark.parametrize("name", SETTLING)
def test_state_that_the_first_call_settles_is_followed_with_a_second_trace(name):
    assert_quietly_as_eager(SETTLING[name], most_traces=2)


def test_a_cache_that_other_shapes_add_to_causes_no_more_traces():
    tables = {}

    @rb.jit
    def f(x):
        if len(x) not in tables:
            tables[len(x)] = np.arange(len(x))
        return (x * tables[len(x)]).sum()

    for n in [2, 3, 4] * 4 + [5, 5, 2, 3, 4]:
        assert f(rb.ones(n)) == sum(range(n))
    assert f.cache_info().misses == 8
    tables[2] = np.full(2, 7)
    assert f(rb.ones(2)) == 14


@frozen
def state_steps():
    state = SimpleNamespace(steps=0)

    def f(x):
        state.steps += 1
        return x * (2 if state.steps > 1000 else 1)

    return f


@frozen
def calls():
    calls, total = 0, rb.zeros(())

    def f(x):
        nonlocal calls
        calls += 1
        total[...] += calls
        return x

    return f


@frozen
def clock_now():
    class Clock:
        now = 0

        def get(self):
            return self.now

        def set(self, now):
            self.now = now

    clock = Clock()
    return lambda x: (clock.set(clock.get() + 1), x * clock.get())[1]


@frozen
def counts_steps():
    counts = {}

    def f(x):
        counts["steps"] = counts.get("steps", 0) + 1
        return x * counts["steps"]

    return f


@frozen
def state_count():
    state = SimpleNamespace(count=0)

    def following():
        return state.count + 1

    def f(x):
        state.count = following()
        return x * state.count

    return f


@frozen
def Layer_made():
    class Layer:
        made = 0

        def __init__(self):
            type(self).made += 1
            self.number = Layer.made

    return lambda x: x * Layer().number


@frozen
def history():
    history = []

    def f(x):
        history.append(x)
        return sum(history) / len(history)

    return f


@frozen
def stack():
    stack = list(range(100))
    return lambda x: x + stack.pop()


@frozen
def buffer():
    buffer = np.zeros(10_000)

    def f(x):
        buffer[0] += 1
        return (x * buffer).sum()

    return f


@frozen
def state_w():
    state = {}

    def f(g):
        if "w" not in state:
            state["w"] = rb.zeros_like(g)
        state["w"] += g
        return state["w"] * 1

    return f


@frozen
def average_value():
    class Average:
        value = None

        def update(self, x):
            self.value = x if self.value is None else 0.5 * self.value + x
            return self.value

    average = Average()
    return lambda x: average.update(x)


@frozen
def kept():
    kept = {}

    def f(x):
        if not kept:
            kept["first"] = SimpleNamespace(value=x * 2)
        return x + kept["first"].value

    return f


@frozen
def batches():
    batches = itertools.count()
    return lambda x: x + next(batches)


@frozen
def rates():
    def decay():
        rate = 1.0
        while True:
            yield (rate := rate / 2)

    rates = decay()
    return lambda x: x * rates.send(None)


@frozen
def Net_batches():
    class Net(nn.Module):
        def forward(self, x):
            return x + next(self.batches)

    net = Net()
    net.batches = iter(range(100))
    return net


@frozen
def inbox():
    inbox = queue.SimpleQueue()
    for n in range(9):
        inbox.put(n)
    return lambda x: x + inbox.get()


@frozen
def default_rng():
    return lambda x: x + np.random.default_rng().random()


@frozen
def default_rng_seed():
    return lambda x, seed=None: x + np.random.default_rng(seed).random()


@frozen
def RandomState():
    def f(x):
        rng, order = np.random.RandomState(), [1, 2]
        rng.shuffle(order)
        return x + order[0]

    return f


@frozen
def Random():
    return lambda x, seed=None: x + random.Random(seed).random()


@frozen
def randbelow():
    return lambda x: x + secrets.randbelow(9)


@frozen
def parent():
    parent = np.random.default_rng(0)
    return lambda x: x + parent.spawn(1)[0].random()


@frozen
def lines():
    lines = io.BufferedReader(io.BytesIO(b"1\n2\n"))
    return lambda x: x + int(lines.readline())


@frozen
def pending():
    class Pending(list):
        def pop(self):
            return super().pop()

    pending = Pending(range(9))
    return lambda x: x + pending.pop()


@frozen
def steps():
    steps = 0

    def is_due():
        nonlocal steps
        steps += 1
        return steps > 1000

    return lambda x: x * 2 if is_due() else x


@frozen
def warm():
    warm = 0

    def f(x):
        nonlocal warm
        warm, scale = warm + 1, 1
        if warm > 1000:
            scale = 2
        return x * scale

    return f


@frozen
def logs():
    logs = {}

    def f(x):
        log = logs.setdefault("shapes", [])
        log.append(x.shape)
        return x * len(log)

    return f


@frozen
def tally():
    @functools.cache
    def tally():
        return np.zeros(1)

    def f(x):
        tally()[0] += 1
        return x * tally()[0]

    return f


@frozen
def generator_rng():
    rng = np.random.default_rng(0)

    class Noise:
        def __init__(self):
            self.value = rng.random()

    return lambda x: x + Noise().value


@frozen
def total():
    total = 0.0

    class Add:
        def __init__(self, x):
            nonlocal total
            self.sum = total = total + x

    return lambda x: Add(x).sum


@frozen
def mean():
    mean, add = rb.zeros(()), functools.singledispatch(print)

    @add.register(rb.Array)
    def _(x):
        nonlocal mean
        mean = mean + x
        return mean

    return lambda x: add(x)


@frozen
def named_steps():
    module = sys.modules["rabbet_test_named"] = ModuleType("rabbet_test_named")
    module.steps = 0

    def f(x):
        named = importlib.import_module("rabbet_test_named")
        named.steps += 1
        return x * named.steps

    return f


@pytest.mark.parametrize("name", FROZEN)
def test_frozen_state_gets_one_warning_with_its_name_its_line_and_a_remedy(name):
    (_, jitted), (warning,) = warnings_of(lambda: results(FROZEN[name], rb.jit))
    text = str(warning.message)
    assert all(word in text for word in name.split("_")), text
    assert "argument" in text or "write to it" in text
    lines = {line for *_, line in FROZEN[name].__code__.co_lines() if line}
    assert warning.filename == __file__ and min(lines) <= warning.lineno <= max(lines)
    assert f"{__file__}:{warning.lineno}" in text and text.count(__file__) == 1
    assert jitted.cache_info().misses <= 2


def test_a_value_that_a_callback_changes_takes_effect():
    state = SimpleNamespace(scale=1)

    @rb.jit
    def f(x):
        rb.debug.callback(lambda: setattr(state, "scale", 2 * state.scale))
        return x * state.scale

    assert f(1.0) * 4 == f(1.0) * 2 == f(1.0)


def test_a_place_is_reported_once_however_many_programs_freeze_it():
    f = rb.jit(batches())
    _, caught = warnings_of(lambda: [f(rb.ones(n)) for n in range(1, 4)])
    assert len(caught) == 1


def test_another_threads_draw_is_not_the_functions():
    asked, drawn = threading.Event(), threading.Event()
    numbers = []

    def draw():
        asked.wait()
        numbers.append(np.random.random() + random.random())
        drawn.set()

    def f(x):
        asked.set(), drawn.wait()
        return x + rb.random.random() + np.random.default_rng(0).random()

    (other := threading.Thread(target=draw)).start()
    _, caught = warnings_of(lambda: rb.jit(f)(1.0))
    other.join()
    assert numbers and not caught


def test_its_own_draw_is_refused_beside_another_thread():
    done = threading.Event()
    threading.Thread(target=done.wait).start()
    try:
        for draw in (lambda: np.random.rand(*()), random.random):
            with pytest.raises(rb.TraceError, match="global random stream"):
                rb.jit(lambda x: x + draw())(1.0)  # noqa: B023
    finally:
        done.set()


def test_debug_traces_each_call_again_and_follows_what_is_not_watched(tmp_path):
    path, seen = tmp_path / "scale", []
    path.write_text("2")

    @rb.jit
    def f(x):
        rb.debug.callback(seen.append, x)
        return x * int(path.read_text())

    assert f(1.0) == 2
    with rb.config.override(debug=True):
        assert warnings_of(lambda: [float(f(1.0)) for _ in range(3)]) == ([2, 2, 2], [])
        assert f.cache_info().misses == 2
        for scale, count in ((3, 1), (4, 0)):
            path.write_text(str(scale))
            result, caught = warnings_of(lambda: f(1.0))
            assert result == scale and len(caught) == count
            assert all(note.lineno == f.__wrapped__.__code__.co_firstlineno + 3 for note in caught)
    assert len(seen) == 6


def test_debug_is_quiet_about_a_cached_table():
    table = functools.lru_cache(lambda: np.ones(5000))
    with rb.config.override(debug=True):
        f = rb.jit(lambda x: (x * table()).sum())
        assert warnings_of(lambda: [float(f(1.0)) for _ in range(3)]) == ([5000] * 3, [])


def test_debug_does_not_stop_a_function_that_leaves_an_array_behind():
    with rb.config.override(debug=True):
        (found, _), caught = warnings_of(lambda: results(state_w, rb.jit))
    assert found == [1] * 6 and len(caught) == 1
