"""What the tests of transforms share."""

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn
from rabbet.array.convert import as_value
from rabbet.array.core import wrap
from rabbet.array.tracing import trace

both_modes = pytest.mark.parametrize("mode", [lambda f: f, rb.jit], ids=["eager", "jit"])


def assert_close(actual, expected, tolerance=1e-9):
    """Compare an array with NumPy's, or with nested lists, in shape too."""
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=tolerance, atol=tolerance)


def graph_of(function, *specs):
    def body(*values):
        return map(as_value, rb.tree.leaves(function(*map(wrap, values))))

    return trace("jit", body, [spec._type for spec in specs]).graph


def operations(function, *specs):
    """The names of the primitives that a function traces to."""
    return [node.primitive.name for node in graph_of(function, *specs).nodes]


class Counting(nn.Module):
    """A linear map that counts its calls in a buffer."""

    def __init__(self, weight=(1.0, 2.0, 3.0)):
        super().__init__()
        self.weight = nn.Parameter(np.array(weight))
        self.register_buffer("calls", rb.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        return (x * self.weight).sum()
