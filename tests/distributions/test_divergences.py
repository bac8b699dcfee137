"""Finding a divergence's rule, and the rules that PyTorch cannot confirm."""

import numpy as np
import pytest
from scipy import stats
from support.comparing import assert_close

import rabbet as rb
from rabbet import distributions as D


class Exponential(D.Distribution):
    def __init__(self, rate):
        super().__init__(rate.shape)
        self.rate = rate


def test_a_users_distribution_has_its_own_rule_and_passes_through_jit():
    class Slower(Exponential):
        pass

    p, q = Slower(rb.asarray([1.0, 2])), Exponential(rb.asarray([3.0, 2]))
    with pytest.raises(NotImplementedError, match="no rule for Slower and Exponential"):
        D.kl_divergence(p, q)
    D.register_kl(Exponential, Exponential)(
        lambda p, q: rb.log(p.rate / q.rate) + q.rate / p.rate - 1
    )
    assert_close(rb.jit(D.kl_divergence)(p, q), [2 - np.log(3), 0])
    D.register_kl(Slower, Exponential)(lambda p, q: p.rate)
    assert D.kl_divergence(p, q).tolist() == [1, 2]


def test_a_log_normals_divergence_from_a_normal_is_the_integral():
    p, q = stats.lognorm(0.5), stats.norm(1, 2)
    expected = -p.entropy() + np.log(2 * np.sqrt(2 * np.pi)) + (p.var() + (p.mean() - 1) ** 2) / 8
    assert_close(D.kl_divergence(D.LogNormal(0, 0.5), D.Normal(q.mean(), q.std())), expected)


def test_an_outcome_that_only_q_rules_out_makes_it_infinite():
    p, q = D.Categorical(logits=[0, -2000.0]), D.Categorical([1, 0])
    assert D.kl_divergence(p, q) == np.inf and D.kl_divergence(q, p) == 0
    assert D.kl_divergence(D.Poisson([0, 1]), D.Poisson([2, 0])).tolist() == [2, np.inf]


def test_shapes_that_would_broadcast_by_accident_are_refused():
    with pytest.raises(ValueError, match="1 categories, and q has 2"):
        D.kl_divergence(D.Categorical([1]), D.Categorical([1, 1]))
    with pytest.raises(ValueError, match="events have the shapes"):
        D.kl_divergence(D.Dirichlet([1]), D.Dirichlet([1, 1]))
    with pytest.raises(TypeError, match="subclasses of Distribution"):
        D.register_kl(D.Normal, float)
