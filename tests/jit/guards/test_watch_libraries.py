"""What a jitted function reads from PyTorch, pandas and SciPy."""

import threading

import pandas as pd
import pytest
import scipy.stats
import torch
from support.watching import assert_quietly_as_eager, warnings_of

import rabbet as rb


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_a_draw_from_pytorch_warns_once(generator):
    f = rb.jit(lambda x: x + rb.asarray(torch.randn(1, generator=generator)))
    _, (warning,) = warnings_of(lambda: [f(rb.ones(n)) for n in (1, 1, 2)])
    assert "rb.random" in str(warning.message) and warning.filename == __file__


def test_a_draw_by_a_layer_of_pytorchs_warns_beside_another_thread():
    done, dropout = threading.Event(), torch.nn.Dropout()
    ones = torch.ones(9)
    threading.Thread(target=done.wait).start()
    try:
        _, (warning,) = warnings_of(lambda: rb.jit(lambda x: x + dropout(ones).sum().item())(1.0))
    finally:
        done.set()
    assert "PyTorch's global random stream" in str(warning.message)


def test_a_draw_through_scipy_is_refused_or_warned_of():
    with pytest.raises((rb.TraceError, rb.RabbetWarning), match="NumPy's global random stream"):
        _, caught = warnings_of(lambda: rb.jit(lambda x: x + scipy.stats.norm.rvs())(1.0))
        raise caught[0].message


def test_a_tensor_is_read_afresh():
    def program():
        weight = torch.ones(3, requires_grad=True)
        return lambda x: (x * rb.asarray(weight.detach())).sum(), lambda: weight.data.add_(1)

    assert_quietly_as_eager(program, most_traces=2)


def test_a_table_is_read_afresh():
    def program():
        table = pd.DataFrame({"a": [1.0, 2.0], "b": ["x", "y"]})
        return lambda x: x * table["a"].mean(), lambda: table.loc.__setitem__((0, "a"), 5.0)

    assert_quietly_as_eager(program, most_traces=2)


def test_the_names_of_a_tables_columns_are_watched():
    def program():
        table = pd.DataFrame({"a": [1.0], "b": [2.0]})
        return lambda x: x * table["a"].sum(), lambda: setattr(table, "columns", ["b", "a"])

    assert_quietly_as_eager(program, most_traces=2)


def test_a_table_that_cannot_be_hashed_gets_a_warning():
    table = pd.DataFrame({"a": [[1.0], [2.0]]})
    result, (warning,) = warnings_of(lambda: rb.jit(lambda x: x * table["a"][1][0])(1.0))
    assert result == 2 and "table, a DataFrame" in str(warning.message)


def test_a_librarys_pure_functions_are_quiet():
    def program():
        return lambda x: x * scipy.stats.norm.ppf(0.9) + torch.ones(()).item()

    assert_quietly_as_eager(program, most_traces=1)
