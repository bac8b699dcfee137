"""Tells what each column of a table holds, and learns its record from the training rows."""

import re
from collections import Counter
from collections.abc import Collection

import numpy as np

from rabbet.data.cells import note_look_alikes
from rabbet.data.columns import PARTS, Categories, Column, Dates, Numbers, Scaling, Values, Words
from rabbet.data.dates import Times, UnsettledOrder, looks_like_dates, read_times
from rabbet.data.errors import note, quoted
from rabbet.data.rows import Index
from rabbet.data.table import Table
from rabbet.data.table_inputs import category_counts, input_numbers, note_text_among_numbers
from rabbet.data.words import is_prose, vocabulary

_MOST_CATEGORIES = 10_000
# With no more distinct values than this, a column is neither identifiers nor free text.
_FEW = 20
_IDENTIFIER = re.compile(r"(?i:(?:^|[\W_])(?:id|uid|key|index|row|serial|no|nr))\.?$|[a-z]I[Dd]$")


def learn_columns(
    table: Table,
    names: list[str],
    categorical: Collection[str],
    text: Collection[str],
    training: Index,
) -> list[Column]:
    """The records of those named columns from which there is something to learn."""
    columns: list[Column | None] = []
    previous: dict[str, Values] = {}
    for name in names:
        if name in text:
            columns.append(_words(table, name, category_counts(table, name, training)))
        elif name in categorical:
            columns.append(_categories(table, name, category_counts(table, name, training)))
        elif times := _times(table, name):
            columns.append(dates := _dates(table, name, times, training, previous))
            previous = {name: times.seconds[training]} if dates else previous
        elif table.is_numeric(name):
            columns.append(_numbers(table, name, training))
        else:
            columns.append(_text(table, name, training))
    return [column for column in columns if column is not None]


def _title(table: Table, name: str) -> str:
    return f"{table.name}: column {quoted(name)}"


def _numbers(table: Table, name: str, training: Index) -> Numbers | None:
    values = input_numbers(table, name, training)
    if values is None or _is_identifier(table, name, values):
        return None
    known = values[training][~np.isnan(values[training])]
    scaling, gaps = Scaling.learn(known, _title(table, name)), len(known) < len(training)
    return Numbers(name, scaling, gaps) if gaps or scaling.low < scaling.high else None


def _is_identifier(table: Table, name: str, values: Values) -> bool:
    """Whether whole numbers only name the rows. In a sorted file they give the target away."""
    if len(values) <= _FEW or (values != np.floor(values)).any():
        return False
    if _IDENTIFIER.search(name) and len(np.unique(values)) == len(values):
        note(
            f"{_title(table, name)} is left out, as it looks like an identifier. If it is a "
            "quantity, rename it."
        )
        return True
    if (values[1:] > values[:-1]).all() or (values[1:] < values[:-1]).all():
        note(
            f"{_title(table, name)} follows the order of the rows. If it is an identifier, the "
            "score may be too good: name it in --ignore."
        )
    return False


def _times(table: Table, name: str) -> Times | None:
    if not looks_like_dates(table.columns[name]):
        return None
    try:
        times = read_times(table, name)
    except UnsettledOrder as error:
        note(f"{error} Until then the column is text.")
        return None
    # Numbers such as 20240325 are dates only if all of them are.
    return None if times.strays.any() and not table.parsed(name)[1].any() else times


def _dates(
    table: Table, name: str, times: Times, training: Index, previous: dict[str, Values]
) -> Dates | None:
    """`previous` has the training rows of the column of dates before this one, if any."""
    seconds = times.seconds[training]
    known = seconds[~np.isnan(seconds)]
    span = np.ptp(known) if len(known) else 0
    parts = _varying({key: p.of(known) for key, p in PARTS.items() if span >= p.least_span})
    since = _varying({start: seconds - values for start, values in previous.items()})
    gaps = 0 < len(known) < len(seconds)
    if not (parts or since or gaps):
        return None
    _note_unlikely(table, name, times.seconds)
    return Dates(name, times.spelling, parts, since, gaps, bool(times.strays.any()))


def _note_unlikely(table: Table, name: str, seconds: Values) -> None:
    """Say if the latest date is a database's stand-in for none, or is a century out."""
    row = int(np.nanargmax(seconds))
    cell = str(table.columns[name][row])
    year = np.datetime64(int(seconds[row]), "s").astype("datetime64[Y]").astype(int) + 1970
    title = f"{table.place(row, name)}: {quoted(cell)}"
    if year >= 2200:
        note(f"{title} lies centuries ahead. If it stands for no date, name it in --missing.")
    elif year >= 2050 and str(year) not in cell:
        note(f"{title} is taken to be in {year}. If it is not, write years with four digits.")


def _varying(inputs: dict[str, Values]) -> dict[str, Scaling]:
    known = {key: values[~np.isnan(values)] for key, values in inputs.items()}
    return {key: Scaling.learn(x, key) for key, x in known.items() if len(x) and np.ptp(x)}


def _text(table: Table, name: str, training: Index) -> Categories | Words | None:
    """Categories, free text or identifiers, by how often values repeat and how long they are."""
    counts = category_counts(table, name, training)
    texts = [text for text in counts if text]
    single = sum(counts[text] == 1 for text in texts) / max(len(training) - counts[""], 1)
    if len(texts) > _FEW and single > 0.25 and is_prose(texts):
        return _words(table, name, counts)
    if len(texts) > _FEW and single > 0.8:
        fate = "tells only whether it is empty" if counts[""] else "is left out"
        note(
            f"{_title(table, name)} {fate}, as most of its values occur once, like names or "
            "identifiers. To use them, name it in --categorical or --text."
        )
        return Categories(name, [""], others=True) if counts[""] else None
    if len(texts) > _FEW and single > 0.5:
        note(
            f"{_title(table, name)} tells little, as most of its values occur once and so share a "
            "code. If they have words in common, name it in --text."
        )
    note_text_among_numbers(table, name)
    return _categories(table, name, counts)


def _categories(table: Table, name: str, counts: Counter[str]) -> Categories | None:
    # Among many, those seen once share the reserved code, which thus learns what a new one means.
    least = 2 if len(counts) > _FEW and max(counts.values()) > 1 else 1
    common = [text for text, count in counts.items() if count >= least]
    if len(common) > _MOST_CATEGORIES:
        note(
            f"{_title(table, name)} has {len(counts):,} categories; the {_MOST_CATEGORIES:,} "
            "commonest are kept."
        )
    common = sorted(common, key=lambda text: (-counts[text], text))[:_MOST_CATEGORIES]
    note_look_alikes(_title(table, name), common)
    return Categories(name, sorted(common), len(common) < len(counts)) if len(counts) > 1 else None


def _words(table: Table, name: str, counts: Counter[str]) -> Words | None:
    words = vocabulary(list(counts.elements()))
    if not words:
        note(f"{_title(table, name)} is left out, as no word is in two of its training rows.")
    return Words(name, words) if words else None
