"""Attention in bfloat16, on the dot-product instructions."""

import numpy as np
import pytest
from support import dots
from support.attention import Problem, assert_right

import rabbet as rb

PROBLEMS = [
    Problem(37, 101, 19, 7, causal=False, mask="bool bls"),
    Problem(131, 131, 64, 64, causal=True),
    Problem(70, 211, 33, 81, heads=4, mask="float s", scale=-0.3),
    Problem(151, 49, 5, 3, 1, 1, 1, causal=True, mask="float hls"),
    Problem(9, 1, 1, 17, mask="bool l"),
    Problem(45, 300, 16, 40, heads=3, groups=1, batch=1, causal=True),
]


@pytest.mark.parametrize(
    ("machine", "problem"),
    [(dots.machines("avx512bf16")[0], PROBLEMS[0])]
    + [
        pytest.param(machine, problem, marks=pytest.mark.full)
        for machine in [*dots.machines("avx512bf16", "bf16"), ("qemu", "bf16")]
        for problem in PROBLEMS
    ],
)
def test_values_and_gradients_are_within_the_documented_bound(machine, problem):
    with dots.on(*machine), rb.config.override(threads=3, guard_pages=machine[0] != "qemu"):
        assert_right(problem, "bfloat16")


@pytest.mark.full
def test_named_lengths_and_dropout_give_what_float32_sums_do():
    def attend(*arrays):
        return Problem(0, 0, causal=True).ours(*arrays, None, dropout=0.3)

    specs = [rb.Spec((2, 2, length, 8), rb.bfloat16) for length in "lssl"]
    results = []
    for machine in (("avx512", "avx512bf16"), ("avx512",)):
        with dots.on(*machine):
            compiled = rb.jit(attend).compile(*specs)
            rb.random.seed(0)
            sizes = [(1, 1), (33, 97), (130, 51)]
            results.append([compiled(*Problem(*each).arrays(rb.bfloat16)[:4]) for each in sizes])
    for narrow, wide in zip(*map(rb.tree.leaves, results)):
        narrow, wide = (np.asarray(x.astype(rb.float32)) for x in (narrow, wide))
        assert abs(narrow - wide).max() <= 2e-2 * max(1, abs(wide).max())
