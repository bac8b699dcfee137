"""A graph as text, and the digest of that text, which names a program in the caches."""

import functools
import hashlib
import weakref
from typing import Any

import numpy as np

from rabbet.graph.nodes import Graph
from rabbet.graph.values import Literal, Type, Var

_digests: weakref.WeakKeyDictionary[Graph, str] = weakref.WeakKeyDictionary()
_text_of = functools.lru_cache(1024)(Type.__str__)  # NumPy is slow to name a dtype
_repr_of = functools.lru_cache(64, typed=True)(repr)  # and to print a number


def format_graph(graph: Graph, sources: bool = False, indent: str = "") -> str:
    """Two graphs that print alike compute the same. `sources` adds the users' lines."""
    names: dict[Var, str] = {}

    def declare(variables: tuple[Var, ...]) -> str:
        parts = []
        for var in variables:
            name = names[var] = f"%{len(names)}"
            parts.append(f"{name}: {_text_of(var.type)}")
        return ", ".join(parts)

    def show(param: Any) -> str:
        if type(param) is int:
            return repr(param)
        if isinstance(param, Graph):
            return format_graph(param, sources, indent + "  ")
        if isinstance(param, np.dtype) or (type(param) is Literal and not param.data.ndim):
            return _repr_of(param)
        return f"({', '.join(map(show, param))})" if type(param) is tuple else repr(param)

    lines = [f"({declare(graph.inputs)}) {{"]
    for node in graph.nodes:
        arguments = [names[var] for var in node.inputs]
        for name, param in node.params.items():
            arguments.append(f"{name}={show(param)}")
        comment = f"  # {node.source}" if sources and node.source else ""
        lines.append(
            f"  {declare(node.outputs)} = {node.primitive.name}({', '.join(arguments)}){comment}"
        )
    lines += [f"  return {', '.join(names[var] for var in graph.outputs)}", "}"]
    return f"\n{indent}".join(lines)


def digest(graph: Graph) -> str:
    if graph not in _digests:
        _digests[graph] = hashlib.blake2b(format_graph(graph).encode(), digest_size=20).hexdigest()
    return _digests[graph]
