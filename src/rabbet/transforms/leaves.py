"""The arrays among a transformed function's arguments and results."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from rabbet.arrays.convert import as_value, is_array, is_named
from rabbet.arrays.core import Array, wrap
from rabbet.arrays.devices import alongside
from rabbet.arrays.handle import Handle, peek, read, write
from rabbet.arrays.stateful import is_parameter, is_stateful
from rabbet.base import trees
from rabbet.base.arguments import as_ints
from rabbet.base.dtypes import INEXACT, bool_
from rabbet.base.errors import DTypeError, ShapeError, TraceError
from rabbet.base.forks import cached_property
from rabbet.base.replicas import Replica
from rabbet.base.trees import Structure
from rabbet.graph.builder import warn
from rabbet.graph.values import Value, scalar
from rabbet.primitives.pointwise import astype
from rabbet.primitives.shapes import identity
from rabbet.primitives.tape import alias, or_zeros


def is_module(thing: Any) -> bool:
    return hasattr(type(thing), "_rabbet_parameters")


def is_numeric(leaf: Any) -> bool:
    return is_array(leaf) or isinstance(leaf, int | float | complex) or is_named(leaf)


def flatten(tree: Any) -> tuple[list[Any], Structure]:
    """A tree's leaves, among which a Module stays whole, so that it keeps its identity."""
    return trees.flatten(tree, is_stateful)


def flatten_whole(tree: Any, is_leaf: trees.IsLeaf = is_stateful) -> tuple[list[Any], Structure]:
    """As `flatten`, but with a sparse gradient's parts, and every attribute of a dataclass.

    An attribute that is no field may be large or lead back to its owner, so it is a leaf unless
    it is a tuple, list or dict of arrays.
    """
    shut: set[int] = set()

    def is_child(value: Any) -> bool:
        items = value.values() if type(value) is dict else value
        opens = type(value) in (tuple, list, dict) and all(isinstance(x, Handle) for x in items)
        if not opens and value is not None:
            shut.add(id(value))
        return True

    return trees.flatten(
        tree, lambda x: id(x) in shut or bool(is_leaf and is_leaf(x)), is_child, parts=True
    )


def warn_of_lost_change(name: str, replica: Replica) -> None:
    """For a transform whose function may be traced twice, or not run at all."""
    if replica.undo():
        warn(
            f"{name}: the function changes a container among its arguments, and that change is "
            "lost. Return the new values, or write into an array, as in `state['n'][...] = new`."
        )


def fresh(value: Value) -> Array:
    """An array for a value that others may hold too."""
    return wrap(alias(value))


def result_values(name: str, tree: Any) -> tuple[list[Value], Structure]:
    """The values of a tree that must hold nothing but arrays and numbers."""
    leaves, structure = trees.flatten(tree)
    for index, leaf in enumerate(leaves):
        if not is_numeric(leaf):
            path = list(structure.paths("the result"))[index]
            raise DTypeError(f"{name}: {path} is a {type(leaf).__name__}, not an array")
    return list(map(as_value, leaves)), structure


def matching(what: str, given: Any, like: Value) -> Value | None:
    """A user's tangent or cotangent for a value, in its dtype. None stands for zero."""
    if given is None or like.dtype not in INEXACT:
        return None
    if not is_numeric(given) and not isinstance(given, list | tuple):
        raise DTypeError(f"{what} is a {type(given).__name__}, not an array")
    value = as_value(given)
    if value.shape != like.shape:
        raise ShapeError(f"{what} has shape {value.shape}, where {like.shape} is expected")
    if value.dtype.kind == "c" and like.dtype.kind != "c":
        raise DTypeError(f"{what} is {value.dtype}, where {like.dtype} is expected")
    return astype(value, like.dtype)


def finished(cotangent: Value | None, like: Value) -> Array:
    """A gradient or tangent for the user: zeros for None, and on the device of `like`."""
    return wrap(alongside(identity(or_zeros(cotangent, like)), like))


def check_callable(name: str, fun: Any) -> None:
    if not callable(fun):
        raise DTypeError(
            f"{name} takes a function, not a {type(fun).__name__}. Write {name}(f)(x), and not "
            f"{name}(f(x))."
        )


def named_like(fun: Any, wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """`functools.wraps` without `__dict__`, which holds a Module's or a jitted function's state."""
    for attribute in ("__module__", "__name__", "__qualname__", "__doc__"):
        if isinstance(text := getattr(fun, attribute, None), str):
            setattr(wrapper, attribute, text)
    wrapper.__wrapped__ = fun  # type: ignore[attr-defined]
    return wrapper


def positions(name: str, argnums: Any, count: int, option: str = "argnums") -> tuple[int, ...]:
    """Which of `count` positional arguments an option names."""
    numbers = as_ints(argnums, option)
    if any(not -count <= number < count for number in numbers):
        raise DTypeError(
            f"{name}: {option} is {argnums!r}, but the call has {count} positional arguments"
        )
    chosen = tuple(number % count for number in numbers)
    if len(set(chosen)) != len(chosen):
        raise ShapeError(f"{name}: {option} names an argument twice: {argnums!r}")
    return chosen


def spread(structure: Structure, tree: Any, whole: Callable[[Any], bool], path: str) -> list[Any]:
    """What `tree` has for each leaf of a structure. An item that is `whole` serves all below it."""
    if structure.kind is None or whole(tree):
        return [tree for _ in structure.paths()]
    children, top = trees.flatten(tree, lambda thing: thing is not tree)
    mappings = isinstance(tree, Mapping) and issubclass(structure.kind, Mapping)
    alike = trees.plain(top.kind) is trees.plain(structure.kind) or mappings
    if not alike or set(top.keys) != set(structure.keys):
        raise ShapeError(f"{path} is {flatten(tree)[1]} where {structure} is expected")
    given = dict(zip(top.keys, children))
    return [
        item
        for key, child in zip(structure.keys, structure.children)
        for item in spread(child, given[key], whole, f"{path}[{key!r}]")
    ]


class Primals:
    """The arguments that a function is differentiated by, and a value in them for each gradient.

    The function gets a stand-in for a plain array, so that other uses of that array are constant.
    A Parameter, alone or in a Module, is itself, so that every use of it counts.
    """

    def __init__(
        self, name: str, args: Sequence[Any], chosen: Sequence[int], allow_int: bool = False
    ) -> None:
        self._name, self._chosen, self._allow_int = name, chosen, allow_int
        given = tuple(args[index] for index in chosen)
        self._leaves, self._structure = flatten(given)
        self._names: dict[int, list[str]] = {}  # of each Module's parameters, by its place
        # A sparse array's indices, which its gradient has too.
        self._indices = {n for n, is_index in enumerate(self._structure.indices()) if is_index}
        self._stand_ins: list[tuple[Handle, Array, Value]] = []
        self.values: list[Value] = []
        self.sources: list[Value | None] = []  # the values, with None for those held constant
        self.handles: dict[int, Handle] = {}  # what holds each source, by its place
        passed = [
            self._enter_module(index, leaf) if is_module(leaf) else self._enter(index, leaf)
            for index, leaf in enumerate(self._leaves)
        ]
        self.args = list(args)
        # Each place has a gradient of its own, even where two hold the same container.
        self._replica = Replica(given, self._structure, passed, ties=False)
        for index, tree in zip(chosen, self._replica.tree):
            self.args[index] = tree

    @cached_property
    def _paths(self) -> list[str]:
        children = zip(self._chosen, self._structure.children)
        return [path for at, child in children for path in child.paths(f"argument {at}")]

    def labels(self) -> list[str]:
        """How the user would name each value."""
        return [
            path + suffix
            for index, path in enumerate(self._paths)
            for suffix in ([f".{n}" for n in self._names[index]] if index in self._names else [""])
        ]

    def _add(self, value: Value, holder: Handle | None = None) -> None:
        varies = holder is not None and value.dtype in INEXACT
        if holder is not None and varies:
            self.handles[len(self.values)] = holder
        self.values.append(value)
        self.sources.append(value if varies else None)

    def _enter_module(self, index: int, module: Any) -> Any:
        parameters = module._rabbet_parameters()
        self._names[index] = list(parameters)
        for parameter in parameters.values():
            self._add(read(parameter), parameter)
        return module

    def _enter(self, index: int, leaf: Any) -> Any:
        if not is_numeric(leaf):
            raise DTypeError(
                f"{self._name}: {self._paths[index]} is a {type(leaf).__name__}, which has no "
                "gradient. Pass it as another argument, or keep arrays in tuples, lists, dicts, "
                "dataclasses and Modules."
            )
        value = as_value(leaf)
        if hasattr(leaf, "requires_grad"):
            self._add(value, leaf if leaf.requires_grad else None)
            return leaf
        if value.dtype in INEXACT:
            return self._stand_in(leaf, value)
        if not self._allow_int and index not in self._indices:
            raise DTypeError(
                f"{self._name}: {self._paths[index]} is {value.dtype}, and only floating-point "
                "and complex values have gradients. Write 2.0 for 2, convert with astype, or "
                "leave it out of argnums."
            )
        self._add(value)
        return leaf

    def _stand_in(self, leaf: Any, value: Value) -> Array:
        if is_parameter(leaf):  # It keeps its class and attributes, and a tie stays a tie.
            earlier = (twin for original, twin, _ in self._stand_ins if original is leaf)
            stand_in = next(earlier, copy.copy(leaf))
        else:
            stand_in = fresh(value)
        self._add(read(stand_in), stand_in)
        if isinstance(leaf, Handle):
            self._stand_ins.append((leaf, stand_in, self.values[-1]))
            if getattr(leaf, "_is_slice", False):
                stand_in._is_slice = True
        return stand_in

    def write_back(self) -> None:
        """Pass on to the caller's arrays and containers what was done to their stand-ins."""
        self._replica.write_back()
        for original, stand_in, before in self._stand_ins:
            if (after := read(stand_in)) is not before:
                write(original, alias(after))

    def tree(self, items: Sequence[Any]) -> tuple[Any, ...]:
        """One item per value, arranged as the arguments are, with a mapping for each Module."""
        rest = iter(items)
        leaves = [
            leaf._rabbet_gradients({name: next(rest) for name in self._names[index]})
            if index in self._names
            else next(rest)
            for index, leaf in enumerate(self._leaves)
        ]
        for index in self._indices:
            leaves[index] = fresh(as_value(self._leaves[index]))
        return trees.unflatten(self._structure, leaves)

    def gradients(self, cotangents: Sequence[Value | None]) -> tuple[Any, ...]:
        return self.tree(list(map(finished, cotangents, self.values)))

    def directions(self, tree: tuple[Any, ...], what: str) -> list[Value | None]:
        """The inverse of `gradients`, for a tree from the user in which None stands for zeros."""
        given: list[Any] = []
        for index, leaf in enumerate(spread(self._structure, tree, lambda x: x is None, what)):
            if (names := self._names.get(index)) is None:
                given.append(leaf)
                continue
            leaf = leaf._rabbet_parameters() if is_module(leaf) else leaf
            if leaf is not None and not (isinstance(leaf, Mapping) and set(leaf) == set(names)):
                raise ShapeError(
                    f"{what} of {self._paths[index]}, a Module, must be a mapping with the keys "
                    f"{names}"
                )
            given += [leaf and leaf[name] for name in names]
        labels = [f"{what} of {label}" for label in self.labels()]
        return list(map(matching, labels, given, self.values))


class Operands(Primals):
    """A custom rule's arguments. Whatever is not a Rabbet array is a constant, of any type."""

    def _enter(self, index: int, leaf: Any) -> Any:
        if isinstance(leaf, Handle):
            return self._stand_in(leaf, read(leaf))
        self._add(scalar(False, bool_))
        return leaf

    def refuse_writes(self) -> None:
        warn_of_lost_change(self._name, self._replica)
        if any(peek(stand_in) is not before for _, stand_in, before in self._stand_ins):
            raise TraceError(
                f"{self._name} writes to an argument, which its gradient rule cannot account for. "
                "Write to a .copy(), and return it."
            )
