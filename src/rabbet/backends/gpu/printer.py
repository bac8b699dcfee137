"""The loop IR as C. The text is the same for every dialect: a prelude defines the rb_ words.

C leaves signed overflow undefined, so integer arithmetic is done unsigned. Each lane of a register
is a variable of its own.
"""

import math
from typing import Any

import numpy as np

from rabbet.backends.gpu.launch import Parameter
from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.kernels.ir import Block, For, Function, If, Op, Reg, Variable

_TYPES = {dtype: f"{dtype.kind}{8 * dtype.itemsize}" for dtype in dtypes.REAL - dtypes.HALF}
_TYPES[dtypes.bool_] = "bool"
_WRAPPING = {"add": "+", "sub": "-", "mul": "*", "shl": "<<"}
_INFIX = _WRAPPING | {"div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^", "shr": ">>"}
_INFIX |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_FUNCTIONS = {name: name for name in ("fma", "sqrt", "floor", "ceil", "trunc", "rint")}
_FUNCTIONS |= {"abs": "fabs", "from_half": "rb_from_half", "to_half": "rb_to_half"}
# Pointers to shared memory need a qualifier in OpenCL, and must not have one in CUDA.
_SPACES = {"global": "rb_global ", "shared": "rb_in_shared ", "private": ""}

# What follows each prelude. The hardware's conversions drop a NaN's sign and payload.
COMMON = """\
rb_function f32 rb_from_half(u16 bits) {
  u32 nan = (u32)(bits & 0x8000) << 16 | 0x7f800000 | (u32)(bits & 0x3ff) << 13;
  return (bits & 0x7fff) > 0x7c00 ? rb_f32_of_bits(nan) : rb_widen(bits);
}
rb_function u16 rb_to_half(f32 x) {
  u32 bits = rb_bits_of_f32(x), payload = bits >> 13 & 0x3ff;
  return x != x ? (u16)((bits >> 16 & 0x8000) | 0x7c00 | (payload ? payload : 1)) : rb_narrow(x);
}
"""


def parameters_of(function: Function) -> tuple[Parameter, ...]:
    """The parameters that `kernel_text` declares."""
    return tuple(
        Parameter(f"p{n}", "char*", "output", None)
        if reg.dtype is None
        else Parameter(f"p{n}", _TYPES[reg.dtype], "value", reg.dtype)
        for n, reg in enumerate(function.parameters)
    )


def kernel_text(function: Function, threads: int) -> str:
    """A kernel for blocks of `threads`, from its opening parenthesis on: it has no name yet."""
    printer = _Printer(function)
    printer.block(function.body, 1)
    declared = [
        f"rb_global char *{p.name}" if p.is_array else f"{p.declared} {p.name}"
        for p in parameters_of(function)
    ]
    lines = [f"({', '.join(declared)}) {{ /* {threads} threads */", *printer.top, *printer.lines]
    return "\n".join([*lines, "}\n"])


def named_kernel(name: str, threads: int, text: str) -> str:
    return f"rb_kernel({threads}) {name}{text}"


def _stored(dtype: DType) -> str:
    return "u8" if dtype == dtypes.bool_ else _TYPES[dtype]


def _literal(number: Any, dtype: DType) -> str:
    if dtype == dtypes.bool_:
        return "true" if number else "false"
    if dtype in dtypes.INTEGER:
        if -(2**31) < number < 2**31:
            return f"({_TYPES[dtype]}){number}" if number >= 0 else f"({_TYPES[dtype]})({number})"
        return f"({_TYPES[dtype]})rb_wide({number % 2**64:#x})"
    if math.isfinite(number):
        mantissa, exponent = float(number).hex().split("p")
        return f"({mantissa.rstrip('0')}p{exponent}{'f' * (dtype == dtypes.float32)})"
    unsigned = dtypes.unsigned_like(dtype)
    bits = int(np.array(number, dtype).view(unsigned))
    return f"rb_{_TYPES[dtype]}_of_bits({_literal(bits, unsigned)})"


def _bitcast(x: str, source: DType, target: DType) -> str:
    if source in dtypes.FLOAT:
        return f"({_TYPES[target]})rb_bits_of_{_TYPES[source]}({x})"
    if target in dtypes.FLOAT:
        return f"rb_{_TYPES[target]}_of_bits(({_TYPES[dtypes.unsigned_like(target)]}){x})"
    return f"({_TYPES[target]}){x}"


class _Printer:
    def __init__(self, function: Function) -> None:
        self.names: dict[Reg | Variable, str] = {
            reg: f"p{n}" for n, reg in enumerate(function.parameters)
        }
        self.spaces: dict[Reg, str] = dict.fromkeys(function.parameters, "global")
        self.top: list[str] = []  # declarations, which OpenCL wants outermost
        self.lines: list[str] = []

    def name(self, thing: Reg | Variable, lane: int = 0) -> str:
        if isinstance(thing, Reg) and thing.number is not None:
            return _literal(thing.number, thing.dtype)
        if thing not in self.names:
            self.names[thing] = f"v{len(self.names)}"
            if isinstance(thing, Variable):
                self.top.append(f"  {_TYPES[thing.dtype]} {', '.join(self.lanes(thing))};")
        return self.names[thing] if thing.lanes == 1 else f"{self.names[thing]}_{lane}"

    def lanes(self, thing: Reg | Variable) -> list[str]:
        return [self.name(thing, lane) for lane in range(thing.lanes)]

    def block(self, block: Block, depth: int) -> None:
        indent = "  " * depth
        for statement in block.statements:
            if isinstance(statement, Op):
                self.lines += [indent + text for text in self.statements(statement) if text]
                continue
            if isinstance(statement, If):
                self.lines.append(f"{indent}if ({self.name(statement.condition)}) {{")
                self.block(statement.then, depth + 1)
                if statement.otherwise.statements:
                    self.lines.append(f"{indent}}} else {{")
                    self.block(statement.otherwise, depth + 1)
            elif isinstance(statement, For):
                i, start, stop, step = map(self.name, statement[:4])
                self.lines.append(
                    f"{indent}for (i64 {i} = {start}; {i} < {stop}; {i} += {step}) {{"
                )
                self.block(statement.body, depth + 1)
            else:
                self.lines.append(f"{indent}for (;;) {{")
                self.block(statement.body, depth + 1)
            self.lines.append(f"{indent}}}")

    def statements(self, op: Op) -> list[str]:
        code, result, operands, _ = op
        count = max([reg.lanes for reg in operands], default=1) if result is None else result.lanes
        if code in ("load", "store") and count > operands[1].lanes:
            return self.vector_access(op)
        if code == "warp_product":
            return self.warp_product(op)
        return [self.statement(op, lane) for lane in range(count)]

    def vector_access(self, op: Op) -> list[str]:
        """A load or store of aligned neighbours, under one mask at most."""
        value = op.operands[2] if op.result is None else op.result
        args, names = list(map(self.name, op.operands)), self.lanes(value)
        stored, size = _stored(value.dtype), min(16, value.lanes * value.dtype.itemsize)
        vector, whole = f"{stored}x{value.lanes}", f"w{len(self.lines)}"
        declared = (
            f"  typedef struct rb_aligned({size}) {{ {stored} at[{value.lanes}]; }} {vector};"
        )
        self.top += [declared] * (declared not in self.top)
        space = _SPACES[self.spaces[op.operands[0]]]
        memory = f"*({space}{vector} *)&{self.element(op, value.dtype, args)}"
        guard = f"if ({args[-1]}) " * (len(args) == (4 if op.result is None else 3))
        if op.result is None:
            return [f"{vector} {whole} = {{{{{', '.join(names)}}}}}; {guard}{memory} = {whole};"]
        parts = ", ".join(f"{name} = {whole}.at[{lane}]" for lane, name in enumerate(names))
        return [
            f"{vector} {whole} = {{{{0}}}}; {guard}{whole} = {memory};",
            f"{_TYPES[value.dtype]} {parts};",
        ]

    def warp_product(self, op: Op) -> list[str]:
        (before, a, b), sums = op.operands, f"w{len(self.lines)}"
        assert op.result is not None
        settings = ", ".join(str(int(setting)) for setting in (before.lanes, *op.attribute))
        parts = [f"{name} = {sums}[{lane}]" for lane, name in enumerate(self.lanes(op.result))]
        return [
            f"f32 {sums}[] = {{{', '.join(self.lanes(before))}}};",
            f"rb_warp_product({sums}, {self.name(a)}, {self.name(b)}, {settings});",
            f"f32 {', '.join(parts)};",
        ]

    def statement(self, op: Op, lane: int) -> str:
        code, result, operands, attribute = op
        args = [self.name(reg, lane) for reg in operands]
        if result is None:
            return self.effect(op, args, lane)
        name = self.name(result, lane)
        if code == "exchange":
            return f"rb_exchange({_TYPES[result.dtype]}, {name}, {args[0]}, {attribute});"
        if code == "local":
            nbytes, self.spaces[result] = attribute
            qualifier = "rb_shared " * (self.spaces[result] == "shared")
            self.top.append(f"  {qualifier}rb_aligned(16) char {name}[{max(nbytes, 1)}];")
            return ""
        if code == "offset":
            space = self.spaces[result] = self.spaces[operands[0]]
            return f"{_SPACES[space]}char *{name} = {args[0]} + {args[1]};"
        return f"{_TYPES[result.dtype]} {name} = {self.expression(op, result.dtype, args, lane)};"

    def effect(self, op: Op, args: list[str], lane: int) -> str:
        match op.code:
            case "store":
                store = f"{self.element(op, op.operands[2].dtype, args)} = {args[2]};"
                return f"if ({args[3]}) {store}" if len(args) > 3 else store
            case "set":
                return f"{self.name(op.attribute, lane)} = {args[0]};"
            case "leave_unless":
                return f"if (!{args[0]}) break;"
            case "barrier":
                return "rb_barrier();"
        raise AssertionError(f"the C printer has no statement {op.code}")

    def element(self, op: Op, dtype: DType, args: list[str]) -> str:
        index = f"{args[1]} + {_literal(op.attribute, dtypes.int64)}" if op.attribute else args[1]
        return f"(({_SPACES[self.spaces[op.operands[0]]]}{_stored(dtype)} *){args[0]})[{index}]"

    def expression(self, op: Op, dtype: DType, args: list[str], lane: int) -> str:
        code, target = op.code, _TYPES[dtype]
        wide = "u64" if dtype.itemsize == 8 else "u32"
        if dtype in dtypes.INTEGER:
            if code in _WRAPPING:
                return f"({target})(({wide}){args[0]} {_WRAPPING[code]} ({wide}){args[1]})"
            if code in ("neg", "abs"):
                negated = f"({target})(({wide})0 - ({wide}){args[0]})"
                return negated if code == "neg" else f"{args[0]} < 0 ? {negated} : {args[0]}"
        if code in _INFIX:
            return f"{args[0]} {_INFIX[code]} {args[1]}"
        if code in _FUNCTIONS:
            return f"{_FUNCTIONS[code]}({', '.join(args)})"
        match code:
            case "neg":
                return f"-{args[0]}"
            case "select":
                return f"{args[0]} ? {args[1]} : {args[2]}"
            case "convert":
                return f"({target}){args[0]}"
            case "bitcast":
                return _bitcast(args[0], op.operands[0].dtype, dtype)
            case "load":
                load = self.element(op, dtype, args)
                return f"{args[2]} ? {load} : ({target})0" if len(args) > 2 else load
            case "get":
                return self.name(op.attribute, lane)
            case "splat":
                return args[0]
            case "pack":
                return args[lane]
            case "lanes":
                return str(lane)
            case "extract":
                return self.name(op.operands[0], op.attribute)
            case "shuffle":
                side, source = divmod(op.attribute[lane], op.operands[0].lanes)
                return self.name(op.operands[side], source)
            case "any":
                return " | ".join(self.lanes(op.operands[0]))
            case "special":
                return f"rb_{op.attribute}"
        raise AssertionError(f"the C printer has no {code}")
