import os
import signal
import subprocess
import sys

import pytest
from support import samples
from support.runs import AtStep, blobs, filling_disk, quiet_run, small_model, small_recipe

import rabbet as rb
from rabbet import optim
from rabbet.train import Callback, Recipe, RunError, Trainer

KEPT = ("model.safetensors", "checkpoint.safetensors", "metrics.csv", "report.json")
# Killed by the system with half of its second checkpoint written.
KILLED_WHILE_SAVING = """
import os, signal, sys
from rabbet.train import run

def replace(partial, target, real=os.replace):
    if str(target).endswith("checkpoint.safetensors") and os.path.exists(target):
        os.truncate(partial, os.path.getsize(partial) // 2)
        os.kill(os.getpid(), signal.SIGKILL)
    real(partial, target)

os.replace = replace
run(sys.argv[1], sys.argv[2], progress=False, plot=False)
"""


def contents(folder):
    return {name: (folder / name).read_bytes() for name in KEPT}


def press_ctrl_c(trainer):
    signal.raise_signal(signal.SIGINT)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """A recipe of five steps an epoch with every kind of state, and what its run leaves."""
    folder = tmp_path_factory.mktemp("unbroken")
    hidden = [{"type": "Linear", "out_features": 8}, "BatchNorm1d", "Dropout"]
    recipe = small_recipe(
        samples.write_idx_folder(folder / "data", 75),
        data={"flip": True, "crop": 1, "validation_fraction": 0.2},
        model={"layers": ["Flatten", *hidden, "Linear"]},
        schedule={"warmup_steps": 2},
        train={"accumulate": 2},
    )
    (folder / "recipe.toml").write_text(recipe.to_toml())
    quiet_run(recipe, folder / "run")
    return folder / "recipe.toml", contents(folder / "run")


@pytest.mark.parametrize(
    "steps",
    [(3, 10), *(pytest.param((step,), marks=pytest.mark.full) for step in range(1, 21))],
)
def test_a_run_resumed_after_ctrl_c_ends_with_the_same_bits(unbroken, tmp_path, steps):
    recipe, expected = unbroken
    for step in steps:
        with pytest.raises(KeyboardInterrupt) as caught:
            quiet_run(recipe, tmp_path, resume=True, callbacks=[AtStep(step, press_ctrl_c)])
        place = f"step {(step - 1) % 5 + 1} of epoch {(step - 1) // 5 + 1}"
        assert place in caught.value.__notes__[0]
    quiet_run(recipe, tmp_path, resume=True)
    assert contents(tmp_path) == expected


@pytest.mark.unix
def test_a_run_resumed_after_kill_9_ends_with_the_same_bits(unbroken, tmp_path):
    recipe, expected = unbroken
    killed = subprocess.run([sys.executable, "-c", KILLED_WHILE_SAVING, recipe, tmp_path])
    assert killed.returncode == -signal.SIGKILL
    assert list(tmp_path.glob(".*.partial"))
    steps = []
    quiet_run(recipe, tmp_path, resume=True, callbacks=[lambda t, _: steps.append(t.steps)])
    assert steps == [10, 15, 20]
    assert contents(tmp_path) == expected
    assert not list(tmp_path.glob(".*"))


@pytest.mark.unix
def test_a_run_resumed_after_a_full_disk_ends_with_the_same_bits(unbroken, tmp_path):
    recipe, expected = unbroken
    with pytest.raises(OSError, match=r"checkpoint\.safetensors") as caught, filling_disk() as fill:
        quiet_run(recipe, tmp_path, callbacks=[AtStep(7, fill)])
    assert "--resume goes on from the end of epoch 1" in caught.value.__notes__[0]
    assert not list(tmp_path.glob(".*"))
    quiet_run(recipe, tmp_path, resume=True)
    assert contents(tmp_path) == expected


def test_float16_resumes_with_its_loss_scale(tmp_path):
    data = samples.write_idx_folder(tmp_path / "data")
    recipe = small_recipe(data, train={"precision": "float16", "epochs": 2})
    assert quiet_run(recipe, tmp_path / "whole").report["test_accuracy"] == 1
    with pytest.raises(KeyboardInterrupt):
        quiet_run(recipe, tmp_path / "broken", callbacks=[AtStep(4, press_ctrl_c)])
    quiet_run(recipe, tmp_path / "broken", resume=True)
    assert contents(tmp_path / "broken") == contents(tmp_path / "whole")


def fit(folder, rows=None, callbacks=(), **options):
    model = small_model()
    trainer = Trainer(model, optim.SGD(model), folder=folder, callbacks=callbacks, progress=False)
    return trainer.fit(rows or blobs(), **{"batch_size": 20, "epochs": 2} | options)


@pytest.mark.unix
def test_sigterm_is_passed_on_once_the_step_is_saved(tmp_path):
    before = signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        with pytest.raises(SystemExit):
            fit(tmp_path, callbacks=[AtStep(1, lambda _: os.kill(os.getpid(), signal.SIGTERM))])
    finally:
        signal.signal(signal.SIGTERM, before)
    assert rb.load(tmp_path / "checkpoint.safetensors")["position"]["batch"] == 1


def test_a_callbacks_state_is_resumed(tmp_path):
    class Counter(Callback):
        count = 0

        def on_batch_end(self, trainer):
            self.count += 1

        def state_dict(self):
            return {"count": self.count}

        def load_state_dict(self, state):
            self.count = state["count"]

    fit(tmp_path, callbacks=[Counter()])
    fit(tmp_path, callbacks=[counter := Counter()], epochs=3, resume=True)
    assert counter.count == 6


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"resume": False}, "exists"),
        ({"batch_size": 10}, "batch_size = 20, not 10"),
        ({"seed": 1}, "seed = 0, not 1"),
        ({"rows": blobs(seed=1)}, "other data"),
        ({"epochs": 1}, "already past epoch 1"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused_and_stays(tmp_path, options, words):
    fit(tmp_path)
    saved = (tmp_path / "checkpoint.safetensors").read_bytes()
    with pytest.raises(RunError, match=words):
        fit(tmp_path, **{"resume": True} | options)
    assert (tmp_path / "checkpoint.safetensors").read_bytes() == saved


def test_resuming_with_another_recipe_names_the_difference(unbroken, tmp_path):
    recipe, expected = unbroken
    with pytest.raises(RunError, match=r"optimizer\.lr = 0\.05, not 0\.1"):
        changed = Recipe.read(recipe).updated(optimizer={"lr": 0.1})
        quiet_run(changed, recipe.parent / "run", resume=True)
    assert contents(recipe.parent / "run") == expected
