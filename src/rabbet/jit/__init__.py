"""Signatures, the call path and the disk cache."""

from rabbet.jit.function import disable_jit, jit
from rabbet.jit.inspecting import explain, profile

__all__ = ["disable_jit", "explain", "jit", "profile"]
