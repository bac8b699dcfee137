"""The NaN guard: finding the line that made a NaN which reached a program's results.

The program runs as usual, without overwriting its inputs. If a result holds a NaN, the graph is
interpreted again with each NaN labelled by the node that made it: element by element through
elementwise operations, and array by array through the others.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rabbet.backends.protocol import Program
from rabbet.base import dtypes, upward
from rabbet.base.errors import NanError
from rabbet.graph.builder import level, run_reference
from rabbet.graph.interpreter import build, replay, specialize
from rabbet.graph.nodes import Graph, Node, Primitive
from rabbet.graph.values import Type, on_host
from rabbet.primitives.pointwise import Elementwise, where

# Data, and where it holds a NaN made in this call, the maker's number; 0 elsewhere.
Labelled = tuple[np.ndarray, Any]
_EXCHANGES = ("all_reduce", "all_gather", "broadcast_ranks")


def guarded(program: Program, graph: Graph) -> Callable[..., list[Any]]:
    """`program.run`, raising in place of results that hold a NaN which the call made."""

    def run(inputs: tuple[Any, ...], sizes: tuple[int, ...]) -> list[Any]:
        results = program.run(inputs, sizes)
        check(graph, inputs[: len(graph.inputs)], results, dict(zip(program.size_names, sizes)))
        return results

    return run


def check(
    graph: Graph, inputs: Sequence[Any], results: Sequence[Any], sizes: dict[str, int]
) -> None:
    found = any(_nans(on_host(data)).any() for data in results if data.dtype in dtypes.INEXACT)
    if not _on_any_rank(graph, found):
        return
    arrays, search = [on_host(data) for data in inputs], _Search()
    with level(None):
        label = _first(search.run(specialize(graph, sizes), arrays))
    if label:
        node = search.makers[label - 1]
        raise NanError(
            f"{node.primitive} made a NaN at {node.source or 'an unknown line'}, and it reached a "
            "result or state. Nothing has been changed."
        )
    if found and not any(_nans(data).any() for data in arrays):
        raise NanError(
            "the compiled program made a NaN that the interpreter does not make, perhaps by "
            "overflowing in a reordered sum. Nothing has been changed. rb.config.debug = True "
            "names the kernel."
        )


def _on_any_rank(graph: Graph, found: bool) -> bool:
    """The search makes the graph's exchanges again, so all ranks search if one must."""
    if graph.ordered and any(node.primitive.name in _EXCHANGES for node in graph.walk()):
        return upward.primitives.on_any_rank(found)
    return found


def _nans(data: np.ndarray) -> Any:
    with np.errstate(all="ignore"):
        return data != data


def _first(values: Sequence[Labelled]) -> int:
    """The earliest maker of any NaN in these values, or 0."""
    labels = [np.asarray(label) for _, label in values]
    return min([int(label[label > 0].min()) for label in labels if label.any()], default=0)


class _Search:
    def __init__(self) -> None:
        self.makers: list[Node] = []

    def run(self, graph: Graph, arrays: Sequence[np.ndarray]) -> list[Labelled]:
        inputs: Any = [(data, 0) for data in arrays]
        return replay(graph, inputs, self._apply)

    def _apply(self, node: Node, operands: tuple[Labelled, ...]) -> list[Labelled]:
        if node.primitive.ordered and not node.outputs:
            return []  # The effect has already happened.
        inside: list[int] = []
        params = {name: self._observed(param, inside) for name, param in node.params.items()}
        arrays, types = [data for data, _ in operands], [var.type for var in node.outputs]
        results = run_reference(node.primitive, arrays, params, types)
        return [(data, self._label(node, operands, _nans(data), inside)) for data in results]

    def _label(self, node: Node, operands: Sequence[Labelled], nans: Any, inside: list[int]) -> Any:
        if not nans.any():
            return 0
        if node.primitive is where:
            return np.where(operands[0][0], operands[1][1], operands[2][1])
        given: Any = False
        inherited: Any = 0
        if isinstance(node.primitive, Elementwise):
            for data, label in operands:
                given, inherited = given | _nans(data), np.where(inherited, inherited, label)
        else:
            inherited = _first(operands) or min(inside, default=0)
            given = inherited or any(_nans(data).any() for data, _ in operands)
        if np.any(nans & np.logical_not(given)):
            self.makers.append(node)
        return np.where(nans, np.where(given, inherited, len(self.makers)), 0)

    def _observed(self, param: Any, inside: list[int]) -> Any:
        """A body or branch that adds to `inside` the makers of the NaNs that leave it."""
        if type(param) is tuple:
            return tuple(self._observed(item, inside) for item in param)
        if not isinstance(param, Graph):
            return param

        def run(*arrays: np.ndarray) -> list[np.ndarray]:
            results = self.run(param, arrays)
            if label := _first(results):
                inside.append(label)
            return [data for data, _ in results]

        types = tuple(var.type for var in param.outputs)
        return build(
            lambda *inputs: _stand_in.bind(*inputs, run=run, types=types),
            [var.type for var in param.inputs],
        )


def _stand_in_types(*_: Type, run: Any, types: tuple[Type, ...]) -> list[Type]:
    return list(types)


_stand_in = Primitive("nan_search", _stand_in_types, lambda *arrays, run, types: run(*arrays))
