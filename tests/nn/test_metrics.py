import numpy as np
import pytest
from sklearn import metrics as oracle
from support.modes import sample
from support.transforms import both_modes

from rabbet.nn import metrics

SCORES, TRUTH = sample((60, 5), np.float32), sample(60, np.uint8, 1) % 4
GUESS, SIDES = SCORES.argmax(1), TRUTH % 2
VALUES = SCORES + sample((60, 5), np.float32, 2)
TIED = SCORES[:, 0].round()
CASES = {
    "accuracy": (metrics.accuracy, SCORES, TRUTH, oracle.accuracy_score(TRUTH, GUESS)),
    "accuracy of labels": (metrics.accuracy, GUESS, TRUTH, oracle.accuracy_score(TRUTH, GUESS)),
    "top 2": (
        lambda *pair: metrics.accuracy(*pair, top_k=2),
        *(SCORES, TRUTH, oracle.top_k_accuracy_score(TRUTH, SCORES, k=2, labels=range(5))),
    ),
    "confusion": (metrics.confusion_matrix, SCORES, TRUTH, oracle.confusion_matrix(TRUTH, GUESS)),
    "auc with ties": (metrics.roc_auc, TIED, SIDES, oracle.roc_auc_score(SIDES, TIED)),
    "auc of one class": (metrics.roc_auc, TIED, SIDES * 0, np.nan),
    "rmse": (metrics.rmse, SCORES, VALUES, oracle.mean_squared_error(VALUES, SCORES) ** 0.5),
    "mae": (metrics.mae, SCORES, VALUES, oracle.mean_absolute_error(VALUES, SCORES)),
    "r2": (metrics.r2_score, SCORES, VALUES, oracle.r2_score(VALUES, SCORES)),
    "nan is never right": (metrics.accuracy, SCORES * np.nan, TRUTH, 0),
}


@both_modes
@pytest.mark.parametrize("name", CASES)
def test_a_metric_is_scikit_learns(mode, name):
    metric, prediction, target, expected = CASES[name]
    np.testing.assert_allclose(mode(metric)(prediction, target), expected, rtol=1e-5)


@pytest.mark.parametrize("average", ["macro", "micro", "weighted", "binary", None])
@pytest.mark.parametrize("name", ["precision", "recall", "f1_score"])
def test_each_average_is_scikit_learns(name, average):
    guess, truth = (GUESS % 2, SIDES) if average == "binary" else (GUESS, TRUTH)
    theirs = getattr(oracle, name.removesuffix("_score") + "_score")
    expected = theirs(truth, guess, average=average, zero_division=0)
    np.testing.assert_allclose(getattr(metrics, name)(guess, truth, average=average), expected)


def test_shapes_that_would_broadcast_are_refused():
    with pytest.raises(ValueError, match="shape"):
        metrics.accuracy(SCORES, TRUTH[:, None])
    with pytest.raises(ValueError, match="shape"):
        metrics.rmse(TIED, TIED[:, None])
