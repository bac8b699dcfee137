"""Gradients that the loss did not reach, which are zeros here and None in PyTorch."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

from rabbet import arrays as rb
from rabbet.arrays import Array
from rabbet.arrays.convert import is_array
from rabbet.arrays.handle import read
from rabbet.base import trees
from rabbet.graph.interpreter import fold
from rabbet.transforms.autodiff.owners import Owned, Owners
from rabbet.transforms.autodiff.sparse import is_sparse

# An array where only the running program can tell.
Reached: TypeAlias = bool | Array


def is_reached(owners: Owners, key: Any, gradient: Any) -> Reached:
    """Whether the loss reached a gradient, or something has been added to it since."""
    if key not in owners.unreached:
        return True
    reached = (rb.asarray(gradient.values if is_sparse(gradient) else gradient) != 0).any()
    if (flag := owners.flag(key)) is not None:
        reached = reached | flag
    known = fold(read(reached))
    return reached if known is None else bool(known)


def as_vector(flags: Sequence[Reached], device: str) -> Array:
    if all(isinstance(flag, bool) for flag in flags):
        return rb.asarray(flags, rb.bool, device=device)
    return rb.stack([rb.asarray(flag) for flag in flags])


def containers(tree: Any) -> Iterator[Owned]:
    """The containers in a tree that know whose gradients they hold."""
    if isinstance(tree, Owned):
        yield tree
    for leaf in trees.leaves(tree, lambda node: node is not tree and isinstance(node, Owned)):
        if isinstance(leaf, Owned):
            yield from containers(leaf)


def owned_arrays(container: Owned) -> dict[Any, Any]:
    keys, children, owners = container._tree_flatten()
    return {key: child for key, child in zip(keys, children) if key in owners and is_array(child)}


def entries(gradient: Any) -> Any:
    """A gradient's elements, without the rows of zeros that a sparse one leaves out."""
    return gradient.coalesced() if is_sparse(gradient) else gradient


def map_reached(function: Callable[[Any], Array], grads: Any) -> Any:
    """Each gradient that was reached, scaled by `function`. The others stay zero, as 0 * NaN would
    not, and so do the rows that a sparse one leaves out.
    """
    doubtful = {
        id(gradient): is_reached(container._owners, key, gradient)
        for container in containers(grads)
        if container._owners.unreached
        for key, gradient in owned_arrays(container).items()
    }

    def mapped(gradient: Any) -> Array:
        reached = doubtful.get(id(gradient), True)
        if is_sparse(gradient):
            return gradient.with_values(scaled(gradient.values, reached))
        return scaled(gradient, reached)

    def scaled(values: Any, reached: Reached) -> Array:
        result = function(values)
        if isinstance(reached, bool):
            return result if reached else rb.zeros_like(result)
        return rb.where(reached, result, 0)

    return trees.map_leaves(mapped, grads)
