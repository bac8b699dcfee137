"""What the text in a table's cells means: a number, a category, or nothing."""

import contextlib
import functools
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from datetime import datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rabbet.data.errors import listed, note

TEXT = np.dtypes.StringDType()
MISSING = frozenset(["", "?", "na", "n/a", "#n/a", "<na>", "nan", "null", "\\n"])
# These are good names for a category, but among numbers they stand for a gap.
NO_NUMBER = MISSING | {"none", "-", "--", "–", "—", "."}
_FULL_WIDTH = {ord(plain) + 0xFEE0: plain for plain in "0123456789+-.,%"}
_SIGNS = _FULL_WIDTH | str.maketrans(
    {"−": "-", "\xa0": " ", "\u202f": " ", "\u2009": " ", "’": "'"}
)
_UNITS = re.compile(r"^([+-]?)[$€£¥] ?| ?[$€£¥]$")
# Any letter but those of an exponent and of "inf".
_LETTER = re.compile(r"[^\W\d_EeIiNnFf]")
_NUMBER = {
    decimal: re.compile(
        rf"[+-]?(?:(?:[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+|\d+)(?:[{decimal}]\d*)?|[{decimal}]\d+)"
        r"(?:[eE][+-]?\d+)?",
        re.ASCII,
    )
    for decimal, group in (".,", ",.")
}


def is_missing(text: str) -> bool:
    """Whether a cell says that there is no value."""
    return text.casefold() in MISSING


def is_no_number(text: str) -> bool:
    """Whether a cell among numbers or dates says that there is none."""
    return text.casefold() in NO_NUMBER


def to_number(text: str, decimal: str) -> float | None:
    """The number in a cell, NaN if it is missing, or None if it is something else."""
    if is_no_number(text):
        return math.nan
    if _LETTER.search(text):
        return None
    text = text.translate(_SIGNS)
    sign, divisor = 1, 1
    if text[0] == "(" and text[-1] == ")":
        text, sign = text[1:-1], -1
    if text.endswith("%"):
        text, divisor = text[:-1].rstrip(), 100
    text = _UNITS.sub(r"\1", text)
    if not _NUMBER[decimal].fullmatch(text):
        return sign * float(text) if text.lower() in ("inf", "+inf", "-inf") else None
    digits = re.sub("[, ']" if decimal == "." else "[. ']", "", text).replace(",", ".")
    return sign * float(digits) / divisor


def gap_numbers(words: Iterable[str]) -> set[float]:
    """The numbers among a user's words for a gap."""
    found = (to_number(word, ".") for word in words if not is_no_number(word))
    numbers = {number for number in found if number is not None}
    # -99.9 is another number once it has been a float32.
    return numbers | {float(np.float32(each)) for each in numbers if abs(each) < 2**20}


class GapWords:
    """A user's words and numbers for a gap, in a table that may have a given `decimal` mark."""

    def __init__(self, words: Collection[str], decimal: str | None = None) -> None:
        self._texts = {word.casefold() for word in words}
        self.numbers, self._decimal = gap_numbers(words), decimal or "."

    def __contains__(self, cell: str | float) -> bool:
        if not isinstance(cell, str):
            return cell in self.numbers
        if (named := cell.casefold() in self._texts) or not self.numbers:
            return named
        # -999 is also written -999.0, or -999,0.
        number = to_number(cell, self._decimal)
        return (to_number(cell, ",") if number is None else number) in self.numbers


def to_numbers(cells: NDArray[Any], decimal: str) -> tuple[NDArray[np.float64], NDArray[np.bool]]:
    """A column's numbers, with NaN for the others, and which cells are neither number nor gap."""
    values = _plain_numbers(cells, decimal)
    if values is not None:
        return values, np.zeros(len(cells), bool)
    distinct, which = factorize(cells)
    numbers = [to_number(text, decimal) for text in distinct]
    wrong = np.array([number is None for number in numbers], bool)
    return np.array(numbers, np.float64)[which], wrong[which]


def _plain_numbers(cells: NDArray[Any], decimal: str) -> NDArray[np.float64] | None:
    """The whole column in NumPy, if it has no units, no grouping and no text."""
    if any(to_number(text, decimal) is None for text in cells[:20].tolist()):
        return None
    # float() reads "1_2" as twelve.
    if any(has(cells, mark).any() for mark in ("_" if decimal == "." else "_.")):
        return None
    if decimal == ",":
        cells = np.strings.replace(cells, ",", ".")
    try:
        return cells.astype(np.float64)
    except ValueError:
        short = np.flatnonzero(np.strings.str_len(cells) <= max(map(len, NO_NUMBER)))
    distinct, which = factorize(cells[short])
    cells = cells.copy()
    cells[short[np.array(list(map(is_no_number, distinct)), bool)[which]]] = "nan"
    try:
        return cells.astype(np.float64)
    except ValueError:
        return None


def has(cells: NDArray[Any], mark: str) -> NDArray[np.bool]:
    """Which cells contain `mark`."""
    return np.strings.find(cells, mark) >= 0


def decimal_evidence(cells: NDArray[Any]) -> tuple[str | None, int | None]:
    """The decimal mark that a column's cells prove, and a row that reads both ways (1,234)."""
    votes: Counter[str] = Counter()
    doubtful = None
    for mark in ".,":
        rows = np.flatnonzero(has(cells, mark))
        stride = len(rows) // 500 + 1
        for row in rows[::stride].tolist():
            point, comma = to_number(cells[row], "."), to_number(cells[row], ",")
            if (point is None) != (comma is None):
                votes["." if comma is None else ","] += stride
            elif point is not None and not math.isnan(point) and doubtful is None:
                doubtful = row
    return (votes.most_common(1)[0][0] if votes else None), doubtful


def factorize(values: NDArray[Any]) -> tuple[list[Any], NDArray[np.intp]]:
    """The distinct values, as Python's own, and the place of each value among them."""
    if len(values) == 1:
        return values.tolist(), np.zeros(1, np.intp)
    if values.dtype.kind in "biuf":
        distinct, which = np.unique(values, return_inverse=True)
        return distinct.tolist(), which
    # Hashing is linear, where NumPy would sort the strings.
    items = values.tolist()
    places = {item: place for place, item in enumerate(dict.fromkeys(items))}
    return list(places), np.fromiter(map(places.__getitem__, items), np.intp, len(items))


def category(value: object, literal: bool = False) -> str:
    """The text that stands for a category; the empty text is the category of missing values.

    In a `literal` table, words such as NA are categories like any other.
    """
    text = unicodedata.normalize("NFC", str(value))
    return "" if is_missing(text) and not (literal and isinstance(value, str)) else text


def tidied(text: str) -> str:
    """A text without its letter case, its odd spaces and letter forms, and its full stop."""
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".")


def note_look_alikes(title: str, categories: Iterable[str]) -> None:
    """Say if two categories differ only as a slip of the hand would: York and york."""
    seen: dict[str, str] = {}
    for text in categories:
        key = tidied(text)
        # Single letters, such as a and A, are meant to differ.
        if len(key) > 1 and seen.setdefault(key, text) != text:
            note(f"{title} has both {listed([seen[key], text])}, which are kept apart.")
            return


class Codes:
    """Numbers the `known` categories from `first`. Any other value gets the number before that.

    A spreadsheet turns true into TRUE, and pandas turns 1 into 1.0 and gives a date a time,
    so a value with no exact match may take a category that is only spelt another way.
    Both are passed through `tidy` for that.
    """

    def __init__(
        self, known: Sequence[Any], first: int = 0, tidy: Callable[[str], str] = str
    ) -> None:
        self.tidy = tidy
        self.exact = {category(each, True): code for code, each in enumerate(known, first)}
        self._unknown = first - 1

    @functools.cached_property
    def loose(self) -> dict[object, int]:
        """The code for each `meaning`."""
        loose: dict[object, int] = {}
        for text, code in self.exact.items():
            key = meaning(self.tidy(text))
            loose[key] = self._unknown if key in loose else code
        return loose

    def of_one(self, value: object, literal: bool) -> int:
        """The number of one value."""
        text = category(value, literal)
        code = self.exact.get(text)
        if code is None:
            return self.loose.get(meaning(self.tidy(text)), self._unknown)
        return code

    def of(self, values: NDArray[Any], literal: bool = False) -> NDArray[np.int32]:
        """The number of each value."""
        if len(values) == 1:
            return np.array([self.of_one(values.item(), literal)], np.int32)
        distinct, which = factorize(values)
        return np.array([self.of_one(value, literal) for value in distinct], np.int32)[which]


def meaning(text: str) -> object:
    """What all spellings of a category share: a number, a date, or the text without its case."""
    number = to_number(text.replace(",", "."), ".")
    if number is None:
        with contextlib.suppress(ValueError):
            return datetime.fromisoformat(text)
    # Beyond 2**53 distinct identifiers would round to one float.
    return number if number is not None and abs(number) < 2**53 else text.casefold()
