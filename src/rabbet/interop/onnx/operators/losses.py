"""The losses of classification."""

from typing import Literal

from rabbet.arrays import Array
from rabbet.interop.arithmetic import cast, widened
from rabbet.interop.onnx.operators.activations import log_softmax
from rabbet.interop.onnx.operators.table import Buffer, Table
from rabbet.nn import functional as F

table = Table()
Reduction = Literal["none", "sum", "mean"]
_NO_LABEL = -(2**63)


@table("NegativeLogLikelihoodLoss")
def _nll_loss(
    x: Array,
    target: Array,
    weight: Buffer | None = None,
    *,
    ignore_index: int = _NO_LABEL,
    reduction: Reduction = "mean",
) -> Array:
    loss = F.nll_loss(x, target, weight, ignore_index=ignore_index, reduction=reduction)
    return cast(loss, x.dtype)


@table("SoftmaxCrossEntropyLoss")
def _cross_entropy(
    x: Array,
    target: Array,
    weight: Buffer | None = None,
    *,
    ignore_index: int = _NO_LABEL,
    reduction: Reduction = "mean",
) -> tuple[Array, Array]:
    log_p = log_softmax(widened(x), 1)
    loss = _nll_loss(log_p, target, weight, ignore_index=ignore_index, reduction=reduction)
    return cast(loss, x.dtype), cast(log_p, x.dtype)
