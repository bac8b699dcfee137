"""Activations with closed-form gradients, for float32 and float64.

A gradient rule here repeats the forward pass's costly terms node for node, so that the compiler
merges them: forward and backward together take one exponential for each element.
"""

import math
from collections.abc import Callable

from rabbet.base.dtypes import DType
from rabbet.base.sizes import Dim, product
from rabbet.graph.nodes import Application
from rabbet.graph.values import Value, scalar
from rabbet.primitives import elementwise as ew
from rabbet.primitives.composite import Composite
from rabbet.primitives.pointwise import astype, chain, where
from rabbet.primitives.reductions import reduce_max, reduce_sum
from rabbet.primitives.shapes import size_value, unreduced

Axes = tuple[int, ...]


def counted(size: Dim, dtype: DType) -> Value:
    """A size, which may be named, as a number to compute with."""
    return scalar(size, dtype) if isinstance(size, int) else astype(size_value(size=size), dtype)


def count_over(x: Value, axes: Axes) -> Value:
    return counted(product(x.shape[axis] for axis in axes), x.dtype)


def mean_over(x: Value, axes: Axes) -> Value:
    return reduce_sum(x, axes=axes) / count_over(x, axes) if axes else x


def _pointwise(name: str, body: Callable[[Value], Value], slope: Callable[..., Value]) -> Composite:
    """`slope(x, y)` is the derivative."""
    return Composite(
        name,
        body,
        lambda step, g: [chain(g, slope(*step.inputs, *step.outputs))],
        batch="leading_axis",
    )


def _spread_sum(x: Value, axis: int) -> Value:
    return unreduced(reduce_sum(x, axes=(axis,)), (axis,), x.shape)


def _below_peak(x: Value, axis: int) -> Value:
    return x - unreduced(reduce_max(x, axes=(axis,)), (axis,), x.shape)


def _softmax(x: Value, axis: int) -> Value:
    weights = ew.exp(_below_peak(x, axis))
    return weights * unreduced(1 / reduce_sum(weights, axes=(axis,)), (axis,), x.shape)


def _softmax_gradient(step: Application, g: Value) -> list[Value]:
    (y,) = step.outputs
    return [chain(g - _spread_sum(chain(g, y), step.params["axis"]), y)]


def _log_softmax(x: Value, axis: int) -> Value:
    lowered = _below_peak(x, axis)
    total = reduce_sum(ew.exp(lowered), axes=(axis,))
    return lowered - unreduced(ew.log(total), (axis,), x.shape)


def _log_softmax_gradient(step: Application, g: Value) -> list[Value]:
    axis = step.params["axis"]
    return [g - chain(_spread_sum(g, axis), softmax(*step.inputs, axis=axis))]


softmax = Composite("softmax", _softmax, _softmax_gradient, batch="leading_axis")
log_softmax = Composite("log_softmax", _log_softmax, _log_softmax_gradient, batch="leading_axis")


def _decayed(x: Value) -> Value:
    return ew.exp(-ew.abs_(x))


def _softplus_slope(x: Value) -> Value:
    small = _decayed(x)
    return where(x < 0, small, 1) / (1 + small)


# The sigmoid, from softplus's own exponential. It needs a rule: |x| has no derivative at zero.
softplus_slope = _pointwise("softplus_slope", _softplus_slope, lambda x, y: y * (1 - y))
softplus = _pointwise(
    "softplus", lambda x: ew.relu(x) + ew.log1p(_decayed(x)), lambda x, y: softplus_slope(x)
)


def _log_chances(p: Value) -> tuple[Value, Value]:
    return ew.maximum(ew.log(p), -100), ew.maximum(ew.log1p(-p), -100)


def _binary_entropy(p: Value, y: Value) -> Value:
    log_p, log_q = _log_chances(p)
    return (y - 1) * log_q - y * log_p


def _binary_entropy_gradient(step: Application, g: Value) -> list[Value | None]:
    """It is not zero where a logarithm is held, or a saturated unit could never recover."""
    p, y = step.inputs
    of_p = chain(g, (p - y) / ew.maximum(p * (1 - p), 1e-12))
    return [of_p, chain(g, -ew.subtract(*_log_chances(p))) if step.needs[1] else None]


binary_entropy = Composite(
    "binary_entropy", _binary_entropy, _binary_entropy_gradient, batch="leading_axis"
)


def _normal_cdf(x: Value) -> Value:
    return ew.erf(x * math.sqrt(0.5)) * 0.5 + 0.5


def _gelu_slope(x: Value, y: Value) -> Value:
    return _normal_cdf(x) + chain(ew.exp(x * x * -0.5), x * (2 * math.pi) ** -0.5)


# (1 + tanh(u)) / 2 is sigmoid(2u), which keeps its accuracy in the left tail.
_LINEAR = 2 * math.sqrt(2 / math.pi)
_CUBIC = _LINEAR * 0.044715


def _tanh_gate(x: Value) -> Value:
    return ew.sigmoid(x * (x * x * _CUBIC + _LINEAR))


def _gelu_tanh_slope(x: Value, y: Value) -> Value:
    gate = _tanh_gate(x)
    return gate + chain(gate * (1 - gate), x * (x * x * (3 * _CUBIC) + _LINEAR))


gelu = _pointwise("gelu", lambda x: x * _normal_cdf(x), _gelu_slope)
gelu_tanh = _pointwise("gelu_tanh", lambda x: x * _tanh_gate(x), _gelu_tanh_slope)
