"""Schedules of the learning rate. Call `step` after the optimizer's, each batch or each epoch.

That may be outside a jitted function or inside it, and neither recompiles anything.
"""

from rabbet.optim.lr_scheduler.base import LRScheduler
from rabbet.optim.lr_scheduler.curves import (
    ConstantLR,
    CosineAnnealingLR,
    CosineAnnealingWarmRestarts,
    ExponentialLR,
    LambdaLR,
    LinearLR,
    MultiStepLR,
    OneCycleLR,
    PolynomialLR,
    StepLR,
    WarmupCosineLR,
    WarmupLR,
)
from rabbet.optim.lr_scheduler.joint import ChainedScheduler, SequentialLR
from rabbet.optim.lr_scheduler.plateau import ReduceLROnPlateau

__all__ = [
    "ChainedScheduler",
    "ConstantLR",
    "CosineAnnealingLR",
    "CosineAnnealingWarmRestarts",
    "ExponentialLR",
    "LRScheduler",
    "LambdaLR",
    "LinearLR",
    "MultiStepLR",
    "OneCycleLR",
    "PolynomialLR",
    "ReduceLROnPlateau",
    "SequentialLR",
    "StepLR",
    "WarmupCosineLR",
    "WarmupLR",
]
