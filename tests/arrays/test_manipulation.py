"""Axes that are easily mistaken: those of PyTorch's transpose, and named sizes."""

import numpy as np
import pytest

import rabbet as rb


@pytest.mark.parametrize("axes", [(0, 1), (-2, -1), (0, -1)])
def test_a_transpose_that_pytorch_would_take_for_a_swap_warns(axes):
    with pytest.warns(rb.RabbetWarning, match="swapaxes"):
        assert rb.ones((2, 3)).transpose(*axes).shape == (2, 3)
    with pytest.raises(rb.ShapeError, match="swapaxes"):
        rb.ones((2, 3, 4)).transpose(*axes)


@pytest.mark.filterwarnings("error")
def test_other_transposes_are_quiet():
    x = rb.ones((2, 3))
    assert x.transpose(-1, -2).shape == (3, 2)
    assert x.transpose((0, 1)).shape == np.transpose(x, (0, 1)).shape == (2, 3)


def for_any_length(function):
    return rb.jit(function).compile(rb.Spec(("n", 1), rb.int64))


def test_squeeze_refuses_a_named_size_of_one_that_it_was_compiled_to_keep():
    squeezed = for_any_length(rb.squeeze)
    assert squeezed(np.ones((3, 1), int)).shape == (3,)
    with pytest.raises(rb.ShapeError, match="Name the axes"):
        squeezed(np.ones((1, 1), int))


def test_squeeze_removes_a_named_size_that_is_at_most_one():
    first = for_any_length(lambda x: x[:1].squeeze())
    assert first(np.array([[7], [8]])).tolist() == 7
    with pytest.raises(rb.ShapeError):
        first(np.ones((0, 1), int))


def pairs(xp, x):
    n, v = x.shape[0], x[:, 0]
    return [
        (xp.arange(1, n), v[1:]),
        (xp.arange(n - 2), v[1:-1]),
        (xp.arange(n - 1, 0, -1), v[:0:-1]),
        (xp.arange(n // 2), v[1::2]),
        (xp.arange(3, n, 2), v[3::2]),
        (v[1:][1:], v[2:]),
        (v[-2:], v[:2]),
        (xp.diff(xp.diff(v)), v[:-2]),
        (xp.concat([v[:2], v[2:5], v[5:]]), v),
        ((x * v).diagonal(1), v[1:]),
    ]


def test_named_sizes_that_are_equal_are_known_to_be():
    stacked = for_any_length(lambda x: [rb.stack(pair) for pair in pairs(rb, x)])
    for n in range(8):
        x = np.arange(n)[:, None] ** 2
        assert [y.tolist() for y in stacked(x)] == [np.stack(p).tolist() for p in pairs(np, x)]


@pytest.mark.parametrize("dot", [rb.matmul, rb.vecdot])
def test_a_size_that_is_clamped_contracts_with_one_that_is_not(dot):
    def both(x):
        twos, rest = rb.full(x.shape[0] - 1, 2), x[1:, 0]
        return [dot(twos, rest), dot(rest, twos)]

    products = for_any_length(both)
    for n in (1, 2, 5):
        assert products(np.arange(n)[:, None]) == [n * (n - 1)] * 2


def test_a_size_that_is_clamped_broadcasts_with_one_that_is_not():
    product = for_any_length(lambda x: rb.full((x.shape[0] - 1, 1), 2) * x[1:])
    assert product(np.arange(3)[:, None]).tolist() == [[2], [4]]
