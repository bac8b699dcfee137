"""Loop IR as LLVM text. Variables become phis here, so LLVM's middle end need not run."""

import struct
from collections.abc import Callable
from typing import Any

from rabbet.base import dtypes
from rabbet.kernels.ir import Block, For, Function, If, Op, Reg, Repeat, Variable

_SCALARS: dict[Any, str] = {dtype: f"i{8 * dtype.itemsize}" for dtype in dtypes.INTEGER}
_SCALARS |= {None: "ptr", dtypes.bool_: "i1", dtypes.float32: "float", dtypes.float64: "double"}
_SUFFIXES = {"float": "f32", "double": "f64", "ptr": "p0"}
# For floats, signed integers and unsigned integers.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "sub": ("fsub", "sub", "sub"),
    "mul": ("fmul", "mul", "mul"),
    "div": ("fdiv", "sdiv", "udiv"),
    "rem": ("frem", "srem", "urem"),
    "and": ("", "and", "and"),
    "or": ("", "or", "or"),
    "xor": ("", "xor", "xor"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "lt": ("fcmp olt", "icmp slt", "icmp ult"),
    "le": ("fcmp ole", "icmp sle", "icmp ule"),
    "eq": ("fcmp oeq", "icmp eq", "icmp eq"),
    "ne": ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS = {name: name for name in ("fma", "sqrt", "floor", "ceil", "trunc")}
_INTRINSICS |= {"abs": "fabs", "rint": "roundeven"}
# For each instruction its elements' type, and its intrinsic for a vector of so many bits.
_DOTS = {
    "vpdpbusd": ("i8", {bits: f"x86.avx512.vpdpbusd.{bits}" for bits in (128, 256, 512)}),
    "vpmaddwd": (
        "i16",
        {128: "x86.sse2.pmadd.wd", 256: "x86.avx2.pmadd.wd", 512: "x86.avx512.pmaddw.d.512"},
    ),
    "vdpbf16ps": ("bfloat", {512: "x86.avx512bf16.dpbf16ps.512"}),
    "sdot": ("i8", {128: "aarch64.neon.sdot.v4i32.v16i8"}),
    "udot": ("i8", {128: "aarch64.neon.udot.v4i32.v16i8"}),
    "bfdot": ("bfloat", {128: "aarch64.neon.bfdot.v4f32.v8bf16"}),
}


def _family(dtype: Any) -> int:
    return 0 if dtype in dtypes.FLOAT else 1 if dtype in dtypes.SIGNED else 2


def _vector(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _type(reg: Reg | Variable) -> str:
    return _vector(_SCALARS[reg.dtype], reg.lanes)


def _suffix(scalar: str, lanes: int) -> str:
    return (f"v{lanes}" if lanes > 1 else "") + _SUFFIXES.get(scalar, scalar)


def _literal(reg: Reg) -> str:
    if reg.dtype in dtypes.FLOAT:
        text = "0x" + struct.pack(">d", reg.number).hex()
    else:
        text = str(reg.number)
    return text if reg.lanes == 1 else f"splat ({_SCALARS[reg.dtype]} {text})"


def _numbers(scalar: str, numbers: Any) -> str:
    return "<" + ", ".join(f"{scalar} {number}" for number in numbers) + ">"


class Module:
    """Functions, of which those with the same text are kept once."""

    def __init__(self, attributes: str) -> None:
        self.attributes = attributes
        self.declarations: dict[str, str] = {}
        self.symbols: dict[Function, str] = {}
        self.definitions: dict[str, str] = {}

    def symbol(self, function: Function) -> str:
        if function not in self.symbols:
            text = _Printer(self).function(function)
            fresh = f"{function.name}_{len(self.definitions)}"
            self.symbols[function] = self.definitions.setdefault(text, fresh)
        return self.symbols[function]

    def text(self, exported: dict[str, Function]) -> str:
        bodies = [
            f"define void @{name}{_Printer(self).function(f)}" for name, f in exported.items()
        ]
        bodies += [f"define internal void @{name}{text}" for text, name in self.definitions.items()]
        attributes = f"attributes #0 = {{ nounwind {self.attributes} }}"
        return "\n".join([*self.declarations.values(), *bodies, attributes])


class _Printer:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.lines: list[str] = []
        self.names: dict[Reg, str] = {}
        self.values: dict[Variable, str] = {}
        self.count = 0
        self.label = "entry"
        self.exits: list[tuple[str, dict[Variable, str]]] = []

    def function(self, function: Function) -> str:
        for reg in function.parameters:
            self.names[reg] = self.fresh()
        self.block(function.body)
        head = f"({', '.join(map(self.typed, function.parameters))}) #0 {{\nentry:\n"
        return head + "\n".join(self.lines) + "\nret void\n}"

    def fresh(self, prefix: str = "%v") -> str:
        self.count += 1
        return f"{prefix}{self.count}"

    def let(self, expression: str) -> str:
        name = self.fresh()
        self.lines.append(f"{name} = {expression}")
        return name

    def name(self, reg: Reg) -> str:
        if reg not in self.names:
            assert reg.number is not None, "a register is used outside the block that made it"
            self.names[reg] = _literal(reg)
        return self.names[reg]

    def typed(self, reg: Reg) -> str:
        return f"{_type(reg)} {self.name(reg)}"

    def begin(self, label: str) -> None:
        self.label = label
        self.lines.append(f"{label}:")

    def external(self, name: str, returns: str, arguments: list[tuple[str, str]]) -> str:
        types = ", ".join(type.split(" align")[0] for type, _ in arguments)
        self.module.declarations[name] = f"declare {returns} @{name}({types})"
        return self.call(f"@{name}", returns, arguments)

    def call(self, callee: str, returns: str, arguments: list[tuple[str, str]]) -> str:
        call = f"call {returns} {callee}({', '.join(map(' '.join, arguments))})"
        if returns != "void":
            return self.let(call)
        self.lines.append(call)
        return ""

    def block(self, block: Block) -> None:
        for statement in block.statements:
            if isinstance(statement, Op):
                name = self.operation(statement)
                if statement.result is not None:
                    self.names[statement.result] = name
            elif isinstance(statement, If):
                self.branch(statement)
            else:
                self.loop(statement)

    def join(self, variables: Any, sides: list[tuple[str, dict[Variable, str]]]) -> None:
        for variable in variables:
            incoming = ", ".join(f"[{values[variable]}, %{label}]" for label, values in sides)
            self.values[variable] = self.let(f"phi {_type(variable)} {incoming}")

    def branch(self, statement: If) -> None:
        labels, end = [self.fresh("then"), self.fresh("else")], self.fresh("end")
        condition = self.typed(statement.condition)
        self.lines.append(f"br {condition}, label %{labels[0]}, label %{labels[1]}")
        before, sides = self.values, []
        for label, block in zip(labels, statement[1:]):
            self.values = dict(before)
            self.begin(label)
            self.block(block)
            self.lines.append(f"br label %{end}")
            sides.append((self.label, self.values))
        self.values = dict(before)
        self.begin(end)
        changed = statement.then.assigned | statement.otherwise.assigned
        self.join([variable for variable in changed if variable in before], sides)

    def loop(self, loop: For | Repeat) -> None:
        head, end = self.fresh("loop"), self.fresh("end")
        before, origin = dict(self.values), self.label
        changed = [variable for variable in loop.body.assigned if variable in before]
        guarded = isinstance(loop, For) and not loop.body.certain
        if isinstance(loop, For) and guarded:
            enters = self.let(f"icmp slt {self.typed(loop.start)}, {self.name(loop.stop)}")
            self.lines.append(f"br i1 {enters}, label %{head}, label %{end}")
        else:
            self.lines.append(f"br label %{head}")
        self.begin(head)
        header = len(self.lines) - 1
        phis = {variable: self.fresh() for variable in changed}
        self.values.update(phis)
        self.exits.append((end, {}))
        if isinstance(loop, For):
            counter = self.names[loop.counter] = self.fresh()
        self.block(loop.body)
        at_exit = self.exits.pop()[1]
        edges = [(phis[v], _type(v), before[v], self.values[v]) for v in changed]
        if isinstance(loop, For):
            following = self.let(f"add nsw i64 {counter}, {self.name(loop.step)}")
            again = self.let(f"icmp slt i64 {following}, {self.name(loop.stop)}")
            self.lines.append(f"br i1 {again}, label %{head}, label %{end}")
            edges.append((counter, "i64", self.name(loop.start), following))
        else:
            self.lines.append(f"br label %{head}")
        for name, type, first, later in edges:
            self.lines[header] += (
                f"\n{name} = phi {type} [{first}, %{origin}], [{later}, %{self.label}]"
            )
        last = (self.label, self.values if isinstance(loop, For) else at_exit)
        self.values = {variable: last[1][variable] for variable in before}
        self.begin(end)
        if guarded:
            self.join(changed, [(origin, before), last])

    def operation(self, op: Op) -> str:
        code, _, operands, _ = op
        if code in _BINARY:
            a, b = operands
            return self.let(f"{_BINARY[code][_family(a.dtype)]} {self.typed(a)}, {self.name(b)}")
        if code in _INTRINSICS:
            x = operands[0]
            name = f"llvm.{_INTRINSICS[code]}.{_suffix(_SCALARS[x.dtype], x.lanes)}"
            return self.external(name, _type(x), [(_type(x), self.name(y)) for y in operands])
        method: Callable[..., str | None] = getattr(self, f"op_{code}")
        return method(op, *operands) or ""

    def op_neg(self, op: Op, x: Reg) -> str:
        if x.dtype in dtypes.FLOAT:
            return self.let(f"fneg {self.typed(x)}")
        return self.let(f"sub {_type(x)} zeroinitializer, {self.name(x)}")

    def op_select(self, op: Op, *operands: Reg) -> str:
        return self.let(f"select {', '.join(map(self.typed, operands))}")

    def op_convert(self, op: Any, x: Reg) -> str:
        source, target = _family(x.dtype), _family(op.result.dtype)
        grows = op.result.dtype.itemsize > x.dtype.itemsize or x.dtype == dtypes.bool_
        if _type(op.result) == _type(x):
            return self.name(x)
        if op.result.dtype == dtypes.bool_:
            return self.let(f"{_BINARY['ne'][source]} {self.typed(x)}, zeroinitializer")
        if source == 0:
            verb = ("fpext" if grows else "fptrunc", "fptosi", "fptoui")[target]
        elif target == 0:
            verb = "sitofp" if source == 1 else "uitofp"
        else:
            verb = ("sext" if source == 1 else "zext") if grows else "trunc"
        result = self.let(f"{verb} {self.typed(x)} to {_type(op.result)}")
        # A lane that does not fit, and that a select will discard, must not poison the rest.
        return self.let(f"freeze {_type(op.result)} {result}") if "fpto" in verb else result

    def op_bitcast(self, op: Any, x: Reg) -> str:
        if _type(op.result) == _type(x):
            return self.name(x)
        return self.let(f"bitcast {self.typed(x)} to {_type(op.result)}")

    def op_from_half(self, op: Any, x: Reg) -> str:
        half = _vector("half", x.lanes)
        narrow = self.let(f"bitcast {self.typed(x)} to {half}")
        return self.let(f"fpext {half} {narrow} to {_type(op.result)}")

    def op_to_half(self, op: Any, x: Reg) -> str:
        half = _vector("half", x.lanes)
        narrow = self.let(f"fptrunc {self.typed(x)} to {half}")
        return self.let(f"bitcast {half} {narrow} to {_type(op.result)}")

    def op_dot(self, op: Op, sums: Reg, *factors: Reg) -> str:
        (element, names), type = _DOTS[op.attribute], _type(sums)
        name = f"llvm.{names[32 * sums.lanes]}"
        narrow = _vector(element, sums.lanes * (4 if element == "i8" else 2))
        arguments = [(narrow, self.let(f"bitcast {self.typed(x)} to {narrow}")) for x in factors]
        if op.attribute == "vpmaddwd":  # which has no operand to add to
            return self.let(f"add {self.typed(sums)}, {self.external(name, type, arguments)}")
        return self.external(name, type, [(type, self.name(sums)), *arguments])

    def avx512(self, verb: str, x: Reg, *others: tuple[str, str]) -> str:
        """An instruction with every lane enabled, and the usual rounding."""
        bits, type = 8 * x.dtype.itemsize * x.lanes, _type(x)
        name = f"llvm.x86.avx512.mask.{verb}.p{'s' if x.dtype.itemsize == 4 else 'd'}.{bits}"
        rest = [(type, "poison"), (f"i{max(x.lanes, 8)}", "-1"), *[("i32", "4")] * (bits == 512)]
        return self.external(name, type, [(type, self.name(x)), *others, *rest])

    def op_scale(self, op: Op, x: Reg, n: Reg) -> str:
        return self.avx512("scalef", x, (_type(n), self.name(n)))

    def op_exponent(self, op: Op, x: Reg) -> str:
        return self.avx512("getexp", x)

    def op_mantissa(self, op: Op, x: Reg) -> str:
        # The low bits choose the interval; the high ones make a negative operand give NaN.
        return self.avx512("getmant", x, ("i32", "15"))

    def op_splat(self, op: Any, x: Reg) -> str:
        type, picks = _type(op.result), _vector("i32", op.result.lanes)
        first = self.let(f"insertelement {type} poison, {self.typed(x)}, i32 0")
        return self.let(f"shufflevector {type} {first}, {type} poison, {picks} zeroinitializer")

    def op_lanes(self, op: Any) -> str:
        return _numbers(_SCALARS[op.result.dtype], range(op.result.lanes))

    def op_shuffle(self, op: Op, a: Reg, b: Reg) -> str:
        picks = f"{_vector('i32', len(op.attribute))} {_numbers('i32', op.attribute)}"
        return self.let(f"shufflevector {self.typed(a)}, {self.typed(b)}, {picks}")

    def op_extract(self, op: Op, x: Reg) -> str:
        return self.let(f"extractelement {self.typed(x)}, i32 {op.attribute}")

    def op_any(self, op: Op, mask: Reg) -> str:
        bits = self.let(f"bitcast {self.typed(mask)} to i{mask.lanes}")
        return self.let(f"icmp ne i{mask.lanes} {bits}, 0")

    def access(self, op: Op, value: Reg, pointer: Reg, index: Reg) -> tuple[str, str, str, int]:
        """The element's type in memory, the address's type, the address and its alignment."""
        element = "i8" if value.dtype == dtypes.bool_ else _SCALARS[value.dtype]
        type, address = _vector("ptr", index.lanes), self.name(pointer)
        if index.number != 0 or index.lanes > 1:
            address = self.let(f"getelementptr {element}, ptr {address}, {self.typed(index)}")
        if op.attribute:
            address = self.let(f"getelementptr {element}, {type} {address}, i64 {op.attribute}")
        return element, type, address, 8 if value.dtype is None else value.dtype.itemsize

    def masked(self, verb: str, element: str, lanes: int, kind: str, mask: Reg | None) -> Any:
        """The intrinsic for a load or a store, and its mask."""
        verb = verb if kind == "ptr" else {"load": "gather", "store": "scatter"}[verb]
        name = f"llvm.masked.{verb}.{_suffix(element, lanes)}."
        name += "p0" if kind == "ptr" else _suffix("ptr", lanes)
        return name, (_vector("i1", lanes), "splat (i1 1)" if mask is None else self.name(mask))

    def op_load(self, op: Any, pointer: Reg, index: Reg, mask: Reg | None = None) -> str:
        element, kind, address, align = self.access(op, op.result, pointer, index)
        lanes = op.result.lanes
        type = _vector(element, lanes)
        if mask is None and index.lanes == 1:
            loaded = self.let(f"load {type}, ptr {address}, align {align}")
        else:
            name, chosen = self.masked("load", element, lanes, kind, mask)
            arguments = [(f"{kind} align {align}", address), chosen, (type, "zeroinitializer")]
            loaded = self.external(name, type, arguments)
        if op.result.dtype == dtypes.bool_:
            return self.let(f"icmp ne {type} {loaded}, zeroinitializer")
        return loaded

    def fenced(self, type: str, value: str, nbytes: int) -> str:
        """The same bits, of an origin that LLVM cannot see.

        It merges a narrowing into a masked store, and then stores a lone lane at its old width.
        """
        if nbytes % 4:
            return value
        floats, name = _vector("float", nbytes // 4), _suffix("float", nbytes // 4)
        bits = self.let(f"bitcast {type} {value} to {floats}")
        bits = self.external(f"llvm.arithmetic.fence.{name}", floats, [(floats, bits)])
        return self.let(f"bitcast {floats} {bits} to {type}")

    def op_store(self, op: Op, pointer: Reg, index: Reg, x: Reg, mask: Reg | None = None) -> None:
        element, kind, address, align = self.access(op, x, pointer, index)
        type, value = _vector(element, x.lanes), self.name(x)
        if x.dtype == dtypes.bool_:
            value = self.let(f"zext {self.typed(x)} to {type}")
        if mask is None and index.lanes == 1:
            self.lines.append(f"store {type} {value}, ptr {address}, align {align}")
            return
        if index.lanes == 1 and x.dtype not in dtypes.FLOAT and x.dtype.itemsize < 8:
            value = self.fenced(type, value, x.dtype.itemsize * x.lanes)
        name, chosen = self.masked("store", element, x.lanes, kind, mask)
        self.external(name, "void", [(type, value), (f"{kind} align {align}", address), chosen])

    def op_offset(self, op: Op, pointer: Reg, distance: Reg) -> str:
        return self.let(f"getelementptr i8, {self.typed(pointer)}, {self.typed(distance)}")

    def op_local(self, op: Op) -> str:
        return self.let(f"alloca [{op.attribute[0]} x i8], align 64")

    def op_prefetch(self, op: Op, pointer: Reg, distance: Reg) -> None:
        address = ("ptr", self.op_offset(op, pointer, distance))
        kind = (1, 3) if op.attribute == "write" else (0, op.attribute or 3)
        self.external("llvm.prefetch.p0", "void", [address, *[("i32", str(n)) for n in (*kind, 1)]])

    def op_atomic_load(self, op: Op, pointer: Reg) -> str:
        return self.let(f"load atomic i64, {self.typed(pointer)} seq_cst, align 8")

    def op_atomic_store(self, op: Op, pointer: Reg, x: Reg) -> None:
        order = op.attribute or "seq_cst"
        self.lines.append(f"store atomic {self.typed(x)}, {self.typed(pointer)} {order}, align 8")

    def op_atomic_add(self, op: Op, pointer: Reg, x: Reg) -> str:
        return self.let(f"atomicrmw add {self.typed(pointer)}, {self.typed(x)} seq_cst")

    def op_swap_if(self, op: Op, *operands: Reg) -> str:
        pair = self.let(f"cmpxchg {', '.join(map(self.typed, operands))} seq_cst seq_cst")
        return self.let(f"extractvalue {{ i64, i1 }} {pair}, 1")

    def op_pause(self, op: Op) -> None:
        if op.attribute == "x86_64":
            self.external("llvm.x86.sse2.pause", "void", [])
        else:
            self.external("llvm.aarch64.isb", "void", [("i32", "15")])

    def op_get(self, op: Op) -> str:
        return self.values[op.attribute]

    def op_set(self, op: Op, value: Reg) -> None:
        self.values[op.attribute] = self.name(value)

    def op_address(self, op: Op) -> str:
        return f"@{self.module.symbol(op.attribute)}"

    def op_call(self, op: Op, *operands: Reg) -> str:
        returns = "void" if op.result is None else _type(op.result)
        arguments = [(_type(x), self.name(x)) for x in operands]
        if isinstance(op.attribute, str):
            return self.external(op.attribute, returns, arguments)
        callee = arguments.pop(0)[1] if op.attribute is None else self.op_address(op)
        return self.call(callee, returns, arguments)

    def op_return(self, op: Op) -> None:
        self.lines.append("ret void")
        self.begin(self.fresh("unreached"))

    def op_leave_unless(self, op: Op, condition: Reg) -> None:
        end, at_exit = self.exits[-1]
        at_exit.update(self.values)
        stay = self.fresh("stay")
        self.lines.append(f"br {self.typed(condition)}, label %{stay}, label %{end}")
        self.begin(stay)
