"""`data.words` in a graph, with a regular expression for each word."""

import functools
from collections.abc import Sequence

from rabbet.data.cells import gap_numbers
from rabbet.data.columns import Words
from rabbet.data.words import WORD
from rabbet.train.exporting import strings
from rabbet.train.exporting.builder import DOUBLE, FLOAT, Value, joined

_SPACED_SCRIPTS = range(0xC0, 0x2000)
_LAST_BOUNDARY = 0x9FFF
# All that `to_number` reads, and a little more.
_ANY_NUMBER = r"{0}*[\d０-９](?:{0}|[\d０-９eE])*".format("[-+−.,'’ ()%$€£¥％＋，－．]")


@functools.cache
def _boundaries() -> frozenset[str]:
    """The characters that end a word: spaces, punctuation, and those that are words themselves."""
    return frozenset(c for c in map(chr, range(_LAST_BOUNDARY + 1)) if not WORD.fullmatch(f"a{c}"))


def bags_of(cells: Value, column: Words, missing: Sequence[str] | None) -> Value:
    """The column's inputs, as float32 of shape (rows, words)."""
    alphabet = set("".join(column.words))
    parts, boundaries = strings.parts_of("".join(alphabet)), _boundaries()

    def matters(old: str, new: str) -> bool:
        """A letter that no known word has, in either form, makes its word unknown anyway."""
        is_letter = ord(old) in _SPACED_SCRIPTS and boundaries.isdisjoint(old + new)
        return not is_letter or strings.parts_of(new) <= parts

    cells = cells if missing is None else strings.emptied(cells, missing)
    if numbers := gap_numbers(missing or ()):
        cells = strings.emptied_by_value(strings.stripped(cells), numbers)
        may_be_gap = cells.matches(_ANY_NUMBER) & ~cells.matches(strings.PLAIN_NUMBER)
        cells = cells.refusing(may_be_gap, f"column {column.name!r}: write a lone number plainly")
    texts, unsure = strings.folded(cells, "NFKC", alphabet, matters)
    texts = texts.refusing(unsure, f"column {column.name!r}: give the text in Unicode's form NFKC")
    edge = strings.one_of(boundaries)
    patterns = (
        f".*{strings.escaped(word)}.*"
        if word in boundaries
        else f"(?:.*{edge})?{strings.escaped(word)}(?:{edge}.*)?"
        for word in column.words
    )
    texts = texts.as_column()
    found = joined(list(map(texts.matches, patterns)), 1).cast(DOUBLE)
    return (found / found.op("ReduceSum", [1]).op("Max", 1.0).op("Sqrt")).cast(FLOAT)
