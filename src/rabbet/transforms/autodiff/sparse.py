"""The gradient of a table, kept as the rows that were looked up."""

import copy
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self, TypeGuard

from rabbet import arrays as rb
from rabbet.arrays.core import Array, wrap
from rabbet.arrays.devices import alongside
from rabbet.arrays.handle import peek, read
from rabbet.base import dtypes
from rabbet.graph.builder import Source, level, thread
from rabbet.graph.interpreter import build, replay
from rabbet.graph.nodes import Application, Primitive
from rabbet.graph.values import Value
from rabbet.primitives.calls import custom_call
from rabbet.primitives.cotangents import Cotangents, Part, Rows, rows_behind, rows_of
from rabbet.primitives.indexing import gather, scatter
from rabbet.primitives.pointwise import astype, widened
from rabbet.primitives.rows import TRANSPARENT, first_occurrence, sparse_tables
from rabbet.primitives.shapes import full, full_like, identity
from rabbet.transforms.autodiff.lasting_tape import LastingTape
from rabbet.transforms.leaves import finished


class SparseGradient(Array):
    """An array that is zero outside some rows. Code that does not know this sees the whole array,
    which is made when it is first read. Once it is written to, it is dense like any other.

    `values` has a row for each of `indices`, and those of equal indices add up. Or else `indices`
    is a mask of the rows that were looked up, and `values` is the whole array.
    """

    indices: Array
    values: Array

    def __init__(self, indices: Array, values: Array, rows: Any) -> None:
        self.indices, self.values, self._rows = indices, values, rows
        self._whole: Array | None = None
        self._unwritten: Value | None = None  # the first value of `_whole`
        if thread.unwatched is None:  # Later would be too late for a trace or a tape to see it.
            self._expand()

    def _expand(self) -> Array:
        values = read(self.values)
        if self.is_masked:
            whole = identity(values)
        else:
            zeros = full((self._rows, *values.shape[1:]), 0, dtypes.accumulator(values.dtype))
            total = scatter(zeros, widened(values), read(self.indices), axes=(0,), mode="add")
            whole = astype(total, values.dtype)
        self._unwritten, self._whole = whole, wrap(whole)
        return self._whole

    @property
    def _value(self) -> Any:
        if self._whole is None:
            with level(None):
                return self._expand()._value
        return self._whole._value

    @_value.setter
    def _value(self, value: Any) -> None:
        assert self._whole is not None, "every writer reads first"
        self._whole._value = value

    @property
    def _is_written(self) -> bool:
        """Outside any trace. jit guards this, since a program may read only the parts."""
        return self._whole is not None and self._whole._value is not self._unwritten

    @property
    def is_masked(self) -> bool:
        return self.indices.dtype == dtypes.bool_

    @property
    def dtype(self) -> dtypes.DType:
        return self.values.dtype if self._whole is None else super().dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        return (self._rows, *self.values.shape[1:]) if self._whole is None else super().shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def device(self) -> str:
        return self.values.device if self._whole is None else super().device

    def with_values(self, values: Array) -> "SparseGradient":
        return SparseGradient(self.indices, values, self._rows)

    def coalesced(self) -> Array:
        """Values of which the first for each index has the total, and any others are zero."""
        return self.values if self.is_masked else wrap(self._totals()[0])

    def totals(self) -> Array:
        """For each index, its row of the whole array."""
        totals, firsts = self._totals()
        return wrap(gather(totals, firsts, axes=(0,)))

    def _totals(self) -> tuple[Value, Value]:
        values, firsts = widened(read(self.values)), first_occurrence(read(self.indices))
        totals = scatter(full_like(values, 0), values, firsts, axes=(0,), mode="add")
        return astype(totals, self.values.dtype), firsts

    def mask(self) -> Array:
        """For each row, whether it was looked up."""
        if self.is_masked:
            return self.indices
        return rb.zeros(self._rows, rb.bool, device=self.device).at[self.indices].set(True)

    def _scaled(self, operator: Callable[[Array, Any], Array], factor: Any) -> Array:
        if is_sparse(self) and (type(factor) in (int, float) or getattr(factor, "ndim", 1) == 0):
            return self.with_values(operator(self.values, factor))
        return operator(self, factor)

    def __mul__(self, other: Any, /) -> Array:
        return self._scaled(Array.__mul__, other)

    def __rmul__(self, other: Any, /) -> Array:
        return self._scaled(Array.__rmul__, other)

    def __truediv__(self, other: Any, /) -> Array:
        return self._scaled(Array.__truediv__, other)

    def __neg__(self) -> Array:
        return self * -1

    def __add__(self, other: Any, /) -> Array:
        alike = is_sparse(self) and is_sparse(other) and self.shape == other.shape
        if not alike:
            return Array.__add__(self, other)
        if self.is_masked or other.is_masked:
            return SparseGradient(self.mask() | other.mask(), rb.add(self, other), self._rows)
        indices = rb.concat([self.indices, other.indices])
        return SparseGradient(indices, rb.concat([self.values, other.values]), self._rows)

    def copy(self) -> Array:
        return self.with_values(self.values.copy()) if is_sparse(self) else super().copy()

    def __copy__(self) -> Any:
        return self.copy()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        return Array, (Array(self),)

    def _tree_parts(self) -> tuple[Iterable[str], Iterable[Array], Any]:
        """So that it goes in and out of a jitted function as it is."""
        if is_sparse(self):
            return ("indices", "values"), (self.indices, self.values), self._rows
        assert self._whole is not None
        current = peek(self._whole) is peek(self)  # A trace keeps its writes to itself.
        return ("whole",), (self._whole if current else super().copy(),), None

    @classmethod
    def _tree_unflatten(cls, keys: Sequence[str], children: list[Array], rows: Any) -> Self:
        if len(children) == 2:
            return cls(children[0], children[1], rows)
        self = object.__new__(cls)
        (self._whole,), self._unwritten = children, None
        return self


def is_sparse(gradient: Any) -> TypeGuard[SparseGradient]:
    """Whether its `indices` and `values` tell all that it holds."""
    if type(gradient) is not SparseGradient:
        return False
    return gradient._whole is None or peek(gradient) is gradient._unwritten


class SparseTape(LastingTape):
    """It keeps the cotangent of a sparse table as rows, so that eagerly no whole one is made."""

    def __init__(self, sources: Iterable[Value | None]) -> None:
        super().__init__(sources)
        self._tables: set[Value] = set()
        self._rows: dict[Value, Rows] = {}

    def gradients(
        self,
        outputs: Sequence[Value],
        cotangents: Sequence[Value | None],
        likes: Sequence[Value],
        keep: bool,
    ) -> list[Array]:
        """What `backward` gives, as arrays for the user."""
        tape = copy.copy(self)  # Threads may share a tape that is kept.
        tape._tables, tape._rows = sparse_tables(self.entries), {}
        found = zip(tape.backward(outputs, cotangents, keep), self.sources, likes)
        return [
            _as_gradient(tape._rows[source], like) if source in tape._rows else finished(g, like)
            for g, source, like in found
        ]

    def _total(self, totals: Cotangents, source: Value) -> Value | None:
        if source in self._tables and (rows := rows_of(totals.only_parts(source))):
            self._rows[source] = rows
            return None
        return totals.pop(source)

    def _reverse(
        self, totals: Cotangents, primitive: Primitive, step: Application, source: Source | None
    ) -> None:
        tables = self._tables
        if tables and primitive in TRANSPARENT and step.outputs[0] in tables:
            totals.move(step.outputs[0], step.inputs[0])
        elif tables and not tables.isdisjoint(step.inputs) and _hides_lookups(primitive, step):
            targets = [(value, value in tables) for value in step.inputs]
            cotangents = [totals.pop(value) for value in step.outputs]
            if any(cotangents):
                _reverse_by_graph(totals, primitive, self._saved(step), cotangents, targets)
        else:
            super()._reverse(totals, primitive, step, source)


def _hides_lookups(primitive: Primitive, step: Application) -> bool:
    """Whether it is a call of a graph, as a checkpoint, a scan or a jitted function is."""
    calls = "graph" in step.params or "body" in step.params
    return calls and primitive is not custom_call


def _reverse_by_graph(
    totals: Cotangents,
    primitive: Primitive,
    step: Application,
    cotangents: list[Value | None],
    targets: list[tuple[Value, bool]],
) -> None:
    """Trace the gradient rule, so that the rows can be taken from before it adds them to zeros.

    `targets` has each input as the tape knows it, and whether it is a sparse table.
    """
    operands = [*step.inputs, *step.outputs, *filter(None, cotangents)]
    receivers: list[tuple[Value, bool]] = []

    def rule(*values: Value) -> list[Value]:
        assert primitive.gradient is not None
        rest, results = iter(values), list[Value]()
        inputs, outputs = (tuple([next(rest) for _ in side]) for side in step[:2])
        traced = step._replace(inputs=inputs, outputs=outputs)
        found = primitive.gradient(traced, *[g and next(rest) for g in cotangents])
        for (value, is_table), needed, cotangent in zip(targets, step.needs, found, strict=True):
            if needed and cotangent is not None:
                rows = rows_behind(cotangent) if is_table else None
                receivers.append((value, rows is not None))
                results += rows or [cotangent]
        return results

    results = iter(replay(build(rule, [value.type for value in operands]), operands))
    for value, as_rows in receivers:
        if as_rows:
            indices, rows = next(results), next(results)
            totals.add_part(value, Part(gather, rows, (indices,), {"axes": (0,)}, None))
        else:
            totals.add(value, next(results))


def _as_gradient(rows: Rows, like: Value) -> SparseGradient:
    indices, values = (wrap(alongside(identity(x), like)) for x in rows)
    return SparseGradient(indices, values.astype(like.dtype, copy=False), like.shape[0])
