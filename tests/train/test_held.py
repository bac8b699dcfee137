"""Resuming: what a model holds outside its state_dict, and rows that have changed."""

import dataclasses
import random
from collections import deque

import numpy as np
import pytest
from support.runs import blobs, small_model, weights

import rabbet as rb
from rabbet import nn, optim, train
from rabbet.train import held


@dataclasses.dataclass
class Running:
    mean: rb.Array


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.centre = nn.Linear(4, 3), rb.zeros(4, rb.float32)
        self.register_buffer("unsaved", rb.zeros((), rb.float32), persistent=False)
        self._private = {"sums": [rb.zeros(4, rb.float32)], "rng": rb.random.default_rng(1)}
        self.running, self.streams = Running(rb.zeros(4, rb.float32)), (rb.random.default_rng(2),)

    def forward(self, x):
        self.centre = 0.9 * self.centre + 0.1
        self.unsaved += 0.01
        self._private["sums"][0][...] += 0.01 * x.mean(0)
        self.running.mean[...] = 0.5 * self.running.mean + x.mean(0)
        noise = sum(rng.random(4, rb.float32) for rng in (self._private["rng"], *self.streams))
        shift = self.centre + self.unsaved + self._private["sums"][0] + self.running.mean
        self.kept = x.mean()
        return self.fc(x - shift + noise)


def fit(model, folder, rows, epochs, validation=None):
    trainer = train.Trainer(model, optim.Adam(model, 0.01), folder=folder, progress=False)
    trainer.fit(rows, validation, epochs=epochs, batch_size=20, resume=True)
    return weights(model)


def test_a_resumed_run_keeps_every_array_and_generator_of_the_model(tmp_path):
    def run(name, epochs):
        rb.random.seed(0)
        return fit(Net(), tmp_path / name, blobs(), epochs)

    run("broken", 2)
    np.testing.assert_equal(run("broken", 4), run("whole", 4))


def moved(source, target, tmp_path):
    rb.save(tmp_path / "held", held.snapshot(source))
    held.restore(target, rb.load(tmp_path / "held"), "cpu")
    return target


def test_state_that_forward_made_or_reshaped_comes_back(tmp_path):
    old, new = nn.Module(), nn.Module()
    new.hidden, new.last, new.recent = None, rb.zeros(2), deque(maxlen=2)
    old.hidden, old.last, old.kl = (rb.ones(1), rb.ones(2)), rb.arange(3), {"a": rb.ones(())}
    old.recent = deque([np.ones(1)])
    moved(old, new, tmp_path)
    assert [each.tolist() for each in new.hidden] == [[1], [1, 1]] and type(new.hidden) is tuple
    assert new.last.tolist() == [0, 1, 2] and new.kl == {"a": 1}
    assert new.recent.maxlen == 2 and type(new.recent[0]) is np.ndarray


def test_names_that_came_apart_or_together_do_so_again(tmp_path):
    old, new = nn.Module(), nn.Module()
    old.start, old.now = rb.zeros(1), rb.ones(1)
    old.a = old.b = rb.ones(1)
    new.start = new.now = outside = rb.full(1, 5.0)
    new.a, new.b = rb.zeros(1), rb.zeros(1)
    moved(old, new, tmp_path)
    assert (new.start.item(), new.now.item()) == (0, 1) and new.start is outside
    assert new.a is new.b and new.a.item() == 1


class Slotted:
    __slots__ = ("mean",)


class MoreSlotted(Slotted):
    __slots__ = ("count",)


def test_arrays_under_any_key_or_in_an_inherited_slot_come_back(tmp_path):
    def made(level):
        model = nn.Linear(1, 1)
        model.averages = {model.weight: rb.full(level, level), (0, "bias"): rb.full(1, level)}
        model.stats = MoreSlotted()
        model.stats.mean = rb.full(1, level)
        return model

    old = made(2)
    new = moved(old, made(1), tmp_path)
    assert new.averages[new.weight].tolist() == [2, 2] and new.averages[0, "bias"] == 2
    assert new.stats.mean == 2 and len(new.averages) == 2
    old.averages[1, "bias"] = rb.ones(1)
    assert moved(old, made(1), tmp_path).averages[1, "bias"] == 1
    old.averages[old.bias] = rb.ones(1)
    with pytest.warns(rb.RabbetWarning, match=r"Linear\.averages"):
        assert len(moved(old, made(1), tmp_path).averages) == 3


@pytest.mark.parametrize("make", [np.random.default_rng, np.random.RandomState, random.Random])
def test_numpys_and_pythons_generators_go_on(tmp_path, make):
    old, new = nn.Module(), nn.Module()
    old.rng, new.rng, old.itself = make(1), make(2), [old]
    old.rng.random()
    assert moved(old, new, tmp_path).rng.random() == old.rng.random()


@pytest.mark.parametrize("scale", [1, 1e-12, 1e12])
def test_resuming_is_refused_after_the_least_change_to_one_row(tmp_path, scale):
    x, y = blobs()
    x = x * np.float32(scale)
    fit(small_model(), tmp_path, (x, y), 1)
    fit(small_model(), tmp_path, (np.asfortranarray(x), y.astype(np.int32)), 2)
    x[1, 2] = np.nextafter(x[1, 2], np.float32(np.inf))
    with pytest.raises(rb.RabbetError, match="other data"):
        fit(small_model(), tmp_path, (x, y), 3)


def test_resuming_on_other_validation_rows_warns(tmp_path):
    fit(small_model(), tmp_path, blobs(), 1, blobs(seed=1))
    with pytest.warns(rb.RabbetWarning, match="other validation rows") as notes:
        fit(small_model(), tmp_path, blobs(), 2, blobs(seed=2))
    assert notes[0].filename == __file__


def test_what_cannot_be_saved_or_made_anew_does_not_stop_a_run(tmp_path):
    old, traced = nn.Module(), []
    rb.jit(lambda x: traced.append(x + 1))(rb.ones(1))
    old.traced, old.pair, old.result = traced, (rb.ones(()), None), Running(rb.ones(1))
    with pytest.warns(rb.RabbetWarning, match=r"Module\.result"):
        new = moved(old, nn.Module(), tmp_path)
    assert new.pair == (1, None) and not hasattr(new, "traced")
