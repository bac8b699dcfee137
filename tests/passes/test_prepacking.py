"""What is prepacked and folded, and that the kernels give the references' results from it."""

import numpy as np
import pytest
from support.comparing import assert_near
from support.prepacking import kept_bytes, normal
from support.programs.machines import machine

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn
from rabbet.jit import prepacking


@pytest.fixture(autouse=True)
def even_small_weights(monkeypatch):
    monkeypatch.setattr(prepacking, "_LEAST_BYTES", 0)


def assert_right(function, *args, tolerance=2e-5):
    """Against the traced graph through NumPy."""
    with rb.config.override(backend="interpreter"):
        expected = rb.jit(function)(*args)
    assert_near(rb.jit(function)(*args), expected, tolerance)


def kernels(function, *args):
    """The rows of the table of those that each call runs."""
    return rb.explain(function, *args).split("== Kernels (")[1].split("==\n")[1].split("\n\n")[0]


def seeds(count, more):
    return [*range(count), *(pytest.param(n, marks=pytest.mark.full) for n in range(count, more))]


@pytest.mark.parametrize("seed", seeds(2, 150))
def test_random_matmuls_are_numpys(seed):
    rng = np.random.default_rng(seed)
    m, k, n = (int(rng.choice(sizes)) for sizes in ([5, 13, 64, 203], [9, 70, 1100], [8, 50, 333]))
    dtype = [np.float32, np.float64, np.float32, np.float16][seed % 4]
    a, b = normal(m, k).astype(dtype), normal(k, n, seed=1).astype(dtype)
    extra, (turn_a, turn_b, named) = normal(m, n).astype(dtype), rng.random(3) < [0.3, 0.5, 0.3]
    w, x = rb.asarray(b.T if turn_b else b), a.T.copy() if turn_a else a

    def layer(x, extra):
        return (x.T if turn_a else x) @ (w.T if turn_b else w) + extra

    with machine(seed), rb.config.override(disabled_passes=()):
        forward = rb.jit(layer)
        assert "packed_matmul" in kernels(layer, x, extra)
        if named:
            specs = [(k, "m") if turn_a else ("m", k), ("m", n)]
            forward = forward.compile(*[rb.Spec(shape, dtype) for shape in specs])
        tolerance = 2e-3 if dtype is np.float16 else 2e-5
        assert_near(forward(x, extra), a.astype(float) @ b + extra, tolerance)


@pytest.mark.parametrize("seed", seeds(2, 200))
def test_random_convolutions_are_the_references(seed):
    rng = np.random.default_rng(seed)
    shapes = [(1, 32, 40), (20, 1, 1), (1, 32, 2), (9, 4, 4), (1, 3, 70), (2, 17, 9)]
    (groups, inputs, outputs), rank = shapes[seed % len(shapes)], int(rng.choice([1, 2, 2, 2]))
    size, stride, batch = (int(rng.choice(x)) for x in ([2, 3, 3, 5], [1, 1, 2], [1, 3]))
    transposed, pooled = rng.random(2) < 0.25
    x = normal(batch, groups * inputs, *rng.integers(6, 20, rank).tolist())
    sides = (groups * inputs, outputs) if transposed else (groups * outputs, inputs)
    w = rb.asarray(normal(*sides, *[size] * rank))

    last = seed % 12 < 6  # The depthwise kernels take only channels-last images.
    x = np.moveaxis(x, 1, -1) if last else x

    def layer(x):
        x = rb.moveaxis(x, -1, 1) if last else x
        convolve = getattr(F, f"conv{'_transpose' * int(transposed)}{rank}d")
        y = F.relu(convolve(rb.tanh(x), w, stride=stride, padding=1, groups=groups))
        return getattr(F, f"max_pool{rank}d")(y, 2) if pooled else rb.sum(y, 1)

    with machine(seed), rb.config.override(disabled_passes=()):
        assert "packed_conv" in kernels(layer, x)
        assert_right(layer, x)


def test_casts_and_weight_norm_are_done_once():
    v, g, x = rb.asarray(normal(64, 32)), rb.asarray(normal(64, 1)), normal(12, 32)

    def layer(x):
        w = g * v / rb.sqrt((v * v).sum(1, keepdims=True))
        return x @ w.astype(rb.bfloat16).astype(rb.float32).T

    assert len(kernels(layer, x).splitlines()) == 2 and kept_bytes(layer, x) == v.nbytes
    assert_right(layer, x, tolerance=1e-2)


def test_a_weight_that_is_used_twice_is_kept_once():
    w = rb.asarray(normal(64, 64))
    assert kept_bytes(lambda x: rb.tanh(x @ w) @ w, normal(12, 64)) == w.nbytes


def test_tables_broadcasts_and_products_of_captured_arrays_are_not_kept():
    table, ids, x = rb.asarray(normal(5000, 64)), rb.asarray([3] * 64), normal(12, 64)
    column, w = rb.asarray(normal(64, 1)), rb.asarray(normal(64, 64))
    assert kept_bytes(lambda i: F.embedding(i, table.astype(rb.float16)) @ w, ids) == w.nbytes
    for matrix in lambda: table[ids], lambda: column * column.T, lambda: rb.tanh(x.T @ x):
        assert not kept_bytes(lambda x, matrix=matrix: x @ matrix(), x)


@pytest.mark.parametrize("rows", [12, pytest.param(300, marks=pytest.mark.full)])
def test_weights_in_loops_and_branches_are_packed_outside(rows):
    u, v, w = (rb.asarray(normal(64, 64, seed=n) / 8) for n in range(3))

    def recurrent(xs):
        h = rb.scan(lambda h, x: (rb.tanh(h @ u.T + x) + u[0], None), xs[0], xs)[0]

        def step(carry):
            n, h = carry
            return n + 1, rb.cond(n == 1, lambda: h @ v, lambda: h @ w + h @ v)

        return rb.while_loop(lambda carry: carry[0] < 3, step, (0, h))[1]

    xs = normal(20, rows, 64)
    with rb.config.override(threads=2):
        assert kept_bytes(recurrent, xs) == 3 * u.nbytes
        assert_right(recurrent, xs)


def test_a_branch_may_be_given_one_weight_twice():
    w, x = rb.asarray(normal(64, 64)), normal(12, 64)

    def branching(x):
        return rb.cond(x[0, 0] < 9, lambda a, b: x @ a - 2 * (x @ b), lambda a, b: x, -w, -w)

    with rb.config.override(disabled_passes=["prune"]):
        assert kept_bytes(branching, x) == w.nbytes
        assert_right(branching, x)


def settled(norm):
    for array in norm.state_dict().values():
        if array.ndim:
            array[...] = np.random.default_rng(len(array)).uniform(0.5, 2, array.shape)
    return norm.eval()


def test_batch_norms_are_folded_and_follow_their_statistics():
    model = nn.Sequential(
        nn.Conv2d(8, 16, 3, bias=True),
        settled(nn.BatchNorm2d(16)),
        nn.Conv2d(16, 16, 3, groups=16, bias=False),
        settled(nn.BatchNorm2d(16, affine=False)),
        nn.Conv2d(16, 24, 1),
        settled(nn.BatchNorm2d(24)),
    )
    forward, x = rb.jit(model), normal(1, 8, 9, 9)
    assert not {"subtract", "multiply", "sqrt"} & set(kernels(model, x).split())
    with rb.config.override(disabled_passes=["fold_norms"]):
        assert "subtract" in kernels(model, x)
    for name in "1.running_mean", "3.running_var", "5.weight", "0.bias":
        forward(x)
        model.state_dict()[name][...] += 0.5
        with rb.config.override(backend="interpreter"):
            expected = forward(x)
        assert_near(forward(x), expected)


@pytest.mark.parametrize("variance", [0, -1, np.inf, np.nan])
def test_a_folded_norm_keeps_a_channel_that_is_not_finite_to_itself(variance):
    convolve, norm = nn.Conv2d(8, 8, 3), settled(nn.BatchNorm2d(8, eps=0))
    norm.running_var[0], x = variance, normal(1, 8, 5, 5)
    folded, plain = np.array(rb.jit(lambda x: norm(convolve(x)))(x)), np.array(norm(convolve(x)))
    finite = np.isfinite(plain)
    assert np.array_equal(np.isfinite(folded), finite) and np.isnan(folded[np.isnan(plain)]).all()
    assert_near(folded[finite], plain[finite])


def test_only_a_batch_norm_that_alone_reads_a_convolution_is_folded():
    convolve, norm, x = nn.Conv2d(8, 8, 3), settled(nn.BatchNorm2d(8)), normal(2, 8, 10, 10)
    scale = rb.asarray(normal(8, 1, 1))
    for function in (
        lambda x: norm(y := convolve(x)) + y,
        lambda x: (convolve(x) - scale) * scale,
        lambda x: norm(convolve(x).swapaxes(1, 2)),
        lambda x: F.batch_norm(convolve(x), x[0, :, 0, 0], norm.running_var),
    ):
        assert "subtract" in kernels(function, x)


def test_debug_mode_judges_a_folded_norm():
    convolve, norm = nn.Conv2d(8, 8, 1), settled(nn.BatchNorm2d(8))
    with rb.config.override(debug=True):
        assert_right(lambda x: norm(convolve(x)), normal(1, 8, 4, 4))


def test_the_switch_keeps_no_copy_and_a_profile_leaves_the_packing_out():
    w, x = rb.asarray(normal(64, 64)), normal(12, 64)
    assert "pack_panels" in rb.explain(lambda x: x @ w, x)
    assert [row.name for row in rb.profile(lambda x: x @ w, x)] == ["packed_matmul_0"]
    with rb.config.override(disabled_passes=["prepack"]):
        assert not kept_bytes(lambda x: x @ w, x)
