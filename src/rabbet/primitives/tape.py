"""Reverse-mode differentiation of values, eagerly or inside a trace alike."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from rabbet.base.dtypes import INEXACT
from rabbet.base.errors import TraceError
from rabbet.graph.builder import Source, level, thread, user_line
from rabbet.graph.nodes import Application, Primitive
from rabbet.graph.values import Value
from rabbet.primitives.barrier import barrier
from rabbet.primitives.cotangents import READS, Cotangents, Part
from rabbet.primitives.shapes import full_like, identity, stop_gradient

Backward = Callable[[Sequence[Value | None]], list[Value | None]]

# Whether gradient rules are building a graph that is wanted only for its transpose. Such a graph
# is given only zeros, so a rule need not be able to compute its cotangents.
only_transposed: ContextVar[bool] = ContextVar("only_transposed", default=False)


@contextmanager
def transposing(only: bool) -> Iterator[None]:
    token = only_transposed.set(only)
    try:
        yield
    finally:
        only_transposed.reset(token)


class Tape:
    """The applications that depend on `sources`, in the order that they ran."""

    def __init__(self, sources: Iterable[Value | None]) -> None:
        self.sources = list(sources)
        self.tracked = {x for x in self.sources if x is not None and x.dtype in INEXACT}
        self.entries: list[tuple[Primitive, Application, Source | None]] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Record what is applied at this level. A tape watches once."""
        with level(thread.trace, (*thread.tapes, self)):
            yield
        self.tracked = set()

    def record(
        self,
        primitive: Primitive,
        inputs: tuple[Value, ...],
        params: dict[str, Any],
        outputs: tuple[Value, ...],
    ) -> None:
        tracked = self.tracked
        if tracked.isdisjoint(inputs) or primitive is stop_gradient:
            return
        if primitive is barrier:
            # Pair by pair, so that a constant beside a tracked value stays a constant.
            for before, after in zip(inputs, outputs):
                self.record(identity, (before,), {}, (after,))
        elif results := [value for value in outputs if value.dtype in INEXACT]:
            step = Application(
                inputs, outputs, params, tuple([value in tracked for value in inputs])
            )
            node = getattr(outputs[0], "node", None)
            self.entries.append((primitive, step, node.source if node else user_line()))
            tracked.update(results)

    def backward(
        self, outputs: Sequence[Value], cotangents: Sequence[Value | None], keep: bool = False
    ) -> list[Value | None]:
        """Each source's cotangent, or None for zero. Without `keep`, this uses the tape up."""
        totals, caller = Cotangents(), thread.source
        entries = list(self.entries) if keep else self.entries
        try:
            for output, cotangent in zip(outputs, cotangents, strict=True):
                if cotangent is not None and output.dtype in INEXACT:
                    totals.add(output, cotangent)
            while entries:
                self._reverse(totals, *entries.pop())
            found = {
                x: self._total(totals, x) for x in dict.fromkeys(self.sources) if x is not None
            }
        finally:
            thread.source = caller
        return [None if source is None else found[source] for source in self.sources]

    def _reverse(
        self, totals: Cotangents, primitive: Primitive, step: Application, source: Source | None
    ) -> None:
        cotangents = [totals.pop(value) for value in step.outputs]
        if not any(cotangents):
            return
        thread.source = backward = source and Source(source.file, source.line, True)
        inputs, step = step.inputs, self._saved(step)
        if primitive in READS and cotangents[0]:
            part = Part(READS[primitive], cotangents[0], step.inputs[1:], step.params, backward)
            totals.add_part(inputs[0], part)
            return
        if primitive.gradient is None:
            raise TraceError(
                f"{primitive}{f' (at {source})' if source else ''} has no gradient. Pass its "
                "operands through rb.stop_gradient, or give it one with rb.custom_vjp."
            )
        results = primitive.gradient(step, *cotangents)
        for value, needed, result in zip(inputs, step.needs, results, strict=True):
            if needed and result is not None:
                totals.add(value, result)

    def _total(self, totals: Cotangents, source: Value) -> Value | None:
        return totals.pop(source)

    def _saved(self, step: Application) -> Application:
        """An application as its gradient rule is to see it."""
        return step


def alias(value: Value) -> Value:
    """The same elements and type as a value that tapes tell apart from this one."""
    return identity(value, weak=True) if value.type.weak else identity(value)


def or_zeros(cotangent: Value | None, value: Value) -> Value:
    return full_like(value, 0) if cotangent is None else cotangent


def pullback(
    function: Callable[..., Iterable[Value]],
    values: Sequence[Value],
    needs: Sequence[bool] | None = None,
) -> tuple[list[Value], Backward]:
    """`function(*values)`, and a function, to call once, from its cotangents to the values'.

    None stands for zero. It is also what integers get, and the values that `needs` leaves out.
    """
    sources = [
        alias(value) if needed and value.dtype in INEXACT else None
        for value, needed in zip(values, needs or [True] * len(values), strict=True)
    ]
    tape = Tape(sources)
    with tape.watching():
        outputs = list(function(*[source or value for source, value in zip(sources, values)]))
    return outputs, lambda cotangents: tape.backward(outputs, cotangents)
