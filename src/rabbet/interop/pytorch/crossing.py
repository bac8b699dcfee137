"""How a tensor's memory is given to a program, and a program's result to PyTorch, without copies.

Programs take dense arrays. So a tensor crosses with its axes in the order in which they lie in
memory, and the program itself puts them back.
"""

from typing import Any, NamedTuple

from torch import Tensor
from torch.fx.experimental.symbolic_shapes import optimization_hint, statically_known_true

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.interop.pytorch.operators.shapes import span_length, strided
from rabbet.interop.pytorch.symbols import Symbols
from rabbet.primitives.shapes import inverse_order


class Order(NamedTuple):
    """Axes from the outermost in memory to the innermost, or None for their own order."""

    axes: tuple[int, ...] | None

    @staticmethod
    def of(tensor: Tensor) -> "Order":
        if tensor.is_contiguous():
            return Order(None)
        strides = [optimization_hint(stride) for stride in tensor.stride()]
        return Order(tuple(sorted(range(tensor.ndim), key=strides.__getitem__, reverse=True)))

    def stored(self, array: Array) -> Array:
        return array if self.axes is None else rb.permute_dims(array, self.axes)

    def restored(self, array: Array) -> Array:
        return array if self.axes is None else rb.permute_dims(array, inverse_order(self.axes))

    def stored_tensor(self, tensor: Tensor) -> Tensor:
        return tensor if self.axes is None else tensor.permute(self.axes)

    def restored_tensor(self, tensor: Tensor) -> Tensor:
        return tensor if self.axes is None else tensor.permute(inverse_order(self.axes))


class Span(NamedTuple):
    """A tensor with gaps or repeats, as all the memory from its first element to its last.

    Autograd takes the span's gradient back to the tensor's. That is only right without repeats.
    """

    shape: tuple[Any, ...]
    strides: tuple[Any, ...]

    def restored(self, flat: Array) -> Array:
        return strided(flat, self.shape, self.strides)

    def stored_tensor(self, tensor: Tensor) -> Tensor:
        return tensor.as_strided((span_length(tensor.shape, tensor.stride()),), (1,))


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill a run of memory, each once."""
    if (axes := Order.of(tensor).axes) is None:
        return True
    expected = 1
    for axis in reversed(axes):
        size = tensor.shape[axis]
        if not statically_known_true((size == 1) | (tensor.stride(axis) == expected)):
            return False
        expected = expected * size
    return True


def may_repeat(tensor: Tensor) -> bool:
    """Whether two of its elements could share an address."""
    reach = 0
    for axis in reversed(Order.of(tensor).axes or ()):
        size, stride = tensor.shape[axis], tensor.stride(axis)
        if size != 1 and stride <= reach:
            return True
        reach = reach + (size - 1) * stride
    return False


def borrowing(
    tensor: Tensor, symbols: Symbols, only_read: bool
) -> tuple[Order | Span, tuple[Any, ...]]:
    """How a program takes such a tensor, and the shape in which it does.

    One that has repeats and wants a gradient, which each repeat has of its own, is copied.
    """
    shape = symbols.shape(tensor.shape)
    if not is_dense(tensor) and (only_read or not may_repeat(tensor)):
        strides = symbols.shape(tensor.stride())
        return Span(shape, strides), (span_length(shape, strides),)
    order = Order.of(tensor)
    return order, shape if order.axes is None else tuple(shape[axis] for axis in order.axes)
