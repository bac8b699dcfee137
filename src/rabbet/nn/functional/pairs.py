"""Functions of two vectors: distances, and bilinear forms."""

from typing import Any

import numpy as np

from rabbet.arrays.convert import as_value, promoted
from rabbet.arrays.core import Array, wrap
from rabbet.arrays.fast_path import fast
from rabbet.arrays.functions.norms import vector_norm
from rabbet.base.errors import ShapeError
from rabbet.graph.values import Value
from rabbet.nn.functional.dense import linear
from rabbet.nn.functional.operands import computed, fitting, floating
from rabbet.nn.functional.resizing import taken
from rabbet.nn.spellings import also_dim
from rabbet.primitives import shapes
from rabbet.primitives.pointwise import astype, widened
from rabbet.primitives.reductions import reduce_sum


@also_dim
@fast()
def pairwise_distance(
    x1: Any, x2: Any, p: float = 2.0, eps: float = 1e-6, keepdims: bool = False
) -> Array:
    """The p-norm of x1 - x2 + eps along the last axis."""
    first, second = (floating("pairwise_distance", x) for x in promoted(x1, x2))
    gap = widened(first) - widened(second) + eps
    norms = vector_norm(wrap(gap), axis=-1 if gap.ndim else None, keepdims=keepdims, ord=p)
    return wrap(astype(as_value(norms), first.dtype))


@fast()
def pdist(input: Any, p: float = 2.0) -> Array:
    """The p-norm distance between each two rows of a matrix, in the order (0, 1), (0, 2), ..."""

    def compute(x: Value) -> Value:
        if x.ndim != 2 or not isinstance(x.shape[0], int):
            raise ShapeError(f"pdist needs a matrix with a fixed number of rows, not {x.shape}")
        first, second = (taken(x, 0, rows) for rows in np.triu_indices(x.shape[0], 1))
        return as_value(vector_norm(wrap(first - second), axis=1, ord=p))

    if not p >= 0:
        raise ShapeError(f"pdist: p must be at least 0, not {p}")
    return computed("pdist", input, compute)


@fast()
def bilinear(input1: Any, input2: Any, weight: Any, bias: Any = None) -> Array:
    """input1 @ weight[k] @ input2 + bias[k], for a weight of shape (outputs, inputs1, inputs2)."""
    name = "bilinear"
    x, y, w, *offset = promoted(input1, input2, weight, *([] if bias is None else [bias]))
    if w.ndim != 3 or x.shape[-1:] != w.shape[1:2]:
        raise ShapeError(
            f"{name}: input1 has shape {x.shape}, but the weight's (outputs, inputs1, inputs2) is "
            f"{w.shape}"
        )
    (outputs, left, right), rows = w.shape, x.shape[:-1]
    y = fitting(name, "input2", y, (*rows, right), y.dtype)
    halves = as_value(linear(wrap(y), wrap(shapes.reshaped(w, (outputs * left, right)))))
    halves = widened(shapes.reshaped(halves, (*rows, outputs, left)))
    total = reduce_sum(halves * widened(shapes.reshaped(x, (*rows, 1, left))), axes=(x.ndim,))
    if offset:
        total = total + fitting(name, "the bias", offset[0], (outputs,), total.dtype)
    return wrap(astype(total, x.dtype))
