import numpy as np
import pytest
import torch
from support.modes import assert_matches, sample

import rabbet as rb
from rabbet.nn.utils.rnn import pad_sequence, unpad_sequence


@pytest.mark.parametrize(
    ("dtype", "options"), [("int64", ()), ("float32", (True, -1.5, "left")), ("bool", (True,))]
)
def test_padding_is_pytorchs(dtype, options):
    rows = [sample((n, 2), dtype, n) for n in (3, 0, 5)]
    expected = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), *options)
    assert_matches(pad_sequence(rows, *options), expected.numpy())


def test_gradients_reach_each_sequence_and_unpadding_gives_them_back():
    rows = [np.arange(1.0, n) for n in (3, 5)]
    slopes = rb.jit(rb.grad(lambda rows: (pad_sequence(rows, False, 7) ** 2).sum()))(rows)
    assert_matches(slopes, [2 * row for row in rows])
    assert_matches(unpad_sequence(pad_sequence(rows), [2, 4]), rows)


def test_sequences_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="no sequences"):
        pad_sequence([])
    with pytest.raises(ValueError, match=r"number 1 has \(3, 1\)"):
        pad_sequence([rb.ones((2, 2)), rb.ones((3, 1))])
    with pytest.raises(ValueError, match="do not fit"):
        unpad_sequence(rb.ones((3, 2)), [4, 1])
