"""Activations that draw random numbers, from the stream that `rb.random.seed` sets."""

from typing import Any

from rabbet.arrays import random
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import Array, wrap
from rabbet.arrays.devices import alongside
from rabbet.base import dtypes
from rabbet.base.arguments import as_axis
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import Shape
from rabbet.graph.values import Value
from rabbet.nn.functional.activations import leaky_relu, softmax
from rabbet.nn.functional.dense import marked
from rabbet.nn.functional.operands import (
    beside,
    check_fraction,
    computed,
    floating,
    is_zero,
    result,
)
from rabbet.nn.spellings import also_dim
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives.pointwise import astype, where
from rabbet.primitives.reductions import argmax

_SELU_FLOOR = -1.7580993408473766  # the limit of `selu` far below zero


def uniform_like(x: Value, shape: Shape) -> Value:
    """float32 draws from 0 to below 1, on x's device."""
    return alongside(as_value(random.random(shape, dtypes.float32)), x)


@also_dim
def gumbel_softmax(logits: Any, tau: Any = 1, hard: bool = False, *, axis: Any = -1) -> Array:
    """A differentiable draw from the softmax of `logits`, nearer to one-hot as `tau` falls.

    With `hard` it is one-hot, and has the gradient of the soft draw.
    """
    if not isinstance(tau, Array) and not tau > 0:
        raise ShapeError(f"gumbel_softmax: tau must be above 0, not {tau}")

    def compute(x: Value) -> Value:
        along = as_axis(axis, x.ndim)
        noisy = x + alongside(as_value(random.gumbel(size=x.shape, dtype=x.dtype)), x)
        soft = as_value(softmax(wrap(noisy / beside(x, tau)), along))
        if not hard:
            return soft
        chosen = marked(argmax(noisy, axis=along), x.shape[along], along)
        return astype(chosen, x.dtype) + (soft - shapes.stop_gradient(soft))

    return computed("gumbel_softmax", logits, compute)


def rrelu(
    input: Any,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Array:
    """`leaky_relu` with slopes drawn from `lower` to `upper`, or outside training their mean."""
    if lower > upper:
        raise ShapeError(f"rrelu: lower {lower} is above upper {upper}")
    if not training:
        return leaky_relu(input, (lower + upper) / 2)
    x = floating("rrelu", input)
    return leaky_relu(input, wrap(uniform_like(x, x.shape) * (upper - lower) + lower))


def _saturated(name: str, x: Value, p: Any, training: bool, shape: Shape) -> Array:
    check_fraction(name, "p", p)
    if not training or is_zero(p):
        return result(x, x.dtype)

    def compute(x: Value) -> Value:
        share, unit = beside(x, p), uniform_like(x, shape)
        variance = (1 - share) * (share * _SELU_FLOOR**2 + 1)
        kept = where(unit >= beside(unit, p), x, _SELU_FLOOR)
        return where(share < 1, (kept - share * _SELU_FLOOR) / ew.sqrt(variance), 0)

    return computed(name, x, compute)


def alpha_dropout(input: Any, p: Any = 0.5, training: bool = False, inplace: bool = False) -> Array:
    """Dropout for `selu`, which keeps a mean of 0 and a variance of 1."""
    x = floating("alpha_dropout", input)
    return _saturated("alpha_dropout", x, p, training, x.shape)


def feature_alpha_dropout(
    input: Any, p: Any = 0.5, training: bool = False, inplace: bool = False
) -> Array:
    """`alpha_dropout` of whole channels of an (N, C, ...) input."""
    name = "feature_alpha_dropout"
    x = floating(name, input)
    if training and x.ndim < 2:
        raise ShapeError(f"{name}: the input must have shape (N, C, ...), not {x.shape}")
    return _saturated(name, x, p, training, x.shape[:2] + (1,) * (x.ndim - 2))
