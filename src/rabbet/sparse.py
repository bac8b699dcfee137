"""Sparse matrices, as SciPy's `sparse` has them, that work under `jit`, `grad` and `vmap`."""

from rabbet.arrays.sparse.formats import (
    coo_array,
    csc_array,
    csr_array,
    eye_array,
    issparse,
    sampled_matmul,
)

__all__ = ["coo_array", "csc_array", "csr_array", "eye_array", "issparse", "sampled_matmul"]
