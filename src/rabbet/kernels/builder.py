"""Writing loop IR.

The builder reuses a pure operation that it has already made, and places each one outside every
loop that it does not depend on, so no printer needs an optimiser behind it. Indices are `Size`
expressions over the names of loops and of bound registers.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rabbet.base import dtypes
from rabbet.base.dtypes import DType, bool_, int32, int64
from rabbet.base.sizes import Atom, Dim, Size, at_most, named, terms_of, value_range
from rabbet.kernels.ir import Block, For, Function, If, Op, Reg, Repeat, Variable

_FOLDED = {"add": operator.add, "sub": operator.sub, "mul": operator.mul}


class Builder:
    """One function. `features` names what the device has, such as "avx512", for math to use."""

    def __init__(self, name: str, features: frozenset[str] = frozenset()) -> None:
        self.entry = self.block = Block(None, 0)
        self.function = Function(name, [], self.entry)
        self.features = features
        self.names: dict[str, Reg] = {}

    def parameter(self, dtype: DType | None) -> Reg:
        self.function.parameters.append(Reg(self, dtype, 1, self.entry))
        return self.function.parameters[-1]

    def literal(self, number: Any, dtype: DType, lanes: int = 1) -> Reg:
        """A constant. An integer is taken modulo the dtype's range, and a float is rounded."""
        if dtype in dtypes.FLOAT:
            number = float(dtype.type(number))
        elif dtype == bool_:
            number = int(bool(number))
        else:
            span = 1 << 8 * dtype.itemsize
            low = -span // 2 if dtype in dtypes.SIGNED else 0
            number = (int(number) - low) % span + low
        key = (repr(number), dtype, lanes)
        if key not in self.entry.known:
            self.entry.known[key] = Reg(self, dtype, lanes, self.entry, number)
        return self.entry.known[key]

    def emit(
        self,
        code: str,
        operands: Sequence[Reg] = (),
        result: tuple[DType | None, int] | None = None,
        attribute: Any = None,
    ) -> Any:
        """A statement here, exactly as given. `result` is a dtype and a lane count."""
        reg = Reg(self, *result, self.block) if result else None
        self.block.statements.append(Op(code, reg, tuple(operands), attribute))
        return reg

    def pure(
        self,
        code: str,
        operands: tuple[Reg, ...],
        result: tuple[DType | None, int],
        attribute: Any = None,
    ) -> Reg:
        """An operation with no effect: made once, and as far outside loops as it can be."""
        depth = max([operand.block.depth for operand in operands], default=0)
        block, may_fail = self.block, code == "load"
        while block.depth > depth and block.repeats and (block.certain or not may_fail):
            block = block.parent or block
        key = (code, *map(id, operands), str(result[0]), result[1], attribute)
        search: Block | None = block
        while search is not None and search.depth >= depth:
            if key in search.known:
                return search.known[key]
            search = search.parent
        reg = block.known[key] = Reg(self, *result, block)
        block.statements.append(Op(code, reg, operands, attribute))
        return reg

    def splat(self, x: Reg, lanes: int) -> Reg:
        if x.lanes == lanes:
            return x
        assert x.lanes == 1, "registers with different lane counts were combined"
        if x.number is not None:
            return self.literal(x.number, x.dtype, lanes)
        return self.pure("splat", (x,), (x.dtype, lanes))

    def _matched(self, operands: Sequence[Any], lanes: int = 1) -> tuple[Reg, ...]:
        """Registers of one dtype and lane count."""
        regs = [x for x in operands if type(x) is Reg]
        dtype, lanes = regs[0].dtype, max(lanes, *[x.lanes for x in regs])
        assert all(x.dtype == dtype for x in regs), "registers of different dtypes were combined"
        return tuple(
            [
                self.splat(x, lanes) if type(x) is Reg else self.literal(x, dtype, lanes)
                for x in operands
            ]
        )

    def op(self, code: str, *operands: Any, dtype: DType | None = None) -> Reg:
        """Lane by lane arithmetic, whose result has the operands' dtype unless one is given."""
        regs = self._matched(operands)
        first = regs[0]
        if code in _FOLDED and first.dtype in dtypes.INTEGER:
            a, b = first.number, regs[1].number
            if a is not None and b is not None:
                return self.literal(_FOLDED[code](a, b), first.dtype, first.lanes)
            neutral = 1 if code == "mul" else 0
            if b == neutral:
                return first
            if a == neutral and code != "sub":
                return regs[1]
        return self.pure(code, regs, (first.dtype if dtype is None else dtype, first.lanes))

    def select(self, condition: Reg, a: Any, b: Any) -> Reg:
        """One of `a` and `b` must be a register."""
        a, b = self._matched((a, b), condition.lanes)
        return self.pure("select", (self.splat(condition, a.lanes), a, b), (a.dtype, a.lanes))

    def fma(self, a: Any, b: Any, c: Any) -> Reg:
        return self.op("fma", a, b, c)

    def dot(self, instruction: str, sums: Reg, a: Reg, b: Reg) -> Reg:
        return self.pure("dot", self._matched((sums, a, b)), (sums.dtype, sums.lanes), instruction)

    def reinterpret(self, x: Reg, dtype: DType) -> Reg:
        """The same bits, in as many lanes of another dtype as they fill."""
        return self.pure("bitcast", (x,), (dtype, x.lanes * x.dtype.itemsize // dtype.itemsize))

    def lane_numbers(self, lanes: int, dtype: DType = int64) -> Reg:
        return self.pure("lanes", (), (dtype, lanes)) if lanes > 1 else self.literal(0, dtype)

    def shuffle(self, a: Reg, b: Reg, lanes: Sequence[int]) -> Reg:
        if len(lanes) == 1:
            return self.extract((a, b)[lanes[0] // a.lanes], lanes[0] % a.lanes)
        return self.pure("shuffle", (a, b), (a.dtype, len(lanes)), tuple(lanes))

    def extract(self, x: Reg, lane: int) -> Reg:
        return self.pure("extract", (x,), (x.dtype, 1), lane) if x.lanes > 1 else x

    def any(self, mask: Reg) -> Reg:
        return self.pure("any", (mask,), (bool_, 1)) if mask.lanes > 1 else mask

    def across_lanes(self, x: Reg, combine: Callable[[Reg, Reg], Reg]) -> Reg:
        while x.lanes > 1:
            low, high = range(x.lanes // 2), range(x.lanes // 2, x.lanes)
            x = combine(self.shuffle(x, x, low), self.shuffle(x, x, high))
        return x

    def first_lanes(self, count: Dim, lanes: int) -> Reg | None:
        """The mask of the first `count` lanes, or None where that is certainly all of them."""
        if at_most(lanes, count):
            return None
        if isinstance(count, int):
            limit = self.literal(count, int32)
        else:
            wide = self.index(count)
            limit = self.select(wide < lanes, wide, lanes).convert(int32)
        return self.lane_numbers(lanes, int32) < limit

    def name(self, reg: Reg, largest: "Dim | None" = None) -> Size:
        """A name by which index expressions can use an int64 register that is never negative."""
        text = f"@{len(self.names)}"
        self.names[text] = reg
        return named(text, largest)

    def resolve(self, name: str) -> Reg:
        """The register behind a name. A back end's kernels take unbound ones as arguments."""
        return self.names[name]

    def index(self, size: "Dim | Reg") -> Reg:
        """The value of an expression, summed from its outermost terms in, so that parts hoist."""
        if isinstance(size, Reg):
            return size
        terms = []
        for atoms, factor in terms_of(size).items():
            term = self.literal(factor, int64)
            for reg in sorted(map(self._atom, atoms), key=lambda reg: reg.block.depth):
                term = reg * term
            terms.append(term)
        total = self.literal(0, int64)
        for term in sorted(terms, key=lambda reg: (reg.lanes, reg.block.depth)):
            total = total + term
        return total

    def _atom(self, atom: Atom) -> Reg:
        if atom.op == "name":
            return self.resolve(atom.text)
        a, b = map(self.index, atom.args)
        if atom.op in ("min", "max"):
            return self.select(a < b, *((a, b) if atom.op == "min" else (b, a)))
        if b.number is None:
            b = self.select(b < 1, 1, b)  # an empty axis divides by zero, and x86 traps on that
        if value_range(atom.args[0])[0] >= 0:
            unsigned = a.bitcast(dtypes.uint64), b.number or b.bitcast(dtypes.uint64)
            return self.op("div" if atom.op == "//" else "rem", *unsigned).bitcast(int64)
        quotient = self.op("div", self.select(a < 0, a - b + 1, a), b)
        return quotient if atom.op == "//" else a - quotient * b

    def _address(self, index: "Dim | Reg") -> tuple[Reg, int]:
        if isinstance(index, Reg):
            return index, 0
        fixed = terms_of(index).get((), 0)
        return self.index(index - fixed), fixed

    def load(
        self,
        pointer: Reg,
        index: "Dim | Reg",
        dtype: DType | None,
        lanes: int = 1,
        mask: Reg | None = None,
        fixed: bool = False,
    ) -> Reg:
        """`fixed` promises that nothing has stored there since the function began."""
        position, offset = self._address(index)
        operands = (pointer, position) if mask is None else (pointer, position, mask)
        return (self.pure if fixed else self.emit)("load", operands, (dtype, lanes), offset)

    def store(self, pointer: Reg, index: "Dim | Reg", value: Reg, mask: Reg | None = None) -> None:
        position, offset = self._address(index)
        masks = () if mask is None else (mask,)
        self.emit("store", (pointer, position, value, *masks), None, offset)

    def offset(self, pointer: Reg, nbytes: "Dim | Reg") -> Reg:
        distance = self.index(nbytes)
        return (
            pointer if distance.number == 0 else self.pure("offset", (pointer, distance), (None, 1))
        )

    def local(self, nbytes: int, space: str = "private") -> Reg:
        """Aligned memory that lasts as long as the call; "shared" is a device block's."""
        reg = Reg(self, None, 1, self.entry)
        self.entry.statements.insert(0, Op("local", reg, (), (nbytes, space)))
        return reg

    def call(self, callee: Any, *arguments: Any, returns: DType | None = None) -> Any:
        """Call a Function, a library function by name, or a pointer. Sizes are passed as int64."""
        regs = [self.index(argument) for argument in arguments]
        result = None if returns is None else (returns, 1)
        if isinstance(callee, Reg):
            return self.emit("call", (callee, *regs), result)
        return self.emit("call", regs, result, callee)

    def variable(self, initial: Reg) -> Variable:
        variable = Variable(initial.dtype, initial.lanes)
        self.set(variable, initial)
        return variable

    def get(self, variable: Variable) -> Reg:
        return self.emit("get", (), (variable.dtype, variable.lanes), variable)

    def set(self, variable: Variable, value: Reg) -> None:
        self.block.assigned[variable] = None
        self.emit("set", (self.splat(value, variable.lanes),), None, variable)

    @contextmanager
    def _inside(self, block: Block) -> Iterator[None]:
        outer, self.block = self.block, block
        yield
        self.block = outer
        outer.assigned.update(block.assigned)

    @contextmanager
    def loop(
        self, stop: Dim, start: Dim = 0, step: Dim = 1, certain: bool = False
    ) -> Iterator[Any]:
        """A counter that is never negative. `certain` promises that start < stop."""
        extent = stop - start
        if isinstance(step, int) and extent in range(1, step + 1):
            yield start
            return
        bounds = self.index(start), self.index(stop), self.index(step)
        certain = certain or at_most(start + 1, stop)
        body = Block(self.block, self.block.depth + 1, True, certain, extent)
        counter = Reg(self, int64, 1, body)
        aligned = isinstance(step, int) and extent % step == 0
        with self._inside(body):
            yield self.name(counter, stop - (step if aligned else 1))
        self.block.statements.append(For(counter, *bounds, body))

    @contextmanager
    def repeat(self) -> Iterator[None]:
        """A loop that the body ends with `leave_unless`."""
        body = Block(self.block, self.block.depth + 1, True)
        with self._inside(body):
            yield
        self.block.statements.append(Repeat(body))

    def leave_unless(self, condition: Reg) -> None:
        self.emit("leave_unless", (condition,))

    @contextmanager
    def when(self, condition: Reg) -> Iterator[None]:
        then, otherwise = (Block(self.block, self.block.depth + 1) for _ in range(2))
        with self._inside(then):
            yield
        self.block.statements.append(If(condition, then, otherwise))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other side of the `when` that has just ended."""
        last = self.block.statements[-1]
        assert isinstance(last, If)
        with self._inside(last.otherwise):
            yield
