"""ONNX has no sparse product, so a file gathers a dense row for each stored value."""

from rabbet.interop.onnx.exporter.operators.table import ANY, translates
from rabbet.primitives import sparse

translates(sparse.sparse_matmul, runs=ANY)(sparse.plain_matmul)
translates(sparse.sampled_matmul, runs=ANY)(sparse.plain_sampled)
