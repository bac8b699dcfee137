"""A lone row's own path must give what the path of whole tables gives."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest

from rabbet import data
from rabbet.data.records import lone_record, with_gaps

USUAL = {
    "size": 3.5,
    "age": 7,
    "town": "York",
    "code": 2,
    "day": "25/03/2024",
    "says": "a good cat",
}
ODD = [None, "", " NA ", "-", np.nan, np.inf, 1e9, 2, 2.0, "2", "1,5", 1.5, "1.234", True, 10**30]
ODD += [
    np.float32(0.5),
    " york.",
    "Oslo",
    "03/25/2024",
    "01/02/2024 10:30",
    "2024-02-30",
    "2024-03",
]


def encoder_for(encoding, **options):
    rng, days = np.random.default_rng(0), pd.date_range("2023-01-01", periods=90, freq="125h")
    words = ["a", "good", "bad", "cat", "dog", "of", "mine"]
    table = {
        "size": rng.normal(3, 1, 90),
        "age": [None, *range(8)] * 10,
        "town": ["York", "Köln", ""] * 30,
        "code": [1, 2, 3] * 30,
        "day": [*days.strftime("%d/%m/%Y %H:%M")[:85], *[""] * 5],
        "says": [" ".join(rng.choice(words, 4)) for _ in range(90)],
        "y": rng.normal(size=90),
    }
    with warnings.catch_warnings(action="ignore"):
        return data.load(
            table, target="y", categorical="code", encoding=encoding, **options
        ).encoder


def outcome(encoder, rows, keep=()):
    with warnings.catch_warnings(record=True, action="always") as notes:
        try:
            inputs = encoder.encode(rows, keep).dataset.take([0])[0].tolist()
        except data.DataError as error:
            return str(error)
    return inputs, [str(note.message) for note in notes]


@pytest.mark.parametrize(
    ("encoding", "missing"), [("features", None), ("one-hot", None), ("features", ["oslo", "1.5"])]
)
def test_a_lone_row_gets_the_inputs_notes_and_errors_of_a_table(encoding, missing):
    encoder = encoder_for(encoding, missing=missing)
    assert encoder._inputs.encode_record(with_gaps(lone_record(USUAL), missing)) is not None
    for name in USUAL:
        for cell in ODD:
            row = USUAL | {name: cell}
            # A column to keep sends the row the way of whole tables.
            assert outcome(encoder, row) == outcome(encoder, row, keep=("size",)), row
    expected = outcome(encoder, USUAL, keep=("size",))
    lists = {name: [cell] for name, cell in USUAL.items()}
    for rows in ([USUAL], lists, pd.DataFrame(lists), pl.DataFrame(lists)):
        assert lone_record(rows) == USUAL
        assert outcome(encoder, rows) == expected
