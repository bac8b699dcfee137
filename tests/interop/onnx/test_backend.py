"""ONNX's `Backend` interface. Its answers are tested by test_node_cases.py."""

import numpy as np
import onnx
import pytest
from support.onnx_nodes import Node, floats

import rabbet as rb
from rabbet.onnx import backend

X, Y = np.float32([5, 7]), np.float32([1, 2])
DIFFERENCE = Node("Sub", 14, floats(2), floats(2)).model()


def test_inputs_and_outputs_go_by_position_or_by_name():
    prepared = backend.prepare(DIFFERENCE)
    assert prepared.run([X, Y])[0].tolist() == [4, 5]
    assert prepared.run({"x1": Y, "x0": X})["y0"].tolist() == [4, 5]
    (y,) = backend.run_model(Node("Neg", 13, floats(2)).model(), X)
    assert type(y) is np.ndarray and y.tolist() == [-5, -7]


def test_one_node_runs_in_the_opset_that_is_asked_for():
    node, x = onnx.helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 2), np.float32)
    assert backend.run_node(node, [x])[0].max() == 0.5
    assert backend.run_node(node, [x], opset_version=11)[0].max() == 0.25
    with pytest.raises(TypeError, match="takes the inputs"):
        backend.run_node(node, [x, x])


def test_it_says_what_it_cannot_run():
    text = Node("Cast", 13, floats(2), to=onnx.TensorProto.STRING).model()
    assert backend.is_compatible(DIFFERENCE) and not backend.is_compatible(text)
    assert backend.supports_device("CPU") and not backend.supports_device("CUDA")
    with pytest.raises(rb.DeviceError, match="CUDA"):
        backend.prepare(DIFFERENCE, "CUDA")
