"""Adding up the cotangents of a value in a form that compiles well."""

from typing import Any, NamedTuple

from rabbet.base.dtypes import HALF, float32
from rabbet.base.sizes import estimate
from rabbet.graph.builder import Source, thread
from rabbet.graph.nodes import Primitive
from rabbet.graph.values import Type, Value
from rabbet.primitives.indexing import gather, scatter
from rabbet.primitives.pointwise import astype
from rabbet.primitives.shapes import (
    broadcast,
    concat,
    constant,
    full,
    identity,
    resized,
    slice_,
    update_slice,
)

READS = (slice_, gather)


class Part(NamedTuple):
    """The cotangent of what a slice or a gather read."""

    primitive: Primitive
    cotangent: Value
    indices: tuple[Value, ...]
    params: dict[str, Any]
    source: Source | None


class Cotangents:
    """Running totals, by value.

    A part waits until its total is asked for and is then added into it, so that it costs its own
    size, and not that of an array of zeros around it.
    """

    def __init__(self) -> None:
        self._whole: dict[Value, Value] = {}
        self._parts: dict[Value, list[Part]] = {}

    def add(self, value: Value, cotangent: Value) -> None:
        if parts := parts_of(cotangent):
            self._parts.setdefault(value, []).extend(parts)
            return
        total = self._whole.get(value)
        self._whole[value] = cotangent if total is None else total + cotangent

    def add_part(self, value: Value, part: Part) -> None:
        self._parts.setdefault(value, []).append(part)

    def pop(self, value: Value) -> Value | None:
        """The finished total, or None where nothing was added."""
        total, parts = self._whole.pop(value, None), self._parts.pop(value, None)
        if parts is None:
            return total
        thread.source = parts[0].source
        joined = _joined(value.type, parts, gaps=total is None)
        if joined is not None:
            return joined if total is None else total + joined
        type = value.type
        if total is None and type.dtype in HALF and any(map(_may_pile_up, parts)):
            type = Type(float32, type.shape)
        for part in parts:
            thread.source = part.source
            part = part._replace(cotangent=astype(part.cotangent, type.dtype))
            total = _add_into(total, type, part)
        return total and astype(total, value.dtype)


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


def _may_pile_up(part: Part) -> bool:
    """Whether it has indices enough for their duplicates to stall a sum in a half type."""
    return part.primitive is gather and estimate(part.indices[0].type.size) >= 64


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
            pieces.append(sum(windows[place][1:], windows[place][0]))
    return concat(*pieces, axis=axis)
