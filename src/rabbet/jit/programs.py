"""Compiling a graph once for everything in the process that needs it."""

import time
import weakref
from collections.abc import Mapping
from typing import Any

from rabbet.backends import backend_for
from rabbet.backends.protocol import Weights
from rabbet.base.collector import collector_paused
from rabbet.base.forks import delaying_fork
from rabbet.base.settings import config, report
from rabbet.graph.nodes import Graph
from rabbet.graph.printer import digest
from rabbet.jit.store import store


class Shared:
    """A back end's program, which lives as long as something holds this."""

    def __init__(
        self, graph: Graph, reusable: Mapping[int, int], device: str, weights: Weights
    ) -> None:
        # The digest names some parameters by address, so they must outlive the cache entry.
        self.graph = graph
        self.program = backend_for(device).compile(graph, reusable, store, weights)


_programs: weakref.WeakValueDictionary[Any, Shared] = weakref.WeakValueDictionary()


@collector_paused()
def compiled(
    graph: Graph, reusable: Mapping[int, int], device: str, name: str, weights: Weights = ()
) -> Shared:
    key = (digest(graph), tuple(reusable.items()), weights, device, config._for_programs)
    shared = _programs.get(key)
    if shared is None:
        start = time.perf_counter()
        with delaying_fork():
            shared = _programs[key] = Shared(graph, reusable, device, weights)
        seconds = time.perf_counter() - start
        report(1, f"compiled {name} for {device}: {len(graph.nodes)} nodes in {seconds:.3f} s")
    return shared
