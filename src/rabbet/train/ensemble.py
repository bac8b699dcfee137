"""The default model for tables: small networks side by side, as one batched product.

Soft clipping, the learnt scale of each input, periodic embeddings and weights of unit variance
follow RealMLP (Holzmüller and others, 2024). Averaging many small members follows TabM (Gorishniy
and others, 2025).
"""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn
from rabbet.data.columns import Feature
from rabbet.train.lines import Lines
from rabbet.train.neighbours import Neighbours

SIZES = {"members": 8, "width": 128, "depth": 3}
# The constants here and in folds.py were chosen on validation rows of eleven public tables.
_CLIP = 3.0  # in interquartile ranges
_STRETCHES = 32  # of the piecewise linear map from a number to its rank
_WAVES, _NUMBER_WIDTH = 16, 4
# Frequencies are spread evenly over so many powers of e, up to the highest. With fewer rows than
# these they are lower, since fine detail would be noise.
_SPREAD, _HIGHEST, _MANY_ROWS = 4.0, 25.0, 16_000
_MOST_REPEATING, _MOST_VALUES, _ROWS_PER_VALUE = 4, 128, 100
_MOST_ONE_HOT, _CATEGORY_WIDTH = 20, 8
_DROPOUT = 0.15
_LEAST_PROBABILITY = 1e-30
# Under Adam, a parameter that is multiplied by a gain learns so many times as fast.
_WAVE_GAIN, _NUMBER_GAIN, _TABLE_GAIN, _SCALE_GAIN, _BIAS_GAIN = 0.3, 1 / 16, 0.25, 2.0, 0.1


def _normal(deviation: float, *shape: int) -> nn.Parameter:
    return nn.Parameter(deviation * rb.random.standard_normal(shape), dtype=rb.config.precision)


def _where(features: Sequence[Feature], *kinds: str) -> list[int]:
    return [place for place, feature in enumerate(features) if feature.kind in kinds]


class _Numbers(nn.Module):
    """Each number softly clipped, and a periodic embedding of its rank among training's."""

    knots: rb.Array
    slopes: rb.Array
    start: rb.Array

    def __init__(self, places: list[int], members: int) -> None:
        super().__init__()
        self._places, count = tuple(places), len(places)
        self.width = count * (1 + _NUMBER_WIDTH)
        self.register_buffer("knots", rb.zeros((count, _STRETCHES, 1), rb.float32))
        self.register_buffer("slopes", rb.ones((count, _STRETCHES, 1), rb.float32))
        # Frequencies and phases are learnt as changes to their start, which weight decay spares.
        shape = (members, count, _WAVES, 1)
        frequency = _HIGHEST * rb.exp(rb.random.uniform(-_SPREAD, 0, shape))
        phase = rb.random.uniform(-math.pi, math.pi, shape)
        self.register_buffer("start", rb.stack([frequency, phase]).astype(rb.float32))
        self.frequency, self.phase = _normal(0, *shape), _normal(0, *shape)
        self.weight = _normal(0, members, count, _NUMBER_WIDTH, _WAVES)

    def adapt(self, inputs: NDArray[Any]) -> None:
        knots = np.empty((len(self._places), _STRETCHES + 1, 1), np.float32)
        for row, place in zip(knots, self._places):
            # By the roots of the counts, or a column that is mostly 0 would spend its knots there.
            values, counts = np.unique(inputs[:, place], return_counts=True)
            ranks = np.cumsum(np.sqrt(counts)) - np.sqrt(counts) / 2
            row[:, 0] = np.interp(np.linspace(ranks[0], ranks[-1], len(row)), ranks, values)
        self.knots[...] = knots[:, :-1]
        self.slopes[...] = 1 / np.maximum(np.diff(knots, axis=1), 1e-20)
        self.start[0] *= min(math.sqrt(len(inputs) / _MANY_ROWS), 1)

    def forward(self, x: rb.Array) -> list[rb.Array]:
        values = x[:, np.array(self._places)]
        ranks = rb.clip((values[:, :, None] - self.knots) * self.slopes, 0, 1).mean(axis=2)
        centred = (ranks[:, :, None] - 0.5) * math.sqrt(12)
        frequency = self.start[0] + self.frequency * _WAVE_GAIN
        waves = rb.cos(centred * frequency + (self.start[1] + self.phase * _WAVE_GAIN))
        embedded = (self.weight @ waves) * _NUMBER_GAIN
        clipped = values / rb.sqrt(1 + rb.square(values / _CLIP))
        return [clipped, embedded.reshape(len(embedded), -1, x.shape[2])]


class _Repeated(nn.Module):
    """A vector for each value of numbers that repeat like categories, as listed prices do."""

    chosen: rb.Array
    values: rb.Array

    def __init__(self, places: list[int], members: int) -> None:
        super().__init__()
        self._places, count = tuple(places), min(len(places), _MOST_REPEATING)
        self.width = count * _NUMBER_WIDTH
        self.register_buffer("chosen", rb.zeros(count, rb.int64))
        # No input comes near this value.
        self.register_buffer("values", rb.full((count, _MOST_VALUES, 1), 1e30, rb.float32))
        self.weight = _normal(0, members, count, _NUMBER_WIDTH, _MOST_VALUES)

    def adapt(self, inputs: NDArray[Any]) -> None:
        found = {}
        for place in self._places:
            values, counts = np.unique(inputs[:, place], return_counts=True)
            if len(values) * _ROWS_PER_VALUE < len(inputs):
                found[place] = values[np.argsort(-counts, kind="stable")[:_MOST_VALUES]]
        # Those with the most values, which the periodic embedding is least able to tell apart.
        places = sorted(found, key=lambda place: -len(found[place]))[:_MOST_REPEATING]
        for slot, place in enumerate(places):
            self.chosen[slot], self.values[slot, : len(found[place]), 0] = place, found[place]

    def forward(self, x: rb.Array) -> list[rb.Array]:
        numbers = x[:, self.chosen][:, :, None]
        same = abs(numbers - self.values) <= 1e-6 * abs(numbers)
        embedded = (self.weight @ same.astype(x.dtype)) * _TABLE_GAIN
        return [embedded.reshape(len(embedded), -1, x.shape[2])]


class _Plain(nn.Module):
    """Inputs that pass as they are, so that a trend goes on past training's last day."""

    def __init__(self, places: list[int]) -> None:
        super().__init__()
        self._places, self.width = tuple(places), len(places)

    def forward(self, x: rb.Array) -> list[rb.Array]:
        return [x[:, np.array(self._places)]]


class _OneHot(nn.Module):
    """An input for each of a few categories. The code 0, of the unseen ones, sets none."""

    def __init__(self, sizes: dict[int, int]) -> None:
        super().__init__()
        self._pairs = tuple((place, code) for place in sizes for code in range(1, sizes[place]))
        self.width = len(self._pairs)

    def forward(self, x: rb.Array) -> list[rb.Array]:
        places, codes = np.array(self._pairs).T
        return [(x[:, places] == codes[:, None].astype(np.float32)).astype(x.dtype)]


class _Embedded(nn.Module):
    """A vector for each of many categories. It starts at zero, and so stays if it is never seen."""

    def __init__(self, sizes: dict[int, int], members: int) -> None:
        super().__init__()
        self._places, self._sizes = tuple(sizes), tuple(sizes.values())
        self.width = len(sizes) * _CATEGORY_WIDTH
        self.weight = _normal(0, members, sum(self._sizes), _CATEGORY_WIDTH)

    def forward(self, x: rb.Array) -> list[rb.Array]:
        members, total, _ = self.weight.shape
        firsts = np.arange(members)[:, None] * total + np.cumsum((0, *self._sizes[:-1]))
        codes = x[:, np.array(self._places)].astype(rb.int64) + firsts[:, :, None]
        vectors = F.embedding(codes, self.weight.reshape(-1, _CATEGORY_WIDTH))
        return [vectors.mT.reshape(members, -1, x.shape[2]) * _TABLE_GAIN]


class _Dense(nn.Module):
    """A linear layer for each member. The last starts at zero, and so as a constant."""

    def __init__(self, members: int, inputs: int, outputs: int, deviation: float) -> None:
        super().__init__()
        self.weight = _normal(deviation, members, outputs, inputs)
        self.bias = _normal(2 * deviation, members, outputs, 1)

    def forward(self, x: rb.Array) -> rb.Array:
        x, weight, bias = self._as_computed(x, self.weight, self.bias)
        return (weight @ x) * (1 / math.sqrt(x.shape[1])) + bias * _BIAS_GAIN


class Ensemble(nn.Module):
    """`members` networks over a table's `features`, which share no weight.

    It maps (rows, features) to (rows, outputs): the logarithms of the members' mean probabilities,
    or their mean quantities mixed with those of `lines`. Any `neighbours` have a say in either. In
    training mode it gives (rows, members, outputs), since each member learns by itself. Every
    parameter's first axis is the member.
    """

    floor: rb.Array
    knee: rb.Array

    def __init__(
        self,
        features: Sequence[Feature],
        outputs: int,
        classifies: bool,
        members: int = SIZES["members"],
        width: int = SIZES["width"],
        depth: int = SIZES["depth"],
    ) -> None:
        super().__init__()
        self.features, self.members, self.classifies = tuple(features), members, classifies
        sizes = {place: features[place].size for place in _where(features, "category")}
        many = {place: size for place, size in sizes.items() if size > _MOST_ONE_HOT}
        parts: dict[str, _Numbers | _Repeated | _Plain | _OneHot | _Embedded] = {
            "numbers": _Numbers(_where(features, "number"), members),
            "repeated": _Repeated(_where(features, "number"), members),
            "plain": _Plain(_where(features, "trend", "plain", "word")),
            "few": _OneHot({place: sizes[place] for place in sizes if place not in many}),
            "many": _Embedded(many, members),
        }
        self.inputs = nn.ModuleDict({name: part for name, part in parts.items() if part.width})
        widths = [sum(part.width for part in parts.values()), *[width] * depth]
        self.scale = nn.Parameter(_normal(0, members, widths[0], 1) + 1 / _SCALE_GAIN)
        self.hidden = nn.ModuleList(_Dense(members, *pair, 1) for pair in pairwise(widths))
        self.last = _Dense(members, widths[-1], outputs, 0)
        # A quantity bends towards its floor within about a knee of it. A knee of 0 is no floor.
        self.register_buffer("floor", rb.zeros((outputs, 1), rb.float32))
        self.register_buffer("knee", rb.zeros((outputs, 1), rb.float32))
        self.lines = None if classifies else Lines(features, outputs)
        self.neighbours: Neighbours | None = None

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True) -> Any:
        """As for any Module, but the state says whether there are neighbours, and how many."""
        prefix = "neighbours."
        theirs = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        if strict or theirs:
            self.neighbours = Neighbours(**theirs).to(self.scale.device) if theirs else None
        return super().load_state_dict(state_dict, strict)

    def adapt(self, inputs: NDArray[Any], floors: Sequence[float | None] = ()) -> None:
        """Learn the numbers' ranks from training's inputs, and keep outputs above their floors."""
        for part in self.inputs.values():
            if isinstance(part, _Numbers | _Repeated):
                part.adapt(inputs)
        for output, floor in enumerate(floors):
            if floor is not None:
                self.floor[output], self.knee[output] = floor, min(-floor, 1) / 2

    def each(self, x: Any) -> rb.Array:
        """(rows, members, outputs), from rows for all members or (members, rows, features)."""
        x = rb.asarray(x, self.scale.dtype)
        # The rows are the last axis throughout, so that each step runs along them in vectors.
        x = (x[None] if x.ndim == 2 else x).mT
        pieces = [piece for part in self.inputs.values() for piece in part(x)]
        pieces = [rb.broadcast_to(piece, (self.members, *piece.shape[1:])) for piece in pieces]
        h = rb.concat(pieces, axis=1) * (self.scale * _SCALE_GAIN)
        for layer in self.hidden:
            h = F.relu(layer(h)) * math.sqrt(2)
            if self.training:
                # One draw serves all members. With the rows first, ranks draw what one would.
                h = h * F.dropout(rb.ones((h.shape[2], h.shape[1]), h.dtype), _DROPOUT).T
        h = self.last(h).astype(x.dtype)
        return rb.permute_dims(h if self.classifies else self._floored(h), (2, 0, 1))

    def _floored(self, h: rb.Array) -> rb.Array:
        knee = rb.where(self.knee > 0, self.knee, 1)
        return rb.where(self.knee > 0, knee * rb.logaddexp(h / knee, self.floor / knee), h)

    def forward(self, x: Any) -> rb.Array:
        outputs = self.each(x)
        if self.training:
            return outputs
        x = rb.asarray(x, self.scale.dtype)
        if self.lines is not None:
            means = outputs.mean(axis=1)
            means = means if self.neighbours is None else self.neighbours.forward(x, means)
            return self.lines.forward(x, means)
        if self.neighbours is not None:
            mixed = self.neighbours.forward(x, F.softmax(outputs, 2).mean(axis=1))
            return rb.log(rb.maximum(mixed, _LEAST_PROBABILITY))
        logs = F.log_softmax(outputs, 2)
        top = logs.max(axis=1)
        return top + rb.log(rb.exp(logs - top[:, None]).mean(axis=1))
