"""`nn.from_torch`: copying a PyTorch model's tensors into arrays, and the rest into templates."""

import copy
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rabbet import arrays as rb
from rabbet.base.errors import DTypeError, TraceError
from rabbet.interop.pytorch import sparse
from rabbet.interop.pytorch.errors import Unsupported
from rabbet.interop.pytorch.modules import Converted, placeholder_for
from rabbet.interop.pytorch.tensors import dtype_of, to_numpy
from rabbet.nn.module import Module
from rabbet.nn.parameter import Parameter


def convert(module: Any) -> Module:
    module = getattr(module, "_orig_mod", module)  # under `torch.compile`
    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise DTypeError(
            f"from_torch takes a torch.nn.Module in Python, not {type(module).__name__}"
        )
    for name, each in (*module.named_modules(), *module.named_parameters()):
        if each._backward_hooks or getattr(each, "_backward_pre_hooks", None):
            raise TraceError(
                f"from_torch cannot convert the backward hook of {name or 'the model'}. Remove "
                "it, or write it as a torch.autograd.Function."
            )
    placeholders: dict[int, Any] = {}
    arrays: dict[int, Any] = {}
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise DTypeError(f"from_torch: {name} has no values yet. Run or load the model first.")
        try:
            dtype_of(tensor)
            matrix = sparse.from_tensor(tensor.cpu()) if sparse.is_sparse(tensor) else None
        except Unsupported as error:
            raise DTypeError(f"from_torch cannot convert {error}, such as {name}") from None
        is_parameter = isinstance(tensor, torch.nn.Parameter)
        placeholder = placeholders[id(tensor)] = placeholder_for(tensor, is_parameter)
        if matrix is not None:
            arrays[id(placeholder)] = matrix
            continue
        data = to_numpy(tensor.cpu())
        data = np.ascontiguousarray(data).reshape(data.shape)
        arrays[id(placeholder)] = (
            Parameter(data, tensor.requires_grad) if is_parameter else rb.asarray(data)
        )
    for each in module.modules():
        # What a hook has computed, as the older `weight_norm` does, cannot be deep-copied.
        computed = [x for x in vars(each).values() if isinstance(x, Tensor) and x.grad_fn]
        placeholders |= {id(x): placeholder_for(x, False) for x in computed}
        # Nor can a compressed sparse tensor.
        constants = [x for x in vars(each).values() if sparse.is_sparse(x)]
        placeholders |= {id(x): x.clone() for x in constants if id(x) not in placeholders}

    @functools.cache
    def mirror(template: Any) -> Converted:
        ours = Converted(template)
        for name, tensor in template._parameters.items():
            ours.register_parameter(name, None if tensor is None else arrays[id(tensor)])
        for name, tensor in template._buffers.items():
            persistent = name not in template._non_persistent_buffers_set
            ours.register_buffer(name, None if tensor is None else arrays[id(tensor)], persistent)
        for name, child in template._modules.items():
            ours.add_module(name, None if child is None else mirror(child))
        return ours

    return mirror(copy.deepcopy(module, placeholders))
