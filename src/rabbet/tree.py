"""Trees: nested tuples, lists, dicts and dataclasses, whose leaves are anything else."""

from rabbet.base.trees import flatten, leaves, unflatten
from rabbet.base.trees import map_leaves as map

__all__ = ["flatten", "leaves", "map", "unflatten"]
