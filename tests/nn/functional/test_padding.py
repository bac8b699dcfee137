import numpy as np
import pytest
from support.comparing import assert_near
from support.images import assert_like_pytorch, normals

import rabbet as rb
import rabbet.nn.functional as F

pytestmark = pytest.mark.usefixtures("references")


@pytest.mark.parametrize("mode", ["constant", "reflect", "replicate", "circular"])
@pytest.mark.parametrize("widths", [(1, 2, 3, 0), (-1, -2, 2, 1), (-1, 2, 1, -2)])
def test_padding_is_pytorchs(mode, widths):
    arrays = normals(np.random.default_rng(0), float, (2, 3, 4, 5))
    value = 1.5 if mode == "constant" else None
    assert_like_pytorch(lambda f, x: f.pad(x, widths, mode, value), arrays)


def test_a_width_may_be_a_named_size():
    function = rb.jit(lambda x: F.pad(x, (-1, x.shape[0]))).compile(rb.Spec(("n",), rb.float64))
    assert_near(function(np.arange(3.0)), np.array([1, 2, 0, 0, 0]))


def test_a_named_size_is_refused_where_more_is_removed_than_it_has():
    function = rb.jit(lambda x: F.pad(x, (2, -2))).compile(rb.Spec(("n",), rb.float64))
    assert_near(function(np.ones(2)), np.zeros(2))
    with pytest.raises(rb.ShapeError, match="remove more"):
        function(np.ones(1))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (((1,),), "two widths"),
        (((1, 1, 1, 1),), "two widths"),
        (((-2, -2),), "remove more"),
        (((1, 1), "edge"), "mode must be"),
        (((1, 1), "reflect", 2), "takes no value"),
    ],
)
def test_a_mistake_gets_an_error_that_names_it(arguments, message):
    with pytest.raises(ValueError, match=message):
        F.pad(np.ones(3), *arguments)
