"""Tensors share memory and arrays do not, so a write through a view is passed on by hand."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.convert import as_value
from rabbet.arrays.core import wrap
from rabbet.base import dtypes
from rabbet.graph.values import Type
from rabbet.interop.pytorch.errors import Unsupported
from rabbet.primitives.composite import Composite
from rabbet.primitives.shapes import identity
from rabbet.transforms import stop_gradient

# A write that autograd does not see: the new elements, with the old ones' place in the gradient.
_straight_through = Composite(
    "straight_through",
    lambda old, new: identity(new),
    lambda step, g: [g, None],
    batch="leading_axis",
    infer=lambda old, new: Type(new.dtype, new.shape),
)

# The living aliases that were made or changed, each with its earlier attributes, or with none.
Journal = WeakKeyDictionary["Alias", dict[str, Any]]
_journals: ContextVar[tuple[Journal, ...]] = ContextVar("journals", default=())


@contextlib.contextmanager
def journal() -> Iterator[Journal]:
    """For code that runs in an inner trace, whose arrays must not be left in any alias."""
    changes: Journal = WeakKeyDictionary()
    token = _journals.set((*_journals.get(), changes))
    try:
        yield changes
    finally:
        _journals.reset(token)


class View(NamedTuple):
    parent: "Alias"
    function: Callable[[Array], Array]
    in_order: bool  # it has all of its parent's elements, in their order
    detached: bool


class Alias:
    """What one tensor holds. Its `root` stands for the memory, and counts the writes to it."""

    def __init__(
        self, array: Array, differentiable: bool = False, view: View | None = None
    ) -> None:
        self._array, self._differentiable, self.view = array, differentiable, view
        self.root: Alias = view.parent.root if view else self
        self.writes = 0
        self.recorded_write = False  # whether autograd has seen one that has a gradient
        self.form: Any = None  # of a root: a tensor with its sizes and strides
        self._seen = self.root.writes
        self.attention: Any = None  # how far it has come as attention that is written out
        for changes in _journals.get():
            changes[self] = {}

    def read(self) -> Array:
        if self.view and self._seen != self.root.writes:
            parent, function, _, detached = self.view
            array = function(parent.read())
            self._hold(stop_gradient(array) if detached else array)
            self._differentiable = parent.differentiable and not detached
        return self._array

    @property
    def differentiable(self) -> bool:
        """Whether a gradient may flow from it, as with `requires_grad`."""
        self.read()
        return self._differentiable

    def _hold(self, array: Array) -> None:
        self._enter_journals()
        self._array, self._seen, self.attention = array, self.root.writes, None

    def _enter_journals(self) -> None:
        for changes in _journals.get():
            changes.setdefault(self, dict(vars(self)))

    def write(self, array: Array, differentiable: bool, recorded: bool) -> None:
        """`recorded`: autograd sees the write. If not, each alias keeps its own history."""
        changes, alias = [], self
        while True:
            old = alias.read()
            if not recorded:
                array, differentiable = stop_gradient(array), False
            kept = array
            if not recorded and alias.differentiable:
                kept = wrap(_straight_through(as_value(old), as_value(array)))
            changes.append((alias, kept, differentiable))
            if alias.view is None:
                break
            array, recorded = _put(alias.view, array), recorded and not alias.view.detached
            alias = alias.view.parent
        self.root._enter_journals()
        self.root.writes += 1
        self.root.recorded_write |= recorded and (differentiable or alias.differentiable)
        for alias, array, differentiable in changes:
            alias._hold(array)
            alias._differentiable |= differentiable

    def replace(self, array: Array) -> None:
        """Hold another form of the same value."""
        self._hold(array)


def _put(view: View, part: Array) -> Array:
    """The parent, with `part` where the view lies. The view of each position says where that is."""
    whole = view.parent.read()
    if whole.dtype in dtypes.COMPLEX:
        raise Unsupported("a write to a part of a complex tensor")
    if view.in_order:
        return rb.reshape(part, whole.shape)
    places = view.function(rb.reshape(rb.arange(whole.size), whole.shape))
    return rb.reshape(rb.reshape(whole, -1).at[places].set(part), whole.shape)
