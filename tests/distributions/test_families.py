"""Each family against SciPy, and through the transforms."""

import pickle

import numpy as np
import pytest
from scipy import special, stats
from support.comparing import assert_close, assert_same
from support.distributions import COVARIANCE, FAMILIES, made

import rabbet as rb
from rabbet import distributions as D
from rabbet import nn

full = pytest.mark.full
every_family = pytest.mark.parametrize("name", FAMILIES)
by_default = ("Gamma", "Categorical", "MultivariateNormal")
some_families = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in by_default else full) for name in FAMILIES]
)


@pytest.fixture(autouse=True)
def _seeded():
    rb.random.seed(0)


def _attribute(thing, name):
    found = getattr(thing, name)
    return found() if callable(found) else found


@every_family
def test_densities_moments_and_entropies_are_scipys(name):
    ours, (_, _, frozen) = made(name), FAMILIES[name]
    x = np.asarray(ours.sample((3,)))
    assert x.shape == (3, 2, *ours.event_shape) and ours.batch_shape == (2,)
    for row in range(2):
        theirs, values = frozen(*[np.array(p[row]) for p in FAMILIES[name][1].values()]), x[:, row]
        density = getattr(theirs, "logpdf", None) or theirs.logpmf
        assert_close(ours.log_prob(x)[:, row], [density(value) for value in values])
        assert_close(ours.entropy()[row], theirs.entropy())
        if not name.startswith("Categorical"):
            assert_close(ours.mean[row], _attribute(theirs, "mean"))
            variance = theirs.var() if hasattr(theirs, "var") else np.diag(theirs.cov)
            assert_close(ours.variance[row], variance)
        if name in ("Normal", "LogNormal", "Uniform", "Gamma", "Poisson"):
            assert_close(ours.cdf(x)[:, row], theirs.cdf(values))
            assert_close(ours.cdf([[-99], [np.inf]])[:, row], [0, 1])
        if name in ("Normal", "LogNormal", "Uniform"):
            assert_close(ours.icdf([[1e-30], [0.7]])[:, row], theirs.ppf([1e-30, 0.7]))


SCALAR_DRAWS = [
    *[(D.Gamma, (a, 2.0), stats.gamma(a, scale=0.5)) for a in (0.05, 1.0, 1e6)],
    *[(D.Beta, pair, stats.beta(*pair)) for pair in [(0.02, 3.0), (40.0, 2.0)]],
    *[(D.StudentT, (df, 1.0, 2.0), stats.t(df, 1, 2)) for df in (0.5, 7.0)],
    *[(D.Poisson, (rate,), stats.poisson(rate)) for rate in (0.3, 9.9, 10.0, 77.0, 1e12)],
    (D.Normal, (1.0, 2.0), stats.norm(1, 2)),
    (D.LogNormal, (1.0, 2.0), stats.lognorm(2, scale=np.e)),
    (D.Uniform, (-1.0, 2.0), stats.uniform(-1, 3)),
    (D.Bernoulli, (0.2,), stats.bernoulli(0.2)),
    (D.Categorical, ([1, 0, 3],), stats.rv_discrete(values=([0, 1, 2], [0.25, 0, 0.75]))),
]


@pytest.mark.parametrize("count", [2000, pytest.param(200_000, marks=full)])
@pytest.mark.parametrize(("kind", "parameters", "theirs"), SCALAR_DRAWS)
def test_draws_pass_kolmogorov_and_smirnovs_test(kind, parameters, theirs, count):
    x = np.asarray(kind(*parameters).sample((count,)))
    levels = theirs.cdf(x)
    if hasattr(theirs, "pmf"):  # Each step is spread evenly over its height.
        levels -= (levels - theirs.cdf(x - 1)) * np.random.default_rng(0).random(count)
    assert stats.kstest(levels, "uniform").pvalue > 1e-3


def test_draws_of_vectors_have_the_right_means_and_covariances():
    a = np.array([0.3, 1, 4])
    for ours, theirs in [
        (D.Dirichlet(a), stats.dirichlet(a).cov()),
        (D.MultivariateNormal(a, COVARIANCE[0]), COVARIANCE[0]),
    ]:
        x, spread = np.asarray(ours.sample((8000,))), np.sqrt(np.diag(theirs))
        assert (abs(x.mean(0) - np.asarray(ours.mean)) < 0.04 * spread).all()
        assert (abs(np.cov(x.T) - theirs) < 0.1 * np.outer(spread, spread)).all()


def test_tiny_concentrations_give_draws_with_finite_densities_and_gradients():
    def total(a):
        kinds = D.Gamma(a, 1), D.Beta(a, a), D.Dirichlet(a)
        return sum(p.log_prob(p.rsample((50,))).sum() for p in kinds)

    value, slopes = rb.value_and_grad(total)(np.full(3, 1e-4, "float32"))
    assert rb.isfinite(value) and rb.isfinite(slopes).all()


def test_a_gamma_draw_moves_with_the_concentration_as_its_quantile_does():
    a = np.repeat(10.0 ** np.arange(-1, 6), 30)

    def draw(a):
        return D.Gamma(a, 1).rsample()

    x, pull = rb.vjp(draw, a)
    level, step = special.gammainc(a, x), 1e-5 * a
    moved = special.gammaincinv(a + step, level) - special.gammaincinv(a - step, level)
    np.testing.assert_allclose(pull(rb.ones_like(x))[0], moved / (2 * step), 1e-6)


@full
def test_the_implicit_gradient_has_a_gradient_and_a_forward_form():
    def draw(a):
        rb.random.seed(1)
        return D.Gamma(a, 1).rsample()

    for a in 0.4, 3.0, 50.0:
        level = special.gammainc(a, float(draw(a)))
        below, at, above = special.gammaincinv(a + np.array([-1e-3, 0, 1e-3]), level)
        for mode in rb.jit, lambda f: f:
            assert_close(mode(rb.grad(rb.grad(draw)))(a), (below - 2 * at + above) / 1e-6, 1e-4)
        assert_close(rb.jvp(draw, (a,), (1.0,))[1], (above - below) / 2e-3, 1e-4)


@pytest.mark.parametrize("name", ["Beta", "Dirichlet", "StudentT"])
def test_the_gradient_of_a_mean_square_of_draws_is_that_of_the_true_one(name):
    count, given = 1500, {key: np.array(x[1], float) for key, x in FAMILIES[name][1].items()}

    def each(rows):
        return (FAMILIES[name][0](**rows).rsample() ** 2).sum()

    def true(given):
        p = FAMILIES[name][0](**given)
        return (p.mean**2 + p.variance).sum()

    slopes = rb.grad(each)({key: np.stack([x] * count) for key, x in given.items()})
    for key, expected in rb.grad(true)(given).items():
        found = np.asarray(slopes[key])
        assert (abs(found.mean(0) - np.asarray(expected)) < 4 * found.std(0) / count**0.5).all()


@some_families
def test_a_distribution_goes_in_and_out_of_jit_and_draws_the_same_there(name):
    def use(p):
        x = p.sample((4,))
        return p, x, p.log_prob(x), p.entropy()

    fast, p = rb.jit(use), made(name, "float32")
    expected = [use(p), use(p)]
    rb.random.seed(0)
    found = [fast(p), fast(p)]
    assert_same(found, expected, 1e-5)
    assert type(found[0][0]) is type(p) and found[0][2].dtype == rb.float32


@some_families
def test_vmap_adds_and_removes_a_batch_axis(name):
    kind, given, _ = FAMILIES[name]
    p = made(name)
    x = rb.vmap(lambda p: p.sample())(p)
    assert_same(rb.vmap(lambda p, x: p.log_prob(x))(p, x), p.log_prob(x))
    stacked = rb.vmap(lambda given: kind(**given))({key: np.array(v) for key, v in given.items()})
    assert stacked.batch_shape == (2,)
    assert_same(stacked.log_prob(x), p.log_prob(x))
    assert_same(pickle.loads(pickle.dumps(p)).expand((3, 2)).log_prob(x)[2], p.log_prob(x))


@full
@every_family
def test_one_program_serves_every_size_of_batch(name):
    kind, given, _ = FAMILIES[name]

    def use(*parameters):
        p = kind(**dict(zip(given, parameters)))
        whole = D.Independent(p, 1)
        divergence = p.entropy() if name == "StudentT" else D.kl_divergence(whole, whole)
        return whole.log_prob(p.sample((2,))), p.entropy(), divergence

    arrays = [np.array(x, float) for x in given.values()]
    fast = rb.jit(use).compile(*[rb.Spec(("n", *x.shape[1:]), x.dtype) for x in arrays])
    for rows in [0, 1, 1], [1]:
        rb.random.seed(0)
        expected = use(*[x[rows] for x in arrays])
        rb.random.seed(0)
        assert_same(fast(*[x[rows] for x in arrays]), expected)


@full
@pytest.mark.parametrize("kind", [D.Categorical, D.Dirichlet])
def test_the_number_of_categories_may_be_named(kind):
    def use(x):
        p = kind(x)
        return p.log_prob(p.mode), D.kl_divergence(p, kind(x + 1))

    x = np.array([2.0, 3, 4])
    assert_same(rb.jit(use).compile(rb.Spec(("k",), x.dtype))(x), use(x))


INVALID = [
    (D.Normal, {"loc": 0, "scale": 0}, "scale must be positive"),
    (D.LogNormal, {"loc": np.nan, "scale": 1}, "loc must be finite"),
    (D.Uniform, {"low": 1, "high": 1}, "high - low must be positive"),
    (D.Gamma, {"concentration": -1, "rate": 1}, "concentration must be positive"),
    (D.Beta, {"concentration1": 1, "concentration0": np.inf}, "concentration0 must be positive"),
    (D.Dirichlet, {"concentration": [1, 0]}, "concentration must be positive"),
    (D.StudentT, {"df": 0}, "df must be positive"),
    (D.Poisson, {"rate": -1}, "rate must be finite and not negative"),
    (D.Bernoulli, {"probs": 1.5}, "probs must be from 0 to 1"),
    (D.Bernoulli, {"logits": np.nan}, "logits must not be NaN"),
    (D.Bernoulli, {"probs": 0.5, "logits": 0}, "exactly one of probs or logits"),
    (D.Categorical, {"probs": [0, 0]}, "probs must"),
    (D.Categorical, {"probs": [2, -1]}, "probs must"),
    (D.Categorical, {"logits": [-np.inf, -np.inf]}, "logits must"),
    (D.Categorical, {"logits": [0, np.nan]}, "logits must"),
    (D.Categorical, {"logits": 1}, "last axis of categories"),
    (D.Normal, {"loc": [0, 0], "scale": [1, 1, 1]}, r"Normal's parameters.*\(2,\).*\(3,\)"),
    *[
        (D.MultivariateNormal, {"loc": [0, 0], key: matrix}, words)
        for key, matrix, words in [
            ("covariance_matrix", [[1, 0.5], [0, 1]], "must be symmetric"),
            ("precision_matrix", [[1, 2], [2, 1]], "positive definite"),
            ("scale_tril", [[1, 1], [0, 1]], "must be lower triangular"),
            ("scale_tril", [[1, 0], [0, -1]], "positive diagonal"),
            ("scale_tril", [[1]], "square matrices of their length"),
        ]
    ],
]


@pytest.mark.parametrize("mode", [lambda f: f, pytest.param(rb.jit, marks=full)])
@pytest.mark.parametrize(("kind", "given", "words"), INVALID)
def test_an_invalid_parameter_raises(kind, given, words, mode):
    with pytest.raises(ValueError, match=words):
        mode(lambda given: kind(**given).sample())(
            {k: np.array(x, float) for k, x in given.items()}
        )


def test_a_compiled_check_runs_at_each_call_and_leaves_the_stream_alone():
    draw = rb.jit(rb.grad(lambda scale: D.Normal(0, scale).rsample().sum()))
    draw(np.ones(3))
    state = rb.random.get_state()
    with pytest.raises(ValueError, match="Normal: scale must be positive"):
        draw(np.array([1.0, -1, 1]))
    assert rb.random.get_state() == state


def test_without_checks_an_invalid_draw_ends_and_is_nan():
    bad = np.array([-1, np.nan, -np.inf])
    assert rb.isnan(D.Gamma(bad, 1, validate_args=False).sample()).all()
    assert rb.isnan(D.Poisson(bad, validate_args=False).sample()).all()
    assert D.Uniform(0, 1, validate_args=False).log_prob(2) == -np.inf
    with pytest.raises(IndexError):
        D.Categorical([1, 1], validate_args=False).log_prob(-1)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *[("Normal", np.nan), ("LogNormal", 0), ("Uniform", 99), ("Gamma", -1), ("Beta", 1.5)],
        *[("Poisson", 0.5), ("Bernoulli", 0.5), ("Categorical", -1), ("Categorical", 3)],
        *[("Categorical", 0.5), ("Dirichlet", [0.5, 0.4, 0.3]), ("MultivariateNormal", [0])],
    ],
)
def test_a_value_outside_the_support_raises(name, value):
    with pytest.raises(ValueError, match=f"{name}: .*value"):
        made(name).log_prob(value)


def test_ruled_out_outcomes_leave_entropies_and_gradients_finite():
    for kind, given in [
        (lambda x: D.Categorical(logits=x), [0, -np.inf, 1]),
        (lambda x: D.Categorical(probs=x), [1, 0, 2.0]),
        (lambda x: D.Bernoulli(logits=x), [-np.inf, 0, np.inf]),
        (lambda x: D.Bernoulli(probs=x), [0, 0.5, 1]),
        (D.Poisson, [0, 1.0]),
    ]:

        def total(x, kind=kind):
            p = kind(x)
            return (p.entropy() + p.log_prob(p.sample()) + D.kl_divergence(p, p)).sum()

        value, slopes = rb.value_and_grad(total)(np.array(given))
        assert rb.isfinite(value) and rb.isfinite(slopes).all()


def test_large_float32_parameters_lose_no_digits():
    large = np.float32(1e6)
    assert_close(D.Poisson(large).log_prob(1_001_000), stats.poisson(1e6).logpmf(1_001_000), 1e-6)
    assert_close(D.Gamma(large, 1).log_prob(large), stats.gamma(1e6).logpdf(1e6), 1e-6)
    assert_close(D.StudentT(large).log_prob(2), stats.t(1e6).logpdf(2), 1e-6)
    counts, rates = np.arange(400)[:, None], np.array([99.9, 100.0])
    assert_close(D.Poisson(rates).entropy(), special.entr(stats.poisson(rates).pmf(counts)).sum(0))


def test_parameters_that_are_python_numbers_take_the_dtype_that_they_meet():
    prior, x = D.Normal(0, 1), np.ones(2, "float32")
    assert prior.sample().dtype == rb.float64
    assert prior.log_prob(x).dtype == D.kl_divergence(D.Normal(x, 2), prior).dtype == rb.float32
    assert D.Normal(x.astype("float16"), 1).sample().dtype == rb.float32


def test_a_distribution_keeps_the_values_that_it_was_made_from():
    loc = nn.Parameter(np.zeros(2))
    p = D.Normal(loc, 1)
    loc[...] = 5
    p.mean[...] = 7
    assert p.mean.tolist() == [0, 0]


def test_independent_sums_over_the_axes_that_it_takes():
    loc = np.arange(24.0).reshape(2, 3, 4) / 9
    p = rb.vmap(lambda loc: D.Independent(D.Normal(loc, 2), 2))(loc)
    assert (p.batch_shape, p.event_shape, p.has_rsample) == ((2,), (3, 4), True)
    x = np.asarray(p.rsample((5,)))
    assert_close(p.log_prob(x), stats.norm(loc, 2).logpdf(x).sum((2, 3)))
    assert_close(p.expand((1, 2)).entropy(), [[12 * stats.norm(0, 2).entropy()] * 2])
    assert_close(D.Independent(p, 0).log_prob(x), np.asarray(p.log_prob(x)))
    with pytest.raises(ValueError, match="batch has the shape"):
        D.Independent(p, 2)
    with pytest.raises(ValueError, match="an event has the shape"):
        D.Independent(D.Normal(np.zeros(1), 1), 1).log_prob(np.zeros(3))
    with pytest.raises(NotImplementedError, match="Poisson has no rsample"):
        D.Independent(D.Poisson([1.0]), 1).rsample()
