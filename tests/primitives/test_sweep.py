"""Every primitive, through every dtype's edge values, in every mode, against NumPy."""

from pathlib import Path

import numpy as np
import pytest
from support import sweep, sweep_cases, sweep_elementwise
from support.edges import DTYPES, edge_values

import rabbet as rb
from rabbet.arrays import fast_path
from rabbet.backends.cpu.target import host_targets
from rabbet.base import dtypes
from rabbet.graph.nodes import PRIMITIVES
from rabbet.kernels import scalars
from rabbet.primitives.pointwise import Elementwise

every_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
every_target = pytest.mark.parametrize("target", host_targets())


def test_no_primitive_is_left_out_of_the_sweep():
    missing = [name for name in sweep_cases.all_primitives() if not sweep_cases.is_entered(name)]
    assert not missing, "tests/support/sweep_cases.py says how to enter these"


def test_the_register_names_only_primitives_and_test_files_that_exist():
    assert {*sweep_cases.ENTRIES, *sweep_cases.TESTED_ELSEWHERE} <= {*sweep_cases.all_primitives()}
    for file in sweep_cases.TESTED_ELSEWHERE.values():
        assert "def test_" in (Path(__file__).parents[1] / file).read_text()


def test_every_elementwise_primitive_has_a_kernel_for_each_real_dtype_that_it_takes():
    elementwise = [p for p in PRIMITIVES.values() if isinstance(p, Elementwise)]
    cases = [(p.name, dtype) for p in elementwise for dtype in p.accepted - dtypes.COMPLEX]
    missing = {name for name, dtype in cases if not scalars.has_kernel(name, [dtype], dtype)}
    assert missing == {"make_complex"}


@every_dtype
def test_eager_results_are_numpys(dtype):
    cases = sweep_cases.cases(dtype)
    sweep.assert_right(cases, sweep.eager(cases))


@every_dtype
def test_the_public_functions_fast_path_gives_the_same_results(dtype, monkeypatch):
    monkeypatch.setattr(fast_path, "PATIENCE", 0)
    renamed = {"power": "pow", "left_shift": "bitwise_left_shift"}
    renamed |= {"right_shift": "bitwise_right_shift", "cast": "astype"}
    cases, results = [], []
    for case in sweep_cases.cases(dtype):
        name = renamed.get(case.name, case.name)
        if sweep_elementwise.is_entered(case.name) and name in rb.__all__:
            arguments = [*map(rb.asarray, case.operands), *(case.params or {}).values()]
            if not (name == "astype" and dtype in dtypes.COMPLEX):
                cases.append(case)
                *_, last = [getattr(rb, name)(*arguments) for _ in range(3)]
                results.append(np.asarray(last))
    sweep.assert_right(cases, results)


@every_dtype
def test_folded_results_are_numpys(dtype):
    cases = sweep_cases.cases(dtype)
    sweep.assert_right(cases, sweep.folded(cases))


def targets_and_dtypes():
    """By default the narrower targets get one dtype of each width."""
    for target in host_targets():
        for dtype in DTYPES:
            quick = target == host_targets()[0] or dtype in ("int8", "float16", "float32", "int64")
            marks = () if quick else pytest.mark.full
            yield pytest.param(dtype, target, marks=marks, id=f"{dtype}-{target}")


@pytest.mark.parametrize(("dtype", "target"), list(targets_and_dtypes()))
def test_compiled_results_are_numpys(dtype, target):
    cases = sweep_cases.cases(dtype)
    with rb.config.override(target=target):
        sweep.assert_right(cases, sweep.compiled(cases))


@every_dtype
def test_a_program_of_constants_alone_gives_numpys_results(dtype):
    cases = [case._replace(constants=(0, 1, 2)) for case in sweep_elementwise.tail_cases(dtype, 3)]
    sweep.assert_right(cases, sweep.compiled(cases))


@pytest.mark.parametrize(
    ("dtype", "numbers"),
    [(dtypes.float32, (0.0, -0.0, 1, 3, np.nan)), (dtypes.int32, (0, -1, 3, 33))],
    ids=["float32", "int32"],
)
def test_simplifying_around_a_constant_changes_no_result(dtype, numbers):
    names = ["add", "subtract", "multiply", "divide", "maximum", "power", "chain"]
    names += ["floor_divide", "right_shift"] * (dtype in dtypes.INTEGER)
    cases = list(sweep_elementwise.constant_cases(dtype, numbers, names))
    sweep.assert_right(cases, sweep.compiled(cases))


@pytest.mark.full
@pytest.mark.parametrize("dtype", [d for d in DTYPES if d not in dtypes.COMPLEX], ids=str)
def test_no_edge_value_as_a_constant_changes_any_result(dtype):
    cases = list(sweep_elementwise.constant_cases(dtype, edge_values(dtype)))
    sweep.assert_right(cases, sweep.compiled(cases))


@pytest.mark.full
@every_target
@every_dtype
def test_results_are_right_at_lengths_on_each_side_of_a_vector(dtype, target):
    lengths = (1, 2, 3, 7, 8, 9, 16, 17, 65)
    cases = [case for n in lengths for case in sweep_elementwise.tail_cases(dtype, n)]
    with rb.config.override(target=target):
        sweep.assert_right(cases, sweep.compiled(cases))
