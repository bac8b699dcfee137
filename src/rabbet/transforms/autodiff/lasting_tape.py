"""A tape that outlives its forward pass, as that of `vjp` does."""

from collections.abc import Iterable

from rabbet.arrays.handle import Handle, read
from rabbet.graph.builder import thread
from rabbet.graph.nodes import Application
from rabbet.graph.values import Const, Value
from rabbet.primitives.tape import Tape


class LastingTape(Tape):
    """Its backward pass may be traced, though its forward pass was eager."""

    def __init__(self, sources: Iterable[Value | None]) -> None:
        super().__init__(sources)
        self._is_eager = thread.trace is None
        self._handles: dict[Value, Handle] = {}

    def _saved(self, step: Application) -> Application:
        if not self._is_eager or thread.trace is None:
            return step
        return step._replace(inputs=self._here(step.inputs), outputs=self._here(step.outputs))

    def _here(self, values: tuple[Value, ...]) -> tuple[Value, ...]:
        """Saved values in a later trace, which captures them: as constants, they would be copied
        into its graph and hidden from any tape outside it.
        """
        for value in values:
            if isinstance(value, Const) and value not in self._handles:
                self._handles[value] = Handle()
                self._handles[value]._value = value
        return tuple([read(self._handles[x]) if x in self._handles else x for x in values])
