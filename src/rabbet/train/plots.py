"""Learning curves and pictures of a model's answers, drawn with Matplotlib (the extra `plot`)."""

import importlib.util
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rabbet.base.files import atomic_write

NO_MATPLOTLIB = "Plots need Matplotlib: pip install 'rabbet[plot]'"
_MOST_CLASSES = _MOST_COLUMNS = 30
_MOST_TARGETS, _MOST_POINTS = 4, 5000


def can_plot() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def _figure(width: float, height: float) -> Any:
    if not can_plot():
        raise ImportError(NO_MATPLOTLIB)
    # Not pyplot, which chooses a window system and keeps every figure alive.
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def _save(figure: Any, path: str | os.PathLike[str]) -> None:
    with atomic_write(path, durable=False) as file, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from font")
        figure.savefig(file, format=Path(path).suffix[1:] or "png", dpi=110)


def plot_curves(history: Sequence[Mapping[str, float]], path: str | os.PathLike[str]) -> None:
    """Draw a trainer's `history`: a panel for the loss, and one for each metric."""
    panels: dict[str, dict[str, str]] = {}
    for name in history[-1] if history else ():
        part, _, quantity = name.partition("_")
        if part in ("train", "validation"):
            panels.setdefault(quantity, {})[part] = name
    if not panels:
        raise ValueError("The history holds no epoch, so there is no curve to draw.")
    figure = _figure(1 + 4.5 * len(panels), 3.8)
    epochs = [record["epoch"] for record in history]
    for place, (quantity, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(1, len(panels), place)
        for part, name in lines.items():
            values = [record.get(name, np.nan) for record in history]
            axes.plot(epochs, values, ".-", label=part, color="C0" if part == "train" else "C1")
        axes.set_xlabel("epoch")
        axes.set_ylabel(quantity, parse_math=False)
        axes.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
        axes.grid(alpha=0.3)
        axes.legend()
    _save(figure, path)


def plot_confusion(
    true: ArrayLike, predicted: ArrayLike, classes: Sequence[Any], path: str | os.PathLike[str]
) -> None:
    """Draw how often each class was taken for each other, from arrays of class codes.

    Of more than 30 classes, those with the most mistakes are shown. Negative codes are left out.
    """
    pairs = np.stack([np.asarray(true), np.asarray(predicted)])
    pairs = pairs[:, (pairs >= 0).all(axis=0)]
    mistakes = np.bincount(pairs[:, pairs[0] != pairs[1]].ravel(), minlength=len(classes))
    shown = np.sort(np.argsort(-mistakes, kind="stable")[:_MOST_CLASSES])
    size = len(shown)
    rows, columns = np.searchsorted(shown, pairs[:, np.isin(pairs, shown).all(axis=0)])
    counts = np.bincount(rows * size + columns, minlength=size**2).reshape(size, size)
    shares = counts / np.maximum(np.bincount(pairs[0], minlength=len(classes))[shown, None], 1)

    names = [_short(classes[code]) for code in shown]
    longest = max(map(len, names))
    side = 3 + 0.35 * size + 0.06 * longest
    figure = _figure(side, side)
    axes = figure.add_subplot()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    slant = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"} if longest > 3 else {}
    # Without parse_math, a label between dollar signs would be read as TeX.
    axes.set_xticks(range(size), names, parse_math=False, **slant)
    axes.set_yticks(range(size), names, parse_math=False)
    axes.set(xlabel="predicted", ylabel="true")
    if size < len(classes):
        axes.set_title(f"The {size} most confused of {len(classes):,} classes")
    for row, column in np.argwhere(counts):
        style = {"color": "white" if shares[row, column] > 0.5 else "black", "fontsize": 9}
        axes.text(
            column, row, counts[row, column], ha="center", va="center", in_layout=False, **style
        )
    _save(figure, path)


def plot_predictions(
    true: ArrayLike, predicted: ArrayLike, names: Sequence[str], path: str | os.PathLike[str]
) -> None:
    """Draw predicted against true quantities, with a panel for each of the first few targets."""
    pairs = np.stack([np.asarray(true), np.asarray(predicted)])
    pairs = pairs.reshape(*pairs.shape[:2], -1)[:, :: -(-pairs.shape[1] // _MOST_POINTS)]
    count = min(pairs.shape[2], _MOST_TARGETS)
    figure = _figure(4.6 * count, 4.4)
    for place in range(count):
        axes, points = figure.add_subplot(1, count, place + 1), pairs[:, :, place]
        ends = [points.min(), points.max()]
        axes.plot(ends, ends, color="grey", linewidth=1)
        axes.scatter(*points, s=9, alpha=0.4, linewidths=0)
        axes.set(xlabel="true", ylabel="predicted")
        axes.set_title(_short(names[place]) if names else "", parse_math=False)
        axes.grid(alpha=0.3)
    _save(figure, path)


def plot_importance(rises: Mapping[str, float], measure: str, path: str | os.PathLike[str]) -> None:
    """Draw how much `measure` rises when each column is shuffled, for those that matter most."""
    shown = sorted(rises, key=rises.__getitem__)[-_MOST_COLUMNS:]
    figure = _figure(7, 1.3 + 0.25 * len(shown))
    axes = figure.add_subplot()
    axes.barh(range(len(shown)), [rises[name] for name in shown])
    axes.set_yticks(range(len(shown)), list(map(_short, shown)), parse_math=False)
    axes.set_xlabel(f"rise in {measure} when the column is shuffled")
    if len(shown) < len(rises):
        axes.set_title(f"The {len(shown)} that matter most of {len(rises):,} columns")
    axes.grid(alpha=0.3, axis="x")
    _save(figure, path)


def _short(label: object) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in str(label))
    return text if len(text) <= 24 else text[:23] + "…"
