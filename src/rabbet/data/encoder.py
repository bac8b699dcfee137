"""Everything that was learnt from the training rows, to be applied to any others."""

import dataclasses
import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rabbet.data.array_inputs import ArrayInputs
from rabbet.data.dataset import Dataset
from rabbet.data.errors import DataError
from rabbet.data.moments import check_scaling
from rabbet.data.pictures import Decoding, Pictures
from rabbet.data.sources import Hints, Source, read
from rabbet.data.table import Table
from rabbet.data.table_inputs import TableInputs
from rabbet.data.targets import Classes, Quantities

_FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Encoded:
    """Rows ready for a model, or None if there are none, and columns that say which is which."""

    dataset: Dataset | None
    columns: dict[str, list[Any]]


class Encoder:
    """The shapes, scaling, categories and classes of the training rows. `load` makes one."""

    def __init__(
        self, inputs: ArrayInputs | TableInputs, targets: Classes | Quantities | None
    ) -> None:
        self._inputs = inputs
        self._targets = targets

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
        if isinstance(self._inputs, TableInputs):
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

    def encode(self, rows: Any, keep: tuple[str, ...] = (), decimal: str | None = None) -> Encoded:
        """Inputs from a path, an array, a dict of columns or a DataFrame.

        Columns are matched by name, and those in `keep` are handed back as they are. Of data
        with a split of its own, the test rows are taken.
        """
        first, test = read(rows, Hints(None, self._names(), decimal, labelled=False))
        source = first if test is None else test
        inputs = self._inputs.encode(source)
        columns = _kept_columns(source, keep)
        return Encoded(Dataset(inputs) if inputs.shape[0] else None, columns)

    def decode(self, outputs: NDArray[Any]) -> NDArray[Any]:
        """A model's outputs as labels, or as numbers in the targets' own units."""
        if isinstance(self._targets, Classes):
            return np.array(self._targets.labels)[outputs.argmax(axis=1)]
        return outputs if self._targets is None else self._targets.decode(outputs)

    def to_json(self) -> str:
        """The encoder as text, from which `from_json` makes an equal one."""
        fields: dict[str, Any] = {"format": _FORMAT}
        form = "table" if isinstance(self._inputs, TableInputs) else "array"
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
            if fields["format"] == _FORMAT:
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
        if "table" in fields:
            return cls(TableInputs.from_json(fields["table"]), targets)
        return cls(ArrayInputs.from_json(fields["array"]), targets)

    def _decoding(self) -> Decoding | None:
        return self._inputs.decoding if isinstance(self._inputs, ArrayInputs) else None

    def _names(self) -> list[str]:
        return self._inputs.names if isinstance(self._inputs, TableInputs) else []


def _kept_columns(source: Source, keep: tuple[str, ...]) -> dict[str, list[Any]]:
    inputs = source.inputs
    if isinstance(inputs, Table):
        return {name: inputs.columns[name].tolist() for name in inputs.find_all(keep)}
    if keep:
        raise DataError(f"{source.name}: is not a table, so it has no columns to keep.")
    return {"file": list(map(str, inputs.paths))} if isinstance(inputs, Pictures) else {}
