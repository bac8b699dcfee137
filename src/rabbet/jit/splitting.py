"""A graph and its gradient as two programs: the first saves what the second needs."""

from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

from rabbet.base.forks import import_whole
from rabbet.graph.interpreter import build, replay
from rabbet.graph.nodes import Graph, Node
from rabbet.graph.subgraphs import descendants, nodes_for
from rabbet.graph.values import Value, Var
from rabbet.primitives.control import strong_types
from rabbet.primitives.control.residuals import to_save
from rabbet.primitives.costs import multiply_adds
from rabbet.primitives.cotangents import rows_behind
from rabbet.primitives.pointwise import astype
from rabbet.primitives.rows import sparse_inputs
from rabbet.primitives.shapes import full_like
from rabbet.primitives.tape import pullback


class Backward(NamedTuple):
    """From (*inputs that are read, *residuals, *given cotangents) to the gradients that exist."""

    graph: Graph
    reached: list[bool]  # for each input of the forward graph, whether it gets a gradient


class Split:
    """`needs` says which inputs want a gradient, and `seeded` which outputs may be given one.

    `forward` gives the graph's outputs and then the residuals. `read` says which inputs the
    backward pass needs beside those. With `sparse`, the gradient of a table that is only looked up
    sparsely is its rows, and their indices follow all the gradients. `by_rows` lists those inputs.
    """

    def __init__(
        self, graph: Graph, needs: Sequence[bool], seeded: Sequence[bool], sparse: bool = False
    ) -> None:
        count, self._reached = len(graph.inputs), list[bool]()
        self.by_rows: list[int] = []

        def there_and_back(*values: Value) -> list[Value]:
            outputs, pull = pullback(lambda *xs: replay(graph, xs), values[:count], needs)
            seeds = iter(values[count:])
            gradients = pull([next(seeds) if has else None for has in seeded])
            self._reached = [g is not None for g in gradients]
            indices = []
            for at in compress(range(count), sparse_inputs(graph) if sparse else ()):
                if (whole := gradients[at]) and (rows := rows_behind(whole)):
                    gradients[at] = astype(rows.values, whole.dtype)
                    indices.append(rows.indices)
                    self.by_rows.append(at)
            return [*outputs, *(g for g in gradients if g is not None), *indices]

        types = [var.type for var in graph.inputs] + strong_types(
            [*compress(graph.outputs, seeded)]
        )
        pipeline = import_whole("rabbet.passes.pipeline")  # which `import rabbet` does without
        joint = pipeline.optimize_for_splitting(build(there_and_back, types))
        inputs, self._seeds = joint.inputs[:count], joint.inputs[count:]
        outputs, gradients = joint.outputs[: len(seeded)], joint.outputs[len(seeded) :]
        late = descendants(joint, self._seeds)
        early = [node for node in joint.nodes if late.isdisjoint(node.inputs)]
        later = [node for node in joint.nodes if not late.isdisjoint(node.inputs)]
        needed = [x for x in (*gradients, *(x for n in later for x in n.inputs)) if x not in late]
        heavy = {node for node in early if node.primitive.heavy or multiply_adds(node) != 0}
        saved = to_save(early, [], needed, set(inputs), heavy)
        self.forward = Graph(inputs, tuple(early), (*outputs, *saved)).pruned()
        again = nodes_for(needed, {*inputs, *saved}).union(later)
        used = {*gradients, *(x for node in again for x in node.inputs)}
        self._backwards: dict[tuple[bool, ...], Backward] = {}
        self.read = [var in used for var in inputs]
        self._backward = Graph(
            (*compress(inputs, self.read), *saved, *self._seeds),
            tuple([node for node in joint.nodes if node in again]),
            gradients,
        )

    def backward(self, given: tuple[bool, ...]) -> Backward:
        """For the cotangents of just some of the seeded outputs. The others are zero, and the graph
        is linear in them, so the work that follows from those alone is left out.
        """
        if given in self._backwards:
            return self._backwards[given]
        graph, first = self._backward, len(self._backward.inputs) - len(self._seeds)
        live = descendants(graph, compress(self._seeds, given))
        dead = descendants(graph, self._seeds) - live
        kept = [var not in dead for var in graph.outputs]

        def apply(node: Node, operands: tuple[Any, ...]) -> Sequence[Value | None] | None:
            if live.isdisjoint(node.inputs):
                return None if dead.isdisjoint(node.inputs) else [None] * len(node.outputs)
            if dead.isdisjoint(node.inputs):
                return None
            filled = [x or full_like(var, 0) for x, var in zip(operands, node.inputs)]
            return node.primitive.bind(*filled, **node.params)

        def function(*values: Value) -> list[Value]:
            seeds = iter(values[first:])
            inputs: Any = [*values[:first], *(next(seeds) if has else None for has in given)]
            return list(compress(replay(graph, inputs, apply), kept))

        inputs: list[Var] = [*graph.inputs[:first], *compress(self._seeds, given)]
        of_reached = iter(kept)
        reached = [has and next(of_reached) for has in self._reached]
        found = Backward(build(function, [var.type for var in inputs]), reached)
        return self._backwards.setdefault(given, found)
