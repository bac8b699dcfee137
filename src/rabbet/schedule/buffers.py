"""Where values live: blocks of memory, and strided views of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from rabbet.base.dtypes import DType
from rabbet.base.sizes import Dim, Shape, dense_strides
from rabbet.graph.nodes import Node
from rabbet.graph.values import Type
from rabbet.primitives import shapes

Role = Literal["input", "output", "constant", "temporary", "arena", "scratch", "counters", "status"]


@dataclass(eq=False)
class Storage:
    """A block of memory.

    role: "input" or "output", whose position is `key`; "constant", whose Literal is `key`;
    "temporary", `offset` bytes into `base`; or what temporaries lie in: the program's "arena", or
    one thread's "scratch". The others are a back end's own.
    """

    type: Type
    role: Role
    key: Any = None
    base: "Storage | None" = None
    offset: Dim = 0

    def whole(self) -> "StridedView":
        return StridedView(self, self.type.shape, dense_strides(self.type.shape), 0)

    def located(self) -> tuple["Storage", Dim]:
        """The outermost block that holds this one, and the distance into it in bytes."""
        storage = self
        offset: Dim = 0
        while storage.base is not None:
            storage, offset = storage.base, storage.offset + offset
        return storage, offset


class StridedView(NamedTuple):
    """Element i is at offset + strides . i, counted in elements."""

    storage: Storage
    shape: Shape
    strides: Shape
    offset: Dim

    @property
    def dtype(self) -> DType:
        return self.storage.type.dtype

    @property
    def dense(self) -> bool:
        pairs = zip(self.shape, self.strides, dense_strides(self.shape))
        return 0 in self.shape or all(size == 1 or a == b for size, a, b in pairs)

    def address(self, index: Sequence[Dim]) -> Dim:
        total = self.offset
        for position, stride in zip(index, self.strides):
            if position != 0 and stride != 0:
                total = total + position * stride
        return total

    def window(self, starts: Shape, steps: Shape, shape: Shape) -> "StridedView":
        strides = tuple([stride * step for stride, step in zip(self.strides, steps)])
        return StridedView(self.storage, shape, strides, self.address(starts))

    def part(self, axis: int, start: Dim, count: Dim) -> "StridedView":
        offset = self.offset + start * self.strides[axis]
        return StridedView(
            self.storage, shapes.resized(self.shape, axis, count), self.strides, offset
        )

    def row(self, *index: Dim) -> "StridedView":
        """What lies at a position along the first axes."""
        shape, strides = self.shape[len(index) :], self.strides[len(index) :]
        return StridedView(self.storage, shape, strides, self.address(index))

    def permuted(self, axes: Sequence[int]) -> "StridedView":
        shape, strides = (tuple([sizes[axis] for axis in axes]) for sizes in self[1:3])
        return StridedView(self.storage, shape, strides, self.offset)

    def reshaped(self, shape: Shape) -> "StridedView | None":
        """The same elements in another shape, if strides can express that."""
        if shape == self.shape:
            return self
        if self.dense:
            return StridedView(self.storage, shape, dense_strides(shape), self.offset)
        runs: list[tuple[Dim, Dim]] = []
        for size, stride in zip(self.shape, self.strides):
            if size != 1:
                joins = bool(runs) and runs[-1][1] == size * stride
                runs.append((runs.pop()[0] * size if joins else size, stride))
        strides: list[Dim] = []
        for size in reversed(shape):
            if size == 1:
                strides.append(0)
                continue
            if not runs or runs[-1][0] % size != 0:
                return None
            left, stride = runs.pop()
            strides.append(stride)
            if left != size:
                runs.append((left // size, stride * size))
        return StridedView(self.storage, shape, tuple(reversed(strides)), self.offset)

    def in_shape(self, shape: Shape) -> "StridedView":
        view = self.reshaped(shape)
        assert view, "a value is only moved where its shape fits"
        return view

    def through(self, views: Sequence[Node]) -> "StridedView | None":
        """The result of these view nodes in turn, if strides can express it."""
        view = self
        for node in views:
            shape = node.outputs[0].shape
            if node.primitive is shapes.transpose:
                view = view.permuted(node.params["axes"])
            elif node.primitive is shapes.slice_:
                view = view.window(**node.params)
            elif node.primitive is shapes.broadcast:
                own = [0 if size == 1 else stride for size, stride in zip(view.shape, view.strides)]
                view = view._replace(shape=shape, strides=(*[0] * (len(shape) - len(own)), *own))
            elif reshaped := view.reshaped(shape):
                view = reshaped
            else:
                return None
        return view


def split_by(sizes: Sequence[Dim], shape: Sequence[Dim]) -> list[list[Dim]] | None:
    """Each of `sizes` in factors, so that every axis of `shape` is a run of factors too."""
    wanted = [size for size in reversed(shape) if size != 1]
    factors: list[list[Dim]] = []
    for size in sizes:
        factors.append([])
        while size != 1:
            if not wanted:
                return None
            other = wanted.pop()
            factor = other if size % other == 0 else size if other % size == 0 else None
            if factor is None:
                return None
            factors[-1].append(factor)
            size = size // factor
            if other != factor:
                wanted.append(other // factor)
    return None if wanted else factors
