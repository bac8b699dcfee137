"""Dates and times in their usual spellings, as seconds since 1970."""

import functools
import math
import re
from collections import Counter
from datetime import UTC, date, datetime
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rabbet.data.cells import factorize, is_no_number
from rabbet.data.errors import DataError, quoted
from rabbet.data.table import Table

DAY = 86_400
ORDERS = ("dmy", "mdy", "ymd")
_EPOCH = datetime(1970, 1, 1)
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
MONTHS = {
    name[:length]: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for length in (3, 4, 9)
}
_ISO = re.compile(r"\d{4}-\d\d-\d\d|(?:19|20)\d{6}(?:T|$)", re.ASCII)
_CLOCK = re.compile(
    r"(\d\d?):(\d\d)(?::(\d\d(?:[.,]\d+)?))? ?(?:([ap])\.?m\.?)?"
    r" ?(?:z|utc|gmt|[ecmp][sd]?t|ces?t|[bij]st|ae[sd]t)?(?:([+-])(\d\d):?(\d\d)?)?",
    re.ASCII,
)
_AROUND_DAY = re.compile(r"^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? |(?:,| at|(?<=\d)t)$")
_LONGEST = 60
_DAY, _MONTH = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?", r"(?P<month>[a-z]{3,9})\.?"
_SELF_EVIDENT = [
    re.compile(pattern, re.ASCII)
    for pattern in (
        r"(?P<year>\d{4})(?P<mark>[-/.])(?P<month>\d\d?|[a-z]{3})(?P=mark)(?P<day>\d\d?)",
        r"(?P<year>\d{4})年(?P<month>\d\d?)月(?P<day>\d\d?)日",
        rf"{_DAY}[-/ ]?(?:of )?{_MONTH},?[-/ ]?(?P<year>\d\d|\d{{4}})",
        rf"{_MONTH}[-/ ]{_DAY},?[-/ ](?P<year>\d\d|\d{{4}})",
        rf"{_MONTH}[-/ ](?P<year>\d{{4}})",
        r"(?P<year>(?:19|20)\d\d)[-/](?P<month>\d\d)",
        r"(?P<month>\d\d)/(?P<year>(?:19|20)\d\d)",
        r"(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)\.0",
    )
]
_VERSION = re.compile(r"\d\.\d+\.\d\d", re.ASCII)
_ALL_NUMBERS = re.compile(r"(\d\d?)([-/.]) ?(\d\d?)\2 ?(\d\d|\d{4})", re.ASCII)
# The midnight under each of ORDERS, and the mark between the numbers if the order matters.
_Day = tuple[float, float, float, str]
_NO_DAY = (math.nan, math.nan, math.nan, "")
_READING = np.dtype([("time", "f8"), *((order, "f8") for order in ORDERS), ("mark", "U1")])


class Spelling(NamedTuple):
    """How a column writes a date that is all numbers: one of ORDERS, and the mark between them."""

    order: str = ""
    mark: str = ""


class Times(NamedTuple):
    """A column's seconds, with NaN for gaps and for `strays`, the cells that are something else.

    A time with no date falls on the first day of 1970. One with an offset is taken to UTC.
    """

    seconds: NDArray[np.float64]
    strays: NDArray[np.bool]
    spelling: Spelling


class UnsettledOrder(DataError):
    """Dates that may have the day or the month first."""


def check_order(order: str | None) -> None:
    """Refuse a `date_order` that is none of ORDERS."""
    if order not in (None, *ORDERS):
        raise DataError(f"date_order must be 'dmy', 'mdy' or 'ymd', not {order!r}.")


def looks_like_dates(cells: NDArray[Any]) -> bool:
    """Whether nine in ten of a sample's filled cells, or of its distinct ones, are dates or times.

    1.2.10 is a version, unless it is among dates that no version resembles.
    """
    filled = cells[cells == cells] if cells.dtype.kind in "iuf" else cells[cells != ""]
    sample = map(str, filled[:: len(filled) // 200 + 1].tolist())
    counts = Counter(text for text in sample if not is_no_number(text))
    dates = list(filter(_is_date, counts))
    if 2 * sum(_VERSION.fullmatch(text) is not None for text in dates) >= len(dates):
        return False
    return (
        len(dates) >= 0.9 * len(counts)
        or sum(map(counts.__getitem__, dates)) >= 0.9 * counts.total()
    )


def _is_date(text: str) -> bool:
    time, day_first, month_first, year_first, _ = _reading(text)
    return any(not math.isnan(day + time) for day in (day_first, month_first, year_first))


def read_times(table: Table, name: str, learnt: Spelling | None = None) -> Times:
    """A column's dates, in the order that it proves, else the table's, else the `learnt` one."""
    if name not in table.readings:
        table.readings[name] = _Readings.of(table.columns[name])
    seconds, filled, marks = table.readings[name]
    spelling = Spelling()
    if marks:
        custom = learnt.order if learnt and marks == {learnt.mark} else None
        spelling = Spelling(_order(table, name, seconds, min(marks), custom), min(marks))
    chosen = seconds[:, ORDERS.index(spelling.order or "dmy")]
    return Times(chosen, filled & np.isnan(chosen), spelling)


def seconds_in(text: str, learnt: Spelling) -> float | None:
    """A lone cell's date, if it can be read in one way only, or in the `learnt` one."""
    time, *days, mark = _reading(text)
    if mark and not (learnt.order and mark == learnt.mark):
        return None
    seconds = days[ORDERS.index(learnt.order or "dmy")] + time
    return None if math.isnan(seconds) else seconds


class _Readings(NamedTuple):
    """Each row's seconds under each of ORDERS, and the marks in dates whose order matters."""

    seconds: NDArray[np.float64]
    filled: NDArray[np.bool]
    marks: set[str]

    @classmethod
    def of(cls, cells: NDArray[Any]) -> "_Readings":
        distinct, which = factorize(cells)
        texts = list(map(str, distinct))
        found = np.fromiter(map(_reading, texts), _READING, len(texts))
        filled = np.array([not is_no_number(text) for text in texts], bool)
        seconds = np.stack([found[order] + found["time"] for order in ORDERS], axis=1)
        return cls(seconds[which], filled[which], set(found["mark"].tolist()) - {""})


def _order(
    table: Table, name: str, seconds: NDArray[np.float64], mark: str, custom: str | None
) -> str:
    """Which of ORDERS reads every date, given the `seconds` that each makes of each row."""
    preferred = table.date_order or custom
    # Nobody who writes 25/03/24 or 25.03.24 expects to be asked whether 25 is the year.
    orders = ORDERS if mark == "-" or preferred == "ymd" else ORDERS[:2]
    valid = ~np.isnan(seconds[:, : len(orders)])
    dates = valid.any(axis=1)
    fitting = np.flatnonzero(valid[dates].all(axis=0)).tolist()
    cells = table.columns[name]
    if not fitting:
        row, other = ((dates & ~valid[:, place]).argmax() for place in (0, 1))
        raise UnsettledOrder(
            f"{table.place(int(row), name)}: {quoted(cells[row])} and {quoted(cells[other])} have "
            "the day and the month in different orders. Write all the dates one way."
        )
    if preferred in [orders[place] for place in fitting]:
        return str(preferred)
    doubtful = dates & (np.ptp(seconds[:, fitting], axis=1) > 0)
    if doubtful.any():
        row = doubtful.argmax()
        options = " or ".join(f"--date-order {orders[place]}" for place in fitting)
        raise UnsettledOrder(
            f"{table.place(int(row), name)}: no date proves which part of {quoted(cells[row])} is "
            f"the day. Give {options}."
        )
    # 01/01/2024 reads alike both ways, and so teaches nothing about other files.
    return orders[fitting[0]] if len(fitting) == 1 else ""


def _reading(text: str) -> tuple[float, float, float, float, str]:
    """A cell's time, and its _Day."""
    if _ISO.match(text):
        try:
            moment = datetime.fromisoformat(text)
            if moment.tzinfo is not None:
                moment = moment.astimezone(UTC).replace(tzinfo=None)
            return (moment - _EPOCH).total_seconds(), 0.0, 0.0, 0.0, ""
        except (ValueError, OverflowError):
            pass  # It may go on in another way, as in 2024-03-02 3:15 PM.
    if len(text) > _LONGEST:
        return 0.0, *_NO_DAY
    # A million moments have few days and few times between them, so those are cached apart.
    colon = text.find(":")
    if colon < 1:
        return 0.0, *_day(text)
    if colon >= 4 and text[colon - 4 : colon].isdigit():  # As in 25/Mar/2024:14:30:05.
        return _time_of_day(text[colon + 1 :]), *_day(text[:colon])
    cut = colon - 2 if text[colon - 2 : colon].isdigit() else colon - 1
    if cut and text[-5:-4] == " " and text[-4:].isdigit():  # As in Mon Mar 25 14:30:05 2024.
        return _time_of_day(text[cut:-5]), *_day(text[:cut] + text[-4:])
    return _time_of_day(text[cut:]), *(_day(text[:cut]) if cut else (0.0, 0.0, 0.0, ""))


@functools.lru_cache(1 << 15)
def _day(text: str) -> _Day:
    text = _AROUND_DAY.sub("", " ".join(text.lower().split()))
    if found := _ALL_NUMBERS.fullmatch(text):
        first, mark, second, last = found.groups()
        year_first = _midnight(first, second, last) if len(first) == len(last) else math.nan
        return _midnight(last, second, first), _midnight(last, first, second), year_first, mark
    for pattern in _SELF_EVIDENT:
        if found := pattern.fullmatch(text):
            day = _midnight(found["year"], found["month"], found.groupdict().get("day", "1"))
            return day, day, day, ""
    return _NO_DAY


@functools.lru_cache(1 << 17)
def _time_of_day(text: str) -> float:
    clock = _CLOCK.fullmatch(" ".join(text.lower().split()))
    if clock is None:
        return math.nan
    hours, minutes, seconds, half, sign, zone_hours, zone_minutes = clock.groups("0")
    hour, second = int(hours), float(seconds.replace(",", "."))
    if hour > (23 if half == "0" else 12) or int(minutes) > 59 or second >= 61:
        return math.nan
    if half != "0":
        hour = hour % 12 + 12 * (half == "p")
    offset = (60 * int(zone_hours) + int(zone_minutes)) * (-1 if sign == "-" else 1)
    return 60 * (60 * hour + int(minutes) - offset) + second


def _midnight(year: str, month: str, day: str) -> float:
    number = int(year)
    if len(year) == 2:
        number += 2000 if number < 69 else 1900  # As POSIX has it.
    try:
        found = date(number, MONTHS.get(month) or int(month), int(day))
    except ValueError:
        return math.nan
    return float((found.toordinal() - _EPOCH.toordinal()) * DAY)
