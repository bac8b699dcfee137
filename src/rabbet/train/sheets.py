"""CSV that a spreadsheet can open without running any of it."""

import csv
import re
from collections.abc import Iterable
from typing import TextIO

# Spreadsheets skip leading blanks, and Japanese ones take the full-width signs too.
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)


def inert(cell: object) -> object:
    """The cell, with an apostrophe before text that would start a formula."""
    if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell):
        return "'" + cell
    return cell


def write_rows(file: TextIO, rows: Iterable[Iterable[object]]) -> None:
    """Write rows of cells, none of which can become a formula."""
    plain = csv.writer(file, lineterminator="\n")
    # Where the list separator is a semicolon, an unquoted one would start a new cell.
    guarded = csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    for row in rows:
        cells = list(map(inert, row))
        risky = any(isinstance(cell, str) and re.search("[;\t\r]", cell) for cell in cells)
        (guarded if risky else plain).writerow(cells)
