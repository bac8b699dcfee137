"""Carrying through a loop or a branch the attributes that its functions assign.

A first trace finds them. Each then gets arrays of its own, outside the functions, and in a second
trace the functions end by writing to those. So to `Closure` they are state like any other.

Where it is known which functions ran, an attribute ends with the very array that Python would have
left in it. Elsewhere a write in place warns, since it cannot reach that array's other names.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from rabbet.arrays.bindings import assign, take_bindings
from rabbet.arrays.convert import as_value, concrete
from rabbet.arrays.core import Array, wrap
from rabbet.arrays.handle import Handle, is_visible, peek, read, write
from rabbet.arrays.lost_writes import check_aliases
from rabbet.arrays.stateful import MISSING, attributes, is_buffer
from rabbet.base import trees
from rabbet.base.dtypes import bool_, int64
from rabbet.base.errors import TraceError
from rabbet.base.sizes import names_in
from rabbet.graph.builder import Binding, Trace, thread, warn
from rabbet.graph.values import Const, Value, scalar
from rabbet.primitives import shapes
from rabbet.primitives.checks import require
from rabbet.primitives.tape import alias
from rabbet.transforms.carries import converted, joined, values_of
from rabbet.transforms.leaves import flatten, fresh, is_numeric

Body = Callable[..., list[Value]]
Key = tuple[int, str]
Result = TypeVar("Result")


class Runs(NamedTuple):
    """`total` runs of functions that take turns, listed from the one that ran last."""

    functions: tuple[Body, ...]
    total: int


@dataclass(frozen=True)
class _Carried:
    owner: Any
    name: str
    structure: trees.Structure
    handles: list[Handle]
    has_start: bool  # The handles begin with the attribute's value, and not with mere zeros.
    assigned: Handle | None  # a bool, where zeros might otherwise be taken for its value

    @property
    def label(self) -> str:
        return f"{type(self.owner).__name__}.{self.name}"

    def is_in(self, tree: Any) -> bool:
        """Whether a function has left the attribute as it found it."""
        leaves, structure = flatten(tree)
        same = all(a is b for a, b in zip(leaves, self.handles))
        return self.has_start and structure == self.structure and same

    def binding(self, leaves: Any) -> Binding:
        return Binding(self.owner, self.name, trees.unflatten(self.structure, leaves))


class Attributes:
    """The attributes of one loop or branch.

    One that `enough` of its functions assign is sure to be assigned; None says that none is.
    """

    def __init__(self, kind: str, enough: int | None) -> None:
        self._kind, self._enough, self._repeats = kind, enough, kind != "cond"
        self._carried: dict[Key, _Carried] = {}
        self._found: dict[Body, list[Binding]] = {}
        self._looked_up: set[Key] = set()
        # By a carried handle's id: what it began as, and what each function leaves in its place.
        self._first: dict[int, object] = {}
        self._left: dict[Body, dict[int, object]] = {}
        self._written: dict[int, object] = {}  # by id, what the functions write in place
        self._count: Handle | None = None

    def carrying(self, function: Body, counted: bool = False) -> Body:
        """The function, to be traced within `settle`."""

        def body(*inputs: Value) -> list[Value]:
            trace = thread.trace
            assert trace is not None
            for key, carried in self._carried.items():
                if self._repeats and carried.has_start:
                    trace.bindings[key] = carried.binding(carried.handles)
            results = function(*inputs)
            self._found[function] = self._leave(trace, function)
            if counted and self._count is not None:
                write(self._count, read(self._count) + 1)
            return results

        return body

    def settle(self, trace_all: Callable[[], Result]) -> Result:
        """Trace the functions, again for as long as they turn out to assign more."""
        while True:
            result = trace_all()
            found = [binding for bindings in self._found.values() for binding in bindings]
            counts = Counter((id(binding.owner), binding.name) for binding in found)
            self._found = {}
            if not found:
                return result
            if self._kind == "while_loop" and thread.trace is None:
                self._count = _holding(scalar(0, int64))
            for binding in found:
                if (key := (id(binding.owner), binding.name)) not in self._carried:
                    self._carried[key] = self._start(binding, counts[key] == self._enough)

    def counted_runs(self) -> int | None:
        """How often an eager loop's counted function has run, if any attribute is carried."""
        return None if self._count is None else int(concrete(read(self._count)))

    def finish(self, runs: Runs | None) -> None:
        """After the loop or branch has written its state, give the attributes their values."""
        bindings, made = [], dict[tuple[int, int], Array]()
        for carried in self._carried.values():
            flag = carried.assigned and read(carried.assigned)
            if isinstance(flag, Const) and not concrete(flag):
                continue
            if flag is not None:
                require(
                    flag,
                    message=f"{self._kind}: the code that assigns {carried.label} did not run, and "
                    "a program cannot choose between its old value and one of another type. Give "
                    "it zeros of that shape and dtype beforehand.",
                )
            leaves = [self._last(handle, runs, made) for handle in carried.handles]
            for handle, leaf in zip(carried.handles, leaves) if runs is None else ():
                self._note_doubt(carried, handle, leaf)
            bindings.append(carried.binding(leaves))
        assign(bindings)

    def _last(self, handle: Handle, runs: Runs | None, made: dict[tuple[int, int], Array]) -> Array:
        """The array for a carried handle, found by following the assignments backward."""
        value, leaf, age = read(handle), handle, 0
        while runs and age < runs.total and id(leaf) in self._first:
            left = self._left[runs.functions[age % len(runs.functions)]]
            leaf, age = left.get(id(leaf), leaf), age + 1  # type: ignore[assignment]
        if runs is None or (id(leaf) in self._first and id(leaf) in self._written):
            return fresh(value)
        origin = self._first.get(id(leaf), leaf)
        if type(origin) is not Array:
            return fresh(value)
        if is_visible(origin):
            return origin if peek(origin).type[:2] == value.type[:2] else fresh(value)
        return made.setdefault((age, id(origin)), fresh(value))

    def _origins(self, handle: Handle) -> Iterator[object]:
        """The arrays that a carried handle may end as."""
        for left in self._left.values():
            yield left.get(id(handle))
        always = all(id(handle) in left for left in self._left.values())
        if self._repeats or not always:
            yield self._first[id(handle)]

    def _note_doubt(self, carried: _Carried, handle: Handle, array: Array) -> None:
        trace = thread.trace
        if trace is None:
            return
        uses = Counter(id(leaf) for left in self._left.values() for leaf in left.values())
        origins = [x for x in self._origins(handle) if type(x) is Array]
        if others := [x for x in origins if is_visible(x) or uses[id(x)] > 1]:
            cause = f"{self._kind} assigns {carried.label}"
            trace.maybe_aliased |= {id(x): (weakref.ref(x), cause) for x in (array, *others)}
        # A write that came before comes after too, at the next call. A buffer keeps its array.
        while trace is not None and not is_buffer(carried.owner, carried.name):
            for each in others:
                if id(each) in trace.writes:
                    check_aliases(each)
            trace = trace.parent

    def _leave(self, trace: Trace, function: Body) -> list[Binding]:
        """Write the carried attributes' last values, and give the assignments to any others."""
        last, left = {}, self._left.setdefault(function, {})
        self._written |= trace.writes
        for key, carried in self._carried.items():
            if key in trace.bindings or carried.has_start:
                tree = getattr(carried.owner, carried.name)
                trace.bindings.pop(key, None)
                if not carried.is_in(tree):
                    last[key] = self._values(carried, tree)
                    left.update(zip(map(id, carried.handles), flatten(tree)[0]))
        for key, values in last.items():
            carried = self._carried[key]
            names: list[object] = [*carried.handles]
            if self._repeats and key in self._looked_up:  # The next step reads one of these.
                names += [x for handle in carried.handles for x in self._origins(handle)]
            if not self._written.keys().isdisjoint(map(id, names)):
                warn(
                    f"{self._kind}: {carried.label} is both written in place and assigned, so the "
                    "write does not reach other names for its array. Do one or the other: write "
                    "`a = a + b` for `a += b`."
                )
            for handle, value in zip(carried.handles, values):
                write(handle, alias(value))
            if carried.assigned is not None:
                write(carried.assigned, scalar(True, bool_))
        others = take_bindings(trace)
        self._looked_up |= trace.looked_up
        return others

    def _values(self, carried: _Carried, tree: Any) -> list[Value]:
        leaves, structure = flatten(tree)
        values = values_of(leaves, structure, f"{self._kind}: {carried.label}")
        before = [read(handle) for handle in carried.handles]
        if structure != carried.structure or not all(_common_types(before, values)):
            raise self._mismatch(carried.label, carried.binding(carried.handles).value, tree)
        return values

    def _start(self, binding: Binding, is_sure: bool) -> _Carried:
        owner, name, tree = binding
        label, (leaves, structure) = f"{type(owner).__name__}.{name}", flatten(tree)
        if not all(map(is_numeric, leaves)):
            values_of(leaves, structure, f"{self._kind}: {label}")
        last = [peek(leaf) if isinstance(leaf, Handle) else as_value(leaf) for leaf in leaves]
        needs_start = self._repeats and (id(owner), name) in self._looked_up
        # No array from outside has named sizes, and a look would tie the program to its shape.
        may_fit = not names_in(tuple(x.shape for x in last)) or _is_traced(owner, name)
        if needs_start or (may_fit and not is_sure):
            old = getattr(owner, name, MISSING)
            leaves, around = flatten(old)
            if around == structure and all(map(is_numeric, leaves)):
                values = list(map(as_value, leaves))
                if all(types := _common_types(values, last)):
                    starts = [wrap(shapes.identity(x)) for x in map(converted, values, types)]
                    self._first.update(zip(map(id, starts), leaves))
                    return _Carried(owner, name, structure, [*starts], True, None)
            if needs_start:
                raise self._mismatch(label, old, tree)
        zeros = [_holding(shapes.full_like(value, 0)) for value in last]
        self._first.update(dict.fromkeys(map(id, zeros)))
        flag = None if is_sure else _holding(scalar(False, bool_))
        return _Carried(owner, name, structure, zeros, False, flag)

    def _mismatch(self, label: str, before: Any, after: Any) -> TraceError:
        return TraceError(
            f"{self._kind}: {label} is {_described(before)}, and the body assigns it "
            f"{_described(after)}. State must keep its dtype and shape here: create it with those "
            "that it will have."
        )


def _common_types(before: list[Value], after: list[Value]) -> list[Any]:
    return [joined(a.type, b.type) for a, b in zip(before, after)]


def _is_traced(owner: Any, name: str) -> bool:
    leaves = flatten(attributes(owner).get(name))[0]
    return any(isinstance(x, Handle) and hasattr(x._value, "trace") for x in leaves)


def _holding(value: Value) -> Handle:
    """Not an Array, whose zeros would count as the user's, on the CPU."""
    handle = Handle()
    handle._value = wrap(value)._value
    return handle


def _described(tree: Any) -> str:
    if tree is MISSING or tree is None:
        return "not set" if tree is MISSING else "None"
    leaves, around = flatten(tree)
    shown = ", ".join(str(peek(x).type if isinstance(x, Handle) else x) for x in leaves)
    return shown if around == trees.LEAF else f"{around} of {shown}"
