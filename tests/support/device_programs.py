"""A small program for each family of kernel that a device generates, with sizes that leave tails.

Its answer comes from the interpreter, which is NumPy.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from support.comparing import assert_rounded
from support.modes import sample

import rabbet as rb
import rabbet.nn.functional as F

PROGRAMS = {}


class Program(NamedTuple):
    function: Callable
    operands: tuple

    def expected(self):
        with rb.config.override(backend="interpreter"):
            return rb.jit(self.function)(*self.operands)

    def check(self, device, function=None):
        """Run it on a device, or run `function` in its place."""
        moved = [rb.asarray(x, device=device) for x in self.operands]
        found = (function or rb.jit(self.function))(*moved)
        assert all(x.device == device for x in rb.tree.leaves(found))
        assert_rounded(found, self.expected())


def program(*operands):
    def register(function):
        PROGRAMS[function.__name__] = Program(function, operands)
        return function

    return register


def floats(*shape, dtype="float32"):
    return sample(shape, dtype, seed=len(shape) + sum(shape))


def below(limit, *shape):
    return np.random.default_rng([limit, *shape]).integers(0, limit, shape)


def with_gradients(function, *operands):
    result, pull = rb.vjp(function, *operands)
    return result, pull(rb.cos(result))


@program(floats(9, 31), floats(31, 9, dtype="float16"), floats(31))
def elementwise(x, y, row):
    return rb.tanh(x * y.T) + row, (x > 0).astype(rb.bfloat16), x.astype(rb.float64) / 3


@program(floats(19, 70))
def rows_reduced(x):
    return x.max(1), (x * x).sum(1), x * 2


@program(floats(45, 37, dtype="float16"), below(3, 45, 37).astype(bool))
def columns_reduced(x, flags):
    return x.sum(0), flags.all(0)


@program(floats(13_000))
def reduced_by_many_blocks(x):
    return abs(x).sum(), x.min()


@program(floats(3, 80))
def more_totals_than_shared_memory_holds(x):
    return [(x + n).max(1) for n in range(11)]


@program(below(5, 7, 9).astype("int8"), floats(2, 150))
def running_totals(short, long):
    return rb.cumulative_prod(short, axis=0), rb.cumulative_sum(long, axis=1)


@program(floats(2, 21, 19), floats(2, 35, 19), floats(35))
def product(a, b, bias):
    return F.relu(a @ b.mT + bias)


@program(floats(1100, 5, dtype="bfloat16"), floats(1100, 6, dtype="bfloat16"))
def deep_product(a, b):
    return a.T @ b


@program(floats(72, 136), floats(136, 100), floats(100), floats(67, 136, dtype="float64"))
def products_in_vectors(a, b, bias, c):
    return F.relu(a @ b + bias), b.T @ b[:, :65], c @ c.T, a[:1] @ b, a @ a[0]


@program(floats(2500, 12), floats(2500, 7))
def product_by_parts(a, b):
    return a.T @ b + 1


@program(floats(1200, 64), floats(64, dtype="float16"), below(1200, 1100), floats(1201, 65))
def vectors(x, row, ids, odd):
    centred = x - x.mean(1, keepdims=True)
    return rb.sin(x * 1e3) * row, x[ids] > 0, centred, (x * row).sum(0), odd[1:, 1:].max(0)


@program(floats(11, 3), below(11, 4, 5) - 5)
def gathered(table, ids):
    return table[ids]


@program(below(9, 6, 2).astype("int8"), below(6, 5), below(99, 5, 2).astype("int8"))
def few_updates(x, ids, values):
    return x.at[ids].add(values)


@program(below(9, 7).astype("int8"), below(7, 300), below(99, 300).astype("int8"))
def sorted_updates(x, ids, values):
    return x.at[ids].set(values), x.at[ids].add(values)


@program(floats(20, 4), below(4, 20))
def distinct_updates(x, labels):
    return x.at[rb.arange(20), labels].multiply(3)


@program(np.array([[2, np.nan, -0.0, 0, -np.inf, 2, -1]] * 2, "float32"), floats(5))
def sorting(x, keys):
    return rb.argsort(x, descending=True), rb.searchsorted(rb.sort(x[0]), keys, side="right")


@program(floats(2, 6, 7, 5), floats(8, 3, 3, 2))
def convolution(x, w):
    return with_gradients(lambda x, w: F.conv2d(x, w, None, (2, 1), (1, 2), (1, 2), 2), x, w)


@program(floats(3, 8, 12, 12), floats(16, 8, 3, 3))
def convolution_in_vectors(x, w):
    return with_gradients(lambda x, w: F.max_pool2d(F.conv2d(x, w, padding=1), 2), x, w)


@program(floats(2, 4, 9, 8), floats(14, 2, 3, 3), floats(14))
def convolution_with_bias(x, w, bias):
    return F.relu(F.conv2d(x, w, bias, padding=1, groups=2)).transpose(0, 2, 3, 1)


@program(floats(2, 3, 11), floats(3, 1, 4))
def depthwise_convolution(x, w):
    return with_gradients(lambda x, w: F.conv1d(x, w, stride=3, groups=3), x, w)


@program(floats(2, 3, 7, 6).round())
def pooling(x):
    return with_gradients(lambda x: F.max_pool2d(x, 3, 2, 1) + F.avg_pool2d(x, 3, 2, 1), x)


@program(floats(1, 2, 35, 3), floats(1, 1, 34, 3), floats(1, 1, 34, 5), below(4, 35, 34) > 0)
def attention(q, k, v, mask):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=True, enable_gqa=True)

    return with_gradients(attend, q, k, v)


@program(*[floats(1, 1, n, d, dtype="bfloat16") for n, d in ((70, 24), (75, 24), (75, 20))])
def half_attention(q, k, v):
    return with_gradients(lambda *xs: F.scaled_dot_product_attention(*xs, is_causal=True), q, k, v)


@program(floats(9, 11, 32), floats(32, 32) / 6)
def loop_over_independent_rows(xs, w):
    def run(xs, w):
        def step(h, x):
            h = F.softmax(h @ w + x) + rb.cumulative_sum(h, axis=1) / 32
            return h, h

        return rb.scan(step, xs[0], xs)[1]

    return with_gradients(run, xs, w)


@program(floats(5, 40), below(40, 20))
def loop_in_one_block(xs, ids):
    ids = ids % 40

    def step(h, x):
        return h.at[ids].add(x[:20]) / h.max(), h.sum()

    return rb.scan(step, abs(xs[0]), xs, reverse=True)


@program(floats(4, 3), floats(3))
def loops_and_branches(xs, h):
    def step(h, x):
        return rb.cond(x[0] > 0, lambda: h * x, lambda: h - x), h

    h, history = rb.scan(step, h, xs, reverse=True)
    return rb.while_loop(lambda h: abs(h[0]) < 50, lambda h: 2 * h, h), history


@program(floats(3, 3) + 3 * np.eye(3, dtype="float32"), floats(4, 6, dtype="complex64"))
def through_the_host(a, z):
    return rb.linalg.inv(a.T) + 1, rb.concat([z[::-2] * 2, z[:1]])


@program(*[np.full(2, n, "int16") for n in range(130)])
def more_operands_than_parameters(*xs):
    while len(xs) > 1:
        xs = [sum(xs[n + 1 : n + 4], xs[n]) for n in range(0, len(xs), 4)]
    return xs[0]
