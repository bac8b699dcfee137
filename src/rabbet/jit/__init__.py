"""Signatures, the call path and the disk cache."""

from rabbet.graph.builder import executors
from rabbet.jit.executor import execute
from rabbet.jit.function import disable_jit, jit

__all__ = ["disable_jit", "jit"]

executors[:] = [execute]
