"""From a user's data to training rows, test rows and the encoder learnt from the former."""

import operator
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rabbet.data.array_inputs import ArrayInputs
from rabbet.data.cells import factorize
from rabbet.data.dataset import Dataset
from rabbet.data.encoder import Encoder
from rabbet.data.errors import DataError, counted, listed
from rabbet.data.order import hold_out
from rabbet.data.pictures import Decoding, Pictures
from rabbet.data.rows import Index, Rows
from rabbet.data.sources import Hints, Source, read
from rabbet.data.table import Table
from rabbet.data.table_inputs import TableInputs
from rabbet.data.targets import learn_targets, task_of, with_targets

DIGITS = Path(__file__).with_name("digits")


class Splits(NamedTuple):
    """What `load` gives. `validation` is None unless a fraction was asked for."""

    train: Dataset
    validation: Dataset | None
    test: Dataset
    encoder: Encoder


def load(
    data: Any = None,
    *,
    target: str | None = None,
    test_data: Any = None,
    test_fraction: float = 0.2,
    validation_fraction: float = 0.0,
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    task: str | None = None,
    decimal: str | None = None,
    image_size: int | Decoding | None = None,
    seed: int = 0,
) -> Splits:
    """Read data, split it, and learn its scaling and codes from the training rows alone.

    `data` is a path, a pair of arrays, a dict of columns or a DataFrame; None is the UCI optical
    digits. `target` names a table's column, an array in a file, or the labels' file for a lone
    array. The test rows are `test_data`, else the data's own, else `test_fraction` of its rows.
    `task` is "classification" or "regression", and is otherwise told from the targets.
    `image_size` is the side that pictures are stretched to; a resumed run gives its own Decoding.

        splits = load("houses.csv", target="price", ignore=["id"])
    """
    _check_options(test_fraction, validation_fraction, task, decimal, image_size)
    ignore, categorical = ([x] if isinstance(x, str) else x for x in (ignore, categorical))
    source, test = read(DIGITS if data is None else data, Hints(target, (), decimal))
    if isinstance(source.inputs, Table):
        table = source.inputs
        if target is None:
            raise DataError(
                f"{table.name}: name the column to predict with --target. There are: "
                f"{listed(table.columns, 30)}."
            )
        target = table.find(target)
        ignore, categorical = table.find_all(ignore), table.find_all(categorical)
        names = [name for name in table.columns if name != target and name not in ignore]
        task = task or ("classification" if target in categorical else None)
    elif ignore or categorical:
        raise DataError(
            f"{source.name}: is not a table, so --ignore and --categorical do not apply."
        )
    else:
        names = []
    if target is not None and isinstance(source.inputs, Pictures):
        raise DataError(
            f"{source.name}: pictures are labelled by their folders, so --target does not apply."
        )
    if not isinstance(image_size, Decoding | None) and not isinstance(source.inputs, Pictures):
        raise DataError(
            f"{source.name}: is not a folder of pictures, so --image-size does not apply."
        )

    source = with_targets(source, target, task)
    if source.targets is not None:
        task = task or task_of(source)
    if test_data is not None:
        # The training labels' file cannot label other rows.
        own_target = None if target is None or (not names and Path(target).is_file()) else target
        first, second = read(test_data, Hints(own_target, names, decimal))
        test = first if second is None else second
    if test is not None:
        test = with_targets(test, target, task)
        if (test.targets is None) != (source.targets is None):
            lacking = test if test.targets is None else source
            raise DataError(f"{lacking.name}: has no targets beside it, though the other rows do.")

    fractions = (test_fraction if test is None else 0, validation_fraction)
    training, (held, validation) = _split(source, fractions, task, operator.index(seed))
    inputs: TableInputs | ArrayInputs
    if isinstance(source.inputs, Table):
        inputs = TableInputs.learn(source.inputs, names, categorical, training)
        rows = inputs.encode(source)
    else:
        inputs, rows = ArrayInputs.learn(source, training, image_size)
    targets = (
        None if task is None or source.targets is None else learn_targets(source, task, training)
    )
    encoder = Encoder(inputs, targets)

    def dataset(part: Source, encoded: Rows) -> Dataset:
        if targets is None or part.targets is None:
            return Dataset(encoded)
        return Dataset(encoded, targets.encode(part.targets, part.name), encoder.classes)

    whole = dataset(source, rows)
    return Splits(
        whole.subset(training),
        whole.subset(validation) if len(validation) else None,
        whole.subset(held) if test is None else dataset(test, inputs.encode(test)),
        encoder,
    )


def _check_options(
    test: float, validation: float, task: str | None, decimal: str | None, side: Any
) -> None:
    if not 0 < test < 1:
        raise DataError(f"test_fraction must be between 0 and 1, not {test}.")
    if not 0 <= validation < 1:
        raise DataError(f"validation_fraction must be from 0 to below 1, not {validation}.")
    if task not in (None, "classification", "regression"):
        raise DataError(f"task must be 'classification' or 'regression', not {task!r}.")
    if decimal not in (None, ".", ","):
        raise DataError(f"decimal must be '.' or ',', not {decimal!r}.")
    if not isinstance(side, Decoding | None) and operator.index(side) < 1:
        raise DataError(f"image_size must be at least 1, not {side}.")


def _split(
    source: Source, fractions: Sequence[float], task: str | None, seed: int
) -> tuple[Index, list[Index]]:
    """The training rows, after each fraction in turn is held out of what is left."""
    if len(source) < 2 + sum(fraction > 0 for fraction in fractions):
        raise DataError(
            f"{source.name}: {counted(len(source), 'row')} is too little to learn from."
        )
    labels = None
    if task == "classification" and source.targets is not None and source.targets.ndim == 1:
        labels = factorize(source.targets)[1]
    rest, parts = np.arange(len(source)), []
    for fraction in fractions:
        if fraction:
            kept, held = hold_out(
                len(rest), fraction, seed, None if labels is None else labels[rest]
            )
            parts.append(rest[held])
            rest = rest[kept]
        else:
            parts.append(rest[:0])
    return rest, parts
