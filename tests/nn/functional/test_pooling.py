import numpy as np
import pytest
import torch
from support.comparing import assert_near
from support.images import assert_like_pytorch, check_random_pooling, normals

import rabbet as rb
import rabbet.nn.functional as F

rng = np.random.default_rng

pytestmark = pytest.mark.usefixtures("references")


def test_references_give_pytorchs_values_and_gradients_for_random_settings():
    for seed in range(80):
        check_random_pooling(seed)


@pytest.mark.parametrize("kind", ["avg", "max"])
@pytest.mark.parametrize(
    ("space", "size"),
    [((11,), 4), ((6, 8), (3, 2)), ((7, 5), (None, 3)), ((5, 4), 1), ((3, 5, 4), (5, 2, 4))],
)
def test_adaptive_pooling_is_pytorchs(kind, space, size):
    name, arrays = f"adaptive_{kind}_pool{len(space)}d", normals(rng(0), float, (2, 3, *space))
    assert_like_pytorch(lambda f, x: getattr(f, name)(x, size), arrays)


@pytest.mark.parametrize(
    "pool",
    [
        lambda f, x: f.max_pool2d(x, (3, 2), 2, 1, (1, 2), ceil_mode=True, return_indices=True),
        lambda f, x: f.adaptive_max_pool2d(x, (4, 3), return_indices=True),
    ],
)
def test_indices_are_pytorchs_where_maxima_tie(pool):
    x = rng(1).integers(3, size=(2, 3, 9, 8)).astype(np.float32)
    for got, wanted in zip(pool(F, x), pool(torch.nn.functional, torch.tensor(x))):
        assert got.dtype == wanted.numpy().dtype
        assert_near(got, wanted.numpy(), 0, least=0)


def test_divisor_override_replaces_the_count():
    arrays = normals(rng(2), float, (3, 5, 5))
    assert_like_pytorch(lambda f, x: f.avg_pool2d(x, 3, padding=1, divisor_override=2), arrays)


@pytest.mark.parametrize("backend", ["interpreter", "compiled"])
def test_second_gradients_and_vmap_pass_through_pooling(backend):
    def pooled(x):
        return F.avg_pool2d(F.max_pool2d(x**3, 3, 2, 1) ** 2, 2, 1)

    (x,) = normals(rng(3), float, (3, 2, 2, 6, 5))
    gradient = rb.grad(lambda x: pooled(x).sum())
    with rb.config.override(backend=backend):
        rb.testing.check_grad(pooled, x[0], order=2)
        assert_near(rb.vmap(gradient)(x), np.stack([gradient(row) for row in x]), 1e-12, least=0)


@pytest.mark.parametrize(
    ("space", "mode"),
    [
        ((7,), "linear"),
        ((5, 6), "nearest"),
        ((5, 6), "nearest-exact"),
        ((5, 6), "bilinear"),
        ((5, 6), "bicubic"),
        ((3, 5, 4), "trilinear"),
    ],
)
def test_interpolation_is_pytorchs(space, mode):
    arrays = normals(rng(4), float, (2, 3, *space))
    targets = [{"size": 1}, {"size": 11}, *({"scale_factor": n} for n in (2, 0.7, 1.5))]
    for target in [*targets, {"scale_factor": 1.7, "recompute_scale_factor": True}]:
        for corners in [None] if "nearest" in mode else [False, True]:
            settings = target | {"mode": mode, "align_corners": corners}
            assert_like_pytorch(lambda f, x, s=settings: f.interpolate(x, **s), arrays, settings)


def test_one_program_enlarges_images_of_every_size_and_finds_their_maxima():
    def function(x):
        maxima, places = F.adaptive_max_pool2d(x, 1, return_indices=True)
        return (F.interpolate(x, scale_factor=(2, 3)) ** 2 * maxima).sum(), places

    gradient = rb.value_and_grad(function, has_aux=True)
    with rb.config.override(backend="compiled"):
        compiled = rb.jit(gradient).compile(rb.Spec(("n", 3, "h", "w"), rb.float64))
        for shape in (2, 3, 4, 5), (1, 3, 1, 1):
            x = rb.asarray(rng(5).integers(3, size=shape), dtype=rb.float64)
            assert_near(compiled(x), gradient(x), 1e-12)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: F.max_pool2d(x, 5), r"covers \(5, 5\).*shape \(1, 2, 4, 4\)"),
        (lambda x: F.max_pool2d(x, 2, 0), r"at least 1, not 0.*shape \(1, 2, 4, 4\).*stride of 1"),
        (lambda x: F.avg_pool2d(x, 2, padding=2), "at most half the window"),
        (lambda x: F.max_pool1d(x, 2), r"shape \(N, C, L\)"),
        (lambda x: F.adaptive_avg_pool2d(x, 0), "output_size must be at least 1"),
        (lambda x: F.interpolate(x), "either size or scale_factor"),
        (lambda x: F.interpolate(x, 3, mode="linear"), "1 more axes"),
        (lambda x: F.interpolate(x, scale_factor=-1), "positive number"),
        (lambda x: F.interpolate(x, 3, align_corners=True), "no meaning"),
    ],
)
def test_a_mistake_gets_an_error_that_names_it(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((1, 2, 4, 4)))
