"""ONNX nodes, written directly. Rabbet has no strings, so what reads cells cannot be traced."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

DOUBLE, FLOAT = onnx.TensorProto.DOUBLE, onnx.TensorProto.FLOAT
INT64, BOOL, STRING = onnx.TensorProto.INT64, onnx.TensorProto.BOOL, onnx.TensorProto.STRING
ML_OPSET = helper.make_opsetid("ai.onnx.ml", 4)


def _binary(kind: str) -> Callable[["Value", Any], "Value"]:
    return lambda x, y: x.op(kind, y)


class Value:
    """A tensor in a graph. A Python float beside it is a float64, and an int an int64."""

    def __init__(self, builder: "Builder", name: str) -> None:
        self.builder, self.name = builder, name

    __add__, __sub__, __mul__ = _binary("Add"), _binary("Sub"), _binary("Mul")
    __truediv__, __and__, __or__ = _binary("Div"), _binary("And"), _binary("Or")
    __lt__, __gt__, equals = _binary("Less"), _binary("Greater"), _binary("Equal")

    def __invert__(self) -> "Value":
        return self.op("Not")

    def __floordiv__(self, divisor: float) -> "Value":
        return (self / float(divisor)).op("Floor")

    def __mod__(self, divisor: float) -> "Value":
        return self - self // divisor * float(divisor)

    def op(self, kind: str, *others: Any, **attributes: Any) -> "Value":
        """The result of an operator whose first input is this."""
        return self.builder.node(kind, [self, *others], **attributes)[0]

    def cast(self, element: int) -> "Value":
        return self.op("Cast", to=element)

    def where(self, chosen: Any, other: Any) -> "Value":
        return self.op("Where", chosen, other)

    def column(self, place: "int | Value") -> "Value":
        return self.op("Gather", place, axis=1)

    def as_column(self) -> "Value":
        return self.op("Unsqueeze", [1])

    def matches(self, pattern: str) -> "Value":
        """Whether each whole string fits a pattern in RE2's syntax, whose dot is any character."""
        return self.op("RegexFullMatch", pattern=f"(?s){pattern}")

    def looked_up(self, table: Mapping[Any, Any], default: Any) -> "Value":
        """What a table, which is not empty, has for each element."""
        parts = {"keys": list(table), "values": list(table.values()), "default": [default]}
        tensors = {f"{key}_tensor": _tensor(values) for key, values in parts.items()}
        return self.op("LabelEncoder", domain=ML_OPSET.domain, **tensors)

    def refusing(self, wrong: "Value", message: str) -> "Value":
        """This value, but the runtime fails with `message` if any element is `wrong`.

        ONNX has no assertion. An index out of range is an error, which quotes the node's name.
        """
        (passed,) = self.builder.node("Gather", [[True], wrong.cast(INT64)], name=message)
        return passed.where(self, self)


def _tensor(values: Any, name: str | None = None) -> onnx.TensorProto:
    is_text = isinstance(values[0] if isinstance(values, list) else values, str)
    return numpy_helper.from_array(np.array(values, object if is_text else None), name)


def joined(values: Sequence[Value], axis: int) -> Value:
    return values[0].op("Concat", *values[1:], axis=axis)


class Builder:
    """A graph's nodes. Its constants are in the outermost graph, where every body sees them."""

    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self._constants: dict[bytes, str] = {}
        self._numbers = itertools.count()

    def _fresh(self) -> Value:
        return Value(self, f"rabbet/{next(self._numbers)}")

    def _name(self, operand: Any) -> str:
        if isinstance(operand, Value):
            return operand.name
        if (key := _tensor(operand).SerializeToString()) not in self._constants:
            self._constants[key] = self._fresh().name
            self.initializers.append(_tensor(operand, self._constants[key]))
        return self._constants[key]

    def node(self, kind: str, inputs: Iterable[Any], count: int = 1, **rest: Any) -> list[Value]:
        """The `count` results of an operator. An input that is no Value becomes a constant."""
        names, outputs = list(map(self._name, inputs)), [self._fresh() for _ in range(count)]
        self.nodes.append(helper.make_node(kind, names, [each.name for each in outputs], **rest))
        return outputs

    def name(self, value: Value, name: str) -> None:
        """Give a value a second name."""
        self.nodes.append(helper.make_node("Identity", [value.name], [name]))

    def _body(
        self, function: Callable[..., list[Value]], takes: list[tuple[int, int]], gives: list[int]
    ) -> onnx.GraphProto:
        """`takes` has each argument's element type and rank, and `gives` each result's type."""
        outer, self.nodes = self.nodes, []
        arguments = [self._fresh() for _ in takes]
        results = [result.op("Identity") for result in function(*arguments)]
        nodes, self.nodes = self.nodes, outer
        describe = helper.make_tensor_value_info
        inputs = [
            describe(x.name, kind, [None] * rank) for x, (kind, rank) in zip(arguments, takes)
        ]
        outputs = [describe(x.name, kind, None) for x, kind in zip(results, gives)]
        return helper.make_graph(nodes, self._fresh().name, inputs, outputs)

    def if_any(self, mask: Value, then: Callable[[], Value], otherwise: Value, kind: int) -> Value:
        """What `then` gives if any of `mask` is true. Its nodes do not run for other inputs."""
        branches = {
            "then_branch": self._body(lambda: [then()], [], [kind]),
            "else_branch": self._body(lambda: [otherwise], [], [kind]),
        }
        return (mask.cast(INT64).op("ReduceSum", keepdims=0) > 0).op("If", **branches)

    def repeat(self, count: Value, step: Callable[[Value, Value], Value], texts: Value) -> Value:
        """A vector of strings after `texts = step(number, texts)` for each number below `count`."""
        takes: list[tuple[int, int]] = [(INT64, 0), (BOOL, 0), (STRING, 1)]
        body = self._body(lambda number, go, x: [go, step(number, x)], takes, [BOOL, STRING])
        return count.op("Loop", True, texts, body=body)
