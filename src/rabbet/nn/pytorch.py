"""The way in for PyTorch's models. PyTorch is imported only here, and only on use."""

from typing import Any

from rabbet.base import upward
from rabbet.nn.module import Module


def from_torch(module: Any) -> Module:
    """A `torch.nn.Module` as a Rabbet Module, with a copy of its parameters and buffers.

    It takes the same arguments, with arrays for tensors, and has the same `state_dict` keys, ties
    and frozen parameters. A dict-like output is indexed by its keys.
    """
    return upward.conversion.convert(module)
