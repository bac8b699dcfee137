"""The `rabbet` command: a thin layer over `rabbet.train` and `rabbet.data`."""

from rabbet.cli.program import main

__all__ = ["main"]
