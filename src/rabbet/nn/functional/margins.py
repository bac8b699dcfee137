"""Losses that ask for a margin between scores or distances. `losses.py` has the rules for all."""

from collections.abc import Callable
from typing import Any

from rabbet.arrays.convert import as_value
from rabbet.arrays.core import Array, wrap
from rabbet.arrays.fast_path import fast
from rabbet.base import dtypes
from rabbet.base.errors import ShapeError
from rabbet.graph.values import Value
from rabbet.nn.functional.dense import checked_labels, integer_ids, marked
from rabbet.nn.functional.losses import paired, reduced, weighted
from rabbet.nn.functional.operands import beside, fitting, floating
from rabbet.nn.functional.pairs import pairwise_distance
from rabbet.primitives import elementwise as ew
from rabbet.primitives import neural, shapes
from rabbet.primitives.indexing import gather, picked_along
from rabbet.primitives.neural import mean_over
from rabbet.primitives.pointwise import astype, where, widened
from rabbet.primitives.reductions import reduce_max, reduce_min, reduce_sum


def _hinge(x: Value) -> Value:
    """max(x, 0), whose gradient at zero is 1, as that of PyTorch's `clamp` is."""
    return where(x < 0, 0, x)


def _of_one_rank(name: str, **given: Any) -> list[Value]:
    """Broadcasting (n, 1) against (n,) would train, quietly, on every pair of rows."""
    first, *others = given.values()
    x = widened(floating(name, first))
    values = [x, *(beside(x, other) for other in others)]
    if any(value.ndim != x.ndim for value in values):
        listed = ", ".join(f"{role} {value.shape}" for role, value in zip(given, values))
        raise ShapeError(f"{name}: these must have the same number of axes: {listed}")
    return values


@fast()
def margin_ranking_loss(
    input1: Any, input2: Any, target: Any, margin: Any = 0.0, *, reduction: str = "mean"
) -> Array:
    """max(0, margin - target (input1 - input2)), for targets of 1 or -1."""
    name = "margin_ranking_loss"
    a, b, y = _of_one_rank(name, input1=input1, input2=input2, target=target)
    return reduced(name, _hinge(beside(a, margin) - y * (a - b)), reduction)


@fast()
def hinge_embedding_loss(
    input: Any, target: Any, margin: Any = 1.0, *, reduction: str = "mean"
) -> Array:
    """The input where the target is 1, and max(0, margin - input) where it is -1."""
    x, y = paired("hinge_embedding_loss", input, target)
    apart = where(ew.equal(y, 1), 0, _hinge(beside(x, margin) - x))
    return reduced("hinge_embedding_loss", apart + where(ew.equal(y, -1), 0, x), reduction)


@fast()
def cosine_embedding_loss(
    input1: Any, input2: Any, target: Any, margin: Any = 0.0, *, reduction: str = "mean"
) -> Array:
    """For rows with cosine c: 1 - c where the target is 1, max(0, c - margin) where it is -1."""
    name = "cosine_embedding_loss"
    a, b = _of_one_rank(name, input1=input1, input2=input2)
    y = beside(a, target)
    if a.ndim not in (1, 2) or y.ndim != a.ndim - 1:
        raise ShapeError(
            f"{name}: inputs of shape (N, D) need a target of shape (N,), and those of shape (D,) "
            f"one of shape (), but they have {a.shape} and {y.shape}"
        )
    ab, aa, bb = (reduce_sum(x, axes=(y.ndim,)) for x in (a * b, a * a, b * b))
    cosine = ab / ew.sqrt((aa + 1e-12) * (bb + 1e-12))
    apart = where(ew.equal(y, -1), _hinge(cosine - beside(a, margin)), 0)
    return reduced(name, where(ew.equal(y, 1), 1 - cosine, apart), reduction)


@fast()
def soft_margin_loss(input: Any, target: Any, *, reduction: str = "mean") -> Array:
    """log(1 + exp(-target input)), for targets of 1 or -1."""
    x, y = paired("soft_margin_loss", input, target)
    return reduced("soft_margin_loss", neural.softplus(-(x * y)), reduction)


@fast()
def multilabel_soft_margin_loss(
    input: Any, target: Any, weight: Any = None, *, reduction: str = "mean"
) -> Array:
    """The mean over the last axis, that of the classes, of `binary_cross_entropy_with_logits`."""
    name = "multilabel_soft_margin_loss"
    x, y = paired(name, input, target)
    if not x.ndim:
        raise ShapeError(f"{name}: the input must have shape (N, classes), not ()")
    losses = weighted(y * neural.softplus(-x) + (1 - y) * neural.softplus(x), weight)
    return reduced(name, mean_over(losses, (x.ndim - 1,)), reduction)


def _scores(name: str, input: Any) -> Value:
    """With the classes along the last axis."""
    x = widened(floating(name, input))
    if x.ndim > 2 or x.shape[-1:] == (0,):
        raise ShapeError(f"{name}: the input must have shape (N, C) or (C,), not {x.shape}")
    return shapes.reshaped(x, x.shape or (1,))


@fast()
def multi_margin_loss(
    input: Any,
    target: Any,
    p: int = 1,
    margin: Any = 1.0,
    weight: Any = None,
    *,
    reduction: str = "mean",
) -> Array:
    """The sum over wrong classes of max(0, margin - x[label] + x[class]) ** p, divided by C."""
    name = "multi_margin_loss"
    if p not in (1, 2):
        raise ShapeError(f"{name}: p must be 1 or 2, not {p}")
    x, labels = _scores(name, input), integer_ids(name, "labels", target)
    if x.ndim == 1 and labels.shape == (1,):
        x = shapes.reshaped(x, (1, *x.shape))
    rows, classes, last = x.shape[:-1], x.shape[-1], x.ndim - 1
    labels = checked_labels(name, fitting(name, "the target", labels, rows, labels.dtype), classes)
    right = picked_along(x, shapes.reshaped(labels, (*rows, 1)), last)
    short = where(marked(labels, classes, last), 0, ew.relu(beside(x, margin) - right + x))
    losses = mean_over(short if p == 1 else short * short, (last,))
    if weight is not None:
        weights = fitting(name, "the weight", weight, (classes,), x.dtype)
        losses = losses * gather(weights, labels, axes=(0,))
    return reduced(name, losses, reduction)


@fast()
def multilabel_margin_loss(input: Any, target: Any, *, reduction: str = "mean") -> Array:
    """The sum over labels and other classes of max(0, 1 - x[label] + x[class]), divided by C.

    The target has the input's shape. Each row lists its labels, up to the first -1.
    """
    name = "multilabel_margin_loss"
    x, labels = _scores(name, input), integer_ids(name, "labels", target)
    labels = shapes.reshaped(labels, labels.shape or (1,))
    labels = fitting(name, "the target", labels, x.shape, dtypes.int64)
    classes, last, steps = x.shape[-1], x.ndim - 1, shapes.positions(x.shape, x.ndim - 1)
    end = reduce_min(where(ew.equal(labels, -1), steps, as_value(classes)), axes=(last,))
    listed = steps < shapes.unreduced(end, (last,), x.shape)
    labels = checked_labels(name, where(listed, labels, 0), classes)
    pairs = (*x.shape, classes)  # the labels, and then the classes
    hits = marked(where(listed, labels, -1), classes, last + 1)
    other = ew.equal(reduce_max(astype(hits, dtypes.int32), axes=(last,)), 0)
    right, listed = (
        shapes.unreduced(each, (last + 1,), pairs)
        for each in (picked_along(x, labels, last), listed)
    )
    wrong, other = (shapes.unreduced(each, (last,), pairs) for each in (x, other))
    short = where(listed & other, ew.relu(1 - right + wrong), 0)
    return reduced(name, mean_over(reduce_sum(short, axes=(last,)), (last,)), reduction)


def _triplet_loss(
    name: str,
    given: tuple[Any, Any, Any],
    distance: Callable[[Array, Array], Any],
    margin: Any,
    swap: bool,
    reduction: str,
) -> Array:
    if not isinstance(margin, Array) and not margin > 0:
        raise ShapeError(f"{name}: margin must be above 0, not {margin}")
    roles = dict(zip(("anchor", "positive", "negative"), given))
    anchor, positive, negative = map(wrap, _of_one_rank(name, **roles))
    near, far = (as_value(distance(anchor, other)) for other in (positive, negative))
    if swap:
        far = ew.minimum(far, as_value(distance(positive, negative)))
    return reduced(name, _hinge(beside(near, margin) + near - far), reduction)


@fast()
def triplet_margin_loss(
    anchor: Any,
    positive: Any,
    negative: Any,
    margin: Any = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Array:
    """max(0, margin + d(anchor, positive) - d(anchor, negative)), where d is `pairwise_distance`.

    With `swap`, the positive stands in for the anchor where it is nearer to the negative.
    """

    def distance(a: Array, b: Array) -> Array:
        return pairwise_distance(a, b, p, eps)

    given = anchor, positive, negative
    return _triplet_loss("triplet_margin_loss", given, distance, margin, swap, reduction)


def triplet_margin_with_distance_loss(
    anchor: Any,
    positive: Any,
    negative: Any,
    *,
    distance_function: Callable[[Array, Array], Any] | None = None,
    margin: Any = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Array:
    """`triplet_margin_loss` with a distance of your own."""
    name, given = "triplet_margin_with_distance_loss", (anchor, positive, negative)
    distance = pairwise_distance if distance_function is None else distance_function
    return _triplet_loss(name, given, distance, margin, swap, reduction)
