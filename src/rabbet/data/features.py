"""A table's rows as numbers, codes and words, for a model that treats each in its own way."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rabbet.data.columns import KINDS, Categories, Column, Dates, Numbers, Words, texts_from_json
from rabbet.data.errors import counted, note, quoted
from rabbet.data.records import Cell, table_of
from rabbet.data.rows import Index, Rows
from rabbet.data.sources import Source
from rabbet.data.table import Table
from rabbet.data.table_inputs import FARTHEST, MOST_DENSE_VALUES, as_table, note_far_out
from rabbet.data.words import Bags

_RECORDS: dict[str, type[Column]] = {
    record.__name__.lower(): record for record in (Numbers, Categories, Dates, Words)
}


class FeatureInputs:
    """The `features` of all `columns`, sorted by kind.

    `names` are the file's columns, less the targets, in its order.
    """

    def __init__(self, names: list[str], columns: list[Column]) -> None:
        self.names, self.columns = names, columns
        self._dense = [column for column in columns if not isinstance(column, Words)]
        self._texts = [column for column in columns if isinstance(column, Words)]
        features = [each for column in (*self._dense, *self._texts) for each in column.features()]
        order = sorted(range(len(features)), key=lambda place: KINDS.index(features[place].kind))
        self.features = tuple(features[place] for place in order)
        self.shape = (len(features),)
        scalings = [each for column in self._dense for each in column.scalings()]
        self._order = order[: len(scalings)]
        # All columns are scaled at once, or a single row would pay NumPy's overhead for each.
        table = np.array(scalings, np.float64).reshape(-1, 4)[self._order]
        self._centre, self._scale, low, high = table.T[:, :, None]
        with np.errstate(over="ignore"):
            self._least, self._most = low - (high - low), high + (high - low)

    def encode(self, source: Source, remark: bool = True) -> Rows:
        """The rows as float32. With `remark`, say what in them training did not prepare for."""
        table = as_table(source, self.names)
        read = {column.name: column.read(table, remark) for column in self._dense}
        block = self._unscaled(read, len(table))
        if remark:
            self._note_far_out(table, block)
            if np.isnan(block).any():
                self._note_gaps(table, read)
        return self._rows(block, [column.read(table) for column in self._texts])

    def encode_record(self, record: Mapping[str, Cell]) -> Rows | None:
        """`encode` for a lone row, or None if it has to be read as a table."""
        read: dict[str, Any] = {}
        for column in self.columns:
            if column.name not in record or (cell := column.read_cell(record[column.name])) is None:
                return None
            read[column.name] = cell
        block = self._unscaled(read, 1)
        if self._far(block).any():
            return None
        for column in self._dense:
            if type(column) is Categories and not read[column.name]:
                column.read(table_of(record, column.name), remark=True)
        return self._rows(block, [read[column.name] for column in self._texts])

    def _unscaled(self, read: Mapping[str, Any], rows: int) -> NDArray[np.float64]:
        """The inputs other than words, as (inputs, rows)."""
        inputs = [values for column in self._dense for values in column.inputs(read)]
        block = np.array([inputs[place] for place in self._order], np.float64)
        return block.reshape(len(inputs), rows)

    def _rows(self, block: NDArray[np.float64], texts: list[Bags]) -> Rows:
        gaps = np.isnan(block)
        with np.errstate(over="ignore"):
            block -= self._centre
            block /= self._scale
        block[gaps] = 0
        dense = block.clip(-FARTHEST, FARTHEST, out=block).T.astype(np.float32, order="C")
        if not texts:
            return dense
        rows = _RowsWithWords(dense, texts)
        small = len(dense) * self.shape[0] <= MOST_DENSE_VALUES
        return rows[np.arange(len(dense))] if small else rows

    def _far(self, block: NDArray[np.float64]) -> Any:
        """Far is more than the whole of training's range beyond either end of it."""
        return (block < self._least) | (block > self._most)

    def _note_far_out(self, table: Table, block: NDArray[np.float64]) -> None:
        far = self._far(block)
        if far.any():
            places = far.any(axis=1).nonzero()[0].tolist()
            for name in dict.fromkeys(self.features[place].column for place in places):
                own = [place for place in places if self.features[place].column == name]
                note_far_out(table, name, far[own].any(axis=0))

    def _note_gaps(self, table: Table, read: dict[str, Any]) -> None:
        for column in self._dense:
            unprepared = not isinstance(column, Categories) and not column.gaps
            if unprepared and (count := int(np.isnan(read[column.name]).sum())):
                note(
                    f"{table.name}: column {quoted(column.name)} has {counted(count, 'gap')} and "
                    "had none in training; the training median stands in."
                )

    def to_json(self) -> dict[str, Any]:
        columns = [
            {"kind": type(column).__name__.lower(), **dataclasses.asdict(column)}
            for column in self.columns
        ]
        return {"names": self.names, "columns": columns}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "FeatureInputs":
        records = map(dict, fields["columns"])
        columns = [_RECORDS[record.pop("kind")].from_json(**record) for record in records]
        names = texts_from_json([column.name for column in columns])
        starts = {
            start for column in columns if isinstance(column, Dates) for start in column.since
        }
        dates = {column.name for column in columns if isinstance(column, Dates)}
        if not names or len(set(names)) < len(names) or starts - dates:
            raise ValueError("a column is missing or repeated")
        return cls(texts_from_json(fields["names"]), columns)


class _RowsWithWords:
    """Rows whose words are spread out batch by batch, for a table too long to hold so."""

    dtype = np.dtype(np.float32)

    def __init__(self, dense: NDArray[np.float32], texts: list[Bags]) -> None:
        self._dense = dense
        self._texts = texts
        self.shape = (len(dense), dense.shape[1] + sum(bags.width for bags in texts))

    def __getitem__(self, index: Index) -> NDArray[np.float32]:
        return np.concatenate([self._dense[index], *(bags[index] for bags in self._texts)], axis=1)
