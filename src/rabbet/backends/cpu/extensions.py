"""The primitives that have kernels of their own, and the passes that only the CPU runs."""

from collections.abc import Callable

from rabbet.backends.cpu import attention  # noqa: F401
from rabbet.backends.cpu.convolution import drivers  # noqa: F401
from rabbet.backends.cpu.convolution.fusion import fuse_convolutions
from rabbet.graph.nodes import Graph

# Each runs on the optimized graph, before it is planned. Importing a package of kernels here
# registers its generators.
PASSES: list[Callable[[Graph], Graph]] = [fuse_convolutions]
