"""What doing a loop's work for all steps at once gains, and how much memory it may take."""

from rabbet.base import machine
from rabbet.base.sizes import SMALL_SIZE, estimate
from rabbet.graph.nodes import Node
from rabbet.graph.subgraphs import invariants
from rabbet.graph.values import Var
from rabbet.primitives import costs
from rabbet.primitives.control import PendingScan
from rabbet.primitives.matmul import matmul
from rabbet.primitives.pointwise import Elementwise
from rabbet.primitives.reductions import Reduction

# A new stack may be this many times the loop's own stacks, or of this many bytes in any case.
_GROWTH, _ALWAYS_AFFORDABLE = 4, 8 << 20
_TIE = 4  # the gain of any other node, so that work moves where that adds no traffic


def stacking(var: Var) -> int:
    """At a low bound on named sizes: a move gains much on few rows and loses little on many."""
    return costs.stacking(var, SMALL_SIZE)


class Budget:
    """frugal: the user has asked to save memory, so only small stacks may be made."""

    def __init__(self, given: PendingScan, frugal: bool) -> None:
        self.loop = loop = given.loop
        self.invariant = invariants(loop.body, loop.carries + loop.rows)
        own = sum(map(costs.nbytes, {*loop.rows, *loop.ys}))
        known = isinstance(loop.length, int) and not frugal
        floor = _ALWAYS_AFFORDABLE // max(estimate(loop.length), 1) if known else 0
        self._limit = own // 16 if frugal else max(_GROWTH * own, floor)

    def affords(self, var: Var) -> bool:
        return costs.nbytes(var) <= self._limit

    def can_batch(self, node: Node) -> bool:
        """Whether the node can run for all steps at once."""
        if node.ordered or node.primitive.batch is None or any(node.graphs()):
            return False
        if node.checks and self.loop.body.ordered:
            return False
        return node.primitive in costs.VIEWS or all(map(self.affords, node.outputs))

    def weight_of(self, node: Node) -> Var | None:
        """The one matrix that a product multiplies by at every step."""
        if node.primitive is not matmul or node.inputs[0].ndim != 2:
            return None
        return next((var for var in node.inputs if var in self.invariant), None)

    def gain(self, node: Node) -> int:
        """Of running a node for all steps at once, leaving aside the traffic that this adds."""
        if node.primitive in costs.VIEWS:
            return 0
        if (weight := self.weight_of(node)) is not None:
            return machine.WEIGHT_FETCH * costs.elements(weight)
        if node.checks or self.mixes_rows(node):
            return machine.THREAD_BARRIER
        if isinstance(node.primitive, Elementwise) and costs.points(node) < machine.LANES:
            return node.primitive.cost.each * machine.LANES // 2  # the lanes that it leaves empty
        return _TIE

    def mixes_rows(self, node: Node) -> bool:
        """Whether the node reduces over the batch."""
        if not isinstance(node.primitive, Reduction) or self.loop.batch == 1:
            return False
        return 0 in node.params["axes"] and node.inputs[0].shape[0] == self.loop.batch
