"""Small training runs, and the ways in which tests look at them and break them."""

import contextlib
import io
from typing import NamedTuple
from unittest import mock

import numpy as np

import rabbet as rb
from rabbet import nn
from rabbet.cli import main
from rabbet.train import Callback, Recipe, run

LAYERS = ["Flatten", {"type": "Linear", "out_features": 8}, "Tanh", "Linear"]


def small_recipe(path, target=None, **sections):
    recipe = Recipe(
        data={"path": path, "target": target},
        model={"layers": LAYERS},
        optimizer={"lr": 0.05},
        train={"epochs": 4, "batch_size": 12},
    )
    return recipe.updated(**sections)


def quiet_run(recipe, out, **options):
    return run(recipe, out, **{"progress": False, "plot": False} | options)


def blobs(count=40, seed=0):
    """Rows of four numbers around one of three centres, and which."""
    labels = np.arange(count) % 3
    noise = np.random.default_rng(seed).normal(0, 0.4, (count, 4))
    return (np.eye(3, 4)[labels] + noise).astype(np.float32), labels


def small_model(*middle):
    rb.random.seed(0)
    return nn.Sequential(nn.Linear(4, 6), *middle, nn.Tanh(), nn.Linear(6, 3))


def weights(model):
    return {name: np.array(array) for name, array in model.state_dict().items()}


class AtStep(Callback):
    """Calls `action` with the trainer after the step with this number."""

    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_batch_end(self, trainer):
        if trainer.steps == self.step:
            self.action(trainer)


@contextlib.contextmanager
def filling_disk():
    """Gives a function after whose call the system lets no file grow past 1,000 bytes."""
    import resource  # which Windows lacks

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        yield lambda *_: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


class Ending(NamedTuple):
    status: int
    out: str
    err: str


def command(*arguments):
    """Run `rabbet` in this process. Any error that would be a traceback is raised."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    with mock.patch("sys.stdout", out), mock.patch("sys.stderr", err):
        try:
            main(list(map(str, arguments)))
        except SystemExit as stop:
            return Ending(stop.code, *(each.buffer.getvalue().decode() for each in (out, err)))
