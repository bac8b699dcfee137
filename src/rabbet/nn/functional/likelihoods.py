"""Negative log-likelihoods of counts and of real numbers. `losses.py` has the rules for all."""

import math
from typing import Any

from rabbet.arrays.core import Array
from rabbet.arrays.fast_path import fast
from rabbet.base.errors import ShapeError
from rabbet.base.sizes import may_agree
from rabbet.nn.functional.losses import paired, reduced
from rabbet.nn.functional.operands import beside
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives.checks import require
from rabbet.primitives.pointwise import where


@fast()
def poisson_nll_loss(
    input: Any,
    target: Any,
    log_input: bool = True,
    full: bool = False,
    *,
    eps: float = 1e-8,
    reduction: str = "mean",
) -> Array:
    """rate - target log(rate), where the input is the rate, or with `log_input` its logarithm.

    `full` adds Stirling's approximation of log(target!).
    """
    x, y = paired("poisson_nll_loss", input, target)
    losses = ew.exp(x) - y * x if log_input else x - y * ew.log(x + eps)
    if full:
        losses = losses + where(y > 1, y * ew.log(y) - y + 0.5 * ew.log(y * math.tau), 0)
    return reduced("poisson_nll_loss", losses, reduction)


@fast()
def gaussian_nll_loss(
    input: Any,
    target: Any,
    var: Any,
    full: bool = False,
    eps: float = 1e-6,
    reduction: str = "mean",
) -> Array:
    """(log(var) + (input - target)² / var) / 2, with `var` held above `eps`.

    `var` is a number, or has the input's shape, less its last axis or with sizes of 1. `full` adds
    the constant log(2π) / 2.
    """
    name = "gaussian_nll_loss"
    x, y = paired(name, input, target)
    given = v = beside(x, var)
    if v.ndim == x.ndim - 1:
        v = shapes.reshaped(v, (*v.shape, 1))
    fits = all(n in (1, size) or may_agree(n, size) for n, size in zip(v.shape, x.shape))
    if v.ndim not in (0, x.ndim) or not fits:
        raise ShapeError(f"{name}: var has shape {given.shape}, but the input has {x.shape}")
    require(~(v < 0), message=f"{name}: var must not be negative")
    # A variance that is held at eps keeps its gradient, so that it can rise again.
    v = where(v < eps, v - shapes.stop_gradient(v) + eps, v)
    losses = 0.5 * (ew.log(v) + (x - y) * (x - y) / v)
    return reduced(name, losses + 0.5 * math.log(math.tau) if full else losses, reduction)
