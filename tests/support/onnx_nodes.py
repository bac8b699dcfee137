"""Models of one ONNX node, run by Rabbet and by ONNX Runtime."""

import math
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper

import rabbet as rb
import rabbet.onnx


class Input(NamedTuple):
    """An input of the graph, whose sizes may be names, with values from `low` to `high`."""

    shape: tuple
    dtype: str
    low: float
    high: float

    def drawn(self, rng, sizes):
        """Floats lie well apart, so that a small step changes no maximum's place."""
        shape = [sizes.get(n, n) for n in self.shape]
        count = math.prod(shape)
        shares = (rng.permutation(count) + rng.uniform(0.3, 0.7, count)) / max(count, 1)
        values = (self.low + (self.high - self.low) * shares).reshape(shape)
        return np.asarray(values if "float" in self.dtype else np.floor(values)).astype(self.dtype)


def floats(*shape, low=-2, high=2, dtype="float32"):
    return Input(shape, dtype, low, high)


def ints(*shape, low=-9, high=10, dtype="int64"):
    return Input(shape, dtype, low, high)


class Node:
    """An operand is an Input, an array that becomes an initializer, or None to leave it out."""

    def __init__(self, op, opset, *operands, outputs=1, **attributes):
        self.op, self.opset, self.operands = op, opset, operands
        self.outputs, self.attributes = outputs, attributes
        self.inputs = [x for x in operands if isinstance(x, Input)]

    def __repr__(self):
        return "-".join(
            [self.op, str(self.opset), *(f"{k}={v}" for k, v in self.attributes.items())]
        )

    def model(self):
        names = ["" if x is None else f"x{n}" for n, x in enumerate(self.operands)]
        results = [f"y{n}" for n in range(self.outputs)]
        inputs, constants = [], []
        for name, x in zip(names, self.operands):
            if isinstance(x, Input):
                kind = helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype))
                inputs.append(helper.make_tensor_value_info(name, kind, x.shape))
            elif x is not None:
                constants.append(onnx.numpy_helper.from_array(np.asarray(x), name))
        node = helper.make_node(self.op, names, results, **self.attributes)
        outputs = list(map(helper.make_empty_tensor_value_info, results))
        graph = helper.make_graph([node], "test", inputs, outputs, constants)
        opsets = [helper.make_opsetid("", self.opset)]
        return onnx.shape_inference.infer_shapes(
            helper.make_model(graph, opset_imports=opsets, ir_version=10)
        )

    def loaded(self):
        return rabbet.onnx.load(self.model())

    def specs(self):
        return [rb.Spec(x.shape, x.dtype) for x in self.inputs]

    def arguments(self, **sizes):
        rng = np.random.default_rng(0)
        return [x.drawn(rng, sizes) for x in self.inputs]

    def expected(self, arguments):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        session = onnxruntime.InferenceSession(self.model().SerializeToString(), options)
        return session.run(None, {x.name: a for x, a in zip(session.get_inputs(), arguments)})
