"""Small ONNX models, written in ONNX's text format, and ONNX Runtime's answers for them."""

import numpy as np
import onnx
import onnxruntime

import rabbet as rb
import rabbet.onnx
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.arrays.tracing import trace
from rabbet.graph.values import Type


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype("float32")


def parsed(text, opset=18, **weights):
    """An underscore in a weight's name stands for a dot in the file."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>\n'
    model = onnx.parser.parse_model(header + text)
    dotted = {name: name.replace("_", ".") for name in weights}
    for node in model.graph.node:
        node.input[:] = [dotted.get(name, name) for name in node.input]
    for name, data in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(data), dotted[name]))
    return model


def expected(model, *inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options)
    return session.run(None, {x.name: np.asarray(a) for x, a in zip(session.get_inputs(), inputs)})


def assert_agrees(function, model, *inputs, bound=1e-5):
    """Dtypes, shapes and NaNs are ONNX Runtime's, and values within a share of the largest."""
    results, wanted = function(*inputs), expected(model, *inputs)
    for ours, theirs in zip(results if type(results) is tuple else [results], wanted, strict=True):
        largest = np.abs(np.nan_to_num(theirs.astype(float))).max(initial=0)
        np.testing.assert_allclose(ours, theirs, 0, bound * largest, strict=True)


def primitives_in(module, *inputs):
    """The names of the primitives that a call is traced to."""
    types = [Type(x.dtype, x.shape) for x in inputs]
    traced = trace("jit", lambda *values: [as_value(module(*map(wrap, values)))], types)
    return [node.primitive.name for node in traced.graph.walk()]


def with_names(module, *specs):
    """Compiled once, for any sizes."""
    return rb.jit(module).compile(*specs)


def classifier():
    text = """g (float[n, 24] x) => (float[n, 3] y) {
        h = Gemm <transB = 1> (x, fc_weight, fc_bias)
        z = BatchNormalization (h, norm_scale, norm_shift, norm_mean, norm_variance)
        r = Tanh (z)
        p = MatMul (r, head)
        y = Mul (p, half)
    }"""
    statistics = {"norm_mean": normal(16, seed=1), "norm_variance": 20 + normal(16, seed=2)}
    weights = {"fc_weight": normal(16, 24), "fc_bias": normal(16), "head": normal(16, 3)}
    weights |= {"norm_scale": normal(16, seed=3), "norm_shift": normal(16, seed=4)}
    return parsed(text, half=np.float32(0.5), **weights, **statistics)


def looping():
    return parsed("""g (float[n, 4] x, int64 steps) => (float[n, 4] y) {
        y = Loop (steps, "", x) <body = step (int64 i, bool going, float[n, 4] old)
            => (bool still, float[n, 4] new) {
                still = Identity (going)
                total = ReduceSum <keepdims = 0> (old)
                zero = Constant <value_float = 0.0> ()
                positive = Greater (total, zero)
                new = If (positive) <
                    then_branch = a () => (float[n, 4] u) { u = local.Shift <by = -1.0> (old) },
                    else_branch = b () => (float[n, 4] more) { more = local.Shift (x) }>
            }>
    }
    <domain: "local", opset_import: ["": 18]>
    Shift <by: float = 0.25> (a) => (b) {
        amount = Constant <value_float: float = @by> ()
        b = Add (a, amount)
    }""")


def reshaping():
    """How exporters split heads and make positions and masks, for any batch and length."""
    text = """g (float[b, n, 6] x) => (float[b, 2, n, 3] y, float[?, ?] z) {
        shape = Shape (x)
        b = Gather (shape, zero)
        n = Gather (shape, one)
        width = Gather (shape, two)
        depth = Div (width, two)
        b1 = Unsqueeze (b, first)
        n1 = Unsqueeze (n, first)
        d1 = Unsqueeze (depth, first)
        split = Concat <axis = 0> (b1, n1, last, d1)
        heads = Reshape (x, split)
        turned = Transpose <perm = [0, 2, 1, 3]> (heads)
        rows = Slice (table, first, n1, first)
        placed = Add (turned, rows)
        wanted = Concat <axis = 0> (b1, last, n1, last)
        rank = Shape (wanted)
        ones = ConstantOfShape <value = int64[1] {1}> (rank)
        minus = Mul (ones, last)
        free = Equal (wanted, minus)
        target = Where (free, ones, wanted)
        counted = Range (zero, n, one)
        real = Cast <to = 1> (counted)
        column = Unsqueeze (real, last)
        spread = Expand (column, target)
        y = Mul (placed, spread)
        lead = Slice (shape, first, last)
        count = ReduceProd (lead)
        matrix = Concat <axis = 0> (count, last)
        flat = Reshape (x, matrix)
        less = Sub (count, two)
        half = Div (less, two)
        z = Slice (flat, half, end, first)
    }"""
    numbers = {"zero": 0, "one": 1, "two": 2, "first": [0], "last": [-1], "end": [2**63 - 1]}
    return parsed(text, table=normal(100, 3), **numbers)


def attending(scores, softmax="w = Softmax <axis = -1> (m)", opset=18, **weights):
    """`scores` leads from the product `s` to the softmax's input `m`."""
    text = f"""g (float[b, 2, n, 4] q, float[b, 2, n, 4] k, float[b, 2, n, 4] v,
        bool[b, 1, 1, n] seen) => (float[b, 2, n, 4] y) {{
        t = Transpose <perm = [0, 1, 3, 2]> (k)
        s = MatMul (q, t)
        {scores}
        {softmax}
        y = MatMul (w, v)
    }}"""
    numbers = {"two": 2, "zero": 0, "never": -np.inf, "lowest": np.finfo("float32").min}
    return parsed(text, opset, **{k: np.float32(n) for k, n in numbers.items()}, **weights)


load = rabbet.onnx.load
