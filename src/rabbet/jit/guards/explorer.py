"""The objects and places that a trace's code has reached, and the paths still to be followed.

An object is *known* once a path has reached it, which shows that it is older than the trace. It
has *escaped* once code has used it as a whole, so that any computed value may be it. A path from a
computed value is *loose*: it is tried on every object that has escaped.
"""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import replace
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from rabbet.arrays.stateful import Stateful
from rabbet.graph.builder import Source
from rabbet.jit.guards import checks
from rabbet.jit.guards.accesses import ANY, By, Mode, Steps
from rabbet.jit.guards.authors import Authors
from rabbet.jit.guards.checks import MISSING, Guard
from rabbet.jit.guards.lookup import attributes_of, declared, functions_in, names_of
from rabbet.jit.guards.places import Flows, Place, Use

ATOMS = frozenset({int, float, complex, bool, str, bytes, type(None)})


class Trail(NamedTuple):
    """How an object was reached."""

    label: str
    reason: Use | Place | None = None
    owner: tuple[type, str] | None = None  # the attribute of a Stateful object that it lies in
    strict: bool = True  # see `Place.strict`
    asked: bool = True  # by code, and not just because a Stateful object or a wrapper holds it
    foreign: str | None = None  # the label of the library's object that it lies in

    @property
    def mode(self) -> Mode:
        return self.reason.access.mode if isinstance(self.reason, Use) else Mode.READ

    def to(self, by: By, key: Any) -> "Trail":
        if self.foreign:
            return self.named(self.foreign)
        if key is ANY:
            return self.named(f"{self.label}[...]")
        return self.named(f"{self.label}.{key}" if by is By.ATTRIBUTE else f"{self.label}[{key!r}]")

    def named(self, label: str) -> "Trail":
        return self._replace(label=label)

    def changed(self, **fields: Any) -> "Trail":
        """With its access read in another way."""
        if not isinstance(use := self.reason, Use):
            return self
        return self._replace(reason=use._replace(access=replace(use.access, **fields)))

    def lenient(self) -> "Trail":
        return self._replace(strict=False)


class Explorer:
    def __init__(self, authors: Authors, flows: Flows) -> None:
        self.authors, self.flows = authors, flows
        self.functions: dict[int, list[FunctionType]] = defaultdict(list)  # by their code's id
        self.members: dict[int, list[tuple[type, str]]] = defaultdict(list)  # by a function's id
        self.places: dict[tuple[int, type[Guard], Any], Place] = {}
        self.known: dict[int, Any] = {}
        self._strict: set[int] = set()  # what a strict trail has reached, and its class
        self._origins: dict[int, Trail] = {}
        self._escaped: dict[int, tuple[Any, Trail]] = {}
        self._loose: dict[Any, dict[tuple[Steps, Use], bool]] = defaultdict(dict)  # by first name
        self._onward: list[tuple[Place, Steps, Trail]] = []
        self._pending: deque[tuple[Any, Steps, Trail]] = deque()

    def explore(self) -> None:
        while self._pending:
            thing, steps, trail = self._pending.popleft()
            self.know(thing)
            self._origins.setdefault(id(thing), trail)
            if trail.strict:
                self._strict |= {id(thing), id(type(thing))}
            self.follow(thing, steps, trail)

    def is_strict(self, code: CodeType) -> bool:
        """Whether a strict trail has led to a function with this code, or to its class."""
        return any(
            id(thing) in self._strict
            for function in self.functions[id(code)]
            for thing in (function, *[owner for owner, _ in self.members[id(function)]])
        )

    def follow(self, thing: Any, steps: Steps, trail: Trail) -> None:
        """Take the first step, in the way of this kind of object."""
        raise NotImplementedError

    def reach(self, thing: Any, steps: Steps, trail: Trail) -> None:
        """Follow a path from an object that is older than the trace, at the next `explore`."""
        if type(thing) not in ATOMS:
            self._pending.append((thing, steps, trail))

    def reach_all(self, things: Iterable[Any], trail: Trail) -> None:
        self._pending += [(thing, (), trail) for thing in things if type(thing) not in ATOMS]

    def resumed(self, thing: Any, trail: Trail) -> Trail:
        """A trail from a known object, under the name by which that was first reached."""
        if (origin := self._origins.get(id(thing))) is None:
            return trail
        label = trail.label if origin.label.endswith("[...]") else origin.label
        return Trail(label, trail.reason, origin.owner, trail.strict and origin.strict)

    def know(self, thing: Any) -> None:
        if id(thing) in self.known or type(thing) in ATOMS:
            return
        self.known[id(thing)] = thing
        if type(thing) is FunctionType:
            self._register(thing)
        elif not issubclass(type(thing), type):
            self.know(type(thing))
        elif self.authors.is_users_class(thing):
            for base in (*thing.__bases__, type(thing)):
                self.know(base)
            for base in filter(self.authors.is_users_class, thing.__mro__):
                for name, member in list(vars(base).items()):
                    for function in functions_in(member):
                        self._register(function)
                        self.members[id(function)].append((thing, name))  # which may override it

    def _register(self, function: FunctionType) -> None:
        if function not in self.functions[id(function.__code__)]:
            self.functions[id(function.__code__)].append(function)

    def guard(
        self, kind: type[Guard], holder: Any, key: Any, trail: Trail, last: bool = False
    ) -> Place:
        """The place, which is a write's target if it comes `last` in a path that writes."""
        if (place := self.places.get((id(holder), kind, key))) is None:
            within = vars(holder) if kind is checks.ClassAttribute else holder
            place = self.places[id(holder), kind, key] = Place(kind(within, key, trail.label, None))
        if trail.strict:
            place.strict, place.guard.owner = True, place.guard.owner or trail.owner
        if last and isinstance(use := trail.reason, Use) and trail.mode is Mode.WRITE:
            place.writes.append(use)
            self.flows.targets[use.code, use.access.consumer].append(place)
        else:
            place.reasons.append(trail.reason)
        return place

    def step(
        self,
        kind: type[Guard],
        holder: Any,
        key: Any,
        rest: Steps,
        trail: Trail,
        has_default: bool = False,
    ) -> None:
        """Guard a place that holds one value, and go on from that value."""
        place = self.guard(kind, holder, key, trail, not rest)
        (value,) = place.guard.expected
        place.absent = value is MISSING and not has_default
        if value is MISSING or place.guard.current()[0] is not value:
            self.loosen(rest, trail)
        if rest:
            self._onward.append((place, rest, trail))
        if value is not MISSING and (rest or trail.mode is not Mode.WRITE):
            self.reach(value, rest, trail)
        elif type(value) in (list, set, dict, deque):  # as in `log += [1]`
            self.guard(checks.Contents, value, None, trail.changed(resets=False).lenient(), True)

    def refuse(self, thing: Any, trail: Trail, problem: str) -> None:
        """Note a thing that cannot be checked, for a warning if the trace depends on it."""
        if trail.asked and trail.mode is not Mode.WRITE:
            new = Place(checks.Unchecked(thing, Source("", 0), problem))
            place = self.places.setdefault((id(thing), checks.Unchecked, None), new)
            place.reasons.append(trail.reason)

    def loosen(self, steps: Steps, trail: Trail) -> None:
        """Try the rest of a path, from each of its attributes on, on all that has escaped."""
        if not isinstance(use := trail.reason, Use):
            return
        for n, step in enumerate(steps):
            if step.by is By.ATTRIBUTE and (steps[n:], use) not in self._loose[step.key]:
                self._loose[step.key][steps[n:], use] = trail.strict
                for holder, origin in self._escaped.values():
                    self._try(holder, origin, steps[n:], use, trail.strict)

    def escape(self, holder: Any, trail: Trail) -> None:
        if id(holder) not in self._escaped:
            self._escaped[id(holder)] = holder, trail
            names = names_of(holder)  # at once, since most paths fit none of a model's many layers
            for name, paths in self._loose.items():
                has = name in names or name in (ANY, "__dict__", "__class__")
                for (steps, use), strict in paths.items():
                    if has or use.access.probes or use.access.mode is Mode.WRITE:
                        self._try(holder, trail, steps, use, strict)

    def _try(self, holder: Any, origin: Trail, steps: Steps, use: Use, strict: bool) -> None:
        name, kind = steps[0].key, type(holder)
        if name in (ANY, "__dict__", "__class__"):
            fits = not issubclass(kind, ModuleType | type | Stateful)
        else:
            fits = (
                name in (attributes_of(holder) or ())
                or declared(holder if issubclass(kind, type) else kind, name)[0] is not None
                or use.access.probes
                or (use.access.mode is Mode.WRITE and len(steps) == 1)
            )
        if fits:
            strict = strict and origin.strict
            self.reach(holder, steps, Trail(origin.label, use, origin.owner, strict))

    def follow_changes(self) -> None:
        """Note which places have changed. Paths through them may have gone on from new values."""
        for place in self.places.values():
            place.changed = not place.guard.holds()
        for place, rest, trail in self._onward:
            if place.changed:
                self.loosen(rest, trail)
                if type(new := place.guard.current()[0]) is ModuleType:  # which the trace imported
                    self.reach(new, rest, trail.lenient())
        self.explore()
