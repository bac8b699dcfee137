"""A program that the host drives: it queues each step, and reads back what it must decide on."""

import _signal as signal  # without the enums of `signal`, which cost more than a launch
import _thread
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from rabbet.backends.comparison import compare_step
from rabbet.backends.gpu.frame import Frame
from rabbet.backends.gpu.hazards import Access, Hazards
from rabbet.backends.gpu.host_checks import HostChecks
from rabbet.backends.gpu.kernel import Kernel
from rabbet.backends.gpu.launch import Entry
from rabbet.backends.gpu.loading import actions_of
from rabbet.backends.gpu.memory import DeviceBuffer
from rabbet.backends.gpu.replay import Replay
from rabbet.backends.gpu.runtime import Runtime
from rabbet.backends.gpu.schedule import Schedule
from rabbet.backends.protocol import Prologue
from rabbet.base.errors import AllocationError
from rabbet.base.settings import config
from rabbet.schedule.steps import Call, Cond, Scan, Step, While, bodies, leaves

_MOST_RECORDED = 100_000  # launches
_MOST_BRANCHED = 1000  # launches; more come from loops, whose steps wait for each other anyway
_MOST_REPLAYS = 8  # values of the named sizes, for each of which a recording holds memory


class Program:
    """It also takes NumPy arrays as the inputs that it does not overwrite, and uploads them."""

    prologue: Prologue | None = None

    def __init__(
        self,
        runtime: Runtime,
        schedule: Schedule,
        entries: dict[Kernel, Entry],
        reusable: Mapping[int, int],
        size_names: tuple[str, ...],
    ) -> None:
        self.runtime, self.in_place, self.size_names = runtime, reusable, size_names
        self.plan, self.nbytes = schedule.plan, schedule.nbytes
        self.status, self.checks = schedule.status, schedule.checks
        self.host_checks = HostChecks(schedule.graph, size_names) if self.checks else None
        self.numbers = {step: number for number, step in enumerate(schedule.steps)}
        self.actions = {s: actions_of(runtime, job, entries) for s, job in schedule.jobs.items()}
        roots = {view.storage for step in self.plan.steps for view in _views(step)}
        self.constants = {
            s: runtime.upload(s.key.data).block for s in roots if s.role == "constant"
        }
        steps = self.plan.steps
        self.commit = next((n for n, step in enumerate(steps) if _changes_state(step)), len(steps))
        self.debug = config.debug
        self.replays: dict[tuple[int, ...], Replay | None] = {}
        runtime.hoarders.add(self)
        self.run: Callable[[tuple[Any, ...], tuple[int, ...]], list[Any]] = self._run

    def let_go(self) -> None:
        self.replays.clear()

    def _run(self, inputs: tuple[Any, ...], sizes: tuple[int, ...]) -> list[Any]:
        interrupts: list[Any] = []
        try:
            return self._call(inputs, sizes, interrupts)
        finally:
            # Python looks for signals after a call, but not after a step of an iterator, so the
            # caller has put the results in their arrays before it sees this one.
            [*_] = map(_thread.interrupt_main, interrupts[:1])

    def _call(self, inputs: Any, sizes: tuple[int, ...], interrupts: list[Any]) -> list[Any]:
        with self.runtime.active():
            frame, results = self._frame(inputs, sizes)
            steps, replay = self.plan.steps, self._replay(frame, sizes)
            if replay is not None:
                # Even without state: a device that was left recording would never work again.
                with _noting_interrupts(interrupts, True):
                    if replay.run(frame, self._queue_all, self._fill):
                        self._raise_if_failed(frame)
                        return results
        self._fill(frame)
        run = self._compare if self.debug else self._queue
        self._reset_status(frame)
        self._walk(steps[: self.commit], frame, run)
        with _noting_interrupts(interrupts, self.commit < len(steps)):
            self._walk(steps[self.commit :], frame, run)
            self._raise_if_failed(frame)
        return results

    def timed(self, inputs: Any) -> dict[Step, list[float]]:
        """The seconds of each run of each step, from queueing it until it is done."""
        times: dict[Step, list[float]] = {step: [] for step in self.numbers}

        def run(step: Step, frame: Frame) -> None:
            self.runtime.synchronize()
            start = time.perf_counter()
            self._queue(step, frame)
            self.runtime.synchronize()
            times[step].append(time.perf_counter() - start)

        frame, _ = self._frame(inputs, ())
        self._fill(frame)
        self._reset_status(frame)
        self._walk(self.plan.steps, frame, run)
        self._raise_if_failed(frame)
        return times

    def _frame(self, inputs: Any, sizes: tuple[int, ...]) -> tuple[Frame, list[Any]]:
        """A frame with the inputs and the results' memory, and those results."""
        runtime, plan = self.runtime, self.plan
        frame = Frame(runtime, dict(self.constants), dict(zip(self.size_names, sizes)))
        inputs = list(inputs)
        frame.may_fail = self.host_checks is not None and not self.host_checks.settle(inputs, sizes)
        inputs = [runtime.upload(x) if type(x) is np.ndarray else x for x in inputs]
        buffers = dict(zip(plan.inputs, inputs))
        for storage in plan.outputs:
            if storage not in buffers:
                shape, dtype = frame.value(storage.type.shape), storage.type.dtype
                buffers[storage] = DeviceBuffer(runtime, shape, dtype)
        frame.blocks.update({storage: buffer.block for storage, buffer in buffers.items()})
        return frame, [buffers[storage] for storage in plan.outputs]

    def _fill(self, frame: Frame) -> None:
        try:
            frame.blocks[self.plan.arena] = self.runtime.allocate(frame.value(self.nbytes))
        except AllocationError as error:
            raise AllocationError(f"a program's temporary arrays: {error}") from None
        if self.status is not None:
            frame.blocks[self.status.storage] = self.runtime.allocate(16)

    def _replay(self, frame: Frame, sizes: tuple[int, ...]) -> Replay | None:
        if self.debug or not self.runtime.replays:
            return None
        if sizes not in self.replays and len(self.replays) < _MOST_REPLAYS:
            count = self._launches(self.plan.steps, frame)
            worth = 2 < count <= _MOST_RECORDED
            self.replays[sizes] = (
                Replay(self.plan.inputs, self.plan.outputs, int(count)) if worth else None
            )
        return self.replays.get(sizes)

    def _launches(self, steps: Sequence[Step], frame: Frame) -> float:
        """Infinite where the host has a part in the work, which no recording can hold."""
        count = 0.0
        for step in steps:
            if isinstance(step, Scan) and step not in self.actions:
                count += max(1, frame.value(step.length)) * self._launches(step.body, frame)
            else:
                count += len(self.actions[step]) if step in self.actions else np.inf
        return count

    def _queue_all(self, frame: Frame) -> None:
        """For a recording, in which each action waits only for those that it must."""
        runtime, hazards, ends = self.runtime, Hazards(), list[Any]()
        self._reset_status(frame)
        if self._launches(self.plan.steps, frame) > _MOST_BRANCHED:
            self._walk(self.plan.steps, frame, self._queue)
            return
        start = runtime.recorded_last()

        def queue(step: Step, frame: Frame) -> None:
            for action in self.actions[step]:
                accesses = [frame.access(*use) for use in action.uses.items()]
                parents = hazards.add(accesses + [Access("library", True)] * bool(action.library))
                runtime.record_after([node for n in parents for node in ends[n]] or start)
                action.queue(frame)
                ends.append(runtime.recorded_last())

        self._walk(self.plan.steps, frame, queue)

    def _walk(
        self, steps: Sequence[Step], frame: Frame, run: Callable[[Step, Frame], None]
    ) -> None:
        for step in steps:
            if step in self.numbers:
                run(step, frame)
            elif isinstance(step, Scan):
                turns = range(frame.value(step.length))
                for turn in reversed(turns) if step.reverse else turns:
                    frame.sizes[step.counter] = turn
                    self._walk(step.body, frame, run)
            elif isinstance(step, While):
                self._walk(step.test, frame, run)
                while self._decide(step, frame):
                    self._walk(step.body + step.test, frame, run)
            else:
                assert isinstance(step, Cond)
                self._walk(step.branches[self._decide(step, frame)], frame, run)

    def _decide(self, step: While | Cond, frame: Frame) -> bool:
        self._raise_if_failed(frame)
        return bool(frame.fetch(step.flag))

    def _queue(self, step: Step, frame: Frame) -> None:
        if step in self.actions:
            for action in self.actions[step]:
                action.queue(frame)
        else:
            assert isinstance(step, Call)
            self._raise_if_failed(frame)
            frame.run_on_host(step)

    def _compare(self, step: Step, frame: Frame) -> None:
        reads = {var: frame.fetch(view) for var, view in step.reads.items()}
        self._queue(step, frame)
        self._raise_if_failed(frame)
        if step in self.actions:
            written = [frame.fetch(view) for _, view in step.writes]
            compare_step(step, self.numbers[step], reads, written, frame.sizes)

    def _reset_status(self, frame: Frame) -> None:
        if self.status is not None:
            self.runtime.clear(frame.blocks[self.status.storage], 16)

    def _raise_if_failed(self, frame: Frame) -> None:
        if self.status is not None and frame.may_fail:
            code, value = frame.fetch(self.status)
            if code:
                # The reference raises the error, given the value that the kernel found at fault.
                node = self.checks[code - 1].checks[0].node
                frame.reference(node, [np.array([value]).astype(node.inputs[0].dtype)])


def _views(step: Step) -> Iterator[Any]:
    """Every view that a step, or one within it, starts from."""
    yield from step.reads.values()
    if isinstance(step, Cond):
        yield step.flag
    for body in bodies(step):
        for inner in body:
            yield from _views(inner)


def _changes_state(step: Step) -> bool:
    return any(p.storage.role == "input" for leaf in leaves([step]) for _, p in leaf.writes)


@contextmanager
def _noting_interrupts(interrupts: list[Any], wanted: bool) -> Iterator[None]:
    """Note Ctrl-C and carry on, so that state is never left half written."""
    main = wanted and threading.current_thread() is threading.main_thread()
    if not main or not callable(signal.getsignal(signal.SIGINT)):
        yield
        return
    usual = signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)
