"""Recording which Python code runs in this thread, beside debuggers, profilers and coverage tools.

From Python 3.12 `sys.monitoring` has room for several tools. Python 3.11 has two hooks, and this
takes one that is free. Where there is no room, the `Recorder` says that it is not `complete`.
"""

import dis
import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import numpy as np

from rabbet.arrays.handle import Handle
from rabbet.base import forks
from rabbet.graph.nodes import Application, Primitive
from rabbet.graph.values import Value
from rabbet.jit.locks import ForkSafeLock

RABBET = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


def is_namedtuples(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of the `__new__` that is generated for a named tuple."""
    return "_tuple_new" in namespace


class _Thread(threading.local):
    recorder: "Recorder | None" = None


_thread = _Thread()


class Recorder:
    def __init__(self) -> None:
        self.complete = self._paused = False
        self._on_call: Callable[[FrameType], bool] | None = None

    @contextmanager
    def recording(self, on_call: Callable[[FrameType], bool]) -> Iterator[None]:
        """Call `on_call` with each frame outside Rabbet, before its first instruction.

        It says whether the frame's code is of interest.
        """
        outer, _thread.recorder, self._on_call = _thread.recorder, self, on_call
        try:
            with _hooked(self):
                _probe()
                yield
        finally:
            _thread.recorder, self._on_call = outer, None

    def see(self, frame: FrameType) -> bool:
        if frame.f_code is _probe.__code__:
            self.complete = True
            return False
        return not self._paused and self._on_call is not None and self._on_call(frame)

    @contextmanager
    def paused(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before


@contextmanager
def unrecorded() -> Iterator[None]:
    """For a long run of library code that reads none of the user's state."""
    recorder, hook = _thread.recorder, sys.gettrace()
    if recorder is None:
        yield
        return
    is_ours = getattr(hook, "__module__", None) == __name__  # and halves Python 3.11's speed
    try:
        if is_ours:
            sys.settrace(None)
        with recorder.paused():
            yield
    finally:
        if is_ours:
            sys.settrace(hook)


# A hook may be installed and yet silent, as it is at a debugger's prompt.
_probe = eval(compile("lambda: None", "<rabbet's probe>", "eval"))

if sys.version_info >= (3, 12):
    _UNASSIGNED_TOOLS = (4, 3)  # the others are set aside for debuggers, coverage and profilers
    _recorders: set[Recorder] = set()
    _switching = ForkSafeLock()

    # A child has only the thread that forked.
    forks.in_child(lambda: _recorders.intersection_update([_thread.recorder]))

    def _on_start(code: CodeType, offset: int) -> Any:
        if code.co_filename.startswith(RABBET) or is_namedtuples(sys._getframe(1).f_globals):
            return sys.monitoring.DISABLE
        if (recorder := _thread.recorder) is not None:
            recorder.see(sys._getframe(1))
        return None

    def _tool() -> int | None:
        names = {sys.monitoring.get_tool(tool): tool for tool in _UNASSIGNED_TOOLS}
        if "rabbet" not in names and None in names:
            sys.monitoring.use_tool_id(names[None], "rabbet")
            sys.monitoring.register_callback(names[None], sys.monitoring.events.PY_START, _on_start)
        return names.get("rabbet", names.get(None))

    @contextmanager
    def _hooked(recorder: Recorder) -> Iterator[None]:
        try:
            _switch(_recorders.add, recorder)
            yield
        finally:
            _switch(_recorders.discard, recorder)

    def _switch(change: Callable[[Recorder], None], recorder: Recorder) -> None:
        """Events are the whole process's, so they stay on while any thread records."""
        with _switching.lock:
            change(recorder)
            if (tool := _tool()) is not None:
                sys.monitoring.set_events(tool, sys.monitoring.events.PY_START * bool(_recorders))

else:
    # Any hook makes Python 3.11 run at under half its speed. So it is taken off for the length of
    # each operation on arrays, which is nearly all the time that a trace takes.
    _NEVER_CALL_BACK = ("graph/builder.py", "jit/guards/trace.py")
    _CALL_ONLY_ARGUMENTS = ("arrays/", "primitives/", "nn/functional/")
    _DATA: tuple[type, ...] = (Handle, Value, Primitive, Application, np.dtype)
    _DATA += (int, float, str, type(None), slice, type(...))

    def _is_data(items: Any) -> bool:
        for item in items:
            kind = type(item)
            if not issubclass(kind, _DATA) and not (
                (kind is tuple or kind is list or kind is dict)
                and len(item) <= 64
                and _is_data(item.values() if kind is dict else item)
            ):
                return False
        return True

    def _takes_data(frame: FrameType) -> bool:
        """Whether its variables, with those of its closure, lead to no function of the user's."""
        return _is_data(frame.f_locals.values())

    def _is_own_optimizer(frame: FrameType) -> bool:
        return type(frame.f_locals.get("self")).__module__ == "rabbet.optim.algorithms"

    def _pause_for(code: CodeType) -> Callable[[FrameType], bool] | None:
        """The test, if any, that one of Rabbet's frames will run none of the user's code."""
        file = code.co_filename.removeprefix(RABBET).replace(os.sep, "/")
        # A function that counts the references to its argument would count that of `f_locals`.
        counts = not {"check_held", "is_temporary"}.isdisjoint(code.co_names)
        if counts or code.co_flags & inspect.CO_GENERATOR:
            return None
        if file.startswith(_CALL_ONLY_ARGUMENTS):
            return _takes_data
        if code.co_qualname == "Optimizer.step":
            return _is_own_optimizer
        return bool if file.startswith(_NEVER_CALL_BACK) else None

    @functools.lru_cache(1024)
    def _catches(code: CodeType) -> bool:
        names = [op.opname for op in dis.get_instructions(code)] if code.co_exceptiontable else []
        handlers = names.count("PUSH_EXC_INFO") - names.count("WITH_EXCEPT_START")
        return handlers > 0 or "suppress" in code.co_names

    @contextmanager
    def _hooked(recorder: Recorder) -> Iterator[None]:
        may_pause = True
        pauses: dict[int, tuple[Any, CodeType]] = {}  # by id, since code is slow to hash

        def trace(frame: FrameType, event: str, arg: Any) -> Any:
            nonlocal may_pause
            code = frame.f_code
            if not code.co_filename.startswith(RABBET):
                # A traceback keeps a frame alive, and so would keep the hook off in a handler.
                may_pause &= not (recorder.see(frame) and _catches(code))
                return None
            if (test := pauses.get(id(code))) is None:
                test = pauses[id(code)] = _pause_for(code), code
            if may_pause and test[0] and test[0](frame):
                sys.settrace(None)
                return resumer()  # The frame holds this, and drops it as it returns.
            return None

        def profile(frame: FrameType, event: str, arg: Any) -> None:
            if event == "call" and not frame.f_code.co_filename.startswith(RABBET):
                recorder.see(frame)

        # The finalizer is not Python code, in which a Ctrl-C would be dropped.
        resumer: Any = type("Resumer", (), {"__del__": functools.partial(sys.settrace, trace)})
        hooks: Any = (sys.gettrace, sys.settrace, trace), (sys.getprofile, sys.setprofile, profile)
        free = [(get, put, hook) for get, put, hook in hooks if get() is None]
        if not free:
            yield
            return
        get, put, hook = free[0]
        try:
            put(hook)
            yield
        finally:
            del resumer.__del__
            if get() is hook:
                put(None)
            else:  # as after `breakpoint()`
                recorder.complete = False
