"""The base of objects whose attributes a jitted function depends on.

Under a trace, an assignment to an object from outside goes to `Trace.bindings` and leaves the
object alone, so that no other thread sees a traced array and a trace that raises leaves no mark.
`arrays/bindings.py` has what becomes of it when the trace ends.
"""

import sys
import threading
from collections.abc import Callable, Container, Mapping
from typing import TYPE_CHECKING, Any, Self

from rabbet.arrays.core import Array
from rabbet.base.errors import TraceError
from rabbet.graph.builder import NOT_THE_USERS, Binding, Trace, thread

# Replaced by a new object whenever an attribute of any Stateful object, or a setting, changes. A
# jitted call that finds the version it saw last time need not look at those attributes.
version = [object()]


class _Watching(threading.local):
    # Set while jit traces: told of each Stateful object used, and whether it was just changed.
    notify: Callable[["Stateful", bool], None] | None = None


watching = _Watching()
MISSING = object()
_DEEPEST = 4  # levels of containers in an attribute, so that one which holds itself ends


def note_change() -> None:
    """Make every jitted function check its Stateful objects at its next call."""
    version[0] = object()


class Stateful:
    """An object that jit keys by identity, and whose attributes it watches.

    Between calls any attribute may be set, and a list, dict or set that one holds may be changed
    in place. Arrays are read at every call; any other change selects another program. Under a
    trace an attribute may be given arrays or None, and any other change raises, unless the object
    was made in that trace.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        if thread.trace is not None:
            thread.trace.made.add(id(self))
        return self

    @classmethod
    def _buffer_names(cls, attributes: Mapping[str, Any]) -> Container[str]:
        """The attributes that keep their handle, which takes the last value that a call assigns."""
        return attributes

    def __getstate__(self) -> object:
        state: Any = super().__getstate__()
        if thread.trace is None or type(state) is tuple:
            return state
        return seen_attributes(self)

    if not TYPE_CHECKING:  # These would make a type checker accept every attribute.

        def __getattribute__(self, name):
            if watching.notify is not None:
                watching.notify(self, False)
            if thread.trace is not None:
                if name == "__dict__":
                    if not sys._getframe(1).f_code.co_filename.startswith(NOT_THE_USERS):
                        return _users_view(self)
                elif (value := look_up(self, name, thread.trace)) is not MISSING:
                    return value
            return object.__getattribute__(self, name)

        def __setattr__(self, name, value):
            rebind(self, name, value)

        def __delattr__(self, name):
            rebind(self, name, MISSING)


def is_stateful(thing: Any) -> bool:
    # Not isinstance, whose look at `__class__` jit would count as a use of the object.
    return issubclass(type(thing), Stateful)


def is_parameter(thing: Any) -> bool:
    """Whether it is an array that is more than its value, and so is known by identity."""
    kind = type(thing)  # One that has parts, as a sparse gradient has, is only stored otherwise.
    return kind is not Array and issubclass(kind, Array) and not hasattr(kind, "_tree_parts")


def same_value(a: Any, b: Any) -> bool:
    """Whether no code can tell two Python values apart, except by identity."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and all(map(same_value, a, b))
    return repr(a) == repr(b) if type(a) in (float, complex) else type(a) in (int, str) and a == b


def stored(owner: Stateful) -> dict[str, Any]:
    """The object's own dict, which no trace changes."""
    return object.__getattribute__(owner, "__dict__")


def is_buffer(owner: Stateful, name: str) -> bool:
    return name in type(owner)._buffer_names(stored(owner))


def holds_arrays(value: Any, depth: int = _DEEPEST) -> bool:
    """Whether it is a plain array, a tuple with some in it, or a list or dict of just such."""
    kind = tuple if hasattr(type(value), "_fields") and isinstance(value, tuple) else type(value)
    if kind not in (tuple, list, dict) or not (value and depth):
        return kind is Array
    if kind is dict and not all(type(key) in (str, int) for key in value):
        return False
    found = (holds_arrays(item, depth - 1) for item in (value.values() if kind is dict else value))
    return any(found) if kind is tuple else all(found)


def outline(value: Any) -> Any:
    """An attribute's value without the plain arrays in it, which each call reads."""
    if type(value) is Array:
        return Array
    if not holds_arrays(value):
        return value
    items = value.items() if type(value) is dict else value
    return type(value), *map(outline, items)


def may_be_replaced(value: Any, is_buffer: bool) -> bool:
    """Whether assigning an array over this value does no more than drop it."""
    if isinstance(value, Array):
        return not (is_parameter(value) or is_buffer)
    return not is_stateful(value)


def look_up(owner: Stateful, name: str, trace: Trace | None) -> Any:
    """What a trace has in place of an attribute, or MISSING where the stored value counts."""
    key = id(owner), name
    while trace is not None and key[0] not in trace.made:
        if key in trace.bindings:
            return trace.bindings[key].value
        trace.looked_up.add(key)
        if trace.stand_in is not None:
            return trace.stand_in(owner, name)
        trace = trace.parent
    return MISSING


def attributes(owner: Stateful) -> dict[str, Any]:
    """`vars(owner)` with the traces' assignments, for code that computes with no plain array."""
    found, trace = vars(owner), thread.trace
    assigned: dict[str, Any] = {}
    while trace is not None:
        assigned = {b.name: b.value for b in trace.bindings.values() if b.owner is owner} | assigned
        trace = trace.parent
    return found | assigned if assigned else found


def seen_attributes(owner: Stateful) -> dict[str, Any]:
    """`vars(owner)` as `getattr` would give it. It is the own dict where there is no difference."""
    own, trace = vars(owner), thread.trace
    found = {name: look_up(owner, name, trace) for name in attributes(owner)}
    others = {name: value for name, value in found.items() if value is not MISSING}
    return own | others if others else own


def _users_view(owner: Stateful) -> dict[str, Any]:
    view = seen_attributes(owner)
    if view is not stored(owner) and thread.trace is not None:
        thread.trace.views.append((type(owner), view, dict(view)))
    return view


def rebind(owner: Stateful, name: str, value: Any) -> None:
    """Assign at this thread's level, past the class's own `__setattr__`."""
    declared, trace = getattr(type(owner), name, None), thread.trace
    # A property's setter does its own assigning, which comes back here.
    is_stored = not isinstance(declared, property)
    if is_stored:
        old = stored(owner).get(name, MISSING)
        if trace is not None and id(owner) not in trace.made:
            if value is MISSING or hasattr(declared, "__set__"):
                raise changed_under_trace(type(owner), name, trace.kind)
            if watching.notify is not None:
                watching.notify(owner, False)
            trace.bindings[id(owner), name] = Binding(owner, name, value)
            return
        if old is not MISSING and same_value(old, value):
            return
    if value is MISSING:
        object.__delattr__(owner, name)
    else:
        object.__setattr__(owner, name, value)
    if is_stored:
        note_change()
        if watching.notify is not None:
            watching.notify(owner, True)


def changed_under_trace(owner: type, name: str, kind: str) -> TraceError:
    return TraceError(
        f"{owner.__name__}.{name} is changed inside {kind}, whose Python code runs only "
        "while it is traced, so the change would not happen again. Make the change outside, or "
        "assign the attribute a Rabbet array."
    )
