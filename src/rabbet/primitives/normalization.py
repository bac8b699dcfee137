"""Normalisation with closed-form gradients, for float32 and float64."""

from functools import partial
from typing import Any

from rabbet.base.sizes import ceil_div
from rabbet.graph.nodes import Application
from rabbet.graph.values import Type, Value
from rabbet.primitives import elementwise as ew
from rabbet.primitives.composite import Composite
from rabbet.primitives.neural import Axes, count_over, mean_over
from rabbet.primitives.pointwise import chain
from rabbet.primitives.reductions import reduce_sum
from rabbet.primitives.shapes import full_like, slice_axis, unreduced, without

_SAMPLED = 16  # one part in so many gives the first guess at a mean


def _infer_standardize(x: Type, *_: Type, axes: Axes, **__: Any) -> list[Type]:
    kept = Type(x.dtype, without(x.shape, axes))
    return [Type(x.dtype, x.shape), kept, kept]


def _standardize(x: Value, axes: Axes, eps: float, center: bool) -> list[Value]:
    if center:
        mean = mean_over(x, axes)
        x = x - unreduced(mean, axes, x.shape)
    variance = mean_over(x * x, axes)
    y = x * unreduced(1 / ew.sqrt(variance + eps), axes, x.shape)
    return [y, mean if center else full_like(variance, 0), variance]


def _standardize_gradient(
    step: Application, g: Value | None, of_mean: Value | None, of_variance: Value | None
) -> list[Value]:
    (y, _, variance), axes = step.outputs, step.params["axes"]
    deviation, count = ew.sqrt(variance + step.params["eps"]), count_over(y, axes)
    spread = partial(unreduced, axes=axes, shape=y.shape)
    terms = []
    if g is not None:
        rest = g - chain(spread(mean_over(chain(g, y), axes)), y)
        if step.params["center"]:
            rest = rest - spread(mean_over(g, axes))
        terms.append(chain(rest, spread(1 / deviation)))
    if of_mean is not None and step.params["center"]:
        terms.append(spread(of_mean / count))
    if of_variance is not None:
        terms.append(chain(spread(chain(of_variance, deviation) * 2 / count), y))
    return [sum(terms[1:], terms[0]) if terms else full_like(y, 0)]


# (x - mean) / sqrt(variance + eps) over the sorted `axes`, then that mean and that variance.
# Without `center` the mean is taken to be zero.
standardize = Composite(
    "standardize",
    _standardize,
    _standardize_gradient,
    batch="leading_axis",
    infer=_infer_standardize,
)


def _sample(x: Value, axes: Axes) -> Value:
    """A part of x. Its mean is within sqrt(_SAMPLED) deviations of the whole's, whatever x is."""
    for axis in axes:
        if isinstance(size := x.shape[axis], int) and size >= _SAMPLED // 4:
            return slice_axis(x, axis, 0, ceil_div(size, _SAMPLED))
    return x


def _batch_norm(x: Value, weight: Value, bias: Value, axes: Axes, eps: float) -> list[Value]:
    # Moments about a guess that near the mean lose little by cancelling, and take just one pass.
    guess = mean_over(_sample(x, axes), axes)
    off = x - unreduced(guess, axes, x.shape)
    error = mean_over(off, axes)
    mean, variance = guess + error, ew.maximum(mean_over(off * off, axes) - error * error, 0)
    centre, scale, shift = (
        unreduced(each, axes, x.shape) for each in (mean, weight / ew.sqrt(variance + eps), bias)
    )
    return [(x - centre) * scale + shift, mean, variance]


def _batch_norm_gradient(
    step: Application, g: Value | None, of_mean: Value | None, of_variance: Value | None
) -> list[Value | None]:
    (x, weight, _), (_, mean, variance), axes = step.inputs, step.outputs, step.params["axes"]
    deviation, count = ew.sqrt(variance + step.params["eps"]), count_over(x, axes)
    spread = partial(unreduced, axes=axes, shape=x.shape)
    centred, terms, of_weight, of_bias = x - spread(mean), [], None, None
    if g is not None:
        of_bias = reduce_sum(g, axes=axes)
        of_weight = chain(reduce_sum(chain(g, centred), axes=axes), 1 / deviation)
        slope = chain(of_weight / count, 1 / deviation)
        rest = g - spread(of_bias / count) - chain(spread(slope), centred)
        terms.append(chain(rest, spread(weight / deviation)))
    if of_mean is not None:
        terms.append(spread(of_mean / count))
    if of_variance is not None:
        terms.append(chain(spread(of_variance * 2 / count), centred))
    return [sum(terms[1:], terms[0]) if terms else None, of_weight, of_bias]


# (x, weight, bias) -> `standardize`, times a weight and plus a bias that have the mean's shape.
# They are operands because their gradients are the two sums that x's gradient needs.
batch_norm = Composite(
    "batch_norm", _batch_norm, _batch_norm_gradient, batch="leading_axis", infer=_infer_standardize
)

# An identity that marks its operand as a batch norm by running statistics: (x - mean) * scale, and
# then any weight and bias. Those operations may be folded into the convolution that made x.
running_norm = Composite(
    "running_norm", lambda y: y, lambda step, g: [g], lambda size, inputs, batched: inputs[0]
)
