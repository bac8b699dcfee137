"""The row of totals that a spreadsheet has under or over its table."""

import re

import numpy as np

from rabbet.data.cells import is_no_number
from rabbet.data.errors import note
from rabbet.data.sources import Source
from rabbet.data.table import Table

_LABEL = re.compile(r"(?:grand )?(?:totals?|sum)\b.{0,20}", re.IGNORECASE)
# Fewer numbers than this might add up to another by chance.
_LEAST_TERMS = 10


def without_total(source: Source, targets: list[str], skip: bool) -> Source:
    """`source` less a row that adds up its targets, with a note. Unless `skip`, only the note."""
    table = source.inputs
    if not isinstance(table, Table):
        return source
    row = _total_row(table, list(map(table.find, targets)))
    if row is None:
        return source
    place = f"{table.name}, {table.line(row)}"
    if not skip:
        note(f"{place}: looks like the total of the other rows. If it is, remove it.")
        return source
    note(f"{place}: is skipped, as it is the total of the other rows.")
    return Source(source.name, table.subset(np.delete(np.arange(len(table)), row)))


def _total_row(table: Table, names: list[str]) -> int | None:
    """The last or the first row, if its numbers in the named columns add up the other rows'.

    Where a cell says "Total", one sum is enough, as the rest may be averages.
    """
    for row in (len(table) - 1, 0) if len(table) > 2 else ():
        cells = [str(column[row]) for column in table.columns.values()]
        labelled = any(map(_LABEL.fullmatch, cells))
        if not labelled and not any(map(is_no_number, cells)):
            continue
        sums = []
        for name in names:
            values = table.parsed(name)[0]
            if np.isfinite(values[row]):
                others = np.delete(values, row)
                terms = others[np.isfinite(others) & (others != 0)]
                enough = len(terms) >= (2 if labelled else _LEAST_TERMS)
                with np.errstate(over="ignore", invalid="ignore"):
                    # The cells that were added up may since have been rounded.
                    sums.append(enough and abs(terms.sum() - values[row]) < 1e-3 * abs(values[row]))
        if any(sums) and (labelled or all(sums)):
            return row
    return None
