import numpy as np
import pytest
import torch
from support.attention import Problem
from support.comparing import assert_near
from support.modes import MODES

import rabbet as rb
import rabbet.nn.functional as F

attend = F.scaled_dot_product_attention
PROBLEMS = [
    Problem(5, 7, value_depth=3),
    Problem(6, 4, causal=True, scale=0.7),
    Problem(5, 7, heads=4, mask="bool bls"),
    Problem(5, 7, groups=1, mask="float hs", causal=True),
]


def normal(*shapes, dtype=np.float64):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


@pytest.mark.parametrize("backend", ["interpreter", rb.config.backend])
@pytest.mark.parametrize("problem", PROBLEMS)
def test_eager_values_and_gradients_are_pytorchs(problem, backend, monkeypatch):
    monkeypatch.setattr(rb.config, "backend", backend)
    arrays = problem.arrays()
    assert_near(problem.ours(*arrays), problem.theirs(*arrays))


@pytest.mark.parametrize("mode", MODES)
def test_a_row_with_every_key_masked_gives_zeros(mode):
    ones, v = np.ones((2, 1), np.float32), np.float32([[2], [4]])
    seen = np.array([[True, True], [False, False]])
    assert mode(attend, ones, ones, v, seen).tolist() == [[3], [0]]
    assert mode(attend, ones, ones, v, np.where(seen, 0, -np.inf)).tolist() == [[3], [0]]


def test_a_row_of_huge_finite_penalties_keeps_weights_that_sum_to_one():
    q, k, v = normal((3, 4), (5, 4), (5, 2), dtype=np.float32)
    mask = np.full((3, 5), np.finfo(np.float32).min)
    assert_near(attend(q, k, v, mask), np.tile(v.mean(0), (3, 1)))
    assert_near(rb.grad(lambda v: attend(q, k, v, mask).sum())(v), np.full((5, 2), 3 / 5))


@pytest.mark.parametrize(
    ("shapes", "grouped"),
    [
        (((3, 4), (5, 4), (5, 2)), False),
        (((2, 3, 4), (5, 4), (1, 5, 2)), False),
        (((3, 4), (2, 3, 5, 4), (2, 1, 5, 2)), False),
        (((2, 1, 3, 3, 4), (2, 1, 5, 4), (5, 2)), False),
        (((6, 3, 4), (2, 5, 4), (3, 5, 2)), True),
    ],
)
def test_leading_axes_broadcast_as_in_pytorch(shapes, grouped):
    arrays = normal(*shapes)
    tensors = map(torch.tensor, arrays)
    expected = torch.nn.functional.scaled_dot_product_attention(*tensors, enable_gqa=grouped)
    assert_near(attend(*arrays, enable_gqa=grouped), expected.numpy(), 1e-12)


@pytest.mark.parametrize("sizes", [{"batch": 0}, {"queries": 0}, {"keys": 0}, {"depth": 0}])
def test_an_empty_axis_works(sizes):
    problem = Problem(3, 4)._replace(**sizes)
    q, k, v, g, _ = arrays = problem.arrays()
    out, dq, dk, dv = problem.ours(*arrays)
    assert_near(out, v.sum(-2, keepdims=True) / 4 + np.zeros_like(g))
    assert_near(dv, g.sum(-2, keepdims=True) / 4 + np.zeros_like(v))
    assert_near([dq, dk], [np.zeros_like(q), np.zeros_like(k)])


@pytest.mark.parametrize("dropout", [0.0, 0.4])
def test_gradients_of_three_orders_match_finite_differences(dropout):
    def function(q, k, v, bias):
        rb.random.seed(0)
        return attend(q, k, v, bias, dropout, is_causal=True, enable_gqa=True)

    arrays = normal((4, 3, 2), (2, 4, 2), (2, 4, 3), (3, 4))
    rb.testing.check_grad(function, *arrays, order=3)


def test_vmap_equals_a_loop():
    q, k, v, mask = normal((3, 2, 4, 5), (2, 6, 5), (3, 2, 6, 5), (3, 4, 6))
    step = rb.value_and_grad(lambda q, v, mask: (attend(q, k, v, mask) ** 2).sum(), (0, 1))
    rows = [step(*row) for row in zip(q, v, mask)]
    expected = rb.tree.map(lambda *parts: rb.stack(parts), *rows)
    assert_near(rb.vmap(step)(q, v, mask), expected, 1e-12)


def test_scale_may_be_known_only_at_run_time():
    q, k, v = normal((3, 4), (5, 4), (5, 2))
    function = rb.jit(lambda scale: attend(q, k, v, scale=scale))
    for scale in (0.3, 2.0):
        assert_near(function(scale), attend(q, k, v, scale=scale), 1e-12)


def test_dropout_zeroes_independent_weights_and_scales_the_rest():
    zeros, identity = rb.zeros((4, 200, 1)), rb.eye(200)
    draw = rb.jit(lambda p: attend(zeros, zeros, identity, dropout_p=p) * 200)
    rb.random.seed(0)
    first, second = (np.asarray(draw(0.25)) for _ in range(2))
    assert np.unique(first.round(6)).tolist() == [0, 1.333333]
    dropped = first == 0
    assert abs(dropped.mean() - 0.25) < 0.005
    for other in (second == 0, *[np.roll(dropped, 1, axis) for axis in range(3)]):
        assert abs((dropped & other).mean() - 0.25**2) < 0.003
    assert not draw(1.0).any()
    assert_near(draw(0.0), np.ones_like(first))
    rb.random.seed(0)
    assert_near(attend(zeros, zeros, identity, dropout_p=0.25) * 200, first)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"key": np.ones((2, 4, 5, 7))}, ValueError, "queries have 8 features but keys have 7"),
        ({"value": np.ones((2, 4, 6, 8))}, ValueError, "5 keys but 6 values"),
        ({"key": np.ones((2, 2, 5, 8))}, ValueError, "set enable_gqa"),
        ({"key": np.ones((2, 3, 5, 8)), "enable_gqa": True}, ValueError, "must divide"),
        ({"query": np.ones(8)}, ValueError, "length, features"),
        ({"attn_mask": np.ones((2, 5), bool)}, ValueError, r"\(2, 5\).*\(2, 4, 3, 5\)"),
        ({"attn_mask": np.ones((3, 5), int)}, TypeError, "mask != 0"),
        ({"query": np.ones((2, 4, 3, 8), complex)}, TypeError, "complex128"),
        ({"dropout_p": 1.5}, ValueError, "dropout_p must be from 0 to 1"),
    ],
)
def test_bad_arguments_name_the_cause(change, error, message):
    good = dict(zip(("query", "key", "value"), normal((2, 4, 3, 8), (2, 4, 5, 8), (2, 4, 5, 8))))
    with pytest.raises(error, match=message):
        attend(**good | change)
