import csv
import io
import re

import numpy as np
import pytest
import torch
from support.runs import AtStep, blobs, small_model, weights

import rabbet as rb
from rabbet import nn, optim
from rabbet.data import DataError, Dataset, Loader
from rabbet.optim import lr_scheduler
from rabbet.train import Callback, DivergenceError, ProgressBar, RunError, Trainer


def trainer_of(model, lr=0.05, **options):
    return Trainer(model, optim.SGD(model, lr=lr), **{"progress": False} | options)


def scripted(*scores):
    """A callback that adds these scores to the history, and the weights at each epoch's end."""
    seen = []

    def callback(trainer, record):
        record["score"] = scores[len(seen)]
        seen.append(weights(trainer.model))

    return callback, seen


@pytest.mark.parametrize(("accumulate", "each"), [(1, "step"), (2, "step"), (1, "epoch")])
def test_the_losses_and_weights_are_those_of_a_loop_in_pytorch(accumulate, each):
    rows, validation, model = Dataset(*blobs(40)), blobs(21, seed=1), small_model()
    twin = torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 3))
    twin.load_state_dict({name: torch.tensor(array) for name, array in weights(model).items()})
    sgd = optim.SGD(model, lr=0.5, momentum=0.9)
    history = Trainer(
        model,
        sgd,
        schedule=lr_scheduler.StepLR(sgd, 1, 0.8),
        schedule_each=each,
        accumulate=accumulate,
        max_grad_norm=0.3,
        keep_best=False,
        progress=False,
    ).fit(rows, validation, epochs=3, batch_size=16, seed=5)

    def loss_of(inputs, targets):
        return torch.nn.functional.cross_entropy(twin(torch.tensor(inputs)), torch.tensor(targets))

    sgd = torch.optim.SGD(twin.parameters(), lr=0.5, momentum=0.9)
    schedule = torch.optim.lr_scheduler.StepLR(sgd, 1, 0.8)
    for record, inputs_and_targets in zip(history, [Loader(rows, 16 * accumulate, seed=5)] * 3):
        expected = {"epoch": record["epoch"], "lr": schedule.get_last_lr()[0], "train_loss": 0}
        for inputs, targets in inputs_and_targets:
            sgd.zero_grad()
            (loss := loss_of(inputs, targets)).backward()
            torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.3)
            sgd.step()
            expected["train_loss"] += loss.item() * len(inputs) / 40
            if each == "step":
                schedule.step()
        if each == "epoch":
            schedule.step()
        guesses = twin(torch.tensor(validation[0])).argmax(1).numpy()
        expected["validation_loss"] = loss_of(*validation).item()
        expected["validation_accuracy"] = np.mean(guesses == validation[1])
        assert record == pytest.approx(expected, rel=1e-4)
    assert [record["epoch"] for record in history] == [1, 2, 3]
    for name, array in twin.state_dict().items():
        np.testing.assert_allclose(weights(model)[name], array, atol=1e-5)


@pytest.mark.parametrize("sign", [1, -1])
def test_patience_stops_the_run_and_the_best_weights_are_kept(sign):
    model = small_model()
    callback, seen = scripted(*(sign * score for score in (3, 1, 2, 1, 0)))
    trainer = trainer_of(
        model, monitor="score", maximize=sign < 0, patience=2, callbacks=[callback]
    )
    assert len(trainer.fit(blobs(), epochs=5)) == 4
    assert trainer.best_epoch == 2
    np.testing.assert_equal(weights(model), seen[1])


def test_a_plateau_schedule_is_given_the_monitored_score():
    sgd = optim.SGD(model := small_model(), lr=0.5)
    plateau = lr_scheduler.ReduceLROnPlateau(sgd, factor=0.5, patience=0)
    options = {"monitor": "score", "callbacks": [scripted(2, 3, 1, 1)[0]], "progress": False}
    history = Trainer(model, sgd, schedule=plateau, **options).fit(blobs(), epochs=4)
    assert [record["lr"] for record in history] == [0.5, 0.5, 0.25, 0.25]


def test_a_schedule_that_branches_in_python_still_advances_each_step():
    sgd = optim.SGD(model := small_model(), lr=0.5)
    schedule = lr_scheduler.LambdaLR(sgd, lambda step: 1.0 if step < 3 else 0.1)
    trainer = Trainer(model, sgd, schedule=schedule, progress=False)
    history = trainer.fit(blobs(), epochs=3, batch_size=20)
    assert [record["lr"] for record in history] == pytest.approx([0.5, 0.5, 0.05])


def test_callbacks_hear_each_event_in_order_and_can_stop_the_run():
    events = []

    class Listener(Callback):
        def on_train_begin(self, trainer):
            events.append("begin")

        def on_batch_end(self, trainer):
            events.append(trainer.steps)

        def on_epoch_end(self, trainer, record):
            events.append(f"epoch {record['epoch']}")

        def on_train_end(self, trainer):
            events.append("end")

    callbacks = [Listener(), AtStep(3, Trainer.stop)]
    trainer_of(small_model(), callbacks=callbacks).fit(blobs(), epochs=9, batch_size=20)
    assert events == ["begin", 1, 2, "epoch 1", 3, "epoch 2", "end"]


def test_evaluation_drops_nothing_and_leaves_each_layer_in_its_mode():
    model = small_model(nn.Dropout(0.9), nn.BatchNorm1d(6))
    model[2].eval()
    inputs, targets = blobs()
    scores = trainer_of(model).evaluate((inputs, targets), batch_size=16)
    assert [layer.training for layer in model][1:3] == [True, False]
    expected = nn.functional.cross_entropy(model.eval()(inputs), targets)
    assert scores["loss"] == pytest.approx(float(expected), rel=1e-5)


def test_batch_normalisation_is_never_given_a_lone_row():
    trainer = trainer_of(small_model(nn.BatchNorm1d(6)))
    trainer.fit(blobs(41), batch_size=20)
    assert trainer.steps == 2


def test_rows_without_targets_are_their_own_targets():
    model, (inputs, _) = nn.Linear(4, 4), blobs()
    expected = np.mean(np.square(np.asarray(model(inputs)) - inputs))
    assert trainer_of(model).fit(inputs)[0]["train_loss"] == pytest.approx(expected, rel=1e-5)


def test_a_nan_loss_stops_the_run_with_advice_and_the_last_checkpoint_stays(tmp_path):
    model, saved = small_model(), []

    def poison(trainer):
        saved.append((tmp_path / "checkpoint.safetensors").read_bytes())
        model[0].weight[...] = rb.nan

    trainer = trainer_of(model, folder=tmp_path, callbacks=[AtStep(3, poison)])
    with pytest.raises(DivergenceError, match=r"NaN by step 4.*learning rate.*end of epoch 1"):
        trainer.fit(blobs(), epochs=5, batch_size=20)
    assert saved == [(tmp_path / "checkpoint.safetensors").read_bytes()]


def test_weights_that_turn_nan_in_the_last_step_are_not_saved(tmp_path):
    model = small_model()
    poison = AtStep(2, lambda _: rb.copyto(model[0].bias, rb.nan))
    with pytest.raises(DivergenceError, match=r"0\.bias"):
        trainer_of(model, folder=tmp_path, callbacks=[poison]).fit(blobs(), batch_size=20)
    assert not (tmp_path / "checkpoint.safetensors").exists()


def test_the_metrics_log_holds_the_history(tmp_path):
    history = trainer_of(small_model(), folder=tmp_path).fit(blobs(), blobs(seed=1), epochs=3)
    with open(tmp_path / "metrics.csv") as file:
        assert [{k: float(v) for k, v in row.items()} for row in csv.DictReader(file)] == history


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_the_loss_the_rate_and_the_time_left(terminal):
    file = io.StringIO()
    file.isatty = lambda: terminal
    history = trainer_of(small_model(), callbacks=[ProgressBar(file)]).fit(blobs(), epochs=2)
    line = rf"epoch 2/2  loss {history[1]['train_loss']:.4f}  [\d,]+ steps/s  00:00 left\n"
    assert re.search(line, file.getvalue())
    assert ("\r" in file.getvalue()) == terminal


@pytest.mark.parametrize(
    ("options", "fit", "words"),
    [
        ({"patience": 2}, {}, "needs validation rows"),
        ({"monitor": "train_los"}, {}, "Did you mean 'train_loss'"),
        ({}, {"validation": blobs()[1]}, r"one tuple: fit\(\(x, y\)\)"),
        ({}, {"resume": True}, "give the Trainer a folder"),
    ],
)
def test_options_that_cannot_work_are_refused(options, fit, words):
    with pytest.raises(RunError, match=words):
        trainer_of(small_model(), **options).fit(blobs(), **fit)


def test_a_score_that_a_callback_adds_as_an_array_is_logged_as_a_number(tmp_path):
    callback, _ = scripted(rb.asarray(0.5))
    trainer_of(small_model(), folder=tmp_path, callbacks=[callback]).fit(blobs())
    assert (tmp_path / "metrics.csv").read_text().endswith(",0.5\n")


def test_whole_number_targets_of_a_single_output_are_not_scored_as_classes():
    trainer = trainer_of(nn.Linear(4, 1), loss=lambda x, y: nn.functional.mse_loss(x[:, 0], y))
    assert list(trainer.evaluate(blobs())) == ["loss"]


def test_a_loader_takes_a_pair_of_arrays_but_is_not_itself_rows_to_fit():
    loader = Loader(blobs(), 16)
    assert [len(targets) for _, targets in loader] == [16, 16, 8]
    with pytest.raises(DataError, match=r"must be a Dataset.*not a Loader"):
        trainer_of(small_model()).fit(loader)
