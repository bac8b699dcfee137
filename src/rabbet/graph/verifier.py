"""What must hold of every graph. Debug mode checks it after each pass."""

from rabbet.graph.nodes import Graph


def verify(graph: Graph, after: str) -> None:
    """Raise if a value is used before it is made, or has a type that its rule does not give."""
    defined = set(graph.inputs)
    for node in graph.nodes:
        if not defined.issuperset(node.inputs):
            raise AssertionError(f"after {after}: {node} reads a value that is not yet defined")
        if node.primitive.types(node.inputs, node.params) != [var.type for var in node.outputs]:
            raise AssertionError(f"after {after}: {node} breaks its type rule")
        for body in node.graphs():
            verify(body, after)
        defined.update(node.outputs)
    if not defined.issuperset(graph.outputs):
        raise AssertionError(f"after {after}: an output is not defined")
