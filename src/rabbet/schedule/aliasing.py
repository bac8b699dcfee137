"""Buffer aliasing: updates, carries and state take over the memory of a value that is dead."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rabbet.graph.values import Var
from rabbet.schedule.assignment import Alias, unreshaped
from rabbet.schedule.fusion import Groups
from rabbet.schedule.fusion_nodes import FusionGraph, FusionNode, Overwrite
from rabbet.schedule.kinds import Kind


class Replacement(NamedTuple):
    """`new` must end up in the memory of the input `old`."""

    new: Var
    old: Var


class Aliasing:
    """`results` are the values besides the replacements that are live when the graph ends."""

    def __init__(
        self, graph: FusionGraph, replacements: Sequence[Replacement], results: Iterable[Var]
    ) -> None:
        self.graph, self.buffers, self.live_out = graph, graph.buffers, set(results)
        self.pending: list[Replacement] = []
        self.occupants: dict[Var, list[Var]] = {}  # all that an input's memory holds, in turn
        self.commit: list[FusionNode] = []  # what must precede any write to an input
        for var, old in replacements:
            if (new := unreshaped(var)) is not old:
                if new in self.live_out or not self.buffers.can_move(var, self.buffers.fixed[old]):
                    new = graph.duplicate(var)
                self.live_out.add(new)
                self.pending.append(Replacement(new, old))
                self.occupants[old] = [old]
        self.groups = Groups(graph)

    def add_commit_point(self, late: bool) -> None:
        """Let no input change until all that may fail has run; if `late`, all heavy work too."""
        writers = [w for new, _ in self.pending for w in self._writers(new)] if late else []
        light = dict.fromkeys(w for w in writers if w.kind in (Kind.MAP, Kind.SCATTER))
        first = [n for n in self.graph.nodes if (n not in light if late else self._may_fail(n))]
        self.commit = [self.graph.barrier(first)]
        self.groups.catch_up()
        for writer in light:  # Before fusion, which would join them to the heavy work.
            self._put_first(self.commit, [writer])

    def update_in_place(self) -> None:
        """Drop the copy before each update whose operand's other readers can all go first.

        This precedes fusion, which could otherwise join such a reader to a reader of the result.
        """
        graph, buffers = self.graph, self.buffers
        for overwrite in graph.overwrites:
            if self._alias(overwrite):
                self.groups.of[overwrite.copy].kind = Kind.NONE
        waiting, self.pending = self.pending, []
        for new, old in waiting:
            if new not in self.occupants[old]:
                movable = buffers.can_move(new, buffers.fixed[old])
                self.pending.append(Replacement(new if movable else graph.duplicate(new), old))
        self.groups.catch_up()

    def _alias(self, overwrite: Overwrite) -> bool:
        buffers, update, (result,) = self.buffers, overwrite.update, overwrite.copy.targets
        source = unreshaped(overwrite.source)
        earlier = [reader for reader, _ in self._readers([source]) if reader is not overwrite.copy]
        if update in earlier or source in self.live_out:
            return False
        occupants = self.occupants.get(source)
        if occupants is None:  # The source is made where the result will be.
            movable = buffers.can_move(overwrite.source, buffers.provisional(result))
            if aliased := movable and self._put_first(earlier, [update]):
                buffers.move(overwrite.source, Alias(result, lambda whole: whole))
            return aliased
        # The source is in an input's memory, so the result goes there too.
        view = buffers.fixed[source].reshaped(result.shape)
        if occupants[-1] is not source or view is None or not buffers.can_move(result, view):
            return False
        if aliased := self._put_first(earlier + self.commit, [update]):
            buffers.fixed[result], self.occupants[result] = view, occupants
            occupants.append(result)
        return aliased

    def replace_inputs(self, directly: bool) -> None:
        """Make each replacement in its input's memory, or else copy it there afterwards."""
        graph, of = self.graph, self.groups.of
        for new, old in self.pending:
            occupants = self.occupants[old]
            readers, writers = self._readers(occupants), self._writers(new)
            earlier = [reader for reader, _ in readers] + self.commit
            earlier += [writer for var in occupants for writer in graph.writers.get(var, ())]
            # A kernel that does both must read each element only where it writes it.
            safe = all(
                w.window is None and w.targets == (new,) and var in occupants and r.reads[var]
                for r, var in readers
                for w in writers
                if of[r] is of[w]
            )
            if not (directly and safe and self._put_first(earlier, writers)):
                new = graph.duplicate(new)
                self.groups.catch_up()
                self._put_first(earlier, graph.writers[new])
            self.buffers.fix(new, self.buffers.fixed[old])

    def _may_fail(self, made: FusionNode) -> bool:
        hosted = made.kind is Kind.CALL and self.graph.device.operands_of(made.node) is None
        return hosted or made.kind in (Kind.CHECK, Kind.CONTROL)

    def _writers(self, var: Var) -> list[FusionNode]:
        return [w for part in self.buffers.family(var) for w in self.graph.writers.get(part, ())]

    def _readers(self, values: Iterable[Var]) -> list[tuple[FusionNode, Var]]:
        readers, family = self.graph.readers, self.buffers.family
        return [(r, part) for var in values for part in family(var) for r in readers.get(part, ())]

    def _put_first(self, earlier: Sequence[FusionNode], later: Sequence[FusionNode]) -> bool:
        """Order some nodes before others, unless a chain of dependencies says the opposite."""
        order, of = self.groups.order, self.groups.of
        pairs = [(a, b) for a in earlier for b in later if of[a] is not of[b]]
        if any(order.reaches(of[b], of[a]) for a, b in pairs):
            return False
        for a, b in pairs:
            order.link(of[a], of[b])
            b.needs[a] = False
        return True
