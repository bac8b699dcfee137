import numpy as np
import pytest
from support.transforms import both_modes

import rabbet as rb
import rabbet.nn.functional as F

BY_ROW = {
    "softmax": F.softmax,
    "log_softmax": F.log_softmax,
    "normalize": F.normalize,
    "layer_norm": lambda x: F.layer_norm(x, (3,)),
    "rms_norm": lambda x: F.rms_norm(x, (3,)),
}


@both_modes
@pytest.mark.parametrize("name", BY_ROW)
def test_a_row_that_where_did_not_select_adds_nothing_to_a_gradient_even_if_it_is_nan(mode, name):
    x = rb.asarray(np.float32([[1, 2, 4], [np.nan] * 3, [-np.inf] * 3]))
    chosen, weights = np.array([[True], [False], [False]]), np.float32([3, 1, 2])
    got = mode(rb.grad(lambda x: rb.where(chosen, BY_ROW[name](x) * weights, 0).sum()))(x)
    alone = rb.grad(lambda x: (BY_ROW[name](x) * weights).sum())(x[:1])
    np.testing.assert_allclose(got[:1], alone, atol=1e-6)
    assert got[1:].tolist() == [[0, 0, 0]] * 2
