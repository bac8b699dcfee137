"""Rows that need not be in memory as one array."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Index = NDArray[np.intp]


class Rows(Protocol):
    """What a dataset needs of its inputs. A NumPy array has it.

    Rows that are quicker to read beside their neighbours also have `block`, the number of rows
    that are read together.
    """

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> np.dtype[Any]: ...

    def __getitem__(self, index: Index, /) -> NDArray[Any]: ...


class MappedRows:
    """`rows` with `change` applied to each batch as it is taken."""

    def __init__(self, rows: Rows, change: Callable[[NDArray[Any]], NDArray[Any]]) -> None:
        self._rows = rows
        self._change = change
        first = self[np.arange(1)]
        self.shape = (rows.shape[0], *first.shape[1:])
        self.dtype = first.dtype
        self.block = block_of(rows)

    def __getitem__(self, index: Index) -> NDArray[Any]:
        return self._change(self._rows[index])


def mapped(rows: Rows, change: Callable[[NDArray[Any]], NDArray[Any]]) -> Rows:
    """Apply `change` now to rows in memory, and batch by batch to others."""
    if isinstance(rows, np.ndarray):
        return np.ascontiguousarray(change(rows))
    return MappedRows(rows, change)


def block_of(rows: Rows) -> int | None:
    """How many neighbouring rows are read together, or None when any order is as quick."""
    return getattr(rows, "block", None)
