"""The base of objects whose attributes a jitted function depends on."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from rabbet.array.handle import Handle, read, write
from rabbet.base.errors import TraceError
from rabbet.graph.builder import thread
from rabbet.primitives.shapes import identity

# Replaced by a new object whenever an attribute of any Stateful object, or a setting, changes. A
# jitted call that finds the version it saw last time need not look at those attributes.
version = [object()]


class _Watching(threading.local):
    # Set while jit traces: told of each Stateful object used, and whether it was just changed.
    notify: Callable[["Stateful", bool], None] | None = None


watching = _Watching()
_MISSING = object()


def note_change() -> None:
    """Make every jitted function check its Stateful objects at its next call."""
    version[0] = object()


class Stateful:
    """An object that jit keys by identity, and whose attributes it watches.

    Between calls any attribute may be set, and a list, dict or set that one holds may be changed
    in place. Arrays are read at every call; any other change selects another program. Under a
    trace, assigning an array to an array attribute writes to the array that is there, and any
    other change raises, unless the object was made in that trace.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        if thread.trace is not None:
            thread.trace.made.add(id(self))
        return self

    if not TYPE_CHECKING:  # These would make a type checker accept every attribute.

        def __getattribute__(self, name):
            if watching.notify is not None:
                watching.notify(self, False)
            return object.__getattribute__(self, name)

        def __setattr__(self, name, value):
            _change(self, name, value)

        def __delattr__(self, name):
            _change(self, name, _MISSING)


def is_stateful(thing: Any) -> bool:
    # Not isinstance, whose look at `__class__` jit would count as a use of the object.
    return issubclass(type(thing), Stateful)


def same_value(a: Any, b: Any) -> bool:
    """Whether no code can tell two Python values apart, except by identity."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is tuple:
        return len(a) == len(b) and all(map(same_value, a, b))
    return repr(a) == repr(b) if type(a) in (float, complex) else type(a) in (int, str) and a == b


def _change(owner: Stateful, name: str, value: Any) -> None:
    # A property's setter does its own assigning, which comes back here.
    stored = not isinstance(getattr(type(owner), name, None), property)
    if stored:
        old = object.__getattribute__(owner, "__dict__").get(name, _MISSING)
        if old is not _MISSING and same_value(old, value):
            return
        trace = thread.trace
        if trace is not None and id(owner) not in trace.made:
            if not (isinstance(old, Handle) and isinstance(value, Handle)):
                raise changed_under_trace(type(owner), name, trace.kind)
            if watching.notify is not None:
                watching.notify(owner, False)
            write(old, identity(read(value)))
            return
    if value is _MISSING:
        object.__delattr__(owner, name)
    else:
        object.__setattr__(owner, name, value)
    if stored:
        note_change()
        if watching.notify is not None:
            watching.notify(owner, True)


def changed_under_trace(owner: type, name: str, kind: str) -> TraceError:
    return TraceError(
        f"{owner.__name__}.{name} is changed inside {kind}, whose Python code runs only "
        "while it is traced, so the change would not happen again. Make the change outside, or "
        "keep the value in an array attribute that exists beforehand (see register_buffer)."
    )
