import numpy as np
import pytest
from scipy import special, stats

import rabbet as rb

LOGITS = np.float32([[0, 1, -np.inf, 2, -1], [-np.inf, 1000, 1001, 999, -np.inf]])


def assert_follow_the_softmax(draws, logits):
    counts, chances = (
        np.bincount(draws, minlength=len(logits)),
        special.softmax(logits.astype(float)),
    )
    assert not counts[chances == 0].any()
    assert stats.chisquare(counts[chances > 0], chances[chances > 0] * len(draws)).pvalue > 1e-3


def test_many_draws_from_each_row_follow_its_softmax():
    draws = rb.random.default_rng(0).categorical(LOGITS, (5000, 2))
    assert draws.dtype == rb.int64
    for column, logits in zip(np.asarray(draws).T, LOGITS):
        assert_follow_the_softmax(column, logits)


def test_one_draw_from_each_row_is_the_same_as_among_many():
    rows = np.broadcast_to(LOGITS.T[:, None], (5, 300, 2))
    one_each = rb.random.default_rng(1).categorical(rows, axis=0)
    assert one_each.tolist() == rb.random.default_rng(1).categorical(LOGITS, (300, 2)).tolist()


@pytest.mark.parametrize("size", [None, (7, 2)])
def test_compiled_draws_are_the_eager_ones(size):
    ours, theirs = rb.random.default_rng(2), rb.random.default_rng(2)
    draw = rb.jit(lambda logits: ours.categorical(logits, size))
    for _ in range(5):
        assert draw(LOGITS).tolist() == theirs.categorical(LOGITS, size).tolist()


def test_each_row_of_vmap_draws_for_itself():
    rng = rb.random.default_rng(3)
    draws = rb.vmap(lambda logits: rng.categorical(logits))(np.tile(LOGITS[0], (2000, 1)))
    assert_follow_the_softmax(np.asarray(draws), LOGITS[0])


@pytest.mark.parametrize("row", [[0, np.nan], [0, np.inf], [-np.inf, -np.inf]])
def test_logits_that_are_no_distribution_raise_and_leave_the_stream_alone(row):
    rng = rb.random.default_rng(4)
    before = rng.state
    for draw in rng.categorical, rb.jit(lambda logits: rng.categorical(logits)):
        with pytest.raises(ValueError, match="NaN or"):
            draw(np.array([[0, 1], row]))
    assert rng.state == before


def test_bad_shapes_and_dtypes_are_named():
    with pytest.raises(rb.ShapeError, match="no categories"):
        rb.random.categorical(np.zeros((3, 0)))
    with pytest.raises(rb.ShapeError, match=r"\(2,\).*\(3,\)"):
        rb.random.categorical(LOGITS, 3)
    with pytest.raises(rb.DTypeError, match="complex"):
        rb.random.categorical(LOGITS + 0j)
