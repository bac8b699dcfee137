"""A captured NumPy array follows a program to its device, and is read afresh there."""

import numpy as np
import pytest

import rabbet as rb


@pytest.mark.parametrize("placed_by", ["argument", "state", "constant"])
def test_a_large_array_goes_where_the_program_runs(device, placed_by):
    data, there = np.ones(2000, np.float32), rb.ones(2000, rb.float32, device=device)

    @rb.jit
    def f(x):
        y = x * data
        if placed_by == "constant":
            return y * rb.ones(2000, rb.float32, device=device)
        return y * there if placed_by == "state" else y

    for value in (1, 2):
        data[...] = value
        result = f(there if placed_by == "argument" else 1.0)
        assert result.device == there.device and (result == value).all()
