"""Telling that two steps differ only in where their arrays lie, and so can share their kernels."""

from collections.abc import Hashable
from typing import NamedTuple

from rabbet.base.sizes import Dim, fixed_part
from rabbet.schedule.buffers import Storage, StridedView
from rabbet.schedule.steps import Call, Expr, Loop, Product


class Pattern(NamedTuple):
    """`key` is all that a generator may read of a step, with a number for each storage, and with
    each address counted from that storage's origin. So the steps that read element 3 and element 4
    of one array have one key, and kernels made for the first serve the second by a moved pointer.
    """

    key: Hashable
    origins: dict[Storage, int]  # in elements, in the order of the storages' numbers


def pattern_of(step: Loop | Call) -> Pattern:
    origins: dict[Storage, int] = {}
    storages: dict[Storage, int] = {}
    numbers: dict[Expr, int] = {}
    parts: list[Hashable] = [type(step).__name__]

    def place(storage: Storage, address: Dim) -> Hashable:
        if storage not in origins:
            origins[storage], storages[storage] = fixed_part(address), len(storages)
        origin = origins[storage]
        return storages[storage], address - origin if origin else address

    def view(x: StridedView) -> Hashable:
        return place(x.storage, x.offset), x.dtype, x.shape, x.strides

    if isinstance(step, Loop):
        for x in step.expressions():
            numbers[x] = len(numbers)
            if x.kind == "load":
                detail: Hashable = place(x.detail, x.address), x.strides
            else:  # The text keeps 0.0 and -0.0 apart.
                detail = repr(x.detail) if x.kind == "number" else x.detail, x.address
            parts.append((x.kind, x.dtype, detail, *[numbers[y] for y in x.operands]))
        for pairs in (step.inner, step.outer, step.checks):
            parts.append(tuple([(numbers[pair[0]], numbers[pair[1]]) for pair in pairs]))
        parts.append(tuple(step.axes))
    if isinstance(step, Call | Product):
        node, results = step.node, step.results if isinstance(step, Call) else step.side_results
        parts += [node.primitive, repr(node.params), *[x.type for x in node.inputs + node.outputs]]
        parts += [tuple(map(view, step.operands)), tuple(map(view, results))]
    return Pattern(tuple(parts), origins)
