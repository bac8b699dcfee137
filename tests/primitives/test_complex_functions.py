"""Complex functions against mpmath and `cmath`, neither of which uses the C library's."""

import cmath
import math

import mpmath
import numpy as np
import pytest
from support.edges import combinations, identical, ulps

import rabbet as rb

IN_CMATH = ["sqrt", "exp", "log", "log10"]
IN_CMATH += [a + f + h for f in ("sin", "cos", "tan") for a in ("", "a") for h in ("", "h")]
OF_ONE = [*IN_CMATH, "expm1", "log1p", "log2"]
# The Array API standard follows C17 in these, and `cmath` may not.
AMENDED = {
    ("acosh", "0.0", "nan"): complex(math.nan, math.pi / 2),
    ("tanh", "0.0", "nan"): complex(0, math.nan),
    ("tan", "nan", "0.0"): complex(math.nan, 0),
}
widths = pytest.mark.parametrize("dtype", ["complex64", "complex128"])
sizes = pytest.mark.parametrize("count", [20, pytest.param(3000, marks=pytest.mark.full)])


def computed(name, *operands):
    return np.asarray(getattr(rb, name)(*map(rb.asarray, operands)))


def true_values(name, *operands, digits=60):
    function = (lambda z: mpmath.log(z, 2)) if name == "log2" else getattr(mpmath, name)
    with mpmath.workdps(digits):
        return np.array([function(*row) for row in zip(*[z.tolist() for z in operands])], object)


def scattered(rng, count, least, most):
    """In every direction, at distances between two powers of ten."""
    return np.exp(2j * np.pi * rng.random(count)) * 10 ** rng.uniform(least, most, count)


def samples(rng, count):
    """Also beside the branch points, the poles, the unit circles about 0 and -1, and the axes."""
    circle = scattered(rng, count, 0, 0) + scattered(rng, count, -12, -1)
    points = rng.choice([1, -1, 1j, -1j, np.pi / 2, np.pi / 2 * 1j, 2j * np.pi], count)
    axes = rng.normal(size=count) * 3 + 1j * scattered(rng, count, -20, -1).imag
    parts = [scattered(rng, count, -9, 1.8), scattered(rng, count, -1, 0.5)]
    parts += [circle - rng.integers(0, 2, count), points + scattered(rng, count, -12, -1)]
    return np.concatenate([*parts, axes * rng.choice([1, 1j], count)])


@sizes
@widths
@pytest.mark.parametrize("name", OF_ONE)
def test_a_function_is_within_4_ulp_of_its_modulus(name, dtype, count):
    z = samples(np.random.default_rng(0), count).astype(dtype)
    assert ulps(computed(name, z), true_values(name, z)).max() <= 4


@pytest.mark.parametrize("count", [4, pytest.param(400, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", OF_ONE)
def test_a_function_is_within_4_ulp_at_every_scale(name, count):
    rng = np.random.default_rng(1)
    x, y = scattered(rng, 2 * count, -300, 300).real.reshape(2, count)
    beside = np.concatenate([1 + 1j * y, x - 1j, rng.uniform(-700, 700, count) + 1j * y])
    z = np.concatenate([x + 1j * y, scattered(rng, count, -300, 308), beside])
    if name.startswith(("exp", "sin", "cos", "tan")):  # whose size is exponential in one part
        z = z[abs(z.real if name[-1] == "h" or "exp" in name else z.imag) < 700]
    assert ulps(computed(name, z), true_values(name, z, digits=700)).max() <= 4


@widths
def test_results_are_right_at_the_ends_of_the_range(dtype):
    info = np.finfo(dtype)
    parts = np.array(
        [0, info.smallest_subnormal, -info.smallest_normal, 1, info.max, -info.max / 2]
    )
    x, y = combinations(parts, parts)
    z = (x + 1j * y).astype(dtype)
    assert ulps(computed("sqrt", z), true_values("sqrt", z)).max() <= 4
    z = np.array([0.2 + 0.8j, 0.3 - 2.4j], dtype) + np.log(info.max)  # where exp(x) overflows
    for name, given in ("exp", z), ("sinh", -z), ("cosh", -z), ("sin", 1j * z), ("cos", 1j * z):
        result, truth = computed(name, given), true_values(name, given)
        for part in "real", "imag":
            assert (
                ulps(getattr(result, part), np.array([getattr(t, part) for t in truth])).max() <= 4
            )
    assert computed("exp", np.array(1000, dtype)) == np.inf


@pytest.mark.parametrize("name", IN_CMATH)
def test_special_values_and_the_sides_of_branch_cuts_are_the_standards(name):
    sizes = np.array([0, 0.5, 1, 2, np.inf])
    parts = np.concatenate([sizes, -sizes, [np.nan]])
    z = np.stack(combinations(parts, parts), axis=1).view(complex).ravel()
    for given, result in zip(z.tolist(), computed(name, z).tolist()):
        try:
            expected = getattr(cmath, name)(given)
        except ValueError:  # where C signals a pole or an invalid operand
            assert not cmath.isfinite(result), given
            continue
        expected = AMENDED.get((name, str(abs(given.real)), str(abs(given.imag))), expected)
        for ours, theirs in (result.real, expected.real), (result.imag, expected.imag):
            if cmath.isfinite(given):
                assert math.copysign(1, ours) == math.copysign(1, theirs), given
            elif cmath.isnan(given):  # C leaves some of these signs open
                ours, theirs = abs(ours), abs(theirs)
            assert ours == pytest.approx(theirs, rel=1e-14, abs=0, nan_ok=True), given


def test_log1p_and_expm1_keep_the_sign_of_a_zero_imaginary_part():
    z = np.array([complex(x, y) for x in (-3, -0.25, 0, 2) for y in (0.0, -0.0)])
    for name in "log1p", "expm1":
        assert (np.signbit(computed(name, z).imag) == np.signbit(z.imag)).all()


@sizes
@widths
def test_a_power_is_within_4_ulp_of_its_modulus(dtype, count):
    rng = np.random.default_rng(2)
    z = samples(rng, count).astype(dtype)
    z = z[z != 1]
    reach = math.log(np.finfo(dtype).max) - 1
    logarithms = rng.uniform(-reach, reach, len(z)) + 1j * scattered(rng, len(z), 0, 5).imag
    whole = np.rint(rng.uniform(-1, 1, len(z)) * np.minimum(reach / abs(np.log(z)), 120))
    for w in scattered(rng, len(z), -3, 0), whole, logarithms / np.log(z):
        w = w.astype(dtype)
        truth = true_values("power", z, w)
        assert ulps(computed("pow", z, w), truth)[abs(truth) < np.finfo(dtype).max].max() <= 4


def test_powers_that_everyone_knows_are_exact():
    z, n = np.array([[1j], [1 + 2j], [-3]]), np.arange(12)
    assert (
        computed("pow", z, n + 0j) == [[base**k for k in range(12)] for (base,) in z.tolist()]
    ).all()
    z, w = np.array([[4, 0.5], [2j, -2], [2, 1000], [16, -0.25], [0, 2.5], [0, 0]]).T
    assert computed("pow", z, w).tolist() == [2, -0.25, 2.0**1000, 0.5, 0, 1]


def test_a_power_takes_the_side_of_the_cut_from_the_sign_of_zero():
    z = np.array([complex(-4, 0.0), complex(-4, -0.0)])
    assert computed("pow", z, np.array(0.5 + 0j)).imag.tolist() == [2, -2]


def test_a_result_does_not_depend_on_the_layout_or_the_length():
    z = scattered(np.random.default_rng(3), 5000, -1, 1).reshape(50, 100)
    whole = computed("atanh", z)
    assert identical(np.asarray(rb.atanh(rb.asarray(z).T[::-1])), whole.T[::-1]).all()
    assert computed("atanh", z[-1, -1]) == whole[-1, -1]
