"""Tracing the bodies of loops and branches: their carries, and the state that they write."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from rabbet.arrays.claims import exclusively
from rabbet.arrays.convert import as_value, as_value_of
from rabbet.arrays.core import wrap
from rabbet.arrays.handle import Handle, read, write
from rabbet.arrays.stateful import MISSING, is_parameter, is_stateful, same_value
from rabbet.arrays.tracing import Traced, trace
from rabbet.base import dtypes, trees
from rabbet.base.errors import DTypeError, ShapeError, TraceError
from rabbet.graph.builder import warn
from rabbet.graph.interpreter import replay
from rabbet.graph.values import Type, Value, Var
from rabbet.primitives.shapes import identity
from rabbet.transforms.autodiff.owners import marked_like
from rabbet.transforms.leaves import is_numeric

Outcome = tuple[Sequence[Value], Sequence[Value]]  # results, and the state after them


class MismatchError(ShapeError, TypeError):
    """Shapes or trees that a loop or a branch needs to be alike. JAX raises TypeError for it."""


def values_of(leaves: Sequence[Any], structure: trees.Structure, what: str) -> list[Value]:
    for place, leaf in enumerate(leaves):
        if not is_numeric(leaf):
            raise DTypeError(
                f"{list(structure.paths(what))[place]} is a {type(leaf).__name__}, but only arrays "
                "and numbers can pass through a loop or a branch. Let the function capture it."
            )
    return [as_value(leaf) for leaf in leaves]


def is_handle(thing: Any) -> bool:
    return isinstance(thing, Handle)


def warn_of_lost_attributes(path: str, structure: trees.Structure, tree: Any) -> None:
    """Of a dataclass's attributes that are no fields, only arrays can vary in a program."""
    if structure.kind is None or tree is None or is_stateful(tree):
        return
    children, around = trees.open_node(tree)
    now = dict(zip(around.keys, children))
    if dataclasses.is_dataclass(structure.kind):
        fixed = structure.extra.values if isinstance(structure.extra, trees.Attributes) else {}
        for name in (now | fixed).keys() - set(structure.keys):
            if not _equal(now.get(name, MISSING), fixed.get(name, MISSING)):
                warn(
                    f"{path}.{name} takes more than one value, and only the first is kept. Make "
                    f"it a field of {type(tree).__name__}."
                )
    for key, below in zip(structure.keys, structure.children):
        warn_of_lost_attributes(f"{path}[{key!r}]", below, now.get(key))


def _equal(a: Any, b: Any) -> bool:
    if type(a) is type(b) and type(a) in (list, dict):
        a, b = (tuple(x.items() if type(x) is dict else x) for x in (a, b))
    return same_value(a, b)


def flattened(
    tree: Any, what: str, is_child: trees.IsLeaf = is_handle
) -> tuple[list[Value], trees.Structure]:
    leaves, structure = trees.flatten(tree, None, is_child)
    return values_of(leaves, structure, what), structure


def arrays_in(structure: trees.Structure, values: Sequence[Value]) -> Any:
    return trees.unflatten(structure, map(wrap, values))


def converted(value: Value, type: Type) -> Value:
    """A weak value in the dtype that it has settled on."""
    return value if value.dtype == type.dtype else as_value_of(value, type.dtype)


def weakened(values: Sequence[Value], types: Sequence[Type]) -> list[Value]:
    """Results with the weak flags that the control primitives drop."""
    return [identity(x, weak=True) if type.weak else x for x, type in zip(values, types)]


def joined(a: Type, b: Type) -> Type | None:
    """The type that holds both without changing a strong one, if there is any."""
    dtype = dtypes.promote([(a.dtype, a.weak), (b.dtype, b.weak)])
    if a.shape != b.shape or any(not type.weak and type.dtype != dtype for type in (a, b)):
        return None
    return Type(dtype, a.shape, a.weak and b.weak)


class _Replaced(Exception):
    """The body has put something else in the place of a Parameter or Module of the carry."""


class Carry:
    """What a loop hands from each step to the next. Weak leaves settle as the body is traced.

    A Parameter, Module or optimizer that the body hands on as it came stays that very object.
    """

    def __init__(self, kind: str, init: Any) -> None:
        self.kind, self._init = kind, init
        leaves = trees.flatten(init, is_stateful, is_handle)[0]
        self._divide({id(x) for x in leaves if is_stateful(x) or is_parameter(x)})

    def _divide(self, kept: set[int]) -> None:
        leaves, self.structure = trees.flatten(self._init, lambda x: id(x) in kept, is_handle)
        self._kept = {n: leaf for n, leaf in enumerate(leaves) if id(leaf) in kept}
        self.initial = self._values(leaves, f"{self.kind}: carry")
        self.types = [value.type for value in self.initial]

    def _values(self, leaves: list[Any], what: str) -> list[Value]:
        numbers = [0 if n in self._kept else leaf for n, leaf in enumerate(leaves)]
        return self._carried(values_of(numbers, self.structure, what))

    def _carried(self, items: Iterable[Any]) -> list[Any]:
        return [item for n, item in enumerate(items) if n not in self._kept]

    def tree(self, values: Sequence[Value]) -> Any:
        leaves: list[Any] = list(map(wrap, values))
        for n, leaf in self._kept.items():
            leaves.insert(n, leaf)
        return trees.unflatten(self.structure, leaves)

    def _leaves(self, tree: Any) -> list[Any]:
        try:
            return trees.flatten_like(self.structure, tree, "carry")
        except ShapeError as error:
            raise MismatchError(
                f"{self.kind}: the body must return a carry with the structure of the one that it "
                f"was given, but {error}."
            ) from None

    def replaced(self, tree: Any) -> set[int]:
        """The ids of the kept objects that a returned carry has something else in place of."""
        leaves = self._leaves(tree) if self._kept else []
        return {id(leaf) for n, leaf in self._kept.items() if leaves[n] is not leaf}

    def release(self, replaced: set[int]) -> None:
        """Carry these objects' values from now on."""
        self._divide(set(map(id, self._kept.values())) - replaced)

    def values(self, tree: Any) -> list[Value]:
        """The leaves of a carry that the body returned."""
        if replaced := self.replaced(tree):
            raise _Replaced(replaced)
        values = self._values(self._leaves(tree), f"{self.kind}: the returned carry")
        warn_of_lost_attributes(f"{self.kind}: carry", self.structure, tree)
        self.structure = marked_like(self.structure, tree)
        return values

    def settle(self, body: Callable[..., list[Value]], rest: Sequence[Type] = ()) -> Traced:
        """Trace a function of (*carry, *rest), again for as long as a weak leaf changes type."""
        while True:
            try:
                traced = trace(self.kind, body, [*self.types, *rest])
            except _Replaced as found:
                self.release(*found.args)
                continue
            pairs = list(zip(self.types, (var.type for var in traced.graph.outputs)))
            types = [joined(before, after) or before for before, after in pairs]
            if types != self.types:
                self.types = types
            else:
                self.check(pairs)
                return traced

    def check(self, pairs: Sequence[tuple[Type, Type]]) -> None:
        for path, (before, after) in zip(self._carried(self.structure.paths("carry")), pairs):
            if joined(before, after) is not None:
                continue
            problem = (
                f"{self.kind}: {path} enters the body as {before} and leaves it as {after}, but a "
                "carry must keep its type."
            )
            if before.shape != after.shape:
                raise MismatchError(
                    f"{problem} Start it with its final shape, as in rb.zeros({after.shape}, "
                    f"dtype=rb.{after.dtype}), and write what grows into it with .at[i].set."
                )
            raise DTypeError(
                f"{problem} Start it as {after.dtype}, or convert what the body returns with "
                f"rb.astype(..., rb.{before.dtype})."
            )

    def start(self) -> list[Value]:
        return list(map(converted, self.initial, self.types))

    def result(self, values: Sequence[Value]) -> Any:
        return self.tree(weakened(values, self.types))


@dataclasses.dataclass(frozen=True)
class Closure:
    """What some traced functions take from outside: things only read, and handles written."""

    kind: str
    fixed: list[Handle | Var]
    written: list[Handle]

    @staticmethod
    def of(kind: str, *functions: Traced) -> "Closure":
        written = {id(handle): handle for traced in functions for handle in traced.written}
        captured = {id(thing): thing for traced in functions for thing in traced.captured}
        fixed = [thing for key, thing in captured.items() if key not in written]
        return Closure(kind, fixed, list(written.values()))

    def apply(self, run: Callable[[list[Value], list[Value]], Outcome]) -> Sequence[Value]:
        """`run(fixed, state)` gives results and the new state. No other thread writes between."""

        def whole() -> Sequence[Value]:
            fixed = [read(thing) if isinstance(thing, Handle) else thing for thing in self.fixed]
            results, state = run(fixed, [read(handle) for handle in self.written])
            for handle, value in zip(self.written, state, strict=True):
                write(handle, value)
            return results

        return exclusively(self.written, whole)

    def call(
        self, traced: Traced, args: Sequence[Value], fixed: Sequence[Value], state: Sequence[Value]
    ) -> tuple[list[Value], list[Value]]:
        """One of the functions' results, and the state after it."""
        held = dict(zip(map(id, [*self.fixed, *self.written]), [*fixed, *state], strict=True))
        outputs = replay(traced.graph, [*args, *(held[id(thing)] for thing in traced.captured)])
        count = len(outputs) - len(traced.written)
        for handle, new in zip(traced.written, outputs[count:]):
            old = held[id(handle)]
            type = joined(old.type._replace(weak=False), new.type)
            if type is None:
                raise TraceError(
                    f"{self.kind}: an array from outside is {old.type}, and the body assigns it "
                    f"{new.type}. State must keep its dtype and shape here: create it with those "
                    "that it will have."
                )
            held[id(handle)] = converted(new, type)
        return outputs[:count], [held[id(handle)] for handle in self.written]
