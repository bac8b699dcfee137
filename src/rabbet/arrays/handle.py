"""The mutable handle around a value, and what reading and writing it mean under a trace."""

from collections.abc import Iterable
from typing import Any

from rabbet.arrays.claims import Claim, store, values_of
from rabbet.arrays.moments import written_together
from rabbet.base.errors import StateError, TraceError
from rabbet.graph.builder import Trace, leaked, open_devices, thread
from rabbet.graph.values import Const, Value, Var


class Absent:
    """What a handle holds in place of a value: the reason that it has none."""

    plan: Any = None  # of a lazy parameter, which can take its first value from `copyto`

    def __init__(self, reason: str) -> None:
        self.reason = reason


DONATED = Absent(
    "this array was donated to a jitted function, which reused its memory. Use the function's "
    "result, or leave the argument out of donate_argnums."
)


class Handle:
    """The part of `Array` that transforms work with.

    Tapes follow values by identity, so a value that one handle holds is given to another only
    through a primitive, if only `identity`. A handle made under a trace holds a Var of that
    trace; one that holds anything else is from outside, and the trace captures it.
    """

    __slots__ = ("__weakref__", "_value")
    _value: Any  # Const, Var or Absent; or a Claim, while a call writes it


def peek(handle: Handle) -> Value:
    """The value as the innermost trace that knows it sees it, without capturing it."""
    trace, key = thread.trace, id(handle)
    while trace is not None:
        if key in trace.writes:
            return trace.writes[key][1]
        trace = trace.parent
    value = handle._value
    if type(value) is Claim:
        (value,) = values_of((handle,))
    if type(value) is Absent:
        raise StateError(value.reason)
    return value


def read(handle: Handle) -> Value:
    """The handle's value at this thread's level."""
    trace, value = thread.trace, handle._value
    if trace is None or (type(value) is Var and value.trace is trace):
        if type(value) is Claim:
            (value,) = values_of((handle,))
        if type(value) is Absent:
            raise StateError(value.reason)
        # A bare Handle is not a user's array: it holds what a tape has saved.
        if open_devices and type(value) is Const and type(handle) is not Handle:
            value.resident = True
        return value
    known = trace.writes.get(id(handle)) or trace.captures.get(id(handle))
    if known:
        return known[1]
    outside = peek(handle)
    if isinstance(outside, Var) and not (outside.trace and _is_open(outside.trace)):
        raise leaked(outside)
    return trace.capture(handle, outside)


def write(handle: Handle, value: Value) -> None:
    """Give the handle a new value. Under a trace, a handle from outside only changes later."""
    trace = thread.trace
    if trace is None:
        store((handle,), (value,))
    elif type(handle._value) is Var and handle._value.trace is trace:
        handle._value = trace.lift(value)
    else:
        read(handle)
        if trace.captures[id(handle)][1] in trace.assumed and not trace.immediate:
            raise TraceError(
                f"Python has already used this array's value inside {trace.kind}, as a size or in "
                "a branch, so the body cannot change it."
            )
        trace.writes[id(handle)] = (handle, trace.lift(value))


def write_all(pairs: Iterable[tuple[Handle, Value]]) -> None:
    """`write` for each pair. Neither Ctrl-C nor another thread finds only some of them written."""
    if thread.trace is not None:
        for handle, value in pairs:
            write(handle, value)
    elif columns := tuple(zip(*pairs)):
        written_together(columns[0])
        store(*columns)


def is_visible(handle: Handle) -> bool:
    """Whether it has a value at this level, as one that a finished trace made has not."""
    return _is_open(getattr(handle._value, "trace", None))


def _is_open(own: Trace | None) -> bool:
    trace = thread.trace
    while trace is not None and trace is not own:
        trace = trace.parent
    return trace is own
