"""The cheapest way to split a directed graph in two (Dinic's algorithm)."""

from collections import defaultdict, deque
from collections.abc import Hashable
from itertools import pairwise

SOURCE, SINK = "source", "sink"
UNCUT = 1 << 200


class Network:
    """Costs that are paid where one vertex is on the source's side and another is not."""

    def __init__(self) -> None:
        self._room: defaultdict[Hashable, dict[Hashable, int]] = defaultdict(dict)

    def add(self, inside: Hashable, outside: Hashable, cost: int = UNCUT) -> None:
        self._room[inside][outside] = self._room[inside].get(outside, 0) + cost
        self._room[outside].setdefault(inside, 0)

    def cut(self) -> set[Hashable]:
        """The source's side of the cheapest cut; of several, the smallest."""
        while SINK in (depths := self._depths()):
            self._saturate(depths)
        return set(depths)

    def _depths(self) -> dict[Hashable, int]:
        depths: dict[Hashable, int] = {SOURCE: 0}
        queue = deque(depths)
        while queue:
            vertex = queue.popleft()
            for other, room in self._room[vertex].items():
                if room and other not in depths:
                    depths[other] = depths[vertex] + 1
                    queue.append(other)
        return depths

    def _saturate(self, depths: dict[Hashable, int]) -> None:
        """Fill every shortest path."""
        room = self._room
        onward = {
            vertex: [other for other in room[vertex] if depths.get(other) == depth + 1]
            for vertex, depth in depths.items()
        }
        path: list[Hashable] = [SOURCE]
        while path:
            vertex = path[-1]
            if vertex == SINK:
                edges = list(pairwise(path))
                flow = min(room[a][b] for a, b in edges)
                for a, b in edges:
                    room[a][b] -= flow
                    room[b][a] += flow
                del path[1 + [room[a][b] for a, b in edges].index(0) :]
            elif not onward[vertex]:
                path.pop()
                if path:
                    onward[path[-1]].pop()
            elif room[vertex][onward[vertex][-1]]:
                path.append(onward[vertex][-1])
            else:
                onward[vertex].pop()
