"""Integer expressions of names: the sizes in types, and the bounds and addresses in kernels.

A `Size` is a polynomial over atoms, kept in one normal form, so equal expressions compare equal.
Arithmetic gives a plain int whenever no name is left.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, Union

from rabbet.base.errors import TraceError

Dim: TypeAlias = Union[int, "Size"]
Shape: TypeAlias = tuple[Dim, ...]


class Atom(NamedTuple):
    """A name, which is never negative, or an operation that a polynomial cannot express."""

    text: str
    op: str  # "name", "//", "%", "min" or "max"
    args: tuple[Any, ...]  # a name's largest value, if it has one; else the two operands


Monomial: TypeAlias = tuple[Atom, ...]


class Size:
    """A sum of integer multiples of products of atoms."""

    __slots__ = ("_range", "_text", "terms")

    def __init__(self, terms: dict[Monomial, int]) -> None:
        self.terms = terms
        self._text: str | None = None
        self._range: tuple[float, float] | None = None

    def __repr__(self) -> str:
        if self._text is None:
            parts = []
            for atoms, factor in self.terms.items():
                words = [atom.text for atom in atoms]
                parts.append("*".join(words if factor == 1 and words else [*words, str(factor)]))
            self._text = " + ".join(sorted(parts, reverse=True)).replace("+ -", "- ")
        return self._text

    def __hash__(self) -> int:
        return hash(self._text or repr(self))

    def __eq__(self, other: object) -> bool:
        return self is other or (type(other) is Size and repr(self) == repr(other))

    def __add__(self, other: Dim) -> Dim:
        if other == 0:
            return self
        terms = dict(self.terms)
        for atoms, factor in terms_of(other).items():
            terms[atoms] = terms.get(atoms, 0) + factor
        return from_terms(terms)

    def __mul__(self, other: Dim) -> Dim:
        if other == 1:
            return self
        terms: dict[Monomial, int] = {}
        for left, a in self.terms.items():
            for right, b in terms_of(other).items():
                atoms = tuple(sorted(left + right, key=_text_of)) if right else left
                terms[atoms] = terms.get(atoms, 0) + a * b
        return from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + other * -1

    def __rsub__(self, other: Dim) -> Dim:
        return self * -1 + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _divide(other, self)[0]

    def __mod__(self, other: Dim) -> Dim:
        return _divide(self, other)[1]

    def __rmod__(self, other: Dim) -> Dim:
        return _divide(other, self)[1]

    def _refuse(self, *_: object) -> Any:
        raise TraceError(
            f"the named size {self} has no value until the compiled function is called, so Python "
            "cannot branch on it or count with it. Use rb.cond, rb.where or rb.scan, or give "
            "this size as an integer."
        )

    __bool__ = __index__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


def named(name: str, largest: "Dim | None" = None) -> Size:
    """A name for an integer from 0 to `largest`."""
    return Size({(Atom(name, "name", () if largest is None else (largest,)),): 1})


def terms_of(size: Dim) -> dict[Monomial, int]:
    return size.terms if isinstance(size, Size) else {(): size}


def fixed_part(size: Dim) -> int:
    """The term that has no name in it."""
    return size.terms.get((), 0) if isinstance(size, Size) else size


def from_terms(terms: Mapping[Monomial, int]) -> Dim:
    kept = {atoms: factor for atoms, factor in terms.items() if factor}
    if not any(kept):
        return kept.get((), 0)
    for atoms, factor in kept.items():
        if len(atoms) == 1 and atoms[0].op == "%" and isinstance(atoms[0].args[1], int):
            # (x // d) * d + x % d is x. This is what makes a reshape of dense data free.
            whole, divisor = atoms[0].args
            quotient = terms_of(whole // divisor)
            if all(kept.get(part) == n * factor * divisor for part, n in quotient.items()):
                rest = {k: n for k, n in kept.items() if k != atoms and k not in quotient}
                return from_terms(rest) + whole * factor
    return Size(kept)


def _text_of(atom: Atom) -> str:
    return atom.text


def _operation(op: str, a: Dim, b: Dim) -> Size:
    text = f"{op}({a}, {b})" if op.isalpha() else f"(({a}) {op} ({b}))"
    return Size({(Atom(text, op, (a, b)),): 1})


def _divide(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """Quotient and remainder, for a positive divisor."""
    if isinstance(b, int) and b <= 0:
        raise ValueError(f"a named size can only be divided by a positive number, not by {b}")
    if a == b:
        return 1, 0
    if len(terms_of(b)) > 1:
        (atoms, factor), *_ = sorted(terms_of(b).items(), key=lambda term: -len(term[0]))
        guess = _split(a, atoms, factor)[0]
        if guess * b == a:
            return guess, 0
        return _operation("//", a, b), _operation("%", a, b)
    ((atoms, factor),) = terms_of(b).items()
    quotient, rest = _split(a, atoms, factor)
    if rest == 0 or (at_most(0, rest) and at_most(rest + 1, b)):
        return quotient, rest
    if shared := next((a for a in atoms if all(a in term for term in terms_of(rest))), None):
        # 4 b n // (8 b) is n // 2, which is what `reshape(b, -1, 8)` asks.
        whole, part = _divide(_split(rest, (shared,), 1)[0], _split(b, (shared,), 1)[0])
        return quotient + whole, part * Size({(shared,): 1})
    if isinstance(b, int):
        # In (20 i + j) // 60 with j < 20, j cannot change the quotient: it is i // 3.
        for unit in sorted({math.gcd(n, b) for n in terms_of(rest).values()} - {1, b})[::-1]:
            coarse, fine = _split(rest, (), unit)
            if at_most(0, fine) and at_most(fine + 1, unit):
                return quotient + coarse // (b // unit), coarse % (b // unit) * unit + fine
        # (n // 2 + 1) // 2 is (n + 2) // 4, so that two strides of 2 are seen to be one of 4.
        inner = rest - (offset := fixed_part(rest))
        if (atom := _lone_atom(inner)) and atom.op == "//" and isinstance(atom.args[1], int):
            whole = (atom.args[0] + offset * atom.args[1]) // (atom.args[1] * b)
            return quotient + whole, _operation("%", rest, b)
    return quotient + _operation("//", rest, b), _operation("%", rest, b)


def _lone_atom(size: Dim) -> Atom | None:
    """The atom that a size is, if it is one."""
    (atoms, factor), *others = terms_of(size).items()
    return atoms[0] if len(atoms) == factor == 1 and not others else None


def _split(size: Dim, atoms: Monomial, factor: int) -> tuple[Dim, Dim]:
    """The terms that a monomial divides, divided by it, and the other terms."""
    quotient: dict[Monomial, int] = {}
    rest: dict[Monomial, int] = {}
    for term, n in terms_of(size).items():
        left = list(term)
        for atom in atoms:
            if atom in left:
                left.remove(atom)
        if not term and not atoms:
            quotient[()], rest[()] = divmod(n, factor)
        elif n % factor == 0 and len(left) == len(term) - len(atoms):
            quotient[tuple(left)] = n // factor
        else:
            rest[term] = n
    return from_terms(quotient), from_terms(rest)


def value_range(size: Dim) -> tuple[float, float]:
    """Bounds on the value, both included; infinite where none is known."""
    if isinstance(size, int):
        return size, size
    if size._range is None:
        low: float = 0
        high: float = 0
        for atoms, factor in size.terms.items():
            ends: tuple[float, ...] = (factor, factor)
            for atom in atoms:
                products = [a * b if a and b else 0 for a in ends for b in _atom_range(atom)]
                ends = (min(products), max(products))
            low, high = low + ends[0], high + ends[1]
        size._range = (low, high)
        if (line := _broken_line(size)) and line.bends and line.base is not None:
            values, slope = list(map(line.at, {0, *line.bends})), line.slope(max(line.bends))
            low = max(low, -math.inf if slope < 0 else min(values))
            size._range = (low, min(high, math.inf if slope > 0 else max(values)))
    return size._range


def _atom_range(atom: Atom) -> tuple[float, float]:
    if atom.op == "name":
        return 0, max(0, value_range(atom.args[0])[1]) if atom.args else math.inf
    (a_low, a_high), (b_low, b_high) = map(value_range, atom.args)
    if atom.op == "%":
        return 0, b_high - 1
    if atom.op == "//":
        least = max(b_low, 1)
        low = 0 if a_low >= 0 else a_low if math.isinf(a_low) else a_low // least
        return low, a_high if math.isinf(a_high) else max(a_high, 0) // least
    choose = min if atom.op == "min" else max
    return choose(a_low, b_low), choose(a_high, b_high)


def at_most(a: Dim, b: Dim) -> bool:
    """Whether a <= b is certain."""
    gap = b - a
    if isinstance(gap, int) or value_range(gap)[0] >= 0:
        return value_range(gap)[0] >= 0
    for atoms, factor in gap.terms.items():
        for atom in atoms if factor < 0 else ():
            # Put the atom at its largest, which may cancel against the other terms.
            limits = atom.args if atom.op in ("name", "min") else ()
            if atom.op == "%":
                # An empty axis may be the divisor, and the remainder is then 0, not below it.
                limits = (atom.args[1] - int(value_range(atom.args[1])[0] > 0),)
            others = list(atoms)
            others.remove(atom)
            weight = from_terms({tuple(others): factor})
            without = gap - from_terms({atoms: factor})
            if limits and value_range(weight)[1] <= 0:
                return any(at_most(0, without + weight * limit) for limit in limits)
            if atom.op == "//" and isinstance(divisor := atom.args[1], int) and not others:
                # a // d is at most a / d, and a whole number above -1 is at least 0.
                return at_most(1 - divisor, without * divisor + weight * atom.args[0])
    return False


def least(a: Dim, b: Dim) -> Dim:
    return a if at_most(a, b) else b if at_most(b, a) else _operation("min", a, b)


def greatest(a: Dim, b: Dim) -> Dim:
    return b if at_most(a, b) else a if at_most(b, a) else _operation("max", a, b)


def ceil_div(a: Dim, b: Dim) -> Any:
    return (a + b - 1) // b


class _BrokenLine(NamedTuple):
    """A piecewise linear function `at` of one size, `base`, which is never negative."""

    base: Size | None
    at: Callable[[int], int]
    bends: frozenset[int]

    def slope(self, place: int) -> int:
        return self.at(place + 1) - self.at(place)


def _broken_line(size: Dim) -> _BrokenLine | None:
    """A size as such a function, if its minima and maxima all depend on one unbounded base."""
    terms = dict(terms_of(size))
    offset = terms.pop((), 0)
    extrema = [atoms for atoms in terms if len(atoms) == 1 and atoms[0].op in ("min", "max")]
    parts = []
    for atoms in extrema:
        if (line := _extremum(atoms[0])) is None:
            return None
        parts.append((terms.pop(atoms), line))
    if terms:
        factor = math.gcd(*terms.values()) * (1 if min(terms.values()) > 0 else -1)
        base = Size({atoms: n // factor for atoms, n in terms.items()})
        ranges = [_atom_range(atom) for atoms in terms for atom in atoms]
        if min(base.terms.values()) < 0 or any(low < 0 or high < math.inf for low, high in ranges):
            return None
        parts.append((factor, _BrokenLine(base, lambda n: n, frozenset())))
    if len(bases := {line.base for _, line in parts} - {None}) > 1:
        return None
    return _BrokenLine(
        next(iter(bases), None),
        lambda n: offset + sum(factor * line.at(n) for factor, line in parts),
        frozenset().union(*[line.bends for _, line in parts]),
    )


@functools.lru_cache(1024)
def _extremum(atom: Atom) -> _BrokenLine | None:
    a, b = map(_broken_line, atom.args)
    if a is None or b is None or len({a.base, b.base} - {None}) > 1:
        return None
    bends = set(a.bends | b.bends)
    for place in {0, *bends}:  # Where the two cross, on the piece that starts here.
        gap, closing = a.at(place) - b.at(place), b.slope(place) - a.slope(place)
        if gap * closing > 0:
            bends |= {place + gap // closing, place + gap // closing + 1}
    choose = min if atom.op == "min" else max
    at = functools.cache(lambda n: choose(a.at(n), b.at(n)))
    return _BrokenLine(b.base if a.base is None else a.base, at, frozenset(bends))


def canonical(size: Dim) -> Dim:
    """One form for equal sizes that clamp one size n: a line, plus multiples of min(k, n).

    So max(n - 1, 0) becomes n - min(1, n), and `x[1:][1:]` has the size of `x[2:]`.
    """
    line = _broken_line(size)
    if line is None or line.base is None or not line.bends:
        return size
    total = line.base * line.slope(max(line.bends)) + line.at(0)
    for bend in sorted(line.bends - {0}):
        total += _operation("min", bend, line.base) * (line.slope(bend - 1) - line.slope(bend))
    return total


def steps_in(span: Dim, step: int) -> Dim:
    """The `canonical` length of `range(0, span, step)`, for a span that is not negative."""
    span = canonical(span)
    if step > 1 and isinstance(span, Size):
        # `x[1::2]` has n // 2 rows, with no need of the clamp in its span.
        unclamped = ceil_div(_far_out(span), step)
        if canonical(greatest(_far_out(span), 0)) == span and at_most(0, unclamped):
            return unclamped
    return ceil_div(span, step)


def _far_out(size: Dim) -> Dim:
    """The straight line that a size follows once its base is large."""
    line = _broken_line(size)
    if line is None or line.base is None or not line.bends:
        return size
    last = max(line.bends)
    return (line.base - last) * line.slope(last) + line.at(last)


def may_agree(a: Dim, b: Dim) -> bool:
    """Whether two sizes are worth comparing at each call, as min(512, n) and n are.

    They are not if they differ whenever no name is 0. Nor are they if each is a number or a bare
    name: a Spec gave those, and so said that they vary apart.
    """
    if a == b or all(isinstance(n, int) or is_name(n) for n in (a, b)):
        return a == b
    gap = substitute(a - b, {name: named(name) + 1 for name in names_in((a, b))})
    return not (at_most(1, gap) or at_most(gap, -1))


def is_name(size: Dim) -> bool:
    atom = _lone_atom(size)
    return atom is not None and atom.op == "name"


def product(sizes: Iterable[Dim]) -> Any:
    result: Dim = 1
    for size in sizes:
        result = result * size
    return result


def names_in(thing: Any) -> set[str]:
    """The names in a size, or in nested tuples that hold sizes."""
    found: set[str] = set()
    if type(thing) is tuple:
        for item in thing:
            if type(item) is not int:
                found |= names_in(item)
    elif isinstance(thing, Size):
        for atoms in thing.terms:
            for atom in atoms:
                found |= {atom.text} if atom.op == "name" else names_in(atom.args)
    return found


_OPERATIONS: dict[str, Callable[[Any, Any], Dim]] = {
    "//": lambda a, b: a // b if b != 0 else 0,
    "%": lambda a, b: a % b if b != 0 else 0,
    "min": least,
    "max": greatest,
}


def substitute(thing: Any, values: Mapping[str, Dim]) -> Any:
    """A size, or nested tuples that hold sizes, with values in place of names."""
    if type(thing) is tuple:
        return tuple(substitute(item, values) for item in thing)
    if not isinstance(thing, Size):
        return thing
    total: Dim = 0
    for atoms, factor in thing.terms.items():
        term: Dim = factor
        for atom in atoms:
            if atom.op != "name":
                term = term * _OPERATIONS[atom.op](*substitute(atom.args, values))
            else:
                term = term * (values[atom.text] if atom.text in values else Size({(atom,): 1}))
        total = total + term
    return total


def dense_strides(shape: Shape) -> Shape:
    """Row-major strides, in elements."""
    strides: list[Dim] = []
    stride: Dim = 1
    for size in reversed(shape):
        strides.append(stride)
        stride = stride * size
    return tuple(reversed(strides))


def unravel(flat: Dim, shape: Sequence[Dim]) -> Shape:
    """The index of the element at `flat`, in row-major order, which must lie within `shape`."""
    index = []
    for size in reversed(shape[1:]):
        flat, position = (flat // size, flat % size) if size != 0 else (0, 0)
        index.append(position)
    return (flat, *reversed(index)) if shape else ()


# The one guess at a named size, and the bounds for callers to whom a wrong guess would be dear.
# All are chosen, not measured.
SMALL_SIZE, USUAL_SIZE, LARGE_SIZE = 16, 256, 4096


def estimate(size: Dim, each_name: int = USUAL_SIZE) -> int:
    """A stand-in for the cost model: the size, its upper bound, or else a guess."""
    high = value_range(size)[1]
    if not math.isinf(high):
        return max(0, int(high))
    return max(1, substitute(size, dict.fromkeys(names_in(size), each_name)))
