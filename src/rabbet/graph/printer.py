"""A graph as text, and the digest of that text, which names a program in the caches."""

import functools
import hashlib
import weakref
from typing import Any

from rabbet.graph.nodes import Graph
from rabbet.graph.values import Type, Var

_digests: weakref.WeakKeyDictionary[Graph, str] = weakref.WeakKeyDictionary()
_text_of = functools.lru_cache(1024)(Type.__str__)  # NumPy is slow to name a dtype


def format_graph(graph: Graph, sources: bool = False, indent: str = "") -> str:
    """Two graphs that print alike compute the same. `sources` adds the users' lines."""
    names: dict[Var, str] = {}

    def declare(variables: tuple[Var, ...]) -> str:
        for var in variables:
            names[var] = f"%{len(names)}"
        return ", ".join(f"{names[var]}: {_text_of(var.type)}" for var in variables)

    def show(param: Any) -> str:
        if isinstance(param, Graph):
            return format_graph(param, sources, indent + "  ")
        return f"({', '.join(map(show, param))})" if type(param) is tuple else repr(param)

    lines = [f"({declare(graph.inputs)}) {{"]
    for node in graph.nodes:
        arguments = [names[var] for var in node.inputs]
        arguments += [f"{name}={show(param)}" for name, param in node.params.items()]
        comment = f"  # {node.source}" if sources and node.source else ""
        lines.append(
            f"  {declare(node.outputs)} = {node.primitive}({', '.join(arguments)}){comment}"
        )
    lines += [f"  return {', '.join(names[var] for var in graph.outputs)}", "}"]
    return f"\n{indent}".join(lines)


def digest(graph: Graph) -> str:
    if graph not in _digests:
        _digests[graph] = hashlib.blake2b(format_graph(graph).encode(), digest_size=20).hexdigest()
    return _digests[graph]
