"""Convolution of channels-last images, and its two gradients.

Weights are (filters, channels / groups, *window.size), as in PyTorch. The three primitives are the
derivatives of one trilinear form, so each one's gradients are the other two. Half types accumulate
in float32.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from rabbet.base import dtypes
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import Dim, Shape, product
from rabbet.graph.nodes import Application, Cost, Primitive
from rabbet.graph.values import Type, Value
from rabbet.primitives.shapes import addressable, move_axis, one_dtype, reshaped, with_batch
from rabbet.primitives.windows import Window, check_results, rows_joined, rows_split, slid


def _check_weights(name: str, w: Type, window: Window, groups: Dim, fits: bool) -> None:
    if not fits or w.shape[2:] != window.size or w.shape[0] % groups != 0:
        raise ShapeError(f"{name}: weights of shape {w.shape} in {groups} groups do not fit")


def _infer(x: Type, w: Type, window: Window, groups: Dim) -> Type:
    _check_weights("conv", w, window, groups, w.shape[1] * groups == x.shape[-1])
    return addressable(one_dtype("conv", x, w), (*slid("conv", x, window), w.shape[0]))


def _infer_input(g: Type, w: Type, window: Window, groups: Dim, space: Shape) -> Type:
    _check_weights("conv_input", w, window, groups, w.shape[0] == g.shape[-1])
    check_results("conv_input", g, space, window)
    return addressable(one_dtype("conv_input", g, w), (g.shape[0], *space, w.shape[1] * groups))


def _infer_weight(x: Type, g: Type, window: Window, groups: Dim) -> Type:
    if slid("conv_weight", x, window) != g.shape[:-1]:
        raise ShapeError(f"conv_weight: {window} over {x.shape} does not give shape {g.shape}")
    shape = (g.shape[-1], x.shape[-1] // groups, *window.size)
    return addressable(one_dtype("conv_weight", x, g), shape)


def _matrices(x: np.ndarray, groups: int) -> np.ndarray:
    """Images as (groups, pixels, a group's channels)."""
    return x.reshape(np.prod(x.shape[:-1]), groups, x.shape[-1] // groups).swapaxes(0, 1)


def _taps(w: np.ndarray, window: Window, groups: int) -> np.ndarray:
    """Weights as (groups, a group's filters, a group's channels, taps)."""
    return w.reshape(groups, w.shape[0] // groups, w.shape[1], window.taps)


def _add_product(total: np.ndarray, x: np.ndarray, weights: np.ndarray) -> None:
    products = _matrices(x, len(weights)) @ np.ascontiguousarray(weights)
    total += products.swapaxes(0, 1).reshape(total.shape)


def _compute(x: np.ndarray, w: np.ndarray, window: Window, groups: int) -> np.ndarray:
    space: Any = window.result(x.shape[1:-1])
    y, taps = np.zeros((len(x), *space, len(w)), x.dtype), _taps(w, window, groups)
    for tap, results, inputs in window.slices(x.shape[1:-1]):
        _add_product(y[results], x[inputs], taps[..., tap].swapaxes(1, 2))
    return y


def _compute_input(
    g: np.ndarray, w: np.ndarray, window: Window, groups: int, space: Any
) -> np.ndarray:
    x, taps = np.zeros((len(g), *space, w.shape[1] * groups), g.dtype), _taps(w, window, groups)
    for tap, results, inputs in window.slices(space):
        _add_product(x[inputs], g[results], taps[..., tap])
    return x


def _compute_weight(x: np.ndarray, g: np.ndarray, window: Window, groups: int) -> np.ndarray:
    w = np.zeros((g.shape[-1], x.shape[-1] // groups, *window.size), x.dtype)
    for tap, results, inputs in window.slices(x.shape[1:-1]):
        sums = _matrices(g[results], groups).swapaxes(1, 2) @ _matrices(x[inputs], groups)
        _taps(w, window, groups)[..., tap] = sums
    return w


def _derivative(role: str, params: dict[str, Any], x: Value, w: Value, y: Value) -> Value:
    """Of the trilinear form, by its images x, its weights w or its results y."""
    params = {"window": params["window"], "groups": params["groups"]}
    if role == "x":
        return conv_input(y, w, **params, space=x.shape[1:-1])
    return conv_weight(x, y, **params) if role == "w" else conv(x, w, **params)


def _as_groups(x: Value) -> Value:
    """A batch of batches of images as one batch, with a group of channels for each."""
    return reshaped(move_axis(x, 0, x.ndim - 2), (*x.shape[1:-1], x.shape[0] * x.shape[-1]))


def _batch_images(
    primitive: Primitive, size: Dim, inputs: Sequence[Value], batched: Any, **params: Any
) -> Value:
    x, w = inputs
    if not batched[1]:
        return rows_split(primitive(rows_joined(x), w, **params), size, x.shape[1])
    x, w = with_batch(size, inputs, batched)
    channels = w.shape[1] if primitive is conv else w.shape[2] * params["groups"]
    if size == 0:
        one = primitive.infer(*[Type(v.dtype, v.shape[1:]) for v in (x, w)], **params)
        return reshaped(x, (0, *one.shape))
    y = primitive(_as_groups(x), rows_joined(w), **params | {"groups": params["groups"] * size})
    return move_axis(reshaped(y, (*y.shape[:-1], size, channels)), y.ndim - 1, 0)


def _batch_weight(
    size: Dim, inputs: Sequence[Value], batched: Any, window: Window, groups: Dim
) -> Value:
    x, g = with_batch(size, inputs, batched)
    if size == 0:
        return reshaped(x, (0, g.shape[-1], x.shape[-1] // groups, *window.size))
    w = conv_weight(_as_groups(x), _as_groups(g), window=window, groups=groups * size)
    return rows_split(w, size, g.shape[-1])


def _convolution(
    name: str, roles: str, infer: Callable[..., Type], compute: Callable[..., np.ndarray]
) -> Primitive:
    """`roles` says which of x, w and y its two operands and its result are."""

    def reference(a: np.ndarray, b: np.ndarray, **params: Any) -> np.ndarray:
        return dtypes.convert(compute(dtypes.widened(a), dtypes.widened(b), **params), a.dtype)

    def gradient(step: Application, g: Value) -> list[Value | None]:
        form, needs = dict(zip(roles, (*step.inputs, g))), zip(roles, step.needs)
        return [_derivative(role, step.params, **form) if need else None for role, need in needs]

    y, w = roles.index("y"), roles.index("w")
    cost = Cost(multiply_adds=lambda *shapes: product(shapes[y]) * product(shapes[w][1:]))
    primitive = Primitive(name, infer, reference, gradient, cost=cost, heavy=True)
    primitive.batch = _batch_weight if roles[-1] == "w" else partial(_batch_images, primitive)
    return primitive


# (images, weights) -> results, of which each is the sum over a window of image times weight.
conv = _convolution("conv", "xwy", _infer, _compute)
# (results, weights) -> images of the given `space`. It is the transposed convolution.
conv_input = _convolution("conv_input", "ywx", _infer_input, _compute_input)
# (images, results) -> weights.
conv_weight = _convolution("conv_weight", "xyw", _infer_weight, _compute_weight)
