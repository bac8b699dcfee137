"""The error bounds of sums and products that docs/accuracy.md gives."""

import numpy as np
import pytest
from support.edges import widened
from support.modes import compiled, eager

import rabbet as rb
from rabbet.base import dtypes

every_mode = pytest.mark.parametrize("mode", [eager, compiled])
every_float = pytest.mark.parametrize("dtype", [rb.float16, rb.bfloat16, rb.float32, rb.float64])


def roundoff(dtype):
    return float(rb.finfo(dtype).eps) / 2


def assert_within(result, truth, magnitudes, terms):
    """`terms` roundings as the sum is made, and one more into a half type."""
    result = np.asarray(result)
    bound = terms * roundoff(dtypes.accumulator(result.dtype)) * magnitudes
    if result.dtype in dtypes.HALF:
        bound += roundoff(result.dtype) * abs(truth) + rb.finfo(result.dtype).smallest_normal
    assert (abs(widened(result) - truth) <= bound).all()


def terms_of(shape, dtype):
    """Of one sign, so that roundings do not cancel."""
    return np.random.default_rng(0).uniform(0, 0.1, shape).astype(dtype)


@every_mode
@every_float
def test_sums_along_any_axes_are_within_their_bound(mode, dtype):
    x, axes = terms_of((37, 5, 70), dtype), [0, 1, 2, (0, 2), None]
    results = mode(lambda x: [x.sum(axis) for axis in axes], x)
    for axis, result in zip(axes, results):
        truth = widened(x).sum(axis)
        assert_within(result, truth, truth, x.size // truth.size)


@every_mode
@pytest.mark.parametrize("shape", [(2**21, 1), (2**20, 3), (2**16, 40)], ids=str)
def test_the_error_of_a_long_float32_sum_stops_growing(mode, shape):
    x = np.full(shape, 0.1, np.float32)
    down, whole = mode(lambda x: (x.sum(0), x.sum()), x)
    for result, count in [(down, len(x)), (whole, x.size)]:
        truth = count * float(x[0, 0])
        assert_within(result, truth, truth, 4096)


@every_mode
@every_float
def test_running_sums_are_within_their_bound(mode, dtype):
    x = terms_of((3, 700), dtype)
    truth = widened(x).cumsum(1)
    assert_within(mode(lambda x: x.cumsum(1), x), truth, truth, np.arange(1, 701))


@every_mode
@every_float
def test_matmuls_are_within_their_bound(mode, dtype):
    a, b = terms_of((13, 300), dtype), terms_of((300, 35), dtype)
    truth = widened(a) @ widened(b)
    whole, column = mode(lambda a, b: (a @ b, a @ b[:, 0]), a, b)
    assert_within(whole, truth, truth, 300)
    assert_within(column, truth[:, 0], truth[:, 0], 300)
