"""The passes from a traced graph to one that can be planned, in the order in which they run."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

from rabbet.base.settings import config
from rabbet.graph.nodes import Graph
from rabbet.graph.verifier import verify
from rabbet.passes.layouts import assign_layouts
from rabbet.passes.lookups import through_tables
from rabbet.passes.loops.layouts import lay_out_carries
from rabbet.passes.loops.merging import merge_repeats
from rabbet.passes.loops.motion import move_out_of_loops
from rabbet.passes.loops.pairing import paired
from rabbet.passes.loops.pruning import prune
from rabbet.passes.simplify.rules import simplify
from rabbet.primitives.calls import saves_memory
from rabbet.primitives.control import has_control

always_verify = False  # as in debug mode; the tests set it


class Pass(NamedTuple):
    """`switches` are the names in `disabled_passes` that skip it. With none, planning needs it."""

    name: str
    run: Callable[[Graph], Graph] | None  # None where a back end may supply it
    switches: tuple[str, ...]
    needs_control: bool = False  # it is skipped for a graph without loops and branches


def _for_loops(name: str, run: Callable[[Graph], Graph]) -> Pass:
    return Pass(name, run, (name, "hoist"), needs_control=True)


# The switch "simplify" leaves the two simplifying passes just the lowering that planning needs.
PIPELINE = (
    Pass("bytes", None, ("simplify",)),
    Pass("fold_norms", None, ("fold_norms",)),
    Pass("simplify", functools.partial(simplify, last=False), ("hoist",), needs_control=True),
    _for_loops("merge_scans", merge_repeats),
    _for_loops("prune", prune),
    _for_loops("motion", move_out_of_loops),
    _for_loops("prune", prune),
    _for_loops("layouts", lay_out_carries),
    _for_loops("pair_scans", paired),
    Pass("simplify", simplify, ()),
    Pass("lookups", through_tables, ("lookups", "simplify")),
    Pass("channels_last", assign_layouts, ("channels_last",)),
    Pass("convolutions", None, ()),
    Pass("sparse_checks", None, ("fuse",)),
    Pass("blocks", None, ("blocks",)),
    Pass("prepack", None, ("prepack",)),
    Pass("rounding", None, ("fuse",)),
)


def optimize(graph: Graph, supplied: Mapping[str, Callable[[Graph], Graph]] = {}) -> Graph:
    """`supplied` has a back end's own passes, by name."""
    checked = config.debug or always_verify
    if checked:
        verify(graph, "tracing")
    for name, run, switches, needs_control in PIPELINE:
        run = run or supplied.get(name)
        wanted = set(switches).isdisjoint(config.disabled_passes)
        if run and wanted and (has_control(graph) or not needs_control):
            graph = run(graph)
            if checked:
                verify(graph, name)
    return graph


def optimize_for_splitting(joint: Graph) -> Graph:
    """For a function and its gradient that will run apart. Work that both do is merged.

    The later passes would drop a checkpoint's barrier, and join a loop to its own gradient.
    """
    if has_control(joint) or saves_memory(joint):
        return merge_repeats(simplify(joint, last=False))
    return optimize(joint)
