"""Results that take over the memory of values which they outlive: updates, carries and state."""

from collections.abc import Iterable, Sequence

from rabbet.graph.values import Var
from rabbet.schedule.fusion import Groups
from rabbet.schedule.materialization import Member, Members, Overwrite


class Sharing:
    """`replacements` pairs each value that must end up in an input's place with that input.

    `results` are the other values that outlive the graph. With `commits`, no input changes until
    every member that may fail has run; and if `late`, until only light work on inputs is left.
    """

    def __init__(
        self,
        members: Members,
        replacements: Sequence[tuple[Var, Var]],
        results: Iterable[Var],
        commits: bool,
        late: bool = False,
    ) -> None:
        self.members, self.lasting = members, set(results)
        self.pending: list[tuple[Var, Var]] = []
        self.lines: dict[Var, list[Var]] = {}  # all that an input's place holds, in turn
        for var, old in replacements:
            source = members.source_of(var)
            if source is not old:
                if source in self.lasting or not members.can_move(var, members.fixed[old]):
                    source = members.duplicate(var)
                self.lasting.add(source)
                self.pending.append((source, old))
                self.lines[old] = [old]
        self.commit, last = [], []
        if commits:
            first = list(filter(self._may_fail, members.all))
            if late:
                writers = [m for var, _ in self.pending for m in self._writers(var)]
                last = [m for m in writers if m.kind in ("map", "scatter")]
                light = set(last)
                first = [m for m in members.all if m not in light]
            self.commit.append(members.add(Member("none", needs=dict.fromkeys(first, False))))
        self.groups = Groups(members)
        for member in last:  # Before fusion, which would join them to the heavy work.
            self._put_first(self.commit, [member])

    def _may_fail(self, member: Member) -> bool:
        if member.kind == "call":
            return self.members.device.operands_of(member.node) is None
        return member.kind in ("check", "control")

    def _writers(self, var: Var) -> list[Member]:
        members = self.members
        return [m for part in members.family(var) for m in members.writers.get(part, ())]

    def _readers(self, values: Iterable[Var]) -> list[tuple[Member, Var]]:
        readers, family = self.members.readers, self.members.family
        return [(m, part) for var in values for part in family(var) for m in readers.get(part, ())]

    def _put_first(self, earlier: Sequence[Member], later: Sequence[Member]) -> bool:
        """Order some members before others, unless a chain of dependencies says the opposite."""
        order, of = self.groups.order, self.groups.of
        pairs = [(a, b) for a in earlier for b in later if of[a] is not of[b]]
        if any(order.reaches(of[b], of[a]) for a, b in pairs):
            return False
        for a, b in pairs:
            order.link(of[a], of[b])
            b.needs[a] = False
        return True

    def update_in_place(self) -> None:
        """Drop the copy before each update whose operand's other readers can all go first.

        This precedes fusion, which could otherwise join such a reader to a reader of the result.
        """
        members = self.members
        for overwrite in members.overwrites:
            if self._share(overwrite):
                self.groups.of[overwrite.copy].kind = "none"
        waiting = [(var, old) for var, old in self.pending if var not in self.lines[old]]
        self.pending = [
            (var if members.can_move(var, members.fixed[old]) else members.duplicate(var), old)
            for var, old in waiting
        ]
        self.groups.catch_up()

    def _share(self, overwrite: Overwrite) -> bool:
        members, (var, result, copy, member) = self.members, overwrite
        source = members.source_of(var)
        earlier = [reader for reader, _ in self._readers([source]) if reader is not copy]
        if member in earlier or source in self.lasting:
            return False
        line = self.lines.get(source)
        if line is None:
            shared = members.can_move(var, members.provisional(result))
            if shared := shared and self._put_first(earlier, [member]):
                members.move_inside(var, result, lambda place: place)
            return shared
        place = members.fixed[source].reshaped(result.shape)
        if line[-1] is not source or place is None or not members.can_move(result, place):
            return False
        if shared := self._put_first(earlier + self.commit, [member]):
            members.fixed[result] = place
            line.append(result)
            self.lines[result] = line
        return shared

    def replace_inputs(self, directly: bool) -> None:
        """Make each replacement in its input's place, or else copy it there afterwards."""
        members = self.members
        for var, old in self.pending:
            line = self.lines[old]
            readers = self._readers(line)
            earlier = [reader for reader, _ in readers] + self.commit
            earlier += [writer for value in line for writer in members.writers.get(value, ())]
            writers = self._writers(var)
            apart = all(
                self._pointwise(r, part, line, w, var) for r, part in readers for w in writers
            )
            if not (directly and apart and self._put_first(earlier, writers)):
                var = members.duplicate(var)
                self.groups.catch_up()
                self._put_first(earlier, members.writers[var])
            members.fixed[var] = members.fixed[old].reshaped(var.shape)  # type: ignore[assignment]

    def _pointwise(
        self, reader: Member, read: Var, line: list[Var], writer: Member, var: Var
    ) -> bool:
        """Whether, if one kernel does both, it reads each element only where it writes it."""
        if self.groups.of[reader] is not self.groups.of[writer]:
            return True
        whole = writer.window is None and writer.targets == (var,)
        return whole and read in line and reader.reads[read]
