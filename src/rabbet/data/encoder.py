"""Everything that was learnt from the training rows, to be applied to any others."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rabbet.data.array_inputs import ArrayInputs
from rabbet.data.columns import Feature, texts_from_json
from rabbet.data.dataset import Dataset
from rabbet.data.dates import check_order
from rabbet.data.errors import DataError
from rabbet.data.features import FeatureInputs
from rabbet.data.moments import check_scaling
from rabbet.data.picture_lists import given_pictures
from rabbet.data.pictures import Decoding, Pictures
from rabbet.data.records import lone_record, with_gaps
from rabbet.data.sources import Hints, Source, as_hinted, read
from rabbet.data.table import Table
from rabbet.data.table_inputs import TableInputs, as_table
from rabbet.data.targets import Classes, Quantities, with_targets
from rabbet.data.totals import without_total

# The second adds features, the targets' names and the words for a gap.
_FORMATS = (1, 2)
Inputs = ArrayInputs | TableInputs | FeatureInputs
_FORMS: dict[str, type[Inputs]] = {
    "array": ArrayInputs,
    "table": TableInputs,
    "features": FeatureInputs,
}


@dataclasses.dataclass(frozen=True)
class Encoded:
    """Rows ready for a model, or None if there are none, and columns that say which is which."""

    dataset: Dataset | None
    columns: dict[str, list[Any]]


class Encoder:
    """The shapes, scaling, categories and classes of the training rows. `load` makes one."""

    # For the pickles of releases that had neither.
    _target_names: tuple[str, ...] = ()
    _missing: tuple[str, ...] | None = None

    def __init__(
        self,
        inputs: ArrayInputs | TableInputs | FeatureInputs,
        targets: Classes | Quantities | None,
        *,
        target_names: Sequence[str] = (),
        missing: Sequence[str] | None = None,
    ) -> None:
        self._inputs = inputs
        self._targets = targets
        self._target_names = tuple(target_names)
        self._missing = None if missing is None else tuple(missing)

    @property
    def features(self) -> tuple[Feature, ...] | None:
        """What each input is, for a table that was loaded with `encoding="features"`."""
        return self._inputs.features if isinstance(self._inputs, FeatureInputs) else None

    @property
    def target_names(self) -> tuple[str, ...]:
        """The columns that are predicted. A plain one-hot encoder of one target does not say."""
        return self._target_names

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of one encoded row."""
        return self._inputs.shape

    @property
    def scaling(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """The mean and the scale for `rabbet.train.Standardize`, in the dtype to compute it in.

        Arrays and pictures are left raw, so that bytes stay bytes until they reach the compiled
        step. A table is already scaled, and gets 0 and 1.
        """
        if not isinstance(self._inputs, ArrayInputs):
            return np.zeros(1, np.float32), np.ones(1, np.float32)
        dtype = self._inputs.precision
        return self._inputs.mean.astype(dtype), self._inputs.scale.astype(dtype)

    @property
    def classes(self) -> tuple[Any, ...] | None:
        """The label of each class code, or None unless the task is classification."""
        return tuple(self._targets.labels) if isinstance(self._targets, Classes) else None

    @property
    def outputs(self) -> int:
        """How many values a model gives for each row: one for each class or target."""
        if isinstance(self._targets, Quantities):
            return len(self._targets.mean)
        return len(self.classes or ())

    def encode(
        self,
        rows: Any,
        keep: tuple[str, ...] = (),
        decimal: str | None = None,
        *,
        date_order: str | None = None,
    ) -> Encoded:
        """Inputs from a path, an array, a dict of columns, or a pandas, polars or Arrow table.

        Columns are matched by name, and those in `keep` are handed back as they are. Of data
        with a split of its own, the test rows are taken. Pictures may also be bytes, open files
        or PIL images, or a list of those and paths.
        """
        if not (keep or isinstance(self._inputs, ArrayInputs)) and (record := lone_record(rows)):
            cells = decimal is None and date_order is None and with_gaps(record, self._missing)
            if cells and (row := self._inputs.encode_record(cells)) is not None:
                return Encoded(Dataset(row), {})
            rows = {name: [cell] for name, cell in record.items()}
        if self._decoding() is not None and (pictures := given_pictures(rows)) is not None:
            source = Source("the pictures", pictures)
        else:
            first, test = read(rows, Hints(None, self._names(), decimal, labelled=False))
            source = first if test is None else test
        if isinstance(self._inputs, ArrayInputs) and isinstance(source.inputs, Table) and not keep:
            keep = tuple(filter(None, [self._inputs.column_in(source.inputs)]))
        columns = _kept_columns(source, keep)
        inputs = self._inputs.encode(self._hinted(source, date_order))
        return Encoded(Dataset(inputs) if inputs.shape[0] else None, columns)

    def _hinted(self, source: Source, date_order: str | None) -> Source:
        check_order(date_order)
        if isinstance(self._inputs, ArrayInputs) and not isinstance(source.inputs, Table):
            return source
        hints = Hints(date_order=date_order, missing=self._missing)
        table = as_hinted(as_table(source, self._names()), hints)
        return Source(source.name, table, source.targets)

    def _labelled(
        self,
        rows: Any,
        target: str | Sequence[str] | None = None,
        decimal: str | None = None,
        date_order: str | None = None,
    ) -> Dataset:
        """Rows with their targets, to be scored. `target` is needed if there are no names."""
        names = [target] if isinstance(target, str) else list(target or self._target_names)
        first, test = read(rows, Hints(next(iter(names), None), self._names(), decimal))
        source = self._hinted(first if test is None else test, date_order)
        if source.targets is None and isinstance(source.inputs, Table):
            source = without_total(source, names, self.features is not None)
        else:
            names = []
        source = with_targets(source, names, "classification" if self.classes else "regression")
        if source.targets is None or self._targets is None:
            raise DataError(f"{source.name}: holds no targets to compare the predictions with.")
        targets = self._targets.encode(source.targets, source.name)
        return Dataset(self._inputs.encode(source), targets, self.classes)

    def decode(self, outputs: NDArray[Any]) -> NDArray[Any]:
        """A model's outputs as labels, or as numbers in the targets' own units."""
        if isinstance(self._targets, Classes):
            return np.array(self._targets.labels)[outputs.argmax(axis=1)]
        return outputs if self._targets is None else self._targets.decode(outputs)

    def to_json(self) -> str:
        """The encoder as text, from which `from_json` makes an equal one."""
        form = next(key for key, kind in _FORMS.items() if isinstance(self._inputs, kind))
        fields: dict[str, Any] = {"format": 1}
        if form == "features" or self._target_names or self._missing is not None:
            fields = {"format": 2, "target_names": self._target_names, "missing": self._missing}
        fields[form] = self._inputs.to_json()
        if self._targets is not None:
            kind = "classes" if isinstance(self._targets, Classes) else "quantities"
            fields[kind] = dataclasses.asdict(self._targets)
        return json.dumps(fields, indent=1) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes, name: str = "the encoder") -> "Encoder":
        """The encoder that `to_json` wrote. Errors call the text `name`."""
        try:
            fields = json.loads(text)
            if fields["format"] in _FORMATS:
                return cls._from_fields(fields)
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            raise DataError(f"{name}: is damaged ({type(error).__name__}: {error}).") from None
        raise DataError(f"{name}: has format {fields['format']!r}. Upgrade Rabbet to read it.")

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> "Encoder":
        targets: Classes | Quantities | None = None
        if "classes" in fields:
            targets = Classes(list(fields["classes"]["labels"]))
            if not targets.labels or set(map(type, targets.labels)) - {str, int, float, bool}:
                raise ValueError("the labels are not text or numbers")
        elif "quantities" in fields:
            targets = Quantities(**fields["quantities"])
            check_scaling(targets.mean, targets.scale, (len(targets.mean),))
        form = next((key for key in _FORMS if key in fields), "array")
        inputs = _FORMS[form].from_json(fields[form])
        if fields["format"] == 1:
            return cls(inputs, targets)
        names, missing = texts_from_json(fields["target_names"]), fields["missing"]
        missing = None if missing is None else texts_from_json(missing)
        return cls(inputs, targets, target_names=names, missing=missing)

    def _decoding(self) -> Decoding | None:
        return self._inputs.decoding if isinstance(self._inputs, ArrayInputs) else None

    def _names(self) -> list[str]:
        if isinstance(self._inputs, ArrayInputs):
            return [] if self._inputs.column is None else [self._inputs.column]
        return self._inputs.names


def _kept_columns(source: Source, keep: tuple[str, ...]) -> dict[str, list[Any]]:
    inputs = source.inputs
    if isinstance(inputs, Table):
        return {name: inputs.columns[name].tolist() for name in inputs.find_all(keep)}
    if keep:
        raise DataError(f"{source.name}: is not a table, so it has no columns to keep.")
    return {"file": list(map(str, inputs.paths))} if isinstance(inputs, Pictures) else {}
