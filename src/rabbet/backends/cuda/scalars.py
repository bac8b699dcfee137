"""The C type of `alpha` and `beta`, which cuDNN and cuBLAS take through untyped pointers."""

from typing import Any

import numpy as np

from rabbet.base import dtypes, native
from rabbet.base.dtypes import DType


def scalar_dtype(tensor: DType) -> DType:
    """double for float64 tensors and float for the other real ones; a complex type is its own.

    It is also the type that Rabbet has cuBLAS and cuDNN compute in.
    """
    return tensor if tensor == dtypes.float64 or tensor in dtypes.COMPLEX else dtypes.float32


def scaling_factor(value: Any, tensor: DType, name: str) -> np.ndarray:
    return native.c_value(value, scalar_dtype(tensor), name)
