"""The rules for numbers and for gradients, on a device.

PoCL is slow to compile a kernel and these need thousands, so most are `full`. CI runs them.
"""

import numpy as np
import pytest
from support import sweep, sweep_cases
from support.attention import Problem
from support.comparing import assert_near
from support.device_programs import Program, below, floats
from support.devices import on
from support.edges import DTYPES
from support.loop_models import MODELS
from support.modes import assert_matches, sample
from support.number_rows import ROWS
from support.rule_cases import CASES, CORE, applying

import rabbet as rb
import rabbet.nn.functional as F
from rabbet.testing import check_grad


@pytest.mark.full
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_primitive_gives_numpys_results_at_the_edge_values(device, dtype):
    cases = sweep_cases.device_cases(dtype)
    sweep.assert_right(cases, sweep.compiled(cases, device))


@pytest.mark.full
@pytest.mark.parametrize("dtype", [rb.uint8, rb.float32], ids=str)
def test_eager_results_are_numpys_too(device, dtype):
    cases = sweep_cases.device_cases(dtype)
    sweep.assert_right(cases, sweep.eager(cases, device))


@pytest.mark.full
def test_one_program_gives_the_cpus_answer_where_libraries_have_gone_wrong(device):
    operands = [[rb.asarray(x, device=device) for x in row[1:-1]] for row in ROWS.values()]
    program = rb.jit(lambda given: [row[0](*xs) for row, xs in zip(ROWS.values(), given)])
    for (name, row), result in zip(ROWS.items(), program(operands)):
        assert_matches(result, row[-1], name)


@pytest.mark.full
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_indexed_updates_with_duplicates_are_numpys_for_every_dtype(device, dtype):
    x, ids, values = sample((5, 2), dtype), below(5, 40), sample((40, 2), dtype, 1)
    modes = ["set", "add", "multiply"] + ["min", "max"] * (dtype.kind != "c")
    program = Program(lambda x, i, v: [getattr(x.at[i], m)(v) for m in modes], (x, ids, values))
    assert_matches(rb.jit(program.function)(*on(device, x, ids, values)), program.expected())


DIFFERENTIABLE = [name for name in CORE if any(x.dtype.kind == "f" for x in CASES[name][0][0])]


@pytest.mark.full
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_match_finite_differences(device, name):
    for operands, params in CASES[name]:
        if not any(x.dtype.kind == "c" for x in operands):
            moved = [rb.asarray(x, device=device) for x in operands]
            check_grad(rb.jit(applying(name, params)), *moved)


@pytest.mark.full
@pytest.mark.parametrize("name", MODELS)
def test_the_gradients_of_loops_are_the_interpreters(device, name):
    model, shapes = MODELS[name]

    def loss(arrays):
        return sum(rb.sin(y).sum() for y in rb.tree.leaves(model(rb.scan, *arrays)))

    def gradients(*arrays):
        """As one array, since a small one is what is left when large terms cancel."""
        return rb.concat(rb.grad(loss)(arrays), axis=None)

    operands = [sample(shape, "float64", n) / 2 for n, shape in enumerate(shapes)]
    Program(gradients, operands).check(device)


WINDOWS = {
    "transposed": (
        lambda x, w: F.conv_transpose2d(x, w, None, 2, 1, 1, 2, 2),
        (2, 6, 5, 4),
        (6, 3, 3, 2),
    ),
    "uneven padding": (lambda x, w: F.conv1d(x, w, padding="same"), (3, 5, 9), (70, 5, 4)),
    "three axes": (lambda x, w: F.conv3d(x, w, stride=(3, 1, 2)), (1, 3, 7, 4, 6), (4, 3, 2, 3, 1)),
    "many pixels": (lambda x, w: F.conv2d(x, w, padding=1), (3, 3, 20, 21), (5, 3, 3, 3)),
    "past the edge": (lambda x: F.max_pool2d(x, 2, 3, 1, 2, ceil_mode=True), (2, 3, 8, 9)),
    "many taps": (lambda x: F.max_pool1d(x, 300, 7) + F.avg_pool1d(x, 300, 7), (1, 2, 320)),
}


@pytest.mark.full
@pytest.mark.parametrize("name", WINDOWS)
@pytest.mark.parametrize("dtype", ["float64", "float16"])
def test_convolutions_and_poolings_and_their_gradients_are_numpys(device, name, dtype):
    function, *shapes = WINDOWS[name]

    def both(*operands):
        result, pull = rb.vjp(function, *operands)
        return result, pull(rb.ones_like(result).cumsum(-1) % 3)

    Program(both, [floats(*shape, dtype=dtype) for shape in shapes]).check(device)


PROBLEMS = [
    Problem(70, 33, 20, 70, heads=4, mask="float bs"),
    Problem(33, 70, causal=True, scale=0.3),
    Problem(1, 1, batch=1, mask="bool ls"),
    Problem(3, 0),
    Problem(130, 150, 136, 40, heads=1, groups=1, batch=1, causal=True, mask="bool s"),
]


@pytest.mark.full
@pytest.mark.parametrize("problem", PROBLEMS, ids=str)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 2e-5), ("float16", 4e-3), ("bfloat16", 2e-2)]
)
def test_attention_and_its_gradients_are_pytorchs(device, problem, dtype, tolerance):
    arrays = problem.arrays(dtype)
    moved = [None if x is None else on(device, x) for x in arrays]
    assert_near(rb.jit(problem.ours)(*moved), problem.theirs(*arrays), tolerance)


@pytest.mark.full
def test_attention_drops_the_same_weights_as_on_the_cpu(device):
    problem, results = Problem(40, 37), []
    for place in ("cpu", device):
        rb.random.seed(3)
        arrays = on(place, *problem.arrays()[:4])
        results.append(rb.jit(lambda *xs: problem.ours(*xs, None, 0.4))(*arrays))
    assert_near(*results)


def test_random_numbers_are_the_cpus_and_fresh_on_each_call(device):
    def draws(place):
        generator, x = rb.random.default_rng(7), on(place, floats(9))
        draw = rb.jit(lambda x: x + generator.random(9, dtype=rb.float32))
        return np.stack([draw(x), draw(x)])

    found = draws(device)
    np.testing.assert_array_equal(found, draws("cpu"))
    assert (found[0] != found[1]).all()
