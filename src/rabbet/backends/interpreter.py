"""The plain back end: each node's reference in turn, with no passes and no machine code."""

import time
from collections.abc import Mapping
from typing import Any

from rabbet.backends.protocol import CodeStore, KernelInfo, Prologue, Report, Weights
from rabbet.base.memory import dense_copy
from rabbet.graph.builder import run_reference
from rabbet.graph.interpreter import interpret, replay, size_names, specialize
from rabbet.graph.nodes import Graph, Node


class Interpreted:
    prologue: Prologue | None = None

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.in_place: Mapping[int, int] = {}
        self.size_names = size_names(graph)
        self.run: Any = self._run

    def _run(self, inputs: tuple[Any, ...], sizes: tuple[int, ...]) -> list[Any]:
        graph = specialize(self.graph, dict(zip(self.size_names, sizes)))
        return [dense_copy(data, data.dtype) for data in interpret(graph, inputs)]


def _info(node: Node) -> KernelInfo:
    return KernelInfo(node.primitive.name, repr(node), "host", 0, node.source)


class Interpreter:
    def compile(
        self, graph: Graph, reusable: Mapping[int, int], store: CodeStore, weights: Weights = ()
    ) -> Interpreted:
        return Interpreted(graph)

    def explain(self, graph: Graph, reusable: Mapping[int, int], weights: Weights = ()) -> Report:
        return Report(graph, list(map(_info, graph.nodes)), "NumPy allocates each result")

    def profile(
        self,
        graph: Graph,
        reusable: Mapping[int, int],
        inputs: tuple[Any, ...],
        weights: Weights = (),
    ) -> list[tuple[KernelInfo, int, float]]:
        rows = []

        def timed(node: Node, operands: tuple[Any, ...]) -> list[Any]:
            start, types = time.perf_counter(), [var.type for var in node.outputs]
            results = run_reference(node.primitive, operands, node.params, types)
            rows.append((_info(node), 1, time.perf_counter() - start))
            return results

        replay(graph, inputs, timed)
        return rows
