"""What a generator of device code works with: a job, and the kernels that it queues in turn.

A kernel is a row of blocks, each a row of threads. Nothing uses an atomic operation, so every
result is the same on every run.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from rabbet.base.dtypes import DType, int64
from rabbet.base.sizes import Dim, at_most, ceil_div, estimate, named
from rabbet.graph.values import Type
from rabbet.kernels import scalars
from rabbet.kernels.builder import Builder
from rabbet.kernels.evaluate import Evaluator
from rabbet.kernels.ir import Reg
from rabbet.passes.places import Place, Storage

BUSY = 1 << 16  # about as many threads as a large GPU runs at once
_MOST_PARAMETERS = 112  # OpenCL promises room for 128, and named sizes may need the rest
_ALIGNMENT = 256


def guess(size: Dim) -> int:
    """The size that a schedule is chosen for. Every schedule is right for any size."""
    return estimate(size, 256)


def power_of_two(size: Dim, most: int) -> int:
    """The least that holds `size`, or else `most`."""
    return min(most, 1 << max(guess(size) - 1, 0).bit_length())


def both(*masks: Reg | None) -> Reg | None:
    """None stands for a condition that always holds."""
    result = None
    for mask in masks:
        result = mask if result is None else result if mask is None else result & mask
    return result


class Kernel(Builder):
    """Its storages and unbound names arrive as `arguments`, so kernels that differ only in those
    are compiled once.
    """

    def __init__(self, job: "Job", name: str, blocks: Dim, threads: int) -> None:
        super().__init__(name)
        self.job, self.blocks, self.threads = job, blocks, threads
        self.shared_bytes = 0
        self.arguments: list[Storage | Dim] = []
        self.stand_ins: dict[Storage, Storage] = {}  # copies of what it has no parameter left for
        self._parameters: dict[Any, Reg] = {}
        self.number, self.thread = self._special("block", blocks), self._special("thread", threads)
        # A mask, since PoCL miscompiles a kernel that may return before it reaches a barrier.
        self._healthy = None if job.status is None else self.read(job.status, (0,)).eq(0)

    def _special(self, what: str, count: Dim) -> Dim:
        return 0 if count == 1 else self.name(self.pure("special", (), (int64, 1), what), count - 1)

    def _argument(self, key: Any, value: Storage | Dim) -> Reg:
        if key not in self._parameters:
            self._parameters[key] = self.parameter(None if isinstance(value, Storage) else int64)
            self.arguments.append(value)
        return self._parameters[key]

    def resolve(self, name: str) -> Reg:
        return self.names[name] if name in self.names else self._argument(name, named(name))

    def pointer(self, storage: Storage) -> Reg:
        root, offset = storage.located()
        full = len(self.arguments) >= _MOST_PARAMETERS
        if full and root is not self.job.arena and root not in self._parameters:
            if root not in self.stand_ins:
                self.stand_ins[root] = self.job.scratch(root.type.dtype, *root.type.shape).storage
            storage = self.stand_ins[root]
            root, offset = storage.located()
        base, key = self._argument(root, root), (storage, "offset")
        if storage is root or (full and key not in self._parameters):
            return self.offset(base, offset)
        return self.offset(base, self._argument(key, offset))

    def read(self, place: Place, index: Sequence[Dim], mask: Reg | None = None) -> Reg:
        """An element, or zero where the mask is false."""
        pointer, stored = self.pointer(place.storage), scalars.stored_as(place.dtype)
        bits = self.load(pointer, place.address(index), stored, 1, mask)
        return scalars.after_load(bits, place.dtype)

    def write(self, place: Place, index: Sequence[Dim], value: Reg) -> None:
        bits = scalars.before_store(value, place.dtype)
        self.store(self.pointer(place.storage), place.address(index), bits)

    def at(self, position: Mapping[str, Dim]) -> Evaluator:
        """The step's expressions at a point of its axes."""
        return Evaluator(self, self.pointer, self.job.written, position)

    def within(self, index: Sequence[Dim], shape: Sequence[Dim]) -> Reg | None:
        """The mask that tells whether an index is inside a shape."""
        tests = [self.index(i) >= 0 for i in index if not at_most(0, i)]
        ends = [(i, size) for i, size in zip(index, shape) if not at_most(i + 1, size)]
        return both(*tests, *[self.index(i) < self.index(size) for i, size in ends])

    @contextmanager
    def provided(self, mask: Reg | None) -> Iterator[None]:
        if mask is None:
            yield
        else:
            with self.when(mask):
                yield

    @contextmanager
    def below(self, index: Dim, count: Dim) -> Iterator[Dim]:
        """Only where index < count and no check has failed, with a name for the index that knows
        its bound. Every result is written inside this, and every computed index is followed there.
        """
        with self.provided(both(self._healthy, self.within((index,), (count,)))):
            yield 0 if count == 1 else self.name(self.index(index), count - 1)

    def shared(self, dtype: DType, count: int) -> Reg:
        """Memory that a block's threads have in common."""
        self.shared_bytes += count * dtype.itemsize
        return self.local(count * dtype.itemsize, "shared")

    def barrier(self) -> None:
        self.emit("barrier")


class LibraryCall(NamedTuple):
    """`run(spans, sizes)` queues a vendor's kernel on the places' memory."""

    library: str
    places: Sequence[Place]
    run: Callable[..., None]


class Job:
    """One step's work. `threads` is the most that a block may have, a power of two.

    `status` is the program's status word, if it has one: while that is set, kernels do nothing.
    """

    def __init__(
        self,
        threads: int,
        arena: Storage,
        start: Dim,
        status: Place | None,
        written: Collection[Storage],
    ) -> None:
        self.threads, self.arena, self.end = threads, arena, start
        self.status, self.written = status, set(written)
        self.parts: list[Kernel | LibraryCall] = []

    def kernel(self, name: str, blocks: Dim, threads: int) -> Kernel:
        kernel = Kernel(self, name, blocks, threads)
        self.parts.append(kernel)
        return kernel

    @contextmanager
    def each(self, name: str, count: Dim) -> Iterator[tuple[Kernel, Dim]]:
        """A kernel with a thread for each number below `count`."""
        threads = power_of_two(count, self.threads)
        k = self.kernel(name, ceil_div(count, threads), threads)
        with k.below(k.number * threads + k.thread, count) as number:
            yield k, number

    def scratch(self, dtype: DType, *shape: Dim) -> Place:
        """Memory through which the job's kernels pass values."""
        start = ceil_div(self.end, _ALIGNMENT) * _ALIGNMENT
        storage = Storage(Type(dtype, shape), "temporary", base=self.arena, offset=start)
        self.end = start + storage.type.nbytes
        self.written.add(storage)
        return storage.whole()

    def library_may_write(self, place: Place) -> bool:
        """A library does not look at the status word, so it must not be the one to change state."""
        return self.status is None or place.storage.role != "input"
