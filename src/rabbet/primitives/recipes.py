"""A graph written out as Python that calls NumPy, to be run many times: a recipe.

It calls the references that applying the nodes eagerly would call, in the same order, and so gives
the same bits. What it leaves out depends only on types: type rules, constants, the tests by which a
reference comes to its one NumPy call, and broadcasts that NumPy makes itself.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NoReturn

import numpy as np

from rabbet.base import dtypes, upward
from rabbet.base.errors import TraceError
from rabbet.base.sizes import Shape, names_in
from rabbet.graph.builder import IGNORED, NUMPY_ERRORS, evaluate, run_reference, thread
from rabbet.graph.nodes import Graph, Node
from rabbet.graph.rewriting import rewrite
from rabbet.graph.subgraphs import behind
from rabbet.graph.values import Const, Var
from rabbet.primitives import shapes
from rabbet.primitives.composite import Composite, inline
from rabbet.primitives.pointwise import Elementwise, cast
from rabbet.primitives.reductions import SMALL, Reduction

KIND = "an eager call"  # of the trace that a recipe is made from
_MOST_CONSTANT_BYTES = 8 << 10  # thousands of recipes may be kept, each with its constants


def tracing() -> bool:
    """Whether an eager call is being traced. A weak input then stands for a Python number."""
    return thread.trace is not None and thread.trace.kind == KIND


def decline() -> NoReturn:
    """Give this kind of call no recipe, say because it does more than its graph shows."""
    raise TraceError("a recipe would not repeat this")


class Recipe:
    """`lines` of Python that leave an array in `result`, and the `scope` that they run in.

    `inputs` has an expression for each of the graph's: an array, or for a weak one a Python number.
    The lines expect `thread.quietly` as `quietly`, and find each named size by its expression in
    `sizes`. If they would need any other, this declines.
    """

    def __init__(self, graph: Graph, inputs: Sequence[str], sizes: Mapping[str, str]) -> None:
        graph = rewrite(graph, rules=lambda primitive: [inline] * isinstance(primitive, Composite))
        self.scope: dict[str, object] = {"array": np.array, "asarray": np.asarray}
        self.scope |= {"errors": NUMPY_ERRORS, "IGNORED": IGNORED}
        self._sizes, self._constants = sizes, _folded(graph)
        self._names = dict(zip(graph.inputs, inputs))
        self._numbers = {var: self._names.pop(var) for var in graph.inputs if var.type.weak}
        self._read: dict[Var, None] = {}
        self._runs_python = False  # under `quietly`, a signal's handler could not call us
        self._users, (self._output,) = graph.users, graph.outputs
        self.result = self._use(self._output)
        if self._output in self._constants:
            self.result += ".copy()"
        lines: list[str] = []
        for node in reversed(graph.nodes):
            # Where sizes are named, it is NumPy that refuses those which do not fit.
            checks = node.checks and not node.params.get("of_sizes")
            if checks and not names_in(node.inputs[0].shape) <= sizes.keys():
                decline()  # It would check an operand that NumPy has yet to broadcast.
            wanted = checks or not self._read.keys().isdisjoint(node.outputs)
            if wanted and node.outputs[0] not in self._constants:
                lines[:0] = self._statements(node)
        text = "\n".join(lines)
        if self._runs_python or text.count("quietly(") > 1:
            body = re.sub(r"quietly\((\w+), ", r"\1(", text).splitlines()
            lines = ["token = errors.set(IGNORED)", "try:", *[f" {line}" for line in body]]
            lines.append("finally: errors.reset(token)")
        self.lines = lines

    def _kept(self, thing: object) -> str:
        """A name for something. With shapes and dtypes out of the text, recipes share code."""
        self.scope[name := f"c{len(self.scope)}"] = thing
        return name

    def _use(self, var: Var) -> str:
        if var in self._constants:
            data = self._constants[var].data
            if data.nbytes > _MOST_CONSTANT_BYTES and all(data.strides):
                decline()
            return self._kept(data)
        if var in self._numbers:
            return f"array({self._numbers[var]}, {self._kept(var.dtype)})"
        self._read[var] = None
        return self._names.setdefault(var, f"v{len(self._names)}")

    def _shape(self, shape: Shape) -> str:
        if not (names := names_in(shape)):
            return self._kept(shape)
        if not names <= self._sizes.keys():
            decline()
        return re.sub(r"n\d+", lambda name: self._sizes[name[0]], repr(shape))

    def _statements(self, node: Node) -> list[str]:
        """They are written last to first, so an operand that is new here is dead afterwards."""
        targets = ", ".join(map(self._use, node.outputs))
        known = len(self._read)
        expression = self._expression(node)
        types = node.primitive.infer(*[var.type for var in node.inputs], **node.params)
        if node.primitive.heavy or type(types) is list:
            line = f"[{targets}] = map(asarray, {expression})"
        elif node.outputs[0].shape or "out=..." in expression:
            line = f"{targets} = {expression}"
        else:
            line = f"{targets} = asarray({expression})"  # NumPy gives a scalar for no axes.
        return [line, *[f"del {self._names[var]}" for var in [*self._read][known:] if var.node]]

    def _expression(self, node: Node) -> str:
        primitive, params, (result, *_) = node.primitive, node.params, node.outputs
        if primitive is shapes.size_value:
            return f"array({self._size(node)})"
        if primitive is cast and (number := self._number(node.inputs[0])) is not None:
            if result.dtype == dtypes.bfloat16:
                return self._python(dtypes.convert, f"array({number}, float)", params)
            return f"quietly(array, {number}, {self._kept(result.dtype)})"
        operands = _unbroadcast(node)
        text = ", ".join(map(self._use, operands))
        if primitive.heavy:
            return f"{self._kept(partial(_executed, node))}({text})"
        if primitive is shapes.identity:
            return text
        if primitive is shapes.reshape:
            return text + self._reshaping(node)
        if primitive is shapes.transpose:
            return f"{text}.transpose({self._kept(params['axes'])})"
        if primitive is shapes.concat:
            return f"{self._kept(np.concatenate)}(({text},), {params['axis']})"
        if primitive is shapes.slice_ and not names_in(tuple(params.values())):
            return f"{text}[{self._kept(shapes.window(**params))}]"
        if primitive is shapes.broadcast:
            return f"{self._kept(primitive.reference)}({text}, {self._shape(result.shape)})"
        if names_in(tuple(params.values())):
            decline()
        out = "" if result.shape else ", out=..."
        if isinstance(primitive, Reduction) and result.dtype not in dtypes.HALF:
            settings = f"{self._kept(params['axes'])}, {self._kept(result.dtype)}{out}"
            plain = f"quietly({self._kept(primitive.ufunc.reduce)}, {text}, {settings})"
            if not primitive.may_widen(result.dtype):
                return plain
            other = f"{self._kept(partial(_referenced, node))}({text})"
            return f"{plain} if {text}.size <= {SMALL} else {other}"
        function = primitive.reference
        if isinstance(primitive, Elementwise) and primitive.is_plain(operands[-1].dtype):
            function = primitive.function
        if isinstance(function, np.ufunc):
            return f"quietly({self._kept(function)}, {text}{out})"
        return self._python(function, text, params)

    def _python(
        self, function: Callable[..., object], text: str, params: Mapping[str, object]
    ) -> str:
        self._runs_python |= function not in (np.where, shapes.copy.reference)  # which never warn
        keywords = [f"{name}={self._kept(param)}" for name, param in params.items()]
        return f"{self._kept(function)}({', '.join(filter(None, [text, *keywords]))})"

    def _reshaping(self, node: Node) -> str:
        before, after = node.inputs[0].shape, node.outputs[0].shape
        named = [size for size in after if not isinstance(size, int)]
        if len(named) == 1:
            return f".reshape({self._kept(tuple(-1 if n in named else n for n in after))})"
        # An index gives a new axis another stride, by which BLAS may choose another order of sums.
        joined = all(user.primitive is shapes.concat for user in self._users[node.outputs[0]])
        if named and joined and tuple(named) == before and node.outputs[0] is not self._output:
            return f"[{self._kept(tuple(None if n == 1 else slice(None) for n in after))}]"
        return f".reshape({self._shape(after)})"

    def _size(self, node: Node) -> str:
        return self._shape((node.params["size"],)).removeprefix("(").removesuffix(",)")

    def _number(self, var: Var) -> str | None:
        """The Python number that a value stands for, which is rounded once, to its final dtype."""
        counts = var.node and var.node.primitive is shapes.size_value and var not in self._constants
        return self._size(var.node) if var.node and counts else self._numbers.get(var)


def _folded(graph: Graph) -> dict[Var, Const]:
    """The values that need no input and little memory."""
    constants: dict[Var, Const] = {}
    for node in graph.nodes:
        fixed = not names_in(tuple(node.params.values()))
        if fixed and all(var in constants for var in node.inputs):
            free = node.primitive in (shapes.constant, shapes.broadcast)
            if free or all(var.type.nbytes <= _MOST_CONSTANT_BYTES for var in node.outputs):
                operands = [constants[var] for var in node.inputs]
                constants.update(zip(node.outputs, evaluate(node.primitive, operands, node.params)))
    return constants


def _unbroadcast(node: Node) -> tuple[Var, ...]:
    """A node's operands, from before the broadcasts and copies that a ufunc has no need of."""
    function = node.primitive.function if isinstance(node.primitive, Elementwise) else None
    if not isinstance(function, np.ufunc) and function is not np.where:
        return node.inputs
    operands = [behind(var, (shapes.broadcast, shapes.copy)) for var in node.inputs]
    shape = shapes.common_shape(node.primitive.name, *[var.shape for var in operands])
    return tuple(operands) if shape == node.outputs[0].shape else node.inputs


def _referenced(node: Node, *arrays: np.ndarray) -> np.ndarray:
    return run_reference(node.primitive, arrays, node.params, [node.outputs[0].type])[0]


def _executed(node: Node, *arrays: np.ndarray) -> Sequence[np.ndarray]:
    return upward.executor.execute(node.primitive, list(map(Const, arrays)), node.params)
