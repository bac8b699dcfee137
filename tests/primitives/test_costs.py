"""A primitive's count of multiply-adds is the number of terms in its results."""

import numpy as np
import pytest
from support.graphs import graph_of

import rabbet as rb
import rabbet.nn.functional as F
from rabbet.primitives import costs

PRODUCTS = {
    "matmul": (rb.matmul, (2, 3, 5), (2, 5, 7)),
    "conv": (lambda x, w: F.conv2d(x, w, stride=2, groups=2), (3, 4, 9, 8), (6, 2, 3, 2)),
}


def multiply_adds(function, *shapes):
    return sum(map(costs.multiply_adds, graph_of(function, *shapes).pruned().walk()))


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_and_each_of_its_gradients_count_one_for_each_term(name):
    function, *shapes = PRODUCTS[name]
    terms = int(function(*(rb.asarray(np.ones(shape)) for shape in shapes)).sum())
    assert multiply_adds(function, *shapes) == terms
    for operand in (0, 1):
        gradient = rb.grad(lambda *arrays: function(*arrays).sum(), argnums=operand)
        assert multiply_adds(gradient, *shapes) == terms


def test_attention_counts_as_its_two_products():
    shapes = (2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4)
    plain = multiply_adds(lambda q, k, v: q @ k.mT @ v, *shapes)
    assert multiply_adds(F.scaled_dot_product_attention, *shapes) == plain > 0
