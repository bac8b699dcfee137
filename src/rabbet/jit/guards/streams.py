"""The random generators of Python, NumPy and PyTorch, whose draws a trace would freeze."""

import random
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import numpy as np

from rabbet.base.errors import TraceError
from rabbet.graph.builder import Source
from rabbet.jit.guards.authors import package_of
from rabbet.jit.guards.checks import Unchecked
from rabbet.jit.guards.explorer import Trail
from rabbet.jit.guards.places import Use

_REFUSED = ("Random", "Generator", "RandomState")
_SAME_NUMBERS = (
    "so every call would get the same numbers. Use rb.random, or draw outside and pass the numbers "
    "as an argument."
)


def is_generator(kind: type) -> bool:
    if issubclass(kind, random.Random):
        return not issubclass(kind, random.SystemRandom)
    return any(
        base.__name__ in ("Generator", "RandomState", "BitGenerator", "SeedSequence")
        and package_of(base) in ("numpy", "torch")
        for base in kind.__mro__
    )


def takes_entropy(frame: FrameType) -> bool:
    """Whether a call asks the system for random numbers, as NumPy does where it has no seed."""
    if frame.f_globals is not vars(random):
        return False
    name = frame.f_code.co_qualname
    seeds = name == "Random.seed" and frame.f_locals["a"] is None
    return seeds or name in ("SystemRandom.getrandbits", "SystemRandom.random")


def no_seed(name: str) -> str:
    return f"gets random numbers with no seed from {name}(), {_SAME_NUMBERS}"


def _global_streams() -> Iterator[tuple[Any, str]]:
    """Those of the libraries that are loaded. The others are too slow to import for a trace."""
    yield random.random.__self__, "Python's global random stream"  # type: ignore[attr-defined]
    if (draw := getattr(sys.modules.get("numpy.random"), "rand", None)) is not None:
        yield draw.__self__, "NumPy's global random stream"
    if (generator := getattr(sys.modules.get("torch"), "default_generator", None)) is not None:
        yield generator, "PyTorch's global random stream"


class Streams:
    """The generators that one trace could draw from, each with the trails that reached it."""

    def __init__(self) -> None:
        self._watched: dict[int, tuple[_Stream, list[Trail]]] = {}
        self._global: dict[int, str] = {}  # the names of the libraries' own
        self._libraries: list[Trail] = []  # code that is not read, and may draw from those

    def watch(self, generator: Any) -> list[Trail]:
        if id(generator) not in self._watched:
            self._watched[id(generator)] = _Stream(generator), []
        return self._watched[id(generator)][1]

    def watch_global_ones(self) -> None:
        for generator, name in _global_streams():
            self.watch(generator)
            self._global[id(generator)] = name

    def is_global(self, generator: Any) -> bool:
        return id(generator) in self._global

    def note_library(self, trail: Trail) -> None:
        self._libraries.append(trail.lenient())

    def settle(self, alone: bool, caller: Source) -> list[Unchecked]:
        """Refuse the trace's draws, or give them for a warning.

        Unless this thread is `alone`, a draw is the function's only if its code leads there.
        """
        found, refused = [], None
        for key, (stream, trails) in self._watched.items():
            is_global = key in self._global
            is_named = any(trail.asked for trail in trails)
            trails = trails + self._libraries if is_global else trails
            asked = [trail for trail in trails if trail.asked]
            if not ((alone or asked) and (stream.was_drawn_from() or stream.has_spawned())):
                continue
            name = self._global.get(key) or f"the random generator {trails[0].label}"
            strict = any(trail.strict for trail in trails) or (is_global and (alone or is_named))
            if strict and stream.is_refused and stream.was_drawn_from():
                stream.restore()
                refused = name
            else:
                lines = [trail.reason.line for trail in asked if isinstance(trail.reason, Use)]
                problem = f"draws from {name}, {_SAME_NUMBERS}"
                found.append(Unchecked(None, lines[0] if lines else caller, problem))
        if refused:
            raise TraceError(
                f"a jitted function drew from {refused}. Its Python code runs only while it is "
                f"traced, {_SAME_NUMBERS}"
            )
        return found


class _Stream:
    """A generator, and its state when it was first seen."""

    def __init__(self, generator: Any) -> None:
        is_pytorchs = type(generator).__module__.startswith("torch")
        # A draw from any other kind, or from a subclass, gets a warning.
        self.is_refused = type(generator).__name__ in _REFUSED and not is_pytorchs
        self._get: Callable[[], Any]
        if isinstance(generator, random.Random):
            self._get, self._set = generator.getstate, generator.setstate
        elif is_pytorchs:
            self._get = lambda: generator.get_state().numpy()
        elif hasattr(generator, "get_state"):
            self._get, self._set = lambda: generator.get_state(legacy=False), generator.set_state
        else:
            bits = getattr(generator, "bit_generator", generator)
            self._get, self._set = lambda: bits.state, lambda state: setattr(bits, "state", state)
        self._state = self._get()
        self._seeds = getattr(getattr(generator, "bit_generator", generator), "seed_seq", None)
        self._children = getattr(self._seeds, "n_children_spawned", 0)

    def has_spawned(self) -> bool:
        return getattr(self._seeds, "n_children_spawned", 0) != self._children

    def was_drawn_from(self) -> bool:
        return not _same_state(self._get(), self._state)

    def restore(self) -> None:
        self._set(self._state)


def _same_state(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_same_state(a[key], b[key]) for key in a)
    return np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b
