"""The training loop."""

import copy
import math
import os
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rabbet import distributed, nn, optim
from rabbet.base.arguments import as_int
from rabbet.base.interrupts import Interrupts
from rabbet.data import Augment, Dataset, Loader
from rabbet.data.dataset import as_dataset
from rabbet.data.errors import suggestion
from rabbet.distributed.world import from_each, on_first
from rabbet.train import checkpoints, held
from rabbet.train import folder as files
from rabbet.train.callbacks import Callback, MetricsLog, ProgressBar, Record
from rabbet.train.checkpoints import Position
from rabbet.train.errors import DivergenceError, RunError
from rabbet.train.steps import Steps, device_of, own_rows

# Checkpoints at the ends of epochs take at most about this share of the time.
_SAVING_SHARE = 0.04
# Reading a loss waits for the device, so on a GPU they are read this many at a time.
_DEVICE_LAG = 32
_ADVICE = (
    "Lower the learning rate, clip the gradients (--max-grad-norm), and check the data for wild "
    "values. RABBET_NAN_GUARD=1 finds the operation that makes a NaN."
)


class _EachEpoch(Callback):
    def __init__(self, function: Callable[["Trainer", Record], object]) -> None:
        self._function = function

    def on_epoch_end(self, trainer: "Trainer", record: Record) -> None:
        self._function(trainer, record)


class Trainer:
    """Trains `model` with `optimizer`, each step as one compiled call.

        trainer = Trainer(model, optim.Adam(model), patience=3, folder="runs/first")
        trainer.fit(train, validation, epochs=20, resume=True)

    `loss(outputs, targets)` is a batch's mean; it defaults to cross-entropy for integer targets
    and to squared error for others. Data with no targets is its own target. `metrics` maps names
    to functions like it, for the validation rows, and defaults to accuracy for integer targets.

    `schedule` advances after each "step" or each "epoch"; ReduceLROnPlateau gets each epoch's
    `monitor`. Gradients are averaged over `accumulate` batches and clipped to `max_grad_norm`.
    `scaler` is a `GradScaler`, for float16.

    The best epoch has the least `monitor` in `history`, or the greatest with `maximize`. Training
    stops after `patience` epochs with none better, and with `keep_best` ends on its weights.

    `folder` gets a metrics log and a checkpoint, which is written at the ends of epochs, after
    `checkpoint_seconds` without one, and on Ctrl-C or SIGTERM. `callbacks` are Callbacks, or
    functions of the trainer and an epoch's record.

    Under `mpiexec`, all ranks train one model, each on its share of every batch. They all run the
    callbacks, and rank 0 alone shows progress and uses the folder.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        loss: Callable[..., Any] | None = None,
        *,
        metrics: Mapping[str, Callable[..., Any]] | None = None,
        schedule: Any = None,
        schedule_each: str = "step",
        accumulate: int = 1,
        max_grad_norm: float | None = None,
        scaler: Any = None,
        monitor: str = "validation_loss",
        maximize: bool = False,
        patience: int | None = None,
        keep_best: bool = True,
        folder: str | os.PathLike[str] | None = None,
        checkpoint_seconds: float = 30.0,
        callbacks: Iterable[Any] = (),
        progress: bool = True,
    ) -> None:
        if schedule_each not in ("step", "epoch"):
            raise ValueError(f"schedule_each must be 'step' or 'epoch', not {schedule_each!r}.")
        self.model = model
        self.optimizer = optimizer
        self.schedule = schedule
        self.folder = None if folder is None else Path(folder)
        self.epochs = self.steps_per_epoch = 0
        self._on_plateau = isinstance(schedule, optim.lr_scheduler.ReduceLROnPlateau)
        self._by_epoch = schedule is not None and (self._on_plateau or schedule_each == "epoch")
        by_step = None if self._by_epoch else schedule
        self._steps = Steps(model, optimizer, loss, by_step, accumulate, max_grad_norm, scaler)
        self._metrics = metrics
        self._monitor, self._sign = monitor, -1 if maximize else 1
        self._patience = None if patience is None else as_int(patience, "patience", 1)
        self._keep_best = keep_best
        self._checkpoint_seconds = checkpoint_seconds
        self._own = [each if isinstance(each, Callback) else _EachEpoch(each) for each in callbacks]
        self._callbacks = list(self._own)
        if self.folder is not None and distributed.rank() == 0:
            self._callbacks.append(MetricsLog(self.folder / files.METRICS))
        if progress and distributed.rank() == 0:
            self._callbacks.append(ProgressBar())
        self._at = Position()
        self._best: dict[str, Any] = {}
        self._unread: list[tuple[Any, int]] = []

    @property
    def epoch(self) -> int:
        """How many epochs are finished."""
        return self._at.epoch

    @property
    def steps(self) -> int:
        """How many batches are finished, over all epochs."""
        return self._at.epoch * self.steps_per_epoch + self._at.batch

    @property
    def loss(self) -> float:
        """The mean training loss of this epoch so far, or else of the last one."""
        self._read_losses()
        if self._at.rows:
            return self._at.loss_sum / self._at.rows
        return self.history[-1]["train_loss"] if self.history else math.nan

    @property
    def history(self) -> list[Record]:
        """For each epoch: `epoch`, `train_loss`, `lr`, and `validation_loss` and its like."""
        return self._at.history

    @property
    def best_epoch(self) -> int | None:
        """The best epoch so far, counted from 1, or None while nothing is monitored."""
        return self._at.best_epoch

    def stop(self) -> None:
        """End training, and this epoch, after the present step. It is for callbacks."""
        self._at.stopped = True

    def evaluate(self, data: Any, batch_size: int = 256) -> Record:
        """The mean loss and metrics of a Dataset or a pair of arrays, in evaluation mode."""
        loader = Loader(data, batch_size, shuffle=False)
        if distributed.size() > 1:
            _check_alike("begins to evaluate", loader)
        return self._steps.evaluate(loader, self._metrics)

    def fit(
        self,
        train: Any,
        validation: Any = None,
        *,
        epochs: int = 1,
        batch_size: int = 128,
        seed: int = 0,
        augment: Augment | None = None,
        resume: bool = False,
    ) -> list[Record]:
        """Train on a Dataset or a pair of arrays until `epochs` are finished, and give `history`.

        `seed` fixes the order of the rows and their augmentation. With `resume`, training goes on
        from the folder's checkpoint, if there is one, to the very bits of an unbroken run.
        """
        self.epochs = as_int(epochs, "epochs", 1)
        loader = loader_for(self.model, as_dataset(train), batch_size, seed, augment)
        validation = None if validation is None else as_dataset(validation)
        if validation is not None and len(validation.shape) != len(loader.dataset.shape):
            raise RunError(
                f"The training rows have the shape {loader.dataset.shape}, and the validation rows "
                f"{validation.shape}. Give inputs and targets as one tuple: fit((x, y))."
            )
        if self._patience and validation is None and self._monitor.startswith("validation"):
            raise RunError(f"patience watches {self._monitor}, so fit needs validation rows.")
        self.steps_per_epoch = len(loader)
        self._begin(loader, validation, resume)
        begun = []
        try:
            for callback in self._callbacks:
                callback.on_train_begin(self)
                begun.append(callback)
            with Interrupts() as interrupts:
                self._train(loader, validation, interrupts)
        except (KeyboardInterrupt, OSError) as error:
            if self._saved is not None:
                error.add_note(f"The same command with --resume goes on from {self._place()}.")
            raise
        finally:
            for callback in begun:
                callback.on_train_end(self)
        if self._best:
            self.model.load_state_dict(self._best)
        return self.history

    def _begin(self, loader: Loader, validation: Dataset | None, resume: bool) -> None:
        self._at, self._best, self._unread = Position(), {}, []
        self._saved: tuple[int, int] | None = None
        self._saved_at, self._saving_takes = time.monotonic(), 0.0
        if not self.model.training:
            self.model.train()
        if distributed.size() > 1:
            _check_alike("begins to fit", loader)
            distributed.share_batch_norm(distributed.synchronize(self.model))
        if self.folder is None:
            if resume:
                raise RunError("There is nothing to resume from: give the Trainer a folder.")
            return
        on_first(partial(self.folder.mkdir, parents=True, exist_ok=True))
        path, self._data = self.folder / files.CHECKPOINT, checkpoints.fingerprint(loader)
        self._data["checksum"] = on_first(checkpoints.checksum, loader.dataset)
        self._data["validation checksum"] = on_first(checkpoints.checksum, validation)
        if on_first(path.exists):
            if not resume:
                raise RunError(f"{path}: exists. Give resume=True, or choose another folder.")
            self._at, self._best = checkpoints.restore(path, self._data, self._parts())
            self._saved = self._at.epoch, self._at.batch
            if self._at.epoch + bool(self._at.batch) > self.epochs:
                raise RunError(f"{path}: is already past epoch {self.epochs}. Ask for more epochs.")

    def _train(self, loader: Loader, validation: Dataset | None, interrupts: Interrupts) -> None:
        at, step = self._at, self._steps.train
        lag = 0 if device_of(self.model) == "cpu" else _DEVICE_LAG
        while at.epoch < self.epochs and not self._is_stopped():
            if at.batch == 0:
                at.lr = float(self.optimizer.param_groups[0]["lr"])
            for batch in loader.batches(at.epoch, at.batch, own_rows):
                at.batch += 1
                self._unread.append((step(batch, at.batch, self.steps_per_epoch), batch.size))
                if len(self._unread) > lag:
                    self._read_losses()
                for callback in self._callbacks:
                    callback.on_batch_end(self)
                waited = time.monotonic() - self._saved_at
                self._pause(interrupts, waited > self._checkpoint_seconds)
                if at.stopped:
                    break
            self._end_epoch(validation, loader.batch_size)
            waited = time.monotonic() - self._saved_at
            self._pause(interrupts, waited * _SAVING_SHARE >= self._saving_takes)
        if self._saved != (at.epoch, at.batch):
            self._save()

    def _pause(self, interrupts: Interrupts, due: bool) -> None:
        """Stop, save and pass a signal on, if any rank has cause to. All do so at the same step."""
        at = self._at
        causes = from_each("ends a step", (interrupts.pending or 0, at.stopped, due))
        signal, at.stopped, due = causes[0] if len(causes) == 1 else map(max, zip(*causes))
        # A stop in the middle of an epoch is saved once that epoch has been closed.
        if (signal or due) and not (at.stopped and at.batch):
            self._save()
            if signal:
                interrupts.hold(signal)
                interrupts.deliver()

    def _is_stopped(self) -> bool:
        at = self._at
        since = 0 if at.best_epoch is None else at.epoch - at.best_epoch
        return at.stopped or (self._patience is not None and since >= self._patience)

    def _read_losses(self) -> None:
        at = self._at
        for loss, size in self._unread:
            value = float(loss)
            if not math.isfinite(value):
                raise self._diverged(
                    f"The loss turned {'NaN' if math.isnan(value) else 'infinite'}"
                )
            at.loss_sum += value * size
            at.rows += size
        self._unread.clear()

    def _diverged(self, what: str) -> DivergenceError:
        self._unread.clear()
        kept = "" if self._saved is None else f" The last good checkpoint stays: {self._place()}."
        return DivergenceError(f"{what} by step {self.steps:,}. {_ADVICE}{kept}")

    def _place(self) -> str:
        assert self._saved is not None
        epoch, batch = self._saved
        where = f"step {batch:,} of epoch {epoch + 1}" if batch else f"the end of epoch {epoch}"
        return f"{where}, in {self.folder}"

    def _end_epoch(self, validation: Dataset | None, batch_size: int) -> None:
        at = self._at
        record = {"epoch": at.epoch + 1, "train_loss": self.loss, "lr": at.lr}
        if validation is not None:
            scores = self.evaluate(validation, batch_size)
            record |= {f"validation_{name}": value for name, value in scores.items()}
        at.epoch, at.batch, at.loss_sum, at.rows = at.epoch + 1, 0, 0.0, 0
        at.history.append(record)
        for callback in self._callbacks:
            callback.on_epoch_end(self, record)
            # A callback may add a score as an array, and the history holds plain numbers.
            record |= {name: float(score) for name, score in record.items() if name != "epoch"}
        # After the callbacks, which may add the entry that is monitored.
        if self._monitor in record:
            best = at.history[at.best_epoch - 1].get(self._monitor) if at.best_epoch else None
            if self._sign * record[self._monitor] < (
                math.inf if best is None else self._sign * best
            ):
                at.best_epoch = at.epoch
                if self._keep_best:
                    self._best = copy.deepcopy(self.model.state_dict())
        elif self._monitor != "validation_loss" or self._on_plateau:
            hint = suggestion(self._monitor, record)
            raise RunError(f"The history has no {self._monitor!r} to monitor. {hint}")
        if self._by_epoch:
            self.schedule.step(*[record[self._monitor]] if self._on_plateau else [])

    def _parts(self) -> dict[str, Any]:
        """Whatever has a state that training changes."""
        parts = {"model": self.model, "optimizer": self.optimizer, "schedule": self.schedule}
        parts |= self._steps.parts | {f"callback {n}": c for n, c in enumerate(self._own)}
        return {name: part for name, part in parts.items() if part is not None}

    def _save(self) -> None:
        started = time.monotonic()
        self._read_losses()
        # A loss is measured before its step, so it does not vouch for the weights after it.
        for name, weights in self.model.named_parameters():
            if not np.isfinite(np.asarray(weights)).all():
                raise self._diverged(f"The weights {name} turned NaN or infinite")
        if self.folder is not None:
            path = self.folder / files.CHECKPOINT
            snapshots = from_each("saves a checkpoint", held.snapshot(self.model))
            state = self._data, self._parts(), self._at, self._best, snapshots
            on_first(checkpoints.save, path, *state)
            self._saved = self._at.epoch, self._at.batch
        self._saved_at = time.monotonic()
        self._saving_takes = self._saved_at - started


def _check_alike(purpose: str, loader: Loader) -> None:
    first, *others = from_each(purpose, checkpoints.fingerprint(loader))
    for number, other in enumerate(others, 1):
        if odd := [name for name in first if other[name] != first[name]]:
            raise RunError(
                f"Ranks 0 and {number} differ in their {odd[0]}. Give every rank the same "
                "arguments and all the rows: the trainer shares out each batch."
            )


def loader_for(
    model: nn.Module, rows: Dataset, batch_size: int, seed: int, augment: Augment | None
) -> Loader:
    """The batches that `model` is trained on."""
    # Batch normalisation cannot learn from a lone row.
    least = 1 + any(hasattr(module, "running_mean") for module in model.modules())
    return Loader(rows, batch_size, seed=seed, augment=augment, min_size=least)
