"""Gradients, batching and control flow: graph in, graph out."""

from rabbet.transforms.autodiff.checkpoints import checkpoint
from rabbet.transforms.autodiff.custom import custom_vjp
from rabbet.transforms.autodiff.gradients import grad, stop_gradient, value_and_grad, vjp
from rabbet.transforms.autodiff.jacobians import hessian, jacobian, jvp
from rabbet.transforms.control import cond, scan, while_loop
from rabbet.transforms.mapping import vmap
from rabbet.transforms.specs import Spec, eval_shape

__all__ = [
    "Spec",
    "checkpoint",
    "cond",
    "custom_vjp",
    "eval_shape",
    "grad",
    "hessian",
    "jacobian",
    "jvp",
    "scan",
    "stop_gradient",
    "value_and_grad",
    "vjp",
    "vmap",
    "while_loop",
]
