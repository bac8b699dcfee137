"""Seeded settings of convolution and pooling, and comparing image functions with PyTorch's."""

import numpy as np
import torch
from support.comparing import assert_near

import rabbet as rb
import rabbet.nn.functional as F


def channels_last(function):
    """The same function of images that have their channels last, as within a network."""

    def turned(f, x, *others):
        move = rb.moveaxis if f is F else torch.moveaxis
        return move(function(f, move(x, -1, 1), *others), 1, -1)

    return turned


def assert_like_pytorch(function, arrays, name="", tolerance=None, last=False):
    """`function(functional, *arrays)` has the value and gradients that PyTorch finds in float64.

    With `last`, the first array and the result lie in memory with their channels last.
    """
    if last:
        function, arrays = channels_last(function), [np.moveaxis(arrays[0], 1, -1), *arrays[1:]]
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
        assert_near(got, expected.numpy(), tolerance, least=0, name=(name, part))


def normals(rng, dtype, *shapes):
    return [rng.normal(size=shape).astype(dtype) for shape in shapes]


def _draw(rng, rank, *options):
    return tuple(int(n) for n in rng.choice(options, rank))


def check_random_convolution(seed):
    rng = np.random.default_rng(seed)
    rank, transposed = int(rng.choice([1, 2, 2, 3])), seed % 3 == 2
    size, stride = _draw(rng, rank, 1, 2, 3, 3, 5), _draw(rng, rank, 1, 1, 2, 3)
    dilation, padding = _draw(rng, rank, 1, 1, 2, 3), _draw(rng, rank, 0, 1, 2, 3, 40 // rank**2)
    groups, (inputs, outputs) = int(rng.choice([1, 1, 2, 19])), _draw(rng, 2, 1, 1, 3, 8, 17, 70)
    if groups > 2 or rank == 3:
        inputs, outputs = inputs % 5 + (inputs % 5 == 0), outputs % 5 + (outputs % 5 == 0)
    if groups > 2 and rng.integers(2):
        inputs = outputs = int(rng.choice([1, 2, 4]))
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
    label, last = (name, x, weight, settings), bool(rng.integers(2))
    assert_like_pytorch(lambda f, *xs: getattr(f, name)(*xs, **settings), arrays, label, last=last)


def check_random_layer(seed):
    """A convolution wide enough for Winograd's method, with any of a bias, relu and pooling."""
    rng = np.random.default_rng(seed)
    rank, groups = int(rng.choice([1, 2, 2, 2])), int(rng.choice([1, 1, 1, 2]))
    size, pool = _draw(rng, rank, 1, 2, 3, 3, 3, 3, 4, 5), _draw(rng, rank, 1, 2, 2, 3)
    inputs, outputs = _draw(rng, 2, 1, 3, 8, 16, 21, 32, 64, 80, 150)
    settings = {"padding": _draw(rng, rank, 0, 1, 2), "dilation": _draw(rng, rank, 1, 1, 1, 2)}
    bias, relu, pooled, last = (bool(n) for n in rng.integers(3, size=4))

    x = (rng.integers(1, 6), inputs * groups, *rng.integers(11, 90 // rank**2, rank))
    shapes = [x, (outputs * groups, inputs, *size), *[(outputs * groups,)] * bias]
    arrays = normals(rng, np.float32 if seed % 4 else np.float64, *shapes)

    def convolved(f, *arrays):
        return getattr(f, f"conv{rank}d")(*arrays, groups=groups, **settings)

    exact = convolved(torch.nn.functional, *(torch.tensor(x.astype(float)) for x in arrays))
    smooth = _away_from_kinks(exact, pool if pooled else (1,) * rank)

    def layer(f, *arrays):
        y = f.relu(convolved(f, *arrays)) if relu else convolved(f, *arrays)
        y = getattr(f, f"max_pool{rank}d")(y, pool) if pooled else y
        return y * (smooth.numpy() if f is F else smooth)

    assert_like_pytorch(layer, arrays, (shapes, settings, relu, pooled and pool, last), last=last)


def _away_from_kinks(y, pool):
    """The windows in which rounding can change neither the maximum's place nor its sign."""
    maxima = getattr(torch.nn.functional, f"max_pool{len(pool)}d")
    ramp = 1e-3 * torch.arange(y[0, 0].numel()).reshape(y.shape[2:])
    early, late = (maxima(y + ramp * sign, pool, return_indices=True)[1] for sign in (-1, 1))
    return (early == late) & (maxima(y, pool).abs() > 1e-3)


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
