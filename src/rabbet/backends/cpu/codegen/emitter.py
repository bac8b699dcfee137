"""A plan as one native function: its loops and branches, and the launch of each kernel."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple, TypeVar

from rabbet.backends.cpu.codegen import polling
from rabbet.backends.cpu.codegen.kernel import GENERATORS, Job
from rabbet.backends.cpu.codegen.launches import Argument, Launch, Launcher, Moved
from rabbet.backends.cpu.codegen.loops import generate_loop
from rabbet.backends.cpu.codegen.repeats import pattern_of
from rabbet.backends.cpu.codegen.watching import Watch
from rabbet.backends.cpu.runtime import frame
from rabbet.backends.cpu.runtime.host import Failure, Handler, HostCall
from rabbet.backends.cpu.target import Target
from rabbet.base import dtypes, machine
from rabbet.base.settings import config
from rabbet.base.sizes import (
    LARGE_SIZE,
    Dim,
    Shape,
    ceil_div,
    estimate,
    greatest,
    least,
    substitute,
)
from rabbet.graph.nodes import Node
from rabbet.graph.values import Type
from rabbet.kernels.ir import Reg
from rabbet.primitives.blocks import block_count
from rabbet.schedule.buffers import Storage
from rabbet.schedule.costs import slow_cycles
from rabbet.schedule.kinds import Layout, has_complex
from rabbet.schedule.plan import Plan
from rabbet.schedule.steps import Blocks, Call, Cond, Loop, Product, Scan, Step, While

_LONGEST = 96  # steps in one function: LLVM's time grows faster than a function does
# A launch from a table takes some 25 ns longer than one in code, which takes LLVM a millisecond.
_FEWEST_IN_TABLE = 48  # steps in a row
_MOST_IN_CODE = 512  # steps in a row that are so short that the 25 ns would show
_SHORT = 1 << 15  # a step's work

_Part = Step | list[Loop | Call]  # a step, or a run of steps that are launched from a table
T = TypeVar("T")


def operands_of(node: Node) -> Layout | None:
    found = GENERATORS.get(node.primitive)
    return found.operands if found and not has_complex(node) and found.takes(node) else None


def takes_epilogue(node: Node) -> bool:
    return operands_of(node) is not None and GENERATORS[node.primitive].epilogue


def is_hosted(step: Step) -> bool:
    """Whether the host runs a step, through its primitive's reference."""
    return isinstance(step, Call) and operands_of(step.node) is None


def _suits_table(steps: list[Step]) -> bool:
    if len(steps) < _FEWEST_IN_TABLE:
        return False
    return len(steps) > _MOST_IN_CODE or polling.work_of(steps) > _SHORT * len(steps)


def _commits(step: Step) -> bool:
    return any(view.storage.role == "input" for _, view in step.writes)


class _Context(NamedTuple):
    """Where steps run: on all threads, or on one within a block of rows."""

    threads: int
    base: Storage  # whose memory from `start` on is free for a job's use
    start: Dim
    largest: dict[str, Dim]
    lengths: Shape = ()  # of the scans around them, which bound the counters in their addresses


class _Generated(NamedTuple):
    """The kernels of a step, which serve every step of its pattern."""

    job: Job
    origins: dict[Storage, int]  # those of the step that they were made for
    work: Dim
    polls: bool


class Emitter:
    """`arrays` are the storages that a call passes in, in order. The first is the arena.

    With `timed`, one of them holds two counters for each of `jobs`: runs, and nanoseconds. A
    program that is `seldom` run launches from tables, which are quicker to compile.
    """

    def __init__(
        self,
        plan: Plan,
        names: Sequence[str],
        target: Target,
        threads: int,
        timed: bool = False,
        seldom: bool = False,
    ) -> None:
        self.target, self.plan, self.names, self.seldom = target, plan, tuple(names), seldom
        fresh = [storage for storage in plan.outputs if storage.role == "output"]
        self.arrays = {s: n for n, s in enumerate([plan.arena, *plan.inputs, *fresh])}
        self.literals: dict[Any, int] = {}
        self.counters = Storage(Type(dtypes.int64, (0,)), "counters") if timed else None
        self.handlers: list[Handler] = []
        self.jobs: list[tuple[Step, Dim, int]] = []  # with its operations, and the copies at once
        self.generated: dict[Hashable, _Generated] = {}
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

    def _sequence(self, name: str) -> Launcher:
        return Launcher(name, self.target, self._slot)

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

    def steps(self, k: Launcher, steps: Sequence[Step], context: _Context) -> None:
        parts: list[_Part] = []
        for plain, group in groupby(steps, self._only_launches):
            run = list(group)
            leaves = [step for step in run if isinstance(step, Loop | Call)]
            parts += [leaves] if plain and (self.seldom or _suits_table(run)) else run
        self._parts(k, parts, context)

    def _only_launches(self, step: Step) -> bool:
        watched = config.debug or self.counters
        return isinstance(step, Loop | Call) and not (is_hosted(step) or watched)

    def _parts(self, k: Launcher, steps: Sequence[_Part], context: _Context) -> None:
        if len(steps) > _LONGEST:
            size = max(_LONGEST, ceil_div(len(steps), _LONGEST))
            for start in self._polled(k, range(0, len(steps), size)):
                part = self._sequence("steps")
                self._parts(part, steps[start : start + size], context)
                k.call(part.function, k.table_of(part.arguments), 0, k.memory, k.frame)
                frame.return_if_failed(k, k.frame)
            return
        for step in self._polled(k, steps):
            if isinstance(step, list):
                self._table(k, step, context)
            elif isinstance(step, Loop | Call):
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

    def _poll_due(self, parts: Iterable[T]) -> Iterator[tuple[T, bool]]:
        """The parts of a sequence, each with whether it follows long work without a poll."""
        polled = self.work
        for part in parts:
            if due := self.work - polled > polling.LONG // 4 and not self.committed:
                polled = self.work
            yield part, due

    def _polled(self, k: Launcher, parts: Iterable[T]) -> Iterator[T]:
        for part, due in self._poll_due(parts):
            if due:
                polling.poll(k)
            yield part

    def _host(self, k: Launcher, handler: Any) -> None:
        k.call("rabbet_host", k.frame, k.table_of([self._handler(handler), *handler.arguments]))
        frame.return_if_failed(k, k.frame)

    def _table(self, k: Launcher, steps: list[Loop | Call], context: _Context) -> None:
        launches = []
        for step, due in self._poll_due(steps):
            for number, launch in enumerate(self._launches(k, step, context)):
                launches.append(launch._replace(polls_first=True) if due and not number else launch)
        k.launch_all(launches, context.threads)

    def _leaf(self, k: Launcher, step: Loop | Call, context: _Context) -> None:
        number, hosted = len(self.jobs), is_hosted(step)
        watch = Watch(step, number) if config.debug and not hosted else None
        if watch:
            self._host(k, watch.before)
        began = frame.nanoseconds(k, k.target.abi) if self.counters else None
        if isinstance(step, Call) and hosted:
            self._host(k, HostCall(step))
            self._count(step, 0, substitute(slow_cycles(step, 0), context.largest))
        else:
            for launch in self._launches(k, step, context):
                k.launch(launch, context.threads)
        if self.counters and began is not None:
            counters = k.offset(k.pointer(self.counters), 16 * number)
            frame.atomic_add(k, counters, 1)
            frame.atomic_add(
                k, frame.word(k, counters, 1), frame.nanoseconds(k, k.target.abi) - began
            )
        if watch:
            self._host(k, watch.after)

    def _launches(self, k: Launcher, step: Loop | Call, context: _Context) -> list[Launch]:
        checks = step.checks if isinstance(step, Loop) else []
        failures = [self._handler(Failure.of(check.node)) for check in checks]
        may_poll = not (self.committed or _commits(step))
        pattern, origins = pattern_of(step)
        key = pattern, tuple(failures), may_poll, context.base, context.start, context.lengths
        if (made := self.generated.get(key)) is None:
            made = self.generated[key] = self._generate(step, origins, failures, may_poll, context)
        job, work, polls = made.job, made.work, made.polls
        self._count(step, substitute(job.flops, context.largest), work)
        own: dict[Storage | str, Argument] = {
            first: Moved(storage, (origin - was) * storage.type.dtype.itemsize)
            for (first, was), (storage, origin) in zip(made.origins.items(), origins.items())
        }
        if polls and not isinstance(work, int):
            own[polling.SLACK] = polling.slack_for(k, work)
        start = job.end if context.base.role == "scratch" else 0
        launches = []
        for kernel in job.kernels:
            arguments = [own.get(x, x) for x in kernel.arguments]
            may_fail = polls or (bool(checks) and kernel is job.kernels[-1])
            launches.append(
                Launch(kernel.function, arguments, kernel.count, start, polls, may_fail)
            )
        return launches

    def _generate(
        self,
        step: Loop | Call,
        origins: dict[Storage, int],
        failures: list[int],
        may_poll: bool,
        context: _Context,
    ) -> _Generated:
        job = Job(self.target, context.threads, context.base, context.start)
        if isinstance(step, Call | Product):
            GENERATORS[step.node.primitive].generate(job, step)
        else:
            generate_loop(job, step, failures)
        inside = context.base.role == "scratch"
        work = substitute(slow_cycles(step, job.flops), context.largest)
        # A needless poll costs little, so named sizes are taken at a bound and not at the guess.
        polls = may_poll and estimate(work, LARGE_SIZE) > polling.LONG
        for kernel in job.kernels:
            if polls:
                polling.add_polls(kernel, work)
            needed = substitute((job.end if inside else 0) + kernel.scratch_bytes, context.largest)
            self.scratch_bytes = greatest(self.scratch_bytes, needed)
        if not inside:
            self.nbytes = greatest(self.nbytes, job.end)
        return _Generated(job, origins, work, polls)

    def _count(self, step: Loop | Call, flops: Dim, work: Dim) -> None:
        """Add a step's work to the program's."""
        self.jobs.append((step, flops, self.abreast))
        commits = _commits(step)
        self.committed |= commits
        plain = type(step) is Loop and all(axis.role != "reduced" for axis in step.axes)
        if self.committed and not (commits and plain):
            # A loop's work is counted as if it had no vectors, and here that would cost memory.
            self.late_work += estimate(work) // (machine.FEWEST_LANES if type(step) is Loop else 1)
        self.work += estimate(work, LARGE_SIZE)

    def _poll(self, k: Launcher, turn: Reg, steps: list[Step], length: Dim | None) -> None:
        work = polling.work_of(steps)
        if isinstance(length, int) and work * length < polling.BETWEEN_POLLS:
            self.work += work * length
        else:
            polling.poll_every(k, turn, min(1024, polling.BETWEEN_POLLS // max(work, 1)))

    def _scan(self, k: Launcher, step: Scan, context: _Context) -> None:
        with k.loop(step.length) as turn:
            k.names[step.counter] = k.index(step.length - 1 - turn if step.reverse else turn)
            self._poll(k, k.index(turn), step.body, step.length)
            self.steps(k, step.body, context._replace(lengths=(*context.lengths, step.length)))

    def _while(self, k: Launcher, step: While, context: _Context) -> None:
        turn = k.variable(k.index(0))
        with k.repeat():
            self.steps(k, step.test, context)
            k.leave_unless(k.load(k.at(step.flag), 0, dtypes.bool_))
            self._poll(k, k.get(turn), step.test + step.body, None)
            k.set(turn, k.get(turn) + 1)
            self.steps(k, step.body, context)

    def _blocks(self, k: Launcher, step: Blocks) -> None:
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
        k.launch(Launch(block.function, [*block.arguments], block.count, 0, True, True), 2)
