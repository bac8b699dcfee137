"""One file with all that an unbroken run would have in memory."""

import dataclasses
import hashlib
import math
import warnings
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import rabbet as rb
from rabbet.base.errors import FormatError, RabbetError, RabbetWarning
from rabbet.data import Dataset, Loader
from rabbet.data.errors import quoted
from rabbet.distributed.world import on_first, rank, size
from rabbet.nn.members import generators
from rabbet.train import held
from rabbet.train.errors import RunError
from rabbet.train.steps import device_of

_FORMAT = 1
_SAMPLED_ROWS = 16
_VALUES_PER_PIECE = 1 << 20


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
    """What must stay the same for a position in the data to mean the same rows.

    It looks at a few rows only, which is quick. `checksum` looks at all.
    """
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


def checksum(dataset: Dataset | None) -> int | None:
    """Of every bit of every row, and of their order."""
    if dataset is None:
        return None
    # In the order of the file, so that streamed rows are read once.
    order = np.argsort(dataset._row_numbers(), kind="stable")
    total, step = 0, max(1, _VALUES_PER_PIECE // max(1, math.prod(dataset.shape)))
    for first in range(0, len(order), step):
        rows = order[first : first + step]
        inputs, targets = dataset.take(rows)
        if targets is not None and targets.dtype.kind in "biu":
            targets = targets.astype(np.int64)
        for values in (rows, inputs) if targets is None else (rows, inputs, targets):
            flat = np.ascontiguousarray(values, values.dtype.newbyteorder("=")).reshape(-1)
            total = zlib.crc32(flat.view(np.uint8).data, total)
    return total


def save(
    path: Path,
    batches: dict[str, Any],
    parts: Mapping[str, Any],
    position: Position,
    best: dict[str, Any],
    snapshots: list[Any],
) -> None:
    """Write the `state_dict` of each of `parts`, the random streams and the position.

    `snapshots` has what else each rank's model holds.
    """
    streams = {name: stream.state for name, stream in generators(parts["model"]).items()}
    checkpoint = {
        "checkpoint": _FORMAT,
        "batches": batches,
        "position": vars(position),
        "random": {"shared": rb.random.get_state(), **streams},
        "best": best,
        "parts": {name: state for name, part in parts.items() if (state := part.state_dict())},
    }
    rb.save(path, checkpoint | ({"held": snapshots} if any(snapshots) else {}))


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


def _check_same_batches(path: Path, saved: dict[str, Any], batches: dict[str, Any]) -> None:
    for name, value in batches.items():
        # Checkpoints of the first release have no checksums.
        if str(saved.get(name)) == str(value) or (name.endswith("checksum") and name not in saved):
            continue
        if name == "validation checksum":
            message = (
                f"{path}: was started with other validation rows, so the scores that choose the "
                "best epoch do not compare. Give the same rows, or start in another folder."
            )
            warnings.warn(message, RabbetWarning, stacklevel=5)
            continue
        cause = f"{name} = {saved.get(name)}, not {value}"
        cause = "other data" if name in ("data", "checksum") else cause
        raise RunError(f"{path}: cannot be resumed, as it was started with {cause}.")


def restore(
    path: Path, batches: dict[str, Any], parts: Mapping[str, Any]
) -> tuple[Position, dict[str, Any]]:
    """Load each of `parts` and the random streams. Give the position and the best weights."""
    checkpoint = on_first(read_checkpoint, path)
    _check_same_batches(path, checkpoint["batches"], batches)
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
        snapshots = checkpoint.get("held", [None])
        if snapshot := snapshots[rank() if len(snapshots) == size() else 0]:
            held.restore(parts["model"], snapshot, device_of(parts["model"]))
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
