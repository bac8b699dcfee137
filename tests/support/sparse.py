"""Sparse matrices for tests, as SciPy's and as ours."""

import numpy as np
import scipy.sparse
from support.modes import sample

from rabbet import sparse

FORMATS = ("csr", "csc", "coo")


def scipys(form, shape=(7, 5), count=12, dtype="float64", seed=0):
    """With duplicates, unsorted indices and empty lines. Its values are small whole numbers."""
    rng = np.random.default_rng(seed)
    row, col = (rng.integers(0, max(1, size - 1), count).astype(np.int32) for size in shape)
    row[: count // 4], col[: count // 4] = row[count - count // 4 :], col[count - count // 4 :]
    row[row == 1] = 0
    data = whole((count,), dtype, seed)
    if form == "coo":
        return scipy.sparse.coo_array((data, (row, col)), shape)
    axis = form == "csc"
    major, minor = (col, row) if axis else (row, col)
    order = np.argsort(major, stable=True)
    pointers = np.searchsorted(major[order], np.arange(shape[axis] + 1)).astype(np.int32)
    return getattr(scipy.sparse, f"{form}_array")((data[order], minor[order], pointers), shape)


def whole(shape, dtype="float64", seed=1):
    """Numbers whose sums of products are exact in any order."""
    kind = np.dtype(dtype).kind
    if kind in "biu":
        return sample(shape, dtype, seed)
    real, imaginary = (sample(shape, "int8", seed + n) for n in (0, 1))
    return (real + 1j * imaginary if kind == "c" else real).astype(dtype)


def ours(matrix):
    return getattr(sparse, f"{matrix.format}_array")(matrix)


def dense(x):
    return np.asarray(x.toarray() if hasattr(x, "toarray") else x)


def assert_same(actual, expected):
    assert sparse.issparse(actual) == scipy.sparse.issparse(expected)
    np.testing.assert_array_equal(dense(actual), dense(expected), strict=True)
