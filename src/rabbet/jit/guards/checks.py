"""Facts about Python state that a trace relied on, and that each call checks again."""

import functools
import gc
import operator
import sys
from collections import deque
from collections.abc import Callable, Container, Iterable
from types import CellType
from typing import Any

import numpy as np

from rabbet.arrays.stateful import may_be_replaced, outline, same_value
from rabbet.graph.builder import Source

MISSING = object()
LRU_CACHE = type(functools.lru_cache(len))
MOST_ITEMS = 1024  # of a container whose check is written out item by item
MOST_BYTES = 4096  # of a NumPy array that is copied to be checked, and is always a constant
_MOST_ENTRIES = 4  # of an `lru_cache`, by which a call tells that it was not cleared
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
        """Undo a change, where that can be done."""

    def holds(self) -> bool:
        now = self.current()
        return len(now) == len(self.expected) and _all_same(now, self.expected)

    def code(self, constant: Constant) -> list[str]:
        """Lines that raise, or return MISS, unless the guard holds."""
        return [f"if not {constant(self.holds)}(): return MISS"]

    def _unless_identical(self, found: Iterable[str], constant: Constant) -> str:
        tests = [f"{now} is not {constant(value)}" for now, value in zip(found, self.expected)]
        return f"if ({' or '.join(tests)}) and not {constant(self.holds)}(): return MISS"


def _all_same(now: list[Any], expected: list[Any]) -> bool:
    return all(map(operator.is_, now, expected)) or all(map(same_value, now, expected))


class Entry(Guard):
    """One entry of a dict, or its absence: a global, an object's attribute, or an item."""

    def current(self) -> list[Any]:
        return [self.place.get(self.key, MISSING)]

    def restore(self) -> None:
        self.place[self.key] = self.expected[0]

    def code(self, constant: Constant) -> list[str]:
        place, key = constant(self.place), constant(self.key)
        if self.expected[0] is MISSING:
            return [f"if {key} in {place}: return MISS"]
        found = f"{place}.get({key})" if hasattr(self.place, "__missing__") else f"{place}[{key}]"
        return [self._unless_identical([found], constant)]


class ClassAttribute(Entry):
    """`place` is the class's own dict, so no descriptor runs."""

    def restore(self) -> None:
        """A class's dict is read-only; an array left there raises when it is used."""


class Item(Guard):
    """One item of a list."""

    def current(self) -> list[Any]:
        return self.place[self.key : self.key + 1 or None] or [MISSING]

    def restore(self) -> None:
        self.place[self.key : self.key + 1 or None] = self.expected

    def code(self, constant: Constant) -> list[str]:
        if self.expected[0] is MISSING:
            return super().code(constant)
        place, least = constant(self.place), max(self.key + 1, -self.key)
        found = f"{place}[{constant(self.key)}]"
        return [
            f"if len({place}) < {least}: return MISS",
            self._unless_identical([found], constant),
        ]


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
        if self.expected[0] is MISSING:
            return super().code(constant)
        found = f"getattr({constant(self.place)}, {constant(self.key)})"
        return [self._unless_identical([found], constant)]


class FunctionPart(Attribute):
    """A function's `__code__` or `__defaults__`, which IPython's autoreload replaces."""

    def code(self, constant: Constant) -> list[str]:
        return [self._unless_identical([f"{constant(self.place)}.{self.key}"], constant)]


class Variable(Guard):
    """An environment variable, whose text is decoded anew at each reading."""

    def current(self) -> list[Any]:
        return [self.place.get(self.key)]


class Context(Guard):
    """The value of a ContextVar."""

    def current(self) -> list[Any]:
        try:
            return [self.place.get()]
        except LookupError:
            return [MISSING]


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
        if len(self.expected) > 2 * MOST_ITEMS:
            return super().code(constant)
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


class Memo(Contents):
    """A dict that the function fills as it goes, so that entries may be added."""

    def __init__(self, whole: Contents) -> None:
        self.place, self.key, self.label, self.owner = whole.place, None, whole.label, whole.owner
        half = len(whole.expected) // 2
        self._keys, self.expected = whole.expected[:half], whole.expected[half:]

    def current(self) -> list[Any]:
        return [dict.get(self.place, key, MISSING) for key in self._keys]

    def code(self, constant: Constant) -> list[str]:
        return Guard.code(self, constant)


class Cached(Guard):
    """The results in an `lru_cache`, oldest first. Others may come, and push these out.

    It is `filled` if the trace left something there that a later call could find changed.
    """

    filled = False

    def __init__(self, cache: Any, key: None, label: str, owner: None) -> None:
        super().__init__(cache, key, label, owner)
        self._info = cache.cache_info()
        self._table = self._parts()[1]
        self._latest = list(self._table.items())[-_MOST_ENTRIES:]

    def _parts(self) -> tuple[list[Any], dict[Any, Any]]:
        """A bounded cache refers to each entry's key, result and type, and then to its table."""
        info, (_, *parts) = self.place.cache_info(), gc.get_referents(self.place)
        end = 3 * info.currsize if info.maxsize else 0
        table = next(part for part in parts[end:] if type(part) is dict)
        return parts[1:end:3] if info.maxsize else list(table.values()), table

    def current(self) -> list[Any]:
        return self._parts()[0]

    def given_since(self, old: "Cached") -> list[Any]:
        """The results that it may have given out. Only a bounded cache keeps them in order."""
        calls = self._info.hits + self._info.misses - old._info.hits - old._info.misses
        if calls == 0:
            return []
        return self.expected[-calls:] if self._info.maxsize and calls > 0 else self.expected

    def holds(self) -> bool:
        info = self.place.cache_info()
        if self.filled or info.currsize < len(self.expected):
            return False
        if info.currsize == info.maxsize and info.misses > self._info.misses:
            return True
        now = self.current()
        return {*map(id, self.expected)} <= {*map(id, now)} or _all_same(now, self.expected)

    def code(self, constant: Constant) -> list[str]:
        get = constant(self._table.get)
        tests = [f"{get}({constant(key)}) is not {constant(entry)}" for key, entry in self._latest]
        slow = f"not {constant(self.holds)}(): return MISS"
        return [f"if ({' or '.join(tests)}) and {slow}"] if tests else []


class Length(Guard):
    def current(self) -> list[Any]:
        return [len(self.place)]


class Elements(Guard):
    """The contents of an array that a trace took as a constant: NumPy's, or another library's."""

    def current(self) -> list[Any]:
        data = self._data()
        # The bytes of an array of objects are addresses, which `tolist` keeps from being reused.
        self._objects = data.tolist() if data.dtype.hasobject else None
        return [data.shape, bytearray(_bytes_of(data))]

    def _data(self) -> np.ndarray:
        return np.asarray(self.place)

    def holds(self) -> bool:
        data, (shape, contents) = self._data(), self.expected
        return data.shape == shape and contents == _bytes_of(data)

    def code(self, constant: Constant) -> list[str]:
        if type(self.place) is not np.ndarray or self.place.nbytes > MOST_BYTES:
            return super().code(constant)
        place, (shape, contents) = constant(self.place), map(constant, self.expected)
        return [f"if {contents} != {place}.tobytes() or {place}.shape != {shape}: return MISS"]

    def restore(self) -> None:
        shape, contents = self.expected
        self.place[...] = np.frombuffer(contents, self.place.dtype).reshape(shape)


def _bytes_of(data: np.ndarray) -> bytes | memoryview:
    """With no copy where that counts."""
    if data.nbytes <= MOST_BYTES or data.dtype.hasobject or not data.flags.c_contiguous:
        return data.tobytes()
    return data.reshape(-1).view(np.uint8).data


class TensorElements(Elements):
    """Those of a tensor of PyTorch's, which may need a gradient or be on a device."""

    def _data(self) -> np.ndarray:
        tensor = self.place.detach().cpu()
        return (tensor.float() if "bfloat" in str(tensor.dtype) else tensor).numpy(force=True)


class Table(Elements):
    """Those of a DataFrame or Series, as hashes: pandas rearranges its own state as it is read."""

    def _data(self) -> np.ndarray:
        hashes = sys.modules["pandas"].util.hash_pandas_object
        return np.concatenate([hashes(part) for part in (self.place, *self.place.axes[1:])])


class Unchecked(Guard):
    """A place that a trace relied on and that no call can check. `key` is the user's line.

    With `left`, the trace changed the place to these values. Its program is then right for one
    call, and the next has to trace again.
    """

    def __init__(
        self, place: Any, line: Source, problem: str, left: list[Any] | None = None
    ) -> None:
        super().__init__(place, line, problem, None)
        self.left = left

    def current(self) -> list[Any]:
        return []

    def code(self, constant: Constant) -> list[str]:
        return []


class LeftArray(Unchecked):
    """A place where a trace left one of its own arrays, which another trace could not read."""
