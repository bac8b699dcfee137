"""One file with all that an unbroken run would have in memory."""

import dataclasses
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import rabbet as rb
from rabbet.base.errors import FormatError, RabbetError
from rabbet.data import Loader
from rabbet.data.errors import quoted
from rabbet.distributed.world import on_first
from rabbet.nn.members import generators
from rabbet.train.errors import RunError

_FORMAT = 1
_SAMPLED_ROWS = 16


@dataclasses.dataclass
class Position:
    """How far training has come. It holds no time, so that equal runs save equal bytes."""

    epoch: int = 0
    batch: int = 0
    loss_sum: float = 0.0
    rows: int = 0
    lr: float = 0.0
    stopped: bool = False
    best_epoch: int | None = None
    history: list[dict[str, float]] = dataclasses.field(default_factory=list)

    def is_sound(self) -> bool:
        """Whether training could have left these values."""
        best = 0 if self.best_epoch is None else self.best_epoch
        counts = (self.epoch, self.batch, self.rows, best)
        scores = [score for record in self.history for score in record.values()]
        return (
            all(type(count) is int and 0 <= count < 2**63 for count in counts)
            and all(type(number) in (int, float) for number in (self.loss_sum, self.lr, *scores))
            and type(self.stopped) is bool
            and all(record.keys() >= {"epoch", "train_loss"} for record in self.history)
            and len(self.history) == self.epoch >= best
        )


def fingerprint(loader: Loader) -> dict[str, Any]:
    """What must stay the same for a position in the data to mean the same rows."""
    dataset, digest = loader.dataset, hashlib.blake2b(digest_size=16)
    rows = np.linspace(0, len(dataset) - 1, _SAMPLED_ROWS).astype(np.intp)
    for values in (dataset.take(rows)[0], dataset.targets):
        if values is not None:
            # Narrowed, since the last bits of a table's scaling vary between NumPy's builds.
            with np.errstate(over="ignore"):
                digest.update(values.astype("<f4" if values.dtype.kind != "f" else "<f2").tobytes())
    return {
        "rows": len(dataset),
        "data": digest.hexdigest(),
        "batch_size": loader.batch_size,
        "seed": loader.seed,
        "augment": loader.augment and str(dataclasses.astuple(loader.augment)),
    }


def save(
    path: Path,
    batches: dict[str, Any],
    parts: Mapping[str, Any],
    position: Position,
    best: dict[str, Any],
) -> None:
    """Write the `state_dict` of each of `parts`, the random streams and the position."""
    streams = {name: stream.state for name, stream in generators(parts["model"]).items()}
    checkpoint = {
        "checkpoint": _FORMAT,
        "batches": batches,
        "position": vars(position),
        "random": {"shared": rb.random.get_state(), **streams},
        "best": best,
        "parts": {name: state for name, part in parts.items() if (state := part.state_dict())},
    }
    rb.save(path, checkpoint)


def read_checkpoint(path: Path) -> dict[str, Any]:
    checkpoint = rb.load(path)
    if not isinstance(checkpoint, dict) or "checkpoint" not in checkpoint:
        raise FormatError(f"{path}: is not a trainer's checkpoint.")
    if checkpoint["checkpoint"] != _FORMAT:
        version = quoted(checkpoint["checkpoint"])
        raise FormatError(f"{path}: has checkpoint format {version}. Upgrade Rabbet to read it.")
    for name in ("batches", "position", "random", "best", "parts"):
        if not isinstance(checkpoint.get(name), dict):
            raise FormatError(f"{path}: is damaged: it has no {name!r}.")
    return checkpoint


def restore(
    path: Path, batches: dict[str, Any], parts: Mapping[str, Any]
) -> tuple[Position, dict[str, Any]]:
    """Load each of `parts` and the random streams. Give the position and the best weights."""
    checkpoint = on_first(read_checkpoint, path)
    for name, value in batches.items():
        if str(saved := checkpoint["batches"].get(name)) != str(value):
            cause = "other data" if name == "data" else f"{name} = {saved}, not {value}"
            raise RunError(f"{path}: cannot be resumed, as it was started with {cause}.")
    states = checkpoint["parts"]
    # A callback with no state of its own may come and go.
    wanted = {name for name, part in parts.items() if part.state_dict()}
    if odd := (states.keys() - parts.keys()) | (wanted - states.keys()):
        raise RunError(
            f"{path}: cannot be resumed, as only one of the runs has a {min(map(str, odd))}."
        )
    try:
        position = Position(**checkpoint["position"])
        if not position.is_sound():
            raise ValueError("its position is damaged")
        for name, part in parts.items():
            if name in states:
                part.load_state_dict(states[name])
        for name, stream in generators(parts["model"]).items():
            stream.state = checkpoint["random"][name]
        rb.random.set_state(checkpoint["random"]["shared"])
    except (
        RabbetError,
        ArithmeticError,
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
    ) as error:
        cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise FormatError(f"{path}: does not fit this run: {cause}") from None
    return position, checkpoint["best"]
