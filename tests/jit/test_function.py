"""Arguments, results, donation, named sizes, and the programs that a function keeps."""

import collections
import dataclasses
import enum
import gc
import pickle
import re
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.modes import sample

import rabbet as rb
from rabbet import nn, optim

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Batch:
    rows: object
    name: str


class Mode(enum.IntEnum):
    ONE = 1


@rb.jit
def double(x):
    """Twice."""
    return x * 2


def test_arrays_and_floats_are_run_time_values_in_every_form():
    f = rb.jit(lambda x, k: x * k)
    data = sample((2, 3), np.float32)
    forms = [data, rb.asarray(data), np.asfortranarray(data), data.astype(">f4")]
    forms += [rb.asarray(data.T.copy()).T, data[::-1].copy()[::-1]]
    for k, x in enumerate(forms * 2):
        result = f(x, k + 0.5)
        assert result.dtype == rb.float32
        assert_array_equal(result, data * np.float32(k + 0.5))
    assert f.cache_info()[:2] == (11, 1)


def test_a_python_float_is_weak_and_numpys_is_not():
    f, half = rb.jit(lambda x, k: x * k), rb.ones(2, dtype=rb.float16)
    for _ in range(2):
        assert f(half, 0.5).dtype == rb.float16
        assert f(half, np.float64(0.5)).dtype == rb.float64
        assert f(half, 1j).dtype == rb.complex64


def test_static_values_are_keyed_by_type_and_bits():
    f = rb.jit(lambda value: repr(value), static_argnums=0)
    values = [1, True, 1.0, np.int32(1), np.int64(1), Mode.ONE, "1", b"1", None, 0.0, -0.0]
    values += [float("nan"), (1,), (True,), slice(1), slice(1.0), frozenset([1]), rb.float32]
    with pytest.warns(rb.RabbetWarning):
        assert [f(value) for value in values * 2] == list(map(repr, values * 2))
    assert f.cache_info().misses == len(values)


def test_integers_can_be_sizes_and_dict_keys_keep_their_type():
    assert rb.jit(lambda n: rb.zeros(n))(np.int8(3)).shape == (3,)
    keys = rb.jit(lambda table: repr(list(table)))
    assert [keys({key: 0.0}) for key in (1, True, 1.0)] == ["[1]", "[True]", "[1.0]"]


def test_trees_go_in_and_come_out():
    def f(batch, *, pair):
        total = batch.rows["x"] + pair.left
        return Batch(collections.OrderedDict(y=[total, None]), batch.name), Pair(3, total)

    jitted = rb.jit(f)
    for n in range(3):
        batch, pair = jitted(Batch({"x": rb.full(2, float(n))}, "a"), pair=Pair(1.0, None))
        assert batch.name == "a" and batch.rows["y"][1] is None and pair.left == 3
        assert type(batch.rows) is collections.OrderedDict
        batch.rows["y"][0][0] = -1
        assert_array_equal(pair.right, [n + 1] * 2)


def test_users_text_never_becomes_code():
    text = "'\"\n); raise SystemExit #{0}"

    def f(table, **named):
        return {key: value * 2 for key, value in (table | named).items()}

    f.__name__ = text
    jitted = rb.jit(f)
    for _ in range(2):
        assert jitted({text: 1.0}, **{text * 2: text}) == {text: 2, text * 2: text * 2}


def test_results_do_not_change_with_a_later_call_or_with_numpys_memory():
    f, data = rb.jit(lambda x: (x, x + 1, rb.ones(600))), np.zeros(600)
    first = f(data)
    first[2][0] = 7
    data += 5
    assert f(data)[2][0] == 1
    assert not first[0].any() and (first[1] == 1).all()


def test_arrays_hidden_in_a_result_are_refused():
    with pytest.raises(rb.TraceError, match="inside a deque"):
        rb.jit(lambda x: collections.deque([x + 1]))(1.0)


def test_a_jitted_function_keeps_its_name_and_pickles():
    assert (double.__name__, double.__doc__) == ("double", "Twice.")
    assert pickle.loads(pickle.dumps(rb.jit(rb.negative)))(2.0) == -2
    compiled = pickle.loads(pickle.dumps(rb.jit(rb.negative).compile(rb.Spec(("n",), rb.int8))))
    assert_array_equal(compiled(np.ones(3, np.int8)), [-1] * 3)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: rb.jit(3), "takes a function"),
        (lambda: rb.jit(lambda x: x, static_argnums=1), r"parameters are \(x\)"),
        (lambda: rb.jit(lambda x: x, donate_argnames="y"), "donate_argnames has 'y'"),
        (lambda: rb.jit(lambda x: x, static_argnums="x"), "takes integers"),
        (lambda: rb.jit(lambda x: x, 0, 0), "both static and donated"),
        (lambda: rb.jit(lambda x: x, 0)(rb.ones(2)), "x is an array"),
        (lambda: double(rb.Spec((2,), rb.float32)), "x is a Spec"),
        (lambda: double(np.array(["a"])), "U1"),
    ],
)
def test_misuse_names_its_cause(misuse, message):
    with pytest.raises((TypeError, ValueError), match=message):
        misuse()


def test_a_donated_array_raises_when_used_however_it_was_passed():
    f = rb.jit(lambda state, x: {"w": state["w"] + x}, donate_argnums=0)
    x = rb.ones(3)
    for call in (f, lambda state, x: f(x=x, state=state)):
        old = {"w": rb.zeros(3)}
        assert_array_equal(call(old, x)["w"], x)
        for use in (lambda w: w + 1, np.asarray, double, lambda w: f({"w": w}, x)):
            with pytest.raises(rb.StateError, match="donated"):
                use(old["w"])


def test_donation_reuses_the_memory():
    f = rb.jit(lambda x: x + 1, donate_argnums=0)
    x = f(rb.zeros(1000))
    address = np.asarray(x).ctypes.data
    x = f(f(x))
    assert (x == 3).all() and np.asarray(x).ctypes.data == address


def test_donation_never_overwrites_what_others_can_see():
    f = rb.jit(lambda x, y: (x + 1)[::-1] + y, donate_argnums=0)
    data = np.arange(1000.0)
    sharers = [lambda x: x[:], lambda x: x.copy(), np.asarray, np.from_dlpack]
    for share in sharers:
        x = rb.asarray(data)
        other = share(x)
        f(x, 0.0)
        assert_array_equal(other, data)
    x = rb.asarray(data)
    assert_array_equal(f(x, x), data[::-1] + 1 + data)
    f(data, 0.0), f(rb.from_dlpack(data), 0.0)
    assert_array_equal(data, np.arange(1000))


def test_a_call_that_raises_donates_nothing():
    f, x = rb.jit(lambda x, i: x + x[i], donate_argnums=0), rb.ones(3)
    with pytest.raises(IndexError):
        f(x, rb.asarray(3))
    assert_array_equal(x, [1, 1, 1])


def test_one_program_trains_on_batches_of_every_size():
    def train(prepare):
        rb.random.seed(0)
        model = nn.Linear(3, 1)
        sgd = optim.SGD(model, lr=0.1)

        def step(x, y):
            sgd.step(rb.grad(lambda m: ((m(x)[:, 0] - y) ** 2).mean())(model))

        step = prepare(step)
        for n in (5, 1, 17, 64):
            step(sample((n, 3), np.float32), y=rb.ones(n, dtype=rb.float32))
        return step, model.weight

    specs = rb.Spec(("n", 3), rb.float32), rb.Spec(("n",), rb.float32)
    step, weight = train(lambda f: rb.jit(f).compile(*specs))
    assert_allclose(weight, train(lambda f: f)[1], 1e-5)
    assert step.cache_info().misses == 1


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((np.ones((2, 3)), np.ones(4), 1), "'n' is 2 in x but 4 in y"),
        ((np.ones((2, 4)), np.ones(2), 1), r"x of shape \(n, 3\).*\(2, 4\)"),
        ((np.ones(3), np.ones(3), 1), r"x of shape \(n, 3\).*\(3,\)"),
        ((np.ones((2, 3), np.float32), np.ones(2), 1), "x of dtype float64.*float32"),
        ((np.ones((2, 3)), "y", 1), "an array for y"),
        ((np.ones((2, 3)), np.ones(2), 2), "k = 1"),
        ((np.ones((2, 3)),), "3 positional"),
    ],
)
def test_a_compiled_function_says_which_argument_does_not_fit(args, message):
    specs = rb.Spec(("n", 3), rb.float64), rb.Spec(("n",), rb.float64), 1
    f = rb.jit(lambda x, y, k: x.sum(axis=k) + y).compile(*specs)
    assert f(np.ones((0, 3)), np.ones(0), 1).shape == (0,)
    with pytest.raises(rb.RabbetError, match=message):
        f(*args)


def test_a_spec_makes_an_integer_a_run_time_value():
    f = rb.jit(lambda i: i * 2).compile(rb.Spec((), rb.int32))
    assert [f(i) for i in range(3)] == [0, 2, 4] and f.cache_info().misses == 1
    with pytest.raises(OverflowError):
        f(2**40)


def warning_of(calls):
    with pytest.warns(rb.RabbetWarning) as caught:
        for n in range(1, 12):
            calls(n)
    (warning,) = caught
    assert warning.filename == __file__
    return str(warning.message)


def test_recompiling_for_an_integer_warns_once_with_the_remedy():
    f = rb.jit(lambda x, i: x + i)
    assert "rb.asarray(i)" in warning_of(lambda n: f(1.0, n))


def test_recompiling_for_a_shape_warns_with_specs_that_can_be_pasted():
    @rb.jit
    def weigh(batch, k):
        return batch["x"].sum(axis=1) * batch["w"] * k

    def batch(n):
        return {"x": np.ones((n, 3)), "w": np.ones(n)}

    remedy = re.search(r"weigh\.compile.*", warning_of(lambda n: weigh(batch(n), 2.0)))[0]
    assert_array_equal(eval(remedy, {"rb": rb, "weigh": weigh})(batch(40), 0.5), [1.5] * 40)


def test_recompiling_for_a_captured_value_names_it():
    model = nn.Dropout()
    f = rb.jit(lambda x: model(x))
    assert "Dropout.p changed" in warning_of(lambda n: (setattr(model, "p", n / 20), f(1.0)))


@pytest.mark.filterwarnings("ignore::rabbet.RabbetWarning")
def test_a_function_keeps_a_bounded_number_of_programs_and_the_ones_in_use():
    traced = []
    f = rb.jit(lambda n: rb.debug.callback(int) if traced.append(n) else n)
    for n in range(1, 300):
        f(0), f(n)
    assert traced.count(0) == 1
    assert f.cache_info().currsize == f.cache_info().maxsize == 128
    f.clear_cache()
    assert f.cache_info() == (0, 0, 128, 0)


def test_programs_do_not_keep_a_model_that_was_an_argument_alive():
    f, model = rb.jit(lambda m, x: m(x)), nn.Sequential(nn.Linear(2, 2))
    f(model, rb.ones(2, dtype=rb.float32))
    references = weakref.ref(model), weakref.ref(model[0].weight)
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]
    assert f.cache_info().currsize == 0
