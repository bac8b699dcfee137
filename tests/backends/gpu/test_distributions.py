"""On a device, eager calls give what the CPU gives, and NumPy's arrays and numbers follow."""

import numpy as np
import pytest
from support.distributions import FAMILIES, parameters

import rabbet as rb
from rabbet import distributions as D

pytestmark = pytest.mark.full


def assert_as_on_the_cpu(results, device):
    rb.random.seed(0)
    expected = results("cpu")
    rb.random.seed(0)
    for found, wanted in zip(results(device), expected, strict=True):
        assert found.device != "cpu"
        np.testing.assert_allclose(np.asarray(found), np.asarray(wanted), 1e-9)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_works_where_its_first_parameter_is(name, device):
    def results(device):
        first, *_ = given = parameters(name)
        d = FAMILIES[name][0](**given | {first: rb.asarray(given[first], device=device)})
        draw = d.sample()
        modes = [] if name == "Uniform" else [d.mode]
        return draw, d.log_prob(np.asarray(draw)), d.entropy(), *modes

    assert_as_on_the_cpu(results, device)


def test_a_prior_of_python_numbers_follows(device):
    def results(device):
        x = rb.asarray([0.5, 2.0], device=device)
        return D.kl_divergence(D.Normal(x, 2), D.Normal(0, 1)), D.Gamma(2, 1).log_prob(x)

    assert_as_on_the_cpu(results, device)
