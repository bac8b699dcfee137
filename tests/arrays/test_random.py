import copy

import numpy as np
import pytest
from scipy import stats
from support.modes import assert_matches

import rabbet as rb
from rabbet.arrays.shard import rows_from

N = 20_000
CHANCES = [0.1, 0, 0.6, 0.3]


@pytest.mark.parametrize("dtype", [rb.float32, rb.float64])
@pytest.mark.parametrize(
    ("name", "arguments", "law"),
    [
        ("random", (), stats.uniform()),
        ("uniform", (-1, 3), stats.uniform(-1, 4)),
        ("standard_normal", (), stats.norm()),
        ("normal", (2, 3), stats.norm(2, 3)),
        ("exponential", (2,), stats.expon(0, 2)),
        ("gumbel", (1, 2), stats.gumbel_r(1, 2)),
    ],
)
def test_a_distribution_follows_its_law(name, arguments, law, dtype):
    draws = getattr(rb.random.default_rng(0), name)(*arguments, size=N, dtype=dtype)
    assert draws.dtype == dtype
    assert stats.kstest(np.asarray(draws), law.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("draw", "chances"),
    [
        (lambda rng: rng.integers(-2, 3, N, rb.int8) + 2, [0.2] * 5),
        (lambda rng: rng.integers(0, 2**64 - 1, N, rb.uint64, endpoint=True) >> 62, [0.25] * 4),
        (lambda rng: rng.choice(3, N), [1 / 3] * 3),
        (lambda rng: rng.choice(4, N, p=CHANCES), CHANCES),
        (lambda rng: rb.vmap(lambda _: rng.choice(4, 2, False, CHANCES)[0])(rb.ones(N)), CHANCES),
        (lambda rng: rb.vmap(lambda _: rng.permutation(4)[2])(rb.ones(N)), [0.25] * 4),
    ],
)
def test_discrete_draws_have_the_right_frequencies(draw, chances):
    counts = np.bincount(np.asarray(draw(rb.random.default_rng(1)), int))
    possible = np.array(chances) > 0
    assert stats.chisquare(counts[possible], N * np.array(chances)[possible]).pvalue > 1e-3


def test_the_stream_is_the_same_eager_and_compiled():
    def draws(rng):
        exact = rng.random(37), rng.random((3, 5), rb.float16), rng.integers(9, size=21)
        chosen = rng.permutation(11), rng.choice(4, 9, p=CHANCES)
        return (exact, chosen), (rng.normal(size=19), rng.gumbel(size=19, dtype=rb.float32))

    eager, other, compiled = rb.random.default_rng(5), rb.random.default_rng(5), rb.jit(draws)
    for _ in range(2):
        (exact, rounded), expected = compiled(other), draws(eager)
        assert_matches(exact, expected[0])
        assert_matches(rounded, expected[1], ulps=16)


def test_successive_draws_nearby_seeds_and_children_are_unrelated():
    rng = rb.random.default_rng(0)
    sources = [rng, rng, *rng.spawn(2), *map(rb.random.default_rng, [1, [0, 1], 2**70, None])]
    correlations = np.corrcoef([np.asarray(source.random(N)) for source in sources])
    assert np.abs(correlations - np.eye(len(sources))).max() < 0.05


def test_a_stream_goes_on_from_its_state_or_a_copy():
    rb.random.seed(np.uint8(3))
    state, expected = rb.random.get_state(), rb.random.random(4).tolist()
    rb.random.set_state(state)
    assert rb.random.random(4).tolist() == expected
    assert copy.deepcopy(rb.random.default_rng(3)).random(4).tolist() == expected


@pytest.mark.parametrize("each", [1, 5])
def test_a_shard_draws_its_own_rows_of_the_whole_batch(each):
    def draw(rows):
        return rb.random.default_rng(0).random((rows * each, 3))

    with rows_from(4, 2):
        shard = draw(2)
        with pytest.raises(rb.TraceError, match="Enter the Shard inside"):
            rb.jit(draw)(2)
    assert_matches(shard, draw(7)[4 * each : 6 * each])


@pytest.mark.parametrize("shape", [(), (3,)])
def test_a_shard_draws_its_own_rows_under_vmap(shape):
    def draw(rows):
        rng = rb.random.default_rng(0)
        return rb.vmap(lambda x: x + rng.random(shape))(rb.zeros(rows))

    with rows_from(4, 2):
        shard = draw(2)
    assert_matches(shard, draw(7)[4:6])


def test_gradients_flow_to_a_normals_parameters():
    noise = rb.random.default_rng(0).standard_normal(5)
    draw = rb.grad(lambda *p: rb.random.default_rng(0).normal(*p, 5).sum(), (0, 1))
    assert [float(g) for g in draw(1.0, 2.0)] == pytest.approx([5, float(noise.sum())])


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (lambda rng: rng.normal(0, -1), "negative"),
        (lambda rng: rng.integers(3, 3), "below high"),
        (lambda rng: rng.integers(300, dtype=rb.uint8), "out of range for uint8"),
        (lambda rng: rng.choice(3, 4, replace=False), "cannot take 4 of 3"),
        (lambda rng: rng.choice(2, p=[0.5, 0.6]), "sum to 1"),
        (lambda rng: rng.random(2.5), "must be an integer"),
        (lambda rng: rng.seed(-1), "seed"),
    ],
)
def test_impossible_parameters_are_refused_and_draw_nothing(draw, message):
    rng = rb.random.default_rng(0)
    with pytest.raises(rb.RabbetError, match=message):
        draw(rng)
    assert rng.state == rb.random.default_rng(0).state
