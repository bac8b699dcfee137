"""Connectionist temporal classification (Graves et al., 2006): the forward algorithm as a scan."""

import math
from typing import Any

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.arrays.named import shown
from rabbet.base import dtypes
from rabbet.base.arguments import as_int
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import Dim, least, product
from rabbet.graph.interpreter import fold
from rabbet.nn.functional.dense import checked_labels, integer_ids
from rabbet.nn.functional.losses import reduced
from rabbet.nn.functional.operands import check_option, fitting, floating
from rabbet.primitives import shapes
from rabbet.primitives.checks import require
from rabbet.primitives.pointwise import widened
from rabbet.transforms import scan, stop_gradient

_NAME = "ctc_loss"


def _require(holds: Array, message: str) -> None:
    require(as_value(holds), message=f"{_NAME}: {message}")


def _lengths(role: str, given: Any, rows: Dim, most: Any) -> Array:
    value = integer_ids(_NAME, role, rb.asarray(given))
    value = shapes.reshaped(value, (product(value.shape),))
    lengths = wrap(fitting(_NAME, role, value, (rows,), dtypes.int64))
    _require((lengths >= 0) & (lengths <= most), f"{role} must be from 0 to {most}")
    return lengths


def _padded(joined: Array, lengths: Array, steps: Dim) -> Array:
    """Targets that lie end to end, as rows. No path can spell more labels than it has steps."""
    known, total = fold(as_value(lengths)), as_value(joined).shape[0]
    width = least(total, steps) if known is None else int(known.max(initial=0))
    _require(lengths.sum() == joined.shape[0], "target_lengths must add up to the targets' length")
    places = (rb.cumulative_sum(lengths) - lengths)[:, None] + rb.arange(shown(width))
    return joined[rb.minimum(places, joined.shape[0] - 1)]


def _log_sum(*terms: Array) -> Array:
    peak = terms[0]
    for term in terms[1:]:
        peak = rb.maximum(peak, term)
    peak = stop_gradient(rb.where(peak == -math.inf, 0, peak))
    first, *others = (rb.exp(term - peak) for term in terms)
    return rb.log(sum(others, first)) + peak


def _from_before(x: Array) -> Array:
    """Each state's left neighbour, and for the first nothing."""
    return rb.pad(x, ((0, 0), (1, 0)), constant_values=-math.inf)


def _log_likelihoods(log_p: Array, labels: Array, blank: int, live: Array, counts: Array) -> Array:
    """The states are kept as two arrays: after label i, and in the blanks before label i."""
    of_labels = rb.take_along_axis(log_p, labels[None], axis=2)
    # Between two equal labels there must be a blank.
    may_skip = labels != rb.pad(labels, ((0, 0), (1, 0)))[:, :-1]

    def step(state: tuple[Array, Array], now: tuple[Array, Array, Array]) -> Any:
        (in_blank, in_label), (blank_now, label_now, goes_on) = state, now
        previous = _from_before(in_label)
        skipped = rb.where(may_skip, previous[:, :-1], -math.inf)
        new_blank = _log_sum(in_blank, previous) + blank_now
        new_label = _log_sum(in_label, in_blank[:, :-1], skipped) + label_now
        return (
            rb.where(goes_on, new_blank, in_blank),
            rb.where(goes_on, new_label, in_label),
        ), None

    nowhere = rb.full(labels.shape, -math.inf, log_p.dtype)
    start = rb.pad(nowhere, ((0, 0), (1, 0))), nowhere
    (in_blank, in_label), _ = scan(
        step, start, (log_p[..., blank, None], of_labels, live[..., None])
    )
    last = rb.minimum(counts, labels.shape[1])[:, None]
    ends = [rb.take_along_axis(x, last, axis=1)[:, 0] for x in (in_blank, _from_before(in_label))]
    return rb.where(counts > labels.shape[1], -math.inf, _log_sum(*ends))


def ctc_loss(
    log_probs: Any,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    blank: Any = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Array:
    """The negative log-likelihood of label sequences, over all their alignments with the input.

    `log_probs` is the `log_softmax` of scores of shape (T, N, C), or (T, C). The gradient is
    PyTorch's, which holds only for such an input. `targets` is padded rows (N, S), or all of them
    end to end. "mean" first divides each loss by its target's length. An input that is too short
    for its target has an infinite loss, or with `zero_infinity` none.
    """
    check_option(_NAME, "reduction", reduction, "mean", "sum", "none")
    x, labels = widened(floating(_NAME, log_probs)), wrap(integer_ids(_NAME, "targets", targets))
    if x.ndim not in (2, 3) or labels.ndim not in (1, 2):
        raise ShapeError(
            f"{_NAME}: log_probs must have shape (T, N, C) and targets (N, S), not {x.shape} and "
            f"{labels.shape}"
        )
    log_p = wrap(x) if x.ndim == 3 else wrap(x)[:, None]
    steps, rows, classes = as_value(log_p).shape
    blank = as_int(blank, f"{_NAME}: blank", 0)
    checked_labels(f"{_NAME}: blank", blank, classes)
    durations = _lengths("input_lengths", input_lengths, rows, shown(steps))
    counts = _lengths("target_lengths", target_lengths, rows, labels.shape[-1])
    if labels.ndim == 1:
        labels = _padded(labels, counts, steps) if x.ndim == 3 else labels[None]
    labels = wrap(
        fitting(_NAME, "targets", labels, (rows, as_value(labels).shape[1]), dtypes.int64)
    )
    used = rb.arange(labels.shape[1]) < counts[:, None]
    labels = wrap(checked_labels(_NAME, rb.where(used, labels, blank), classes))
    live = rb.arange(shown(steps))[:, None] < durations
    losses = -_log_likelihoods(log_p, labels, blank, live, counts)
    # PyTorch's gradient includes that of each step's total probability, which is a constant 1.
    totals = rb.exp(rb.where(live[..., None], log_p, -math.inf))
    losses = losses + (totals - stop_gradient(totals)).sum(axis=(0, 2))
    if zero_infinity:
        losses = rb.where(losses == math.inf, 0, losses)
    if reduction == "mean":
        losses = losses / rb.maximum(counts, 1).astype(losses.dtype)
    return reduced(_NAME, shapes.reshaped(as_value(losses), x.shape[1:-1]), reduction)
