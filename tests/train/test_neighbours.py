"""The training rows that vote beside the ensemble's networks."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import rabbet as rb
from rabbet.data.columns import Feature
from rabbet.train import neighbours

FEATURES = [*(Feature(name, name, "number") for name in "abc"), Feature("d", "d", "category", 9)]


@pytest.fixture
def recurring():
    """200 rows, each three times and in three folds, with classes that follow no rule."""
    rng = np.random.default_rng(0)
    x = np.column_stack([rng.normal(size=(200, 3)), rng.integers(1, 9, 200)])
    return x.repeat(3, axis=0), np.eye(2)[rng.integers(0, 2, 200)].repeat(3, axis=0)


def fit(x, y, fold=None, class_weight=None):
    fold = np.arange(len(x)) % 8 if fold is None else fold
    return neighbours.fit(FEATURES, x, y, fold, np.full(y.shape, 0.5), class_weight)


def said(model, x):
    with rb.config.override(backend="interpreter"):
        return np.asarray(model(rb.asarray(x, rb.float32), rb.full((len(x), 2), 0.5, rb.float32)))


@pytest.mark.parametrize("class_weight", [None, np.ones(2)], ids=["quantities", "classes"])
def test_a_recurring_row_is_recalled_and_a_far_one_is_left_to_the_networks(recurring, class_weight):
    x, y = recurring
    model, held = fit(x, y, class_weight=class_weight)
    assert abs(held - y).mean() < 0.05 and abs(said(model, x) - y).mean() < 0.05
    np.testing.assert_allclose(said(model, [[50, -70, 1e38, 0]]), 0.5, atol=1e-3)


def test_the_vote_is_kernel_regression_with_the_networks_as_one_more_row(recurring):
    x, y = recurring
    model, _ = fit(x, y)
    frequency, phase = np.asarray(model.waves, np.float64)
    rows = x[::9] + np.array([0.05, 0, 0, 0])
    new, old = (np.sin(each[:, :, None] * frequency + phase).sum(axis=1) for each in (rows, x))
    near = np.exp(-cdist(new, old, "sqeuclidean") * float(model.zoom) ** 2)
    near *= float(model.votes[0, -1])
    expected = (0.5 + near @ y) / (1 + near.sum(axis=1, keepdims=True))
    np.testing.assert_allclose(said(model, rows), expected, atol=1e-3)


def test_no_row_is_kept_unless_it_tells_of_rows_in_other_folds(recurring):
    x, y = recurring
    assert fit(x, y, np.arange(600) // 3 % 8)[0] is None
    assert fit(x, np.random.default_rng(1).permutation(y))[0] is None
    assert fit(x * 0, y)[0] is None


def test_a_vote_counts_by_the_weight_of_its_class(recurring):
    x, y = recurring
    x[:6], y[:6] = x[0], np.eye(2).repeat(3, axis=0)
    model, _ = fit(x, y, class_weight=np.array([0.5, 1.5]))
    np.testing.assert_allclose(said(model, x[:1]), [[0.25, 0.75]], atol=0.02)
