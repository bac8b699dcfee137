#!/usr/bin/env python3
"""Time the prediction of one row through a Predictor, from the user's cells to the answer.

    python serving.py [--data TABLE --target COLUMN] [--model ensemble|mlp] [--rounds N]

Without --data the table has 40 columns of numbers and 40 of categories. The model has its default
size, and trains for one epoch. Each call gets another row, and the figures are microseconds.
"""

import argparse
import tempfile
import time
import warnings

import numpy as np
import pandas as pd
import polars as pl

from rabbet import data, train


def wide_table(rows: int = 2000) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    columns = {f"number {n}": rng.normal(size=rows) for n in range(40)}
    columns |= {f"category {n}": rng.choice(list("abcdefg"), rows) for n in range(40)}
    return pd.DataFrame(columns | {"y": rng.normal(size=rows)})


def microseconds(call, requests, rounds: int) -> list[float]:
    call(requests[0])
    times = []
    for number in range(rounds):
        started = time.perf_counter()
        call(requests[number % len(requests)])
        times.append(1e6 * (time.perf_counter() - started))
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data")
    parser.add_argument("--target", default="y")
    parser.add_argument("--model", default="ensemble")
    parser.add_argument("--rounds", type=int, default=1000)
    options = parser.parse_args()
    warnings.simplefilter("ignore", data.DataWarning)
    frame = wide_table() if options.data is None else pd.read_csv(options.data)
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(f"{folder}/table.csv", index=False)
        recipe = train.Recipe(
            data={"path": f"{folder}/table.csv", "target": options.target},
            model={"name": options.model},
            train={"epochs": 1},
        )
        train.run(recipe, f"{folder}/run", progress=False, plot=False)
        predictor = train.load(f"{folder}/run")
    frame = frame.drop(columns=options.target).head(100)
    records = frame.to_dict("records")
    unseen = dict.fromkeys(frame.select_dtypes(exclude="number").columns[:1], "never seen")
    forms = {
        "dict": records,
        "dict, an unseen category": [record | unseen for record in records],
        "polars": [pl.DataFrame([record]) for record in records],
        "pandas": [frame.iloc[[row]] for row in range(len(frame))],
    }
    print(f"{frame.shape[1]} columns{'least':>26}{'median':>8}{'encoding':>10}")
    for name, requests in forms.items():
        whole = microseconds(predictor.predict, requests, options.rounds)
        encoding = np.median(microseconds(predictor.encoder.encode, requests, options.rounds))
        print(f"{name:28}{min(whole):8.0f}{np.median(whole):8.0f}{encoding:10.0f}")


if __name__ == "__main__":
    main()
