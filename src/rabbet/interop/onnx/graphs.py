"""A model as the importer holds it: plain Python, with functions inlined and names resolved."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rabbet.base.dtypes import DType


@dataclass(eq=False, slots=True)
class Edge:
    """A value, known by its identity. The name is for messages."""

    name: str
    data: np.ndarray | None = None  # of a constant
    dtype: DType | None = None  # where it could be inferred


@dataclass(eq=False, slots=True)
class Node:
    operator: str
    opset: int
    label: str
    inputs: list[Edge | None]
    outputs: list[Edge | None]
    attributes: dict[str, Any]  # the function's keywords
    # A layer that stands for several nodes, and those nodes, for operands that it declines.
    layer: Callable[..., Any] | None = None
    spelt_out: "Graph | None" = None
    last_reads: tuple[Edge, ...] = ()  # what nothing needs afterwards

    def graphs(self) -> list["Graph"]:
        found = [value for value in self.attributes.values() if type(value) is Graph]
        return found if self.spelt_out is None else [*found, self.spelt_out]

    def reads(self) -> list[Edge]:
        own = [edge for edge in self.inputs if edge is not None]
        return own + [edge for graph in self.graphs() for edge in graph.captured]


@dataclass(eq=False, slots=True)
class Graph:
    inputs: list[Edge]
    nodes: list[Node]
    outputs: list[Edge]
    captured: list[Edge] = field(default_factory=list)  # from the graphs around it, or the Module

    def walk(self) -> Iterator[Node]:
        """Every node, after those of the graphs in it."""
        for node in self.nodes:
            for graph in node.graphs():
                yield from graph.walk()
            yield node

    def prune(self) -> None:
        """Drop dead nodes, and work out liveness and what is captured."""
        live = dict.fromkeys(edge for edge in self.outputs if edge.data is None)
        kept = []
        for node in reversed(self.nodes):
            if not any(edge in live for edge in node.outputs):
                continue
            for graph in node.graphs():
                graph.prune()
            reads = dict.fromkeys(edge for edge in node.reads() if edge.data is None)
            node.last_reads = tuple(edge for edge in reads if edge not in live)
            live |= reads
            kept.append(node)
        self.nodes = kept[::-1]
        own = {*self.inputs, *(edge for node in kept for edge in node.outputs)}
        self.captured = [edge for edge in live if edge not in own]
