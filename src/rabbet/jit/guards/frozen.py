"""Telling the user, once, of Python state that a program has frozen."""

import re
import warnings
from typing import Any

from rabbet.arrays.stateful import same_value
from rabbet.base.errors import RabbetWarning
from rabbet.graph.builder import Source, user_line
from rabbet.graph.printer import format_graph
from rabbet.jit.attributes import Place
from rabbet.jit.guards import Buffer
from rabbet.jit.guards.checks import LRU_CACHE, Contents, Guard, LeftArray, Memo, Unchecked
from rabbet.jit.signature import Signature
from rabbet.jit.staging import Staged

_MOST_PLACES = 4  # that one warning names
_MOST_UNSETTLED = 128


def is_provisional(staged: Staged) -> bool:
    """Whether a reviewed trace is right for one call only. Such guards come last."""
    return bool(staged.guards) and type(staged.guards[-1]) is Unchecked


class Frozen:
    """What one jitted function has been warned of, and what its last traces changed.

    A trace that changes what it reads may be filling a cache, or may be counting. So its program
    serves one call. If the next trace changes the place again, to something else, it is frozen.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self.left_arrays = False
        self._warned: set[str] = set()
        self._left: dict[Signature, dict[str, list[Any]]] = {}
        self._filled: set[int] = set()  # the ids of the dicts that traces have added to

    def forget(self) -> None:
        self._left.clear()

    def is_unsettled(self, signature: Signature) -> bool:
        return signature in self._left

    def review(self, staged: Staged, signature: Signature) -> None:
        """Warn of a new trace's `Unchecked` guards, or leave them in if it is provisional."""
        found = [guard for guard in staged.guards if isinstance(guard, Unchecked)]
        staged.guards[:] = [
            self._relaxed(guard) for guard in staged.guards if not isinstance(guard, Unchecked)
        ]
        self.left_arrays |= any(type(guard) is LeftArray for guard in found)
        before = self._left.pop(signature, {})
        # An `lru_cache` that each call adds to has given out nothing that lasts.
        found = [g for g in found if not (g.label in before and type(g.place) is LRU_CACHE)]
        frozen = [guard for guard in found if _keeps_changing(guard, before.get(guard.label))]
        if frozen:
            self._warn({guard.label: guard.key for guard in frozen})
        elif found:
            if len(self._left) == _MOST_UNSETTLED:
                del self._left[next(iter(self._left))]
            self._left[signature] = {guard.label: guard.left or [] for guard in found}
            self._filled.update(id(guard.place) for guard in found)
            staged.guards.extend(found)

    def _relaxed(self, guard: Guard) -> Guard:
        filled = id(guard.place) in self._filled and isinstance(guard.place, dict)
        return Memo(guard) if filled and type(guard) is Contents else guard

    def agree(self, old: Staged, new: Staged) -> bool:
        """Whether two traces of one call do the same. If not, and that is news, warn."""
        lines = [_text(staged).splitlines() for staged in (old, new)]
        same_arrays = _inputs(old) == _inputs(new)
        if lines[0] == lines[1] and same_arrays and _same_results(old, new):
            return True
        if not self._warned:
            differing = next((b for a, b in zip(*lines) if a != b), "")
            place = re.search(r"  # (.*):(\d+)$", differing)
            line = Source(place[1], int(place[2])) if place else user_line()
            problem = (
                "does something else than when it was last traced, because of something that is "
                "not watched, such as a file or the clock. Without rb.config.debug this call would "
                "have repeated the old trace. Pass what changes as an argument."
            )
            self._warn({problem: line or Source("<unknown>", 0)})
        return False

    def _warn(self, problems: dict[str, Source]) -> None:
        news = [(text, line) for text, line in problems.items() if text not in self._warned]
        if news:
            parts = [f"At {line} it {text}" for text, line in news[:_MOST_PLACES]]
            intro = f"The Python code of {self._name} runs only while it is traced."
            file, number, _ = news[0][1]
            warnings.warn_explicit(" ".join([intro, *parts]), RabbetWarning, file, number)
            self._warned.update(problems)


def _keeps_changing(guard: Unchecked, before: list[Any] | None) -> bool:
    if guard.left is None or before is None:
        return guard.left is None
    return len(before) != len(guard.left) or not all(map(same_value, before, guard.left))


def _text(staged: Staged) -> str:
    # A callback is a new object in each trace.
    return re.sub(r"<Python function 0x\w+>", "", format_graph(staged.graph, sources=True))


def _inputs(staged: Staged) -> list[Any]:
    sources = [x.array if isinstance(x, Buffer) else x for x in staged.captured]
    return [x if isinstance(x, Place) else id(x) for x in sources]


def _same_results(old: Staged, new: Staged) -> bool:
    """Compares what a call returns besides arrays, as far as that is numbers and text."""
    stores = [[store[:2] for store in staged.stores] for staged in (old, new)]
    return (old.tree, stores[0]) == (new.tree, stores[1]) and all(
        a[0] is b[0] and (same_value(a[1], b[1]) or type(a[1]) not in (int, float, str, bool))
        for a, b in zip(old.origins, new.origins)
    )
