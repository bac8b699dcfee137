"""The part of a larger batch that this process is working on, for what must act on the whole."""

import contextvars
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from rabbet.graph.builder import thread
from rabbet.graph.values import Value


class Rows(NamedTuple):
    first: int
    length: int
    # From what a mean over these rows would divide by, to their even part of the whole batch's.
    pooled: Callable[[Value], Value] | None
    trace: Any

    def transforms(self) -> set[str]:
        """The kinds of trace that have begun since the shard was entered."""
        kinds, trace = set(), thread.trace
        while trace is not None and trace is not self.trace:
            kinds.add(trace.kind)
            trace = trace.parent
        return kinds


shard: contextvars.ContextVar[Rows | None] = contextvars.ContextVar("shard", default=None)


@contextmanager
def rows_from(
    first: int, length: int, pooled: Callable[[Value], Value] | None = None
) -> Iterator[None]:
    """Within `with`, a batch of `length` rows is those from `first` on of a larger one."""
    token = shard.set(Rows(first, length, pooled, thread.trace))
    try:
        yield
    finally:
        shard.reset(token)
