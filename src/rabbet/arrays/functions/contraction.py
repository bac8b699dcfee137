"""Einstein summation, as matrix products of pairs of operands."""

from collections import Counter
from itertools import combinations
from string import ascii_letters, ascii_lowercase, ascii_uppercase
from typing import Any, NamedTuple

from rabbet.arrays.convert import as_value, promoted
from rabbet.arrays.core import Array, wrap
from rabbet.arrays.fast_path import fast
from rabbet.arrays.functions.products import contracted
from rabbet.base import dtypes
from rabbet.base.arguments import as_int
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import Dim, estimate, product
from rabbet.graph.values import Value
from rabbet.primitives import shapes
from rabbet.primitives.agreement import common_size, conformed
from rabbet.primitives.indexing import gather
from rabbet.primitives.pointwise import astype
from rabbet.primitives.reductions import reduce_sum


class _Term(NamedTuple):
    value: Value
    labels: list[str]  # one an axis: a letter, or for an axis of `...` its distance from the end


@fast()
def einsum(subscripts: Any, /, *operands: Any, dtype: Any = None, optimize: Any = True) -> Array:
    """Sums of products over labelled axes, as in NumPy: `einsum("bij,bjk->bik", a, b)`.

    Without `->` the result has the labels that occur once, in alphabetical order. `...` stands for
    axes that broadcast, and a label twice in an operand takes its diagonal. Operands are always
    multiplied in pairs, smallest result first, whatever `optimize` is.
    """
    if not isinstance(subscripts, str):
        subscripts, operands = _from_lists((subscripts, *operands))
    left, arrow, right = subscripts.replace(" ", "").partition("->")
    texts = left.split(",")
    if len(texts) != len(operands):
        raise ShapeError(
            f"einsum: {subscripts!r} names {len(texts)} operands, but {len(operands)} were given"
        )
    if dtype is None:
        values = promoted(*operands)
    else:
        values = [astype(as_value(x), dtypes.as_dtype(dtype)) for x in operands]
    terms = [_Term(value, _labels(text, value)) for text, value in zip(texts, values)]
    output = _output(right if arrow else None, terms)
    terms = _agreeing(terms)
    sizes = _sizes(terms)
    terms = [_distinct(term, sizes) for term in terms]
    while len(terms) > 1:
        first, second = _cheapest(terms, output, sizes)
        others = [term for place, term in enumerate(terms) if place not in (first, second)]
        terms = [*others, _paired(terms[first], terms[second], _needed(others, output))]
    value, labels = _summed(terms[0], set(output))
    return wrap(shapes.transpose(value, axes=tuple(map(labels.index, output))))


def _from_lists(arguments: tuple[Any, ...]) -> tuple[str, tuple[Any, ...]]:
    """NumPy's other form: each operand followed by a list of integers, and then the result's."""
    letters = ascii_uppercase + ascii_lowercase

    def letter(label: Any) -> str:
        if label is not ... and not 0 <= as_int(label, "einsum's label") < len(letters):
            raise ShapeError(f"einsum: a label is from 0 to {len(letters) - 1}, not {label}")
        return "..." if label is ... else letters[label]

    paired = len(arguments) // 2 * 2
    text = ",".join("".join(map(letter, labels)) for labels in arguments[1:paired:2])
    if paired < len(arguments):
        text += "->" + "".join(map(letter, arguments[-1]))
    return text, arguments[:paired:2]


def _expanded(text: str, spare: int) -> list[str]:
    head, dots, tail = text.partition("...")
    if not set(head + tail) <= set(ascii_letters):
        raise ShapeError(f"einsum: {text!r} may hold only letters and one `...`")
    return [*head, *[str(distance) for distance in range(spare, 0, -1) if dots], *tail]


def _labels(text: str, value: Value) -> list[str]:
    labels = _expanded(text, value.ndim - len(text.replace("...", "")))
    if len(labels) != value.ndim:
        raise ShapeError(f"einsum: {text!r} does not fit an operand of shape {value.shape}")
    return labels


def _output(text: str | None, terms: list[_Term]) -> list[str]:
    counts = Counter(label for term in terms for label in term.labels)
    spare = sum(map(str.isdigit, counts))
    if text is None:
        text = "..." + "".join(sorted(k for k, n in counts.items() if n == 1 and k.isalpha()))
    output = _expanded(text, spare)
    if len(set(output)) < len(output) or not set(output) <= counts.keys():
        raise ShapeError(f"einsum: the result {text!r} must use the operands' labels, once each")
    if spare and "..." not in text:
        raise ShapeError(f"einsum: the operands have `...`, so the result {text!r} needs it too")
    return output


def _agreeing(terms: list[_Term]) -> list[_Term]:
    """The terms with one spelling of each label's named size."""
    spellings: dict[str, list[Dim]] = {}
    for value, labels in terms:
        for label, size in zip(labels, value.shape):
            spellings.setdefault(label, []).extend([size] * (size != 1))

    def message() -> str:
        return f"einsum: the shapes {' and '.join(str(x.shape) for x, _ in terms)} do not fit"

    def fitted(value: Value, labels: list[str]) -> _Term:
        sizes = zip(labels, value.shape)
        shape = tuple(1 if n == 1 else common_size(spellings[label]) for label, n in sizes)
        return _Term(conformed(value, shape, message), labels)

    return [fitted(*term) for term in terms]


def _sizes(terms: list[_Term]) -> dict[str, Dim]:
    sizes: dict[str, Dim] = {}
    for value, labels in terms:
        own: dict[str, Dim] = {}
        for label, size in zip(labels, value.shape):
            known = own.setdefault(label, size) if label in own else sizes.get(label, 1)
            if size != known and (label in own or 1 not in (size, known)):
                raise ShapeError(
                    f"einsum: {'...' if label.isdigit() else label!r} has sizes {known} and {size} "
                    f"(shapes {' and '.join(str(term.value.shape) for term in terms)})"
                )
            own[label] = size
            if sizes.get(label, 1) == 1:
                sizes[label] = size
    return sizes


def _distinct(term: _Term, sizes: dict[str, Dim]) -> _Term:
    """The term with diagonals taken, and without the axes that only broadcast."""
    value, labels = term
    for label, count in Counter(labels).items():
        if count > 1:
            axes = tuple(axis for axis, other in enumerate(labels) if other == label)
            value = gather(value, *[shapes.iota(size=value.shape[axes[0]])] * count, axes=axes)
            labels = [label, *[other for other in labels if other != label]]
    labels = [label for label, size in zip(labels, value.shape) if size == sizes[label]]
    return _Term(shapes.reshaped(value, tuple(sizes[label] for label in labels)), labels)


def _needed(others: list[_Term], output: list[str]) -> set[str]:
    return set(output).union(*[term.labels for term in others])


def _cheapest(terms: list[_Term], output: list[str], sizes: dict[str, Dim]) -> tuple[int, int]:
    def cost(pair: tuple[int, int]) -> tuple[bool, int]:
        a, b = (set(terms[place].labels) for place in pair)
        kept = (a | b) & _needed([t for place, t in enumerate(terms) if place not in pair], output)
        return a.isdisjoint(b), estimate(product(sizes[label] for label in kept))

    return min(combinations(range(len(terms)), 2), key=cost)


def _summed(term: _Term, kept: set[str]) -> _Term:
    axes = tuple(axis for axis, label in enumerate(term.labels) if label not in kept)
    value = reduce_sum(term.value, axes=axes) if axes else term.value
    return _Term(value, [label for label in term.labels if label in kept])


def _paired(a: _Term, b: _Term, needed: set[str]) -> _Term:
    a = _summed(a, needed | set(b.labels))
    b = _summed(b, needed | set(a.labels))
    summed = [label for label in a.labels if label in b.labels and label not in needed]
    shared = [label for label in a.labels if label in b.labels and label in needed]
    labels = shared + [label for label in a.labels + b.labels if label not in summed + shared]
    if not summed:
        return _Term(_aligned(a, labels) * _aligned(b, labels), labels)
    axes = [[list(map(x.labels.index, group)) for x in (a, b)] for group in (summed, shared)]
    return _Term(contracted(a.value, b.value, *axes), labels)


def _aligned(term: _Term, labels: list[str]) -> Value:
    """The term's value with an axis for each of the labels, of size 1 where it has none."""
    sizes = dict(zip(term.labels, term.value.shape))
    order = [term.labels.index(label) for label in labels if label in sizes]
    shape = tuple(sizes.get(label, 1) for label in labels)
    return shapes.reshaped(shapes.permuted(term.value, order), shape)
