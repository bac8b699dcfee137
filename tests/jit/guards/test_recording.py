"""Watching works beside debuggers, profilers and coverage tools, and leaves them working."""

import bdb
import cProfile
import gc
import pstats
import sys
import weakref
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

import rabbet as rb


@contextmanager
def line_tracer():
    lines, before = set(), sys.gettrace()

    def trace(frame, event, arg):
        lines.add((frame.f_code.co_name, event))
        return trace if frame.f_code.co_filename == __file__ else None

    sys.settrace(trace)
    try:
        yield
        assert sys.gettrace() is trace
    finally:
        sys.settrace(before)
    assert ("__init__", "line") in lines


@contextmanager
def profiler():
    with cProfile.Profile() as profile:
        yield
    assert any(key[::2] == (__file__, "__init__") for key in pstats.Stats(profile).stats)


@contextmanager
def no_free_tool():
    """Takes the ids of `sys.monitoring` that are left, even Rabbet's."""
    monitoring = getattr(sys, "monitoring", None)
    tools = (3, 4) if monitoring else ()
    for tool in tools:
        monitoring.free_tool_id(tool)
        monitoring.use_tool_id(tool, "another")
    try:
        yield
    finally:
        for tool in tools:
            monitoring.free_tool_id(tool)


def program(first=lambda: None):
    args = SimpleNamespace(scale=2.0, traces=0)

    class Scaler:
        def __init__(self):
            self.scale = args.scale

    @rb.jit
    def f(x):
        first()
        args.traces += 1
        return x * Scaler().scale

    def run():
        found = [f(1.0), f(1.0)]
        args.scale = 3.0
        return [*found, f(1.0), args.traces]

    return run


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "tools", [(), (line_tracer,), (profiler,), (line_tracer, profiler, no_free_tool)]
)
def test_a_change_is_seen_beside_other_tools(tools):
    hooks = sys.gettrace(), sys.getprofile()
    with ExitStack() as stack:
        for tool in tools:
            stack.enter_context(tool())
        assert program()() == [2, 2, 3, 2]
    assert (sys.gettrace(), sys.getprofile()) == hooks


def test_a_breakpoint_inside_stops_there_and_changes_are_still_seen():
    stops, before = [], sys.gettrace()

    class Debugger(bdb.Bdb):
        def user_line(self, frame):
            stops.append(frame.f_code.co_name)
            self.set_continue()

        user_opcode = user_line

    # Not reached by a path, as `breakpoint` is not.
    sys.breakpointhook, hook = lambda: Debugger().set_trace(sys._getframe(2)), sys.breakpointhook
    try:
        assert program(lambda: breakpoint())() == [2, 2, 3, 2]
    finally:
        sys.breakpointhook = hook
        sys.settrace(before)
    assert stops == ["f", "f"]


def test_a_change_is_seen_at_a_debuggers_prompt():
    found, before = [], sys.gettrace()
    sys.settrace(lambda *event: found.append(program()()))
    (lambda: None)()
    sys.settrace(before)
    assert found == [[2, 2, 3, 2]]


def test_nothing_that_a_trace_reached_waits_for_the_collector():
    class Config:
        scale = 2.0

    f, config = rb.jit(lambda x, config: x * config.scale), Config()
    reference = weakref.ref(config)
    gc.disable()
    try:
        assert f(1.0, config) == 2
        del config
        assert reference() is None
    finally:
        gc.enable()


def test_a_trace_that_raises_leaves_no_hook():
    hooks = sys.gettrace(), sys.getprofile()
    with pytest.raises(rb.ShapeError) as caught:
        rb.jit(lambda x: x.reshape(5))(1.0)
    del caught
    assert (sys.gettrace(), sys.getprofile()) == hooks
