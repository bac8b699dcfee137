"""Random numbers, from `rb.random`'s stream. A node with a seed draws the same at every call."""

from typing import Any

import numpy as np

from rabbet import arrays as rb
from rabbet.arrays import Array, random
from rabbet.arrays.convert import as_value
from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.graph.interpreter import fold
from rabbet.interop.arithmetic import cast, check, widened
from rabbet.interop.onnx.operators.table import Buffer, Known, Table, refuse_unless

table = Table()


def _stream(seed: float | None) -> Any:
    return random if seed is None else random.Generator(int(np.float32(seed).view(np.uint32)))


@table("RandomNormal")
def _normal(
    *,
    shape: list[int],
    dtype: DType = dtypes.float32,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Array:
    return _stream(seed).normal(mean, scale, shape, dtype)


@table("RandomNormalLike")
def _normal_like(
    x: Array,
    *,
    dtype: DType | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
) -> Array:
    return _stream(seed).normal(mean, scale, x.shape, x.dtype if dtype is None else dtype)


@table("RandomUniform")
def _uniform(
    *,
    shape: list[int],
    dtype: DType = dtypes.float32,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Array:
    return _stream(seed).uniform(low, high, shape, dtype)


@table("RandomUniformLike")
def _uniform_like(
    x: Array,
    *,
    dtype: DType | None = None,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
) -> Array:
    return _stream(seed).uniform(low, high, x.shape, x.dtype if dtype is None else dtype)


@table("Bernoulli")
def _bernoulli(x: Array, *, dtype: DType | None = None, seed: float | None = None) -> Array:
    chances = widened(x)
    ones = _stream(seed).random(x.shape, chances.dtype) < chances
    return cast(ones, x.dtype if dtype is None else dtype)


@table("Multinomial")
def _multinomial(
    x: Array, *, dtype: DType = dtypes.int32, sample_size: int = 1, seed: float | None = None
) -> Array:
    """By the Gumbel-max trick, from rows of unnormalised log-probabilities."""
    noise = _stream(seed).gumbel(size=(x.shape[0], sample_size, x.shape[1]))
    return cast(rb.argmax(x[:, None] + noise, -1), dtype)


@table("Dropout")
def _dropout(
    x: Array,
    ratio: Buffer | None = None,
    training_mode: Known | None = None,
    *,
    opset: int,
    outputs: int,
    seed: int | None = None,
) -> Array | tuple[Array, Array]:
    chance = cast(0.5 if ratio is None else ratio, dtypes.float32)
    known = fold(as_value(chance))
    if training_mode is None or not training_mode.any() or (known is not None and known == 0):
        mask = dtypes.bool_ if opset >= 10 else x.dtype
        return x if outputs == 1 else (x, rb.ones(x.shape, mask))
    refuse_unless(seed is None, "training with a seed, which would drop the same at every step")
    check((chance >= 0) & (chance < 1), "Dropout: the ratio must be at least 0 and less than 1")
    kept = random.random(x.shape, dtypes.float32) >= chance
    return cast(rb.where(kept, widened(x) / (1 - chance), 0), x.dtype), kept
