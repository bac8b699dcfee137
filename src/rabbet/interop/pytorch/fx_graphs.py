"""Dynamo's graphs: making all that one reads an input, and running one that may fail midway."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx._lazy_graph_module import _LazyGraphModule

from rabbet.interop.pytorch.errors import Unsupported


def with_tensors_as_inputs(module: Any) -> tuple[Any, list[Tensor]]:
    """Tensors with a static address, as a cache's or an optimizer's, are attributes of the graph.

    They still change between calls, so they become its last inputs.
    """
    _LazyGraphModule.force_recompile(module)  # or its first call would print the errors it raises
    attributes = {
        node.target: operator.attrgetter(node.target)(module)
        for node in module.graph.find_nodes(op="get_attr")
    }
    held = {name: x for name, x in attributes.items() if isinstance(x, Tensor)}
    if not held:
        return module, []
    graph, copies, inputs = fx.Graph(), dict[Any, Any](), dict[str, Any]()
    for node in module.graph.find_nodes(op="placeholder"):
        copies[node] = graph.node_copy(node)
    for node in module.graph.find_nodes(op="get_attr"):
        if node.target in held:
            if node.target not in inputs:
                inputs[node.target] = graph.placeholder(f"held_{len(inputs)}")
                inputs[node.target].meta = dict(node.meta)
            copies[node] = inputs[node.target]
    graph.output(graph.graph_copy(module.graph, copies))
    return fx.GraphModule(module, graph), [held[name] for name in inputs]


class _Unwinding(fx.Interpreter):  # type: ignore[misc]
    """A graph enters and leaves modes, such as autocast's or vmap's, by nodes and not by `with`.

    So after an error, the nodes that have to do with no tensor are still run.
    """

    error: Exception | None = None

    def run_node(self, node: Any) -> Any:
        if self.error is None:
            try:
                return super().run_node(node)
            except Exception as error:
                self.error = error
        elif node.op == "call_function" and "example_value" not in node.meta:
            operands = [self.env[each] for each in node.all_input_nodes]
            if not any(isinstance(x, Tensor | Exception) for x in operands):
                return super().run_node(node)
        return self.error

    def call_module(self, target: Any, *_: Any) -> Any:
        raise Unsupported(f"a call of the module {target}, whose state is not among the inputs")


def run_graph(module: Any, arguments: Sequence[Any]) -> Any:
    interpreter, depth = _Unwinding(module), _autocast_depth()
    autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
    results = interpreter.run(*arguments)
    if interpreter.error is None:
        return results
    # Autocast may also have been entered in the body of a higher-order operator.
    torch.set_autocast_enabled("cpu", autocast[0])
    torch.set_autocast_dtype("cpu", autocast[1])
    for _ in range(_autocast_depth() - depth):
        torch.autocast_decrement_nesting()
    raise interpreter.error


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
