"""A call's arguments, sorted into run-time values and the static rest that selects a program."""

import dataclasses
import enum
import weakref
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from rabbet.arrays.handle import Handle, peek
from rabbet.arrays.stateful import Stateful, is_parameter
from rabbet.base import trees
from rabbet.base.dtypes import as_dtype
from rabbet.base.errors import DTypeError
from rabbet.base.trees import Structure
from rabbet.graph.builder import leaked
from rabbet.graph.values import Const, Type
from rabbet.jit.operands import Slot, is_python_number, slot_for
from rabbet.jit.placement import device_of
from rabbet.transforms.leaves import flatten_whole
from rabbet.transforms.specs import Spec

_BY_IDENTITY: Any = object.__eq__


class Form(enum.Enum):
    """How a leaf of the arguments arrives. One program serves every form of a run-time value."""

    STATIC = enum.auto()
    ARRAY = enum.auto()
    NUMPY = enum.auto()  # a NumPy array or inexact scalar, or anything else with `__array__`
    NUMBER = enum.auto()  # a Python float or complex number
    SPEC = enum.auto()


def form_of(leaf: Any) -> Form:
    kind = type(leaf)
    if issubclass(kind, Handle):
        return Form.ARRAY
    if issubclass(kind, Stateful):
        return Form.STATIC
    if issubclass(kind, np.generic):
        return Form.STATIC if leaf.dtype.kind in "biuSU" else Form.NUMPY
    if is_python_number(leaf):
        return Form.NUMBER
    return Form.SPEC if kind is Spec else Form.NUMPY if hasattr(kind, "__array__") else Form.STATIC


class Identity:
    """The key of one object, which it does not keep alive if it can help it."""

    def __init__(self, thing: Any) -> None:
        self.id = id(thing)
        self.get: Callable[[], Any]
        try:
            self.get = weakref.ref(thing)
        except TypeError:
            self.get = lambda: thing

    def __hash__(self) -> int:
        return self.id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self.id == other.id and self.get() is other.get()

    def on_death(self, callback: Callable[[int], None]) -> None:
        """Have `callback` called with the object's id when it dies, if this key is still alive."""
        if isinstance(self.get, weakref.ref):
            self._watcher = weakref.ref(self.get(), lambda _, dead=self.id: callback(dead))  # type: ignore[misc]


def static_key(value: Any) -> Any:
    """Equal for values of one type and the same bits: 1, 1.0 and True differ."""
    kind = type(value)
    if issubclass(kind, Stateful | Handle) or kind.__eq__ is _BY_IDENTITY:
        return Identity(value)
    if issubclass(kind, float | complex | np.generic):
        return kind, np.asarray(value).tobytes()
    if kind is tuple:
        return kind, *map(static_key, value)
    if kind is slice:
        return kind, static_key((value.start, value.stop, value.step))
    if kind is set or kind is frozenset:
        return kind, frozenset(map(static_key, value))
    try:
        hash(value)
    except TypeError:
        return Identity(value)
    return kind, value


def attributes_key(parameter: Any) -> tuple[Any, ...]:
    """What a Parameter has beside its value."""
    return tuple((name, static_key(x)) for name, x in sorted(parameter._attributes().items()))


class Likeness(NamedTuple):
    """All that a program may depend on of a Parameter among its arguments, but which one it is."""

    kind: type
    attributes: tuple[Any, ...]
    first: int  # the first leaf that is this Parameter


class Container(NamedTuple):
    """One of the arguments' containers, and the numbers of the leaves in it."""

    box: Any
    structure: Structure
    leaves: range


def _containers(structure: Structure, tree: Any, first: int, found: list[Any]) -> int:
    """Add a tree's containers, each before those inside it, and give the next leaf's number."""
    if structure.kind is None or tree is None:
        return first + (structure.kind is None)
    place, end = len(found), first
    found.append(None)
    for below, child in zip(structure.children, trees.children_of(structure, tree)):
        end = _containers(below, child, end, found)
    found[place] = Container(tree, structure, range(first, end))
    return end


@dataclasses.dataclass(frozen=True)
class Signature:
    """`(args, kwargs)` without its data: for each leaf, a Slot or a static value's key."""

    structure: Structure
    odd_keys: tuple[Any, ...]
    leaves: tuple[Any, ...]
    donated: frozenset[int]
    settings: tuple[Any, ...]
    parameters: tuple[Identity, ...]  # empty where any that are like them will do

    def objects(self) -> list[Identity]:
        """The arguments that are known by identity."""
        keys = (*self.leaves, *self.odd_keys, *self.parameters)
        return [key for key in keys if isinstance(key, Identity)]

    def anonymous(self) -> "Signature":
        return dataclasses.replace(self, parameters=()) if self.parameters else self


class Verbatim(str):
    """Text whose repr is itself, so that a prompt shows it without quotes and escapes."""

    __slots__ = ()
    __repr__ = str.__str__


class Arguments:
    """One call's `(args, kwargs)`, flattened."""

    def __init__(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        names: list[str],
        static: Collection[int | str] = (),
        donated: Collection[int | str] = (),
    ) -> None:
        self.args, self.kwargs, self.names = args, kwargs, names
        self.leaves, self.structure = flatten_whole((args, kwargs))
        self.forms = [form_of(leaf) for leaf in self.leaves]
        self.containers: list[Container] = []
        _containers(self.structure, (args, kwargs), 0, self.containers)
        self._settle_attributes()
        owners = self._owners() if static or donated else []
        self.donated = frozenset(
            index
            for index, owner in enumerate(owners)
            if owner in donated
            and self.forms[index] is not Form.STATIC
            and not is_parameter(self.leaves[index])
        )
        for index, owner in enumerate(owners):
            if owner in static:
                leaf = self.leaves[index]
                if self.forms[index] is Form.ARRAY or isinstance(leaf, np.ndarray):
                    raise DTypeError(
                        f"{self.path(index)} is an array, so it cannot be static. Take it out of "
                        "static_argnums, or pass a number or a tuple."
                    )
                self.forms[index] = Form.STATIC

    def _settle_attributes(self) -> None:
        """NumPy's text and objects are no run-time values, but a dataclass may keep them too."""
        others = {
            id(getattr(box, name))
            for box, structure, _ in self.containers
            if dataclasses.is_dataclass(box)
            for name in set(structure.keys).difference(box.__dataclass_fields__)
        }
        for n, leaf in enumerate(self.leaves if others else ()):
            if id(leaf) in others and isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSUMm":
                self.forms[n] = Form.STATIC

    def parameters(self) -> dict[int, Any]:
        """The Parameters among the run-time leaves, by number."""
        pairs = enumerate(zip(self.leaves, self.forms))
        return {n: leaf for n, (leaf, form) in pairs if form is Form.ARRAY and is_parameter(leaf)}

    def likenesses(self) -> dict[int, Likeness]:
        first: dict[int, int] = {}
        return {
            n: Likeness(type(p), attributes_key(p), first.setdefault(id(p), n))
            for n, p in self.parameters().items()
        }

    def ties(self) -> dict[int, int]:
        """For each container that has come before and can be changed, where it first came."""
        first: dict[int, int] = {}
        boxes = [(n, c.box) for n, c in enumerate(self.containers) if not isinstance(c.box, tuple)]
        return {n: first[id(box)] for n, box in boxes if first.setdefault(id(box), n) != n}

    def _owners(self) -> list[int | str]:
        """The position or keyword of the argument that each leaf is in."""
        return [
            key
            for group in self.structure.children
            for key, child in zip(group.keys, group.children)
            for _ in child.paths()
        ]

    def make_static(self, indices: set[int]) -> None:
        self.donated -= indices
        for index in indices:
            self.forms[index] = Form.STATIC

    def odd_keys(self) -> tuple[Any, ...]:
        """What selects a program and is neither in the structure nor in the leaves' keys.

        That is tied containers, what each Parameter is like, and the dicts' keys other than
        strings, since the structure takes 1 for 1.0 and True.
        """
        found: list[Any] = [tuple(self.ties().items()), *self.likenesses().items()]
        pending = [self.structure]
        for structure in pending:
            pending += [child for child in structure.children if child.kind is not None]
            if issubclass(structure.kind, dict):
                found += [static_key(key) for key in structure.keys if type(key) is not str]
        return tuple(found)

    def written_with(self, texts: list[str]) -> str:
        """The arguments as Python source, with these texts for the leaves."""
        args, kwargs = trees.unflatten(self.structure, map(Verbatim, texts))
        return ", ".join([*map(repr, args), *[f"{key}={item!r}" for key, item in kwargs.items()]])

    def path(self, index: int) -> str:
        """A leaf as the function would name it, such as `batch['x']`."""
        paths: list[str] = []
        for group in self.structure.children:
            for key, child in zip(group.keys, group.children):
                if isinstance(key, int):
                    key = self.names[key] if key < len(self.names) else f"args[{key}]"
                paths += child.paths(key)
        return paths[index]

    def keys(self) -> list[Any]:
        return [_key(leaf, form) for leaf, form in zip(self.leaves, self.forms)]


def _key(leaf: Any, form: Form) -> Any:
    if form is Form.STATIC:
        return static_key(leaf)
    if form is Form.ARRAY:
        return slot_of(leaf)
    if form is Form.SPEC:
        return slot_for(leaf._type, "cpu")
    data = np.asarray(leaf)
    return slot_for(Type(as_dtype(data.dtype), data.shape, form is Form.NUMBER), "cpu")


def slot_of(handle: Handle) -> Slot:
    value = peek(handle)
    if not isinstance(value, Const):
        raise leaked(value)
    return slot_for(value.type, device_of(value.data))
