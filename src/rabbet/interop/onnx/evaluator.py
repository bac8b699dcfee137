"""Running a Graph, one operator at a time, at the caller's level: eagerly, or into a trace."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from rabbet.arrays import Array, asarray
from rabbet.arrays.devices import CPU
from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.base.errors import DTypeError, FormatError, RabbetError, ShapeError
from rabbet.graph.builder import open_devices, thread
from rabbet.interop.onnx import values
from rabbet.interop.onnx.arithmetic import symbolically
from rabbet.interop.onnx.errors import Unsupported, locate
from rabbet.interop.onnx.graphs import Edge, Graph, Node
from rabbet.interop.onnx.operators import TABLE
from rabbet.interop.onnx.operators.table import Kind, Parameter, signature_of

# What computes in the dtype given to `autocast`. Its results return to the types of the file.
_PRODUCTS = frozenset(
    ["Attention", "Conv", "ConvTranspose", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"]
)
_find = functools.lru_cache(1024)(TABLE.find)


def function_of(node: Node) -> Callable[..., Any]:
    function = node.layer or _find(node.operator, node.opset)
    assert function is not None
    return function


def parameters_of(node: Node) -> list[Parameter]:
    """The one that takes each input."""
    signature = signature_of(function_of(node))
    rest = [] if signature.variadic is None else [signature.variadic] * len(node.inputs)
    return [*signature.inputs, *rest][: len(node.inputs)]


def run(graph: Graph, outer: Mapping[Edge, Any], autocast: DType | None, *inputs: Any) -> list[Any]:
    if len(inputs) != len(graph.inputs):
        raise FormatError(f"its graph takes {len(graph.inputs)} inputs, not {len(inputs)}")
    held = {edge: outer[edge] for edge in graph.captured} | dict(zip(graph.inputs, inputs))
    for node in graph.nodes:
        try:
            results = _results(node, held, autocast)
        except RabbetError as error:
            locate(error, node.label)
            raise
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            # The checker lets pass attributes that make no sense, such as a stride of 0.
            raise FormatError(
                f"{node.label} cannot run with these inputs and attributes: {error!r}"
            ) from error
        for number, edge in enumerate(node.outputs):
            if edge is not None:
                if number >= len(results):
                    raise Unsupported(f"{node.label}: Rabbet lacks its output {edge.name!r}")
                held[edge] = results[number]
        for edge in node.last_reads:
            del held[edge]
    return [_value(edge, held) for edge in graph.outputs]


def _value(edge: Edge | None, held: Mapping[Edge, Any]) -> Any:
    return None if edge is None else held[edge] if edge.data is None else edge.data


def _results(node: Node, held: Mapping[Edge, Any], autocast: DType | None) -> list[Any]:
    keywords = {
        name: functools.partial(run, value, held, autocast) if type(value) is Graph else value
        for name, value in node.attributes.items()
    }

    def apply(operands: list[Any]) -> list[Any]:
        arguments = list(map(_argument, parameters_of(node), operands))
        if open_devices and thread.trace is None:
            arguments = _on_one_device(arguments)
        if autocast is not None and node.operator in _PRODUCTS:
            result = _in_dtype(autocast, node, arguments, keywords)
        else:
            result = function_of(node)(*arguments, **keywords)
        if result is None and node.spelt_out is not None:
            return run(node.spelt_out, held, autocast)
        return list(result) if isinstance(result, tuple) else [result]

    operands = [_value(edge, held) for edge in node.inputs]
    if values.Symbolic in map(type, operands):
        return symbolically(node, operands, apply) or apply(operands)
    return apply(operands)


def _argument(parameter: Parameter, value: Any) -> Any:
    name, kind, default, _ = parameter
    if value is None:
        if default is inspect.Parameter.empty:
            raise FormatError(f"its input {name} is left out")
        return default
    if kind in (Kind.ARRAY, Kind.BUFFER):
        return values.as_array(value)
    if kind is Kind.KNOWN:
        return values.known(value, name)
    if kind is Kind.INTS:
        return values.numbers(value, name)
    if kind is Kind.INT:
        if len(items := values.numbers(value, name)) != 1:
            raise ShapeError(f"its input {name} must be one number, not {len(items)}")
        return items[0]
    if kind is Kind.SEQUENCE and not isinstance(value, list):
        raise DTypeError(f"its input {name} must be a sequence, not a tensor")
    return value


def _on_one_device(arguments: list[Any]) -> list[Any]:
    """Eagerly, what comes of constants and shapes is made on the CPU, wherever the model is."""
    device = next((x.device for x in arguments if isinstance(x, Array) and x.device != CPU), CPU)
    return [asarray(x, device=device) if isinstance(x, Array) else x for x in arguments]


def _in_dtype(dtype: DType, node: Node, arguments: list[Any], keywords: dict[str, Any]) -> Any:
    """Masks and scales keep their width: float32's lowest number would become -inf."""

    def cast(x: Any, to: DType) -> Any:
        return x.astype(to) if isinstance(x, Array) and x.dtype in dtypes.FLOAT else x

    narrowed = [
        cast(x, dtype) if parameter.kind is Kind.ARRAY and parameter.name != "attn_mask" else x
        for parameter, x in zip(parameters_of(node), arguments)
    ]
    result, declared = function_of(node)(*narrowed, **keywords), arguments[0].dtype
    if isinstance(result, tuple):
        return tuple(cast(x, declared) for x in result)
    return cast(result, declared)
