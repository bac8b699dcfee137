"""Maxima and sums over the windows of channels-last images. Padding takes no part.

A choice names one tap of each window, counted in row-major order.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.base.sizes import Dim, Shape
from rabbet.graph.nodes import Application, Cost, Primitive
from rabbet.graph.values import Type, Value
from rabbet.primitives.shapes import addressable, with_batch
from rabbet.primitives.windows import Window, check_results, rows_joined, rows_split, slid


def choice_dtype(window: Window) -> DType:
    return dtypes.uint8 if window.taps < 256 else dtypes.int32


def _infer_sum(x: Type, *_: Type, window: Window) -> Type:
    return addressable(x.dtype, (*slid("pooling", x, window), x.shape[-1]))


def _infer_max(x: Type, window: Window) -> list[Type]:
    y = _infer_sum(x, window=window)
    return [y, Type(choice_dtype(window), y.shape)]


def _infer_unpool(g: Type, *_: Type, window: Window, space: Shape) -> Type:
    check_results("unpool", g, space, window)
    return addressable(g.dtype, (g.shape[0], *space, g.shape[-1]))


def _pooled_shape(x: np.ndarray, window: Window) -> Any:
    return (len(x), *window.result(x.shape[1:-1]), x.shape[-1])


def _max(x: np.ndarray, window: Window) -> list[np.ndarray]:
    y = np.full(_pooled_shape(x, window), -np.inf, x.dtype)
    choice = np.zeros(y.shape, choice_dtype(window))
    for tap, results, inputs in reversed(list(window.slices(x.shape[1:-1]))):
        values = x[inputs]
        wins = (values >= y[results]) | (values != values)
        np.copyto(y[results], values, where=wins)
        np.copyto(choice[results], tap, where=wins)
    return [y, choice]


def _chosen(values: np.ndarray, choice: Sequence[np.ndarray], results: Any, tap: int) -> np.ndarray:
    wide = dtypes.widened(values)
    return np.where(choice[0][results] == tap, wide, 0) if choice else wide


def _sum(x: np.ndarray, *choice: np.ndarray, window: Window) -> np.ndarray:
    y = np.zeros(_pooled_shape(x, window), dtypes.accumulator(x.dtype))
    for tap, results, inputs in window.slices(x.shape[1:-1]):
        y[results] += _chosen(x[inputs], choice, results, tap)
    return dtypes.convert(y, x.dtype)


def _unpool(g: np.ndarray, *choice: np.ndarray, window: Window, space: Any) -> np.ndarray:
    x = np.zeros((len(g), *space, g.shape[-1]), dtypes.accumulator(g.dtype))
    for tap, results, inputs in window.slices(space):
        x[inputs] += _chosen(g[results], choice, results, tap)
    return dtypes.convert(x, g.dtype)


def _max_gradient(step: Application, g: Value | None, _: Value | None) -> list[Value | None]:
    space = step.inputs[0].shape[1:-1]
    return [None if g is None else unpool(g, step.outputs[1], **step.params, space=space)]


def _sum_gradient(step: Application, g: Value) -> list[Value | None]:
    x, *choice = step.inputs
    return [unpool(g, *choice, **step.params, space=x.shape[1:-1]), *[None] * len(choice)]


def _unpool_gradient(step: Application, x: Value) -> list[Value | None]:
    _, *choice = step.inputs
    return [sum_pool(x, *choice, window=step.params["window"]), *[None] * len(choice)]


def _pooling(name: str, *rules: Any) -> Primitive:
    def batch(size: Dim, inputs: Sequence[Value], batched: Any, **params: Any) -> Any:
        operands = with_batch(size, inputs, batched)
        joined = primitive.bind(*map(rows_joined, operands), **params)
        results = [rows_split(y, size, operands[0].shape[1]) for y in joined]
        return results[0] if len(results) == 1 else [(y, True) for y in results]

    infer, reference, gradient = rules
    primitive = Primitive(name, infer, reference, gradient, batch, cost=Cost(4), heavy=True)
    return primitive


# images -> (each window's maximum, the choice of its first tap that holds it). NaN is greatest.
max_pool = _pooling("max_pool", _infer_max, _max, _max_gradient)
# (images[, choice]) -> the sum of each window, or else its chosen tap.
sum_pool = _pooling("sum_pool", _infer_sum, _sum, _sum_gradient)
# (results[, choice]) -> images of the given `space`: the transpose of `sum_pool`.
unpool = _pooling("unpool", _infer_unpool, _unpool, _unpool_gradient)
