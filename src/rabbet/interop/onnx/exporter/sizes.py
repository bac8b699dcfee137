"""Named sizes as ONNX's arithmetic on the shapes of the inputs."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from rabbet.base.errors import ShapeError
from rabbet.base.sizes import Atom, Dim, Shape, at_most, named, names_in, substitute, terms_of
from rabbet.graph.values import Type


class Sizes:
    """Each size is computed once, as a vector of one element. Methods give ONNX's names."""

    def __init__(self, op: Callable[..., str], constant: Callable[[np.ndarray], str]) -> None:
        self._op, self._constant = functools.cache(op), constant
        self._axes: dict[Dim, tuple[str, int]] = {}
        # For a name n: an input's size that is `factor * n + rest`, then the factor and the rest.
        self._within: dict[str, tuple[Dim, int, Dim]] = {}

    def read_from(self, inputs: Sequence[tuple[str, Type]]) -> None:
        for name, type in inputs:
            for axis, size in enumerate(type.shape):
                self._axes.setdefault(size, (name, axis))
        known = {name for name in names_in(tuple(self._axes)) if named(name) in self._axes}
        for size in [*self._axes] * len(self._axes):  # One name may lead to another.
            if len(unknown := names_in(size) - known) == 1:
                (name,) = unknown
                rest = substitute(size, {name: 0})
                factor = substitute(size, {name: 1}) - rest
                if isinstance(factor, int) and factor and named(name) * factor + rest == size:
                    self._within[name] = size, factor, rest
                    known.add(name)

    def scalar(self, size: Dim) -> str:
        return self._op("Squeeze", self._one(size), self._one(0))

    def vector(self, sizes: Shape) -> str:
        parts: list[str] = []
        for fixed, run in itertools.groupby(sizes, lambda size: isinstance(size, int)):
            some = list(run)
            parts += [self._constant(np.array(some, np.int64))] if fixed else map(self._one, some)
        return parts[0] if len(parts) == 1 else self._op("Concat", *parts, axis=0)

    def _one(self, size: Dim) -> str:
        if isinstance(size, int):
            return self._constant(np.array([size], np.int64))
        if size in self._axes:
            name, axis = self._axes[size]
            return self._op("Shape", name, start=axis, end=axis + 1)
        terms = []
        for atoms, factor in terms_of(size).items():
            factors = [*map(self._atom, atoms), *[self._one(factor)][: factor != 1 or not atoms]]
            terms.append(functools.reduce(functools.partial(self._op, "Mul"), factors))
        return functools.reduce(functools.partial(self._op, "Add"), terms)

    def _atom(self, atom: Atom) -> str:
        if atom.op == "name":
            return self._name(atom.text)
        a, b = map(self._one, atom.args)
        if atom.op in ("min", "max"):
            return self._op(atom.op.title(), a, b)
        # Dividing by an empty axis gives 0.
        positive = at_most(1, atom.args[1])
        divisor = b if positive else self._op("Max", b, self._one(1))
        if atom.op == "%":
            return self._op("Mod", a, divisor)
        if not at_most(0, atom.args[0]):  # Div rounds toward zero.
            a = self._op("Sub", a, self._op("Mod", a, divisor))
        quotient = self._op("Div", a, divisor)
        return quotient if positive else self._op("Mul", quotient, self._op("Min", b, self._one(1)))

    def _name(self, name: str) -> str:
        if named(name) in self._axes:
            return self._one(named(name))
        if name not in self._within:
            raise ShapeError(
                f"export: the size {name!r} cannot be told from the inputs' shapes. Give it an "
                "axis of its own in a Spec."
            )
        size, factor, rest = self._within[name]
        return self._op("Div", self._op("Sub", self._one(size), self._one(rest)), self._one(factor))
