"""`rabbet.cudnn` on a GPU, and on a stand-in that reads its arguments as cuDNN does."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.devices import normal, on

import rabbet as rb
from rabbet import cudnn

FLOATS = [rb.float16, rb.bfloat16, rb.float32, rb.float64]
close = np.testing.assert_allclose


def blank(like, dtype=np.float64):
    return on("cuda", np.full(like.shape, np.nan, dtype))


def with_gradients(function, *arrays):
    tensors = [torch.tensor(x, requires_grad=True) for x in arrays]
    y = function(*tensors)
    dy = normal(*y.shape, dtype=np.float64, seed=1)
    gradients = torch.autograd.grad(y, tensors, torch.tensor(dy))
    return y.detach().numpy(), dy, *[g.numpy() for g in gradients]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_alpha_and_beta_scale_every_dtype(cuda, dtype):
    bias, y = on(cuda, np.array([1, 2], dtype).reshape(1, 2, 1, 1), np.zeros((2, 2, 1, 3), dtype))
    cudnn.set_tensor(y, 4)
    cudnn.add_tensor(bias, y, alpha=np.float32(3), beta=0.5)
    cudnn.scale_tensor(y, np.int64(2))
    assert np.asarray(y).astype(float)[1, :, 0, 2].tolist() == [10, 16]


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_alpha_zero_keeps_the_output_and_beta_zero_ignores_it(cuda, dtype):
    ones, nans = (np.full((1, 2, 3, 4), value, dtype) for value in (1, np.nan))
    kept, replaced = on(cuda, ones, nans)
    cudnn.add_tensor(nans, kept, alpha=0, beta=1)
    cudnn.add_tensor(ones, replaced, alpha=1, beta=0)
    assert np.asarray(kept).tobytes() == np.asarray(replaced).tobytes() == ones.tobytes()


def test_a_float64_factor_keeps_all_its_bits(cuda):
    y = on(cuda, np.full((1, 1, 1, 1), 3.0))
    cudnn.scale_tensor(y, 0.7)
    assert np.asarray(y).item() == 3 * 0.7


def test_a_transform_changes_the_layout(cuda):
    x = normal(2, 3, 4, 5, dtype=np.float64)
    y = blank(x.transpose(0, 2, 3, 1))
    cudnn.transform_tensor(x, y, y_layout="NHWC")
    np.testing.assert_array_equal(y, x.transpose(0, 2, 3, 1))


@pytest.mark.parametrize(
    ("layout", "order", "dtype", "tolerance"),
    [("NCHW", (0, 1, 2, 3), "float64", 1e-10), ("NHWC", (0, 2, 3, 1), "float32", 1e-4)],
)
def test_a_convolution_and_its_gradients_are_pytorchs(cuda, layout, order, dtype, tolerance):
    """Not float64 with channels last, which cuDNN may refuse."""
    x, w = normal(2, 4, 7, 6, dtype=np.float64), normal(6, 2, 3, 2, dtype=np.float64)
    results = with_gradients(lambda x, w: F.conv2d(x, w, None, (2, 1), 2, 2, 2), x, w)
    x, w, y, dy, dx, dw = (a.transpose(order).astype(dtype) for a in (x, w, *results))
    settings = cudnn.ConvolutionDescriptor(padding=2, stride=(2, 1), dilation=2, groups=2)
    for function, inputs, expected in [
        (cudnn.convolution_forward, (settings, x, w), y),
        (cudnn.convolution_backward_data, (settings, w, dy), dx),
        (cudnn.convolution_backward_filter, (settings, x, dy), dw),
        (
            cudnn.convolution_backward_bias,
            (dy,),
            results[1].sum((0, 2, 3), keepdims=True).transpose(order),
        ),
    ]:
        function(*inputs, output := blank(expected, dtype), layout=layout)
        close(output, expected, atol=tolerance)


@pytest.mark.parametrize(
    ("kind", "descriptor", "reference"),
    [
        ("pooling", lambda: cudnn.PoolingDescriptor("max", 2), lambda x: F.max_pool2d(x, 2)),
        (
            "pooling",
            lambda: cudnn.PoolingDescriptor("average_exclude_padding", 3, 1, 2),
            lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        ),
        ("activation", lambda: cudnn.ActivationDescriptor("relu"), F.relu),
        ("activation", lambda: cudnn.ActivationDescriptor("tanh"), F.tanh),
    ],
)
def test_pooling_and_activations_are_pytorchs(cuda, kind, descriptor, reference):
    x = normal(2, 3, 6, 4, dtype=np.float64)
    y, dy, dx = with_gradients(reference, x)
    getattr(cudnn, f"{kind}_forward")(descriptor(), x, ours := blank(y))
    getattr(cudnn, f"{kind}_backward")(descriptor(), ours, dy, x, gradient := blank(x))
    close(ours, y, atol=1e-10)
    close(gradient, dx, atol=1e-10)


def test_softmax_is_pytorchs(cuda):
    x = normal(4, 5, dtype=np.float64)
    y, dy, dx = with_gradients(lambda x: F.softmax(x, 1), x)
    cudnn.softmax_forward(x, ours := blank(y))
    cudnn.softmax_backward(ours, dy, gradient := blank(x))
    close(ours, y, atol=1e-10)
    close(gradient, dx, atol=1e-10)


def test_arrays_that_do_not_fit_are_refused_by_name(cuda):
    x, w, y = on(cuda, normal(1, 2, 4, 4), normal(3, 2, 3, 3), normal(1, 3, 4, 4))
    with pytest.raises(ValueError, match=r"y must have shape \(1, 3, 2, 2\)"):
        cudnn.convolution_forward(cudnn.ConvolutionDescriptor(), x, w, y)
    with pytest.raises(TypeError, match="x is float64 and y is float32"):
        cudnn.add_tensor(np.ones((1, 3, 4, 4)), y)
    with pytest.raises(rb.DeviceError, match=r"on cuda.*on cpu"):
        cudnn.add_tensor(rb.ones((1, 3, 4, 4), rb.float32), y)
    with pytest.raises(OverflowError, match="alpha"):
        cudnn.scale_tensor(y, 1e300)
    np.testing.assert_array_equal(y, normal(1, 3, 4, 4))


def test_the_algorithm_is_the_best_repeatable_one_within_the_workspace_limit(stand_in):
    stand_in.cudnn.ranking = [(4, 3000, 1, 0), (3, 0, 0, 0), (6, 0, 1, 1 << 20), (1, 0, 1, 100)]
    arrays = on("cuda", normal(1, 2, 4, 4), normal(3, 2, 3, 3), normal(1, 3, 2, 2))
    settings = cudnn.ConvolutionDescriptor()
    for limit, algorithm in ((1 << 20, 6), (np.int16(1000), 1)):
        cudnn.convolution_forward(settings, *arrays, workspace_limit=limit)
        assert stand_in.cudnn.calls[-1][1]["algorithm"] == algorithm
    assert stand_in.cudnn.query("ConvolutionMathType", settings.handle, 1) == [3]  # no TF32
    with pytest.raises(cudnn.NotSupportedError, match="99 bytes"):
        cudnn.convolution_forward(settings, *arrays, workspace_limit=99)


def test_a_failing_status_is_raised(stand_in):
    y, stand_in.cudnn.status = on("cuda", normal(1, 1, 1, 1)), 5001
    with pytest.raises(cudnn.ExecutionFailedError, match="EXECUTION_FAILED_CUDA_DRIVER"):
        cudnn.scale_tensor(y, 2)
