"""Turns a table's columns into a model's inputs, as the training rows taught."""

import dataclasses
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rabbet.data.cells import category, codes_of, factorize, note_look_alikes
from rabbet.data.delimited import UNNAMED
from rabbet.data.errors import DataError, counted, listed, note, quoted
from rabbet.data.moments import check_scaling, mean_and_scale
from rabbet.data.rows import Index, Rows
from rabbet.data.sources import Source
from rabbet.data.table import Table

_MOST_CATEGORIES = 1000
_MOST_DENSE_VALUES = 1 << 25
# In standard deviations. It keeps a wild value from overflowing float32 within the model.
_FARTHEST = 1e6


@dataclasses.dataclass(frozen=True)
class NumberColumn:
    """Scaled numbers. A gap becomes the mean, and is flagged if training had `gaps` too."""

    name: str
    mean: float
    scale: float
    gaps: bool

    def encode(self, table: Table) -> list[NDArray[np.float32]]:
        values = table.numbers(table.find(self.name))
        gaps = np.isnan(values)
        if gaps.any() and not self.gaps:
            note(
                f"{table.name}: column {quoted(self.name)} has {counted(gaps.sum(), 'gap')} and "
                "had none in training; the training mean stands in."
            )
        with np.errstate(over="ignore"):
            scaled = np.where(gaps, 0, (values - self.mean) / self.scale)
        narrowed = scaled.clip(-_FARTHEST, _FARTHEST).astype(np.float32)
        return [narrowed, gaps.astype(np.float32)] if self.gaps else [narrowed]


@dataclasses.dataclass(frozen=True)
class CategoryColumn:
    """Categories, coded from 1. Code 0 is reserved for those that training did not see."""

    name: str
    categories: list[str]

    def encode(self, table: Table) -> NDArray[np.int32]:
        cells = table.columns[table.find(self.name)]
        codes = codes_of(cells, self.categories) + 1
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

    def encode(self, source: Source) -> Rows:
        """The rows as float32. An array's columns are taken in the training file's order."""
        table = source.inputs if isinstance(source.inputs, Table) else self._as_table(source)
        numbers = [values for column in self.numbers for values in column.encode(table)]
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
        return rows[np.arange(len(table))] if len(table) * first <= _MOST_DENSE_VALUES else rows

    def _as_table(self, source: Source) -> Table:
        if isinstance(source.inputs, np.ndarray):
            rows = source.inputs
            if rows.ndim == 1:
                rows = rows[None] if len(rows) == len(self.names) else rows[:, None]
            if rows.shape[1:] == (len(self.names),):
                return Table.of_columns(dict(zip(self.names, rows.T)), source.name)
        raise DataError(
            f"{source.name}: the model takes a table with {counted(len(self.names), 'column')}: "
            f"{listed(self.names)}."
        )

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


def _learn_numbers(table: Table, name: str, training: Index) -> NumberColumn | None:
    everywhere = table.numbers(name, ", or name the column in --categorical or --ignore")
    title = f"{table.name}: column {quoted(name)}"
    if name == f"{UNNAMED}1" or name == "Unnamed: 0":
        note(f"{title} is left out, as it looks like row numbers.")
        return None
    if len(table) > 20 and (np.diff(everywhere) == 1).all():
        note(f"{title} counts the rows. If it is an identifier, name it in --ignore.")
    values = everywhere[training]
    known = values[~np.isnan(values)]
    if not len(known):
        note(f"{title} is left out, as it is empty in the training rows.")
        return None
    mean, scale = mean_and_scale([known], (0,), title)
    return NumberColumn(name, float(mean), float(scale), len(known) < len(values))


def _learn_categories(
    table: Table, name: str, training: Index, insisted: bool
) -> CategoryColumn | None:
    distinct, which = factorize(table.columns[name])
    counts: Counter[str] = Counter()
    for value, count in zip(distinct, np.bincount(which[training]).tolist()):
        if count:
            counts[category(value)] += count
    title = f"{table.name}: column {quoted(name)}"
    if not insisted and len(counts) > max(20, (len(training) - counts[""]) / 2):
        note(
            f"{title} is left out, as most of its values occur once, like names or identifiers. "
            "To keep it, name it in --categorical."
        )
        return None
    if not insisted:
        values, text = table.parsed(name)
        if text.sum() < 0.05 * np.isfinite(values).sum():
            row = int(text.argmax())
            note(
                f"{table.place(row, name)}: {quoted(table.columns[name][row])} is text among "
                "numbers, so the whole column is read as categories."
            )
    if len(counts) > _MOST_CATEGORIES:
        note(
            f"{title} has {len(counts):,} categories; the {_MOST_CATEGORIES:,} commonest are kept."
        )
    commonest = sorted(counts, key=lambda text: (-counts[text], text))[:_MOST_CATEGORIES]
    note_look_alikes(title, commonest)
    return CategoryColumn(name, sorted(commonest))
