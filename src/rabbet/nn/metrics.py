"""Scores of predictions. Each takes the prediction first, gives an array, and works under jit.

A classifier's prediction is scores of shape (..., classes), or labels of the target's shape.
"""

from typing import Any

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.core import wrap
from rabbet.base import dtypes
from rabbet.base.arguments import as_int
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.nn.functional.dense import checked_labels
from rabbet.nn.functional.operands import check_option

__all__ = [
    "accuracy",
    "confusion_matrix",
    "f1_score",
    "mae",
    "precision",
    "r2_score",
    "recall",
    "rmse",
    "roc_auc",
]


def _labels(name: str, role: str, given: Any) -> Array:
    labels = rb.asarray(given)
    if labels.dtype not in dtypes.INTEGER | dtypes.BOOL:
        raise DTypeError(
            f"{name}: {role} of shape {labels.shape} must be integer labels, not {labels.dtype}. "
            "For one logit to a row, pass `logits > 0`."
        )
    return labels.astype(rb.int64)


def _has_scores(name: str, prediction: Array, target: Array) -> bool:
    if target.shape not in (prediction.shape, prediction.shape[:-1]):
        raise ShapeError(
            f"{name}: labels of shape {target.shape} need scores with one more axis, for the "
            f"classes, or labels of the same shape, not shape {prediction.shape}"
        )
    return prediction.shape != target.shape


def accuracy(prediction: Any, target: Any, top_k: int = 1) -> Array:
    """The share of labels that are among the `top_k` highest scores. Ties go to the first class."""
    name, k, scores = "accuracy", as_int(top_k, "top_k", 1), rb.asarray(prediction)
    labels = _labels(name, "the target", target)
    if not _has_scores(name, scores, labels):
        if k != 1:
            raise ShapeError("accuracy: top_k needs a score for each class")
        return (_labels(name, "the prediction", scores) == labels).mean()
    column = wrap(checked_labels(name, labels, scores.shape[-1]))[..., None]
    own, earlier = rb.take_along_axis(scores, column, axis=-1), rb.arange(scores.shape[-1]) < column
    behind = rb.where(earlier, scores < own, scores <= own)  # never so beside a NaN
    return (((~behind).sum(axis=-1) < k) & (own[..., 0] == own[..., 0])).mean()


def confusion_matrix(prediction: Any, target: Any, num_classes: int | None = None) -> Array:
    """Counts, with a row for each true class and a column for each predicted one.

    `num_classes` comes from the scores or, outside jit, from the largest label.
    """
    name, guess = "confusion_matrix", rb.asarray(prediction)
    labels = _labels(name, "the target", target)
    if _has_scores(name, guess, labels):
        classes, guess = guess.shape[-1], guess.argmax(axis=-1)
    else:
        guess = _labels(name, "the prediction", guess)
        known = num_classes is not None or labels.size == 0
        classes = 0 if known else int(rb.maximum(guess, labels).max()) + 1
    classes = classes if num_classes is None else as_int(num_classes, "num_classes", 1)
    rows, columns = (wrap(checked_labels(name, x.reshape(-1), classes)) for x in (labels, guess))
    return rb.zeros((classes, classes), rb.int64, device=labels.device).at[rows, columns].add(1)


def _rate(name: str, of_truth: float, counts: Array, average: str | None) -> Array:
    """Hits over a blend of how often a class is true and how often it is predicted."""
    hits = rb.where(rb.eye(len(counts), dtype=rb.bool), counts, 0).sum(axis=0)
    true, predicted = counts.sum(axis=1), counts.sum(axis=0)
    tries = true * of_truth + predicted * (1 - of_truth)
    rates = rb.where(tries > 0, hits / tries, 0)
    if average is None:
        return rates
    check_option(name, "average", average, "macro", "micro", "weighted", "binary")
    if average == "binary":
        if len(counts) > 2:
            raise ShapeError(f"{name}: average='binary' is for two classes, not {len(counts)}")
        return rates[1:].sum()
    shares = {"macro": true + predicted > 0, "micro": tries, "weighted": true}[average]
    return (rates * shares).sum() / shares.sum()


def precision(
    prediction: Any, target: Any, num_classes: int | None = None, average: str | None = "macro"
) -> Array:
    """The share of each class's predictions that are right; zero if it is never predicted.

    `average` is "macro" (over the classes that occur), "micro", "weighted" (by true counts),
    "binary" (class 1 alone), or None for each class's own.
    """
    return _rate("precision", 0.0, confusion_matrix(prediction, target, num_classes), average)


def recall(
    prediction: Any, target: Any, num_classes: int | None = None, average: str | None = "macro"
) -> Array:
    """The share of each class that is found, averaged as for `precision`."""
    return _rate("recall", 1.0, confusion_matrix(prediction, target, num_classes), average)


def f1_score(
    prediction: Any, target: Any, num_classes: int | None = None, average: str | None = "macro"
) -> Array:
    """The harmonic mean of each class's precision and recall, averaged as for `precision`."""
    return _rate("f1_score", 0.5, confusion_matrix(prediction, target, num_classes), average)


def roc_auc(prediction: Any, target: Any) -> Array:
    """The chance that a row of class 1 scores above one of class 0, with ties counted as half.

    `prediction` is one score to a row, or the logits or probabilities of both classes. It is NaN
    if a class is absent or a score is NaN.
    """
    scores = rb.asarray(prediction, rb.float64)
    labels = wrap(checked_labels("roc_auc", _labels("roc_auc", "the target", target), 2))
    if _has_scores("roc_auc", scores, labels):
        if scores.shape[-1] > 2:
            raise ShapeError(f"roc_auc is for two classes, not {scores.shape[-1]}")
        scores = scores[..., 1] - scores[..., 0] if scores.shape[-1] == 2 else scores[..., 0]
    scores, labels = scores.reshape(-1), labels.reshape(-1)
    ordered, positives = rb.sort(scores), labels.sum().astype(rb.float64)
    ranks = rb.searchsorted(ordered, scores) + rb.searchsorted(ordered, scores, side="right")
    wins = ((ranks * labels).sum() - positives * positives) / 2
    return rb.where(rb.isnan(scores).any(), rb.nan, wins / positives / (1 - labels).sum())


def _numbers(name: str, prediction: Any, target: Any) -> tuple[Array, Array]:
    guess, truth = rb.asarray(prediction, rb.float64), rb.asarray(target, rb.float64)
    if guess.shape != truth.shape and guess.shape != (*truth.shape, 1):
        raise ShapeError(
            f"{name}: the prediction has shape {guess.shape}, the target {truth.shape}"
        )
    return guess.reshape(truth.shape) - truth, truth


def rmse(prediction: Any, target: Any) -> Array:
    """The root of the mean squared error."""
    return rb.sqrt(rb.square(_numbers("rmse", prediction, target)[0]).mean())


def mae(prediction: Any, target: Any) -> Array:
    """The mean absolute error."""
    return abs(_numbers("mae", prediction, target)[0]).mean()


def r2_score(prediction: Any, target: Any) -> Array:
    """One less the share of the target's variance that is unexplained, averaged over columns."""
    error, truth = _numbers("r2_score", prediction, target)
    left, whole = rb.square(error).mean(axis=0), truth.var(axis=0)
    return rb.where(whole == 0, left == 0, 1 - left / whole).mean()
