"""NumPy data that a trace takes as an input, though Python may still ask for its value."""

import threading
from collections.abc import Callable

import numpy as np

from rabbet.graph.values import Const, Value


class Borrowed(Const):
    """`looked_at` says that the trace has depended on the data, as on a constant."""

    __slots__ = ("looked_at",)

    def __init__(self, data: np.ndarray) -> None:
        super().__init__(data)
        self.looked_at = False


class _Borrowing(threading.local):
    # Set while jit traces: gives the input that stands for a NumPy array, if one should.
    input_for: Callable[[np.ndarray], Value | None] | None = None


borrowing = _Borrowing()
