import warnings
from datetime import UTC, datetime, timedelta, timezone

import numpy as np
import pandas as pd
import pytest
from support.samples import everything

from rabbet.data import DataError, DataWarning, load
from rabbet.data.dates import looks_like_dates, read_times
from rabbet.data.table import Table

MOMENTS = [datetime(1999, 12, 25) + timedelta(seconds=1_234_567 * n) for n in range(60)]
EXACT, MINUTE, DAY = 1, 60, 86_400


def seconds_of(cells):
    return read_times(Table.of_columns([("day", cells)], "the table"), "day").seconds


def loaded(days, **options):
    table = {"day": days, "y": np.arange(len(days)) + 0.5}
    return load(table, target="y", encoding="features", test_fraction=0, **options)


def inputs_of(encoder, days, **options):
    return everything(encoder.encode({"day": days}, **options).dataset)[0]


@pytest.mark.parametrize(
    ("form", "step"),
    [
        *((form, DAY) for form in ("%Y-%m-%d", "%Y/%m/%d", "%Y%m%d", "%Y%m%d.0", "%Y年%m月%d日")),
        *((form, DAY) for form in ("%d.%m.%Y", "%d.%m.%y", "%m/%d/%y", "%d/%m/%Y", "%m-%d-%Y")),
        *(
            (form, DAY)
            for form in ("%d %b %Y", "%d-%b-%y", "%d%b%Y", "%A, %B %d, %Y", "%dth %B %Y")
        ),
        ("%Y-%m-%dT%H:%M:%S.000Z", EXACT),
        ("%Y-%m-%d %H:%M:%S UTC", EXACT),
        ("%Y-%m-%d %I:%M %p", MINUTE),
        ("%m/%d/%Y %I:%M:%S %p", EXACT),
        ("%d.%m.%Y, %H:%M", MINUTE),
        ("%b %d, %Y at %I:%M%p", MINUTE),
        ("%a, %d %b %Y %H:%M:%S GMT", EXACT),
        *((form, EXACT) for form in ("%a %b %e %H:%M:%S %Y", "%a %b %d %H:%M:%S EST %Y")),
        *((form, EXACT) for form in ("%d/%b/%Y:%H:%M:%S +0000", "%d%b%Y:%H:%M:%S")),
        ("%-d.%-m.%y", DAY),
    ],
)
def test_each_usual_spelling_gives_the_moment_that_was_written(form, step):
    cells = [moment.strftime(form) for moment in MOMENTS]
    assert looks_like_dates(np.array(cells, "T"))
    expected = [moment.replace(tzinfo=UTC).timestamp() // step * step for moment in MOMENTS]
    assert seconds_of(cells).tolist() == expected


@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M:%S%z", "%d %b %Y %H:%M:%S %z"])
def test_a_time_with_an_offset_is_taken_to_utc(form):
    moments = [each.replace(tzinfo=timezone(-timedelta(hours=3.5))) for each in MOMENTS]
    cells = [moment.strftime(form) for moment in moments]
    assert seconds_of(cells).tolist() == [moment.timestamp() for moment in moments]


def test_months_and_times_of_day_stand_alone():
    assert seconds_of(["1970-02", "Feb 1970", "02/1970"]).tolist() == [31 * DAY] * 3
    assert seconds_of(["0:30", "12:30 am", "12:00:01 PM"]).tolist() == [1800, 1800, DAY / 2 + 1]


@pytest.mark.parametrize(
    "cell",
    ["1.2.10", "2024", "12345678", "10-20", "3/4", "May", "31/02/2024", "25:61", "1:2", "é:é"],
)
def test_versions_ranges_and_numbers_are_not_dates(cell):
    assert not looks_like_dates(np.array([cell], "T"))


def test_dates_stay_dates_among_any_number_of_one_word():
    with pytest.warns(DataWarning, match="'unknown' is not a date.*60 such cells"):
        encoder = loaded([*map(str, MOMENTS), *["unknown"] * 60]).encoder
    assert {"day: trend", "day: missing"} <= {feature.name for feature in encoder.features}


@pytest.mark.parametrize(
    ("cell", "remark"), [("31/12/9999", "--missing"), ("15/06/55", "taken to be in 2055")]
)
def test_a_date_that_is_unlikely_to_be_meant_gets_a_note(cell, remark):
    with pytest.warns(DataWarning, match=f"row 60.*{cell}.*{remark}"):
        loaded([*(moment.strftime("%d/%m/%y") for moment in MOMENTS), cell])


def test_the_calendar_parts_are_those_of_pandas():
    splits = loaded(list(map(str, MOMENTS)))
    names = [feature.name.removeprefix("day: ") for feature in splits.encoder.features]
    inputs, index = dict(zip(names, everything(splits.train)[0].T)), pd.DatetimeIndex(MOMENTS)
    np.testing.assert_array_equal(inputs["weekday"], index.day_of_week + 1)
    hours = (index - index.normalize()) / pd.Timedelta(hours=1)
    np.testing.assert_allclose(inputs["sine of day"], np.sin(hours * np.pi / 12), atol=1e-6)
    year = index.day_of_year * 2 * np.pi / 365.25
    np.testing.assert_allclose(inputs["cosine of year"], np.cos(year), atol=0.04)
    for name, part in ("day of month", index.day), ("time of day", hours), ("trend", range(60)):
        assert np.corrcoef(inputs[name], part)[0, 1] > 1 - 1e-9


def test_a_cycle_that_training_does_not_go_round_is_no_input():
    days = pd.date_range("2024-01-01", periods=30)
    assert [each.name for each in loaded(days).encoder.features] == ["day: trend", "day: weekday"]


def test_the_interval_between_two_columns_of_dates_keeps_its_seconds():
    lengths = np.random.default_rng(0).integers(60, 900, len(MOMENTS))
    ends = [start + timedelta(seconds=int(length)) for start, length in zip(MOMENTS, lengths)]
    table = {"from": MOMENTS, "to": ends, "y": lengths + 0.5}
    train, _, _, encoder = load(table, target="y", encoding="features", test_fraction=0)
    place = [feature.name for feature in encoder.features].index("to: since from")
    assert np.corrcoef(everything(train)[0][:, place], lengths)[0, 1] > 1 - 1e-9


def test_dates_that_prove_no_order_stay_text_until_the_option_settles_it():
    days = [f"0{day}/0{month}/2024" for month in (1, 2, 3) for day in (4, 5, 6)]
    with pytest.warns(DataWarning, match="'04/01/2024'.*--date-order dmy or --date-order mdy"):
        assert [feature.kind for feature in loaded(days).encoder.features] == ["category"]
    for order in ("dmy", "mdy"):
        iso = pd.to_datetime(days, dayfirst=order == "dmy")
        settled = loaded(days, date_order=order)
        np.testing.assert_equal(everything(settled.train), everything(loaded(iso).train))


def test_dates_in_both_orders_are_never_guessed():
    with pytest.warns(DataWarning, match="'01/13/2024' and '13/01/2024'.*different orders"):
        splits = loaded(["13/01/2024", "01/13/2024"] * 3, date_order="dmy")
    assert splits.encoder.features[0].kind == "category"


def test_new_rows_may_spell_their_dates_in_another_way():
    encoder = loaded(pd.date_range("2024-01-01", periods=150).astype(str)).encoder
    expected = inputs_of(encoder, ["2024-03-02", "2024-05-14"])
    with warnings.catch_warnings(action="error"):
        np.testing.assert_equal(inputs_of(encoder, ["02.03.2024", "14.05.2024"]), expected)
        np.testing.assert_equal(inputs_of(encoder, ["02.03.2024"], date_order="dmy"), expected[:1])
    with pytest.raises(DataError, match=r"row 0, column 'day'.*--date-order"):
        inputs_of(encoder, ["02.03.2024"])


def test_one_new_row_is_read_in_the_order_of_training_if_it_is_spelt_alike():
    encoder = loaded(pd.date_range("2024-01-01", periods=150).strftime("%m/%d/%Y")).encoder
    np.testing.assert_equal(inputs_of(encoder, ["3/2/2024"]), inputs_of(encoder, ["2024-03-02"]))
    with pytest.raises(DataError, match="--date-order"):
        inputs_of(encoder, ["03.02.2024"])
    with pytest.warns(DataWarning, match="order dmy, though training had mdy"):
        inputs_of(encoder, ["25/03/2024"])


def test_a_cell_that_is_no_date_is_a_gap_only_if_training_had_such_cells():
    days = list(map(str, MOMENTS))
    with pytest.raises(DataError, match="row 0, column 'day': 'soon' is not a date"):
        inputs_of(loaded(days).encoder, ["soon"])
    with pytest.warns(DataWarning, match="row 60.*'0000-00-00' is not a date"):
        splits = loaded([*days, "0000-00-00"])
    last = dict(zip(splits.encoder.features, everything(splits.train)[0][-1]))
    assert {feature.name: x for feature, x in last.items() if x} == {"day: missing": 1}
