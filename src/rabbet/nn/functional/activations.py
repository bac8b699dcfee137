"""Activations. `inplace` is accepted for PyTorch's sake and ignored: the compiler reuses memory."""

import math
from typing import Any

import numpy as np

from rabbet.arrays.convert import as_value
from rabbet.arrays.core import Array, wrap
from rabbet.arrays.fast_path import fast
from rabbet.base import dtypes
from rabbet.base.arguments import as_axis
from rabbet.base.dtypes import as_dtype
from rabbet.base.errors import ShapeError
from rabbet.graph.nodes import Primitive
from rabbet.graph.values import Value
from rabbet.nn.functional.operands import beside, check_option, computed, floating
from rabbet.nn.spellings import also_dim
from rabbet.primitives import elementwise as ew
from rabbet.primitives import neural, shapes
from rabbet.primitives.agreement import conformed
from rabbet.primitives.pointwise import astype, where


@fast(any_size=True)
def relu(input: Any, inplace: bool = False) -> Array:
    """max(x, 0). NaN stays NaN."""
    return wrap(ew.relu(as_value(input)))


@fast(any_size=True)
def sigmoid(input: Any) -> Array:
    """1 / (1 + exp(-x))."""
    return wrap(ew.sigmoid(floating("sigmoid", input)))


@fast(any_size=True)
def tanh(input: Any) -> Array:
    """The hyperbolic tangent."""
    return wrap(ew.tanh(floating("tanh", input)))


@fast()
def softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Array:
    """log(1 + exp(beta x)) / beta, and x itself where beta x is above `threshold`."""

    def compute(x: Value) -> Value:
        plain = not isinstance(beta, Array) and beta == 1
        scaled = x if plain else x * beside(x, beta)
        y = neural.softplus(scaled) if plain else neural.softplus(scaled) / beside(x, beta)
        if threshold > 1 - math.log(np.finfo(x.dtype).eps):
            return y  # up there the two already agree to the last bit
        return where(scaled > threshold, x, y)

    return computed("softplus", input, compute)


@fast()
def gelu(input: Any, approximate: str = "none") -> Array:
    """x times the standard normal distribution function of x, or its "tanh" approximation."""
    check_option("gelu", "approximate", approximate, "none", "tanh")
    return computed("gelu", input, neural.gelu_tanh if approximate == "tanh" else neural.gelu)


def _typed(input: Any, dtype: Any) -> Any:
    return input if dtype is None else astype(as_value(input), as_dtype(dtype))


def _along(primitive: Primitive, input: Any, axis: Any) -> Array:
    def compute(x: Value) -> Value:
        rows = shapes.reshaped(x, x.shape or (1,))
        along = as_axis(axis, rows.ndim)
        if rows.shape[along] == 0:
            return shapes.identity(x)
        return shapes.reshaped(primitive(rows, axis=along), x.shape)

    return computed(primitive.name, input, compute)


@also_dim
@fast(compiled=True, operands=("input",))
def softmax(input: Any, axis: Any = -1, *, dtype: Any = None) -> Array:
    """exp(x), scaled to sum to 1 along `axis`. With `dtype`, x is first cast to that."""
    return _along(neural.softmax, _typed(input, dtype), axis)


@also_dim
@fast(compiled=True, operands=("input",))
def log_softmax(input: Any, axis: Any = -1, *, dtype: Any = None) -> Array:
    """The logarithm of `softmax`, without its underflow."""
    return _along(neural.log_softmax, _typed(input, dtype), axis)


@also_dim
@fast(compiled=True, operands=("input",))
def softmin(input: Any, axis: Any = -1, *, dtype: Any = None) -> Array:
    """The `softmax` of -x."""
    return softmax(wrap(-floating("softmin", _typed(input, dtype))), axis)


@fast()
def logsigmoid(input: Any) -> Array:
    """The logarithm of `sigmoid`, without its underflow."""
    return computed("logsigmoid", input, lambda x: -neural.softplus(-x))


@fast(any_size=True)
def leaky_relu(input: Any, negative_slope: Any = 0.01, inplace: bool = False) -> Array:
    """x above zero, and `negative_slope` times x elsewhere."""
    return computed("leaky_relu", input, lambda x: where(x > 0, x, x * beside(x, negative_slope)))


@fast()
def prelu(input: Any, weight: Any) -> Array:
    """`leaky_relu` with a learnt slope: one in all, or one for each channel along axis 1."""

    def compute(x: Value) -> Value:
        slope = beside(x, weight)
        if slope.shape in ((), (1,)):
            slope = shapes.reshaped(slope, ())
        elif slope.shape == x.shape[1:2]:
            slope = shapes.reshaped(slope, slope.shape + (1,) * (x.ndim - 2))
        else:
            raise ShapeError(
                f"prelu: the weight has shape {slope.shape}, but an input of shape {x.shape} needs "
                "one slope, or one for each channel along axis 1."
            )
        return where(x > 0, x, x * slope)

    return computed("prelu", input, compute)


def _elu(x: Value, alpha: Any) -> Value:
    return where(x > 0, x, ew.expm1(where(x > 0, 0, x)) * beside(x, alpha))


@fast()
def elu(input: Any, alpha: Any = 1.0, inplace: bool = False) -> Array:
    """x above zero, and alpha (exp(x) - 1) elsewhere."""
    return computed("elu", input, lambda x: _elu(x, alpha))


@fast()
def celu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Array:
    """x above zero, and alpha (exp(x / alpha) - 1) elsewhere."""
    if alpha == 0:
        raise ShapeError("celu: alpha must not be 0")

    def compute(x: Value) -> Value:
        scale = beside(x, alpha)
        return where(x > 0, x, ew.expm1(where(x > 0, 0, x) / scale) * scale)

    return computed("celu", input, compute)


@fast()
def selu(input: Any, inplace: bool = False) -> Array:
    """`elu`, with the constants that keep a mean of 0 and a variance of 1 from layer to layer."""
    return computed("selu", input, lambda x: _elu(x, 1.6732632423543772) * 1.0507009873554805)


@fast(any_size=True)
def silu(input: Any, inplace: bool = False) -> Array:
    """x sigmoid(x), also called swish."""
    if (z := as_value(input)).dtype in dtypes.COMPLEX:
        return wrap(z / (1 + ew.exp(-z)))
    return computed("silu", input, lambda x: x * ew.sigmoid(x))


@fast()
def mish(input: Any, inplace: bool = False) -> Array:
    """x tanh(softplus(x))."""
    return computed("mish", input, lambda x: x * ew.tanh(neural.softplus(x)))


@fast()
def softsign(input: Any) -> Array:
    """x / (1 + |x|)."""
    return computed("softsign", input, lambda x: x / (1 + ew.abs_(x)))


@fast()
def tanhshrink(input: Any) -> Array:
    """x - tanh(x)."""
    return computed("tanhshrink", input, lambda x: x - ew.tanh(x))


@fast()
def hardshrink(input: Any, lambd: float = 0.5) -> Array:
    """Zero where |x| is at most `lambd`, and x elsewhere."""
    return computed("hardshrink", input, lambda x: where(ew.abs_(x) <= beside(x, lambd), 0, x))


@fast()
def softshrink(input: Any, lambd: float = 0.5) -> Array:
    """x, moved towards zero by `lambd` and no further than zero."""
    if lambd < 0:
        raise ShapeError(f"softshrink: lambd must be at least 0, not {lambd}")

    def compute(x: Value) -> Value:
        by = beside(x, lambd)
        return where(ew.abs_(x) <= by, 0, where(x > 0, x - by, x + by))

    return computed("softshrink", input, compute)


@fast()
def threshold(input: Any, threshold: float, value: float, inplace: bool = False) -> Array:
    """x above `threshold`, and `value` elsewhere."""
    return computed(
        "threshold", input, lambda x: where(x <= beside(x, threshold), beside(x, value), x)
    )


def _clamped(x: Value, low: float, high: float) -> Value:
    """The gradient at either end is zero, as it is for relu."""
    return where(x <= low, low, where(x >= high, high, x))


@fast()
def hardtanh(
    input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Array:
    """x, held between `min_val` and `max_val`."""
    if min_val > max_val:
        raise ShapeError(f"hardtanh: min_val {min_val} is above max_val {max_val}")
    return computed("hardtanh", input, lambda x: _clamped(x, min_val, max_val))


@fast()
def relu6(input: Any, inplace: bool = False) -> Array:
    """x, held between 0 and 6."""
    return hardtanh(input, 0.0, 6.0)


@fast()
def hardsigmoid(input: Any, inplace: bool = False) -> Array:
    """relu6(x + 3) / 6."""
    return computed("hardsigmoid", input, lambda x: _clamped(x + 3, 0, 6) / 6)


@fast()
def hardswish(input: Any, inplace: bool = False) -> Array:
    """x hardsigmoid(x)."""
    return computed("hardswish", input, lambda x: x * _clamped(x + 3, 0, 6) / 6)


@also_dim
@fast()
def glu(input: Any, axis: Any = -1) -> Array:
    """The first half along `axis`, times the sigmoid of the second."""

    def compute(x: Value) -> Value:
        along = as_axis(axis, x.ndim)
        half = x.shape[along] // 2
        message = f"glu: axis {along} of shape {x.shape} must have an even size"
        x = conformed(x, shapes.resized(x.shape, along, 2 * half), lambda: message)
        if 2 * half != x.shape[along]:
            raise ShapeError(message)
        first, second = (shapes.slice_axis(x, along, start, half) for start in (0, half))
        return first * ew.sigmoid(second)

    return computed("glu", input, compute)
