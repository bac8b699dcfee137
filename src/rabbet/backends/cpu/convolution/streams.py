"""Fetching the images that a task will soon copy, while it is busy with arithmetic."""

from typing import NamedTuple

from rabbet.base.sizes import Dim, ceil_div
from rabbet.kernels.builder import Builder
from rabbet.kernels.ir import Reg

LINE = 64  # bytes


class Streams(NamedTuple):
    """Runs of memory: where each starts, and its bytes. They may reach past their arrays."""

    runs: tuple[tuple[Reg, int], ...]

    def part(self, k: Builder, first: Dim, total: int, count: int = 1) -> "Streams":
        """Of `total` equal parts of each run, `count` from the `first`."""
        parts = [(start, ceil_div(nbytes, total)) for start, nbytes in self.runs]
        return Streams(tuple((k.offset(start, first * n), count * n) for start, n in parts))

    def fetch(self, k: Builder) -> None:
        for start, nbytes in self.runs:
            with k.loop(nbytes, step=LINE) as done:
                k.emit("prefetch", (start, k.index(done)), None, 2)
