"""A graph from `torch.compile` as a Rabbet graph, with all that a call needs to know about it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_scalar, optimization_hint

from rabbet.arrays import random
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.arrays.handle import write
from rabbet.arrays.tracing import trace
from rabbet.base import dtypes
from rabbet.base.sizes import Shape
from rabbet.graph.builder import level
from rabbet.graph.nodes import Graph
from rabbet.graph.values import Type, Value
from rabbet.interop.pytorch.aliases import Alias
from rabbet.interop.pytorch.crossing import Order, Span, borrowing, is_dense, may_repeat
from rabbet.interop.pytorch.errors import Unsupported
from rabbet.interop.pytorch.fx_graphs import run_graph
from rabbet.interop.pytorch.higher_order import running
from rabbet.interop.pytorch.symbols import SYMBOLIC, as_dim
from rabbet.interop.pytorch.tensors import PLAIN_CLASSES, check_plain, dtype_of
from rabbet.interop.pytorch.translation import Translation
from rabbet.primitives.shapes import identity


class Input(NamedTuple):
    place: int  # among the call's arguments
    layout: Order | Span
    needs: bool  # a gradient


class Result(NamedTuple):
    layout: Order
    differentiable: bool


class Output(NamedTuple):
    """A thing that the call returns: a result, an argument, a view of one, or a number."""

    result: int | None = None
    argument: int | None = None
    view: tuple[Shape, Shape, Any] | None = None  # sizes, strides and a further offset
    detached: bool = False
    number: Any = None


class Capture:
    """`graph` goes from (*inputs, a seed) to the results."""

    def __init__(self, module: Any, arguments: Sequence[Any], symbolic: bool) -> None:
        examples = _examples(module)
        if not symbolic:
            for number in (x for example in examples for x in _numbers(example)):
                guard_scalar(number)
        numbers = [x for example in examples for x in _numbers(example)]
        self.fell_back: dict[str, str] = {}
        shape_env = numbers[0].node.shape_env if numbers else None
        self._translation = translation = Translation(shape_env, self.fell_back)
        # For each named size: an argument, and None for itself, or "size" or "stride" and an axis.
        self.sizes: dict[str, tuple[int, str | None, int]] = {}
        for place, example in enumerate(examples):
            self._find_sizes(place, example)
        self.inputs: list[Input] = []
        self.results: list[Result] = []
        self.outputs: list[Output] = []
        self.written: dict[int, int] = {}  # arguments, and the results that are their new values
        types = []
        for place, (real, example) in enumerate(zip(arguments, examples, strict=True)):
            if isinstance(real, Tensor):
                _check_input(real, example)
                layout, shape = borrowing(example, translation.symbols, not real.requires_grad)
                self.inputs.append(Input(place, layout, real.requires_grad))
                types.append(Type(dtype_of(real), tuple(map(as_dim, shape))))
            elif not isinstance(real, int | float | torch.SymInt):
                raise Unsupported(f"an input of the type {type(real).__name__}")

        def body(*values: Value) -> list[Value]:
            write(random.shared._state, values[-1])
            return self._run(module, examples, values[:-1])

        with level(None):
            traced = trace("torch.compile", body, [*types, Type(dtypes.uint64, ())])
        graph = traced.graph.pruned(traced.graph.outputs[: len(self.results)])
        self.graph = Graph(graph.inputs[: len(types) + 1], graph.nodes, graph.outputs)
        self.draws = bool(graph.users[graph.inputs[len(types)]])
        del self._translation

    def _find_sizes(self, place: int, example: Any) -> None:
        found: list[tuple[Any, str | None, int]] = [(example, None, 0)]
        if (
            isinstance(example, Tensor)
            and example.layout == torch.strided
            and not example.is_nested
        ):
            found = [(size, "size", axis) for axis, size in enumerate(example.shape)]
            found += [(size, "stride", axis) for axis, size in enumerate(example.stride())]
        for size, kind, axis in found:
            if isinstance(size, torch.SymInt) and (
                name := self._translation.symbols.add_size(size)
            ):
                self.sizes.setdefault(name, (place, kind, axis))

    def _run(self, module: Any, examples: list[Any], values: Sequence[Value]) -> list[Value]:
        translation, arguments = self._translation, list(examples)
        places: dict[Alias, int] = {}
        for (place, layout, needs), value in zip(self.inputs, values):
            example, alias = examples[place], Alias(layout.restored(wrap(value)), needs)
            places[alias] = place
            arguments[place] = fake = translation.tensor(alias, example.shape, example.stride())
            fake._is_input = True
            if isinstance(number := example.item_memo, SYMBOLIC):
                fake._number = number
                if number.node.expr.is_Symbol:
                    translation.symbols[str(number.node.expr)] = wrap(identity(value, weak=True))
        recorded = torch.is_grad_enabled()
        with torch.set_grad_enabled(recorded), running(translation):
            returned = run_graph(module, arguments)
            self.grad_enabled = torch.is_grad_enabled()  # as the graph leaves it
        results: list[Value] = []

        def result(alias: Alias, tensor: Tensor, differentiable: bool) -> int:
            self.results.append(Result(Order.of(tensor), differentiable))
            results.append(as_value(self.results[-1].layout.stored(alias.read())))
            return len(results) - 1

        for alias, place in places.items():
            if alias.writes:
                self.written[place] = result(alias, arguments[place], alias.recorded_write)
        tensors = [x for x in returned if isinstance(x, Tensor)]
        for tensor in tensors:
            check_plain(tensor)
        sharing: dict[Alias, set[Alias]] = {}
        for alias in map(translation.alias, tensors):
            sharing.setdefault(alias.root, set()).add(alias)
        made: dict[Alias, int] = {}
        self.views_recorded = any(translation.alias(x).differentiable for x in tensors)
        (output_node,) = module.graph.find_nodes(op="output")
        for node, tensor in zip(output_node.args[0], returned, strict=True):
            if not isinstance(tensor, Tensor):
                self.outputs.append(Output(number=self._number(tensor)))
                continue
            alias = translation.alias(tensor)
            wanted = node.meta["example_value"].requires_grad
            root = alias.root
            if wanted and not root.differentiable:
                raise Unsupported("a tensor that is made to require a gradient inside the graph")
            if root not in places and sharing[root] == {alias} and not may_repeat(tensor):
                root = alias  # nothing else can see the memory
            view = None if alias is root else self._view(tensor)
            detached = not (wanted and alias.differentiable)
            if root in places:
                self.outputs.append(
                    Output(None, places[root], view, detached and alias is not root)
                )
                continue
            if root not in made:
                base = tensor if alias is root else root.form
                if alias is not root and not is_dense(base):
                    raise Unsupported("views of a tensor with gaps")
                made[root] = result(root, base, root.differentiable)
            self.outputs.append(Output(made[root], None, view, detached))
        return results

    def _view(self, tensor: Tensor) -> tuple[Shape, Shape, Any]:
        symbols = self._translation.symbols
        sizes, strides = (
            tuple(map(as_dim, symbols.shape(x))) for x in (tensor.shape, tensor.stride())
        )
        return sizes, strides, as_dim(symbols.number(tensor.storage_offset()))

    def _number(self, number: Any) -> Any:
        if isinstance(number, torch.SymInt):
            return as_dim(self._translation.symbols.number(number))
        if isinstance(number, SYMBOLIC):
            return guard_scalar(number)
        if not isinstance(number, int | float | None):
            raise Unsupported(f"a result of the type {type(number).__name__}")
        return number


def is_symbolic(module: Any) -> bool:
    return any(_numbers(example) for example in _examples(module))


def _examples(module: Any) -> list[Any]:
    return [node.meta["example_value"] for node in module.graph.find_nodes(op="placeholder")]


def _numbers(example: Any) -> list[Any]:
    """The symbolic numbers in an input."""
    numbers = [example]
    if isinstance(example, Tensor) and example.layout == torch.strided and not example.is_nested:
        numbers = [*example.shape, *example.stride(), getattr(example, "item_memo", None)]
    return [x for x in numbers if isinstance(x, SYMBOLIC)]


def _check_input(real: Tensor, example: Tensor) -> None:
    check_plain(real)
    if type(real) not in PLAIN_CLASSES or torch._C._functorch.is_functorch_wrapped_tensor(real):
        raise Unsupported(f"tensors of the class {type(real).__name__}, or under torch.func")
    if [*map(optimization_hint, example.shape)] != [*real.shape]:
        raise Unsupported("an input whose shape is changed in place")
