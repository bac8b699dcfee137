import warnings

import numpy as np
import pandas as pd
import pytest
from support.samples import as_csv, everything, table_rows, write_table

from rabbet.data import DataError, DataWarning, Encoder, load

ROWS = table_rows()
COMMAS = [[cell.replace(".", ",") for cell in row] for row in ROWS]
CLEAN = as_csv(ROWS)
SAVED = {
    "semicolons and decimal commas": as_csv(COMMAS, ";").encode(),
    "quoted decimal commas": as_csv([[f'"{cell}"' for cell in row] for row in COMMAS]).encode(),
    "tabs": as_csv(ROWS, "\t").encode(),
    "a BOM": CLEAN.encode("utf-8-sig"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "UTF-16": as_csv(ROWS, "\t", "\r\n").encode("utf-16"),
    "UTF-16 with no BOM": CLEAN.encode("utf-16-be"),
    "CRLF": as_csv(ROWS, newline="\r\n").encode(),
    "CR": as_csv(ROWS, newline="\r").encode(),
    "a title": ("Houses, as sold in 2020\n\n" + CLEAN).encode(),
    "a padded title": as_csv([["Houses", "", "", "", ""], *ROWS]).encode(),
    "empty rows": as_csv([*ROWS[:9], [""], [""] * 5, *ROWS[9:], [""]]).encode(),
    "spaces": as_csv(ROWS, ", ").encode(),
    "trailing delimiters": as_csv([[*row, ""] for row in ROWS]).encode(),
    "a repeated header": as_csv([*ROWS[:50], ROWS[0], *ROWS[50:]]).encode(),
    "capitals": as_csv([[name.upper() for name in ROWS[0]], *ROWS[1:]]).encode(),
    "NA for gaps": as_csv([[cell or "NA" for cell in row] for row in ROWS]).encode(),
}


def loaded(tmp_path, contents, **options):
    path = tmp_path / "table.csv"
    path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return load(path, **{"target": "kind"} | options)


@pytest.mark.parametrize("way", SAVED)
def test_a_table_as_people_save_it_equals_the_clean_one(tmp_path, way):
    clean, saved = loaded(tmp_path, CLEAN), loaded(tmp_path, SAVED[way])
    assert saved.encoder.classes == clean.encoder.classes == ("big", "small")
    for part in ("train", "test"):
        np.testing.assert_equal(everything(getattr(saved, part)), everything(getattr(clean, part)))


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        ("", "empty"),
        ("size,kind\n", "no rows"),
        ("size,size,kind\n1,2,a\n", "2 columns are named 'size'"),
        (CLEAN + "1,York,2,big,3,4\n", "line 122: has 6 cells"),
        (CLEAN + "1,York\n", "line 122: has 2 cells"),
        (CLEAN + '1,"York,2,big,3\n', "line 122: a quotation mark"),
        (CLEAN + "12o.5,York,2,big,3\n", "line 122, column 'size': '12o.5' is not a finite number"),
        (CLEAN + "inf,York,2,big,3\n", "line 122, column 'size'"),
        (CLEAN.replace("kind", "kinds"), "Did you mean 'kinds'"),
        (CLEAN.encode() + "1,Köln,2,big,3\n".encode("cp1252"), "line 122.*mixes encodings"),
        (bytes(range(256)), "binary"),
        ("size;kind\n" + "1.234;a\n2.345;b\n" * 5, "line 2.*decimals or thousands"),
        ("size;kind\n" + "1,5;a\n2,5;b\n" * 5 + "3.5;a\n" * 4, "line 12.*'3.5' is not a finite"),
        ("size,kind\n" + "1,a\n" * 9, "only the class 'a'"),
    ],
    ids=lambda value: value[-24:] if isinstance(value, str) else "bytes",
)
def test_a_broken_table_is_refused_by_file_line_and_cause(tmp_path, contents, words):
    with pytest.raises(DataError, match=rf"table\.csv.*{words}"):
        loaded(tmp_path, contents)


def test_the_decimal_option_settles_an_ambiguous_table(tmp_path):
    text = "kind;size\n" + "".join(f"a;{n}.250\n" for n in range(1, 40))
    for mark, first in ((".", 1.25), (",", 1250)):
        splits = loaded(tmp_path, text, target="size", decimal=mark)
        targets = np.concatenate([splits.train.targets, splits.test.targets])
        assert splits.encoder.decode(targets).min() == pytest.approx(first, rel=1e-5)


def test_scaling_and_codes_come_from_the_training_rows_alone():
    train = {"x": [1.0, 2, 4, 9], "town": list("abab"), "y": list("ppqq")}
    test = {"y": ["p", "q"], "TOWN": ["b", "new"], "x": [1000.0, 4.0]}
    with pytest.warns(DataWarning, match="1 row with an unseen category"):
        splits = load(train, target="y", test_data=test)
    scaled = (1000 - 4) / np.std([1, 2, 4, 9])
    np.testing.assert_allclose(everything(splits.test)[0], [[scaled, 0, 1], [0, 0, 0]], rtol=1e-6)


def test_scaling_is_done_in_float64_before_narrowing():
    offsets = np.arange(40) * 0.25
    table = {"time": 1.7e12 + offsets, "y": 1e10 + offsets}
    splits = load(table, target="y", test_data=table)
    inputs, targets = everything(splits.train)
    np.testing.assert_allclose(inputs[:, 0], (offsets - offsets.mean()) / offsets.std(), atol=1e-6)
    np.testing.assert_allclose(splits.encoder.decode(targets) - 1e10, offsets, atol=1e-5)


def test_a_gap_becomes_the_mean_and_is_flagged():
    table = {"x": [1.0, None, 3.0, 2.0], "y": list("abab")}
    inputs, _ = everything(load(table, target="y", test_data=table).train)
    assert inputs[1].tolist() == [0, 1] and inputs[0, 1] == 0


def test_rows_with_no_target_are_skipped_and_counted(tmp_path):
    with pytest.warns(DataWarning, match="skipped 2 rows with no 'kind'"):
        splits = loaded(tmp_path, CLEAN + "1,York,2,,3\n2,York,2,NA,3\n")
    assert len(splits.train) + len(splits.test) == 120


def test_ignore_and_categorical_choose_the_columns(tmp_path):
    assert loaded(tmp_path, CLEAN).encoder.shape == (1 + 3 + 2 + 1,)
    assert loaded(tmp_path, CLEAN, ignore=["Price,age"]).encoder.shape == (1 + 3,)
    table = {"floor": [1, 2, 3, 1, 2, 3], "y": [0.5, 1, 2, 3, 4, 5]}
    assert load(table, target="y", test_data=table, categorical="floor").encoder.shape == (3,)


def test_the_task_is_told_from_the_target_unless_given(tmp_path):
    assert loaded(tmp_path, CLEAN, target="price").encoder.classes is None
    table = {"x": np.arange(30.0) ** 2, "stars": np.arange(30) % 3}
    assert load(table, target="stars").encoder.classes == (0, 1, 2)
    assert load(table, target="stars", task="regression").encoder.classes is None


def test_a_column_of_names_is_left_out_with_a_note():
    table = {"name": [f"n{n}" for n in range(50)], "x": np.arange(50.0) ** 2, "y": ["a", "b"] * 25}
    with pytest.warns(DataWarning, match="'name' is left out"):
        assert load(table, target="y").encoder.shape == (1,)


def test_a_stored_encoder_treats_a_file_a_frame_a_dict_and_an_array_alike(tmp_path):
    path = write_table(tmp_path / "table.csv")
    encoder = Encoder.from_json(load(path, target="kind").encoder.to_json())
    frame = pd.read_csv(path)
    forms = [
        frame[frame.columns[::-1]],
        frame.convert_dtypes(),
        frame.to_dict("list"),
        frame.to_dict("records"),
        frame.to_records(),
        frame.drop(columns="kind").to_numpy(),
    ]
    expected = everything(encoder.encode(path).dataset)[0]
    with warnings.catch_warnings(action="error"):
        for form in forms:
            np.testing.assert_array_equal(everything(encoder.encode(form).dataset)[0], expected)
    np.testing.assert_array_equal(
        everything(encoder.encode(frame.iloc[0]).dataset)[0], expected[:1]
    )
    with pytest.raises(DataError, match="two columns are named 'size'"):
        encoder.encode(pd.concat([frame, frame["size"]], axis=1))


def test_dates_that_pandas_has_parsed_are_the_categories_that_the_file_had(tmp_path):
    encoder = loaded(tmp_path, "day,kind\n" + "2024-05-01,a\n2024-05-02,b\n,a\n" * 5).encoder
    frame = pd.read_csv(tmp_path / "table.csv", parse_dates=["day"])[:3]
    for form in (frame, frame.to_dict("list"), frame["day"].to_numpy()):
        np.testing.assert_array_equal(
            everything(encoder.encode(form).dataset)[0], np.eye(3)[[1, 2, 0]]
        )


def test_an_encoder_of_a_later_format_asks_for_an_upgrade():
    with pytest.raises(DataError, match="Upgrade Rabbet"):
        Encoder.from_json('{"format": 3}')


def test_labels_that_differ_only_in_letter_case_are_pointed_out(tmp_path):
    with pytest.warns(DataWarning, match="both 'Big', 'big'"):
        loaded(tmp_path, CLEAN.replace("big", "Big", 9))


@pytest.mark.parametrize("unit", [1e-300, 1e-170, 1e170, 1e300])
def test_numbers_whose_squares_do_not_fit_float64_are_scaled_like_any_others(unit):
    values = np.random.default_rng(0).normal(3, 1, 40)
    table = {"x": values * unit, "y": values * unit}
    inputs, targets = everything(load(table, target="y", test_data=table).train)
    for scaled in (inputs, targets):
        np.testing.assert_allclose(scaled[:, 0], (values - values.mean()) / values.std(), atol=1e-6)


@pytest.mark.parametrize("target", ["3", "yes"])
def test_a_target_that_is_only_a_value_does_not_make_its_row_the_header(tmp_path, target):
    rows = "".join(f"{n},{n}.5,{['no', 'yes'][n % 2]}\n" for n in range(30))
    with pytest.raises(DataError, match=f"no column '{target}'.*'size', 'kind'"):
        loaded(tmp_path, "id,size,kind\n" + rows, target=target)


def test_labels_keep_their_leading_zeros(tmp_path):
    text = "size,kind\n" + "1,007\n2,010\n" * 9
    assert loaded(tmp_path, text).encoder.classes == ("007", "010")


def test_a_slip_among_a_few_distinct_numbers_is_pointed_out(tmp_path):
    text = "rooms,kind\n" + "1,a\n2,b\n3,a\n" * 9 + "tw0,b\n"
    with pytest.warns(DataWarning, match="line 29, column 'rooms': 'tw0' is text among numbers"):
        loaded(tmp_path, text, test_data=tmp_path / "table.csv")
