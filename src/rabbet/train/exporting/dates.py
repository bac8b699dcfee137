"""`data.dates` in a graph, for the commoner spellings, and the parts of dates."""

import math
from collections.abc import Callable, Sequence

from rabbet.data.cells import NO_NUMBER, gap_numbers
from rabbet.data.columns import YEAR, Dates
from rabbet.data.dates import DAY, MONTHS, Spelling
from rabbet.train.exporting import strings
from rabbet.train.exporting.builder import DOUBLE, Value

_EPOCH = 719_468.0  # days from 1 March of the year 0 to 1970
_NAMES = {text: str(number) for name, number in MONTHS.items() for text in (name, name.title())}
_NAME = f"(?:{'|'.join(_NAMES)})"
_MINUTES, _SECONDS = r"(?:[01]?\d|2[0-3]):[0-5]\d", r":[0-5]\d"
_OFFSET = r"(?:[01]\d|2[0-3]):[0-5]\d"
_COMPACT = r"(?:19|20)\d{6}(?:\.0)?"
_MONTH_ALONE = r"(?:19|20)\d\d[-/]\d\d"
_FIELDS = 8  # three of the day, three of the time and two of the offset


def spellings(spelling: Spelling) -> str:
    """Examples of what the graph reads."""
    fields = {"d": "25", "m": "03", "y": "2024" if spelling.order != "ymd" else "24"}
    own = [spelling.mark.join(map(fields.__getitem__, spelling.order))] if spelling.order else []
    return ", ".join([*own, "2024-03-25", "2024-03-25T14:30:00+01:00", "25 Mar 2024 2:30 PM"])


def _days(year: Value, month: Value) -> Value:
    """From 1970 to the first of a month. Years are counted from March, so leap days come last."""
    months = year * 12.0 + month - 3.0
    years, rest = months // 12, months % 12
    leap_days = years // 4 - years // 100 + years // 400
    return years * 365.0 + leap_days + (rest * 153.0 + 2.0) // 5 - _EPOCH


def _forms(spelling: Spelling) -> list[tuple[str, str]]:
    """Patterns of a day, each with the order of its fields."""
    year, mark = r"(?:\d\d|[1-9]\d{3})", strings.escaped(spelling.mark)
    forms = [
        ("|".join(rf"[1-9]\d{{3}}{each}\d\d?{each}\d\d?" for each in "-/"), "ymd"),
        (rf"\d\d?[-/ ]{_NAME}[-/ ]{year}", "dmy"),
        (rf"{_NAME} \d\d?,? {year}", "mdy"),
    ]
    if spelling.order == "ymd":
        forms.append((rf"\d\d{mark}\d\d?{mark}\d\d", "ymd"))
    elif spelling.order:
        # 1.2.10 is a version.
        short = "" if spelling.mark == "." else "?"
        own = rf"\d\d?{mark}\d\d?{mark}[1-9]\d{{3}}|\d\d{short}{mark}\d\d?{mark}\d\d"
        forms.append((own, spelling.order))
    return forms


def _fields(texts: Value, dotted: bool) -> list[Value]:
    """The numbers in cells that are known to be dates, with zeros after them."""
    changes = dict.fromkeys(["AM", "PM", *"-/,:T+Z", *"." * dotted], " ")
    padded = strings.replaced(texts, changes).op("StringConcat", " 0" * _FIELDS)
    # A last cell keeps the matrix wide when there are no rows.
    pieces = strings.split(padded.op("Concat", [" 0" * _FIELDS], axis=0))[0]
    pieces = pieces.op("Slice", [0, 0], [-1, _FIELDS])
    named = pieces.looked_up(_NAMES, "")
    numbers = named.equals("").where(pieces, named).cast(DOUBLE)
    return [numbers.column(place) for place in range(_FIELDS)]


def seconds_of(cells: Value, column: Dates, missing: Sequence[str] | None) -> Value:
    """Seconds since 1970, with NaN for a gap. A cell in any other spelling is refused."""
    texts = strings.stripped(strings.emptied(cells, NO_NUMBER | set(missing or ())))
    texts = strings.emptied_by_value(texts, gap_numbers(missing or ()))
    gaps = texts.matches(r"\D*" if column.strays else "")
    dotted = column.spelling.mark == "."
    fraction = "" if dotted else r"(?:\.\d{1,6}0{0,3})?"
    halves = rf"(?:0?\d|1[0-2]):[0-5]\d(?:{_SECONDS})? ?[AP]M"
    clock = rf"{_MINUTES}(?:Z?|{_SECONDS}{fraction}(?:Z?|[+-]{_OFFSET}))|{halves}"
    # A time with no date falls on the first day.
    texts = texts.matches(clock).where("1970-01-01 ", "").op("StringConcat", texts)
    monthly = texts.matches(_MONTH_ALONE)
    forms = [
        (texts.matches(f"(?:{day})(?:[ T](?:{clock}))?"), order)
        for day, order in _forms(column.spelling)
    ]
    forms.append((monthly, "ymd"))
    known = texts.matches(_COMPACT)
    for fits, _ in forms:
        known |= fits
    *first, hour, minute, second, zone_hour, zone_minute = _fields(known.where(texts, "0"), dotted)

    parts = {"y": first[0] // 10_000, "m": first[0] // 100 % 100, "d": first[0] % 100}
    for fits, order in forms:
        parts = {key: fits.where(first[order.index(key)], other) for key, other in parts.items()}
    year, month, day = parts["y"], parts["m"], monthly.where(1.0, parts["d"])
    year = (year < 69.0).where(year + 2000.0, (year < 100.0).where(year + 1900.0, year))
    days = _days(year, month) + day - 1.0
    known &= (month > 0.0) & (month < 13.0) & (day > 0.0) & (days < _days(year, month + 1.0))

    hour = texts.matches(".*M").where(hour % 12 + texts.matches(".*PM").where(12.0, 0.0), hour)
    offset = (zone_hour * 60.0 + zone_minute) * texts.matches(f".*-{_OFFSET}").where(-1.0, 1.0)
    seconds = days * float(DAY) + ((hour * 60.0 + minute - offset) * 60.0 + second)
    message = f"column {column.name!r}: write the date as in 2024-03-25 or 2024-03-25T14:30:00"
    return gaps.where(math.nan, seconds).refusing(~(known | gaps), message)


def _day_of_month(seconds: Value) -> Value:
    days = seconds // DAY
    # Months of the mean length are never out by more than one.
    month = days // (YEAR / DAY / 12) + 1.0
    year = days * 0.0 + 1970.0
    before, start, after = (_days(year, month + step) for step in (-1.0, 0.0, 1.0))
    return days - (days < start).where(before, (days < after).where(start, after)) + 1.0


def _wave(period: float, phase: float) -> Callable[[Value], Value]:
    return lambda seconds: (seconds % period * (2 * math.pi / period) + phase).op("Sin")


PARTS: dict[str, Callable[[Value], Value]] = {
    "trend": lambda seconds: seconds,
    "time of day": lambda seconds: seconds % DAY,
    "sine of day": _wave(DAY, 0.0),
    "cosine of day": _wave(DAY, math.pi / 2),
    "weekday": lambda seconds: (seconds // DAY + 3.0) % 7 + 1.0,
    "day of month": _day_of_month,
    "time of year": lambda seconds: seconds % YEAR,
    "sine of year": _wave(YEAR, 0.0),
    "cosine of year": _wave(YEAR, math.pi / 2),
}
