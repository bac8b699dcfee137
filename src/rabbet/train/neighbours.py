"""Lets nearly equal training rows vote, as in kernel regression (Nadaraya, 1964; Watson, 1964).

Networks that stop before they overfit cannot recall single rows, which pays where rows recur.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rabbet as rb
from rabbet import nn
from rabbet.data.columns import Feature

Values = NDArray[Any]
_WAVES = 16
_MOST_POINTS, _MOST_SCORED_ROWS, _ROWS_PER_CALL = 8192, 4096, 64
_CATEGORY_FREQUENCY = 3.0  # at which adjacent codes are as far apart as any
_FAR_OUT, _FAR_APART = 1e6, 50.0
_ZOOMS = (4.0, 8.0, 16.0)  # the points' spread, in widths of the kernel
_SAYS = np.logspace(-1, 2, 7)  # of an equal row, where the networks have 1
_LEAST_GAIN, _STANDARD_ERRORS = 0.02, 3.0


def _sketch(x: Any, waves: Any, sin: Any) -> Any:
    """A point for each row, in NumPy or Rabbet: sums of random waves of its inputs."""
    return sin(x.clip(-_FAR_OUT, _FAR_OUT)[:, :, None] * waves[0] + waves[1]).sum(axis=1)


def _kernel(a: Any, b: Any, exp: Any) -> Any:
    squares = (a * a).sum(axis=1)[:, None] + (b * b).sum(axis=1) - (2 * a) @ b.T
    return exp(-squares.clip(0, _FAR_APART))


def _mixed(networks: Any, votes: Any) -> Any:
    """`votes` are weighted sums of targets, and then the sum of the weights."""
    return (networks + votes[:, :-1]) / (1 + votes[:, -1:])


def _pieces(rows: Values) -> list[Values]:
    return np.array_split(rows, -(-len(rows) // _ROWS_PER_CALL))


def _evenly(count: int, most: int) -> NDArray[np.intp]:
    return np.arange(min(count, most)) * count // min(count, most)


class Neighbours(nn.Module):
    """Mixes the networks' probabilities or quantities with the targets of the rows nearby."""

    waves: rb.Array
    centre: rb.Array
    zoom: rb.Array
    points: rb.Array
    votes: rb.Array

    def __init__(self, *, waves: Any, centre: Any, zoom: Any, points: Any, votes: Any) -> None:
        super().__init__()
        given = {"waves": waves, "centre": centre, "zoom": zoom, "points": points, "votes": votes}
        for name, values in given.items():
            self.register_buffer(name, rb.asarray(np.array(values, np.float32)))

    def forward(self, x: rb.Array, networks: rb.Array) -> rb.Array:
        points = (_sketch(x, self.waves, rb.sin) - self.centre) * self.zoom
        mixed: rb.Array = _mixed(networks, _kernel(points, self.points, rb.exp) @ self.votes)
        return mixed


def fit(
    features: Sequence[Feature],
    x: Values,
    y: Values,
    fold: Values,
    networks: Values,
    class_weight: Values | None,
) -> tuple[Neighbours | None, Values]:
    """The neighbours, if they clearly lower the loss of held-out rows, and `networks` with them.

    `networks` are held-out predictions for the first rows. For classes, which alone have a
    `class_weight`, they are probabilities and `y` is one-hot.
    """
    if len(networks) < 2:
        return None, networks
    rng, shape = np.random.default_rng(0), (len(features), _WAVES)
    highest = [[_CATEGORY_FREQUENCY if each.kind == "category" else 1] for each in features]
    waves = np.array([rng.normal(0, highest, shape), rng.uniform(0, 2 * np.pi, shape)], np.float32)
    points = np.concatenate([_sketch(rows, waves, np.sin) for rows in _pieces(x.astype("f4"))])
    centre, spread = points.mean(axis=0), max(float(points.var(axis=0).sum()) ** 0.5, 1e-3)
    points = (points - centre) / spread
    weight = np.ones(len(y)) if class_weight is None else y @ class_weight
    kept, scored = _evenly(len(x), _MOST_POINTS), _evenly(len(networks), _MOST_SCORED_ROWS)
    votes = (np.column_stack([y, np.ones(len(y))]) * weight[:, None])[kept].astype(np.float32)

    def votes_for(rows: Values, zoom: float) -> Values:
        """From the rows of other folds."""
        voters, their = points[kept] * zoom, fold[kept]
        near = (
            _kernel(points[each] * zoom, voters, np.exp) * (fold[each, None] != their)
            for each in _pieces(rows)
        )
        return np.concatenate([each @ votes for each in near])

    def losses(said: Values) -> Values:
        if class_weight is None:
            return np.asarray(np.square(said - y[scored]).mean(axis=1))
        return np.asarray(-np.log((said * y[scored]).sum(axis=1).clip(1e-30)) * weight[scored])

    alone, gains = losses(networks[scored]), {}
    for zoom in _ZOOMS:
        found = votes_for(scored, zoom)
        for say in _SAYS:
            gains[zoom, say] = alone - losses(_mixed(networks[scored], say * found))
    zoom, say = max(gains, key=lambda choice: gains[choice].mean())
    gain, error = gains[zoom, say].mean(), gains[zoom, say].std() / np.sqrt(len(scored))
    if not gain > _LEAST_GAIN * alone.mean() + _STANDARD_ERRORS * error:
        return None, networks
    model = Neighbours(
        waves=waves,
        centre=centre,
        zoom=zoom / spread,
        points=points[kept] * zoom,
        votes=say * votes,
    )
    return model, _mixed(networks, say * votes_for(np.arange(len(networks)), zoom))
