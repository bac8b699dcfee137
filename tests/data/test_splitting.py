import numpy as np
import pandas as pd
import pytest

from rabbet.data import DataError, DataWarning, load
from rabbet.data.order import folds

ROWS = np.random.default_rng(0).permutation(200)
DAYS = pd.Timestamp("2024-01-01") + pd.to_timedelta(ROWS // 4, "D")
TABLE = {
    "day": DAYS.strftime("%d.%m.%Y"),
    "week": ROWS // 4,
    "patient": [f"p{row % 25}" for row in ROWS],
    "row": ROWS + 0.5,
}


def parts(**options):
    """The values of ROWS in the training, validation and test rows, and in a further split."""
    *sets, encoder = load(
        TABLE, target="row", encoding="features", validation_fraction=0.25, **options
    )
    sets += sets[0].split(0.5)
    return [np.floor(encoder.decode(each.targets)).astype(int) for each in sets], encoder


@pytest.mark.parametrize("column", ["day", "week"])
def test_a_split_by_time_holds_out_the_latest_rows(column):
    found, _ = parts(split_time=column)
    expected = [(0, 120), (120, 160), (160, 200), (0, 60), (60, 120)]
    assert list(map(sorted, found)) == [list(range(*ends)) for ends in expected]


def test_a_split_by_time_never_parts_rows_of_one_time():
    assert len(parts(split_time="day", test_fraction=0.215)[0][2]) == 44


def test_a_split_by_group_keeps_each_group_on_one_side_and_out_of_the_inputs():
    found, encoder = parts(split_group="patient")
    _, validation, test, first, second = (set(rows % 25) for rows in found)
    assert sorted([*validation, *test, *first, *second]) == list(range(25))
    assert list(map(len, found[:3])) == [120, 40, 40]
    assert "patient" not in {feature.column for feature in encoder.features}
    assert set(parts(split_group="patient", seed=1)[0][2] % 25) != test


def test_folds_are_of_whole_groups_and_of_one_size():
    numbers = folds(ROWS % 25, 5, seed=0)
    assert np.bincount(numbers).tolist() == [40] * 5
    assert len(set(zip(ROWS % 25, numbers))) == 25


def test_a_test_fraction_of_zero_leaves_every_row_for_training():
    train, validation, test, _ = load(TABLE, target="row", test_fraction=0)
    assert (len(train), validation, len(test)) == (200, None, 0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"split_time": "patient"}, "row 0, column 'patient'.*neither a date nor a number"),
        ({"split_group": "one"}, "too few groups"),
        ({"split_group": "week,patient"}, "--split-group takes one column"),
        ({"split_group": "patient", "split_time": "day"}, "not both"),
    ],
)
def test_a_split_that_cannot_be_made_is_refused(options, words):
    with pytest.raises(DataError, match=words):
        load(TABLE | {"one": [1] * 200}, target="row", **options)


def test_a_split_that_is_far_from_its_fraction_gets_a_note():
    with pytest.warns(DataWarning, match="95% of the rows are held out, not 20%"):
        load(
            TABLE | {"week": (ROWS >= 10) * 1},
            target="row",
            ignore="day,patient",
            split_time="week",
        )
