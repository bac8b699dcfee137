"""Probability distributions, with PyTorch's names and parameters."""

from rabbet.distributions.base import Distribution
from rabbet.distributions.discrete import Bernoulli, Categorical, Poisson
from rabbet.distributions.divergences import kl_divergence, register_kl
from rabbet.distributions.gamma import Beta, Dirichlet, Gamma, StudentT
from rabbet.distributions.independent import Independent
from rabbet.distributions.multivariate_normal import MultivariateNormal
from rabbet.distributions.normal import LogNormal, Normal
from rabbet.distributions.uniform import Uniform

__all__ = [
    "Bernoulli",
    "Beta",
    "Categorical",
    "Dirichlet",
    "Distribution",
    "Gamma",
    "Independent",
    "LogNormal",
    "MultivariateNormal",
    "Normal",
    "Poisson",
    "StudentT",
    "Uniform",
    "kl_divergence",
    "register_kl",
]
