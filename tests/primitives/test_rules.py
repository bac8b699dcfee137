"""Each core primitive's gradient against finite differences, and its batching against a loop."""

import itertools

import numpy as np
import pytest
from support.rule_cases import CASES, CORE, applying

import rabbet as rb
from rabbet.testing import check_grad


@pytest.mark.parametrize(
    "name", [name for name in CORE if any(x.dtype.kind in "fc" for x in CASES[name][0][0])]
)
def test_first_and_second_gradients_match_finite_differences(name):
    for operands, params in CASES[name]:
        check_grad(applying(name, params), *map(np.asarray, operands), order=2)


@pytest.mark.parametrize("name", CORE)
def test_batching_matches_a_python_loop_whichever_operands_have_rows(name):
    for operands, params in CASES[name]:
        function = applying(name, params)
        for axes in list(itertools.product([0, None], repeat=len(operands)))[:-1]:
            given = [x if a is None else np.stack([x, np.flip(x)]) for x, a in zip(operands, axes)]
            rows = [[x if a is None else x[i] for x, a in zip(given, axes)] for i in range(2)]
            expected = np.stack([np.asarray(function(*row)) for row in rows])
            result = np.asarray(rb.vmap(function, in_axes=axes)(*given))
            np.testing.assert_allclose(result, expected, rtol=1e-12, strict=True)


@pytest.mark.parametrize("dtype", [rb.float16, rb.bfloat16, rb.float32])
def test_every_rule_gives_its_operands_dtype_and_keeps_zero_cotangents_zero(dtype):
    for name in CORE:
        operands, params = CASES[name][0]
        if name in ("make_complex", "bitcast") or not any(x.dtype.kind == "f" for x in operands):
            continue
        fill = 1 if name == "matmul" else np.nan
        given = [rb.asarray(x * fill, dtype=dtype) if x.dtype.kind == "f" else x for x in operands]
        result, pull = rb.vjp(applying(name, params), *given)
        for gradient, operand in zip(pull(rb.zeros_like(result)), given):
            assert (gradient.dtype, gradient.shape) == (operand.dtype, operand.shape), name
            assert not gradient.any(), name
