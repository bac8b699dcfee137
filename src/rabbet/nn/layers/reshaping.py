"""Layers that change only the shape."""

import math
from typing import Any

from rabbet.arrays import Array, asarray
from rabbet.base.arguments import as_axis, as_ints
from rabbet.base.errors import ShapeError
from rabbet.nn.layers.configured import Configured
from rabbet.nn.spellings import also_dim


class Identity(Configured):
    """Its input, unchanged. It takes any arguments, so that it can stand in for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Configured):
    """Merge the axes from `start_axis` to `end_axis`: by default, all but the batch's."""

    @also_dim
    def __init__(self, start_axis: int = 1, end_axis: int = -1) -> None:
        super().__init__()
        self.start_axis, self.end_axis = start_axis, end_axis

    def forward(self, input: Any) -> Array:
        x = asarray(input)
        first = as_axis(self.start_axis, x.ndim, "Flatten: start_axis")
        stop = as_axis(self.end_axis, x.ndim, "Flatten: end_axis") + 1
        if stop <= first:
            raise ShapeError(f"Flatten: end_axis comes before start_axis for shape {x.shape}")
        return x.reshape((*x.shape[:first], math.prod(x.shape[first:stop]), *x.shape[stop:]))


class Unflatten(Configured):
    """Split one axis into several. One of their sizes may be -1."""

    @also_dim
    def __init__(self, axis: int, unflattened_size: Any) -> None:
        super().__init__()
        self.axis, self.unflattened_size = axis, as_ints(unflattened_size, "unflattened_size", -1)

    def forward(self, input: Any) -> Array:
        x = asarray(input)
        axis = as_axis(self.axis, x.ndim, "Unflatten: axis")
        known = math.prod(size for size in self.unflattened_size if size != -1) or 1
        sizes = [x.shape[axis] // known if size == -1 else size for size in self.unflattened_size]
        return x.reshape((*x.shape[:axis], *sizes, *x.shape[axis + 1 :]))
