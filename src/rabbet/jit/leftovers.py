"""What a traced call leaves behind: its result, and changes to containers and attributes."""

import enum
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from rabbet.arrays.bindings import buffer_handle, buffer_writes, take_bindings
from rabbet.arrays.convert import as_value, is_array, is_named
from rabbet.arrays.handle import Handle, write
from rabbet.arrays.stateful import is_stateful
from rabbet.base import trees
from rabbet.base.errors import TraceError
from rabbet.base.trees import Structure
from rabbet.graph.builder import Trace
from rabbet.graph.values import Value
from rabbet.jit.attributes import Place
from rabbet.transforms.leaves import flatten_whole


class Origin(enum.Enum):
    """Where a leaf of what a call leaves behind comes from."""

    OUTPUT = enum.auto()  # the graph's output of that number
    LEAF = enum.auto()  # the caller's own leaf of that number
    CONTAINER = enum.auto()  # the caller's own container of that number
    ATTRIBUTE = enum.auto()  # the array that was in that Place
    CONSTANT = enum.auto()


Source = tuple[Origin, Any]


class Store(NamedTuple):
    """An assignment that each call makes."""

    place: Place
    tree: Structure
    origins: tuple[Source, ...]


class Leftovers:
    """The outputs of a trace whose function has returned, gathered tree by tree."""

    def __init__(self, builder: Trace, place_of: Callable[[Any], Place | None]) -> None:
        self._builder, self._place_of = builder, place_of
        self._bindings = take_bindings(builder)
        self._buffers = buffer_writes(self._bindings)
        self._overwritten = {id(handle) for handle, _ in self._buffers}
        self._stored: dict[int, Source] = {}  # so that an array left in two places is one array
        self.outputs: list[Value] = []

    def result(self, tree: Any, own: dict[int, Source]) -> tuple[Structure, list[Source]]:
        """`own` has the things that stand for the caller's. Any other array is a snapshot."""
        leaves, structure = self._flatten(tree, own, None)
        return structure, [own.get(id(leaf)) or self._new(leaf) for leaf in leaves]

    def contents(
        self, tree: Any, own: dict[int, Source], root: Any = None
    ) -> tuple[Structure, list[Source]]:
        """As `result`, for what is left in a container or attribute, where arrays stay as one."""
        leaves, structure = self._flatten(tree, own, root)
        return structure, [self._origin(leaf, own) for leaf in leaves]

    def stores(self, own: dict[int, Source]) -> Iterable[Store]:
        for binding in self._bindings:
            if buffer_handle(binding) is None:
                structure, origins = self.contents(binding.value, own)
                yield Store(Place(binding.owner, binding.name), structure, tuple(origins))

    def replaced(self) -> set[tuple[int, str]]:
        """The keys of the Places that are assigned without a look at what they held."""
        unseen = [b for b in self._bindings if (id(b.owner), b.name) not in self._builder.looked_up]
        return {Place(binding.owner, binding.name).key for binding in unseen}

    def write_buffers(self) -> None:
        """This comes last, since until now the buffers' handles stand for their old values."""
        for handle, value in self._buffers:
            write(handle, value)

    def _flatten(self, tree: Any, own: dict[int, Source], root: Any) -> tuple[list[Any], Structure]:
        def is_leaf(thing: Any) -> bool:
            known = id(thing) in own or (is_stateful(thing) and id(thing) not in self._builder.made)
            return known and thing is not root

        return flatten_whole(tree, is_leaf)

    def _origin(self, leaf: Any, own: dict[int, Source]) -> Source:
        if id(leaf) not in self._overwritten:
            if id(leaf) in own:
                return own[id(leaf)]
            if (place := self._place_of(leaf)) is not None:
                return Origin.ATTRIBUTE, place
            if isinstance(leaf, Handle) and not hasattr(leaf._value, "trace"):
                return Origin.CONSTANT, leaf
        if id(leaf) not in self._stored:
            self._stored[id(leaf)] = self._new(leaf)
        return self._stored[id(leaf)]

    def _new(self, leaf: Any) -> Source:
        if is_array(leaf) or is_named(leaf):
            self.outputs.append(as_value(leaf))
            return Origin.OUTPUT, len(self.outputs) - 1
        _refuse_hidden_arrays(leaf, self._builder)
        return Origin.CONSTANT, leaf


def _refuse_hidden_arrays(thing: Any, builder: Trace) -> None:
    parts = [*thing.values()] if isinstance(thing, dict) else []
    parts += thing if isinstance(thing, list | tuple | deque) else ()
    for part in trees.leaves([*parts, *getattr(thing, "__dict__", {}).values()], is_stateful):
        if isinstance(part, Handle) and getattr(part._value, "trace", None) is builder:
            raise TraceError(
                f"a jitted function returned arrays inside a {type(thing).__name__}, which jit "
                "cannot rebuild. Return them in tuples, lists, dicts, dataclasses or Modules."
            )
