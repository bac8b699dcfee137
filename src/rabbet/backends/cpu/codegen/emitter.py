"""A plan as one native function: its loops and branches, and the launch of each kernel."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from rabbet.backends.cpu.codegen import polling
from rabbet.backends.cpu.codegen.kernel import GENERATORS, Job, Kernel
from rabbet.backends.cpu.codegen.loops import generate_loop
from rabbet.backends.cpu.codegen.watching import Watch
from rabbet.backends.cpu.gemm.matmul import generate_matmul
from rabbet.backends.cpu.runtime import frame
from rabbet.backends.cpu.runtime.host import Failure, Handler, HostCall
from rabbet.backends.cpu.target import Target
from rabbet.base import dtypes, machine
from rabbet.base.settings import config
from rabbet.base.sizes import LARGE_SIZE, Dim, ceil_div, estimate, greatest, least, substitute
from rabbet.graph.nodes import Node
from rabbet.graph.values import Type
from rabbet.kernels.ir import Reg
from rabbet.primitives.blocks import block_count
from rabbet.schedule.buffers import Storage
from rabbet.schedule.costs import slow_cycles
from rabbet.schedule.kinds import Layout
from rabbet.schedule.plan import Plan
from rabbet.schedule.steps import Blocks, Call, Cond, Loop, Matmul, Product, Scan, Step, While

_LONGEST = 96  # steps in one function: LLVM's time grows faster than a function does


def operands_of(node: Node) -> Layout | None:
    found = GENERATORS.get(node.primitive)
    return found.operands if found and found.takes(node) else None


def takes_epilogue(node: Node) -> bool:
    return operands_of(node) is not None and GENERATORS[node.primitive].epilogue


def is_hosted(step: Step) -> bool:
    """Whether the host runs a step, through its primitive's reference."""
    return isinstance(step, Call) and operands_of(step.node) is None


class _Context(NamedTuple):
    """Where steps run: on all threads, or on one within a block of rows."""

    threads: int
    base: Storage  # whose memory from `start` on is free for a job's use
    start: Dim
    largest: dict[str, Dim]


class _Sequence(Kernel):
    """A kernel that runs others. It finds storages through the frame, when it needs them."""

    def __init__(self, name: str, target: Target, slot: Callable[[Storage], int | None]) -> None:
        super().__init__(name, target)
        self.slot, self.room, self.outgoing = slot, 32, self.local(8 * 32)

    def pointer(self, storage: Storage) -> Reg:
        root, offset = (storage, 0) if self.slot(storage) is not None else storage.located()
        number = self.slot(root)
        base = self.memory if number is None else self.load(self.frame, frame.ARRAYS + number, None)
        return self.offset(base, offset)

    def _word(self, x: Storage | str | int) -> Reg:
        if isinstance(x, Storage):
            return self.pointer(x)
        return self.resolve(x) if isinstance(x, str) else self.index(x)

    def table_of(self, arguments: Iterable[Storage | str | int]) -> Reg:
        """Storages, names and numbers, in memory."""
        values = list(map(self._word, arguments))
        if len(values) > self.room:
            self.room = 2 * len(values)
            self.outgoing = self.local(8 * self.room)
        for number, value in enumerate(values):
            self.store(self.outgoing, number, value)
        return self.outgoing


class Emitter:
    """`arrays` are the storages that a call passes in, in order. The first is the arena.

    With `timed`, one of them holds two counters for each of `jobs`: runs, and nanoseconds.
    """

    def __init__(
        self, plan: Plan, names: Sequence[str], target: Target, threads: int, timed: bool = False
    ) -> None:
        self.target, self.plan, self.names = target, plan, tuple(names)
        fresh = [storage for storage in plan.outputs if storage.role == "output"]
        self.arrays = {s: n for n, s in enumerate([plan.arena, *plan.inputs, *fresh])}
        self.literals: dict[Any, int] = {}
        self.counters = Storage(Type(dtypes.int64, (0,)), "counters") if timed else None
        self.handlers: list[Handler] = []
        self.jobs: list[tuple[Step, Dim, int]] = []  # with its operations, and the copies at once
        self.nbytes = plan.nbytes
        self.scratch_bytes: Dim = 0
        self.abreast = 1
        self.work = 0  # so far, as `polling` counts it
        self.committed = False  # an input has been written, so nothing may stop the program now
        self.late_work = 0  # since then, plain writes to inputs aside
        self.main = self._sequence("main")
        for name in names:
            self.main.resolve(name)
        self.steps(self.main, plan.steps, _Context(threads, plan.arena, plan.nbytes, {}))

    def _sequence(self, name: str) -> _Sequence:
        return _Sequence(name, self.target, self._slot)

    def _slot(self, storage: Storage) -> int | None:
        apart = config.guard_pages and storage.role == "temporary"
        if storage.role == "constant" and storage.key in self.literals:
            return self.literals[storage.key]
        if apart or storage.role in ("constant", "counters"):
            self.arrays.setdefault(storage, len(self.arrays))
        if storage.role == "constant":
            self.literals[storage.key] = self.arrays[storage]
        return self.arrays.get(storage)

    def _handler(self, handler: Handler) -> int:
        self.handlers.append(handler)
        return len(self.handlers)

    def steps(self, k: _Sequence, steps: Sequence[Step], context: _Context) -> None:
        if len(steps) > _LONGEST:
            size = max(_LONGEST, ceil_div(len(steps), _LONGEST))
            for start in self._polled(k, range(0, len(steps), size)):
                part = self._sequence("steps")
                self.steps(part, steps[start : start + size], context)
                k.call(part.function, k.table_of(part.arguments), 0, k.memory, k.frame)
                frame.return_if_failed(k, k.frame)
            return
        for step in self._polled(k, steps):
            if isinstance(step, Loop | Call):
                self._leaf(k, step, context)
            elif isinstance(step, Scan):
                self._scan(k, step, context)
            elif isinstance(step, While):
                self._while(k, step, context)
            elif isinstance(step, Cond):
                with k.when(k.load(k.at(step.flag), 0, dtypes.bool_)):
                    self.steps(k, step.branches[1], context)
                with k.otherwise():
                    self.steps(k, step.branches[0], context)
            elif isinstance(step, Blocks):
                self._blocks(k, step)

    def _polled(self, k: _Sequence, parts: Iterable[Any]) -> Iterator[Any]:
        """The parts of a sequence, with a poll before each that follows long work."""
        polled = self.work
        for part in parts:
            if self.work - polled > polling.LONG // 4 and not self.committed:
                polling.poll(k)
                polled = self.work
            yield part

    def _host(self, k: _Sequence, handler: Any) -> None:
        k.call("rabbet_host", k.frame, k.table_of([self._handler(handler), *handler.arguments]))
        frame.return_if_failed(k, k.frame)

    def _leaf(self, k: _Sequence, step: Loop | Call, context: _Context) -> None:
        job = Job(self.target, context.threads, context.base, context.start)
        hosted = is_hosted(step)
        watch = Watch(step, len(self.jobs)) if config.debug and not hosted else None
        if watch:
            self._host(k, watch.before)
        began = frame.nanoseconds(k) if self.counters else None
        if isinstance(step, Matmul):
            generate_matmul(job, step)
        elif isinstance(step, Loop) and not isinstance(step, Product):
            generate_loop(job, step, [self._handler(Failure.of(c.node)) for c in step.checks])
        elif isinstance(step, Call) and hosted:
            self._host(k, HostCall(step))
        else:
            GENERATORS[step.node.primitive].generate(job, step)
        inside = context.base.role == "scratch"
        work = substitute(slow_cycles(step, job.flops), context.largest)
        polls = self._count(step, work)
        for kernel in job.kernels:
            start = job.end if inside else 0
            if polls:
                polling.add_polls(kernel, k, work)
            self._launch(k, kernel, context.threads, start, polls)
            needed = substitute(start + kernel.scratch_bytes, context.largest)
            self.scratch_bytes = greatest(self.scratch_bytes, needed)
        if not inside:
            self.nbytes = greatest(self.nbytes, job.end)
        if self.counters and began is not None:
            counters = k.offset(k.pointer(self.counters), 16 * len(self.jobs))
            frame.atomic_add(k, counters, 1)
            frame.atomic_add(k, frame.word(k, counters, 1), frame.nanoseconds(k) - began)
        self.jobs.append((step, substitute(job.flops, context.largest), self.abreast))
        if isinstance(step, Loop) and step.checks:
            frame.return_if_failed(k, k.frame)
        if watch:
            self._host(k, watch.after)

    def _count(self, step: Loop | Call, work: Dim) -> bool:
        """Add a step's work to the program's, and say whether its kernels should poll."""
        commits = any(view.storage.role == "input" for _, view in step.writes)
        self.committed |= commits
        plain = type(step) is Loop and all(axis.role != "reduced" for axis in step.axes)
        if self.committed and not (commits and plain):
            # A loop's work is counted as if it had no vectors, and here that would cost memory.
            self.late_work += estimate(work) // (machine.FEWEST_LANES if type(step) is Loop else 1)
        # A needless poll costs little, so named sizes are taken at a bound and not at the guess.
        self.work += (most := estimate(work, LARGE_SIZE))
        return most > polling.LONG and not self.committed

    def _launch(self, k: _Sequence, kernel: Kernel, threads: int, start: Dim, polls: bool) -> None:
        """`start` is where the free part of this thread's scratch begins."""
        table = k.table_of(kernel.arguments)
        if threads > 1 and kernel.count != 1:
            address = k.emit("address", (), (None, 1), kernel.function)
            k.call("rabbet_dispatch", k.frame, address, table, kernel.count, int(polls))
        else:
            with k.loop(kernel.count) as task:
                k.call(kernel.function, table, task, k.offset(k.memory, start), k.frame)
        if polls:
            frame.return_if_failed(k, k.frame)

    def _poll(self, k: _Sequence, turn: Reg, steps: list[Step], length: Dim | None) -> None:
        work = polling.work_of(steps)
        if isinstance(length, int) and work * length < polling.BETWEEN_POLLS:
            self.work += work * length
        else:
            polling.poll_every(k, turn, min(1024, polling.BETWEEN_POLLS // max(work, 1)))

    def _scan(self, k: _Sequence, step: Scan, context: _Context) -> None:
        with k.loop(step.length) as turn:
            k.names[step.counter] = k.index(step.length - 1 - turn if step.reverse else turn)
            self._poll(k, k.index(turn), step.body, step.length)
            self.steps(k, step.body, context)

    def _while(self, k: _Sequence, step: While, context: _Context) -> None:
        turn = k.variable(k.index(0))
        with k.repeat():
            self.steps(k, step.test, context)
            k.leave_unless(k.load(k.at(step.flag), 0, dtypes.bool_))
            self._poll(k, k.get(turn), step.test + step.body, None)
            k.set(turn, k.get(turn) + 1)
            self.steps(k, step.body, context)

    def _blocks(self, k: _Sequence, step: Blocks) -> None:
        block = self._sequence("block")
        count = block_count(step.total, step.size)
        number = block.tasks(count)
        block.names[step.number] = block.index(number)
        block.names[step.rows] = block.index(least(step.size, step.total - number * step.size))
        self.abreast = estimate(count)
        self.scratch_bytes = greatest(self.scratch_bytes, step.nbytes)
        frame.return_if_failed(block, block.frame)
        before = self.work
        self.steps(block, step.body, _Context(1, step.scratch, step.nbytes, {step.rows: step.size}))
        each = self.work - before + 1
        self.work = before + each * estimate(count, LARGE_SIZE)
        if self.work - before > polling.LONG:
            polling.poll_every(block, block.task + 1, polling.BETWEEN_POLLS // each)
        self.abreast = 1
        self._launch(k, block, 2, 0, polls=True)
