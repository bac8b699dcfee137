"""What a generator of CPU code works with: a job, and the kernels that it runs in turn.

`docs/contributing.md` shows how a primitive gets kernels of its own.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np

from rabbet.backends.cpu.target import Target
from rabbet.base import machine
from rabbet.base.dtypes import DType, int64
from rabbet.base.sizes import LARGE_SIZE, Dim, at_most, estimate, product, unravel
from rabbet.graph.nodes import Node, Primitive
from rabbet.graph.values import Literal, Type
from rabbet.kernels.builder import Builder
from rabbet.kernels.ir import Op, Reg
from rabbet.schedule.arena import aligned
from rabbet.schedule.buffers import Storage, StridedView
from rabbet.schedule.kinds import Layout

_MOST_UNROLLED = 8  # vectors


class Kernel(Builder):
    """A function that is run once for each task, on any thread, in any order.

    Its storages and unbound names arrive as `arguments`, so kernels that differ only in those are
    compiled once.
    """

    def __init__(self, name: str, target: Target) -> None:
        super().__init__(name, frozenset({target.name}))
        self.target = target
        self.table, self.task, self.memory, self.frame = (
            self.parameter(dtype) for dtype in (None, int64, None, None)
        )
        self.arguments: dict[Storage | str, Reg] = {}
        self.count: Dim = 1
        self.scratch_bytes: Dim = 0

    def _argument(self, key: Storage | str, dtype: DType | None) -> Reg:
        if key not in self.arguments:
            reg, operands = Reg(self, dtype, 1, self.entry), (self.table, self.literal(0, int64))
            self.entry.statements.insert(0, Op("load", reg, operands, len(self.arguments)))
            self.arguments[key] = reg
        return self.arguments[key]

    def resolve(self, name: str) -> Reg:
        return self.names[name] if name in self.names else self._argument(name, int64)

    def pointer(self, storage: Storage) -> Reg:
        return self._argument(storage, None)

    def at(self, view: StridedView, *index: Dim) -> Reg:
        """A pointer to a view's first element, or to the one at `index` along its first axes."""
        return self.offset(self.pointer(view.storage), view.address(index) * view.dtype.itemsize)

    def constants(self, numbers: Any, first: Dim = 0) -> Reg:
        """A pointer into a constant list of int64 numbers."""
        data = np.asarray(numbers, int64).ravel()
        return self.at(Storage(Type(int64, data.shape), "constant", Literal(data)).whole(), first)

    def from_table(self, *numbers: Dim) -> list[Dim]:
        """Fixed sizes as data, so that kernels which differ only in those are compiled once."""
        table = self.constants(numbers)
        return [self.name(self.load(table, n, int64, fixed=True)) for n in range(len(numbers))]

    def tasks(self, count: Dim) -> Dim:
        """Ask for this many tasks, and get this one's number. Each thread starts with an equal
        run of consecutive tasks, and then steals work from the others.
        """
        self.count = count
        return 0 if count == 1 else self.name(self.task, count - 1)

    @contextmanager
    def each_task(self, counts: Sequence[Dim], shared: bool) -> Iterator[list[Dim]]:
        """Each index of a grid, as a task if the work is `shared`, or else all in one task."""
        total = product(counts)
        with nullcontext(self.tasks(total)) if shared else self.loop(total) as task:
            yield digits(self, task, counts)

    @contextmanager
    def each_in_runs(self, counts: Sequence[Dim], threads: int, each: int) -> Iterator[list[Dim]]:
        """Each index of a grid, of which a task takes a run. A thread has at most `each` tasks."""
        total = product(counts)
        tasks = max(1, min(threads * each, estimate(total, LARGE_SIZE))) if threads > 1 else 1
        task = self.tasks(tasks)
        first = task * total // tasks
        with self.loop((task + 1) * total // tasks - first) as done:
            yield digits(self, first + done, counts)

    def scratch(self, nbytes: Dim) -> Reg:
        """Aligned memory that the task has to itself. Its size cannot depend on the task."""
        start, self.scratch_bytes = self.scratch_bytes, self.scratch_bytes + aligned(nbytes)
        return self.offset(self.memory, start)


class Job:
    """One step's kernels. All tasks of one end before the next begins.

    `threads` is how many may share the work: one, within a block of rows that has its own thread.
    """

    def __init__(self, target: Target, threads: int, base: Storage, start: Dim) -> None:
        self.target, self.threads = target, threads
        self.kernels: list[Kernel] = []
        self.flops: Dim = 0
        self.base, self.end = base, start

    def kernel(self, name: str, flops: Dim = 0) -> Kernel:
        self.flops = self.flops + flops
        self.kernels.append(Kernel(name, self.target))
        return self.kernels[-1]

    def shared(self, dtype: DType, *shape: Dim) -> StridedView:
        """Aligned memory through which the job's kernels pass values."""
        storage = Storage(Type(dtype, shape), "temporary", base=self.base, offset=self.end)
        self.end = self.end + aligned(storage.type.nbytes)
        return storage.whole()

    def threads_for(self, cycles: float) -> int:
        """How many threads pay for themselves on this much work."""
        useful = min(cycles * 2 / machine.WORTH_SHARING, (cycles / machine.EACH_THREAD) ** 0.5)
        return max(1, min(self.threads, int(useful) // 2 * 2))


class Generator(NamedTuple):
    generate: Callable[..., None]  # of a Job, and a Call or, with an epilogue, a Product
    operands: Layout
    takes: Callable[[Node], bool]  # the host runs any other node through its reference
    epilogue: bool


GENERATORS: dict[Primitive, Generator] = {}


def generator(
    primitive: Primitive,
    operands: Layout = "dense",
    takes: Callable[[Node], bool] = lambda _: True,
    epilogue: bool = False,
) -> Callable[[Any], Any]:
    """Register the function that makes a primitive's kernels.

    Its results are dense, or with `epilogue` it hands them to one (`gemm/epilogue.py`).
    """

    def register(generate: Any) -> Any:
        GENERATORS[primitive] = Generator(generate, operands, takes, epilogue)
        return generate

    return register


def digits(builder: Builder, number: Dim, counts: Sequence[Dim]) -> list[Any]:
    """`unravel`, with a name for each part, so that the addresses made from it stay simple."""
    index = zip(unravel(number, counts), counts)
    return [0 if n == 1 else builder.name(builder.index(i), n - 1) for i, n in index]


def runs(
    builder: Builder, start: Dim, count: Dim, lanes: int, once: bool = False
) -> Iterator[tuple[Dim, Reg | None]]:
    """Cover `count` positions from `start`: gives each vector's first position, and its mask.

    The caller's body is emitted for whole vectors and again for a tail, or with `once` a single
    time, always masked unless no tail is possible.
    """
    tail = count % lanes
    if tail != 0 and (once or at_most(count, lanes)):
        with builder.loop(count, step=lanes) as done:
            yield start + done, builder.first_lanes(count - done, lanes)
        return
    if count - tail != 0:
        with builder.loop(count - tail, step=lanes) as done:
            yield start + done, None
    if isinstance(tail, int):
        if tail:
            yield start + count - tail, builder.first_lanes(tail, lanes)
    else:
        with builder.when(builder.index(tail) > 0):
            yield start + (count - tail), builder.first_lanes(tail, lanes)


def unrolled(builder: Builder, count: Dim, lanes: int) -> Iterator[Dim]:
    """Each vector's first position, with no masks: in a loop, unless there are few."""
    if isinstance(count, int) and count <= _MOST_UNROLLED * lanes:
        yield from range(0, count, lanes)
    else:
        with builder.loop(count, step=lanes) as done:
            yield done


def lanes_for(size: Dim, most: int) -> int:
    """The narrowest vector, of at least four lanes, that holds an axis; or else the widest."""
    lanes = min(most, 4)
    while lanes < most and not at_most(size, lanes):
        lanes *= 2
    return lanes
