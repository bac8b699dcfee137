"""Summing, over a loop's steps, the cotangents of what the loop captured.

Such a sum commutes with whatever is linear and the same at every step, so most of it can wait
until the loop is over. A weight's gradient becomes one matmul over all steps, and a table's one
scatter. What must be added up as the loop runs is kept apart for each row of the batch, so that
the rows stay independent.
"""

from collections.abc import Callable, Collection
from functools import cache, partial, reduce
from operator import add
from typing import Any, NamedTuple

from rabbet.base import dtypes
from rabbet.base.sizes import SMALL_SIZE, Dim, Shape, estimate, product
from rabbet.graph.builder import bind
from rabbet.graph.nodes import Node
from rabbet.graph.subgraphs import behind
from rabbet.graph.values import Type, Value, Var
from rabbet.primitives import elementwise as ew
from rabbet.primitives import shapes
from rabbet.primitives.costs import elements
from rabbet.primitives.indexing import scatter
from rabbet.primitives.matmul import matmul
from rabbet.primitives.neural import counted
from rabbet.primitives.pointwise import astype, cast, chain, where
from rabbet.primitives.reductions import reduce_sum
from rabbet.primitives.shapes import matrix_transpose

Later = Callable[[], Value]  # to be called after the loop

_RELABELS = (shapes.broadcast, shapes.identity, shapes.reshape, shapes.transpose)
_LINEAR = (*_RELABELS, shapes.concat, shapes.update_slice, ew.negative, cast)
_COEFFICIENT = {chain: 1, where: 0}  # linear in the other operands while this one is invariant


class Accumulator(NamedTuple):
    """A carry of the backward loop, which starts at zero: `update(total, *operands)`."""

    type: Type
    operands: tuple[Var, ...]
    update: Callable[..., Value]


class StepSums:
    """A plan of sums. Once each is asked for, the loop must stack the values in `stacks` and
    carry the `accumulators`, and leave what came of them in `stacks` and `totals`.

    invariant: the step's values that never change; `outside` gives one outside the loop.
    frugal: stack nothing, since the user has asked to save memory.
    """

    def __init__(
        self,
        length: Dim,
        batch: Dim,
        invariant: Collection[Var],
        outside: Callable[[Var], Value],
        frugal: bool,
    ) -> None:
        self.length, self.batch, self.frugal = length, batch, frugal
        self.invariant, self.outside = invariant, outside
        self.stacks: dict[Var, Any] = {}
        self.accumulators: list[Accumulator] = []
        self.totals: list[Value] = []
        self._plans: dict[Var, Later] = {}
        self._undecided: list[Callable[[], None]] = []

    def of(self, cotangents: list[Var]) -> list[Later]:
        plans = [self._total(var) for var in cotangents]
        for decide in self._undecided:
            decide()
        return plans

    def _total(self, var: Var) -> Later:
        if var not in self._plans:
            plans = [self._term(term) for term in self._terms(var)]
            self._plans[var] = cache(lambda: reduce(add, [plan() for plan in plans]))
        return self._plans[var]

    def _terms(self, var: Var) -> list[Var]:
        terms, pending, seen = [], [var], set()
        while pending:
            var = pending.pop()
            if var.node and var.node.primitive is ew.add and var not in seen:
                pending += var.node.inputs
            else:
                terms.append(var)
            seen.add(var)
        return terms

    def _term(self, var: Var) -> Later:
        node = var.node
        if var in self.invariant:
            return lambda: self._repeated(var)
        if node is None:
            return self._reduction(var, ())
        if (kept := self._coefficients(node)) is not None:
            plans = [
                partial(self.outside, x) if place in kept else self._total(x)
                for place, x in enumerate(node.inputs)
            ]
            return lambda: bind(node.primitive, tuple(plan() for plan in plans), node.params)[0]
        if node.primitive is matmul:
            return self._product(var, *node.inputs)
        if node.primitive is scatter and node.params["mode"] == "add":
            return self._scatter(node)
        if node.primitive is reduce_sum:
            return self._reduction(node.inputs[0], node.params["axes"])
        return self._reduction(var, ())

    def _coefficients(self, node: Node) -> list[int] | None:
        """The places of the invariant operands of a node that is linear in all its others."""
        fixed = [place for place, var in enumerate(node.inputs) if var in self.invariant]
        if node.primitive in _LINEAR:
            return [] if node.inputs[0].dtype in dtypes.INEXACT else None
        if node.primitive is matmul and fixed:
            return fixed
        place = _COEFFICIENT.get(node.primitive)  # type: ignore[call-overload]
        return [place] if place in fixed else None

    def _repeated(self, var: Var) -> Value:
        value, node = self.outside(var), behind(var, _RELABELS).node
        if node and node.primitive is shapes.constant and not node.params["value"].data.any():
            return value
        return chain(counted(self.length, var.dtype), value)

    def _product(self, result: Var, a: Var, b: Var) -> Later:
        *stack, rows, columns = result.shape
        inner = a.shape[-1]
        groups = 1 if stack else self._groups(inner)
        # A low bound on a named batch, since with few rows a product at every step is slow.
        operands = estimate(inner // groups * (rows + columns), SMALL_SIZE)
        if operands > estimate(rows * columns) and groups != 1:
            return self._product_by_group(a, b, groups)
        if operands > estimate(rows * columns) or self.frugal:
            return self._accumulated(result.shape, lambda x: x, result)
        left, right = self._stacked(a), self._stacked(b)

        def joined(x: Value) -> Value:
            """From (steps, *stack, inner, n) to (*stack, steps * inner, n)."""
            shape = (*stack, self.length * inner, x.shape[-1])
            return shapes.reshaped(shapes.move_axis(x, 0, len(stack)), shape)

        return lambda: matmul(matrix_transpose(joined(matrix_transpose(left()))), joined(right()))

    def _product_by_group(self, a: Var, b: Var, groups: Dim) -> Later:
        def grouped(x: Value) -> Value:
            return shapes.reshaped(x, (groups, x.shape[0] // groups, x.shape[1]))

        def products(a: Value, b: Value) -> Value:
            return matmul(matrix_transpose(grouped(matrix_transpose(a))), grouped(b))

        return self._accumulated((groups, a.shape[0], b.shape[1]), products, a, b, summed=(0,))

    def _scatter(self, node: Node) -> Later:
        base, update, *indices = node.inputs
        before = self._total(base)
        if self.frugal or elements(update) > 4 * elements(base):
            wide = dtypes.accumulator(base.dtype)

            def add_rows(total: Value, update: Value, *indices: Value) -> Value:
                return scatter(total, astype(update, wide), *indices, **node.params)

            total = self._carried(Type(wide, base.shape), (update, *indices), add_rows)
            return lambda: before() + astype(total(), base.dtype)
        stacks = [self._stacked(var) for var in (update, *indices)]
        return lambda: scatter(before(), *[stack() for stack in stacks], **node.params)

    def _reduction(self, var: Var, axes: tuple[int, ...]) -> Later:
        """The plan waits until it is known whether `var` is stacked for some other sum."""
        plans = []

        def decide() -> None:
            if behind(var, _RELABELS) in self.stacks:
                stack = self._stacked(var)
                plans.append(lambda: reduce_sum(stack(), axes=(0, *(axis + 1 for axis in axes))))
            else:
                plans.append(self._reduction_by_group(var, axes))

        self._undecided.append(decide)
        return lambda: plans[0]()

    def _reduction_by_group(self, var: Var, axes: tuple[int, ...]) -> Later:
        kept = shapes.without(var.shape, axes)
        groups = self._groups(var.shape[0]) if 0 in axes else 1
        if groups == 1:
            return self._accumulated(kept, lambda x: _summed(x, axes), var)
        shape = (groups, var.shape[0] // groups, *var.shape[1:])

        def within_groups(x: Value) -> Value:
            return _summed(shapes.reshaped(x, shape), tuple(axis + 1 for axis in axes))

        return self._accumulated((groups, *kept), within_groups, var, summed=(0,))

    def _groups(self, size: Dim) -> Dim:
        """The batch, if an axis of this size could be made of its rows."""
        divides = self.batch != 0 and size // self.batch * self.batch == size
        return self.batch if divides else 1

    def _accumulated(
        self, shape: Shape, term: Callable[..., Value], *operands: Var, summed: tuple[int, ...] = ()
    ) -> Later:
        dtype = operands[0].dtype
        wide = dtypes.accumulator(dtype)
        total = self._carried(
            Type(wide, shape), operands, lambda total, *values: total + astype(term(*values), wide)
        )
        return lambda: astype(_summed(total(), summed), dtype)

    def _carried(self, type: Type, operands: tuple[Var, ...], update: Any) -> Later:
        place = len(self.accumulators)
        self.accumulators.append(Accumulator(type, operands, update))
        return lambda: self.totals[place]

    def _stacked(self, var: Var) -> Later:
        """The values that `var` takes, along a new first axis."""
        node: Any = var.node
        if var in self.invariant:
            return lambda: shapes.broadcast(self.outside(var), shape=(self.length, *var.shape))
        if behind(var, _RELABELS) is var:
            self.stacks.setdefault(var, None)
            return lambda: self.stacks[var]
        operand = self._stacked(node.inputs[0])
        return lambda: node.primitive.batch(self.length, [operand()], [True], **node.params)


def _summed(x: Value, axes: tuple[int, ...]) -> Value:
    single = product(x.shape[axis] for axis in axes) == 1
    return shapes.reshaped(x, shapes.without(x.shape, axes)) if single else reduce_sum(x, axes=axes)
