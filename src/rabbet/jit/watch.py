"""Finding the Python state that a function depends on.

Stateful objects report their own use. The rest is found by name, before the function runs: the
globals and closure cells of the user's functions, and, of the objects, classes and modules that
those hold, the attributes whose names the functions mention anywhere.
"""

import dis
import functools
import os
import random
import sys
import threading
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from rabbet.array.handle import Handle
from rabbet.array.stateful import Stateful, changed_under_trace, watching
from rabbet.base.errors import TraceError
from rabbet.graph.builder import thread
from rabbet.graph.values import Var
from rabbet.jit import guards
from rabbet.jit.guards import MISSING, Guard, Stream

MOST_ITEMS = 1024  # of a container whose items are checked, unless a Stateful object holds it
MOST_BYTES = 4096  # of a NumPy array whose elements are checked
Owner = tuple[type, str] | None

_RABBET = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep
_ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None)})
_PYTHONS_STREAM = random.random.__self__  # type: ignore[attr-defined]
_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_ATTR")
_IMPLICIT = ("__call__", "__getitem__", "__iter__", "forward")


class _Names(NamedTuple):
    globals: tuple[str, ...]  # that code reads
    attributes: frozenset[str]  # every name that it may use as one
    read: frozenset[str]  # the variables and attributes that it does more than assign to


@functools.lru_cache(1024)
def _names_in(code: CodeType) -> _Names:
    loads = [op for op in dis.get_instructions(code) if op.opname in _LOADS]
    found = [op.argval for op in loads if op.opname == "LOAD_GLOBAL"]
    names, read = set(code.co_names), {op.argval for op in loads}
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = _names_in(constant)
            found += inner.globals
            names |= inner.attributes
            read |= inner.read
        elif isinstance(constant, str):  # as in `getattr(options, "rate", 1)`
            names.add(constant)
    return _Names(tuple(dict.fromkeys(found)), frozenset(names), frozenset(read))


class Watch:
    """The guards of one trace."""

    def __init__(self, function: Any, static_arguments: list[Any]) -> None:
        self._guards: dict[tuple[int, Any], Guard] = {}
        self._streams: list[Stream] = []
        self._shared = {"Python": Stream(_PYTHONS_STREAM, "Python's global random stream")}
        self._seen: dict[int, Any] = {}
        self._used: set[int] = set()
        self._pending: deque[tuple[Any, str, Owner]] = deque()
        self._names: set[str] = set(_IMPLICIT)
        self._read: set[str] = set()
        self._holders: list[tuple[Any, str, Owner, set[str]]] = []  # with the names not yet met
        # A function that lives in an installed package makes that package the user's code.
        self._package = str(getattr(function, "__module__", None)).partition(".")[0]
        self._pending += [(thing, "an argument", None) for thing in (function, *static_arguments)]
        self._explore()

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Note the Stateful objects that the block uses, and refuse what it must not change."""
        before, watching.notify = watching.notify, self._notify
        try:
            yield
        finally:
            watching.notify = before
            error = self._settle()
        # Another thread, such as a data loader's, may draw while this one traces.
        if threading.active_count() == 1 or self._mentions_random():
            self._streams += self._shared.values()
        for stream in self._streams:
            if stream.was_drawn_from():
                stream.restore()
                error = TraceError(
                    f"a jitted function drew from {stream.label}. Its Python code runs only "
                    "while it is traced, so every call would get the same numbers. Use "
                    "rb.random, or draw outside and pass the numbers as an argument."
                )
        if error:
            raise error

    def finish(self, captured: tuple[Handle, ...]) -> list[Guard]:
        for handle in captured:
            self._visit(handle, "a parameter", None)
        return list(self._guards.values())

    def _mentions_random(self) -> bool:
        return "random" in self._names or id(random) in self._seen

    def _watch_numpys_stream(self) -> None:
        # NumPy imports its random module at first use, which is too slow to do for every trace.
        may_draw = "random" in self._names and (id(np) in self._seen or "numpy" in self._names)
        if "NumPy" not in self._shared and (may_draw or "numpy.random" in sys.modules):
            self._shared["NumPy"] = Stream(np.random, "NumPy's global random stream")

    def _settle(self) -> TraceError | None:
        """Deal with the places that the function itself changed."""
        error = None
        for key, guard in list(self._guards.items()):
            if guard.holds():
                continue
            if isinstance(guard, guards.Attributes):
                error = changed_under_trace(guard.key, guard.changed_name(), "jit")
            elif guard.owner and not isinstance(guard, guards.Trainable):
                error = changed_under_trace(*guard.owner, "jit")
            elif self._lost_state(guard):
                error = TraceError(
                    f"a jitted function put a new array in place of {guard.label}, which later "
                    "calls would not do. Keep a Rabbet array there and write to it, as in "
                    "`w[...] = new` or `w -= step`, or return the new one."
                )
            else:
                # Bookkeeping, such as a count of traces: checking it would make every call trace.
                del self._guards[key]
                continue
            guard.restore()
        return error

    def _lost_state(self, guard: Guard) -> bool:
        """Whether a traced array has taken the place of something that the next call needs."""
        read = guard.label.rpartition(".")[2] in self._read and type(guard) is not guards.Contents
        return any(
            _is_traced(new) and not _is_traced(old) and (read or old is not None)
            for old, new in zip(guard.expected, guard.current())
        )

    def _notify(self, thing: Stateful, changed: bool) -> None:
        if id(thing) in self._used and not changed:
            return
        self._used.add(id(thing))
        if self._made_in_trace(thing):
            return
        watching.notify = None
        try:
            label = type(thing).__name__
            self._guards[id(thing), None] = guards.Attributes(vars(thing), type(thing))
            for name, value in vars(thing).items():
                self._pending.append((value, f"{label}.{name}", (type(thing), name)))
            self._pending.append((type(thing), label, None))
            self._explore()
        finally:
            watching.notify = self._notify

    def _made_in_trace(self, thing: Stateful) -> bool:
        trace = thread.trace
        while trace is not None and id(thing) not in trace.made:
            trace = trace.parent
        return trace is not None

    def _explore(self) -> None:
        while self._pending:
            while self._pending:
                self._visit(*self._pending.popleft())
            for holder, label, owner, names in self._holders:
                for name in sorted(names & self._names):
                    names.remove(name)
                    self._visit_attribute(holder, name, f"{label}.{name}", owner)
        self._watch_numpys_stream()

    def _guard(self, kind: type[Guard], place: Any, key: Any, label: str, owner: Owner) -> None:
        if (id(place), key) not in self._guards:
            guard = kind(place, key, label, owner)
            if not any(value is MISSING for value in guard.expected):
                self._guards[id(place), key] = guard
                self._pending += [(value, label, owner) for value in guard.expected]

    def _is_users(self, module_name: Any, file: str | None) -> bool:
        if file is None:
            return module_name == "__main__"
        if file.startswith((_RABBET, "<frozen")):
            return False
        installed = file.startswith(_STANDARD) or "-packages" + os.sep in file
        return not installed or str(module_name).partition(".")[0] == self._package

    def _is_users_class(self, kind: type) -> bool:
        module = sys.modules.get(kind.__module__)
        return module is None or self._is_users(kind.__module__, vars(module).get("__file__"))

    def _visit(self, thing: Any, label: str, owner: Owner) -> None:
        kind = type(thing)
        if kind in _ATOMS or id(thing) in self._seen or issubclass(kind, Stateful):
            return
        self._seen[id(thing)] = thing
        if issubclass(kind, Handle):
            if hasattr(kind, "requires_grad"):
                self._guard(
                    guards.Trainable, thing, "requires_grad", f"{label}.requires_grad", None
                )
        elif kind is FunctionType:
            self._visit_function(thing)
        elif hasattr(kind, "__func__") and hasattr(kind, "__self__"):  # a method, jitted or not
            self._pending += [(thing.__func__, label, None), (thing.__self__, label, None)]
        elif kind is functools.partial:
            parts = (thing.func, *thing.args, *thing.keywords.values())
            self._pending += [(part, label, None) for part in parts]
        elif kind in (property, staticmethod, classmethod):
            self._pending.append((thing.fget if kind is property else thing.__func__, label, None))
        elif issubclass(kind, tuple):
            self._pending += [(item, label, owner) for item in thing[:MOST_ITEMS]]
        elif issubclass(kind, list | dict | set | deque):
            whole = len(thing) <= MOST_ITEMS or owner is not None
            self._guard(guards.Contents if whole else guards.Length, thing, None, label, owner)
        elif kind is np.ndarray:
            if thing.nbytes <= MOST_BYTES and not thing.dtype.hasobject:
                self._guard(guards.Elements, thing, None, label, owner)
        elif kind is random.Random or _is_numpy_generator(kind):
            self._streams.append(Stream(thing, f"the random generator {label}"))
        elif kind is BuiltinMethodType and thing.__self__ is _PYTHONS_STREAM:
            self._names.add("random")
        elif kind is ModuleType:
            if thing.__name__ == "numpy.random":
                self._names.add("random")
            if self._is_users(thing.__name__, vars(thing).get("__file__")):
                self._holders.append((thing, thing.__name__, None, set(vars(thing))))
        elif issubclass(kind, type):
            if self._is_users_class(thing):
                self._holders.append((thing, thing.__name__, None, set(vars(thing))))
                self._pending += [(base, label, None) for base in thing.__bases__]
        else:
            self._visit_object(thing, label, owner)

    def _visit_object(self, thing: Any, label: str, owner: Owner) -> None:
        kind = type(thing)
        if kind is SimpleNamespace or kind.__module__ == "argparse" or self._is_users_class(kind):
            self._holders.append((thing, label, owner, set(object.__dir__(thing))))
            self._pending.append((kind, label, None))
        elif callable(thing):
            # A library's wrapper, such as another jitted function, leads on to the user's code.
            inside = getattr(thing, "__dict__", {}).values()
            self._pending += [(part, label, None) for part in inside if callable(part)]

    def _visit_function(self, function: FunctionType) -> None:
        code, cells = function.__code__, function.__closure__ or ()
        if not self._is_users(function.__globals__.get("__name__"), code.co_filename):
            for name, cell in zip(code.co_freevars, cells):
                (inside,) = guards.Cell(cell, None, name, None).expected
                if callable(inside):
                    self._pending.append((inside, name, None))
            return
        names = _names_in(code)
        self._names |= names.attributes
        self._read |= names.read
        for name in names.globals:
            self._guard(guards.Global, function.__globals__, name, name, None)
        for name, cell in zip(code.co_freevars, cells):
            self._guard(guards.Cell, cell, None, name, None)
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        self._pending += [(value, f"a default of {code.co_name}", None) for value in defaults]

    def _visit_attribute(self, holder: Any, name: str, label: str, owner: Owner) -> None:
        if type(holder) is ModuleType:
            self._guard(guards.Global, vars(holder), name, label, None)
        elif isinstance(holder, type):
            if (id(holder), name) not in self._guards and name not in ("__dict__", "__class__"):
                guard = guards.ClassAttribute(vars(holder), name, label, None)
                self._guards[id(holder), name] = guard
                self._pending.append((guard.expected[0], label, None))
        else:
            declared = getattr(type(holder), name, None)
            computed = hasattr(declared, "__get__") and type(declared) is not MemberDescriptorType
            if name in getattr(holder, "__dict__", ()):
                # Through the dict, so that the guard does not keep an argument alive.
                self._guard(guards.Global, vars(holder), name, label, owner)
            elif type(declared) is MemberDescriptorType and not name.startswith("__"):
                self._guard(guards.Attribute, holder, name, label, owner)
            elif not (computed or name.startswith("__")) and hasattr(holder, "__dict__"):
                self._guard(guards.Unshadowed, vars(holder), name, label, owner)


def _is_numpy_generator(kind: type) -> bool:
    return kind.__name__ in ("Generator", "RandomState") and kind.__module__.startswith("numpy.")


def _is_traced(thing: Any) -> bool:
    return issubclass(type(thing), Handle) and type(thing._value) is Var
