"""Sparse products, exported and run in ONNX Runtime."""

import numpy as np
import pytest
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
from support.exporting import Exported
from support.sparse import assert_same, ours, scipys, whole

import rabbet as rb
from rabbet import nn, sparse

SOURCE, X = scipys("csr", dtype="float32"), whole((5, 3), "float32")


class Holder(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("graph", ours(SOURCE))

    def forward(self, x, rows):
        picked = self.graph[rows]
        return picked.T @ (picked @ x)


def test_a_sparse_buffer_is_stored_as_its_parts(tmp_path):
    exported = Exported(tmp_path / "a", Holder(), rb.Spec((5, "w")), rb.Spec(("n",), rb.int64))
    rows = np.array([2, 0, 2, -2])
    assert_same(exported(X, rows)[0], SOURCE[rows].T @ (SOURCE[rows] @ X))
    assert {"graph.data", "graph.indices"} <= {x.name for x in exported.graph.initializer}


def test_a_sparse_argument_is_three_inputs_and_is_checked(tmp_path):
    parts = rb.Spec(("nnz",)), rb.Spec(("nnz",), rb.int32), rb.Spec((8,), rb.int32)
    exported = Exported(tmp_path / "a", lambda a, x: a @ x, sparse.csr_array(parts, (7, 5)), X)
    assert [x.name for x in exported.graph.input] == ["a_data", "a_indices", "a_indptr", "x"]
    assert_same(exported(SOURCE.data, SOURCE.indices, SOURCE.indptr, X)[0], SOURCE @ X)
    with pytest.raises(InvalidArgument, match="out of range"):
        exported(SOURCE.data, SOURCE.indices - 1, SOURCE.indptr, X)
