"""A graph of dependencies that stays sorted as edges are added and vertices are merged.

Only the vertices between an edge's ends are ever visited (Pearce and Kelly, 2006).
"""

from collections.abc import Iterable
from typing import Generic, TypeVar

T = TypeVar("T")


class Order(Generic[T]):
    def __init__(self) -> None:
        self.position: dict[T, int] = {}
        # Dicts, not sets: the same graph must give the same code in every process.
        self.before: dict[T, dict[T, None]] = {}
        self.after: dict[T, dict[T, None]] = {}
        self._count = 0

    def append(self, vertex: T, needs: Iterable[T]) -> None:
        self.position[vertex] = self._count
        self._count += 1
        self.before[vertex], self.after[vertex] = dict.fromkeys(needs), {}
        for earlier in self.before[vertex]:
            self.after[earlier][vertex] = None

    def sorted(self) -> list[T]:
        return sorted(self.position, key=self.position.__getitem__)

    def _between(self, start: T, edges: dict[T, dict[T, None]], low: int, high: int) -> list[T]:
        """What `start` reaches among the vertices strictly between two positions, in order."""
        found: dict[T, None] = {}
        pending = [start]
        while pending:
            for vertex in edges[pending.pop()]:
                if low < self.position[vertex] < high and vertex not in found:
                    found[vertex] = None
                    pending.append(vertex)
        return sorted(found, key=self.position.__getitem__)

    def reaches(self, first: T, last: T) -> bool:
        low, high = self.position[first], self.position[last]
        return low == high or (
            low < high and last in self._between(first, self.after, low, high + 1)
        )

    def _arrange(self, vertices: list[T]) -> None:
        self.position.update(zip(vertices, sorted(self.position[v] for v in vertices)))

    def link(self, first: T, then: T) -> None:
        """Put `first` before `then`, which must not reach it."""
        low, high = self.position[then], self.position[first]
        if low < high:
            early = self._between(first, self.before, low, high)
            self._arrange([*early, first, then, *self._between(then, self.after, low, high)])
        self.after[first][then] = self.before[then][first] = None

    def merge(self, stays: T, gone: T) -> bool:
        """Make two vertices one, unless a path from one to the other passes through a third."""
        first, last = sorted((stays, gone), key=self.position.__getitem__)
        low, high = self.position[first], self.position[last]
        late = self._between(first, self.after, low, high)
        if any(last in self.after[vertex] for vertex in late):
            return False
        self._arrange([*self._between(last, self.before, low, high), stays, gone, *late])
        for edges, reverse in ((self.before, self.after), (self.after, self.before)):
            for vertex in edges.pop(gone):
                reverse[vertex].pop(gone, None)
                if vertex is not stays:
                    edges[stays][vertex] = reverse[vertex][stays] = None
        del self.position[gone]
        return True
