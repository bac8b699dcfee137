"""Which launches must wait for which, so that a recording can run the rest side by side."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple


class Access(NamedTuple):
    resource: Hashable  # a block of memory, or something that is only had whole
    writes: bool
    start: int = 0
    stop: int = 1


class Hazards:
    """Launches are numbered in the order in which they come."""

    def __init__(self) -> None:
        self._live: defaultdict[Hashable, list[tuple[Access, int]]] = defaultdict(list)
        self._ancestors: list[int] = []  # for each launch, as a set of bits

    def add(self, accesses: Iterable[Access]) -> list[int]:
        """The launches that the next one must wait for, without those that they wait for."""
        number, conflicts = len(self._ancestors), set()
        for new in accesses:
            kept = []
            for old, owner in self._live[new.resource]:
                if (old.writes or new.writes) and old.start < new.stop and new.start < old.stop:
                    conflicts.add(owner)
                if not (new.writes and new.start <= old.start and old.stop <= new.stop):
                    kept.append((old, owner))
            self._live[new.resource] = [*kept, (new, number)]
        ancestors, parents = 0, []
        for owner in sorted(conflicts - {number}, reverse=True):
            if not ancestors >> owner & 1:
                ancestors |= self._ancestors[owner] | 1 << owner
                parents.append(owner)
        self._ancestors.append(ancestors)
        return parents
