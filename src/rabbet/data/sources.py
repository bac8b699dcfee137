"""Finds the inputs and the targets in whatever a user points at."""

import dataclasses
import math
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rabbet.data import formats, hdf5
from rabbet.data.dataset import Dataset
from rabbet.data.errors import DataError, counted, listed, note, quoted, suggestion
from rabbet.data.idx import read_idx, starts_like_idx
from rabbet.data.npy import read_npy, read_npz
from rabbet.data.pictures import Pictures, find_pictures, is_hidden, is_picture
from rabbet.data.rows import Rows, mapped
from rabbet.data.streams import MOST_AXES, naming, opened, unpacked
from rabbet.data.table import Table

_WORDS = {
    "inputs": {"x", "input", "inputs", "image", "images", "data", "features"},
    "targets": {"y", "output", "outputs", "label", "labels", "target", "targets"},
    "train": {"train", "training"},
    "test": {"test", "testing", "t10k"},
    "validation": {"val", "valid", "validation"},
}
ARRAY_FILE = re.compile(r".*(\.npy|[-._]idx\d?|ubyte)(\.gz)?", re.IGNORECASE)
# Between the words of trainImages and Xtrain.
_JOINT = re.compile(r"(?<=[a-z])(?=[A-Z])|(?<=^[XxYy])(?=train|test|val)")
_MOST_CLASSES = 1_000_000
Named = NDArray[Any] | hdf5.Stored | Path


@dataclasses.dataclass
class Source:
    """Rows as they were read. `classes` and `mean` are what the file itself declares."""

    name: str
    inputs: Rows | Table | Pictures
    targets: NDArray[Any] | None = None
    classes: list[Any] | None = None
    mean: NDArray[Any] | None = None

    def __len__(self) -> int:
        if isinstance(self.inputs, Table):
            return len(self.inputs)
        return len(self.inputs.paths) if isinstance(self.inputs, Pictures) else self.inputs.shape[0]


@dataclasses.dataclass(frozen=True)
class Hints:
    """What the caller knows that helps to read a file."""

    target: str | None = None
    columns: Collection[str] = ()
    decimal: str | None = None
    labelled: bool = True
    date_order: str | None = None
    missing: Collection[str] | None = None


def read(data: Any, hints: Hints) -> tuple[Source, Source | None]:
    """The rows of `data`, and its test rows if it comes with a split of its own."""
    source, test = _read(data, hints)
    if isinstance(source.inputs, Table):
        source.inputs = as_hinted(source.inputs, hints)
    return source, test


def as_hinted(table: Table, hints: Hints) -> Table:
    """The table with the user's order of dates and words for a gap."""
    table.date_order = hints.date_order
    return table if hints.missing is None else table.with_gaps(hints.missing)


def _read(data: Any, hints: Hints) -> tuple[Source, Source | None]:
    if isinstance(data, str | os.PathLike):
        if data == "-":
            return _read_table(sys.stdin.buffer.read(), Path("standard input"), hints), None
        path = Path(data).expanduser()
        with naming(path):
            return _read_folder(path, hints) if path.is_dir() else _read_file(path, hints)
    if isinstance(data, list) and data and all(isinstance(row, Mapping) for row in data):
        names = dict.fromkeys(name for row in data for name in row)
        data = {name: [row.get(name) for row in data] for name in names}
    if isinstance(data, np.ndarray) and data.dtype.names:
        data = {name: data[name] for name in data.dtype.names}
    # A row of a DataFrame is a Series that has names for its index.
    one_row = hasattr(data, "items") and all(isinstance(name, str) for name, _ in data.items())
    if one_row or isinstance(data, Mapping) or hasattr(type(data), "columns"):
        table = Table.of_columns(formats.columns_of(data), "the table")
        table.decimal = hints.decimal
        return Source(table.name, table), None
    if isinstance(data, Dataset):
        data = data.take(np.arange(len(data)))
    pair = isinstance(data, tuple) and len(data) == 2 and hints.labelled
    try:
        arrays = dict(zip("xy", map(np.asarray, data))) if pair else {"x": np.asarray(data)}
    except ValueError as error:
        raise DataError(f"The rows do not make an array ({error}).") from None
    return _source("the array", arrays["x"], arrays.get("y")), None


def _read_file(path: Path, hints: Hints) -> tuple[Source, Source | None]:
    suffix = path.suffix.lower()
    # A pipe can be read only once.
    is_table = not path.is_file() or suffix in formats.SUFFIXES
    if is_table or (suffix == ".zip" and not formats.holds_arrays(path)):
        return _read_table(path.read_bytes(), path, hints), None
    with opened(path) as (stream, _):
        start = stream.read(8)
    if suffix in (".pkl", ".pickle", ".pt"):
        raise DataError(f"{path}: a pickle can run code and is never loaded. Save it as .npz.")
    if start == hdf5.SIGNATURE or suffix in (".h5", ".hdf5", ".hdf"):
        return _assemble(str(path), hdf5.open_hdf5(path), hints)
    if start.startswith(b"PK\3\4") or suffix == ".npz":
        return _assemble(str(path), read_npz(path), hints)
    if is_picture(path):
        return Source(str(path), Pictures([path])), None
    if start.startswith(b"\x93NUMPY") or starts_like_idx(start) or ARRAY_FILE.fullmatch(path.name):
        targets = None if hints.target is None else Path(hints.target).expanduser()
        return _source(str(path), path, targets), None
    return _read_table(path.read_bytes(), path, hints), None


def _read_table(contents: bytes, path: Path, hints: Hints) -> Source:
    expected = [*hints.columns, *([hints.target] if hints.target else [])]
    try:
        table = formats.read_table(unpacked(contents, path), path, expected, hints.decimal)
    except DataError as error:
        if not path.suffix:
            error.add_note("What has no suffix, such as a pipe, is read as CSV or TSV.")
        raise
    return Source(str(path), table)


def _read_folder(folder: Path, hints: Hints) -> tuple[Source, Source | None]:
    entries = _entries(folder)
    folders = list(filter(Path.is_dir, entries))
    arrays: dict[str, Named] = {}
    for entry in entries:
        if ARRAY_FILE.fullmatch(entry.name) and entry.is_file():
            # An unpacked file sorts before the archive that it came from.
            arrays.setdefault(entry.name.removesuffix(".gz"), entry)
    if any(_says(name, "inputs") or (_says(name, "targets") and not folders) for name in arrays):
        return _assemble(str(folder), arrays, hints)
    # Unpacking an archive adds a level, and torchvision keeps its idx files in raw/.
    if len(folders) == 1 and not any(map(is_picture, entries + _entries(folders[0]))):
        return _read_folder(folders[0], hints)
    trains, tests, validations = (
        [each for each in folders if _says(each.name, part)]
        for part in ("train", "test", "validation")
    )
    tests = tests or validations
    # "train" may also be a class, beside "bus" and "car", but then it holds the pictures itself.
    nested = any(entry.is_dir() for each in trains for entry in _entries(each))
    if not (trains and tests and (nested or {*trains, *tests, *validations} == {*folders})):
        return _read_classes(folder, hints), None
    for part, found in (("training", trains), ("test", tests)):
        if len(found) > 1:
            names = listed(each.name for each in found)
            raise DataError(
                f"{folder}: any of {names} could hold the {part} pictures. Choose with --data and "
                "--test-data."
            )
    if unused := [each.name for each in folders if each not in trains + tests]:
        note(f"{folder}: {listed(unused)} is not used; the score comes from {tests[0].name}.")
    return _read_classes(trains[0], hints), _read_classes(tests[0], hints)


def _entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not is_hidden(entry.name))


def _read_classes(folder: Path, hints: Hints) -> Source:
    """Pictures, labelled by the first folder that each is in."""
    pictures, strays = find_pictures(folder)
    if not pictures:
        names = listed((path.relative_to(folder) for path in strays), 4)
        found = f" Under it are {names}." if strays else ""
        raise DataError(
            f"{folder}: holds no idx files, .npy files or pictures.{found} For a table or an "
            "HDF5 file, give the file itself."
        )
    labels = None
    if hints.labelled and any(path.parent != folder for path in pictures):
        strays += [path for path in pictures if path.parent == folder]
        pictures = [path for path in pictures if path.parent != folder]
        labels = np.array([path.relative_to(folder).parts[0] for path in pictures])
    if strays:
        names = listed((path.relative_to(folder) for path in strays), 3)
        note(f"{folder}: skipped {counted(len(strays), 'stray file')}: {names}.")
    return Source(str(folder), Pictures(pictures), labels)


def _says(name: str, role: str) -> bool:
    words = set(re.split(r"[^a-z0-9]+", _JOINT.sub(" ", name).lower()))
    # In "data/labels" the first word says nothing.
    return bool(words & _WORDS[role]) and not (role == "inputs" and words & _WORDS["targets"])


def _assemble(name: str, arrays: Mapping[str, Named], hints: Hints) -> tuple[Source, Source | None]:
    """Pair up named arrays by the words in their names: x_train, t10k-labels, test/input."""
    if hints.target is not None and hints.target not in arrays:
        raise DataError(
            f"{name}: holds no array {quoted(hints.target)}. {suggestion(hints.target, arrays)}"
        )

    def part_of(key: str) -> str:
        return next((part for part in ("test", "validation") if _says(key, part)), "train")

    def pick(part: str, role: str, fits: Callable[[str], bool]) -> Named | None:
        keys = [key for key in arrays if part_of(key) == part and fits(key)]
        exact = [key for key in keys if key.lower() in _WORDS[role]]
        if len(exact or keys) > 1:
            raise DataError(f"{name}: any of {listed(keys)} could be the {role}. Keep one of them.")
        return arrays[(exact or keys)[0]] if keys else None

    def is_target(key: str) -> bool:
        if hints.target is not None and part_of(key) == part_of(hints.target):
            return key == hints.target
        return key == "arr_1" or _says(key, "targets")

    others = [key for key in arrays if not is_target(key)]
    named = [key for key in others if key == "arr_0" or len(arrays) == 1 or _says(key, "inputs")]
    # Where no name says so, the inputs are the one array that has more than a value for each row.
    wide = [key for key in others if len(getattr(arrays[key], "shape", ())) > 1]
    input_keys = named or (wide if len(wide) == 1 else [])

    sources = {}
    for part in ("train", "test", "validation"):
        if part == "validation" and "test" in sources:
            break
        inputs = pick(part, "inputs", input_keys.__contains__)
        targets = pick(part, "targets", is_target) if hints.labelled else None
        if inputs is not None:
            sources[part] = _source(name, inputs, targets, arrays.get("mean"))
        elif targets is not None:
            raise DataError(f"{name}: has {part} targets but no {part} inputs: {listed(arrays)}.")
    if not sources:
        raise DataError(
            f"{name}: holds no inputs, only {listed(arrays) or 'nothing'}. Name the arrays "
            "'input' and 'output', or 'x' and 'y'."
        )
    if hints.labelled and "train" not in sources and _says(next(iter(arrays)), "test"):
        note(f"{name}: holds only test rows, which are treated as all of the data.")
    first, *rest = sources.values()
    return first, rest[0] if rest else None


def _values(array: Named) -> NDArray[Any]:
    if isinstance(array, Path):
        with opened(array) as (stream, _):
            is_npy = stream.read(6) == b"\x93NUMPY" or ".npy" in array.name.lower()
        return read_npy(array) if is_npy else read_idx(array)
    return array.read() if isinstance(array, hdf5.Stored) else array


def _title(array: Named, otherwise: str) -> str:
    if isinstance(array, np.ndarray):
        return otherwise
    return str(array) if isinstance(array, Path) else array.name


def _source(name: str, inputs: Named, targets: Named | None, mean: Named | None = None) -> Source:
    title = _title(inputs, name)
    rows = inputs if isinstance(inputs, hdf5.Stored) else _values(inputs)
    if not rows.shape or (0 in rows.shape and isinstance(rows, hdf5.Stored)):
        raise DataError(f"{title}: holds no rows of inputs (shape {rows.shape}).")
    source = Source(title, rows)
    if targets is not None:
        source.targets = _values(targets)
        if source.targets.shape[:1] != rows.shape[:1]:
            raise DataError(
                f"{_title(targets, name)}: the targets have the shape {source.targets.shape}, but "
                f"there are {counted(rows.shape[0], 'row')} of inputs in {title}."
            )
    if isinstance(rows, hdf5.Stored):
        _follow_neon(source, rows, targets, mean)
    return source


def _follow_neon(source: Source, rows: hdf5.Stored, targets: Any, mean: Named | None) -> None:
    """Apply the attributes of neon's HDF5 layout: lshape, nclass and mean."""
    rows.check()
    if rows.dtype.kind not in "biuf":
        raise DataError(f"{rows.name}: the inputs must be real numbers, not {rows.dtype}.")
    if (shape := _sizes(rows, "lshape")) is not None:
        if math.prod(shape) != math.prod(rows.shape[1:]):
            raise DataError(
                f"{rows.name}: lshape {shape} makes {math.prod(shape):,} values, but each row has "
                f"{math.prod(rows.shape[1:]):,}."
            )
        source.inputs = mapped(rows, lambda batch: batch.reshape(len(batch), *shape))
    if targets is not None and (count := _sizes(targets, "nclass")) is not None:
        if len(count) != 1 or count[0] > _MOST_CLASSES:
            raise DataError(f"{targets.name}: nclass is {count}, not one number up to a million.")
        source.classes = list(range(count[0]))
    source.mean = rows.attribute("mean") if mean is None else _values(mean)


def _sizes(dataset: hdf5.Stored, key: str) -> tuple[int, ...] | None:
    values = dataset.attribute(key)
    if values is None:
        return None
    if values.dtype.kind in "iuf" and 0 < values.size < MOST_AXES:
        sizes = values.ravel().tolist()
        if all(size >= 1 and float(size).is_integer() for size in sizes):
            return tuple(map(int, sizes))
    raise DataError(f"{dataset.name}: {key} must be positive whole numbers, not {quoted(values)}.")
