"""Python's string methods, for vectors of strings in a graph.

ONNX's own StringNormalizer depends on the locales of the machine that serves, so case is folded
here, one character at a time.
"""

import functools
import itertools
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping

from rabbet.train.exporting.builder import DOUBLE, STRING, Value

WHITESPACE = "".join(letter for letter in map(chr, range(0x3001)) if letter.isspace())
PLAIN_NUMBER = r"[+-]?(?:\d{1,99}(?:\.\d{0,99})?|\.\d{1,99})(?:[eE][+-]?\d\d?)?"
_LAST_CHANGING = 0x2FA1D  # No later character has a case or a compatibility form.
# Each replacement is a loop in the file, so beside plain capitals it has only those of Latin text,
# punctuation, ligatures and full-width forms.
_COMMON = (
    range(0x250),
    range(0x2000, 0x2027),
    (0x2122,),
    range(0xFB00, 0xFB05),
    range(0xFF00, 0xFF5F),
)
_VOICING_MARKS = "\u3099\u309a"  # which make another letter, and so another word, of a kana


def escaped(text: str) -> str:
    """The pattern of exactly this text."""
    return "".join(c if c.isascii() and c.isalnum() else rf"\x{{{ord(c):x}}}" for c in text)


def one_of(letters: Iterable[str], negated: bool = False) -> str:
    """The pattern of any one of these characters, of which there is at least one."""
    codes = enumerate(sorted(set(map(ord, letters))))
    runs = [[chr(c) for _, c in run] for _, run in itertools.groupby(codes, lambda p: p[1] - p[0])]
    ranges = (escaped(run[0]) + f"-{escaped(run[-1])}" * (len(run) > 1) for run in runs)
    return f"[{'^' * negated}{''.join(ranges)}]"


def emptied(cells: Value, words: Collection[str]) -> Value:
    """The cells, with the empty text for any of these words in any case and padding."""
    # A pattern ignores case letter by letter, and so would tell ß from SS.
    folds = (escaped(word.casefold()).replace("ss", "(?:ss|ß)") for word in words)
    space, choices = one_of(WHITESPACE), "|".join(sorted({*map(escaped, words), *folds}))
    return cells.matches(f"{space}*(?i:{choices})?{space}*").where("", cells)


def emptied_by_value(texts: Value, numbers: Collection[float]) -> Value:
    """Stripped cells, with the empty text for each PLAIN_NUMBER that is one of these."""
    if numbers:
        is_plain = texts.matches(PLAIN_NUMBER)
        values = is_plain.where(texts, "0").cast(DOUBLE)
        for number in sorted(numbers):
            texts = (is_plain & values.equals(number)).where("", texts)
    return texts


def split(cells: Value, **options: str | int) -> tuple[Value, Value]:
    """`str.split`: the pieces, padded to a matrix, and how many each cell has."""
    pieces, counts = cells.builder.node("StringSplit", [cells], 2, **options)
    return pieces, counts


def join(pieces: Value, counts: Value, separator: str) -> Value:
    """`separator.join` of what `split` gives."""

    def step(place: Value, texts: Value) -> Value:
        between = ((place > 0) & (place < counts)).where(separator, "")
        return texts.op("StringConcat", between).op("StringConcat", pieces.column(place))

    (empty,) = pieces.builder.node("Expand", ["", counts.op("Shape")])
    return pieces.builder.repeat(pieces.op("Shape").op("Gather", 1), step, empty)


def replaced(cells: Value, changes: Mapping[str, str]) -> Value:
    """`str.replace` for each change in turn."""

    def apply(texts: Value, olds: list[str]) -> Value:
        def change() -> Value:
            result = texts
            for old in olds:
                result = join(*split(result, delimiter=old), changes[old])
            return result

        found = texts.matches(f".*(?:{'|'.join(map(escaped, olds))}).*")
        return texts.builder.if_any(found, change, texts, STRING)

    # Most texts keep to a few blocks of Unicode, and skip the others' loops.
    for _, olds in itertools.groupby(changes, lambda old: ord(old[-1]) // 128):
        cells = apply(cells, list(olds))
    return cells


def stripped(cells: Value) -> Value:
    """`str.strip`, which also makes a space of any other whitespace within a cell."""
    spaced = replaced(cells, dict.fromkeys(WHITESPACE.replace(" ", ""), " "))
    return join(*split(spaced, maxsplit=0), "")


def fold(text: str, form: str) -> str:
    """The text in a normal `form` of Unicode, without its case."""
    return unicodedata.normalize(form, text).casefold()  # type: ignore[arg-type]


def parts_of(text: str) -> set[str]:
    """The letters and accents of which a text is made."""
    return set(unicodedata.normalize("NFD", text))


@functools.cache
def _changing(form: str) -> dict[str, str]:
    letters = map(chr, range(_LAST_CHANGING + 1))
    return {old: new for old in letters if (new := fold(old, form)) != old and not old.isspace()}


def folded(
    cells: Value, form: str, alphabet: set[str], matters: Callable[[str, str], bool]
) -> tuple[Value, Value]:
    """The cells' `fold`, and which of them it may be wrong for.

    It is good only for comparing with texts of this `alphabet`. A character is left as it is
    unless it `matters` that it should have become the second text.
    """
    changes, unsure = {}, set(_VOICING_MARKS)
    for old, new in _changing(form).items():
        if matters(old, new):
            is_capital = unicodedata.normalize("NFKC", old) == old
            if is_capital or any(ord(old) in block for block in _COMMON):
                changes[old] = new
            else:
                unsure.add(old)
    apart = {unicodedata.normalize("NFD", letter): letter for letter in sorted(alphabet)}
    for parts in sorted(apart, key=len, reverse=True):
        unsure.update(set(parts[1:]) - alphabet)
        if len(parts) > 1 and unicodedata.combining(parts[1]):
            changes[parts] = apart[parts]
    result = replaced(cells, changes)
    return result, result.matches(f".*{one_of(unsure)}.*")
