"""The back end of every CUDA and OpenCL device."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rabbet.backends.describing import info_of, memory_of
from rabbet.backends.gpu.kernel import LibraryCall
from rabbet.backends.gpu.loading import load_kernels
from rabbet.backends.gpu.memory import DeviceBuffer
from rabbet.backends.gpu.program import Program
from rabbet.backends.gpu.runtime import Runtime
from rabbet.backends.gpu.schedule import Schedule
from rabbet.backends.protocol import CodeStore, KernelInfo, NoStore, Report, Weights
from rabbet.base.settings import config
from rabbet.graph.interpreter import size_names
from rabbet.graph.nodes import Graph
from rabbet.schedule import costs

_PROFILED_RUNS = 3


class Gpu:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self.most_threads = runtime.traits.threads

    def upload(self, data: np.ndarray) -> DeviceBuffer:
        return self.runtime.upload(data)

    def _schedule(self, graph: Graph, reusable: Mapping[int, int], most_threads: int) -> Schedule:
        """With the largest blocks whose shared memory the device has."""
        threads, room = 1 << most_threads.bit_length() - 1, self.runtime.limits.static_shared
        while True:
            schedule = Schedule(
                graph, reusable, self.runtime.traits._replace(threads=threads), self.runtime.offload
            )
            if threads == 1 or all(kernel.shared_bytes <= room for kernel in schedule.kernels):
                return schedule
            threads //= 2

    def _load(
        self, graph: Graph, reusable: Mapping[int, int], store: CodeStore
    ) -> tuple[Schedule, Program]:
        most = self.most_threads
        while True:
            schedule = self._schedule(graph, reusable, most)
            entries = load_kernels(self.runtime, schedule.kernels, store)
            # Only once it is compiled does a kernel tell how many threads its registers allow.
            limits = [e.most_threads for k, e in entries.items() if e.most_threads < k.threads]
            if not limits:
                return schedule, Program(
                    self.runtime, schedule, entries, reusable, size_names(graph)
                )
            most = min(limits)

    def compile(
        self, graph: Graph, reusable: Mapping[int, int], store: CodeStore, weights: Weights = ()
    ) -> Program:
        return self._load(graph, {} if "reuse" in config.disabled_passes else reusable, store)[1]

    def _infos(self, schedule: Schedule) -> list[KernelInfo]:
        infos = []
        for number, step in enumerate(schedule.steps):
            place = "host"
            if step in schedule.jobs:
                parts = schedule.jobs[step].parts
                libraries = [
                    f" ({part.library})" for part in parts if isinstance(part, LibraryCall)
                ]
                place = "".join([self.runtime.name, *libraries])
            infos.append(info_of(step, number, place, costs.flops(step)))
        return infos

    def explain(self, graph: Graph, reusable: Mapping[int, int], weights: Weights = ()) -> Report:
        schedule = self._schedule(graph, reusable, self.most_threads)
        memory = memory_of(schedule.plan, schedule.nbytes)
        return Report(schedule.graph, self._infos(schedule), memory)

    def profile(
        self,
        graph: Graph,
        reusable: Mapping[int, int],
        inputs: tuple[Any, ...],
        weights: Weights = (),
    ) -> list[tuple[KernelInfo, int, float]]:
        schedule, program = self._load(graph, reusable, NoStore())
        inputs = tuple(x.copy() if n in reusable.values() else x for n, x in enumerate(inputs))
        runs = [program.timed(inputs) for _ in range(1 if graph.ordered else _PROFILED_RUNS)]
        return [
            (info, len(runs[0][step]), min(sum(run[step]) for run in runs))
            for step, info in zip(schedule.steps, self._infos(schedule))
        ]
