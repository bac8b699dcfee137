"""Adding up the cotangents of a value in a form that compiles well."""

from typing import Any, NamedTuple

from rabbet.base.dtypes import HALF, accumulator, float32
from rabbet.base.sizes import Dim, product
from rabbet.graph.builder import Source, thread
from rabbet.graph.nodes import Primitive
from rabbet.graph.values import Type, Value
from rabbet.primitives.elementwise import equal
from rabbet.primitives.indexing import gather, scatter
from rabbet.primitives.pointwise import astype, cast, where
from rabbet.primitives.reductions import reduce_min
from rabbet.primitives.rows import sparse_lookup
from rabbet.primitives.shapes import (
    broadcast,
    broadcast_to,
    concat,
    constant,
    full,
    identity,
    iota,
    reshaped,
    resized,
    slice_,
    update_slice,
)

# Those whose cotangent is a Part, and of which kind.
READS = {slice_: slice_, gather: gather, sparse_lookup: gather}


class Part(NamedTuple):
    """The cotangent of what a slice or a gather read."""

    primitive: Primitive
    cotangent: Value
    indices: tuple[Value, ...]
    params: dict[str, Any]
    source: Source | None


class Rows(NamedTuple):
    """A cotangent that is zero but for a row at each index. Those of equal indices add up."""

    indices: Value
    values: Value


class Cotangents:
    """Running totals, by value.

    A part waits until its total is asked for and is then added into it, so that it costs its own
    size, and not that of an array of zeros around it.
    """

    def __init__(self) -> None:
        self._whole: dict[Value, list[Value]] = {}
        self._parts: dict[Value, list[Part]] = {}

    def add(self, value: Value, cotangent: Value) -> None:
        if parts := parts_of(cotangent):
            self._parts.setdefault(value, []).extend(parts)
            return
        terms = self._whole.get(value)
        if terms is None:
            self._whole[value] = [cotangent]
        elif len(terms) == 1 and terms[0].dtype in HALF:
            terms.append(cotangent)  # A third term would decide the dtype of their sum.
        else:
            self._whole[value] = [_summed([*terms, cotangent])]

    def add_part(self, value: Value, part: Part) -> None:
        self._parts.setdefault(value, []).append(part)

    def move(self, old: Value, new: Value) -> None:
        """Add one value's total to another's, with its parts still apart."""
        for term in self._whole.pop(old, ()):
            self.add(new, term)
        for part in self._parts.pop(old, ()):
            self.add_part(new, part)

    def only_parts(self, value: Value) -> list[Part] | None:
        """The parts, if nothing else has been added."""
        return None if value in self._whole else self._parts.get(value)

    def pop(self, value: Value) -> Value | None:
        """The finished total, or None where nothing was added."""
        terms, parts = self._whole.pop(value, []), self._parts.pop(value, None)
        if parts is not None:
            thread.source = parts[0].source
            joined = _joined(value.type, parts, gaps=not terms)
            terms = [_with_parts(value.type, terms, parts)] if joined is None else [*terms, joined]
        if len(terms) == 1 and value.dtype not in HALF:
            return terms[0]
        return astype(_summed(terms), value.dtype) if terms else None


def _summed(terms: list[Value]) -> Value:
    """Half types add up in float32, except for two of them, whose sum is rounded once anyway."""
    if len(terms) > 2 or terms[0].dtype != terms[-1].dtype:
        terms = [astype(term, accumulator(term.dtype)) for term in terms]
    return sum(terms[1:], terms[0])


def _with_parts(type: Type, terms: list[Value], parts: list[Part]) -> Value:
    if type.dtype in HALF and _may_pile_up(type, terms, parts):
        type = Type(float32, type.shape)
    total = _summed([astype(term, type.dtype) for term in terms]) if terms else None
    for part in parts:
        thread.source = part.source
        if type.dtype in HALF and part.primitive is gather:
            part = _with_duplicates_summed(part)
        total = _add_into(total, type, part._replace(cotangent=astype(part.cotangent, type.dtype)))
    assert total is not None
    return total


def _with_duplicates_summed(part: Part) -> Part:
    """The first of equal indices gets their sum, made in float32, and the others get zeros."""
    rows, shape = part.cotangent, part.indices[0].shape
    if (count := product(shape)) <= 2:
        return part
    firsts = broadcast_to(iota(size=count), (count, count))
    for index in part.indices:
        same = equal(reshaped(index, (count, 1)), reshaped(index, (count,)))
        firsts = where(same, firsts, count)
    first = reshaped(reduce_min(firsts, axes=(1,)), shape)
    zeros = full((count, *rows.shape[len(shape) :]), 0, float32)
    sums = scatter(zeros, astype(rows, float32), first, axes=(0,), mode="add")
    return part._replace(cotangent=reshaped(sums, rows.shape))


def parts_of(cotangent: Value) -> list[Part] | None:
    """The rows of a cotangent whose graph shows that it adds them to zeros, and nothing else."""
    parts, node = [], getattr(cotangent, "node", None)
    while node is not None and node.primitive is scatter and node.params["mode"] == "add":
        base, rows, *indices = node.inputs
        params = {"axes": node.params["axes"]}
        parts.append(Part(gather, rows, tuple(indices), params, node.source))
        node = base.node
    while node is not None and node.primitive in (broadcast, identity):
        node = node.inputs[0].node
    zeros = node is not None and node.primitive is constant and not node.params["value"].data.any()
    return parts[::-1] if zeros else None


def rows_of(parts: list[Part] | None) -> Rows | None:
    """The parts as one list of rows, if each is that of a gather along the first axis."""
    if not parts or any(p.primitive is not gather or p.params["axes"] != (0,) for p in parts):
        return None
    indices, values = [], []
    dtype = max((part.cotangent.dtype for part in parts), key=lambda each: each.itemsize)
    for _, rows, (index,), _, _ in parts:
        indices.append(reshaped(index, (index.type.size,)))
        values.append(reshaped(astype(rows, dtype), (index.type.size, *rows.shape[index.ndim :])))
    if len(parts) == 1:
        return Rows(indices[0], values[0])
    return Rows(concat(*indices, axis=0), concat(*values, axis=0))


def rows_behind(cotangent: Value) -> Rows | None:
    """The rows that a traced cotangent adds to zeros, in float32 if it is then narrowed."""
    node = getattr(cotangent, "node", None)
    narrowed = node is not None and node.primitive is cast and cotangent.dtype in HALF
    return rows_of(parts_of(node.inputs[0] if node and narrowed else cotangent))


def _may_pile_up(type: Type, terms: list[Value], parts: list[Part]) -> bool:
    """Whether one element may get terms enough for a sum in a half type to lose some."""
    if len(terms) + len(parts) > 2 or any(term.dtype != type.dtype for term in terms):
        return True
    # A few indices are not worth a float32 copy of the whole table.
    return any(p.primitive is gather and not _is_few(p.indices[0].type.size) for p in parts)


def _is_few(count: Dim) -> bool:
    return isinstance(count, int) and count < 64


def _add_into(total: Value | None, type: Type, part: Part) -> Value:
    target = full(type.shape, 0, type.dtype) if total is None else total
    if part.primitive is gather:
        return scatter(target, part.cotangent, *part.indices, axes=part.params["axes"], mode="add")
    update = part.cotangent if total is None else slice_(total, **part.params) + part.cotangent
    return update_slice(target, update, starts=part.params["starts"], steps=part.params["steps"])


def _joined(type: Type, parts: list[Part], gaps: bool) -> Value | None:
    """Slices that lie side by side along one axis, as a split's do, in one concat."""
    if len(parts) < 2 or any(part.primitive is not slice_ for part in parts):
        return None
    cut = {
        axis
        for part in parts
        for axis, size in enumerate(type.shape)
        if part.cotangent.shape[axis] != size
    }
    if len(cut) != 1 or any(step != 1 for part in parts for step in part.params["steps"]):
        return None
    (axis,) = cut
    windows: dict[tuple[Any, Any], list[Value]] = {}
    for part in parts:
        window = (part.params["starts"][axis], part.cotangent.shape[axis])
        windows.setdefault(window, []).append(part.cotangent)
    end = (type.shape[axis], 0)
    if not all(isinstance(size, int) for window in (*windows, end) for size in window):
        return None
    order = sorted(windows)
    ends = [0, *(start + count for start, count in order)]
    spaces = [start - before for (start, _), before in zip([*order, end], ends)]
    if min(spaces) < 0 or (any(spaces) and (not gaps or len(order) < 2)):
        return None
    pieces = []
    for space, place in zip(spaces, [*order, None]):
        if space:
            pieces.append(full(resized(type.shape, axis, space), 0, type.dtype))
        if place is not None:
            pieces.append(astype(_summed(windows[place]), type.dtype))
    return concat(*pieces, axis=axis)
