"""Writing a translated graph as ONNX's messages."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper

from rabbet.base import dtypes
from rabbet.base.sizes import at_most, is_name
from rabbet.graph.nodes import Graph, Node
from rabbet.graph.values import Literal, Type, Var
from rabbet.interop.onnx.exporter.operators import table
from rabbet.interop.onnx.exporter.sizes import Sizes
from rabbet.primitives import control, shapes
from rabbet.primitives.control import FLAG, ScanBody, split

_COUNT = Type(dtypes.int64, ())


def element_type(dtype: dtypes.DType) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype)


def _described(name: str, type: Type) -> onnx.ValueInfoProto:
    shape = [size if isinstance(size, int) else str(size) for size in type.shape]
    return helper.make_tensor_value_info(name, element_type(type.dtype), shape)


class Writer:
    """One model's graphs. Constants and sizes go in the outermost, where every body sees them."""

    def __init__(self) -> None:
        self.initializers: dict[str, np.ndarray] = {}
        self._taken: set[str] = set()
        self._counts: Counter[str] = Counter()
        self._constants: dict[Literal, str] = {}
        self._outermost: list[onnx.NodeProto] = []
        self._nodes = self._outermost
        self._sizes = Sizes(self._hoisted, self.constant)

    def unique(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._counts[wanted] += 1
            name = f"{wanted}_{self._counts[wanted]}"
        self._taken.add(name)
        return name

    def constant(self, data: np.ndarray) -> str:
        literal = Literal(data)
        if literal not in self._constants:
            self._constants[literal] = name = self.unique("constant")
            self.initializers[name] = literal.data
        return self._constants[literal]

    def main(
        self, graph: Graph, title: str, given: Sequence[str], inputs: int, outputs: Sequence[str]
    ) -> onnx.GraphProto:
        """`given` names the graph's inputs, of which those after `inputs` are initializers."""
        typed = [(name, var.type) for name, var in zip(given[:inputs], graph.inputs)]
        self._sizes.read_from(typed)
        results = self._apply(graph, given, dict(zip(graph.outputs, outputs)))
        for result, name in zip(results, outputs):
            if result != name:
                self._emit("Identity", [result], [name])
        ends = [_described(name, var.type) for name, var in zip(outputs, graph.outputs)]
        return helper.make_graph(self._nodes, title, [_described(*each) for each in typed], ends)

    def _emit(self, kind: str, inputs: Sequence[str], outputs: Sequence[str], **rest: Any) -> None:
        name = self.unique(rest.pop("label", None) or f"{kind}_node")
        self._nodes.append(helper.make_node(kind, inputs, outputs, name, **rest))

    def _op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        self._emit(kind, inputs, [output := self.unique(kind)], **attributes)
        return output

    def _hoisted(self, kind: str, *inputs: str, **attributes: Any) -> str:
        inner, self._nodes = self._nodes, self._outermost
        output = self._op(kind, *inputs, **attributes)
        self._nodes = inner
        return output

    def _apply(
        self, graph: Graph, operands: Sequence[str], wanted: dict[Var, str] | None = None
    ) -> list[str]:
        """Write a graph's nodes where the writer stands, and give the names of its results."""
        names, checks = dict(zip(graph.inputs, operands, strict=True)), []
        wanted = dict(wanted or {})
        if graph.outputs and any(node.primitive is table.keep for node in graph.nodes):
            wanted.pop(graph.outputs[0], None)
        for node in graph.nodes:
            inputs = [names[var] for var in node.inputs]
            if node.primitive is table.keep:
                checks += inputs
            elif node.primitive is table.operator or node.primitive in control.CONTROL:
                stem = node.params.get("name", node.primitive.name)
                outputs = [wanted.get(var) or self.unique(stem) for var in node.outputs]
                names.update(zip(node.outputs, outputs))
                if outputs:
                    _WRITERS[node.primitive](self, inputs, outputs, **node.params)
            else:
                names[node.outputs[0]] = self._known(node)
        results = [names[var] for var in graph.outputs]
        if checks and results:
            results[0] = self._after(checks, results[0])
        return results

    def _known(self, node: Node) -> str:
        if node.primitive is shapes.constant:
            return self.constant(node.params["value"].data)
        if node.primitive is shapes.size_value:
            return self._sizes.scalar(node.params["size"])
        return self._sizes.vector(node.params["sizes"])

    def _after(self, zeros: list[str], value: str) -> str:
        """The value, made to depend on checks so that no runtime drops them."""
        total = zeros[0]
        for zero in zeros[1:]:
            total = self._op("Add", total, zero)
        return self._op("Gather", self._op("Unsqueeze", value, self._sizes.vector((0,))), total)

    def _operator(self, inputs: list[str], outputs: list[str], **params: Any) -> None:
        for place in params["absent"]:
            inputs.insert(place, "")
        attributes = {
            key: element_type(value) if isinstance(value, np.dtype) else value
            for key, value in params["attributes"]
        }
        self._emit(params["name"], inputs, outputs, **attributes)

    def _body(self, takes: Sequence[Type], gives: Sequence[Type], write: Any) -> onnx.GraphProto:
        """A subgraph, whose nodes `write` makes from the names of its inputs."""
        inputs = [self.unique("operand") for _ in takes]
        outer, self._nodes = self._nodes, []
        # Each output needs a node of its own in the subgraph.
        outputs = [self._op("Identity", result) for result in write(*inputs)]
        nodes, self._nodes = self._nodes, outer
        first, last = list(map(_described, inputs, takes)), list(map(_described, outputs, gives))
        return helper.make_graph(nodes, self.unique("body"), first, last)

    def _scan(self, inputs: list[str], outputs: list[str], **params: Any) -> None:
        loop = ScanBody.of(**params)
        if is_name(loop.length) or at_most(1, loop.length):
            return self._steps(loop, inputs, outputs)
        # ONNX Runtime fails on a Scan of no steps, which one over `x[1:]` is for a single row.
        stacks = [Type(y.dtype, (loop.length, *y.shape)) for y in loop.ys]

        def some() -> list[str]:
            self._steps(loop, inputs, results := [self.unique("scan") for _ in outputs])
            return results

        def none() -> list[str]:
            start = split(inputs, len(loop.consts), len(loop.carries))[1]
            return start + list(map(self._empty, stacks))

        gives = _types(loop.carries) + stacks
        then, otherwise = self._body([], gives, some), self._body([], gives, none)
        runs = self._op("Greater", *map(self._sizes.scalar, (loop.length, 0)))
        return self._emit("If", [runs], outputs, then_branch=then, else_branch=otherwise)

    def _empty(self, type: Type) -> str:
        zeros = self._op("ConstantOfShape", self._sizes.vector(type.shape))
        return self._op("Cast", zeros, to=element_type(type.dtype))

    def _steps(self, loop: ScanBody, inputs: list[str], outputs: list[str]) -> None:
        consts, start, xs = split(inputs, len(loop.consts), len(loop.carries))
        takes, gives = _types(loop.carries + loop.rows), _types(loop.body.outputs)
        body = self._body(takes, gives, lambda *names: self._apply(loop.body, [*consts, *names]))
        directions = {"scan_input_directions": len(xs), "scan_output_directions": len(loop.ys)}
        backward = {key: [1] * count for key, count in directions.items() if loop.reverse and count}
        self._emit("Scan", start + xs, outputs, body=body, num_scan_inputs=len(xs), **backward)

    def _while(
        self, inputs: list[str], outputs: list[str], test: Graph, body: Graph, consts: int
    ) -> None:
        fixed, start = split(inputs, consts)
        carry = _types(body.outputs)

        def step(_count: str, _going: str, *names: str) -> list[str]:
            updated = self._apply(body, [*fixed, *names])
            return self._apply(test, fixed + updated) + updated

        graph = self._body([_COUNT, FLAG, *carry], [FLAG, *carry], step)
        self._emit("Loop", ["", *self._apply(test, inputs), *start], outputs, body=graph)

    def _cond(self, inputs: list[str], outputs: list[str], branches: Sequence[Graph]) -> None:
        graphs = {
            key: self._body([], _types(b.outputs), lambda b=b: self._apply(b, inputs[1:]))
            for key, b in zip(("else_branch", "then_branch"), branches)
        }
        self._emit("If", inputs[:1], outputs, **graphs)


def _types(values: Sequence[Var]) -> list[Type]:
    return [var.type for var in values]


_WRITERS: dict[Any, Any] = {
    table.operator: Writer._operator,
    control.scan: Writer._scan,
    control.while_: Writer._while,
    control.cond: Writer._cond,
}
