"""The accumulators of a loop's reductions, in registers or in the first-level cache."""

import copy
from collections.abc import Callable, Sequence

from rabbet.base import dtypes
from rabbet.base.dtypes import DType
from rabbet.base.sizes import Dim, at_most
from rabbet.kernels import scalars
from rabbet.kernels.builder import Builder
from rabbet.kernels.evaluate import Evaluator
from rabbet.kernels.ir import Reg
from rabbet.schedule.steps import Expr

_MOST_TERMS = 1024  # a float32 sum of more, one after another, is kept in float64


class Sums:
    """An accumulator for each of `totals`, into which `terms` values go."""

    def __init__(
        self, builder: Builder, totals: Sequence[Expr], lanes: int, terms: Dim, running: bool
    ) -> None:
        self.builder, self.totals, self.lanes, self.running = builder, totals, lanes, running
        self.long = not (running or at_most(terms, _MOST_TERMS))
        self.values: Callable[[], list[Reg]]
        self.assign: Callable[[Sequence[Reg]], None]

    def dtype(self, total: Expr) -> DType:
        dtype = dtypes.accumulator(total.dtype)
        widens = self.long and dtype == dtypes.float32 and total.detail.combine.name == "add"
        return dtypes.float64 if widens else dtype

    def neutral(self, total: Expr) -> Reg:
        dtype = self.dtype(total)
        # A running sum's first element is its operand's, even where that is -0.0.
        first = -0.0 if total.detail.combine.name == "add" else 1
        number = first if self.running else total.detail.neutral(dtype)
        return self.builder.literal(number, dtype, self.lanes)

    def in_registers(self) -> "Sums":
        builder = self.builder
        variables = [builder.variable(self.neutral(total)) for total in self.totals]

        def assign(values: Sequence[Reg]) -> None:
            for variable, value in zip(variables, values):
                builder.set(variable, value)

        self.values, self.assign = lambda: list(map(builder.get, variables)), assign
        return self

    def in_memory(self, count: int) -> Callable[[Dim], "Sums"]:
        """Room for `count` lanes, as a function from a first lane to the accumulators there."""
        builder, types = self.builder, list(map(self.dtype, self.totals))
        rooms = [builder.local(count * dtype.itemsize) for dtype in types]

        def held_at(index: Dim) -> Sums:
            def assign(values: Sequence[Reg]) -> None:
                for room, value in zip(rooms, values):
                    builder.store(room, index, value)

            sums = copy.copy(self)
            sums.values = lambda: [
                builder.load(r, index, t, self.lanes) for r, t in zip(rooms, types)
            ]
            sums.assign = assign
            return sums

        return held_at

    def clear(self) -> None:
        self.assign(list(map(self.neutral, self.totals)))

    def combiner(self, total: Expr) -> Callable[[Reg, Reg], Reg]:
        return scalars.binary(total.detail.combine.name)

    def add(self, point: Evaluator, mask: Reg | None) -> None:
        """Take in a point's terms: with `mask`, only those of the lanes that exist."""
        builder, results = self.builder, []
        for total, before in zip(self.totals, self.values()):
            term = total.operands[0]
            factors = term.kind == "apply" and term.detail.name in ("multiply", "chain")
            fused = total.detail.name == "reduce_sum" and term.dtype == before.dtype
            if factors and fused and term.dtype in dtypes.FLOAT:
                a, b = map(point, term.operands)
                after = builder.fma(a, b, before)
                if term.detail.name == "chain":
                    after = builder.select(a.eq(0), before, after)
            else:
                after = self.combiner(total)(before, point(term).convert(before.dtype))
            results.append(after if mask is None else builder.select(mask, after, before))
        self.assign(results)

    def absorb(self, other: "Sums") -> None:
        pairs = zip(self.totals, self.values(), other.values())
        self.assign([self.combiner(total)(a, b.convert(a.dtype)) for total, a, b in pairs])

    def narrowed(self, values: Sequence[Reg]) -> list[Reg]:
        """Accumulated values, rounded to the totals' dtypes."""
        return [
            x if x.dtype == total.dtype else scalars.apply("cast", (x,), (x.dtype,), total.dtype)
            for total, x in zip(self.totals, values)
        ]
