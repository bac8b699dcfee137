"""Operators against ONNX Runtime: old opsets, named sizes, gradients, and what node cases omit."""

import itertools
import random

import numpy as np
import onnx
import pytest
from support.comparing import assert_near
from support.onnx_nodes import Node, floats, ints

import rabbet as rb
import rabbet.onnx
from rabbet.interop.onnx.errors import Unsupported

f32 = np.float32
SIZES = [{"n": 2, "h": 7, "w": 8}, {"n": 3, "h": 10, "w": 5}]
ROWS, CUBE, IMAGES = floats("n", 5), floats("n", 4, "h"), floats("n", 4, "h", "w")
BYTES = {"low": 0, "high": 256, "dtype": "uint8"}


def weights(*shape, low=-1, high=1, dtype=f32):
    return np.random.default_rng(shape).uniform(low, high, shape).astype(dtype)


def arithmetic():
    divisors = np.array([3, -3, 2, -4, 7])
    yield Node("Div", 7, ints("n", 5), divisors)
    yield Node("Mod", 10, ints("n", 5), divisors)
    yield Node("Mod", 10, ints("n", 5), divisors, fmod=1)
    yield Node("Mod", 13, ROWS, f32([0.7, -0.7, 1, 3, -1.1]), fmod=1)
    yield Node("Pow", 7, ROWS, f32(3))
    yield Node("Pow", 12, floats("n", 5, low=0.5), ROWS)
    yield Node("Pow", 12, ints("n", 5, low=1), np.array([-1, 0, 1, 2, 3]))
    yield Node("Pow", 12, ints("n", 5, low=0), f32(0.5))
    yield Node("Clip", 7, ROWS, min=-0.5, max=1.0)
    yield Node("Clip", 11, ROWS, None, f32(0.5))
    yield Node("Mean", 8, ROWS, floats(5), floats("n", 1))
    yield Node("Cast", 9, floats("n", 5, low=-99, high=99), to=onnx.TensorProto.INT8)
    yield Node("PRelu", 7, CUBE, weights(4, 1))
    yield Node("Shrink", 9, ROWS, bias=0.2, lambd=0.7)
    for op in [
        "Erf",
        "Elu",
        "Selu",
        "Softplus",
        "Softsign",
        "HardSigmoid",
        "LeakyRelu",
        "ThresholdedRelu",
        "Round",
    ]:
        yield Node(op, 11, ROWS)
    for op in "Softmax", "LogSoftmax", "Hardmax":
        yield from (Node(op, 7, CUBE), Node(op, 11, CUBE, axis=0), Node(op, 13, CUBE, axis=1))
    yield Node("Gemm", 7, floats(4, "n"), weights(3, 4), weights(3), transA=1, transB=1, beta=0.5)
    yield Node("Gemm", 11, ROWS, weights(5, 3), alpha=2.0)
    yield Node("MatMul", 9, CUBE, floats("h"))
    yield Node("Einsum", 12, CUBE, CUBE, equation="b i k, b j k -> b j i")
    yield Node("Det", 11, floats("n", 3, 3))


def reductions():
    for name in [
        "Sum",
        "Prod",
        "Mean",
        "Max",
        "Min",
        "L1",
        "L2",
        "SumSquare",
        "LogSum",
        "LogSumExp",
    ]:
        x = floats("n", 4, "h", low=0.5) if name == "LogSum" else CUBE
        yield Node(f"Reduce{name}", 7, x, axes=[0, 2])
        yield Node(f"Reduce{name}", 18, x, np.array([-2]), keepdims=0)
    yield Node("ReduceSum", 13, CUBE, noop_with_empty_axes=1)
    yield Node("ReduceMean", 13, ints("n", "h", dtype="int32"), axes=[1])
    yield Node(
        "ArgMax", 12, ints("n", "h", low=0, high=3, dtype="int32"), axis=1, select_last_index=1
    )
    yield Node("ArgMin", 7, CUBE, keepdims=0)
    yield Node("CumSum", 11, CUBE, np.array(2), exclusive=1, reverse=1)
    yield Node("TopK", 7, CUBE, k=3, outputs=2)
    yield Node("TopK", 11, ints("n", "h", low=0, high=3), np.array([4]), largest=0, outputs=2)


def windows():
    w, b = weights(6, 2, 3, 2), weights(6)
    yield Node("Conv", 7, IMAGES, w, b, group=2, pads=[0, 2, 1, 0], strides=[2, 1])
    yield Node("Conv", 11, CUBE, weights(4, 1, 3), group=4, dilations=[2], pads=[4, 0])
    yield Node("ConvTranspose", 7, IMAGES, weights(4, 3, 3, 2), b, group=2, pads=[0, 1, 2, 0])
    w4 = weights(4, 6, 3, 3)
    yield Node("ConvTranspose", 11, IMAGES, w4, strides=[2, 3], output_padding=[1, 2])
    pool = {"kernel_shape": [3, 2], "strides": [2, 2]}
    for auto_pad in "SAME_UPPER", "SAME_LOWER", "VALID":
        yield Node("Conv", 11, IMAGES, w, group=2, strides=[2, 2], auto_pad=auto_pad)
        yield Node("ConvTranspose", 11, IMAGES, w4, b, strides=[2, 2], auto_pad=auto_pad)
        for op in "MaxPool", "AveragePool", "LpPool":
            yield Node(op, 11, IMAGES, **pool, auto_pad=auto_pad)
    pool["pads"] = [1, 0, 2, 1]
    for ceil_mode, flag in itertools.product((0, 1), (0, 1)):
        yield Node("AveragePool", 19, IMAGES, **pool, ceil_mode=ceil_mode, count_include_pad=flag)
        yield Node(
            "MaxPool", 12, IMAGES, **pool, ceil_mode=ceil_mode, storage_order=flag, outputs=2
        )
    yield Node("AveragePool", 19, IMAGES, **pool, dilations=[1, 2])
    yield Node("MaxPool", 12, ints("n", 2, "h", "w", dtype="int8"), **pool)
    for op in "GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool":
        yield Node(op, 7, IMAGES)
    yield Node("Col2Im", 18, floats("n", 8, 9), np.array([4, 4]), np.array([2, 2]))


def layers():
    scale, bias, variance = weights(4), weights(4, low=0, high=3), weights(4, low=0.5, high=2)
    yield Node("BatchNormalization", 7, IMAGES, scale, bias, scale, variance)
    each = weights(4, 3, low=0.5)
    yield Node("BatchNormalization", 7, floats("n", 4, 3), each, each, each, each, spatial=0)
    yield Node(
        "BatchNormalization", 15, CUBE, scale, bias, bias, variance, training_mode=1, outputs=3
    )
    yield Node("InstanceNormalization", 7, IMAGES, scale, bias)
    yield Node("GroupNormalization", 21, IMAGES, scale, bias, num_groups=2)
    yield Node("LayerNormalization", 17, CUBE, floats("h"), floats("h"), outputs=3)
    yield Node("RMSNormalization", 23, ROWS, weights(5))
    yield Node("MeanVarianceNormalization", 9, IMAGES)
    yield Node("LpNormalization", 7, CUBE, axis=1, p=1)
    yield Node("LRN", 7, IMAGES, size=3, alpha=0.5)
    yield Node("Dropout", 7, ROWS, ratio=0.3)
    yield Node("Dropout", 12, ROWS, f32(0.3), outputs=2)
    labels = ints("n", "h", low=0, high=4)
    yield Node("SoftmaxCrossEntropyLoss", 12, CUBE, labels, variance, ignore_index=1, outputs=2)
    yield Node("NegativeLogLikelihoodLoss", 13, CUBE, labels, reduction="none")
    q, k, past = floats("n", 4, "h", 8), floats("n", 2, "h", 8), floats("n", 2, "w", 8)
    yield Node("Attention", 23, q, k, k, is_causal=1)
    yield Node("Attention", 23, q, k, k, None, past, past, is_causal=1, outputs=3)
    yield Node("Attention", 23, q, past, past, floats("h", "w"), softcap=2.0)
    positions, cache = ints("n", "h", low=0, high=16), weights(16, 2)
    rotary = {"interleaved": 1, "rotary_embedding_dim": 4}
    yield Node("RotaryEmbedding", 23, q, cache, cache[::-1], positions, **rotary)


def recurrent():
    x, lengths = floats("h", "n", 5), ints("n", low=1, high=7, dtype="int32")
    for op, gates, states in ("RNN", 1, 1), ("GRU", 3, 1), ("LSTM", 4, 2):
        both = weights(2, 3 * gates, 5), weights(2, 3 * gates, 3), weights(2, 6 * gates)
        one, usual = [w[:1] for w in both], {"hidden_size": 3, "outputs": 1 + states}
        starts = [floats(2, "n", 3)] * states
        yield Node(op, 7, x, *both, lengths, *starts, direction="bidirectional", **usual)
        yield Node(op, 14, x, *one, direction="reverse", clip=0.8, **usual)
        if op == "GRU":
            yield Node(op, 14, x, *one, linear_before_reset=1, **usual)
    yield Node("LSTM", 14, x, *one, None, None, None, weights(1, 9), input_forget=1, **usual)
    usual |= {"activation_alpha": [0.3, 0.1], "activation_beta": [0.4]}
    yield Node("LSTM", 14, x, *one, activations=["HardSigmoid", "Tanh", "LeakyRelu"], **usual)


def resizing():
    scales, none = f32([1, 1, 1.5, 0.6]), f32([])
    yield Node("Upsample", 7, IMAGES, scales=[1.0, 1.0, 2.0, 3.0])
    for mode in "nearest", "linear":
        yield Node("Upsample", 9, IMAGES, f32([1, 1, 1.5, 2]), mode=mode)
        yield Node("Resize", 10, IMAGES, scales, mode=mode)
    yield Node("Resize", 13, IMAGES, None, f32([1, 1, 2, 4]))
    for mode, coordinates in itertools.product(
        ("nearest", "linear", "cubic"), ("half_pixel", "align_corners", "asymmetric")
    ):
        options = {"mode": mode, "coordinate_transformation_mode": coordinates}
        yield Node("Resize", 11, IMAGES, none, f32([1, 1, 2.25, 0.75]), **options)
        yield Node("Resize", 18, IMAGES, None, None, np.array([11, 3]), axes=[2, 3], **options)
    yield Node("Resize", 18, IMAGES, None, f32([1, 1, 0.5, 0.75]), mode="linear", antialias=1)
    grid = floats("n", 3, "w", 2, low=-1.6, high=1.6)
    for mode, padding in itertools.product(
        ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    ):
        yield Node("GridSample", 16, IMAGES, grid, mode=mode, padding_mode=padding)
    yield Node("GridSample", 20, IMAGES, grid, padding_mode="reflection", align_corners=1)
    yield Node("AffineGrid", 20, floats(2, 2, 3), np.array([2, 1, 4, 5]))
    offsets, mask = floats("n", 16, 4, 3), floats("n", 8, 4, 3)
    operands = floats("n", 4, 5, 4), weights(6, 2, 2, 2), offsets, weights(6), mask
    yield Node("DeformConv", 19, *operands, group=2, offset_group=2)
    regions = f32([[0, 1, 4, 5], [2.5, 0.5, 9, 3]]), np.array([1, 0])
    for opset in 10, 16:
        yield Node("RoiAlign", opset, IMAGES, *regions, output_height=2, sampling_ratio=2)


def quantized():
    zero, scale, scales = np.uint8(120), f32(0.02), f32([0.01, 0.02, 0.03, 0.04])
    signed = {"low": -64, "high": 64, "dtype": np.int8}  # ONNX Runtime's sums may saturate beyond
    yield Node("QuantizeLinear", 10, floats("n", 5, low=-4, high=4), scale, zero)
    yield Node("QuantizeLinear", 13, CUBE, scales, np.int8([0, 1, -5, 100]))
    yield Node("DequantizeLinear", 13, ints("n", 4, "h", **BYTES), scales, np.uint8([0, 1, 9, 99]))
    yield Node("DynamicQuantizeLinear", 11, CUBE, outputs=3)
    for depth in 5, 1500:  # The longer sums are beyond float32.
        a, b = (
            ints("n", depth, low=200, high=256, dtype="uint8"),
            weights(depth, 4, low=200, high=256, dtype=np.uint8),
        )
        yield Node("MatMulInteger", 10, a, b, np.uint8(3), np.uint8([0, 1, 2, 3]))
    a, b, zeros = ints("n", 9, **BYTES), weights(9, 4, **signed), np.zeros(4, np.int8)
    yield Node("QLinearMatMul", 10, a, scale, zero, b, scales, zeros, f32(0.1), zero)
    x, w = ints("n", 16, "h", "w", **BYTES), weights(4, 16, 3, 3, **signed)
    yield Node("ConvInteger", 10, x, w.view(np.uint8), zero, zero, pads=[1, 1, 0, 1])
    bias = np.int32([500, -500, 0, 90])
    yield Node("QLinearConv", 10, x, scale, zero, w, scales, zeros, f32(0.3), zero, bias)


def signals():
    yield Node("DFT", 17, floats("n", "h", 3, 1), onesided=1)
    yield Node("DFT", 20, floats("n", 3, "h", 2), np.array(6), inverse=1)
    yield Node("STFT", 17, floats("n", "h", 1), np.array(2), weights(4))


FAMILIES = arithmetic, reductions, windows, layers, recurrent, resizing, quantized, signals
NODES = [node for family in FAMILIES for node in family()]


def sample(nodes, count):
    """All of them in the full run, and so many by default."""
    chosen = random.Random(count).sample(nodes, count)
    marks = {True: (), False: pytest.mark.full}
    return [pytest.param(node, id=repr(node), marks=marks[node in chosen]) for node in nodes]


def assert_answers(results, expected):
    results = rb.tree.leaves(results)
    assert [y.dtype for y in results] == [y.dtype for y in expected]
    for got, wanted in zip(results, expected):
        assert_near(got, wanted, 2e-5 if got.dtype.kind == "f" else 0)


@pytest.mark.parametrize("node", sample(NODES, 30))
def test_an_operator_gives_onnx_runtimes_answer(node):
    model = node.loaded()
    for sizes in SIZES:
        arguments = node.arguments(**sizes)
        assert_answers(model(*arguments), node.expected(arguments))


@pytest.mark.parametrize("node", sample(NODES, 5))
def test_one_program_serves_every_size(node):
    program = rb.jit(node.loaded()).compile(*node.specs())
    for sizes in SIZES:
        arguments = node.arguments(**sizes)
        assert_answers(program(*arguments), node.expected(arguments))


STEPWISE = ["Cast", "Round", "Hardmax", "ArgMin", "QuantizeLinear", "DynamicQuantizeLinear"]
SMOOTH = [n for n in NODES if n.inputs[0].dtype == "float32" and n.op not in STEPWISE]


@pytest.mark.parametrize("node", sample(SMOOTH, 6))
def test_a_gradient_is_the_slope_of_onnx_runtimes_answer(node):
    model, (x, *others) = node.loaded(), node.arguments(**SIZES[0])
    rng, step = np.random.default_rng(1), 1e-3
    above, below = (
        node.expected([x + f32(by) * weights(*x.shape), *others])[0] for by in (step, -step)
    )
    cotangent = rng.normal(size=above.shape).astype(f32)
    gradient = rb.grad(lambda x: (rb.tree.leaves(model(x, *others))[0] * cotangent).sum())(x)
    terms = (above - below) / (2 * step) * cotangent
    slope = float((gradient * weights(*x.shape)).sum())
    assert abs(slope - terms.sum()) <= 0.02 * np.linalg.norm(terms) + 1e-3


def random_window(seed):
    rng = random.Random(seed)
    rank, op = (
        rng.choice([1, 2, 2, 3]),
        rng.choice(["Conv", "ConvTranspose", "MaxPool", "AveragePool"]),
    )
    size, strides, dilations = ([rng.randint(1, top) for _ in range(rank)] for top in (4, 3, 2))
    x = floats("n", 4, *[rng.randint(7, 12) for _ in range(rank)])
    options = {"kernel_shape": size, "strides": strides, "dilations": dilations}
    options["pads"] = [rng.randrange(n + 2 * (op == "Conv")) for n in size * 2]
    if "Pool" in op:
        options |= {"count_include_pad": int(max(dilations) == 1)} if op == "AveragePool" else {}
        return Node(op, 19, x, ceil_mode=rng.randrange(2), **options)
    group = rng.choice([1, 2, 4])
    if op == "ConvTranspose":
        options["output_padding"] = [rng.randrange(step) for step in strides]
    return Node(op, 19, x, weights(4, 4 // group, *size), weights(4), group=group, **options)


@pytest.mark.parametrize("node", sample([random_window(seed) for seed in range(150)], 2))
def test_any_window_compiles_to_onnx_runtimes_answer(node):
    arguments = node.arguments(n=2)
    assert_answers(rb.jit(node.loaded())(*arguments), node.expected(arguments))


def run(op, *inputs, opset=22, outputs=1, **attributes):
    names = [f"x{n}" for n in range(len(inputs))]
    node = onnx.helper.make_node(op, names, [f"y{n}" for n in range(outputs)], **attributes)
    return rabbet.onnx.backend.run_node(node, inputs, opset_version=opset)


def test_quantisation_rounds_ties_to_even_before_the_zero_point_and_saturates():
    (y,) = run("QuantizeLinear", f32([0.5, 1.5, 2.5, -1e30, np.inf]), f32(1), np.int8(1))
    assert y.tolist() == [1, 3, 3, -128, 127]


def test_an_even_window_of_lrn_reaches_further_after_the_channel():
    (y,) = run("LRN", f32([1, 2, 3]).reshape(1, 3, 1, 1), size=2, alpha=2.0, beta=1.0, bias=0.0)
    assert_near(y.ravel(), f32([1 / 5, 2 / 13, 3 / 9]))


def test_a_mask_of_one_key_is_broadcast_before_opset_24_and_padded_since():
    x, mask = weights(1, 1, 3, 2), np.ones((3, 1), bool)
    assert_near(run("Attention", x, x, x, mask, opset=23), run("Attention", x, x, x, opset=23))
    assert_near(run("Attention", x, x, x, mask, opset=24)[0], x[:, :, [0, 0, 0]])


def test_a_scale_counts_as_the_fraction_that_it_was_rounded_from():
    node = Node("Resize", 13, floats(10), None, f32([0.7]))
    assert (
        node.loaded()(*node.arguments()).shape == node.expected(node.arguments())[0].shape == (7,)
    )


def test_a_bit_cast_keeps_the_bits_when_compiled_and_mapped():
    model = Node("BitCast", 26, floats(3), to=onnx.TensorProto.INT32).loaded()
    x = f32([[1, -0.0, np.inf], [np.nan, 1e-40, -2]])
    assert rb.jit(rb.vmap(model))(x).tolist() == x.view(np.int32).tolist()


def test_an_exponent_has_a_gradient_where_it_is_a_small_whole_number():
    model = Node("Pow", 15, floats(), floats()).loaded()
    assert_near(rb.grad(lambda p: model(f32(2), p))(rb.asarray(f32(3))), 8 * np.log(2))


def test_random_operators_have_their_distributions():
    rb.random.seed(0)
    x = np.full(20_000, 0.3, f32)
    (normal,) = run("RandomNormalLike", x, mean=2.0, scale=3.0)
    (uniform,) = run("RandomUniform", shape=[20_000], low=1.0, high=3.0)
    (labels,) = run("Multinomial", np.log(f32([[2, 6, 0.01]])), sample_size=20_000)
    dropped, kept = run("Dropout", x, f32(0.25), np.True_, outputs=2)
    assert_near([normal.mean(), normal.std(), uniform.min(), uniform.max()], [2, 3, 1, 3], 0.03)
    shares = [run("Bernoulli", x)[0].mean(), (labels == 1).mean(), kept.mean()]
    assert_near(shares, [0.3, 0.75, 0.75], 0.015)
    assert_near(dropped, np.where(kept, 0.4, 0))


def test_only_a_node_with_a_seed_repeats_its_draw():
    free, seeded = (
        Node("RandomUniformLike", 22, floats(9), **o).loaded() for o in ({}, {"seed": 1.0})
    )
    x = np.zeros(9, f32)
    assert free(x).tolist() != free(x).tolist() and seeded(x).tolist() == seeded(x).tolist()


@pytest.mark.parametrize(
    ("node", "error", "message"),
    [
        (Node("Div", 14, ints(3), np.array([1, 0, 1])), ValueError, "divided by zero"),
        (Node("TopK", 11, floats("n"), np.array([3]), outputs=2), rb.ShapeError, "k is 3"),
        (Node("Conv", 11, IMAGES, weights(2, 3, 1, 1)), rb.ShapeError, "4 channels"),
        (Node("Dropout", 13, ROWS, f32(0.5), np.True_, seed=1), Unsupported, "seed"),
    ],
    ids=repr,
)
def test_what_has_no_answer_raises(node, error, message):
    with pytest.raises(error, match=message):
        node.loaded()(*node.arguments(**SIZES[0]))
