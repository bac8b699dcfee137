"""Calling a captured graph with tensors, as one node of PyTorch's autograd."""

import time
from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from rabbet.base.sizes import substitute
from rabbet.graph.interpreter import build, replay
from rabbet.graph.nodes import Graph
from rabbet.graph.values import Value
from rabbet.interop.pytorch import threads
from rabbet.interop.pytorch.capture import Capture, Output
from rabbet.interop.pytorch.crossing import Order, Span
from rabbet.interop.pytorch.tensors import from_numpy, to_numpy
from rabbet.jit.programs import Shared, compiled
from rabbet.jit.splitting import Split
from rabbet.primitives.control import strong_types
from rabbet.primitives.tape import pullback

Sizes = dict[str, int]


class Program:
    """A graph that is compiled when it is first run."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._shared: Shared | None = None
        self._seconds = 0.0  # that its last run took

    def __call__(self, arrays: Sequence[np.ndarray], sizes: Sizes) -> list[np.ndarray]:
        if self._shared is None:
            self._shared = compiled(self._graph, {}, "cpu", "a graph of torch.compile")
        program = self._shared.program
        if self._seconds > threads.WORTH_PAUSING:
            threads.pause_pytorchs()
        start = time.perf_counter()
        results = program.run(tuple(arrays), tuple([sizes[name] for name in program.size_names]))
        self._seconds = time.perf_counter() - start
        return results


class Function:
    """A graph as a differentiable function of tensors, which are in the order of its axes."""

    def __init__(self, graph: Graph, needs: Sequence[bool], seeded: Sequence[bool]) -> None:
        self.graph, self.needs, self.seeded = graph, list(needs), list(seeded)
        self.split = Split(graph, needs, seeded, True) if any(needs) and any(seeded) else None
        self.forward = Program(self.split.forward if self.split else graph)
        self._backwards: dict[tuple[bool, ...], tuple[Program, list[bool]]] = {}
        self._derivatives: dict[tuple[bool, ...], tuple[Function, list[bool]]] = {}

    def __call__(self, tensors: Sequence[Tensor], sizes: Sizes) -> Sequence[Tensor]:
        if self.split is None:
            return list(map(from_numpy, self.forward(list(map(_dense, tensors)), sizes)))
        with torch.enable_grad():  # The graph may turn it on itself.
            return _Node.apply(self, sizes, *tensors)

    def backward(self, given: tuple[bool, ...]) -> tuple[Program, list[bool]]:
        assert self.split is not None
        if given not in self._backwards:
            graph, reached = self.split.backward(tuple(compress(given, self.seeded)))
            self._backwards[given] = Program(graph), reached
        return self._backwards[given]

    def derivative(self, given: tuple[bool, ...]) -> tuple["Function", list[bool]]:
        """For `create_graph`: the gradients as a function of (*inputs, *given cotangents)."""
        graph, count, reached = self.graph, len(self.needs), list[bool]()

        def gradients(*values: Value) -> list[Value]:
            seeds = iter(values[count:])
            _, pull = pullback(lambda *xs: replay(graph, xs), values[:count], self.needs)
            found = pull([next(seeds) if has else None for has in given])
            reached.extend(g is not None for g in found)
            return [g for g in found if g is not None]

        if given not in self._derivatives:
            types = strong_types([*graph.inputs, *compress(graph.outputs, given)])
            whole = build(gradients, types)
            function = Function(whole, self.needs + [True] * sum(given), [True] * sum(reached))
            self._derivatives[given] = function, reached
        return self._derivatives[given]


class _Node(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, function: Function, sizes: Sizes, *inputs: Tensor) -> tuple[Tensor, ...]:
        assert function.split is not None
        made = list(map(from_numpy, function.forward(list(map(_dense, inputs)), sizes)))
        outputs, residuals = made[: len(function.seeded)], made[len(function.seeded) :]
        ctx.function, ctx.sizes = function, sizes
        ctx.save_for_backward(*compress(inputs, function.split.read), *residuals)
        # Only a second derivative needs every input, and only then must none have been changed.
        ctx.inputs = [(x, None if x.is_inference() else x._version) for x in inputs]
        ctx.mark_non_differentiable(*(y for y, has in zip(outputs, function.seeded) if not has))
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        function = ctx.function
        given = tuple([g is not None and has for g, has in zip(cotangents, function.seeded)])
        seeds = list(compress(cotangents, given))
        if torch.is_grad_enabled():
            if any(version not in (None, x._version) for x, version in ctx.inputs):
                raise RuntimeError(
                    "create_graph=True needs the inputs of a compiled graph, and one of them has "
                    "been modified by an inplace operation"
                )
            derivative, reached = function.derivative(given)
            gradients = iter(derivative([*(x for x, _ in ctx.inputs), *seeds], ctx.sizes))
        else:
            program, reached = function.backward(given)
            arrays = list(map(_dense, (*ctx.saved_tensors, *seeds)))
            gradients = map(from_numpy, program(arrays, ctx.sizes))
        found = [next(gradients) if has else None for has in reached]
        for at, indices in zip(function.split.by_rows, gradients):  # A derivative gives none.
            if (rows := found[at]) is not None:
                shape = ctx.inputs[at][0].shape
                found[at] = torch.sparse_coo_tensor(
                    indices[None], rows, shape, check_invariants=False
                )
        return None, None, *found


def _dense(tensor: Tensor) -> np.ndarray:
    data = to_numpy(tensor)
    return data if data.flags.c_contiguous and data.flags.aligned else data.copy()


class Call:
    """What `torch.compile` calls in place of its graph."""

    def __init__(self, capture: Capture, eager: Any) -> None:
        self._capture, self._eager = capture, eager
        needs = [*(each.needs for each in capture.inputs), False]
        seeded = [each.differentiable for each in capture.results]
        self._function = Function(capture.graph, needs, seeded)

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        capture, function = self._capture, self._function
        may_have_tangents = forward_ad._current_level >= 0
        if may_have_tangents or (capture.written and self._writes_to_shared_memory(arguments)):
            return self._eager(*arguments)
        sizes = {
            name: getattr(arguments[place], kind)(axis) if kind else arguments[place]
            for name, (place, kind, axis) in capture.sizes.items()
        }
        seed = torch.randint(2**63 - 1, (), device="cpu") if capture.draws else _NO_SEED
        with torch.set_grad_enabled(function.split is not None):
            # The backward pass may need what an input held before it was written.
            keep = capture.written if function.split else ()
            inputs = [
                _stored(layout, arguments[place], place in keep)
                for place, layout, _ in capture.inputs
            ]
            stored = function([*inputs, seed.view(torch.uint64)], sizes)
            results = [each.layout.restored_tensor(y) for each, y in zip(capture.results, stored)]
            for place, result in capture.written.items():
                with torch.set_grad_enabled(capture.results[result].differentiable):
                    arguments[place].copy_(results[result])
        with torch.set_grad_enabled(capture.views_recorded):
            outputs = [_output(each, arguments, results, sizes) for each in capture.outputs]
        torch.set_grad_enabled(capture.grad_enabled)
        return outputs

    def _writes_to_shared_memory(self, arguments: Sequence[Any]) -> bool:
        """The graph takes each input for memory of its own."""
        starts = [
            arguments[each.place].untyped_storage().data_ptr() for each in self._capture.inputs
        ]
        written = [arguments[place].untyped_storage().data_ptr() for place in self._capture.written]
        return len(set(starts)) < len(starts) and any(starts.count(x) > 1 for x in written if x)


def _stored(layout: Order | Span, tensor: Tensor, copy: bool) -> Tensor:
    stored = layout.stored_tensor(tensor)
    return stored.clone() if copy else stored


_NO_SEED = torch.zeros((), dtype=torch.int64, device="cpu")


def _output(output: Output, arguments: Sequence[Any], results: list[Tensor], sizes: Sizes) -> Any:
    if output.result is not None:
        tensor = results[output.result]
    elif output.argument is not None:
        tensor = arguments[output.argument]
    else:
        return substitute(output.number, sizes)
    if output.detached and tensor.requires_grad:
        tensor = tensor.detach()
    if output.view is None:
        return tensor
    shape, strides, offset = substitute(output.view, sizes)
    return tensor.as_strided(shape, strides, tensor.storage_offset() + offset)
