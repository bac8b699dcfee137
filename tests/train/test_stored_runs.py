"""Runs that an earlier release stored, as they are and damaged."""

import json
import shutil
import warnings
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from support.mutation import mutants
from support.runs import command, quiet_run

import rabbet as rb
from rabbet import train

STORED = Path(__file__).with_name("format1")


def outputs_in_numpy(name, inputs):
    stored = load_file(STORED / name / "model.safetensors")
    scaled = ((inputs - stored["0.mean"]) / stored["0.scale"]).reshape(len(inputs), -1)
    hidden = np.tanh(scaled @ stored["2.weight"].T + stored["2.bias"])
    return hidden @ stored["4.weight"].T + stored["4.bias"]


def test_a_stored_classifier_of_images_still_predicts():
    images = np.load(STORED / "images.npz")["x"]
    powers = np.exp(outputs_in_numpy("images", images))
    chances = train.load(STORED / "images").predict_proba(images)
    np.testing.assert_allclose(chances, powers / powers.sum(axis=1, keepdims=True), atol=1e-5)


def test_a_stored_regression_of_a_table_still_predicts():
    encoder = json.loads((STORED / "table" / "encoder.json").read_text())
    size, price = encoder["table"]["numbers"][0], encoder["quantities"]
    # The size, the age and its gap's flag, then Köln, São Paulo, York, big and small.
    row = [(90 - size["mean"]) / size["scale"], 0, 1, 0, 0, 1, 0, 1]
    expected = outputs_in_numpy("table", np.array([row]))[0] * price["scale"] + price["mean"]
    house = {"size": 90, "town": "York", "age": None, "kind": "small"}
    np.testing.assert_allclose(train.load(STORED / "table").predict(house), expected, 1e-5)


def test_a_stored_ensemble_still_gives_its_stored_answers():
    folder = STORED.with_name("format2")
    columns = np.genfromtxt(folder / "answers.csv", delimiter=",", names=True, usecols=-1)
    with rb.config.override(backend="interpreter"):
        predicted = train.load(folder).predict(folder / "answers.csv")
    np.testing.assert_allclose(predicted, columns["answer"], 1e-4)


@pytest.mark.parametrize("name", ["images", "table"])
def test_a_stored_checkpoint_still_resumes_to_the_stored_model(tmp_path, name):
    folder = shutil.copytree(STORED, tmp_path / "copy") / name
    (folder / "model.safetensors").unlink()
    epochs = []
    note = [lambda trainer, _: epochs.append(trainer.epoch)]
    quiet_run(folder / "recipe.toml", folder, resume=True, callbacks=note)
    assert epochs == [2, 3]
    ended, expected = (load_file(each / "model.safetensors") for each in (folder, STORED / name))
    for key in expected:
        np.testing.assert_allclose(ended[key], expected[key], atol=1e-4)


def test_a_checkpoint_of_a_later_format_asks_for_an_upgrade(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "copy") / "table"
    path = folder / "checkpoint.safetensors"
    rb.save(path, rb.load(path) | {"checkpoint": 2})
    with pytest.raises(rb.FormatError, match="Upgrade Rabbet"):
        quiet_run(folder / "recipe.toml", folder, resume=True)


def test_a_checkpoint_with_one_changed_bit_is_refused_and_stays(tmp_path):
    folder = shutil.copytree(STORED, tmp_path / "copy") / "table"
    quiet_run(folder / "recipe.toml", folder, resume=True)
    path = folder / "checkpoint.safetensors"
    damaged = bytearray(path.read_bytes())
    damaged[-4] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(rb.FormatError, match=r"checkpoint\.safetensors is damaged.*checksum"):
        quiet_run(folder / "recipe.toml", folder, resume=True)
    assert path.read_bytes() == damaged


def changed_leaves(tree):
    """Copies of a checkpoint with one entry gone or of another kind."""
    yield from (None, "text", -1, 0.5, 10**30, float("nan"), [], {}, np.zeros(2, np.float32))
    if isinstance(tree, dict | list):
        for key in tree if isinstance(tree, dict) else range(len(tree)):
            for item in changed_leaves(tree[key]):
                copy = tree.copy()
                copy[key] = item
                yield copy
            copy = tree.copy()
            del copy[key]
            yield copy


def check_endings(folder, name, versions, *arguments):
    """Each version of the file gives a result, or else one line of error."""
    originals = {path: path.read_bytes() for path in folder.iterdir()}
    refused = 0
    for version in versions:
        for path, contents in originals.items():
            path.write_bytes(contents)
        if isinstance(version, bytes):
            (folder / name).write_bytes(version)
        else:
            rb.save(folder / name, version)
        with rb.config.override(backend="interpreter"), warnings.catch_warnings(action="ignore"):
            ending = command(*arguments)
        if ending.status:
            assert ending.err.startswith("rabbet: error: ") and ending.err.count("\n") == 1
            refused += 1
    assert refused


@pytest.mark.parametrize("count", [12, pytest.param(1500, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", ["recipe.toml", "encoder.json", "model.safetensors"])
def test_predicting_from_a_damaged_run_ends_in_a_result_or_one_line(tmp_path, name, count):
    folder = shutil.copytree(STORED / "table", tmp_path / "copy")
    versions = mutants((folder / name).read_bytes(), count)
    check_endings(folder, name, versions, "predict", folder, STORED / "table.csv")


@pytest.mark.parametrize("stride", [150, pytest.param(1, marks=pytest.mark.full)])
def test_resuming_a_damaged_checkpoint_ends_in_a_result_or_one_line(tmp_path, stride):
    folder = shutil.copytree(STORED, tmp_path / "copy") / "table"
    path = folder / "checkpoint.safetensors"
    versions = [*changed_leaves(rb.load(path)), *mutants(path.read_bytes(), 500)][::stride]
    arguments = ("train", "--out", folder, "--resume", "--quiet", "--no-plots")
    check_endings(folder, path.name, versions, *arguments)
