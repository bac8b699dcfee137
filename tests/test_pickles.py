"""`fixtures/objects-v1.pickle` was written by the first release, whose modules had other names."""

import operator
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import rabbet as rb

FILE = Path(__file__).parent / "fixtures" / "objects-v1.pickle"


@pytest.fixture
def held():
    return pickle.loads(FILE.read_bytes())


def test_a_released_pickle_opens_before_rabbet_is_imported():
    code = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb'))['x'].shape)"
    done = subprocess.run([sys.executable, "-c", code, FILE], capture_output=True, text=True)
    assert done.stdout == "(4, 3)\n", done.stderr


def test_a_released_model_predicts_as_it_did_and_trains_on(held):
    model, x = held["model"], held["x"]
    np.testing.assert_allclose(model(x), held["y"], rtol=1e-5)
    held["optimizer"].step(rb.grad(lambda model: model(x).sum())(model))
    assert float(model(x).sum()) < held["y"].sum()


def test_released_generators_lazy_layers_specs_and_jitted_functions_work(held):
    x = held["x"]
    np.testing.assert_array_equal(held["generator"].normal(size=3), held["draws"])
    assert held["lazy"](x).shape == (4, 2)
    np.testing.assert_allclose(held["jitted"].compile(held["spec"])(x), np.tanh(x), rtol=1e-6)


def test_each_released_function_and_class_is_found_under_its_former_module(held):
    assert len(held["functions"]) > 200
    for name, thing in held["functions"].items():
        today = operator.attrgetter(name.removeprefix("rabbet."))(rb)
        # The draws of `rb.random` are methods, and each was pickled with a copy of its generator.
        assert getattr(thing, "__func__", thing) is getattr(today, "__func__", today), name
