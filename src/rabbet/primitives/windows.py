"""The sliding window that convolution and pooling share. Images are (batch, *space, channels)."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from rabbet.base import dtypes
from rabbet.base.errors import DTypeError, ShapeError
from rabbet.base.sizes import Dim, Shape, product
from rabbet.graph.values import Type, Value
from rabbet.primitives.shapes import reshaped


class Window(NamedTuple):
    """Along each axis, tap t of result i reads position i * stride + t * dilation - before.

    `before` and `after` are the padding. A negative `after` leaves the last positions unread.
    """

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    before: tuple[int, ...]
    after: tuple[int, ...]

    @classmethod
    def tiling(cls, size: tuple[int, ...]) -> "Window":
        """Windows side by side, with no gap, overlap or padding."""
        return cls(size, size, (1,) * len(size), (0,) * len(size), (0,) * len(size))

    @property
    def taps(self) -> int:
        return product(self.size)

    @property
    def reach(self) -> tuple[int, ...]:
        return tuple((size - 1) * gap + 1 for size, gap in zip(self.size, self.dilation))

    def result(self, space: Shape) -> Shape:
        """How many windows fit along each axis."""
        axes = zip(space, self.before, self.after, self.reach, self.stride, strict=True)
        return tuple((n + low + high - reach) // step + 1 for n, low, high, reach, step in axes)

    def slices(self, space: Any) -> Iterator[tuple[int, Any, Any]]:
        """Each tap's number, the results for which it is inside the image, and what they read."""
        counts: Any = self.result(space)
        for number, tap in enumerate(itertools.product(*map(range, self.size))):
            results, inputs = [slice(None)], [slice(None)]
            for axis, step in enumerate(self.stride):
                shift = tap[axis] * self.dilation[axis] - self.before[axis]
                first = max(0, -(shift // step))
                count = max(0, min(counts[axis], -((shift - space[axis]) // step)) - first)
                start = first * step + shift
                results.append(slice(first, first + count))
                inputs.append(slice(start, start + count * step, step))
            yield number, tuple(results), tuple(inputs)


def slid(name: str, x: Type, window: Window) -> Shape:
    """The batch and space of the result of sliding a window over images."""
    if x.dtype not in dtypes.FLOAT and not (x.dtype == dtypes.int32 and name.startswith("conv")):
        raise DTypeError(f"{name} is not defined for {x.dtype}. Convert with rb.astype.")
    if len(x.shape) == len(window.size) + 2:
        space = window.result(x.shape[1:-1])
        if not any(isinstance(n, int) and n < 1 for n in space):
            return (x.shape[0], *space)
    raise ShapeError(f"{name}: {window} does not fit channels-last images of shape {x.shape}")


def check_results(name: str, results: Type, space: Shape, window: Window) -> None:
    """`results` must have a position for each window over images of this space."""
    images = results._replace(shape=(results.shape[0], *space, results.shape[-1]))
    if slid(name, images, window) != results.shape[:-1]:
        raise ShapeError(f"{name}: {window} over {space} does not give shape {results.shape}")


def rows_joined(x: Value) -> Value:
    """A batch of batches as one batch."""
    return reshaped(x, (x.shape[0] * x.shape[1], *x.shape[2:]))


def rows_split(x: Value, size: Dim, rows: Dim) -> Value:
    return reshaped(x, (size, rows, *x.shape[1:]))
