"""One row, or a few: every thread gets a task, and products run in whole vectors."""

import re

import numpy as np
import pytest
from support.comparing import assert_near
from support.graphs import graph_of

import rabbet as rb
import rabbet.nn.functional as F
from rabbet.backends.cpu.compiler import Compiler
from rabbet.backends.cpu.gemm.blocking import Problem, blocking
from rabbet.backends.cpu.target import TARGETS
from rabbet.kernels.text import format_function


def jobs(function, shapes, threads=1, weights=()):
    compiler = Compiler(TARGETS["avx512"], threads)
    emitter = compiler._emit(graph_of(function, *shapes), {}, weights).main
    return [made.job for made in emitter.generated.values()]


def channels_last(layer):
    return lambda x, *rest: rb.moveaxis(layer(rb.moveaxis(x, -1, 1), *rest), 1, -1)


def convolution(stride=1, groups=1):
    return channels_last(lambda x, w: F.conv2d(x, w, None, stride, w.shape[-1] // 2, 1, groups))


def attention(q, k):
    return F.scaled_dot_product_attention(q, k, k)


ONE_ROW = {
    "first convolution": (lambda x, w: F.conv2d(x, w, stride=2), (1, 3, 224, 224), (64, 3, 7, 7)),
    "direct": (convolution(stride=2), (1, 14, 14, 512), (512, 512, 3, 3)),
    "winograd": (convolution(), (1, 28, 28, 128), (128, 128, 3, 3)),
    "pointwise": (convolution(), (1, 7, 7, 512), (2048, 512, 1, 1)),
    "depthwise": (convolution(groups=96), (1, 56, 56, 96), (96, 1, 3, 3)),
    "depthwise of few rows": (convolution(groups=1536), (1, 7, 7, 1536), (1536, 1, 7, 7)),
    "depthwise of a sound": (
        channels_last(lambda x, w: F.conv1d(x, w, groups=512)),
        (1, 1000, 512),
        (512, 1, 4),
    ),
    "max pooling": (channels_last(lambda x: F.max_pool2d(x, 3, 2)), (1, 112, 112, 64)),
    "pooling of a sound": (channels_last(lambda x: F.avg_pool1d(x, 4)), (1, 16000, 128)),
    "global pooling": (lambda x: x.mean(axis=(1, 2)), (1, 56, 56, 256)),
    "a few tokens": (F.linear, (8, 3072), (768, 3072)),
    "vector times matrix": (rb.matmul, (1, 2048), (2048, 2048)),
    "vector times narrow matrix": (rb.matmul, (1, 65536), (65536, 64)),
    "linear": (F.linear, (1, 2048), (2048, 2048)),
    "linear of few outputs": (F.linear, (1, 1 << 18), (10, 1 << 18)),
    "attention of few heads": (attention, (1, 3, 197, 64), (1, 3, 197, 64)),
    "attention of one token": (attention, (1, 4, 1, 64), (1, 4, 2048, 64)),
    "layer norm": (lambda x: F.layer_norm(x, (768,)), (1, 1024, 768)),
    "group norm": (lambda x: F.group_norm(x, 2), (1, 256, 64, 64)),
}


@pytest.mark.parametrize("threads", [2, 8, 16])
@pytest.mark.parametrize("prepacked", [True, pytest.param(False, marks=pytest.mark.full)])
@pytest.mark.parametrize("kind", ONE_ROW)
def test_one_image_or_token_gives_every_thread_a_task(kind, prepacked, threads):
    function, *shapes = ONE_ROW[kind]
    made = jobs(function, shapes, threads, tuple(range(1, len(shapes))) if prepacked else ())
    heavy = [job for job in made if job.flops >= max(job.flops for job in made) / 4]
    for job in heavy:
        counts = {k.function.name: k.count for k in job.kernels}
        counts.pop("pack_filters", None)
        # 14 equal tasks may end as soon as 16 unequal ones.
        assert max(counts.values()) >= 0.85 * threads, counts


def flattened(x):
    """As a convolution leaves its images."""
    return rb.reshape(rb.moveaxis(x, -1, 1), (x.shape[0], -1))


# Each is a product, and its operands' shapes for a batch of m.
LAYOUTS = {
    "flattened": (lambda x, w: flattened(x) @ w.T, lambda m: [(m, 7, 7, 32), (96, 1568)]),
    "few pixels": (lambda x, w: flattened(x) @ w.T, lambda m: [(m, 2, 2, 512), (96, 2048)]),
    "transposed": (lambda x, w: x.T @ w.T, lambda m: [(2048, m), (96, 2048)]),
    "strided": (lambda x, w: x[:, ::2] @ w.T, lambda m: [(m, 4096), (96, 2048)]),
    "reversed": (lambda x, w: x[:, ::-1] @ w.T, lambda m: [(m, 2048), (96, 2048)]),
    "on the right": (lambda x, w: w @ flattened(x).T, lambda m: [(m, 4, 4, 128), (96, 2048)]),
    "stacked": (lambda x, w: x.mT @ w.mT, lambda m: [(3, 512, m), (3, 96, 512)]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_small_product_sums_whole_vectors_and_gathers_none(layout):
    function, shapes = LAYOUTS[layout]
    for batch in range(1, 9):
        k = max(jobs(function, shapes(batch)), key=lambda job: job.flops).kernels[-1]
        if k.function.name != "matmul":
            text = format_function(k.function)
            assert set(re.findall(r"(\S+) = fma", text)) == {"float32×16"}, batch
            assert "int64×16" not in text, batch


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_small_product_of_views_is_right(layout):
    function, shapes = LAYOUTS[layout]
    x, w = (np.random.default_rng(0).normal(size=s).astype(np.float32) for s in shapes(3))
    with rb.config.override(threads=3):
        assert_near(rb.jit(function)(x, w), function(rb.asarray(x), rb.asarray(w)), 1e-5)


def test_a_few_rows_pass_over_a_large_weight_once():
    (job,) = jobs(F.linear, [(4, 2048), (1000, 2048)])
    lengths = re.findall(r"in range\(0, (\d+), 1\)", format_function(job.kernels[0].function))
    assert lengths[:2] == ["1000", "4"]


@pytest.mark.parametrize(("rows", "shares_rows"), [(16, False), (64, False), (200, True)])
def test_threads_read_different_packed_weights_unless_they_have_many_rows(rows, shares_rows):
    problem = Problem(4, 1, rows, 256, 768, packs_a=False, packs_b=True, streams=0, prepacked=3)
    plan = blocking(TARGETS["avx512"], 2, problem)
    assert plan.shared
    assert (plan.row_blocks > 1) == shares_rows
