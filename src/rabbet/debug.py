"""Looking at values inside compiled code. These run on every call, in the order written."""

from rabbet.jit.callbacks import callback, print

__all__ = ["callback", "print"]
