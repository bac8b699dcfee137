"""Values and gradients against torch.distributions."""

import numpy as np
import pytest
import torch
from support.comparing import assert_close
from support.distributions import FAMILIES, made, parameters

import rabbet as rb
from rabbet import distributions as D

PAIRS = [(name, name) for name in FAMILIES if name != "StudentT"]
PAIRS += [(name, "Normal") for name in ("Beta", "Gamma", "Uniform")]
PAIRS += [("Beta", "Uniform"), ("Categorical", "Categorical-logits")]


def built(library, name, given):
    return getattr(library, name.partition("-")[0])(**given)


def assert_as_in_pytorch(function, *given):
    """`function(library, *given)` has the same value, and the same gradient where it is finite."""
    tensors = rb.tree.map(lambda x: torch.tensor(x.copy(), requires_grad=True), given)
    theirs = function(torch.distributions, *tensors)
    ours, pull = rb.vjp(lambda *given: function(D, *given), *given)
    assert_close(ours, theirs.detach().numpy())
    finite = theirs.isfinite()
    slopes = torch.autograd.grad(
        theirs, rb.tree.leaves(tensors), finite.double(), materialize_grads=True
    )
    found = rb.tree.leaves(pull(finite.double().numpy()))
    for one, other in zip(found, slopes, strict=True):
        # Its trigamma has eight digits. It has gradients above a triangular factor's diagonal.
        unread = (np.asarray(one) == 0) & (one.ndim == 3)
        assert_close(one, np.where(unread, 0, other.numpy()), 1e-7)


@pytest.mark.parametrize("name", FAMILIES)
def test_densities_and_entropies_have_pytorchs_values_and_gradients(name):
    rb.random.seed(0)
    x = np.array(made(name).sample((3,)))

    def total(library, given):
        p = built(library, name, given)
        density = p.log_prob(x if library is D else torch.tensor(x))
        return density if name == "Poisson" else density + 3 * p.entropy()

    assert_as_in_pytorch(total, parameters(name))
    if name != "Uniform":
        tensors = rb.tree.map(torch.tensor, parameters(name))
        assert_close(made(name).mode, built(torch.distributions, name, tensors).mode.numpy())


@pytest.mark.parametrize(("p", "q"), PAIRS)
def test_divergences_have_pytorchs_values_and_gradients(p, q):
    def divergence(library, first, second):
        return library.kl_divergence(built(library, p, first), built(library, q, second))

    assert_as_in_pytorch(divergence, parameters(p), {k: x[::-1] for k, x in parameters(q).items()})


def test_the_batches_of_multivariate_normals_broadcast():
    def total(library, loc, covariance):
        p = library.MultivariateNormal(loc[:, None], covariance[0])
        q = library.MultivariateNormal(loc[0], covariance)
        moments = (p.precision_matrix + q.covariance_matrix + p.scale_tril).sum((-2, -1))
        return library.kl_divergence(p, q) + p.log_prob(loc) + p.entropy() + moments

    assert_as_in_pytorch(total, *parameters("MultivariateNormal").values())


def test_independent_divergences_are_sums():
    def divergence(library, a, b):
        p, q = (library.Independent(library.Normal(x, x), 1) for x in (a, b))
        return library.kl_divergence(p, q)

    assert_as_in_pytorch(divergence, np.array([[1.0, 2], [3, 4]]), np.array([2.0, 0.5]))
