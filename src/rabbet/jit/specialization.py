"""A traced call, compiled, with the conditions under which it may be used again."""

from collections.abc import Callable
from typing import Any

from rabbet.arrays import stateful
from rabbet.base.collector import collector_paused
from rabbet.base.settings import config
from rabbet.jit import callpath, nan_guard
from rabbet.jit.guards.checks import Attributes, Contents, Guard
from rabbet.jit.locks import ForkSafeLock
from rabbet.jit.programs import Shared, compiled
from rabbet.jit.signature import Arguments, Form, Signature, form_of, slot_of
from rabbet.jit.size_limits import after_size_check
from rabbet.jit.staging import Staged, is_slice

config._listeners.append(stateful.note_change)


class Versioned:
    """The settings and guards that need a look only after `stateful.version` has changed."""

    __slots__ = ("guards", "seen", "settings")

    def __init__(self, guards: list[Guard], settings: tuple[Any, ...]) -> None:
        self.guards = [guard for guard in guards if guard.versioned]
        self.settings, self.seen = settings, object()

    def hold(self) -> bool:
        version = stateful.version[0]
        if config._for_programs != self.settings or not all(g.holds() for g in self.guards):
            return False
        self.seen = version
        return True


def _drop_bookkeeping(guards: list[Guard]) -> None:
    """Stop watching the containers that a call's callbacks changed, such as a log."""
    guards[:] = [guard for guard in guards if not isinstance(guard, Contents) or guard.holds()]


class Specialization:
    """One program of a jitted function, and a call path for each way its arguments arrive."""

    def __init__(self, staged: Staged, signature: Signature, name: str) -> None:
        self.staged, self.signature, self.name = staged, signature, name
        self.versioned = Versioned(staged.guards, signature.settings)
        self.used = 0  # when a call last looked it up
        self._shared: Shared | None = None
        self._compiling = ForkSafeLock()
        self._paths: dict[Any, callpath.Path] = {}

    def objection(self, arguments: Arguments) -> str | None:
        """What has changed since the trace, for arguments of this signature, if anything has."""
        staged = self.staged
        for guard in list(staged.guards):
            if not guard.holds():
                part = f".{guard.changed_name()}" if isinstance(guard, Attributes) else ""
                return guard.label + part
        for handle, slot in zip(staged.captured, staged.slots[len(staged.leaves) :]):
            if slot_of(handle) is not slot:
                return f"the type of a captured {slot.type} array"
        for i in staged.writes.values():
            if i < len(staged.leaves):
                leaf = arguments.leaves[staged.leaves[i]]
                if form_of(leaf) is Form.ARRAY and is_slice(leaf) != (i in staged.slices):
                    return arguments.path(staged.leaves[i])
        if places := staged.entangled_places(arguments):
            return f"the other names for {places[0].label}"
        if staged.shared_containers(arguments) != staged.shared:
            return "the other names for a container among the arguments"
        return None

    def shared(self) -> Shared:
        """The program. A plan that only ever runs under eager `grad` does not need it."""
        with self._compiling.lock:
            if self._shared is None:
                staged, graph = self.staged, after_size_check(self.staged.graph)
                self._shared = compiled(
                    graph, staged.reusable(), staged.device, self.name, staged.weights
                )
            return self._shared

    def path(self, arguments: Arguments, taped: bool) -> callpath.Path:
        key = (tuple(arguments.forms), taped, len(self.staged.guards))
        if key not in self._paths:
            self._paths[key] = self._written(arguments, taped)
        return self._paths[key]

    @collector_paused()
    def _written(self, arguments: Arguments, taped: bool) -> callpath.Path:
        writer = callpath.Writer(self.staged, self.signature, arguments.forms)
        writer.check(self.versioned, stateful.version)
        if taped:
            writer.run_taped()
        else:
            writer.run(self.shared(), self._runner())
        if self.staged.graph.ordered and (guards := self.staged.guards):
            writer.add(f"{writer.constant(_drop_bookkeeping)}({writer.constant(guards)})")
        return writer.finish(self.name)

    def _runner(self) -> Callable[..., list[Any]]:
        program = self.shared().program
        return nan_guard.guarded(program, self.staged.graph) if config.nan_guard else program.run
