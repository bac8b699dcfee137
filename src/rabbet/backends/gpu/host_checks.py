"""Checks that the host can make before a call, so that the call need not wait for the device.

Labels and token numbers usually come from the host. Where a program checks nothing else, the
interpreter runs its checks on them, and raises what the device's status word would.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from rabbet.base import dtypes
from rabbet.base.sizes import estimate
from rabbet.graph.builder import level
from rabbet.graph.interpreter import interpret, specialize
from rabbet.graph.nodes import Graph

_LARGEST = 1 << 20  # elements of one value, past which the device checks faster than the host
_MOST_NODES = 64


class HostChecks:
    def __init__(self, graph: Graph, size_names: Sequence[str]) -> None:
        needed = graph.pruned(())
        self._numbers = [n for n, var in enumerate(graph.inputs) if needed.users[var]]
        own = Graph(tuple([graph.inputs[n] for n in self._numbers]), needed.nodes, ())
        # Floats may round differently on the host, which could then judge differently.
        self._possible = (
            not graph.ordered
            and len(own.nodes) <= _MOST_NODES
            and not any(any(node.graphs()) for node in own.nodes)
            and not any(var.dtype in dtypes.INEXACT for var in own.users)
            and all(estimate(var.type.size) <= _LARGEST for var in own.users)
        )
        self._graph_for = functools.lru_cache(
            lambda *sizes: specialize(own, dict(zip(size_names, sizes)))
        )

    def settle(self, inputs: list[Any], sizes: Sequence[int]) -> bool:
        """Whether no check is left that could fail. One that does fail raises.

        The inputs that are checked are replaced by copies, which no other thread can change.
        """
        if not self._possible or any(type(inputs[n]) is not np.ndarray for n in self._numbers):
            return False
        for n in self._numbers:
            inputs[n] = inputs[n].copy()
        with level(None):
            interpret(self._graph_for(*sizes), [inputs[n] for n in self._numbers])
        return True
