"""Optimizers, with PyTorch's arguments and defaults. `step` takes the gradients."""

from rabbet.optim import lr_scheduler
from rabbet.optim.accumulation import Accumulator
from rabbet.optim.algorithms import (
    SGD,
    Adadelta,
    Adagrad,
    Adam,
    AdamW,
    Muon,
    NAdam,
    RAdam,
    RMSprop,
    SparseAdam,
)
from rabbet.optim.clipping import clip_grad_norm, clip_grad_value
from rabbet.optim.lbfgs import LBFGS
from rabbet.optim.optimizer import Optimizer
from rabbet.optim.scaling import GradScaler

__all__ = [
    "LBFGS",
    "SGD",
    "Accumulator",
    "Adadelta",
    "Adagrad",
    "Adam",
    "AdamW",
    "GradScaler",
    "Muon",
    "NAdam",
    "Optimizer",
    "RAdam",
    "RMSprop",
    "SparseAdam",
    "clip_grad_norm",
    "clip_grad_value",
    "lr_scheduler",
]
