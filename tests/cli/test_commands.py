import csv
import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import samples
from support.runs import command, filling_disk

import rabbet as rb
from rabbet.cli import main
from rabbet.train import folder as files

FASHION = Path("/usr/share/datasets/fashion-mnist")
QUICK = ("--no-plots", "--epochs", 3, "--batch-size", 12)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def report_of(*arguments):
    ending = command("train", "--json", *arguments)
    assert ending.status == 0, ending.err
    return json.loads(ending.out)


def predictions(*arguments):
    ending = command("predict", *arguments)
    assert ending.status == 0, ending.err
    return list(csv.DictReader(io.StringIO(ending.out)))


def test_with_no_options_it_learns_the_digits_and_says_where_the_model_is():
    ending = command("train")
    assert ending.status == 0
    assert "epoch 30/30" in ending.err
    assert ending.out.startswith("Test accuracy: 9")
    assert ending.out.endswith(f"Model saved in {Path('runs/digits-1')}\n")
    assert set(os.listdir("runs/digits-1")) == {*files.FILES} - {
        files.PREDICTIONS,
        files.IMPORTANCE,
    }
    report = json.loads(Path("runs/digits-1/report.json").read_text())
    assert report["test_accuracy"] >= 0.96
    assert (report["train_rows"], report["test_rows"]) == (1438, 359)


@pytest.mark.full
@pytest.mark.parametrize(("model", "least"), [("mlp", 0.86), ("convnet", 0.90)])
def test_five_epochs_learn_fashion_mnist(model, least):
    """It needs Debian's dataset-fashion-mnist."""
    report = report_of("--data", FASHION, "--model", model, "--epochs", 5)
    assert report["test_accuracy"] >= least and report["test_rows"] == 10_000


@pytest.mark.parametrize("model", ["mlp", "convnet"])
def test_idx_files_keep_their_split_and_json_is_one_object(tmp_path, model):
    report = report_of("--data", samples.write_idx_folder(tmp_path / "a"), "--model", model, *QUICK)
    assert (report["train_rows"], report["test_rows"], report["test_accuracy"]) == (60, 21, 1)
    assert 0 < report["train_loss"] < 1 and report["seconds"] > 0
    labels = [int(row["prediction"]) for row in predictions("runs/a-1", "a")]
    assert labels == samples.stripes(21)[1].tolist()


def test_neons_hdf5_is_learnt_and_predicted(tmp_path):
    assert report_of(samples.write_neon(tmp_path / "a.h5"), *QUICK)["test_accuracy"] == 1
    np.save("new.npy", samples.stripes(3, seed=2)[0])
    assert [row["prediction"] for row in predictions("runs/a-1", "new.npy")] == ["0", "1", "2"]


def test_a_picture_folder_is_learnt_and_each_prediction_names_its_file(tmp_path):
    samples.write_pictures(tmp_path / "a", 10)
    Path("a/red/Thumbs.db").write_text("stray")
    ending = command("train", "a", "--image-size", 4, "--flip", *QUICK)
    assert "note: " in ending.err and "1 stray file" in ending.err
    rows = predictions("runs/a-1", "a")
    assert len(rows) == 30
    assert all(row["prediction"] == Path(row["file"]).parent.name for row in rows)
    assert predictions("runs/a-1", "a/blue/0.png")[0]["prediction"] == "blue"


def test_a_table_is_scored_beside_a_constant_and_predicted_into_a_file(tmp_path):
    samples.write_table(tmp_path / "a.csv")
    ending = command("train", "a.csv", "--target", "KIND", "--ignore", "price,age", *QUICK)
    assert "AUC" in ending.out and "always the commonest class" in ending.out
    Path("new.csv").write_text("id;Town;Size\n007;York;190,5\n008;Köln;21,5\n", "cp1252")
    assert command("predict", "runs/a-1", "new.csv", "--keep", "id", "-o", "out.csv").status == 0
    header, *rows = csv.reader(Path("out.csv").read_text().splitlines())
    assert header == ["id", "prediction", "probability_big", "probability_small"]
    assert [row[:2] for row in rows] == [["007", "big"], ["008", "small"]]
    refusal = command("predict", "runs/a-1", "new.csv", "-o", "new.csv")
    assert refusal.status == 1 and "is the data itself" in refusal.err


def test_options_take_precedence_over_a_recipe(tmp_path):
    samples.write_table(tmp_path / "a.csv")
    Path("r.toml").write_text('[data]\npath="a.csv"\ntarget="price"\n[train]\nepochs=99\nseed=4')
    assert "test_rmse" in report_of("r.toml", *QUICK)
    saved = rb.train.Recipe.read("runs/a-1/recipe.toml").train
    assert (saved["epochs"], saved["seed"]) == (3, 4)


def test_an_earlier_run_is_never_overwritten_unasked(tmp_path):
    train = ("train", samples.write_idx_folder(tmp_path / "a"), *QUICK)
    assert [command(*train).status for _ in range(2)] == [0, 0]
    assert sorted(os.listdir("runs")) == ["a-1", "a-2"]
    assert "epoch" not in command(*train, "--resume").err
    assert sorted(os.listdir("runs")) == ["a-1", "a-2"]
    model, other = Path("runs/a-1/model.safetensors"), ("--out", "runs/a-1", "--seed", 1)
    before = model.read_bytes()
    assert "already holds a run" in command(*train, *other).err
    with files.claimed(Path("runs/a-1")):
        assert "another run is writing" in command(*train, *other, "--overwrite").err
    assert model.read_bytes() == before
    Path("runs/a-1/notes.txt").write_text("mine")
    assert command(*train, *other, "--overwrite").status == 0
    assert model.read_bytes() != before and Path("runs/a-1/notes.txt").exists()


def test_a_users_own_file_is_not_overwritten_even_when_asked():
    Path("recipe.toml").write_text("[train]\nepochs = 1\n")
    assert "is not from a run" in command("train", "--out", ".", "--overwrite").err
    assert os.listdir() == ["recipe.toml"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("train --data nowhere", "nowhere: there is no such file or folder"),
        ("train --data cut", "train-images-idx3-ubyte.gz: the file is truncated"),
        ("train --data a.csv", "a.csv: name the column to predict with --target"),
        ("train a.csv --target prize", "Did you mean 'price'?"),
        ("train a.csv --target kind --flip", "need images"),
        ("train none.toml", "none.toml: there is no such file"),
        ("train --model vgg", "'mlp', 'convnet'"),
        ("train --model resnet", "Did you mean 'resnet18'"),
        ("train --device tpu", "no device 'tpu'"),
        ("train --out a.csv", "a.csv: is a file"),
        ("train --out a.csv/run", "Not a directory"),
        ("train -q --optimizer sgd --lr 1e9", "Lower the learning rate"),
        ("predict cut a.csv", "cut: holds no trained model"),
        ("predict a.csv cut", "a.csv: is a file, not a run's folder"),
    ],
)
def test_a_mistake_gets_one_line_with_its_cause(tmp_path, arguments, words):
    samples.write_table(tmp_path / "a.csv")
    os.truncate(samples.write_idx_folder(tmp_path / "cut") / "train-images-idx3-ubyte.gz", 99)
    ending = command(*arguments.split())
    assert (ending.status, ending.out, ending.err.count("\n")) == (1, "", 1)
    assert words in ending.err


@pytest.mark.unix
def test_a_full_disk_gets_one_line_with_the_file_and_the_remedy(tmp_path):
    samples.write_idx_folder(tmp_path / "a")
    with filling_disk() as fill:
        fill()
        ending = command("train", "a", "-q", *QUICK)
    assert (ending.status, ending.err.count("\n")) == (1, 1)
    assert "checkpoint.safetensors" in ending.err and "Make room" in ending.err


@pytest.mark.unix
def test_ctrl_c_ends_the_process_with_the_way_to_resume():
    arguments = [sys.executable, "-m", "rabbet", "train", "--epochs", "100000"]
    # A shell starts background jobs with Ctrl-C ignored, and their children inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        signal.signal(signal.SIGINT, before)
        next(line for line in process.stderr if line.startswith("epoch"))
        process.send_signal(signal.SIGINT)
        last = process.stderr.readlines()[-1]
    assert process.returncode == 130
    assert last.startswith("rabbet: interrupted. The same command with --resume goes on from")


def test_a_name_that_the_outputs_code_page_lacks_is_escaped(monkeypatch):
    Path("a.csv").write_text("x,y\n" + "0,猫\n1,犬\n" * 12, encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(out := io.BytesIO(), "cp1252"))
    with pytest.raises(SystemExit, match="0"):
        main(["train", "--data", "a.csv", "--target", "y", "--model", "mlp", *map(str, QUICK)])
    assert r"\u732b" in out.getvalue().decode()


def test_info_shows_the_machine_and_where_each_setting_came_from():
    with rb.config.override(threads=1):
        text, facts = command("info").out, json.loads(command("info", "--json").out)
    for name in (
        "version",
        "processor",
        "vector width",
        "dot products",
        "threads",
        "devices",
        "cache",
    ):
        assert f"\n{name} " in "\n" + text
    assert ["threads", "1", "rb.config"] in [line.split() for line in text.splitlines()]
    assert (facts["version"], facts["threads"], facts["devices"][0]) == (rb.__version__, 1, "cpu")
    assert facts["settings"].keys() == rb.config.describe().keys()


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [("RABBET_THREADS", 1, "threads cannot be 'x'"), ("RABBET_THREDS", 0, "mean 'threads'?")],
)
def test_a_wrong_variable_gets_one_line(name, status, words):
    arguments, variables = [sys.executable, "-m", "rabbet", "info"], os.environ | {name: "x"}
    ending = subprocess.run(arguments, env=variables, capture_output=True, text=True, check=False)
    (line,) = ending.stderr.splitlines()
    assert ending.returncode == status and name in line and words in line
