"""What a planned program is made of. A back end gives each kind of step its machine form.

Addresses are sizes over the names of a loop's axes, of enclosing loops, and of named sizes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from rabbet.base.dtypes import DType
from rabbet.base.sizes import Dim, from_terms, names_in, terms_of
from rabbet.graph.nodes import Direct, Node
from rabbet.graph.values import Var
from rabbet.schedule.buffers import Storage, StridedView

AxisRole = Literal["free", "reduced", "running", "ordered"]
ExprKind = Literal["number", "index", "load", "apply", "total", "product"]


@dataclass(eq=False, slots=True)
class Expr:
    """A value at each point of a loop. `kind` is one of:

    "number"    `detail`
    "index"     `address` itself
    "load"      the element of the Storage `detail` at `address` + `strides` . `operands`
    "apply"     the Elementwise primitive `detail` on `operands`
    "total"     the Reduction `detail` of its operand, over the points so far of the axes that are
                reduced or running. Half types accumulate in float32.
    "product"   the element of a Product's result number `detail`
    """

    kind: ExprKind
    dtype: DType
    detail: Any = None
    operands: tuple["Expr", ...] = ()
    address: Dim = 0
    strides: tuple[Dim, ...] = ()


class Store(NamedTuple):
    target: Expr  # a "load", which names the element to write
    value: Expr


class Check(NamedTuple):
    """Where `fails`, the program ends with the error of `node`, which quotes `value`."""

    fails: Expr
    value: Expr
    node: Node


class Axis(NamedTuple):
    """role: "free", whose points may run in any order; "reduced"; "running", which is reduced in
    order, with totals read along the way; or "ordered", whose points may write the same element.
    """

    size: Dim
    role: AxisRole = "free"
    name: str = ""  # which addresses use for the position along it


@dataclass(eq=False, kw_only=True)
class Step:
    nodes: list[Node] = field(default_factory=list)  # the work that it does
    reads: dict[Var, StridedView] = field(default_factory=dict)  # the values that it starts from
    writes: list[tuple[Var, StridedView]] = field(default_factory=list)  # and leaves in memory


@dataclass(eq=False)
class Loop(Step):
    """Fused work. At each point every value is computed before any of the `inner` stores is made.
    The `outer` stores, likewise, are made once for each point of the free axes, after the rest.
    """

    axes: list[Axis]
    inner: list[Store]
    outer: list[Store] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)

    def expressions(self) -> list[Expr]:
        """Every expression, operands first."""
        checked = [expr for check in self.checks for expr in check[:2]]
        return list(walk([*(e for store in self.inner + self.outer for e in store), *checked]))


@dataclass(eq=False)
class Product(Loop):
    """A node with a kernel of its own, and its epilogue: a loop that reads "product", over the axes
    of the node's first result, every one of them listed.
    """

    node: Node = field(kw_only=True)
    operands: list[StridedView] = field(kw_only=True)
    side_results: list[StridedView] = field(kw_only=True)  # of other shapes, which it stores itself


class Matmul(Product):
    @property
    def a(self) -> StridedView:
        return self.operands[0]

    @property
    def b(self) -> StridedView:
        return self.operands[1]


@dataclass(eq=False)
class Call(Step):
    """A node with a kernel of its own, or else one that the host runs through its reference."""

    node: Node
    operands: list[StridedView]
    results: list[StridedView]

    @property
    def direct(self) -> Direct | None:
        dense = all(view.dense for view in self.operands + self.results)
        return self.node.primitive.direct if dense else None


@dataclass(eq=False)
class Scan(Step):
    """The body for each value of the name `counter`, up to `length` or down from it."""

    counter: str
    length: Dim
    reverse: bool
    body: list[Step]


@dataclass(eq=False)
class While(Step):
    test: list[Step]  # which sets `flag`
    flag: StridedView
    body: list[Step]


@dataclass(eq=False)
class Cond(Step):
    flag: StridedView
    branches: list[list[Step]]  # for false, then for true


@dataclass(eq=False)
class Blocks(Step):
    """The body for each block of `size` rows out of `total`, in any order and on any thread.

    The names `number` and `rows` stand for the block's number and its count of rows. The body's
    temporaries take `nbytes` of `scratch`, which each thread has its own of.
    """

    number: str
    rows: str
    size: Dim
    total: Dim
    scratch: Storage
    nbytes: Dim
    body: list[Step]


def walk(roots: Iterable[Expr], into_totals: bool = True) -> Iterator[Expr]:
    """Each expression that the roots need, once, operands first."""
    seen: set[Expr] = set()
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        expr, ready = pending.pop()
        if ready:
            yield expr
        elif expr not in seen:
            seen.add(expr)
            pending.append((expr, True))
            if into_totals or expr.kind != "total":
                pending += [(operand, False) for operand in reversed(expr.operands)]


def bodies(step: Step) -> list[list[Step]]:
    if isinstance(step, While):
        return [step.test, step.body]
    if isinstance(step, Cond):
        return step.branches
    return [step.body] if isinstance(step, Scan | Blocks) else []


def leaves(steps: Iterable[Step]) -> Iterator[Step]:
    """The steps that hold no others, those within loops and branches too."""
    for step in steps:
        if isinstance(step, Loop | Call):
            yield step
        for body in bodies(step):
            yield from leaves(body)


def stride_along(address: Dim, name: str) -> "Dim | None":
    """How far an address moves for each step of a name, or None if that is not even."""
    if isinstance(address, int):
        return 0
    terms = {}
    for atoms, factor in terms_of(address).items():
        others = tuple([atom for atom in atoms if atom.text != name])
        if any(name in names_in(arg) for atom in others if atom.op != "name" for arg in atom.args):
            return None
        if len(others) < len(atoms):
            terms[others] = factor
    return from_terms(terms) if terms else 0
