"""A call that runs as a recipe gives the bits, the errors and the effects of the long way."""

import random
import warnings

import numpy as np
import pytest
import torch
from support.comparing import assert_rounded
from support.edges import DTYPES, edge_values, identical

import rabbet as rb
import rabbet.nn.functional as F
from rabbet.arrays import remembering

# x and y are arrays of one shape, v is a row, k has labels, i is an integer, and s is a number.
EXPRESSIONS = [
    *("F.softplus(x, s)", "F.gelu(x, approximate='tanh')", "F.softmin(x, i)", "F.logsigmoid(x)"),
    *("F.prelu(x, v)", "F.elu(x, s)", "F.celu(x, alpha=s)", "F.selu(x)", "F.mish(x)"),
    *("F.softsign(x)", "F.tanhshrink(x)", "F.hardshrink(x, s)", "F.softshrink(x, s)", "F.relu6(x)"),
    *("F.threshold(x, 0.5, s)", "F.hardswish(x)", "F.glu(x, i)", "F.leaky_relu(x, y)"),
    *("F.log_softmax(input=x, axis=i)", "F.silu(input=x)", "F.linear(x[None], y, v[:1])"),
    *("F.embedding(k, x, i)", "F.one_hot(k, 3)", "F.nll_loss(x, k, v, reduction='none')"),
    *("F.cross_entropy(x, k, label_smoothing=s)", "F.cross_entropy(x, y, reduction='sum')"),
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
SHAPES = [(), (0, 2), (4,), (3, 3), (3, 3), (2, 4), (2, 4), (1, 3), (5, 18), (2, 3, 2), (1500, 3)]
NUMBERS = [0.0, -0.0, 0.5, 0.5, 1, 1.0, True, 2, 3.0, -1.5, np.inf, np.nan]


@pytest.fixture(autouse=True)
def calls(monkeypatch):
    monkeypatch.setattr(remembering, "_calls", {})
    return remembering._calls


def has_recipe(calls):
    return any(map(callable, calls.values()))


def repeat(function):
    return [function() for _ in range(remembering.PATIENCE + 3)]


def names_for(seed, shapes, dtypes):
    pick, rng = random.Random(seed).choice, np.random.default_rng(seed)
    shape, dtype, edges = pick(shapes), pick(dtypes), pick([True, False])

    def draw(shape):
        data = rng.choice(edge_values(dtype), shape[::-1]) if edges else rng.random(shape[::-1])
        turned = rb.asarray(data, dtype).T
        return pick([turned, turned.copy()])

    labels = rb.asarray(rng.integers(pick([0, 0, -1]), 3, shape[:1]))
    arrays = {"x": draw(shape), "y": draw(shape), "v": draw(shape[-1:]), "k": labels}
    return arrays | {"i": pick([-1, 0, 1, 1, 2, 1.0]), "s": pick(NUMBERS), "rb": rb, "F": F}


@pytest.mark.parametrize(
    ("expressions", "shapes", "dtypes", "count"),
    [
        (EXPRESSIONS, SHAPES, [*DTYPES, *[rb.float32] * 12], 25),
        (HEAVY, [(3, 4)], [rb.float32], 4),
        pytest.param(EXPRESSIONS, SHAPES, [*DTYPES, rb.float32], 600, marks=pytest.mark.full),
        pytest.param(HEAVY, SHAPES[:-1], [rb.float16, rb.float64], 40, marks=pytest.mark.full),
    ],
)
def test_a_recipe_gives_what_the_long_way_gives(
    expressions, shapes, dtypes, count, calls, monkeypatch
):
    def outcome(expression, names, patience):
        monkeypatch.setattr(remembering, "PATIENCE", patience)
        calls.clear()
        try:
            return np.asarray(eval(expression, names))
        except Exception as error:
            return repr(error)

    remembered = set()
    for seed in range(count):
        names = names_for(seed, shapes, dtypes)
        for expression in expressions:
            long, short = (outcome(expression, names, patience) for patience in (9, 0))
            if isinstance(long, str) or isinstance(short, str):
                assert str(long) == str(short), (expression, seed)
                continue
            assert (long.dtype, long.shape) == (short.dtype, short.shape), (expression, seed)
            assert identical(long, short).all(), (expression, seed)
            remembered |= {expression} if has_recipe(calls) else set()
    assert remembered == set(expressions)


def test_each_call_of_a_recipe_gives_pytorchs_answer_for_its_own_data(calls):
    def work(xp, x):
        return xp.nn.functional.gelu(xp.einsum("ij,kj->ik", x, x))

    for x in np.random.default_rng(0).normal(size=(remembering.PATIENCE + 3, 3, 4)):
        assert_rounded(work(rb, rb.asarray(x)), work(torch, torch.tensor(x)).numpy())
    assert has_recipe(calls)


def test_settings_that_are_equal_but_mean_other_things_get_their_own_recipes():
    x = rb.zeros(2)
    for zero in (0.0, -0.0):
        for y in repeat(lambda zero=zero: F.threshold(x, 1, zero)):
            assert (np.signbit(y) == np.signbit(zero)).all()
    repeat(lambda: F.rms_norm(x, (2,)))
    with pytest.raises(TypeError, match="normalized_shape"):
        F.rms_norm(x, (2.0,))


def test_a_recipe_checks_its_data(calls):
    repeat(lambda: F.one_hot(rb.asarray([0, 1]), 2))
    assert has_recipe(calls)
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
    for _ in range(remembering.PATIENCE + 3):
        y = rb.einsum(",", 2.0, 3.0)
        assert y == 6
        y += 1


def test_the_recipes_are_bounded(calls):
    x = rb.zeros(1)
    for n in range(remembering.MOST_CALLS + 10):
        F.hardshrink(x, n)
    assert 0 < len(calls) <= remembering.MOST_CALLS
