"""Comparing arrays, or trees of them, within a tolerance. `modes.assert_matches` counts ULP."""

import numpy as np

import rabbet as rb


def _pairs(actual, expected):
    leaves = rb.tree.leaves(actual), rb.tree.leaves(expected)
    return [(np.asarray(got), np.asarray(wanted)) for got, wanted in zip(*leaves, strict=True)]


def assert_near(actual, expected, tolerance=2e-5, least=1, name=""):
    """Within `tolerance` of each array's largest finite value, or of `least` if that is more.

    The dtypes may differ, so `expected` can be a wider computation. A NaN is never near.
    """
    for got, wanted in _pairs(actual, expected):
        assert got.shape == wanted.shape, name
        _assert_near(got, wanted, tolerance, least, err_msg=str(name), equal_nan=False)


def _assert_near(got, wanted, tolerance, least, **options):
    got, wanted = got.astype(complex), wanted.astype(complex)
    largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=least)
    np.testing.assert_allclose(got, wanted, 0, tolerance * largest, **options)


def assert_rounded(actual, expected):
    """The same dtypes and shapes. Integers are equal, and floats near the largest's rounding."""
    for got, wanted in _pairs(actual, expected):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if got.dtype.kind in "biu":
            np.testing.assert_array_equal(got, wanted)
        else:
            roundings = 2 if got.itemsize == 2 else 64
            _assert_near(got, wanted, roundings * rb.finfo(got.dtype).eps, 0)


def assert_same(actual, expected, tolerance=1e-9):
    """The same dtypes and shapes, and each element within `tolerance`, relative or absolute."""
    for got, wanted in _pairs(actual, expected):
        assert got.dtype == wanted.dtype
        assert_close(got, wanted, tolerance)


def assert_close(actual, expected, tolerance=1e-9):
    """`assert_same` for one array against NumPy's or against nested lists, of any dtype."""
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=tolerance, atol=tolerance)
