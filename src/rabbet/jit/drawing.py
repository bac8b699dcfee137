"""Graphs as Graphviz source."""

import itertools
import os
from collections.abc import Mapping, Sequence

from rabbet.graph.nodes import Graph, Node
from rabbet.graph.values import Var

_LONGEST_PARAMETER = 40


def _quoted(text: str, line_end: str = "\\n") -> str:
    """A label that shows `text` as it is, whatever it holds."""
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
    lines = ["".join(c if c.isprintable() else " " for c in line) for line in escaped.split("\n")]
    return f'"{line_end.join(lines)}"'


def _label(node: Node) -> str:
    lines = [node.primitive.name]
    if not any(node.graphs()):
        lines += [f"{name}={value!r}"[:_LONGEST_PARAMETER] for name, value in node.params.items()]
    lines += [str(var.type) for var in node.outputs]
    if node.source:
        lines.append(str(node.source._replace(file=os.path.basename(node.source.file))))
    return "\n".join(lines)


class _Drawing:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._numbers = itertools.count()

    def box(self, label: str, shape: str, line_end: str = "\\n") -> str:
        name = f"n{next(self._numbers)}"
        self.lines.append(f"{name} [shape={shape}, label={_quoted(label, line_end)}];")
        return name

    def cluster(self, title: str, graph: Graph, inputs: Sequence[str] = ()) -> list[str]:
        """Draw a graph, and give the names of its results' boxes."""
        self.lines += [f"subgraph cluster_{next(self._numbers)} {{", f"label={_quoted(title)};"]
        makers: dict[Var, str] = {}
        for i, var in enumerate(graph.inputs):
            name = inputs[i] if i < len(inputs) else f"input {i}"
            makers[var] = self.box(f"{name}\n{var.type}", "ellipse")
        dashed = []
        for node in graph.nodes:
            name = self.box(_label(node), "box")
            self.lines += [f"{makers[var]} -> {name};" for var in node.inputs]
            makers |= dict.fromkeys(node.outputs, name)
            for body in node.graphs():
                dashed += [(end, name) for end in self.cluster(f"inside {node.primitive}", body)]
        self.lines += [f"{end} -> {name} [style=dashed];" for end, name in dashed]
        results = [self.box(f"output {o}", "ellipse") for o in range(len(graph.outputs))]
        self.lines += [f"{makers[var]} -> {name};" for var, name in zip(graph.outputs, results)]
        self.lines.append("}")
        return results


def as_dot(graphs: Mapping[str, Graph], inputs: Sequence[str], notes: Mapping[str, str]) -> str:
    """One picture of titled graphs that share their inputs' names, with notes beside them."""
    drawing = _Drawing()
    for title, graph in graphs.items():
        drawing.cluster(title, graph, inputs)
    for title, text in notes.items():
        drawing.box(f"{title}\n{text}\n", "note", "\\l")
    return "\n  ".join(["digraph rabbet {", "node [fontname=monospace];", *drawing.lines]) + "\n}\n"
