"""Schedules, printers and runtimes, a folder for each kind of device."""

from rabbet.backends.interpreter import Interpreter
from rabbet.backends.protocol import Backend


def backend_for(device: str) -> Backend:
    """The back end that the settings select for a device."""
    return Interpreter()
