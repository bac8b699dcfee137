"""Named columns, from a file or from Python, before anything is learnt from them."""

import dataclasses
import functools
import math
import re
import unicodedata
from collections.abc import Collection, Iterable
from datetime import timedelta
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rabbet.data.cells import (
    TEXT,
    GapWords,
    category,
    decimal_evidence,
    factorize,
    to_numbers,
)
from rabbet.data.errors import DataError, counted, listed, quoted, suggestion
from rabbet.data.rows import Index

# How a number such as 1.234 is meant in a file with this delimiter, when no cell proves it.
_CUSTOMARY = {",": ".", "\t": ".", "|": ".", ";": ","}
_NULLS = ("None", "nan", "<NA>")
# Such a cell proves its own decimal point, or needs none.
PLAIN_NUMBER = re.compile(r"-?\d+(?:\.(?:\d\d?|\d{4,}))?", re.ASCII)


def name_key(name: str) -> str:
    """A column's name without its letter case and spacing."""
    return " ".join(unicodedata.normalize("NFC", name).casefold().replace("_", " ").split())


@dataclasses.dataclass
class Table:
    """Columns of text or numbers. `lines` gives each row's line in its file.

    In a `literal` table the user has named the words for a gap, and those cells are now empty.
    """

    name: str
    columns: dict[str, NDArray[Any]]
    lines: NDArray[Any] | None = None
    delimiter: str = ","
    decimal: str | None = None
    date_order: str | None = None
    literal: bool = False
    _parsed: dict[str, tuple[NDArray[np.float64], NDArray[np.bool]]] = dataclasses.field(
        default_factory=dict, init=False
    )
    # For each column of dates that has been read, what `dates.py` found in its cells.
    readings: dict[str, Any] = dataclasses.field(default_factory=dict, init=False)

    @classmethod
    def of_columns(cls, columns: Iterable[tuple[Any, Any]], name: str) -> "Table":
        """A table from pairs of a name and a column. Single values make one row."""
        arrays = {}
        for key, column in columns:
            if (title := str(key).strip()) in arrays:
                raise DataError(f"{name}: two columns are named {quoted(title)}. Rename one.")
            try:
                arrays[title] = _as_column(column)
            except ValueError as error:
                raise DataError(f"{name}: column {quoted(title)} is not flat ({error}).") from None
        shapes = {key: column.shape for key, column in arrays.items()}
        if list(map(len, set(shapes.values()))) != [1]:
            raise DataError(f"{name}: columns must be flat and of one length, not {shapes}.")
        return cls(name, arrays)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def subset(self, rows: Index) -> "Table":
        """The rows with these numbers."""
        columns = {name: column[rows] for name, column in self.columns.items()}
        lines = None if self.lines is None else self.lines[rows]
        return dataclasses.replace(self, columns=columns, lines=lines)

    def with_gaps(self, words: Collection[str]) -> "Table":
        """The table in which these words or numbers, and no others, stand for a gap."""
        named = GapWords(words, self.decimal)
        columns = dict(self.columns)
        for name, cells in self.columns.items():
            distinct, which = factorize(cells)
            if cells.dtype.kind == "f":  # In the column's own precision.
                with np.errstate(over="ignore"):
                    gaps = np.isin(distinct, np.array([*named.numbers], cells.dtype)).tolist()
            else:
                gaps = [cell in named for cell in distinct]
            if any(gaps):
                gap = np.array("", TEXT) if cells.dtype == TEXT else np.array(np.nan)
                columns[name] = np.where(np.array(gaps)[which], gap, cells)
        return dataclasses.replace(self, columns=columns, literal=True)

    def line(self, row: int) -> str:
        """Where a row is, for a message."""
        return f"row {row}" if self.lines is None else f"line {self.lines[row]}"

    def place(self, row: int, column: str) -> str:
        """Where a cell is, for a message."""
        return f"{self.name}, {self.line(row)}, column {quoted(column)}"

    def find(self, name: str) -> str:
        """This table's spelling of a column's name."""
        if name in self.columns:
            return name
        matches = self._by_key.get(name_key(name), [])
        if len(matches) > 1:
            raise DataError(f"{self.name}: {quoted(name)} could be any of {listed(matches)}.")
        if not matches:
            raise DataError(
                f"{self.name}: there is no column {quoted(name)}. {suggestion(name, self.columns)}"
            )
        return matches[0]

    def find_all(self, names: Iterable[str]) -> list[str]:
        """`find` for each name. One that is no column's may be several, with commas between."""
        found = []
        for name in names:
            parts = [name] if name_key(name) in self._by_key else name.split(",")
            found += [self.find(part) for part in parts if part.strip()]
        return found

    def missing(self, name: str) -> NDArray[np.bool]:
        """Which of a column's cells hold no value."""
        distinct, which = factorize(self.columns[name])
        return np.array([not category(value, self.literal) for value in distinct], bool)[which]

    def parsed(self, name: str) -> tuple[NDArray[np.float64], NDArray[np.bool]]:
        """A column's numbers, with NaN for the others, and which cells are text."""
        if name not in self._parsed:
            cells = self.columns[name]
            if cells.dtype == TEXT:
                self._parsed[name] = to_numbers(cells, self._decimal_mark(name))
            else:
                self._parsed[name] = cells.astype(np.float64), np.zeros(len(cells), bool)
        return self._parsed[name]

    def numbers(self, name: str, remedy: str = "") -> NDArray[np.float64]:
        """A column that has to be finite numbers, with NaN where one is missing."""
        cells = self.columns[name]
        if len(cells) == 1:  # A served row, for which the checks below would take the most time.
            cell = cells.item()
            is_text = isinstance(cell, str)
            plain = not is_text or (self.decimal != "," and PLAIN_NUMBER.fullmatch(cell))
            if plain and not math.isinf(number := float(cell)):
                return np.array([number])
        values, text = self.parsed(name)
        wrong = np.flatnonzero(text | np.isinf(values))
        if len(wrong):
            others = f" ({counted(len(wrong), 'such cell')})" if len(wrong) > 1 else ""
            raise DataError(
                f"{self.place(wrong[0], name)}: {quoted(cells[wrong[0]])} is not a "
                f"finite number{others}. Correct it or leave the cell empty{remedy}."
            )
        return values

    def is_numeric(self, name: str) -> bool:
        """Whether a column is meant as numbers, even if a few of its cells are not."""
        values, text = self.parsed(name)
        if not text.any():
            # With no number beside it, an NA that is no gap is a category.
            return not (self.literal and np.isnan(values).all() and not self.missing(name).all())
        known = values[~np.isnan(values)]
        cells = self.columns[name]
        other = "," if self._decimal_mark(name) == "." else "."
        if len(known) and not to_numbers(cells[text], other)[1].any():
            return True  # Both decimal marks, which `numbers` refuses by line.
        if len(known) <= text.sum() or len(np.unique(known)) <= 12:
            return False  # Codes such as 1, 2, 3, 4+.
        return text.sum() < 0.05 * len(known) or len(factorize(cells[text])[0]) <= 5

    @functools.cached_property
    def _by_key(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in self.columns:
            names.setdefault(name_key(name), []).append(name)
        return names

    @functools.cached_property
    def _proven_marks(self) -> set[str]:
        texts = (cells for cells in self.columns.values() if cells.dtype == TEXT)
        return {mark for cells in texts if (mark := decimal_evidence(cells)[0])}

    def _decimal_mark(self, name: str) -> str:
        """The mark that the column proves, else the other columns, else the delimiter."""
        if self.decimal is not None:
            return self.decimal
        cells = self.columns[name]
        mark, doubtful = decimal_evidence(cells)
        if mark is not None or doubtful is None:
            return mark or "."
        customary = _CUSTOMARY[self.delimiter]
        if len(self._proven_marks) == 1:
            return next(iter(self._proven_marks))
        if customary in cells[doubtful]:
            return customary
        raise DataError(
            f"{self.place(doubtful, name)}: {quoted(cells[doubtful])} could have decimals or "
            "thousands. Give the file's decimal mark: --decimal . or --decimal ,"
        )


def _as_column(column: Any) -> NDArray[Any]:
    if isinstance(column, list) and column and isinstance(column[0], str):
        return np.array(list(map(as_text, column)), TEXT)
    values = np.array(np.asarray(column), ndmin=1, copy=None)
    if values.dtype.kind in "iuf":
        return values
    if values.dtype.kind == "m":
        return values / np.timedelta64(1, "s")
    if values.dtype.kind == "S":
        values = np.strings.decode(values, "utf-8", "replace")
    if values.dtype.kind == "O" and _are_measured(values):
        return values.astype(np.float64)
    return np.array(list(map(as_text, values.flat)), TEXT).reshape(values.shape)


def _are_measured(values: NDArray[Any]) -> bool:
    """Whether objects are floats, perhaps with gaps and integers that a float holds exactly."""
    kinds = set(map(type, values.flat))
    if float not in kinds or not kinds <= {float, int, type(None)}:
        return False
    return all(abs(value) <= 2**53 for value in values.flat if type(value) is int)


def as_text(value: object) -> str:
    """A Python value as a cell's text."""
    if isinstance(value, timedelta):
        value = f"{value.total_seconds():.6f}"
    elif isinstance(value, bytes):
        value = value.decode("utf-8", "replace")
    text = str(value).strip()
    if not text.isascii():
        text = text.encode("utf-8", "replace").decode()  # NumPy refuses half a surrogate pair.
    # None, NaN and pandas' NA and NaT are gaps even in a literal table.
    return "" if text == "NaT" or (text in _NULLS and not isinstance(value, str)) else text
