"""The loop IR: structured control flow over typed registers, each with a lane count.

A register holds bool, an integer, float32 or float64, or is an untyped pointer. Half types exist
only in memory, as uint16. A printer gives these codes their meaning:

    add sub mul neg         integers wrap; floats round once, and are never contracted
    div rem                 IEEE for floats (div only); for integers they truncate, and the
                            divisor is neither 0 nor, beside the least integer, -1
    and or xor shl shr      shr follows the sign; a shift's count is less than the width
    lt le eq ne             IEEE: only ne is true of a NaN
    select(c, a, b)  fma(a, b, c)  sqrt  abs  floor  ceil  trunc  rint
    convert                 as C does; a float that becomes an integer must fit it
    bitcast                 between registers of one size
    from_half  to_half      float16 bits in a uint16 to float32, and back to nearest even
    scale(x, n)  exponent  mantissa         x * 2**n; floor(log2 |x|); x scaled into [0.75, 1.5).
                                            Only with the feature "avx512": see math/floats.py.
    dot(sums, a, b)         on the CPU: adds to each lane the products of the two or four narrow
                            elements whose bits that lane of a and of b holds. attribute: the
                            instruction, which decides their types and the rounding
    splat  lanes            one value in every lane; each lane's own number
    shuffle(a, b)           attribute: the lanes to take of a followed by b
    extract(a)              attribute: the lane
    any(mask)
    load(pointer, index[, mask])            attribute: elements to add to the index. A scalar index
    store(pointer, index, value[, mask])    names consecutive elements, a vector one an element per
                                            lane. Masked lanes touch no memory and load as zero.
    offset(pointer, bytes)  local  prefetch(pointer, bytes)     local's attribute: its bytes
    get  set(value)         attribute: a Variable
    call(*arguments)        attribute: a Function, a library function's name, or None to call
                            through the first argument
    address                 attribute: a Function
    special                 attribute: what a device provides, such as its thread's number
    pack(*scalars)          on GPUs: a register with those lanes
    exchange(x)             on GPUs: the x of the thread whose number is this one's xor attribute
    warp_product(sums, a, b)    on GPUs: sums + a b by a warp's tensor cores: see gpu/tiles.py
    atomic_load(pointer)  atomic_store(pointer, x)  atomic_add(pointer, x)  pause
    swap_if(pointer, old, new)      on the CPU, for int64, in one total order. atomic_add gives the
                                    value before it, and swap_if whether it wrote. A store with
                                    the attribute "release" only follows what came before it.
    barrier  return  leave_unless(c)    the last, directly in a Repeat's body, ends that loop
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from rabbet.base.dtypes import DType, bool_
from rabbet.base.sizes import Dim

if TYPE_CHECKING:
    from rabbet.kernels.builder import Builder


def _operator(code: str, swapped: bool = False) -> Any:
    def apply(self: "Reg", other: Any) -> "Reg":
        operands = (other, self) if swapped else (self, other)
        return self.builder.op(code, *operands, dtype=bool_ if code in ("lt", "le") else None)

    return apply


class Reg:
    """A value that is computed once. A literal has a `number` and belongs to no statement.

    Operators take Python numbers, and repeat a one-lane operand. `==` is identity: use `eq`.
    """

    __slots__ = ("block", "builder", "dtype", "lanes", "number")

    def __init__(
        self, builder: "Builder", dtype: Any, lanes: int, block: "Block", number: Any = None
    ) -> None:
        self.builder, self.lanes, self.block, self.number = builder, lanes, block, number
        self.dtype: DType = dtype  # None for a pointer

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("shr")
    __lt__, __gt__ = _operator("lt"), _operator("lt", True)
    __le__, __ge__ = _operator("le"), _operator("le", True)

    def __neg__(self) -> "Reg":
        return self.builder.op("neg", self)

    def __invert__(self) -> "Reg":
        return self.builder.op("xor", self, -1)

    def __bool__(self) -> bool:
        raise TypeError("a register has no value yet: use Builder.select or Builder.when")

    def eq(self, other: Any) -> "Reg":
        return self.builder.op("eq", self, other, dtype=bool_)

    def ne(self, other: Any) -> "Reg":
        return self.builder.op("ne", self, other, dtype=bool_)

    def convert(self, dtype: DType) -> "Reg":
        return self if dtype == self.dtype else self.builder.op("convert", self, dtype=dtype)

    def bitcast(self, dtype: DType) -> "Reg":
        return self if dtype == self.dtype else self.builder.op("bitcast", self, dtype=dtype)


@dataclass(eq=False)
class Variable:
    """A place in registers that loops and branches may change."""

    dtype: DType
    lanes: int


class Op(NamedTuple):
    code: str
    result: Reg | None
    operands: tuple[Reg, ...]
    attribute: Any = None


@dataclass(eq=False)
class Block:
    parent: "Block | None"
    depth: int
    repeats: bool = False  # it is a loop's body
    certain: bool = False  # it runs at least once whenever its parent does
    extent: Dim = 0  # of a For's body: from its counter's start to its stop
    statements: "list[Op | For | Repeat | If]" = field(default_factory=list)
    assigned: dict[Variable, None] = field(default_factory=dict)  # here, or in a block within
    known: dict[Any, Reg] = field(default_factory=dict)


class For(NamedTuple):
    """counter = start, start + step, ... while it is less than stop. The step is positive."""

    counter: Reg
    start: Reg
    stop: Reg
    step: Reg
    body: Block


class Repeat(NamedTuple):
    body: Block


class If(NamedTuple):
    condition: Reg
    then: Block
    otherwise: Block


@dataclass(eq=False)
class Function:
    name: str
    parameters: list[Reg]
    body: Block
