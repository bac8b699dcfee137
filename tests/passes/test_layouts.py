"""The work between convolutions has its channels last, and gives PyTorch's results."""

import numpy as np
import pytest
from support.graphs import graph_of, named, trained
from support.images import assert_like_pytorch, normals

import rabbet as rb
import rabbet.nn.functional as F
from rabbet.backends.cpu.convolution.fusion import fuse_convolutions
from rabbet.backends.cpu.target import TARGETS
from rabbet.passes.pipeline import optimize

IMAGES = 2, 16, 6, 5
SHAPES = IMAGES, (16, 16, 3, 3), (16, 1, 3, 3)


def _with_a_row_set(f, x):
    x = x * 1
    x[:, :, 1] = x[:, :, 3] * 2
    return x


BETWEEN = {
    "pad": lambda f, x: f.pad(x, (0, 1, 2, 0), value=0.5),
    "slice": lambda f, x: x[:, :, 1::2] * x[:, :, ::2],
    "assignment": _with_a_row_set,
    "batch_norm": lambda f, x: f.relu6(f.batch_norm(x, None, None, training=True) * 4) + x,
    "group_norm": lambda f, x: f.silu(f.group_norm(x, 4)),
    "squeeze": lambda f, x: x * f.sigmoid(f.adaptive_avg_pool2d(x, 1)),
    "pixels": lambda f, x: f.softmax(x.reshape(2, 16, 30), -1).reshape(IMAGES) + x,
    "upsample": lambda f, x: f.tanh(f.interpolate(x, scale_factor=2)),
}


def _network(between):
    def network(f, x, w, depthwise):
        x = between(f, f.conv2d(x, w / 12, padding=1))
        return f.conv2d(x, depthwise, padding=1, groups=16).sum((2, 3))

    return network


def _optimized(network, shapes=SHAPES, fuse=lambda g: fuse_convolutions(g, TARGETS["avx512"])):
    graph = graph_of(trained(lambda *xs: network(F, *xs), (1, 2)), *shapes)
    return optimize(graph, {"convolutions": fuse})


def _transposed_images(network):
    """Those other than the argument."""
    graph = _optimized(network, fuse=None)
    turned = [node.inputs[0] for node in named(graph, "transpose") if node.inputs[0].node]
    return [x.shape for x in turned if x.ndim > 2 and x.shape[0] == 2 and x.type.size > 100]


@pytest.mark.parametrize("name", BETWEEN)
def test_no_image_is_transposed_between_convolutions(name):
    network = _network(BETWEEN[name])
    assert _transposed_images(network) == []
    assert_like_pytorch(network, normals(np.random.default_rng(0), np.float64, *SHAPES))


def test_without_the_pass_they_are():
    with rb.config.override(disabled_passes=["channels_last"]):
        assert _transposed_images(_network(BETWEEN["slice"]))


def test_a_value_that_is_needed_in_two_layouts_keeps_its_results():
    def between(f, x):
        x = x[:, :, :5]
        return x * x.swapaxes(2, 3) + x.reshape(2, -1)[:, :80].reshape(2, 16, 5, 1)

    assert_like_pytorch(_network(between), normals(np.random.default_rng(1), np.float64, *SHAPES))


def test_work_on_arguments_that_outvote_the_convolution_stays_in_their_layout():
    graph = graph_of(lambda a, b, w: F.conv2d(a * b, w), IMAGES, IMAGES, SHAPES[1])
    assert [node.outputs[0].shape for node in named(optimize(graph), "multiply")] == [IMAGES]


@pytest.mark.parametrize("widths", [(0, 1, 0, 1), (2, 1, 0, 0), (1, 1, 4, 3)])
def test_zeros_around_images_become_the_convolutions_padding(widths):
    def network(f, x, w, depthwise):
        x = f.relu(f.conv2d(f.pad(x, widths), w, padding=(1, 0)))
        return f.conv2d(f.pad(x, widths), depthwise, stride=2, groups=16)

    graph = _optimized(network)
    assert named(graph, "concat") == named(graph, "slice") == []
    assert_like_pytorch(network, normals(np.random.default_rng(2), np.float64, *SHAPES))


def test_a_strided_window_of_one_tap_is_a_matmul():
    def network(f, x, w, pointwise):
        return f.conv2d(f.conv2d(x, w, padding=1), pointwise, stride=(2, 3))

    shapes = (*SHAPES[:2], (24, 16, 1, 1))
    assert len(named(_optimized(network, shapes), "matmul")) == 3
    assert_like_pytorch(network, normals(np.random.default_rng(3), np.float64, *shapes))
