"""The fast path is taken, and gives the bits, the errors and the effects of the long way."""

import itertools
import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.comparing import assert_rounded
from support.edges import DTYPES, edge_values, identical

import rabbet as rb
import rabbet.nn.functional as F
from rabbet.arrays import fast_path
from rabbet.graph.builder import level
from rabbet.graph.nodes import Primitive
from rabbet.primitives import elementwise

# x and y are arrays, k has indices, m is a mask, i and j are integers, and s is a number.
SIMPLE = [
    *("x.sum(i)", "x.prod(axes)", "x.max(axes, keepdims=True)", "x.all(i)", "x.argmin(i)"),
    *("x.mean(axes)", "x.var(i)", "x.std(axes)", "rb.linalg.vector_norm(x, axis=axes)"),
    *("rb.count_nonzero(x)", "x.cumsum(i)", "rb.sort(x, i)", "rb.argsort(x, i)", "rb.round(x)"),
    *("x.reshape(i, j)", "rb.permute_dims(x, axes)", "rb.moveaxis(x, i, j)", "x.swapaxes(i, j)"),
    *("rb.expand_dims(x, i)", "x.squeeze(axes)", "rb.flip(x, axes)", "x.repeat(j, i)", "x.mT"),
    *("rb.tril(x, i)", "rb.stack([x, y], i)", "rb.concat([x, y], i)", "rb.unstack(x, i)"),
    *("x[k]", "x[m]", "x[i, k]", "x[k, k]", "x[:, k]", "x[None, m, j]", "x[np.asarray(k), ...]"),
    *("rb.take(x, k, i)", "rb.take(x, m if i else k)", "rb.take_along_axis(x, k, i)", "x.copy()"),
    *("assigned(x, k, s)", "assigned(x, m, s)", "assigned(x, (..., i), s)", "x.astype(y.dtype)"),
    *("x + s", "s / x", "x < s", "x * np.asarray(y)", "np.asarray(y) - x", "x // y", "x == y"),
    *("rb.where(m, s, x)", "rb.where(m, x, y)", "rb.clip(x, s)", "rb.clip(x, max=s)"),
    *("rb.full(axes, s)", "rb.full(j, s, rb.float32)", "rb.ones_like(x)", "rb.zeros(axes)"),
    *("F.relu(x)", "F.relu(input=x)", "F.sigmoid(x)", "F.tanh(x)"),
    *(
        "F.linear(x, y, y[0])",
        "x ** i",
        "s ** x",
        "x ** y[None]",
        "s >= x",
        "k == j",
        "k > s",
        "k < x",
    ),
    *(
        "rb.concat([x] * 4)[i]",
        "x.reshape(j)",
        "rb.sum(x, axis=i, keepdims=True)",
        "rb.sign(x.real) @ rb.sign(y.real) + 0",
    ),
    *("rb.roll(x, i)", "rb.roll(x, j, i)", "rb.roll(x, s, axes)", "x.flatten()", "x[[i, j]]"),
    *("rb.pad(x, i)", "rb.pad(x, [(i, j)] * x.ndim)", "rb.pad(x, axes)", "rb.pad(x, [axes] * 2)"),
    *("rb.take(x, [i, s])", "x[:, [j]]", "assigned(x, [i, j], s)", "assigned(x, i, y)"),
    *("assigned(x, ..., y)", "assigned(x, (slice(i), ...), x[None, :1])", "x.clip(i, s)"),
    *("rb.where(m, x, s)", "rb.asarray(s)", "rb.asarray([s, i])", "rb.asarray(np.asarray(x).T)"),
    *("F.leaky_relu(x)", "F.leaky_relu(x, s)", "F.silu(x)", "F.embedding(k, x)"),
    *("F.layer_norm(x, x.shape[-1:])", "F.layer_norm(x, (j,), y, y, s)", "F.mse_loss(x, y)"),
    *("x @ y", "y @ x", "x.T @ x", "rb.isnan(x)", "rb.floor(np.asarray(x))", "rb.add(s, i)"),
    *("k @ k", "x.astype(rb.int8) @ y.astype(rb.int8)", "x.sum(axes, keepdims=i)"),
    *("combined(x, y)", "combined(x, s)", "rb.maximum(x, y)", "rb.logical_or(x, s)", "x & j", "-x"),
    *("x**0.5", "rb.concat([x, y], None)"),
    *("x.astype(y.dtype, copy=False)", "rb.stack((x, y, x), i)", "rb.arange(i, s)", "x.min(i)"),
    *("rb.eye(i, k=j, dtype=x.dtype)", "rb.linspace(s, 1.5, j)", "rb.linspace(-2, s, j)"),
]
# x and y are arrays of one shape, v is a row, k has labels, i is an integer, and s is a number.
SEVERAL_STEPS = [
    *("F.softplus(x, s)", "F.gelu(x, approximate='tanh')", "F.logsigmoid(x)"),
    *("F.prelu(x, v)", "F.elu(x, s)", "F.celu(x, alpha=s)", "F.selu(x)", "F.mish(x)"),
    *("F.softsign(x)", "F.tanhshrink(x)", "F.hardshrink(x, s)", "F.softshrink(x, s)", "F.relu6(x)"),
    *("F.threshold(x, 0.5, s)", "F.hardswish(x)", "F.glu(x, i)", "F.leaky_relu(x, y)"),
    *("F.silu(input=x)", "F.linear(x[None], y, v[:1])"),
    *("F.embedding(k, x, i)", "F.one_hot(k, 3)", "F.nll_loss(x, k, v, reduction='none')"),
    *("F.cross_entropy(x, k, label_smoothing=0.25)", "F.cross_entropy(x, y, label_smoothing=0.5)"),
    *("F.l1_loss(x, y)", "F.mse_loss(x, y, reduction='sum')", "F.smooth_l1_loss(x, y, beta=s)"),
    *("F.binary_cross_entropy(x, y)", "F.binary_cross_entropy_with_logits(x, y, pos_weight=v)"),
    *("F.kl_div(x, y)", "F.layer_norm(x, x.shape, y)", "F.rms_norm(x, v.shape, v)"),
    *("F.batch_norm(x, v, v, v, v)", "F.group_norm(x, i)", "F.instance_norm(x[None])"),
    *("F.local_response_norm(x, 2, s)", "F.normalize(x, s, i)", "F.cosine_similarity(x, v, i)"),
    *("F.interpolate(x[None], 5, mode='linear')", "rb.pad(x, [(1, i)], constant_values=s)"),
    *("rb.pad(x, 2, 'reflect', reflect_type='odd')", "rb.pad(x, i, 'median')"),
    *("rb.pad(x, (2, 1), 'linear_ramp', end_values=s)", "rb.pad(x, 1, 'mean')"),
    *("rb.einsum('ij,kj->ik', x, y)", "rb.einsum('...j,j,...j', x, v, y)", "rb.einsum('ii', x)"),
    *("rb.einsum('...,', x, s)", "rb.tensordot(x, y, i)", "rb.vecdot(x, v)"),
]
# Each shape and dtype of these costs a compilation.
HEAVY = [
    *("F.gelu(x)", "F.conv1d(x[None], y[None], padding=1)", "F.max_pool1d(x[None], 2)"),
    *("F.adaptive_avg_pool1d(x[None], 2)", "F.scaled_dot_product_attention(x, y, y, scale=s)"),
]
SHAPES = [
    (),
    (0,),
    (1,),
    (3,),
    (3,),
    (3, 3),
    (3, 3),
    (2, 3),
    (3, 0),
    (1, 3, 2),
    (1, 3),
    (3, 1),
    (0, 0),
]
INTEGERS = [-4, -2, -1, -1, 0, 0, 1, 1, 2, 3, np.uint8(1), np.int8(-1), 1.0]
NUMBERS = [0, 2, -1, 300, 2**70, True, -0.0, 0.1, 1e300, np.inf, np.nan, 1j, np.float32(2)]
WATCHING = (SimpleNamespace(record=lambda *_: None),)  # under a tape nothing takes the fast path


def assigned(x, key, value):
    x = x.copy()
    x[key] = value
    return x


def combined(x, other):
    x = x.copy()
    x -= other
    return x


SCOPE = {"np": np, "rb": rb, "F": F, "assigned": assigned, "combined": combined}


@pytest.fixture(autouse=True)
def kinds():
    fast_path._kinds.clear()
    return fast_path._kinds


@pytest.fixture
def applied(monkeypatch):
    """The primitives that go the long way, which alone applies their type rules."""
    found, types = [], Primitive.types
    monkeypatch.setattr(Primitive, "types", lambda p, *rest: found.append(p) or types(p, *rest))
    return found


def repeat(function):
    return [function() for _ in range(fast_path.PATIENCE + 3)]


def odd_names(seed):
    pick, rng = random.Random(seed).choice, np.random.default_rng(seed)
    shape, dtype = pick(SHAPES), pick([*DTYPES, *[rb.float32] * 8])
    arrays = {
        "x": rng.choice(edge_values(dtype), shape),
        "y": rng.choice(edge_values(pick([dtype, pick(DTYPES)])), pick([shape, shape[1:]])),
        "k": rng.integers(-2, 4, pick([*SHAPES, shape])).astype(pick(["int8", "int64", "uint64"])),
        "m": rng.random(pick([shape, shape[:1], (3,)])) < 0.5,
    }
    numbers = {"i": pick(INTEGERS), "j": pick(INTEGERS), "s": pick(NUMBERS)}
    axes = pick([None, (), 0, (0,), (1, 0), (0, 0), (-1, 0), [0], 2])
    return {name: rb.asarray(x) for name, x in arrays.items()} | numbers | {"axes": axes}


def layer_names(seed):
    pick, rng = random.Random(seed).choice, np.random.default_rng(seed)
    shape = pick([(), (0, 2), (4,), (3, 3), (3, 3), (2, 4), (1, 3), (5, 18), (2, 3, 2), (1500, 3)])
    dtype, edges = pick([*DTYPES, *[rb.float32] * 12]), pick([True, False])

    def draw(shape):
        data = rng.choice(edge_values(dtype), shape[::-1]) if edges else rng.random(shape[::-1])
        turned = rb.asarray(data, dtype).T
        return pick([turned, turned.copy()])

    labels = rb.asarray(rng.integers(pick([0, 0, -1]), 3, shape[:1]))
    arrays = {"x": draw(shape), "y": draw(shape), "v": draw(shape[-1:]), "k": labels}
    numbers = [0.0, -0.0, 0.5, 0.5, 1, 1.0, True, 2, 3.0, -1.5, np.inf, np.nan]
    return arrays | {"i": pick([-1, 0, 1, 1, 2, 1.0]), "s": pick(numbers)}


def heavy_names(seed):
    x, y = rb.asarray(np.random.default_rng(seed).normal(size=(2, 3, 4)), rb.float32)
    return {"x": x, "y": y, "s": 0.5}


def outcome(code, names):
    try:
        return [np.asarray(x) for x in rb.tree.leaves(eval(code, SCOPE | names))]
    except Exception as error:
        return repr(error)


def agree(first, second):
    if isinstance(first, str) or isinstance(second, str):
        return str(first) == str(second)
    pairs = zip(first, second, strict=True)
    return all((a.dtype, a.shape) == (b.dtype, b.shape) and identical(a, b).all() for a, b in pairs)


@pytest.mark.filterwarnings("ignore:mse_loss")
@pytest.mark.parametrize(
    ("expressions", "names_for", "count"),
    [
        (SIMPLE, odd_names, 100),
        (SEVERAL_STEPS, layer_names, 25),
        (HEAVY, heavy_names, 2),
        pytest.param(SIMPLE, odd_names, 1000, marks=pytest.mark.full),
        pytest.param(SEVERAL_STEPS, layer_names, 300, marks=pytest.mark.full),
        pytest.param(HEAVY, layer_names, 16, marks=pytest.mark.full),
    ],
)
def test_the_fast_path_is_taken_and_gives_what_the_long_way_gives(
    expressions, names_for, count, applied, monkeypatch
):
    monkeypatch.setattr(fast_path, "PATIENCE", 0)
    codes = {expression: compile(expression, "<case>", "eval") for expression in expressions}
    faults, taken = {}, set()
    for names in map(names_for, range(count)):
        for expression, code in codes.items():
            with level(None, WATCHING):
                long = outcome(code, names)
            # A recipe for all sizes falls back on one for each shape, which takes a second trace.
            for _ in range(3):
                applied.clear()
                if not agree(short := outcome(code, names), long):
                    used = {name: names[name] for name in code.co_names if name in names}
                    faults[expression] = f"{expression} of {used}: {short} and {long}"
            if isinstance(short, list) and not applied:
                taken.add(expression)
    assert not faults, "\n".join(faults.values())
    assert set(expressions) - taken == set()


@pytest.mark.parametrize("dtype", [rb.float32, rb.float64])
@pytest.mark.parametrize("shape", [(1, 2), (7, 33), (300, 9), (2000, 40)])
def test_the_fast_path_rounds_its_sums_as_the_long_way_does(shape, dtype):
    rng = np.random.default_rng(0)
    x, y = (rb.asarray(rng.normal(size=shape), dtype) for _ in range(2))
    calls = "x.sum(0), x.mean(), x.var(1), x @ v, c @ y, v @ v, x.T @ y, "
    calls += "F.mse_loss(x, y), F.layer_norm(x, x.shape[1:], v, v)"
    for layout in (x, x.T.copy().T, x[::-1]):
        names = {"x": layout, "y": y, "v": y[0], "c": y[::-1, 0]}
        with level(None, WATCHING):
            long = outcome(calls, names)
        assert isinstance(long, list)
        for short in repeat(lambda names=names: outcome(calls, names)):
            assert agree(short, long)


def test_a_fault_in_a_recipe_is_raised_and_not_hidden_by_the_long_way(monkeypatch):
    def broken(x):
        raise NameError("a fault")

    x = rb.ones(3)
    repeat(lambda: F.relu(x))
    (recipe,) = [run for run in fast_path._kinds.values() if callable(run)]
    (name,) = [k for k, v in recipe.__globals__.items() if v is elementwise.relu.function]
    monkeypatch.setitem(recipe.__globals__, name, broken)
    with pytest.raises(NameError, match="a fault"):
        F.relu(x)


def test_new_sizes_and_numbers_need_no_new_recipe(kinds, applied):
    def work(xp, x, number):
        both = xp.concat([x, xp.where(x > number, x * number, 0.0)])
        return xp.maximum(both, x[0]).T @ both / both.mean() + both.max()

    repeat(lambda: work(rb, rb.asarray(np.ones((3, 2))), 0.5))
    count = len(kinds)
    applied.clear()
    for size in range(1, 30):
        x = np.random.default_rng(size).random((size, 30 - size))
        assert_rounded(work(rb, rb.asarray(x), 1 / size), work(np, x, 1 / size))
    assert (len(kinds), applied) == (count, [])


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.full)])
def test_softmax_and_cross_entropy_run_one_program_at_all_sizes(dtype, applied):
    for number, (rows, classes) in enumerate([(3, 5), (64, 10), (2, 1000), (17, 2)]):
        rng = np.random.default_rng(rows)
        x, k = rng.normal(0, 5, (classes, rows)).astype(dtype).T, rng.integers(0, classes, rows)
        k[0], ours = -100, rb.asarray(x.T).T
        for name, last in [("softmax", -1), ("log_softmax", 0), ("cross_entropy", k)]:
            expected = getattr(torch.nn.functional, name)(torch.tensor(x), torch.tensor(last))
            last = rb.asarray(last) if last is k else last
            applied.clear()
            first, *others = repeat(lambda name=name, last=last: getattr(F, name)(ours, last))  # noqa: B023
            assert not number or not applied
            assert_rounded(first, expected.numpy())
            assert {other.tobytes() for other in others} == {first.tobytes()}
    with pytest.raises(IndexError, match="label 2 is out of range for 2 classes"):
        F.cross_entropy(ours, rb.full(17, 2))


def test_a_change_of_settings_is_followed(applied):
    x = rb.asarray(np.random.default_rng(0).normal(size=(40, 50)), rb.float32)
    with level(None, WATCHING):
        reference = F.softmax(x).tobytes()
    assert F.softmax(x).tobytes() != reference
    with rb.config.override(backend="interpreter"):
        assert {y.tobytes() for y in repeat(lambda: F.softmax(x))} == {reference}


def test_threads_share_the_fast_path_while_it_is_made_and_dropped(monkeypatch):
    def work(seed):
        for size in range(1, 60):
            x = np.arange(size % 5 + seed + 1.0)
            assert float((rb.asarray(x) * seed).var()) == pytest.approx((x * seed).var())

    monkeypatch.setattr(fast_path, "PATIENCE", 1)
    monkeypatch.setattr(fast_path, "MOST_KINDS", 20)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


def test_each_call_of_a_recipe_gives_pytorchs_answer_for_its_own_data(kinds):
    def work(xp, x):
        return xp.nn.functional.gelu(xp.einsum("ij,kj->ik", x, x))

    for x in np.random.default_rng(0).normal(size=(fast_path.PATIENCE + 3, 3, 4)):
        assert_rounded(work(rb, rb.asarray(x)), work(torch, torch.tensor(x)).numpy())
    assert any(map(callable, kinds.values()))


def test_settings_that_are_equal_but_mean_other_things_get_their_own_recipes():
    x = rb.zeros(2)
    for zero in (0.0, -0.0):
        for y in repeat(lambda zero=zero: F.threshold(x, 1, zero)):
            assert (np.signbit(y) == np.signbit(zero)).all()
    repeat(lambda: F.rms_norm(x, (2,)))
    with pytest.raises(TypeError, match="normalized_shape"):
        F.rms_norm(x, (2.0,))


def test_a_recipe_checks_its_data(kinds):
    repeat(lambda: F.one_hot(rb.asarray([0, 1]), 2))
    assert any(map(callable, kinds.values()))
    with pytest.raises(IndexError, match="label 2 is out of range"):
        F.one_hot(rb.asarray([0, 2]), 2)


def test_writes_draws_warnings_and_looks_at_data_happen_at_every_call():
    x, mean, variance = rb.asarray([[1.0, 0.0], [3.0, 0.0]]), rb.zeros(2), rb.ones(2)
    count = len(repeat(lambda: F.batch_norm(x, mean, variance, training=True)))
    assert float(mean[0]) == pytest.approx(2 * (1 - 0.9**count))
    q = rb.ones((8, 8))
    dropped = repeat(lambda: F.scaled_dot_product_attention(q, q, q, dropout_p=0.5).tobytes())
    assert len(set(dropped)) == count
    with warnings.catch_warnings(record=True, action="always") as caught:
        repeat(lambda: F.l1_loss(x, mean))
    assert len(caught) == count
    assert [F.one_hot(rb.asarray(n)).size for n in range(count)] == list(range(1, count + 1))


def test_a_result_that_is_a_recipes_constant_can_be_written():
    for _ in range(fast_path.PATIENCE + 3):
        y = rb.einsum(",", 2.0, 3.0)
        assert y == 6
        y += 1


def test_the_recipes_are_bounded(kinds, monkeypatch):
    monkeypatch.setattr(fast_path, "MOST_KINDS", 50)
    x = rb.zeros(1)
    for n in range(60):
        F.hardshrink(x, n)
    assert 0 < len(kinds) <= 50


def test_a_warning_behind_the_fast_path_names_the_users_file():
    with pytest.warns(rb.RabbetWarning, match="repeated") as caught:
        F.mse_loss(rb.ones((2, 3)), rb.ones(3))
    assert caught[0].filename == __file__


def test_arange_of_small_integers_counts_as_range_does():
    for bounds in itertools.product(range(-4, 5), range(-4, 5), (-3, -1, 1, 2)):
        numbers = rb.arange(*bounds)
        assert (numbers.dtype, numbers.tolist()) == (rb.int64, list(range(*bounds)))


def test_assigning_an_array_changes_no_other_array():
    data = np.arange(4.0)
    x = rb.asarray(data)
    x[:2] = rb.ones(2)
    exported = np.asarray(x)
    x[1:] = x[:-1]
    x[::-1] = x
    assert (data.tolist(), exported.tolist()) == ([0, 1, 2, 3], [1, 1, 2, 3])
    assert x.tolist() == [2, 1, 1, 1]
