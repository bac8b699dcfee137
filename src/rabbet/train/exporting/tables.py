"""A table's encoder in a graph: from a vector for each column to the model's rows."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from rabbet.data.cells import gap_numbers
from rabbet.data.columns import Categories, Dates, Numbers
from rabbet.data.features import FeatureInputs
from rabbet.data.table_inputs import FARTHEST, TableInputs
from rabbet.train.exporting import dates
from rabbet.train.exporting.builder import DOUBLE, FLOAT, STRING, Value, joined
from rabbet.train.exporting.categories import codes_of
from rabbet.train.exporting.words import bags_of

Cells = Mapping[str, Value]
Missing = Sequence[str] | None


def column_types(inputs: TableInputs | FeatureInputs) -> dict[str, int]:
    """The element type of each column that the model uses, in the table's order."""
    if isinstance(inputs, TableInputs):
        types = {each.name: DOUBLE for each in inputs.numbers}
        types |= {each.name: STRING for each in inputs.categories}
    else:
        types = {c.name: DOUBLE if isinstance(c, Numbers) else STRING for c in inputs.columns}
    return {name: types[name] for name in inputs.names if name in types}


def _numbers(cells: Cells, name: str, missing: Missing) -> Value:
    values = cells[name]
    for number in sorted(gap_numbers(missing or ())):
        values = values.equals(number).where(math.nan, values)
    return values.refusing(values.op("IsInf"), f"column {name!r}: give a finite number, or NaN")


def _with_flag(values: list[Value], source: Value, gaps: bool) -> list[Value]:
    return [*values, source.op("IsNaN").cast(DOUBLE)] if gaps else values


def _scaled(inputs: list[Value], centres: np.ndarray, scales: np.ndarray) -> Value:
    block = joined([values.as_column() for values in inputs], 1)
    scaled = block.op("IsNaN").where(0.0, (block - centres) / scales)
    return scaled.op("Clip", -FARTHEST, FARTHEST).cast(FLOAT)


def feature_rows(cells: Cells, inputs: FeatureInputs, missing: Missing) -> Value:
    """`FeatureInputs.encode`."""
    categories = {c.name: c._codes for c in inputs.columns if isinstance(c, Categories)}
    codes = codes_of(cells, categories, True, missing)
    times = {
        column.name: dates.seconds_of(cells[column.name], column, missing)
        for column in inputs.columns
        if isinstance(column, Dates)
    }
    dense: list[Value] = []
    bags: list[Value] = []
    for column in inputs.columns:
        if isinstance(column, Numbers):
            values = _numbers(cells, column.name, missing)
            dense += _with_flag([values], values, column.gaps)
        elif isinstance(column, Categories):
            dense.append(codes[column.name].cast(DOUBLE))
        elif isinstance(column, Dates):
            seconds = times[column.name]
            parts = [dates.PARTS[part](seconds) for part in column.parts]
            parts += [seconds - times[start] for start in column.since]
            dense += _with_flag(parts, seconds, column.gaps)
        else:
            bags.append(bags_of(cells[column.name], column, missing))
    ordered = [dense[place] for place in inputs._order]
    blocks = [_scaled(ordered, inputs._centre.T, inputs._scale.T)] if dense else []
    return joined(blocks + bags, 1)


def one_hot_rows(cells: Cells, inputs: TableInputs, missing: Missing) -> Value:
    """`TableInputs.encode`."""
    dense: list[Value] = []
    scalings: list[tuple[float, float]] = []
    for column in inputs.numbers:
        values = _numbers(cells, column.name, missing)
        dense += _with_flag([values], values, column.gaps)
        scalings += [(column.mean, column.scale), *[(0.0, 1.0)] * column.gaps]
    blocks = [_scaled(dense, *np.array(scalings, np.float64).T)] if dense else []
    codes = codes_of(cells, {each.name: each._codes for each in inputs.categories}, False, missing)
    for each in inputs.categories:
        known = np.arange(1, len(each.categories) + 1, dtype=np.int64)
        blocks.append(codes[each.name].as_column().equals(known).cast(FLOAT))
    return joined(blocks, 1)
