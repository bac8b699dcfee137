"""The vector math, away from the edge values that the sweep covers."""

import math

import mpmath
import numpy as np
import pytest
from support import oracles, registers, special, sweep_elementwise
from support.edges import DTYPES, identical, ulps

from rabbet.backends.cpu.runtime import native
from rabbet.backends.cpu.target import TARGETS, host_targets
from rabbet.base import dtypes
from rabbet.base.dtypes import bfloat16, float16, float32, float64
from rabbet.graph.nodes import PRIMITIVES
from rabbet.kernels import scalars

FUNCTIONS = sorted(
    name
    for name in scalars.RULES.keys() - oracles.EXACT
    if float32 in PRIMITIVES[name].accepted and PRIMITIVES[name].result is None
)
WIDEST = host_targets()[0]
both_widths = pytest.mark.parametrize("dtype", [float32, float64], ids=str)
sizes = pytest.mark.parametrize("count", [2000, pytest.param(200_000, marks=pytest.mark.full)])


def computed(name, *arrays, target=WIDEST, **options):
    return registers.computed(name, *arrays, target=target, **options)


def samples(rng, dtype, count):
    """Random bits, and as many each of three ranges in which functions do something."""
    bits = rng.integers(0, 256, count * dtype.itemsize, np.uint8).view(dtype)
    reach = math.log(np.finfo(dtype).max) * 1.2
    ranges = [rng.uniform(-2, 2, count), rng.uniform(-reach, reach, count)]
    ranges.append(rng.normal(size=count) * np.exp(rng.normal(size=count) * 4))
    return np.concatenate([bits, *[x.astype(dtype) for x in ranges]])


def worst(name, *operands):
    truth = oracles.true_values(name, *operands)
    return ulps(computed(name, *operands), truth, floor=oracles.floor(name, operands[0])).max()


@sizes
@both_widths
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_is_within_4_ulp(name, dtype, count):
    rng = np.random.default_rng(0)
    count //= 200 if name in special.TRUTHS else 8 if name == "erf" else 1  # for slow oracles
    assert worst(name, *[samples(rng, dtype, count) for _ in range(oracles.arity(name))]) <= 4


@pytest.mark.parametrize("name", sorted({*FUNCTIONS} - {*special.TRUTHS}))
def test_the_oracle_for_systems_without_a_wide_float_tells_right_from_wrong(name):
    rng = np.random.default_rng(4)
    operands = [samples(rng, np.dtype(float), 20) for _ in range(oracles.arity(name))]
    with np.errstate(all="ignore"):
        truth, result = oracles.by_mpmath(name, *operands), computed(name, *operands)
        wrong = result + 9 * np.spacing(result)
    assert ulps(result, truth, oracles.floor(name, operands[0])).max() <= 4
    assert ulps(wrong, truth)[np.isfinite(result) & (abs(result) >= 0.5)].min() > 4


@pytest.mark.full
@pytest.mark.parametrize("dtype", [float16, bfloat16], ids=str)
@pytest.mark.parametrize("name", [name for name in FUNCTIONS if oracles.arity(name) == 1])
def test_a_function_of_every_half_precision_number_is_within_1_ulp(name, dtype):
    assert worst(name, np.arange(2**16, dtype=np.uint16).view(dtype)) <= 1


@sizes
@both_widths
def test_a_power_near_overflow_or_underflow_is_within_4_ulp(dtype, count):
    rng = np.random.default_rng(1)
    x = np.concatenate([rng.uniform(0.5, 2, count), 1 + rng.normal(size=count) * 1e-4]).astype(
        dtype
    )
    x = x[x != 1]
    y = rng.uniform(-1.1, 1.1, len(x)) * math.log(np.finfo(dtype).max) / np.log(x)
    assert worst("power", x, y.astype(dtype)) <= 4


def _nearest_to_a_quarter_turn(exponent, digits):
    """The m * 2**exponent, with m below 2**digits, that the continued fraction of pi points to."""
    rest, earlier, m = mpmath.frac(mpmath.ldexp(2, exponent) / mpmath.pi), 0, 1
    while (following := int(1 / rest) * m + earlier) < 2**digits:
        rest, earlier, m = mpmath.frac(1 / rest), m, following
    return math.ldexp(m, exponent)


@both_widths
def test_circular_functions_are_within_4_ulp_next_to_their_zeros_at_every_exponent(dtype):
    digits, top = np.finfo(dtype).nmant + 1, np.finfo(dtype).maxexp
    with mpmath.workprec(1300):
        xs = [_nearest_to_a_quarter_turn(e, digits) for e in range(1 - digits, top - digits + 1)]
    for name in ("sin", "cos", "tan"):
        truth = oracles.by_mpmath(name, np.array(xs))
        assert ulps(computed(name, np.array(xs, dtype)), truth).max() <= 4


@both_widths
def test_small_whole_powers_and_their_logarithms_are_exact(dtype):
    x, y = (grid.ravel() for grid in np.meshgrid(np.arange(-15, 16), np.arange(7)))
    assert (computed("power", x.astype(dtype), y.astype(dtype)) == x**y).all()
    n = np.arange(11, dtype=dtype)
    assert (computed("log10", (10 ** np.arange(11)).astype(dtype)) == n).all()
    assert (computed("log2", np.ldexp(dtype.type(1), np.arange(11))) == n).all()


@both_widths
@pytest.mark.parametrize(
    ("name", "x", "y"),
    [
        *[("exp", 0, 1), ("cos", 0, 1), ("cosh", 0, 1), ("sigmoid", 0, 0.5), ("sigmoid", 50, 1)],
        *[("sin", math.pi / 2, 1), ("cos", math.pi, -1), ("tanh", 25, 1), ("erf", 7, 1)],
    ],
)
def test_values_that_everyone_knows_are_exact(name, x, y, dtype):
    assert computed(name, np.array([x], dtype))[0] == y


@both_widths
@pytest.mark.parametrize("name", ["sin", "cos", "tanh", "erf", "sigmoid"])
def test_a_bounded_function_never_passes_one(name, dtype):
    near_peaks = np.arange(5)[:, None] * math.pi / 2 + np.linspace(-1e-3, 1e-3, 20001)
    x = np.concatenate([near_peaks.ravel(), np.linspace(3, 40, 50001)]).astype(dtype)
    assert abs(computed(name, x)).max() == 1


@sizes
@both_widths
@pytest.mark.parametrize("name", ["remainder", "floor_divide"])
def test_floored_division_is_numpys_bit_for_bit(name, dtype, count):
    rng = np.random.default_rng(2)
    x, y = samples(rng, dtype, count), rng.permutation(samples(rng, dtype, count))
    with np.errstate(all="ignore"):
        assert identical(computed(name, x, y), getattr(np, name)(x, y)).all()


@pytest.mark.parametrize("half", [float16, bfloat16], ids=str)
@pytest.mark.parametrize("source", [float64, dtypes.int32, dtypes.int64, dtypes.uint64], ids=str)
def test_a_number_beside_a_tie_rounds_once_into_a_half_type(source, half):
    with np.errstate(invalid="ignore"):
        values = np.arange(2**15, dtype=np.uint16).view(half).astype(float64)
    values = values[values < (math.inf if source == float64 else np.iinfo(source).max)]
    values = values if source == float64 else values[values >= 2**13]
    ties = ((values[:-1] + values[1:]) / 2).astype(source)
    step = np.spacing(ties) if source == float64 else source.type(1)
    for x, expected in [(ties - step, values[:-1]), (ties + step, values[1:])]:
        for sign in (1,) if source == dtypes.uint64 else (1, -1):
            assert (computed("cast", x * sign, result=half).astype(float) == expected * sign).all()
            assert (dtypes.convert(x * sign, half).astype(float) == expected * sign).all()


@pytest.mark.parametrize("name", ["exp", "log", "power", "cos", "remainder"])
def test_every_target_and_lane_count_gives_the_same_bits(name):
    rng = np.random.default_rng(3)
    operands = [samples(rng, float32, 500) for _ in range(oracles.arity(name))]
    expected = computed(name, *operands)
    for target, lanes in [(WIDEST, 1), (WIDEST, 4), (host_targets()[-1], None)]:
        assert identical(computed(name, *operands, target=target, lanes=lanes), expected).all()


def _cases_with_kernels(dtype):
    return [
        (case, tuple(x.dtype for x in case.operands), case.expected.dtype)
        for case in sweep_elementwise.cases(dtype)
        if case.expected.dtype not in dtypes.COMPLEX
    ]


@pytest.mark.full
@pytest.mark.parametrize("dtype", [d for d in DTYPES if d not in dtypes.COMPLEX], ids=str)
def test_the_one_lane_form_gives_numpys_result_at_every_edge(dtype):
    for case, _, result in _cases_with_kernels(dtype):
        assert not case.fault(computed(case.name, *case.operands, lanes=1, result=result))


@pytest.mark.full
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [d for d in DTYPES if d not in dtypes.COMPLEX], ids=str)
def test_no_kernel_calls_a_library_on_any_target(dtype, target):
    for case, operands, result in _cases_with_kernels(dtype):
        text = registers.module_text(case.name, operands, result, target)
        words = native.assemble(text, TARGETS[target], readable=True).split()
        assert {"call", "callq", "bl"}.isdisjoint(words), case.name
