"""Every layer of `rabbet.nn` exports, and becomes ONNX's own operator where there is one."""

import numpy as np
import pytest
from support.exporting import SIZES, Exported, assert_exports, floats, ids

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn

ROWS, SEQUENCE = floats("n", 4), floats("t", "n", 4)
IMAGES = {1: floats("n", 4, "t"), 2: floats("n", 4, "t", "s"), 3: floats("n", 4, 5, "t", "s")}
FIXED = {1: floats("n", 4, 7), 2: floats("n", 4, 7, 6), 3: floats("n", 4, 5, 7, 6)}
PADDING = rb.Spec(("n", "t"), rb.bool)
CASES = []


def case(name, arguments, *specs, becomes=None, call=None, **options):
    """`call(layer, *inputs)` stands for a plain call of the layer."""
    usual = name not in {each.values[0] for each in CASES} and name[-2:] not in ("1d", "3d")
    values = name, arguments, options, specs, becomes, call
    CASES.append(pytest.param(*values, id=name, marks=() if usual else pytest.mark.full))


for name in [
    "CELU",
    "Hardshrink",
    "Identity",
    "LogSigmoid",
    "Mish",
    "SiLU",
    "Softmin",
    "Softshrink",
    "Softsign",
    "Tanhshrink",
    "Dropout",
]:
    case(name, (), SEQUENCE)
for name, operator in {
    **dict.fromkeys(["ELU", "SELU"], "Elu"),
    **dict.fromkeys(["Hardsigmoid", "Hardswish", "Hardtanh", "ReLU6"], "Clip"),
    **{name: name for name in ("LogSoftmax", "Sigmoid", "Softmax", "Softplus", "Tanh")},
    **{"GELU": "Gelu", "GLU": "Sigmoid", "LeakyReLU": "LeakyRelu", "ReLU": "Relu"},
}.items():
    case(name, (), SEQUENCE, becomes=operator)
case("GELU", ("tanh",), ROWS, becomes="Gelu")
case("ReLU6", (), ROWS, becomes="Clip", call=lambda _, x: rb.clip(x, -1, 2))
case("Softplus", (2.0, 1.0), ROWS)
case("Threshold", (0.5, -2.0), ROWS)
case("PReLU", (4,), IMAGES[2], becomes="PRelu")
case("Linear", (4, 5), ROWS, becomes="Gemm")
case("Linear", (4, 5), SEQUENCE, becomes="MatMul")
case("Linear", (4, 1, False), floats(4))
case("Embedding", (6, 5), ids("n", "t"), becomes="Gather", padding_idx=1)
case("Flatten", (), IMAGES[2])
case("Unflatten", (1, (2, -1)), IMAGES[1])
case("Sequential", (nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 2)), ROWS)
case("ModuleList", ([nn.Linear(4, 3)],), ROWS, call=lambda held, x: held[0](x))
case("ModuleDict", ({"a": nn.Linear(4, 3)},), ROWS, call=lambda held, x: held["a"](x))
case("ParameterList", ([np.ones(4, "float32")],), ROWS, call=lambda held, x: held[0] * x)
case("ParameterDict", ({"a": np.ones(4, "float32")},), ROWS, call=lambda held, x: held["a"] * x)

for rank, x in IMAGES.items():
    d, fixed, alone = f"{rank}d", FIXED[rank], floats(*x.shape[1:])
    case(f"Conv{d}", (4, 6, 3, 2, 1), x, becomes="Conv")
    case(f"Conv{d}", (4, 6, 2), alone, becomes="Conv", padding="same", dilation=3, groups=2)
    for mode in ("reflect", "replicate", "circular"):
        case(f"Conv{d}", (4, 2, 3), x, becomes="Conv", padding=1, padding_mode=mode, bias=False)
    case(f"ConvTranspose{d}", (4, 6, 3, 2, 1, 1), x, becomes="ConvTranspose")
    case(f"ConvTranspose{d}", (4, 6, 2, 3, 0, 2), x, becomes="ConvTranspose", groups=2)
    case(f"ConvTranspose{d}", (4, 2, 2, 1, 0, 1), x, becomes="ConvTranspose", dilation=2)
    case(f"MaxPool{d}", (3, 2, 1), x, becomes="MaxPool")
    case(f"MaxPool{d}", (2, 2, 1, 2), fixed, becomes="MaxPool", ceil_mode=True)
    case(f"MaxPool{d}", (2, 2, 1), x, return_indices=True)
    case(f"AvgPool{d}", (3, 2, 1), x, becomes="AveragePool")
    case(f"AvgPool{d}", (3, 2, 1, True, False), fixed, becomes="AveragePool")
    case(f"AdaptiveAvgPool{d}", (1,), fixed, becomes="GlobalAveragePool")
    case(f"AdaptiveMaxPool{d}", (1,), fixed, becomes="MaxPool")
    for size, spec in ((1, x), (3, fixed)):
        case(f"AdaptiveAvgPool{d}", (size,), spec)
        case(f"AdaptiveMaxPool{d}", (size, True), spec)
    case(f"BatchNorm{d}", (4,), x, becomes="BatchNormalization")
    case(f"BatchNorm{d}", (4,), x, becomes="BatchNormalization", affine=False)
    case(f"BatchNorm{d}", (4,), x, track_running_stats=False)
    case(f"InstanceNorm{d}", (4,), x, becomes="InstanceNormalization", affine=True)
    case(f"InstanceNorm{d}", (4,), alone, becomes="InstanceNormalization")
    case(f"InstanceNorm{d}", (4,), x, becomes="BatchNormalization", track_running_stats=True)
    case(f"Dropout{d}", (), x)
    case("Upsample", (None, 3), x, becomes="Resize")
    case("Upsample", (9,), fixed)
    case("Upsample", (None, 1.5, ["linear", "bilinear", "trilinear"][rank - 1]), fixed)
case("Upsample", (None, 2, "bicubic", True), FIXED[2])
case("BatchNorm1d", (4,), ROWS, becomes="BatchNormalization")
case("GroupNorm", (2, 4), IMAGES[2], becomes="InstanceNormalization")
case("GroupNorm", (1, 4), ROWS)
case("LayerNorm", (4,), SEQUENCE, becomes="LayerNormalization")
case("LayerNorm", ((7, 6),), FIXED[2], becomes="LayerNormalization", bias=False)
case("LayerNorm", (4,), ROWS, becomes="LayerNormalization", elementwise_affine=False)
case("RMSNorm", (4,), SEQUENCE)
case("LocalResponseNorm", (2, 0.5), IMAGES[2])


def with_lengths(layer, x, lengths):
    return layer(x, lengths=lengths)


for name in ("RNN", "GRU", "LSTM"):
    case(name, (4, 3), SEQUENCE, becomes="Scan")
    case(name, (4, 3, 2), floats("n", "t", 4), becomes="Scan", batch_first=True, bidirectional=True)
    case(name, (4, 3), SEQUENCE, ids("n"), becomes="Scan", call=with_lengths, bidirectional=True)
    case(f"{name}Cell", (4, 3), ROWS, becomes="Gemm")
case("LSTM", (4, 3), SEQUENCE, (floats(1, "n", 2), floats(1, "n", 3)), proj_size=2)
case("GRUCell", (4, 3), ROWS, floats("n", 3))

MEMORY = floats("s", "n", 4)
case("MultiheadAttention", (4, 2), MEMORY, SEQUENCE, SEQUENCE, PADDING, becomes="Softmax")
case("MultiheadAttention", (4, 2), *[SEQUENCE] * 3, None, False, floats("t", "t"), add_bias_kv=True)
case("TransformerEncoderLayer", (4, 2, 8), SEQUENCE, None, PADDING, becomes="LayerNormalization")
case("TransformerEncoderLayer", (4, 2, 8), SEQUENCE, None, None, True, norm_first=True)
case("TransformerDecoderLayer", (4, 2, 8), SEQUENCE, MEMORY, becomes="Softmax")
case("TransformerEncoder", (nn.TransformerEncoderLayer(4, 2, 8), 2), SEQUENCE)
case("TransformerDecoder", (nn.TransformerDecoderLayer(4, 2, 8), 1), SEQUENCE, MEMORY)
case("Transformer", (4, 2, 1, 1, 8), MEMORY, SEQUENCE)


def of_chances(loss, x, y):
    return loss(F.sigmoid(x), F.sigmoid(y))


for reduction in ("mean", "none"):
    for name in ("HuberLoss", "L1Loss", "MSELoss", "SmoothL1Loss", "BCEWithLogitsLoss"):
        case(name, (), ROWS, ROWS, reduction=reduction)
    for name in ("BCELoss", "KLDivLoss"):
        case(name, (), ROWS, ROWS, call=of_chances, reduction=reduction)
    for name in ("CrossEntropyLoss", "NLLLoss"):
        case(name, (), ROWS, ids("n"), reduction=reduction)
case("CrossEntropyLoss", (np.float32([1, 2, 3, 4]),), IMAGES[1], ids("n", "t"), ignore_index=2)
case("CrossEntropyLoss", (), ROWS, ids("n"), label_smoothing=0.2)


def with_signs(loss, *inputs):
    return loss(*inputs[:-1], rb.sign(inputs[-1]))


def aligned(loss, x, targets):
    lengths = rb.ones(x.shape[1], rb.int64)
    return loss(F.log_softmax(x, 2), targets % 3 + 1, lengths * 5, lengths * 2)


def unpooled(layer, x):
    return layer(*getattr(F, f"max_pool{x.ndim - 2}d")(x, 2, return_indices=True), x.shape[2:])


for name in ("AlphaDropout", "FeatureAlphaDropout", "RReLU"):
    case(name, (), IMAGES[1])
for rank, x in IMAGES.items():
    for name in ("Circular", "Reflection", "Replication", "Zero"):
        case(f"{name}Pad{rank}d", (2,), x)
    case(f"ConstantPad{rank}d", (2, 0.5), x)
    case(f"MaxUnpool{rank}d", (2,), FIXED[rank], call=unpooled)
for rank in (2, 3):
    draws = np.random.default_rng(0).random((2, 4, rank), np.float32)
    case(
        f"FractionalMaxPool{rank}d",
        (2, 3),
        floats(2, *FIXED[rank].shape[1:]),
        _random_samples=draws,
    )
case("ChannelShuffle", (2,), IMAGES[2])
case("PixelShuffle", (2,), IMAGES[2])
case("PixelUnshuffle", (2,), floats("n", 3, 4, 6))
case("Unfold", (2, 1, 1, 2), FIXED[2])
case("Fold", ((3, 4), 2), floats("n", 8, 6))
case("UpsamplingNearest2d", (None, 2), IMAGES[2], becomes="Resize")
case("UpsamplingBilinear2d", (None, 2), FIXED[2])
case("Bilinear", (4, 4, 3), ROWS, ROWS)
for mode in ("sum", "mean", "max"):
    case("EmbeddingBag", (6, 5), ids("n", "t"), mode=mode)
for name in ("CosineSimilarity", "PairwiseDistance", "PoissonNLLLoss", "MultiLabelSoftMarginLoss"):
    case(name, (), ROWS, ROWS)
for name in ("HingeEmbeddingLoss", "SoftMarginLoss"):
    case(name, (), ROWS, ROWS, call=with_signs)
for name in ("TripletMarginLoss", "TripletMarginWithDistanceLoss"):
    case(name, (), ROWS, ROWS, ROWS)
case("CosineEmbeddingLoss", (), ROWS, ROWS, floats("n"), call=with_signs)
case("MarginRankingLoss", (0.5,), ROWS, ROWS, ROWS, call=with_signs)
case("GaussianNLLLoss", (), ROWS, ROWS, call=lambda loss, x, y: loss(x, y, F.sigmoid(x)))
case("MultiMarginLoss", (), ROWS, ids("n"))
case("MultiLabelMarginLoss", (), ROWS, ids("n", 4), call=lambda loss, x, y: loss(x, y - 1))
case("CTCLoss", (), SEQUENCE, ids("n", 2), call=aligned)


def test_every_layer_has_a_case():
    classes = {name: getattr(nn, name) for name in nn.__all__}
    layers = {
        name for name, x in classes.items() if isinstance(x, type) and issubclass(x, nn.Module)
    }
    assert layers - {"Module"} == {each.values[0] for each in CASES}


def shaken(layer):
    """With no weight at a neutral value, which would hide its loss."""
    rng = np.random.default_rng(1)
    for name, array in layer.state_dict().items():
        if array.dtype == rb.float32:
            noise = rng.uniform(0.1 if "running_var" in name else -0.7, 0.7, array.shape)
            rb.copyto(array, array + noise.astype("float32"))
    return layer.eval()


def assert_layer_exports(folder, name, arguments, options, specs, call, dtype, **settings):
    def retyped(spec):
        is_float = isinstance(spec, rb.Spec) and spec.dtype == rb.float32
        return rb.Spec(spec.shape, dtype) if is_float else spec

    rb.random.seed(0)
    layer = getattr(nn, name)(*arguments, **options).to(rb.float32)
    layer = shaken(layer).to(dtype)
    function = layer if call is None else lambda *inputs: call(layer, *inputs)
    return assert_exports(folder, function, *rb.tree.map(retyped, specs), **settings)


@pytest.mark.parametrize(("name", "arguments", "options", "specs", "becomes", "call"), CASES)
def test_a_layer_gives_the_same_answer_in_onnx_runtime_and_loaded_back(
    tmp_path, name, arguments, options, specs, becomes, call
):
    exported = assert_layer_exports(tmp_path, name, arguments, options, specs, call, rb.float32)
    assert becomes is None or becomes in exported.operators


@pytest.mark.full
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-11), ("float16", 2e-2)])
@pytest.mark.parametrize(("name", "arguments", "options", "specs", "becomes", "call"), CASES)
def test_a_layer_keeps_its_precision(
    tmp_path, name, arguments, options, specs, becomes, call, dtype, tolerance
):
    settings = {"tolerance": tolerance, "sizes": SIZES[:1]}
    assert_layer_exports(tmp_path, name, arguments, options, specs, call, dtype, **settings)


def test_a_convolutional_network_needs_no_transposition(tmp_path):
    layers = nn.Conv2d(4, 5, 3), nn.BatchNorm2d(5), nn.ReLU(), nn.AvgPool2d(2), nn.Conv2d(5, 2, 1)
    model = shaken(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(2, 3)))
    found = assert_exports(tmp_path, model, FIXED[2]).operators
    assert [name for name in found if name not in ("Squeeze", "Reshape")] == [
        *("Conv", "BatchNormalization", "Relu", "AveragePool", "Conv", "GlobalAveragePool", "Gemm")
    ]


@pytest.mark.parametrize("layer", [nn.MaxPool1d(2), nn.MaxPool1d(3, 1, 1), nn.ReLU(), nn.ReLU6()])
def test_a_maximum_keeps_nan_and_infinities(tmp_path, layer):
    least = np.finfo("float32").min
    x = np.float32([[[np.nan, 1, 2, np.nan, 0, np.inf, -np.inf, -np.inf, -np.inf, least, 3, 3]]])
    (y,) = Exported(tmp_path / "model.onnx", layer, x)(x)
    np.testing.assert_array_equal(y, layer(x))


@pytest.mark.full
def test_the_gradients_of_layers_export(tmp_path):
    layers = nn.Conv2d(4, 4, 3, 2, 1, groups=2), nn.GroupNorm(2, 4), nn.GELU(), nn.MaxPool2d(2, 1)
    layers += nn.ConvTranspose2d(4, 4, 3, 2, 0, 1), nn.AvgPool2d(2), nn.Flatten(2)
    model, encoder = shaken(nn.Sequential(*layers)), shaken(nn.TransformerEncoderLayer(4, 2, 8))

    def slopes(x):
        def loss(model, x):
            return (encoder(model(x).transpose(2, 0, 1)) ** 2).sum()

        of_weights, of_input = rb.grad(loss, (0, 1))(model, x)
        return *of_weights.values(), of_input

    assert_exports(tmp_path, slopes, IMAGES[2], tolerance=2e-4)


@pytest.mark.parametrize("mask", [np.eye(3, k=1) > 0, np.log(np.eye(3, k=1) + 1e-9).astype("f")])
def test_a_query_that_sees_no_key_gives_zeros(tmp_path, mask):
    def attend(x, mask):
        hidden = mask if mask.dtype == rb.bool else rb.where(mask < -1, -np.inf, mask)
        return F.scaled_dot_product_attention(x, x, x, hidden)

    x = np.float32([[1, 2], [3, 4], [5, 6]])
    (y,) = Exported(tmp_path / "model.onnx", attend, x, mask)(x, mask)
    assert y.tolist() == [[3, 4], [5, 6], [0, 0]]
