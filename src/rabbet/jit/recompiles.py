"""Noticing that a function compiles again and again, and saying what to do about it."""

import warnings
from collections import Counter
from typing import Any

from rabbet.base.errors import RabbetWarning
from rabbet.graph.builder import user_line
from rabbet.jit.operands import Slot
from rabbet.jit.signature import Arguments, Identity, Signature

PATIENCE = 5  # recompilations for one reason, before the warning


class Recompiles:
    def __init__(self, name: str) -> None:
        self.name, self.warned = name, False
        self.counts: Counter[str] = Counter()
        self.last: Signature | None = None
        self.varying: dict[int, set[int]] = {}  # for each leaf, the axes whose sizes have changed

    def note(self, signature: Signature, arguments: Arguments, objection: str | None) -> str:
        """Count a trace against each thing that changed, and give the first of them."""
        last, self.last = self.last, signature
        if last is None:
            return "its first call"
        causes = self._causes(last, signature, arguments, objection)
        if not self.warned:
            self.counts.update(causes.keys())
            if often := [cause for cause in causes if self.counts[cause] >= PATIENCE]:
                self.warned = True
                self._warn(often[0], causes[often[0]])
        return f"{next(iter(causes), 'a setting')} changed"

    def _warn(self, cause: str, remedy: str) -> None:
        file, line, _ = user_line() or ("<unknown>", 0, False)
        warnings.warn_explicit(
            f"{self.name} has been recompiled {PATIENCE} times because {cause} changed. {remedy}",
            RabbetWarning,
            file,
            line,
        )

    def _causes(
        self, last: Signature, new: Signature, arguments: Arguments, objection: str | None
    ) -> dict[str, str]:
        if objection is not None:
            return {
                objection: "Pass it as an argument, or keep it in one array and write to that, "
                "as in `value[...] = new`."
            }
        if last.structure != new.structure:
            self.varying = {}
            return {
                "the structure of its arguments": "Stack a list whose length varies into one "
                "array, and keep a dict's keys in one order."
            }
        changed = [n for n, (a, b) in enumerate(zip(last.leaves, new.leaves)) if a != b]
        resized = [n for n in changed if _resized(last.leaves[n], new.leaves[n])]
        for n in resized:
            pairs = enumerate(zip(last.leaves[n].shape, new.leaves[n].shape))
            self.varying.setdefault(n, set()).update(axis for axis, (a, b) in pairs if a != b)
        causes = {}
        if arguments.parameters() and (last.odd_keys, last.parameters) != (
            new.odd_keys,
            new.parameters,
        ):
            causes["a Parameter among its arguments"] = (
                "Each Parameter gets a program of its own: reuse it and write into it, or pass "
                "its .copy(), which is a plain array."
            )
        for n in changed[:16]:
            path, key = arguments.path(n), new.leaves[n]
            if n in resized:
                causes[f"the shape of the argument {path}"] = (
                    f"Compile it once for every size: {self._call_with_specs(new, arguments)}"
                )
            elif isinstance(key, Identity):
                causes[f"the argument {path}"] = (
                    "Each such object gets a program of its own: reuse one, and change its arrays "
                    "in place."
                )
            elif not isinstance(key, Slot) and not isinstance(arguments.leaves[n], str | bytes):
                causes[f"the static argument {path}"] = (
                    f"To make it a run-time value, pass rb.asarray({path})."
                )
            elif not isinstance(key, Slot):
                causes[f"the static argument {path}"] = "Keep text out of the jitted function."
        return causes

    def _call_with_specs(self, signature: Signature, arguments: Arguments) -> str:
        names: dict[Any, str] = {}
        texts = []
        for n, key in enumerate(signature.leaves):
            if not isinstance(key, Slot) or key.weak:
                leaf = arguments.leaves[n]
                texts.append(repr(leaf) if type(leaf) in (int, float, bool, str) else "...")
                continue
            shape = list(key.shape)
            for axis in sorted(self.varying.get(n, ())):
                if axis < len(shape):
                    fresh = "nmkl"[len(names)] if len(names) < 4 else f"n{len(names)}"
                    shape[axis] = names.setdefault(shape[axis], fresh)  # type: ignore[call-overload]
            texts.append(f"rb.Spec({tuple(shape)}, rb.{key.dtype})".replace("'", '"'))
        return f"{self.name}.compile({arguments.written_with(texts)})"


def _resized(old: Any, new: Any) -> bool:
    if not (isinstance(old, Slot) and isinstance(new, Slot)):
        return False
    return len(old.shape) == len(new.shape) and old.shape != new.shape
