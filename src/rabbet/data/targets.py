"""What a model is to predict: a class, or numbers."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rabbet.data.cells import TEXT, Codes, category, factorize, note_look_alikes
from rabbet.data.errors import DataError, counted, listed, note, quoted
from rabbet.data.moments import mean_and_scale
from rabbet.data.rows import Index
from rabbet.data.sources import Source
from rabbet.data.table import Table

# A column of whole numbers with more values than this is a quantity, such as an age.
_MOST_NUMBERED_CLASSES = 20


@dataclasses.dataclass(frozen=True)
class Classes:
    """Labels, coded from 0. One that training did not see gets -1, and counts as a mistake."""

    labels: list[Any]

    def encode(self, values: NDArray[Any], name: str) -> NDArray[np.int32]:
        if values.ndim != 1:
            raise DataError(f"{name}: needs one label for each row, not {values.shape[1:]}.")
        codes = Codes(self.labels).of(values, literal=True)
        if (codes < 0).any():
            unseen = values[codes < 0]
            note(
                f"{name}: {counted(len(unseen), 'test row')} with a class that training lacks "
                f"({listed(factorize(unseen)[0], 3)}) will count as mistakes."
            )
        return codes


@dataclasses.dataclass(frozen=True)
class Quantities:
    """One or more numbers for each row, scaled in float64 and then narrowed."""

    mean: list[float]
    scale: list[float]

    def encode(self, values: NDArray[Any], name: str) -> NDArray[np.float32]:
        columns = values.reshape(len(values), -1)
        if values.dtype.kind not in "biuf" or columns.shape[1] != len(self.mean):
            raise DataError(
                f"{name}: the targets must be {counted(len(self.mean), 'number')} a row."
            )
        return ((columns - np.array(self.mean)) / self.scale).astype(np.float32)

    def decode(self, outputs: NDArray[Any]) -> NDArray[np.float64]:
        values = outputs.astype(np.float64) * self.scale + self.mean
        return values[:, 0] if len(self.mean) == 1 else values


def with_targets(source: Source, columns: Sequence[str], task: str | None) -> Source:
    """`source` with its targets as labels or numbers, less a table's rows that have none."""
    if isinstance(source.inputs, Table) and columns:
        names = list(map(source.inputs.find, columns))
        if len(names) > 1:
            return _from_columns(source.inputs, names, task)
        return _from_column(source.inputs, names[0], task)
    values = source.targets
    if values is None:
        return source
    if values.dtype.kind not in "biufSUOT" or not values.size:
        raise DataError(f"{source.name}: the targets must be labels or real numbers.")
    values = values.reshape(len(values), -1)
    if values.dtype.kind == "S":
        values = np.strings.decode(values, "utf-8", "replace")
    if values.dtype.kind not in "biuf":
        try:
            values = values.astype(TEXT)
        except (TypeError, ValueError):
            raise DataError(f"{source.name}: the labels are not valid text.") from None
    elif not (finite := np.isfinite(values).all(axis=1)).all():
        raise DataError(f"{source.name}, row {finite.argmin()}: the target is not a finite number.")
    elif task != "regression" and values.shape[1] > 1 and _is_one_hot(values):
        classes = list(range(values.shape[1]))
        return dataclasses.replace(source, targets=values.argmax(axis=1), classes=classes)
    return dataclasses.replace(source, targets=values[:, 0] if values.shape[1] == 1 else values)


def _is_one_hot(values: NDArray[Any]) -> bool:
    return bool(((values == 1).sum(axis=1) == 1).all() and np.count_nonzero(values) == len(values))


def _from_column(table: Table, name: str, task: str | None) -> Source:
    values: NDArray[Any]
    if task == "regression" or (task is None and table.is_numeric(name)):
        values = table.numbers(name, ", or give --task classification")
        gaps = np.isnan(values)
        if task is None and not gaps.all():
            task = task_of(Source(table.name, table, values[~gaps]))
        if task == "classification" and not _is_plain_numbers(table, name):
            values = table.columns[name]
    elif _is_plain_numbers(table, name):
        values = table.numbers(name)
        gaps = np.isnan(values)
    else:
        values, gaps = table.columns[name], table.missing(name)
    return _without_gaps(table, [name], values, gaps)


def _from_columns(table: Table, names: list[str], task: str | None) -> Source:
    for name in names:
        if task == "classification" or not table.is_numeric(name):
            raise DataError(
                f"{table.name}: several targets must all be quantities, and {quoted(name)} is "
                "taken for classes. Train a model for each."
            )
    values = np.stack([table.numbers(name) for name in names], axis=1)
    return _without_gaps(table, names, values, np.isnan(values).sum(axis=1) > 0)


def _without_gaps(
    table: Table, names: list[str], values: NDArray[Any], gaps: NDArray[np.bool]
) -> Source:
    title = " or ".join(map(quoted, names))
    if gaps.all():
        raise DataError(f"{table.name}: the target column {title} is empty.")
    if gaps.any():
        words = (
            [word for word in factorize(values[gaps])[0] if word] if values.dtype == TEXT else []
        )
        remedy = ""
        if words:
            remedy = (
                f" If {listed(words)} is a class, name the words for a gap with --missing, or "
                "give --missing '' for none."
            )
        note(f"{table.name}: skipped {counted(gaps.sum(), 'row')} with no {title}.{remedy}")
        table, values = table.subset(np.flatnonzero(~gaps)), values[~gaps]
    return Source(table.name, table, values)


def _is_plain_numbers(table: Table, name: str) -> bool:
    """Whether labels lose nothing by being read as numbers, as 007 and long codes would."""
    texts = map(str, factorize(table.columns[name])[0])
    return not table.parsed(name)[1].any() and not any(re.match(r"0\d|\d{16}", t) for t in texts)


def task_of(source: Source) -> str:
    """Whether the targets look like classes or like quantities."""
    values = source.targets
    assert values is not None
    if source.classes is not None or values.dtype.kind not in "iuf":
        return "classification"
    if values.ndim > 1 or (values != np.floor(values)).any():
        return "regression"
    distinct = np.unique(values)
    repeated = 2 * len(distinct) <= max(len(values), 4)
    # Arrays of integers are nearly always codes, of which there may be thousands.
    coded = values.dtype.kind != "f" and not isinstance(source.inputs, Table)
    few = len(distinct) <= _MOST_NUMBERED_CLASSES
    dense = distinct[0] >= 0 and distinct[-1] <= len(distinct)
    return "classification" if (few and repeated) or (coded and dense) else "regression"


def note_counts_as_classes(source: Source, name: str) -> None:
    """Say that a column of whole numbers is taken for classes, if it might as well be counts."""
    assert source.targets is not None
    if source.targets.dtype.kind in "iuf" and (count := len(np.unique(source.targets))) > 2:
        note(
            f"{source.name}: the {count} whole numbers in {quoted(name)} are taken for classes. "
            "If they are counts or amounts, give --task regression."
        )


def learn_targets(source: Source, task: str, training: Index) -> Classes | Quantities:
    """The classes, or the scaling, of the `training` rows."""
    values = source.targets
    assert values is not None
    if task == "regression":
        if values.dtype.kind not in "biuf":
            raise DataError(f"{source.name}: regression needs numbers as targets, not labels.")
        mean, scale = mean_and_scale([values.reshape(len(values), -1)[training]], (0,), source.name)
        return Quantities(mean.tolist(), scale.tolist())
    if values.ndim != 1:
        raise DataError(f"{source.name}: needs one label for each row, not {values.shape[1:]}.")
    if source.classes is not None:
        if (outside := Codes(source.classes).of(values) < 0).any():
            raise DataError(
                f"{source.name}, row {outside.argmax()}: the label {values[outside.argmax()]} is "
                f"not among the nclass = {len(source.classes)} classes, which count from 0."
            )
        labels = source.classes
    elif values.dtype.kind in "biuf":
        labels = factorize(values[training])[0]
        if values.dtype.kind == "f" and all(abs(x) < 2**53 and x.is_integer() for x in labels):
            labels = list(map(int, labels))
    else:
        labels = sorted({category(text) or text for text in factorize(values[training])[0]})
        note_look_alikes(f"{source.name}: the target", labels)
    if len(labels) < 2:
        raise DataError(
            f"{source.name}: the training rows have only the class {listed(labels)}, so there is "
            "nothing to tell apart."
        )
    if source.classes is None and len(labels) > max(100, 0.9 * len(training)):
        raise DataError(
            f"{source.name}: nearly every row has a class of its own ({listed(labels, 3)}). "
            "Is the right target chosen?"
        )
    return Classes(labels)
