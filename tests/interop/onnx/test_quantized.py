"""Quantised products are exact, and files of QuantizeLinear pairs run on their integers."""

import itertools

import numpy as np
import pytest
import torch
from onnx import helper
from onnxruntime import quantization
from support.onnx_models import expected, load, normal, parsed, primitives_in
from support.prepacking import kept_bytes

import rabbet as rb
from rabbet.onnx import backend

SIGNS = list(itertools.product(["int8", "uint8"], repeat=2))


def drawn(dtype, *shape):
    """Half of them lie at the limits, where a sum of pairs in 16 bits would saturate."""
    rng, limits = np.random.default_rng(shape), np.iinfo(dtype)
    return (
        rng.integers(limits.min - 128, limits.max + 129, shape)
        .clip(limits.min, limits.max)
        .astype(dtype)
    )


def run(operator, *inputs, **attributes):
    node = helper.make_node(operator, [f"x{n}" for n in range(len(inputs))], ["y"], **attributes)
    return backend.run_node(node, inputs)[0]


@pytest.mark.parametrize(("left", "right"), SIGNS)
def test_a_matmul_is_exact_whatever_its_signs_and_zero_points(left, right):
    a, p, b, q = drawn(left, 2, 5, 301), drawn(left, 5), drawn(right, 301, 7), drawn(right, 7)
    rows, columns = a.astype("int32") - p[:, None], b.astype("int32") - q
    np.testing.assert_array_equal(run("MatMulInteger", a, b, p, q), rows @ columns, strict=True)
    np.testing.assert_array_equal(run("MatMulInteger", a, b, p, q * 0), rows @ b)
    np.testing.assert_array_equal(run("MatMulInteger", a, b, p * 0, q), a @ columns)
    np.testing.assert_array_equal(run("MatMulInteger", a[0, 0], b, p[0], q), rows[0, 0] @ columns)
    np.testing.assert_array_equal(run("MatMulInteger", a, b[:, 0], p, q[0]), rows @ columns[:, 0])


@pytest.mark.parametrize(("signs", "groups"), list(zip(SIGNS, [1, 2, 6, 1])))
def test_a_convolution_is_exact_and_its_padding_stands_for_zero(signs, groups):
    x, w = drawn(signs[0], 2, 6, 7, 8), drawn(signs[1], 12, 6 // groups, 3, 2)
    p, q = np.array(99, signs[0]), drawn(signs[1], 12)
    images, filters = (
        torch.tensor(a - b.astype(float)) for a, b in [(x, p), (w, q.reshape(-1, 1, 1, 1))]
    )
    wanted = torch.conv2d(images, filters, None, (2, 1), (1, 2), (1, 2), groups)
    window = {"strides": [2, 1], "pads": [1, 2, 1, 2], "dilations": [1, 2], "group": groups}
    np.testing.assert_array_equal(run("ConvInteger", x, w, p, q, **window), wanted)


def paired(nodes, x="[n, 8]", y="[n, 8]", axis=1, **weights):
    """`nodes` leads to y from a and b, which are x and the weight w after quantisation."""
    text = f"""g (float{x} x) => (float{y} y) {{
        steps = QuantizeLinear (x, scale, zero)
        a = DequantizeLinear (steps, scale, zero)
        b = DequantizeLinear <axis = {axis}> (w, scales, zeros)
        {nodes}
    }}"""
    each = {"scales": np.exp(normal(8)), "zeros": drawn("int8", 8), "w": drawn("int8", 8, 8)}
    return parsed(text, **{"scale": np.float32(0.03), "zero": np.uint8(101)} | each | weights)


CONV = {"x": "[n, 8, 5]", "y": "[n, 8, 5]", "w": drawn("int8", 8, 8, 3), "c": normal(8)}
PRODUCTS = {
    "a scale for each column": (paired("y = MatMul (a, b)"), True),
    "a scale for each term": (paired("y = MatMul (a, b)", axis=0), False),
    "transposed": (paired("y = Gemm <transB = 1> (a, b, c)", axis=0, c=normal(8)), True),
    "transposed terms": (paired("y = Gemm <transB = 1> (a, b)"), False),
    "alpha": (paired("y = Gemm <alpha = 2.0> (a, b)"), False),
    "filters": (paired("y = Conv <pads = [2, 0]> (a, b, c)", axis=0, **CONV), True),
    "channels": (paired("y = Conv <pads = [2, 0]> (a, b, c)", **CONV), False),
}


@pytest.mark.parametrize(("proto", "on_integers"), PRODUCTS.values(), ids=PRODUCTS)
def test_a_product_of_dequantised_operands_is_one_of_integers_if_it_can_be(proto, on_integers):
    model = load(proto)
    x = normal(3, 8, 5) if proto.graph.node[-1].op_type == "Conv" else normal(3, 8)
    (wanted,) = expected(proto, x)
    np.testing.assert_allclose(model(x), wanted, 0, 1e-6 * abs(wanted).max(), strict=True)
    assert ("reduce_sum" in primitives_in(model, x)) == on_integers  # the zero points' share


@pytest.mark.parametrize(
    ("scale", "zero", "quantisations"), [(0.03, 101, 1), (0.02, 101, 2), (0.03, 7, 2)]
)
def test_integers_are_moved_as_they_are_only_between_equal_scales(scale, zero, quantisations):
    nodes = "t = Transpose (a) r = QuantizeLinear (t, s, z) y = DequantizeLinear (r, s, z)"
    proto, x = paired(nodes, y="[8, n]", s=np.float32(scale), z=np.uint8(zero)), normal(3, 8)
    np.testing.assert_array_equal(load(proto)(x), expected(proto, x)[0])
    assert primitives_in(load(proto), x).count("divide") == quantisations


def test_the_column_sums_of_a_weight_are_kept_and_follow_it():
    w = rb.asarray(drawn("int8", 512, 512))
    x = abs(normal(32, 32))

    def scaled(x):
        return (x @ x)[:, :1] * w.sum(0, dtype=rb.int32)

    assert kept_bytes(scaled, x) == 512 * 4
    compiled = rb.jit(scaled)
    for _ in range(2):
        np.testing.assert_allclose(compiled(x), (x @ x)[:, :1] * np.array(w).sum(0), 1e-5)
        w[0] = 1


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, x):
        self.batches = [{"x": x}]

    def get_next(self):
        return self.batches.pop() if self.batches else None


@pytest.mark.parametrize("kind", ["dynamic", pytest.param("static", marks=pytest.mark.full)])
def test_what_onnx_runtimes_tool_makes_compiles_to_its_answer(kind, tmp_path):
    text = """g (float[n, 4, 6, 6] x) => (float[n, 10] y) {
        c = Conv <pads = [1, 1, 1, 1]> (x, filters, bias)
        r = Relu (c) f = Flatten (r) y = MatMul (f, w)
    }"""
    proto = parsed(text, filters=normal(8, 4, 3, 3), bias=normal(8), w=normal(288, 10))
    x, path = normal(5, 4, 6, 6), tmp_path / "model.onnx"
    (exact,) = expected(proto, x)
    if kind == "dynamic":
        quantization.quantize_dynamic(proto, path, weight_type=quantization.QuantType.QUInt8)
    else:
        quantization.quantize_static(proto, path, Calibration(x), per_channel=True)
    (wanted,) = expected(path, x)
    assert np.linalg.norm(rb.jit(load(path))(x) - wanted) < np.linalg.norm(exact - wanted) / 4
