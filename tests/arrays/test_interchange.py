import ctypes
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from support.modes import assert_matches

import rabbet as rb
from rabbet.base import dtypes


@pytest.mark.parametrize("name", sorted(dtype.name for dtype in dtypes.ALL))
def test_every_dtype_goes_to_pytorch_and_back_by_dlpack(name):
    x = rb.flip(rb.asarray([[0, 1, 1]], name))
    tensor = torch.from_dlpack(x)
    assert (tensor.dtype, tensor.tolist()) == (getattr(torch, name), x.tolist())
    assert_matches(rb.from_dlpack(tensor), np.asarray(x))


def test_no_consumer_can_change_an_array_through_an_export():
    x = rb.zeros(3)
    torch.from_dlpack(x).add_(1)
    for view in (np.asarray(x), np.from_dlpack(x, copy=False)):
        with pytest.raises(ValueError, match="read-only"):
            view += 1
    assert not x.any()


@pytest.mark.parametrize(("copy", "flags"), [(None, 2), (True, 2), (False, 1)])
def test_an_export_says_whether_it_is_a_copy(copy, flags):
    """In dlpack.h, 1 is DLPACK_FLAG_BITMASK_READ_ONLY and 2 is DLPACK_FLAG_BITMASK_IS_COPIED."""
    capsule = rb.ones(3).__dlpack__(max_version=(1, 0), copy=copy)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    assert ctypes.c_uint64.from_address(address + 24).value == flags


def test_numpy_arrays_and_functions_mix_with_rabbets():
    x = rb.asarray([1.0, 2.0])
    assert_matches(
        [np.ones(2) + x, np.eye(2) @ x, np.sum(x)], [np.array([2.0, 3]), np.array([1.0, 2]), 3.0]
    )
    assert np.median(x) == 1.5


def test_numpy_on_a_value_that_is_being_differentiated_warns():
    with pytest.warns(rb.RabbetWarning, match="no gradient flows"):
        rb.grad(lambda x: (x * np.sin(x)).sum())(rb.ones(2))


def test_single_elements_convert_to_python():
    x = rb.asarray([[2.5]], rb.bfloat16)
    assert (float(x), int(x), x.item(), f"{x:.2f}", bool(x)) == (2.5, 2, 2.5, "2.50", True)
    assert "abc"[rb.asarray(1)] == "b"
    assert repr(x) == "Array([[2.5]], dtype=bfloat16)"
    with pytest.raises(ValueError, match="ambiguous"):
        bool(rb.ones(2))


CONSUMERS = """
import numpy as np, rabbet as rb, sklearn
from scipy import special, stats
from sklearn.decomposition import PCA
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import Ridge

x = np.random.default_rng(0).normal(size=(40, 4))
y = (x[:, 0] > 0).astype(int)
sklearn.set_config(array_api_dispatch=True)
for use in (
    lambda x, y: special.logsumexp(x, axis=1),
    lambda x, y: special.softmax(x, axis=0),
    lambda x, y: stats.zscore(x),
    lambda x, y: PCA(2, svd_solver="full").fit_transform(x),
    lambda x, y: Ridge(solver="svd").fit(x, x[:, 0]).predict(x),
    lambda x, y: LinearDiscriminantAnalysis().fit(x, y).predict_proba(x),
):
    result = use(rb.asarray(x), rb.asarray(y))
    assert type(result) is rb.Array
    np.testing.assert_allclose(result, use(x, y), atol=1e-10)
"""


def test_scipy_and_scikit_learn_compute_with_rabbet_arrays():
    # SciPy reads its setting as it is imported.
    settings = os.environ | {"SCIPY_ARRAY_API": "1"}
    run = subprocess.run(
        [sys.executable, "-c", CONSUMERS], env=settings, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
