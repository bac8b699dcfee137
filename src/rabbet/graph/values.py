"""Types, and the immutable values that primitives take and give."""

import functools
import hashlib
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np

from rabbet.base import dtypes, upward
from rabbet.base.dtypes import DType
from rabbet.base.memory import owns_memory
from rabbet.base.ownership import holds_alone
from rabbet.base.sizes import Shape, product

if TYPE_CHECKING:
    from rabbet.graph.nodes import Node

_new_tuple = tuple.__new__  # half the cost of calling a NamedTuple


class Type(NamedTuple):
    """A weak type is a Python scalar's: it takes the width of the array that it meets."""

    dtype: DType
    shape: Shape
    weak: bool = False

    def __str__(self) -> str:
        return f"{'weak ' * self.weak}{self.dtype}[{', '.join(map(str, self.shape))}]"

    @property
    def size(self) -> Any:
        return product(self.shape)

    @property
    def nbytes(self) -> Any:
        return product(self.shape) * self.dtype.itemsize


class Buffer(Protocol):
    """A dense array on a device other than the CPU."""

    dtype: DType
    shape: tuple[int, ...]
    device: str

    def to_host(self) -> np.ndarray: ...

    def copy(self) -> "Buffer": ...


def on_host(data: "np.ndarray | Buffer") -> np.ndarray:
    return data if isinstance(data, np.ndarray) else data.to_host()


def _operator(name: str, swapped: bool = False) -> Any:
    def apply(self: "Value", other: Any) -> "Value":
        primitive = getattr(upward.elementwise, name)
        return primitive(other, self) if swapped else primitive(self, other)

    return apply


class Value:
    """An array that never changes. Values are compared and hashed by identity.

    The operators are for rules, in which every operand has one dtype: they broadcast and take
    Python scalars, and never promote.
    """

    __slots__ = ()
    __array_ufunc__ = None

    if TYPE_CHECKING:

        @property
        def type(self) -> Type: ...

    @property
    def dtype(self) -> DType:
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __xor__ = _operator("bitwise_xor")
    __lt__, __gt__ = _operator("less"), _operator("less", True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", True)

    def __neg__(self) -> "Value":
        return upward.elementwise.negative(self)

    def __invert__(self) -> "Value":
        return upward.elementwise.bitwise_invert(self)


class Const(Value):
    """A value whose data is at hand: a NumPy array in native byte order, or a device's Buffer."""

    __slots__ = ("checked", "data", "resident", "weak")
    # Set, while a device is open, on what a user's array holds and on what comes of it. Host data
    # without it, such as a NumPy operand or a rule's own constant, follows the other operands.
    resident: bool

    def __init__(self, data: Any, weak: bool = False) -> None:
        self.data = data
        self.weak = weak
        self.checked: object = None  # the call path's note that `data` fits a program's input

    @property
    def type(self) -> Type:
        data = self.data
        return _new_tuple(Type, (data.dtype, data.shape, self.weak))

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def shape(self) -> Shape:
        return self.data.shape

    def holds_data_alone(self) -> bool:
        """Whether the data is ours, and no other value, view or export can see it."""
        if not holds_alone(self, "data"):
            return False
        data = self.data
        return not isinstance(data, np.ndarray) or (owns_memory(data) and data.flags.writeable)


class Var(Value):
    """A value in a graph: an output of `node`, or an input of the graph where that is None."""

    __slots__ = ("node", "trace", "type")
    type: Type

    def __init__(self, type: Type, node: "Node | None" = None, trace: Any = None) -> None:
        self.type = type
        self.node = node
        self.trace = trace

    def __repr__(self) -> str:
        return f"<{self.node.primitive.name if self.node else 'input'} {self.type}>"


class Literal:
    """A constant in a graph, keyed by dtype, shape and bits: 0.0, -0.0 and 0 all differ."""

    __slots__ = ("data", "key")

    def __init__(self, data: np.ndarray) -> None:
        self.data = np.array(data, order="C")
        self.data.flags.writeable = False
        bits = self.data.tobytes()
        if len(bits) > 16:
            bits = hashlib.blake2b(bits, digest_size=20).digest()
        self.key = (data.dtype, data.shape, bits)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        bits = f"0x{self.key[2].hex()}"
        return str(self.data) if self.data.ndim == 0 and self.data == self.data else bits


def scalar(number: Any, dtype: DType) -> Const:
    """A number that a rule names, in the dtype of the operand beside it."""
    return Const(_scalar_data(number, repr(number), dtype))


@functools.lru_cache(1024)
@np.errstate(all="ignore")
def _scalar_data(number: Any, _text: str, dtype: DType) -> np.ndarray:
    """The text keeps 0.0 and -0.0 apart in the cache."""
    wide = dtypes.complex128 if dtype in dtypes.COMPLEX else dtypes.float64
    data = dtypes.convert(np.array(number, wide if dtype in dtypes.INEXACT else dtype), dtype)
    data.flags.writeable = False
    return data
