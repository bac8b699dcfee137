"""A table on a device learns from NumPy's indices as one on the CPU does."""

import re

import numpy as np
import pytest
from support.device_programs import below, floats

import rabbet as rb
from rabbet import nn, optim


@pytest.mark.full
def test_a_step_on_bags_moves_the_rows_by_their_weights(device):
    bags = nn.EmbeddingBag.from_pretrained(np.ones((3, 2)), False, mode="sum", sparse=True)
    ids, offsets, weights = np.array([0, 1, 1]), np.array([0, 2]), np.array([1.0, 2, 3])
    sgd = optim.SGD(bags.to(device), 1)
    sgd.step(rb.grad(lambda m: m(ids, offsets, weights).sum())(bags))
    assert bags.weight.device != "cpu" and bags.weight.tolist() == [[0, 0], [-4, -4], [1, 1]]


def sparse_step(device):
    table = nn.Embedding.from_pretrained(np.ones((9, 2), "float32"), False, sparse=True).to(device)
    adam = optim.SparseAdam(table, 0.1)
    return table, rb.jit(lambda ids, by: adam.step(rb.grad(lambda m: (m(ids) * by).sum())(table)))


def test_a_sparse_step_leaves_nothing_to_the_host(opencl):
    text = rb.explain(sparse_step(opencl)[1], np.arange(5), np.float32(1))
    assert re.search(r"first_occurrence_\d+ +opencl", text) and " host " not in text


@pytest.mark.full
def test_repeated_rows_add_up_as_on_the_cpu(device):
    weights = []
    for table, step in map(sparse_step, (device, "cpu")):
        for count in 300, 300, 4:
            step(below(7, count), floats(count, 2))
        weights.append(np.asarray(table.weight))
    np.testing.assert_allclose(*weights, 1e-5)
