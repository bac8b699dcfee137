import ml_dtypes
import numpy as np
import pytest
import torch
from support.comparing import assert_near
from support.images import assert_like_pytorch, check_random_convolution, normals

import rabbet as rb
import rabbet.nn.functional as F
from rabbet.jit import executor

rng = np.random.default_rng


def test_references_give_pytorchs_values_and_gradients_for_random_settings(references):
    for seed in range(60):
        check_random_convolution(seed)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("padding", ["same", "valid"])
def test_padding_by_name_is_pytorchs_with_an_even_window_and_no_batch(references, padding):
    arrays = normals(rng(0), np.float64, (3, 7, 8), (2, 3, 4, 3))
    assert_like_pytorch(lambda f, x, w: f.conv2d(x, w, padding=padding, dilation=(1, 2)), arrays)


def _strided(x, w):
    return F.conv2d(x, w, stride=2, padding=1, groups=2)


def _transposed(x, w):
    return F.conv_transpose2d(x, w, stride=2, output_padding=1, groups=2)


@pytest.mark.parametrize("function", [_strided, _transposed])
def test_third_gradients_match_finite_differences(references, function):
    x, w = normals(rng(1), np.float64, (2, 4, 5, 4), (4, 2, 3, 2))
    rb.testing.check_grad(lambda x, w: rb.tanh(function(x, w) / 4), x, w, order=3)


@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)])
@pytest.mark.parametrize("function", [_strided, _transposed])
def test_vmap_of_gradients_matches_a_python_loop(references, function, axes):
    stacks = normals(rng(2), np.float64, (3, 2, 4, 5, 4), (3, 4, 2, 3, 2))
    arrays = [x if axis == 0 else x[0] for x, axis in zip(stacks, axes)]
    gradient = rb.grad(lambda x, w: (function(x, w) ** 2).sum(), (0, 1))
    rows = [gradient(*(x[n * (axis == 0)] for x, axis in zip(stacks, axes))) for n in range(3)]
    for got, wanted in zip(rb.vmap(gradient, axes)(*arrays), zip(*rows)):
        assert_near(got, np.stack(wanted), 1e-12, least=0)
    nothing = [x[:0] if axis == 0 else x for x, axis in zip(arrays, axes)]
    shapes = [y.shape for y in rb.vmap(gradient, axes)(*nothing)]
    assert shapes == [(0, *x.shape[1:]) for x in stacks]


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_types_accumulate_in_float32(dtype):
    y = F.conv1d(np.ones((1, 1024, 4), dtype), np.ones((2, 1024, 4), dtype))
    assert y.dtype == dtype
    assert np.asarray(y).astype(float).tolist() == [[[4096], [4096]]]


def test_an_empty_batch_gives_an_empty_result_and_zero_gradients():
    def total(x, w, b):
        y = F.max_pool2d(F.relu(F.conv2d(x, w, b, padding=1)), 2)
        assert y.shape == (0, 4, 3, 3)
        return y.sum()

    arrays = normals(rng(3), np.float32, (0, 3, 6, 6), (4, 3, 3, 3), (4,))
    for gradient in (rb.grad(total, (0, 1, 2)), rb.jit(rb.grad(total, (0, 1, 2)))):
        for got, x in zip(gradient(*arrays), arrays):
            assert_near(got, np.zeros_like(x), 0, least=0)


def test_numpy_integers_share_the_compiled_code_of_plain_ones():
    x, w = normals(rng(6), np.float32, (1, 2, 130, 3), (2, 2, 3, 3))
    expected = F.conv2d(x, w, None, 2, 100, 2, 1)
    wanted = torch.nn.functional.conv2d(torch.tensor(x), torch.tensor(w), None, 2, 100, 2)
    assert_near(expected, wanted.numpy(), 1e-5, least=0)
    compiled = executor._program.cache_info().misses
    for kind in (np.int8, np.uint8, np.int64):
        assert_near(F.conv2d(x, w, None, *map(kind, (2, 100, 2, 1))), expected, 0, least=0)
    assert executor._program.cache_info().misses == compiled


def test_one_program_serves_every_batch_and_image_size_that_is_named():
    (w,) = normals(rng(4), np.float32, (5, 3, 3, 3))

    def run(f, x, w):
        return f.max_pool2d(f.relu(f.conv2d(x, w, padding=1)), 2)

    def both(x, w):
        return run(F, x, w), *rb.grad(lambda x, w: run(F, x, w).sum(), (0, 1))(x, w)

    program = rb.jit(both).compile(rb.Spec(("n", 3, "h", "w"), rb.float32), rb.asarray(w))
    for x in normals(rng(5), np.float32, (1, 3, 4, 9), (3, 3, 11, 6)):
        tensors = [torch.tensor(array, requires_grad=True) for array in (x, w)]
        y = run(torch.nn.functional, *tensors)
        for got, wanted in zip(program(x, w), [y.detach(), *torch.autograd.grad(y.sum(), tensors)]):
            assert_near(got, wanted.numpy(), 1e-4, least=0)


@pytest.mark.parametrize(
    ("x", "w", "settings", "message"),
    [
        ((8, 3, 9, 9), (4, 1, 3, 3), {}, r"3 channels \(shape \(8, 3, 9, 9\)\).*expects 1.*None"),
        ((8, 9, 9, 3), (4, 3, 3, 3), {}, r"channels-last, permute them to \(N, C, H, W\)"),
        ((8, 3, 4, 9), (4, 3, 3, 3), {"dilation": 2}, r"covers \(5, 5\).*only \(4, 9\).*padding"),
        ((8, 3, 9, 9), (4, 3, 3, 3), {"stride": 0}, "stride must be at least 1, not 0"),
        ((8, 3, 9, 9), (4, 3, 3, 3), {"stride": (1, 2, 3)}, "one integer or 2"),
        ((8, 3, 9, 9), (4, 3, 3, 3), {"padding": -1}, "padding must be at least 0"),
        ((8, 3, 9, 9), (4, 3, 3, 3), {"padding": "full"}, "'valid', 'same'"),
        ((8, 3, 9, 9), (4, 3, 3, 3), {"padding": "same", "stride": 2}, "stride of 1"),
        ((8, 3, 9, 9), (4, 1, 3, 3), {"groups": 3}, "does not divide into 3 groups"),
        ((8, 3, 9, 9), (4, 3, 3, 3), {"bias": np.ones(3)}, "4 output channels"),
        ((8, 3, 9, 9), (4, 3, 3), {}, r"not shape \(4, 3, 3\)"),
        ((9, 9), (4, 3, 3, 3), {}, r"must have shape \(N, C, H, W\)"),
        ((8, 3, 0, 9), (4, 3, 3, 3), {"padding": 2}, "images are empty"),
    ],
)
def test_a_mistake_gets_an_error_with_the_shapes_and_the_remedy(x, w, settings, message):
    with pytest.raises(ValueError, match=f"conv2d: .*{message}"):
        F.conv2d(np.ones(x), np.ones(w), **settings)


def test_a_transposed_convolution_refuses_padding_that_it_cannot_honour():
    x, w = np.ones((1, 2, 3)), np.ones((2, 2, 3))
    with pytest.raises(ValueError, match=r"output_padding .* less than the stride"):
        F.conv_transpose1d(x, w, stride=2, output_padding=2)
    with pytest.raises(ValueError, match="leaves nothing"):
        F.conv_transpose1d(x, w, padding=3)


def test_integer_images_and_float_sizes_are_refused_by_name():
    with pytest.raises(TypeError, match="conv1d is not defined for int64"):
        F.conv1d(np.ones((1, 1, 3), int), np.ones((1, 1, 3), int))
    with pytest.raises(TypeError, match="stride must be an integer"):
        F.conv1d(np.ones((1, 1, 3)), np.ones((1, 1, 3)), stride=1.0)
