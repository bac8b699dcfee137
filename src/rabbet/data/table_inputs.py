"""Turns a table's columns into a model's inputs, as the training rows taught."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rabbet.data.cells import Codes, category, factorize, note_look_alikes
from rabbet.data.delimited import UNNAMED
from rabbet.data.errors import DataError, counted, listed, note, quoted
from rabbet.data.moments import check_scaling, mean_and_scale
from rabbet.data.records import Cell, number_in, table_of
from rabbet.data.rows import Index, Rows
from rabbet.data.sources import Source
from rabbet.data.table import Table

_MOST_CATEGORIES = 1000
MOST_DENSE_VALUES = 1 << 25
# In standard deviations. It keeps a wild value from overflowing float32 within the model.
FARTHEST = 1e6
# Also in standard deviations, which no value among 10,000 training rows can reach.
_FAR = 100


@dataclasses.dataclass(frozen=True)
class NumberColumn:
    """Scaled numbers. A gap becomes the mean, and is flagged if training had `gaps` too."""

    name: str
    mean: float
    scale: float
    gaps: bool

    def encode(self, table: Table, remark: bool) -> list[NDArray[np.float32]]:
        values = table.numbers(table.find(self.name))
        gaps = np.isnan(values)
        if gaps.any() and not self.gaps:
            note(
                f"{table.name}: column {quoted(self.name)} has {counted(gaps.sum(), 'gap')} and "
                "had none in training; the training mean stands in."
            )
        with np.errstate(over="ignore"):
            scaled = np.where(gaps, 0, (values - self.mean) / self.scale)
        if remark and (far := np.abs(scaled) > _FAR).any():
            note_far_out(table, self.name, far)
        narrowed = scaled.clip(-FARTHEST, FARTHEST).astype(np.float32)
        return [narrowed, gaps.astype(np.float32)] if self.gaps else [narrowed]


@dataclasses.dataclass(frozen=True)
class CategoryColumn:
    """Categories, coded from 1. Code 0 is reserved for those that training did not see."""

    name: str
    categories: list[str]

    @functools.cached_property
    def _codes(self) -> Codes:
        return Codes(self.categories, first=1)

    def encode(self, table: Table) -> NDArray[np.int32]:
        cells = table.columns[table.find(self.name)]
        codes = self._codes.of(cells, table.literal)
        if not codes.all():
            unseen = cells[codes == 0]
            note(
                f"{table.name}: column {quoted(self.name)} has {counted(len(unseen), 'row')} with "
                f"an unseen category ({listed(factorize(unseen)[0], 3)}), given the reserved code."
            )
        return codes


@dataclasses.dataclass(frozen=True)
class TableInputs:
    """The numbers of a row, then one input for each category.

    The reserved code sets none of them, since an input that is never set in training would
    keep its random weights. `names` are the file's columns, less the target, in its order.
    """

    names: list[str]
    numbers: list[NumberColumn]
    categories: list[CategoryColumn]

    @classmethod
    def learn(
        cls, table: Table, names: list[str], categorical: Collection[str], training: Index
    ) -> "TableInputs":
        """The kind of each named column, with its scaling or its codes from the `training` rows."""
        learnt = [
            _learn_numbers(table, name, training)
            if name not in categorical and table.is_numeric(name)
            else _learn_categories(table, name, training, name in categorical)
            for name in names
        ]
        numbers = [column for column in learnt if isinstance(column, NumberColumn)]
        categories = [column for column in learnt if isinstance(column, CategoryColumn)]
        if not numbers and not categories:
            raise DataError(f"{table.name}: no column is left to learn from.")
        return cls(names, numbers, categories)

    @property
    def shape(self) -> tuple[int, ...]:
        numbers = sum(1 + column.gaps for column in self.numbers)
        return (numbers + sum(len(column.categories) for column in self.categories),)

    def encode(self, source: Source, remark: bool = True) -> Rows:
        """The rows as float32. With `remark`, say which numbers lie far out."""
        table = as_table(source, self.names)
        numbers = [values for column in self.numbers for values in column.encode(table, remark)]
        first, places = len(numbers), []
        for column in self.categories:
            codes = column.encode(table)
            places.append(np.where(codes == 0, -1, first + codes - 1))
            first += len(column.categories)
        rows = _OneHotRows(
            np.array(numbers, np.float32).reshape(len(numbers), len(table)).T.copy(),
            np.array(places, np.int32).reshape(len(places), len(table)).T.copy(),
            first,
        )
        return rows[np.arange(len(table))] if len(table) * first <= MOST_DENSE_VALUES else rows

    def encode_record(self, record: Mapping[str, Cell]) -> Rows | None:
        """`encode` for a lone row, or None if it has to be read as a table."""
        numbers: list[float] = []
        for column in self.numbers:
            value = number_in(record[column.name], column.gaps) if column.name in record else None
            if value is None or abs(scaled := (value - column.mean) / column.scale) > _FAR:
                return None
            numbers += [0, 1] if math.isnan(value) else [scaled, 0] if column.gaps else [scaled]
        if any(each.name not in record for each in self.categories):
            return None
        row, first = np.zeros((1, *self.shape), np.float32), len(numbers)
        row[0, :first] = numbers
        for each in self.categories:
            if code := each._codes.of_one(record[each.name], False):
                row[0, first + code - 1] = 1
            else:
                each.encode(table_of(record, each.name))  # for its note
            first += len(each.categories)
        return row

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "TableInputs":
        numbers = [NumberColumn(**column) for column in fields["numbers"]]
        categories = [CategoryColumn(**column) for column in fields["categories"]]
        for column in numbers:
            check_scaling(column.mean, column.scale, ())
        texts = [*fields["names"], *(column.name for column in numbers)]
        texts += [text for column in categories for text in (column.name, *column.categories)]
        if set(map(type, texts)) != {str} or {type(column.gaps) for column in numbers} - {bool}:
            raise ValueError("a column's name, category or flag has the wrong type")
        return cls(list(fields["names"]), numbers, categories)


class _OneHotRows:
    """Rows whose categories are spread out batch by batch, for a table too wide to hold so."""

    dtype = np.dtype(np.float32)

    def __init__(self, numbers: NDArray[np.float32], places: NDArray[np.int32], width: int) -> None:
        self._numbers = numbers
        self._places = places
        self.shape = (len(numbers), width)

    def __getitem__(self, index: Index) -> NDArray[np.float32]:
        rows = np.zeros((len(index), self.shape[1]), np.float32)
        rows[:, : self._numbers.shape[1]] = self._numbers[index]
        for places in self._places[index].T:
            known = np.flatnonzero(places >= 0)
            rows[known, places[known]] = 1
        return rows


def as_table(source: Source, names: list[str]) -> Table:
    """The source's table. An array's columns are taken to be `names`, in that order."""
    rows = source.inputs
    if isinstance(rows, Table):
        return rows
    if isinstance(rows, np.ndarray):
        if rows.ndim == 1:
            rows = rows[None] if len(rows) == len(names) else rows[:, None]
        if rows.shape[1:] == (len(names),):
            return Table.of_columns(zip(names, rows.T), source.name)
    raise DataError(
        f"{source.name}: the model takes a table with {counted(len(names), 'column')}: "
        f"{listed(names)}."
    )


def note_far_out(table: Table, name: str, far: NDArray[np.bool]) -> None:
    """Say that a column's cells in the `far` rows are unlike any that the model has learnt from."""
    row, name = int(far.argmax()), table.find(name)
    note(
        f"{table.place(row, name)}: {quoted(table.columns[name][row])} lies far outside the "
        f"training rows' range ({counted(int(far.sum()), 'such row')}). Check the units; such "
        "predictions are guesses."
    )


def note_text_among_numbers(table: Table, name: str) -> None:
    """Say if a column is read as categories for what may be a slip of the hand."""
    values, text = table.parsed(name)
    if text.sum() < 0.05 * np.isfinite(values).sum():
        row = int(text.argmax())
        note(
            f"{table.place(row, name)}: {quoted(table.columns[name][row])} is text among "
            "numbers, so the whole column is read as categories."
        )


def input_numbers(table: Table, name: str, training: Index) -> NDArray[np.float64] | None:
    """All of a column's numbers, unless it is to be left out."""
    values = table.numbers(name, ", or name the column in --categorical or --ignore")
    title = f"{table.name}: column {quoted(name)}"
    if name in (f"{UNNAMED}1", "Unnamed: 0", "__index_level_0__"):
        note(f"{title} is left out, as it looks like row numbers.")
    elif np.isnan(values[training]).all():
        note(f"{title} is left out, as it is empty in the training rows.")
    else:
        return values
    return None


def category_counts(table: Table, name: str, training: Index) -> Counter[str]:
    """How many training rows have each category."""
    distinct, which = factorize(table.columns[name])
    counts: Counter[str] = Counter()
    for value, count in zip(distinct, np.bincount(which[training]).tolist()):
        if count:
            counts[category(value, table.literal)] += count
    return counts


def _learn_numbers(table: Table, name: str, training: Index) -> NumberColumn | None:
    everywhere = input_numbers(table, name, training)
    if everywhere is None:
        return None
    title = f"{table.name}: column {quoted(name)}"
    if len(table) > 20 and (np.diff(everywhere) == 1).all():
        note(f"{title} counts the rows. If it is an identifier, name it in --ignore.")
    values = everywhere[training]
    known = values[~np.isnan(values)]
    mean, scale = mean_and_scale([known], (0,), title)
    return NumberColumn(name, float(mean), float(scale), len(known) < len(values))


def _learn_categories(
    table: Table, name: str, training: Index, insisted: bool
) -> CategoryColumn | None:
    counts = category_counts(table, name, training)
    title = f"{table.name}: column {quoted(name)}"
    if not insisted and len(counts) > max(20, (len(training) - counts[""]) / 2):
        note(
            f"{title} is left out, as most of its values occur once, like names or identifiers. "
            "To keep it, name it in --categorical."
        )
        return None
    if not insisted:
        note_text_among_numbers(table, name)
    if len(counts) > _MOST_CATEGORIES:
        note(
            f"{title} has {len(counts):,} categories; the {_MOST_CATEGORIES:,} commonest are kept."
        )
    commonest = sorted(counts, key=lambda text: (-counts[text], text))[:_MOST_CATEGORIES]
    note_look_alikes(title, commonest)
    return CategoryColumn(name, sorted(commonest))
