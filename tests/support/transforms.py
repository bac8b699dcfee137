"""What the tests of transforms share."""

import numpy as np
import pytest

import rabbet as rb
from rabbet import nn

both_modes = pytest.mark.parametrize("mode", [lambda f: f, rb.jit], ids=["eager", "jit"])


class Counting(nn.Module):
    """A linear map that counts its calls in a buffer."""

    def __init__(self, weight=(1.0, 2.0, 3.0)):
        super().__init__()
        self.weight = nn.Parameter(np.array(weight))
        self.register_buffer("calls", rb.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        return (x * self.weight).sum()
