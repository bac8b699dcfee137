"""Primitives, the nodes that apply them, and graphs of nodes."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from rabbet.base.arguments import MOST_AXES
from rabbet.base.dtypes import DType
from rabbet.base.errors import ShapeError
from rabbet.base.forks import cached_property
from rabbet.base.sizes import Dim, Shape
from rabbet.graph import builder
from rabbet.graph.values import Type, Value, Var

PRIMITIVES: dict[str, "Primitive"] = {}  # all of them, so that the tests can miss none


class Application(NamedTuple):
    """One application of a primitive, as its gradient rule sees it."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    params: dict[str, Any]
    needs: tuple[bool, ...]  # which inputs want a cotangent


class Region(NamedTuple):
    """Consecutive elements, by an address that may be a device's."""

    address: int
    dtype: DType
    length: int


class Direct(NamedTuple):
    """A routine of the host that fills results where they lie, as the reference would."""

    run: Callable[..., None]  # (*operands, *results, **params), each array as a Region
    reaches: Callable[[str], bool]  # whether it takes the addresses of this GPU too


class Cost(NamedTuple):
    """What the cost model, `primitives/costs.py`, knows of a primitive."""

    each: int = 2  # additions for each element of its largest array
    inline: bool = False  # its reader's loop computes it, so only the result's elements count
    multiply_adds: Callable[..., Dim] | None = None  # from the shapes of operands and results


ORDINARY, FREE = Cost(), Cost(0, inline=True)
BatchRule = Callable[..., Any] | Literal["leading_axis"]


class Primitive:
    """One operation. Parameters are hashable, with a `repr` that tells unequal ones apart.

    infer(*types, **params): the result's Type, or a list of them; raises on bad operands.
    reference(*arrays, **params): the result, or a list of them, from NumPy. It is eager mode
        unless `heavy`, the constant folder, the test oracle, and what a program calls where it has
        no kernel. It may return views, and never writes to its operands.
    gradient(step, *cotangents): a cotangent, or None, for each input. Of several outputs, one
        that nothing depends on has the cotangent None.
    batch(size, inputs, batched, **params): the result for `size` rows along a new first axis,
        which the inputs flagged in `batched` have too. With several outputs it gives a list of
        (value, batched) pairs. In place of a rule, "leading_axis" says that the primitive itself
        does this, once every operand has that axis and any `axis` or `axes` is one further on.
    ordered: it has an effect, so it is never dropped, merged or moved past another that has.
    checks: it may raise, so it is kept when its result is unused.
    heavy: eager calls go through a compiled program, since the reference is slow.
    varying(name, *shapes, **params): of a heavy one whose sizes differ at each call, the shapes
        and parameters with `name(label, size)` for each such size, so that calls share a program.
    direct: what a program calls in place of the reference, if all the arrays are dense.
    """

    def __init__(
        self,
        name: str,
        infer: Callable[..., Any],
        reference: Callable[..., Any],
        gradient: Callable[..., Sequence[Value | None]] | None = None,
        batch: BatchRule | None = None,
        *,
        cost: Cost = ORDINARY,
        ordered: bool = False,
        checks: bool = False,
        heavy: bool = False,
        varying: Callable[..., tuple[Sequence[Shape], dict[str, Any]]] | None = None,
        direct: Direct | None = None,
    ) -> None:
        self.name, self.infer, self.reference, self.cost = name, infer, reference, cost
        self.gradient, self.batch, self.direct = gradient, batch, direct
        self.ordered, self.checks, self.heavy, self.varying = ordered, checks, heavy, varying
        PRIMITIVES[name] = self

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *inputs: Any, **params: Any) -> Value:
        """Apply a primitive that has one output."""
        return builder.bind(self, inputs, params)[0]

    def bind(self, *inputs: Value, **params: Any) -> tuple[Value, ...]:
        """Apply a primitive, and give all of its outputs."""
        return builder.bind(self, inputs, params)

    def types(self, inputs: Iterable[Value], params: dict[str, Any]) -> list[Type]:
        result = self.infer(*[value.type for value in inputs], **params)
        if type(result) is not Type:
            return result
        if len(result.shape) > MOST_AXES:
            raise ShapeError(
                f"{self.name} gives {len(result.shape)} axes, and an array has at most {MOST_AXES}"
            )
        return [result]

    def node(self, inputs: tuple[Var, ...], params: dict[str, Any], source: Any) -> "Node":
        return Node(self, inputs, params, self.types(inputs, params), source)


# Data inside a graph. It is here, and not in `primitives/`, since every trace makes these.
constant = Primitive(
    "constant",
    lambda value, weak: Type(value.data.dtype, value.data.shape, weak),
    lambda value, weak: value.data,
    cost=FREE,
)


class Node:
    """A primitive applied to values. `source` is the user's line that it came from."""

    __slots__ = ("inputs", "outputs", "params", "primitive", "source")

    def __init__(
        self,
        primitive: Primitive,
        inputs: tuple[Var, ...],
        params: dict[str, Any],
        types: Sequence[Type],
        source: "builder.Source | None" = None,
    ) -> None:
        self.primitive, self.inputs, self.params, self.source = primitive, inputs, params, source
        self.outputs: tuple[Var, ...] = (
            (Var(types[0], self),) if len(types) == 1 else tuple([Var(x, self) for x in types])
        )

    def __repr__(self) -> str:
        return f"<{self.primitive} {', '.join(str(var.type) for var in self.outputs)}>"

    def graphs(self) -> list["Graph"]:
        """The bodies and branches among the parameters."""
        found: list[Graph] = []
        for param in self.params.values():
            if type(param) is Graph:
                found.append(param)
            elif type(param) is tuple and param and type(param[0]) is Graph:
                found += param
        return found

    @property
    def ordered(self) -> bool:
        graphs = self.graphs()
        return self.primitive.ordered or (bool(graphs) and any(x.ordered for x in graphs))

    @property
    def checks(self) -> bool:
        graphs = self.graphs()
        return self.primitive.checks or (bool(graphs) and any(x.checks for x in graphs))


@dataclass(frozen=True, eq=False, repr=False)
class Graph:
    """A closed function: nodes, in the order that they run, between inputs and outputs."""

    inputs: tuple[Var, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Var, ...]

    @cached_property
    def ordered(self) -> bool:
        return any(node.ordered for node in self.nodes)

    @cached_property
    def checks(self) -> bool:
        return any(node.checks for node in self.nodes)

    @cached_property
    def users(self) -> dict[Var, list[Node]]:
        """For each value, the nodes that read it, once per operand."""
        users: dict[Var, list[Node]] = {var: [] for var in self.inputs}
        for node in self.nodes:
            for var in node.inputs:
                users[var].append(node)
            for var in node.outputs:
                users[var] = []
        return users

    def uses(self, var: Var) -> int:
        """How often a value is an operand or an output."""
        return len(self.users[var]) + self.outputs.count(var)

    def pruned(self, outputs: Sequence[Var] | None = None, effects: bool = True) -> "Graph":
        """Only what the outputs need, and with `effects` whatever is ordered or checks."""
        outputs = self.outputs if outputs is None else outputs
        live, kept = set(outputs), []
        for node in reversed(self.nodes):
            if not live.isdisjoint(node.outputs) or (effects and (node.ordered or node.checks)):
                live.update(node.inputs)
                kept.append(node)
        return Graph(self.inputs, tuple(reversed(kept)), tuple(outputs))

    def walk(self) -> Iterator[Node]:
        """Every node, those of bodies and branches too."""
        for node in self.nodes:
            yield node
            for graph in node.graphs():
                yield from graph.walk()


def map_graphs(
    params: dict[str, Any],
    function: Callable[[Graph], Any],
    other: Callable[[Any], Any] = lambda param: param,
) -> dict[str, Any]:
    """A node's parameters with each body or branch through `function`, and the rest `other`."""

    def visit(param: Any) -> Any:
        if type(param) is tuple:
            return tuple(map(visit, param))
        return function(param) if isinstance(param, Graph) else other(param)

    return {name: visit(param) for name, param in params.items()}
