"""Facts about Python state that a trace relied on, and that each call checks again."""

import random
from collections import deque
from collections.abc import Callable, Container, Iterable
from types import CellType
from typing import Any

import numpy as np

from rabbet.array.stateful import may_be_replaced, outline, same_value

MISSING = object()
Constant = Callable[[Any], str]  # gives the name by which generated code knows an object


class Guard:
    """That a place still holds the values in `expected`.

    `owner` is the class and attribute of the Stateful object that the place belongs to, if any. A
    `versioned` place cannot change without `stateful.version` changing.
    """

    versioned = False

    def __init__(self, place: Any, key: Any, label: str, owner: tuple[type, str] | None) -> None:
        self.place, self.key, self.label, self.owner = place, key, label, owner
        self.expected = self.current()

    def current(self) -> list[Any]:
        raise NotImplementedError

    def restore(self) -> None:
        raise NotImplementedError

    def holds(self) -> bool:
        now = self.current()
        return len(now) == len(self.expected) and all(map(same_value, now, self.expected))

    def code(self, constant: Constant) -> list[str]:
        """Lines that raise, or return MISS, unless the guard holds."""
        return [f"if not {constant(self.holds)}(): return MISS"]

    def _unless_identical(self, found: Iterable[str], constant: Constant) -> str:
        tests = [f"{now} is not {constant(value)}" for now, value in zip(found, self.expected)]
        return f"if ({' or '.join(tests)}) and not {constant(self.holds)}(): return MISS"


class Global(Guard):
    def current(self) -> list[Any]:
        return [self.place.get(self.key, MISSING)]

    def restore(self) -> None:
        self.place[self.key] = self.expected[0]

    def code(self, constant: Constant) -> list[str]:
        return [self._unless_identical([f"{constant(self.place)}[{constant(self.key)}]"], constant)]


class ClassAttribute(Global):
    """`place` is the class's own dict, so no descriptor runs."""

    def restore(self) -> None:
        """A class's dict is read-only; an array left there raises when it is used."""


class Unshadowed(Guard):
    """That an object's dict still lacks a name, so that its class's value counts."""

    def current(self) -> list[Any]:
        return [self.key in self.place]

    def restore(self) -> None:
        del self.place[self.key]

    def code(self, constant: Constant) -> list[str]:
        return [f"if {constant(self.key)} in {constant(self.place)}: return MISS"]


class Cell(Guard):
    place: CellType

    def current(self) -> list[Any]:
        try:
            return [self.place.cell_contents]
        except ValueError:
            return [MISSING]

    def restore(self) -> None:
        self.place.cell_contents = self.expected[0]

    def code(self, constant: Constant) -> list[str]:
        return [self._unless_identical([f"{constant(self.place)}.cell_contents"], constant)]


class Attribute(Guard):
    def current(self) -> list[Any]:
        return [getattr(self.place, self.key, MISSING)]

    def restore(self) -> None:
        object.__setattr__(self.place, self.key, self.expected[0])

    def code(self, constant: Constant) -> list[str]:
        found = f"getattr({constant(self.place)}, {constant(self.key)})"
        return [self._unless_identical([found], constant)]


class Trainable(Attribute):
    """A Parameter's `requires_grad`."""

    versioned = True


class Contents(Guard):
    """The items of a list, deque or set, or the keys and then the values of a dict."""

    def current(self) -> list[Any]:
        place = self.place
        # A subclass may compute its values, and what it stores is what can change.
        return [*place, *dict.values(place)] if isinstance(place, dict) else list(place)

    def restore(self) -> None:
        place, half = self.place, len(self.expected) // 2
        if isinstance(place, dict):
            place.clear()
            place.update(zip(self.expected[:half], self.expected[half:]))
        else:
            place.clear()
            (place.extend if isinstance(place, list | deque) else place.update)(self.expected)

    def code(self, constant: Constant) -> list[str]:
        place, names = constant(self.place), [f"g{n}" for n in range(len(self.expected))]
        if not names:
            return [f"if {place}: return MISS"]
        if isinstance(self.place, dict):
            keys, values = ", ".join(names[: len(names) // 2]), ", ".join(names[len(names) // 2 :])
            lines = [f"{keys}, = {place}", f"{values}, = {constant(dict.values(self.place))}"]
        else:
            lines = [f"{', '.join(names)}, = {place}"]
        # A local left holding an array's handle does not count against reusing its memory.
        return [*lines, self._unless_identical(names, constant)]


class Attributes(Guard):
    """The names and then the values in a Stateful object's dict. `key` is its class.

    Plain arrays are left in outline, since each call reads those from the dict.
    """

    versioned = True
    _ignored: Container[str] = ()

    def __init__(self, attributes: dict[str, Any], kind: type) -> None:
        super().__init__(attributes, kind, kind.__name__, None)
        self._before = dict(attributes)

    def current(self) -> list[Any]:
        # After `model.eval()` and `model.train()` the dict repeats what the class says.
        buffers = self.key._buffer_names(self.place)
        own = {
            name: value if name in buffers else outline(value)
            for name, value in self.place.copy().items()
            if value is not getattr(self.key, name, MISSING)
            and (name not in self._ignored or not may_be_replaced(value, name in buffers))
        }
        return [*own, *own.values()]

    def finish(self, replaced: Container[str]) -> None:
        """After the trace, which replaces these attributes whatever they hold."""
        self._ignored, self._before = replaced, {}
        self.expected = self.current()

    def changed_name(self) -> str:
        before, now = (
            dict(zip(items[: len(items) // 2], items[len(items) // 2 :]))
            for items in (self.expected, self.current())
        )
        for name in before | now:
            if not same_value(before.get(name, MISSING), now.get(name, MISSING)):
                return name
        return "__dict__"

    def restore(self) -> None:
        self.place.clear()
        self.place.update(self._before)


class Length(Guard):
    """All that is checked of a container too large to go through at each call."""

    def current(self) -> list[Any]:
        return [len(self.place)]

    def restore(self) -> None:
        """The items were not kept."""


class Elements(Guard):
    """The contents of a small NumPy array, which a trace takes as a constant."""

    def current(self) -> list[Any]:
        return [self.place.tobytes()]

    def holds(self) -> bool:
        return self.place.tobytes() == self.expected[0]

    def restore(self) -> None:
        self.place[...] = np.frombuffer(self.expected[0], self.place.dtype).reshape(
            self.place.shape
        )


class Stream:
    """A generator of NumPy's or Python's, whose draws a trace would freeze."""

    def __init__(self, generator: Any, label: str) -> None:
        self.label = label
        if isinstance(generator, random.Random):
            self._get, self._set = generator.getstate, generator.setstate
        elif hasattr(generator, "get_state"):
            self._get, self._set = lambda: generator.get_state(legacy=False), generator.set_state
        else:
            bits = generator.bit_generator
            self._get, self._set = lambda: bits.state, lambda state: setattr(bits, "state", state)
        self._state = self._get()

    def was_drawn_from(self) -> bool:
        return not _same_state(self._get(), self._state)

    def restore(self) -> None:
        self._set(self._state)


def _same_state(a: Any, b: Any) -> bool:
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(_same_state(a[key], b[key]) for key in a)
    return np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b
