import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import rabbet as rb
from rabbet.base import ownership


def test_an_attribute_is_alone_until_something_else_holds_it():
    holder = SimpleNamespace(thing=object())
    assert ownership.holds_alone(holder, "thing") == ownership.COUNTS_TRUSTED
    name = holder.thing
    assert not ownership.holds_alone(holder, "thing")
    assert name is holder.thing


def test_counts_are_trusted_wherever_there_is_a_gil():
    assert ownership.COUNTS_TRUSTED is not ownership.FREE_THREADED


def test_live_results_do_not_share_memory():
    f = rb.jit(lambda x: x + 1)
    results = [f(rb.full(100_000, n, rb.float32)) for n in range(5)]
    assert [result[0] for result in results] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "count",
    [
        "del sys.getrefcount",
        "sys.getrefcount = lambda thing: 2",
        "sys.getrefcount = lambda thing, n=itertools.count(): 1 + next(n) % 3",
    ],
    ids=["absent", "constant", "unsteady"],
)
def test_where_counts_mean_nothing_all_is_copied(count):
    program = f"""if True:
        import itertools, sys, numpy as np
        {count}
        import rabbet as rb
        x = rb.zeros(100_000)
        step = rb.jit(lambda: x.__iadd__(1) * 2)
        lent, results = [], []
        for _ in range(4):
            lent.append(np.asarray(x))
            results.append(step())
            lent.append(np.asarray(x))
            x[0] += 1
        assert [a[0] for a in lent] == list(range(8))
        assert [r[0] for r in results] == [2, 6, 10, 14]"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_state_that_nothing_else_sees_is_updated_in_place():
    x = rb.zeros(100_000)
    step = rb.jit(lambda: x.__iadd__(1).sum())
    step()
    address = np.asarray(x).ctypes.data
    step()
    assert (np.asarray(x).ctypes.data == address) == ownership.COUNTS_TRUSTED


def test_no_other_module_counts_references():
    files = Path(rb.__file__).parent.rglob("*.py")
    assert [file.name for file in files if "getrefcount" in file.read_text()] == ["ownership.py"]
