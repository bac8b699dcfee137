"""Activations, and the softmax with its relatives."""

import math
from collections.abc import Callable
from typing import Literal

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.base.arguments import as_axis
from rabbet.interop.arithmetic import cast, widened
from rabbet.interop.onnx.operators.table import Table
from rabbet.nn import functional as F
from rabbet.transforms import stop_gradient

table = Table()


def _plain(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    def activate(x: Array) -> Array:
        return function(x)

    return activate


table("Relu")(_plain(F.relu))
table("Sigmoid")(_plain(F.sigmoid))
table("Softplus")(_plain(lambda x: F.softplus(x, threshold=rb.inf)))
table("Softsign")(_plain(F.softsign))
table("Mish")(_plain(F.mish))
table("HardSwish")(_plain(F.hardswish))


@table("Gelu")
def _gelu(x: Array, *, approximate: Literal["none", "tanh"] = "none") -> Array:
    return F.gelu(x, approximate)


@table("Swish")
def _swish(x: Array, *, alpha: float = 1.0) -> Array:
    return F.silu(x) if alpha == 1 else cast(widened(x) * F.sigmoid(widened(x) * alpha), x.dtype)


@table("LeakyRelu")
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return F.leaky_relu(x, alpha)


@table("PRelu")
def _prelu(x: Array, slope: Array) -> Array:
    return rb.where(x > 0, x, x * slope)


@table("Elu")
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return F.elu(x, alpha)


@table("Celu")
def _celu(x: Array, *, alpha: float = 1.0) -> Array:
    return F.celu(x, alpha)


@table("Selu")
def _selu(
    x: Array, *, alpha: float = 1.6732631921768188, gamma: float = 1.0507010221481323
) -> Array:
    return cast(F.elu(widened(x), alpha) * gamma, x.dtype)


@table("HardSigmoid")
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return cast(F.hardtanh(widened(x) * alpha + beta, 0.0, 1.0), x.dtype)


@table("ThresholdedRelu")
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return rb.where(widened(x) > alpha, x, 0)


@table("Shrink")
def _shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    y = widened(x)
    return cast(rb.where(y < -lambd, y + bias, rb.where(y > lambd, y - bias, 0)), x.dtype)


def log_softmax(x: Array, axis: int) -> Array:
    """Accurate near zero too, as ONNX asks: the peak's own 1 is kept out of the sum."""
    if isinstance(x.shape[axis], int) and x.shape[axis] == 0:
        return x
    lowered = widened(x) - stop_gradient(rb.max(x, axis, keepdims=True))
    peaks = cast(lowered == 0, lowered.dtype)
    rest, count = (rb.sum(each, axis, keepdims=True) for each in (rb.exp(lowered) - peaks, peaks))
    return cast(lowered - rb.log1p(rest + (count - 1)), x.dtype)


def _hardmax(x: Array, axis: int) -> Array:
    if isinstance(x.shape[axis], int) and x.shape[axis] == 0:
        return x
    places = rb.arange(x.shape[axis]).reshape(-1, *[1] * (x.ndim - 1 - as_axis(axis, x.ndim)))
    return cast(places == rb.argmax(x, axis, keepdims=True), x.dtype)


def _along_axis(name: str, function: Callable[[Array, int], Array]) -> None:
    @table(name)
    def flattened(x: Array, *, axis: int = 1) -> Array:
        """Before opset 13, all the axes from `axis` on count as one."""
        first = as_axis(axis, x.ndim)
        rows = x.reshape(*x.shape[:first], math.prod(x.shape[first:]))
        return function(rows, first).reshape(x.shape)

    @table(name, since=13)
    def along(x: Array, *, axis: int = -1) -> Array:
        return function(x, as_axis(axis, x.ndim))


_along_axis("Softmax", F.softmax)
_along_axis("LogSoftmax", log_softmax)
_along_axis("Hardmax", _hardmax)
