"""A model's scores on labelled rows, beside those of a model that ignores its inputs."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rabbet.data import Encoder
from rabbet.data.errors import counted, note, quoted
from rabbet.nn.metrics import roc_auc

# With more classes or targets than this, there is no score for each.
_MOST_LISTED = 20


def softmax(logits: NDArray[Any]) -> NDArray[np.float64]:
    """Probabilities in float64, so that each row sums to 1 as closely as users check."""
    powers = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def log_loss(logits: NDArray[Any], codes: NDArray[Any]) -> float:
    """Over the rows of known classes, of which there must be one."""
    known = logits[codes >= 0]
    own = known[np.arange(len(known)), codes[codes >= 0]]
    return float(np.mean(np.logaddexp.reduce(known, axis=1) - own))


def scores_of(
    outputs: NDArray[Any], targets: NDArray[Any], encoder: Encoder, usual: NDArray[Any]
) -> dict[str, float]:
    """The scores that suit the task. The constant's classes have their shares among `usual`."""
    if encoder.classes is None:
        return _quantity_scores(outputs, targets, encoder)
    counts = np.bincount(usual[usual >= 0], minlength=encoder.outputs)
    return _class_scores(outputs, targets, counts, encoder.classes)


def _class_scores(
    logits: NDArray[Any], codes: NDArray[Any], counts: NDArray[Any], classes: tuple[Any, ...]
) -> dict[str, float]:
    right, known = logits.argmax(axis=1) == codes, codes[codes >= 0]
    scores = {
        "test_accuracy": float(np.mean(right)),
        "baseline_accuracy": float(np.mean(codes == counts.argmax())),
    }
    if not len(known):
        return scores
    if len(classes) == 2 and (codes == 0).any() and (codes == 1).any():
        scores["test_auc"] = float(roc_auc(logits[codes >= 0], known))
    scores["test_log_loss"] = log_loss(logits, codes)
    # A class that was declared and never seen counts as half a row, to keep this finite.
    shares = np.maximum(counts, 0.5) / counts.sum()
    scores["baseline_log_loss"] = float(-np.log(shares[known]).mean())
    present, sizes = np.unique(known, return_counts=True)
    recalls = np.bincount(codes[right], minlength=len(classes))[present] / sizes
    scores["test_recall"] = float(recalls.mean())
    if len(classes) <= _MOST_LISTED:
        scores |= {f"test_recall_{classes[c]}": r for c, r in zip(present, recalls.tolist())}
    return scores


def _root_mean_square(values: NDArray[Any]) -> NDArray[np.float64]:
    # Squares would overflow or vanish in very small or very large units.
    return np.hypot.reduce(np.abs(values), axis=0) / len(values) ** 0.5


def _quantity_scores(
    outputs: NDArray[Any], targets: NDArray[Any], encoder: Encoder
) -> dict[str, float]:
    """In the targets' own units. The constant is training's mean."""
    truth = encoder.decode(targets).reshape(targets.shape)
    errors, constant = (
        encoder.decode(scaled).reshape(targets.shape) - truth
        for scaled in (outputs, np.zeros_like(outputs))
    )
    scores = {
        "test_rmse": float(_root_mean_square(errors.ravel())),
        "baseline_rmse": float(_root_mean_square(constant.ravel())),
        "test_mae": float(np.abs(errors).mean()),
    }
    each = _root_mean_square(errors)
    if np.ptp(targets, axis=0).all():
        spreads = _root_mean_square(truth - truth.mean(axis=0))
        scores["test_r2"] = float(np.mean(1 - (each / spreads) ** 2))
    if 1 < len(encoder.target_names) <= _MOST_LISTED:
        scores |= {f"test_rmse_{name}": e for name, e in zip(encoder.target_names, each.tolist())}
    return scores


def note_if_no_better(scores: Mapping[str, float], weighted: bool = False) -> None:
    """Warn of a model that a constant would match. Class weights give up log-loss for recall."""
    name = "rmse" if "test_rmse" in scores else "log_loss"
    if f"test_{name}" not in scores or scores[f"test_{name}"] < scores[f"baseline_{name}"]:
        return
    if not (weighted and scores["test_recall"] > 0.5):
        note(
            f"The model is no better than a constant on the test rows: its "
            f"{'RMSE' if name == 'rmse' else 'log-loss'} is {scores[f'test_{name}']:,.4g}, and the "
            f"constant's {scores[f'baseline_{name}']:,.4g}. The inputs may say little about the "
            "target, the model may have overfitted, or these rows may be unlike training's."
        )


def note_if_overlooked(logits: NDArray[Any], codes: NDArray[Any], classes: tuple[Any, ...]) -> None:
    """Warn if the model misses most of a rare class, which accuracy hides."""
    sizes = np.bincount(codes[codes >= 0], minlength=len(classes))
    found = np.bincount(codes[logits.argmax(axis=1) == codes], minlength=len(classes))
    overlooked = np.flatnonzero((2 * found < sizes) & (4 * sizes < sizes.max()))
    if len(overlooked):
        code = overlooked[sizes[overlooked].argmax()]
        note(
            f"The model finds {found[code]:,} of the {counted(sizes[code], 'test row')} of the "
            f"rare class {quoted(classes[code])}. To find more, at the price of false alarms, "
            "give --class-weight balanced."
        )
