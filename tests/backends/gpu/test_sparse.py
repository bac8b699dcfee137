"""Sparse arrays on a device, whose products the host computes."""

import numpy as np
import pytest
from support.sparse import FORMATS, assert_same, ours, scipys, whole

import rabbet as rb
from rabbet import nn


@pytest.mark.full
@pytest.mark.parametrize("form", FORMATS)
def test_results_are_scipys_and_stay_on_the_device(form, device):
    source, x = scipys(form, dtype="float32"), whole((5, 3), "float32")
    holder = nn.Module()
    holder.register_buffer("a", ours(source))
    a, rows = holder.to(device).a, np.array([2, 0, 2])

    def results(a, x):
        return a @ x, a.tocsr()[rows] @ x, (a + a).sum(0), (a.T * 2).toarray()

    for run in (results, rb.jit(results)):
        for result, wanted in zip(run(a, rb.asarray(x, device=device)), results(source, x)):
            assert result.device == a.device != "cpu"
            assert_same(result, wanted)


def test_a_gradient_is_scipys(device):
    source, x = scipys("csr", dtype="float32"), whole((5, 3), "float32")
    step = rb.jit(rb.grad(lambda x, a: (a @ x).sum()))
    gradient = step(rb.asarray(x, device=device), ours(source).to_device(device))
    assert_same(gradient, source.T @ np.ones((7, 3), "float32"))
