"""The places in Python's state that a trace reached, and whether its result depends on each."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, NamedTuple

from rabbet.graph.builder import Source
from rabbet.jit.guards.accesses import LOGGERS, Access, Mode, Root, Sink, accesses_in, parameters_of
from rabbet.jit.guards.checks import Guard

Site = tuple[CodeType, int | None]  # an instruction, by its offset
# Libraries' functions that keep what they are given to themselves, and those that only compute.
_LOGGING = LOGGERS | {"log", "write", "writerow", "dump", "pprint", "add_scalar"}
_LOGGING |= {"set_postfix", "set_description"}
_COMPUTING = frozenset({"join", "dumps", "pformat", "mean", "log", "sqrt"})


class Use(NamedTuple):
    """An access in code that ran. `whole` is the object at its end, where that is looked into."""

    access: Access
    code: CodeType
    whole: int | None = None  # by its id

    @property
    def line(self) -> Source:
        return Source(self.code.co_filename, self.access.line)


@dataclass(eq=False)
class Place:
    """A guard, with what led to it: an access, a container's Place, or None for jit itself."""

    guard: Guard
    reasons: "list[Use | Place | None]" = field(default_factory=list)
    writes: list[Use] = field(default_factory=list)
    # Whether a change that loses state raises. It only warns where the place is reached through
    # constructors, special methods, imports or libraries, since such programs have always run.
    strict: bool = False
    absent: bool = False  # whether a plain read would have raised
    changed: bool = False

    def uses(self) -> Iterator[Use | None]:
        """The reasons, with those of the containers that this lies in."""
        pending, met = [self], {self}
        for place in pending:
            for reason in place.reasons:
                if not isinstance(reason, Place):
                    yield reason
                elif reason not in met:
                    met.add(reason)
                    pending.append(reason)

    def line(self) -> Source | None:
        return next((use.line for use in (*self.writes, *self.uses()) if use), None)


class _Search(NamedTuple):
    met: set[Any]
    lenient: bool = False


class Flows:
    """Follows values from one function to the next, and from one place into another.

    A value matters unless it is only printed, or only stored where nothing that matters reads it.
    A `lenient` search, which decides on a warning, also lets it be asserted on, or returned to
    callers that make no use of it.
    """

    def __init__(self) -> None:
        # For each code, in the order of their first calls, where its callers were at that time.
        self.stacks: dict[CodeType, dict[CodeType, int] | None] = {}
        self.called: dict[Site, set[CodeType]] = defaultdict(set)
        self.named: dict[Site, set[CodeType]] = defaultdict(set)  # what its path to a callee found
        self.callers: dict[CodeType, set[Site | None]] = defaultdict(set)  # None for a library
        self.results: dict[Site, list[Access]] = defaultdict(list)
        self.received: dict[int, set[CodeType]] = defaultdict(set)  # by the id of an argument
        self.targets: dict[Site, list[Place]] = defaultdict(list)

    def mattering(self, place: Place, lenient: bool = False) -> list[Use | None]:
        """The uses through which the trace may depend on the place."""
        return [use for use in place.uses() if self._matters(use, _Search({place}, lenient))]

    def was_received(self, use: Use, thing: Any) -> bool:
        """Whether an argument reached the user's code, which then shows what is read of it."""
        callees = self.called.get((use.code, (use.access.sink or Sink()).call), ())
        return any(
            code in callees or use.code in (self.stacks[code] or ())
            for code in self.received.get(id(thing), ())
        )

    def is_needed(self, place: Place) -> bool:
        """Whether it matters, or decides what is changed, as `optimizer` in `optimizer.step(g)`."""
        return any(
            use is None
            or use.access.mode is Mode.WRITE
            or (use.whole is None and self._callees(use))
            or self._matters(use, _Search({place}))
            for use in place.uses()
        )

    def feeds_itself(self, place: Place) -> bool:
        """Whether its new value comes from its old one, as a counter's does."""
        sinks = [(use.code, use.access.sink) for use in place.uses() if use and use.access.sink]
        return any(place in self._written(*pair) for pair in sinks if not pair[1].decides)

    def is_reset(self, place: Place) -> bool:
        """Whether a function empties or replaces it before anything has read it."""
        reads = [use for use in place.uses() if use]
        return any(
            write.access.resets and all(self._comes_after(read, write) for read in reads)
            for write in place.writes
        )

    def _comes_after(self, read: Use, write: Use) -> bool:
        offset, order, stack = write.access.consumer or 0, [*self.stacks], self.stacks[read.code]
        if read.code == write.code:
            return read.access.start > offset
        is_later = order.index(read.code) > order.index(write.code)
        return is_later and stack is not None and stack.get(write.code, offset + 1) > offset

    def _callees(self, use: Use) -> set[CodeType]:
        """The user's functions that the value is given to."""
        sink = use.access.sink or Sink()
        site = use.code, sink.call
        return {code for code in self.called.get(site, ()) if self._calls(site, sink.callee, code)}

    def _calls(self, site: Site, name: str | None, code: CodeType) -> bool:
        """Whether code that ran from a site is its callee, and no callback of a C function's."""
        return code.co_name == name or self.named.get(site) == {code}

    def _result_matters(self, site: Site, search: _Search) -> bool:
        uses = [Use(access, site[0]) for access in self.results.get(site, ())]
        return not uses or any(
            use.access.steps or use.access.mode is Mode.WRITE or self._matters(use, search)
            for use in uses
        )

    def _return_matters(self, code: CodeType, search: _Search) -> bool:
        return any(
            site is None
            or not all(self._calls(site, a.name, code) for a in self.results.get(site, ()))
            or self._result_matters(site, search)
            for site in self.callers.get(code) or [None]
        )

    def _written(self, code: CodeType, sink: Sink) -> list[Place]:
        return [place for place in self.targets.get((code, sink.written), ()) if place.changed]

    def _matters(self, use: Use | None, search: _Search) -> bool:
        if use is None:
            return True
        sink = use.access.sink
        if sink is None or use in search.met:
            return False
        search.met.add(use)
        if callees := self._callees(use):
            # What a callee does with an object that it is given are uses of its own.
            given = self.received.get(use.whole or 0, set())
            return any(self._takes(code, search) for code in callees - given)
        if search.lenient and (sink.returned or sink.guarded):
            return sink.returned and self._return_matters(use.code, search)
        if sink.written is None:
            site = use.code, sink.call
            return sink.callee not in _COMPUTING or self._result_matters(site, search)
        if written := self._written(use.code, sink):
            others = [place for place in written if place not in search.met]
            search.met.update(others)
            return any(self._matters(other, search) for place in others for other in place.uses())
        return sink.callee not in _LOGGING

    def _takes(self, code: CodeType, search: _Search) -> bool:
        """Whether any argument of a function matters."""
        names = set(parameters_of(code)) - {"self", "cls"}
        return any(
            access.root is Root.LOCAL
            and access.name in names
            and (self._matters(Use(access, code), search) or self._changes_array(access, code))
            for access in accesses_in(code)
        )

    def _changes_array(self, access: Access, code: CodeType) -> bool:
        """Whether it is a write that changed no place, and so may have changed an array."""
        return access.mode is Mode.WRITE and not self._written(code, Sink(access.consumer))
