"""What watches a training run: the base class, the progress bar and the metrics log."""

import contextlib
import io
import os
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from tqdm import tqdm

from rabbet.base.errors import RabbetWarning
from rabbet.base.files import atomic_write
from rabbet.train.sheets import write_rows

if TYPE_CHECKING:
    from rabbet.train.trainer import Trainer

Record = dict[str, float]


class Callback:
    """Override any of these. What `state_dict` gives is kept in checkpoints."""

    def on_train_begin(self, trainer: "Trainer") -> None:
        """Called before the first step, and after a checkpoint has been loaded."""

    def on_batch_end(self, trainer: "Trainer") -> None:
        """Called after each step."""

    def on_epoch_end(self, trainer: "Trainer", record: Record) -> None:
        """Called with the epoch's entry of `trainer.history`."""

    def on_train_end(self, trainer: "Trainer") -> None:
        """Called however training ends, by an error too."""

    def state_dict(self) -> dict[str, Any]:
        """Arrays, numbers and text that a resumed run needs."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go on from what `state_dict` gave."""


class _Bar(tqdm):  # type: ignore[misc]
    # tqdm's monitor thread would outlive the run.
    monitor_interval = 0


class ProgressBar(Callback):
    """Shows the loss, the rate and the time left, on standard error unless given a `file`.

    Where that is not a terminal or a notebook, it writes a plain line for each epoch.
    """

    def __init__(self, file: TextIO | None = None) -> None:
        self._file = file

    def on_train_begin(self, trainer: "Trainer") -> None:
        self._out = self._file or sys.stderr
        self._since = time.perf_counter(), trainer.steps
        live = self._out.isatty() or "ipykernel" in sys.modules
        self._bar = _Bar(
            total=trainer.epochs * trainer.steps_per_epoch,
            initial=trainer.steps,
            file=self._out if live else io.StringIO(),
            bar_format="{desc} |{bar}| {rate_noinv_fmt}, {remaining} left",
            unit=" steps",
            unit_scale=True,
            dynamic_ncols=live,
            leave=False,
        )

    def on_batch_end(self, trainer: "Trainer") -> None:
        if self._bar.update():
            title = f"epoch {trainer.epoch + 1}/{trainer.epochs}  loss {trainer.loss:.4f}"
            self._bar.set_description_str(title)

    def on_epoch_end(self, trainer: "Trainer", record: Record) -> None:
        bar = self._bar
        parts = [f"epoch {trainer.epoch:{len(str(trainer.epochs))}}/{trainer.epochs}"]
        for name, value in record.items():
            if name not in ("epoch", "lr"):
                parts.append(f"{name.removeprefix('train_').replace('_', ' ')} {value:.4f}")
        # This epoch's own rate: the bar's average remembers the time spent compiling.
        (then, before), self._since = self._since, (time.perf_counter(), bar.n)
        rate = max(bar.n - before, 1) / (self._since[0] - then)
        left = bar.format_interval((bar.total - bar.n) / rate)
        line = "  ".join([*parts, f"{rate:,.0f} steps/s", f"{left} left"])
        bar.write(line, self._out)

    def on_train_end(self, trainer: "Trainer") -> None:
        self._bar.close()


class MetricsLog(Callback):
    """Keeps `trainer.history` in a CSV file, a row for each epoch."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._path = Path(path)
        self._names: list[str] = []  # the columns, if the file is up to date

    def on_train_begin(self, trainer: "Trainer") -> None:
        # A run that was killed may have logged epochs that its checkpoint does not have.
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._unless_locked():
            self._rewrite(trainer.history)

    def on_epoch_end(self, trainer: "Trainer", record: Record) -> None:
        with self._unless_locked():
            if list(record) != self._names:
                self._rewrite(trainer.history)
                return
            with self._path.open("a", encoding="utf-8", newline="") as file:
                write_rows(file, [record.values()])

    @contextlib.contextmanager
    def _unless_locked(self) -> Iterator[None]:
        """On Windows a spreadsheet locks the file that it shows."""
        try:
            yield
        except PermissionError:
            if not self._path.is_file():
                raise
            self._names = []
            message = f"{self._path} is locked. Its rows are written after an epoch when it is not."
            warnings.warn(message, RabbetWarning, stacklevel=1)

    def _rewrite(self, history: list[Record]) -> None:
        self._names = list(dict.fromkeys(name for record in history for name in record))
        rows = [[record.get(name, "") for name in self._names] for record in history]
        text = io.StringIO()
        write_rows(text, [self._names or ["epoch", "train_loss"], *rows])
        with atomic_write(self._path, durable=False) as file:
            file.write(text.getvalue().encode())
