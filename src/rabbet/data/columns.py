"""How each kind of column becomes inputs: one record of plain values for each.

A record's `read` gives its column as an array. From the arrays of all columns, by name, `inputs`
then gives one array for each of its `features`, unscaled and with NaN for a gap. `scalings` has
the Scaling of each. `read_cell` is `read` for a lone row, as `records.py` describes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rabbet.data.cells import Codes, factorize, is_no_number, tidied
from rabbet.data.dates import DAY, ORDERS, Spelling, read_times, seconds_in
from rabbet.data.errors import DataError, counted, listed, note, quoted
from rabbet.data.records import Cell, number_in
from rabbet.data.table import Table
from rabbet.data.words import Bags

Values = NDArray[np.float64]
KINDS = ("number", "trend", "plain", "category", "word")
YEAR = 365.2425 * DAY


class Feature(NamedTuple):
    """One input of a model, and the table's `column` that it comes from.

    `kind` is "number", "trend", "plain", "category" or "word". A category has `size` codes.
    """

    name: str
    column: str
    kind: str
    size: int = 0


class Scaling(NamedTuple):
    """An input is (value - centre) / scale. Training's values ran from `low` to `high`."""

    centre: float = 0.0
    scale: float = 1.0
    low: float = -math.inf
    high: float = math.inf

    @classmethod
    def learn(cls, known: Values, title: str) -> "Scaling":
        """By the median and the interquartile range, which outliers do not move."""
        with np.errstate(over="ignore", invalid="ignore"):
            low, first, median, third, high = np.quantile(known, [0, 0.25, 0.5, 0.75, 1]).tolist()
        if not math.isfinite(high - low):
            raise DataError(f"{title}: the values are too large to be scaled. Use a larger unit.")
        return cls(median, third - first or (high - low) / 2 or 1.0, low, high)

    @classmethod
    def from_json(cls, values: list[Any]) -> "Scaling":
        centre, scale, low, high = map(float, values)
        if not (scale > 0 and low <= centre <= high and math.isfinite(high - low + scale)):
            raise ValueError("a scaling is not finite, or out of order")
        return cls(centre, scale, low, high)


@dataclasses.dataclass(frozen=True)
class Numbers:
    """Scaled numbers. A gap becomes the median, and is flagged if training had `gaps` too."""

    name: str
    scaling: Scaling
    gaps: bool

    def features(self) -> list[Feature]:
        return [Feature(self.name, self.name, "number"), *_flag(self.name, self.gaps)]

    def scalings(self) -> list[Scaling]:
        return [self.scaling, *[Scaling()] * self.gaps]

    def read(self, table: Table, remark: bool) -> Values:
        return table.numbers(table.find(self.name))

    def read_cell(self, cell: Cell) -> float | None:
        return number_in(cell, self.gaps)

    def inputs(self, read: Mapping[str, Any]) -> list[NDArray[Any]]:
        values = read[self.name]
        return [values, np.isnan(values)] if self.gaps else [values]

    @classmethod
    def from_json(cls, name: str, scaling: list[Any], gaps: bool) -> "Numbers":
        return cls(name, Scaling.from_json(scaling), bool(gaps))


@dataclasses.dataclass(frozen=True)
class Categories:
    """Codes from 1, with the empty text for a gap. Any other value gets 0.

    With `others`, training had such values too, each of them too rare for a code of its own.
    """

    name: str
    categories: list[str]
    others: bool

    def features(self) -> list[Feature]:
        return [Feature(self.name, self.name, "category", len(self.categories) + 1)]

    def scalings(self) -> list[Scaling]:
        return [Scaling()]

    @functools.cached_property
    def _codes(self) -> Codes:
        return Codes(self.categories, first=1, tidy=tidied)

    def read(self, table: Table, remark: bool) -> NDArray[np.int32]:
        cells = table.columns[table.find(self.name)]
        codes = self._codes.of(cells, table.literal)
        if remark and np.count_nonzero(codes) < len(codes) and self.categories != [""]:
            unseen = cells[codes == 0]
            note(
                f"{table.name}: column {quoted(self.name)} has {counted(len(unseen), 'row')} with "
                f"an unseen {'or rare ' * self.others}category "
                f"({listed(factorize(unseen)[0], 3)}), given the reserved code."
            )
        return codes

    def read_cell(self, cell: Cell) -> int:
        return self._codes.of_one(cell, False)

    def inputs(self, read: Mapping[str, Any]) -> list[NDArray[Any]]:
        return [read[self.name]]

    @classmethod
    def from_json(cls, name: str, categories: list[str], others: bool) -> "Categories":
        return cls(name, texts_from_json(categories), bool(others))


class Part(NamedTuple):
    """Something that a date tells, which can be learnt from dates that span `least_span`."""

    kind: str
    least_span: float
    of: Callable[[Values], Values]
    size: int = 0


def _day_of_month(seconds: Values) -> Values:
    days = (seconds // DAY).astype("datetime64[D]")
    return (days - days.astype("datetime64[M]")) / np.timedelta64(1, "D") + 1


def _turn(seconds: Values, period: float) -> Values:
    return seconds % period * (2 * math.pi / period)


PARTS = {
    "trend": Part("trend", DAY, lambda t: t),
    "time of day": Part("number", 0, lambda t: t % DAY),
    "sine of day": Part("plain", 0, lambda t: np.sin(_turn(t, DAY))),
    "cosine of day": Part("plain", 0, lambda t: np.cos(_turn(t, DAY))),
    # Monday is 1, and 1970 began on a Thursday.
    "weekday": Part("category", 7 * DAY, lambda t: (t // DAY + 3) % 7 + 1, 8),
    "day of month": Part("number", 90 * DAY, _day_of_month),
    "time of year": Part("number", 360 * DAY, lambda t: t % YEAR),
    "sine of year": Part("plain", 360 * DAY, lambda t: np.sin(_turn(t, YEAR))),
    "cosine of year": Part("plain", 360 * DAY, lambda t: np.cos(_turn(t, YEAR))),
}


@dataclasses.dataclass(frozen=True)
class Dates:
    """Some of the PARTS of dates, and the seconds since those of earlier columns.

    A cell that is no date is refused, unless training had `strays` too: then it is a gap.
    """

    name: str
    spelling: Spelling
    parts: dict[str, Scaling]
    since: dict[str, Scaling]
    gaps: bool
    strays: bool

    def features(self) -> list[Feature]:
        name = self.name
        return [
            *(Feature(f"{name}: {p}", name, PARTS[p].kind, PARTS[p].size) for p in self.parts),
            *(Feature(f"{name}: since {start}", name, "number") for start in self.since),
            *_flag(name, self.gaps),
        ]

    def scalings(self) -> list[Scaling]:
        # A weekday's code and a sine are right as they are.
        scaled = {part: PARTS[part].kind in ("number", "trend") for part in self.parts}
        parts = [scaling if scaled[part] else Scaling() for part, scaling in self.parts.items()]
        return [*parts, *self.since.values(), *[Scaling()] * self.gaps]

    def read(self, table: Table, remark: bool) -> Values:
        name = table.find(self.name)
        seconds, strays, spelling = read_times(table, name, self.spelling)
        if np.count_nonzero(strays):
            row = int(strays.argmax())
            fault = f"{table.place(row, name)}: {quoted(table.columns[name][row])} is not a date"
            if not self.strays:
                raise DataError(f"{fault}. Write it as in 2024-03-25, or leave the cell empty.")
            note(f"{fault}, and is taken for a gap ({counted(strays.sum(), 'such cell')}).")
        if self.spelling.order and spelling.order not in ("", self.spelling.order):
            note(
                f"{table.name}: column {quoted(name)} is read in the order {spelling.order}, "
                f"though training had {self.spelling.order}."
            )
        return seconds

    def read_cell(self, cell: Cell) -> np.float64 | None:
        if is_no_number(str(cell)):
            return np.float64("nan") if self.gaps else None
        seconds = seconds_in(str(cell), self.spelling)
        return None if seconds is None else np.float64(seconds)

    def inputs(self, read: Mapping[str, Any]) -> list[NDArray[Any]]:
        seconds = read[self.name]
        values: list[NDArray[Any]] = [PARTS[part].of(seconds) for part in self.parts]
        values += [seconds - read[start] for start in self.since]
        return [*values, np.isnan(seconds)] if self.gaps else values

    @classmethod
    def from_json(
        cls,
        name: str,
        spelling: list[str],
        parts: dict[str, Any],
        since: dict[str, Any],
        gaps: bool,
        strays: bool,
    ) -> "Dates":
        parts, since = (
            {key: Scaling.from_json(values) for key, values in dict(each).items()}
            for each in (parts, since)
        )
        order, mark = texts_from_json(spelling)
        if order not in ("", *ORDERS) or parts.keys() - PARTS.keys():
            raise ValueError("a date's order or part is unknown")
        return cls(name, Spelling(order, mark), parts, since, bool(gaps), bool(strays))


@dataclasses.dataclass(frozen=True)
class Words:
    """Free text, with an input for each of `words`. Those are kept sparse, and not scaled."""

    name: str
    words: list[str]

    def features(self) -> list[Feature]:
        return [Feature(f"{self.name}: {word}", self.name, "word") for word in self.words]

    @functools.cached_property
    def _places(self) -> dict[str, int]:
        return {word: place for place, word in enumerate(self.words)}

    def read(self, table: Table) -> Bags:
        return Bags(table.columns[table.find(self.name)], self._places)

    def read_cell(self, cell: Cell) -> Bags:
        return Bags(np.array([cell], object), self._places)

    @classmethod
    def from_json(cls, name: str, words: list[str]) -> "Words":
        if len(set(texts_from_json(words))) < len(words):
            raise ValueError("a word is repeated")
        return cls(name, words)


Column = Numbers | Categories | Dates | Words


def texts_from_json(values: Any) -> list[str]:
    """A stored list that has to be of texts."""
    if not isinstance(values, list) or set(map(type, values)) - {str}:
        raise ValueError("a name, category or word is not text")
    return values


def _flag(name: str, gaps: bool) -> list[Feature]:
    return [Feature(f"{name}: missing", name, "plain")] if gaps else []
