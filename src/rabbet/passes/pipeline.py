"""The passes that every back end runs before it plans a graph."""

from rabbet.base.settings import config
from rabbet.graph.nodes import Graph
from rabbet.passes.hoist import hoist
from rabbet.passes.lookups import through_tables
from rabbet.passes.simplify import simplify
from rabbet.transforms.subgraphs import has_control


def optimize(graph: Graph) -> Graph:
    if has_control(graph) and "hoist" not in config.disabled_passes:
        graph = hoist(simplify(graph, last=False))
    graph = simplify(graph)
    return graph if "simplify" in config.disabled_passes else through_tables(graph)
