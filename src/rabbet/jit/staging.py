"""Tracing one call: its graph, what it takes from outside, and what it leaves behind."""

import enum
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rabbet.array.convert import as_value, is_array, is_named
from rabbet.array.core import Array, wrap
from rabbet.array.handle import Handle
from rabbet.array.random import RandomState
from rabbet.array.stateful import is_stateful
from rabbet.array.tracing import trace
from rabbet.base import trees
from rabbet.base.collector import collector_paused
from rabbet.base.errors import TraceError
from rabbet.base.settings import config
from rabbet.base.trees import Structure
from rabbet.graph.builder import Trace, level, thread
from rabbet.graph.nodes import Graph
from rabbet.graph.values import Value, Var
from rabbet.jit.guards import Guard
from rabbet.jit.operands import Slot
from rabbet.jit.placement import call_device
from rabbet.jit.signature import Arguments, Form, containers, open_node, slot_of
from rabbet.jit.watch import Watch


class Origin(enum.Enum):
    """Where a leaf of what a call leaves behind comes from."""

    OUTPUT = enum.auto()  # the graph's output of that number
    LEAF = enum.auto()  # the caller's own leaf of that number
    CONTAINER = enum.auto()  # the caller's own container of that number
    CONSTANT = enum.auto()


@dataclass(frozen=True)
class Staged:
    """A graph from (*run-time leaves, *captured) to (*arrays of `tree`, *new values of writes)."""

    graph: Graph
    device: str
    slots: tuple[Slot, ...]  # one for each input
    leaves: tuple[int, ...]  # the number of the arguments' leaf behind each leading input
    captured: tuple[Handle, ...]
    writes: dict[int, int]  # from an output to the input whose array takes it
    donated: frozenset[int]  # inputs
    slices: frozenset[int]  # the written inputs that were slices, which refuse some writes
    tree: Structure  # of (result, {number of a changed container: its new contents})
    origins: tuple[tuple[Origin, Any], ...]
    guards: list[Guard]

    def reusable(self) -> dict[int, int]:
        """For outputs that may overwrite an input, which one."""
        if config.nan_guard:
            return {}
        inputs, outputs = self.graph.inputs, self.graph.outputs
        free = {i for i, slot in enumerate(self.slots) if slot.device == self.device}
        free -= {i for i, slot in enumerate(self.slots) if slot.named}
        pairs = {o: i for o, i in self.writes.items() if outputs[o].type == inputs[i].type}
        pairs = {o: i for o, i in pairs.items() if i in free}
        results = [o for o in range(len(outputs)) if o not in self.writes]
        spare = {inputs[i]: i for i in sorted(self.donated & free)}
        pairs |= {o: spare.pop(outputs[o]) for o in results if outputs[o] in spare}
        by_type: dict[Any, deque[int]] = defaultdict(deque)
        for var, i in spare.items():
            by_type[var.type].append(i)
        for o in results:
            if o not in pairs and by_type[outputs[o].type]:
                pairs[o] = by_type[outputs[o].type].popleft()
        return dict(sorted(pairs.items()))

    def entangled_ids(self) -> frozenset[int]:
        """The captured arrays that a mere copy, as an argument, cannot stand for."""
        written = {i - len(self.leaves) for i in self.writes.values()}
        return frozenset(
            id(handle)
            for index, handle in enumerate(self.captured)
            if index in written or type(handle) is not Array
        )

    def written_leaves(self) -> list[int]:
        return [self.leaves[i] for i in self.writes.values() if i < len(self.leaves)]

    def entangled(self, arguments: Arguments) -> set[int]:
        """The leaves that are another leaf or a captured array too, where that matters."""
        leaves, ids = arguments.leaves, set(self.entangled_ids())
        arrays = [n for n in self.leaves if arguments.forms[n] is Form.ARRAY]
        uses = Counter([*(id(leaves[n]) for n in arrays), *map(id, self.captured)])
        ids.update(id(leaves[n]) for n in self.written_leaves() if uses[id(leaves[n])] > 1)
        return {n for n in arrays if id(leaves[n]) in ids}


def is_slice(leaf: Any) -> bool:
    return getattr(leaf, "_is_slice", False)


@collector_paused()
def stage(function: Callable[..., Any], arguments: Arguments, keys: list[Any], name: str) -> Staged:
    """Trace a call. It starts on its arguments' device, and again if its state is elsewhere."""
    leaves = [n for n, form in enumerate(arguments.forms) if form is not Form.STATIC]
    places = [
        (keys[n].device, arguments.forms[n] is not Form.ARRAY or _follows(keys[n])) for n in leaves
    ]
    device = call_device(places, name)
    while True:
        staged = _Tracer(function, arguments, leaves, [keys[n] for n in leaves]).run(device)
        state = [
            (slot.device, _follows(slot))
            for handle, slot in zip(staged.captured, staged.slots[len(leaves) :])
            if not isinstance(handle, RandomState)
        ]
        found = call_device([*places, *state, (staged.device, True)], name)
        if found == staged.device:
            return staged
        device = found


def _follows(slot: Slot) -> bool:
    return all(size == 1 for size in slot.shape)


class _Tracer:
    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        leaves: list[int],
        slots: list[Slot],
    ) -> None:
        self.function, self.arguments, self.leaves, self.slots = function, arguments, leaves, slots
        self.donated = frozenset(i for i, n in enumerate(leaves) if n in arguments.donated)
        self.outputs: list[Value] = []
        self.origins: list[tuple[Origin, Any]] = []
        self.writes: dict[int, int] = {}

    def run(self, device: str) -> Staged:
        given, self.device = self.arguments, device
        static = [leaf for leaf, form in zip(given.leaves, given.forms) if form is Form.STATIC]
        watch = Watch(self.function, static)
        with level(None), watch.tracing():
            traced = trace("jit", self._body, [slot.type for slot in self.slots])
        captured: Any = traced.captured
        places = {id(handle): len(self.leaves) + n for n, handle in enumerate(captured)}
        slices = [i for i in self.writes.values() if is_slice(given.leaves[self.leaves[i]])]
        for o, handle in enumerate(traced.written, len(self.outputs)):
            self.writes[o] = places[id(handle)]
        return Staged(
            traced.graph,
            self.device,
            (*self.slots, *map(slot_of, captured)),
            tuple(self.leaves),
            captured,
            self.writes,
            self.donated,
            frozenset(slices),
            self.tree,
            tuple(self.origins),
            watch.finish(captured),
        )

    def _body(self, *inputs: Var) -> list[Value]:
        builder, given = thread.trace, self.arguments
        assert builder is not None
        builder.device, leaves = self.device, list(given.leaves)
        for n, var in zip(self.leaves, inputs):
            leaves[n] = wrap(var)
            if given.forms[n] is Form.ARRAY and is_slice(given.leaves[n]):
                leaves[n]._is_slice = True
        args, kwargs = whole = trees.unflatten(given.structure, leaves)
        boxes = list(containers(given.structure, whole))
        before = [open_node(box) for box in boxes]

        result = self.function(*args, **kwargs)

        own = {id(leaf): (Origin.LEAF, n) for n, leaf in enumerate(leaves)}
        # A result is always a new array, as a snapshot, even if it is an argument as it came.
        objects = {id(leaf): own[id(leaf)] for leaf in leaves if not isinstance(leaf, Handle)}
        returned = self._flatten(result, builder, objects, None)
        own |= {id(box): (Origin.CONTAINER, n) for n, box in enumerate(boxes)}
        donated = {id(leaves[n]) for n in given.donated}
        changed = {
            n: self._flatten(box, builder, own, box)
            for n, (box, old) in enumerate(zip(boxes, before))
            if not _unchanged(box, *old) and donated.isdisjoint(map(id, old[0]))
        }
        changes = Structure(dict, tuple(changed), tuple(changed.values()))
        self.tree, self.device = Structure(tuple, (0, 1), (returned, changes)), builder.device
        for i, (n, var) in enumerate(zip(self.leaves, inputs)):
            if leaves[n]._value is not var and i not in self.donated and not var.type.weak:
                self.writes[len(self.outputs)] = i
                self.outputs.append(leaves[n]._value)
        return self.outputs

    def _flatten(
        self, tree: Any, builder: Trace, own: dict[int, tuple[Origin, int]], root: Any
    ) -> Structure:
        """Note the origin of each leaf. `own` has the things that stand for the caller's."""

        def is_leaf(thing: Any) -> bool:
            known = id(thing) in own or (is_stateful(thing) and id(thing) not in builder.made)
            return known and thing is not root

        leaves, structure = trees.flatten(tree, is_leaf)
        for leaf in leaves:
            if id(leaf) in own:
                self.origins.append(own[id(leaf)])
            elif is_array(leaf) or is_named(leaf):
                self.origins.append((Origin.OUTPUT, len(self.outputs)))
                self.outputs.append(as_value(leaf))
            else:
                _refuse_hidden_arrays(leaf, builder)
                self.origins.append((Origin.CONSTANT, leaf))
        return structure


def _unchanged(box: Any, children: list[Any], structure: Structure) -> bool:
    now, around = open_node(box)
    return around == structure and all(a is b for a, b in zip(now, children))


def _refuse_hidden_arrays(thing: Any, builder: Trace) -> None:
    parts = [*thing.values()] if isinstance(thing, dict) else []
    parts += thing if isinstance(thing, list | tuple | deque) else ()
    for part in trees.leaves([*parts, *getattr(thing, "__dict__", {}).values()], is_stateful):
        if isinstance(part, Handle) and getattr(part._value, "trace", None) is builder:
            raise TraceError(
                f"a jitted function returned arrays inside a {type(thing).__name__}, which jit "
                "cannot rebuild. Return them in tuples, lists, dicts, dataclasses or Modules."
            )
