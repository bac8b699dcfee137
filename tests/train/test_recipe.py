import codecs

import numpy as np
import pytest
from support import samples
from support.runs import quiet_run, small_recipe

from rabbet import nn
from rabbet.data import DataWarning
from rabbet.train import Recipe, RecipeError

TEXT = """
[data]
path = "tables/Köln.csv"
target = "price"

[model]
layers = [{type = "linear", out_features = 5}, "relu", "Linear"]

[optimizer]
type = "sgd"
momentum = 0.9

[schedule]
type = "step"
gamma = 0.5

[train]
epochs = 3
"""


def read(tmp_path, contents):
    (tmp_path / "recipe.toml").write_bytes(contents)
    return Recipe.read(tmp_path / "recipe.toml")


def test_a_recipe_reads_back_as_it_was_written_with_paths_from_its_own_folder(tmp_path):
    recipe = read(tmp_path, TEXT.encode())
    assert recipe.data == {"path": str(tmp_path / "tables" / "Köln.csv"), "target": "price"}
    assert [layer["type"] for layer in recipe.model["layers"]] == ["Linear", "ReLU", "Linear"]
    assert recipe.optimizer == {"type": "SGD", "momentum": 0.9}
    assert read(tmp_path, recipe.to_toml().encode()) == recipe


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_recipe_saved_on_windows_equals_the_clean_one(tmp_path, encoding):
    contents = codecs.encode(TEXT.replace("\n", "\r\n"), encoding)
    assert read(tmp_path, contents) == read(tmp_path, TEXT.encode())


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("epochs", "epoch", "no key 'epoch'. Did you mean 'epochs'?"),
        ("[train]", "[training]", "Did you mean 'train'?"),
        ("momentum", "momentun", "Did you mean 'momentum'?"),
        ("momentum", "learning_rate", "Did you mean 'lr'?"),
        ("[data]", "layers = []\n[data]", "It belongs under [model]."),
        ("out_features", "out_feature", "layer 1 (Linear) has no key 'out_feature'. Did you mean"),
        ('"relu"', '"Rleu"', "Did you mean 'ReLU'?"),
        ("epochs = 3", "lr = 0.1", "It belongs under [optimizer]."),
        ("epochs = 3", 'epochs = "3"', "must be a whole number"),
        ("epochs = 3", "epochs = 0", "at least 1"),
        ('"step"', '"cosine"', 'gamma applies only with type = "step"'),
        ("epochs = 3", "epochs 3", "line 18"),
        ("[data]", "format = 2\n[data]", "Upgrade Rabbet"),
    ],
)
def test_a_mistake_in_a_recipe_is_named_with_its_remedy(tmp_path, old, new, words):
    with pytest.raises(RecipeError) as caught:
        read(tmp_path, TEXT.replace(old, new).encode())
    assert str(caught.value).startswith(str(tmp_path / "recipe.toml"))
    assert words in str(caught.value)


def test_naming_another_optimizer_drops_the_keys_of_the_old_one():
    recipe = Recipe(optimizer={"type": "SGD", "momentum": 0.9})
    assert recipe.updated(optimizer={"type": "adam"}).optimizer == {"type": "Adam"}
    assert recipe.updated(optimizer={"lr": 0.1}).optimizer == recipe.optimizer | {"lr": 0.1}


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"model": {"layers": ["Linear", "Linear"]}}, r"layer 1 \(Linear\): needs out_features"),
        ({"model": {"layers": ["ReLU"]}}, r"the data needs \(2,\)"),
        ({"model": {"layers": [{"type": "Dropout", "p": 2}, "Linear"]}}, "layer 1"),
        ({"model": {"layers": [{"type": "Linear", "bias": "false"}]}}, "true or false"),
        ({"optimizer": {"lr": -1}}, r"\[optimizer\]"),
        ({"optimizer": {"lr": "fast"}}, r"\[optimizer\]"),
        ({"schedule": {"warmup_steps": 1000}}, "the run has 32 steps"),
    ],
)
def test_a_recipe_that_does_not_fit_is_refused_before_a_folder_is_made(tmp_path, sections, words):
    recipe = small_recipe(samples.write_table(tmp_path / "a.csv"), "kind", **sections)
    with pytest.raises(RecipeError, match=words):
        quiet_run(recipe, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_convnet_is_refused_for_rows_that_are_not_pictures(tmp_path):
    np.savez(tmp_path / "a.npz", np.eye(10), np.arange(10) % 2)
    for source, words in [
        ((tmp_path / "a.npz",), "needs images"),
        ((samples.write_table(tmp_path / "a.csv"), "kind"), "is for pictures"),
    ]:
        with pytest.raises(RecipeError, match=words):
            quiet_run(small_recipe(*source, model={"name": "convnet"}), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_run_has_the_layers_and_the_schedule_of_its_recipe(tmp_path):
    (tmp_path / "tables").mkdir()
    samples.write_table(tmp_path / "tables" / "Köln.csv")
    recipe = read(tmp_path, TEXT.encode()).updated(schedule={"step_size": 1})
    result = quiet_run(recipe, tmp_path / "run")
    layers = list(result.predictor.model)[1:]
    assert list(map(type, layers)) == [nn.Linear, nn.ReLU, nn.Linear]
    assert [layers[0].weight.shape, layers[2].weight.shape] == [(5, 8), (1, 5)]
    np.testing.assert_allclose([record["lr"] for record in result.history], [0.02, 0.01, 0.005])


def test_the_recipe_that_a_run_saves_repeats_it_and_another_seed_does_not(tmp_path):
    recipe = small_recipe(samples.write_table(tmp_path / "a.csv"), "kind")
    quiet_run(recipe, tmp_path / "first")
    quiet_run(tmp_path / "first" / "recipe.toml", tmp_path / "again")
    quiet_run(recipe.updated(train={"seed": 1}), tmp_path / "other")
    first, again, other = (
        (tmp_path / name / "model.safetensors").read_bytes() for name in ("first", "again", "other")
    )
    assert first == again != other


def test_a_last_softmax_which_would_be_applied_twice_is_pointed_out(tmp_path):
    recipe = Recipe(model={"layers": ["Flatten", "Linear", "Softmax"]})
    # Refused just after the recipe is read, which spares a run.
    with pytest.warns(DataWarning, match="apply a softmax themselves"), pytest.raises(RecipeError):
        quiet_run(recipe.updated(schedule={"warmup_steps": 10**9}), tmp_path)
