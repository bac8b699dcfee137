"""Reverse-mode differentiation of values, eagerly or inside a trace alike."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rabbet.arrays.handle import Handle, read
from rabbet.base.dtypes import INEXACT
from rabbet.base.errors import TraceError
from rabbet.graph.builder import Source, level, thread, user_line
from rabbet.graph.nodes import Application, Primitive
from rabbet.graph.values import Const, Value
from rabbet.primitives.barrier import barrier
from rabbet.primitives.shapes import full_like, identity, stop_gradient
from rabbet.transforms.autodiff.cotangents import READS, Cotangents, Part

Backward = Callable[[Sequence[Value | None]], list[Value | None]]


class Tape:
    """The applications that depend on `sources`, in the order that they ran."""

    def __init__(self, sources: Iterable[Value | None]) -> None:
        self.sources = list(sources)
        self.tracked = {x for x in self.sources if x is not None and x.dtype in INEXACT}
        self.entries: list[tuple[Primitive, Application, Source | None]] = []
        self._trace = thread.trace
        self._handles: dict[Value, Handle] = {}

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
            found = {x: totals.pop(x) for x in dict.fromkeys(self.sources) if x is not None}
        finally:
            thread.source = caller
        return [None if source is None else found[source] for source in self.sources]

    def _reverse(
        self, totals: Cotangents, primitive: Primitive, step: Application, source: Source | None
    ) -> None:
        cotangents = [totals.pop(value) for value in step.outputs]
        if not any(cotangents):
            return
        if primitive.gradient is None:
            raise TraceError(
                f"{primitive}{f' (at {source})' if source else ''} has no gradient. Pass its "
                "operands through rb.stop_gradient, or give it one with rb.custom_vjp."
            )
        thread.source = source = source and Source(source.file, source.line, True)
        inputs = step.inputs
        if self._trace is None and thread.trace is not None:
            step = step._replace(inputs=self._here(inputs), outputs=self._here(step.outputs))
        if primitive in READS and cotangents[0]:
            part = Part(primitive, cotangents[0], step.inputs[1:], step.params, source)
            totals.add_part(inputs[0], part)
            return
        results = primitive.gradient(step, *cotangents)
        for value, needed, result in zip(inputs, step.needs, results, strict=True):
            if needed and result is not None:
                totals.add(value, result)

    def _here(self, values: tuple[Value, ...]) -> tuple[Value, ...]:
        """Saved values in a later trace, which captures them: as constants, they would be copied
        into its graph and hidden from any tape outside it.
        """
        for value in values:
            if isinstance(value, Const) and value not in self._handles:
                self._handles[value] = Handle()
                self._handles[value]._value = value
        return tuple([read(self._handles[x]) if x in self._handles else x for x in values])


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
