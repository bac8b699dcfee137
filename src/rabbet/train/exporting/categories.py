"""`data.cells.Codes` in a graph: exact matches, and then those that are spelt another way."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from datetime import datetime, time

from rabbet.data.cells import MISSING, Codes, gap_numbers, meaning
from rabbet.train.exporting import strings
from rabbet.train.exporting.builder import DOUBLE, INT64, Value, joined
from rabbet.train.exporting.strings import WHITESPACE, one_of

_ABSENT, _UNSURE = -1, -2
_MOST_STOPS = 3
_PLAIN_DATE = r"\d{4}-\d\d-\d\d(?:[ t]\d\d:\d\d:\d\d)?"
# These take in all that `meaning` reads as a number or a date, and a little more.
_ANY_NUMBER = r"[(+\-−$€£¥ ]*[\d.,'’ ]*\d[\d.,'’ ]*(?:e[+\-−]?\d+)?[$€£¥%). ]*|.*[％-９].*"
_ANY_DATE = r"\d{4}-?(?:\d\d-?\d\d|w\d\d).*"
_ODD_WITHIN = "{0}.*{1}.*{0}".format(one_of(WHITESPACE, True), one_of(set(WHITESPACE) - {" "}))


def codes_of(
    cells: Mapping[str, Value],
    columns: Mapping[str, Codes],
    tidies: bool,
    missing: Sequence[str] | None,
) -> dict[str, Value]:
    """Each column's codes. With `tidies`, the Codes pass texts through `tidied`.

    All columns go through one set of nodes, as one vector in which a key starts with its column.
    """
    if not columns:
        return {}
    matrix = joined([cells[name].op("Unsqueeze", [0]) for name in columns], 0)
    builder, shape = matrix.builder, matrix.op("Shape")
    texts = strings.emptied(matrix.op("Reshape", [-1]), MISSING if missing is None else missing)
    (owners,) = builder.node("Expand", [[[place] for place in range(len(columns))], shape])
    reader = _Reader(list(columns.values()), owners.op("Reshape", [-1]), tidies, missing)
    exact = reader.find(texts, reader.exact)
    codes = builder.if_any(exact < 0, lambda: reader.loosely(texts, exact), exact, INT64)
    codes = codes.op("Reshape", shape, allowzero=1)
    rows = {name: codes.op("Gather", place) for place, name in enumerate(columns)}
    return {
        name: row.refusing(row < 0, f"column {name!r}: spell the category as in training")
        for name, row in rows.items()
    }


def _spellings(moment: datetime) -> list[str]:
    """Those that fit _PLAIN_DATE."""
    if moment.tzinfo or moment.microsecond:
        return []
    days = [moment.date().isoformat()] if moment.time() == time() else []
    return [moment.isoformat(" "), moment.isoformat("t"), *days]


class _Reader:
    """The tables of all columns, and `owners`, the column of each cell."""

    def __init__(
        self, columns: list[Codes], owners: Value, tidies: bool, missing: Sequence[str] | None
    ) -> None:
        self._owners, self._tidies = owners, tidies
        self._prefixes = self._per_cell([f"{place}:" for place in range(len(columns))])
        self.exact: list[dict[str, int]] = []
        self._loose: list[dict[str, int]] = []
        self._numbers: list[dict[float, int]] = []
        self._has_dates: list[bool] = []
        for codes in columns:
            gap = codes.of_one("", True)
            apart = {unicodedata.normalize("NFD", text): n for text, n in codes.exact.items()}
            self.exact.append({"": gap} | apart | codes.exact)
            loose = {text: codes.loose[meaning(text)] for text in map(codes.tidy, codes.exact)}
            dates = {key: n for key, n in codes.loose.items() if isinstance(key, datetime)}
            loose |= {text: n for moment, n in dates.items() for text in _spellings(moment)}
            # `stripped` makes spaces of tabs within a cell, so such a category must not go unseen.
            loose = {re.sub(r"\s", " ", text): 0 for text in loose} | loose
            stops = ["." * count for count in range(_MOST_STOPS * tidies + 1)]
            self._loose.append({t.casefold() + end: n for t, n in loose.items() for end in stops})
            numbers = {key: n for key, n in codes.loose.items() if isinstance(key, float)}
            self._numbers.append(numbers | dict.fromkeys(gap_numbers(missing or ()), gap))
            self._has_dates.append(bool(dates))

    def _per_cell(self, values: list[str] | list[bool]) -> Value:
        return self._owners.builder.node("Gather", [values, self._owners])[0]

    def find(self, texts: Value, tables: list[dict[str, int]]) -> Value:
        """Each cell's code in its column's table, or _ABSENT."""
        keys = {f"{n}:{text}": code for n, each in enumerate(tables) for text, code in each.items()}
        return self._prefixes.op("StringConcat", texts).looked_up(keys, _ABSENT)

    def loosely(self, cells: Value, exact: Value) -> Value:
        """The codes, given those of the `exact` matches: 0 for an unseen one, or _UNSURE."""
        texts, odd = strings.stripped(cells), cells.matches(f".*{_ODD_WITHIN}.*")
        padded = odd.where(_ABSENT, self.find(texts, self.exact))
        keys, unsure = self._folded(texts)
        is_plain = texts.matches(strings.PLAIN_NUMBER)
        loose = self.find(keys, self._loose)
        if any(self._numbers):
            by_value = is_plain.where(self._by_value(is_plain.where(texts, "0")), _ABSENT)
            loose = (by_value < 0).where(loose, by_value)
        numeric = self._per_cell(list(map(bool, self._numbers)))
        unsure |= numeric & keys.matches(_ANY_NUMBER) & ~is_plain
        dated = self._per_cell(self._has_dates)
        unsure |= dated & keys.matches(_ANY_DATE) & ~keys.matches(_PLAIN_DATE)
        unsure |= keys.matches(rf".*\.{{{_MOST_STOPS + 1}}}") & self._tidies
        # Look-alikes share the code 0, and the exact match that tells them apart may be missed.
        missed = loose.equals(0) & (odd | ~texts.matches("[[:ascii:]]*"))
        unsure = (unsure & (loose < 0)) | missed | (odd & (loose > 0) & (not self._tidies))
        loose = unsure.where(_UNSURE, loose.op("Max", 0))
        return (exact < 0).where((padded < 0).where(loose, padded), exact)

    def _folded(self, texts: Value) -> tuple[Value, Value]:
        alphabet = set("".join(key for table in self._loose for key in table) + " .")
        if any(self._numbers) or any(self._has_dates):
            alphabet.update("0123456789+-−,'’()%$€£¥:etwz")
        parts = strings.parts_of("".join(alphabet))
        form = "NFKC" if self._tidies else "NFC"
        keys, unsure = strings.folded(
            texts, form, alphabet, lambda _, new: strings.parts_of(new) <= parts
        )
        return strings.join(*strings.split(keys), " ") if self._tidies else keys, unsure

    def _by_value(self, texts: Value) -> Value:
        # Adding zero makes 0 of -0.
        names = {number + 0.0: repr(number + 0.0) for each in self._numbers for number in each}
        tables = [{names[number]: n for number, n in each.items()} for each in self._numbers]
        numbers = texts.cast(DOUBLE)
        return self.find(numbers.equals(0.0).where(0.0, numbers).looked_up(names, ""), tables)
