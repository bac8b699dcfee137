"""Cholesky factors and triangular solves of stacks of matrices, by BLAS and LAPACK.

NumPy does not expose the solves, so they are SciPy's. It takes longer to import than Rabbet does,
so that waits for the first call.
"""

import functools
import math
from typing import Any

import numpy as np

from rabbet.base.forks import import_whole
from rabbet.primitives.blas_threads import threads_for

# A stack of small matrices is solved by NumPy's loops, to save a call for each. These are rough
# costs in NumPy's multiply-adds: of a step of `_substitute`, and of one call of BLAS from Python.
_ROW_STEP, _CALL = 2000, 1000


@functools.cache
def _routine(name: str, dtype: np.dtype[Any]) -> Any:
    return import_whole("scipy.linalg").get_blas_funcs(name, dtype=dtype)


def _substitute(a: np.ndarray, x: np.ndarray, upper: bool) -> None:
    """Solve a whole stack in place, a row at a time."""
    rows = a.shape[-1]
    for row in reversed(range(rows)) if upper else range(rows):
        x[..., row, :] /= a[..., row, row, None]
        rest = slice(0, row) if upper else slice(row + 1, rows)
        x[..., rest, :] -= a[..., rest, row, None] * x[..., row, None, :]


def solve_triangular(a: np.ndarray, b: np.ndarray, upper: bool) -> np.ndarray:
    """Only one triangle of each `a` is read. The stacks are equal."""
    if not np.diagonal(a, 0, -2, -1).all():
        raise np.linalg.LinAlgError("Singular matrix, with a zero on its diagonal")
    x = np.array(b, order="C")
    if not x.size:
        return x
    rows, count = a.shape[-1], math.prod(a.shape[:-2])
    if rows * _ROW_STEP + rows * x.size // 2 < count * _CALL:
        _substitute(a, x, upper)
        return x
    with threads_for("scipy.linalg", rows * x.shape[-1], rows * rows * x.shape[-1] // 2):
        for place in np.ndindex(a.shape[:-2]):
            _solve_one(a[place], x[place], upper)
    return x


def _solve_one(a: np.ndarray, x: np.ndarray, upper: bool) -> None:
    """BLAS reads by columns, so it sees a matrix that lies by rows as its transpose."""
    by_columns = abs(a.strides[0]) < abs(a.strides[1])
    seen, lower = a if by_columns else a.T, upper != by_columns
    if x.shape[1] == 1:
        trsv = _routine("trsv", a.dtype)
        trsv(seen, x[:, 0], lower=lower, trans=not by_columns, overwrite_x=True)
    else:  # x^T a^T = b^T
        trsm = _routine("trsm", a.dtype)
        trsm(1, seen, x.T, side=1, lower=lower, trans_a=by_columns, overwrite_b=True)


def cholesky(a: np.ndarray) -> np.ndarray:
    rows = a.shape[-1]
    with threads_for("numpy.linalg", rows**2, rows**3 // 6):
        return np.linalg.cholesky(a)
