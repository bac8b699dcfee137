"""Tables in other forms than delimited text, each read by its library and known by its suffix."""

import contextlib
import csv
import datetime
import importlib
import io
import json
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any

import numpy as np

from rabbet.data.delimited import encoding_of, read_delimited
from rabbet.data.errors import DataError, listed, note, quoted
from rabbet.data.pictures import is_hidden
from rabbet.data.streams import naming
from rabbet.data.table import Table, name_key

# The module of each, with a function `decompress`.
_COMPRESSED = {".bz2": "bz2", ".xz": "lzma"}
_ARROW = (".parquet", ".pq", ".feather", ".arrow", ".ipc")
_WORKBOOKS = (".xlsx", ".xlsm")
_JSON_LINES = (".jsonl", ".ndjson")
SUFFIXES = (*_COMPRESSED, ".zst", *_ARROW, *_WORKBOOKS, *_JSON_LINES, ".json")
_ROWS_TO_SEARCH = 100


def read_table(
    contents: bytes, path: Path, expected: Collection[str], decimal: str | None
) -> Table:
    """The table in a file's `contents`. The `expected` columns help to find its header."""
    inner = PurePosixPath(path.name.lower().removesuffix(".gz"))
    if inner.suffix == ".zip":
        contents, inner = _only_member(contents, path)
    elif inner.suffix in (*_COMPRESSED, ".zst"):
        contents, inner = _decompressed(contents, inner.suffix, path), inner.with_suffix("")
    if inner.suffix in (".xls", ".xlsb", ".ods", ".tar", ".tgz"):
        raise DataError(
            f"{path}: {inner.suffix} files are not read. Give the table as CSV or xlsx."
        )
    if inner.suffix in _ARROW:
        table = _read_arrow(contents, inner.suffix, path)
    elif inner.suffix in (*_JSON_LINES, ".json"):
        table = _read_json(contents, path)
    elif inner.suffix in _WORKBOOKS:
        return read_delimited(_sheet_as_csv(contents, path, expected), path, expected, decimal, ",")
    else:
        return read_delimited(contents, path, expected, decimal)
    table.decimal = decimal
    return table


def columns_of(frame: Any) -> Iterable[tuple[Any, Any]]:
    """The names and the columns of a dict, or of a pandas, polars or Arrow table."""
    if hasattr(frame, "items"):
        return frame.items()
    if hasattr(frame, "column_names"):
        return zip(frame.column_names, map(_arrow_values, frame.columns))
    frame = frame.collect() if hasattr(frame, "collect") else frame
    return ((name, _polars_values(frame[name])) for name in frame.columns)


def _arrow_values(column: Any) -> Any:
    """NumPy would round integers among gaps to floats, and has no gap for a dictionary's codes."""
    is_plain = not column.null_count or str(column.type).startswith(("double", "float", "time"))
    return column if is_plain else _objects(column.to_pylist())


def _polars_values(column: Any) -> Any:
    is_plain = column.dtype.is_float() or not (column.null_count() or column.dtype.is_nested())
    return column if is_plain or column.dtype.is_temporal() else _objects(column.to_list())


def _objects(values: list[Any]) -> Any:
    return np.fromiter(values, object, len(values))


def _library(name: str, path: Path) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError:
        package = name.partition(".")[0]
        raise DataError(f"{path}: reading it needs {package}: pip install 'rabbet[data]'") from None


@contextlib.contextmanager
def _damage(path: Path, kind: str) -> Iterator[None]:
    """Name the file in whatever a library raises about its bytes, which has no one type."""
    try:
        yield
    except Exception as error:
        # Arrow's own MemoryError is mostly about a size that a damaged file claims.
        if type(error) in (MemoryError, DataError):
            raise
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise DataError(f"{path}: is damaged, truncated or not {kind} ({cause}).") from error


def _decompressed(contents: bytes, suffix: str, path: Path) -> bytes:
    with _damage(path, f"a {suffix} file"):
        if suffix in _COMPRESSED:
            return importlib.import_module(_COMPRESSED[suffix]).decompress(contents)
        arrow = _library("pyarrow", path)
        return arrow.input_stream(arrow.py_buffer(contents), compression="zstd").read()


def holds_arrays(path: Path) -> bool:
    """Whether a zip archive is NumPy's."""
    with naming(path), _damage(path, "a zip archive"), zipfile.ZipFile(path) as archive:
        return any(name.endswith(".npy") for name in archive.namelist())


def _only_member(contents: bytes, path: Path) -> tuple[bytes, PurePosixPath]:
    with _damage(path, "a zip archive"), zipfile.ZipFile(io.BytesIO(contents)) as archive:
        names = [
            name
            for name in archive.namelist()
            if not name.endswith("/") and not any(map(is_hidden, name.split("/")))
        ]
        if len(names) != 1:
            raise DataError(
                f"{path}: holds {listed(names, 4) or 'nothing'}, not one table. Unpack it first."
            )
        return archive.read(names[0]), PurePosixPath(names[0].lower())


def _read_arrow(contents: bytes, suffix: str, path: Path) -> Table:
    kind = "Parquet" if suffix in (".parquet", ".pq") else "Feather"
    buffer = _library("pyarrow", path).BufferReader(contents)
    library = _library(f"pyarrow.{kind.lower()}", path)
    with _damage(path, f"a {kind} file"):
        frame = (
            library.ParquetFile(buffer).read() if kind == "Parquet" else library.read_table(buffer)
        )
        frame.validate(full=True)
        return Table.of_columns(columns_of(frame), str(path))


def _read_json(contents: bytes, path: Path) -> Table:
    """A record on each line, or one list of records."""
    text = contents.decode(encoding_of(contents, path))
    is_list = text.lstrip().startswith("[")
    columns: dict[str, list[Any]] = {}
    lines: list[int] = []
    for line, piece in enumerate([text] if is_list else io.StringIO(text, newline=None), 1):
        if not piece.strip():
            continue
        try:
            value = json.loads(piece.rstrip())
        except (ValueError, RecursionError) as error:
            line += getattr(error, "lineno", 1) - 1
            cause = getattr(error, "msg", error)
            raise DataError(
                f"{path}, line {line}: is not a whole JSON record ({cause}). The file needs a "
                "record on each line, or one list of them."
            ) from None
        for record in value if is_list else [value]:
            if not isinstance(record, dict):
                raise DataError(f"{path}, line {line}: {quoted(record)} is not a JSON object.")
            for key, cell in _flattened(record):
                column = columns.setdefault(key, [])
                if len(column) > len(lines):
                    raise DataError(f"{path}, line {line}: two fields are named {quoted(key)}.")
                column += [None] * (len(lines) - len(column)) + [cell]
            lines.append(line)
    if not columns:
        raise DataError(f"{path}: holds no records.")
    padded = (
        (key, _objects(cells + [None] * (len(lines) - len(cells))))
        for key, cells in columns.items()
    )
    table = Table.of_columns(padded, str(path))
    table.lines = None if is_list else np.array(lines)
    return table


def _flattened(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """The fields, with those of inner objects named as in address.town."""
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _sheet_as_csv(contents: bytes, path: Path, expected: Collection[str]) -> bytes:
    """The first sheet with the most `expected` columns, so that titles are passed as in CSV."""
    openpyxl = _library("openpyxl", path)
    keys = set(map(name_key, expected))

    def likelihood(sheet: Any) -> tuple[int, bool]:
        sheet.reset_dimensions()  # Many programs declare them wrongly.
        top = sheet.iter_rows(max_row=_ROWS_TO_SEARCH, values_only=True)
        cells = {name_key(str(cell)) for row in top for cell in row if cell is not None}
        return len(keys & cells), bool(cells)

    with _damage(path, "an xlsx workbook"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="openpyxl")  # About styles that it drops.
        book = openpyxl.load_workbook(io.BytesIO(contents), read_only=True, data_only=True)
        sheets = {
            each: likelihood(each) for each in book.worksheets if each.sheet_state == "visible"
        }
        sheet, *others = (each for each in sheets if sheets[each] == max(sheets.values()))
        rows = [list(map(_cell_text, row)) for row in sheet.iter_rows(values_only=True)]
    if others:
        titles = listed(each.title for each in others)
        note(f"{path}: the sheet {quoted(sheet.title)} is read, and not {titles}.")
    width = max(map(len, rows), default=0)
    text = io.StringIO()
    csv.writer(text).writerows(row + [""] * (width - len(row)) for row in rows)
    return text.getvalue().encode("utf-8", "replace")


def _cell_text(value: Any) -> str:
    if isinstance(value, datetime.timedelta):
        value = value.total_seconds()
    text = "" if value is None else str(value)
    # 1.250 might be taken for thousands, where 1.2500 cannot.
    if isinstance(value, float) and text[-4:-3] == ".":
        return text + "0"
    if isinstance(value, datetime.datetime):
        return text.removesuffix(" 00:00:00")
    return " ".join(text.splitlines())  # So that a line of the text is a row of the sheet.
