"""The attributes that a traced function has assigned, once it has returned."""

from typing import Any

from rabbet.arrays.handle import Handle, read, write_all
from rabbet.arrays.stateful import (
    MISSING,
    changed_under_trace,
    is_buffer,
    is_parameter,
    is_stateful,
    look_up,
    rebind,
    same_value,
    stored,
)
from rabbet.base import trees
from rabbet.graph.builder import Binding, Trace, thread
from rabbet.graph.values import Value
from rabbet.primitives.shapes import identity


def take_bindings(trace: Trace) -> list[Binding]:
    """Take from a trace the assignments that outlast it, and refuse those it cannot repeat."""
    for kind, view, before in trace.views:
        for name in view | before:
            if not same_value(view.get(name, MISSING), before.get(name, MISSING)):
                raise changed_under_trace(kind, name, trace.kind)
    bindings, trace.bindings, trace.views = trace.bindings, {}, []
    lasting = []
    for key, binding in bindings.items():
        owner, name, value = binding
        is_result = _is_result(value, trace)
        # A look at the old value would make the program depend on it.
        if not is_result or key in trace.looked_up:
            old = _before(binding, trace)
            if same_value(old, value):
                continue
            if not is_result or _has_members(old):
                raise changed_under_trace(type(owner), name, trace.kind)
        elif _has_members(stored(owner).get(name)):
            raise changed_under_trace(type(owner), name, trace.kind)
        lasting.append(binding)
    return lasting


def _before(binding: Binding, trace: Trace) -> Any:
    owner, name, _ = binding
    if (value := look_up(owner, name, trace)) is not MISSING:
        return value
    return stored(owner).get(name, getattr(type(owner), name, MISSING))


def _contents(tree: Any) -> list[Any]:
    """The leaves of anything, even of what holds itself."""
    seen: dict[int, Any] = {}

    def is_leaf(thing: Any) -> bool:
        again = id(thing) in seen and thing is not None
        seen[id(thing)] = thing
        return again or is_stateful(thing)

    return trees.flatten(tree, is_leaf, lambda value: isinstance(value, Handle))[0]


def _is_result(value: Any, trace: Trace) -> bool:
    """Whether it is a tree with arrays and no new members in it, or with no leaves, as None is."""
    leaves = _contents(value)
    made = [leaf for leaf in made_in(trace, value) if leaf is not value]
    if any(map(is_stateful, leaves)) or any(map(is_parameter, made)):
        return False
    return not leaves or any(isinstance(leaf, Handle) for leaf in leaves)


def _has_members(value: Any) -> bool:
    return any(is_stateful(x) or is_parameter(x) for x in _contents(value))


def made_in(trace: Trace, tree: Any) -> list[Handle]:
    """The arrays in a tree that have no value outside the trace, each once."""
    handles = {id(x): x for x in _contents(tree) if isinstance(x, Handle)}
    return [x for x in handles.values() if getattr(x._value, "trace", None) is trace]


def buffer_handle(binding: Binding) -> Handle | None:
    """The handle that takes an assigned array's value when a compiled call ends, if any does."""
    owner, name, value = binding
    old = stored(owner).get(name)
    keeps = isinstance(old, Handle) and isinstance(value, Handle) and is_buffer(owner, name)
    # Another attribute that holds the same array must keep its value.
    return old if keeps and sum(x is old for x in stored(owner).values()) == 1 else None


def buffer_writes(bindings: list[Binding]) -> list[tuple[Handle, Value]]:
    """The buffers' handles and their last values, all read before any is written."""
    pairs = [(buffer_handle(binding), binding.value) for binding in bindings]
    return [(handle, identity(read(new))) for handle, new in pairs if handle is not None]


def assign(bindings: list[Binding]) -> None:
    """Repeat an inner trace's assignments at the caller's level."""
    if thread.trace is None and not thread.tapes:  # No transform is left, so the call has ended.
        writes = buffer_writes(bindings)
        others = [binding for binding in bindings if buffer_handle(binding) is None]
        # A buffer's old array that another attribute has taken must keep its value.
        taken = {id(x) for binding in others for x in _contents(binding.value)}
        if taken.isdisjoint(id(handle) for handle, _ in writes):
            write_all(writes)
            bindings = others
    for binding in bindings:
        rebind(*binding)
