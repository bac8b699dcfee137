"""Layers that are one function each: their arguments arrive, and wrong ones are refused."""

import numpy as np
import pytest
import torch
from support.modes import sample
from support.pytorch import assert_like_pytorch, assert_like_tensor, copy_state
from support.torch_backend import assert_as_eager

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn

A, B, C = (sample((3, 4), "float32", seed) for seed in range(3))
IMAGES, VOLUMES = sample((2, 4, 6, 4), "float32"), sample((2, 2, 4, 5, 4), "float32")
SIGNS, LABELS = np.sign(B[:, 0]), np.array([3, 0, 3])
LISTS = np.array([[3, 0, -1, 1], [-1, 2, 2, 2], [1, 1, 2, 0]])
DRAWS = np.abs(sample((2, 4, 3), "float32")) % 1
SUM = {"reduction": "sum"}
PADS = [
    (f"{kind}Pad{rank}d", ((2, 1, 0, 1, 1, -1)[: 2 * rank], *value), {}, [x])
    for kind, *value in [["Zero"], ["Constant", 1.5], ["Reflection"], ["Replication"], ["Circular"]]
    for rank, x in enumerate([IMAGES[0], IMAGES, VOLUMES], 1)
]
UNPOOLS = [
    (f"MaxUnpool{rank}d", (3, 2, 1), {}, [x, np.abs(sample(x.shape, "int64"))])
    for rank, x in enumerate([IMAGES[0], IMAGES, VOLUMES], 1)
]
# The layer, its arguments by position and by name, and its inputs.
CASES = [
    *PADS,
    *UNPOOLS,
    ("ZeroPad2d", (1,), {}, [IMAGES]),
    ("Unfold", ((2, 3), (2, 1), (1, 0), (1, 2)), {}, [IMAGES]),
    ("Fold", ((4, 5), (2, 3), (2, 1), (0, 0), (1, 2)), {}, [IMAGES[:, 0]]),
    ("Fold", ((4, 10), (6, 5), 1, (1, 0), (1, 5)), {}, [sample((2, 30, 2), "float32")]),
    ("PixelShuffle", (2,), {}, [IMAGES]),
    ("PixelUnshuffle", (2,), {}, [IMAGES]),
    ("ChannelShuffle", (2,), {}, [IMAGES]),
    ("FractionalMaxPool2d", (2, (4, 3)), {"_random_samples": DRAWS[..., :2]}, [IMAGES]),
    ("FractionalMaxPool3d", (2, None, 0.5), {"_random_samples": DRAWS[:, :2]}, [VOLUMES]),
    ("Upsample", ((4, 7),), {"mode": "area"}, [IMAGES]),
    ("UpsamplingNearest2d", (None, 2), {}, [IMAGES]),
    ("UpsamplingBilinear2d", (5,), {}, [IMAGES]),
    ("Bilinear", (4, 2, 5), {}, [A, B[:, :2]]),
    ("CosineSimilarity", (), {"dim": 0}, [A, B]),
    ("PairwiseDistance", (3, 0.1), {"keepdim": True}, [A, B]),
    ("MarginRankingLoss", (0.5,), SUM, [A[:, 0], C[:, 0], SIGNS]),
    ("HingeEmbeddingLoss", (0.5,), SUM, [A, np.sign(B)]),
    ("CosineEmbeddingLoss", (-0.9,), SUM, [A, C, SIGNS]),
    ("SoftMarginLoss", (), SUM, [A, np.sign(B)]),
    ("MultiLabelSoftMarginLoss", (C[0],), SUM, [A, np.float32(B > 0)]),
    ("MultiMarginLoss", (2, 0.5, C[0]), SUM, [A, LABELS]),
    ("MultiLabelMarginLoss", (), SUM, [A, LISTS]),
    ("TripletMarginLoss", (2.0, 3, 0.1, True), SUM, [A, B, C]),
    ("TripletMarginWithDistanceLoss", (), {"distance_function": lambda a, b: a * b}, [A, B, C]),
    ("PoissonNLLLoss", (False, True), {"eps": 0.1}, [abs(A), abs(B) * 3]),
    ("GaussianNLLLoss", (), {"full": True, "eps": 0.5}, [A, B, abs(C)]),
    (
        "CTCLoss",
        (1, "sum"),
        {},
        [
            -abs(IMAGES[0]),
            LISTS[2, :, None][[0, 1, 2, 3, 2, 3]] // 2 * 2,
            np.full(6, 4),
            np.ones(6, int),
        ],
    ),
]
each_case = pytest.mark.parametrize("case", CASES, ids=[case[0] for case in CASES])


def made(name, args, kwargs, inputs):
    theirs = torch.utils._pytree.tree_map_only(np.ndarray, torch.tensor, (args, kwargs))
    theirs = getattr(torch.nn, name)(*theirs[0], **theirs[1])
    return copy_state(getattr(nn, name)(*args, **kwargs), theirs), theirs, inputs


@each_case
def test_results_are_pytorchs(case):
    ours, theirs, inputs = made(*case)
    assert_like_tensor(ours(*inputs), theirs(*map(torch.tensor, inputs)))


@pytest.mark.full
@each_case
def test_gradients_named_batches_half_types_and_the_fast_path_agree(case):
    ours, theirs, inputs = made(*case)
    expected = np.asarray(ours(*inputs))
    for _ in range(10):
        assert_like_tensor(ours(*map(rb.asarray, inputs)), expected)
    half = ours(*[x.astype(np.float16) if x.dtype == np.float32 else x for x in inputs])
    assert_like_tensor(half.astype(rb.float32), expected, tolerance=1e-2)
    if case[0].startswith("Fractional"):  # Its buffer of draws fixes the batch, and is no weight.
        return
    shapes = [("n", *x.shape[1:]) for x in inputs]
    shapes[0] = ("t", "n", 4) if case[0] == "CTCLoss" else shapes[0]
    specs = [rb.Spec(shape, x.dtype) for shape, x in zip(shapes, inputs)]
    assert_like_tensor(rb.jit(ours).compile(*specs)(*inputs), expected)
    assert_like_pytorch(ours, theirs, *inputs)


@pytest.mark.full
@each_case
def test_pytorchs_layer_runs_in_rabbet(case):
    _, theirs, inputs = made(*case)
    tensors = [torch.tensor(x, requires_grad=n == 0) for n, x in enumerate(inputs)]
    expected = theirs(*tensors)
    expected.sum().backward()
    converted = nn.from_torch(theirs)
    assert_like_tensor(rb.jit(converted)(*inputs), expected)
    slopes = rb.jit(rb.grad(lambda *inputs: converted(*inputs).sum()))(*inputs)
    assert_like_tensor(slopes, tensors[0].grad)
    assert_as_eager(theirs, *[x.detach().requires_grad_(x.requires_grad) for x in tensors])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nn.ReflectionPad2d((1, 2)), "one integer or 4"),
        (lambda: F.unfold(IMAGES, 7), "window covers"),
        (lambda: F.fold(IMAGES[0], 4, 2), r"4 taps in each of \(3, 3\) blocks"),
        (lambda: F.pixel_shuffle(IMAGES, 3), r"multiples of \(9, 1, 1\)"),
        (lambda: F.pixel_unshuffle(IMAGES, 3), r"multiples of \(1, 3, 3\)"),
        (lambda: F.channel_shuffle(IMAGES, 3), "multiple of 3"),
        (lambda: F.max_unpool1d(A, LISTS, 2), "index -1 is out of range"),
        (lambda: F.max_unpool1d(A, abs(LISTS), 2, output_size=[11]), "less than the stride"),
        (lambda: F.fractional_max_pool2d(IMAGES, 2, 4), "do not fit"),
        (lambda: F.grid_sample(IMAGES, IMAGES), "does not fit images"),
        (lambda: F.grid_sample(IMAGES, IMAGES[:1, ..., :2]), "the grid has shape"),
        (lambda: F.affine_grid(IMAGES[0], (4, 1, 2, 2)), r"needs \(4, 2, 3\)"),
        (lambda: F.bilinear(A, B, IMAGES[0]), "input1 has shape"),
        (lambda: F.margin_ranking_loss(A[:, :1], B[:, :1], SIGNS), "same number of axes"),
        (lambda: F.cosine_embedding_loss(A, B, C), r"target of shape \(N,\)"),
        (lambda: F.multi_margin_loss(A, LABELS + 1), "label 4 is out of range"),
        (lambda: F.multilabel_margin_loss(A, LISTS + 1), "label 4 is out of range"),
        (lambda: F.triplet_margin_loss(A, B, C, margin=0), "above 0"),
        (lambda: F.gaussian_nll_loss(A, B, C), "must not be negative"),
        (lambda: F.gaussian_nll_loss(A, B, abs(C[0])), r"var has shape \(4,\)"),
        (lambda: F.gumbel_softmax(A, 0), "tau must be above 0"),
    ],
)
def test_mistakes_are_refused(call, message):
    with pytest.raises((ValueError, IndexError), match=message):
        call()
