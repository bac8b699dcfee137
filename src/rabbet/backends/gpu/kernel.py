"""What a generator of device code works with: a job, and the kernels that it queues in turn.

A kernel is a row of blocks, each a row of threads. Nothing uses an atomic operation, so every
result is the same on every run. A register of several lanes is that many values of one thread,
which it loads and stores as a vector where they are neighbours and aligned.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from rabbet.backends.gpu.launch import Traits
from rabbet.base.dtypes import DType, int64, uint32, uint64
from rabbet.base.sizes import Atom, Dim, at_most, ceil_div, estimate, named, value_range
from rabbet.graph.values import Type
from rabbet.kernels import scalars
from rabbet.kernels.builder import Builder
from rabbet.kernels.evaluate import Evaluator
from rabbet.kernels.ir import Op, Reg
from rabbet.schedule.buffers import Storage, StridedView

VECTOR = 4  # the lanes of a register, where it has more than one
_BUSY_PER_UNIT = 512  # threads that hide most of memory's latency
_USUAL_THREADS = 256
_MOST_PARAMETERS = 112  # OpenCL promises room for 128, and named sizes may need the rest
_ALIGNMENT = 256


def power_of_two(size: Dim, most: int) -> int:
    """The least that holds `size`, or else `most`."""
    return min(most, 1 << max(estimate(size) - 1, 0).bit_length())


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
        self.shared_bytes = self._shared_in_use = 0
        self.arguments: list[Storage | Dim] = []
        self.storages: dict[Storage, None] = {}  # all that it touches
        self.stand_ins: dict[Storage, Storage] = {}  # copies of what it has no parameter left for
        self._parameters: dict[Any, Reg] = {}
        self._shared: Reg | None = None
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

    def _atom(self, atom: Atom) -> Reg:
        """A GPU divides 32-bit numbers several times as fast as 64-bit ones."""
        if atom.op in ("//", "%") and isinstance(divisor := atom.args[1], int):
            low, high = value_range(atom.args[0])
            if low >= 0 and max(high, divisor) < 2**32:
                narrow = self.index(atom.args[0]).convert(uint32)
                result = self.op("div" if atom.op == "//" else "rem", narrow, divisor)
                return result.convert(uint64).bitcast(int64)
        return super()._atom(atom)

    def pointer(self, storage: Storage) -> Reg:
        root, offset = storage.located()
        full = len(self.arguments) >= _MOST_PARAMETERS
        if full and root is not self.job.arena and root not in self._parameters:
            if root not in self.stand_ins:
                self.stand_ins[root] = self.job.temporary(root.type)
            storage = self.stand_ins[root]
            root, offset = storage.located()
        self.storages[storage] = None
        base, key = self._argument(root, root), (storage, "offset")
        if storage is root or self.job.one_block or (full and key not in self._parameters):
            return self.offset(base, offset)
        return self.offset(base, self._argument(key, offset))

    def _unless_aligned(self, index: "Dim | Reg", lanes: int, mask: Reg | None) -> "Dim | Reg":
        """An index for each lane, unless one vector access will do."""
        whole = mask is None or mask.lanes == 1
        aligned = not isinstance(index, Reg) and index % lanes == 0
        if lanes == 1 or (whole and aligned) or self.index(index).lanes > 1:
            return index
        return self.index(index) + self.lane_numbers(lanes)

    def load(
        self,
        pointer: Reg,
        index: "Dim | Reg",
        dtype: DType | None,
        lanes: int = 1,
        mask: Reg | None = None,
        fixed: bool = False,
    ) -> Reg:
        index = self._unless_aligned(index, lanes, mask)
        return super().load(pointer, index, dtype, lanes, mask, fixed)

    def store(self, pointer: Reg, index: "Dim | Reg", value: Reg, mask: Reg | None = None) -> None:
        super().store(pointer, self._unless_aligned(index, value.lanes, mask), value, mask)

    def read(
        self, view: StridedView, index: Sequence[Dim], mask: Reg | None = None, lanes: int = 1
    ) -> Reg:
        """An element and those after it in memory, or zero where the mask is false."""
        pointer, stored = self.pointer(view.storage), scalars.stored_as(view.dtype)
        bits = self.load(pointer, view.address(index), stored, lanes, mask)
        return scalars.after_load(bits, view.dtype)

    def gather(self, view: StridedView, index: Sequence[Dim], mask: Reg | None) -> Reg:
        """`read`, where the index or the mask may differ from lane to lane."""
        position = self.index(view.address(index))
        lanes, stored = max(position.lanes, mask.lanes if mask is not None else 1), view.dtype
        pointer, position = self.pointer(view.storage), self.splat(position, lanes)
        bits = self.load(pointer, position, scalars.stored_as(stored), lanes, mask)
        return scalars.after_load(bits, stored)

    def write(
        self, view: StridedView, index: Sequence[Dim], value: Reg, mask: Reg | None = None
    ) -> None:
        bits = scalars.before_store(value, view.dtype)
        self.store(self.pointer(view.storage), view.address(index), bits, mask)

    def at(
        self,
        position: Mapping[str, Dim],
        along: str | None = None,
        lanes: int = 1,
        mask: Reg | None = None,
    ) -> Evaluator:
        """The step's expressions at a point of its axes, or at `lanes` points along one."""
        return Evaluator(self, self.pointer, self.job.written, position, along, lanes, mask)

    def pack(self, values: Sequence[Reg]) -> Reg:
        """One register, with these as its lanes."""
        if len(values) == 1:
            return values[0]
        return self.pure("pack", tuple(values), (values[0].dtype, len(values)))

    def unpack(self, x: Reg) -> list[Reg]:
        return [self.extract(x, lane) for lane in range(x.lanes)]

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
        """Memory that a block's threads have in common, until the end of `sharing`."""
        start = self._shared_in_use
        self._shared_in_use += ceil_div(count * dtype.itemsize, 16) * 16
        self.shared_bytes = max(self.shared_bytes, self._shared_in_use)
        if self._shared is None:
            self._shared = self.local(0, "shared")
        room, statements = self._shared, self.entry.statements
        position = next(
            n for n, op in enumerate(statements) if isinstance(op, Op) and op.result is room
        )
        statements[position] = Op("local", room, (), (self.shared_bytes, "shared"))
        return self.offset(room, start)

    @contextmanager
    def sharing(self) -> Iterator[None]:
        """Shared memory that is taken inside is free again after it, so end with a barrier."""
        before = self._shared_in_use
        yield
        self._shared_in_use = before

    def barrier(self) -> None:
        self.emit("barrier")


class LibraryCall(NamedTuple):
    """`run(spans, sizes)` queues a vendor's kernel on the views' memory."""

    library: str
    views: Sequence[StridedView]
    run: Callable[..., None]


class Job:
    """One step's work. `threads` is the most that a block may have, a power of two, and `busy` is
    about as many threads as keep the device busy.

    `status` is the program's status word, if the job must do nothing while that is set.
    """

    one_block = False  # whether one block does all of each kernel's work

    def __init__(
        self,
        traits: Traits,
        arena: Storage,
        start: Dim,
        status: StridedView | None,
        written: Collection[Storage],
    ) -> None:
        self.traits, self.arena, self.end = traits, arena, start
        self.threads, self.busy = min(traits.threads, _USUAL_THREADS), traits.units * _BUSY_PER_UNIT
        self.status, self.written = status, set(written)
        self.parts: list[Kernel | LibraryCall] = []

    def block_size(self, wanted: Dim) -> int:
        return power_of_two(wanted, self.threads)

    def lanes_for(self, size: Dim, points: Dim) -> int:
        """The lanes along an axis of `size`: one, unless there are `points` to spare."""
        return VECTOR if size % VECTOR == 0 and estimate(points) > self.busy else 1

    @contextmanager
    def kernel(self, name: str, blocks: Dim, threads: int) -> Iterator[Kernel]:
        kernel = Kernel(self, name, blocks, threads)
        self.parts.append(kernel)
        yield kernel

    @contextmanager
    def each(self, name: str, count: Dim) -> Iterator[tuple[Kernel, Dim]]:
        """A kernel with a thread for each number below `count`."""
        threads = self.block_size(count)
        with (
            self.kernel(name, ceil_div(count, threads), threads) as k,
            k.below(k.number * threads + k.thread, count) as number,
        ):
            yield k, number

    def temporary(self, type: Type) -> Storage:
        start = ceil_div(self.end, _ALIGNMENT) * _ALIGNMENT
        storage = Storage(type, "temporary", base=self.arena, offset=start)
        self.end = start + type.nbytes
        self.written.add(storage)
        return storage

    def scratch(self, dtype: DType, *shape: Dim) -> StridedView:
        """Memory through which the job's kernels pass values."""
        return self.temporary(Type(dtype, shape)).whole()

    def library_may_write(self, view: StridedView) -> bool:
        """A library does not look at the status word, so it must not be the one to change state."""
        return self.status is None or view.storage.role != "input"
