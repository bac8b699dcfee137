"""Exporting a model, and running the file in ONNX Runtime and in Rabbet."""

import numpy as np
import onnx
import onnxruntime
from support.comparing import assert_near

import rabbet as rb
import rabbet.onnx
from rabbet.base.sizes import substitute
from rabbet.base.trees import leaves

SIZES = ({"n": 3, "t": 7, "s": 8}, {"n": 1, "t": 10, "s": 5})


def ids(*shape):
    """Whole numbers, which `sample` takes from 0 to 3."""
    return rb.Spec(shape, rb.int64)


def floats(*shape):
    return rb.Spec(shape, rb.float32)


def sample(spec, sizes, rng):
    if not isinstance(spec, rb.Spec):
        return spec
    shape = substitute(spec._type.shape, sizes)
    if spec.dtype.kind in "biu":
        return rng.integers(0, 2 if spec.dtype == rb.bool else 4, shape).astype(spec.dtype)
    return np.asarray(2 * rng.standard_normal(shape)).astype(spec.dtype)


def nodes_of(graph):
    for node in graph.node:
        yield node
        for attribute in node.attribute:
            yield from nodes_of(attribute.g)


class Exported:
    """A file that has passed the checker. Calling it runs ONNX Runtime."""

    def __init__(self, path, function, *specs):
        rabbet.onnx.export(function, path, *specs)
        onnx.checker.check_model(path, full_check=True)
        self.path, self.graph = path, onnx.load(path, load_external_data=False).graph
        self.operators = [node.op_type for node in nodes_of(self.graph)]
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def __call__(self, *arrays):
        names = [each.name for each in self.graph.input]
        return self._session.run(None, dict(zip(names, map(np.asarray, arrays), strict=True)))


def assert_exports(folder, function, *specs, sizes=SIZES, tolerance=2e-5, back=True):
    """At each of the sizes, ONNX Runtime and the file loaded `back` give the function's answer."""
    exported = Exported(folder / "model.onnx", function, *specs)
    runners = {"ONNX Runtime": exported}
    if back:
        runners["loaded back"] = loaded = rabbet.onnx.load(exported.path)
        # Tracing it shows that the file's arithmetic on shapes needs no size's value.
        rb.eval_shape(loaded, *[leaf for leaf in leaves(specs) if isinstance(leaf, rb.Spec)])
    rng = np.random.default_rng(0)
    for each in sizes:
        given = rb.tree.map(lambda spec, each=each: sample(spec, each, rng), specs)
        arrays = [leaf for leaf in leaves(given) if isinstance(leaf, np.ndarray)]
        given = rb.tree.map(lambda x: rb.asarray(x) if isinstance(x, np.ndarray) else x, given)
        with rb.config.override(backend="interpreter"):
            expected = list(map(np.asarray, leaves(function(*given))))
            for name, runner in runners.items():
                actual = list(map(np.asarray, leaves(runner(*arrays))))
                assert [x.dtype for x in actual] == [x.dtype for x in expected], name
                assert_near(actual, expected, tolerance, name=f"{name} at {each}")
    return exported
