"""Training under mpiexec."""

import json
import signal

import numpy as np
import pytest
from support.ranks import finished, on_ranks, start
from support.runs import AtStep, blobs, command, small_model

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import distributed, nn, optim
from rabbet.train import Trainer
from rabbet.train.errors import RunError

# 34 training rows in batches of 16 give three ranks uneven shards, and then one of them none.
RECIPE = """
[data]
path = "images.npz"
test_fraction = 0.3
flip = true
crop = 1
[model]
layers = [{type = "Conv2d", out_channels = 2, kernel_size = 3, bias = false}, "BatchNorm2d", "Tanh",
          "Flatten", "Dropout", "Linear"]
[optimizer]
lr = 0.03
[train]
epochs = 4
batch_size = 16
"""
INTERRUPTED = """
import os, signal
from rabbet import cli, distributed, train
def on_batch_end(self, trainer):
    if trainer.steps == 4 and distributed.rank() == 1:
        os.kill(os.getpid(), {})
train.Callback.on_batch_end = on_batch_end
cli.main()
"""


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The arguments of a run, and what it gives on one rank."""
    folder, labels = tmp_path_factory.mktemp("ranks"), np.arange(48) % 2
    images = np.random.default_rng(0).normal(labels[:, None, None, None], size=(48, 1, 5, 5))
    np.savez(folder / "images.npz", x=images, y=labels)
    (folder / "recipe.toml").write_text(RECIPE)
    arguments = "train", folder / "recipe.toml", "--json", "--no-plots"
    report = json.loads(command(*arguments, "--out", folder / "alone").out)
    assert report["train_rows"] % 16 == 2
    return arguments, report, rb.load(folder / "alone" / "model.safetensors")


def assert_same_run(job, output, folder):
    _, report, weights = job
    assert json.loads(output) | {"seconds": 0} == pytest.approx(report | {"seconds": 0}, abs=1e-4)
    for name, array in rb.load(folder / "model.safetensors").items():
        np.testing.assert_allclose(array, weights[name], atol=1e-4, err_msg=name)


def test_two_ranks_learn_what_one_does_and_only_one_prints_and_saves(job, tmp_path):
    status, output, errors = finished(start(2, "-m", "rabbet", *job[0], cwd=tmp_path))
    assert status == 0, errors
    (folder,) = (tmp_path / "runs").iterdir()
    assert_same_run(job, output, folder)
    assert [errors.count(text) for text in ("on 2 ranks", "epoch 4/4", "Model saved")] == [1] * 3


@pytest.mark.parametrize(
    "number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.full)]
)
def test_a_signal_to_one_rank_is_saved_and_another_number_of_ranks_resumes(job, tmp_path, number):
    arguments = *job[0], "--out", tmp_path
    status, _, errors = finished(start(2, "-c", INTERRUPTED.format(int(number)), *arguments))
    assert status != 0
    assert errors.count("step 1 of epoch 2") == (number == signal.SIGINT)
    assert rb.load(tmp_path / "checkpoint.safetensors")["position"]["batch"] == 1
    status, output, errors = finished(start(3, "-m", "rabbet", *arguments, "--resume"))
    assert status == 0 and "epoch 1/4" not in errors, errors
    assert_same_run(job, output, tmp_path)


def test_an_error_that_all_ranks_share_is_one_line(job, tmp_path):
    (tmp_path / "model.safetensors").touch()
    status, output, errors = finished(start(2, "-m", "rabbet", *job[0], "--out", tmp_path))
    assert (status, output) == (1, "")
    assert len(errors.splitlines()) == 1 and "would be overwritten" in errors


def refusal_of(method, data):
    try:
        method(data)
    except RunError as error:
        return str(error)
    return None


def fitted():
    model, last = small_model(nn.Dropout(0.2)), distributed.rank() == distributed.size() - 1
    model[0].bias += distributed.rank()
    trainer = Trainer(
        model,
        optim.SGD(model, 0.5),
        accumulate=2,
        max_grad_norm=0.3,
        scaler=optim.GradScaler(),
        callbacks=[AtStep(7, Trainer.stop)] * last,
        progress=False,
    )
    history = trainer.fit(blobs(25), blobs(13, 1), epochs=5, batch_size=6)
    return history, refusal_of(trainer.fit, blobs(25, distributed.rank()))


def test_the_trainers_options_hold_on_several_ranks_and_other_data_is_refused():
    (alone, _), (first, second) = fitted(), on_ranks(2, fitted)
    assert first == second and len(alone) == 2
    assert first[0] == [pytest.approx(record, abs=1e-5) for record in alone]
    assert "Ranks 0 and 1 differ in their data" in first[1]


class Awkward(nn.Module):
    """It fails on no rows, draws in evaluation too, and has the rarer kinds of statistics."""

    def __init__(self):
        super().__init__()
        self.tracked = nn.InstanceNorm1d(2, track_running_stats=True)
        self.untracked = nn.BatchNorm1d(6, track_running_stats=False)

    def forward(self, x):
        x = x + rb.random.normal(0, 0.1, x.shape, x.dtype)
        return self.untracked(self.tracked(x.reshape(len(x), 2, -1)).reshape(x.shape))


def fitted_awkwardly():
    """Three ranks get uneven shards, an empty one, and one whose labels are all ignored."""
    model, (x, y), weight = small_model(Awkward()), blobs(10), np.float32([1, 9, 0.1])
    y[1] = -100
    trainer = Trainer(
        model,
        optim.SGD(model, 0.1),
        lambda outputs, y: F.cross_entropy(outputs, y, weight),
        metrics={"by order": lambda outputs, _: outputs[:, 0] @ np.arange(10)},
        progress=False,
    )
    history = trainer.fit((x, y), (x, y), epochs=2, batch_size=4)
    learned = np.concatenate([np.ravel(a) for a in rb.tree.leaves((history, model.state_dict()))])
    return learned, refusal_of(trainer.evaluate, blobs(10, distributed.rank()))


def test_class_weights_noise_and_an_empty_shard_change_nothing():
    (alone, _), results = fitted_awkwardly(), on_ranks(3, fitted_awkwardly)
    for learned, refusal in results:
        np.testing.assert_allclose(learned, alone, atol=1e-3)
        assert np.array_equal(learned, results[0][0])
        assert "Ranks 0 and 1 differ in their data" in refusal
