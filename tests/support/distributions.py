"""A batch of two of each distribution: its class, its parameters, and SciPy's form of one."""

import numpy as np
from scipy import special, stats

from rabbet import distributions as D

_ROOTS = np.tril(np.random.default_rng(0).normal(size=(2, 3, 3)), -1) + np.diag([1, 2, 0.5])
COVARIANCE = _ROOTS @ _ROOTS.mT
_MEANS = [[0.0, 1, 2], [-1, 0, 3]]
_WEIGHTS = [[0.5, 2, 1], [3, 1.5, 7]]


def _categorical(chances):
    return stats.rv_discrete(values=(range(3), chances / chances.sum()))


FAMILIES = {
    "Normal": (D.Normal, {"loc": [0.5, -2], "scale": [1.5, 0.3]}, stats.norm),
    "LogNormal": (
        D.LogNormal,
        {"loc": [0.5, -2], "scale": [1.5, 0.3]},
        lambda loc, scale: stats.lognorm(scale, scale=np.exp(loc)),
    ),
    "Uniform": (
        D.Uniform,
        {"low": [-0.5, -2], "high": [1.5, 3]},
        lambda low, high: stats.uniform(low, high - low),
    ),
    "Gamma": (
        D.Gamma,
        {"concentration": [0.6, 9], "rate": [2, 0.5]},
        lambda a, rate: stats.gamma(a, scale=1 / rate),
    ),
    "Beta": (D.Beta, {"concentration1": [0.6, 4], "concentration0": [70, 1.5]}, stats.beta),
    "Dirichlet": (D.Dirichlet, {"concentration": _WEIGHTS}, stats.dirichlet),
    "StudentT": (D.StudentT, {"df": [2.5, 12], "loc": [1, -1.0], "scale": [2, 0.5]}, stats.t),
    "Poisson": (D.Poisson, {"rate": [0.7, 31]}, stats.poisson),
    "Bernoulli": (D.Bernoulli, {"probs": [0.2, 0.9]}, stats.bernoulli),
    "Bernoulli-logits": (
        D.Bernoulli,
        {"logits": [-1.5, 0]},
        lambda x: stats.bernoulli(special.expit(x)),
    ),
    "Categorical": (D.Categorical, {"probs": _WEIGHTS}, _categorical),
    "Categorical-logits": (D.Categorical, {"logits": _MEANS}, lambda x: _categorical(np.exp(x))),
    **{
        f"MultivariateNormal{suffix}": (
            D.MultivariateNormal,
            {"loc": _MEANS, key: matrices},
            lambda loc, matrix, form=form: stats.multivariate_normal(loc, form(matrix)),
        )
        for suffix, key, matrices, form in [
            ("", "covariance_matrix", COVARIANCE, np.asarray),
            ("-precision", "precision_matrix", COVARIANCE, np.linalg.inv),
            ("-factor", "scale_tril", _ROOTS, lambda root: root @ root.T),
        ]
    },
}


def parameters(name, dtype="float64"):
    return {key: np.array(x, dtype) for key, x in FAMILIES[name][1].items()}


def made(name, dtype="float64"):
    return FAMILIES[name][0](**parameters(name, dtype))
