import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.preprocessing import RobustScaler
from support.mutation import mutants
from support.samples import everything

from rabbet.data import DataError, DataWarning, Encoder, Feature, features, load

STORED = Path(__file__).parents[1] / "fixtures" / "encoder-v2.json"
WORDS = ["box", "cable", "cord", "fast", "item", "late", "lid", "parcel", "price", "seller", "week"]


def loaded(table, **options):
    count = len(next(iter(table.values())))
    table = {"y": np.arange(count) % 7 + 0.5} | table
    return load(table, **{"target": "y", "encoding": "features", "test_fraction": 0} | options)


def inputs_of(encoder, rows):
    return everything(encoder.encode(rows).dataset)[0]


def reviews(count):
    rng = np.random.default_rng(0)
    return [f"{', '.join(rng.choice(WORDS, 5)).capitalize()}!" for _ in range(count)]


def mixed_table():
    return {
        "review": reviews(40),
        "town": ["York", "Köln", "", "York"] * 10,
        "day": pd.date_range("2024-01-01", periods=40).strftime("%d/%m/%Y").tolist(),
        "area": [np.nan, *np.arange(39.0) ** 2],
    }


def test_each_input_says_its_kind_and_its_column():
    encoder = loaded(mixed_table()).encoder
    assert encoder.features[:6] == (
        Feature("area", "area", "number"),
        Feature("day: trend", "day", "trend"),
        Feature("area: missing", "area", "plain"),
        Feature("town", "town", "category", 4),
        Feature("day: weekday", "day", "category", 8),
        Feature("review: box", "review", "word"),
    )
    assert encoder.shape == (5 + len(WORDS),) and encoder.target_names == ("y",)
    assert loaded({"x": [1, 2, 4]}, encoding="one-hot").encoder.features is None


@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (1.7e12, 1), (0, 1e-300), (0, 1e300)])
def test_numbers_are_scaled_by_their_quartiles_in_float64(offset, unit):
    values = np.exp(np.random.default_rng(0).normal(size=(50, 1))).round(2)
    inputs, _ = everything(loaded({"x": offset + unit * values[:, 0]}).train)
    np.testing.assert_allclose(inputs, RobustScaler().fit_transform(values), atol=1e-3)


def test_a_mostly_constant_number_is_scaled_by_its_range_and_a_constant_is_no_input():
    splits = loaded({"gain": [0] * 9 + [5000], "one": [1] * 10, "same": ["a"] * 10})
    assert everything(splits.train)[0].tolist() == [[0]] * 9 + [[2]]


def test_a_gap_is_the_median_and_is_flagged_or_else_noted():
    encoder = loaded({"a": [1, None, 2, 9], "b": [1, 2, 3, 5]}).encoder
    with pytest.warns(DataWarning, match="'b' has 1 gap and had none") as notes:
        assert inputs_of(encoder, {"a": None, "b": "NA"}).tolist() == [[0, 0, 1]]
    assert len(notes) == 1


@pytest.mark.parametrize("encoding", ["features", "one-hot"])
def test_inputs_far_outside_those_of_training_are_pointed_out(encoding):
    encoder = loaded({"size": np.linspace(-3, 3, 50)}, encoding=encoding).encoder
    with warnings.catch_warnings(action="error"):
        encoder.encode({"size": [-5, 5]})
    with pytest.warns(DataWarning, match=r"row 1, column 'size': '500.0' lies far.*2 such rows"):
        encoder.encode({"size": [0.5, 500, -300]})


def test_thousands_of_categories_keep_their_codes_and_rare_ones_share_the_reserved_one():
    shops = [f"s{n:04}" for n in range(3000)]
    with warnings.catch_warnings(action="error"):
        splits = loaded({"shop": [*shops, *shops, "", "NA", "once"]})
    assert splits.encoder.features[0].size == 3002
    assert everything(splits.train)[0][-3003:, 0].tolist() == [*range(2, 3002), 1, 1, 0]
    with pytest.warns(DataWarning, match="1 row with an unseen or rare category"):
        assert inputs_of(splits.encoder, {"shop": ["new", "S0000"]}).tolist() == [[0], [2]]


def test_a_category_that_is_typed_a_little_differently_keeps_its_code():
    encoder = loaded({"town": ["East", "North Bay"] * 3}).encoder
    towns = ["North\xa0Bay", "north  bay", "North Bay.", "Ｅａｓｔ"]
    assert inputs_of(encoder, {"town": towns})[:, 0].tolist() == [2, 2, 2, 1]


def test_a_mostly_empty_column_of_codes_tells_whether_it_is_filled():
    vouchers = [f"k{n}" if n % 8 == 0 else "" for n in range(400)]
    with pytest.warns(DataWarning, match="'voucher' tells only whether it is empty"):
        splits = loaded({"voucher": vouchers})
    assert everything(splits.train)[0][:, 0].tolist() == [not code for code in vouchers]
    with warnings.catch_warnings(action="error"):
        assert inputs_of(splits.encoder, {"voucher": ["new", ""]}).tolist() == [[0], [1]]


@pytest.mark.parametrize("most_dense", [1 << 25, 0])
def test_free_text_is_the_bag_of_words_of_scikit_learn(monkeypatch, most_dense):
    monkeypatch.setattr(features, "MOST_DENSE_VALUES", most_dense)
    texts = [*reviews(60), "", "Unheard of", *reviews(3)]
    expected = TfidfVectorizer(binary=True, use_idf=False, min_df=2).fit_transform(texts).toarray()
    train = loaded({"review": texts}).train
    assert train._in_memory == bool(most_dense)
    np.testing.assert_allclose(train.take([64, 3, 60, 61])[0], expected[[64, 3, 60, 61]], rtol=1e-6)
    np.testing.assert_allclose(everything(train)[0], expected, rtol=1e-6)


def test_words_are_found_in_any_script_and_in_any_column_that_is_named():
    texts = ["很好 ÉTÉ, किताब", "好。été—किताब"]
    names = [feature.name for feature in loaded({"t": texts}, text="t").encoder.features]
    assert names == ["t: été", "t: किताब", "t: 好"]


def test_a_numbered_identifier_is_left_out_and_any_other_rising_column_is_pointed_out():
    rng = np.random.default_rng(0)
    rising, noise = 10_000 + np.cumsum(rng.integers(1, 9, 50)), rng.normal(size=50)
    for name in ("customer_id", "CustomerID", "Invoice No."):
        with pytest.warns(DataWarning, match="left out, as it looks like an identifier"):
            assert loaded({name: rising, "noise": noise}).encoder.shape == (1,)
    with pytest.warns(DataWarning, match="'paid' follows the order of the rows.*--ignore"):
        assert loaded({"paid": rising, "shop_id": rising % 3}).encoder.shape == (2,)


def test_one_row_in_any_form_is_encoded_as_it_is_among_others():
    frame = pd.DataFrame(mixed_table())
    splits = loaded(mixed_table())
    encoder = pickle.loads(pickle.dumps(splits.encoder))
    for row, expected in enumerate(everything(splits.train)[0][:4]):
        record = frame.iloc[row].to_dict()
        texts = {name: [str(cell)] for name, cell in record.items()}
        for form in (record, [record], texts, frame[row : row + 1], frame.to_numpy()[row]):
            np.testing.assert_array_equal(inputs_of(encoder, form), [expected])


def test_a_stored_encoder_of_the_second_format_keeps_its_meaning():
    encoder = Encoder.from_json(STORED.read_bytes())
    row = {"review": "Late, late box", "town": "York", "day": "03/02/2024", "area": "-999"}
    expected = [0, (33 - 19.5) / 19.5, 1, 3, 6, 0.5**0.5, 0, 0, 0, 0, 0.5**0.5, 0, 0, 0, 0, 0]
    np.testing.assert_allclose(inputs_of(encoder, row), [expected], rtol=1e-6)
    assert encoder.to_json() == STORED.read_text()


@pytest.mark.parametrize("count", [150, pytest.param(9000, marks=pytest.mark.full)])
def test_each_damaged_encoder_works_or_gives_a_clear_error(count):
    table, refused = mixed_table(), 0
    for text in mutants(STORED.read_bytes(), count):
        with warnings.catch_warnings(action="error"):
            warnings.simplefilter("ignore", DataWarning)
            try:
                assert np.isfinite(inputs_of(Encoder.from_json(text), table)).all()
            except DataError:
                refused += 1
    assert 0 < refused < count


@pytest.mark.parametrize(
    "cells", [["-99,9", "1,5", "2,5", "4"], np.float32([-99.9, 1.5, 2.5, 4])], ids=["comma", "f4"]
)
def test_a_number_for_a_gap_is_found_however_it_is_stored(cells):
    expected = everything(loaded({"x": [np.nan, 1.5, 2.5, 4]}).train)
    np.testing.assert_equal(everything(loaded({"x": cells}, missing=["-99.9"]).train), expected)


def test_a_column_whose_values_mostly_share_the_reserved_code_gets_a_note():
    with pytest.warns(DataWarning, match="'tag' tells little"):
        loaded({"tag": [f"t{n}" for n in range(60)] + ["other"] * 40})
