"""Buffer assignment: the record of which values are materialised, and where each lies."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from rabbet.graph.nodes import Node
from rabbet.graph.subgraphs import behind
from rabbet.graph.values import Var
from rabbet.primitives import shapes
from rabbet.primitives.costs import VIEWS
from rabbet.schedule.buffers import Storage, StridedView


class Operand(NamedTuple):
    """A value that is read through strides: views, outermost last, of a materialised `root`."""

    root: Var
    views: tuple[Node, ...] = ()

    def located(self, locate: Callable[[Var], StridedView]) -> StridedView:
        view = locate(self.root).through(self.views)
        assert view, "the root stays dense wherever a view needs that"
        return view


class Alias(NamedTuple):
    """A value is made in the memory of `outer`, in the part of it that `part` gives."""

    outer: Var
    part: Callable[[StridedView], StridedView]


def unreshaped(var: Var) -> Var:
    return behind(var, (shapes.reshape,))


class Assignment:
    """A materialised value that is neither `fixed` nor in `aliases` gets a temporary."""

    def __init__(self, inputs: Mapping[Var, StridedView]) -> None:
        self.materialized = set(inputs)
        self.fixed = dict(inputs)  # and later the constants and outputs
        self.aliases: dict[Var, Alias] = {}
        self.contents: dict[Var, list[Var]] = {}  # the inverse of `aliases`
        self.dense: set[Var] = set()  # values that something needs to stay dense

    def provisional(self, var: Var) -> StridedView:
        """The shape and strides of a materialised value, as far as they are decided."""
        if alias := self.aliases.get(var):
            return alias.part(self.provisional(alias.outer))
        return self.fixed.get(var) or Storage(var.type, "temporary").whole()

    def family(self, var: Var) -> list[Var]:
        """A value and all that lie inside it."""
        family = [var]
        for outer in family:
            family += self.contents.get(outer, ())
        return family

    def can_move(self, var: Var, view: StridedView) -> bool:
        """Whether a value, perhaps reshaped, can be made directly in `view`."""
        source = unreshaped(var)
        if source not in self.materialized or source in self.fixed or source in self.aliases:
            return False
        return view.dense or (source is var and self.dense.isdisjoint(self.family(var)))

    def fix(self, var: Var, view: StridedView) -> Var:
        self.fixed[var] = view.in_shape(var.shape)
        return var

    def move(self, var: Var, alias: Alias) -> None:
        source = unreshaped(var)
        if source is not var:
            self.dense.add(source)
        self.aliases[source] = Alias(alias.outer, lambda v: alias.part(v).in_shape(source.shape))
        self.contents.setdefault(alias.outer, []).append(source)

    def operand(self, var: Var, dense: bool) -> Operand | None:
        """Materialise what is behind a value's views, unless strides cannot express them."""
        views: list[Node] = []
        while var.node and var.node.primitive in VIEWS:
            views.insert(0, var.node)
            var = var.node.inputs[0]
        view = self.provisional(var).through(views)
        if view is None or (dense and not view.dense):
            return None
        if dense or any(node.primitive is shapes.reshape for node in views):
            self.dense.add(var)
        if var not in self.fixed:
            self.materialized.add(var)
        return Operand(var, tuple(views))
