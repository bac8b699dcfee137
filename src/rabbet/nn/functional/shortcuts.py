"""The commonest eager calls, straight to NumPy. `arrays/shortcuts.py` says what one promises."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rabbet.arrays import shortcuts
from rabbet.base import dtypes
from rabbet.graph.builder import thread
from rabbet.primitives import references
from rabbet.primitives.reductions import SMALL

_FULL_REAL = dtypes.REAL - dtypes.HALF
_sum: Any = np.add.reduce
_max: Any = np.maximum.reduce


def _of_floats(function: Callable[..., Any]) -> Callable[[shortcuts.Function], shortcuts.Function]:
    def shortcut(x: np.ndarray, *args: Any, **kwargs: Any) -> Any:
        fit = x.dtype in shortcuts.PLAIN_FLOAT
        return thread.quietly(function, x, *args, **kwargs) if fit else None

    return shortcuts.tried(shortcut)


def _exponentials(x: np.ndarray, axis: Any) -> tuple[Any, Any, Any]:
    """x less its peaks, the exponentials of that, and their sums."""
    lowered = x - _max(x, axis, None, None, True)
    weights = np.exp(lowered)
    return lowered, weights, _sum(weights, axis, None, None, True)


def _softmax(x: np.ndarray, axis: Any = -1) -> Any:
    if x.shape[axis + 0] > SMALL // 4:
        return None
    _, weights, total = _exponentials(x, axis)
    return weights * np.reciprocal(total)


def _log_softmax(x: np.ndarray, axis: Any = -1) -> Any:
    if x.shape[axis + 0] > SMALL // 4:
        return None
    lowered, _, total = _exponentials(x, axis)
    return lowered - np.log(total)


def _linear(x: np.ndarray, weight: Any, bias: Any = None) -> Any:
    w = shortcuts.plain(weight)
    if x.ndim != 2 or w.ndim != 2 or w.dtype is not x.dtype or x.dtype not in shortcuts.PLAIN_FLOAT:
        return None
    y: Any = thread.quietly(np.matmul, x, w.T)
    if bias is None:
        return y
    b = shortcuts.plain(bias)
    return thread.quietly(y.__iadd__, b) if b.dtype is x.dtype and b.shape == y.shape[1:] else None


def _relu(x: np.ndarray) -> Any:
    return thread.quietly(references.relu, x) if x.dtype in _FULL_REAL else None


def _leaky_relu(x: np.ndarray, negative_slope: Any = 0.01) -> Any:
    return np.where(x > 0, x, x * negative_slope) if type(negative_slope) is float else None


def _embedding(ids: np.ndarray, weight: Any) -> Any:
    table = shortcuts.plain(weight)
    fit = table.ndim == 2 and table.size and ids.dtype.kind == "i"
    return table.take(ids, 0) if fit and ids.item(ids.argmin()) >= 0 else None


def _mean(x: Any, axis: Any = None) -> Any:
    sums = _sum(x, None) if axis is None else _sum(x, axis, None, None, True)
    return sums / (x.size // sums.size)


def _layer_norm(
    x: np.ndarray, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5
) -> Any:
    shape = normalized_shape
    last = type(shape) is tuple and shape == x.shape[-1:] and type(shape[0]) is int
    if not last or not 0 < x.size <= SMALL:
        return None
    offsets = x - _mean(x, -1)
    y = offsets * np.reciprocal(np.sqrt(_mean(offsets * offsets, -1) + float(eps)))
    for apply, given in ((np.multiply, weight), (np.add, bias)):
        if given is not None:
            other = shortcuts.plain(given)
            if other.dtype is not x.dtype or other.shape != shape:
                return None
            y = apply(y, other)
    return y


def _mse_loss(x: np.ndarray, target: Any) -> Any:
    y = shortcuts.plain(target)
    if y.dtype is not x.dtype or y.shape != x.shape or not 0 < x.size <= SMALL:
        return None
    return _mean(np.square(x - y))


def _cross_entropy(x: np.ndarray, target: Any) -> Any:
    labels, (rows, classes) = shortcuts.plain(target), x.shape
    fit = labels.shape == (rows,) and labels.dtype.kind == "i" and classes > 1
    if not fit or x.size > SMALL or labels.item(labels.argmin()) < 0:
        return None
    lowered, _, total = _exponentials(x, 1)
    return _sum(np.log(total).ravel() - lowered[np.arange(rows), labels]) / rows


layer_norm = _of_floats(_layer_norm)
mse_loss = _of_floats(_mse_loss)
cross_entropy = _of_floats(_cross_entropy)
relu = shortcuts.tried(_relu)
leaky_relu = _of_floats(_leaky_relu)
silu = _of_floats(lambda x: x * references.sigmoid(x))
embedding = shortcuts.tried(_embedding)
sigmoid = _of_floats(references.sigmoid)
tanh = _of_floats(lambda x: np.tanh(x))
softmax = _of_floats(_softmax)
log_softmax = _of_floats(_log_softmax)
linear = shortcuts.tried(_linear)
