"""The first layer of a model that takes raw values."""

from typing import Any

import numpy as np

import rabbet as rb
from rabbet import nn


class Standardize(nn.Module):
    """(x - mean) / scale, computed in the dtype of `mean` and then narrowed to `dtype`.

    Bytes stay bytes until they reach the compiled step, and the scaling is saved with the weights.

        model = nn.Sequential(Standardize(*splits.encoder.scaling), nn.Flatten(), ...)
    """

    mean: rb.Array
    scale: rb.Array

    def __init__(self, mean: Any, scale: Any, dtype: Any = None) -> None:
        super().__init__()
        wide = np.result_type(np.asarray(mean), np.asarray(scale), np.float32)
        self.register_buffer("mean", rb.asarray(np.array(mean, wide)))
        self.register_buffer("scale", rb.asarray(np.array(scale, wide)))
        self.dtype = getattr(rb, rb.config.precision) if dtype is None else dtype

    def forward(self, x: Any) -> rb.Array:
        centred = rb.astype(rb.asarray(x), self.mean.dtype) - self.mean
        return rb.astype(centred * (1 / self.scale), self.dtype)
