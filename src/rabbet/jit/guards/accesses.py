"""What a function's bytecode does with the variables that it names.

One pass over the instructions, with a stack of symbols, gives each path that the code follows,
such as `config.sizes["hidden"]`, and where the value at its end flows. So `calls += 1` and
`print(calls)` can be told from `x * calls`. An instruction that is not known here counts as a use
of its operands, so a new version of Python costs precision before it costs safety.
"""

import bisect
import dis
import enum
import functools
import inspect
import itertools
from collections import defaultdict
from dataclasses import dataclass, replace
from types import CodeType, FrameType, NoneType
from typing import Any, NamedTuple

ANY: Any = object()  # a key or an attribute's name that is computed
NO_ARGUMENTS: Any = object()
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE
_MOST_STEPS = 8  # so that `node = node.next` comes to an end


class Root(enum.Enum):
    GLOBAL = enum.auto()
    FREE = enum.auto()  # a variable of an enclosing function
    LOCAL = enum.auto()
    IMPORT = enum.auto()
    RESULT = enum.auto()  # of the call at `start`, to a function of this `name`
    UNKNOWN = enum.auto()  # any other computed value


class By(enum.Enum):
    ATTRIBUTE = enum.auto()
    ITEM = enum.auto()
    SUPER = enum.auto()
    CALL = enum.auto()  # always the last step; its key is the first argument


class Step(NamedTuple):
    by: By
    key: Any


Steps = tuple[Step, ...]


class Mode(enum.Enum):
    """What is done at the end of a path."""

    READ = enum.auto()
    VALUE = enum.auto()  # compared or turned into text, which looks inside a namespace
    IDENTITY = enum.auto()  # `is`, or a test that the last step can be taken
    LENGTH = enum.auto()
    WRITE = enum.auto()  # an assignment, or a call whose result is dropped


class Sink(NamedTuple):
    """Where a value flows. With no field set it is simply used."""

    written: int | None = None  # into what the instruction at this offset changes
    call: int | None = None  # into the call at this offset
    callee: str | None = None  # of a function of this name
    decides: bool = False  # it only decides whether the write happens
    returned: bool = False
    guarded: bool = False  # it needs a guard, but the trace may change it: an `assert` reads it


USED, _GUARDED = Sink(), Sink(guarded=True)


@dataclass(frozen=True)
class Access:
    """One path. With no `sink`, the value is dropped or only printed."""

    root: Root
    name: str
    steps: Steps = ()
    line: int = 0
    start: int = 0  # the offset of its first instruction
    mode: Mode = Mode.READ
    sink: Sink | None = USED
    consumer: int | None = None  # the offset of the instruction that takes the value, or writes
    probes: bool = False  # a step that cannot be taken is no error
    resets: bool = False  # it always replaces or empties the value

    def then(self, by: By, key: Any) -> "Access":
        return replace(self, steps=(*self.steps, Step(by, key)))

    def joined(self, rest: "Access") -> "Access":
        """This path, and then one from the variable that it was assigned to."""
        steps, probes = self.steps + rest.steps, self.probes or rest.probes
        return replace(
            rest, root=self.root, name=self.name, start=self.start, steps=steps, probes=probes
        )

    def last_name(self) -> Any:
        if self.steps:
            return self.steps[-1].key
        return "" if self.root is Root.RESULT else self.name


class _Symbol(NamedTuple):
    """A value on the stack: exactly what the `paths` lead to, or something computed from them."""

    paths: frozenset[Access] = frozenset()
    exact: bool = False
    constant: Any = ANY


_CLEAR = (Step(By.ATTRIBUTE, "clear"), Step(By.CALL, NO_ARGUMENTS))
_UNKNOWN, _NULL = _Symbol(), _Symbol(constant=object())
_SKIPPED = frozenset(
    {"NOP", "RESUME", "PRECALL", "KW_NAMES", "EXTENDED_ARG", "NOT_TAKEN", "MAKE_CELL"}
    | {"COPY_FREE_VARS", "JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT"}
)
_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")
_RETURN_NONE = ("LOAD_CONST", "RETURN_VALUE")
# These give a value that depends on their operands, and do nothing else.
_PURE = ("BINARY_", "UNARY_", "BUILD_", "TO_BOOL", "LIST_TO_TUPLE")
_BY_VALUE = ("FORMAT_", "CONVERT_VALUE", "COMPARE_OP")
_EXTEND = ("LIST_EXTEND", "DICT_MERGE", "DICT_UPDATE")
_PURE_CALLS = frozenset(
    {"int", "float", "round", "tuple", "list", "dict", "min", "max", "sum", "next", "abs"}
    | {"sorted", "set", "bool", "any", "all"}
)
LOGGERS = frozenset({"debug", "info", "warning", "warn", "error", "exception", "critical"})
_READ_EVERY_ATTRIBUTE = frozenset({"asdict", "astuple", "replace", "copy", "deepcopy", "format"})


def _exactly(*paths: Access) -> _Symbol:
    return _Symbol(frozenset(paths), True)


@functools.lru_cache(1024)
def accesses_in(code: CodeType) -> tuple[Access, ...]:
    """The paths of one code object, without those of the functions that it defines."""
    return _Reader(code).read()


class _Reader:
    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.stack: list[_Symbol] = []
        self.found: dict[Access, None] = {}
        self.assigned: dict[str, list[_Symbol]] = defaultdict(list)
        self.stores: dict[int, list[str]] = defaultdict(list)  # local variables, by offset
        self.decided: dict[str, set[Access]] = defaultdict(set)  # the conditions of those stores
        self.branches: list[tuple[_Symbol, int, int]] = []  # a condition, and the code it skips
        self.writes: set[int] = set()  # those among them that end a path
        self.exits: set[int] = set()  # the offsets within each `return None`
        self.failing: set[int] = set()
        self.jumps: list[tuple[int, int]] = []
        self.effects: list[int] = []  # the offsets of instructions that do more than print
        self.offset = self.line = 0
        self.protected = False

    def read(self) -> tuple[Access, ...]:
        bytecode: Any = dis.Bytecode(self.code)
        ops = list(bytecode)
        tried, self.failing = _tried(bytecode, ops), _failing(ops)
        joining: dict[int, list[_Symbol]] = {}
        reachable = True
        for op, following in zip(ops, [*ops[1:], ops[-1]]):
            if op.offset in joining:
                other = joining.pop(op.offset)
                self.stack = self._joined(other, self.stack) if reachable else other
            elif not reachable:
                self.stack = []
            self.offset, self.line = op.offset, op.positions.lineno or self.line
            self.protected = any(op.offset in span for span in tried)
            if op.argval is None and op.opname == "RETURN_CONST":
                self.exits.add(op.offset)
            elif op.argval is None and (op.opname, following.opname) == _RETURN_NONE:
                self.exits |= {op.offset, following.offset}
            self._run(op, following.opname)
            if op.opcode in dis.hasjrel:
                self.jumps.append((op.offset, op.argval))
                if op.argval > op.offset:
                    there = self._after_jump(op)
                    joining[op.argval] = self._joined(joining.get(op.argval, there), there)
            reachable = not op.opname.startswith(_ENDS)
        for condition, start, end in self.branches:
            self.offset = start
            for sink in self._controlled(condition, start, end):
                self._emit(condition, sink)
        for name in set(parameters_of(self.code)).intersection(self.code.co_cellvars):
            self._use(self._variable(name))  # An inner function may do anything with it.
        marked = [replace(a, resets=True) if self._resets(a) else a for a in self.found]
        return self._through_variables(marked)

    def _after_jump(self, op: dis.Instruction) -> list[_Symbol]:
        """The stack if the jump that was just passed over is taken."""
        taken, passed = (dis.stack_effect(op.opcode, op.arg, jump=jump) for jump in (True, False))
        return [*self.stack, _UNKNOWN][: max(len(self.stack) + taken - passed, 0)]

    def _controlled(self, condition: _Symbol, start: int, end: int) -> list[Sink | None]:
        """Where the condition of a jump flows: into all that the code it skips would do."""
        failing = {at for at in self.failing if start < at <= end}
        effects = {at for at in self.effects if start < at < end} - failing
        if end in self.exits:  # The compiler copies a function's end into its branches.
            effects -= self.exits
        if end in failing:
            return [_GUARDED]
        leaves = any(start < at < end and not start < to <= end for at, to in self.jumps)
        if end < start or leaves or not effects <= self.writes or len(effects) > _MOST_STEPS:
            return [USED]
        names = [name for at, names in self.stores.items() if start < at < end for name in names]
        for name in names:
            self.decided[name] |= self._as(condition).paths
        return [_GUARDED if failing or names else None, *[Sink(at, decides=True) for at in effects]]

    def _joined(self, other: list[_Symbol], own: list[_Symbol]) -> list[_Symbol]:
        if len(own) != len(other):  # Where the depth is in doubt, everything counts as used.
            self._use(*own, *other)
            return []
        return list(map(self._either, own, other))

    def _pop(self, count: int = 1) -> list[_Symbol]:
        """The top of the stack, which has no bottom, since a handler starts with an empty one."""
        self.stack[:0] = [_UNKNOWN] * (count - len(self.stack))
        top = self.stack[len(self.stack) - count :]
        del self.stack[len(self.stack) - count :]
        return top

    def _computed(self, *symbols: _Symbol) -> _Symbol:
        """What the present instruction makes of these."""
        return _Symbol(frozenset().union(*[self._as(symbol).paths for symbol in symbols]))

    def _by_value(self, *symbols: _Symbol) -> _Symbol:
        return self._computed(*[self._as(symbol, mode=Mode.VALUE) for symbol in symbols])

    def _either(self, a: _Symbol, b: _Symbol) -> _Symbol:
        return a if a is b else self._computed(a, b)

    def _emit(self, symbol: _Symbol, sink: Sink | None) -> None:
        if self.offset in self.failing and not self.protected:
            sink = None
        for path in self._as(symbol).paths:
            self.found[replace(path, sink=sink)] = None

    def _use(self, *symbols: _Symbol) -> None:
        for symbol in symbols:
            self._emit(symbol, USED)

    def _start(self, root: Root, name: str) -> _Symbol:
        return _exactly(Access(root, name, (), self.line, self.offset))

    def _step(self, base: _Symbol, by: By, key: Any) -> _Symbol:
        if not base.exact:
            unknown = Access(Root.UNKNOWN, "", (Step(by, key),), self.line, self.offset)
            return _Symbol(base.paths | {unknown}, not base.paths)
        paths = [path.then(by, key) for path in base.paths]
        return _exactly(*[replace(path, probes=self.protected) for path in paths])

    def _as(self, symbol: _Symbol, **changes: Any) -> _Symbol:
        """Something computed from a symbol, of which only a part is looked at."""
        if not symbol.exact:
            return symbol
        paths = [replace(path, consumer=self.offset, **changes) for path in symbol.paths]
        return _Symbol(frozenset(paths))

    def _write(self, target: _Symbol, *values: _Symbol) -> None:
        self.effects.append(self.offset)
        self._change(target)
        self._emit(self._computed(*values), Sink(self.offset))

    def _change(self, target: _Symbol) -> None:
        self.writes.add(self.offset)
        changed = self._as(target, mode=Mode.WRITE)
        self._emit(changed, None if target.exact else USED)

    def _variable(self, name: str) -> _Symbol:
        return self._start(Root.FREE if name in self.code.co_freevars else Root.LOCAL, name)

    def _assign(self, name: str) -> None:
        (value,) = self._pop()
        if name in self.code.co_freevars:
            return self._write(self._variable(name), value)
        self.assigned[name].append(value)
        self.stores[self.offset].append(name)
        if name in self.code.co_cellvars:
            self.effects.append(self.offset)
            self._use(value)

    def _run(self, op: dis.Instruction, following: str) -> None:
        name, value, stack = op.opname, op.argval, self.stack
        if name in _SKIPPED:
            return
        effect = dis.stack_effect(op.opcode, op.arg, jump=False)
        if "_FAST" in name and not name.startswith("DELETE"):
            verbs = [word for word in name.split("_") if word in ("LOAD", "STORE")]
            for verb, variable in zip(verbs, value if type(value) is tuple else [value]):
                if verb == "STORE":
                    self._assign(variable)
                elif variable in (*self.code.co_cellvars, *self.code.co_freevars):
                    stack.append(_UNKNOWN)  # the cell itself, for a closure
                else:
                    stack.append(self._variable(variable))
        elif name in ("LOAD_CONST", "LOAD_SMALL_INT"):
            stack.append(_Symbol(constant=value if type(value) in (str, int, NoneType) else ANY))
        elif name in ("LOAD_GLOBAL", "LOAD_NAME"):
            stack += [*[_NULL] * (effect - 1), self._start(Root.GLOBAL, value)]
        elif name in ("LOAD_DEREF", "LOAD_CLASSDEREF"):
            stack.append(self._variable(value))
        elif name in ("LOAD_CLOSURE", "PUSH_NULL"):
            stack.append(_NULL)
        elif name in ("LOAD_ATTR", "LOAD_METHOD"):
            found = self._step(self._pop()[0], By.ATTRIBUTE, value)
            stack += [*[_NULL] * effect, found]
        elif name == "LOAD_SUPER_ATTR":
            found = self._step(self._step(self._pop(3)[-1], By.SUPER, None), By.ATTRIBUTE, value)
            stack += [*[_NULL] * (effect + 2), found]
        elif name == "IMPORT_NAME":
            level, names = self._pop(2)
            module = value.partition(".")[0] if names.constant is None else value
            stack.append(self._start(Root.IMPORT, "." * level.constant + module))
        elif name == "IMPORT_FROM":
            (module,) = self._pop()
            stack += [module, self._step(module, By.ATTRIBUTE, value)]
        elif name == "BINARY_SUBSCR" or (name == "BINARY_OP" and op.argrepr == "[]"):
            stack.append(self._item(*self._pop(2)))
        elif name == "BINARY_OP" and op.argrepr.endswith("=") and "STORE_FAST" in following:
            self.effects.append(op.offset)
            self._use(*self._pop(2))  # It may change an array that others can see.
            stack.append(_UNKNOWN)
        elif name in ("IS_OP", "CONTAINS_OP"):
            left, right = self._pop(2)
            key = left.constant if type(left.constant) is str else ANY  # or it is a list's item
            mode = Mode.VALUE if name == "CONTAINS_OP" and key is ANY else Mode.IDENTITY
            if name == "CONTAINS_OP" and right.exact:
                right = self._step(right, By.ITEM, key)
            left, right = self._as(left, mode=mode), self._as(right, mode=mode, probes=True)
            stack.append(self._computed(left, right))
        elif name in ("CALL", "CALL_KW"):
            assert op.arg is not None
            self._pop(name == "CALL_KW")
            callee, *arguments = [s for s in self._pop(op.arg + 2) if s is not _NULL] or [_UNKNOWN]
            stack.append(self._call(callee, arguments, following == "POP_TOP"))
        elif name == "CALL_FUNCTION_EX":
            callee, *arguments = [s for s in self._pop(1 - effect) if s is not _NULL] or [_UNKNOWN]
            arguments = [self._computed(argument) for argument in arguments]
            stack.append(self._call(callee, arguments, following == "POP_TOP", starred=True))
        elif name.startswith(("STORE_", "DELETE_")):
            self._store(name.partition("_")[2], value, name.startswith("STORE_"), -effect)
        else:
            self._run_plain(op, effect)

    def _run_plain(self, op: dis.Instruction, effect: int) -> None:
        """An instruction that starts and ends no path."""
        name, stack = op.opname, self.stack
        if name == "POP_TOP":
            self._emit(self._as(*self._pop(), mode=Mode.IDENTITY), None)
        elif name in ("COPY", "SWAP"):
            top = self._pop(op.argval)
            stack += [*top, top[0]] if name == "COPY" else [top[-1], *top[1:-1], top[0]]
        elif name.startswith("POP_JUMP"):
            (condition,) = self._pop()
            if name.endswith("NONE"):
                condition = self._as(condition, mode=Mode.IDENTITY)
            self.branches.append((condition, op.offset, op.argval))
        elif "OR_POP" in name:
            self._use(*self._pop())
        elif name.startswith(_BY_VALUE) or (name, op.argrepr) == ("BINARY_OP", "%"):
            stack.append(self._by_value(*self._pop(1 - effect)))
        elif name.startswith(_PURE) or (name in _EXTEND and op.arg == 1) or _makes_tuple(op):
            stack.append(self._computed(*self._pop(1 - effect)))
        elif name == "RETURN_VALUE" and not self.code.co_flags & _RESUMABLE:
            self.effects.append(op.offset)
            self._emit(self._pop()[0], Sink(returned=True))
        elif name in ("LOAD_ASSERTION_ERROR", "LOAD_COMMON_CONSTANT", "LOAD_BUILD_CLASS"):
            stack.append(_UNKNOWN)
        else:
            if name == "MATCH_CLASS" and len(stack) >= 3:
                self._use(self._step(stack[-3], By.ATTRIBUTE, ANY))
            self.effects.append(op.offset)
            self._use(*self._pop(max(1 - effect, 1)))
            stack += [_UNKNOWN] * max(1 + effect, 1)

    def _item(self, base: _Symbol, key: _Symbol) -> _Symbol:
        self._use(key)
        return self._step(base, By.ITEM, key.constant)

    def _store(self, kind: str, name: Any, stores: bool, count: int) -> None:
        if kind in ("DEREF", "FAST"):
            self.stack += [_UNKNOWN] * (not stores)
            return self._assign(name)
        operands = self._pop(count)
        values, place = operands[:stores], operands[stores:]
        if kind == "GLOBAL":
            self._write(self._start(Root.GLOBAL, name), *values)
        elif kind == "ATTR":
            self._write(self._step(place[0], By.ATTRIBUTE, name), *values)
        elif kind in ("SUBSCR", "SLICE"):
            key = place[1].constant if kind == "SUBSCR" else ANY
            self._write(self._step(place[0], By.ITEM, key), *values, *place[1:])
        else:
            self._write(_UNKNOWN, *operands)

    def _call(
        self, callee: _Symbol, arguments: list[_Symbol], dropped: bool, starred: bool = False
    ) -> _Symbol:
        path = next(iter(callee.paths)) if callee.exact else Access(Root.UNKNOWN, "")
        name = path.last_name()
        builtin = name if path.root is Root.GLOBAL and not path.steps else None
        if not starred and (known := self._builtin(builtin, arguments)) is not None:
            self._emit(self._as(callee, mode=Mode.IDENTITY), USED)
            return known
        called = self._step(callee, By.CALL, arguments[0].constant if arguments else NO_ARGUMENTS)
        if name in _READ_EVERY_ATTRIBUTE:
            arguments += [self._step(s, By.ATTRIBUTE, ANY) for s in arguments if s.exact]
        if name == "format" and path.root is Root.UNKNOWN:
            return self._computed(*arguments)
        if name == "get" and not dropped:
            return self._computed(called, *arguments)
        if name == "setdefault" and path.steps and arguments and not (dropped or starred):
            self._write(called)
            self._use(*arguments)
            owners = [replace(path, steps=path.steps[:-1], probes=True) for path in callee.paths]
            return _exactly(*[owner.then(By.ITEM, arguments[0].constant) for owner in owners])
        if builtin != "print" and not (dropped and name in LOGGERS):
            self.effects.append(self.offset)
        if dropped:
            self._change(called)
        else:
            self._use(called)
        sink = Sink(self.offset if dropped else None, self.offset, str(name))
        for argument in arguments:
            self._emit(argument, None if builtin == "print" else sink)
        return self._start(Root.RESULT, str(name))

    def _builtin(self, name: Any, arguments: list[_Symbol]) -> _Symbol | None:
        """The result of a built-in function that only takes a step, or only computes."""
        if name in ("getattr", "hasattr", "setattr") and len(arguments) > 1:
            owner, key, *rest = arguments
            self._use(key)
            found = self._step(owner, By.ATTRIBUTE, key.constant)
            if name == "setattr":
                self._write(found, *rest)
                return _UNKNOWN
            if name == "hasattr":
                return self._as(found, mode=Mode.IDENTITY, probes=True)
            return self._computed(self._as(found, probes=True), *rest) if rest else found
        if name in ("vars", "type") and len(arguments) == 1:
            special = "__dict__" if name == "vars" else "__class__"
            return self._step(arguments[0], By.ATTRIBUTE, special)
        if name in ("isinstance", "id", "callable") and arguments:
            return self._computed(self._as(arguments[0], mode=Mode.IDENTITY), *arguments[1:])
        if name in ("str", "repr"):
            return self._by_value(*arguments)
        if name == "super" and (arguments or self.code.co_argcount):
            owner = arguments[-1] if arguments else self._variable(self.code.co_varnames[0])
            return self._step(owner, By.SUPER, None)
        if name == "globals":
            return self._start(Root.GLOBAL, "")
        if name == "len" and arguments:
            return self._as(arguments[0], mode=Mode.LENGTH)
        return self._computed(*arguments) if name in _PURE_CALLS else None

    def _resets(self, access: Access) -> bool:
        steps, offset = access.steps, access.consumer or 0
        assigns = not steps or (steps[-1].by is not By.CALL and steps[-1].key is not ANY)
        always = not any(start < offset < end for start, end in self.jumps)
        return access.mode is Mode.WRITE and always and (assigns or steps[-2:] == _CLEAR)

    def _through_variables(self, accesses: list[Access]) -> tuple[Access, ...]:
        """Continue each path from a local variable with what was assigned to that variable."""
        parameters, done, result = parameters_of(self.code), set(), []
        for access in accesses:  # which grows
            if access in done:
                continue
            done.add(access)
            sources = self.assigned.get(access.name, []) if access.root is Root.LOCAL else []
            if access.root is not Root.LOCAL or access.name in parameters:
                result.append(access)
            elif not sources:
                sources = [_UNKNOWN]
            for path in self.decided.get(access.name, ()) if access.root is Root.LOCAL else ():
                sink = access.sink and access.sink._replace(decides=True)
                accesses.append(replace(path, sink=USED if access.mode is Mode.WRITE else sink))
            is_alias = len(sources) <= 2 and len(access.steps) < _MOST_STEPS
            for source in sources:
                if source.exact and is_alias:
                    accesses += [path.joined(access) for path in source.paths]
                    continue
                for path in source.paths:
                    is_entered = path.root is Root.RESULT and access.steps
                    accesses.append(replace(path, sink=USED if is_entered else access.sink))
                if access.steps:
                    accesses.append(replace(access, root=Root.UNKNOWN, name=""))
        return tuple(result)


def _makes_tuple(op: dis.Instruction) -> bool:
    return (op.opname, op.argrepr) == ("CALL_INTRINSIC_1", "INTRINSIC_LIST_TO_TUPLE")


@functools.lru_cache(1024)
def _offsets(code: CodeType) -> list[int]:
    return [op.offset for op in dis.get_instructions(code)]


def offset_of(frame: FrameType) -> int:
    """The instruction that a frame is at. Its own count may lie in that one's inline cache."""
    offsets = _offsets(frame.f_code)
    return offsets[bisect.bisect(offsets, frame.f_lasti) - 1]


def parameters_of(code: CodeType) -> tuple[str, ...]:
    starred = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]


def _failing(ops: list[dis.Instruction]) -> set[int]:
    """The offsets from which the code can only go on to fail an `assert`, also one of pytest's."""
    lines = {
        op.positions and op.positions.lineno
        for op in ops
        if op.opname == "LOAD_ASSERTION_ERROR" or "AssertionError" in op.argrepr.split()
    }
    found: set[int] = set()
    for op, after in reversed(list(itertools.pairwise([*ops, ops[-1]]))) if lines else ():
        onward = [op.argval] * (op.opcode in dis.hasjrel)
        onward += [after.offset] * (not op.opname.startswith(_ENDS))
        raises = op.opname == "RAISE_VARARGS" and op.positions and op.positions.lineno in lines
        if raises or (onward and found.issuperset(onward)):
            found.add(op.offset)
    return found


def _tried(bytecode: Any, ops: list[dis.Instruction]) -> list[range]:
    """The offsets in the bodies of `try` statements that have an `except`."""
    names = {op.offset: (op.opname, after.opname) for op, after in itertools.pairwise(ops)}
    return [
        range(entry.start, entry.end)
        for entry in bytecode.exception_entries
        if names.get(entry.target, ("", ""))[0] == "PUSH_EXC_INFO"
        and names[entry.target][1] != "WITH_EXCEPT_START"
    ]
