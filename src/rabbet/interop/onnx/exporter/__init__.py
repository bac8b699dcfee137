"""Rabbet to ONNX: `capture` traces, `translation` rewrites, and `protos` and `files` write."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from onnx import helper

from rabbet.base import dtypes
from rabbet.base.collector import collector_paused
from rabbet.base.errors import DTypeError, TraceError
from rabbet.base.version import __version__
from rabbet.graph.builder import level, thread
from rabbet.graph.nodes import Graph
from rabbet.interop.onnx.exporter.capture import DRAWS, Captured, Obstacle, capture, data_of, listed
from rabbet.interop.onnx.exporter.files import save
from rabbet.interop.onnx.exporter.operators.table import OPSET
from rabbet.interop.onnx.exporter.protos import Writer
from rabbet.interop.onnx.exporter.translation import translate, untranslated
from rabbet.nn.parameter import Parameter
from rabbet.primitives.random import threefry

_IR_VERSION = 9  # the one that came with the opset, since runtimes refuse any newer than their own
_LACKS = "ONNX has no"


def export(
    model_or_function: Callable[..., Any], path: str | os.PathLike[str], /, *specs: Any
) -> None:
    """Write a Module or a function to an ONNX file, with its weights as they are now.

    Give an `rb.Spec` or an example array for each argument, or a tuple, list or dict of them. A
    named size stays symbolic. Any other argument, such as None or a number, is fixed in the file.

        rabbet.onnx.export(model.eval(), "model.onnx", rb.Spec(("batch", 3, 224, 224)))
    """
    if not callable(model_or_function) or isinstance(model_or_function, type):
        raise DTypeError(f"export takes a Module or a function first, not {model_or_function!r}")
    if not isinstance(path, str | os.PathLike):
        raise DTypeError(f"export takes the file's path second, not {path!r}")
    if thread.trace is not None:
        raise TraceError(f"export is called inside {thread.trace.kind}. Call it outside.")
    title = getattr(model_or_function, "__name__", type(model_or_function).__name__)
    with collector_paused(), level(None):
        captured = capture(model_or_function, specs)
        graph = translate(captured.graph)
    if obstacles := _obstacles(captured, graph):
        raise TraceError(_refusal(title, obstacles, captured))

    writer, count = Writer(), len(captured.inputs)
    names, kinds = list(map(writer.unique, captured.inputs)), {}
    for var, (name, handle) in zip(graph.inputs[count:], captured.weights):
        names.append(writer.unique(name))
        if graph.users[var] or var in graph.outputs:
            writer.initializers[names[-1]] = data_of(handle)
            kinds[names[-1]] = "PARAMETER" if isinstance(handle, Parameter) else "BUFFER"
    model = helper.make_model(
        writer.main(graph, title, names, count, list(map(writer.unique, captured.outputs))),
        opset_imports=[helper.make_opsetid("", OPSET)],
        ir_version=_IR_VERSION,
        producer_name="rabbet",
        producer_version=__version__,
    )
    save(model, writer.initializers, kinds, Path(path))


def _obstacles(captured: Captured, graph: Graph) -> list[Obstacle]:
    found = [
        Obstacle(DRAWS if node.primitive is threefry else f"{_LACKS} {words}", node.source)
        for words, node in untranslated(graph)
    ]
    if any(var.dtype in dtypes.COMPLEX for var in graph.inputs[: len(captured.inputs)]):
        found.append(Obstacle(f"{_LACKS} complex numbers", None))
    return captured.effects + found


def _refusal(title: str, obstacles: Iterable[Obstacle], captured: Captured) -> str:
    places: dict[str, dict[str, None]] = {}
    for what, source in obstacles:
        places.setdefault(what, {}).update({str(source): None} if source else {})
    lines = [f"cannot export {title} to ONNX:"]
    lines += [f"  - {what}{', at ' * bool(at)}{listed([*at])}" for what, at in places.items()]
    lacks = [what.startswith(_LACKS) for what in places]
    if captured.effects and captured.training:
        lines.append("The model is in training mode: call model.eval() first.")
    if not all(lacks):
        lines.append("A file keeps no state: take state and noise as arguments, and return state.")
    if any(lacks):
        lines.append("Write what ONNX lacks in other operations, or do it outside the model.")
    return "\n".join(lines)
