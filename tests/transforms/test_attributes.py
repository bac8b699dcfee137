"""Assigning to a Module's attribute rebinds it, under every transform."""

import copy
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rabbet as rb
from rabbet import nn, optim


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter([2.0, 3.0], dtype=rb.float64)
        self.h, self.g, self.pair = rb.ones(2), rb.zeros(2), (rb.ones(2), rb.zeros(2))
        self.last = None
        self.register_buffer("seen", rb.ones(2))


def collects_states(m, x):
    states = []
    for _ in range(3):
        m.h = m.h * m.w + x
        states.append(m.h)
    return states[0] + 10 * states[1] + 100 * states[2]


def keeps_the_old_array(m, x):
    old = m.h
    m.h = old + x
    return old * 10 + m.h


def swaps(m, x):
    m.h, m.g = m.g + x, m.h
    return m.h - m.g


def keeps_a_buffers_old_value(m, x):
    old = m.g = m.seen
    m.seen = m.seen * 2 + x
    return old * 10 + m.seen + m.state_dict()["seen"]


def keeps_a_result_in_a_new_attribute(m, x):
    m.kl = m.w * x
    first = m.kl
    m.kl = m.w * 10
    return first + m.kl


def keeps_a_result_in_place_of_none(m, x):
    m.last = (x * m.w).sum()
    return x + m.last


def keeps_a_tuple_of_states(m, x):
    h, c = m.pair
    m.pair = c + x, h * m.w
    return h + m.pair[0]


def gathers_a_list(m, x):
    m.maps = []
    for k in range(2):
        m.maps.append(x * k + m.w)
    return sum(m.maps)


def sums_from_a_number(m, x):
    m.total = 0
    for k in range(2):
        m.total += x * k + m.w
    return m.total


def writes_to_what_it_assigned(m, x):
    m.h = new = m.h + x
    new[0] = 7
    return m.h * x


def looks_through_vars(m, x):
    m.h = vars(m)["h"] + x
    return vars(m)["h"] + copy.copy(m).h + rb.tree.map(rb.negative, m).h


def puts_the_old_array_back(m, x):
    old, m.h = m.h, x * 2
    y, m.h = m.h * m.w, old
    return y


BODIES = [
    *(collects_states, keeps_the_old_array, swaps, keeps_a_buffers_old_value),
    *(keeps_a_result_in_a_new_attribute, keeps_a_result_in_place_of_none, keeps_a_tuple_of_states),
    *(gathers_a_list, sums_from_a_number, writes_to_what_it_assigned, looks_through_vars),
    puts_the_old_array_back,
]


def with_rule(f):
    scale = rb.custom_vjp(lambda x: f(rb.asarray([1.0, 2.0])) * 0 + x * 2)
    scale.defvjp(lambda x: (scale(x), None), lambda _, g: (g * 2,))
    return scale


def looped(f, x):
    return rb.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, f(c[1])), (0, x))[1]


# Each transform of a function of one array, and the plain Python that it means.
FORMS = {
    "call": (lambda f: f, lambda f: f),
    "jit": (rb.jit, lambda f: f),
    "checkpoint": (rb.checkpoint, lambda f: f),
    "scan": (
        lambda f: lambda x: rb.scan(lambda c, _: (f(c), None), x, length=2)[0],
        lambda f: lambda x: f(f(x)),
    ),
    "while_loop": (lambda f: lambda x: looped(f, x), lambda f: lambda x: f(f(x))),
    "cond": (lambda f: lambda x: rb.cond(x[0] < 1e30, f, rb.negative, x), lambda f: f),
    "both branches": (lambda f: lambda x: rb.cond(x[0] > 1, f, f, x), lambda f: f),
    "custom_vjp": (with_rule, lambda f: lambda x: f(rb.asarray([1.0, 2.0])) * 0 + x * 2),
}


def observed(body, inner, outer, gradient=False):
    """Three calls' results, the attributes after each, and the arrays that they held before."""
    m, seen = Cell(), []
    f = inner(lambda x: body(m, x))
    g = (lambda x: rb.grad(lambda m, x: f(x).sum(), (0, 1))(m, x)) if gradient else f
    g = outer(g)
    for call in range(3):
        plain = {name: x for name, x in sorted(vars(m).items()) if name not in ("seen", "w")}
        seen += [plain if call != 1 else None, g(rb.asarray([1.0, call / 2])), m.seen.copy()]
    seen.append(dict(vars(m)))
    return [np.asarray(x) for x in rb.tree.leaves(seen) if isinstance(x, rb.Array)]


def assert_same(actual, expected):
    for got, wanted in zip(actual, expected, strict=True):
        assert_allclose(got, wanted, 1e-12)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("body", BODIES)
def test_assignment_means_what_it_means_in_plain_python(body, form):
    transform, plain = FORMS[form]
    expected = observed(body, plain, lambda f: f)
    with rb.config.override(backend="interpreter"):
        assert_same(observed(body, transform, lambda f: f), expected)
        assert_same(observed(body, transform, rb.jit), expected)


@pytest.mark.parametrize("form", [name for name in FORMS if name != "while_loop"])
@pytest.mark.parametrize("body", BODIES)
def test_gradients_follow_assignments(body, form):
    transform, plain = FORMS[form]
    expected = observed(body, plain, lambda f: f, True)
    with rb.config.override(backend="interpreter"):
        assert_same(observed(body, transform, lambda f: f, True), expected)
        assert_same(observed(body, transform, rb.jit, True), expected)


@pytest.mark.parametrize("body", BODIES)
def test_assignment_passes_through_nested_transforms_in_machine_code(body):
    def nested(side):
        forms = [FORMS[name][side] for name in ("checkpoint", "both branches", "scan")]
        return lambda f: forms[2](forms[1](forms[0](f)))

    assert_same(
        observed(body, nested(0), rb.jit, True), observed(body, nested(1), lambda f: f, True)
    )


@pytest.mark.parametrize("form", ["jit", "checkpoint", "scan", "cond"])
def test_a_kept_result_has_a_gradient_outside_the_transform(form):
    def slopes(transform):
        def loss(m):
            transform(lambda x: keeps_a_result_in_place_of_none(m, x))(rb.ones(2))
            return m.last**2

        return rb.grad(loss)(Cell())["w"]

    assert_allclose(*map(slopes, FORMS[form]))


def test_a_loop_tells_an_attribute_from_another_name_for_its_first_array():
    m = Cell()
    first = m.h

    def step(carry, x):
        m.h = m.h + first * x
        return carry, m.h

    assert_array_equal(rb.scan(step, None, rb.arange(1.0, 4.0))[1][:, 0], [2, 4, 7])
    assert_array_equal(first, [1, 1])


def test_one_branch_may_write_in_place_where_the_other_assigns():
    m = Cell()
    first = m.h

    def add():
        m.h += 1

    rb.cond(True, add, lambda: setattr(m, "h", rb.zeros(2)))
    assert first.tolist() == m.h.tolist() == [2, 2]


def test_a_branch_or_loop_that_does_not_run_assigns_nothing():
    m = Cell()

    def keep(x, _=None):
        m.last = m.g = x + 1
        return x, None

    rb.cond(False, lambda: keep(rb.ones(2))[1], lambda: None)
    rb.while_loop(lambda x: x[0] < 0, lambda x: keep(x)[0], rb.ones(2))
    rb.jit(lambda x: rb.scan(keep, x, length=0))(rb.ones(2))
    assert m.last is None
    assert not m.g.any()
    maybe = rb.jit(lambda x: rb.cond(x[0] > 0, lambda: keep(x)[1], lambda: None))
    with pytest.raises(ValueError, match=r"assigns Cell\.last did not run"):
        maybe(-rb.ones(2))
    maybe(rb.ones(2)), maybe(-rb.ones(2))
    assert_array_equal(m.last, [2, 2])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m, x: setattr(m, "last", x if m.last is None else m.last + x), "last is None"),
        (lambda m, x: setattr(m, "h", rb.concat([m.h, x])), r"h is float64\[2\].*float64\[4\]"),
        (lambda m, x: setattr(m, "count", 1), "count is changed inside scan"),
    ],
)
def test_a_loop_refuses_state_that_it_cannot_carry(change, message):
    m = Cell()
    before = dict(vars(m))
    with pytest.raises(rb.TraceError, match=message):
        rb.scan(lambda c, x: (c, change(m, x)), None, rb.ones((3, 2)))
    assert vars(m).keys() == before.keys()
    assert all(vars(m)[name] is value for name, value in before.items())


def test_a_loop_warns_where_a_write_in_place_would_miss_other_names():
    m = Cell()

    def step(carry, x):
        m.h += x
        m.h = m.h * 2
        return carry, None

    with pytest.warns(rb.RabbetWarning, match=r"Cell\.h is both written in place and assigned"):
        rb.scan(step, None, rb.ones(2))
    assert_array_equal(m.h, [10, 10])


RUNS = {
    "scan": lambda f, n: rb.scan(lambda c, _: (c, f()), None, length=n),
    "while_loop": lambda f, n: rb.while_loop(lambda i: i < n, lambda i: f() or i + 1, 0),
    "cond": lambda f, n: [rb.cond(rb.asarray(i < n), f, lambda: None) for i in range(3)],
}


def names_after(run, change, count):
    m, other = Cell(), rb.full(2, 5.0)
    m.register_buffer("k", rb.full(2, 7.0))
    first = m.h

    def program():
        run(lambda: exec(change, {"m": m, "other": other}), count)
        m.h += 10
        other[0] = 100

    return program, lambda: [x.tolist() for x in (m.h, m.g, m.k, first, other)]


@pytest.mark.filterwarnings("error::rabbet.RabbetWarning")
@pytest.mark.parametrize("count", range(4))
@pytest.mark.parametrize("way", [*RUNS, "jitted scan"])
@pytest.mark.parametrize(
    "change",
    [
        "m.h = m.g = m.h + 1",
        "m.h = other",
        "m.h, m.g = m.g, m.h",
        "m.g, m.h = m.h, m.h + 1",
        "m.g, m.k = m.k, m.k + 1",
    ],
)
def test_a_write_after_a_loop_or_branch_reaches_the_names_that_python_gives(change, way, count):
    program, expected = names_after(lambda f, n: [f() for _ in range(n)], change, count)
    program()
    program, actual = names_after(RUNS[way.removeprefix("jitted ")], change, count)
    (rb.jit(program) if way.startswith("jitted") else program)()
    assert actual() == expected()


@pytest.mark.parametrize("way", ["cond", "while_loop"])
@pytest.mark.parametrize("before", [False, True])
def test_a_write_warns_where_only_the_running_program_knows_the_names(way, before):
    m = Cell()

    def program(n):
        if before:
            m.h += 1
        RUNS[way](lambda: setattr(m, "h", m.h * 2), n)
        if not before:
            m.h += 1

    with pytest.warns(rb.RabbetWarning, match=rf"{way} assigns Cell\.h") as notes:
        rb.jit(program)(rb.asarray(1))
    assert notes[0].filename == __file__


def test_a_loop_warns_of_a_write_to_another_name_for_what_it_carries():
    m = Cell()
    first = m.h

    def step():
        first[...] += 1
        m.h = m.h * 2

    with pytest.warns(rb.RabbetWarning, match=r"Cell\.h is both written in place and assigned"):
        RUNS["scan"](step, 2)


@pytest.mark.parametrize("outer", [lambda f: f, rb.jit])
def test_vmap_leaves_the_last_rows_result_and_refuses_state(outer):
    m, xs = Cell(), rb.arange(6.0).reshape(3, 2)
    ys = outer(rb.vmap(lambda x: keeps_a_result_in_place_of_none(m, x)))(xs)
    assert_array_equal(ys, xs + (xs @ m.w)[:, None])
    assert m.last == xs[-1] @ m.w
    with pytest.raises(rb.TraceError, match=r"Cell\.h, which is state that all rows share"):
        outer(rb.vmap(lambda x: keeps_the_old_array(m, x)))(xs)


def test_vmap_warns_that_an_assignment_to_a_mapped_module_is_lost():
    ensemble = rb.tree.map(lambda *leaves: rb.stack(leaves), Cell(), Cell())
    with pytest.warns(rb.RabbetWarning, match="mapped over"):
        rb.vmap(keeps_the_old_array)(ensemble, rb.ones((2, 2)))


@pytest.mark.parametrize("inner", [lambda f: f, rb.jit, rb.checkpoint])
def test_a_gradient_rule_sees_what_its_forward_rule_kept(inner):
    m = Cell()

    @rb.custom_vjp
    def square(x):
        m.last = x * 2
        return x * x

    square.defvjp(lambda x: (square(x), None), lambda _, g: (m.last * g,))
    assert [float(rb.grad(inner(square))(x)) for x in (3.0, 5.0)] == [6, 10]


def test_a_parameter_that_only_a_kept_result_uses_is_not_decayed():
    m = Cell()
    m.other = nn.Parameter([1.0])

    @rb.custom_vjp
    def keep(x):
        m.last = m.other * 2
        return x

    keep.defvjp(lambda x: (keep(x), None), lambda _, g: (g,))
    adam = optim.AdamW(m, weight_decay=0.5)
    rb.jit(lambda x: adam.step(rb.grad(lambda m: (keep(x) * m.w).sum())(m)))(rb.ones(2))
    assert m.other == 1


def test_shapes_and_gradient_checks_leave_attributes_alone():
    m = Cell()
    first = m.h

    def f(x):
        return keeps_the_old_array(m, x) + keeps_a_result_in_a_new_attribute(m, x)

    assert rb.eval_shape(f, rb.Spec((2,), rb.float64)).shape == (2,)
    with warnings.catch_warnings(action="error"):
        rb.testing.check_grad(f, rb.ones(2))
    assert m.h is first
    assert not hasattr(m, "kl")


def test_an_optimizer_of_the_users_rebinds_too():
    class Counting(optim.SGD):
        def step(self, grads):
            self.count = self.count + 1
            super().step(grads)

    m = Cell()
    sgd = Counting(m, lr=0.5)
    sgd.count = first = rb.zeros(())
    step = rb.jit(lambda: sgd.step(rb.grad(lambda m: m.w.sum())(m)))
    step(), step()
    assert (first, sgd.count, step.cache_info().misses) == (0, 2, 1)
