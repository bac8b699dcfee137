"""From a user's data to training rows, test rows and the encoder learnt from the former."""

import dataclasses
import operator
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from rabbet.data.array_inputs import ArrayInputs
from rabbet.data.column_kinds import learn_columns
from rabbet.data.dataset import Dataset
from rabbet.data.dates import check_order
from rabbet.data.encoder import Encoder, Inputs
from rabbet.data.errors import DataError, listed, quoted
from rabbet.data.features import FeatureInputs
from rabbet.data.picture_lists import picture_column, picture_columns, training_pictures
from rabbet.data.pictures import Decoding, Pictures, Sizing
from rabbet.data.rows import Index, Rows
from rabbet.data.sources import Hints, Source, read
from rabbet.data.splitting import group_numbers, split, time_ranks
from rabbet.data.table import Table
from rabbet.data.table_inputs import TableInputs
from rabbet.data.targets import learn_targets, note_counts_as_classes, task_of, with_targets
from rabbet.data.totals import without_total

DIGITS = Path(__file__).with_name("digits")


class Splits(NamedTuple):
    """What `load` gives. `validation` is None unless a fraction was asked for.

    With `test_fraction=0` and no other test rows, `test` is empty.
    """

    train: Dataset
    validation: Dataset | None
    test: Dataset
    encoder: Encoder


def load(
    data: Any = None,
    *,
    target: str | Sequence[str] | None = None,
    test_data: Any = None,
    test_fraction: float = 0.2,
    validation_fraction: float = 0.0,
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    task: str | None = None,
    decimal: str | None = None,
    image_size: int | Sizing | Decoding | None = None,
    seed: int = 0,
    encoding: str = "one-hot",
    text: Sequence[str] = (),
    missing: Sequence[str] | None = None,
    date_order: str | None = None,
    split_time: str | None = None,
    split_group: str | None = None,
) -> Splits:
    """Read data, split it, and learn its scaling and codes from the training rows alone.

    `data` is a path, a pair of arrays, a dict of columns, or a pandas, polars or Arrow table; None
    is the UCI optical digits. `target` names a table's column or columns, an array in a file, or
    the labels' file for a lone array. The test rows are `test_data`, else the data's own, else
    `test_fraction` of its rows: the latest by the column `split_time`, whole groups by the column
    `split_group`, or any. `task` is "classification" or "regression", and is otherwise told from
    the targets. `image_size` is the side that pictures are stretched to; a run gives its own
    Sizing or Decoding. With it, or with no other inputs, a table's column of file names stands for
    those pictures.

    With `encoding="features"` a table's categories become codes, its dates trends and calendar
    parts, and its free `text` words: `Encoder.features` says which input is which. `missing`
    replaces the words for a gap. `date_order` is "dmy", "mdy" or "ymd", for dates that prove none.

        splits = load("houses.csv", target="price", ignore=["id"])
    """
    _check_options(test_fraction, validation_fraction, task, decimal, image_size)
    _check_table_options(encoding, text, date_order, split_time, split_group)
    wanted = _as_list(target)
    words = None if missing is None else _words(_as_list(missing))
    first = next(iter(wanted), None)
    hints = Hints(first, _words(wanted), decimal, date_order=date_order, missing=words)
    source, test = read(DIGITS if data is None else data, hints)
    given = {
        "target": wanted,
        "ignore": _as_list(ignore),
        "categorical": _as_list(categorical),
        "text": _as_list(text),
        "split_time": _as_list(split_time),
        "split_group": _as_list(split_group),
    }
    if isinstance(source.inputs, Table):
        roles = _Roles.of(source.inputs, given)
        task = task or ("classification" if {*roles.target} & {*roles.categorical} else None)
    else:
        _check_no_table(source, given | {"missing": words is not None, "date_order": date_order})
        roles = _Roles()
    column = _picture_column(source, roles, image_size)
    is_side = not isinstance(image_size, Sizing | Decoding | None)
    if is_side and column is None and not isinstance(source.inputs, Pictures):
        raise DataError(
            f"{source.name}: is not a folder of pictures, so --image-size does not apply."
        )

    def labelled(part: Source) -> Source:
        # Released runs resume with the rows that they began with.
        part = without_total(part, roles.target, skip=encoding == "features")
        return with_targets(part, roles.target, task)

    source = labelled(source)
    if source.targets is not None and task is None:
        task = task_of(source)
        if task == "classification" and roles.target:
            note_counts_as_classes(source, roles.target[0])
    if test_data is not None:
        # The training labels' file cannot label other rows.
        if first is not None and not roles.target and Path(first).is_file():
            first = None
        hints = dataclasses.replace(hints, target=first, columns=roles.inputs + roles.target)
        rest, own_test = read(test_data, hints)
        test = rest if own_test is None else own_test
    if test is not None:
        test = labelled(test)
        if (test.targets is None) != (source.targets is None):
            lacking = test if test.targets is None else source
            raise DataError(f"{lacking.name}: has no targets beside it, though the other rows do.")

    fractions = (test_fraction if test is None else 0, validation_fraction)
    groups, by_time = roles.groups(source), split_time is not None
    training, (held, validation) = split(
        source, fractions, task, operator.index(seed), groups, by_time
    )
    inputs: Inputs
    if isinstance(source.inputs, Table) and column is not None:
        pictures = training_pictures(source.inputs, column, roles.inputs)
        inputs, rows = ArrayInputs.learn(Source(source.name, pictures), training, image_size)
        inputs = dataclasses.replace(inputs, column=column)
    elif isinstance(source.inputs, Table):
        inputs = _table_inputs(source.inputs, roles, training, encoding)
        rows = inputs.encode(source, remark=False)
    else:
        inputs, rows = ArrayInputs.learn(source, training, image_size)
    targets = (
        None if task is None or source.targets is None else learn_targets(source, task, training)
    )
    # Without these, the encoder keeps the format that earlier releases read.
    is_named = encoding == "features" or len(roles.target) > 1 or words is not None
    is_named |= column is not None
    encoder = Encoder(inputs, targets, target_names=roles.target if is_named else (), missing=words)

    def dataset(part: Source, encoded: Rows) -> Dataset:
        if targets is None or part.targets is None:
            return Dataset(encoded)
        return Dataset(encoded, targets.encode(part.targets, part.name), encoder.classes)

    whole = dataset(source, rows)
    whole._groups, whole._by_time = groups, by_time
    return Splits(
        whole.subset(training),
        whole.subset(validation) if len(validation) else None,
        whole.subset(held) if test is None else dataset(test, inputs.encode(test)),
        encoder,
    )


@dataclasses.dataclass
class _Roles:
    """The columns that each option names, as the table spells them, and those left as inputs."""

    target: list[str] = dataclasses.field(default_factory=list)
    inputs: list[str] = dataclasses.field(default_factory=list)
    categorical: Sequence[str] = ()
    text: Sequence[str] = ()
    split_time: Sequence[str] = ()
    split_group: Sequence[str] = ()

    @classmethod
    def of(cls, table: Table, given: dict[str, list[str]]) -> "_Roles":
        found = {key: list(dict.fromkeys(table.find_all(names))) for key, names in given.items()}
        if not found["target"]:
            raise DataError(
                f"{table.name}: name the column to predict with --target. There are: "
                f"{listed(table.columns, 30)}."
            )
        for key in ("split_time", "split_group"):
            if given[key] and len(found[key]) != 1:
                raise DataError(f"{table.name}: {_flag(key)} takes one column.")
        # No held-out row is of a group that training has seen, so the group can tell nothing.
        others = {*found["target"], *found.pop("ignore"), *found["split_group"]}
        return cls(inputs=[name for name in table.columns if name not in others], **found)

    def groups(self, source: Source) -> Index | None:
        table = source.inputs
        if isinstance(table, Table) and self.split_time:
            return time_ranks(table, self.split_time[0])
        if isinstance(table, Table) and self.split_group:
            return group_numbers(table, self.split_group[0])
        return None


def _picture_column(source: Source, roles: _Roles, image_size: Any) -> str | None:
    """The column of file names, if the table is one of pictures."""
    table = source.inputs
    if not isinstance(table, Table):
        return None
    if image_size is not None:
        return picture_column(table, [*roles.inputs, *roles.split_group])
    is_alone = len(roles.inputs) == 1 and not roles.categorical and not roles.text
    return next(iter(picture_columns(table, roles.inputs)), None) if is_alone else None


def _table_inputs(
    table: Table, roles: _Roles, training: Index, encoding: str
) -> TableInputs | FeatureInputs:
    if encoding == "one-hot":
        return TableInputs.learn(table, roles.inputs, roles.categorical, training)
    columns = learn_columns(table, roles.inputs, roles.categorical, roles.text, training)
    if not columns:
        raise DataError(f"{table.name}: no column is left to learn from.")
    return FeatureInputs(roles.inputs, columns)


def _as_list(names: Any) -> list[str]:
    if names is None:
        return []
    return (
        list(map(str, names))
        if isinstance(names, Iterable) and not isinstance(names, str)
        else [str(names)]
    )


def _words(texts: list[str]) -> list[str]:
    return [word.strip() for text in texts for word in text.split(",") if word.strip()]


def _flag(option: str) -> str:
    return f"--{option.replace('_', '-')}"


def _check_no_table(source: Source, given: dict[str, Any]) -> None:
    """Refuse the options that only a table has."""
    targets = given.pop("target")
    if targets and isinstance(source.inputs, Pictures):
        raise DataError(
            f"{source.name}: pictures are labelled by their folders, so --target does not apply. "
            "If a table has their file names and labels, give that as --data."
        )
    if len(targets) > 1:
        raise DataError(f"{source.name}: is not a table, so it takes one --target.")
    if flags := [_flag(option) for option, value in given.items() if value]:
        verb = "does" if len(flags) == 1 else "do"
        raise DataError(
            f"{source.name}: is not a table, so {' and '.join(flags)} {verb} not apply."
        )


def _check_options(
    test: float, validation: float, task: str | None, decimal: str | None, side: Any
) -> None:
    if not 0 <= test < 1:
        raise DataError(f"test_fraction must be from 0 to below 1, not {test}.")
    if not 0 <= validation < 1:
        raise DataError(f"validation_fraction must be from 0 to below 1, not {validation}.")
    if task not in (None, "classification", "regression"):
        raise DataError(f"task must be 'classification' or 'regression', not {task!r}.")
    if decimal not in (None, ".", ","):
        raise DataError(f"decimal must be '.' or ',', not {decimal!r}.")
    if not isinstance(side, Sizing | Decoding | None) and operator.index(side) < 1:
        raise DataError(f"image_size must be at least 1, not {side}.")


def _check_table_options(
    encoding: str, text: Sequence[str], order: str | None, time: str | None, group: str | None
) -> None:
    if encoding not in ("one-hot", "features"):
        raise DataError(f"encoding must be 'one-hot' or 'features', not {quoted(encoding)}.")
    if text and encoding == "one-hot":
        raise DataError(
            "--text needs the default model for tables or, in Python, encoding='features'."
        )
    if time is not None and group is not None:
        raise DataError("Give either --split-time or --split-group, not both.")
    check_order(order)
