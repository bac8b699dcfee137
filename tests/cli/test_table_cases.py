"""Small tables that are easy to get wrong, from `rabbet train` to `rabbet predict`."""

import io
import json
import sys

import numpy as np
import pandas as pd
import pytest
from support.runs import command

from rabbet.train import Recipe


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def trained(table, *options):
    """The report and the notes of a run in the folder `run`."""
    pd.DataFrame(table).to_csv("t.csv", index=False)
    ending = command("train", "t.csv", "--out", "run", "--no-plots", "--json", "-q", *options)
    assert ending.status == 0, ending.err
    return json.loads(ending.out), ending.err


def predicted(*arguments):
    ending = command("predict", "run", *arguments)
    assert ending.status == 0, ending.err
    return pd.read_csv(io.StringIO(ending.out), keep_default_na=False), ending.err


def pipe_in(monkeypatch, table):
    contents = pd.DataFrame(table).to_csv(index=False).encode()
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(contents)))


def plain(rng):
    size, town = rng.normal(size=300).round(3), rng.choice(["North", "East", "South"], 300)
    price = 100 + 20 * size + 10 * (town == "North") + rng.normal(0, 0.8, 300)
    return pd.DataFrame({"size": size, "town": town, "price": price.round(2)})


def sales(rng, days, growth):
    weekend, trend = 40 * (days.day_of_week > 4), growth * (days - days[0]).days
    return pd.DataFrame({"day": days, "sales": 100 + weekend + trend + rng.normal(size=len(days))})


def test_the_options_for_tables_reach_the_run_its_recipe_and_its_predictions(rng, monkeypatch):
    days = [f"{day}/{month}/2024" for month in range(1, 6) for day in range(1, 11)]
    table = {"day": days, "region": ["NA", "EU"] * 25, "p1": rng.normal(size=50), "p2": range(50)}
    pipe_in(monkeypatch, table)
    options = "--target p1 --target p2 --split-time day --date-order dmy --missing ? --epochs 1"
    ending = command("train", "--data", "-", "--out", "run", "--no-plots", *options.split())
    assert ending.status == 0 and "on 10 rows" in ending.out, ending.err
    assert Recipe.read("run/recipe.toml").data == {
        "path": "-",
        "target": ["p1", "p2"],
        "missing": ["?"],
        "date_order": "dmy",
        "split_time": "day",
    }
    pipe_in(monkeypatch, {"day": ["2024-03-02"], "region": ["NA"]})
    expected, notes = predicted("-")
    assert list(expected) == ["prediction_p1", "prediction_p2"] and not notes
    pd.DataFrame({"day": ["03.02.2024"], "region": ["NA"]}).to_parquet("new.parquet")
    assert "--date-order" in command("predict", "run", "new.parquet").err
    assert predicted("new.parquet", "--date-order", "mdy")[0].equals(expected)
    assert not predicted("new.parquet", "--date-order", "dmy")[0].equals(expected)


@pytest.mark.full
def test_a_model_from_all_rows_says_when_new_ones_lie_far_out(rng, monkeypatch):
    report, _ = trained(plain(rng), "--target", "price", "--test-fraction", 0)
    assert report["train_rows"] == 300
    pipe_in(monkeypatch, {"size": [0.5, 500, -300], "town": "North"})
    rows, notes = predicted("-")
    assert rows["prediction"][0] == pytest.approx(120, abs=2)
    assert "line 3, column 'size': '500.0' lies far outside" in notes


@pytest.mark.full
def test_a_row_of_totals_changes_nothing_but_the_notes(rng):
    table = plain(rng)
    expected, _ = trained(table, "--target", "price")
    table.loc[300] = [np.nan, "Total", table["price"].sum()]
    report, notes = trained(table, "--target", "price", "--overwrite")
    assert "line 302: is skipped" in notes and report["test_rmse"] == expected["test_rmse"]
    # The noise is 0.8.
    assert report["test_rmse"] < 0.9


@pytest.mark.full
@pytest.mark.parametrize("split", [(), ("--split-time", "day")], ids=["random", "time"])
def test_daily_sales_are_learnt_from_the_weekday_and_the_trend(rng, split):
    table = sales(rng, pd.date_range("2021-01-01", periods=730), 0.1)
    # The noise is 1.
    assert trained(table, "--target", "sales", *split)[0]["test_rmse"] < 1.15


@pytest.mark.full
def test_repeated_days_are_not_memorised(rng):
    table = sales(rng, pd.date_range("2021-01-01", periods=200).repeat(5), 0)
    assert trained(table, "--target", "sales", "--split-time", "day")[0]["test_rmse"] < 1.3


@pytest.mark.full
def test_free_text_is_learnt_from_its_words(rng):
    happy, others = np.arange(300) % 2, ["parcel", "seller", "week", "item", "cable", "colour"]
    telling = [["awful", "broken"], ["lovely", "great"]]
    reviews = [" ".join([*rng.choice(others, 5), rng.choice(telling[each])]) for each in happy]
    report, _ = trained({"review": reviews, "happy": happy}, "--target", "happy")
    assert report["test_accuracy"] > 0.98


@pytest.mark.full
def test_a_rising_identifier_does_not_give_a_sorted_target_away(rng):
    table = {"customer_id": np.cumsum(rng.integers(1, 9, 300)), "noise": rng.normal(size=300)}
    report, notes = trained(table | {"churn": np.arange(300) // 150}, "--target", "churn")
    assert "identifier" in notes and report["test_accuracy"] < 0.7


@pytest.mark.full
def test_a_mostly_empty_column_tells_by_its_presence(rng):
    bought = (rng.random(400) < 0.14).astype(int)
    vouchers = [f"k{rng.integers(200)}" * each for each in bought]
    table = {"noise": rng.normal(size=400), "voucher": vouchers, "bought": bought}
    assert trained(table, "--target", "bought")[0]["test_auc"] == 1


@pytest.mark.full
def test_the_class_na_is_predicted_once_the_words_for_a_gap_are_named(rng):
    table = {
        "x": np.arange(300) % 3 + rng.normal(0, 0.1, 300),
        "region": ["NA", "EU", "APAC"] * 100,
    }
    trained(table, "--target", "region", "--missing", "")
    assert predicted("t.csv")[0]["prediction"].tolist() == table["region"]
