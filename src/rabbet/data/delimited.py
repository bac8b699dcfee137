"""CSV and TSV files as people, spreadsheets and Windows save them."""

import codecs
import csv
import io
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rabbet.data.cells import TEXT, to_number
from rabbet.data.errors import DataError, counted, quoted
from rabbet.data.table import Table, name_key

UNNAMED = "unnamed column "
_DELIMITERS = "\t;,|"
_RECORDS_TO_SNIFF = 100
# Few enough that the cells of a piece are still in the cache when they are stored.
_CELLS_PER_PIECE = 20_000
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


class _Layout(NamedTuple):
    """A reading of the top of a file. Of two, the one that compares greater is likelier."""

    expected_names: int
    is_table: bool
    agreement: float
    width: int
    delimiter: str
    header_line: int
    header: list[str]


def read_delimited(
    contents: bytes,
    path: Path,
    expected: Collection[str],
    decimal: str | None,
    delimiters: str = _DELIMITERS,
) -> Table:
    """The table in a delimited file. The `expected` column names help to find its header."""
    encoding = encoding_of(contents, path)

    def text() -> io.TextIOWrapper:
        return io.TextIOWrapper(io.BytesIO(contents), encoding, newline="")

    keys = {name_key(name) for name in expected}
    layouts = [layout for mark in delimiters if (layout := _sniff(text(), mark, keys))]
    if not layouts:
        raise DataError(f"{path}: the file is empty, or has no header that can be read.")
    layout = max(layouts, key=lambda each: each[:4])
    if not layout.is_table:
        # One column: a comma in it is a decimal comma, if anything.
        layout = layout._replace(delimiter="\t")
    names = _names(layout, path)
    pieces = list(_pieces(text(), layout, path))
    if not pieces:
        raise DataError(f"{path}: has a header (line {layout.header_line}) but no rows under it.")
    lines = np.concatenate([numbers for numbers, _ in pieces])
    columns = {}
    for place, name in enumerate(names):
        cells = np.concatenate([piece[:, place] for _, piece in pieces])
        if not name.startswith(UNNAMED) or (cells != "").any():
            columns[name] = cells
    return Table(str(path), columns, lines, layout.delimiter, decimal)


def encoding_of(contents: bytes, path: Path) -> str:
    """UTF-8, UTF-16, UTF-32 or Windows-1252, whichever the whole of `contents` is in."""
    start = contents[:400]
    marked = next((name for mark, name in _MARKS if start.startswith(mark)), None)
    if marked is None and start.count(0) > len(start) // 4:
        marked = "utf-16-le" if start[1::2].count(0) > start[::2].count(0) else "utf-16-be"
    encoding = marked or "utf-8"
    try:
        text = contents.decode(encoding)
    except UnicodeDecodeError as error:
        # Windows-1252 almost never forms a UTF-8 sequence, so a file that has both is a mixture.
        text = contents.decode(encoding, "ignore")
        if (
            marked is None
            and text.isascii()
            and not re.search(rb"[\x81\x8d\x8f\x90\x9d]", contents)
        ):
            encoding = "cp1252"
        elif "\0" not in text:
            line = contents[: error.start].decode(encoding, "ignore").count("\n") + 1
            raise DataError(
                f"{path}, line {line}: the text is damaged, mixes encodings or is in an unknown "
                "one. Save the file as UTF-8."
            ) from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(f"{path}: holds binary data (a NUL byte on line {line}), not text.")
    return encoding


def _sniff(text: io.TextIOWrapper, delimiter: str, expected: set[str]) -> _Layout | None:
    reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
    records = []
    try:
        for row in itertools.islice(filter(_is_filled, reader), _RECORDS_TO_SNIFF):
            records.append((reader.line_num, [cell.strip() for cell in row]))
    except csv.Error:
        pass  # What came before is enough to go on; the real reading reports the fault.
    if not records:
        return None
    widths = Counter(len(row) for _, row in records)
    width = max(widths, key=lambda each: (widths[each] * min(each, 2), each))
    # A title may be padded with delimiters to the table's width, but it fills few of the cells.
    fullest = max(_filled(row) for _, row in records if len(row) == width)

    def likelihood(record: tuple[int, list[str]]) -> tuple[int, bool, bool]:
        row = record[1]
        full = 2 * _filled(row) > fullest
        names = expected & set(map(name_key, row)) if full or fullest == 2 else ()
        named = 0 if names and is_data(record) else len(names)
        return named, full, full and len(row) >= min(width, fullest)

    def is_data(record: tuple[int, list[str]]) -> bool:
        """Whether a row lies within the table, so that `--target 1` or `yes` met a mere value."""
        line, row = record
        alike = [(n, each) for n, each in records if len(each) == len(row) and each != row]
        if not any(n < line and 2 * _filled(each) > fullest for n, each in alike):
            return False
        return all(
            to_number(cell, ".") is not None or any(each[place] == cell for _, each in alike)
            for place, cell in enumerate(row)
            if name_key(cell) in expected
        )

    line, header = max(records, key=likelihood)
    below = [row for number, row in records if number >= line]
    agreement = sum(len(row) == len(header) for row in below) / len(records)
    named = likelihood((line, header))[0]
    return _Layout(named, len(header) > 1, agreement, len(header), delimiter, line, header)


def _is_filled(row: list[str]) -> bool:
    return any(map(str.strip, row))


def _filled(row: list[str]) -> int:
    return len(row) - row.count("")


def _names(layout: _Layout, path: Path) -> list[str]:
    place = f"{path}, line {layout.header_line}"
    numbers = sum(bool(name) and to_number(name, ".") is not None for name in layout.header)
    if not layout.expected_names and 2 * numbers > _filled(layout.header):
        raise DataError(f"{place}: holds numbers where the columns' names should be. Add a header.")
    names = [name or f"{UNNAMED}{number}" for number, name in enumerate(layout.header, 1)]
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise DataError(f"{place}: {count} columns are named {quoted(name)}. Rename all but one.")
    return names


def _pieces(
    text: io.TextIOWrapper, layout: _Layout, path: Path
) -> Iterator[tuple[NDArray[np.int64], NDArray[Any]]]:
    """The rows under the header, some thousands at a time: their lines, and their cells."""
    body = itertools.islice(text, layout.header_line, None)
    reader = csv.reader(body, delimiter=layout.delimiter, skipinitialspace=True, strict=True)
    width = layout.width
    least = max(place for place, name in enumerate(layout.header, 1) if name)
    header = np.array(layout.header, TEXT)
    line = layout.header_line
    while True:
        rows, lines, before = [], [], line
        try:
            for row in itertools.islice(reader, _CELLS_PER_PIECE // width + 100):
                if len(row) == width:
                    rows.append(row)
                    lines.append(line + 1)
                elif len(row) >= least and not _is_filled(row[width:]):
                    rows.append((row + [""] * width)[:width])
                    lines.append(line + 1)
                elif _is_filled(row):
                    raise _ragged(path, line + 1, row, layout)
                line = layout.header_line + reader.line_num
        except csv.Error as error:
            raise DataError(
                f"{path}, line {line + 1}: a quotation mark is unclosed or misplaced ({error}). "
                'Within a quoted cell, write one as "".'
            ) from None
        if line == before:
            return
        cells = np.strings.strip(np.array(rows, TEXT).reshape(-1, width))
        # Files that were joined repeat their header.
        suspects = np.flatnonzero((cells[:, 0] == "") | (cells[:, 0] == header[0]))
        idle = (cells[suspects] == "").all(axis=1) | (cells[suspects] == header).all(axis=1)
        kept = np.delete(np.arange(len(cells)), suspects[idle])
        if len(kept):
            yield np.array(lines)[kept], cells[kept] if idle.any() else cells


def _ragged(path: Path, line: int, row: list[str], layout: _Layout) -> DataError:
    if len(row) > layout.width:
        remedy = f"Put quotation marks around a cell that contains {layout.delimiter!r}."
    else:
        remedy = "Complete or remove the row; the file may be truncated."
    return DataError(
        f"{path}, line {line}: has {counted(len(row), 'cell')} ({quoted(row[0])} is the first), "
        f"but the header on line {layout.header_line} has {layout.width}. {remedy}"
    )
