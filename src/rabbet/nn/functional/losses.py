"""Losses. Each is computed and returned in the input's dtype, or in float32 for a half type.

`reduction` is "mean", "sum" or "none". Targets and weights are cast to the input's dtype.
"""

from typing import Any

from rabbet.arrays.convert import as_value
from rabbet.arrays.core import Array, wrap
from rabbet.arrays.fast_path import fast
from rabbet.arrays.shard import shard
from rabbet.base import dtypes
from rabbet.base.arguments import as_int
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import Shape
from rabbet.graph.builder import warn
from rabbet.graph.values import Value
from rabbet.nn.functional.dense import checked_labels, integer_ids, marked
from rabbet.nn.functional.operands import (
    beside,
    check_fraction,
    check_option,
    fitting,
    floating,
    is_zero,
)
from rabbet.primitives import elementwise as ew
from rabbet.primitives import neural, recipes, shapes
from rabbet.primitives.agreement import conformed
from rabbet.primitives.checks import require
from rabbet.primitives.neural import counted, mean_over
from rabbet.primitives.pointwise import astype, chain, where, widened
from rabbet.primitives.reductions import reduce_sum


def _total(x: Value) -> Value:
    return reduce_sum(x, axes=tuple(range(x.ndim))) if x.ndim else x


def reduced(name: str, losses: Value, reduction: str, shares: Value | None = None) -> Array:
    """A mean is over the sum of `shares`, where they are given."""
    check_option(name, "reduction", reduction, "mean", "sum", "none")
    if reduction != "mean":
        return wrap(_total(losses) if reduction == "sum" else losses)
    if shares is None:
        return wrap(mean_over(losses, tuple(range(losses.ndim))))
    whole, rows = _total(shares), shard.get()
    # Under vmap or in a loop this may be one row's loss, which no other rank has a part in.
    if rows and rows.pooled and losses.ndim and rows.transforms() <= {"checkpoint"}:
        whole = rows.pooled(whole)
    return wrap(_total(losses) / whole)


def paired(name: str, input: Any, target: Any) -> tuple[Value, Value]:
    x = widened(floating(name, input))
    y = beside(x, target)
    y = conformed(y, x.shape, lambda: f"{name}: the target needs shape {x.shape}")
    if y.ndim and y.shape != x.shape:
        message = f"{name}: the input has shape {x.shape} but the target has {y.shape}"
        # Broadcasting (n, 1) against (n,) would train, quietly, on every pair of rows.
        if y.ndim > x.ndim or any(a not in (1, b) for a, b in zip(y.shape[::-1], x.shape[::-1])):
            raise ShapeError(f"{message}. Reshape one to match the other.")
        if recipes.tracing():
            recipes.decline()
        warn(f"{message}, so the target is repeated.")
    return x, shapes.broadcast_to(y, x.shape)


def _spread(x: Value, weight: Any) -> Value:
    return shapes.broadcast_to(beside(x, weight), x.shape)


def weighted(losses: Value, weight: Any) -> Value:
    return losses if weight is None else losses * _spread(losses, weight)


def _class_axis(name: str, x: Value) -> tuple[int, Shape]:
    """The axis of the classes, and the shape of the labels."""
    axis = min(1, x.ndim - 1)
    if x.ndim == 0 or x.shape[axis] == 0:
        raise ShapeError(f"{name}: the input must have shape (N, classes, ...), not {x.shape}")
    if not isinstance(x.shape[axis], int):
        message = f"{name}: at this call's sizes, shape {x.shape} has no classes"
        require(as_value(x.shape[axis]) > 0, message=message, of_sizes=True)
    return axis, x.shape[:axis] + x.shape[axis + 1 :]


def _class_weights(name: str, weight: Any, x: Value, axis: int) -> Value:
    column = fitting(name, "the weight", weight, x.shape[axis : axis + 1], x.dtype)
    return shapes.unreduced(column, [other for other in range(x.ndim) if other != axis], x.shape)


def _label_loss(
    name: str, log_p: Value, target: Any, weight: Any, ignore: Any, reduction: str, smoothing: Any
) -> Array:
    axis, shape = _class_axis(name, log_p)
    labels, classes = as_value(target), log_p.shape[axis]
    labels = conformed(labels, shape, lambda: f"{name}: the labels need shape {shape}")
    if labels.shape != shape:
        raise ShapeError(
            f"{name}: an input of shape {log_p.shape} has its {classes} classes along axis {axis} "
            f"and needs labels of shape {shape}, not {labels.shape}. If the classes are last, "
            "reshape to (-1, classes) and the labels to (-1,)."
        )
    labels, ignore = integer_ids(name, "labels", labels), as_int(ignore, "ignore_index")
    if labels.dtype == dtypes.uint64 and ignore < 0:
        counts = shapes.full(shape, True, dtypes.bool_)
    else:
        counts = ew.not_equal(astype(labels, dtypes.int64), ignore)
    labels = checked_labels(name, where(counts, labels, 0), classes)
    chosen = marked(where(counts, labels, -1), classes, axis)
    shares = astype(counts, log_p.dtype)
    if weight is not None:
        weights = _class_weights(name, weight, log_p, axis)
        log_p, shares = log_p * weights, reduce_sum(where(chosen, weights, 0), axes=(axis,))
    losses = reduce_sum(where(chosen, -log_p, 0), axes=(axis,))
    if not is_zero(smoothing):
        uniform, part = where(counts, -mean_over(log_p, (axis,)), 0), beside(log_p, smoothing)
        losses = losses * (1 - part) + uniform * part
    return reduced(name, losses, reduction, shares)


# In a shard, every rank must come to the exchange in `reduced`.
@fast(compiled=True, operands=("input", "target"), unless=shard.get)
def cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: Any = -100,
    reduction: str = "mean",
    label_smoothing: Any = 0.0,
) -> Array:
    """The negative log-likelihood of `target` under the softmax of logits of shape (N, C, ...).

    `target` is integer labels of shape (N, ...), or probabilities of the input's shape. A label
    outside 0 to C - 1, other than `ignore_index`, raises IndexError.
    """
    name, x = "cross_entropy", widened(floating("cross_entropy", input))
    check_fraction(name, "label_smoothing", label_smoothing)
    axis, _ = _class_axis(name, x)
    log_p, given = neural.log_softmax(x, axis=axis), as_value(target)
    if given.shape != x.shape:
        return _label_loss(name, log_p, target, weight, ignore_index, reduction, label_smoothing)
    if given.dtype not in dtypes.FLOAT:
        raise ShapeError(
            f"{name}: the {given.dtype} target has the input's shape {x.shape}. Give one label for "
            "each row, or convert probabilities to a floating dtype."
        )
    chances = astype(given, x.dtype)
    if not is_zero(label_smoothing):
        part = beside(x, label_smoothing)
        chances = chances * (1 - part) + part / counted(x.shape[axis], x.dtype)
    if weight is not None:
        chances = chances * _class_weights(name, weight, x, axis)
    # A class with no probability adds nothing, even if its logit is -inf.
    return reduced(name, -reduce_sum(chain(chances, log_p), axes=(axis,)), reduction)


@fast(unless=shard.get)
def nll_loss(
    input: Any,
    target: Any,
    weight: Any = None,
    *,
    ignore_index: Any = -100,
    reduction: str = "mean",
) -> Array:
    """`cross_entropy` with labels, for an input that holds log-probabilities already."""
    log_p = widened(floating("nll_loss", input))
    return _label_loss("nll_loss", log_p, target, weight, ignore_index, reduction, 0)


@fast()
def mse_loss(input: Any, target: Any, *, reduction: str = "mean") -> Array:
    """The squared difference."""
    error = ew.subtract(*paired("mse_loss", input, target))
    return reduced("mse_loss", error * error, reduction)


@fast()
def l1_loss(input: Any, target: Any, *, reduction: str = "mean") -> Array:
    """The absolute difference."""
    return reduced("l1_loss", ew.abs_(ew.subtract(*paired("l1_loss", input, target))), reduction)


def _huber(name: str, input: Any, target: Any, delta: float) -> Value:
    if not delta > 0:
        raise ShapeError(f"{name}: the point where it turns linear must be above 0, not {delta}")
    error = ew.subtract(*paired(name, input, target))
    size = ew.abs_(error)
    return where(size < delta, error * error * 0.5, (size - 0.5 * delta) * delta)


@fast()
def huber_loss(input: Any, target: Any, reduction: str = "mean", delta: float = 1.0) -> Array:
    """Half the squared difference up to `delta`, and linear beyond it."""
    return reduced("huber_loss", _huber("huber_loss", input, target, delta), reduction)


@fast()
def smooth_l1_loss(input: Any, target: Any, *, reduction: str = "mean", beta: float = 1.0) -> Array:
    """`huber_loss` with delta = beta, divided by beta. With beta = 0 it is `l1_loss`."""
    if beta == 0:
        return l1_loss(input, target, reduction=reduction)
    losses = _huber("smooth_l1_loss", input, target, beta) / beta
    return reduced("smooth_l1_loss", losses, reduction)


@fast()
def binary_cross_entropy(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean"
) -> Array:
    """The cross-entropy of probabilities, with logarithms held above -100 as in PyTorch."""
    name = "binary_cross_entropy"
    p, y = paired(name, input, target)
    message = f"{name}: probabilities must be from 0 to 1. For logits, use {name}_with_logits."
    require(~((p < 0) | (p > 1)), message=message)
    return reduced(name, weighted(neural.binary_entropy(p, y), weight), reduction)


@fast()
def binary_cross_entropy_with_logits(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean", pos_weight: Any = None
) -> Array:
    """`binary_cross_entropy` of the sigmoid of the input, with no overflow or underflow."""
    name = "binary_cross_entropy_with_logits"
    x, y = paired(name, input, target)
    # Each side has its own softplus: x + softplus(-x) would cancel to nothing for x far below 0.
    ones = y if pos_weight is None else y * _spread(x, pos_weight)
    losses = ones * neural.softplus(-x) + (1 - y) * neural.softplus(x)
    return reduced(name, weighted(losses, weight), reduction)


@fast()
def kl_div(input: Any, target: Any, *, reduction: str = "mean", log_target: bool = False) -> Array:
    """target (log(target) - input), for log-probabilities. "batchmean" is the mean of row sums."""
    check_option("kl_div", "reduction", reduction, "mean", "batchmean", "sum", "none")
    log_p, y = paired("kl_div", input, target)
    losses = chain(ew.exp(y), y - log_p) if log_target else chain(y, ew.log(y) - log_p)
    if reduction != "batchmean":
        return reduced("kl_div", losses, reduction)
    return wrap(_total(losses) / counted(losses.shape[0] if losses.ndim else 1, losses.dtype))
