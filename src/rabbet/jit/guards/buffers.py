"""Large captured NumPy arrays, which a program reads in place if only Rabbet uses them.

What NumPy computes from an array cannot be seen, so in general the array is compared with a copy
at each call. That is not needed where every instruction that takes the array, each time that it
ran, handed it straight to Rabbet.
"""

import dis
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any

import numpy as np

from rabbet.arrays.handle import Handle, read
from rabbet.base import dtypes
from rabbet.base.memory import dense_copy
from rabbet.graph.borrowed import Borrowed
from rabbet.graph.builder import thread
from rabbet.graph.values import Const, Value, Var
from rabbet.jit.guards import checks
from rabbet.jit.guards.accesses import offset_of
from rabbet.jit.guards.calls import Calls
from rabbet.jit.guards.places import Place, Use
from rabbet.jit.guards.recording import RABBET

Instruction = tuple[int, int]  # the id of a code object, and an offset in it


class Buffer(Handle):
    """A NumPy array as a program's input: a copy of it, until it is `shared`."""

    __slots__ = ("_held", "array", "shared")

    def __init__(self, array: np.ndarray) -> None:
        self.array, self.shared = array, False
        self._held = Borrowed(dense_copy(array, array.dtype))

    def share(self) -> None:
        view = self.array.view()
        view.flags.writeable = False
        self._held, self.shared = Borrowed(view), True

    @property
    def _value(self) -> Any:
        if self.shared and thread.tapes:  # A tape keeps its inputs for the backward pass.
            return Const(dense_copy(self.array, self.array.dtype))
        return self._held


class Buffers:
    def __init__(self, calls: Calls) -> None:
        self._calls = calls
        self._buffers: dict[Place, Buffer] = {}
        self._inputs: dict[Var, Borrowed] = {}
        self._takers: dict[Place, set[Instruction]] = defaultdict(set)
        self._runs: dict[Instruction, set[int]] = defaultdict(set)  # which calls of the code

    def input_for(self, array: np.ndarray) -> Value | None:
        place = self._calls.explorer.places.get((id(array), checks.Elements, None))
        if place is None or place.writes or not _is_worth_sharing(array) or not _under_jit():
            return None
        if any(isinstance(r, Place) and type(r.guard) is checks.Cached for r in place.reasons):
            return None  # The trace that fills a cache has a constant, and `debug` compares them.
        frame: Any = sys._getframe()
        while frame.f_code.co_filename.startswith(RABBET) and frame.f_back:
            frame = frame.f_back
        offset = offset_of(frame)
        if _is_in_loop(frame.f_code, offset) or not place.guard.holds():
            return None
        instruction = id(frame.f_code), offset
        self._takers[place].add(instruction)
        self._runs[instruction].add(self._calls.counts[id(frame.f_code)])
        if place not in self._buffers:
            self._buffers[place] = Buffer(array)
        var: Any = read(self._buffers[place])
        self._inputs[var] = self._buffers[place]._value
        return var

    @contextmanager
    def foldable(self) -> Iterator[None]:
        """Let `fold` see the arrays again, after the traces that took them have ended."""
        for var, value in self._inputs.items():
            var.trace.outside[var] = value
        try:
            yield
        finally:
            for var in self._inputs:
                del var.trace.outside[var]

    def share(self, place: Place) -> checks.Guard | None:
        """If an unchanged array can be read in place, have it so, and give the guard it needs."""
        buffer = self._buffers.get(place)
        if buffer is None or buffer._value.looked_at or place.writes:
            return None
        if not all(self._went_to_rabbet(place, use) for use in self._calls.flows.mattering(place)):
            return None
        buffer.share()
        return checks.Attribute(buffer.array, "shape", f"{place.guard.label}.shape", None)

    def _went_to_rabbet(self, place: Place, use: Use | None) -> bool:
        if use is None or use.whole != id(place.guard.place) or use.access.consumer is None:
            return False
        instruction = id(use.code), use.access.consumer
        always = len(self._runs[instruction]) == self._calls.counts[id(use.code)]
        return always and instruction in self._takers[place]


def _is_worth_sharing(array: np.ndarray) -> bool:
    """A small array is better as a constant."""
    dense = array.flags.c_contiguous and array.flags.aligned and array.dtype in dtypes.ALL
    return dense and array.nbytes > checks.MOST_BYTES


def _under_jit() -> bool:
    """Whether what this level captures becomes an input of a program that needs no upload."""
    trace = thread.trace
    while trace is not None and trace.parent is not None:
        trace = trace.parent
    return trace is not None and trace.kind == "jit" and trace.device == "cpu"


def _is_in_loop(code: CodeType, offset: int) -> bool:
    ops = dis.get_instructions(code)
    return any(op.opcode in dis.hasjrel and op.argval <= offset < op.offset for op in ops)
