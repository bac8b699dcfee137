"""The ridge regressions that are stacked with the ensemble's networks."""

import numpy as np
import pytest

import rabbet as rb
from rabbet.data.columns import Feature
from rabbet.train import lines

FEATURES = [
    Feature("size", "size", "number"),
    Feature("town", "town", "category", 4),
    Feature("day: trend", "day", "trend"),
]


@pytest.fixture(autouse=True)
def uncompiled():
    with rb.config.override(backend="interpreter"):
        yield


@pytest.fixture
def x():
    rng = np.random.default_rng(0)
    return np.column_stack([rng.uniform(-1, 1, 200), rng.integers(1, 4, 200), rng.random(200)])


def straight(x):
    return 2 * x[:, :1] + (x[:, 1:2] == 2) - x[:, 2:]


def fitted(x, y, networks, floors):
    model = lines.Lines(FEATURES, len(floors))
    model.fit(x, y, np.arange(len(x)) % 8, networks, floors)
    return lambda *arrays: np.asarray(model(*(rb.asarray(each, rb.float32) for each in arrays)))


def test_ridge_is_weighted_least_squares_and_a_row_is_predicted_without_its_fold(x, monkeypatch):
    monkeypatch.setattr(lines, "_PENALTIES", np.array([4.0]))
    y, weight = np.random.default_rng(1).random((2, 200))
    fold, roots = np.arange(200) % 8, np.sqrt(weight / weight.mean())
    terms = np.column_stack([x, np.ones(200)])

    def expected(rows):
        left = np.vstack([(terms * roots[:, None])[rows], 2 * np.eye(3, 4)])
        return np.linalg.lstsq(left, np.r_[(y * roots)[rows], 0, 0, 0], rcond=None)[0]

    line, held = lines._ridge(x, y, weight, fold)
    np.testing.assert_allclose(line, expected(fold >= 0))
    np.testing.assert_allclose(held[fold == 3], terms[fold == 3] @ expected(fold != 3))


def test_each_output_goes_to_whichever_predicts_it(x):
    y = np.hstack([straight(x), np.exp(straight(x)) - 1, np.cos(9 * x[:, :1])])
    networks = y * [0, 0, 1]
    predicted = fitted(x, y, networks, [None, -1, None])(x, networks)
    assert (np.std(predicted - y, axis=0) < [0.01, 0.1, 1e-6] * y.std(axis=0)).all()


def test_a_factor_may_bend(x):
    y = np.exp(2 * abs(x[:, :1]))
    assert np.median(abs(fitted(x, y, y * 0, [0])(x, y * 0) / y - 1)) < 0.04


def test_one_wild_amount_pulls_less_than_in_least_squares(x, monkeypatch):
    y = np.exp(straight(x))
    wild = np.vstack([y[:1] * 20, y[1:]])
    monkeypatch.setattr(lines, "_shares", lambda _: np.eye(3)[2])
    calm = np.std(np.log(fitted(x, wild, y, [0])(x, y) / y))
    monkeypatch.setattr(lines, "_OUTLYING", np.inf)
    assert calm < 0.6 * np.std(np.log(fitted(x, wild, y, [0])(x, y) / y))


def test_independent_errors_are_mixed_by_their_precision_whatever_one_wild_row_says():
    errors = np.random.default_rng(0).normal(size=(20_000, 2)) * [1, 2]
    np.testing.assert_allclose(lines._shares(errors), [0.8, 0.2], atol=0.015)
    errors[0] = 200, 0
    np.testing.assert_allclose(lines._shares(errors), [0.8, 0.2], atol=0.03)


def test_the_straight_line_stands_alone_if_it_is_best_and_mixing_gains_next_to_nothing():
    errors = np.random.default_rng(0).normal(size=(20_000, 2)) * [10, 1]
    assert lines._shares(errors).tolist() == [0, 1]
    assert lines._shares(errors[:, ::-1]).tolist() == [0.99, 0.01]


def test_a_trend_goes_on_but_a_number_only_so_far_and_never_below_the_floor(x):
    predict = fitted(x, straight(x), np.zeros((200, 1)), [-10])
    rows = np.array([[2.5, 1, 0], [0, 1, -20], [1e30, 1, 0], [0, 1, 1e6]])
    np.testing.assert_allclose(predict(rows, np.zeros((4, 1)))[:, 0], [5, 20, 6, -10], 0.02)
