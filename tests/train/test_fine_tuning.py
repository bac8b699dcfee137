import csv
import io
import json
import pickle
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.comparing import assert_near
from support.runs import AtStep, command, quiet_run, weights

import rabbet as rb
from rabbet import data, train
from rabbet.train import Recipe, RecipeError, fine_tuning, resnet
from rabbet.train.models import build_model

FASHION = Path("/usr/share/datasets/fashion-mnist")
MEAN, DEVIATION = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


@pytest.fixture
def published(tmp_path, monkeypatch):
    """A narrow network's random weights in the folder `published`, and no hub."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(resnet, "_WIDTHS", (4, 4, 8, 8))
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    rb.random.seed(5)
    state = weights(train.resnet18())
    Path("published").mkdir()
    rb.save("published/model.safetensors", state)
    with rb.config.override(backend="interpreter"):
        yield state


def shades(*shape, count=10):
    """Dark and light pictures in turn, and which."""
    labels = np.arange(count) % 2
    noise = np.random.default_rng(0).integers(0, 60, (count, *shape))
    return (noise.T + 190 * labels).T.astype(np.uint8), labels


def recipe(**sections):
    np.savez("shades.npz", *shades(6, 6))
    given = {"model": {"weights": "published"}, "train": {"epochs": 2, "batch_size": 4}}
    return Recipe(data={"path": "shades.npz", "image_size": 8}, **given).updated(**sections)


@pytest.mark.full
def test_400_fashion_pictures_reach_80_percent_with_no_options(tmp_path):
    """It needs Debian's dataset-fashion-mnist, and downloads the published weights."""
    arrays = {
        f"{part}_{kind}": data.read_idx(FASHION / f"{part}-{kind}-idx{axes}-ubyte.gz")[:count]
        for part, count in (("train", 400), ("t10k", 1000))
        for kind, axes in (("images", 3), ("labels", 1))
    }
    np.savez(tmp_path / "few.npz", **arrays)
    options = ("--model", "resnet18", "--json", "--no-plots", "--out", tmp_path / "run")
    ending = command("train", "--data", tmp_path / "few.npz", *options)
    assert ending.status == 0, ending.err
    print(ending.out)
    assert json.loads(ending.out)["test_accuracy"] >= 0.80


def test_a_run_resumes_to_the_same_bits_and_predicts_without_the_published_weights(published):
    whole = quiet_run(recipe(), "whole")

    def fail(trainer):
        trainer._save()
        raise OSError("broken")

    with pytest.raises(OSError, match="broken"):
        quiet_run(recipe(), "broken", callbacks=[AtStep(2, fail)])
    Path("published/model.safetensors").unlink()
    quiet_run(recipe(), "broken", resume=True)
    saved = [Path(name, "model.safetensors").read_bytes() for name in ("whole", "broken")]
    assert saved[0] == saved[1]
    # Four steps of AdamW move a weight by no more than a few times the rate.
    moved = np.abs(
        weights(whole.predictor.model)["network.conv1.weight"] - published["conv1.weight"]
    )
    assert 0 < moved.max() < 3e-3
    images = shades(6, 6)[0]
    loaded = pickle.loads(pickle.dumps(train.load("broken")))
    assert np.array_equal(loaded.predict_proba(images), whole.predictor.predict_proba(images))


def test_the_commands_fine_tune_on_a_table_of_file_names_from_the_hub(published, monkeypatch):
    asked = []
    hub = types.SimpleNamespace(
        hf_hub_download=lambda *names: asked.append(names) or "published/model.safetensors"
    )
    monkeypatch.setitem(sys.modules, "huggingface_hub", hub)
    for number, pixels in enumerate(shades(6, 9, 3)[0]):
        Image.fromarray(pixels).save(f"{number}.png")
    Path("ages.csv").write_text(
        "id,file,age\n" + "".join(f"{n},{n}.png,{n}.5\n" for n in range(10))
    )
    options = ("--target", "age", "--model", "resnet18", "--epochs", 1, "--no-plots")
    ending = command("train", "ages.csv", *options)
    assert ending.status == 0 and "of shape 3x6x9, regression" in ending.err
    assert Recipe.read("runs/ages-1/recipe.toml").model["side"] == 96
    rows = list(csv.DictReader(io.StringIO(command("predict", "runs/ages-1", "ages.csv").out)))
    assert [row["file"] for row in rows] == [f"{n}.png" for n in range(10)]
    assert asked == [("timm/resnet18.a1_in1k", "model.safetensors")]


@pytest.mark.parametrize(
    ("shape", "size"), [((6, 9), (64, 96)), ((100, 100, 3), (100, 100)), ((448, 4), (224, 2))]
)
def test_the_network_sees_imagenets_scaling_in_three_channels(published, shape, size):
    images = np.full((10, *shape), 200, np.uint8)
    splits = data.load((images, np.arange(10) % 2))
    model = build_model({"name": "resnet18"}, splits.encoder, "float32")
    model.network = rb.nn.Identity()
    expected = np.broadcast_to((200 / 255 - MEAN) / DEVIATION, (1, 3, *size))
    assert_near(model(splits.train.take([0])[0]), expected.astype(np.float32), 1e-5)


def test_values_that_are_not_pixels_are_standardised(published):
    images, labels = shades(96, 96)
    splits = data.load((images / 255, labels))
    model = build_model({"name": "resnet18"}, splits.encoder, "float32")
    seen = np.asarray(model.scaling(splits.train.take(range(8))[0]))
    assert seen.shape[1] == 3 and abs(seen.mean()) < 1e-3 and abs(seen.std() - 1) < 1e-3


def test_a_convnets_saved_recipe_still_reads_its_table_as_pictures(published):
    for number, pixels in enumerate(shades(2, 2)[0]):
        Image.fromarray(pixels).save(f"{number}.png")
    Path("a.csv").write_text("id,file,y\n" + "".join(f"{n},{n}.png,{n % 2}\n" for n in range(10)))
    source = {"path": "a.csv", "target": "y"}
    with pytest.warns(data.DataWarning):
        quiet_run(Recipe(data=source, model={"name": "convnet"}, train={"epochs": 1}), "first")
        assert quiet_run("first/recipe.toml", "again").predictor.encoder.shape == (1, 2, 2)


def test_large_pictures_are_decoded_at_224(tmp_path):
    for number in range(10):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.new("L", (448, 100), 200).save(folder / f"{number}.png")
    assert data.load(tmp_path, image_size=fine_tuning.sizing(None)).encoder.shape == (1, 50, 224)


def test_weights_start_from_the_recipes_folder_and_outlast_naming_the_model(published):
    Path("recipes").mkdir()
    Path("recipes/a.toml").write_text('[model]\nweights = "../published"')
    read = Recipe.read("recipes/a.toml")
    named = read.updated(model={"name": "resnet18"})
    assert named.model == {"name": "resnet18", "weights": str(Path("published").absolute())}
    assert read.updated(model={"name": "mlp"}).model == {"name": "mlp"}
    with pytest.raises(RecipeError, match="apply only with"):
        Recipe(model={"name": "convnet", "weights": "published"})


@pytest.mark.parametrize(
    ("sections", "message"),
    [
        ({"model": {"weights": "nowhere"}}, "nowhere: there is no such file or folder"),
        ({"model": {"weights": "."}}, "model.safetensors"),
        ({"model": {"weights": "other.safetensors"}}, "is not a ResNet-18"),
        ({"model": {"weights": "timm/resnet18.a1_in1k"}}, r"rabbet\[hub\]"),
        ({"data": {"path": "flat.npz"}}, r"1 or 3 channels.*\(36,\)"),
        ({"optimizer": {"lr": "fast"}}, "lr"),
    ],
)
def test_what_cannot_be_fine_tuned_is_refused_before_a_folder_is_made(published, sections, message):
    rb.save("other.safetensors", {"weight": np.ones(2)})
    np.savez("flat.npz", *shades(36))
    with pytest.raises((rb.RabbetError, OSError), match=message):
        quiet_run(recipe(**sections), "run")
    assert not Path("run").exists()


def test_a_refusal_of_the_hub_names_the_weights(published, monkeypatch):
    def refuse(*names):
        raise OSError("404")

    monkeypatch.setitem(
        sys.modules, "huggingface_hub", types.SimpleNamespace(hf_hub_download=refuse)
    )
    with pytest.raises(rb.RabbetError, match=r"my/weights: is no folder here.*404"):
        train.resnet18(weights="my/weights")
