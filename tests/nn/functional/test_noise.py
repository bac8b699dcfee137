import numpy as np
import pytest
import torch
from support.comparing import assert_near

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn


@pytest.fixture(autouse=True)
def seeded():
    rb.random.seed(0)


def test_hard_gumbel_draws_follow_the_softmax():
    chances = np.array([0.1, 0.0, 0.6, 0.3])
    logits = rb.broadcast_to(rb.log(chances)[:, None], (4, 20_000))
    draws = np.asarray(F.gumbel_softmax(logits, 0.3, True, dim=0))
    assert set(draws.flat) == {0, 1} and (draws.sum(0) == 1).all()
    assert_near(draws.mean(1), chances, 0.015)


def test_a_hard_draw_has_the_gradient_of_the_soft_one_under_jit_and_vmap():
    logits, weights = np.zeros((5, 3)), np.arange(3.0)
    soft = np.asarray(rb.vmap(lambda x: F.gumbel_softmax(x, 0.5))(logits))
    rb.random.seed(0)
    slopes = rb.jit(rb.vmap(rb.grad(lambda x: F.gumbel_softmax(x, 0.5, True) @ weights)))(logits)
    assert len(set(soft[:, 0])) == 5
    assert_near(slopes, soft * (weights - (soft @ weights)[:, None]) / 0.5, 1e-12)


@pytest.mark.parametrize("name", ["AlphaDropout", "FeatureAlphaDropout"])
def test_alpha_dropout_gives_pytorchs_two_values_at_its_rate(name):
    x, layer = np.ones((100, 100, 2), np.float32), getattr(nn, name)(0.3)
    y, expected = np.asarray(layer(x)), getattr(torch.nn, name)(0.3)(torch.tensor(x))
    assert_near(np.unique(y), expected.unique(), 1e-6)
    assert abs((y < 0).mean() - 0.3) < 0.02
    assert (y[..., 0] == y[..., 1]).all() == name.startswith("Feature")
    assert (layer.eval()(x) == x).all() and not getattr(nn, name)(1.0)(x).any()


def test_rrelu_draws_its_slopes_in_training():
    slopes = np.asarray(rb.grad(lambda x: nn.RReLU(0.2, 0.4)(x).sum())(rb.full(5000, -2.0)))
    assert_near(np.quantile(slopes, [0, 0.25, 1]), np.array([0.2, 0.25, 0.4]), 0.005)
    assert_near(nn.RReLU(0.2, 0.4).eval()(rb.asarray([-1.0, 2.0])), np.array([-0.3, 2]))


def test_fractional_pooling_draws_its_windows_for_each_channel():
    x = rb.broadcast_to(rb.arange(49.0).reshape(7, 7), (20, 7, 7))
    y, indices = F.fractional_max_pool2d(x, 2, 4, return_indices=True)
    assert (y == indices).all() and (y[:, 0, 0] == 8).all() and (y[:, -1, -1] == 48).all()
    assert len(np.unique(np.asarray(y), axis=0)) > 1
