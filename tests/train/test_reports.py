"""Scores, warnings, class weights and `rabbet evaluate`."""

import json
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics
from support import samples
from support.runs import command, quiet_run, small_recipe

import rabbet as rb
from rabbet import data, nn, train
from rabbet.train import Recipe, RecipeError
from rabbet.train.importance import permutation_importance

MODELS = {"layers": 'layers = ["Linear"]', "ensemble": "members = 2\nwidth = 8\ndepth = 1"}


@pytest.fixture(autouse=True)
def interpreted_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with rb.config.override(backend="interpreter"):
        yield


def trained(model, *arguments):
    Path("r.toml").write_text(f"[model]\n{MODELS[model]}\n[optimizer]\nlr = 0.2")
    options = "--out", "run", "--overwrite", "--epochs", 5, "--batch-size", 200, "-q"
    ending = command("train", "r.toml", "--data", "a.csv", "--no-plots", *options, *arguments)
    assert ending.status == 0, ending.err
    return ending, json.loads(Path("run/report.json").read_text())


@pytest.mark.parametrize("model", MODELS)
def test_a_missed_rare_class_is_pointed_out_and_class_weights_find_it(model):
    rare = np.arange(2000) % 40 == 0
    a = np.random.default_rng(0).normal(1.3 * rare)
    pd.DataFrame({"a": a, "fraud": rare.astype(int)}).to_csv("a.csv", index=False)
    ending, report = trained(model, "--target", "fraud")
    assert report["test_accuracy"] > 0.95 and report["test_recall_1"] < 0.2
    assert "rare class '1'" in ending.err and "--class-weight balanced" in ending.err
    assert "Mean recall" in ending.out
    for weight in ("balanced", "1=39"):
        ending, report = trained(model, "--target", "fraud", "--class-weight", weight)
        assert min(report["test_recall_0"], report["test_recall_1"]) >= 0.6 and not ending.err


@pytest.mark.parametrize(
    ("target", "weight", "words"),
    [
        ("price", "balanced", "not to regression"),
        ("kind", {"bigg": 2}, "Did you mean 'big'"),
        ("kind", {"big": -1}, "at least 0"),
        ("kind", {"big": 0, "small": 0}, "every class a weight of 0"),
    ],
)
def test_class_weights_that_cannot_apply_are_refused(tmp_path, target, weight, words):
    path = samples.write_table(tmp_path / "a.csv")
    with pytest.raises(RecipeError, match=words):
        quiet_run(small_recipe(path, target, train={"class_weight": weight}), "run")


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("target", ["town", "price"])
def test_a_model_of_all_rows_is_scored_on_others_as_scikit_learn_does(tmp_path, model, target):
    samples.write_table(tmp_path / "a.csv")
    truth = pd.read_csv(samples.write_table(tmp_path / "new.csv", 50, seed=1))[target]
    ending, report = trained(model, "--target", target, "--test-fraction", 0)
    assert (report["train_rows"], report["test_rows"]) == (120, 0)
    assert "No rows were held out" in ending.out
    predictor = train.load("run")
    guesses = predictor.predict("new.csv")
    if target == "price":
        expected = {
            "test_rmse": metrics.root_mean_squared_error(truth, guesses),
            "test_mae": metrics.mean_absolute_error(truth, guesses),
            "test_r2": metrics.r2_score(truth, guesses),
        }
    else:
        shares = np.tile(truth.value_counts(normalize=True).sort_index(), (50, 1))
        expected = {
            "test_log_loss": metrics.log_loss(truth, predictor.predict_proba("new.csv")),
            "baseline_log_loss": metrics.log_loss(truth, shares),
            "test_recall": metrics.balanced_accuracy_score(truth, guesses),
            "test_recall_York": np.mean(guesses[truth == "York"] == "York"),
        }
    scores = json.loads(command("evaluate", "run", "new.csv", "--json").out)
    assert {name: scores[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert "on 50 rows" in command("evaluate", "run", "new.csv").out
    pd.read_csv("new.csv").drop(columns=target).to_csv("bare.csv", index=False)
    refusal = command("evaluate", "run", "bare.csv")
    assert refusal.status == 1 and f"no column '{target}'" in refusal.err


def test_only_a_model_that_is_no_better_than_a_constant_gets_the_warning(tmp_path):
    samples.write_table(tmp_path / "a.csv")
    assert "no better" not in trained("layers", "--target", "price", "--epochs", 20)[0].err
    rows = pd.read_csv("a.csv")
    with pytest.warns(data.DataWarning, match="no better than a constant"):
        train.load("run").evaluate(rows.assign(price=rows["price"].to_numpy()[::-1]))


@pytest.mark.parametrize("encoding", ["one-hot", "features"])
def test_shuffling_finds_the_one_column_that_a_model_uses(encoding):
    a, b = np.random.default_rng(0).normal(size=(2, 2000))
    columns = {"a": a, "kind": np.where(b > 0, "p", "q"), "b": b, "y": a}
    splits = data.load(columns, target="y", encoding=encoding)
    x, y = splits.train.take(range(100))
    model = nn.Linear(x.shape[1], 1)
    model.weight[...] = 0
    model.weight[0, 0], model.bias[0] = np.polyfit(x[:, 0], y[:, 0], 1)
    rises = permutation_importance(train.Predictor(model, splits.encoder), splits.test)
    # The difference of two draws has √2 times the deviation of one.
    assert rises == pytest.approx({"a": 2**0.5, "kind": 0, "b": 0}, rel=0.15)


@pytest.mark.parametrize("model", ["ensemble", pytest.param("layers", marks=pytest.mark.full)])
def test_a_table_of_quantities_gets_its_three_plots(tmp_path, model):
    samples.write_table(tmp_path / "a.csv")
    ending, _ = trained(model, "--target", "price", "--plots", "--validation", 0.1)
    for name in ("curves.png", "predictions.png", "importance.png"):
        assert name in ending.out and Path("run", name).read_bytes().startswith(b"\x89PNG")
    assert "validation_loss" in Path("run/metrics.csv").read_text()


def test_a_recipe_that_sets_nothing_gets_a_note():
    Path("empty.toml").touch()
    with pytest.warns(data.DataWarning, match="sets nothing.*the digits"):
        Recipe.read("empty.toml")
    Path("seed.toml").write_text("[train]\nseed = 1")
    with warnings.catch_warnings(action="error"):
        Recipe.read("seed.toml")
