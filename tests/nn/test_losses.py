import numpy as np
import pytest
import torch
from scipy import special
from support.modes import sample
from support.pytorch import assert_like_pytorch
from support.transforms import both_modes

import rabbet as rb
import rabbet.nn.functional as F
from rabbet import nn

X, Y = sample((7, 5), np.float32) * 2, sample((7, 5), np.float32, 1)
LABELS, CHANCES = np.array([0, 4, 2, 2, 1, 3, 0]), special.softmax(Y, axis=1)
LOSSES = [
    ("CrossEntropyLoss({})", X, LABELS),
    ("CrossEntropyLoss(w, ignore_index=2, label_smoothing=0.2, {})", X, LABELS),
    ("CrossEntropyLoss(w, label_smoothing=0.2, {})", X, CHANCES),
    ("CrossEntropyLoss(w, {})", X.reshape(1, 5, 7), np.where(LABELS, LABELS, -100)[None]),
    ("CrossEntropyLoss({})", X[0], LABELS[1]),
    ("NLLLoss(w, ignore_index=0, {})", X, LABELS),
    ("MSELoss({})", X, Y),
    ("L1Loss({})", X, Y),
    ("HuberLoss(delta=0.7, {})", X, Y),
    ("SmoothL1Loss(beta=0.7, {})", X, Y),
    ("BCELoss(w, {})", special.expit(X), CHANCES),
    ("BCELoss({})", np.float32([0, 1, 0, 1]), np.float32([0, 0, 1, 1])),
    ("BCEWithLogitsLoss(w, pos_weight=w + 1, {})", X * 50, CHANCES),
    ("KLDivLoss({})", X, CHANCES * (Y > 0)),
    ("KLDivLoss(log_target=True, {})", X, Y),
]


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize(
    "reduction", ["mean", *[pytest.param(r, marks=pytest.mark.full) for r in ("sum", "none")]]
)
@pytest.mark.parametrize(("loss", "x", "y"), LOSSES, ids=[case[0] for case in LOSSES])
def test_a_loss_gives_pytorchs_values_and_gradients(loss, x, y, reduction):
    code = loss.format(f"reduction={reduction!r}")
    ours = eval(code, vars(nn) | {"w": rb.ones(5, rb.float32)})
    assert_like_pytorch(ours, eval(code, vars(torch.nn) | {"w": torch.ones(5)}), x, y)


@pytest.mark.parametrize(("loss", "reduction"), [("KLDivLoss", "batchmean"), ("L1Loss", "sum")])
def test_other_reductions_are_pytorchs(loss, reduction):
    pair = [getattr(library, loss)(reduction=reduction) for library in (nn, torch.nn)]
    assert_like_pytorch(*pair, X, CHANCES)


@both_modes
def test_a_masked_class_or_an_ignored_row_of_nans_adds_nothing(mode):
    x = np.float32([[0, -np.inf, 0], [np.nan] * 3])
    loss, grad = mode(rb.value_and_grad(F.cross_entropy))(x, np.array([0, -100]))
    assert float(loss) == pytest.approx(np.log(2))
    assert grad.tolist() == [[-0.5, 0, 0.5], [0, 0, 0]]


@both_modes
@pytest.mark.parametrize(
    ("loss", "x", "y", "error", "message"),
    [
        (F.cross_entropy, X, LABELS + 1, IndexError, "label 5 is out of range for 5 classes"),
        (F.cross_entropy, X, LABELS - 1, IndexError, "label -1 is out of range"),
        (F.cross_entropy, X, LABELS[:, None], ValueError, r"needs labels of shape \(7,\)"),
        (F.cross_entropy, X, LABELS * 1.0, TypeError, "labels must be integers"),
        (F.mse_loss, X[:, :1], Y[:, 0], ValueError, "Reshape one to match"),
        (F.binary_cross_entropy, X, CHANCES, ValueError, "For logits"),
    ],
)
def test_a_wrong_target_is_refused(mode, loss, x, y, error, message):
    with pytest.raises(error, match=message):
        mode(loss)(x, y)


@pytest.mark.parametrize("target", [0, 1])
def test_a_confident_logit_keeps_its_small_loss_and_gradient(target):
    sign, sizes = 2 * target - 1, np.array([17.0, 40.0, 80.0])
    x, y = np.float32(sign * sizes), np.full(3, target, np.float32)
    losses, pull = rb.vjp(lambda x: F.binary_cross_entropy_with_logits(x, y, reduction="none"), x)
    np.testing.assert_allclose(losses, np.log1p(np.exp(-sizes)), 1e-5)
    np.testing.assert_allclose(pull(rb.ones(3))[0], -sign / (1 + np.exp(sizes)), 1e-5)
