"""Special functions and torch.distributions inside a model, with nothing left to PyTorch."""

import numpy as np
import pytest
import torch
from scipy import special, stats
from support.torch_backend import Applying, assert_as_eager, compiled, leaf, notes
from torch import distributions as T

import rabbet as rb
from rabbet import nn

full = pytest.mark.full
FAMILIES = {
    "Normal": lambda x: T.Independent(T.Normal(x, x), 1),
    "Categorical": lambda x: T.Categorical(logits=x),
    "Beta": lambda x: T.Beta(x, x + 1),
    "Bernoulli": lambda x: T.Bernoulli(logits=x),
    "Gamma": lambda x: T.Gamma(x, 2.0),
    "Dirichlet": T.Dirichlet,
    "StudentT": lambda x: T.StudentT(x + 4),
    "LogNormal": lambda x: T.LogNormal(x, x / 4),
    "Poisson": T.Poisson,
    "Uniform": lambda x: T.Uniform(-x, x),
    "MultivariateNormal": lambda x: T.MultivariateNormal(x, torch.outer(x, x) + torch.eye(3)),
}


@pytest.fixture(autouse=True)
def _checking(monkeypatch):
    """Importing `torch.compile` turns the checks off for the whole process."""
    monkeypatch.setattr(T.Distribution, "_validate_args", True)
    rb.random.seed(0)
    torch.manual_seed(0)


@full
def test_special_functions_have_pytorchs_values_and_gradients():
    def function(x):
        p, s = x.sigmoid(), torch.special
        of_any = torch.lgamma, torch.digamma, torch.erfc, s.erfcx, s.ndtr, s.log_ndtr
        of_chances = torch.erfinv, s.ndtri, s.entr, torch.logit
        pairs = torch.xlogy(x.relu(), p), s.xlog1py(x, p), torch.igamma(p.detach(), 3 * p)
        rest = torch.polygamma(1, p), torch.polygamma(2, p + 1), torch.mvlgamma(p + 1, 2)
        return [f(x) for f in of_any], [f(p) for f in of_chances], pairs, rest

    assert_as_eager(function, leaf(7), tolerance=1e-3)


def test_a_converted_model_has_its_densities_and_checks_its_parameters_as_it_runs():
    model = Applying(lambda x: T.Gamma(x, 2.0).log_prob(x) + T.Normal(0.0, x).icdf(x / 4))
    ours, x = rb.jit(nn.from_torch(model)), np.float32([0.5, 3])
    np.testing.assert_allclose(ours(x), model(torch.tensor(x)), 1e-5)
    with pytest.raises(ValueError, match="a distribution's parameters"):
        ours(-x)


@full
@pytest.mark.parametrize("way", ["back end", "from_torch"])
@pytest.mark.parametrize("name", FAMILIES)
def test_draws_and_their_gradients_have_pytorchs_means(name, way):
    def averages(x):
        p = FAMILIES[name](x)
        y = p.rsample((20_000,)) if p.has_rsample else p.sample((20_000,))
        return 3 * y.float().abs().mean() + p.log_prob(y).mean()

    x = torch.tensor([0.6, 1.0, 2.0], requires_grad=True)
    expected = averages(x)
    if way == "from_torch":
        found = rb.jit(rb.value_and_grad(nn.from_torch(Applying(averages)).forward))(
            x.detach().numpy()
        )
    else:
        T.Distribution._validate_args = False
        with notes() as noted:
            value = compiled(averages, fullgraph=True)(x)
            found = value.item(), torch.autograd.grad(value, x)[0]
        assert not noted
    np.testing.assert_allclose(found[0], expected.item(), 0.05, 0.02)
    np.testing.assert_allclose(found[1], torch.autograd.grad(expected, x)[0], 0.1, 0.03)


def test_a_beta_draws_gradient_is_that_of_its_quantile():
    rng = np.random.default_rng(0)
    a, b = 10 ** rng.uniform(-0.7, 4, (2, 200))
    level, step = rng.uniform(0.02, 0.9, 200), 1e-5 * a
    below, x, above = (special.betaincinv(a + k * step, b, level) for k in (-1, 0, 1))
    found = nn.from_torch(Applying(torch._dirichlet_grad))(x, a, a + b)
    np.testing.assert_allclose(np.asarray(found) * (1 - x), (above - below) / (2 * step), 1e-4)


def test_multinomial_draws_with_and_without_replacement():
    draw = nn.from_torch(Applying(lambda x: (x[0].multinomial(3000, True), x.multinomial(2))))
    many, pairs = map(np.asarray, draw(np.tile(np.float32([1, 0, 3]), (3000, 1))))
    assert (np.sort(pairs) == [0, 2]).all() and 1 not in many
    for x in many, pairs[:, 0]:
        assert stats.binomtest(int((x == 0).sum()), 3000, 0.25).pvalue > 1e-3
    with pytest.raises(ValueError, match="multinomial: the weights"):
        draw(np.float32([[1, -1, 1]]))
