"""The references of the error and gamma functions, which fold constants and check kernels."""

import numpy as np
import pytest
from support import oracles, special
from support.edges import ulps

from rabbet.primitives import special_references


@pytest.mark.parametrize("count", [6, pytest.param(600, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", special.TRUTHS)
def test_a_float64_reference_is_within_1_ulp(name, count):
    rng = np.random.default_rng(0)
    ranges = [rng.uniform(*ends, count) for ends in [(0, 1), (-2, 2), (-9, 9), (-40, 40)]]
    x = np.concatenate([*ranges, np.exp(rng.uniform(-690, 690, count))])
    with np.errstate(all="ignore"):
        result = getattr(special_references, name)(x)
    assert ulps(result, oracles.true_values(name, x), oracles.floor(name, x)).max() <= 1
