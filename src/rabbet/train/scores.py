"""A model's score on the test rows, beside that of a model that ignores its inputs."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rabbet.data import Encoder
from rabbet.nn.metrics import roc_auc


def softmax(logits: NDArray[Any]) -> NDArray[np.float64]:
    """Probabilities in float64, so that each row sums to 1 as closely as users check."""
    powers = np.exp(logits.astype(np.float64) - logits.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def class_scores(
    logits: NDArray[Any], codes: NDArray[Any], training_codes: NDArray[Any]
) -> dict[str, float]:
    """Accuracy, the accuracy of always naming training's commonest class, and AUC for two."""
    scores = {
        "test_accuracy": float(np.mean(logits.argmax(axis=1) == codes)),
        "baseline_accuracy": float(np.mean(codes == np.bincount(training_codes).argmax())),
    }
    if logits.shape[1] == 2 and (codes == 0).any() and (codes == 1).any():
        scores["test_auc"] = float(roc_auc(logits[codes >= 0], codes[codes >= 0]))
    return scores


def quantity_scores(
    outputs: NDArray[Any], targets: NDArray[Any], encoder: Encoder
) -> dict[str, float]:
    """The root mean squared error in the targets' own units, and that of training's mean."""
    truth = encoder.decode(targets)

    def rmse(scaled: NDArray[Any]) -> float:
        # Squares would overflow or vanish in very small or very large units.
        return float(
            np.hypot.reduce(np.abs(encoder.decode(scaled) - truth).ravel()) / truth.size**0.5
        )

    return {"test_rmse": rmse(outputs), "baseline_rmse": rmse(np.zeros_like(outputs))}
