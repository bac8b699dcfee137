"""The commonest eager calls, straight to NumPy. `rabbet.array.shortcuts` says what one promises."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rabbet.array import shortcuts
from rabbet.graph.builder import thread
from rabbet.primitives import references


def _of_floats(function: Callable[..., Any]) -> Callable[[shortcuts.Function], shortcuts.Function]:
    def shortcut(x: np.ndarray, *args: Any, **kwargs: Any) -> Any:
        fit = x.dtype in shortcuts.PLAIN_FLOAT
        return thread.quietly(function, x, *args, **kwargs) if fit else None

    return shortcuts.tried(shortcut)


def _softmax(x: np.ndarray, axis: Any = -1, logarithm: bool = False) -> Any:
    if not x.ndim or x.shape[axis + 0] > shortcuts.SMALL // 4:
        return None
    lowered = x - np.maximum.reduce(x, axis, keepdims=True)
    weights = np.exp(lowered)
    total = np.add.reduce(weights, axis, keepdims=True)
    return lowered - np.log(total) if logarithm else weights * (1 / total)


def _linear(x: np.ndarray, weight: Any, bias: Any = None) -> Any:
    w, b = shortcuts.plain(weight), shortcuts.plain(bias)
    if x.ndim != 2 or w.ndim != 2 or w.dtype is not x.dtype:
        return None
    if bias is None:
        return x @ w.T
    return x @ w.T + b if b.dtype is x.dtype and b.shape == w.shape[:1] else None


relu = _of_floats(references.relu)
sigmoid = _of_floats(references.sigmoid)
tanh = _of_floats(lambda x: np.tanh(x))
softmax = _of_floats(lambda x, axis=-1: _softmax(x, axis))
log_softmax = _of_floats(lambda x, axis=-1: _softmax(x, axis, logarithm=True))
linear = _of_floats(_linear)
