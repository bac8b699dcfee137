"""From a file to a model that the `onnx` package has checked, and the arrays of its tensors."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto

from rabbet.base.errors import FormatError
from rabbet.graph.builder import MOST_NODES
from rabbet.interop.onnx import tensors, wire
from rabbet.interop.onnx.errors import Unsupported, listed

# The checker stops at the first operator of ONNX's own domains that it does not know. In this one
# it lets them pass, and the translation lists them all.
UNREGISTERED = "unregistered"
_OWN_DOMAINS = ("", "ai.onnx.ml", "ai.onnx.training")
_DEEPEST = 40  # functions and graphs within each other, for Python's stack
_IN_MEMORY = "#"  # how ONNX marks a location that is no file
_PYTORCH_KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
# PyTorch exports a real signal without its last axis, and runtimes take that.
_TOLERATED = re.compile(r"op_type:STFT\b.*\(signal\) must have rank 3")

FunctionKey = tuple[str, str, str]


class Checked(NamedTuple):
    model: ModelProto  # with inferred types, and without the data of large tensors
    arrays: list[np.ndarray]
    kinds: dict[
        str, str
    ]  # what its exporter says an initializer was: PARAMETER, BUFFER or CONSTANT

    def array(self, tensor: TensorProto) -> np.ndarray:
        if tensor.data_location != TensorProto.EXTERNAL or tensor.data_type not in tensors.DTYPES:
            return tensors.from_message(tensor)
        return self.arrays[int(tensor.external_data[0].value.removeprefix(_IN_MEMORY))]


def read(source: Path | ModelProto) -> Checked:
    if isinstance(source, ModelProto):
        model = ModelProto()
        model.CopyFrom(source)
        arrays = _take_arrays(model, None, None, {})
    else:
        with open(source, "rb") as file:
            message, spans = wire.skim(file, os.fstat(file.fileno()).st_size)
            try:
                model = ModelProto.FromString(message)
            except (DecodeError, UnicodeDecodeError):
                raise FormatError("it is not an ONNX model, or is damaged") from None
            arrays = _take_arrays(model, source, file, spans)
    if not model.HasField("graph"):
        raise FormatError("it is not an ONNX model: it has no graph")
    _settle_domains(model)
    _check_expansion(model)
    kinds = _kinds(model)
    return Checked(_checked(model), arrays, kinds)


def _kinds(model: ModelProto) -> dict[str, str]:
    graph = model.graph
    if model.producer_name == "rabbet":
        return {tensor.name: tensor.doc_string for tensor in graph.initializer}
    notes = [(value.name, note) for value in graph.value_info for note in value.metadata_props]
    return {name: note.value for name, note in notes if note.key == _PYTORCH_KIND}


def graphs_of(node: NodeProto) -> list[GraphProto]:
    found = []
    for attribute in node.attribute:
        found += [attribute.g] if attribute.HasField("g") else []
        found += attribute.graphs
    return found


def key_of(function: FunctionProto) -> FunctionKey:
    return function.domain, function.name, function.overload


def _scopes(model: ModelProto) -> Iterator[GraphProto | FunctionProto]:
    pending = [*model.functions, model.graph]
    while pending:
        yield (scope := pending.pop())
        pending += [graph for node in scope.node for graph in graphs_of(node)]
        if isinstance(scope, FunctionProto):
            pending += [default.g for default in scope.attribute_proto if default.HasField("g")]


def _tensors(scope: GraphProto | FunctionProto) -> Iterator[tuple[str, TensorProto]]:
    """Each with a name for messages. A graph's initializers come first."""
    attributes = [(node.output[:1], each) for node in scope.node for each in node.attribute]
    if isinstance(scope, GraphProto):
        yield from ((tensor.name, tensor) for tensor in scope.initializer)
    else:
        attributes += [([], each) for each in scope.attribute_proto]
    for names, attribute in attributes:
        for tensor in [attribute.t] * attribute.HasField("t") + list(attribute.tensors):
            yield next(iter(names), attribute.name), tensor


def _take_arrays(
    model: ModelProto, path: Path | None, file: BinaryIO | None, spans: dict[int, wire.Span]
) -> list[np.ndarray]:
    """Read every large tensor, and leave its number in its place. Small ones end up in place."""
    arrays: list[np.ndarray] = []
    taken: Counter[Path] = Counter()
    faults = []
    for depth, scope in enumerate(_scopes(model)):
        for number, (name, tensor) in enumerate(_tensors(scope)):
            span = None if depth else spans.get(number)
            external = tensor.data_location == TensorProto.EXTERNAL
            try:
                if external:
                    data = tensors.from_external(tensor, path, taken)
                elif file is not None and span is not None:
                    data = tensors.from_file(tensor, file, span)
                else:
                    data = tensors.from_message(tensor)
            except FormatError as error:
                faults.append(f"the tensor {name!r}: {error}")
            except Unsupported:  # The translation lists it, with all else that is missing.
                # Strings that are in place stay, since inference compares their shapes.
                if external or span is not None or tensor.data_type != TensorProto.STRING:
                    _refer(tensor, 0)
            else:
                if data.nbytes >= wire.LARGE:
                    _refer(tensor, len(arrays))
                    arrays.append(data)
                elif external or span is not None:
                    _clear_data(tensor)
                    tensor.raw_data = onnx.numpy_helper.from_array(data).raw_data
    if faults:
        raise FormatError(listed(faults))
    return arrays


def _clear_data(tensor: TensorProto) -> None:
    for field in tensor.DESCRIPTOR.fields:
        if field.name not in ("name", "dims", "data_type", "doc_string"):
            tensor.ClearField(field.name)


def _refer(tensor: TensorProto, number: int) -> None:
    _clear_data(tensor)
    if tensor.data_type == TensorProto.STRING:  # which may not be stored elsewhere
        tensor.dims[:] = [0]
    else:
        tensor.data_location = TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value=f"{_IN_MEMORY}{number}")


def _settle_domains(model: ModelProto) -> None:
    """Spell the default domain one way, and move what the checker does not know out of its way."""
    owners: list[ModelProto | FunctionProto] = [model, *model.functions]
    for owner in owners:
        for entry in owner.opset_import:
            _check_text([entry.domain])
            entry.domain = "" if entry.domain == "ai.onnx" else entry.domain
            if not 0 <= entry.version < 2**31:
                raise FormatError(f"it imports the opset {entry.version}, which cannot be")
            if not entry.domain and entry.version > (newest := onnx.defs.onnx_opset_version()):
                raise Unsupported(
                    f"it has opset {entry.version}, and the onnx package knows those up to "
                    f"{newest}. Upgrade it."
                )
        owner.opset_import.add(domain=UNREGISTERED, version=1)
    opsets = {entry.domain: entry.version for o in owners[::-1] for entry in o.opset_import}
    local = set(map(key_of, model.functions))
    for scope in _scopes(model):
        if isinstance(scope, GraphProto):
            _check_text(each.name for each in (*scope.input, *scope.initializer))
        for node in scope.node:
            names = [attribute.name for attribute in node.attribute]
            _check_text([node.op_type, node.domain, *node.output, *names])
            domain = node.domain = "" if node.domain == "ai.onnx" else node.domain
            own = domain in _OWN_DOMAINS and (domain, node.op_type, node.overload) not in local
            if own and domain in opsets and not onnx.defs.has(node.op_type, opsets[domain], domain):
                node.domain = UNREGISTERED


def _check_text(names: Iterable[str | bytes]) -> None:
    for name in names:
        if not isinstance(name, str):
            raise FormatError(f"it is damaged: the name {name!r} is not UTF-8")


def _check_expansion(model: ModelProto) -> None:
    """A few functions that each call the next twice would outgrow any memory."""
    functions = {key_of(function): function for function in model.functions}
    sizes: dict[tuple[FunctionKey, int], int] = {}

    def size(scope: GraphProto | FunctionProto, depth: int) -> int:
        if depth > _DEEPEST:
            raise FormatError(f"{scope.name!r} calls itself, or lies over {_DEEPEST} calls deep")
        total = len(scope.node)
        if isinstance(scope, FunctionProto):
            total += sum(size(default.g, depth + 1) for default in scope.attribute_proto)
        for node in scope.node:
            total += sum(size(graph, depth + 1) for graph in graphs_of(node))
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                if (key, depth) not in sizes:
                    sizes[key, depth] = size(functions[key], depth + 1)
                total += sizes[key, depth]
        return total

    if (total := size(model.graph, 0)) > MOST_NODES:
        raise FormatError(f"it expands to {total:,} nodes, and the most is {MOST_NODES:,}")


def _checked(model: ModelProto) -> ModelProto:
    """The model with inferred types.

    Shapes that it declares for anything but its inputs are dropped. Those of real files are often
    stale, and nothing depends on them.
    """
    graph = model.graph
    shapeless: list[Any] = [
        value.type.tensor_type
        for value in (*graph.input, *graph.output)
        if value.type.HasField("tensor_type") and not value.type.tensor_type.HasField("shape")
    ]
    graph.name = "graph"
    try:
        for declared in shapeless:  # The checker wants a rank, which runtimes do without.
            declared.shape.SetInParent()
        onnx.checker.check_model(model, skip_opset_compatibility_check=True)
        for declared in shapeless:
            declared.ClearField("shape")
        for depth, scope in enumerate(_scopes(model)):
            scope.ClearField("value_info")
            if isinstance(scope, GraphProto):
                for value in (*scope.output, *(scope.input if depth else ())):
                    if value.type.HasField("tensor_type"):
                        value.type.tensor_type.ClearField("shape")
        return _inferred(model)
    except (
        onnx.checker.ValidationError,
        onnx.shape_inference.InferenceError,
        ValueError,  # and the next two: how C++'s own exceptions arrive
        IndexError,
        RuntimeError,
    ) as error:
        raise FormatError(f"it is not consistent: {' '.join(str(error).split())[:2000]}") from None


def _inferred(model: ModelProto) -> ModelProto:
    try:
        return onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError as error:
        # Only the first line tells: what reads a node that failed has no type, and fails too.
        if not _TOLERATED.search(str(error).partition("\n")[0]):
            raise
    return onnx.shape_inference.infer_shapes(model, check_type=True)
