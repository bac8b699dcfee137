"""ONNX's standard `Backend` interface over `load`, as a class and as this module's functions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base

from rabbet.arrays import Array
from rabbet.base.errors import DeviceError
from rabbet.interop.onnx.errors import Unsupported
from rabbet.interop.onnx.loading import load

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class BackendRep(base.BackendRep):
    """A loaded model, which is run eagerly."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self._module = load(model)
        names = [output.name for output in model.graph.output]
        self._outputs, self._count = base.namedtupledict("Outputs", names), len(names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """NumPy arrays, by position or name, for inputs in a sequence, a dict, or one alone."""
        if isinstance(inputs, Mapping):
            results = self._module(**inputs)
        else:
            results = self._module(*(inputs if isinstance(inputs, Sequence) else [inputs]))
        return self._outputs(*map(_on_host, [results] if self._count == 1 else results))


def _on_host(result: Array | list[Any] | None) -> Any:
    if isinstance(result, list):
        return [_on_host(item) for item in result]
    return None if result is None else np.array(result)


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        """Whether this is "CPU". For a GPU, move the Module that `load` gives."""
        return device in ("CPU", "CPU:0")

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        """Whether the model loads: Rabbet has its operators, options and types."""
        try:
            cls.prepare(model, device)
        except (Unsupported, DeviceError):
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """The loaded model, whose `run(inputs)` gives its outputs."""
        if not cls.supports_device(device):
            raise DeviceError(
                f"rabbet.onnx.backend runs on the device 'CPU', not {device!r}. For a GPU, call "
                "`to` on the Module that rabbet.onnx.load gives."
            )
        return BackendRep(model)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Any = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """The outputs of one node, in the opset `opset_version` or else the newest."""
        names = [name for name in node.input if name]
        given = [inputs[name] for name in names] if isinstance(inputs, Mapping) else list(inputs)
        if len(given) != len(names):
            raise TypeError(f"{node.op_type} takes the inputs {names}, but was given {len(given)}")
        arrays = dict(zip(names, map(np.asarray, given)))
        declared = [
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape
            )
            for name, x in arrays.items()
        ]
        results = [onnx.helper.make_empty_tensor_value_info(name) for name in node.output if name]
        graph = onnx.helper.make_graph([node], node.op_type, declared, results)
        newest = 1 if node.domain else onnx.defs.onnx_opset_version()
        opset = onnx.helper.make_opsetid(node.domain, kwargs.get("opset_version", newest))
        model = onnx.helper.make_model(graph, opset_imports=[opset])
        return cls.run_model(onnx.shape_inference.infer_shapes(model), arrays, device)


is_compatible, prepare, supports_device = (
    Backend.is_compatible,
    Backend.prepare,
    Backend.supports_device,
)
run_model, run_node = Backend.run_model, Backend.run_node
