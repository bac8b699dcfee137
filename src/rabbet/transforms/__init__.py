"""Gradients, batching and control flow: graph in, graph out."""

from rabbet.transforms.gradients import grad, stop_gradient, value_and_grad, vjp
from rabbet.transforms.specs import Spec, eval_shape

__all__ = [
    "Spec",
    "eval_shape",
    "grad",
    "stop_gradient",
    "value_and_grad",
    "vjp",
]
