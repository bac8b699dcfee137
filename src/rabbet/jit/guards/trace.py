"""Watching one trace, and judging what it did to Python's state."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import numpy as np

from rabbet.arrays.handle import Handle
from rabbet.arrays.stateful import Stateful, changed_under_trace, watching
from rabbet.base.errors import TraceError
from rabbet.graph.borrowed import borrowing
from rabbet.graph.builder import Source, thread, user_line
from rabbet.graph.interpreter import fold
from rabbet.graph.values import Const, Var
from rabbet.jit.guards import checks
from rabbet.jit.guards.buffers import Buffers
from rabbet.jit.guards.calls import Calls
from rabbet.jit.guards.checks import MISSING, Guard, Unchecked
from rabbet.jit.guards.explorer import Trail
from rabbet.jit.guards.places import Place
from rabbet.jit.guards.recording import Recorder
from rabbet.jit.guards.streams import takes_entropy


class Watch:
    """The guards of one trace."""

    def __init__(self, function: Any, static_arguments: list[Any]) -> None:
        self._calls, self._recorder = Calls(function), Recorder()
        self._explorer, self._flows = self._calls.explorer, self._calls.flows
        self._buffers = Buffers(self._calls)
        self._attributes: dict[int, checks.Attributes] = {}
        self._used: set[int] = set()
        self._kept: list[Guard] = []
        self._caller = user_line() or Source("<unknown>", 0)
        self._explorer.reach(function, (), Trail(getattr(function, "__name__", "self")))
        for argument in static_arguments:
            self._explorer.reach(argument, (), Trail("an argument"))

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Note what the block uses, and refuse what it must not change."""
        alone = threading.active_count() == 1
        before, watching.notify = watching.notify, self._notify
        outer, borrowing.input_for = borrowing.input_for, self._buffers.input_for
        try:
            with self._recorder.recording(self._see):
                with self._unobserved():
                    self._explorer.streams.watch_global_ones()
                    self._explorer.explore()
                yield
        finally:
            watching.notify, borrowing.input_for = None, outer
            try:
                self._catch_up()
                self._calls.follow_imports()
                self._explorer.finish()
                with self._buffers.foldable():
                    error = self._settle()
            finally:
                watching.notify = before
        alone = alone and threading.active_count() == 1
        self._kept += self._explorer.streams.settle(alone, self._caller)
        if error:
            raise error

    def finish(self, captured: tuple[Handle, ...]) -> list[Guard]:
        """The guards, among them an `Unchecked` for each place that calls for a warning."""
        trainable = [
            checks.Trainable(handle, "requires_grad", "a parameter's requires_grad", None)
            for handle in captured
            if hasattr(type(handle), "requires_grad")
            and (id(handle), checks.Trainable, "requires_grad") not in self._explorer.places
        ]
        return [*self._attributes.values(), *self._kept, *trainable]

    def _see(self, frame: FrameType) -> bool:
        if takes_entropy(frame):
            self._calls.see_entropy(frame)
        if not self._calls.authors.is_users(frame.f_globals):
            return False
        with self._unobserved():
            return self._calls.see(frame)

    @contextmanager
    def _unobserved(self) -> Iterator[None]:
        """For the watch's own work, which is no use of an object and no call of the user's."""
        notify, watching.notify = watching.notify, None
        try:
            with self._recorder.paused():
                yield
                self._catch_up()
        finally:
            watching.notify = notify

    def _saw_all(self) -> bool:
        return self._recorder.complete and not self._explorer.starts_threads

    def _catch_up(self) -> None:
        if not self._saw_all():
            self._calls.assume_all_ran()
        self._explorer.streams.watch_global_ones()

    def _notify(self, thing: Stateful, changed: bool) -> None:
        if id(thing) in self._used and not changed:
            return
        self._used.add(id(thing))
        if self._made_in_trace(thing):
            return
        with self._unobserved():
            kind, explorer = type(thing), self._explorer
            self._attributes[id(thing)] = checks.Attributes(vars(thing), kind)
            for name, value in vars(thing).items():
                trail = Trail(f"{kind.__name__}.{name}", None, (kind, name), asked=False)
                explorer.reach(value, (), trail)
            explorer.reach(thing, (), Trail(kind.__name__))
            explorer.explore()

    def _made_in_trace(self, thing: Stateful) -> bool:
        trace = thread.trace
        while trace is not None and id(thing) not in trace.made:
            trace = trace.parent
        return trace is not None

    def _settle(self) -> TraceError | None:
        """Keep the guards that matter, and deal with the places that the function changed."""
        error = None
        for attributes in self._attributes.values():
            if not attributes.holds():
                error = changed_under_trace(attributes.key, attributes.changed_name(), "jit")
                attributes.restore()
        self._explorer.follow_changes()
        places = list(self._explorer.places.values())
        for place in places:
            guard = place.guard
            if isinstance(guard, Unchecked):
                if uses := self._flows.mattering(place, lenient=True):
                    guard.key = uses[0].line if uses[0] else self._caller
                    self._kept.append(guard)
            elif not place.changed:
                if self._flows.is_needed(place):
                    self._kept.append((self._saw_all() and self._buffers.share(place)) or guard)
            elif refusal := self._refusal(place):
                error = refusal
                guard.restore()
            elif self._depends_on_old_value(place):
                self._kept.append(self._unrepeated(place))
        return error

    def _refusal(self, place: Place) -> TraceError | None:
        guard = place.guard
        whole = type(guard) is checks.Contents
        if not place.strict or (not whole and guard.expected[0] is MISSING):
            return None
        if guard.owner:
            return changed_under_trace(*guard.owner, "jit")
        is_item = guard.label.endswith("]")
        is_read = bool(place.reasons) and not (whole or is_item)
        for old, new in zip(guard.expected, guard.current()):
            if not _is_traced(new) or _is_traced(old):
                continue
            if old is not None or (is_read and fold(new._value) is None):
                what = f"an item of {guard.label.rpartition('[')[0]}" if is_item else guard.label
                return TraceError(
                    f"a jitted function put a new array in place of {what}, which later calls "
                    "would not do. Keep a Rabbet array there and write to it, as in "
                    "`w[...] = new` or `w -= step`, or return the new one."
                )
        return None

    def _depends_on_old_value(self, place: Place) -> bool:
        """If not, the place is scratch space, or bookkeeping such as a count of traces."""
        holds_one = type(place.guard) not in (checks.Contents, checks.Cached)
        unreadable = place.absent or (holds_one and _is_traced(place.guard.expected[0]))
        if unreadable and not any(use and use.access.probes for use in place.uses()):
            return False
        return bool(self._flows.mattering(place, lenient=True)) and not self._flows.is_reset(place)

    def _unrepeated(self, place: Place) -> Unchecked:
        """A change that later calls would not make. It may be the last, as a cache's filling is."""
        guard, line = place.guard, place.line() or self._caller
        now = guard.current()
        if not _give_values(self._traced_arrays_in(now)):
            problem = (
                f"leaves an array in {guard.label} for the next call, which will not see it. Make "
                "the array beforehand, and write to it, as in `state[...] = new`."
            )
            return checks.LeftArray(guard.place, line, problem)
        problem = (
            f"changes {guard.label} and depends on it, but later calls will not repeat the change. "
            "Keep it in a Rabbet array and write to that, as in `count[...] += 1`, or change it "
            "outside and pass it as an argument."
        )
        was_unset = place.absent or (len(guard.expected) == 1 and guard.expected[0] is None)
        counts = self._flows.feeds_itself(place) and not was_unset
        return Unchecked(guard.place, line, problem, None if counts else now)

    def _traced_arrays_in(self, things: list[Any]) -> list[Handle]:
        """Those that are among these, or inside the objects that the trace made."""
        pending, met, found = list(things), set(self._explorer.known), []
        for thing in pending:
            if id(thing) in met or issubclass(type(thing), type | ModuleType | CodeType):
                continue
            met.add(id(thing))
            if _is_traced(thing):
                found.append(thing)
            elif type(thing) is FunctionType:
                pending += thing.__closure__ or ()
            elif not issubclass(type(thing), Handle):
                pending += gc.get_referents(thing)
        return found


def _is_traced(thing: Any) -> bool:
    return issubclass(type(thing), Handle) and type(thing._value) is Var


def _give_values(arrays: list[Handle]) -> bool:
    """Let traced arrays outlive the trace, if all of them were computed from constants alone."""
    values = [fold(array._value) for array in arrays]
    if any(data is None for data in values):
        return False
    for array, data in zip(arrays, values):
        array._value = Const(np.array(data), array._value.type.weak)
    return True
