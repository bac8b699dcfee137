"""The default model for tables, and its training on folds."""

import io
import json
import signal

import numpy as np
import pandas as pd
import pytest
from scipy import special
from support import samples
from support.ranks import finished, start
from support.runs import AtStep, command, quiet_run

import rabbet as rb
from rabbet import data, nn, train
from rabbet.train import Recipe, RecipeError, folds
from rabbet.train.ensemble import Ensemble

SMALL = {"members": 2, "width": 16, "depth": 1}
# Most of these runs are a few steps long, and compiling would be nearly all of their time.
SIZES = [
    pytest.param("small", id="small"),
    pytest.param("default", marks=pytest.mark.full, id="default"),
]


@pytest.fixture
def size(request):
    """The sections of a small run on the interpreter, or none, for the compiled default."""
    if getattr(request, "param", "small") == "default":
        yield {}
        return
    with rb.config.override(backend="interpreter"):
        yield {"model": SMALL, "train": {"epochs": 6, "batch_size": 128}}


def run_on(tmp_path, columns, target, sections, **options):
    pd.DataFrame(columns).to_csv(tmp_path / "a.csv", index=False)
    recipe = Recipe(data={"path": tmp_path / "a.csv", "target": target} | options)
    return quiet_run(recipe.updated(**sections), tmp_path / "run")


def every_kind(count=120):
    """Numbers with gaps, a date, and few and many categories."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=count)
    return {
        "x": np.where(np.arange(count) % 10, x, np.nan),
        "day": (np.datetime64("2024-01-01") + np.arange(count).astype("m8[D]")).astype(str),
        "few": rng.choice(["a", "b", "c"], count),
        "many": [f"shop {number % 24}" for number in range(count)],
        "y": np.where(x > 0, "up", "down"),
    }


def random_model(splits):
    rb.random.seed(0)
    model = Ensemble(splits.encoder.features, 2, True, **SMALL)
    folds.adapt(model, splits.train, splits.encoder)
    for weights in model.parameters():
        weights += rb.random.normal(0, 1, weights.shape, weights.dtype)
    return model.eval()


def test_members_share_no_weight_and_their_probabilities_are_averaged(size):
    splits = data.load(every_kind(), target="y", encoding="features")
    model, (x, _) = random_model(splits), splits.train.take(range(10))
    assert list(model.inputs) == ["numbers", "repeated", "plain", "few", "many"]
    each = np.asarray(model.each(x))
    np.testing.assert_allclose(np.exp(model(x)), special.softmax(each, 2).mean(1), 1e-4)
    own = model.each(np.stack([x[:5], x[5:]]))
    np.testing.assert_allclose(own, np.stack([each[:5, 0], each[5:, 1]], 1), 1e-4, 1e-5)
    for name, gradient in rb.grad(lambda m: m.each(x)[:, 0].sum())(model).items():
        assert np.asarray(gradient[0]).any() or "repeated" in name, name
        assert not np.asarray(gradient[1]).any(), name


def test_a_number_that_repeats_like_a_category_gets_a_vector_for_each_value(size):
    rng = np.random.default_rng(0)
    columns = {"any": rng.random(900), "price": rng.choice([1.0, 1.001, 50], 900)}
    splits = data.load(columns | {"y": np.arange(900) % 2}, target="y", encoding="features")
    part = random_model(splits).inputs["repeated"]
    rows = {"any": [0.1, 0.2, 0.3, 0.4], "price": [1.0, 1.0, 1.001, 2.0]}
    x, _ = splits.encoder.encode(rows).dataset.take(range(4))
    same, again, near, unseen = np.asarray(part(rb.asarray(x.T[None]))[0][0]).T
    assert np.array_equal(same, again) and not np.allclose(same, near) and not unseen.any()


@pytest.mark.parametrize("group", [None, "many"])
def test_a_member_learns_nothing_from_its_fold_and_is_scored_on_it_alone(size, group):
    splits = data.load(every_kind(), target="y", encoding="features", split_group=group)
    model = random_model(splits)
    validator = folds.Folds(model, splits.train, folds.member_losses(model, None, 0), seed=0)
    x, targets = validator.rows.take(range(len(splits.train)))
    labels, fold = targets.T.astype(int)
    outputs, held = model.each(x), fold[:, None] == np.arange(2)
    learns = np.asarray(rb.grad(validator.loss)(outputs, rb.asarray(targets))).any(axis=2)
    assert not learns[held].any() and learns[~held].mean() > 0.9
    losses = -special.log_softmax(np.asarray(outputs), 2)[np.arange(len(x)), :, labels]
    np.testing.assert_allclose(validator._totals(), (losses * held).sum(axis=0), 1e-4)
    if group:
        assert len({*zip(splits.train._groups, fold)}) == len({*splits.train._groups})
    else:
        assert np.ptp(np.bincount(fold[labels == 1], minlength=8)) <= 1


def test_on_noise_training_ends_early_and_the_probabilities_stay_modest(tmp_path, size):
    rng = np.random.default_rng(0)
    columns = dict(zip("abcdef", rng.normal(size=(6, 300)))) | {"y": rng.choice(["p", "q"], 300)}
    with pytest.warns(data.DataWarning, match="no better than a constant"):
        result = run_on(tmp_path, columns, "y", size | {"train": {"epochs": 60, "batch_size": 80}})
    assert len(result.history) < 40
    assert result.report["test_log_loss"] < np.log(2) + 0.05
    assert result.report["validation_loss"] < result.history[-1]["validation_loss"] / 1.05


@pytest.mark.parametrize("size", SIZES, indirect=True)
def test_a_skewed_positive_target_gets_positive_and_close_predictions(tmp_path, size):
    a, b, noise = np.random.default_rng(0).normal(size=(3, 2000))
    mean = np.exp(2 * a + b + 5)
    columns = {"a": a, "b": b, "claim": mean * np.exp(0.3 * noise)}
    predictor = run_on(tmp_path, columns, "claim", size).predictor
    predicted = predictor.predict(columns)
    assert predicted.min() > 0
    assert np.corrcoef(np.log(predicted), np.log(mean))[0, 1] > 0.85
    with pytest.warns(data.DataWarning, match="far outside"):
        assert predictor.predict({"a": [-1e4], "b": [-1e4]})[0] > 0


@pytest.mark.parametrize("size", SIZES, indirect=True)
def test_a_skewed_input_is_learnt_as_well_as_its_logarithm(tmp_path, size):
    level, b, noise = np.random.default_rng(0).normal(size=(3, 2000))
    columns = {"income": np.exp(10 + 3 * level), "b": b, "ok": level + b + 0.15 * noise > 0}
    # The noise allows 96.6%.
    assert run_on(tmp_path, columns, "ok", size).report["test_accuracy"] > 0.93


@pytest.mark.parametrize("size", SIZES, indirect=True)
def test_two_targets_get_two_outputs_and_only_a_positive_one_has_a_floor(tmp_path, size):
    x = np.random.default_rng(0).normal(size=1000)
    result = run_on(tmp_path, {"x": x, "p1": 100 + 10 * x, "p2": -x}, ["p1", "p2"], size)
    assert result.report["test_rmse_p1"] < 2 and result.report["test_rmse_p2"] < 0.2
    result.predictor.write_csv({"x": [1.0]}, file := io.StringIO())
    (row,) = pd.read_csv(io.StringIO(file.getvalue())).to_dict("records")
    assert row == pytest.approx({"prediction_p1": 110, "prediction_p2": -1}, rel=0.2)


def test_an_interrupted_run_resumes_to_the_same_bits_and_its_recipe_repeats_it(tmp_path, size):
    whole = run_on(tmp_path, every_kind(), "y", size | {"train": {"epochs": 3, "batch_size": 48}})
    recipe, broken = whole.folder / "recipe.toml", tmp_path / "broken"
    with pytest.raises(KeyboardInterrupt):
        quiet_run(recipe, broken, callbacks=[AtStep(3, lambda _: signal.raise_signal(2))])
    with pytest.warns(data.DataWarning, match="has not finished"):
        assert len(train.load(broken).predict(every_kind())) == 120
    assert quiet_run(recipe, broken, resume=True).history == whole.history
    assert len({(each / "model.safetensors").read_bytes() for each in (broken, whole.folder)}) == 1
    loaded = train.load(broken).predict_proba(every_kind())
    np.testing.assert_array_equal(loaded, whole.predictor.predict_proba(every_kind()))


def test_a_table_gets_the_ensemble_unless_a_model_or_an_optimizer_is_set(tmp_path, size):
    path = samples.write_table(tmp_path / "a.csv", 20)
    recipe = Recipe(data={"path": path, "target": "kind"}, train={"epochs": 1})
    for sections, kind in [
        ({}, Ensemble),
        ({"optimizer": {"lr": 0.01}}, nn.Sequential),
        ({"model": {"name": "mlp"}}, nn.Sequential),
        ({"model": SMALL, "optimizer": {"type": "SGD"}, "train": {"patience": 2}}, Ensemble),
    ]:
        result = quiet_run(recipe.updated(**sections), tmp_path / "run", overwrite=True)
        assert type(result.predictor.model) is kind
    assert result.report["best_epoch"] == 1
    with pytest.raises(RecipeError, match="is for tables"):
        quiet_run(Recipe(model={"name": "ensemble"}), tmp_path / "digits")
    with pytest.raises(RecipeError, match="apply only with"):
        Recipe(model={"name": "mlp", "width": 3})


def test_a_run_of_the_earlier_default_is_still_found_and_resumed(tmp_path, monkeypatch, size):
    monkeypatch.chdir(tmp_path)
    arguments = "train", samples.write_table(tmp_path / "a.csv", 20), "--target", "kind"
    assert command(*arguments, "--no-plots", "--epochs", 1, "--model", "mlp").status == 0
    ending = command(*arguments, "--no-plots", "--epochs", 2, "--resume")
    assert "epoch 2/2" in ending.err and "epoch 1/2" not in ending.err
    assert [folder.name for folder in (tmp_path / "runs").iterdir()] == ["a-1"]


@pytest.mark.full
@pytest.mark.parametrize("precision", ["float64", "float16", "bfloat16"])
def test_each_precision_learns(tmp_path, precision):
    sections = {"model": SMALL, "train": {"precision": precision}}
    assert run_on(tmp_path, every_kind(400), "y", sections).report["test_accuracy"] > 0.8


@pytest.mark.full
def test_two_ranks_learn_what_one_does(tmp_path):
    alone = run_on(tmp_path, every_kind(), "y", {"model": SMALL, "train": {"epochs": 3}})
    arguments = "train", alone.folder / "recipe.toml", "--json", "--no-plots"
    status, output, errors = finished(start(2, "-m", "rabbet", *arguments, cwd=tmp_path))
    assert status == 0, errors
    report = json.loads(output) | {"seconds": 0}
    assert report == pytest.approx(alone.report | {"seconds": 0}, abs=1e-3)
