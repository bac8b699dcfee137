"""Tracing the bodies of loops and branches: their carries, and the state that they write."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rabbet.array.convert import as_value, as_value_of
from rabbet.array.core import wrap
from rabbet.array.handle import Handle, read, write
from rabbet.array.tracing import Traced, trace
from rabbet.base import dtypes, trees
from rabbet.base.errors import DTypeError, ShapeError, TraceError
from rabbet.graph.interpreter import replay
from rabbet.graph.values import Type, Value, Var
from rabbet.primitives.shapes import identity
from rabbet.transforms.leaves import is_numeric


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


def flattened(tree: Any, what: str) -> tuple[list[Value], trees.Structure]:
    leaves, structure = trees.flatten(tree)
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


class Carry:
    """What a loop hands from each step to the next. Weak leaves settle as the body is traced."""

    def __init__(self, kind: str, init: Any) -> None:
        self.kind = kind
        self.initial, self.structure = flattened(init, f"{kind}: carry")
        self.types = [value.type for value in self.initial]

    def tree(self, values: Sequence[Value]) -> Any:
        return arrays_in(self.structure, values)

    def values(self, tree: Any) -> list[Value]:
        """The leaves of a carry that the body returned."""
        try:
            leaves = trees.flatten_like(self.structure, tree, "carry")
        except ShapeError as error:
            raise MismatchError(
                f"{self.kind}: the body must return a carry with the structure of the one that it "
                f"was given, but {error}."
            ) from None
        return values_of(leaves, self.structure, f"{self.kind}: the returned carry")

    def settle(self, body: Callable[..., list[Value]], rest: Sequence[Type] = ()) -> Traced:
        """Trace a function of (*carry, *rest), again for as long as a weak leaf changes type."""
        while True:
            traced = trace(self.kind, body, [*self.types, *rest])
            pairs = list(zip(self.types, (var.type for var in traced.graph.outputs)))
            types = [joined(before, after) or before for before, after in pairs]
            if types != self.types:
                self.types = types
            else:
                self.check(pairs)
                return traced

    def check(self, pairs: Sequence[tuple[Type, Type]]) -> None:
        for path, (before, after) in zip(self.structure.paths("carry"), pairs):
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


@dataclass(frozen=True)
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

    def read(self) -> tuple[list[Value], list[Value]]:
        fixed = [read(thing) if isinstance(thing, Handle) else thing for thing in self.fixed]
        return fixed, [read(handle) for handle in self.written]

    def write(self, state: Sequence[Value]) -> None:
        for handle, value in zip(self.written, state, strict=True):
            write(handle, value)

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
