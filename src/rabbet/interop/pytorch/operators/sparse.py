"""The operators that take or make a sparse matrix. They are not in the table of dense ones."""

from typing import Any

import torch

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.sparse.formats import SparseArray, coo_array, csr_array
from rabbet.interop.pytorch.operators.products import added
from rabbet.interop.pytorch.operators.table import Scalar, Sizes, Table, refuse_unless
from rabbet.interop.pytorch.tensors import DTYPES, promoted_dtype
from rabbet.transforms import stop_gradient

CONSTRUCTORS = {"sparse_coo_tensor", "sparse_compressed_tensor"}
Matrix = Array | SparseArray
table = Table()


@table("sparse_coo_tensor")
def _coo(indices: Array, values: Array, size: Sizes = None, is_coalesced: Any = None) -> Matrix:
    refuse_unless(indices.shape[0] == 2 and values.ndim == 1, "a sparse tensor that is no matrix")
    return coo_array((values, (indices[0], indices[1])), size)


@table("sparse_compressed_tensor")
def _compressed(
    pointers: Array, plain_indices: Array, values: Array, layout: Any, size: Sizes = None
) -> Matrix:
    refuse_unless(layout == torch.sparse_csr, f"making a tensor of the layout {layout}")
    return csr_array((values, plain_indices, pointers), size)


@table("mm")
def _mm(x: Matrix, mat2: Matrix) -> Array:
    return x @ mat2


@table("matmul")
def _matmul(x: Matrix, other: Matrix) -> Array:
    return x @ other


@table("mv")
def _mv(x: Matrix, vec: Array) -> Array:
    return x @ vec


@table("_sparse_mm")
def _sparse_mm(x: Matrix, dense: Matrix, reduce: str = "sum") -> Array:
    refuse_unless(reduce == "sum", f"reduce={reduce!r}")
    return x @ dense


@table("addmm _sparse_addmm")
def _addmm(x: Array, mat1: Matrix, mat2: Matrix, beta: Scalar, alpha: Scalar) -> Array:
    refuse_unless(isinstance(x, Array), "a sparse tensor that a product is added to")
    return added(x, mat1 @ mat2, beta, alpha)


@table("linear")
def _linear(x: Matrix, weight: Matrix, bias: Array | None) -> Array:
    return x @ weight.T if bias is None else x @ weight.T + bias


@table("t numpy_T mT")
def _t(x: SparseArray) -> Matrix:
    return x.T


@table("transpose")
def _transpose(x: SparseArray, dim0: int, dim1: int) -> Matrix:
    return x if dim0 % 2 == dim1 % 2 else x.T


def _promoted(x: Any, other: Any) -> list[Any]:
    """In PyTorch's dtype for the result."""
    dtype = promoted_dtype(*[y._data if isinstance(y, SparseArray) else y for y in (x, other)])
    return [y.astype(dtype) if isinstance(y, Matrix) else y for y in (x, other)]


@table("mul")
def _mul(x: Matrix, other: Any) -> Any:
    x, other = _promoted(x, other)
    return x * other


@table("div.Tensor div.Scalar")
def _div(x: SparseArray, other: Any) -> Matrix:
    refuse_unless(isinstance(x, SparseArray), "a division by a sparse tensor")
    x, other = _promoted(x.astype(promoted_dtype(x._data, 1.0)), other)
    return x / other


@table("add")
def _add(x: Matrix, other: Matrix, alpha: Scalar) -> Any:
    x, other = _promoted(x, other)
    total = x + (other if alpha == 1 else other * alpha)
    return type(x)(total) if isinstance(total, SparseArray) else total


@table("neg")
def _neg(x: SparseArray) -> Matrix:
    return -x


@table("sum.default _sparse_sum.default")
def _sum(x: SparseArray, dtype: Any = None) -> Array:
    return x.sum(dtype=None if dtype is None else DTYPES[dtype])


@table("to_dense _to_dense")
def _to_dense(x: SparseArray, masked_grad: bool | None = None) -> Array:
    return x.toarray()


@table("to_sparse.default")
def _to_coo(x: SparseArray) -> Matrix:
    return x.tocoo()


@table("to_sparse_csr _to_sparse_csr")
def _to_csr(x: SparseArray) -> Matrix:
    return x.tocsr()


@table("coalesce")
def _coalesce(x: SparseArray) -> Matrix:
    return x.tocsr().tocoo()


@table("to _to_copy clone")
def _to(x: SparseArray, dtype: Any = None, copy: bool = False) -> Matrix:
    return x.copy() if dtype is None else x.astype(DTYPES[dtype])


@table("detach")
def _detach(x: SparseArray) -> Any:
    return stop_gradient(x)


@table("values _values")
def _values(x: SparseArray) -> Array:
    return x.data


@table("indices _indices")
def _indices(x: coo_array) -> Array:
    return rb.stack(x.coords).astype(rb.int64)


@table("col_indices")
def _col_indices(x: csr_array) -> Array:
    return x.indices


@table("crow_indices")
def _crow_indices(x: csr_array) -> Array:
    return x.indptr
