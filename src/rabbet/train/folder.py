"""The folder of one run: which files it has, and who may write to it."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path

from rabbet.base import system
from rabbet.base.files import atomic_write
from rabbet.train.errors import RunError

RECIPE = "recipe.toml"
ENCODER = "encoder.json"
CHECKPOINT = "checkpoint.safetensors"
MODEL = "model.safetensors"
METRICS = "metrics.csv"
REPORT = "report.json"
CURVES = "curves.png"
CONFUSION = "confusion.png"
PREDICTIONS = "predictions.png"
IMPORTANCE = "importance.png"
PLOTS = (CURVES, CONFUSION, PREDICTIONS, IMPORTANCE)
# In the order of removal: weights never outlive the recipe and the encoder that they belong to.
FILES = (MODEL, REPORT, CHECKPOINT, *PLOTS, METRICS, ENCODER, RECIPE)
# It tells a run's own recipe from one that a user wrote.
_SIGNATURE = "# Saved by Rabbet."
MARK = f"{_SIGNATURE} `rabbet train recipe.toml` repeats this run.\n"
RUNS = Path("runs")


def numbered(name: str) -> list[Path]:
    """The folders runs/NAME-1, runs/NAME-2 and so on that exist, the latest first."""
    folders = RUNS.iterdir() if RUNS.is_dir() else ()
    numbers = (folder.name.removeprefix(f"{name}-") for folder in folders)
    found = sorted({int(text) for text in numbers if text.isdecimal()}, reverse=True)
    return [folder for number in found if (folder := RUNS / f"{name}-{number}").is_dir()]


def new_folder(name: str) -> Path:
    """Make the next numbered folder. Two runs that start together get one each."""
    RUNS.mkdir(exist_ok=True)
    latest = next((int(folder.name.rpartition("-")[2]) for folder in numbered(name)), 0)
    for number in itertools.count(latest + 1):
        with contextlib.suppress(FileExistsError):
            (RUNS / f"{name}-{number}").mkdir()
            break
    return RUNS / f"{name}-{number}"


def check_free(folder: Path, resume: bool, overwrite: bool) -> None:
    """Refuse to write over an earlier run unless asked to, and over other files at all."""
    if folder.exists() and not folder.is_dir():
        raise RunError(f"{folder}: is a file, and --out needs a folder.")
    present = [name for name in FILES if (folder / name).exists()]
    if not present:
        return
    if RECIPE not in present or not (folder / RECIPE).read_bytes().startswith(_SIGNATURE.encode()):
        raise RunError(
            f"{folder / present[-1]}: is not from a run of Rabbet, and would be overwritten. "
            "Choose another --out."
        )
    if not (resume or overwrite):
        raise RunError(
            f"{folder}: already holds a run. Add --resume to go on with it or --overwrite to "
            "replace it, or choose another --out."
        )
    if resume and MODEL in present and CHECKPOINT not in present:
        raise RunError(
            f"{folder}: holds a finished model but no checkpoint to resume. Use --overwrite to "
            "replace it, or choose another --out."
        )


@contextlib.contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Keep other runs out of `folder`. The system lifts the claim if this process is killed."""
    folder.mkdir(parents=True, exist_ok=True)
    with system.locked(folder) as ours:
        if not ours:
            raise RunError(f"{folder}: another run is writing to this folder.")
        for name in FILES:
            for leftover in folder.glob(f".{name}.*.partial"):
                leftover.unlink()
        yield


def clear(folder: Path) -> None:
    """Remove a run's own files, and no others."""
    for name in FILES:
        (folder / name).unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode())
