"""Chainer 7.8.1 wrote the fixtures: a Classifier around `Net`'s twin, and what that computed."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
from support.mutation import mutants
from support.pytorch import assert_like_tensor

import rabbet as rb
from rabbet import nn

FIXTURES = Path(__file__).parents[1] / "fixtures"
WEIGHTS = FIXTURES / "chainer-weights.npz"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(None, 4, 3), nn.BatchNorm2d(4, eps=2e-5)
        self.head = nn.Sequential(nn.Flatten(), nn.Linear(None, 5), nn.ReLU(), nn.Linear(5, 3))
        self.cell = nn.LSTMCell(3, 2)
        self.lstm, self.gru = nn.LSTM(3, 2, bidirectional=True), nn.GRU(3, 2, 2)

    def forward(self, x):
        h = self.head(self.norm(self.conv(x)))
        cell = self.cell(h, self.cell(h))[0]
        return {"head": h, "cell": cell, "lstm": self.lstm(h)[0], "gru": self.gru(h)[0]}


@pytest.mark.parametrize("path", [None, "predictor"])
def test_a_module_computes_what_chainers_model_did(path):
    model = Net().eval()
    nn.load_chainer(model, WEIGHTS, path)
    with np.load(FIXTURES / "chainer-outputs.npz") as expected:
        for name, result in model(expected["x"]).items():
            assert_like_tensor(result, expected[name], name)


def test_another_models_file_is_refused_with_the_keys():
    with pytest.raises(ValueError, match=r"missing keys.*weight.*unexpected keys"):
        nn.load_chainer(nn.Linear(2, 2), WEIGHTS)
    with pytest.raises(rb.FormatError, match="nothing under 'encoder'"):
        nn.load_chainer(Net(), WEIGHTS, "encoder")


@pytest.mark.parametrize("count", [60, pytest.param(3000, marks=pytest.mark.full)])
def test_a_damaged_file_or_array_loads_or_gets_a_clear_error(tmp_path, count):
    with zipfile.ZipFile(WEIGHTS) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    model, path, refused = Net(), tmp_path / "damaged.npz", 0
    for number, whole in enumerate(mutants(WEIGHTS.read_bytes(), count)):
        path.write_bytes(whole)
        if number % 2:
            name = list(parts)[number // 2 % len(parts)]
            with zipfile.ZipFile(path, "w") as archive:
                for key, data in (parts | {name: next(mutants(parts[name], 1, number))}).items():
                    archive.writestr(key, data)
        try:
            nn.load_chainer(model, path)
        except rb.RabbetError:
            refused += 1
    assert refused > count / 2


def test_gates_of_unequal_shapes_are_refused_by_the_files_name(tmp_path):
    with np.load(WEIGHTS) as file:
        arrays = {name: file[name] for name in file if "unused" not in name}
    np.savez(tmp_path / "odd.npz", **arrays | {"predictor/gru/0/w1": np.float32(1)})
    with pytest.raises(rb.FormatError, match=r"odd\.npz"):
        nn.load_chainer(Net(), tmp_path / "odd.npz")
