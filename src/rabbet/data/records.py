"""A lone row as plain Python values, since NumPy's overhead for each column would outweigh a model.

A number or a date that needs a note, or a look at its neighbours, is read as None. The row then
goes the way of a whole table.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rabbet.data.cells import GapWords, is_missing, is_no_number
from rabbet.data.table import PLAIN_NUMBER, Table, as_text

Cell = str | int | float
_EXACT = 2**53


def lone_record(rows: Any) -> dict[str, Cell] | None:
    """The cells by name, if `rows` is one row of text and numbers. None becomes the empty text."""
    if isinstance(rows, list) and len(rows) == 1 and isinstance(rows[0], Mapping):
        pairs = list(rows[0].items())
    elif isinstance(rows, Mapping):
        pairs = [(k, v[0] if type(v) is list and len(v) == 1 else v) for k, v in rows.items()]
    elif hasattr(type(rows), "iterrows") and len(rows) == 1:  # pandas, whose columns are slow
        pairs = list(zip(rows.columns.tolist(), _pandas_row(rows)))
    elif hasattr(type(rows), "iter_rows") and len(rows) == 1:  # polars
        pairs = list(zip(rows.columns, rows.row(0)))
    else:
        return None
    record: dict[str, Cell] = {}
    for name, cell in pairs:
        kind = type(cell)
        if kind is float or (kind is int and abs(cell) < _EXACT):
            record[name] = cell
        elif kind is str or kind is bool or cell is None:
            record[name] = as_text(cell)
        elif isinstance(cell, np.number) and cell.dtype.kind in "iuf":
            record[name] = cell.item()
        else:
            return None
    return record if len(record) == len(pairs) else None


def _pandas_row(frame: Any) -> list[Any]:
    row = frame.iloc[0]
    # Among floats alone, a row's integers would be rounded. The other way takes far longer.
    return (row if row.dtype == object else frame.to_numpy(object)[0]).tolist()


def with_gaps(record: dict[str, Cell], words: Sequence[str] | None) -> dict[str, Cell] | None:
    """`Table.with_gaps`, or None if the row has a word such as NA that is then no gap."""
    if words is None:
        return record
    named = GapWords(words)
    gaps = [name for name, cell in record.items() if cell in named]
    cells = record | {name: "" if isinstance(record[name], str) else math.nan for name in gaps}
    is_literal = any(isinstance(cell, str) and cell and is_missing(cell) for cell in cells.values())
    return None if is_literal else cells


def number_in(cell: Cell, gaps: bool) -> float | None:
    """A finite number, or NaN for a gap if training had `gaps`."""
    if isinstance(cell, str) and not PLAIN_NUMBER.fullmatch(cell):
        return math.nan if gaps and is_no_number(cell) else None
    number = float(cell)
    return number if math.isfinite(number) or (gaps and math.isnan(number)) else None


def table_of(record: Mapping[str, Cell], name: str) -> Table:
    """One of a record's cells as a table, whose reader words the note on it."""
    return Table.of_columns([(name, [record[name]])], "the table")
