"""Which of a step's values the backward loop is given, and which it computes again."""

from collections.abc import Collection, Iterable, Sequence

from rabbet.base.min_cut import SINK, SOURCE, UNCUT, Network
from rabbet.graph.nodes import Node
from rabbet.graph.values import Var
from rabbet.primitives import costs


def to_save(
    forward: Sequence[Node],
    carries: Sequence[Var],
    needed: Iterable[Var],
    free: Collection[Var],
    once: Collection[Node] = (),
) -> list[Var]:
    """The values that are cheapest to save, counting the work of getting `needed` from them.

    Those in `free` are at hand anyway. A carry is a value like any other here, so a history is
    never saved whole for the sake of the few rows that a step reads from it. No node in `once` is
    repeated.
    """
    # On the source's side are the values that the backward loop needs, and the nodes it repeats.
    network = Network()
    for var in needed:
        network.add(SOURCE, var)
    for var in carries:
        if var not in free:
            network.add(var, SINK, costs.stacking(var))
    for node in forward:
        # Where it makes no difference, save what a view is of, which has the plainer layout.
        penalty = node.primitive in costs.VIEWS
        for var in node.outputs:
            if var not in free:
                network.add(var, node, costs.stacking(var) + 2 * penalty)
        for var in node.inputs:
            network.add(node, var)
        network.add(
            node, SINK, UNCUT if node.ordered or node.checks or node in once else costs.work(node)
        )
    inside = network.cut()
    candidates = [*carries, *(var for node in forward for var in node.outputs)]
    return [x for x in candidates if x in inside and x not in free and x.node not in inside]
