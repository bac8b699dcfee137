import pickle

import numpy as np
import pytest
from support.transforms import Counting

import rabbet as rb


def test_a_spec_is_a_value_whose_text_rebuilds_it():
    spec = rb.Spec((np.int8(3), "n", "(2 * n + 1) // 3", "min(n, 4) - m"), "float16")
    assert spec.shape[:2] == (3, "n")
    assert (spec.dtype, spec.ndim) == (rb.float16, 4)
    assert eval(repr(spec)) == pickle.loads(pickle.dumps(spec)) == spec
    assert len({rb.Spec("2 * n"), rb.Spec(["n + n"], rb.float32), rb.Spec("m")}) == 2


@pytest.mark.parametrize("size", ["", "n / 2", "two words", "f(n)", "n // 0", "1.5", -1, 2.0, None])
def test_a_bad_size_is_refused(size):
    with pytest.raises(rb.RabbetError, match="size"):
        rb.Spec((size, 2))


def test_eval_shape_follows_trees_names_and_promotion():
    def f(batch, w, *, times):
        y = rb.concat([batch["x"] @ w] * times)
        return {"y": y, "best": y.argmax(1), "flat": y.reshape(-1) * 0.5}, None

    found = rb.eval_shape(f, {"x": rb.Spec(("n", 4), rb.int8)}, np.ones((4, 3), ">f2"), times=2)
    expected = {
        "y": rb.Spec(("2 * n", 3), rb.float16),
        "best": rb.Spec("2 * n", rb.int64),
        "flat": rb.Spec("6 * n", rb.float16),
    }
    assert found == (expected, None)


def test_eval_shape_allocates_nothing_and_changes_nothing():
    model, rng = Counting(), rb.random.default_rng(0)
    state, huge = rng.state, rb.Spec((2**40, 3))
    assert rb.eval_shape(rb.grad(lambda x: model(x + rng.random(x.shape))), huge) == huge
    assert (float(model.calls), rng.state) == (0, state)


def test_a_size_folded_from_constants_is_known():
    def f(x):
        return rb.zeros((rb.astype(rb.ceil(rb.asarray(x.shape[0] / 3)), rb.int64), 2))

    assert rb.eval_shape(f, rb.Spec((7,))).shape == (3, 2)


def test_a_python_branch_on_a_named_size_raises():
    with pytest.raises(rb.TraceError, match="named size n"):
        rb.eval_shape(lambda x: x if x.shape[0] > 2 else -x, rb.Spec("n"))
