"""From a CSV file with categories and gaps to a saved model, and from that to new predictions.

    python examples/table.py

It makes up a table of house prices, so that the best possible error is known: that of its noise.
"""

import argparse
import csv
import tempfile
from pathlib import Path

import numpy as np

from rabbet import train

PER_SQUARE_METRE = {"Leeds": 2600, "York": 3400, "Hull": 1700}
NOISE = 10_000


def write_houses(path, count):
    rng = np.random.default_rng(0)
    with open(path, "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "town", "area", "garden", "price"])
        for number in range(count):
            town, area = rng.choice(list(PER_SQUARE_METRE)), rng.integers(40, 200)
            garden = rng.integers(10, 400) * (rng.random() < 0.7)
            price = area * PER_SQUARE_METRE[town] + 150 * garden + rng.normal(0, NOISE)
            writer.writerow([number, town, area, garden or "", round(price)])


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--out", help="a folder in which to keep the run")
    options = parser.parse_args(argv)

    with tempfile.TemporaryDirectory() as scratch:
        write_houses(path := Path(scratch, "houses.csv"), options.rows)
        recipe = train.Recipe(
            data={"path": path, "target": "price", "ignore": ["id"]},
            model={"layers": [{"type": "Linear", "out_features": 64}, "GELU", "Linear"]},
            optimizer={"type": "AdamW", "lr": 0.01},
            train={"epochs": 30, "patience": 10},
        )
        result = train.run(recipe, options.out or Path(scratch, "run"), plot=bool(options.out))
        predictor = train.load(result.folder)

    error, baseline = result.report["test_rmse"], result.report["baseline_rmse"]
    print(f"Test RMSE {error:,.0f}. The noise is {NOISE:,}, and the mean scores {baseline:,.0f}.")
    houses = {"town": ["York", "Hull"], "area": [100, 100], "garden": [200, None]}
    for town, price in zip(houses["town"], predictor.predict(houses)):
        print(f"100 square metres in {town}: {price:,.0f}")
    return error


if __name__ == "__main__":
    main()
