"""ONNX's own node cases: each is answered rightly, or refused with the name of what is missing."""

import collections
import copy
import importlib
import pkgutil
import random
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case import node as node_cases

import rabbet as rb
import rabbet.onnx
from rabbet.base import dtypes
from rabbet.interop.onnx.errors import Unsupported

# Their expected outputs are one draw from NumPy's stream. test_operators.py tests the distribution.
RANDOM = "test_bernoulli"
SLOW_TO_MAKE = {"attention", "cast", "castlike", "linear_attention", "lppool"}


def array_cases(modules):
    """The cases that importing these modules makes, if all inputs and outputs have our dtypes."""
    with warnings.catch_warnings(action="ignore"):
        for name in modules:
            importlib.import_module(f"{node_cases.__name__}.{name}")
    return [case for case in node_cases._NodeTestCases if has_our_types(case)]


def all_cases():
    with warnings.catch_warnings(action="ignore"):
        return [case for case in node_cases.collect_testcases() if has_our_types(case)]


def has_our_types(case):
    types = [value.type for value in (*case.model.graph.input, *case.model.graph.output)]
    return all(
        kind.HasField("tensor_type")
        and onnx.helper.tensor_dtype_to_np_dtype(kind.tensor_type.elem_type) in dtypes.ALL
        for kind in types
    )


def as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def loaded(case, folder):
    onnx.save(case.model, folder / "model.onnx")
    return rabbet.onnx.load(folder / "model.onnx")


def through_load(case, inputs, folder):
    return rb.tree.leaves(loaded(case, folder)(*inputs))


def through_backend(case, inputs, folder):
    return rabbet.onnx.backend.prepare(case.model).run(inputs)


def compiled(case, inputs, folder):
    """Where a shape depends on an input, all but the first become initializers, as is usual."""
    try:
        return rb.tree.leaves(rb.jit(loaded(case, folder))(*inputs))
    except rb.TraceError:
        model = copy.deepcopy(case.model)
        for value, x in zip(model.graph.input[1:], inputs[1:]):
            # Behind an Identity, since ONNX's shape inference fails on Pad's constant int32 axes.
            model.graph.initializer.append(onnx.numpy_helper.from_array(x, f"{value.name}'"))
            model.graph.node.insert(
                0, onnx.helper.make_node("Identity", [f"{value.name}'"], [value.name])
            )
        del model.graph.input[1:]
        return rb.tree.leaves(rb.jit(rabbet.onnx.load(model))(*inputs[:1]))


def compare(case, results, expected):
    """With the tolerances of ONNX's own runner."""
    for got, wanted in zip(map(np.asarray, results), map(as_array, expected), strict=True):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if case.name.startswith(RANDOM):
            assert np.isin(got, (0, 1)).all()
        elif got.dtype in dtypes.INEXACT:
            rtol = max(case.rtol, 2**-6) if got.dtype == rb.bfloat16 else case.rtol
            wide = np.result_type(np.float32, dtypes.accumulator(got.dtype))
            np.testing.assert_allclose(got.astype(wide), wanted.astype(wide), rtol, case.atol)
        else:
            np.testing.assert_array_equal(got, wanted)


def outcome(case, run, folder, refusals=(Unsupported,)):
    """One of "passed" and "refused", or else what was wrong."""
    for inputs, expected in case.data_sets:
        try:
            results = run(case, list(map(as_array, inputs)), folder)
        except refusals as error:
            named = any(node.op_type in str(error) for node in case.model.graph.node)
            return "refused" if named else f"refused without a name: {error}"
        try:
            compare(case, results, expected)
        except AssertionError as error:
            return f"wrong: {error}"
    return "passed"


def assert_none_wrong(cases, run, folder, share, **options):
    outcomes = {case.name: outcome(case, run, folder, **options) for case in cases}
    counts = collections.Counter(outcomes.values())
    print(f"{counts['passed']} passed and {counts['refused']} refused, of {len(cases)}")
    assert {k: v for k, v in outcomes.items() if v not in ("passed", "refused")} == {}
    assert counts["passed"] >= share * len(cases) > 0


@pytest.mark.parametrize("run", [through_load, through_backend])
def test_a_sample_of_the_cases_passes(run, tmp_path):
    names = sorted({m.name for m in pkgutil.iter_modules(node_cases.__path__)} - SLOW_TO_MAKE)
    rng = random.Random(0)
    cases = sorted(array_cases(rng.sample(names, 30)), key=lambda case: case.name)
    assert_none_wrong(rng.sample(cases, 40), run, tmp_path, 0.9)


@pytest.mark.full
@pytest.mark.parametrize("run", [through_load, through_backend])
def test_nine_cases_in_ten_pass_and_none_is_answered_wrongly(run, tmp_path):
    assert_none_wrong(all_cases(), run, tmp_path, 0.9)


@pytest.mark.full
def test_compiled_too_nine_in_ten_pass_and_none_is_answered_wrongly(tmp_path):
    assert_none_wrong(all_cases(), compiled, tmp_path, 0.9, refusals=(Unsupported, rb.TraceError))
