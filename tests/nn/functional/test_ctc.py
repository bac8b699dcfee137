import itertools

import numpy as np
import pytest
import torch
from support.comparing import assert_near
from support.modes import sample

import rabbet as rb
import rabbet.nn.functional as F

SCORES = sample((5, 4, 3), "float64")
LOG_P = np.asarray(F.log_softmax(SCORES))
TARGETS = np.array([[0, 0, 2], [2, -7, 99], [0, 0, 0], [2, 2, 2]])
DURATIONS, LENGTHS = np.array([5, 3, 2, 4]), np.array([3, 1, 0, 3])  # The last cannot be spelt.


def by_enumeration(log_p, target, blank):
    total = -np.inf
    for path in itertools.product(range(log_p.shape[1]), repeat=len(log_p)):
        if [label for label, _ in itertools.groupby(path) if label != blank] == list(target):
            total = np.logaddexp(total, log_p[np.arange(len(path)), path].sum())
    return -total


@pytest.mark.usefixtures("references")
def test_the_loss_sums_over_every_alignment_however_the_targets_are_given():
    rows = [row[:n] for row, n in zip(TARGETS, LENGTHS)]
    expected = [by_enumeration(LOG_P[:t, n], rows[n], 1) for n, t in enumerate(DURATIONS)]

    def losses(*arguments):
        return F.ctc_loss(*arguments, blank=1, reduction="none")

    joined = np.concatenate(rows)
    assert_near(losses(LOG_P, joined, tuple(DURATIONS), list(LENGTHS)), np.array(expected), 1e-12)
    assert_near(rb.jit(losses)(LOG_P, joined, DURATIONS, LENGTHS), np.array(expected), 1e-12)
    alone = rb.vmap(losses, (1, 0, 0, 0))(LOG_P, TARGETS, DURATIONS, LENGTHS)
    assert_near(alone, np.array(expected), 1e-12)


@pytest.mark.full
def test_gradients_are_pytorchs_for_any_named_sizes_and_with_an_impossible_target():
    def loss(f, scores, *rest):
        return f.ctc_loss(f.log_softmax(scores, -1), *rest, blank=1, zero_infinity=True)

    sizes = [("n", "s"), ("n",), ("n",)]
    specs = [rb.Spec(("t", "n", 3), rb.float64), *(rb.Spec(shape, rb.int64) for shape in sizes)]
    ours = rb.jit(rb.value_and_grad(lambda *arguments: loss(F, *arguments)))
    ours = ours.compile(*specs)
    rest = TARGETS, DURATIONS, LENGTHS
    for given in (SCORES, *rest), (SCORES[:3, 1:3], TARGETS[1:3, :1], DURATIONS[1:3], LENGTHS[1:3]):
        tensors = [torch.tensor(x, requires_grad=x.dtype == float) for x in given]
        expected = loss(torch.nn.functional, *tensors)
        expected.backward()
        assert_near(ours(*given), [expected.item(), tensors[0].grad.numpy()], 1e-12)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input_lengths": [6, 1, 1, 1]}, ValueError, "input_lengths must be from 0 to 5"),
        ({"target_lengths": [4, 1, 1, 1]}, ValueError, "target_lengths must be from 0 to 3"),
        ({"target_lengths": [1, 2, 1, 1]}, IndexError, "label -7 is out of range"),
        ({"target_lengths": [1, 1]}, ValueError, r"has shape \(2,\)"),
        ({"targets": np.zeros(9, int)}, ValueError, "must add up"),
        ({"targets": TARGETS * 1.0}, TypeError, "must be integers"),
        ({"blank": 3}, IndexError, "blank"),
    ],
)
def test_mistakes_are_refused(changes, error, message):
    given = {"targets": TARGETS, "input_lengths": DURATIONS, "target_lengths": LENGTHS}
    with pytest.raises(error, match=message):
        F.ctc_loss(LOG_P, **given | changes)
