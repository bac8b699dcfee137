"""Free text as a bag of words."""

import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rabbet.data.cells import factorize
from rabbet.data.rows import Index

_MOST_WORDS = 1000
# The commonest words of this many texts are the commonest of all.
_MOST_TEXTS = 50_000
# Chinese and Japanese leave no spaces, so each of their characters is taken for a word.
_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"
# Not \w, which would cut words at the vowel signs of Indian scripts.
WORD = re.compile(rf"[{_UNSPACED}]|[^\s!-/:-@\[-`{{-¿\u2000-\u206f\u3000-\u303f{_UNSPACED}]+")
_ASCII_SPACES = {code: chr(code) if WORD.match(chr(code)) else " " for code in range(128)}
_SPACED = re.compile(rf"[{_UNSPACED}]|[^\s{_UNSPACED}]+")


def words_in(text: str) -> set[str]:
    """The distinct words of a text, without their letter case."""
    if text.isascii():  # The same, several times as fast.
        return set(text.lower().translate(_ASCII_SPACES).split())
    return set(WORD.findall(unicodedata.normalize("NFKC", text).casefold()))


def is_prose(texts: Sequence[str]) -> bool:
    """Whether the texts have three words or more on average, unlike most names and codes."""
    sample = texts[:: len(texts) // 200 + 1]
    return sum(len(_SPACED.findall(text)) for text in sample) >= 3 * len(sample)


def vocabulary(texts: Sequence[str]) -> list[str]:
    """The commonest of the words that are in more than one text."""
    sample = texts[:: len(texts) // _MOST_TEXTS + 1]
    counts = Counter(itertools.chain.from_iterable(map(words_in, sample)))
    repeated = [word for word, count in counts.items() if count > 1]
    return sorted(sorted(repeated, key=lambda word: (-counts[word], word))[:_MOST_WORDS])


class Bags:
    """The known words of each cell, as a compressed sparse row matrix."""

    def __init__(self, cells: NDArray[Any], places: Mapping[str, int]) -> None:
        distinct, self._which = factorize(cells)
        bags = [[places[w] for w in words_in(str(text)) if w in places] for text in distinct]
        self._counts = np.fromiter(map(len, bags), np.intp, len(bags))
        self._starts = np.cumsum(self._counts) - self._counts
        self._words = np.fromiter(itertools.chain.from_iterable(bags), np.int32)
        self.width = len(places)

    def __getitem__(self, index: Index) -> NDArray[np.float32]:
        """These rows with an input for each word. Each has the length 1, unless it is empty."""
        which = self._which[index]
        counts = self._counts[which]
        rows = np.repeat(np.arange(len(index)), counts)
        shifts = self._starts[which] - (np.cumsum(counts) - counts)
        dense = np.zeros((len(index), self.width), np.float32)
        dense[rows, self._words[np.arange(len(rows)) + shifts[rows]]] = counts[rows] ** -0.5
        return dense
