"""The user's functions that ran during a trace, as the starts of paths into Python's state."""

import builtins
import gc
import importlib.util
import sys
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from types import BuiltinFunctionType, CellType, CodeType, FrameType, FunctionType
from typing import Any, NamedTuple

from rabbet.jit.guards import checks
from rabbet.jit.guards.accesses import ANY, NO_ARGUMENTS, Access, Root, accesses_in, offset_of
from rabbet.jit.guards.authors import Authors, package_of
from rabbet.jit.guards.checks import MISSING
from rabbet.jit.guards.explorer import ATOMS, Trail
from rabbet.jit.guards.lookup import contents_of
from rabbet.jit.guards.objects import Objects
from rabbet.jit.guards.places import Flows, Use
from rabbet.jit.guards.streams import no_seed

Cells = dict[str, CellType]
_PYTHONS_OWN = ("builtins", "io", "_io")


class _Body(NamedTuple):
    """A code object that has run."""

    strict: bool
    by_variable: dict[str, list[Access]]  # the paths from parameters and closure variables


class Calls:
    def __init__(self, function: Any) -> None:
        self.authors, self.flows = Authors(function), Flows()
        self.explorer = Objects(self.authors, self.flows)
        # Keyed by id, since code objects compare by value.
        self.counts: Counter[int] = Counter()  # of calls
        self._bodies: dict[int, tuple[CodeType, _Body]] = {}
        self._inherited: dict[int, list[Cells]] = {}  # for code defined by a function that ran
        self._done: set[tuple[Any, ...]] = set()
        self._unimported: list[tuple[str, Access, Trail]] = []

    def see(self, frame: FrameType) -> bool:
        """Guard what a call of the user's code is about to read, unless an import makes it."""
        code, namespace = frame.f_code, frame.f_globals
        if id(code) not in self._bodies:
            callers = self._callers(frame)
            if callers is None:
                return False
            self.flows.stacks.setdefault(code, {f.f_code: f.f_lasti for f in reversed(callers)})
            strict = self.authors.is_own(namespace) and _is_called_by_name(code)
            strict &= id(code) in self._inherited or self.explorer.is_strict(code)
            strict &= all(self._bodies[id(f.f_code)][1].strict for f in callers[:1])
            self._enter(code, namespace, strict)
        site = None
        if (caller := frame.f_back) is not None and id(caller.f_code) in self._bodies:
            site = caller.f_code, offset_of(caller)
            self.flows.called[site].add(code)
        self.flows.callers[code].add(site)
        self.counts[id(code)] += 1
        self._bind(code, frame.f_locals)
        self.explorer.explore()
        return True

    def see_entropy(self, frame: Any) -> None:
        """Note a call of the user's that makes a generator with no seed, or draws without one."""
        while frame.f_back and frame.f_globals.get("__name__") in ("random", "secrets"):
            frame = frame.f_back
        if id(code := frame.f_code) not in self._bodies:
            return
        offset = offset_of(frame)
        ends = [a.steps[-1].key for a in accesses_in(code) if a.consumer == offset and a.steps]
        for access in self.flows.results.get((code, offset), ()):
            # These two start from entropy even if they go on to replace it.
            if access.name == "jumped" or (
                access.name == "RandomState" and {None, NO_ARGUMENTS}.isdisjoint(ends)
            ):
                return
            use = Access(Root.RESULT, access.name) if access.steps else access
            trail = Trail(access.name, Use(replace(use, line=frame.f_lineno), code))
            self.explorer.refuse(access, trail, no_seed(access.name))

    def _callers(self, frame: FrameType) -> list[FrameType] | None:
        """The user's frames that wait for this one within the trace, or None during an import."""
        found, caller = [], frame.f_back
        while caller is not None and caller.f_globals.get("__name__") != "rabbet.jit.staging":
            if caller.f_code.co_filename.startswith("<frozen importlib"):
                return None
            if id(caller.f_code) in self._bodies:
                found.append(caller)
            caller = caller.f_back
        return found

    def _enter(self, code: CodeType, namespace: dict[str, Any], strict: bool) -> None:
        body = _Body(strict, defaultdict(list))
        self._bodies[id(code)] = code, body
        self.flows.stacks.setdefault(code, None)
        for access in accesses_in(code):
            trail = Trail(access.name, Use(access, code), strict=strict)
            if access.root is Root.GLOBAL:
                self._from_global(namespace, access, trail)
            elif access.root is Root.IMPORT:
                self._from_import(namespace, access, trail._replace(strict=False))
            elif access.root in (Root.RESULT, Root.UNKNOWN):
                self.explorer.loosen(access.steps, trail)
                if access.root is Root.RESULT:
                    self.flows.results[code, access.start].append(access)
            elif access.name != "__class__":
                body.by_variable[access.name].append(access)

    def _from_global(self, namespace: dict[str, Any], access: Access, trail: Trail) -> None:
        steps = access.steps
        if access.name:
            self.explorer.step(checks.Entry, namespace, access.name, steps, trail)
            if access.name not in namespace:
                self._from_builtins(access, trail._replace(strict=False))
        elif steps and steps[0].key is not ANY and steps[0].key not in ("items", "values", "keys"):
            self.explorer.reach(namespace, steps, trail._replace(label="globals()", strict=False))
        else:
            self.explorer.refuse(
                namespace,
                trail,
                "reads globals() by a computed name, which cannot be checked. Keep those values "
                "in a dict of their own.",
            )

    def _from_builtins(self, access: Access, trail: Trail) -> None:
        found = vars(builtins).get(access.name)
        if type(found) in (type, BuiltinFunctionType) and package_of(found) in _PYTHONS_OWN:
            if access.name in ("getattr", "__import__"):
                self.explorer.reach(found, access.steps, trail)
        elif access.name in vars(builtins):  # as `builtins.DEBUG = True` leaves
            self.explorer.step(checks.Entry, vars(builtins), access.name, access.steps, trail)

    def _from_import(self, namespace: dict[str, Any], access: Access, trail: Trail) -> None:
        package = namespace.get("__package__")
        if package or not access.name.startswith("."):
            name = importlib.util.resolve_name(access.name, package)
            self._unimported.append((name, access, trail))
            self.follow_imports()

    def follow_imports(self) -> None:
        """Go on from the modules that functions import, as far as they have been imported."""
        waiting, self._unimported = self._unimported, []
        for name, access, trail in waiting:
            if name == "numpy.random":
                importlib.import_module(name)  # so that its stream is seen before the first draw
            if name in sys.modules:
                self.explorer.reach(sys.modules[name], access.steps, trail)
            else:
                self._unimported.append((name, access, trail))

    def _bind(self, code: CodeType, values: Mapping[str, Any] | None) -> None:
        """Follow the paths from one call's variables, or without `values` from any call's."""
        body, explorer = self._bodies[id(code)][1], self.explorer
        closures = self._closures(code, values)
        for name, accesses in body.by_variable.items():
            cells: list[Any] = [cells[name] for cells in closures if name in cells]
            value = None if values is None else values.get(name)
            if type(value) not in ATOMS and id(value) in explorer.known:
                self.flows.received[id(value)].add(code)
            else:
                value = None
            for start in cells or [value]:
                if self._is_new(code, name, id(start)):
                    for access in accesses:
                        trail = Trail(name, Use(access, code), strict=body.strict)
                        if cells:
                            explorer.step(checks.Cell, start, None, access.steps, trail)
                        elif start is None:
                            explorer.loosen(access.steps, trail)
                        else:
                            explorer.reach(start, access.steps, explorer.resumed(start, trail))

    def _is_new(self, code: CodeType, *key: Any) -> bool:
        count = len(self._done)
        self._done.add((id(code), *key))
        return len(self._done) > count

    def _closures(self, code: CodeType, values: Mapping[str, Any] | None) -> list[Cells]:
        """The cells, older than the trace, that a call may have."""
        functions = self.explorer.functions[id(code)]
        hidden = set(code.co_freevars) - {"__class__"} and id(code) not in self._inherited
        if hidden and not functions and self._is_new(code, gc):
            # A frame does not give its function, and no path has led to this one.
            functions += [f for f in gc.get_referrers(code) if type(f) is FunctionType]
        found = [cells for cells in self._inherited.get(id(code), ()) if _fit(cells, values)]
        for function in list(functions):
            cells = dict(zip(code.co_freevars, function.__closure__ or ()))
            if _fit(cells, values):
                found.append(cells)
                if self._is_new(code, id(function)):
                    self._guard_function(function)
        for cells in found or [{}]:
            if self._is_new(code, *map(id, cells.values()), "nested"):
                for inner in code.co_consts:
                    if type(inner) is CodeType:
                        shared = {n: cells[n] for n in inner.co_freevars if n in cells}
                        self._inherited.setdefault(id(inner), []).append(shared)
        return found

    def _guard_function(self, function: FunctionType) -> None:
        explorer, name = self.explorer, function.__name__
        trail = Trail(f"the code of {name}", strict=False)
        explorer.guard(checks.FunctionPart, function, "__code__", trail)
        trail = trail._replace(label=f"a default of {name}")
        if function.__defaults__:
            explorer.guard(checks.FunctionPart, function, "__defaults__", trail)
        if function.__kwdefaults__:
            explorer.guard(checks.FunctionPart, function, "__kwdefaults__", trail)
        for value in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            explorer.know(value)
        for owner, member in explorer.members[id(function)]:
            trail = trail._replace(label=f"{owner.__name__}.{member}")
            explorer.guard(checks.ClassAttribute, owner, member, trail)

    def assume_all_ran(self) -> None:
        """Where calls could not be recorded, take every function that a path has reached."""
        explorer, count = self.explorer, -1
        while count != (count := len(explorer.known) + len(self._bodies)):
            explorer.escape_all()
            for function in [*chain.from_iterable(explorer.functions.values())]:
                members = [name for _, name in explorer.members[id(function)]]
                implicit = any(name.startswith("__") or name == "forward" for name in members)
                reached = implicit or id(function) in explorer.known
                if reached and self.authors.is_users(function.__globals__):
                    strict = _is_called_by_name(function.__code__)
                    self._assume_ran(function.__code__, function.__globals__, strict)
            explorer.explore()

    def _assume_ran(self, code: CodeType, namespace: dict[str, Any], strict: bool) -> None:
        if id(code) not in self._bodies:
            self._enter(code, namespace, strict)
        self._bind(code, None)
        self.flows.callers[code].add(None)
        for inner in code.co_consts:
            if type(inner) is CodeType:
                self._assume_ran(inner, namespace, strict)


def _is_called_by_name(code: CodeType) -> bool:
    """Whether it is no constructor or special method, other than those of a callable or a list."""
    name = code.co_name
    return not name.startswith("__") or name in ("__call__", "__getitem__", "__iter__")


def _fit(cells: Cells, values: Mapping[str, Any] | None) -> bool:
    return values is None or all(
        contents_of(cell) is values.get(name, MISSING) for name, cell in cells.items()
    )
