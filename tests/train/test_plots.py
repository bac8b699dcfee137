import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import confusion_matrix

from rabbet.train import plot_confusion, plot_curves, plots


@pytest.fixture
def figures(monkeypatch):
    drawn = []
    monkeypatch.setattr(plots, "_save", lambda figure, path: drawn.append(figure))
    return drawn


def test_the_curves_are_the_history_with_a_panel_for_each_quantity(figures):
    names = ("epoch", "train_loss", "lr", "validation_loss", "validation_accuracy")
    plot_curves([dict(zip(names, row)) for row in [(1, 9, 0, 8, 0.5), (2, 7, 0, 6, 0.75)]], "")
    panels = {
        axes.get_ylabel(): {line.get_label(): list(line.get_ydata()) for line in axes.lines}
        for axes in figures[0].axes
    }
    assert panels == {
        "loss": {"train": [9, 7], "validation": [8, 6]},
        "accuracy": {"validation": [0.5, 0.75]},
    }


def test_the_confusion_matrix_has_scikit_learns_counts(figures):
    true, predicted = np.random.default_rng(0).integers(0, 4, (2, 30))
    plot_confusion(true, predicted, "abcd", "")
    counts = np.zeros((4, 4), int)
    for text in figures[0].axes[0].texts:
        counts[text.get_position()[::-1]] = int(text.get_text())
    np.testing.assert_array_equal(counts, confusion_matrix(true, predicted))


def test_of_many_classes_the_most_confused_are_shown(figures):
    true = np.arange(500)
    plot_confusion(true, np.where(true == 499, 498, true), range(500), "")
    names = [label.get_text() for label in figures[0].axes[0].get_yticklabels()]
    assert len(names) == 30 and names[-2:] == ["498", "499"]


def test_labels_are_drawn_as_plain_text(tmp_path):
    plot_confusion([0, 1], [0, 1], [r"$\nonsense{$", "猫\n"], tmp_path / "a.png")
    with Image.open(tmp_path / "a.png") as picture:
        assert picture.format == "PNG"
