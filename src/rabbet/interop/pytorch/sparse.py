"""Sparse tensors in `nn.from_torch`. `torch.compile` keeps them out of its graphs.

The fake tensor has PyTorch's layout, and its alias holds one of our sparse arrays.
"""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils import _pytree as pytree

from rabbet.arrays.sparse.formats import SparseArray, coo_array, csc_array, csr_array
from rabbet.base.errors import DTypeError
from rabbet.interop.pytorch.aliases import Alias
from rabbet.interop.pytorch.errors import Unsupported
from rabbet.interop.pytorch.operators.sparse import CONSTRUCTORS, table
from rabbet.interop.pytorch.schemas import Arguments, Operator, for_entry
from rabbet.interop.pytorch.tensors import TORCH_DTYPES, to_numpy
from rabbet.interop.pytorch.translation import Translation
from rabbet.transforms import stop_gradient

LAYOUTS = {"coo": torch.sparse_coo, "csr": torch.sparse_csr, "csc": torch.sparse_csc}


def is_sparse(thing: object) -> bool:
    return isinstance(thing, Tensor) and thing.layout not in (torch.strided, torch.jagged)


def from_tensor(tensor: Tensor) -> SparseArray:
    if tensor.layout not in LAYOUTS.values() or tensor.ndim != 2 or tensor.dense_dim():
        raise Unsupported("sparse tensors other than COO, CSR and CSC matrices")
    if tensor.requires_grad:
        raise Unsupported("sparse tensors that require a gradient")
    if tensor.layout == torch.sparse_coo:
        row, col = to_numpy(tensor._indices())
        return coo_array((to_numpy(tensor._values()), (row, col)), tuple(tensor.shape))
    kind: type[SparseArray]
    if tensor.layout == torch.sparse_csr:
        kind, indices = csr_array, (tensor.col_indices(), tensor.crow_indices())
    else:
        kind, indices = csc_array, (tensor.row_indices(), tensor.ccol_indices())
    return kind(tuple(map(to_numpy, (tensor.values(), *indices))), tuple(tensor.shape))


def without_values(shape: Sequence[Any], dtype: Any, layout: Any, device: str) -> Tensor:
    with torch._C._DisableTorchDispatch(), torch.inference_mode(False), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse .* is in beta state")
        return torch.empty(shape, dtype=dtype, layout=layout, device=device)


class SparseTranslation(Translation):
    """PyTorch's fake kernels and decompositions are for dense tensors, so these go without."""

    def tensor(self, alias: Alias, shape: Any = None, strides: Any = None) -> Tensor:
        array = alias.read()
        if not isinstance(array, SparseArray):
            return super().tensor(alias, shape, strides)
        if array.dtype not in TORCH_DTYPES or any(type(size) is not int for size in array.shape):
            raise Unsupported(f"sparse arrays of {array.dtype} and shape {array.shape}")
        meta = without_values(array.shape, TORCH_DTYPES[array.dtype], LAYOUTS[array.format], "meta")
        fake = FakeTensor(self.fakes, meta, torch.device("cpu"))
        fake._rabbet = alias
        return fake

    def _fake(self, tensor: Tensor) -> Tensor:
        known = isinstance(tensor, FakeTensor) or id(tensor) in self._real
        if is_sparse(tensor) and not known and not hasattr(tensor, "_is_placeholder"):
            with torch.utils._python_dispatch._disable_current_modes():
                constant: Any = from_tensor(tensor)
            self.stand_for(tensor, self.tensor(Alias(constant)))
        return super()._fake(tensor)

    def _dispatch(self, op: Operator, arguments: Arguments) -> Any:
        tensors = [x for x in pytree.tree_leaves(arguments) if isinstance(x, Tensor)]
        if op._opname not in CONSTRUCTORS and not any(map(is_sparse, tensors)):
            return super()._dispatch(op, arguments)
        entry = table.get(f"{op._opname}.{op._overloadname}") or table.get(op._opname)
        if entry is None or op._schema.is_mutable:
            raise Unsupported(f"{op} on a sparse tensor")
        operands = for_entry(op, entry, {k: self._operand(x) for k, x in arguments.items()})
        try:
            result = entry.function(**operands)
        except DTypeError as error:
            raise Unsupported(f"{op} ({error})") from error
        follows = result.dtype.kind not in "biu" and torch.is_grad_enabled()
        follows &= any(self.alias(x).differentiable for x in tensors) and op._opname != "detach"
        alias = Alias(result if follows else stop_gradient(result), follows)
        if op.is_view:  # A write to it would have to reach the sparse tensor.
            self._constants.add(alias)
        return self.tensor(alias)
