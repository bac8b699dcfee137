"""Finding norms, GELU, log-softmax and attention that an exporter has spelt out in small operators.

A pattern is tried at the node that gives the layer's result, and only that node is replaced. The
others die unless something else reads them.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rabbet.base import dtypes
from rabbet.interop.onnx import layers
from rabbet.interop.onnx.graphs import Edge, Graph, Node
from rabbet.interop.onnx.layers import Masking
from rabbet.interop.onnx.weights import HIDDEN, static_edges

# Coefficients by the powers of x and of the gate, erf or tanh.
Polynomial = dict[tuple[int, int], float]
_GELU: Polynomial = {(1, 0): 0.5, (1, 1): 0.5}
_GATES: dict[str, tuple[str, Polynomial]] = {
    "Erf": ("none", {(1, 0): math.sqrt(0.5)}),
    "Tanh": ("tanh", {(1, 0): math.sqrt(2 / math.pi), (3, 0): 0.044715 * math.sqrt(2 / math.pi)}),
}
_ROUNDING = 1e-6  # of a few float32 constants
_LONGEST = 6  # chain of nodes within one part of a pattern


class Match(NamedTuple):
    operator: str
    layer: Callable[..., Any]
    inputs: list[Edge | None]
    attributes: dict[str, Any]


class Scores(NamedTuple):
    query: Edge
    keys: Edge
    factors: tuple[tuple[Edge, int], ...]  # each with its power, 1 or -1
    mask: Edge | None = None
    masking: Masking = Masking.ADDED
    fill: float = -math.inf
    bias: Edge | None = None  # added before a mask that is added too


def recognize_layers(graph: Graph) -> None:
    _recognize(graph, static_edges(graph))


def _recognize(graph: Graph, static: set[Edge]) -> None:
    matcher = Matcher(graph, static)
    patterns = {
        "Mul": (matcher.norm, matcher.gelu),
        "Div": (matcher.norm, matcher.gelu),
        "Sub": (matcher.log_softmax,),
        "MatMul": (matcher.attention,),
        "Reshape": (matcher.transposed,),
    }
    for number, node in enumerate(graph.nodes):
        for inner in node.graphs():
            _recognize(inner, static)
        found = (pattern(node) for pattern in patterns.get(node.operator, ()))
        if (match := next(filter(None, found), None)) is not None:
            graph.nodes[number] = matcher.replacement(node, match)


def _number(edge: Edge | None) -> float | None:
    data = None if edge is None else edge.data
    return None if data is None or data.ndim or data.dtype not in dtypes.REAL else float(data)


class Matcher:
    def __init__(self, graph: Graph, static: set[Edge]) -> None:
        self._static = static
        self._order = {node: number for number, node in enumerate(graph.nodes)}
        self._makers = {node.outputs[0]: node for node in graph.nodes if node.outputs[0]}

    def made_by(self, edge: Edge | None, *operators: str) -> Node | None:
        node = self._makers.get(edge) if edge else None
        return node if node is not None and node.operator in operators else None

    def either_way(self, edge: Edge | None, operator: str) -> Iterator[tuple[Any, Any]]:
        """The operands of an operator that commutes, in both orders."""
        if node := self.made_by(edge, operator):
            yield node.inputs[0], node.inputs[1]
            yield node.inputs[1], node.inputs[0]

    def replacement(self, root: Node, match: Match) -> Node:
        nodes, pending = {root}, [root]
        while pending:
            for edge in pending.pop().inputs:
                node = self._makers.get(edge) if edge and edge not in match.inputs else None
                if node is not None and node not in nodes:
                    nodes.add(node)
                    pending.append(node)
        copies = [
            Node(n.operator, n.opset, n.label, n.inputs, n.outputs, n.attributes)
            for n in sorted(nodes, key=self._order.__getitem__)
        ]
        spelt_out = Graph([], copies, [edge for edge in root.outputs if edge])
        name, layer, inputs, attributes = match
        return Node(
            name, root.opset, root.label, inputs, root.outputs, attributes, layer, spelt_out
        )

    def norm(self, root: Node) -> Match | None:
        """x / sqrt(mean(x ** 2) + eps), where x may be y - mean(y)."""
        quotients = [(root.inputs[0], root.inputs[1])] if root.operator == "Div" else []
        for x, other in self.either_way(root.outputs[0], "Mul"):
            inverse = self.made_by(other, "Reciprocal", "Div")
            if inverse and (inverse.operator == "Reciprocal" or _number(inverse.inputs[0]) == 1):
                quotients.append((x, inverse.inputs[-1]))
        for x, divisor in quotients:
            if (deviation := self.made_by(divisor, "Sqrt")) is None:
                continue
            for variance, eps in self.either_way(deviation.inputs[0], "Add"):
                squares, axes = self._reduced(variance, "Mean")
                if _number(eps) is None or not axes or self._powers(squares, x) != {(2, 0): 1}:
                    continue
                centred = self.made_by(x, "Sub")
                center = bool(
                    centred
                    and self._reduced(centred.inputs[1], "Mean") == (centred.inputs[0], axes)
                )
                source = centred.inputs[0] if centred and center else x
                settings = {"axes": axes, "eps": _number(eps), "center": center}
                return Match("Norm", layers.norm, [source], settings)
        return None

    def _reduced(self, edge: Edge | None, kind: str) -> tuple[Edge | None, tuple[int, ...]]:
        """What it is the Mean, Max or Sum of, and over which axes, if those are kept."""
        node = self.made_by(edge, f"Reduce{kind}")
        axes = node.inputs[1] if node and node.attributes.get("keepdims", 1) else None
        if node is None or axes is None or axes.data is None:
            return None, ()
        return node.inputs[0], tuple(axes.data.ravel().tolist())

    def log_softmax(self, root: Node) -> Match | None:
        """d - log(sum(exp(d))), where d is x - max(x)."""
        lowered, log = self.made_by(root.inputs[0], "Sub"), self.made_by(root.inputs[1], "Log")
        if lowered is None or log is None:
            return None
        x, (terms, axes) = lowered.inputs[0], self._reduced(log.inputs[0], "Sum")
        exp = self.made_by(terms, "Exp")
        if exp is None or exp.inputs[0] is not root.inputs[0] or len(axes) != 1:
            return None
        if self._reduced(lowered.inputs[1], "Max") != (x, axes):
            return None
        return Match("LogSoftmax", layers.log_softmax, [x], {"axis": axes[0]})

    def gelu(self, root: Node) -> Match | None:
        """x / 2 * (1 + gate(p(x))), however the products are bracketed."""
        nearby = self._operands(root.outputs[0], 4)
        for gate in filter(None, (self.made_by(edge, *_GATES) for edge in nearby)):
            approximate, argument = _GATES[gate.operator]
            for x in nearby:
                inner = self._powers(gate.inputs[0], x)
                outer = inner and self._powers(root.outputs[0], x, gate.outputs[0])
                if _close(inner, argument) and _close(outer, _GELU):
                    return Match("Gelu", layers.gelu, [x], {"approximate": approximate})
        return None

    def _operands(self, edge: Edge | None, depth: int) -> list[Edge | None]:
        node = self.made_by(edge, "Mul", "Div", "Add") if depth else None
        inputs = node.inputs if node else []
        return [*inputs, *(e for each in inputs for e in self._operands(each, depth - 1))]

    def _powers(
        self, edge: Edge | None, x: Edge | None, gate: Edge | None = None, depth: int = _LONGEST
    ) -> Polynomial | None:
        """An edge as a polynomial in x and the gate, if it is one with no terms that cancel."""
        if edge is not None and edge in (x, gate):
            return {(1, 0) if edge is x else (0, 1): 1.0}
        if (number := _number(edge)) is not None:
            return {(0, 0): number} if number > 0 else None
        node = self.made_by(edge, "Add", "Mul", "Div", "Pow") if depth else None
        if node is None or (a := self._powers(node.inputs[0], x, gate, depth - 1)) is None:
            return None
        if node.operator in ("Div", "Pow"):
            number = _number(node.inputs[1]) or 0
            if node.operator == "Div":
                return _product(a, {(0, 0): 1 / number}) if number > 0 else None
            if len(a) > 1 or number not in (2, 3):
                return None
            return _product(a, a if number == 2 else _product(a, a))
        if (b := self._powers(node.inputs[1], x, gate, depth - 1)) is None:
            return None
        return _product(a, b) if node.operator == "Mul" else _sum([*a.items(), *b.items()])

    def transposed(self, root: Node) -> Match | None:
        """How `torch.onnx.export` transposes the keys."""
        swap = self.made_by(root.inputs[0], "Transpose")
        if swap is None or swap.attributes.get("perm") != [0, 2, 1]:
            return None
        if (flat := self.made_by(swap.inputs[0], "Reshape")) is None:
            return None
        allowzero = tuple(node.attributes.get("allowzero", 0) for node in (flat, root))
        inputs = [*flat.inputs, root.inputs[1]]
        return Match("Transposed", layers.transposed, inputs, {"allowzero": allowzero})

    def attention(self, root: Node) -> Match | None:
        weights = self._uncast(root.inputs[0])
        guard = self.made_by(weights, "Where")
        softmax = self.made_by(self._uncast(guard.inputs[2]) if guard else weights, "Softmax")
        if softmax is None or (scores := self._masked(self._uncast(softmax.inputs[0]))) is None:
            return None
        if guard and not self._zeroes_blind_rows(guard, scores):
            return None
        settings = {
            "powers": tuple(power for _, power in scores.factors),
            "axis": softmax.attributes.get("axis", -1 if softmax.opset >= 13 else 1),
            "masking": scores.masking,
            "fill": scores.fill,
            "zeros_for_nan": guard is not None,
            "is_static": self._is_static(scores.mask) and scores.bias is None,
        }
        inputs = [scores.query, scores.keys, root.inputs[1], scores.mask, scores.bias]
        inputs += [edge for edge, _ in scores.factors]
        return Match("Attention", layers.attention, inputs, settings)

    def _zeroes_blind_rows(self, guard: Node, scores: Scores) -> bool:
        """By their NaNs, as PyTorch's exporter does, or by the mask, as ONNX's Attention does."""
        if self._lone_as_any_float(guard.inputs[1]) != 0:
            return False
        if test := self.made_by(guard.inputs[0], "IsNaN"):
            return test.inputs[0] is guard.inputs[2]
        is_alone = scores.masking is Masking.ADDED and scores.bias is None
        return is_alone and any(
            self._reduced(peak, "Max") == (scores.mask, (-1,))
            and self._lone_as_any_float(limit) == -math.inf
            for peak, limit in self.either_way(guard.inputs[0], "Equal")
        )

    def _lone_as_any_float(self, edge: Edge | None) -> float | None:
        cast = self.made_by(edge, "CastLike")
        return _lone(cast.inputs[0] if cast else edge)

    def _uncast(self, edge: Edge | None) -> Edge | None:
        """Models of half types take the softmax in float32, as the kernel does."""
        cast = self.made_by(edge, "Cast")
        source = cast.inputs[0] if cast and cast.attributes["to"] in dtypes.FLOAT else None
        return source if source is not None and source.dtype in dtypes.FLOAT else edge

    def _masked(self, edge: Edge | None) -> Scores | None:
        for rest, mask in self.either_way(edge, "Add"):
            for scaled, bias in [(rest, None), *self.either_way(rest, "Add")]:
                if scores := self._scores(scaled):
                    return scores._replace(mask=mask, bias=bias)
        if (choice := self.made_by(edge, "Where")) is None:
            return self._scores(edge)
        for kept, masking in ((1, Masking.SEEN_WHERE_TRUE), (2, Masking.SEEN_WHERE_FALSE)):
            fill, scores = _lone(choice.inputs[3 - kept]), self._scores(choice.inputs[kept])
            if scores and fill is not None and fill <= HIDDEN:
                return scores._replace(mask=choice.inputs[0], masking=masking, fill=fill)
        return None

    def _scores(self, edge: Edge | None) -> Scores | None:
        edge, outer = self._unscaled(edge)
        if (product := self.made_by(edge, "MatMul")) is None:
            return None
        (query, left), (keys, right) = map(self._unscaled, product.inputs)
        return Scores(query, keys, (*outer, *left, *right))

    def _unscaled(self, edge: Any) -> tuple[Edge, list[tuple[Edge, int]]]:
        """What is left of an edge without its factors that are not learnt, and those."""
        factors = []
        while node := self.made_by(edge, "Mul", "Div"):
            rest, factor = node.inputs
            if node.operator == "Mul" and not self._may_be_scale(factor):
                rest, factor = factor, rest
            if factor is None or not self._may_be_scale(factor):
                break
            edge = rest
            factors.append((factor, 1 if node.operator == "Mul" else -1))
        return edge, factors

    def _may_be_scale(self, edge: Edge | None) -> bool:
        return _lone(edge) is not None or edge in self._static

    def _is_static(self, edge: Edge | None) -> bool:
        return edge is not None and (edge.data is not None or edge in self._static)


def _lone(edge: Edge | None) -> float | None:
    """The number of a constant with one element and one axis at most, which no score lacks."""
    data = None if edge is None else edge.data
    if data is None or data.shape not in ((), (1,)) or data.dtype not in dtypes.FLOAT:
        return None
    return float(data.item())


def _sum(terms: list[tuple[tuple[int, int], float]]) -> Polynomial:
    total: Polynomial = {}
    for powers, factor in terms:
        total[powers] = total.get(powers, 0) + factor
    return total


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    return _sum([((i + k, j + m), a[i, j] * b[k, m]) for i, j in a for k, m in b])


def _close(found: Polynomial | None, wanted: Polynomial) -> bool:
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[key], wanted[key], rel_tol=_ROUNDING) for key in wanted)
