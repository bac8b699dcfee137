"""Which of a file's tensors are Parameters, which are buffers, and which are constants."""

import enum
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from rabbet.base import dtypes
from rabbet.interop.onnx.evaluator import parameters_of
from rabbet.interop.onnx.graphs import Edge, Graph, Node
from rabbet.interop.onnx.operators.table import Kind

HIDDEN = -1e30  # Added to a score, anything lower leaves no trace of it.
# A constant is hashed and copied into each program. One with more elements is an input instead.
_MOST_CONSTANT = 4096
_MOST_MASK = 2048 * 2048  # Known flags are worth more, since they may show attention to be causal.
_SHAPES = ("Shape", "Size")


class Role(enum.Enum):
    PARAMETER = enum.auto()
    BUFFER = enum.auto()
    UNSAVED = enum.auto()


class Weight(NamedTuple):
    edge: Edge
    data: np.ndarray
    role: Role


def static_edges(graph: Graph) -> set[Edge]:
    """The results of nodes that depend on constants and shapes alone."""
    found: set[Edge] = set()
    for node in graph.walk():
        inputs = [edge for edge in node.inputs if edge is not None]
        if node.operator in _SHAPES or (
            not node.graphs() and all(edge.data is not None or edge in found for edge in inputs)
        ):
            found.update(edge for edge in node.outputs if edge is not None)
    return found


def take_weights(graph: Graph, initializers: list[Edge], kinds: Mapping[str, str]) -> list[Weight]:
    """The tensors that the Module is to hold, whose edges cease to be constants.

    Exporters make an initializer of every exponent and epsilon, so one with no axes is a weight
    only if `kinds` says so.
    """
    nodes = list(graph.walk())
    reads = [
        (edge, node, parameter.kind)
        for node in nodes
        for edge, parameter in zip(node.inputs, parameters_of(node))
        if edge is not None
    ]
    settings = (e for e, _, kind in reads if kind in (Kind.INT, Kind.INTS, Kind.KNOWN))
    fixed = _sources(settings, nodes, static_edges(graph))
    fixed |= {e for e, node, _ in reads if node.operator in ("Add", "Where") and is_mask(e.data)}
    statistics = {edge for edge, _, kind in reads if kind is Kind.BUFFER}
    named = {edge for edge in initializers if kinds.get(edge.name) != "CONSTANT"}
    statistics |= {edge for edge in named if kinds.get(edge.name) == "BUFFER"}
    weights = []
    for edge in dict.fromkeys([*initializers, *(edge for edge, _, _ in reads)]):
        if (data := edge.data) is None:
            continue
        role, is_float = None, data.dtype in dtypes.INEXACT
        if (
            edge in named
            and is_float
            and (data.ndim or kinds.get(edge.name) in ("PARAMETER", "BUFFER"))
        ):
            role = Role.BUFFER if edge in statistics else Role.PARAMETER
        elif data.size > (_MOST_MASK if data.dtype == dtypes.bool_ else _MOST_CONSTANT):
            role = Role.BUFFER if edge in named else Role.UNSAVED
        if role is None or edge in fixed:
            data.flags.writeable = False
        else:
            weights.append(Weight(edge, data, role))
    for weight in weights:
        weight.edge.data = None
    return weights


def is_mask(data: np.ndarray | None) -> bool:
    """Whether it hides some scores and leaves the rest, as a mask that an exporter has folded."""
    if data is None or data.dtype not in dtypes.FLOAT or not 0 < data.size <= _MOST_MASK:
        return False
    limit = np.finfo(np.float16).min if data.dtype == dtypes.float16 else HIDDEN
    if (first := data.flat[0]) != 0 and first > limit:  # which spares reading a weight
        return False
    hidden = data <= limit
    return bool(hidden.any() and (hidden | (data == 0)).all())


def _sources(edges: Iterable[Edge], nodes: list[Node], static: set[Edge]) -> set[Edge]:
    """The edges, and the constants that the static ones among them come of."""
    found = set(edges)
    for node in reversed(nodes):
        if node.operator not in _SHAPES and any(e in found and e in static for e in node.outputs):
            found.update(edge for edge in node.inputs if edge is not None)
    return found
