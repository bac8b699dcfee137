"""The three ways that array code runs, and comparing what it gives with NumPy's answer."""

import numpy as np

import rabbet as rb


def eager(function, *arrays):
    return function(*map(rb.asarray, arrays))


def compiled(function, *arrays):
    return rb.jit(function)(*map(rb.asarray, arrays))


def folded(function, *arrays):
    return rb.jit(lambda: eager(function, *arrays))()


MODES = [eager, compiled, folded]


def sample(shape, dtype, seed=0):
    """Small numbers of either sign; integers repeat, and floats do not."""
    rng, kind = np.random.default_rng(seed), np.dtype(dtype).kind
    if kind in "biu":
        return np.asarray(rng.integers(-4 * (kind == "i"), 2 if kind == "b" else 5, shape), dtype)
    data = rng.normal(size=shape)
    return np.asarray(data + 1j * rng.normal(size=shape) if kind == "c" else data).astype(dtype)


def assert_matches(actual, expected, name="", ulps=0):
    """The same dtypes, shapes and values, with the signs of zeros if `ulps` is 0."""
    for got, wanted in zip(rb.tree.leaves(actual), rb.tree.leaves(expected), strict=True):
        assert isinstance(got, rb.Array), name
        got, wanted = np.asarray(got), np.asarray(wanted)
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), name
        if not rb.isdtype(got.dtype, ("real floating", "complex floating")):
            np.testing.assert_array_equal(got, wanted, name)
            continue
        tolerance = ulps * rb.finfo(got.dtype).eps
        got, wanted = got.astype(complex), wanted.astype(complex)
        np.testing.assert_allclose(got, wanted, tolerance, tolerance, err_msg=name)
        zeros = (wanted.real == 0) & (ulps == 0)
        assert (np.signbit(got.real) == np.signbit(wanted.real))[zeros].all(), name
