"""A program with named sizes treats the smallest of them as eager code does."""

import numpy as np
import pytest
from support.comparing import assert_near

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn

WEIGHT = rb.ones((2, 2, 3))
WINDOWS = {
    "conv": lambda x: F.conv1d(x, WEIGHT),
    "pool": lambda x: F.max_pool1d(x, 3).sum(),
    "transposed": lambda x: F.conv_transpose1d(x, WEIGHT, padding=2),
    "gradient": rb.grad(lambda x: F.conv1d(x, WEIGHT).sum()),
}


@pytest.mark.parametrize("function", WINDOWS.values(), ids=WINDOWS)
def test_an_image_that_is_too_small_for_a_window_raises(function):
    compiled = rb.jit(function).compile(rb.Spec((1, 2, "width"), rb.float64))
    for width in (0, 1, 2):
        with pytest.raises(ValueError, match=rf"width = {width}, a window that covers \(3,\)"):
            compiled(np.ones((1, 2, width)))
    assert_near(compiled(np.ones((1, 2, 3))), function(rb.ones((1, 2, 3))))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: rb.cumulative_sum(rb.ones(x.shape[0] - 5)).sum(),
        lambda x: rb.scan(lambda c, _: (c + 2, None), -1, length=x.shape[0] - 5)[0],
    ],
)
def test_a_size_that_comes_out_negative_raises(function):
    compiled = rb.jit(function).compile(rb.Spec(("n",), rb.float64))
    with pytest.raises(ValueError, match="with n = 1, the size n - 5 is -4"):
        compiled(np.ones(1))
    assert compiled(np.ones(7)) == 3


def test_batch_norm_learns_nothing_from_no_rows_and_refuses_one():
    norm = nn.BatchNorm1d(2)
    compiled = rb.jit(norm).compile(rb.Spec(("n", 2), rb.float32))
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    compiled(x[:0])
    with pytest.raises(ValueError, match="one value for each channel"):
        compiled(x[:1])
    compiled(x)
    assert_near((norm.running_mean, norm.running_var), (np.array([0.2, 0.3]), np.full(2, 1.3)))
