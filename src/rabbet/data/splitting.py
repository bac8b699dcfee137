"""Which rows are for training, and which are held out."""

from collections.abc import Sequence

import numpy as np

from rabbet.data.cells import category, factorize
from rabbet.data.dates import looks_like_dates, read_times
from rabbet.data.errors import DataError, counted, note, quoted
from rabbet.data.order import hold_out, hold_out_groups
from rabbet.data.rows import Index
from rabbet.data.sources import Source
from rabbet.data.table import Table


def time_ranks(table: Table, name: str) -> Index:
    """Each row's place among the distinct dates, or numbers, of a column."""
    if looks_like_dates(table.columns[name]):
        times = read_times(table, name).seconds
    else:
        times = table.parsed(name)[0]
    if (unknown := ~np.isfinite(times)).any():
        row = int(unknown.argmax())
        raise DataError(
            f"{table.place(row, name)}: {quoted(table.columns[name][row])} is neither a date nor "
            "a number, and --split-time needs one in each row."
        )
    return np.unique(times, return_inverse=True)[1]


def group_numbers(table: Table, name: str) -> Index:
    """A number for each row's value in a column. The rows that have none are one group."""
    distinct, which = factorize(table.columns[name])
    texts = np.array([category(value, table.literal) for value in distinct], object)
    return factorize(texts)[1][which]


def split(
    source: Source,
    fractions: Sequence[float],
    task: str | None,
    seed: int,
    groups: Index | None,
    latest: bool,
) -> tuple[Index, list[Index]]:
    """The training rows, after each fraction in turn is held out of what is left."""
    cuts = sum(fraction > 0 for fraction in fractions)
    if len(source) < 2 + cuts:
        raise DataError(
            f"{source.name}: {counted(len(source), 'row')} is too little to learn from."
        )
    labels = None
    if task == "classification" and source.targets is not None and source.targets.ndim == 1:
        labels = factorize(source.targets)[1]
    rest, parts, kind = np.arange(len(source)), [], "times" if latest else "groups"
    for fraction in fractions:
        if not fraction:
            parts.append(rest[:0])
            continue
        if groups is None:
            own_labels = None if labels is None else labels[rest]
            kept, held = hold_out(len(rest), fraction, seed, own_labels)
        elif not np.ptp(groups[rest]):
            raise DataError(f"{source.name}: has too few {kind} to hold some of them out.")
        else:
            kept, held = hold_out_groups(groups[rest], fraction, seed, latest)
            if not 0.5 <= (share := len(held) / len(rest)) / fraction <= 2:
                note(
                    f"{source.name}: {share:.0%} of the rows are held out, not {fraction:.0%}, as "
                    f"{kind} are kept whole."
                )
        parts.append(rest[held])
        rest = rest[kept]
    return rest, parts
