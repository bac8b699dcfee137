"""The shape and the scaling of inputs that are arrays or pictures."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rabbet.base.arguments import as_ints
from rabbet.data.errors import DataError
from rabbet.data.moments import check_scaling, mean_and_scale
from rabbet.data.picture_lists import named_in, picture_column, picture_columns
from rabbet.data.pictures import Decoding, Pictures, Sizing
from rabbet.data.rows import Index, Rows, mapped
from rabbet.data.sources import Source
from rabbet.data.table import Table, name_key

_VALUES_PER_PIECE = 1 << 17
_PRECISIONS = ("float32", "float64")


@dataclasses.dataclass(frozen=True)
class ArrayInputs:
    """Rows of one `shape`, images as (C, H, W). They stay raw: the model scales them.

    `stored_shape` is a row's shape in the training file, `pixels` says whether its values were
    those of picture files, and `precision` is the dtype in which they lose nothing to scaling.
    `white` is the level that becomes 255, if training pictures were deeper than 8 bits. `column`
    held their file names, if they came from a table.
    """

    shape: tuple[int, ...]
    stored_shape: tuple[int, ...]
    mean: NDArray[np.float64]
    scale: NDArray[np.float64]
    precision: str
    pixels: bool
    white: float | None = None
    column: str | None = None

    @classmethod
    def learn(
        cls, source: Source, training: Index, side: int | Sizing | Decoding | None
    ) -> tuple["ArrayInputs", Rows]:
        """What the `training` rows say, and all the rows in that form."""
        raw, white = source.inputs, None
        assert not isinstance(raw, Table)
        if isinstance(raw, Pictures):
            if not isinstance(side, Decoding):
                sizing = side if isinstance(side, Sizing) else Sizing(side)
                side = Pictures([raw.paths[row] for row in training]).usual_decoding(sizing)
            raw, white = raw.decode(side), side.white
        stored = tuple(raw.shape[1:])
        if 0 in stored:
            raise DataError(f"{source.name}: the rows hold no values (shape {raw.shape}).")
        shape = stored if isinstance(source.inputs, Pictures) else _model_shape(stored)
        rows = _conform(raw, shape, stored, source.name)
        # Rarely lit pixels would be blown up by scales of their own.
        shared = len(shape) == 1 and rows.dtype == np.uint8 and shape[0] >= 64
        axes = (0, 1) if shared else (0, *range(2, len(shape) + 1))
        mean, scale = mean_and_scale(_pieces(rows, training), axes, source.name)
        if source.mean is not None:
            mean = _declared_mean(source.mean, shape, stored, source.name)
        # Near the ends of float32's range, the scale or its reciprocal would be lost.
        moderate = scale.min() > 1e-30 and max(scale.max(), np.abs(mean).max()) < 1e30
        narrow = moderate and np.can_cast(rows.dtype, np.float32)
        pixels = isinstance(source.inputs, Pictures) or (
            rows.dtype == np.uint8 and int(next(_pieces(rows, training)).max()) > 127
        )
        precision = "float32" if narrow else "float64"
        return cls(shape, stored, mean, scale, precision, pixels, white), rows

    @property
    def decoding(self) -> Decoding | None:
        """How pictures become such rows, if they can."""
        fits = self.pixels and len(self.shape) == 3 and self.shape[0] in (1, 3)
        return Decoding(self.shape, self.white) if fits else None

    def column_in(self, table: Table) -> str | None:
        """The table's column of pictures' file names, unless its cells are the values."""
        names = list(table.columns)
        if self.column is not None and name_key(self.column) in map(name_key, names):
            return table.find(self.column)
        if len(names) == math.prod(self.shape):
            return None
        is_wanted = self.column is not None or picture_columns(table, names)
        return picture_column(table, names) if is_wanted else None

    def encode(self, source: Source) -> Rows:
        """Other rows in the form that was learnt."""
        raw = source.inputs
        if isinstance(raw, Table) and (column := self.column_in(raw)) is not None:
            raw = named_in(raw, column)
        if isinstance(raw, Pictures):
            if self.decoding is None:
                raise DataError(
                    f"{source.name}: the model did not learn from pixels of 0 to 255, so it cannot "
                    f"take pictures. Give it arrays of shape {self.stored_shape}."
                )
            return raw.decode(self.decoding)
        if isinstance(raw, Table):
            if len(raw.columns) != math.prod(self.shape):
                raise DataError(
                    f"{source.name}: has {len(raw.columns)} columns, but the model takes rows of "
                    f"shape {self.stored_shape}."
                )
            raw = np.stack([raw.numbers(name) for name in raw.columns], axis=1)
        if isinstance(raw, np.ndarray) and raw.shape in (self.shape, self.stored_shape):
            raw = raw[None]
        return _conform(raw, self.shape, self.stored_shape, source.name)

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.asdict(self)
        if self.column is None:
            del fields["column"]
        return fields | {"mean": self.mean.tolist(), "scale": self.scale.tolist()}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "ArrayInputs":
        shape, stored = (as_ints(fields[key], key, 1) for key in ("shape", "stored_shape"))
        precision = fields["precision"]
        if not shape or math.prod(shape) != math.prod(stored) or precision not in _PRECISIONS:
            raise ValueError("the shapes or the precision are wrong")
        mean, scale = (np.array(fields[key], np.float64) for key in ("mean", "scale"))
        with np.errstate(over="ignore"):
            check_scaling(mean.astype(precision), scale.astype(precision), shape)
        white = None if fields.get("white") is None else float(fields["white"])
        if white is not None and not 1 <= white <= 2.0**128:
            raise ValueError("the level of white is wrong")
        if not isinstance(column := fields.get("column"), str | None):
            raise ValueError("the column's name is not text")
        return cls(shape, stored, mean, scale, precision, bool(fields["pixels"]), white, column)


def _model_shape(stored: tuple[int, ...]) -> tuple[int, ...]:
    if len(stored) == 3 and stored[2] <= 4 < stored[0]:
        return stored[2], stored[0], stored[1]
    return (1, *stored) if len(stored) in (0, 2) else stored


def _arrange(rows: NDArray[Any], shape: tuple[int, ...], stored: tuple[int, ...]) -> NDArray[Any]:
    """Rows as `shape`. Flat ones are taken to be in the order of the training file."""
    given = stored if rows.ndim == 2 else rows.shape[1:]
    if len(shape) == 3 and given != shape and given == (*shape[1:], shape[0]):
        return rows.reshape(len(rows), *given).transpose(0, 3, 1, 2)
    return rows.reshape(len(rows), *shape)


def _conform(rows: Rows, shape: tuple[int, ...], stored: tuple[int, ...], name: str) -> Rows:
    if rows.dtype.kind not in "biuf":
        raise DataError(f"{name}: the inputs must be real numbers, not {rows.dtype}.")
    given = tuple(rows.shape[1:])
    forms = [_squeezed(each) for each in (shape, stored, (*shape[1:], shape[0]))]
    flat = len(given) <= 1 or len(shape) == 1
    if math.prod(given) != math.prod(shape) or not (flat or _squeezed(given) in forms):
        raise DataError(f"{name}: the rows have the shape {given}, but the model takes {stored}.")
    dtype = np.float64 if rows.dtype.itemsize > 8 else rows.dtype.newbyteorder("=")
    rows = mapped(rows, lambda batch: _arrange(batch, shape, stored).astype(dtype, copy=False))
    if rows.dtype.kind == "f":
        first = 0
        for piece in _pieces(rows, np.arange(rows.shape[0])):
            if not (finite := np.isfinite(piece)).all():
                place = tuple(np.argwhere(~finite)[0])
                raise DataError(
                    f"{name}, row {first + place[0]}: holds {piece[place]}. Fill in or remove "
                    "such values; only tables may have gaps."
                )
            first += len(piece)
    return rows


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _pieces(rows: Rows, index: Index) -> Iterator[NDArray[Any]]:
    step = max(1, _VALUES_PER_PIECE // math.prod(rows.shape[1:]))
    return (rows[index[first : first + step]] for first in range(0, len(index), step))


def _declared_mean(
    mean: NDArray[Any], shape: tuple[int, ...], stored: tuple[int, ...], name: str
) -> NDArray[np.float64]:
    if mean.dtype.kind not in "iuf" or not np.isfinite(mean).all():
        raise DataError(f"{name}: its mean must be finite numbers.")
    values = mean.astype(np.float64)
    if mean.size == math.prod(shape):
        return _arrange(values.reshape(1, -1), shape, stored)[0]
    if mean.size in (1, shape[0]):
        return values.reshape(-1, *[1] * (len(shape) - 1))
    raise DataError(
        f"{name}: its mean has {mean.size:,} values, but rows of shape {shape} need one for each "
        f"channel ({shape[0]}) or for each feature ({math.prod(shape):,})."
    )
