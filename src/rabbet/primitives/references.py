"""References for the elementwise functions that NumPy lacks, or that miss 4 ULP in NumPy."""

import math

import numpy as np


def relu(x: np.ndarray) -> np.ndarray:
    zero = np.zeros((), x.dtype)  # NumPy takes longer over a Python number
    result = np.asarray(np.maximum(x, zero))
    result += zero  # which makes -0 into 0, whichever of them the maximum took
    return result


def sigmoid(x: np.ndarray) -> np.ndarray:
    # NumPy's float32 exp alone uses up most of the 4 ULP.
    wide = x.astype(np.float64, copy=False)
    return (np.exp(np.minimum(wide, 0)) / (1 + np.exp(-np.abs(wide)))).astype(x.dtype, copy=False)


def erf(x: np.ndarray) -> np.ndarray:
    return np.fromiter(map(math.erf, x.flat), np.float64, x.size).reshape(x.shape).astype(x.dtype)


def make_complex(real: np.ndarray, imag: np.ndarray) -> np.ndarray:
    result = real.astype(np.result_type(real.dtype, np.complex64))
    result.imag = imag
    return result
