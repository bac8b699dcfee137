"""Conversions to Python numbers under grad: implicit ones warn, and those that are meant do not."""

import cmath
import math
import types
import warnings
from math import exp

import pytest

import rabbet as rb
from rabbet.graph import builder

TOOLS = types.SimpleNamespace(root=math.sqrt, number=float)


def warnings_of(use):
    builder._warned_lines.clear()
    with warnings.catch_warnings(record=True) as notes:
        warnings.simplefilter("always")
        rb.grad(lambda x: (use(x * 2), x)[1])(rb.ones(()))
    return [(note.category, note.filename) for note in notes]


@pytest.mark.parametrize(
    "use",
    [
        lambda x: math.exp(x),
        lambda x: exp(x),
        lambda x: cmath.exp(x),
        lambda x: TOOLS.root(x),
        lambda x: float(math.log(x)),
        lambda x: math.pow(float(2), x),
        lambda x: math.fsum([x]),
        lambda x: list(map(math.sin, [x])),
        lambda x: [math.tanh][0](x),
        lambda x: math.exp(x if math.isfinite(1.0) else 0),
    ],
)
def test_a_function_of_python_numbers_warns_at_the_users_line(use):
    assert warnings_of(use) == [(rb.RabbetWarning, __file__)]


@pytest.mark.parametrize(
    "use",
    [
        lambda x: float(x),
        lambda x: (x.item(), x.tolist(), complex(x), int(x), round(x), f"{x:.2f}"),
        lambda x: "%f" % x,  # noqa: UP031
        lambda x: math.exp(float(x)),
        lambda x: math.sqrt(2) * float(x * math.sqrt(2)),
        lambda x: TOOLS.number(x),
        lambda x: [each(x) for each in (float, math.isnan)],
        lambda x: list(map(float, [x])),
        lambda x: rb.tree.map(float, {"loss": x}),
        lambda x: math.isnan(x) or math.floor(x),
        lambda x: math.exp(rb.stop_gradient(x)) + math.exp(rb.ones(())),
    ],
)
def test_a_conversion_that_is_meant_or_loses_nothing_is_quiet(use):
    assert warnings_of(use) == []
