import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator, estimator_checks_generator
from support.children import in_child
from support.runs import blobs

import rabbet as rb
from rabbet.train import Classifier, Regressor

pytestmark = pytest.mark.filterwarnings("ignore::rabbet.data.DataWarning")
SMALL = {"members": 2, "width": 16, "depth": 1, "epochs": 6, "batch_size": 16, "lr": 0.3}
QUICK_CHECKS = {
    "check_estimators_unfitted",
    "check_no_attributes_set_in_init",
    "check_parameters_default_constructible",
    "check_set_params",
    "check_complex_data",
    "check_estimators_empty_data_messages",
    "check_fit1d",
    "check_fit2d_1sample",
    "check_requires_y_none",
    "check_supervised_y_no_nan",
}


@pytest.fixture
def uncompiled():
    with rb.config.override(backend="interpreter"):
        yield


def shop(rows=64):
    """A table with text, dates and gaps, and sales that follow from the words."""
    rng = np.random.default_rng(0)
    good = rng.random(rows) < 0.5
    table = {
        "y": [None, *rng.normal(size=rows - 1).tolist()],
        "town": [None, *rng.choice(["York", "Köln"], rows - 1).tolist()],
        "day": pd.date_range("2024-01-01", periods=rows).to_pydatetime().tolist(),
        "says": [f"a {'good' if each else 'bad'} day {n}" for n, each in enumerate(good)],
    }
    return table, good


@pytest.mark.full
@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_all_of_scikit_learns_checks_pass(kind):
    check_estimator(kind(), on_skip=None)


@pytest.mark.parametrize("kind", [Classifier, Regressor])
def test_scikit_learns_checks_that_need_no_training_pass(kind):
    checks = {check.func.__name__: (x, check) for x, check in estimator_checks_generator(kind())}
    for name in QUICK_CHECKS:
        estimator, check = checks[name]
        check(estimator)


def test_a_classifier_learns_from_a_table_and_keeps_its_labels(uncompiled):
    table, good = shop()
    frame, labels = pd.DataFrame(table), np.where(good, "NA", "no")
    stream = rb.random.get_state()
    fitted = Classifier(**SMALL, class_weight={"NA": 1.5}).fit(frame, labels)
    assert pickle.dumps(rb.random.get_state()) == pickle.dumps(stream)
    kinds = {feature.column: feature.kind for feature in fitted.predictor_.encoder.features}
    assert kinds.keys() == table.keys() and kinds["says"] == "word"
    assert fitted.classes_.tolist() == ["NA", "no"] and fitted.score(frame, labels) > 0.9
    again = pickle.loads(pickle.dumps(fitted))
    chances = again.predict_proba(pl.DataFrame(table))
    np.testing.assert_array_equal(chances, fitted.predict_proba(frame))
    np.testing.assert_array_equal(again.predictor_.predict(table), fitted.predict(frame))
    with pytest.raises(ValueError, match="feature names should match"):
        fitted.predict(frame[["town", "y", "day", "says"]])
    with pytest.raises(ValueError, match="class_weight names 'yes'"):
        clone(fitted).set_params(class_weight={"yes": 2}).fit(frame, labels)


def test_columns_may_be_given_by_name_position_or_mask():
    estimator = Regressor()
    estimator._names = ["a", "b", "c"]
    for columns in ("c", 2, ["c"], np.array([2]), [False, False, True]):
        assert estimator._named(columns) == ["c"]


@pytest.mark.full
def test_a_regressor_learns_several_targets_from_a_matrix():
    x, labels = blobs(60)
    y = np.column_stack([100.0 * labels - 50, -labels])
    fitted = Regressor(**SMALL, categorical=[4]).fit(np.column_stack([x, labels]), y)
    assert fitted.predictor_.encoder.features[-1].kind == "category"
    assert fitted.score(np.column_stack([x, labels]), y) > 0.7


@pytest.mark.full
def test_a_search_over_a_pipeline_runs_in_other_processes_and_pickles():
    x, y = blobs(90)
    pipeline = make_pipeline(StandardScaler(), Classifier(**SMALL))
    grid = {"classifier__lr": np.array([1e-6, 0.07])}
    search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2, scoring="neg_log_loss").fit(x, y)
    assert search.best_params_ == {"classifier__lr": 0.07}
    assert np.mean(pickle.loads(pickle.dumps(search)).predict(x) == y) > 0.85


def test_training_does_not_need_scikit_learn():
    def without():
        import sys

        sys.modules["sklearn"] = None
        exec("from rabbet.train import *", names := {})
        try:
            names["Classifier"]()
        except ImportError as error:
            return str(error)

    assert "rabbet[sklearn]" in in_child(without)
