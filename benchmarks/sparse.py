"""Products with a CSR matrix of many shapes, against PyTorch.

    python benchmarks/sparse.py [forward] [eager] [dense] [both]

forward   `A @ x`, compiled, with A as an argument, whose indices are checked at each call
eager     `A @ x`, not compiled
dense     the product and its gradient for x
both      the product and its gradients for x and for A's stored values

Each library is timed in a process of its own. PyTorch is given int32 and int64 indices, and its
better time counts. A figure is that time over Rabbet's.
"""

import json
import sys
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from shapes import best_time, compare

# (rows, columns, values in a row on average, how they are spread, dense columns, dtype)
CASES = [
    (2_708, 2_708, 5, "power law", 16, "float32"),  # as the citation graph Cora
    (2_708, 1_433, 18, "uniform", 64, "float32"),  # as its features
    (20_000, 20_000, 10, "power law", 7, "float32"),
    (100_000, 100_000, 10, "power law", 64, "float32"),
    (100_000, 100_000, 10, "uniform", 1, "float32"),
    (250_000, 250_000, 5, "banded", 1, "float64"),  # as a finite-difference operator
    (10_000, 10_000, 200, "uniform", 1, "float32"),
    (10_000, 10_000, 50, "uniform", 32, "float64"),
    (2_048, 2_048, 200, "uniform", 256, "float32"),  # a pruned layer
    (512, 200_000, 100, "power law", 100, "float32"),  # bags of words
]
KINDS = ("forward", "eager", "dense", "both")


def operands(case: Any) -> tuple[np.ndarray, ...]:
    """A's data, indices and indptr, sorted and without duplicates; x; and the cotangent."""
    rows, columns, degree, spread, width, dtype = case
    rng, count = np.random.default_rng(0), rows * degree
    if spread == "banded":
        row = np.arange(count) // degree
        column = (row + np.arange(count) % degree - degree // 2) % columns
    else:
        power = 3 if spread == "power law" else 1
        row, column = ((n * rng.random(count) ** power).astype(int) for n in (rows, columns))
        column = rng.permutation(columns)[column]
    row, column = np.divmod(np.unique(row * columns + column), columns)
    indptr = np.searchsorted(row, np.arange(rows + 1))
    x, g = (rng.random((n, width) if width > 1 else n, dtype) for n in (columns, rows))
    return rng.random(len(row), dtype), column.astype(np.int32), indptr.astype(np.int32), x, g


def with_rabbet(kind: str, case: Any) -> Callable[[], Any]:
    import rabbet as rb

    *parts, x, g = map(rb.asarray, operands(case))
    a = rb.sparse.csr_array(tuple(parts), case[:2])

    def step(a: Any, x: Any, g: Any) -> Any:
        if kind == "dense":
            y, pull = rb.vjp(lambda x: a @ x, x)
        elif kind == "both":
            y, pull = rb.vjp(lambda data, x: a.with_data(data) @ x, a.data, x)
        else:
            return a @ x
        return y, pull(g)

    run = step if kind == "eager" else rb.jit(step)
    return lambda: run(a, x, g)


def with_torch(kind: str, case: Any, index: str) -> Callable[[], Any]:
    import torch

    warnings.filterwarnings("ignore", "Sparse")
    data, indices, indptr, x, g = map(torch.from_numpy, operands(case))
    pattern = (part.to(getattr(torch, index)) for part in (indptr, indices))
    a = torch.sparse_csr_tensor(*pattern, data, case[:2])
    if kind in ("forward", "eager"):
        return lambda: a @ x
    # Only `sparse.mm` keeps the gradient of A sparse, and it takes no vector.
    x, g = x.reshape(len(x), -1).requires_grad_(), g.reshape(len(g), -1)
    inputs = [x, a.requires_grad_()] if kind == "both" else [x]
    if kind == "dense":
        return lambda: torch.autograd.grad(torch.sparse.mm(a, x), inputs, g)
    # Without `reduce`, that gradient goes through a dense matrix of A's shape.
    return lambda: torch.autograd.grad(torch.sparse.mm(a, x, "sum"), inputs, g)


def time_of(kind: str, library: str, case: Any) -> float:
    if library == "rabbet":
        return best_time(with_rabbet(kind, case))
    return min(best_time(with_torch(kind, case, index)) for index in ("int32", "int64"))


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        kind, library = sys.argv[2:]
        print(json.dumps([time_of(kind, library, case) for case in CASES]))
    else:
        for kind in sys.argv[1:] or KINDS:
            compare(kind, CASES, ("torch",))
