"""Trains an Ensemble by cross-validation: each member has its own held-out fold and best epoch."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import rabbet as rb
import rabbet.nn.functional as F
from rabbet.data import Dataset, Encoder
from rabbet.data.order import SPLIT, folds, random_bits
from rabbet.data.targets import Quantities
from rabbet.train import neighbours
from rabbet.train.callbacks import Callback, Record
from rabbet.train.ensemble import Ensemble
from rabbet.train.scores import softmax
from rabbet.train.trainer import Trainer

Loss = Callable[[rb.Array, rb.Array], rb.Array]
# The product of the rate, the weight decay and the steps is the same for all tables.
_RATE, _TOTAL_DECAY = 0.07, 3.0
_LEAST_FOLDS, _LEAST_STEPS = 8, 500
_SAMPLED_VALUES = 1 << 24
_MOST_SCORED_ROWS, _ROWS_PER_CALL = 4096, 256  # of each fold
# Training ends once no member has gained for so many epochs, and the loss is this far up.
_PATIENCE, _OVERFITTED = 5, 1.06
# The moving average remembers this share of the whole run, and is updated every few steps.
_MEMORY, _AVERAGED_EVERY = 1 / 30, 4
_BELOW_FLOOR = 1.1  # which bounds the pull of a row that is predicted at the floor


def defaults(rows: int) -> dict[str, dict[str, Any]]:
    """The sections of a recipe for so many rows. The steps grow more slowly than the rows.

    Few rows gain most from more members, and many from more steps.
    """
    size = 2 ** min(max(round(math.log2(2 * math.sqrt(rows))), 5), 9)
    steps = -(-rows // size)
    epochs = min(max(round(24 * (rows / 10_000) ** -0.3), 4), 40)
    epochs = max(epochs, min(_LEAST_STEPS // steps, 100))
    decay = float(f"{_TOTAL_DECAY / (_RATE * epochs * steps):.2g}")
    return {
        "model": {"members": 16 if rows < 10_000 else 8},
        "optimizer": {"type": "AdamW", "lr": _RATE, "betas": [0.9, 0.95], "weight_decay": decay},
        "train": {"batch_size": size, "epochs": epochs},
    }


def adapt(model: Ensemble, train: Dataset, encoder: Encoder) -> None:
    """Fit the model's buffers to the training rows."""
    count = min(len(train), max(_SAMPLED_VALUES // train.shape[0], 1000))
    sample = np.argsort(random_bits(np.arange(len(train)), SPLIT))[:count]
    floors: list[float | None] = []
    if isinstance(scaling := encoder._targets, Quantities):
        assert train.targets is not None
        for least, mean, scale in zip(train.targets.min(axis=0), scaling.mean, scaling.scale):
            zero = -mean / scale
            # A little above zero, so that rounding cannot take a prediction below it.
            floors.append(zero * (1 - 1e-6) if least >= np.float32(zero) and mean > 0 else None)
    model.adapt(train.take(sample)[0], floors)


def member_losses(model: Ensemble, weight: NDArray[Any] | None, smoothing: float) -> Loss:
    """A function of (rows, members, outputs) and targets like them that gives (rows, members)."""

    def squared_error(outputs: rb.Array, targets: rb.Array) -> rb.Array:
        # An amount's variance tends to grow with its size. So, as in Poisson regression, an error
        # pulls less where more is predicted. The loss keeps its value, and the mean is still best.
        fixed, floor = rb.stop_gradient(outputs), model.floor[:, 0] * _BELOW_FLOOR
        pull = rb.where(model.knee[:, 0] > 0, floor / (floor - fixed), 1)
        return rb.square(fixed + (outputs - fixed) * pull - targets).mean(axis=2)

    def cross_entropy(outputs: rb.Array, targets: rb.Array) -> rb.Array:
        classes = outputs.shape[2]
        chosen = (targets == rb.arange(classes, dtype=targets.dtype)).astype(outputs.dtype)
        wanted = chosen * (1 - smoothing) + smoothing / classes
        wanted = wanted if weight is None else wanted * weight
        return -(F.log_softmax(outputs, 2) * wanted).sum(axis=2)

    return cross_entropy if model.classifies else squared_error


def plain_loss(losses: Loss) -> Loss:
    """The Trainer's loss when validation rows are given, so that all members learn all rows."""

    def loss(outputs: rb.Array, targets: rb.Array) -> rb.Array:
        rows = len(outputs)
        each = outputs.reshape(rows, -1, outputs.shape[-1])
        return losses(each, targets.reshape(rows, 1, -1)).mean()

    return loss


def _fold_of_each(train: Dataset, count: int, seed: int) -> NDArray[np.intp]:
    """Whole groups stay together. Otherwise the rows are dealt out in the order of the target."""
    if train._groups is not None:
        return folds(train._groups, count, seed)
    assert train.targets is not None
    bits = random_bits(np.arange(len(train)), seed, SPLIT)
    order = np.lexsort((bits, train.targets.reshape(len(train), -1)[:, 0]))
    return np.argsort(order) % count


def _move_towards(average: Ensemble, model: Ensemble, share: rb.Array) -> None:
    for mean, weights in zip(average.parameters(), model.parameters()):
        mean[...] = mean + (weights - mean) * share


class Folds(Callback):
    """Scores each member's moving average on its fold after each epoch, and keeps the best.

    The Trainer gets `rows`, whose targets end in each row's fold, and `loss`.
    """

    def __init__(self, model: Ensemble, train: Dataset, losses: Loss, seed: int) -> None:
        assert train.targets is not None
        self._model, self._losses = model, losses
        self._count = max(model.members, _LEAST_FOLDS)
        fold = _fold_of_each(train, self._count, seed)
        self.rows = copy.copy(train)
        self.rows.targets = np.column_stack([train.targets, fold]).astype(np.float32)

        order = np.argsort(random_bits(np.arange(len(train)), seed, SPLIT, 1))
        held = [order[fold[order] == n][:_MOST_SCORED_ROWS] for n in range(self._count)]
        self._sample, held = np.concatenate(held), held[: model.members]
        self._sizes = np.array(list(map(len, held)))
        self._calls = -(-max(self._sizes.max(), 1) // _ROWS_PER_CALL)
        length = -(-max(self._sizes.max(), 1) // self._calls) * self._calls
        self._held = np.stack([np.resize(rows, length) for rows in held])
        self._average = average = copy.deepcopy(model).eval()

        def score(x: rb.Array, y: rb.Array) -> tuple[rb.Array, rb.Array]:
            outputs = average.each(x)
            return outputs, losses(outputs, rb.permute_dims(y, (1, 0, 2)))

        self._score = rb.jit(score)
        self._follow = rb.jit(lambda share: _move_towards(average, model, share))
        self._marks, self._kept = np.full((2, model.members), np.inf)
        self._gained = 0
        self._best = {name: np.array(weights) for name, weights in model.named_parameters()}

    def loss(self, outputs: rb.Array, targets: rb.Array) -> rb.Array:
        """The members' mean loss on the rows that they do not hold out."""
        learns = targets[:, -1:] != rb.arange(self._model.members, dtype=targets.dtype)
        each = rb.where(learns, self._losses(outputs, targets[:, None, :-1]), 0)
        return each.mean() * (self._count / (self._count - 1))

    def _scored(self) -> list[NDArray[np.float64]]:
        """The moving average's outputs and losses on the folds, each (rows, members, ...)."""
        pieces = []
        for rows in np.split(self._held, self._calls, axis=1):
            inputs, targets = self.rows.take(rows.ravel())
            assert targets is not None
            pair = (part.reshape(*rows.shape, -1) for part in (inputs, targets[:, :-1]))
            pieces.append([np.asarray(each, np.float64) for each in self._score(*pair)])
        return [np.concatenate(each) for each in zip(*pieces)]

    def _totals(self) -> NDArray[np.float64]:
        """The sum of each member's losses on its fold."""
        _, losses = self._scored()
        return losses.sum(axis=0, where=np.arange(len(losses))[:, None] < self._sizes)

    def on_batch_end(self, trainer: Trainer) -> None:
        every = min(_AVERAGED_EVERY, trainer.steps_per_epoch)
        if trainer.steps % every:
            return
        memory = min(trainer.steps / 3, trainer.epochs * trainer.steps_per_epoch * _MEMORY)
        self._follow(np.array(min(every / memory, 1), np.float32))

    def on_epoch_end(self, trainer: Trainer, record: Record) -> None:
        totals = self._totals()
        loss = record["validation_loss"] = totals.sum() / self._sizes.sum().clip(1)
        # One fold's loss is noisy, so the geometric mean of all has an equal say.
        logs = np.log(np.maximum(totals, 1e-30))
        marks = logs + logs.mean()
        better = marks <= self._marks
        self._marks[better], self._kept[better] = marks[better], totals[better]
        self._gained = trainer.epoch if better.any() else self._gained
        for name, weights in self._average.named_parameters():
            self._best[name][better] = np.asarray(weights)[better]
        least = min(each["validation_loss"] for each in trainer.history)
        if trainer.epoch - self._gained >= _PATIENCE and loss > _OVERFITTED * least:
            trainer.stop()

    def _stack(self, weight: NDArray[Any] | None) -> None:
        """Fit the neighbours and the lines to what the members say of their folds."""
        model = self._model
        self._average.load_state_dict(model.state_dict())
        outputs, _ = self._scored()
        networks = np.concatenate([outputs[:size, n] for n, size in enumerate(self._sizes)])
        x, y = (np.asarray(each, np.float64) for each in self.rows.take(self._sample))
        y, fold = y[:, :-1], y[:, -1] % _LEAST_FOLDS
        if model.classifies:
            classes = np.arange(networks.shape[1])
            y, networks = y == classes, softmax(networks)
            weight = np.ones(len(classes)) if weight is None else weight
        near, networks = neighbours.fit(model.features, x, y, fold, networks, weight)
        model.neighbours = None if near is None else near.to(model.scale.device)
        if model.lines is not None:
            bends = zip(model.floor[:, 0].tolist(), model.knee[:, 0].tolist())
            model.lines.fit(x, y, fold, networks, [low if knee else None for low, knee in bends])

    def keep_best(self, class_weight: NDArray[Any] | None) -> float:
        """Give each member its best epoch's weights, and stack the rest. Give the members' loss."""
        self._model.load_state_dict(self._model.state_dict() | self._best)
        self._stack(class_weight)
        return float(self._kept.sum() / max(self._sizes.sum(), 1))

    def state_dict(self) -> dict[str, Any]:
        state = {"marks": self._marks, "kept": self._kept, "gained": self._gained}
        return state | {"best": self._best, "average": self._average.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._marks[...], self._kept[...] = np.asarray(state["marks"]), np.asarray(state["kept"])
        self._gained = int(state["gained"])
        self._average.load_state_dict(state["average"])
        for name, weights in self._best.items():
            weights[...] = np.asarray(state["best"][name]).reshape(weights.shape)
