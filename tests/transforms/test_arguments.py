"""Parameters, containers and dataclasses are, inside a transform, what the caller passed."""

import collections
import dataclasses
import functools
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rabbet as rb
from rabbet import nn, optim

X = rb.ones(2)


def parameter(*values, **keywords):
    return nn.Parameter(list(values), dtype=rb.float64, **keywords)


def by_rule(f, tree):
    g = rb.custom_vjp(f)
    g.defvjp(lambda tree, x: (f(tree, x), None), lambda _, g: (None, g))
    return rb.jit(g)(tree, X)


def carried(loop):
    def through(f, tree):
        def step(carry):
            return carry[0] + 1, carry[1], f(carry[1], X)

        return loop(step, (0, tree, X))[2]

    return through


# Each gives `f(tree, X)`, with the tree passed through a transform.
THROUGH = {
    "jit": lambda f, tree: rb.jit(f)(tree, X),
    "nested jit": lambda f, tree: rb.jit(lambda t: rb.jit(lambda t, _: f(t, X))(t, 1.0))(tree),
    "compile": lambda f, tree: rb.jit(f).compile(tree, X)(tree, X),
    "vjp": lambda f, tree: rb.vjp(f, tree, X)[0],
    "vmap": lambda f, tree: rb.vmap(lambda d: f(*d), [(None, 0)])((tree, X[None]))[0],
    "checkpoint": lambda f, tree: rb.jit(rb.checkpoint(f))(tree, X),
    "cond": lambda f, tree: rb.cond(True, f, f, tree, X),
    "scan": carried(lambda step, init: rb.scan(lambda c, _: (step(c), None), init, length=2)[0]),
    "while_loop": carried(lambda step, init: rb.while_loop(lambda c: c[0] < 2, step, init)),
    "custom_vjp": by_rule,
}
every_transform = pytest.mark.parametrize("through", THROUGH.values(), ids=THROUGH)


class Scaled(nn.Parameter):
    pass


@every_transform
def test_parameters_keep_their_class_attributes_and_requires_grad(through):
    scaled = Scaled([1.0, 2.0], dtype=rb.float64)
    scaled.factor = 3

    def f(p, x):
        slopes = rb.grad(lambda p: (p["frozen"] * p["scaled"]).sum())(p)
        return slopes["frozen"] + slopes["scaled"] * p["scaled"].factor * x

    tree = {"frozen": parameter(5.0, 7.0, requires_grad=False), "scaled": scaled}
    assert_array_equal(through(f, tree), [15, 21])


@every_transform
def test_tied_parameters_stay_tied(through):
    w = parameter(1.0, 2.0)

    def f(p, x):
        return rb.grad(lambda p: (2 * p[0] + 3 * p[1]).sum())(p)[0] * x + (p[0] is p[1])

    assert_array_equal(through(f, [w, w]), [6, 6])


@pytest.mark.parametrize("name", [name for name in THROUGH if name != "custom_vjp"])
def test_a_parameter_is_the_one_that_a_closure_has(name):
    w = parameter(1.0, 2.0)
    names = {id(w): 10.0}

    def f(p, x):
        return rb.grad(lambda p: (p["w"] * w).sum())(p)["w"] * x + names[id(p["w"])]

    assert_array_equal(THROUGH[name](f, {"w": w}), [12, 14])


@dataclasses.dataclass
class Config:
    width: float = 4.0
    shift = 0.0

    def __post_init__(self):
        self.table, self.name = rb.arange(2.0), "first"
        self.labels = np.array(["a", "b"])

    @functools.cached_property
    def double(self):
        return self.width * 2


@every_transform
def test_a_dataclass_keeps_what_is_no_field(through):
    config = Config()
    config.shift, config.notes = 5.0, {"owner": config}

    def f(c, x):
        return x * c.double + c.shift + c.table + len(c.name) + len(c.labels)

    assert_array_equal(through(f, config), [20, 21])


@every_transform
def test_an_ordered_dict_keeps_its_attributes(through):
    table = collections.OrderedDict(w=X * 2)
    table.power = 3
    assert_array_equal(through(lambda t, x: x * t["w"] ** t.power, table), [8, 8])


def test_a_program_follows_an_ordered_dicts_attributes():
    table, f = collections.OrderedDict(w=X * 2), rb.jit(lambda t: t["w"] ** t.power)
    for table.power in (2, 3, 2):
        assert f(table)[0] == 2**table.power
    assert f.cache_info().misses == 2


def test_checkpoint_takes_an_argument_that_holds_itself():
    ring = [X * 3]
    ring.append(ring)
    assert_array_equal(
        rb.grad(lambda x: rb.checkpoint(lambda r: (r[0] * x).sum())(ring))(X), [3, 3]
    )


def test_a_dataclass_has_only_its_fields_for_leaves_and_copies_keep_the_rest():
    doubled = rb.tree.map(lambda x: x * 2, Config())
    assert rb.tree.leaves(doubled) == [8]
    assert doubled.name == "first"


def test_a_program_follows_a_dataclasss_other_attributes_and_may_change_them():
    @rb.jit
    def f(c):
        c.table, c.latest = c.table + c.shift, c.table * len(c.name)
        return c

    config = Config()
    assert f(config) is config
    for shift in (1.0, 2.0, 3.0):
        config.shift = shift
        f(config)
    assert f.cache_info().misses == 2
    config.name = "ab"
    assert f(config).latest.tolist() == [12, 14]


@dataclasses.dataclass
class Point:
    x: rb.Array

    def __post_init__(self):
        self.square = self.x**2


def test_arrays_that_a_dataclass_derives_come_out_of_every_transform():
    points = [
        rb.jit(Point)(X * 3),
        rb.vmap(Point)(X * 3),
        rb.jit(rb.checkpoint(Point))(X * 3),
        rb.cond(False, lambda: Point(X), lambda: Point(X * 3)),
        rb.scan(lambda p, _: (Point(p.x + 1), None), Point(X), length=2)[0],
        rb.scan(lambda c, x: (c, Point(x)), None, X * 3)[1],
    ]
    assert [point.square.tolist() for point in points] == [[9, 9]] * 6


def test_a_loop_warns_of_an_attribute_that_it_cannot_carry():
    def step(point, _):
        point.label = "new"
        return point, None

    with pytest.warns(rb.RabbetWarning, match=r"carry\.label takes more than one value"):
        rb.scan(step, Point(X), length=2)


def test_a_program_follows_freezing_tying_and_other_parameters():
    slopes = rb.jit(rb.grad(lambda p: (2 * p[0] + 3 * p[1]).sum()))
    a, b, frozen = parameter(1.0), parameter(1.0), parameter(1.0, requires_grad=False)
    cases = [([a.copy(), b.copy()], [2, 3]), ([a, b], [2, 3]), ([a, a], [5, 5])]
    for tree, expected in [*cases, ([a, frozen], [2, 0])] * 2:
        assert [float(g[0]) for g in slopes(tree)] == expected
    assert slopes.cache_info().misses == 4
    a.requires_grad = False
    assert [float(g[0]) for g in slopes([a, b])] == [0, 3]


def test_an_optimizer_steps_parameters_that_are_arguments():
    w = parameter(1.0, 2.0)
    sgd = optim.SGD([w], lr=0.25)

    @rb.jit
    def step(params):
        sgd.step(rb.grad(lambda p: (p[0] ** 2).sum())(params))
        return params[0]

    assert step([w]) is step([w]) is w
    assert_allclose(w, [0.25, 0.5])
    assert step.cache_info().misses == 1


def test_a_program_for_specs_takes_parameters():
    f = rb.jit(lambda w, x: (w * x).sum() / w.shape[0]).compile(*[rb.Spec(("n",), rb.float64)] * 2)
    assert f(parameter(1.0, 3.0), X) == f(X * 2, X) == 2


def test_new_parameters_at_each_call_are_not_kept_alive_and_get_a_warning():
    other = parameter(0.0)
    f = rb.jit(lambda w: w * (w is not other))
    gone = weakref.ref(w := parameter(1.0))
    f(w)
    with pytest.warns(rb.RabbetWarning, match="a Parameter among its arguments"):
        assert [float(f(parameter(float(n)))[0]) for n in range(6)] == list(range(6))
    del w
    gc.collect()
    assert gone() is None
    assert f.cache_info().currsize == 0


@pytest.mark.filterwarnings("error::rabbet.RabbetWarning")
def test_one_program_serves_parameters_that_the_function_cannot_tell_apart():
    rate = 0.5

    @rb.jit
    def update(w, other):
        w -= rate * other.requires_grad + (w is other)
        return w

    weights, frozen = [parameter(float(n)) for n in range(200)], parameter(0.0, requires_grad=False)
    assert all(update(w, weights[n - 1]) is w for n, w in enumerate(weights))
    assert [w.item() for w in weights] == [n - 0.5 for n in range(200)]
    assert update.cache_info().misses == 1
    for _ in range(2):
        last = parameter(8.0)
        assert update(last, weights[0]) == 7.5
        assert update(last, last) == 6
        assert update(last, frozen) == 6
    gone = weakref.ref(weights[0])
    del weights
    gc.collect()
    assert gone() is None and update.cache_info().misses == 3


@pytest.mark.parametrize(
    "test",
    [
        "p is w",
        "id(p) == address",
        "p in table",
        "p in frozen",
        "p is nested[0][0]",
        "p is model.weight",
        "p is options.w",
        "p is reference()",
        "is_w(p)",
        "p is given.w",
        "rb.grad(lambda p: w.sum())(p)[0]",
    ],
)
def test_a_function_that_has_another_name_for_a_parameter_tells_it_from_others(test):
    model = nn.Linear(1, 1)
    w = model.weight = parameter(1.0)
    names = {"w": w, "address": id(w), "table": {w: 0}, "frozen": frozenset([w]), "nested": ((w,),)}
    names |= {
        "model": model,
        "options": SimpleNamespace(w=w),
        "reference": weakref.ref(w),
        "rb": rb,
    }
    f = rb.jit(eval(f"lambda p, given: p * ({test})", names | {"is_w": lambda p: p is w}))
    given = names["options"] if "given" in test else None
    assert [f(p, given).item() for p in (parameter(1.0), w, parameter(1.0), w)] == [0, 1, 0, 1]


def test_gradients_that_a_program_returns_belong_to_each_calls_parameters():
    slopes = rb.jit(rb.grad(lambda p: p[0].sum()))
    first, second = parameter(1.0), parameter(1.0)
    slopes([first])
    optim.SGD([first, second], 1.0).step([slopes([second]), rb.grad(lambda p: 0.0)([first])])
    assert (first.item(), second.item()) == (1, 0)


def test_a_module_that_a_loop_hands_on_is_itself_and_one_that_it_replaces_is_carried():
    model = nn.Linear(2, 2, dtype=rb.float64)
    weight = model.weight.copy()

    def step(carry, _):
        same, other = carry
        assert same is model
        return (same, rb.tree.map(lambda x: x * 2, other)), None

    for disabled in (False, True):
        with rb.disable_jit(disabled):
            other = rb.tree.map(rb.Array.copy, model)
            same, other = rb.scan(step, (model, other), length=3)[0]
        assert same is model
        assert_allclose(other.weight, weight * 8)


def test_a_container_with_two_names_is_one_container():
    def run(wrap):
        own, seen = {"w": rb.ones(())}, []

        @wrap
        def f(a, b):
            a["w"] = a["w"] + 1
            return b["w"] * 10 + own["w"] * 100 + (a is b) + 2 * (b is own)

        one, two = {"w": rb.ones(())}, {"w": rb.ones(())}
        for pair in [(one, two), (one, one), (one, two), (one, own), (own, two), (own, own)]:
            seen += [float(f(*pair)), *(float(d["w"]) for d in (one, two, own))]
        return seen

    assert run(rb.jit) == run(lambda f: f)


@pytest.mark.parametrize("outer", [lambda f: f, rb.jit])
@pytest.mark.parametrize("name", ["jit", "nested jit", "vjp", "checkpoint"])
def test_changes_to_a_container_reach_the_caller(name, outer):
    def f(state, x):
        state["h"], state["old"] = state["h"] + x * state["rate"], state["h"]
        return x

    state = {"h": (first := rb.ones(2)), "rate": 2.0}
    outer(lambda state: THROUGH[name](f, state))(state)
    assert state["h"].tolist() == [3, 3]
    assert state["old"] is first
    assert type(state["rate"]) is float


@pytest.mark.parametrize("name", ["cond", "custom_vjp"])
def test_a_change_to_a_container_that_cannot_reach_the_caller_warns(name):
    def f(state, x):
        state["h"] = state["h"] + x
        return x

    state = {"h": X}
    with pytest.warns(rb.RabbetWarning, match="changes a container among its arguments"):
        THROUGH[name](f, state)
    assert state["h"] is X
