import bz2
import gzip
import io
import lzma
import os
import sys
import warnings
import zipfile
from datetime import timedelta

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from support.mutation import mutants
from support.samples import everything

from rabbet.data import DataError, DataWarning, load

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "size": [None, *(RNG.integers(1000, 9000, 29) / 1000)],
        "rooms": pd.array([1, 2, None] * 10, "Int64"),
        "town": pd.Categorical(["Köln", "York", None, "a;b", "York"] * 6),
        "sold": [*pd.date_range("2024-01-01", periods=29, freq="31h"), None],
        "garden": [True, False] * 15,
        "price": RNG.normal(100, 9, 30).round(2),
    }
)
CSV = FRAME.to_csv(index=False).encode()
LINES = FRAME.to_json(orient="records", lines=True, date_format="iso").encode()


def written(write):
    write(file := io.BytesIO())
    return file.getvalue()


def zipped(members):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, contents in members.items():
            archive.writestr(name, contents)
    return file.getvalue()


FILES = {
    "t.parquet": lambda: written(FRAME.to_parquet),
    "t.feather": lambda: written(FRAME.to_feather),
    "t.xlsx": lambda: written(lambda file: FRAME.to_excel(file, index=False, startrow=2)),
    "t.ndjson": lambda: LINES,
    "t.json": lambda: FRAME.to_json(orient="records", date_format="iso", indent=1).encode(),
    "T.JSONL.GZ": lambda: gzip.compress(LINES),
    "t.csv.bz2": lambda: bz2.compress(CSV),
    "t.csv.xz": lambda: lzma.compress(CSV),
    "t.csv.zst": lambda: pa.compress(CSV, "zstd", asbytes=True),
    "t.zip": lambda: zipped({"in/t.csv": CSV, "__MACOSX/in/._t.csv": b"\0"}),
}


def rows_of(data):
    train, _, _, encoder = load(data, target="price", encoding="features", test_fraction=0)
    return everything(train), encoder.features


def saved(folder, name, contents):
    (folder / name).write_bytes(contents)
    return folder / name


@pytest.fixture
def expected(tmp_path):
    return rows_of(saved(tmp_path, "clean.csv", CSV))


@pytest.mark.parametrize("name", FILES)
def test_each_format_equals_the_csv_file(tmp_path, expected, name):
    with warnings.catch_warnings(action="error", category=DataWarning):
        np.testing.assert_equal(rows_of(saved(tmp_path, name, FILES[name]())), expected)


def test_pandas_polars_and_arrow_tables_equal_the_csv_file(expected):
    arrow = pa.Table.from_pandas(FRAME)
    polars = pl.from_arrow(arrow)
    zoned = FRAME.assign(sold=FRAME["sold"].dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo"))
    batch = arrow.to_batches()[0]
    for table in (FRAME, zoned, pa.table(zoned), arrow, batch, polars, polars.lazy()):
        np.testing.assert_equal(rows_of(table), expected)


def test_standard_input_and_a_pipe_equal_the_csv_file(monkeypatch, expected):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(gzip.compress(CSV))))
    np.testing.assert_equal(rows_of("-"), expected)
    reading, writing = os.pipe()
    with open(reading, "rb"):
        with open(writing, "wb") as pipe:
            pipe.write(CSV)
        np.testing.assert_equal(rows_of(f"/dev/fd/{reading}"), expected)


def test_another_format_on_standard_input_is_told_what_it_was_read_as(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(FILES["t.parquet"]())))
    with pytest.raises(DataError, match="a pipe, is read as CSV"):
        rows_of("-")


@pytest.mark.parametrize("form", [dict, pd.DataFrame, pl.DataFrame, pa.table])
def test_durations_are_seconds_and_bytes_are_text(form):
    table = {"wait": [90, None, 30.5, 7], "town": ["Köln", "York"] * 2, "price": [0.5, 1, 2, 3]}
    typed = {
        "wait": [seconds and timedelta(seconds=seconds) for seconds in table["wait"]],
        "town": [town.encode() for town in table["town"]],
    }
    encoder = load(table, target="price", encoding="features", test_fraction=0).encoder
    np.testing.assert_equal(*(everything(encoder.encode(x).dataset) for x in (form(typed), table)))


def test_a_column_of_uneven_lists_is_refused():
    with pytest.raises(DataError, match="column 'tags' is not flat"):
        rows_of({"tags": [[1], [1, 2]], "price": [1, 2]})


def test_long_identifiers_among_gaps_are_kept_exactly(tmp_path):
    encoder = load({"x": [1.5, 2, 4], "y": [0.5, 1, 3]}, target="y", test_fraction=0).encoder
    table = {"x": [1, 2], "id": [2**60 + 1, None]}
    lines = saved(tmp_path, "t.jsonl", b'{"x": 1, "id": %d}\n{"x": 2}' % (2**60 + 1))
    for rows in (pa.table(table), pl.DataFrame(table), lines):
        assert encoder.encode(rows, ("id",)).columns == {"id": [str(2**60 + 1), ""]}


def test_the_fields_of_inner_json_objects_are_columns(tmp_path):
    lines = "".join(f'{{"home": {{"size": {n}}}, "price": {n}.5}}\n' for n in (1, 2, 4))
    assert rows_of(saved(tmp_path, "t.jsonl", lines.encode()))[1][0].name == "home.size"


def test_the_sheet_with_the_columns_is_read_and_its_equals_are_pointed_out(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["About this workbook"])
    for title in ("May", "June"):
        sheet = book.create_sheet(title)
        for row in [title, "price"], [1, 0.5], [2, 1.5], [4, 2.5]:
            sheet.append(row)
    with pytest.warns(DataWarning, match="'May' is read, and not 'June'"):
        assert rows_of(saved(tmp_path, "t.xlsx", written(book.save)))[1][0].name == "May"


@pytest.mark.parametrize(
    ("name", "contents", "words"),
    [
        ("t.parquet", CSV, "not a Parquet file"),
        ("t.xlsx", CSV, "not an xlsx workbook"),
        ("t.csv.xz", lzma.compress(CSV)[:99], "truncated"),
        ("t.zip", zipped({"a.csv": CSV, "b.csv": CSV}), "'a.csv', 'b.csv', not one table"),
        ("t.jsonl", LINES[:-9], "line 30: is not a whole JSON record"),
        ("t.jsonl", b'{"price": 1}\n3\n', "line 2: '3' is not a JSON object"),
        ("t.xls", CSV, ".xls files are not read"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_refused_by_name_and_cause(tmp_path, name, contents, words):
    with pytest.raises(DataError, match=f"{name}.*{words}"):
        rows_of(saved(tmp_path, name, contents))


@pytest.mark.parametrize(("name", "library"), [("t.parquet", "pyarrow"), ("t.xlsx", "openpyxl")])
def test_a_missing_library_is_named_with_its_extra(tmp_path, monkeypatch, name, library):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(DataError, match=rf"needs {library}: pip install 'rabbet\[data\]'"):
        rows_of(saved(tmp_path, name, b""))


@pytest.mark.parametrize("count", [10, pytest.param(600, marks=pytest.mark.full)])
@pytest.mark.parametrize("name", FILES)
def test_each_damaged_file_ends_in_finite_rows_or_a_clear_error(tmp_path, name, count):
    refused = 0
    for contents in mutants(FILES[name](), count):
        with warnings.catch_warnings(action="error"):
            warnings.simplefilter("ignore", DataWarning)
            try:
                (inputs, targets), _ = rows_of(saved(tmp_path, name, contents))
            except DataError as error:
                assert str(error).startswith(str(tmp_path)) and "\n" not in str(error)
                refused += 1
            else:
                assert np.isfinite(inputs).all() and np.isfinite(targets).all()
    assert refused
