"""A table on a device learns eagerly from NumPy's indices as one on the CPU does."""

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn, optim


@pytest.mark.full
def test_a_step_on_bags_moves_the_rows_by_their_weights(device):
    bags = nn.EmbeddingBag.from_pretrained(np.ones((3, 2)), False, mode="sum", sparse=True)
    ids, offsets, weights = np.array([0, 1, 1]), np.array([0, 2]), np.array([1.0, 2, 3])
    sgd = optim.SGD(bags.to(device), 1)
    sgd.step(rb.grad(lambda m: m(ids, offsets, weights).sum())(bags))
    assert bags.weight.device != "cpu" and bags.weight.tolist() == [[0, 0], [-4, -4], [1, 1]]
