"""Tracing one call: its graph, what it takes from outside, and what it leaves behind."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

from rabbet.arrays.core import Array, wrap
from rabbet.arrays.handle import Handle, peek
from rabbet.arrays.random import RandomState
from rabbet.arrays.stateful import is_parameter
from rabbet.arrays.tracing import trace
from rabbet.base.collector import collector_paused
from rabbet.base.errors import TraceError
from rabbet.base.replicas import Replica
from rabbet.base.settings import config
from rabbet.base.sizes import names_in
from rabbet.base.trees import Structure
from rabbet.graph.builder import Trace, level, thread
from rabbet.graph.nodes import Graph
from rabbet.graph.values import Value, Var
from rabbet.jit.anonymity import is_plain, names_owners, reads_no_parameter
from rabbet.jit.attributes import Place, StandIns
from rabbet.jit.guards import Buffer, Watch
from rabbet.jit.guards.checks import Attributes, Guard
from rabbet.jit.leftovers import Leftovers, Origin, Source, Store
from rabbet.jit.operands import Slot
from rabbet.jit.placement import call_device
from rabbet.jit.prepacking import weights_among
from rabbet.jit.signature import Arguments, Form, Likeness, attributes_key, slot_of


@dataclass(frozen=True)
class Staged:
    """A graph from (*run-time leaves, *captured) to (*arrays of `tree`, *new values of writes)."""

    graph: Graph
    device: str
    slots: tuple[Slot, ...]  # one for each input
    leaves: tuple[int, ...]  # the number of the arguments' leaf behind each leading input
    captured: tuple[Handle, ...]  # with a Place for each array that is read from an attribute
    writes: dict[int, int]  # from an output to the input whose array takes it
    donated: frozenset[int]  # inputs
    slices: frozenset[int]  # the written inputs that were slices, which refuse some writes
    tree: Structure  # of (result, {number of a changed container: its new contents})
    origins: tuple[Source, ...]
    guards: list[Guard]
    stores: tuple[Store, ...]
    parameters: dict[int, Likeness]  # by leaf
    anonymous: bool  # whether it serves any Parameters that are like those
    ties: dict[int, int]  # from a container of the arguments to an earlier one that it is
    reached: dict[int, Any]  # by id, the containers that the function has other names for
    shared: dict[int, int]  # from a container of the arguments to the id of such a one that it is
    weights: tuple[int, ...]  # the inputs that may be prepacked

    def reusable(self) -> dict[int, int]:
        """For outputs that may overwrite an input, which one."""
        if config.nan_guard:
            return {}
        inputs, outputs = self.graph.inputs, self.graph.outputs
        free = {i for i, slot in enumerate(self.slots) if slot.device == self.device}
        free -= {i for i, slot in enumerate(self.slots) if slot.named}
        pairs = {o: i for o, i in self.writes.items() if outputs[o].type == inputs[i].type}
        pairs |= self.successors()
        pairs = {o: i for o, i in pairs.items() if i in free}
        results = [o for o in range(len(outputs)) if o not in self.writes and o not in pairs]
        spare = {inputs[i]: i for i in sorted(self.donated & free)}
        pairs |= {o: spare.pop(outputs[o]) for o in results if outputs[o] in spare}
        by_type: dict[Any, deque[int]] = defaultdict(deque)
        for var, i in spare.items():
            by_type[var.type].append(i)
        for o in results:
            if o not in pairs and by_type[outputs[o].type]:
                pairs[o] = by_type[outputs[o].type].popleft()
        return dict(sorted(pairs.items()))

    def places(self) -> dict[int, Place]:
        """The inputs that are read from attributes."""
        inputs = enumerate(self.captured, len(self.leaves))
        return {i: handle for i, handle in inputs if isinstance(handle, Place)}

    def kept_places(self) -> list[Place]:
        """The attributes whose old arrays the call leaves somewhere else."""
        origins = [*self.origins, *(origin for store in self.stores for origin in store.origins)]
        return [what for origin, what in origins if origin is Origin.ATTRIBUTE]

    def successors(self) -> dict[int, int]:
        """For an output that takes an input's place in an attribute, and has its type, which."""
        spare = {place: i for i, place in self.places().items() if i not in self.writes.values()}
        for place in self.kept_places():
            spare.pop(place, None)
        pairs = {
            origins[0][1]: spare[place]
            for place, tree, origins in self.stores
            if place in spare and tree.kind is None and origins[0][0] is Origin.OUTPUT
        }
        inputs, outputs = self.graph.inputs, self.graph.outputs
        return {o: i for o, i in pairs.items() if outputs[o].type == inputs[i].type}

    def entangled_ids(self) -> frozenset[int]:
        """The captured arrays that a stand-in cannot stand for, since they are written."""
        written = [i - len(self.leaves) for i in self.writes.values() if i >= len(self.leaves)]
        return frozenset(id(self.captured[n]) for n in written if type(self.captured[n]) is Array)

    def _aliased(self, arguments: Arguments) -> set[int]:
        """The inputs whose array is another input's too, where one of them is written."""
        arrays = [arguments.leaves[n] for n in self.leaves]
        arrays += [x.held() if isinstance(x, Place) else x for x in self.captured]
        ids = {i: id(x) for i, x in enumerate(arrays) if type(x) is Array}
        uses, written = Counter(ids.values()), {ids.get(i) for i in self.writes.values()}
        return {i for i, key in ids.items() if key in written and uses[key] > 1}

    def entangled(self, arguments: Arguments) -> set[int]:
        """The leaves that the function has other names for, where that matters."""
        found = {self.leaves[i] for i in self._aliased(arguments) if i < len(self.leaves)}
        inside = [n for c in arguments.containers if id(c.box) in self.reached for n in c.leaves]
        return found | {n for n in inside if arguments.forms[n] not in (Form.STATIC, Form.SPEC)}

    def entangled_places(self, arguments: Arguments) -> list[Place]:
        """The attributes that a stand-in cannot stand for."""
        if not (places := self.places()):
            return []
        slices = {i for i in places.keys() & self.writes.values() if is_slice(places[i].held())}
        return [places[i] for i in places.keys() & (self._aliased(arguments) | slices)]

    def shared_containers(self, arguments: Arguments) -> dict[int, int]:
        """What `shared` has to be for these arguments."""
        return {
            n: id(box)
            for n, (box, _, leaves) in enumerate(arguments.containers)
            if id(box) in self.reached and all(arguments.forms[k] is Form.STATIC for k in leaves)
        }


def is_slice(leaf: Any) -> bool:
    return getattr(leaf, "_is_slice", False)


@collector_paused()
def stage(function: Callable[..., Any], arguments: Arguments, keys: list[Any], name: str) -> Staged:
    """Trace a call. It starts on its arguments' device, and again if its state is elsewhere.

    It also starts again where a stand-in turns out to stand for something that has another name.
    """
    parameters = arguments.parameters()
    first = {id(parameter): n for n, parameter in reversed(parameters.items())}
    leaves = [n for n, form in enumerate(arguments.forms) if form is not Form.STATIC]
    leaves = [n for n in leaves if n not in parameters or first[id(parameters[n])] == n]
    places = [
        (keys[n].device, arguments.forms[n] is not Form.ARRAY or _follows(keys[n])) for n in leaves
    ]
    device = call_device(places, name)
    pinned: set[tuple[int, str]] = set()
    shared: dict[int, int] = {}
    while True:
        tracer = _Tracer(function, arguments, leaves, [keys[n] for n in leaves], pinned, shared)
        staged = tracer.run(device)
        state = [
            (slot.device, _follows(slot))
            for handle, slot in zip(staged.captured, staged.slots[len(leaves) :])
            if not isinstance(handle, RandomState | Buffer)
        ]
        device = call_device([*places, *state, (staged.device, True)], name)
        entangled = {place.key for place in staged.entangled_places(arguments)}
        containers = shared | staged.shared_containers(arguments)
        if device == staged.device and not entangled and containers == shared:
            return staged
        pinned, shared = pinned | entangled, containers


def _follows(slot: Slot) -> bool:
    return all(size == 1 for size in slot.shape)


class _Tracer:
    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        leaves: list[int],
        slots: list[Slot],
        pinned: set[tuple[int, str]],
        shared: dict[int, int],
    ) -> None:
        self.function, self.arguments, self.leaves, self.slots = function, arguments, leaves, slots
        self.donated = frozenset(i for i, n in enumerate(leaves) if n in arguments.donated)
        self.stand_ins, self.shared = StandIns(pinned), shared
        self.parameters = arguments.parameters()
        self.writes: dict[int, int] = {}

    def run(self, device: str) -> Staged:
        given, self.device = self.arguments, device
        static = [leaf for leaf, form in zip(given.leaves, given.forms) if form is Form.STATIC]
        static += [x for p in self.parameters.values() for x in p._attributes().values()]
        parameters = given.likenesses()
        watch = Watch(self.function, static)
        with level(None), watch.tracing():
            traced = trace("jit", self._body, [slot.type for slot in self.slots])
        for n, before in parameters.items():
            if attributes_key(self.parameters[n]) != before.attributes:
                raise TraceError(
                    f"an attribute of the Parameter {given.path(n)} is changed inside jit, whose "
                    "Python code runs only while it is traced. Change it outside."
                )
        handles: Any = traced.captured
        inputs = {id(handle): len(self.leaves) + n for n, handle in enumerate(handles)}
        slices = [i for i in self.writes.values() if is_slice(given.leaves[self.leaves[i]])]
        count = len(traced.graph.outputs) - len(traced.written)
        self.writes |= {o: inputs[id(handle)] for o, handle in enumerate(traced.written, count)}
        captured = tuple(self.stand_ins.place_of(handle) or handle for handle in handles)
        guards = watch.finish(tuple(x for x in captured if not isinstance(x, Place)))
        for guard in guards:
            if isinstance(guard, Attributes):
                guard.finish({name for key, name in self.replaced if key == id(guard.place)})
        constants = [what for origin, what in self.origins if origin is Origin.CONSTANT]
        anonymous = (
            bool(parameters)
            and all(map(is_plain, [*static, *constants, *captured]))
            and reads_no_parameter(guards)
            and not names_owners(self.tree)
        )
        return Staged(
            traced.graph,
            self.device,
            (*self.slots, *map(slot_of, handles)),
            tuple(self.leaves),
            captured,
            self.writes,
            self.donated,
            frozenset(slices),
            self.tree,
            tuple(self.origins),
            [*guards, *self.stand_ins.guards(handles)],
            self.stores,
            parameters,
            anonymous,
            given.ties(),
            _reached(guards) | {key: given.containers[n].box for n, key in self.shared.items()},
            self.shared,
            self._weights(traced.graph, captured),
        )

    def _weights(self, graph: Graph, captured: Sequence[Handle]) -> tuple[int, ...]:
        """The Parameters and captured arrays that it only reads, unless it is a training step."""
        state = {i: self.parameters[n] for i, n in enumerate(self.leaves) if n in self.parameters}
        state |= enumerate(captured, len(self.leaves))
        written, assigned = {*self.writes.values()}, {store.place.key for store in self.stores}
        written |= {i for i, x in state.items() if isinstance(x, Place) and x.key in assigned}
        if self.device != "cpu" or any(is_parameter(state.get(i)) for i in written):
            return ()
        read = [i for i, x in state.items() if not isinstance(x, RandomState | Buffer)]
        read = [i for i in read if i not in written and not names_in(graph.inputs[i].shape)]
        return weights_among(graph, {i: peek(state[i]) for i in read})

    def _body(self, *inputs: Var) -> list[Value]:
        builder, given = thread.trace, self.arguments
        assert builder is not None
        builder.device, builder.stand_in = self.device, self.stand_ins
        leaves = list(given.leaves)
        for n, var, slot in zip(self.leaves, inputs, self.slots):
            if n in self.parameters:
                _let_in(builder, leaves[n], var, slot)
                continue
            leaves[n] = wrap(var)
            if given.forms[n] is Form.ARRAY and is_slice(given.leaves[n]):
                leaves[n]._is_slice = True
        whole, shared = (given.args, given.kwargs), set(self.shared.values())
        replica = Replica(whole, given.structure, leaves, lambda box: id(box) in shared)
        try:
            result = self.function(*replica.tree[0], **replica.tree[1])
            outputs = self._leftovers(builder, result, leaves, replica)
        finally:
            replica.undo()
        self.device = builder.device
        for i, (n, var) in enumerate(zip(self.leaves, inputs)):
            last = _let_out(builder, leaves[n], var) if n in self.parameters else leaves[n]._value
            if last is not var and i not in self.donated and not var.type.weak:
                self.writes[len(outputs)] = i
                outputs.append(last)
        return outputs

    def _leftovers(
        self, builder: Trace, result: Any, leaves: list[Any], replica: Replica
    ) -> list[Value]:
        self.stand_ins.refuse_changes()
        given, left = self.arguments, Leftovers(builder, self.stand_ins.place_of)
        own: dict[int, Source] = {
            id(leaf): (Origin.LEAF, n) for n, leaf in enumerate(leaves) if n not in given.donated
        }
        # A plain array in a result is always a snapshot, even if it is an argument as it came.
        returned = {id(x): own[id(x)] for x in leaves if type(x) is not Array}
        foreign = {n for n, form in enumerate(given.forms) if form is Form.NUMPY}
        for n, box in replica.boxes().items():
            inside = given.containers[n].leaves
            if given.donated.isdisjoint(inside):
                own[id(box.given)] = Origin.CONTAINER, n
                if not isinstance(box.given, tuple | Array) and foreign.isdisjoint(inside):
                    returned[id(box.given)] = Origin.CONTAINER, n
        structure, self.origins = left.result(result, returned)
        # An attribute would keep NumPy's memory or a number, where the function saw an array.
        arrays = {
            id(x) for x, form in zip(leaves, given.forms) if form in (Form.NUMPY, Form.NUMBER)
        }
        self.stores = tuple(left.stores({key: own[key] for key in own.keys() - arrays}))
        self.replaced = left.replaced()
        donated, changes = {id(leaves[n]) for n in given.donated}, {}
        own |= {id(box.given): (Origin.CONTAINER, n) for n, box in replica.boxes().items()}
        for n, box in replica.changed().items():
            if donated.isdisjoint(map(id, box.children)):
                changes[n], origins = left.contents(box.given, own, box.given)
                self.origins += origins
        changed = Structure(dict, tuple(changes), tuple(changes.values()))
        self.tree = Structure(tuple, (0, 1), (structure, changed))
        left.write_buffers()
        return left.outputs


def _let_in(builder: Trace, parameter: Handle, var: Var, slot: Slot) -> None:
    """Have an input stand for a Parameter itself, which the program then need not keep alive."""
    builder.captures[id(parameter)], builder.outside[var] = (parameter, var), peek(parameter)
    if slot.named:  # so that its shape has the names too
        builder.writes[id(parameter)] = parameter, var


def _let_out(builder: Trace, parameter: Handle, var: Var) -> Value:
    del builder.captures[id(parameter)]
    return builder.writes.pop(id(parameter), (parameter, var))[1]


def _reached(guards: list[Guard]) -> dict[int, Any]:
    things = [thing for guard in guards for thing in guard.expected]
    for thing in things:
        things += thing if type(thing) is tuple else ()
    # Not isinstance, which asks a proxy for its class.
    return {id(x): x for x in things if issubclass(type(x), list | dict) or is_dataclass(type(x))}
