import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits
from support.examples import example


@pytest.mark.parametrize("model", ["mlp", "convnet"])
def test_the_image_classifiers_learn_the_digits(model):
    assert example("images", "--model", model, "--epochs", 5) > 0.92


def test_the_autoencoder_beats_the_mean_image_and_draws_different_digits(tmp_path):
    score = example("vae", "--epochs", 30, "--picture", tmp_path / "a.png")
    mean = (load_digits().data.mean(axis=0) / 16).clip(1e-9)
    assert score < -(mean * np.log(mean) + (1 - mean) * np.log(1 - mean)).sum() - 1
    sheet = np.asarray(Image.open(tmp_path / "a.png"), float)
    assert np.abs(sheet[:60, :60] - sheet[-60:, -60:]).max() > 100


def test_the_table_is_learnt_nearly_down_to_its_noise():
    assert 9_000 < example("table", "--rows", 1000) < 13_000
