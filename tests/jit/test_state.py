"""Code under jit means what it means eagerly, or raises."""

import copy
import dataclasses
import random
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.modes import sample

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn, optim

X, Y = sample((8, 4), np.float32), np.arange(8) % 3
SCALE = 1.0


def network():
    rb.random.seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.25), nn.Linear(6, 3))


def stepper(model, optimizer):
    def step(x, y):
        loss, grads = rb.value_and_grad(lambda m: F.cross_entropy(m(x), y))(model)
        optimizer.step(grads)
        return loss

    return step


def assert_same_trees(actual, expected):
    for got, wanted in zip(rb.tree.leaves(actual), rb.tree.leaves(expected), strict=True):
        assert_allclose(got, wanted, 1e-4, 1e-5)


def test_captured_arrays_are_read_at_every_call_and_written_back():
    total, weight = rb.zeros(3), rb.ones(3)

    @rb.jit
    def add(x):
        total[...] = total + weight * x

    add(2.0)
    weight[1] = 10
    add(3.0)
    assert_array_equal(total, [5, 32, 5])
    assert add.cache_info()[:2] == (1, 1)


def test_a_write_in_place_never_shows_in_a_snapshot_a_result_or_an_export():
    state = rb.zeros(1000)

    @rb.jit
    def advance():
        state[...] = state + 1
        return state

    seen = []
    for look in (lambda: state[:5], state.copy, lambda: np.asarray(state), advance) * 2:
        advance()
        thing = look()
        seen.append((thing, float(state[0])))
    advance()
    for thing, then in seen:
        assert (np.asarray(thing) == then).all()


def test_a_write_to_an_argument_reaches_the_caller_but_not_numpys_memory():
    @rb.jit
    def bump(x):
        x += 1
        return x * 2

    ours, theirs = rb.zeros(3), np.zeros(3)
    bump(ours), bump(ours)
    assert_array_equal(bump(theirs), [2, 2, 2])
    assert_array_equal(ours, [2, 2, 2])
    assert not theirs.any()


def test_one_array_in_two_places_acts_as_it_does_eagerly():
    def run(wrap):
        state, other = rb.ones(2), rb.ones(2)

        @wrap
        def mix(a, b):
            a += 1
            state[...] = state * 3
            return a + b + state

        pairs = [(other, rb.ones(2)), (other, other), (state, other), (other, state), (state,) * 2]
        return [mix(*pair) for pair in pairs * 2], state, other

    assert_same_trees(run(rb.jit), run(lambda f: f))


def test_assigning_into_a_slice_that_was_passed_in_raises():
    @rb.jit
    def clear(row):
        row[0] = 0

    table = rb.ones((2, 2))
    clear(rb.ones(2))
    with pytest.raises(rb.RabbetError, match=r"\.copy\(\)"):
        clear(table[0])


def test_changes_to_an_arguments_containers_reach_the_caller():
    @rb.jit
    def update(params):
        params["w"] = params["w"] * 2
        params["log"][0] = params["w"].sum()

    params = {"w": rb.ones(2), "log": [rb.zeros(())]}
    update(params), update(params)
    assert_same_trees(params, {"w": [np.full(2, 4)], "log": [8]})


def test_random_numbers_are_fresh_on_each_call_and_the_eager_ones():
    def draws(wrap):
        rng = rb.random.default_rng(3)
        rb.random.seed(4)
        draw = wrap(lambda: rng.random(5) + F.dropout(rb.ones(5)))
        return [draw() for _ in range(3)]

    compiled = draws(rb.jit)
    assert_same_trees(compiled, draws(lambda f: f))
    assert (compiled[0] != compiled[1]).all()


def set_head(model, sgd):
    model[3].weight = model[3].weight * 0.5


CHANGES = {
    "eval": (lambda model, sgd: model.eval(), 1),
    "dropout": (lambda model, sgd: setattr(model[2], "p", 0.5), 1),
    "layer": (lambda model, sgd: model.__setitem__(2, nn.Tanh()), 1),
    "appended layer": (lambda model, sgd: model.append(nn.Tanh()), 1),
    "frozen": (lambda model, sgd: model[0].requires_grad_(False), 1),
    "dtype": (lambda model, sgd: model.to(rb.float64), 1),
    "nesterov": (lambda model, sgd: setattr(sgd, "nesterov", True), 1),
    "rate": (lambda model, sgd: setattr(sgd, "lr", 0.3), 0),
    "group": (lambda model, sgd: sgd.param_groups[0].update(momentum=0.5), 0),
    "weight": (set_head, 0),
    "state_dict": (lambda model, sgd: model.load_state_dict(network().state_dict()), 0),
    "seed": (lambda model, sgd: rb.random.seed(9), 0),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_between_steps_takes_effect_and_recompiles_only_if_it_must(name):
    change, programs = CHANGES[name]

    def train(wrap):
        model = network()
        sgd = optim.SGD(model, lr=0.1, momentum=0.9)
        step = wrap(stepper(model, sgd))
        losses = [step(X, Y), step(X, Y)]
        change(model, sgd)
        return step, [*losses, step(X, Y), step(X, Y), model.state_dict()]

    step, results = train(rb.jit)
    assert_same_trees(results, train(lambda f: f)[1])
    assert step.cache_info().misses == 1 + programs


def test_switching_between_train_and_eval_reuses_both_programs(recwarn):
    model = network()
    forward = rb.jit(model)
    for _ in range(10):
        assert (np.asarray(forward(X)) != np.asarray(forward(X))).any()
        model.eval()
        assert_allclose(forward(X), model(X), 1e-4, 1e-5)
        model.train()
    assert forward.cache_info().misses == 2
    assert not recwarn


def scaled(x):
    return x * SCALE


def test_globals_are_watched_through_the_functions_that_are_called(monkeypatch):
    f = rb.jit(lambda x: sum(scaled(y) for y in [x]))
    assert f(3.0) == 3
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert f(3.0) == 6
    monkeypatch.setitem(globals(), "scaled", lambda x: -x)
    assert f(3.0) == -3


def test_a_new_model_or_number_in_a_closure_takes_effect():
    model, beta = nn.Linear(4, 2), 1
    f = rb.jit(lambda x: model(x) * beta)
    f(X)
    model, beta = nn.Linear(4, 5), 1.5
    assert_allclose(f(X), model(X) * 1.5, 1e-5, 1e-6)
    beta = float("1.5")
    f(X)
    assert f.cache_info().misses == 2


@dataclasses.dataclass
class Options:
    gain: float = 1.0
    shift = 0.0

    @property
    def doubled(self):
        return 2 * self.gain


def test_containers_plain_objects_and_small_numpy_arrays_are_watched():
    table, items, options = {"a": {"b": 1.0}}, [1.0], Options()
    space, small = types.SimpleNamespace(k=1.0, j=0.0), np.ones(2)

    def f(x):
        parts = table["a"]["b"], sum(items), options.doubled, options.shift, space.k, small.sum()
        return x + sum(parts) + getattr(space, "j", 0)

    jitted = rb.jit(f)
    changes = [
        lambda: table["a"].update(b=2.0),
        lambda: items.append(4.0),
        lambda: setattr(options, "gain", 8.0),
        lambda: setattr(options, "shift", 32.0),
        lambda: setattr(space, "k", 64.0),
        lambda: setattr(space, "j", 0.5),
        lambda: small.fill(128),
    ]
    for change in changes:
        before = jitted(0.0)
        change()
        assert jitted(0.0) == f(0.0) != before


class Counter(nn.Module):
    def __init__(self):
        self.register_buffer("seen", rb.zeros(()))
        self.calls, self.history, self.gains = 0, [], [1.0]

    @rb.jit
    def forward(self, x):
        self.seen = self.seen + x * self.gains[0]
        return self.seen


def test_a_buffers_handle_holds_the_last_value_assigned_once_the_call_ends():
    first, second = Counter(), Counter()
    live = first.state_dict()["seen"]
    first(1.0), second(5.0), first(2.0)
    first.gains[0] = 10.0
    assert first(1.0) == live == 13
    assert second.seen == 5


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda m, x: setattr(m, "calls", m.calls + 1), "calls"),
        (lambda m, x: setattr(m, "latest", "text"), "latest"),
        (lambda m, x: m.history.append(x), "history"),
        (lambda m, x: m.eval(), "training"),
        (lambda m, x: delattr(m, "gains"), "gains"),
        (lambda m, x: vars(m).update(calls=4), "calls"),
    ],
)
def test_changing_any_other_attribute_raises_and_changes_nothing(change, name):
    model = Counter()
    before = copy.deepcopy(vars(model))
    with pytest.raises(rb.TraceError, match=f"Counter.{name} is changed inside jit"):
        rb.jit(lambda x: (model(x), change(model, x)))(1.0)
    assert vars(model) == before


def test_rebinding_a_captured_array_raises_and_puts_it_back():
    weight = original = rb.ones(2)

    @rb.jit
    def halve():
        nonlocal weight
        weight = weight / 2

    with pytest.raises(rb.TraceError, match="in place of weight"):
        halve()
    assert weight is original


def test_accumulating_into_a_python_number_or_none_raises_and_puts_it_back():
    total, sums, memory = 0.0, {"loss": 0}, types.SimpleNamespace(last=None)

    def into_variable(x):
        nonlocal total
        total += x

    def into_item(x):
        sums["loss"] += x

    def into_attribute(x):
        memory.last = x if memory.last is None else memory.last + x

    for f, name in {into_variable: "total", into_item: "sums", into_attribute: "last"}.items():
        with pytest.raises(rb.TraceError, match=f"{name}, which later calls would not do"):
            rb.jit(f)(1.0)
    assert (total, sums, memory.last) == (0, {"loss": 0}, None)


GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    "noisy",
    [
        lambda x: x + np.random.rand(),
        lambda x: x + random.random(),
        lambda x: x + GENERATOR.random(),
    ],
)
def test_drawing_from_numpy_or_python_raises(noisy):
    with pytest.raises(rb.TraceError, match=r"same numbers\. Use rb\.random"):
        rb.jit(noisy)(1.0)
    with ThreadPoolExecutor(1) as pool, pytest.raises(rb.TraceError, match="same numbers"):
        pool.submit(rb.jit(noisy), 1.0).result()  # beside another thread


def test_a_generator_seeded_inside_is_a_constant():
    def f(x):
        return x + np.random.default_rng(1).random()

    assert rb.jit(f)(1.0) == f(1.0)


def test_a_traced_array_that_escapes_says_where_it_was_made():
    kept = None

    @rb.jit
    def keep(x):
        nonlocal kept
        kept = x * 2

    keep(rb.ones(2))
    for use in (lambda x: x + 1, np.asarray, rb.jit(rb.sin)):
        with pytest.raises(rb.TraceError, match=r"made at .*test_state\.py"):
            use(kept)


def test_a_label_out_of_range_leaves_weights_optimizer_and_random_state():
    def train(labels):
        model = network()
        adam = optim.Adam(model)
        step = rb.jit(stepper(model, adam))
        step(X, Y), step(X, Y)
        if labels is not None:
            with pytest.raises(IndexError, match="7"):
                step(X, labels)
        return step(X, Y), model.state_dict(), adam.state_dict()["state"]

    for got, wanted in zip(*map(rb.tree.leaves, (train(Y * 0 + 7), train(None))), strict=True):
        assert_array_equal(got, wanted)


def test_a_trace_that_raises_changes_nothing():
    state = rb.zeros(2)

    @rb.jit
    def fails():
        state[0] = 1
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        fails()
    assert not state.any()


def test_modules_and_optimizers_may_be_arguments_and_keep_their_ties():
    def step(model, sgd, x):
        sgd.step(rb.grad(lambda m: (m(x) ** 2).mean())(model))

    def train(step):
        rb.random.seed(0)
        first = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        first[1].weight = first[0].weight
        models = [first, copy.deepcopy(first)]
        pairs = [(model, optim.SGD(model, lr=0.1)) for model in models]
        for n in (0, 1, 0):
            step(*pairs[n], X)
        assert all(model[1].weight is model[0].weight for model in models)
        return [model.state_dict() for model in models]

    assert_same_trees(train(rb.jit(step)), train(step))


def test_an_optimizer_over_a_replaced_parameter_raises_even_after_compiling():
    model = network()
    step = rb.jit(stepper(model, optim.SGD(model, lr=0.1)))
    step(X, Y)
    model[3] = nn.Linear(6, 3)
    with pytest.raises(rb.StateError, match=r"3\.weight"):
        step(X, Y)


def test_a_model_with_missing_sizes_raises_until_they_are_given():
    model = nn.Linear(None, 2)
    forward = rb.jit(model)
    with pytest.raises(rb.StateError, match="init"):
        forward(X)
    model.init((1, 4))
    assert_allclose(forward(X), model(X), 1e-5, 1e-6)


def test_state_is_written_once_through_nested_jit_and_eager_grad():
    calls = rb.zeros(())

    @rb.jit
    def inner(x):
        calls[...] = calls + 1
        return (x**3).sum()

    x = rb.asarray([1.0, 2.0])
    assert rb.jit(lambda x: inner(x) + inner(x))(x) == 18
    assert_array_equal(rb.grad(inner)(x), [3, 12])
    assert_array_equal(rb.grad(lambda x: rb.grad(inner)(x).sum())(x), [6, 12])
    assert calls == 4


def test_disable_jit_runs_python_on_real_values():
    f = rb.jit(lambda x: x * 2 if x.sum() > 0 else x)
    with pytest.raises(rb.TraceError, match="cond"):
        f(np.ones(2))
    with rb.disable_jit():
        assert isinstance(f(np.ones(2)), rb.Array)
        assert_array_equal(f(rb.ones(2)), [2, 2])
        with rb.disable_jit(False), pytest.raises(rb.TraceError):
            f(np.ones(2))
