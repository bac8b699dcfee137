"""Applying primitives: at once, or into the graph that this thread is building.

A `Trace` turns every primitive into a node. A tape (see `transforms/`) only watches: it is told
of each primitive that is applied at its own level, be that eager or a trace.
"""

import contextlib
import contextvars
import functools
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, cast

import numpy as np

from rabbet.base import upward
from rabbet.base.dtypes import DType
from rabbet.base.errors import RabbetError, RabbetWarning, TraceError
from rabbet.base.memory import too_large
from rabbet.graph import nodes
from rabbet.graph.values import Const, Literal, Type, Value, Var, on_host

if TYPE_CHECKING:
    from rabbet.graph.nodes import Node, Primitive

MOST_NODES = 1_000_000  # of one graph, so that an endless Python loop ends before memory does
# Rabbet's files, and that of the wrapper round a function with a context manager for a decorator.
NOT_THE_USERS = os.path.dirname(os.path.dirname(__file__)) + os.sep, contextlib.__file__
_ON_HOST = frozenset({np.ndarray})
_warned_lines: dict[Any, Any] = {}


class Source(NamedTuple):
    """The user's line behind a node; `backward` where the node is part of that line's gradient."""

    file: str
    line: int
    backward: bool = False

    def __str__(self) -> str:
        return f"{'the gradient of ' * self.backward}{self.file}:{self.line}"


class Binding(NamedTuple):
    """An assignment to an attribute of a Stateful object."""

    owner: Any
    name: str
    value: Any


class Tape(Protocol):
    def record(
        self,
        primitive: "Primitive",
        inputs: tuple[Value, ...],
        params: dict[str, Any],
        outputs: tuple[Value, ...],
    ) -> None: ...


def _quiet_context() -> contextvars.Context:
    with np.errstate(all="ignore"):
        return contextvars.copy_context()


# The context variable that np.errstate sets, and its value. Setting it directly costs far less.
((NUMPY_ERRORS, IGNORED),) = contextvars.Context().run(_quiet_context).items()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.trace: Trace | None = None
        self.tapes: tuple[Tape, ...] = ()
        self.source: Source | None = None  # stands in for the caller's line while it is set
        self.quietly = _quiet_context().run  # for a call that does not come back into Rabbet
        # `quietly` where there is no trace and no tape, and else None: one read in place of three.
        self.unwatched = cast("Callable[..., Any] | None", self.quietly)


thread = _Thread()
open_devices: list[str] = []  # until it has one, nothing keeps track of `Const.resident`


def user_line() -> Source | None:
    """The innermost caller outside Rabbet."""
    if thread.source is not None:
        return thread.source
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code.co_filename.startswith(NOT_THE_USERS):
        frame = frame.f_back
    return None if frame is None else Source(frame.f_code.co_filename, frame.f_lineno)


def warn(message: str) -> None:
    """Warn at the user's line."""
    file, line, _ = user_line() or ("<unknown>", 0, False)
    warnings.warn_explicit(message, RabbetWarning, file, line, registry=_warned_lines)


@contextmanager
def level(trace: "Trace | None", tapes: tuple[Tape, ...] = ()) -> Iterator[None]:
    """Send primitives to a trace, or with None run them at once, under just these tapes."""
    before = thread.trace, thread.tapes, thread.unwatched
    unwatched = thread.quietly if trace is None and not tapes else None
    thread.trace, thread.tapes, thread.unwatched = trace, tapes, unwatched
    try:
        yield
    finally:
        thread.trace, thread.tapes, thread.unwatched = before


def bind(
    primitive: "Primitive", inputs: tuple[Value, ...], params: dict[str, Any]
) -> tuple[Value, ...]:
    """Apply a primitive at this thread's level."""
    trace = thread.trace
    outputs: tuple[Value, ...]
    if trace is None:
        outputs = evaluate(primitive, inputs, params)
    else:
        outputs = trace.record(primitive, inputs, params)
    for tape in thread.tapes:
        tape.record(primitive, inputs, params, outputs)
    return outputs


def evaluate(
    primitive: "Primitive", inputs: Sequence[Any], params: dict[str, Any]
) -> tuple[Const, ...]:
    """Apply a primitive to data, now."""
    try:
        arrays = [value.data for value in inputs]
    except AttributeError:
        raise leaked(next(value for value in inputs if not isinstance(value, Const))) from None
    types = primitive.types(inputs, params)
    if primitive.heavy or not _ON_HOST.issuperset(map(type, arrays)):
        results = upward.executor.execute(primitive, inputs, params)
    else:
        results = run_reference(primitive, arrays, params, types)
    if len(types) == 1:
        outputs: tuple[Const, ...] = (Const(results[0], types[0].weak),)
    else:
        outputs = tuple([Const(data, type.weak) for data, type in zip(results, types)])
    if open_devices and any(map(stays_put, inputs)):
        for value in outputs:
            value.resident = True
    return outputs


def stays_put(value: Const) -> bool:
    """Whether it is an error to use this value with one on another device."""
    return hasattr(value, "resident") and value.type.size != 1


def run_reference(
    primitive: "Primitive", arrays: Sequence[np.ndarray], params: dict[str, Any], types: list[Type]
) -> list[np.ndarray]:
    """A primitive's reference, with no floating-point warnings."""
    token = NUMPY_ERRORS.set(IGNORED)
    try:
        results = primitive.reference(*arrays, **params)
    except MemoryError as error:
        if isinstance(error, RabbetError):
            raise
        largest: Any = max(types, key=lambda type: type.nbytes)
        raise too_large(largest.shape, largest.dtype) from None
    finally:
        NUMPY_ERRORS.reset(token)
    return list(map(np.asarray, results)) if type(results) is list else [np.asarray(results)]


def leaked(value: Any) -> TraceError:
    made = f" (made at {value.node.source})" if value.node and value.node.source else ""
    return TraceError(
        f"this {value.type} array{made} was traced inside jit, vmap, a loop or a branch, and has "
        "no value outside it. Return it from the function, or assign it to an array that "
        "already exists, as in `total[...] = value`."
    )


@functools.lru_cache(64)  # A model's layers repeat a few numbers.
def _scalar_literal(dtype: DType, bits: bytes) -> Literal:
    return Literal(np.frombuffer(bits, dtype).reshape(()))


class Trace:
    """A graph being built.

    What its body takes from outside becomes further inputs: `captures` maps each such thing, an
    array's handle or an enclosing trace's Var, to its input. The body's writes to those handles
    gather in `writes` and change nothing else, so a trace that raises leaves no mark. Its
    assignments to attributes gather likewise in `bindings`, by the owner's id and the name.
    """

    def __init__(self, kind: str) -> None:
        self.kind = kind  # "jit", "scan", "vmap" and so on, for messages
        self.parent = thread.trace
        self.device: str = self.parent.device if self.parent else "cpu"
        self.nodes: list[Node] = []
        self.captures: dict[int, tuple[Any, Var]] = {}
        self.writes: dict[int, tuple[Any, Var]] = {}
        self.outside: dict[Var, Value] = {}  # what each capture held when it was first read
        self.assumed: set[Var] = set()  # captures whose value Python has looked at
        self.immediate = False  # it runs once, at once, so Python may look at captured data
        self.made: set[int] = set()  # ids of the Stateful objects made in it, which it may change
        self.bindings: dict[tuple[int, str], Binding] = {}
        self.looked_up: set[tuple[int, str]] = set()  # attributes that it read from outside
        self.stand_in: Callable[[Any, str], Any] | None = None  # may replace such an attribute
        self.views: list[tuple[type, dict[str, Any], dict[str, Any]]] = []  # `vars`, and as given
        # By id, arrays that are one with another at some calls, and the assignment behind that.
        self.maybe_aliased: dict[int, tuple[Callable[[], object], str]] = (
            self.parent.maybe_aliased if self.parent else {}
        )
        self.rewrite: Callable[..., tuple[Var, ...] | None] | None = None  # may replace a node

    def input(self, type: Type) -> Var:
        return Var(type, None, self)

    def capture(self, thing: Any, value: Value) -> Var:
        """The input that stands for `thing`, which holds `value` outside."""
        if id(thing) not in self.captures:
            var = self.input(value.type)
            self.captures[id(thing)] = (thing, var)
            self.outside[var] = value
        return self.captures[id(thing)][1]

    def lift(self, value: Value) -> Var:
        """`value` as a Var of this trace. Data becomes a constant."""
        if isinstance(value, Const):
            return self._constant(on_host(value.data), value.weak)
        assert isinstance(value, Var)
        if value.trace is self:
            return value
        if self.parent is None:
            raise leaked(value)
        self.parent.lift(value)
        return self.capture(value, value)

    def _constant(self, data: np.ndarray, weak: bool) -> Var:
        value = Literal(data) if data.ndim else _scalar_literal(data.dtype, data.tobytes())
        return self.record(nodes.constant, (), {"value": value, "weak": weak})[0]

    def lifted(self, values: Sequence[Value]) -> tuple[Var, ...]:
        return tuple([x if type(x) is Var and x.trace is self else self.lift(x) for x in values])

    def record(
        self, primitive: "Primitive", inputs: tuple[Value, ...], params: dict[str, Any]
    ) -> tuple[Var, ...]:
        operands = self.lifted(inputs)
        if self.rewrite and (replaced := self.rewrite(primitive, operands, params)) is not None:
            return replaced
        return self.append(primitive.node(operands, params, user_line()))

    def append(self, node: "Node") -> tuple[Var, ...]:
        if len(self.nodes) == MOST_NODES:
            raise TraceError(
                f"the graph has grown past {MOST_NODES:,} operations. Tracing repeats the body of "
                "a Python loop for every step: write the loop with rb.scan or rb.while_loop."
            )
        self.nodes.append(node)
        for var in node.outputs:
            var.trace = self
        return node.outputs
