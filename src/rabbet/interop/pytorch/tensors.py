"""Tensors as NumPy arrays and back, without copies, and the two libraries' dtypes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rabbet.arrays import Array
from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.interop.pytorch.errors import Unsupported

# Complex tensors are left out: they may be conjugated lazily, and so may their gradients.
_NAMES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64"
DTYPES: dict[Any, DType] = {getattr(torch, name): dtypes.BY_NAME[name] for name in _NAMES.split()}
# They may still arise within a graph, from the operators in `operators/spectra.py`.
_WITHIN = DTYPES | {torch.complex64: dtypes.complex64, torch.complex128: dtypes.complex128}
TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}


def dtype_of(tensor: Tensor, may_be_complex: bool = False) -> DType:
    if tensor.dtype not in (_WITHIN if may_be_complex else DTYPES):
        raise Unsupported(f"tensors of {tensor.dtype}")
    return _WITHIN[tensor.dtype]


def check_plain(tensor: Tensor, may_be_complex: bool = False) -> None:
    """Refuse all but a strided tensor in the host's memory."""
    dtype_of(tensor, may_be_complex)
    if tensor.device.type != "cpu":
        raise Unsupported(f"tensors on the device {tensor.device}")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
        raise Unsupported("sparse, nested and lazily negated tensors")


class _Lent:
    """`Tensor.numpy` would leave the user's tensor unable ever to grow by `resize_` or `out=`."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def __dlpack__(self, **_: object) -> object:
        return torch._C._to_dlpack_versioned(self.tensor)


PLAIN_CLASSES = (Tensor, torch.nn.Parameter)


def to_numpy(tensor: Tensor) -> np.ndarray:
    """Only a tensor whose elements are not in its memory is copied, as a gradient's may not be."""
    if tensor.is_sparse or tensor.is_neg() or tensor._is_zerotensor():
        tensor = tensor.to_dense().clone()
    if tensor.dtype is torch.bfloat16:
        return to_numpy(tensor.detach().view(torch.int16)).view(dtypes.bfloat16)
    if type(tensor) not in PLAIN_CLASSES:
        return tensor.detach().numpy()
    return np.from_dlpack(_Lent(tensor))  # type: ignore[arg-type]


def from_numpy(data: np.ndarray) -> Tensor:
    if data.dtype == dtypes.bfloat16:
        return torch.from_numpy(data.view(np.int16)).view(torch.bfloat16)
    tensor = torch.from_numpy(data)
    return tensor if data.size else tensor.clone()  # An empty one is often made in order to grow.


def promoted_dtype(*operands: Any) -> DType:
    """PyTorch's rule: the highest kind wins, and within it tensors with axes, then those without,
    then Python's numbers.
    """

    def kind(dtype: DType) -> int:
        return 2 if dtype in dtypes.FLOAT else int(dtype != dtypes.bool_)

    ranked = []
    for x in operands:
        if isinstance(x, Array) and not x._value.type.weak:
            ranked.append((kind(x.dtype), 1 + bool(x.ndim), TORCH_DTYPES[x.dtype]))
        elif isinstance(x, float) or (isinstance(x, Array) and x.dtype in dtypes.FLOAT):
            ranked.append((2, 0, torch.get_default_dtype()))
        else:
            ranked.append((0, 0, torch.bool) if isinstance(x, bool) else (1, 0, torch.int64))
    top = max(rank[:2] for rank in ranked)
    first, *others = [rank[2] for rank in ranked if rank[:2] == top]
    return DTYPES[torch.promote_types(first, others[0]) if others else first]
