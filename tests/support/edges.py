"""The values at which arithmetic goes wrong, and how far a result is from the truth."""

import itertools
import math

import ml_dtypes
import numpy as np

from rabbet.base import dtypes

DTYPES = sorted(dtypes.ALL, key=lambda dtype: (dtypes.kind_rank(dtype), dtype.itemsize, dtype.name))


def _integers(dtype):
    info, width = np.iinfo(dtype), 8 * dtype.itemsize
    sizes = [0, 1, 2, 3, 7, 33, 100, width - 1, width, 2**11 + 1, 65520]
    # Just past a tie of bfloat16, float32 or float64, where rounding twice goes wrong.
    sizes += [2**24 + 2**16 + 1, 2**53 + 1, 2**60 + 2**52 + 1, 2**60 + 2**36 + 1]
    numbers = {info.min, info.min + 1, info.max // 2 + 1, info.max - 1, info.max}
    numbers |= {n for size in sizes for n in (size, -size) if info.min <= n <= info.max}
    return np.array(sorted(numbers), dtype)


def _floats(dtype, few=False):
    info = ml_dtypes.finfo(dtype)
    least, normal, largest = map(float, (info.smallest_subnormal, info.smallest_normal, info.max))
    sizes = [0, least, 0.2, 1, 2.5, largest, math.inf]
    if not few:
        sizes += [normal - least, normal, 0.5, 1 - float(info.epsneg), 1 + float(info.eps), 2, 3]
        sizes += [math.pi / 2, 41, math.log(largest), -math.log(least), 255.5, 65520, 2**31, 2**63]
        sizes += [2**64, 2**info.nmant + 1, 1 + 2**-11 + 2**-30, 1 + 2**-8 + 2**-30]
    with np.errstate(over="ignore"):
        sizes = np.unique(np.array(sizes, np.float64).astype(dtype).astype(np.float64))
    return np.concatenate([sizes, -sizes, [np.nan]]).astype(dtype)


def edge_values(dtype):
    """Limits, subnormals, signed zeros, infinities, NaN, ties, and where functions overflow."""
    if dtype == dtypes.bool_:
        return np.array([False, True])
    if dtype in dtypes.INTEGER:
        return _integers(dtype)
    if dtype in dtypes.FLOAT:
        return _floats(dtype)
    parts = _floats(dtypes.real_part(dtype), few=True)
    return np.stack(combinations(parts, parts), axis=1).view(dtype).ravel()


def combinations(*axes):
    """Every choice of one value from each, repeated to a length that leaves each vector a tail."""
    rows = list(itertools.product(*map(range, map(len, axes))))
    rows = np.resize(rows, (max(len(rows), 32) // 16 * 16 + 15, len(axes)))
    return [axis[rows[:, k]] for k, axis in enumerate(axes)]


def widened(x):
    """The same numbers with enough bits for a function of them to count as the true value.

    On Windows and Apple's processors float64 gains none: `oracles.true_values` allows for that.
    """
    wider = {dtypes.float64: np.longdouble, dtypes.complex128: np.clongdouble}
    return x.astype(wider.get(x.dtype, np.complex128 if x.dtype.kind == "c" else np.float64))


def identical(a, b, signed_zeros=True):
    """Elementwise: the same bits, or both NaN."""
    if a.dtype.kind == "c":
        return identical(a.real, b.real, signed_zeros) & identical(a.imag, b.imag, signed_zeros)
    if a.dtype not in dtypes.FLOAT:
        return a == b
    with np.errstate(invalid="ignore"):
        a, b = a.astype(np.float64), b.astype(np.float64)
    same_sign = (np.signbit(a) == np.signbit(b)) | (not signed_zeros)
    return (a == b) & same_sign | np.isnan(a) & np.isnan(b)


@np.errstate(all="ignore")
def ulps(result, truth, floor=0):
    """Errors in units of the last place of max(floor, |truth|), in the result's dtype.

    Without a floor, a true real zero must be met exactly, with its sign. The truth is an array of
    a wider dtype, or of objects: mpmath's numbers, and Python's for special values.
    """
    info, is_real = ml_dtypes.finfo(result.dtype), result.dtype.kind != "c"
    near = truth.astype(float if is_real else complex) if truth.dtype == object else truth
    wide, size = result.astype(near.dtype), np.abs(near)
    size = np.where(np.abs(truth) < size, np.nextafter(size, 0), size)  # if it was rounded up
    size = np.clip(size, np.maximum(floor, float(info.smallest_normal)), float(info.max))
    unit = np.ldexp(np.ones_like(size), np.frexp(size)[1] - 1 - info.nmant)
    errors = (np.abs(wide - truth) / unit).astype(np.float64)
    if is_real:
        exact = (truth == 0) | (np.signbit(wide) != np.signbit(near))
        errors = np.where(exact & (floor == 0), np.inf, errors)
    nearest = identical(result, near.astype(result.dtype))
    return np.where(np.isfinite(errors), errors, np.where(nearest, 0, np.inf))
