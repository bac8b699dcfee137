"""A shortcut gives what the long way gives, for odd shapes and arguments too, errors included."""

import itertools
import random
from types import SimpleNamespace

import numpy as np
import pytest
from support.edges import DTYPES, edge_values, identical

import rabbet as rb
import rabbet.nn.functional as F
from rabbet.graph.builder import level

# x and y are arrays, k has indices, m is a mask, i and j are integers, and s is a number.
EXPRESSIONS = [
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
    *("F.relu(x)", "F.relu(input=x)", "F.sigmoid(x)", "F.tanh(x)", "F.softmax(x, i)"),
    *("F.log_softmax(x, axis=i)", "F.linear(x % 2 // 1, y % 2 // 1, y[0] % 2 // 1)"),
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
    *("F.cross_entropy(x, k)", "F.cross_entropy(x, k % 2)", "F.cross_entropy(x, y)"),
    *("k @ k", "x.astype(rb.int8) @ y.astype(rb.int8)", "x.sum(axes, keepdims=i)"),
    *("rb.eye(i, k=j, dtype=x.dtype)", "rb.linspace(s, 1.5, j)", "rb.linspace(-2, s, j)"),
]
SHAPES = [(), (0,), (1,), (3,), (3,), (3, 3), (3, 3), (2, 3), (3, 0), (1, 3, 2)]
INTEGERS = [-4, -2, -1, -1, 0, 0, 1, 1, 2, 3, np.uint8(1), np.int8(-1), 1.0]
NUMBERS = [0, 2, -1, 300, 2**70, True, -0.0, 0.1, 1e300, np.inf, np.nan, 1j, np.float32(2)]
WATCHING = (SimpleNamespace(record=lambda *_: None),)  # under a tape nothing takes a shortcut


def assigned(x, key, value):
    x = x.copy()
    x[key] = value
    return x


SCOPE = {"np": np, "rb": rb, "F": F, "assigned": assigned}


def names_for(seed):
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


def outcome(code, names):
    try:
        return [np.asarray(x) for x in rb.tree.leaves(eval(code, SCOPE | names))]
    except Exception as error:
        return type(error)


@pytest.mark.filterwarnings("ignore:mse_loss")
@pytest.mark.parametrize("count", [150, pytest.param(5000, marks=pytest.mark.full)])
def test_a_shortcut_gives_what_the_long_way_gives(count):
    codes = {expression: compile(expression, "<case>", "eval") for expression in EXPRESSIONS}
    faults, worked = {}, set()
    for names in map(names_for, range(count)):
        for expression, code in codes.items():
            short = outcome(code, names)
            with level(None, WATCHING):
                long = outcome(code, names)
            if isinstance(short, list) and isinstance(long, list):
                worked.add(expression)
                same = all(
                    (a.dtype, a.shape) == (b.dtype, b.shape) and identical(a, b).all()
                    for a, b in zip(short, long, strict=True)
                )
            else:
                same = short is long
            if not same:
                used = {name: names[name] for name in code.co_names if name in names}
                faults[expression] = f"{expression} of {used}: {short} and {long}"
    assert not faults, "\n".join(faults.values())
    assert worked == set(EXPRESSIONS)


@pytest.mark.parametrize("dtype", [rb.float32, rb.float64])
@pytest.mark.parametrize("shape", [(1, 2), (7, 33), (40, 100), (300, 9)])
def test_a_shortcut_rounds_its_sums_as_the_long_way_does(shape, dtype):
    rng = np.random.default_rng(0)
    x, y = (rb.asarray(rng.normal(size=shape), dtype) for _ in range(2))
    k = rb.asarray(rng.integers(0, shape[1], shape[0]))
    calls = "F.cross_entropy(x, k), F.mse_loss(x, y), F.layer_norm(x, x.shape[1:], y[0], x[0])"
    for layout in (x, x.T.copy().T):
        names = {"x": layout, "y": y, "k": k}
        with level(None, WATCHING):
            long = outcome(calls, names)
        for a, b in zip(outcome(calls, names), long, strict=True):
            assert a.dtype == b.dtype and identical(a, b).all()


def test_a_warning_behind_a_shortcut_names_the_users_file():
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
