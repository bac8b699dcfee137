"""How the readers refuse a file, and how they say what they left out of one."""

import difflib
import warnings
from collections.abc import Iterable

from rabbet.base.errors import FormatError, RabbetWarning


class DataError(FormatError):
    """Data that is missing, broken or ambiguous. The message names the file and the cause."""


class DataWarning(RabbetWarning):
    """Something was skipped or replaced while reading data, such as a stray file."""


def note(message: str) -> None:
    """Tell the user about a choice that was made for them."""
    warnings.warn(message, DataWarning, stacklevel=2)


def counted(count: int, noun: str) -> str:
    """`count` with its noun: "1 row", "2,000 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def quoted(value: object) -> str:
    """A user's text, safe and short enough for a one-line message."""
    text = str(value)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def listed(values: Iterable[object], limit: int = 12) -> str:
    """`values`, quoted. Of many, the first few and the last, which is often a table's target."""
    items = list(values)
    if len(items) <= limit + 1:
        return ", ".join(map(quoted, items))
    more = len(items) - limit
    return f"{listed(items[: limit - 1], limit)}, {more:,} more, and {quoted(items[-1])}"


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the `known` names, or else lists them."""
    by_case = {each.casefold(): each for each in known}
    nearest = difflib.get_close_matches(name.casefold(), by_case, n=1)
    if nearest:
        return f"Did you mean {quoted(by_case[nearest[0]])}?"
    return f"There are: {listed(by_case.values(), 30)}."
