"""Two ridge regressions that an Ensemble stacks with its networks (Breiman, 1996).

In one the inputs' effects add up, and in the other they multiply, as a price's tend to. Few rows
fix either more exactly than they do a network, and a straight line goes on where a network bends.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rabbet as rb
from rabbet import nn
from rabbet.data.columns import Feature

Values = NDArray[np.float64]
_MOST_CATEGORIES, _MOST_TERMS = 64, 512
_PENALTIES = np.logspace(-2, 4, 19)
_CLIP = 3.0  # in interquartile ranges
_PIECES, _MOST_BENT = 4, 64  # of the piecewise linear effect of a number, and of such numbers
_UNBOUNDED = 1e30
_SHIFT = 0.01  # of the mean amount, so that an amount of zero has a logarithm
_CEILING = 0.999  # the quantile at which products stop, since a few extreme inputs overshoot
_OUTLYING = 3.0  # root mean squares, from where an error counts as in Huber's loss
_AS_GOOD = 1.02  # times the mixture's mean squared error


def _ridge(x: Values, y: Values, weight: Values, fold: NDArray[Any]) -> tuple[Values, Values]:
    """The coefficients and then the intercept, and each row's prediction from the other folds."""
    x = np.column_stack([x, np.ones(len(x))])
    weight = weight / weight.mean()

    def moments(rows: Any) -> Values:
        return (x[rows].T * weight[rows]) @ np.column_stack([x[rows], y[rows]])

    def solved(sums: Values) -> Values:
        """A column for each penalty. The intercept has none."""
        means = sums[-1] / sums[-1, -2]
        centred = sums[:-1] - np.outer(sums[:-1, -2], means)
        values, vectors = np.linalg.eigh(centred[:, :-2])
        shrunk = (vectors.T @ centred[:, -1:]) / (values[:, None].clip(0) + _PENALTIES)
        slopes = vectors @ shrunk
        return np.vstack([slopes, means[-1] - means[:-2] @ slopes])

    whole, held = moments(slice(None)), np.empty((len(x), len(_PENALTIES)))
    for rows in fold == np.unique(fold)[:, None]:
        held[rows] = x[rows] @ solved(whole - moments(rows))
    best = np.argmin(weight @ np.square(held - y[:, None]))
    return solved(whole)[:, best], held[:, best]


def _huber(errors: Values) -> Values:
    """Weights with which squared errors pull as in Huber's loss."""
    sizes = abs(errors) + 1e-30
    weight: Values = np.minimum(_OUTLYING * np.sqrt(np.mean(sizes**2)) / sizes, 1)
    return weight


def _shares(errors: Values) -> Values:
    """The best mixture, in hundredths, from the errors of the networks and then of each line."""
    count = errors.shape[1]
    others = np.indices([101] * (count - 1)).reshape(count - 1, -1).T
    others = others[others.sum(axis=1) <= 100]
    mixtures = np.column_stack([100 - others.sum(axis=1), others]) / 100
    weight = np.ones(len(errors))
    for _ in range(4):
        squares = (mixtures @ ((errors.T * weight) @ errors) * mixtures).sum(axis=1)
        best: Values = mixtures[squares.argmin()]
        weight = _huber(errors @ best)
    # The simplest model is the safest outside training's range, so a slight gain does not count.
    networks, straight = np.mean(errors[:, :2] ** 2, axis=0)
    if straight < min(networks, _AS_GOOD * np.mean((errors @ best) ** 2)):
        return np.eye(count)[1]
    return best


class Lines(nn.Module):
    """Mixes the networks' quantities with the lines'. Until `fit`, the lines have no share."""

    bounds: rb.Array
    pieces: rb.Array
    weight: rb.Array
    bias: rb.Array
    limits: rb.Array
    shares: rb.Array

    def __init__(self, features: Sequence[Feature], outputs: int) -> None:
        super().__init__()
        # A term is a place and a category's code there, or 0 for the value itself.
        terms = [
            (place, code)
            for place, feature in enumerate(features)
            if feature.size <= _MOST_CATEGORIES
            for code in (range(1, feature.size) if feature.kind == "category" else [0])
        ]
        terms.sort(key=lambda term: (features[term[0]].kind == "word", features[term[0]].size))
        self._terms = tuple(terms[:_MOST_TERMS])
        self._is_number = tuple(features[place].kind == "number" for place, _ in self._terms)
        count = len(self._terms)
        self.register_buffer("bounds", rb.zeros((2, count), rb.float32))
        self._bent = tuple(np.flatnonzero(self._is_number)[:_MOST_BENT].tolist()) * _PIECES
        # Where each piece starts, and its slope.
        self.register_buffer("pieces", rb.zeros((2, len(self._bent)), rb.float32))
        # The straight line has no use for the pieces' weights, which come last.
        self.register_buffer("weight", rb.zeros((2, count + len(self._bent), outputs), rb.float32))
        self.register_buffer("bias", rb.zeros((2, outputs), rb.float32))
        # The least quantity, and the greatest logarithm of an amount above that.
        self.register_buffer("limits", rb.zeros((2, outputs), rb.float32))
        self.register_buffer("shares", rb.zeros((3, outputs), rb.float32))
        self.shares[0] = 1

    def _inputs(self, x: Any, bounds: Any, where: Any) -> tuple[Any, Any]:
        """Each line's terms, in NumPy or Rabbet. The second gets softly clipped numbers."""
        places, codes = np.array(self._terms).T
        values = x[:, places]
        same = (values == codes.astype(np.float32)).astype(x.dtype)
        terms = where(codes > 0, same, values.clip(bounds[0], bounds[1]))
        softness = np.array(self._is_number, np.float32) / _CLIP
        return terms, terms / (1 + (terms * softness) ** 2) ** 0.5

    def _with_pieces(self, soft: Any, pieces: Any, concat: Any) -> Any:
        """More terms, each of which rises from 0 to 1 along one stretch of a number."""
        if not self._bent:
            return soft
        rises = (soft[:, np.array(self._bent)] - pieces[0]) * pieces[1]
        return concat([soft, rises.clip(0, 1)], axis=1)

    def fit(
        self, x: Values, y: Values, fold: NDArray[Any], networks: Values, floors: Sequence[Any]
    ) -> None:
        """Fit the lines, and share out the say by the errors on held-out rows.

        `networks` are held-out predictions for the first rows. A floor may be None.
        """
        if not self._terms or len(np.unique(fold)) < 2 or not len(networks):
            return
        # A number counts until it is as far outside training's range as that range is long.
        places = [place for place, _ in self._terms]
        low, high = x.min(axis=0)[places], x.max(axis=0)[places]
        reach = np.where(self._is_number, high - low, _UNBOUNDED)
        bounds = np.stack([low - reach, high + reach]).clip(-_UNBOUNDED, _UNBOUNDED)
        self.bounds[...] = bounds.astype(np.float32)
        straight, soft = self._inputs(x, bounds, np.where)
        knots = np.empty((_PIECES + 1, len(self._bent) // _PIECES))
        for column, term in zip(knots.T, self._bent):
            column[:] = np.quantile(np.unique(soft[:, term]), np.linspace(0, 1, _PIECES + 1))
        pieces = np.stack([knots[:-1].ravel(), 1 / np.diff(knots, axis=0).ravel().clip(1e-6)])
        self.pieces[...] = pieces.astype(np.float32)
        soft = self._with_pieces(soft, pieces, np.concatenate)
        for output, (target, floor) in enumerate(zip(y.T, floors)):
            least, top = -_UNBOUNDED if floor is None else floor, 0.0
            line, held = _ridge(straight, target, np.ones(len(x)), fold)
            lines, guesses = [line], [held.clip(least)]
            if floor is not None and (mean := target.mean() - floor) > 0:
                # Weighted as in Poisson regression, and scaled to give the right mean.
                amounts = (target - floor).clip(0) + _SHIFT * mean
                _, held = _ridge(soft, np.log(amounts), amounts, fold)
                calm = _huber((held - np.log(amounts)) * np.sqrt(amounts))
                line, held = _ridge(soft, np.log(amounts), amounts * calm, fold)
                top = np.log(np.quantile(amounts, _CEILING))
                shift = np.log(mean / np.exp(held.clip(None, top)).mean())
                line[-1] += shift
                lines.append(line)
                guesses.append(floor + np.exp((held + shift).clip(None, top)))
            scored = [networks[:, output], *(guess[: len(networks)] for guess in guesses)]
            shares = _shares(np.column_stack(scored) - target[: len(networks), None])
            for which, line in enumerate(lines):
                self.weight[which, : len(line) - 1, output] = line[:-1].astype(np.float32)
                self.bias[which, output] = float(line[-1])
            self.limits[:, output] = np.array([least, top], np.float32)
            self.shares[: len(shares), output] = shares.astype(np.float32)

    def forward(self, x: rb.Array, networks: rb.Array) -> rb.Array:
        if not self._terms:
            return networks
        straight, soft = self._inputs(x, self.bounds, rb.where)
        soft = self._with_pieces(soft, self.pieces, rb.concat)
        least, top = self.limits[0], self.limits[1]
        added = rb.maximum(straight @ self.weight[0, : len(self._terms)] + self.bias[0], least)
        multiplied = least + rb.exp(rb.minimum(soft @ self.weight[1] + self.bias[1], top))
        return self.shares[0] * networks + self.shares[1] * added + self.shares[2] * multiplied
