"""Seeded settings of convolution and pooling, and comparing image functions with PyTorch's."""

import numpy as np
import torch

import rabbet as rb
import rabbet.nn.functional as F


def assert_close(got, wanted, tolerance, name=""):
    """Within `tolerance` of the largest value."""
    got, wanted = np.asarray(got), np.asarray(wanted)
    assert got.shape == wanted.shape, name
    bound = tolerance * np.abs(wanted).max(initial=0)
    np.testing.assert_allclose(got.astype(float), wanted, 0, bound, err_msg=str(name))


def assert_like_pytorch(function, arrays, name="", tolerance=None):
    """`function(functional, *arrays)` has the value and gradients that PyTorch finds in float64."""
    dtype = arrays[0].dtype
    tensors = [torch.tensor(x.astype(float), requires_grad=True) for x in arrays]
    y = function(torch.nn.functional, *tensors)
    g = np.random.default_rng(0).normal(size=y.shape).astype(dtype)
    wanted = [y.detach(), *torch.autograd.grad(y, tensors, torch.tensor(g.astype(float)))]

    @rb.jit
    def both(g, *arrays):
        y, pull = rb.vjp(lambda *xs: function(F, *xs), *arrays)
        return y, *pull(g)

    tolerance = tolerance or (1e-12 if dtype == np.float64 else 1e-4)
    for part, (got, expected) in enumerate(zip(both(g, *arrays), wanted, strict=True)):
        assert got.dtype == dtype
        assert_close(got, expected.numpy(), tolerance, (name, part))


def normals(rng, dtype, *shapes):
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def _draw(rng, rank, *options):
    return tuple(int(n) for n in rng.choice(options, rank))


def check_random_convolution(seed):
    rng = np.random.default_rng(seed)
    rank, transposed = int(rng.choice([1, 2, 2, 3])), seed % 3 == 2
    size, stride = _draw(rng, rank, 1, 2, 3, 3, 5), _draw(rng, rank, 1, 1, 2, 3)
    dilation, padding = _draw(rng, rank, 1, 1, 2, 3), _draw(rng, rank, 0, 1, 2, 3)
    groups, (inputs, outputs) = int(rng.choice([1, 1, 2, 19])), _draw(rng, 2, 1, 1, 3, 8, 17, 70)
    if groups > 2 or rank == 3:
        inputs, outputs = inputs % 5 + (inputs % 5 == 0), outputs % 5 + (outputs % 5 == 0)
    settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    reach = (np.array(size) - 1) * dilation + 1
    space = np.maximum(reach - 2 * np.array(padding), 1)
    weight = (outputs * groups, inputs, *size)
    if transposed:
        limits = np.maximum(stride, dilation)
        settings["output_padding"] = tuple(int(n) for n in rng.integers(limits))
        space = np.maximum(2 * np.array(padding) - reach, 0) // stride + 2
        weight = (inputs * groups, outputs, *size)
    x = (rng.integers(1, 4), inputs * groups, *(space + rng.integers(36 // rank**2, size=rank)))
    arrays = normals(rng, np.float32 if seed % 4 else np.float64, x, weight, (outputs * groups,))
    name = f"conv{'_transpose' * transposed}{rank}d"
    assert_like_pytorch(
        lambda f, *xs: getattr(f, name)(*xs, **settings), arrays, (name, x, weight, settings)
    )


def check_random_pooling(seed):
    rng = np.random.default_rng(seed)
    rank, kind = int(rng.integers(1, 4)), ("max", "avg")[seed % 2]
    size = _draw(rng, rank, 1, 2, 3, 4)
    settings = {
        "kernel_size": size,
        "stride": _draw(rng, rank, 1, 2, 3),
        "padding": tuple(int(rng.integers(n // 2 + 1)) for n in size),
        "ceil_mode": bool(rng.integers(2)),
    }
    if kind == "max":
        settings["dilation"] = _draw(rng, rank, 1, 1, 2)
    else:
        settings["count_include_pad"] = bool(rng.integers(2))
    x = (2, rng.choice([1, 5, 16, 37]), *rng.integers(7, 12, rank))
    name, arrays = f"{kind}_pool{rank}d", normals(rng, np.float32 if seed % 3 else np.float64, x)
    assert_like_pytorch(lambda f, x: getattr(f, name)(x, **settings), arrays, (name, x, settings))
