"""The routines of BLAS and LAPACK that NumPy does not expose, on stacks of matrices.

They are SciPy's. It takes longer to import than Rabbet does, so that waits for the first call.
"""

import math
from typing import Any

import numpy as np

from rabbet.base.forks import import_whole

# A stack of small matrices is solved by NumPy's loops, to save a call for each. These are rough
# costs in NumPy's multiply-adds: of a step of `_substitute`, and of one call of BLAS from Python.
_ROW_STEP, _CALL = 2000, 1000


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
    trsm = _routine("trsm", a.dtype)
    for place in np.ndindex(a.shape[:-2]):
        # BLAS reads by columns, and so sees x^T, which solves x^T a^T = b^T where it lies.
        matrix = a[place]
        by_columns = matrix.flags.f_contiguous
        seen = matrix if by_columns else matrix.T
        lower = upper != by_columns
        trsm(1, seen, x[place].T, side=1, lower=lower, trans_a=by_columns, overwrite_b=True)
    return x
