import warnings

import numpy as np
import pytest
from support.samples import everything

from rabbet.data import DataError, DataWarning, Encoder, load

SIZES = np.random.default_rng(0).normal(size=40).round(3)
PRICES = (100 + 20 * SIZES).round(2)
ENCODINGS = ["features", "one-hot"]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("target", [["p1", "P2"], "p1,p2"])
def test_several_targets_are_all_outputs_and_none_is_an_input(encoding, target):
    table = {"size": SIZES, "p1": PRICES, "p2": [None, *(-2 * PRICES[1:])]}
    with pytest.warns(DataWarning, match="skipped 1 row with no 'p1' or 'p2'"):
        train, _, _, encoder = load(table, target=target, test_fraction=0, encoding=encoding)
    encoder = Encoder.from_json(encoder.to_json())
    assert (encoder.shape, encoder.outputs, encoder.target_names) == ((1,), 2, ("p1", "p2"))
    np.testing.assert_allclose(encoder.decode(train.targets), PRICES[1:, None] * [1, -2], rtol=1e-6)


def test_classes_among_several_targets_are_refused():
    with pytest.raises(DataError, match="several targets must all be quantities, and 'kind'"):
        load({"size": SIZES, "p": PRICES, "kind": ["a", "b"] * 20}, target=["p", "kind"])


def test_counts_that_are_taken_for_classes_get_a_note_that_names_the_option():
    table = {"x": SIZES, "visits": np.arange(40) % 9, "sold": np.arange(40) % 2}
    with pytest.warns(DataWarning, match="9 whole numbers in 'visits'.*--task regression"):
        load(table, target="visits")
    with warnings.catch_warnings(action="error"):
        load(table, target="visits", task="classification")
        load(table, target="sold")


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_the_words_for_a_gap_can_be_named(encoding):
    table = {"x": [*SIZES[:39], -999], "home": ["NA", "", "null", "?"] * 10}
    table["region"] = ["NA", "EU", "null", "APAC"] * 10
    with pytest.warns(DataWarning, match="skipped 20 rows.*'NA', 'null'.*--missing"):
        assert load(table, target="region", encoding=encoding).encoder.classes == ("APAC", "EU")
    options = {"missing": "?,-999", "test_fraction": 0, "encoding": encoding}
    train, _, _, encoder = load(table, target="region", **options)
    assert [encoder.classes[code] for code in train.targets] == table["region"]
    encoder = Encoder.from_json(encoder.to_json())
    rows = {"x": ["-999.0"] * 5, "home": ["NA", "null", "", "?", None]}
    inputs = everything(encoder.encode(rows).dataset)[0]
    assert inputs[:, :2].tolist() == [[0, 1]] * 5
    assert len(np.unique(inputs[:3], axis=0)) == 3 and len(np.unique(inputs[2:], axis=0)) == 1


def with_row(folder, row, first=False):
    rows = [f"{size},{'NS'[n % 2]},{price}" for n, (size, price) in enumerate(zip(SIZES, PRICES))]
    rows.insert(0 if first else len(rows), row)
    (folder / "t.csv").write_text("\n".join(["size,town,price", *rows]))
    return folder / "t.csv"


@pytest.mark.parametrize("first", [False, True])
@pytest.mark.parametrize("cells", [",Total", "Grand total:,", ",", ",Summe", "0.1,TOTAL"])
def test_a_row_of_totals_is_skipped_with_a_note(tmp_path, cells, first):
    path = with_row(tmp_path, f"{cells},{PRICES.sum():.0f}", first)
    with pytest.warns(DataWarning, match=f"line {2 if first else 42}: is skipped.*total"):
        train, _, _, encoder = load(path, target="price", encoding="features", test_fraction=0)
    np.testing.assert_allclose(encoder.decode(train.targets), PRICES, rtol=1e-6)


def test_a_row_that_only_says_total_is_kept(tmp_path):
    path = with_row(tmp_path, "0.5,Total,110")
    assert len(load(path, target="price", encoding="features", test_fraction=0).train) == 41


def test_a_one_hot_table_keeps_its_row_of_totals_and_says_so(tmp_path):
    with pytest.warns(DataWarning, match="line 42: looks like the total"):
        splits = load(with_row(tmp_path, f",Total,{PRICES.sum()}"), target="price")
    assert len(splits.train) + len(splits.test) == 41
