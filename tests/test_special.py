"""rabbet.special against mpmath and SciPy. The sweep has its primitives' edge values."""

import mpmath
import numpy as np
import pytest
import scipy.special
from support import oracles, registers
from support import special as truths
from support.edges import combinations, edge_values, identical, ulps
from support.modes import MODES, compiled, eager

import rabbet as rb
from rabbet import special
from rabbet.backends.cpu.target import host_targets
from rabbet.graph.nodes import PRIMITIVES
from rabbet.testing import check_grad

full = pytest.mark.full
widths = pytest.mark.parametrize("dtype", ["float32", "float64"])
OF_ONE = ["erf", "expit", "log_expit", "logit", "entr", *truths.TRUTHS.keys() - {"trigamma"}]
OF_TWO = ["xlogy", "xlog1py", "betaln", "gammainc", "gammaincc"]


def true_values(function, *operands):
    with mpmath.workdps(60):
        rows = zip(*[map(mpmath.mpf, x.astype(float).tolist()) for x in operands])
        return np.array([function(*row) for row in rows], object)


@pytest.mark.parametrize("name", sorted(OF_ONE + OF_TWO))
def test_values_are_scipys_and_gradients_those_of_finite_differences(name):
    operands = np.random.default_rng(0).uniform(0.05, 0.95, (1 + (name in OF_TWO), 3))
    function = getattr(special, name)
    np.testing.assert_allclose(function(*operands), getattr(scipy.special, name)(*operands), 1e-13)
    check_grad(function, *operands, order=1)


@full
@pytest.mark.parametrize("name", sorted(OF_ONE + OF_TWO))
def test_second_gradients_vmap_and_every_mode_and_dtype_agree(name):
    operands = np.random.default_rng(0).uniform(0.05, 0.95, (1 + (name in OF_TWO), 2, 3))
    function, theirs = getattr(special, name), getattr(scipy.special, name)
    check_grad(function, *operands, order=2)
    for dtype in rb.float16, rb.bfloat16, rb.float32, rb.float64:
        given = operands.astype(dtype)
        for mode in MODES:
            result = np.asarray(mode(rb.vmap(function), *given))
            assert result.dtype == dtype
            tolerance = 16 * float(rb.finfo(dtype).eps)
            np.testing.assert_allclose(
                result.astype(float), theirs(*given.astype(float)), tolerance
            )


@full
@widths
@pytest.mark.parametrize("name", truths.TRUTHS)
def test_kernels_are_within_4_ulp_of_the_double_double_references(name, dtype):
    rng, count = np.random.default_rng(0), 10_000
    ranges = [rng.uniform(*ends, count) for ends in [(0, 1), (-2, 2), (-9, 9), (-40, 40)]]
    x = np.concatenate([*ranges, np.exp(rng.normal(size=count) * 9)]).astype(dtype)
    with np.errstate(all="ignore"), mpmath.workdps(30):
        pair = PRIMITIVES[name].function.__wrapped__(x.astype(float))
        truth, inexact = pair.high.astype(object), np.isfinite(pair.low) & (pair.low != 0)
        truth[inexact] += [mpmath.mpf(low) for low in pair.low[inexact].tolist()]
    first, *others = [registers.computed(name, x, target=target) for target in host_targets()]
    assert ulps(first, truth, oracles.floor(name, x)).max() <= 4
    assert all(identical(first, other).all() for other in others)


@widths
def test_gammaln_and_digamma_keep_their_digits_beside_their_positive_zeros(dtype):
    for name, zeros in ("gammaln", [1, 2]), ("digamma", [1.4616321449683622]):
        x = (
            np.array(zeros, dtype)[:, None]
            + np.array([-9, -1, 0, 1, 9], dtype) * np.finfo(dtype).eps
        )
        result = np.asarray(getattr(special, name)(x.ravel()))
        assert ulps(result, oracles.true_values(name, x.ravel())).max() <= 4


def test_values_that_everyone_knows_are_exact():
    found = (
        special.erfc(0),
        special.erfcx(0),
        special.ndtr(0),
        special.ndtri(0.5),
        special.logit(0.5),
    )
    assert [float(x) for x in found] == [1, 1, 0.5, 0, 0]


COMPOSED = {
    "logit": lambda p: mpmath.log(p / (1 - p)),
    "log_expit": lambda x: -mpmath.log1p(mpmath.exp(-x)),
    "entr": lambda x: -x * mpmath.log(x),
    "xlogy": lambda x, y: x * mpmath.log(y),
    "xlog1py": lambda x, y: x * mpmath.log1p(y),
}


@full
@widths
@pytest.mark.parametrize("mode", [eager, compiled])
@pytest.mark.parametrize("name", COMPOSED)
def test_composed_functions_are_within_their_bound(name, mode, dtype):
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.random(6000), np.exp(-rng.exponential(9, 2000)) / 2]).astype(dtype)
    x = np.concatenate([x * 9, -9 * x, x * 80]) if name == "log_expit" else x
    operands = [rng.normal(size=len(x)).astype(dtype), x][-COMPOSED[name].__code__.co_argcount :]
    result = np.asarray(mode(getattr(special, name), *operands))
    assert ulps(result, true_values(COMPOSED[name], *operands)).max() <= 4


@pytest.mark.parametrize("mode", [eager, pytest.param(compiled, marks=full)])
@pytest.mark.parametrize("name", [*COMPOSED, "gammainc", "gammaincc"])
def test_composed_functions_have_scipys_edge_values(name, mode):
    edges = np.array([-np.inf, -2, -1, 0, 1e-300, 0.5, 1, 3, 1e300, np.inf, np.nan])
    operands = combinations(*[edges] * (1 + (name in OF_TWO)))
    if name.startswith("gammainc"):  # At a = x, the quadrature needs sqrt(a) * eps to be small.
        operands = [x[(operands[0] != 1e300) | (operands[1] != 1e300)] for x in operands]
    if name == "gammaincc":  # Below a + 1 its error is absolute.
        operands = [x[operands[0] != 1e-300] for x in operands]
    expected = getattr(scipy.special, name)(*operands)
    np.testing.assert_allclose(mode(getattr(special, name), *operands), expected, 1e-12, 1e-299)


@pytest.mark.parametrize("n", [2, *[pytest.param(n, marks=full) for n in (3, 4, 10, 40, 100)]])
def test_polygamma_is_within_4_ulp_for_each_order(n):
    rng, count = np.random.default_rng(n), 10 if n == 2 else 200
    x = np.concatenate([np.exp(rng.uniform(-2, 6, count)), rng.uniform(-20, 0, count)])
    truth = true_values(lambda x: truths.polygamma(n, x), x)
    floor = np.where(x < 0, scipy.special.factorial(n) * 2.0 ** (n + 1), 0)
    assert ulps(np.asarray(special.polygamma(n, x)), truth, floor).max() <= 4 * n
    slope = rb.grad(lambda x: special.polygamma(n - 1, x).sum())(x)
    assert (np.asarray(slope) == np.asarray(special.polygamma(n, x))).all()


@pytest.mark.parametrize("count", [12, pytest.param(1500, marks=full)])
def test_the_incomplete_gamma_functions_are_within_their_bound(count):
    rng = np.random.default_rng(0)
    a = 10 ** rng.uniform(-3, 5, count)
    x = np.maximum(
        scipy.special.gammaincinv(a, scipy.special.expit(rng.normal(0, 9, count))), 1e-99
    )
    x = np.minimum(x, 2 * a + 99)
    with mpmath.workdps(40):
        rows = [(mpmath.mpf(a), mpmath.mpf(x)) for a, x in zip(a, x)]
        lower = [
            x**a * mpmath.exp(-x) / mpmath.gamma(a + 1) * mpmath.hyp1f1(1, a + 1, x, maxterms=10**6)
            for a, x in rows
        ]
        lower, upper = np.array([(float(p), float(1 - p)) for p in lower]).T
    assert abs(np.asarray(special.gammainc(a, x)) / lower - 1).max() < 1e-12
    errors = abs(np.asarray(special.gammaincc(a, x)) - upper) / np.where(x < a + 1, 1, upper)
    assert errors.max() < 1e-12


def test_the_incomplete_gamma_function_keeps_digits_at_a_huge_shape():
    x = 1e12 + np.array([-2e6, 0, 3e6])
    np.testing.assert_allclose(special.gammainc(1e12, x), scipy.special.gammainc(1e12, x), 1e-8)


@pytest.mark.parametrize("count", [20, pytest.param(3000, marks=full)])
def test_betaln_does_not_cancel_where_one_operand_is_huge(count):
    a, b = 10 ** np.random.default_rng(0).uniform(-3, [[3], [12]], (2, count))
    truth = true_values(lambda a, b: mpmath.log(mpmath.beta(a, b)), a, b)
    errors = abs(np.asarray(special.betaln(a, b)) - truth) / np.maximum(abs(truth), 1)
    assert errors.max() < 1e-13


@widths
def test_slopes_keep_their_digits_in_the_tails(dtype):
    x = np.array([0.5, 1.9, 2.1, 5.9, 6.1, 30, 1e4], dtype)
    for name, at in ("erfcx", x), ("log_ndtr", -x):
        (slope,) = rb.vjp(getattr(special, name), at)[1](np.ones_like(at))
        truth = true_values(lambda x, f=truths.TRUTHS[name]: mpmath.diff(f, x), at)
        np.testing.assert_allclose(slope, truth.astype(float), 200 * np.finfo(dtype).eps)


@pytest.mark.parametrize("mode", [eager, pytest.param(compiled, marks=full)])
def test_logsumexp_is_scipys_with_infinities_weights_and_empty_axes(mode):
    a = np.array([[1000, 999, -np.inf], [-np.inf] * 3, [np.inf, 1, 2], [np.nan, 0, -1000]])
    b = np.array([0, 2, 0.5])
    for options in {}, {"axis": 1}, {"axis": -1, "b": b, "keepdims": True}, {"axis": (0,)}:
        result = mode(lambda a, options=options: special.logsumexp(a, **options), a)
        np.testing.assert_allclose(result, scipy.special.logsumexp(a, **options), strict=True)
    assert mode(lambda a: special.logsumexp(a, 1), a[:2, :0]).tolist() == [-np.inf] * 2
    slope = mode(rb.grad(special.logsumexp), a[0])
    np.testing.assert_allclose(slope, scipy.special.softmax(a[0]))


def test_the_gradient_of_xlogy_at_a_zero_factor_is_the_logarithm():
    x, y = np.zeros(2), np.array([0.0, 2.0])
    by_x, by_y = rb.grad(lambda x, y: special.xlogy(x, y).sum(), (0, 1))(x, y)
    assert by_x.tolist() == [-np.inf, np.log(2)] and by_y.tolist() == [0, 0]


def test_integers_give_float64_numbers_are_weak_and_bad_operands_are_named():
    assert special.gammaln(edge_values(rb.int8)).dtype == rb.float64
    assert special.xlogy(2, np.ones(2, "float32")).dtype == rb.float32
    with pytest.raises(TypeError, match=r"special\.erfc takes real numbers"):
        special.erfc(1j)
    for n in -1, 1.5, 101:
        with pytest.raises(rb.RabbetError, match=r"\bn\b"):
            special.polygamma(n, 1.0)
