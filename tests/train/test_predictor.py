import csv
import io
import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from support import samples
from support.runs import blobs, quiet_run, small_model, small_recipe

import rabbet as rb
from rabbet import data, train


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """A folder with test.csv, and runs that learnt `kind` and `price` with it as test rows."""
    folder = tmp_path_factory.mktemp("tables")
    test = samples.write_table(folder / "test.csv", 50, seed=1)
    path, reports = samples.write_table(folder / "train.csv"), {}
    for target, other in [("kind", "price"), ("price", "kind")]:
        recipe = small_recipe(path, target, data={"test_data": test, "ignore": other})
        reports[target] = quiet_run(recipe, folder / target).report
    return folder, reports


def test_the_scores_of_two_classes_are_scikit_learns(tables):
    folder, reports = tables
    known, test = (pd.read_csv(folder / name)["kind"] for name in ("train.csv", "test.csv"))
    predictor, report = train.load(folder / "kind"), reports["kind"]
    assert predictor.classes == ("big", "small")
    assert report["test_accuracy"] == np.mean(predictor.predict(folder / "test.csv") == test) > 0.9
    assert report["baseline_accuracy"] == np.mean(test == known.mode()[0])
    chances = predictor.predict_proba(folder / "test.csv")[:, 1]
    assert report["test_auc"] == pytest.approx(metrics.roc_auc_score(test, chances))


def test_regression_is_scored_and_predicted_in_the_targets_own_units(tables):
    folder, reports = tables
    known, test = (pd.read_csv(folder / name)["price"] for name in ("train.csv", "test.csv"))
    predictor, report = train.load(folder / "price"), reports["price"]
    errors = [
        metrics.root_mean_squared_error(test, guess)
        for guess in (predictor.predict(folder / "test.csv"), np.full(50, known.mean()))
    ]
    assert [report["test_rmse"], report["baseline_rmse"]] == pytest.approx(errors, rel=1e-5)
    assert errors[0] < errors[1] / 3
    with pytest.raises(rb.FormatError, match="Use predict"):
        predictor.predict_proba(folder / "test.csv")


def test_a_path_a_frame_a_dict_and_an_array_of_any_length_share_one_program(tables):
    folder, _ = tables
    predictor, frame = train.load(folder / "kind"), pd.read_csv(folder / "test.csv")
    expected = predictor.predict_proba(folder / "test.csv")
    np.testing.assert_allclose(expected.sum(axis=1), 1)
    shuffled = {name.upper(): frame[name].tolist() for name in ("age", "price", "town", "size")}
    for rows in (frame, shuffled, frame[["size", "town", "age"]].to_numpy()):
        np.testing.assert_array_equal(predictor.predict_proba(rows), expected)
    for length in (0, 1, 129, 300):
        rows = np.arange(length) % 50
        np.testing.assert_allclose(predictor.predict_proba(frame.iloc[rows]), expected[rows], 1e-5)
    assert predictor._forward.cache_info().misses == 1


def test_rows_are_scored_against_the_column_that_is_asked_for():
    table = {"x": [1.0, 2.0, 4.0], "price": [1.5, 2.5, 3.5]}
    encoder = data.load(table, target="price", encoding="features", test_fraction=0).encoder
    predictor = train.Predictor(rb.nn.Identity(), encoder)
    table["paid"] = predictor.predict(table) + 0.25
    assert predictor.evaluate(table, target="paid")["test_mae"] == pytest.approx(0.25, 1e-4)


def test_an_unseen_category_is_counted_and_a_missing_column_is_named(tables):
    predictor = train.load(tables[0] / "kind")
    with pytest.warns(data.DataWarning, match=r"2 rows with an unseen category \('Oslo'\)"):
        labels = predictor.predict({"size": [25, 195], "town": ["Oslo"] * 2, "age": [5, 5]})
    assert labels.tolist() == ["small", "big"]
    with pytest.raises(data.DataError, match="no column 'town'"):
        predictor.predict({"size": [25], "age": [5]})


def test_users_text_cannot_become_a_formula(tmp_path):
    rows = [["x", "label"], *([str(n % 2), ["=1+1", "@SUM(A1)"][n % 2]] for n in range(30))]
    (tmp_path / "a.csv").write_text(samples.as_csv(rows))
    predictor = quiet_run(small_recipe(tmp_path / "a.csv", "label"), tmp_path / "run").predictor
    notes = ["+cmd|x", "-2+3", "-2.5", "a;=1", 'say "hi",\nbye']
    predictor.write_csv({"x": [0, 1, 0, 1, 0], "=id": notes}, file := io.StringIO(), keep="=id")
    header, *lines = csv.reader(io.StringIO(file.getvalue()))
    assert header == ["'=id", "prediction", "probability_=1+1", "probability_@SUM(A1)"]
    assert [line[0] for line in lines] == ["'+cmd|x", "'-2+3", *notes[2:]]
    assert [line[1] for line in lines[:2]] == ["'=1+1", "'@SUM(A1)"]
    assert '"a;=1"' in file.getvalue()


def test_an_unfinished_run_predicts_from_its_checkpoint(tables, tmp_path):
    folder, _ = tables
    copy = shutil.copytree(folder / "kind", tmp_path / "run")
    (copy / "model.safetensors").unlink()
    with pytest.warns(data.DataWarning, match="has not finished"):
        chances = train.load(copy).predict_proba(folder / "test.csv")
    expected = train.load(folder / "kind").predict_proba(folder / "test.csv")
    np.testing.assert_array_equal(chances, expected)


def test_loading_a_model_does_not_move_the_random_stream(tables):
    rb.random.seed(3)
    expected = np.asarray(train.load(tables[0] / "kind") and rb.nn.Linear(2, 2).weight)
    rb.random.seed(3)
    np.testing.assert_array_equal(rb.nn.Linear(2, 2).weight, expected)


def test_a_pickle_predicts_in_another_process_once_the_run_is_gone(tables, tmp_path):
    rows, run = tables[0] / "test.csv", shutil.copytree(tables[0] / "kind", tmp_path / "run")
    predictor = train.load(run)
    expected = predictor.predict_proba(rows)
    shutil.rmtree(run)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        np.testing.assert_array_equal(pool.submit(predictor.predict_proba, rows).result(), expected)
    assert pickle.loads(pickle.dumps(predictor)).evaluate(rows) == predictor.evaluate(rows)


def test_a_deep_copy_has_weights_of_its_own(tables):
    predictor, rows = train.load(tables[0] / "price"), tables[0] / "test.csv"
    expected, twin = predictor.predict(rows), deepcopy(predictor)
    for weights in predictor.model.parameters():
        weights[...] = 0
    assert np.ptp(predictor.predict(rows)) == 0
    np.testing.assert_array_equal(twin.predict(rows), expected)


def test_a_model_that_is_training_predicts_without_dropout_and_goes_on_training():
    x, y = blobs()
    model = small_model(rb.nn.Dropout(0.5))
    predictor = train.Predictor(model, data.load((x, y)).encoder)
    expected = np.asarray(rb.nn.functional.softmax(model.eval()(x), 1))
    for modes in [(False, False), (True, True), (False, True), (False, False), (True, True)]:
        model.train(modes[0])[1].train(modes[1])
        for _ in range(2):
            np.testing.assert_allclose(predictor.predict_proba(x), expected, 1e-5)
            assert (model.training, model[1].training) == modes
