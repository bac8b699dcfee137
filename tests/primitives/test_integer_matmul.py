"""Large eager products of integers go through floats only where that changes nothing."""

import numpy as np
import pytest

import rabbet as rb


@pytest.mark.parametrize(
    ("dtype", "bits"), [("int8", 7), ("uint8", 8), ("int32", 20), ("int64", 23), ("int64", 27)]
)
def test_they_are_numpys_and_wrap_as_it_does(dtype, bits):
    rng = np.random.default_rng(bits)
    a, b = rng.integers(2 ** (bits - 1), 2**bits, (2, 2, 64, 64)).astype(dtype)
    np.testing.assert_array_equal(rb.asarray(-a) @ rb.asarray(b), -a @ b, strict=True)
