"""The CPU back end: a program from the disk cache, or else from the compiler."""

import functools
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np

from rabbet.backends.cpu.runtime import images, native
from rabbet.backends.cpu.runtime.entry import runtime
from rabbet.backends.cpu.runtime.guarded import GuardedProgram
from rabbet.backends.cpu.runtime.program import Program
from rabbet.backends.cpu.target import (
    Target,
    host_targets,
    selected_target,
    thread_count,
    what_is_lacking,
)
from rabbet.backends.protocol import CodeStore, KernelInfo, Report, Weights
from rabbet.base.errors import RabbetWarning
from rabbet.base.forks import import_whole
from rabbet.base.settings import config
from rabbet.graph.nodes import Graph
from rabbet.graph.printer import digest


class Cpu:
    def __init__(self, target: Target, threads: int) -> None:
        self.target, self.threads = target, threads

    def compiler(self) -> Any:
        """Imported on use, since that would be a third of a warm start's time."""
        return import_whole("rabbet.backends.cpu.compiler").Compiler(self.target, self.threads)

    def compile(
        self, graph: Graph, reusable: Mapping[int, int], store: CodeStore, weights: Weights = ()
    ) -> Program:
        reusable = {} if "reuse" in config.disabled_passes else reusable
        options = self.target, self.threads, config._for_programs, sorted(reusable.items())
        what = f"{options} {weights} {digest(graph)}"
        key = f"cpu program {native.versions()} {np.__version__} {what}"
        if (data := store.get(key)) is not None:
            image = images.from_bytes(data)
        elif images.storable(image := self.compiler().image(graph, reusable, store, weights)):
            store.put(key, images.as_bytes(image))
        kind = GuardedProgram if config.guard_pages else Program
        return kind(image, graph, reusable, self.threads, runtime(self.target, store))

    def explain(self, graph: Graph, reusable: Mapping[int, int], weights: Weights = ()) -> Report:
        return self.compiler().explain(graph, reusable, weights)

    def profile(
        self,
        graph: Graph,
        reusable: Mapping[int, int],
        inputs: tuple[Any, ...],
        weights: Weights = (),
    ) -> list[tuple[KernelInfo, int, float]]:
        return self.compiler().profile(graph, reusable, inputs, weights)


@functools.cache
def _say_why_once() -> None:
    message = (
        f"{what_is_lacking()}. Programs run through NumPy instead, much more slowly. "
        "RABBET_BACKEND=interpreter does the same without this warning."
    )
    warnings.warn(message, RabbetWarning, stacklevel=1)


def selected() -> Cpu | None:
    """None on a processor that has none of the targets' instructions."""
    if config.target == "native" and not host_targets():
        _say_why_once()
        return None
    return Cpu(selected_target(), thread_count())
