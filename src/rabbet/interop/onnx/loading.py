"""`rabbet.onnx.load`, and the Module that it gives."""

import os
from collections.abc import Container
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from onnx import ModelProto

from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.arrays.stateful import stored
from rabbet.base.collector import collector_paused
from rabbet.base.errors import DTypeError, RabbetError, TraceError
from rabbet.graph.builder import thread
from rabbet.graph.values import Const
from rabbet.interop.onnx import evaluator, reader
from rabbet.interop.onnx.errors import locate
from rabbet.interop.onnx.graphs import Edge, Graph
from rabbet.interop.onnx.inputs import Declared, declared, fitted
from rabbet.interop.onnx.patterns import recognize_layers
from rabbet.interop.onnx.quantized_layers import recognize_quantized
from rabbet.interop.onnx.translation import Translation
from rabbet.interop.onnx.values import as_array
from rabbet.interop.onnx.weights import Role, Weight, take_weights
from rabbet.nn.module import Module
from rabbet.nn.parameter import Parameter
from rabbet.primitives.shapes import identity

_DEEPEST = 24  # Modules within each other; the rest of a longer name stays in one piece


@dataclass(frozen=True, eq=False, slots=True)
class Program:
    """All of a model but its weights. It never changes, and `jit` does not look inside."""

    source: str
    graph: Graph
    inputs: list[Declared]
    outputs: list[str]
    places: dict[Edge, tuple[str, ...]]  # the attributes that lead from the Module to each weight

    def __deepcopy__(self, memo: Any) -> Self:
        return self


class Weights(Module):
    """The weights whose names start alike."""


class Loaded(Module):
    """What `rabbet.onnx.load` gives."""

    _program: Program = None  # type: ignore[assignment]

    def __init__(self, program: Program) -> None:
        self._program, self.training = program, False

    def extra_repr(self) -> str:
        program = self._program
        return f"({', '.join(map(str, program.inputs))}) -> {', '.join(program.outputs)}"

    def _rabbet_arguments(self) -> list[str]:
        return [each.name for each in self._program.inputs]

    def _rabbet_results(self) -> list[str]:
        return self._program.outputs

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        program, weights = self._program, {}
        for edge in program.graph.captured:
            found = self
            for name in program.places[edge]:
                found = getattr(found, name)
            weights[edge] = found
        try:
            inputs = fitted(program.inputs, args, kwargs)
            results = evaluator.run(program.graph, weights, self.compute_dtype, *inputs)
        except RabbetError as error:
            locate(error, program.source)
            raise
        return _own(results[0]) if len(results) == 1 else tuple(map(_own, results))


def _own(result: Any) -> Any:
    """An array that is no input, weight or other result, so that writing to it changes none."""
    if isinstance(result, list):
        return list(map(_own, result))
    return None if result is None else wrap(identity(as_value(as_array(result))))


@collector_paused()
def load(path: str | os.PathLike[str] | ModelProto) -> Module:
    """An ONNX file, or a `ModelProto`, as a Module whose float weights are Parameters.

    Call it with the inputs in order or by name. It gives one array, or a tuple of several.
    """
    if not isinstance(path, str | os.PathLike | ModelProto):
        raise DTypeError(f"onnx.load takes the path of a file, not {type(path).__name__}")
    if thread.trace is not None:
        raise TraceError(f"onnx.load is called inside {thread.trace.kind}. Call it outside.")
    name = "the ONNX model" if isinstance(path, ModelProto) else os.fspath(path)
    try:
        return _built(name, reader.read(path if isinstance(path, ModelProto) else Path(path)))
    except RabbetError as error:
        locate(error, name)
        raise


def _built(source: str, checked: reader.Checked) -> Loaded:
    translation, proto = Translation(checked), checked.model.graph
    graph, inputs = translation.graph(), []
    types = {value.name: value.type for value in proto.input}
    for edge in graph.inputs:
        with translation.at(f"the input {edge.name!r}"):
            inputs.append(declared(edge.name, types[edge.name]))
    for value in proto.output:
        with translation.at(f"the output {value.name!r}"):
            declared(value.name, value.type)
    translation.refuse_missing()
    weights = take_weights(graph, translation.initializers, checked.kinds)
    recognize_quantized(graph)
    recognize_layers(graph)
    graph.prune()
    program = Program(source, graph, inputs, [str(value.name) for value in proto.output], {})
    model = Loaded(program)
    for name, weight in (named := _named(weights)).items():
        program.places[weight.edge] = place = _place(name, named)
        _put(model, place, weight)
    return model


def _named(weights: list[Weight]) -> dict[str, Weight]:
    """By their own names, but for one that a Module has a use for, or that two graphs both have."""
    named: dict[str, Weight] = {}
    for number, weight in enumerate(weights):
        name = weight.edge.name
        while name in named or not _is_free(name):
            name += f"_{number}"
        named[name] = weight
    return named


def _is_free(name: str) -> bool:
    return bool(name) and not hasattr(Loaded, name) and not name[:2] == name[-2:] == "__"


def _place(name: str, names: Container[str]) -> tuple[str, ...]:
    """A name, split at each dot where there can be a Module, so that `model.fc.weight` works."""
    place: list[str] = []
    while len(place) < _DEEPEST:
        head, _, rest = name.partition(".")
        if not (_is_free(head) and _is_free(rest)) or ".".join([*place, head]) in names:
            break
        place.append(head)
        name = rest
    return (*place, name)


def _put(owner: Module, place: tuple[str, ...], weight: Weight) -> None:
    for name in place[:-1]:
        if name not in stored(owner):
            owner.add_module(name, Weights().eval())
        owner = getattr(owner, name)
    name = place[-1]
    if weight.role is Role.PARAMETER:
        array: Any = Parameter(np.zeros((), weight.data.dtype))
        array._value = Const(weight.data)  # The constructor would copy it.
    else:
        array = wrap(Const(weight.data))
        owner._buffers += (name,)
        owner._unsaved += (name,) * (weight.role is Role.UNSAVED)
    setattr(owner, name, array)
