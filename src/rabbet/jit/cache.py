"""One jitted function's plans: finding one, making one, and letting old ones go."""

import itertools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from rabbet.base.settings import config, report
from rabbet.jit.callpath import Path
from rabbet.jit.guards.frozen import Frozen, is_provisional
from rabbet.jit.locks import ForkSafeLock
from rabbet.jit.recompiles import Recompiles
from rabbet.jit.signature import Arguments, Identity, Signature
from rabbet.jit.specialization import Specialization
from rabbet.jit.staging import Staged, stage

MOST_PLANS = 128
MOST_VARIANTS = 8  # of one signature; they differ in captured Python values
MOST_RECENT = 4


class CacheInfo(NamedTuple):
    """How many calls reused a program, how many traced one, and how many programs are kept."""

    hits: int
    misses: int
    maxsize: int
    currsize: int


class Recent:
    """The call paths that a callable tries before it looks its arguments up."""

    __slots__ = ("__weakref__", "paths")

    def __init__(self, cache: "Cache") -> None:
        self.paths: tuple[Path, ...] = ()
        cache.recents.add(self)

    def add(self, path: Path) -> None:
        self.paths = (path, *[old for old in self.paths if old is not path])[:MOST_RECENT]


class Cache:
    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self.name = function, name
        self.hits = self.misses = 0
        self.recents: weakref.WeakSet[Recent] = weakref.WeakSet()
        self._plans: dict[Signature, list[Specialization]] = {}
        self._gate, self._clock, self._recompiles = (
            ForkSafeLock(),
            itertools.count(1),
            Recompiles(name),
        )
        self._frozen = Frozen(name)

    def info(self) -> CacheInfo:
        return CacheInfo(self.hits, self.misses, MOST_PLANS, len(self._all()))

    def clear(self) -> None:
        with self._gate.lock:
            self._drop(self._all())
            self.hits = self.misses = 0
            self._frozen.forget()

    def plan(self, arguments: Arguments, keys: list[Any] | None = None) -> Specialization:
        """The plan for a call. Arrays that must be known by identity become static in it."""
        with self._gate.lock:
            misses, keys = self.misses, list(keys or arguments.keys())
            while True:
                plan = self._find(arguments, keys)
                if not (entangled := plan.staged.entangled(arguments)):
                    break
                arguments.make_static(entangled)
                for n in entangled:
                    keys[n] = Identity(arguments.leaves[n])
            if config.debug and self.misses == misses:
                plan = self._traced_again(plan, arguments, keys)
            self.hits += self.misses == misses
            plan.used = next(self._clock)
            return plan

    def ran(self, plan: Specialization) -> None:
        """Drop a plan that was right for one call only, as one that made state is."""
        if is_provisional(plan.staged):
            with self._gate.lock:
                self._drop([plan])

    def _traced_again(
        self, plan: Specialization, arguments: Arguments, keys: list[Any]
    ) -> Specialization:
        """For `config.debug`: the plan, or a new one if the function now does something else."""
        if is_provisional(plan.staged) or self._frozen.left_arrays:
            return plan
        staged = stage(self.function, arguments, keys, self.name)
        if self._frozen.agree(plan.staged, staged):
            return plan
        self._drop([plan])
        return self._add(staged, _signature(arguments, keys))

    def _find(self, arguments: Arguments, keys: list[Any]) -> Specialization:
        signature, objection = _signature(arguments, keys), None
        variants = self._plans.get(signature, [])
        if signature.parameters:
            variants = variants + self._plans.get(signature.anonymous(), [])
        for plan in variants:
            if (objection := plan.objection(arguments)) is None:
                return plan
        staged = stage(self.function, arguments, keys, self.name)
        if self._frozen.is_unsettled(signature):
            cause = "its last call changed what it reads"
        else:
            cause = self._recompiles.note(signature, arguments, objection)
        report(2, f"traced {self.name}: {cause}")
        return self._add(staged, signature)

    def _add(self, staged: Staged, signature: Signature) -> Specialization:
        self.misses += 1
        self._frozen.review(staged, signature)
        signature = signature.anonymous() if staged.anonymous else signature
        plan = Specialization(staged, signature, self.name)
        self._keep(plan, self._plans.get(signature, []))
        return plan

    def _keep(self, plan: Specialization, variants: list[Specialization]) -> None:
        for plans, most in ((variants, MOST_VARIANTS), (self._all(), MOST_PLANS)):
            if len(plans) >= most:
                self._drop([min(plans, key=lambda old: old.used)])
        if plan.signature not in self._plans:
            _when_objects_die(plan.signature, weakref.ref(self))
        self._plans.setdefault(plan.signature, []).append(plan)

    def _all(self) -> list[Specialization]:
        return [plan for plans in list(self._plans.values()) for plan in plans]

    def _drop(self, plans: list[Specialization]) -> None:
        for plan in plans:
            variants = self._plans.get(plan.signature, [])
            variants[:] = [other for other in variants if other is not plan]
            if not variants:
                self._plans.pop(plan.signature, None)
        for recent in list(self.recents):
            recent.paths = ()

    def forget(self, dead: int) -> None:
        """Drop the plans for an argument that has died. The collector may call this anywhere."""
        for signature in list(self._plans):
            if any(key.id == dead for key in signature.objects()):
                self._plans.pop(signature, None)
        self._drop([])


def _signature(arguments: Arguments, keys: list[Any]) -> Signature:
    return Signature(
        arguments.structure,
        arguments.odd_keys(),
        tuple(keys),
        arguments.donated,
        config._for_programs,
        tuple(map(Identity, arguments.parameters().values())),
    )


def _when_objects_die(signature: Signature, cache: "weakref.ref[Cache]") -> None:
    def forget(dead: int) -> None:
        if (alive := cache()) is not None:
            alive.forget(dead)

    for key in signature.objects():
        key.on_death(forget)
